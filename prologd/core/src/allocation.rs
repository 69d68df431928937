//! Which physical GPUs a job's Slurm positions stand for. Where that is not certain, the answer is
//! a refusal.

use gpu_mode_job::verdict::Gpus;
use serde::{Deserialize, Serialize};

use crate::cause::Cause;
use crate::gpu::{Gpu, Inventory, Minor, Position, Uuid};
use crate::hostlist;
use crate::problem::Problem;

const CONSTRAIN_DEVICES: &str =
    "an admin must set ConstrainDevices=yes in cgroup.conf, with TaskPlugin=task/cgroup";

/// What stands at a position of slurmd's GRES list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Device {
    Whole(Minor),
    /// A MIG instance of this GPU.
    Mig(Minor),
    /// Another vendor's GPU.
    Foreign,
}

impl Device {
    pub fn is_whole(self) -> bool {
        matches!(self, Device::Whole(_))
    }

    pub fn minor(self) -> Option<Minor> {
        match self {
            Device::Whole(minor) | Device::Mig(minor) => Some(minor),
            Device::Foreign => None,
        }
    }
}

/// How the running slurmd hands out GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// By position.
    pub devices: Vec<Device>,
    /// The positions that Slurm also hands out as shards or `gres/mps`.
    pub shareable: Vec<Position>,
    /// A device cgroup keeps each job to its own device files.
    pub confined: bool,
}

/// The ways to have only part of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Shard,
    Mps,
    Mig,
}

/// What Slurm gave a job on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    pub layout: Layout,
    pub positions: Vec<Position>,
    /// One for each position if Slurm named them, else empty.
    pub uuids: Vec<Uuid>,
    pub part: Option<Part>,
}

pub fn uncertain(why: impl std::fmt::Display) -> Problem {
    Problem::new(
        Cause::Uncertain,
        format!("cannot be sure which GPUs are this job's: {why}"),
    )
}

/// A GPU that is not in the inventory is lost if one did not answer; otherwise Slurm's list is
/// wrong.
fn missing(inventory: &Inventory, what: String) -> Problem {
    if inventory.is_complete() {
        uncertain(format!("the NVIDIA driver has no {what}"))
            .advise("an admin must check gres.conf and restart slurmd")
    } else {
        Problem::new(Cause::GpuLost, format!("{what} is lost or hangs"))
            .advise("an admin must reset it or reboot the node")
    }
}

impl Layout {
    pub fn device(&self, position: Position) -> Result<Device, Problem> {
        let device = self.devices.get(position.0 as usize).copied();
        device.ok_or_else(|| {
            uncertain(format!("slurmd's GRES list has no position {position}"))
                .advise("restart slurmd")
        })
    }

    /// What the positions and UUIDs in a verdict amount to.
    pub fn allocation_of(&self, gpus: &Gpus) -> Result<Allocation, Problem> {
        let numbers = if gpus.positions.is_empty() {
            Some(Vec::new())
        } else {
            hostlist::numbers(&gpus.positions)
        };
        let numbers = numbers.ok_or_else(|| {
            uncertain("SLURM_JOB_GPUS is not understood").advise("an admin must restart slurmd")
        })?;
        let positions: Vec<Position> = numbers.into_iter().map(Position).collect();
        let devices = positions
            .iter()
            .map(|at| self.device(*at))
            .collect::<Result<Vec<_>, _>>()?;
        let names: Vec<&str> = gpus.cuda_devices.split(',').collect();
        let mig = devices.iter().any(|it| matches!(it, Device::Mig(_)))
            || names.iter().any(|it| it.starts_with("MIG-"));
        let named =
            names.len() == positions.len() && names.iter().all(|name| name.starts_with("GPU-"));
        Ok(Allocation {
            layout: self.clone(),
            uuids: names
                .iter()
                .filter(|_| named)
                .map(|name| Uuid((*name).to_owned()))
                .collect(),
            positions,
            part: mig.then_some(Part::Mig),
        })
    }

    /// Whether Slurm hands out this GPU, whole or in parts.
    pub fn has(&self, minor: Minor) -> bool {
        self.devices
            .iter()
            .any(|device| device.minor() == Some(minor))
    }

