//! The folder of verdicts, and a verdict's life from prolog to epilog.
//!
//! `ID` is a live job's verdict. The epilog renames it to `ID.ended`, which revokes it and leaves the daemon its mark
//! in one step that works on a full disk. `ID.told` says that the notices were shown; `ID.lock` orders steps.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::files;
use crate::verdict::Verdict;

/// The verdicts of this node.
#[derive(Clone, Debug)]
pub struct Jobs {
    run_dir: PathBuf,
}

impl Default for Jobs {
    fn default() -> Self {
        Jobs::under(Path::new(crate::RUN_DIR))
    }
}

impl Jobs {
    pub fn under(run_dir: &Path) -> Self {
        Jobs {
            run_dir: run_dir.to_owned(),
        }
    }

    /// The job's verdict file, or with a suffix one of its others.
    pub fn path(&self, job_id: u32, suffix: &str) -> PathBuf {
        self.run_dir.join(format!("jobs/{job_id}{suffix}"))
    }

    /// Makes the folders, or checks that nobody else can write them.
    pub fn prepare(&self) -> io::Result<()> {
        files::ensure_dir(&self.run_dir, 0o755)?;
        files::ensure_dir(&self.run_dir.join("jobs"), 0o700)
    }

    /// A live job's verdict. One that is damaged, or not root's, is none.
    pub fn read(&self, job_id: u32) -> Option<Verdict> {
        Verdict::parse(&files::read_trusted(&self.path(job_id, "")).ok()??)
            .filter(|verdict| verdict.job_id == job_id)
    }

    pub fn write(&self, verdict: &Verdict) -> io::Result<()> {
        self.prepare()?;
        files::replace(
            &self.path(verdict.job_id, ""),
            verdict.render().as_bytes(),
            0o600,
        )
    }

    /// The verdict for a prolog to work on: the stored one if a hook of this run came before, else `fresh`, once
    /// what an earlier run left is cleared.
    pub fn begin(&self, fresh: Verdict) -> Verdict {
        match self.read(fresh.job_id) {
            Some(stored) if stored.launch == fresh.launch => stored,
            _ => Verdict {
                held: self.end(fresh.job_id),
                ..fresh
            },
        }
    }

    /// Revokes the verdict. Returns whether a mark is waiting for the daemon.
    pub fn end(&self, job_id: u32) -> bool {
        let live = self.path(job_id, "");
        if self.read(job_id).is_some_and(|verdict| !verdict.held) {
            let _ = fs::remove_file(&live);
        } else {
            let _ = fs::rename(&live, self.path(job_id, ".ended"));
        }
        self.retell(job_id);
        let _ = fs::remove_file(self.path(job_id, ".lock"));
        self.has_ended(job_id)
    }

    /// Whether this node has evidence that a run is over: its epilog's mark, or the prolog of a later run.
    pub fn is_over(&self, job_id: u32, run: u64) -> bool {
        self.read(job_id)
            .map_or_else(|| self.has_ended(job_id), |verdict| verdict.run != run)
    }

    fn has_ended(&self, job_id: u32) -> bool {
        self.path(job_id, ".ended").exists()
    }

    /// Removes the mark, once nothing is held for the job.
    pub fn clear_mark(&self, job_id: u32) {
        let _ = fs::remove_file(self.path(job_id, ".ended"));
    }

    /// True for the first task that asks, which then shows the notices.
    pub fn first_to_tell(&self, job_id: u32) -> bool {
        let created = OpenOptions::new()
            .write(true)
            .create_new(true)
            .open(self.path(job_id, ".told"));
        !created.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
    }

    /// Has the next task show the notices again, because they are new.
    pub fn retell(&self, job_id: u32) {
        let _ = fs::remove_file(self.path(job_id, ".told"));
    }

    /// The file that tasks lock so that only one of them runs the helper.
    pub fn step_lock(&self, job_id: u32) -> io::Result<File> {
        self.prepare()?;
        files::lock_file(&self.path(job_id, ".lock"))
    }

    fn ids(&self, suffix: &str) -> Vec<u32> {
        let entries = fs::read_dir(self.run_dir.join("jobs"))
            .into_iter()
            .flatten()
            .flatten();
        entries
            .filter_map(|entry| {
                entry
                    .file_name()
                    .to_str()?
                    .strip_suffix(suffix)?
                    .parse()
                    .ok()
            })
            .collect()
    }

    /// The verdicts of all jobs whose epilog has not run.
    pub fn live(&self) -> Vec<Verdict> {
        self.ids("")
            .into_iter()
            .filter_map(|job_id| self.read(job_id))
            .collect()
    }

    /// The jobs with a mark.
    pub fn ended(&self) -> Vec<u32> {
        self.ids(".ended")
    }
}
