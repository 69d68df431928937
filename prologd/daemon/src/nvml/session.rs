//! The daemon's end of an NVML child: starts it on the GPUs that are needed, holds it to its
//! deadline, and gets rid of it.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Answer, Call, Driver, DriverError, Purpose, Scan, Sees, Session, Terms, View};
use gpu_mode_core::devices;
use gpu_mode_core::gpu::Minor;
use gpu_mode_core::protocol::Channel;
use gpu_mode_core::util::{exits_within, lock};

/// How many children of one purpose may be stuck on the same GPUs, outside any GPU's call, before
/// no more are started on them. Those stuck in a GPU's call are bounded by that GPU's lock.
pub const MAX_STUCK: usize = 2;
/// How long a child gets to shut NVML down, and then to die.
const EXIT_LIMIT: Duration = Duration::from_secs(5);
const KILL_LIMIT: Duration = Duration::from_millis(500);

/// The node's device files, parted into those that a child may open and the rest.
#[derive(Clone)]
struct Files {
    visible: BTreeSet<Minor>,
    hidden: BTreeSet<Minor>,
}

/// A child that SIGKILL has not ended yet.
struct Straggler {
    child: Child,
    /// Its purpose and the GPUs that it could open, if it holds no GPU's lock.
    unbounded: Option<(Purpose, BTreeSet<Minor>)>,
}

/// The real driver, reached through child processes.
#[derive(Default)]
pub struct Children {
    stragglers: Mutex<Vec<Straggler>>,
    /// Each child that is starting or running holds a copy.
    alive: Arc<()>,
}

impl Driver for Children {
    fn session(&self, terms: Terms) -> Box<dyn Session + '_> {
        Box::new(ChildSession {
            starter: Starter {
                children: self,
                terms,
            },
            running: None,
            last_scan: None,
            has_hidden_gpus: false,
        })
    }

    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.alive) == 1 && lock(&self.stragglers).is_empty()
    }
}

struct Running {
    child: Child,
    channel: Channel,
    files: Files,
    scan: Scan,
    _alive: Arc<()>,
}

/// Starts and ends the children of one session.
struct Starter<'a> {
    children: &'a Children,
    terms: Terms,
}

fn spawn(hidden: &BTreeSet<Minor>) -> io::Result<(Child, Channel)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut channel = Channel::new(ours)?;
    channel.send(hidden)?;
    // This path is our own program even after an upgrade has replaced the file.
    let child = Command::new("/proc/self/exe")
        .arg0("prologd")
        .arg(format!("--nvml-child={}", std::process::id()))
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()?;
    Ok((child, channel))
}