    /// The positions of NVIDIA's GPUs that are not split with MIG.
    pub fn whole_positions(&self) -> Vec<Position> {
        let positions = (0..).map(Position).zip(&self.devices);
        positions
            .filter(|(_, device)| device.is_whole())
            .map(|(position, _)| position)
            .collect()
    }

    /// The GPU of a job that has just this position.
    pub fn gpu_at<'a>(
        &self,
        position: Position,
        inventory: &'a Inventory,
    ) -> Result<&'a Gpu, Problem> {
        let part = matches!(self.device(position)?, Device::Mig(_)).then_some(Part::Mig);
        let alone = Allocation {
            layout: self.clone(),
            positions: vec![position],
            uuids: Vec::new(),
            part,
        };
        alone
            .resolve(inventory)?
            .pop()
            .ok_or_else(|| uncertain("a position has no GPU"))
    }

    /// Whether CUDA, which numbers all GPUs, counts the same ones as Slurm does. A GPU that does not
    /// answer may have left its count.
    fn matches_cuda_numbering(&self, inventory: &Inventory) -> bool {
        inventory.is_complete()
            && self.devices.len() == inventory.0.len()
            && inventory
                .known()
                .all(|gpu| self.devices.contains(&Device::Whole(gpu.id.minor)))
    }
}

impl Allocation {
    /// Whether the job's GPUs are those of its device files, whatever other GPUs the node has.
    pub fn goes_by_file(&self) -> bool {
        self.layout.confined || (self.part == Some(Part::Mig) && self.uuids.is_empty())
    }

    /// The minor numbers of the job's device files.
    pub fn minors(&self) -> Vec<Minor> {
        self.positions
            .iter()
            .filter_map(|position| self.layout.device(*position).ok()?.minor())
            .collect()
    }

    /// The minor numbers of the job's GPUs, as well as an earlier inventory tells them. It takes no
    /// NVML session.
    pub fn likely_minors(&self, inventory: Option<&Inventory>) -> Vec<Minor> {
        match inventory.map(|inventory| self.resolve(inventory)) {
            Some(Ok(gpus)) => gpus.iter().map(|gpu| gpu.id.minor).collect(),
            Some(Err(_)) | None => self.minors(),
        }
    }

