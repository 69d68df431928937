//! What one call of `scontrol show job` tells of a job. `squeue` makes two, since it also asks for
//! the partitions.
//!
//! A user can add words to this output through the job's name or comment, and cannot take any away.
//! So a job is only taken to be in order if every word of a kind says so, and all else is left to `squeue`.

use std::io;
use std::time::Duration;

use gpu_mode_core::hostlist;

use crate::controller::admin_comment;
use crate::controller::commands::{Commands, is_controller_away, output};
use crate::controller::listing::parse_time_used;

/// Of one job, or of all components of a heterogeneous one. An array's own id shows all its elements.
pub struct Glance(String);

impl Glance {
    /// It fails only if the controller is away. After any other error, such as for an array that is too
    /// long to print, it shows nothing.
    pub fn at(slurm: &dyn Commands, job_id: u32) -> io::Result<Glance> {
        match output(slurm, "scontrol", &["show", "job", &job_id.to_string()]) {
            Err(error) if is_controller_away(&error) => Err(error),
            text => Ok(Glance(text.unwrap_or_default())),
        }
    }

    fn values(&self, key: &str) -> Vec<&str> {
        let words = self.0.split_whitespace();
        words.filter_map(|word| word.strip_prefix(key)).collect()
    }

    fn all_are(&self, key: &str, wanted: &str) -> bool {
        let values = self.values(key);
        !values.is_empty() && values.iter().all(|value| *value == wanted)
    }

    pub fn time_used(&self) -> Duration {
        let times = self.values("RunTime=").into_iter().map(parse_time_used);
        times.max().unwrap_or_default()
    }

    /// Whether it is sure to be running on this node.
    pub fn is_running_on(&self, node: &str) -> bool {
        let is_here = matches!(self.values("NodeList=")[..], [nodes] if hostlist::contains(nodes, node) == Some(true));
        is_here && self.all_are("JobState=", "RUNNING")
    }

    pub fn is_of_one_job(&self) -> bool {
        self.values("Reason=").len() == 1
    }

    /// Whether any job that it shows is waiting for a prolog.
    pub fn is_in_prolog(&self) -> bool {
        self.all_are("JobState=", "RUNNING") && self.values("Reason=").contains(&"Prolog")
    }

    /// Whether all its prologs have ended well, and it has been neither held nor refused.
    pub fn is_in_order(&self) -> bool {
        self.all_are("JobState=", "RUNNING")
            && self.all_are("Reason=", "None")
            && self.all_are("ExitCode=", "0:0")
            && !self.values("EligibleTime=").contains(&"Unknown")
            && !self.0.contains(admin_comment::START)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: &str = "JobId=1 JobName=a\n JobState=RUNNING Reason=None\n ExitCode=0:0\n \
                       RunTime=00:01:05\n EligibleTime=2026-12-25T10:00:00\n";

    fn with(old: &str, new: &str) -> Glance {
        assert!(JOB.contains(old), "{old}");
        Glance(JOB.replace(old, new))
    }

    #[test]
    fn only_a_job_with_nothing_unusual_is_in_order() {
        assert!(Glance(JOB.to_owned()).is_in_order());
        assert_eq!(Glance(JOB.to_owned()).time_used(), Duration::from_secs(65));
        for (old, new) in [
            ("RUNNING", "COMPLETING"),
            ("None", "Prolog"),
            ("None", "JobHeldUser"),
            ("0:0\n", "1:0\n"),
            ("2026-12-25T10:00:00", "Unknown"),
            (
                "JobName=a",
                "JobName=a\n AdminComment=gpu-mode: n2: no [run 1]",
            ),
            (
                "Reason=None",
                "Reason=Prolog\n Comment=\n JobState=RUNNING Reason=None",
            ),
            (JOB, ""),
        ] {
            assert!(!with(old, new).is_in_order(), "{new}");
        }
    }

    #[test]
    fn a_name_or_a_sibling_shows_as_a_second_job() {
        let in_prolog = with("None", "Prolog");
        assert!(in_prolog.is_in_prolog() && in_prolog.is_of_one_job());
        assert!(!with("JobName=a", "JobName=a Reason=Prolog").is_of_one_job());
        assert!(!Glance(format!("{JOB}{}", in_prolog.0)).is_of_one_job());
    }

    #[test]
    fn a_comment_cannot_keep_a_job_on_a_node() {
        let on = |nodes: &str| with("JobName=a", nodes);
        assert!(on("ReqNodeList=n3 NodeList=n[1-2]").is_running_on("n1"));
        assert!(!on("ReqNodeList=n3 NodeList=n[1-2]").is_running_on("n3"));
        assert!(!on("NodeList=n2 Comment= NodeList=n1").is_running_on("n1"));
        assert!(!on("NodeList=n1 JobState=COMPLETED").is_running_on("n1"));
    }
}
