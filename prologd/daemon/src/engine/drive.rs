//! Sets modes and proves that they took.

use gpu_mode_core::audit::GpuChange;
use gpu_mode_core::cause::Cause;
use gpu_mode_core::gpu::GpuId;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::lock;
use gpu_mode_job::mode::ComputeMode;

use super::work::Work;
use crate::nvml::{Answer, Call, Detail, DriverError, Reading};

/// What became of one GPU.
pub struct Move {
    pub gpu: GpuId,
    pub before: Option<ComputeMode>,
    pub after: Option<ComputeMode>,
    pub problem: Option<Problem>,
}

impl Move {
    pub fn change(&self) -> GpuChange {
        GpuChange::new(&self.gpu, self.before, self.after)
    }

    /// Takes in what the driver said of a GPU that should now be in `mode`.
    fn judge(
        &mut self,
        answer: Answer,
        mode: ComputeMode,
        wrong: fn(&GpuId, ComputeMode, ComputeMode) -> Problem,
    ) {
        match answer {
            Ok(reading) => {
                self.after = Some(reading.mode);
                self.problem = (reading.mode != mode)
                    .then(|| wrong(&self.gpu, mode, reading.mode).on_gpu(self.gpu.minor));
            }
            Err(error) => {
                let declined =
                    matches!(error, DriverError::NotSupported | DriverError::NoPermission);
                self.after = self.before.filter(|_| declined);
                self.problem = Some(error.about_gpu(&self.gpu));
            }
        }
    }
}

/// A set that is to be made.
struct Set {
    /// Its place among the moves.
    at: usize,
    mode: ComputeMode,
    is_persistent: bool,
}

fn reads_back_wrong(gpu: &GpuId, mode: ComputeMode, seen: ComputeMode) -> Problem {
    Problem::new(
        Cause::ReadBack,
        format!("{gpu} accepted {mode} but reads back as {seen}"),
    )
    .advise("an admin must reset it")
}

fn forgets(gpu: &GpuId, mode: ComputeMode, _seen: ComputeMode) -> Problem {
    Problem::new(
        Cause::Forgotten,
        format!("{gpu} forgets {mode} mode because persistence mode is off"),
    )
    .advise("an admin must start nvidia-persistenced")
}

/// The problem to report: a node fault before any refusal.
pub fn worst(moves: &[Move]) -> Option<Problem> {
    let problems = moves.iter().filter_map(|moved| moved.problem.as_ref());
    problems
        .min_by_key(|problem| problem.cause.is_refusal())
        .cloned()
}

impl Work<'_> {
    pub(super) fn run(&mut self, calls: &[Call]) -> Vec<Answer> {
        let answers = self.session.run(calls);
        let mut metrics = lock(&self.engine.metrics);
        for (call, answer) in calls.iter().zip(&answers) {
            match (call, answer) {
                (_, Ok(reading)) => metrics.saw(&reading.gpu, reading.mode),
                (Call::Read { gpu, .. }, Err(_)) => metrics.missed(gpu.minor),
                (_, Err(error)) if error.about("").cause.is_refusal() => {}
                (_, Err(_)) => metrics.missed(call.gpu().minor),
            }
        }
        answers
    }

    /// Reads each GPU and then drives it to its mode.
    pub(super) fn read_and_drive(&mut self, targets: &[(&GpuId, ComputeMode)]) -> Vec<Move> {
        let answers = self.read(&targets.iter().map(|(gpu, _)| *gpu).collect::<Vec<_>>());
        self.drive(targets, answers)
    }

    /// Brings each GPU from its state in `now` to its mode. One that is there already is left
    /// alone, since a GPU with MIG refuses even that.
    pub(super) fn drive(
        &mut self,
        targets: &[(&GpuId, ComputeMode)],
        now: Vec<Answer>,
    ) -> Vec<Move> {
        let (mut moves, mut sets) = (Vec::new(), Vec::new());
        for (&(gpu, mode), answer) in targets.iter().zip(now) {
            let reading = match answer {
                Ok(reading) => reading,
                Err(error) => {
                    moves.push(Move {
                        gpu: gpu.clone(),
                        before: None,
                        after: None,
                        problem: Some(error.about_gpu(gpu)),
                    });
                    continue;
                }
            };
            let mut problem = None;
            if reading.mode != mode && reading.mig {
                problem = Some(Problem::new(Cause::Mig, format!("{gpu} is split with MIG")));
            } else if reading.mode != mode {
                sets.push(Set {
                    at: moves.len(),
                    mode,
                    is_persistent: reading.persistent,
                });
            }
            moves.push(Move {
                gpu: reading.gpu,
                before: Some(reading.mode),
                after: Some(reading.mode),
                problem,
            });
        }

        let calls: Vec<Call> = sets
            .iter()
            .map(|set| Call::Set {
                gpu: moves[set.at].gpu.clone(),
                mode: set.mode,
            })
            .collect();
        for (set, answer) in sets.iter().zip(self.run(&calls)) {
            moves[set.at].judge(answer, set.mode, reads_back_wrong);
        }

        // Without persistence mode, a driver may drop the mode when its last client leaves. DEFAULT
        // is what it would drop to, so that mode needs no second reading, and proves nothing.
        sets.retain(|set| {
            !set.is_persistent
                && set.mode != ComputeMode::Default
                && moves[set.at].problem.is_none()
        });
        let must_read_again = !sets.is_empty() && !self.driver_is_known_to_keep_modes();
        if must_read_again {
            self.read_in_new_session(&sets, &mut moves);
        }
        moves
    }

    fn read_in_new_session(&mut self, sets: &[Set], moves: &mut [Move]) {
        self.session.close();
        let all_have_left = self.engine.parts.driver.is_unused();
        let calls: Vec<Call> = sets
            .iter()
            .map(|set| Call::Read {
                gpu: moves[set.at].gpu.clone(),
                detail: Detail::Processes,
            })
            .collect();
        let answers = self.run(&calls);
        // Any client that stayed on a GPU would have kept its mode alive.
        let is_empty = |reading: &Reading| reading.processes.as_ref().is_some_and(Vec::is_empty);
        let is_proof = all_have_left && answers.iter().flatten().all(is_empty);
        for (set, answer) in sets.iter().zip(answers) {
            moves[set.at].judge(answer, set.mode, forgets);
        }
        if is_proof && sets.iter().all(|set| moves[set.at].problem.is_none()) {
            self.remember_that_driver_keeps_modes();
        }
    }
}