    /// The job's GPUs in device order.
    pub fn resolve<'a>(&self, inventory: &'a Inventory) -> Result<Vec<&'a Gpu>, Problem> {
        let by_file = || {
            self.gpus(&self.positions, |position| {
                let minor = self.layout.device(*position)?.minor();
                let minor = minor.ok_or_else(|| {
                    Problem::new(Cause::NotNvidia, "one of the job's GPUs is not NVIDIA's")
                })?;
                let gpu = inventory.known().find(|gpu| gpu.id.minor == minor);
                gpu.ok_or_else(|| missing(inventory, minor.gpu_name()))
            })
        };
        let by_index = || {
            self.gpus(&self.positions, |position| {
                let gpu = inventory
                    .0
                    .get(position.0 as usize)
                    .and_then(Option::as_ref);
                gpu.ok_or_else(|| missing(inventory, format!("GPU with index {position}")))
            })
        };

        if !self.uuids.is_empty() {
            let named = self.gpus(&self.uuids, |uuid| {
                inventory
                    .known()
                    .find(|gpu| gpu.id.uuid == *uuid)
                    .ok_or_else(|| missing(inventory, uuid.to_string()))
            })?;
            if self.layout.confined && named != by_file()? {
                return Err(
                    uncertain("the GPUs have changed places since slurmd started")
                        .advise("an admin must restart it"),
                );
            }
            Ok(named)
        } else if self.goes_by_file() {
            by_file()
        } else if inventory.has_mixed_models() && self.positions.len() < inventory.0.len() {
            Err(
                uncertain("this node's GPUs differ in model, and CUDA puts the fastest first")
                    .advise(CONSTRAIN_DEVICES),
            )
        } else if self.layout.matches_cuda_numbering(inventory) {
            by_index()
        } else {
            let gpus = by_file()?;
            if by_index().is_ok_and(|opened| opened == gpus) {
                return Ok(gpus);
            }
            Err(
                uncertain("Slurm and CUDA number this node's GPUs differently")
                    .advise(CONSTRAIN_DEVICES),
            )
        }
    }

    fn gpus<'a, T>(
        &self,
        names: &[T],
        find: impl Fn(&T) -> Result<&'a Gpu, Problem>,
    ) -> Result<Vec<&'a Gpu>, Problem> {
        let mut gpus = names.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        gpus.sort_by_key(|gpu| gpu.id.minor);
        gpus.dedup();
        if self.part.is_none() && gpus.len() != self.positions.len() {
            return Err(uncertain("two of its positions are the same GPU")
                .advise("an admin must check gres.conf"));
        }
        Ok(gpus)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::{inventory, job};

    fn indices(job: &Allocation, inventory: &Inventory) -> Result<Vec<u32>, Cause> {
        job.resolve(inventory)
            .map(|gpus| gpus.iter().map(|gpu| gpu.index.0).collect())
            .map_err(|problem| problem.cause)
    }

    #[test]
    fn each_kind_of_node_has_its_own_reading() {
        let (shuffled, straight) = (inventory(&[2, 3, 0, 1]), inventory(&[0, 1, 2, 3]));
        for (job, inventory, expected) in [
            (job(&[0, 1, 2, 3], true, &[0]), &shuffled, Ok(vec![2])),
            (job(&[0, 1, 2, 3], false, &[0]), &shuffled, Ok(vec![0])),
            (
                job(&[0, 1, 2, 3], false, &[1, 2]),
                &shuffled,
                Ok(vec![2, 1]),
            ),
            (job(&[2, 3], true, &[0]), &straight, Ok(vec![2])),
            (job(&[2, 3], false, &[0]), &straight, Err(Cause::Uncertain)),
            (job(&[0, 1], false, &[1]), &straight, Ok(vec![1])),
            (job(&[0, 7], true, &[1]), &straight, Err(Cause::Uncertain)),
            (job(&[0, 1], true, &[2]), &straight, Err(Cause::Uncertain)),
            (
                job(&[0, 0], true, &[0, 1]),
                &straight,
                Err(Cause::Uncertain),
            ),
        ] {
            assert_eq!(indices(&job, inventory), expected, "{job:?}");
        }
    }

    #[test]
    fn mixed_models_need_a_cgroup_uuids_or_the_whole_node() {
        let mut mixed = inventory(&[0, 1, 2]);
        mixed.0[0].as_mut().unwrap().model = "T4".into();
        let all = &[0, 1, 2];
        let named = Allocation {
            uuids: vec![Uuid("GPU-1".into())],
            ..job(all, false, &[1])
        };
        for (job, expected) in [
            (job(all, false, &[0]), Err(Cause::Uncertain)),
            (job(all, false, &[1, 2]), Err(Cause::Uncertain)),
            (job(&[0, 1], false, &[0, 1]), Err(Cause::Uncertain)),
            (job(all, false, all), Ok(vec![0, 1, 2])),
            (job(all, true, &[1]), Ok(vec![1])),
            (named, Ok(vec![1])),
        ] {
            assert_eq!(indices(&job, &mixed), expected, "{job:?}");
        }
    }

    #[test]
    fn uuids_decide_unless_the_cgroup_admits_other_gpus() {
        let named = |confined| Allocation {
            uuids: vec![Uuid("GPU-1".into())],
            ..job(&[0, 1], confined, &[0])
        };
        assert_eq!(indices(&named(false), &inventory(&[0, 1])), Ok(vec![1]));
        assert_eq!(indices(&named(true), &inventory(&[1, 0])), Ok(vec![1]));
        assert_eq!(
            indices(&named(true), &inventory(&[0, 1])),
            Err(Cause::Uncertain)
        );
    }

    #[test]
    fn a_lost_gpu_concerns_only_its_own_job() {
        let mut damaged = inventory(&[0, 1]);
        damaged.0[0] = None;
        for confined in [true, false] {
            assert_eq!(
                indices(&job(&[0, 1], confined, &[0]), &damaged),
                Err(Cause::GpuLost)
            );
            assert_eq!(
                indices(&job(&[0, 1], confined, &[1]), &damaged),
                Ok(vec![1])
            );
        }
    }
}