impl Starter<'_> {
    fn files_for(&self, view: &View) -> Files {
        let is_visible = |minor: &Minor| self.terms.sees == Sees::All || view.shows(*minor);
        let (visible, hidden) = devices::present().into_iter().partition(is_visible);
        Files { visible, hidden }
    }

    fn kill(&self, mut child: Child, unbounded: Option<(Purpose, BTreeSet<Minor>)>) {
        let _ = child.kill();
        if !exits_within(&mut child, KILL_LIMIT) {
            tracing::warn!("NVML child {} cannot be killed", child.id());
            lock(&self.children.stragglers).push(Straggler { child, unbounded });
        }
    }

    fn end(
        &self,
        Running {
            mut child,
            mut channel,
            files,
            _alive,
            ..
        }: Running,
    ) {
        channel.hang_up(EXIT_LIMIT.min(self.terms.limit));
        if !exits_within(&mut child, KILL_LIMIT) {
            self.kill(child, Some((self.terms.purpose, files.visible)));
        }
    }

    /// The children that are stuck on some of these GPUs and no others, where a new one would get
    /// stuck too.
    fn stuck_within(&self, visible: &BTreeSet<Minor>) -> usize {
        let mut stragglers = lock(&self.children.stragglers);
        stragglers.retain_mut(|straggler| matches!(straggler.child.try_wait(), Ok(None)));
        let unbounded = stragglers
            .iter()
            .filter_map(|straggler| straggler.unbounded.as_ref());
        unbounded
            .filter(|(purpose, gpus)| *purpose == self.terms.purpose && gpus.is_subset(visible))
            .count()
    }

    /// A start that hangs is [`DriverError::Hung`], or [`DriverError::Busy`] if earlier ones still
    /// do.
    fn start_once(&self, files: &Files) -> Result<Running, DriverError> {
        let stuck = self.stuck_within(&files.visible);
        if stuck >= MAX_STUCK {
            return Err(DriverError::Busy);
        }
        let alive = self.children.alive.clone();
        let (child, mut channel) =
            spawn(&files.hidden).map_err(|error| DriverError::Child(error.to_string()))?;
        let error = match channel.receive(self.terms.limit) {
            Ok(Ok(scan)) => {
                return Ok(Running {
                    child,
                    channel,
                    files: files.clone(),
                    scan,
                    _alive: alive,
                });
            }
            Ok(Err(error)) => error,
            Err(error) if error.kind() == ErrorKind::TimedOut => DriverError::Hung,
            Err(error) => DriverError::Child(error.to_string()),
        };
        self.kill(child, Some((self.terms.purpose, files.visible.clone())));
        Err(error)
    }

    /// A child that dies as it starts is replaced once, and so is one whose NVML dropped a GPU that
    /// can be opened.
    fn start(&self, files: &Files) -> Result<Running, DriverError> {
        match self.start_once(files) {
            Err(DriverError::Child(_)) => self.start_once(files),
            Ok(running)
                if running
                    .scan
                    .unlisted
                    .iter()
                    .any(|(_, error)| *error == DriverError::Dropped) =>
            {
                self.end(running);
                self.start_once(files)
            }
            other => other,
        }
    }

    fn scan_and_end(&self, view: &View) -> Result<Scan, DriverError> {
        let running = self.start(&self.files_for(view))?;
        let scan = running.scan.clone();
        self.end(running);
        Ok(scan)
    }

    /// Fails if NVML hangs with no GPU in sight too, since then no GPU is to blame. Returns the
    /// driver's version.
    fn check_driver_itself(&self) -> Result<String, DriverError> {
        match self.scan_and_end(&View::only([])) {
            Err(hang) if hang.is_hang() => Err(driver_hangs(&hang)),
            other => Ok(other.map(|scan| scan.driver).unwrap_or_default()),
        }
    }

    fn scan_each_alone(&self, minors: &BTreeSet<Minor>, merged: &mut Scan) {
        std::thread::scope(|scope| {
            let start = |minor: Minor| {
                (
                    minor,
                    scope.spawn(move || self.scan_and_end(&View::only([minor]))),
                )
            };
            let threads: Vec<_> = minors.iter().copied().map(start).collect();
            for (minor, thread) in threads {
                merged.add(
                    minor,
                    thread
                        .join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                );
            }
        });
    }

    /// After a start on `files` has ended in `hang`, finds out which GPUs hang by starting NVML on
    /// each alone.
    fn scan_apart(&self, files: &Files, hang: DriverError) -> Result<Scan, DriverError> {
        if self.terms.sees == Sees::All {
            return Err(driver_hangs(&hang));
        }
        let mut merged = Scan {
            driver: self.check_driver_itself()?,
            ..Scan::default()
        };
        match Vec::from_iter(&files.visible)[..] {
            [only] => merged.unlisted.push((*only, hang)),
            _ => self.scan_each_alone(&files.visible, &mut merged),
        }
        if merged.hanging().is_empty() {
            return Err(DriverError::NoStart(
                "it takes too long for all GPUs together".to_owned(),
            ));
        }
        merged.number_by_address();
        Ok(merged)
    }
}

fn driver_hangs(hang: &DriverError) -> DriverError {
    let why = if *hang == DriverError::Busy {
        "earlier attempts still hang"
    } else {
        "it hangs"
    };
    DriverError::NoStart(why.to_owned())
}

struct ChildSession<'a> {
    starter: Starter<'a>,
    running: Option<Running>,
    last_scan: Option<Scan>,
    has_hidden_gpus: bool,
}

