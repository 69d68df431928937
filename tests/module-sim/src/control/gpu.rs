//! The commands to one GPU.

use sim_state::Gpu;

use crate::block::Block;
use crate::status::Status;

const PERSISTENCE: u32 = 0x0080_0288;
const CLASS_LIST: u32 = 0x0080_0292;
const INFO: u32 = 0x2080_0102;
const NAME: u32 = 0x2080_0110;
const SET_COMPUTE_MODE: u32 = 0x2080_0130;
const GET_COMPUTE_MODE: u32 = 0x2080_0131;
const UUID: u32 = 0x2080_014a;
const PROCESS_IDS: u32 = 0x2080_018d;
const ARCHITECTURE: u32 = 0x2080_1701;

const AMPERE: u32 = 0x170;
const AMPERE_COMPUTE_CLASS: u32 = 0xc6c0;

pub fn run(command: u32, gpu: &Gpu, parameters: &mut Block) -> Result<(), Status> {
    gpu.answers().map_err(Status::behind)?;
    match command {
        PERSISTENCE => parameters.put(0, gpu.has("no-persistence").into()),
        CLASS_LIST => list_classes(parameters),
        INFO => fill_info_list(gpu, parameters),
        NAME => parameters.put_text(4, &gpu.model),
        SET_COMPUTE_MODE => gpu.set_mode(parameters.get(0)).map_err(Status::behind)?,
        GET_COMPUTE_MODE => parameters.put(0, gpu.read_mode().map_err(Status::behind)?),
        UUID => write_uuid(gpu, parameters),
        PROCESS_IDS => list_processes(gpu, parameters),
        ARCHITECTURE => parameters.put(0, AMPERE),
        _ => {}
    }
    Ok(())
}

/// NVML lists compute processes by asking who has an object of the GPU's compute class.
fn list_classes(parameters: &mut Block) {
    const COUNT: usize = 0;
    const LIST: usize = 4;
    parameters.put(COUNT, 1);
    parameters.put(LIST, AMPERE_COMPUTE_CLASS);
}

/// The parameters are a count, and that many pairs of a question and its answer.
fn fill_info_list(gpu: &Gpu, parameters: &mut Block) {
    const PAIR_SIZE: usize = 8;
    const MIG_MODE: u32 = 0x2a;
    const MIG_ON: u32 = 1;
    const MIG_OFF: u32 = 2;
    for question in (4..).step_by(PAIR_SIZE).take(parameters.get(0) as usize) {
        if parameters.get(question) == MIG_MODE {
            parameters.put(question + 4, if gpu.has("mig") { MIG_ON } else { MIG_OFF });
        }
    }
}

fn binary_uuid(text: &str) -> Vec<u8> {
    let digits: Vec<u32> = text
        .trim_start_matches("GPU-")
        .chars()
        .filter_map(|digit| digit.to_digit(16))
        .collect();
    digits
        .chunks_exact(2)
        .map(|pair| (pair[0] * 16 + pair[1]) as u8)
        .collect()
}

fn write_uuid(gpu: &Gpu, parameters: &mut Block) {
    const FLAGS: usize = 4;
    const LENGTH: usize = 8;
    const DATA: usize = 12;
    const BINARY: u32 = 2;
    let uuid = match parameters.get(FLAGS) & BINARY {
        0 => [gpu.uuid.as_bytes(), &[0]].concat(),
        _ => binary_uuid(&gpu.uuid),
    };
    parameters.put(LENGTH, uuid.len() as u32);
    parameters.put_bytes(DATA, &uuid);
}

fn list_processes(gpu: &Gpu, parameters: &mut Block) {
    const COUNT: usize = 8;
    const TABLE: usize = 12;
    let process = gpu.process();
    parameters.put(COUNT, process.is_some().into());
    parameters.put(TABLE, process.unwrap_or(0));
}
