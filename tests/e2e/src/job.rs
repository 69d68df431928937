//! A submitted job.

use crate::{Cluster, Matched, Output, wait_for, wait_until};

const ENDS: [&str; 5] = ["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"];

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub(crate) cluster: &'a Cluster,
    pub id: u32,
}

impl Job<'_> {
    /// One of squeue's `--Format` fields, for this job alone.
    #[track_caller]
    pub fn field(&self, name: &str) -> String {
        let rows = self
            .cluster
            .root(&format!(
                "squeue -h -t all -j {} -O 'JobID:0|,{name}:0'",
                self.id
            ))
            .ok()
            .text;
        rows.lines()
            .find_map(|row| row.strip_prefix(&format!("{}|", self.id)))
            .unwrap_or_else(|| panic!("squeue does not list job {}:\n{rows}", self.id))
            .to_owned()
    }

    fn output_file(&self) -> String {
        format!("/work/{}.out", self.id)
    }

    /// What the job has printed so far. Its batch step must have been launched.
    #[track_caller]
    pub fn output(&self) -> Output {
        let text = self.cluster.read(&self.output_file());
        Output::new(&format!("the output of job {}", self.id), &text)
    }

    /// Checks that a job which is pending again, or has ended, printed no "ran".
    #[track_caller]
    pub fn never_ran(&self) {
        let state = self.field("State");
        assert!(
            state == "PENDING" || ENDS.contains(&state.as_str()),
            "job {} is {state}",
            self.id
        );
        // Slurm may have launched the batch step, which then fails with a message.
        if self.cluster.has_file(&self.output_file()) {
            let text = self.output().text;
            assert!(text.lines().all(|line| line != "ran"), "{text}");
        }
    }

    /// Checks that the script has printed nothing so far. Slurm makes the output file as it
    /// launches the batch step, which it may not have done.
    #[track_caller]
    pub fn has_not_begun(&self) {
        if self.cluster.has_file(&self.output_file()) {
            self.output().is("");
        }
    }

    /// Waits until the script is at a `hold` line.
    #[track_caller]
    pub fn held(self) -> Self {
        let at = |mark: &str| {
            self.cluster
                .path(&format!("/work/{mark}-{}", self.id))
                .exists()
        };
        wait_until(&format!("job {} to reach `hold`", self.id), || {
            !at("go") && at("held")
        });
        self
    }

    /// Lets the script go on from `hold`.
    pub fn go(self) -> Self {
        self.cluster.write(&format!("/work/go-{}", self.id), "");
        self
    }

    /// Waits until the job is pending after a requeue. Where a prolog fails, the drain comes
    /// earlier, and Slurm requeues even a job that is cancelled between the two.
    #[track_caller]
    pub fn requeued(self) -> Self {
        wait_until(&format!("Slurm to requeue job {}", self.id), || {
            self.field("RestartCnt") != "0" && self.field("State") == "PENDING"
        });
        self
    }

    /// Spares a requeued job Slurm's two minutes of waiting, and releases it if it is held.
    pub fn start_again(self) -> Self {
        // A job's credential stays revoked for the second in which it was requeued.
        self.cluster
            .root(&format!(
                "scontrol update JobId={0} StartTime=now+2; scontrol release {0}",
                self.id
            ))
            .ok();
        self
    }

    pub fn cancel(self) -> Self {
        self.cluster.root(&format!("scancel {}", self.id)).ok();
        self
    }

    /// Waits for the end of the job and its epilogs, and returns its state.
    #[track_caller]
    pub fn end(&self) -> String {
        wait_for(&format!("job {} to end", self.id), || {
            Some(self.field("State")).filter(|it| ENDS.contains(&it.as_str()))
        })
    }

    #[track_caller]
    pub fn completes(&self) -> Output {
        assert_eq!(self.end(), "COMPLETED", "{}", self.output().text);
        self.output()
    }

    /// As [`Job::completes`], with only what the script has printed. Slurm may have launched the
    /// batch step of a refused run before it requeued the job, and that step fails with messages.
    #[track_caller]
    pub fn completes_after_requeue(&self) -> Output {
        let is_message = |line: &&str| {
            ["gpu-mode: ", "error: ", "fatal: "]
                .iter()
                .any(|sign| line.contains(sign))
        };
        let text = self.completes().text;
        let lines: Vec<&str> = text.lines().filter(|line| !is_message(line)).collect();
        Output::new(
            &format!("the script's output of job {}", self.id),
            &lines.join("\n"),
        )
    }

    /// Waits for a rank's error, and then ends the job. Open MPI's launcher now and then hangs
    /// after a rank has failed.
    #[track_caller]
    pub fn stop_at_error(&self, error: &str) {
        self.cluster.wait_for_text(&self.output_file(), error);
        // The job may have ended by itself.
        self.cluster
            .root(&format!("scancel --quiet {}", self.id))
            .ok();
        assert_ne!(self.end(), "COMPLETED");
    }

    /// Checks that the job never ran, and was requeued without the node that its comment blames for
    /// `cause`. It is then cancelled, since Slurm would leave it pending for minutes or for good.
    #[track_caller]
    pub fn is_sent_away(&self, cause: &str) -> Output<Matched> {
        wait_until(&format!("job {} to be requeued", self.id), || {
            let is_requeued = self.field("RestartCnt") != "0" && !self.excluded().is_empty();
            let state = self.field("State");
            assert!(
                !ENDS.contains(&state.as_str()),
                "job {} is {state}: {}",
                self.id,
                self.field("admin_comment")
            );
            is_requeued && state == "PENDING"
        });
        self.never_ran();
        let comment = Output::new(
            &format!("the comment of job {}", self.id),
            &self.field("admin_comment"),
        );
        let blames = |node: &String| comment.text.contains(&format!("gpu-mode: {node}: "));
        assert!(self.excluded().iter().any(blames), "{}", comment.text);
        // An array's last element has the id of the whole array.
        let element = self.field("JobArrayID");
        self.cluster.root(&format!("scancel '{element}'")).ok();
        self.end();
        comment.has(cause).has(", requeue ")
    }

    /// The nodes in its `ExcNodeList`.
    pub fn excluded(&self) -> Vec<String> {
        let id = self.id;
        let list = format!("squeue -h -r -t all -j {id} -o '%A %x' | sed -n 's/^{id} //p'");
        let nodes = self
            .cluster
            .root(&format!("{list} | xargs -r scontrol show hostnames"));
        nodes.ok().text.lines().map(str::to_owned).collect()
    }

    /// Checks that the job failed, with one line that names its node and has `cause`, and that it
    /// printed no "ran".
    #[track_caller]
    pub fn is_refused(&self, cause: &str) -> Output<Matched> {
        let (state, output) = (self.end(), self.output());
        assert_eq!(state, "FAILED", "{}", output.text);
        let runs = self.field("RestartCnt").parse::<usize>().unwrap() + 1;
        let messages = output.text.matches("gpu-mode: n").count();
        assert!((1..=runs).contains(&messages), "{}", output.text);
        output.has(cause).lacks_line("ran")
    }
}
