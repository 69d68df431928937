//! The folder of verdicts, and the only code that writes one.
//!
//! `ID` is a live job's verdict. The epilog renames it to `ID.ended`, a *mark* that the job
//! is over and its GPUs are to go back. That is one step that works on a full disk. `ID.told` says that the
//! notices were shown. Each step that names a mode has a shared lock on `ID.MODE` for as long as it
//! runs, and the one that is changing the mode has `ID.lock`.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::files;
use crate::lock::{self, LockKind};
use crate::mode::JobMode;
use crate::verdict::Verdict;

/// These locks are held for microseconds, unless their holder has been stopped.
const LOCK_LIMIT: Duration = Duration::from_secs(5);

/// The verdicts of this node.
#[derive(Clone, Debug)]
pub struct Jobs {
    run_dir: PathBuf,
}

/// Why a verdict was not changed.
#[derive(Debug)]
pub enum ChangeError {
    /// The run has no verdict: its epilog has run, or a later run has begun.
    RunIsOver,
    /// Another process has held the lock for seconds.
    Locked,
    Unwritable(io::Error),
}

impl From<io::Error> for ChangeError {
    fn from(error: io::Error) -> ChangeError {
        match error.kind() {
            lock::BUSY => ChangeError::Locked,
            _ => ChangeError::Unwritable(error),
        }
    }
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

    fn folder(&self) -> PathBuf {
        self.run_dir.join("jobs")
    }

    /// The job's verdict file, or with a suffix one of its others.
    fn path(&self, job_id: u32, suffix: &str) -> PathBuf {
        self.run_dir.join(format!("jobs/{job_id}{suffix}"))
    }

    /// Makes the folders, or checks that nobody else can write them.
    pub fn prepare(&self) -> io::Result<()> {
        files::ensure_dir(&self.run_dir, 0o755)?;
        files::ensure_dir(&self.folder(), 0o700)
    }

    /// A live job's verdict. One that is damaged, or not root's, is none.
    pub fn read(&self, job_id: u32) -> Option<Verdict> {
        let bytes = files::read_trusted(&self.path(job_id, "")).ok()??;
        Verdict::parse(&bytes).filter(|verdict| verdict.facts().job_id == job_id)
    }

    /// The verdict of just this run.
    pub fn read_run(&self, job_id: u32, run: u64) -> Option<Verdict> {
        self.read(job_id)
            .filter(|verdict| verdict.facts().run == run)
    }