impl ChildSession<'_> {
    /// Replaces the running child by one that has this view. If NVML hangs as it starts, none runs
    /// afterwards.
    fn start(&mut self, view: &View) -> Result<Scan, DriverError> {
        self.close();
        let files = self.starter.files_for(view);
        self.has_hidden_gpus = !files.hidden.is_empty();
        let scan = match self.starter.start(&files) {
            Ok(running) => self.running.insert(running).scan.clone(),
            Err(hang @ (DriverError::Hung | DriverError::Busy)) => {
                self.starter.scan_apart(&files, hang)?
            }
            Err(error) => return Err(error),
        };
        if let Some(why) = &scan.hiding_error {
            tracing::warn!(
                "NVML sees all GPUs, because the others cannot be hidden from it: {why}"
            );
        }
        Ok(self.last_scan.insert(scan).clone())
    }

    /// Has a child run that can make these calls. Returns the GPUs that had to be left out, because
    /// they hang.
    fn start_for(&mut self, calls: &[&Call]) -> Result<Vec<(Minor, DriverError)>, DriverError> {
        let mut needed: BTreeSet<Minor> = calls.iter().flat_map(|call| call.minors()).collect();
        if self
            .running
            .as_ref()
            .is_some_and(|running| running.files.hidden.is_disjoint(&needed))
        {
            return Ok(Vec::new());
        }
        // What this session has found to hang is not waited for a second time.
        let mut hanging = self
            .last_scan
            .as_ref()
            .map(Scan::hanging)
            .unwrap_or_default();
        needed.retain(|minor| hanging.iter().all(|(hung, _)| hung != minor));
        let scan = self.start(&View::Only(needed.clone()))?;
        if self.running.is_none() {
            hanging.extend(scan.hanging());
            needed.retain(|minor| scan.fault_of(*minor).is_none());
            self.running = Some(
                self.starter
                    .start(&self.starter.files_for(&View::Only(needed)))?,
            );
        }
        Ok(hanging)
    }

    /// Fills in the answers that are missing. An error is the answer to all that are still missing
    /// then.
    fn exchange(
        &mut self,
        calls: &[Call],
        answers: &mut [Option<Answer>],
    ) -> Result<(), DriverError> {
        let mut open: Vec<usize> = (0..calls.len())
            .filter(|number| answers[*number].is_none())
            .collect();
        if open.is_empty() {
            return Ok(());
        }
        for (minor, error) in self.start_for(
            &open
                .iter()
                .map(|number| &calls[*number])
                .collect::<Vec<_>>(),
        )? {
            for number in open
                .iter()
                .filter(|number| calls[**number].gpu().minor == minor)
            {
                answers[*number] = Some(Err(error.clone()));
            }
        }
        open.retain(|number| answers[*number].is_none());
        let mut running = self
            .running
            .take()
            .ok_or_else(|| DriverError::Child("it is not running".to_owned()))?;
        let Terms { purpose, limit, .. } = self.starter.terms;
        let deadline = Instant::now() + limit;
        let batch: Vec<&Call> = open.iter().map(|number| &calls[*number]).collect();
        let result = running.channel.send(&(purpose, batch)).and_then(|()| {
            for _ in &open {
                let left = deadline.saturating_duration_since(Instant::now());
                let (number, answer): (usize, Answer) = running.channel.receive(left)?;
                answers[*open.get(number).ok_or(ErrorKind::InvalidData)?] = Some(answer);
            }
            Ok(())
        });
        let Err(error) = result else {
            self.running = Some(running);
            return Ok(());
        };
        self.starter.kill(running.child, None);
        Err(if error.kind() == ErrorKind::TimedOut {
            DriverError::Hung
        } else {
            DriverError::Child(error.to_string())
        })
    }
}

impl Session for ChildSession<'_> {
    fn scan(&mut self, view: &View) -> Result<Scan, DriverError> {
        // A child that sees just these GPUs has listed them already.
        let hidden = self.starter.files_for(view).hidden;
        match &self.running {
            Some(running) if running.files.hidden == hidden => Ok(running.scan.clone()),
            _ => self.start(view),
        }
    }

    fn last_scan(&self) -> Option<&Scan> {
        self.last_scan.as_ref()
    }

    fn has_hidden_gpus(&self) -> bool {
        self.has_hidden_gpus
    }

    fn run(&mut self, calls: &[Call]) -> Vec<Answer> {
        let mut answers = vec![None; calls.len()];
        let mut result = self.exchange(calls, &mut answers);
        // Every call is idempotent, so a child that was killed is simply replaced.
        if matches!(result, Err(DriverError::Child(_))) {
            result = self.exchange(calls, &mut answers);
        }
        let unanswered = result
            .err()
            .unwrap_or_else(|| DriverError::Child("no answer".to_owned()));
        answers
            .into_iter()
            .map(|answer| answer.unwrap_or_else(|| Err(unanswered.clone())))
            .collect()
    }

    fn close(&mut self) {
        if let Some(running) = self.running.take() {
            self.starter.end(running);
        }
    }
}

impl Drop for ChildSession<'_> {
    fn drop(&mut self) {
        self.close();
    }
}
