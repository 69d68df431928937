//! What a batch step asks the controller before its script starts.

use std::io;
use std::time::Duration;

use gpu_mode_common::stopping::{Question, STILL_WAITING, Wait};
use gpu_mode_common::text::message;
use gpu_mode_common::verdict::Verdict;

use crate::commands::{Commands, is_controller_away, persist};
use crate::stop::job::{Listing, Prologs, QueuedJob};

/// A pause is a fifth of the wait so far, within these limits. So the script starts soon after the
/// last prolog, and a long one costs the controller few calls.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// One batch step's question.
pub struct BatchStep<'a> {
    pub slurm: &'a dyn Commands,
    pub verdict: &'a Verdict,
    pub question: Question,
    pub wait: Wait,
    /// A prolog that has run this long may have refused the job and given up on the controller.
    pub long_prolog: Duration,
}

fn pause_after(waited: Duration) -> Duration {
    (waited / 5).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

fn prologs_still_run() -> io::Error {
    io::Error::new(io::ErrorKind::WouldBlock, "their prologs have not ended")
}

impl BatchStep<'_> {
    /// Only a job that is due a mode waits for a controller that is away.
    fn fetch(&self) -> io::Result<Listing> {
        let attempt = || Listing::fetch(self.slurm, self.verdict.facts());
        match self.question {
            Question::OtherNodes => persist(self.slurm, &attempt),
            Question::ModeElsewhere | Question::EarlierRefusal => attempt(),
        }
    }

    /// Asks each node itself, where the controller's word is not enough. slurmd starts a step only
    /// after the job's prolog, and our task hook fails one whose job was refused there.
    fn run_empty_steps(&self, listing: &Listing) -> io::Result<()> {
        for component in &listing.components {
            let job = format!("--jobid={}", component.id);
            let nodes = format!("--nodes={}", component.nodes);
            let tasks = format!("--ntasks={}", component.nodes);
            let words = [
                &job,
                &nodes,
                &tasks,
                "--ntasks-per-node=1",
                "--overlap",
                "--gres=none",
                "--mpi=none",
                "--chdir=/",
                "--job-name=gpu-mode",
                "/bin/true",
            ];
            let finished = self.slurm.run_as(self.verdict.facts(), "srun", &words)?;
            finished.into_output()?;
        }
        Ok(())
    }

    /// The job once all its prologs have ended. One that has refused it may still be about to
    /// requeue it, so the script's step must not fail any sooner.
    fn after_all_prologs(&self) -> io::Result<QueuedJob> {
        let mut waited = Duration::ZERO;
        let mut nodes_answer = None;
        loop {
            let listing = self.fetch()?;
            let job = &listing.leader;
            if !job.is_running || self.question == Question::EarlierRefusal {
                return Ok(listing.leader);
            }
            let is_refused = job.comment.line_of(job.run).is_some();
            match (listing.prologs(), nodes_answer.take()) {
                (Prologs::Running, _) => {}
                (_, Some(Ok(()))) => return Ok(listing.leader),
                (Prologs::Ended, _) if is_refused => return Ok(listing.leader),
                (Prologs::Ended, _) if job.time_used < self.long_prolog => {
                    return Ok(listing.leader);
                }
                // srun gives up on a prolog that takes longer than about 20 seconds.
                (_, Some(Err(error))) if is_controller_away(&error) => {}
                (_, Some(Err(_))) if is_refused => return Ok(listing.leader),
                (_, Some(Err(error))) => return Err(error),
                (_, None) => nodes_answer = Some(self.run_empty_steps(&listing)),
            }
            if nodes_answer.is_none() {
                self.slurm
                    .pause(pause_after(waited))
                    .map_err(|_| prologs_still_run())?;
                waited += pause_after(waited);
            }
        }
    }

    /// An error is the line with which the batch step fails, or after a brief wait the line that
    /// says what it still waits for.
    pub fn ask(&self) -> Result<(), String> {
        let job = match self.after_all_prologs() {
            Ok(job) => job,
            Err(error) => return self.without_answer(&error),
        };
        match &job.comment.ours {
            // A job that no longer runs may have been requeued since this step was launched.
            Some(line) if line.run == job.run || !job.is_running => Err(line.message.clone()),
            None if !job.is_running && self.question == Question::OtherNodes => Err(message(
                &self.verdict.facts().node,
                "the job was stopped before its script started",
            )),
            Some(_) if job.run > 1 => {
                let _ = job.update(self.slurm, "AdminComment", &job.comment.sites_text);
                Ok(())
            }
            Some(_) | None => Ok(()),
        }
    }

    fn without_answer(&self, error: &io::Error) -> Result<(), String> {
        let is_binding = self.question == Question::OtherNodes;
        match self.wait {
            Wait::Brief if error.kind() == io::ErrorKind::WouldBlock => Err(format!(
                "{STILL_WAITING}the prologs of the job's other nodes, which set its GPUs' mode"
            )),
            Wait::Brief if is_binding && is_controller_away(error) => Err(format!(
                "{STILL_WAITING}the controller, to learn whether the job's other nodes have its mode"
            )),
            _ if is_binding => Err(no_answer(self.verdict, error)),
            _ => Ok(()),
        }
    }
}

/// The line for a batch step that could not learn what the other nodes did.
pub fn no_answer(verdict: &Verdict, error: &io::Error) -> String {
    let text = format!(
        "cannot learn whether the job's other nodes have its mode ({error}); submit it again"
    );
    message(&verdict.facts().node, &text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_starts_soon_after_its_last_prolog() {
        let next_look = |waited: &Duration| Some(*waited + pause_after(*waited));
        for prolog in [1, 4, 10, 600].map(Duration::from_secs) {
            let mut looks = std::iter::successors(Some(Duration::ZERO), next_look);
            let start = looks.find(|look| *look > prolog).unwrap();
            assert!(start <= prolog * 5 / 4, "{start:?} after {prolog:?}");
        }
    }
}
