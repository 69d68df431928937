//! The commands to the driver as a whole, which name GPUs by their ids.

use crate::block::Block;
use crate::session::{self, Card};
use crate::status::Status;

const BUILD_VERSION: u32 = 0x101;
const PEER_CAPABILITIES: u32 = 0x127;
const PEER_CAPABILITIES_V2: u32 = 0x12b;
const BUILD_VERSION_V2: u32 = 0x13e;
const ATTACHED_IDS: u32 = 0x201;
const ID_INFO: u32 = 0x202;
const ID_INFO_V2: u32 = 0x205;
const PROBED_IDS: u32 = 0x214;
const PCI_ADDRESS: u32 = 0x21b;
const UUID_OF_ID: u32 = 0x275;

const MOST_GPUS: usize = 32;
const ID_LIST_SIZE: usize = MOST_GPUS * size_of::<u32>();
const NO_ID: u32 = u32::MAX;

/// # Safety
/// Each pointer in `parameters` is what the module's interface prescribes for this command.
pub unsafe fn run(command: u32, parameters: &mut Block) -> Result<(), Status> {
    match command {
        BUILD_VERSION => unsafe { write_version_through_pointer(parameters) },
        BUILD_VERSION_V2 => parameters.put_text(0, &sim_state::driver_version()),
        PROBED_IDS => list_probed(parameters),
        ATTACHED_IDS => put_ids(parameters, 0, &session::attached_cards()),
        ID_INFO => describe_id(parameters, 32)?,
        ID_INFO_V2 => describe_id(parameters, 24)?,
        PCI_ADDRESS => write_pci_address(parameters)?,
        UUID_OF_ID => write_uuid(parameters)?,
        PEER_CAPABILITIES | PEER_CAPABILITIES_V2 => describe_peers(parameters)?,
        _ => {}
    }
    Ok(())
}

/// The caller first asks without a buffer, to learn the size.
unsafe fn write_version_through_pointer(parameters: &mut Block) {
    const SIZE: usize = 0;
    const BUFFER: usize = 8;
    let version = sim_state::driver_version();
    let mut buffer =
        unsafe { Block::at(parameters.pointer(BUFFER), parameters.get(SIZE) as usize) };
    if buffer.size() > version.len() {
        buffer.put_text(0, &version);
    } else {
        parameters.put(SIZE, version.len() as u32 + 1);
    }
}

fn put_ids(parameters: &mut Block, offset: usize, cards: &[Card]) {
    for at in 0..MOST_GPUS {
        parameters.put(
            offset + at * size_of::<u32>(),
            cards.get(at).map_or(NO_ID, |card| card.id),
        );
    }
}

fn get_ids(parameters: &Block) -> impl Iterator<Item = u32> {
    (0..ID_LIST_SIZE)
        .step_by(size_of::<u32>())
        .map(|offset| parameters.get(offset))
}

fn list_probed(parameters: &mut Block) {
    const EXCLUDED: usize = ID_LIST_SIZE;
    put_ids(parameters, 0, &session::cards());
    put_ids(parameters, EXCLUDED, &[]);
}

/// The two versions of the command differ in where the board's id and the GPU's instance are.
fn describe_id(parameters: &mut Block, gpu_instance_offset: usize) -> Result<(), Status> {
    const DEVICE_INSTANCE: usize = 8;
    let card = session::attached_card(parameters.get(0))?;
    parameters.put(DEVICE_INSTANCE, card.instance);
    parameters.put(gpu_instance_offset - size_of::<u32>(), card.id);
    parameters.put(gpu_instance_offset, card.instance);
    Ok(())
}

fn write_pci_address(parameters: &mut Block) -> Result<(), Status> {
    const DOMAIN: usize = 4;
    const BUS_AND_SLOT: usize = 8;
    let card = session::card(parameters.get(0))?;
    parameters.put(DOMAIN, 0);
    parameters.put(BUS_AND_SLOT, card.gpu.bus().into());
    Ok(())
}

fn write_uuid(parameters: &mut Block) -> Result<(), Status> {
    const TEXT: usize = 8;
    const LENGTH: usize = 264;
    let uuid = session::card(parameters.get(0))?.gpu.uuid;
    parameters.put_text(TEXT, &uuid);
    parameters.put(LENGTH, uuid.len() as u32 + 1);
    Ok(())
}

fn describe_peers(parameters: &mut Block) -> Result<(), Status> {
    const COUNT: usize = ID_LIST_SIZE;
    const CAPABILITIES: usize = COUNT + 4;
    const STATUS_TABLE: usize = COUNT + 16;
    const READS_AND_WRITES: u32 = 0b11;
    const CHIPSET_NOT_SUPPORTED: u8 = 1;
    let ids = get_ids(parameters).take(parameters.get(COUNT) as usize);
    let cards = ids
        .map(session::attached_card)
        .collect::<Result<Vec<Card>, Status>>()?;
    let cut_off = cards.iter().any(|card| card.gpu.has("no-peers"));
    let (capabilities, status) = if cut_off {
        (0, CHIPSET_NOT_SUPPORTED)
    } else {
        (READS_AND_WRITES, 0)
    };
    parameters.put(CAPABILITIES, capabilities);
    parameters.put_bytes(STATUS_TABLE, &[status; 9]);
    Ok(())
}
