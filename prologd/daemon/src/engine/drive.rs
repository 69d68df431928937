//! Sets modes and proves that they took.

use super::Work;
use crate::nvml::{Answer, Call, DriverError, Reading};
use gpu_mode_common::mode::Mode;
use gpu_mode_shared::audit::GpuChange;
use gpu_mode_shared::gpu::GpuId;
use gpu_mode_shared::problem::{Cause, Problem};
use gpu_mode_shared::util::lock;

/// What became of one GPU.
pub struct Move {
    pub gpu: GpuId,
    pub before: Option<Mode>,
    pub after: Option<Mode>,
    pub problem: Option<Problem>,
}

impl Move {
    pub fn change(&self) -> GpuChange {
        GpuChange::new(&self.gpu, self.before, self.after)
    }

    /// Takes in what the driver said of a GPU that should now be in `mode`.
    fn judge(&mut self, answer: Answer, mode: Mode, wrong: impl Fn(&GpuId, Mode) -> Problem) {
        match answer {
            Ok(reading) => {
                self.after = Some(reading.mode);
                self.problem = (reading.mode != mode).then(|| wrong(&self.gpu, reading.mode));
            }
            Err(error) => {
                let declined =
                    matches!(error, DriverError::NotSupported | DriverError::NoPermission);
                self.after = self.before.filter(|_| declined);
                self.problem = Some(error.about(&self.gpu));
            }
        }
    }
}

/// The problem to report: a node fault before any refusal.
pub fn worst(moves: &[Move]) -> Option<Problem> {
    let problems = moves.iter().filter_map(|moved| moved.problem.as_ref());
    problems
        .min_by_key(|problem| !problem.cause.is_node_fault(true))
        .cloned()
}

impl Work<'_> {
    pub(super) fn run(&mut self, calls: &[Call]) -> Vec<Answer> {
        let answers = self.session.run(calls);
        let mut metrics = lock(&self.engine.metrics);
        answers
            .iter()
            .flatten()
            .for_each(|reading| metrics.saw(&reading.gpu, reading.mode));
        answers
    }

    /// Reads each GPU and then drives it to its mode.
    pub(super) fn read_and_drive(&mut self, targets: &[(&GpuId, Mode)]) -> Vec<Move> {
        let answers = self.read(&targets.iter().map(|(gpu, _)| *gpu).collect::<Vec<_>>());
        self.drive(targets, answers)
    }

    /// Brings each GPU from its state in `now` to its mode. One that is there already is left alone, since a GPU
    /// with MIG refuses even that.
    pub(super) fn drive(&mut self, targets: &[(&GpuId, Mode)], now: Vec<Answer>) -> Vec<Move> {
        let mut moves = Vec::new();
        let mut to_set = Vec::new();
        for ((gpu, mode), answer) in targets.iter().zip(now) {
            let mut moved = Move {
                gpu: (*gpu).clone(),
                before: None,
                after: None,
                problem: None,
            };
            match answer {
                Err(error) => moved.problem = Some(error.about(gpu)),
                Ok(reading) => {
                    (moved.gpu, moved.before, moved.after) =
                        (reading.gpu, Some(reading.mode), Some(reading.mode));
                    if reading.mode != *mode && reading.mig {
                        moved.problem = Some(Cause::Mig.says(format!("{gpu} is split with MIG")));
                    } else if reading.mode != *mode {
                        to_set.push((moves.len(), *mode, reading.persistent));
                    }
                }
            }
            moves.push(moved);
        }

        let calls = to_set.iter().map(|(at, mode, _)| Call::Set {
            gpu: moves[*at].gpu.clone(),
            mode: *mode,
        });
        for ((at, mode, _), answer) in to_set.iter().zip(self.run(&calls.collect::<Vec<_>>())) {
            moves[*at].judge(answer, *mode, |gpu, seen| {
                Cause::ReadBack.says(format!(
                    "{gpu} accepted {mode} but reads back as {seen}; an admin must reset it"
                ))
            });
        }

        // Without persistence mode a driver may drop the mode when its last client leaves, so leave and look again.
        // DEFAULT is what it would drop to, so that mode needs no second look, and proves nothing.
        to_set.retain(|(at, mode, persistent)| {
            !persistent && *mode != Mode::P2p && moves[*at].problem.is_none()
        });
        let must_look_again = !to_set.is_empty() && !self.driver_is_known_to_keep_modes();
        if must_look_again {
            self.session.close();
            let all_have_left = self.engine.driver.is_unused();
            let calls = to_set.iter().map(|(at, ..)| Call::Read {
                gpu: moves[*at].gpu.clone(),
                processes: true,
            });
            let answers = self.run(&calls.collect::<Vec<_>>());
            // Any client that stayed on a GPU would have kept its mode alive.
            let is_empty =
                |reading: &Reading| reading.processes.as_ref().is_some_and(Vec::is_empty);
            let is_proof = all_have_left && answers.iter().flatten().all(is_empty);
            for ((at, mode, _), answer) in to_set.iter().zip(answers) {
                moves[*at].judge(answer, *mode, |gpu, _| {
                    Cause::Forgotten.says(format!(
                        "{gpu} forgets {mode} mode because persistence mode is off; an admin must start \
                         nvidia-persistenced"
                    ))
                });
            }
            if is_proof && to_set.iter().all(|(at, ..)| moves[*at].problem.is_none()) {
                self.note_that_driver_keeps_modes();
            }
        }
        moves
    }
}
