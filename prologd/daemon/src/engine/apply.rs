//! Gives a job its mode: decide, record, set, read back, audit, and on any failure roll back.

use gpu_mode_common::verdict::Outcome;

use super::claims::Key;
use super::drive::{self, Move};
use super::plan::{self, Wish};
use super::{Answered, Engine, Work};
use crate::nvml::{Call, Reading};
use gpu_mode_common::mode::Mode;
use gpu_mode_shared::allocation::Allocation;
use gpu_mode_shared::audit::{Event, GpuChange, Record};
use gpu_mode_shared::ledger::{HeldGpu, Holding, Job, Ledger, Phase, RunId};
use gpu_mode_shared::policy::{Facts, Grant, Source};
use gpu_mode_shared::problem::{Cause, Problem};
use gpu_mode_shared::protocol::{Applied, Apply};
use gpu_mode_shared::util::lock;

impl Engine {
    /// Idempotent: asked again for the same run, it checks the GPUs and mends them.
    pub fn apply(&self, request: &Apply) -> Answered<'_, Applied> {
        let mut work = self.work(None);
        let (mut applied, mut wanted) = (Applied::default(), request.asked);
        match work.apply(request, &mut wanted) {
            Ok(notices) => (applied.grant, applied.notices) = (wanted, notices),
            Err(problem) => {
                work.audit_denial(&request.job, wanted, &problem);
                applied.problem = Some(problem);
            }
        }
        let ledger = lock(&self.ledger);
        applied.held = ledger
            .holdings
            .iter()
            .any(|held| held.job.id.job_id == request.job.id.job_id);
        let holding = ledger
            .get(request.job.id)
            .filter(|_| applied.grant.is_some());
        applied.minors =
            holding.map(|holding| holding.gpus.iter().map(|gpu| gpu.id.minor).collect());
        work.answer(applied)
    }

    /// Whether the job's prolog or step still waits for an answer. A request can outlive the hook that sent it.
    pub(super) fn is_awaited(&self, id: RunId) -> bool {
        let verdict = self
            .jobs
            .read(id.job_id)
            .filter(|verdict| verdict.run == id.run);
        id.is_admin()
            || verdict.is_some_and(|verdict| !matches!(verdict.outcome, Outcome::Refused(_)))
    }

    /// Whether the job is being given a GPU that the ledger still has under another job. Costs no NVML session.
    fn finds_leftovers(&self, job: &Job, allocation: &Allocation) -> bool {
        let inventory = self.inventory().unwrap_or_default();
        let minors = match allocation.resolve(&inventory) {
            Ok(gpus) => gpus.iter().map(|gpu| gpu.id.minor).collect(),
            Err(_) => allocation.minors(),
        };
        let ledger = lock(&self.ledger);
        let mut displaced = ledger
            .holdings
            .iter()
            .filter(|other| plan::displaces(job, allocation.part, other));
        displaced.any(|other| other.gpus.iter().any(|gpu| minors.contains(&gpu.id.minor)))
    }
}

