//! The daemon's end of an NVML child: starts it, holds it to its deadline, and gets rid of it.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{Answer, Call, Driver, DriverError, DriverInfo, Purpose, Session};
use crate::protocol::Channel;
use crate::util::{exits_within, lock};

/// How many children of one purpose may be stuck outside any GPU's call before no more are started. Those stuck in a
/// GPU's call are bounded by that GPU's lock.
pub const MAX_STUCK: usize = 2;
/// How long a child gets to shut NVML down, and then to die.
const EXIT_LIMIT: Duration = Duration::from_secs(5);
const KILL_LIMIT: Duration = Duration::from_millis(500);

/// A child that SIGKILL has not ended yet.
struct Straggler {
    child: Child,
    /// Its purpose, if it holds no GPU's lock.
    unbounded: Option<Purpose>,
}

/// The real driver, reached through child processes.
#[derive(Default)]
pub struct Children {
    stragglers: Mutex<Vec<Straggler>>,
}

impl Driver for Children {
    fn session(&self, purpose: Purpose, limit: Duration) -> Box<dyn Session + '_> {
        Box::new(ChildSession { children: self, purpose, limit, running: None })
    }
}

struct Running {
    child: Child,
    channel: Channel,
    info: DriverInfo,
}

struct ChildSession<'a> {
    children: &'a Children,
    purpose: Purpose,
    limit: Duration,
    running: Option<Running>,
}

fn spawn() -> io::Result<(Child, Channel)> {
    let (ours, theirs) = UnixStream::pair()?;
    // This path is our own program even after an upgrade has replaced the file.
    let child = Command::new("/proc/self/exe")
        .arg0("prologd")
        .arg(format!("--nvml-child={}", std::process::id()))
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()?;
    Ok((child, Channel::new(ours)?))
}

impl ChildSession<'_> {
    fn kill(&self, mut child: Child, in_gpu_call: bool) {
        let _ = child.kill();
        if !exits_within(&mut child, KILL_LIMIT) {
            tracing::warn!("NVML child {} cannot be killed", child.id());
            lock(&self.children.stragglers)
                .push(Straggler { child, unbounded: (!in_gpu_call).then_some(self.purpose) });
        }
    }

    fn start(&self) -> Result<Running, DriverError> {
        let mut stragglers = lock(&self.children.stragglers);
        stragglers.retain_mut(|straggler| matches!(straggler.child.try_wait(), Ok(None)));
        if stragglers.iter().filter(|straggler| straggler.unbounded == Some(self.purpose)).count() >= MAX_STUCK {
            return Err(DriverError::NoStart("earlier attempts still hang".to_owned()));
        }
        drop(stragglers);

        let (child, mut channel) = spawn().map_err(|error| DriverError::Child(error.to_string()))?;
        let error = match channel.receive(self.limit) {
            Ok(Ok(info)) => return Ok(Running { child, channel, info }),
            Ok(Err(error)) => error,
            Err(error) if error.kind() == ErrorKind::TimedOut => DriverError::NoStart("it hangs".to_owned()),
            Err(error) => DriverError::Child(error.to_string()),
        };
        self.kill(child, false);
        Err(error)
    }

    /// The running child, which is started if need be. One that dies as it starts is replaced once.
    fn take_running(&mut self) -> Result<Running, DriverError> {
        match self.running.take().map_or_else(|| self.start(), Ok) {
            Err(DriverError::Child(_)) => self.start(),
            other => other,
        }
    }

    /// Fills in the answers that are missing. An error is the answer to all that are still missing then.
    fn exchange(&mut self, calls: &[Call], answers: &mut [Option<Answer>]) -> Result<(), DriverError> {
        let open: Vec<usize> = (0..calls.len()).filter(|number| answers[*number].is_none()).collect();
        if open.is_empty() {
            return Ok(());
        }
        let mut running = self.take_running()?;
        let deadline = Instant::now() + self.limit;
        let batch: Vec<&Call> = open.iter().map(|number| &calls[*number]).collect();
        let result = running.channel.send(&(self.purpose, batch)).and_then(|()| {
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
        self.kill(running.child, true);
        Err(if error.kind() == ErrorKind::TimedOut { DriverError::Hung } else { DriverError::Child(error.to_string()) })
    }
}

impl Session for ChildSession<'_> {
    fn info(&mut self) -> Result<DriverInfo, DriverError> {
        let running = self.take_running()?;
        Ok(self.running.insert(running).info.clone())
    }

    fn run(&mut self, calls: &[Call]) -> Vec<Answer> {
        let mut answers = vec![None; calls.len()];
        let mut result = self.exchange(calls, &mut answers);
        // Every call is idempotent, so a child that was killed is simply replaced.
        if matches!(result, Err(DriverError::Child(_))) {
            result = self.exchange(calls, &mut answers);
        }
        let unanswered = result.err().unwrap_or_else(|| DriverError::Child("no answer".to_owned()));
        answers.into_iter().map(|answer| answer.unwrap_or_else(|| Err(unanswered.clone()))).collect()
    }

    fn close(&mut self) {
        if let Some(Running { mut child, channel, .. }) = self.running.take() {
            channel.hang_up(EXIT_LIMIT.min(self.limit));
            if !exits_within(&mut child, KILL_LIMIT) {
                self.kill(child, false);
            }
        }
    }
}

impl Drop for ChildSession<'_> {
    fn drop(&mut self) {
        self.close();
    }
}