    /// Locks the verdict's own file, which needs no room on the disk. Each change replaces that
    /// file, so a lock counts only if it is still on the current one.
    fn lock(&self, job_id: u32) -> Result<File, ChangeError> {
        let path = self.path(job_id, "");
        loop {
            let file = match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    return Err(ChangeError::RunIsOver);
                }
                other => other.map_err(files::at(&path))?,
            };
            let file = lock::take(file, LockKind::Exclusive, LOCK_LIMIT)?;
            let locked = file.metadata()?.ino();
            let current = fs::metadata(&path).map(|metadata| metadata.ino());
            if current.ok() == Some(locked) {
                return Ok(file);
            }
        }
    }

    /// Stores the verdict of a job that has none.
    pub fn create(&self, verdict: &Verdict) -> io::Result<()> {
        self.prepare()?;
        files::create(
            &self.path(verdict.facts().job_id, ""),
            verdict.render().as_bytes(),
            0o600,
        )
    }

    /// The verdict for a hook to work on: the stored one if a hook of this run came before.
    /// Otherwise what an earlier run left is ended, and `fresh` is stored.
    pub fn begin(&self, fresh: &Verdict) -> io::Result<Verdict> {
        let job_id = fresh.facts().job_id;
        let stored = self.read(job_id);
        if let Some(stored) = stored.filter(|stored| fresh.facts().continues(stored.facts())) {
            return Ok(stored);
        }
        let mut verdict = fresh.clone();
        self.end(job_id);
        if self.is_marked(job_id) {
            verdict.inherit_holding();
        }
        self.create(&verdict)?;
        Ok(verdict)
    }

    /// Makes a transition: locks the verdict, reads it afresh, checks that it is this run's, and
    /// stores the result, which it returns with the transition's own.
    pub fn change<T>(
        &self,
        job_id: u32,
        run: u64,
        transition: impl FnOnce(&mut Verdict) -> T,
    ) -> Result<(Verdict, T), ChangeError> {
        let _lock = self.lock(job_id)?;
        let before = self.read_run(job_id, run).ok_or(ChangeError::RunIsOver)?;
        let mut after = before.clone();
        let result = transition(&mut after);
        self.store_change(&before, &after)?;
        Ok((after, result))
    }

    fn store_change(&self, before: &Verdict, after: &Verdict) -> io::Result<()> {
        let job_id = after.facts().job_id;
        self.prepare()?;
        files::replace(&self.path(job_id, ""), after.render().as_bytes(), 0o600)?;
        if after.status().notices != before.status().notices {
            let _ = fs::remove_file(self.path(job_id, ".told"));
        }
        Ok(())
    }

    /// Makes a transition that has to be acted on even if it cannot be stored, as a refusal on a
    /// full disk.
    pub fn change_or_assume(&self, known: &Verdict, transition: &dyn Fn(&mut Verdict)) -> Verdict {
        let changed = self.change(known.facts().job_id, known.facts().run, transition);
        if let Ok((verdict, ())) = changed {
            return verdict;
        }
        let mut assumed = known.clone();
        transition(&mut assumed);
        assumed
    }

    /// Takes the verdict away, and leaves a mark if the daemon may hold GPUs for the job.
    pub fn end(&self, job_id: u32) {
        // The job's processes are gone, so one that still has the lock is not waited for any
        // longer.
        let _lock = self.lock(job_id);
        self.remove(job_id);
    }

    /// As [`Jobs::end`], but spares a later run.
    pub fn end_run(&self, job_id: u32, run: u64) {
        let _lock = self.lock(job_id);
        let verdict = self.read_run(job_id, run);
        if verdict.is_some() {
            self.remove(job_id);
        }
    }

    fn remove(&self, job_id: u32) {
        let live = self.path(job_id, "");
        let _ = match self.read(job_id) {
            Some(verdict) if !verdict.status().daemon_may_hold => fs::remove_file(&live),
            _ => fs::rename(&live, self.path(job_id, ".ended")),
        };
        let _ = fs::remove_file(self.path(job_id, ".told"));
        let _ = fs::remove_file(self.path(job_id, ".lock"));
        for mode in JobMode::ALL {
            let _ = fs::remove_file(self.stage_path(job_id, mode));
        }
    }

    /// Whether this node has seen that a run is over: its epilog has left a mark, or a later run
    /// has begun.
    pub fn is_over(&self, job_id: u32, run: u64) -> bool {
        match self.read(job_id) {
            Some(verdict) => verdict.facts().run != run,
            None => self.is_marked(job_id),
        }
    }

    /// Whether an epilog's mark is waiting for the daemon.
    pub fn is_marked(&self, job_id: u32) -> bool {
        self.path(job_id, ".ended").exists()
    }

    /// Removes the mark, once nothing is held for the job.
    pub fn clear_mark(&self, job_id: u32) {
        let _ = fs::remove_file(self.path(job_id, ".ended"));
    }

    /// True for the first step that asks, which then shows the notices.
    pub fn first_to_tell(&self, job_id: u32) -> bool {
        let created = OpenOptions::new()
            .write(true)
            .create_new(true)
            .open(self.path(job_id, ".told"));
        !created.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
    }

    /// Whether a step has shown the notices that the verdict has now.
    pub fn was_told(&self, job_id: u32) -> bool {
        self.path(job_id, ".told").exists()
    }

    /// Keeps the job's other steps from changing its mode, for as long as the result is kept. It
    /// does not wait.
    pub fn mode_lock(&self, job_id: u32) -> io::Result<File> {
        lock::take_path(
            &self.path(job_id, ".lock"),
            LockKind::Exclusive,
            Duration::ZERO,
        )
    }

    fn stage_path(&self, job_id: u32, mode: JobMode) -> PathBuf {
        self.path(job_id, &format!(".{mode}"))
    }

    /// Shows that a step which names this mode is running, for as long as the result is kept. The
    /// kernel ends that with the process.
    pub fn join_stage(&self, job_id: u32, mode: JobMode) -> Option<File> {
        self.prepare().ok()?;
        lock::take_path(&self.stage_path(job_id, mode), LockKind::Shared, LOCK_LIMIT).ok()
    }

    /// Keeps steps that name this mode from starting, for as long as the result is kept. `None` if
    /// one is running.
    pub fn close_stage(&self, job_id: u32, mode: JobMode) -> Option<File> {
        let file = File::open(self.stage_path(job_id, mode)).ok()?;
        lock::take(file, LockKind::Exclusive, Duration::ZERO).ok()
    }

    /// Shows that a prolog is at work, for as long as the result is kept. Prologs do not wait for
    /// each other.
    pub fn prolog_lock(&self) -> Option<File> {
        self.prepare().ok()?;
        let folder = File::open(self.folder()).ok()?;
        lock::take(folder, LockKind::Shared, LOCK_LIMIT).ok()
    }

    /// The verdicts of all live jobs at a moment when no prolog is at work. `None` if one is.
    pub fn live_between_prologs(&self) -> Option<Vec<Verdict>> {
        let folder = File::open(self.folder()).ok()?;
        let _lock = lock::take(folder, LockKind::Exclusive, Duration::ZERO).ok()?;
        Some(self.live())
    }

    fn ids(&self, suffix: &str) -> Vec<u32> {
        let entries = fs::read_dir(self.folder()).into_iter().flatten().flatten();
        let id_of = |entry: fs::DirEntry| {
            entry
                .file_name()
                .to_str()?
                .strip_suffix(suffix)?
                .parse()
                .ok()
        };
        let mut ids: Vec<u32> = entries.filter_map(id_of).collect();
        ids.sort_unstable();
        ids
    }

    /// The verdicts of all jobs whose epilog has not run.
    pub fn live(&self) -> Vec<Verdict> {
        self.ids("")
            .into_iter()
            .filter_map(|job_id| self.read(job_id))
            .collect()
    }

    /// The jobs with a mark.
    pub fn marked(&self) -> Vec<u32> {
        self.ids(".ended")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::Facts;

    fn run(number: u64) -> Verdict {
        let facts = Facts {
            job_id: 7,
            run: number,
            launch: number.to_string(),
            ..Facts::default()
        };
        Verdict::without_prolog(facts, None)
    }

    #[test]
    fn changes_side_by_side_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let jobs = &Jobs::under(&folder.path().join("run"));
        jobs.begin(&run(1)).unwrap();
        std::thread::scope(|scope| {
            for _ in 0..32 {
                scope.spawn(move || jobs.change(7, 1, Verdict::overtake_requests).unwrap());
            }
        });
        assert_eq!(jobs.read(7).unwrap().status().request, 32);
    }

    #[test]
    fn a_run_that_is_over_cannot_be_changed_or_brought_back() {
        let folder = tempfile::tempdir().unwrap();
        let jobs = Jobs::under(&folder.path().join("run"));
        let change = |run| jobs.change(7, run, |verdict| verdict.begin_request(None));
        jobs.begin(&run(1)).unwrap();
        change(1).unwrap();

        let second = jobs.begin(&run(2)).unwrap();
        assert!(second.status().daemon_may_hold && jobs.is_over(7, 1) && !jobs.is_over(7, 2));
        assert!(matches!(change(1), Err(ChangeError::RunIsOver)));

        jobs.end(7);
        assert!(matches!(change(2), Err(ChangeError::RunIsOver)));
        assert_eq!(jobs.live(), []);
    }

    #[test]
    fn a_prolog_at_work_is_seen() {
        let folder = tempfile::tempdir().unwrap();
        let jobs = Jobs::under(&folder.path().join("run"));
        let both = [jobs.prolog_lock().unwrap(), jobs.prolog_lock().unwrap()];
        assert_eq!(jobs.live_between_prologs(), None);
        drop(both);
        assert_eq!(jobs.live_between_prologs(), Some(Vec::new()));
    }
}
