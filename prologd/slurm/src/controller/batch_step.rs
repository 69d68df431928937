//! What a batch step asks the controller before its script starts.

use std::io;
use std::time::Duration;

use gpu_mode_job::text::message;
use gpu_mode_job::verdict::Facts;

use crate::controller::commands::{Commands, is_controller_away, persist};
use crate::controller::glance::Glance;
use crate::controller::listing::{Listing, Prologs, QueuedJob};
use crate::program;

/// A job's prologs start together and mostly end together. After this long, the first look at the
/// job is therefore also the last.
pub const BEFORE_FIRST_LOOK: Duration = Duration::from_millis(300);
/// A later pause is a quarter of the time that the job has had, within these limits. So the script
/// starts soon after the last prolog, and a long one costs the controller few calls.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// The end of an `srun` command for a step that takes nothing from the job's own.
pub const EMPTY_STEP: [&str; 6] = [
    "--overlap",
    "--gres=none",
    "--mpi=none",
    "--chdir=/",
    "--job-name=gpu-mode",
    "/bin/true",
];

fn pause_after(waited: Duration) -> Duration {
    (waited / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

/// Waits for the job's prologs. True is the usual end, after which there is nothing more to ask.
fn ends_in_order(slurm: &dyn Commands, job: &Facts, long_prolog: Duration) -> io::Result<bool> {
    loop {
        let glance = Glance::at(slurm, job.het_leader.unwrap_or(job.job_id))?;
        let is_own = job.het_leader.is_some() || glance.is_of_one_job();
        if !is_own || !glance.is_in_prolog() {
            return Ok(glance.is_in_order() && glance.time_used() < long_prolog);
        }
        slurm.pause(pause_after(glance.time_used()))?;
    }
}

/// The job once the controller shows no prolog as running. One that has refused the job may be about
/// to requeue it, so the script's step must not fail any sooner.
fn wait_for_controller(slurm: &dyn Commands, job: &Facts) -> io::Result<Listing> {
    loop {
        let listing = Listing::fetch(slurm, job)?;
        if !listing.leader.is_running || listing.prologs() != Prologs::Running {
            return Ok(listing);
        }
        slurm.pause(pause_after(listing.leader.time_used))?;
    }
}

/// Asks each node itself. slurmd starts a step only after the job's prolog, and our plugin fails
/// one whose job was refused there.
fn run_empty_steps(slurm: &dyn Commands, job: &Facts, listing: &Listing) -> io::Result<()> {
    for component in &listing.components {
        let size = [
            &format!("--jobid={}", component.id),
            &format!("--nodes={}", component.nodes),
            &format!("--ntasks={}", component.nodes),
            "--ntasks-per-node=1",
        ];
        let words = [&size[..], &EMPTY_STEP].concat();
        program::successful(slurm.run_as(job, "srun", &words)?)?;
    }
    Ok(())
}

fn is_stopped(job: &QueuedJob) -> bool {
    !job.is_running || job.comment.line_of(job.run).is_some()
}

/// The job once all its prologs have ended, or `None` if it is plainly in order. A prolog that has lasted
/// `long_prolog` may have refused the job without being able to tell the controller.
pub fn after_all_prologs(
    slurm: &dyn Commands,
    job: &Facts,
    long_prolog: Duration,
) -> io::Result<Option<QueuedJob>> {
    slurm.pause(BEFORE_FIRST_LOOK)?;
    if persist(slurm, || ends_in_order(slurm, job, long_prolog))? {
        return Ok(None);
    }
    // srun times out on a prolog that takes more than about 20 seconds, and is then run again.
    persist(slurm, || {
        let listing = wait_for_controller(slurm, job)?;
        let leader = &listing.leader;
        let is_sure = listing.prologs() == Prologs::Ended
            && (leader.time_used < long_prolog || is_stopped(leader));
        if is_sure || !leader.is_running {
            return Ok(Some(listing.leader));
        }
        let nodes_answer = run_empty_steps(slurm, job, &listing);
        let leader = wait_for_controller(slurm, job)?.leader;
        match nodes_answer {
            Err(error) if is_controller_away(&error) || !is_stopped(&leader) => Err(error),
            Ok(()) | Err(_) => Ok(Some(leader)),
        }
    })
}

/// The job as it is now.
pub fn without_waiting(slurm: &dyn Commands, job: &Facts) -> io::Result<QueuedJob> {
    Ok(Listing::fetch(slurm, job)?.leader)
}

/// The line with which the batch step fails, if the job has been stopped. Otherwise an earlier run's
/// reason is taken out of its comment.
pub fn refusal_of(slurm: &dyn Commands, job: &QueuedJob, node: &str) -> Option<String> {
    match &job.comment.ours {
        // A job that no longer runs may have been requeued since this step was launched.
        Some(line) if is_stopped(job) => Some(line.message.clone()),
        None if !job.is_running => Some(message(
            node,
            "the job was stopped before its script started",
        )),
        Some(_) if job.run > 1 => {
            let _ = job.update(slurm, "AdminComment", &job.comment.sites_text);
            None
        }
        Some(_) | None => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_starts_soon_after_its_last_prolog_and_after_few_looks() {
        let next_look = |waited: &Duration| Some(*waited + pause_after(*waited));
        for (seconds, most_looks) in [(0, 1), (1, 2), (4, 5), (8, 8), (10, 9), (600, 157)] {
            let prolog = Duration::from_secs(seconds);
            let looks = std::iter::successors(Some(BEFORE_FIRST_LOOK), next_look);
            let start = looks.take(most_looks).find(|look| *look > prolog).unwrap();
            assert!(
                start - prolog <= SHORTEST_PAUSE.max(prolog / 4),
                "{start:?} after {prolog:?}"
            );
        }
    }
}
