//! Finds GPUs in the driver. The last whole inventory is kept, so that NVML need not see every GPU
//! for each job, but it is never trusted: each use checks it against what the driver says then.

use gpu_mode_job::files;

use super::Engine;
use super::choose::{self, Chosen};
use super::claims::{Claim, Key};
use super::work::Work;
use crate::nvml::{Answer, Call, Detail, DriverError, Reading, View};
use gpu_mode_core::allocation::{Allocation, uncertain};
use gpu_mode_core::gpu::{GpuId, INVENTORY_FILE, Inventory};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::lock;

impl Engine {
    pub(super) fn inventory(&self) -> Option<Inventory> {
        lock(&self.inventory).clone()
    }

    pub(super) fn keep_inventory(&self, inventory: &Inventory) {
        let mut earlier = lock(&self.inventory);
        if earlier.as_ref() != Some(inventory) {
            lock(&self.metrics)
                .keep_only(|minor| inventory.known().any(|gpu| gpu.id.minor == minor));
            // Without the file, the next daemon only has to search again.
            let json = serde_json::to_vec(inventory).unwrap_or_default();
            let _ = files::replace(&self.run_dir.join(INVENTORY_FILE), &json, 0o600);
            *earlier = Some(inventory.clone());
        }
    }
}

impl<'a> Work<'a> {
    /// `None` if this view does not tell which GPUs are the job's.
    fn choose_in(
        &mut self,
        allocation: &Allocation,
        view: &View,
    ) -> Result<Option<Chosen>, Problem> {
        let earlier = self.engine.inventory();
        let scan = self.session.scan(view);
        lock(&self.engine.metrics).scanned(scan.as_ref());
        let mut scan = scan.map_err(|error| error.about("the GPUs"))?;
        scan.add_vanished(choose::expected(view, &allocation.layout, earlier.as_ref()));
        if *view == View::All && scan.is_whole() {
            self.engine.keep_inventory(&scan.inventory());
        }
        choose::choose(allocation, view, &scan, earlier.as_ref())
    }

    fn choose(&mut self, allocation: &Allocation) -> Result<Chosen, Problem> {
        let view = choose::view_for(allocation, self.engine.inventory().as_ref());
        match self.choose_in(allocation, &view)? {
            Some(chosen) => Ok(chosen),
            None => self
                .choose_in(allocation, &View::All)?
                .ok_or_else(|| uncertain("the driver does not list them")),
        }
    }

    /// Finds, claims and reads the job's GPUs.
    pub(super) fn locate(
        &mut self,
        allocation: &Allocation,
        detail: Detail,
    ) -> Result<Located<'a>, Problem> {
        let Chosen { gpus, inventory } = self.choose(allocation)?;
        let claim = self.claim(Key::gpus(&gpus))?;
        let calls: Vec<Call> = gpus
            .iter()
            .map(|gpu| Call::Read {
                gpu: gpu.clone(),
                detail,
            })
            .collect();
        let answers = gpus
            .iter()
            .zip(self.run(&calls))
            .map(|(gpu, answer)| answer.map_err(|error| error.about_gpu(gpu)));
        Ok(Located {
            readings: answers.collect::<Result<_, _>>()?,
            inventory,
            _claim: claim,
        })
    }

    /// As [`Work::read`], but fails unless all answer.
    pub(super) fn read_all(&mut self, gpus: &[&GpuId]) -> Result<Vec<Reading>, Problem> {
        let answers = gpus.iter().zip(self.read(gpus));
        answers
            .map(|(gpu, answer)| answer.map_err(|error| error.about_gpu(gpu)))
            .collect()
    }

    /// Asks of each GPU which of the later ones it has no peer path to.
    pub(super) fn read_peers(&mut self, readings: &[Reading]) -> Result<Vec<Reading>, Problem> {
        let gpus: Vec<GpuId> = readings.iter().map(|reading| reading.gpu.clone()).collect();
        let to_later = |at: usize| Call::Peers {
            gpu: gpus[at - 1].clone(),
            others: gpus[at..].to_vec(),
        };
        let calls: Vec<Call> = (1..gpus.len()).map(to_later).collect();
        let answers = gpus.iter().zip(self.run(&calls));
        answers
            .map(|(gpu, answer)| answer.map_err(|error| error.about_gpu(gpu)))
            .collect()
    }

    /// Reads GPUs that the ledger names, following any that came back with another minor number.
    pub(super) fn read(&mut self, gpus: &[&GpuId]) -> Vec<Answer> {
        let calls: Vec<Call> = gpus
            .iter()
            .map(|gpu| Call::Read {
                gpu: (*gpu).clone(),
                detail: Detail::Mode,
            })
            .collect();
        let answers = self.run(&calls);
        if !answers.contains(&Err(DriverError::NotFound)) {
            return answers;
        }
        let Ok(scan) = self.session.scan(&View::All) else {
            return answers;
        };
        let as_it_is_now = |gpu: &GpuId| {
            scan.gpus()
                .map(|now| &now.id)
                .find(|now| now.uuid == gpu.uuid)
                .cloned()
        };
        let call = |gpu: &&GpuId| Call::Read {
            gpu: as_it_is_now(gpu).unwrap_or((*gpu).clone()),
            detail: Detail::Mode,
        };
        self.run(&gpus.iter().map(call).collect::<Vec<_>>())
    }
}

/// A job's GPUs in device order, which no other request touches while this lives.
pub struct Located<'a> {
    pub readings: Vec<Reading>,
    /// It has at least those GPUs.
    pub inventory: Inventory,
    _claim: Claim<'a>,
}
