//! What a batch step asks the controller before its script starts.

use std::io;
use std::time::Duration;

use gpu_mode_common::stopping::Question;
use gpu_mode_common::text::message;
use gpu_mode_common::verdict::Verdict;

use crate::commands::{Commands, persist};
use crate::stop::job::{Job, Listing};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The job once every prolog has ended, or one has refused it. With `PrologFlags=DeferBatch` that
/// takes one call, except that Slurm does not wait for the later components of a heterogeneous job.
fn after_all_prologs(slurm: &dyn Commands, verdict: &Verdict) -> io::Result<Job> {
    let mut pause = FIRST_PAUSE;
    loop {
        let listing = persist(slurm, &|| Listing::fetch(slurm, verdict.facts()))?;
        let job = listing.leader;
        if !listing.has_prolog_running || job.comment.line_of(job.run).is_some() {
            return Ok(job);
        }
        slurm.pause(pause)?;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Asks the question. An error is the line with which the batch step fails.
pub fn ask(slurm: &dyn Commands, verdict: &Verdict, question: Question) -> Result<(), String> {
    let answer = match question {
        Question::EarlierRefusal => {
            Listing::fetch(slurm, verdict.facts()).map(|listing| listing.leader)
        }
        Question::OtherComponents | Question::OtherNodes => after_all_prologs(slurm, verdict),
    };
    let job = match answer {
        Ok(job) => job,
        Err(error) if question == Question::OtherNodes => return Err(no_answer(verdict, &error)),
        Err(_) => return Ok(()),
    };
    match &job.comment.ours {
        None => Ok(()),
        Some(line) if line.run == job.run => Err(line.message.clone()),
        // Another node has requeued the job since this step was launched.
        Some(line) if !job.is_running => Err(line.message.clone()),
        Some(_) => {
            let _ = job.update(slurm, "AdminComment", &job.comment.sites_text);
            Ok(())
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
