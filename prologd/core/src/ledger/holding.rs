//! One owner's hold on its GPUs, and every way in which its phase can change.

use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::mode::ComputeMode;
use serde::{Deserialize, Serialize};

use crate::allocation::Part;
use crate::gpu::{GpuId, Uuid};
use crate::owner::{Admin, Owner, OwnerId, RunId};
use crate::policy::{Grant, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Modes are being set. If that is cut short, they go back to `previous`, or else to what was
    /// found.
    Applying {
        previous: Option<Grant>,
    },
    Held,
    /// The GPUs are on their way back.
    Restoring,
    /// A restore failed. An epilog, `restore` and `reconcile` try again.
    Stuck,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldGpu {
    pub id: GpuId,
    pub found: ComputeMode,
    pub restore_to: ComputeMode,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    #[serde(rename = "job")]
    pub owner: Owner,
    grant: Grant,
    /// The job has only part of these GPUs. It changed nothing, and is here so that nobody else
    /// does.
    #[serde(rename = "guest")]
    pub is_share: bool,
    phase: Phase,
    pub gpus: Vec<HeldGpu>,
}

/// The transitions.
impl Holding {
    /// Before any mode is set. `previous` is what the owner has had so far.
    pub fn applying(
        owner: Owner,
        grant: Grant,
        previous: Option<Grant>,
        part: Option<Part>,
        gpus: Vec<HeldGpu>,
    ) -> Holding {
        Holding {
            owner,
            grant,
            is_share: part.is_some(),
            phase: Phase::Applying { previous },
            gpus,
        }
    }

    /// Idle GPUs that have only the way back before them, to the baseline.
    pub fn going_to_baseline(admin: Admin, baseline: Grant, gpus: Vec<HeldGpu>) -> Holding {
        Holding {
            owner: Owner::Admin(admin),
            grant: baseline,
            is_share: false,
            phase: Phase::Restoring,
            gpus,
        }
    }

    /// Every GPU has read back as it should.
    pub fn finish_apply(&mut self) {
        self.phase = Phase::Held;
    }

    /// A step has named the mode that the job has by default.
    pub fn adopt(&mut self, grant: Grant) {
        self.grant = grant;
    }

    /// An apply has been undone, as far as `undone` goes.
    pub fn finish_rollback(&mut self, undone: &[Uuid]) {
        if let Phase::Applying {
            previous: Some(previous),
        } = self.phase
        {
            self.grant = previous;
            self.phase = Phase::Held;
            return;
        }
        self.gpus.retain(|gpu| !undone.contains(&gpu.id.uuid));
        for gpu in &mut self.gpus {
            gpu.restore_to = gpu.found;
        }
        self.phase = Phase::Stuck;
    }

    pub fn begin_restore(&mut self) {
        if self.phase != Phase::Stuck {
            self.phase = Phase::Restoring;
        }
    }

    /// Of the GPUs that were `tried`, the `undone` are back. Any that were not tried are still to
    /// be restored.
    pub fn finish_restore(&mut self, tried: &[Uuid], undone: &[Uuid]) {
        self.gpus.retain(|gpu| !undone.contains(&gpu.id.uuid));
        if self.gpus.iter().all(|gpu| tried.contains(&gpu.id.uuid)) {
            self.phase = Phase::Stuck;
        }
    }
}

impl Holding {
    pub fn grant(&self) -> Grant {
        self.grant
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn is_held(&self) -> bool {
        self.phase == Phase::Held
    }

    pub fn is_applying(&self) -> bool {
        matches!(self.phase, Phase::Applying { .. })
    }

    pub fn is_restoring(&self) -> bool {
        self.phase == Phase::Restoring
    }

    pub fn is_stuck(&self) -> bool {
        self.phase == Phase::Stuck
    }

    /// The mode that a failed apply returns to, if the owner had one before.
    pub fn previous(&self) -> Option<Grant> {
        match self.phase {
            Phase::Applying { previous } => previous,
            Phase::Held | Phase::Restoring | Phase::Stuck => None,
        }
    }

    /// Whether this node knows by itself that the GPUs are to go back: a restore has begun, the
    /// job's epilog has run, or a later run of the job has begun.
    pub fn is_over(&self, jobs: &Jobs) -> bool {
        let has_ended = self
            .owner
            .job()
            .is_some_and(|job| jobs.is_over(job.id.job_id, job.id.run));
        self.is_restoring() || self.is_stuck() || has_ended
    }

    /// Whether giving one of these GPUs to `job` shows that this holding is over: Slurm gives a
    /// whole GPU to one job at a time.
    ///
    /// That says nothing of a share, because Slurm 22.05 can hand out a whole GPU while a shard of
    /// it is in use.
    pub fn is_displaced_by(&self, job: RunId, part: Option<Part>) -> bool {
        self.owner.id() != OwnerId::Job(job) && part.is_none() && !self.is_share
    }

    pub fn gpu(&self, uuid: &Uuid) -> Option<&HeldGpu> {
        self.gpus.iter().find(|gpu| gpu.id.uuid == *uuid)
    }

    pub fn gpu_ids(&self) -> Vec<&GpuId> {
        self.gpus.iter().map(|gpu| &gpu.id).collect()
    }

    /// Where an undo takes this GPU.
    pub fn way_back(&self, gpu: &HeldGpu) -> ComputeMode {
        match self.phase {
            Phase::Applying {
                previous: Some(previous),
            } => previous.mode.compute_mode(),
            Phase::Applying { previous: None } => gpu.found,
            Phase::Held | Phase::Restoring | Phase::Stuck => gpu.restore_to,
        }
    }

    /// The mode that a restore takes this GPU from.
    pub fn mode_while_held(&self, gpu: &HeldGpu) -> ComputeMode {
        match (&self.owner, self.grant.source) {
            (Owner::Admin(_), Source::Baseline) => gpu.found,
            _ => self.grant.mode.compute_mode(),
        }
    }
}
