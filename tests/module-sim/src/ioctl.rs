//! The requests on NVIDIA's device files. One that is not listed succeeds and changes nothing.

use std::ffi::c_ulong;

use sim_state::code;

use crate::block::Block;
use crate::status::{self, Status};
use crate::{control, session};

const NVIDIA: u8 = b'F';

const FREE: u8 = 0x29;
const CONTROL: u8 = 0x2a;
const ALLOCATE: u8 = 0x2b;
const CARD_LIST: u8 = 200;
const ADAPTER_STATUS: u8 = 209;
const VERSION_CHECK: u8 = 210;

const CLIENT_CLASSES: [u32; 3] = [0x00, 0x01, 0x41];
const DEVICE_CLASS: u32 = 0x80;

const CARD_SIZE: usize = 72;
const NVIDIA_VENDOR_ID: u16 = 0x10de;

pub struct Request {
    number: u8,
    size: usize,
}

impl Request {
    /// None for a request to another kind of device.
    pub fn decode(request: c_ulong) -> Option<Request> {
        let [number, kind, ..] = request.to_le_bytes();
        let size = (request >> 16) as usize & 0x3fff;
        (kind == NVIDIA).then_some(Request { number, size })
    }

    /// The error is an errno.
    ///
    /// # Safety `argument` is what the module's interface prescribes for this request, and so is
    /// each pointer in it.
    pub unsafe fn answer(&self, argument: *mut u8) -> Result<(), i32> {
        let mut argument = unsafe { Block::at(argument, self.size) };
        match self.number {
            VERSION_CHECK => check_version(&mut argument)?,
            CARD_LIST => list_cards(&mut argument)?,
            ADAPTER_STATUS => report_failed_adapter(&mut argument),
            ALLOCATE => unsafe { allocate(&mut argument) },
            FREE => free(&mut argument),
            CONTROL => unsafe { run_command(&mut argument) },
            _ => {}
        }
        Ok(())
    }
}

/// This is the first request of each start of NVML.
fn check_version(argument: &mut Block) -> Result<(), i32> {
    const REPLY: usize = 4;
    const VERSION: usize = 8;
    if session::start() == Err(code::VERSION_MISMATCH) {
        argument.put(REPLY, 0);
        argument.put_text(VERSION, &sim_state::driver_version());
        return Err(libc::EINVAL);
    }
    argument.put(REPLY, 1);
    Ok(())
}

/// NVML takes a failure here to mean that the driver is not loaded.
fn list_cards(argument: &mut Block) -> Result<(), i32> {
    const VALID: usize = 0;
    const BUS: usize = 8;
    const VENDOR: usize = 12;
    const ID: usize = 16;
    const MINOR: usize = 56;
    if !session::has_started() {
        return Err(libc::ENODEV);
    }
    argument.clear();
    for (entry, card) in (0..argument.size())
        .step_by(CARD_SIZE)
        .zip(session::cards())
    {
        argument.put(entry + VALID, 1);
        argument.put_bytes(entry + BUS, &[card.gpu.bus()]);
        argument.put_bytes(entry + VENDOR, &NVIDIA_VENDOR_ID.to_ne_bytes());
        argument.put(entry + ID, card.id);
        argument.put(entry + MINOR, card.gpu.minor);
    }
    Ok(())
}

/// NVML asks for this only after a GPU's device file has given EIO.
fn report_failed_adapter(argument: &mut Block) {
    const STATUS: usize = 8;
    argument.put(STATUS, Status::GpuIsLost as u32);
}

unsafe fn allocate(argument: &mut Block) {
    const PARENT: usize = 4;
    const HANDLE: usize = 8;
    const CLASS: usize = 12;
    const PARAMETERS: usize = 16;
    const LONG_FORM: usize = 48;
    if argument.get(HANDLE) == 0 {
        argument.put(HANDLE, session::pick_handle());
    }
    let (handle, class) = (argument.get(HANDLE), argument.get(CLASS));
    if CLIENT_CLASSES.contains(&class) {
        session::add_client(handle);
    }
    let card = if class == DEVICE_CLASS {
        let instance = unsafe { Block::at(argument.pointer(PARAMETERS), size_of::<u32>()) }.get(0);
        session::cards()
            .into_iter()
            .find(|card| card.instance == instance)
    } else {
        session::card_behind(argument.get(PARENT))
    };
    if let Some(card) = card {
        session::add_object(handle, card);
    }
    let status_offset = if argument.size() == LONG_FORM { 40 } else { 28 };
    argument.put(status_offset, 0);
}

fn free(argument: &mut Block) {
    const HANDLE: usize = 8;
    const STATUS: usize = 12;
    session::free(argument.get(HANDLE));
    argument.put(STATUS, 0);
}

unsafe fn run_command(argument: &mut Block) {
    const OBJECT: usize = 4;
    const COMMAND: usize = 8;
    const PARAMETERS: usize = 16;
    const PARAMETERS_SIZE: usize = 24;
    const STATUS: usize = 28;
    let mut parameters = unsafe {
        Block::at(
            argument.pointer(PARAMETERS),
            argument.get(PARAMETERS_SIZE) as usize,
        )
    };
    let result = match session::card_behind(argument.get(OBJECT)) {
        Some(card) => control::gpu::run(argument.get(COMMAND), &card.gpu, &mut parameters),
        None => unsafe { control::node::run(argument.get(COMMAND), &mut parameters) },
    };
    argument.put(STATUS, status::number(result));
}
