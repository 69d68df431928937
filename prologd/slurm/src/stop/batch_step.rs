//! What a batch step asks the controller before its script starts.

use std::io;
use std::time::Duration;

use gpu_mode_common::stopping::Question;
use gpu_mode_common::text::message;
use gpu_mode_common::verdict::Verdict;

use crate::commands::{Commands, persist};
use crate::stop::job::{Listing, QueuedJob};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Only a job that has named a mode waits for a controller that is away.
fn fetch(slurm: &dyn Commands, verdict: &Verdict, question: Question) -> io::Result<Listing> {
    let attempt = || Listing::fetch(slurm, verdict.facts());
    match question {
        Question::OtherNodes => persist(slurm, &attempt),
        Question::OtherComponents | Question::EarlierRefusal => attempt(),
    }
}

/// The job once every prolog has ended, or one has refused it. With `PrologFlags=DeferBatch` that
/// takes one call, except that Slurm does not wait for the later components of a heterogeneous job.
fn after_all_prologs(
    slurm: &dyn Commands,
    verdict: &Verdict,
    question: Question,
) -> io::Result<QueuedJob> {
    let mut pause = FIRST_PAUSE;
    loop {
        let listing = fetch(slurm, verdict, question)?;
        let job = listing.leader;
        let is_settled = !listing.has_prolog_running || job.comment.line_of(job.run).is_some();
        if is_settled || question == Question::EarlierRefusal {
            return Ok(job);
        }
        slurm.pause(pause)?;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Asks the question. An error is the line with which the batch step fails.
pub fn ask(slurm: &dyn Commands, verdict: &Verdict, question: Question) -> Result<(), String> {
    let job = match after_all_prologs(slurm, verdict, question) {
        Ok(job) => job,
        Err(error) if question == Question::OtherNodes => return Err(no_answer(verdict, &error)),
        Err(_) => return Ok(()),
    };
    match &job.comment.ours {
        // A job that no longer runs may have been requeued since this step was launched.
        Some(line) if line.run == job.run || !job.is_running => Err(line.message.clone()),
        None if !job.is_running && question == Question::OtherNodes => Err(message(
            &verdict.facts().node,
            "the job was stopped before its script started",
        )),
        Some(_) if job.run > 1 => {
            let _ = job.update(slurm, "AdminComment", &job.comment.sites_text);
            Ok(())
        }
        Some(_) | None => Ok(()),
    }
}

/// The line for a batch step that could not learn what the other nodes did.
pub fn no_answer(verdict: &Verdict, error: &io::Error) -> String {
    let text = format!(
        "cannot learn whether the job's other nodes have its mode ({error}); submit it again"
    );
    message(&verdict.facts().node, &text)
}
