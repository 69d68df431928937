//! A driver and an audit log in memory, which can fail, and can crash the engine before or after any call.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpu_mode_common::mode::Mode;
use gpu_mode_daemon::engine::Sink;
use gpu_mode_daemon::nvml::{
    Answer, Call, Driver, DriverError, Reading, Scan, Session, Terms, View,
};
use gpu_mode_shared::audit::Record;
use gpu_mode_shared::gpu::{Gpu, GpuId, Minor, NvmlIndex, Pci, Uuid};
use gpu_mode_shared::ledger::Ledger;

/// In NVML's order.
pub const MINORS: [u32; 6] = [2, 3, 0, 1, 5, 4];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Lost,
    NotSupported,
    IgnoresSets,
    HangsBeforeSet,
    HangsAfterSet,
}

pub struct Crash;

pub struct State {
    pub modes: Vec<Mode>,
    pub faults: Vec<Option<Fault>>,
    pub records: Vec<Record>,
    /// How many more points the engine passes before it crashes.
    pub fuse: Option<u32>,
    pub run_dir: PathBuf,
}

#[derive(Clone)]
pub struct World(pub Arc<Mutex<State>>);

pub fn gpu(index: usize) -> Gpu {
    let id = GpuId {
        uuid: Uuid(format!("GPU-{index}")),
        minor: Minor(MINORS[index]),
        pci: Pci(index.to_string()),
    };
    Gpu {
        id,
        index: NvmlIndex(index as u32),
        model: "fake".into(),
    }
}

impl World {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Once the fuse has run out it stays out, which stops the engine's other threads too.
    fn crash_point(&self) {
        match &mut self.state().fuse {
            Some(0) => std::panic::resume_unwind(Box::new(Crash)),
            Some(left) => *left -= 1,
            None => {}
        }
    }

    fn answer(&self, call: &Call) -> Answer {
        let mut state = self.state();
        let index: usize = call.gpu().pci.0.parse().unwrap();
        let fault = state.faults[index];
        if fault == Some(Fault::Lost) {
            return Err(DriverError::Lost("fake".into()));
        }
        if let Call::Set { gpu, mode } = call {
            assert!(
                Ledger::load(&state.run_dir).unwrap().on(&gpu.uuid).count() == 1,
                "{gpu} is set before it is in the ledger"
            );
            if matches!(fault, None | Some(Fault::HangsAfterSet)) {
                state.modes[index] = *mode;
            }
            match fault {
                Some(Fault::NotSupported) => return Err(DriverError::NotSupported),
                Some(Fault::HangsBeforeSet | Fault::HangsAfterSet) => {
                    return Err(DriverError::Hung);
                }
                _ => {}
            }
        }
        let (mode, persistent) = (state.modes[index], index != 1);
        Ok(Reading {
            gpu: gpu(index).id,
            mode,
            mig: false,
            persistent,
            processes: Some(Vec::new()),
            no_peer_path: Vec::new(),
        })
    }
}

/// A session, with what it last found.
struct Open(World, Scan);

impl Driver for World {
    fn session(&self, _: Terms) -> Box<dyn Session + '_> {
        Box::new(Open(
            self.clone(),
            Scan {
                driver: "fake".into(),
                ..Scan::default()
            },
        ))
    }

    fn is_unused(&self) -> bool {
        true
    }
}

impl Session for Open {
    /// As in NVIDIA's library, a lost GPU leaves no gap.
    fn scan(&mut self, view: &View) -> Result<Scan, DriverError> {
        self.0.crash_point();
        let mut scan = Scan {
            driver: "fake".into(),
            ..Scan::default()
        };
        let faults = self.0.state().faults.clone();
        for index in (0..MINORS.len()).filter(|index| view.shows(Minor(MINORS[*index]))) {
            match faults[index] {
                Some(Fault::Lost) => scan
                    .unlisted
                    .push((Minor(MINORS[index]), DriverError::Lost("fake".into()))),
                _ => scan.listed.push(Ok(Gpu {
                    index: NvmlIndex(scan.listed.len() as u32),
                    ..gpu(index)
                })),
            }
        }
        self.1 = scan.clone();
        Ok(scan)
    }

    fn last_scan(&self) -> Option<&Scan> {
        Some(&self.1)
    }

    fn run(&mut self, calls: &[Call]) -> Vec<Answer> {
        self.0.crash_point();
        calls
            .iter()
            .map(|call| self.0.answer(call))
            .inspect(|_| self.0.crash_point())
            .collect()
    }

    fn close(&mut self) {}
}

impl Sink for World {
    fn write(&self, record: &Record, _: &str) {
        self.crash_point();
        self.state().records.push(record.clone());
        self.crash_point();
    }
}