impl Work<'_> {
    /// Audits a problem that came before any change. [`Work::roll_back`] audits those that came after.
    pub(super) fn audit_denial(&mut self, job: &Job, grant: Option<Grant>, problem: &Problem) {
        let audited = self
            .records
            .last()
            .is_some_and(|last| last.reason.as_ref() == Some(&problem.text));
        if grant.is_some() && !audited {
            self.audit(Record::denial(job, grant, problem));
        }
    }

    /// Returns the notices. `wanted` becomes the mode that was tried, which may be a default.
    fn apply(
        &mut self,
        request: &Apply,
        wanted: &mut Option<Grant>,
    ) -> Result<Vec<String>, Problem> {
        let Apply {
            job,
            groups,
            asked,
            allocation,
        } = request;
        let _job = self.claim(vec![Key::Job(job.id.job_id)])?;
        self.finish_interrupted(job.id)?;
        let earlier = lock(&self.engine.ledger).get(job.id).cloned();
        let facts = Facts {
            job,
            groups,
            gpus: allocation.positions.len(),
        };
        *wanted = match (earlier.as_ref().map(|earlier| earlier.grant), asked) {
            (Some(has), Some(asked)) if has.source.is_named() && has.mode != asked.mode => {
                return Err(Problem::step_conflict(has.mode, asked.mode));
            }
            (Some(has), _) if has.source.is_named() || asked.is_none() => Some(has),
            (_, None) if allocation.part.is_some() => None,
            _ => self.config.policy.decide(&facts, *asked)?,
        };

        let Some(grant) = *wanted else {
            if !self.engine.finds_leftovers(job, allocation) {
                return Ok(Vec::new());
            }
            let located = self.locate(allocation, false);
            return match located
                .and_then(|mut it| self.reclaim_for(job, allocation.part, &mut it.readings))
            {
                Err(problem) if problem.cause.is_node_fault(false) => Err(problem),
                Err(problem) => Ok(vec![format!(
                    "an earlier job's mode may still be on this job's GPUs: {problem}"
                )]),
                Ok(()) => Ok(Vec::new()),
            };
        };
        // A step that names the default in force only makes it the job's own, which costs no NVML session.
        // The verdict says whether it is in force: after a failed step, the ledger only says that it should be.
        let in_force = || {
            self.engine
                .jobs
                .read(job.id.job_id)
                .and_then(|verdict| verdict.in_force)
        };
        let is_default =
            |has: Grant| has.mode == grant.mode && has != grant && in_force() == Some(grant.mode);
        if let Some(earlier) = earlier.filter(|earlier| is_default(earlier.grant)) {
            let _gpus = self.claim(Key::gpus(earlier.gpus.iter().map(|gpu| &gpu.id)))?;
            let unchanged = |ledger: &mut Ledger| {
                ledger
                    .get(job.id)
                    .filter(|now| **now == earlier && now.phase == Phase::Held)
                    .ok_or_else(ended)?;
                ledger.put(Holding {
                    grant,
                    ..earlier.clone()
                });
                Ok(())
            };
            return self.engine.promise(unchanged).map(|()| Vec::new());
        }

        let layout = &allocation.layout;
        let mut located = self.locate(
            allocation,
            !layout.shareable.is_empty() || grant.mode == Mode::Exclusive,
        )?;
        let shareable = layout
            .shareable
            .iter()
            .flat_map(|at| layout.gpu_at(*at, &located.inventory));
        let shareable: Vec<_> = shareable.map(|gpu| gpu.id.uuid.clone()).collect();
        let baseline = self.config.policy.baseline;
        let wish = Wish {
            job,
            grant,
            part: allocation.part,
            shareable: &shareable,
            baseline,
        };
        if !grant.source.is_named() && located.readings.iter().any(|reading| reading.mig) {
            *wanted = None;
            return Ok(Vec::new());
        }
        self.reclaim_for(job, allocation.part, &mut located.readings)?;
        let notices = [
            plan::strangers(&wish, &located.readings),
            self.peer_notice(&wish, &located.readings)?,
        ];
        self.settle(&wish, &located.readings)?;
        Ok(notices.into_iter().flatten().collect())
    }

    fn peer_notice(
        &mut self,
        wish: &Wish<'_>,
        readings: &[Reading],
    ) -> Result<Option<String>, Problem> {
        if wish.grant.mode != Mode::P2p
            || wish.grant.source == Source::Baseline
            || wish.part.is_some()
        {
            return Ok(None);
        }
        let id = |reading: &Reading| reading.gpu.clone();
        let to_later = |at: usize| Call::Peers {
            gpu: id(&readings[at - 1]),
            others: readings[at..].iter().map(id).collect(),
        };
        let answers = self.run(&(1..readings.len()).map(to_later).collect::<Vec<_>>());
        let peers = readings
            .iter()
            .zip(answers)
            .map(|(from, answer)| answer.map_err(|error| error.about(&from.gpu)));
        Ok(plan::no_peer_path(
            readings,
            &peers.collect::<Result<Vec<_>, _>>()?,
        ))
    }

    /// Brings claimed GPUs, in the state of `readings`, to the wished mode.
    pub(super) fn settle(&mut self, wish: &Wish<'_>, readings: &[Reading]) -> Result<(), Problem> {
        let (engine, id) = (self.engine, wish.job.id);
        let earlier = lock(&engine.ledger).get(id).cloned();
        if earlier
            .as_ref()
            .is_some_and(|earlier| earlier.phase != Phase::Held)
        {
            return Err(ended());
        }
        let holding = plan::holding(&engine.ledger(), wish, readings)?;
        let mending = earlier.is_some_and(|earlier| earlier.grant == wish.grant);
        if mending
            && readings
                .iter()
                .all(|reading| reading.mode == wish.grant.mode)
        {
            return Ok(());
        }
        // An epilog revokes the verdict before it asks, so either it finds this holding or this finds no verdict.
        engine.promise(|ledger| {
            engine
                .is_awaited(id)
                .then(|| ledger.put(holding.clone()))
                .ok_or_else(ended)
        })?;

        let targets: Vec<_> = holding
            .gpus
            .iter()
            .map(|gpu| (&gpu.id, wish.grant.mode))
            .collect();
        let moves = self.drive(&targets, readings.iter().cloned().map(Ok).collect());
        if let Some(problem) = drive::worst(&moves) {
            self.roll_back(holding, &moves, &problem);
            return Err(problem);
        }
        let record = Record::new(
            if mending { Event::Drift } else { Event::Apply },
            wish.job,
            Some(wish.grant),
        );
        self.audit(Record {
            gpus: moves.iter().map(Move::change).collect(),
            ..record
        });
        engine.note(|ledger| {
            ledger.put(Holding {
                phase: Phase::Held,
                ..holding
            })
        });
        Ok(())
    }

    /// Undoes an apply, and audits it in one record. What cannot be undone stays in the ledger.
    pub(super) fn roll_back(&mut self, holding: Holding, tried: &[Move], problem: &Problem) {
        let previous = match holding.phase {
            Phase::Applying { previous } => previous,
            _ => None,
        };
        let way_back = |gpu: &HeldGpu| previous.map_or(gpu.found, |previous| previous.mode);
        let attempt = |gpu: &HeldGpu| tried.iter().find(|moved| moved.gpu.uuid == gpu.id.uuid);
        // Another call on a GPU that hangs would only keep the job's other GPUs waiting.
        let hangs = |gpu: &HeldGpu| {
            attempt(gpu)
                .and_then(|it| it.problem.as_ref())
                .is_some_and(|it| it.cause == Cause::GpuHung)
        };
        let to_undo = holding
            .gpus
            .iter()
            .filter(|gpu| !holding.guest && !hangs(gpu));
        let undone = self.read_and_drive(
            &to_undo
                .map(|gpu| (&gpu.id, way_back(gpu)))
                .collect::<Vec<_>>(),
        );

        let (mut changes, mut left) = (Vec::new(), Vec::new());
        for gpu in &holding.gpus {
            let undo = undone.iter().find(|moved| moved.gpu.uuid == gpu.id.uuid);
            let after = if holding.guest {
                Some(gpu.found)
            } else {
                undo.and_then(|moved| moved.after)
            };
            let pending = after != Some(way_back(gpu));
            let first_seen = attempt(gpu).or(undo.filter(|_| !pending));
            let before = first_seen.map_or(Some(way_back(gpu)), |moved| moved.before);
            changes.push(GpuChange {
                pending,
                ..GpuChange::new(&gpu.id, before, after)
            });
            if pending {
                left.push(HeldGpu {
                    restore_to: gpu.found,
                    ..gpu.clone()
                });
            }
        }
        self.audit(Record {
            gpus: changes,
            ..Record::denial(&holding.job, Some(holding.grant), problem)
        });
        self.engine.note(|ledger| {
            ledger.put(match previous {
                Some(grant) => Holding {
                    grant,
                    phase: Phase::Held,
                    ..holding
                },
                None => Holding {
                    phase: Phase::Stuck,
                    gpus: left,
                    ..holding
                },
            });
        });
    }
}

pub(super) fn ended() -> Problem {
    Cause::Internal.says("this job's hold on its GPUs has ended; submit it again")
}
