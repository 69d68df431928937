//! One node's driver and audit log, in memory. The daemon can be killed or overtaken before and
//! after each call.

use gpu_mode_core::audit::Record;
use gpu_mode_core::gpu::{Gpu, GpuId, Minor, NvmlIndex, Pci, Uuid};
use gpu_mode_daemon::nvml::{
    Answer, Call, Driver, DriverError, Reading, Scan, Session, Terms, View,
};
use gpu_mode_daemon::report::Sink;

use crate::world::{Fault, Party, World, is_mig};

/// In NVML's order.
const MINORS: [usize; 4] = [2, 3, 0, 1];

#[derive(Clone)]
pub struct NodeDriver {
    pub world: World,
    pub node: usize,
}

pub fn gpu_id(gpu: usize) -> GpuId {
    GpuId {
        uuid: Uuid(format!("GPU-{gpu}")),
        minor: Minor(gpu as u32),
        pci: Pci(gpu.to_string()),
    }
}

impl NodeDriver {
    fn point(&self) {
        self.world.point(Party::Daemon, self.node);
    }

    fn answer(&self, call: &Call) -> Answer {
        let minor = call.gpu().minor.0 as usize;
        let mut state = self.world.state();
        let node = &mut state.nodes[self.node];
        let gpu = &mut node.gpus[minor];
        if !node.nvml_loads {
            return Err(DriverError::NotLoaded);
        }
        if gpu.fault == Some(Fault::Lost) {
            return Err(DriverError::Lost("model".into()));
        }
        if let Call::Set { gpu: id, mode } = call {
            let ledger = self.world.ledger(self.node);
            let owners = ledger
                .on(&id.uuid)
                .filter(|holding| !holding.is_share)
                .count();
            assert_eq!(owners, 1, "{id} is set without one owner in the ledger");
            assert!(!is_mig(self.node, minor), "{id} has MIG, and is set");
            if matches!(gpu.fault, None | Some(Fault::HangsAfterSet)) {
                gpu.mode = *mode;
            }
            match gpu.fault {
                Some(Fault::NotSupported) => return Err(DriverError::NotSupported),
                Some(Fault::HangsBeforeSet | Fault::HangsAfterSet) => {
                    return Err(DriverError::Hung);
                }
                _ => {}
            }
        }
        Ok(Reading {
            gpu: gpu_id(minor),
            mode: gpu.mode,
            mig: is_mig(self.node, minor),
            persistent: minor != 1,
            processes: Some(Vec::new()),
            no_peer_path: Vec::new(),
        })
    }
}

struct OpenSession {
    driver: NodeDriver,
    scan: Scan,
}

fn empty_scan() -> Scan {
    Scan {
        driver: "model".into(),
        ..Scan::default()
    }
}

impl Driver for NodeDriver {
    fn session(&self, _: Terms) -> Box<dyn Session + '_> {
        Box::new(OpenSession {
            driver: self.clone(),
            scan: empty_scan(),
        })
    }

    fn is_unused(&self) -> bool {
        true
    }
}

impl Session for OpenSession {
    /// As in NVIDIA's library, a lost GPU leaves no gap.
    fn scan(&mut self, view: &View) -> Result<Scan, DriverError> {
        self.driver.point();
        let state = self.driver.world.state();
        let node = &state.nodes[self.driver.node];
        if !node.nvml_loads {
            return Err(DriverError::NotLoaded);
        }
        self.scan = empty_scan();
        for id in MINORS
            .map(gpu_id)
            .into_iter()
            .filter(|id| view.shows(id.minor))
        {
            let index = NvmlIndex(self.scan.listed.len() as u32);
            match node.gpus[id.minor.0 as usize].fault {
                Some(Fault::Lost) => self
                    .scan
                    .unlisted
                    .push((id.minor, DriverError::Lost("model".into()))),
                _ => self.scan.listed.push(Ok(Gpu {
                    id,
                    index,
                    model: "model".into(),
                })),
            }
        }
        Ok(self.scan.clone())
    }

    fn last_scan(&self) -> Option<&Scan> {
        Some(&self.scan)
    }

    fn run(&mut self, calls: &[Call]) -> Vec<Answer> {
        let mut answers = Vec::new();
        for call in calls {
            self.driver.point();
            answers.push(self.driver.answer(call));
        }
        if !calls.is_empty() {
            self.driver.point();
        }
        answers
    }

    fn has_hidden_gpus(&self) -> bool {
        self.scan.listed.len() + self.scan.unlisted.len() < MINORS.len()
    }

    fn close(&mut self) {}
}

impl Sink for NodeDriver {
    fn write(&self, record: &Record, _: &str) {
        // The record of a start is written before the daemon counts as running.
        if record.event == gpu_mode_core::audit::Event::Start {
            return;
        }
        self.point();
        let cause = record
            .cause
            .map(|cause| format!(" {cause:?}"))
            .unwrap_or_default();
        self.world
            .count(&format!("{:?} {:?}{cause}", record.event, record.result));
        self.world.tell(&record.to_json());
        {
            let node = &mut self.world.state().nodes[self.node];
            for gpu in &record.gpus {
                node.gpus[gpu.minor.0 as usize].logged =
                    Some(gpu.after.clone()).filter(|mode| mode != "unknown");
            }
            node.audit_log.push(record.clone());
        }
        self.point();
    }
}
