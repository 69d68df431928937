//! What goes over the daemon's sockets: one JSON object a line, each under a size limit. Both
//! ends must be of the same version of gpu-mode, so the messages can change freely.
//!
//! On the control socket the daemon greets at once, which shows that it is alive, and then answers
//! each request. On the public socket it writes the status and hangs up, so a user gives it nothing
//! to parse or to wait for.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gpu_mode_job::mode::{ComputeMode, JobMode};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::allocation::Allocation;
use crate::audit::Record;
use crate::config::Sees;
use crate::gpu::{Gpu, GpuId, Inventory, Minor, NvmlIndex, Pci, Uuid};
use crate::owner::{Job, RunId};
use crate::policy::{Decision, Grant, Policy, RuleFacts};
use crate::problem::Problem;

pub const CONTROL_SOCKET: &str = "control.sock";
pub const STATUS_SOCKET: &str = "status.sock";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Enough for the rules of the largest configuration.
pub const MAX_MESSAGE: usize = 16 << 20;
const WRITE_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    pub nvml_timeout_secs: u32,
    /// Why the last reload was turned down.
    pub reload_error: Option<String>,
    /// Of the configuration file that is loaded.
    pub config_sha256: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Apply {
    pub job: Job,
    pub asked: Option<Grant>,
    pub allocation: Allocation,
    /// The request's number in the job's verdict.
    pub request: u32,
    /// What the helper has learned of the job for the rules.
    pub facts: RuleFacts,
    /// Why a fact could not be learned.
    pub failure: Option<String>,
    /// Whether the node could run an MPS daemon. The helper looks only if the job may get one.
    pub mps: Option<Result<(), Problem>>,
}

impl Apply {
    /// What the rules and the baseline make of this request.
    pub fn decision(&self, policy: &Policy) -> Decision {
        // A default is not for a job that could change nothing.
        if self.asked.is_none() && self.allocation.part.is_some() {
            return Decision::Give(None);
        }
        policy.decide(&self.facts, self.asked)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reconcile {
    pub admin: String,
    /// Runs that the controller says are over.
    pub over: Vec<RunId>,
    /// The whole GPUs that the controller says no job has.
    pub idle: Allocation,
}

/// One step of `selftest`. The GPU goes back when the connection ends, however it ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    pub admin: String,
    pub gpu: Uuid,
    pub mode: JobMode,
    /// The way to try, if not the one that the site has chosen.
    pub sees: Option<Sees>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Apply(Apply),
    /// The rules that the daemon has loaded, which need not be those on disk.
    Policy,
    /// From the epilog, or from the named admin. [`NO_JOB`](crate::owner::NO_JOB) stands for what
    /// admins' commands hold.
    Restore {
        job_id: u32,
        admin: Option<String>,
    },
    /// Puts back the GPUs of a job that is still running, because they turned out not to be its
    /// own.
    Release(RunId),
    /// A refusal that the helper made itself.
    Record(Record),
    Reconcile(Reconcile),
    Trial(Trial),
    Status,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Applied {
    pub grant: Option<Grant>,
    pub notices: Vec<String>,
    pub problem: Option<Problem>,
    /// The ledger has something under this job id.
    pub held: bool,
    /// The GPUs that have the mode. `None` if the job has been given none.
    pub minors: Option<Vec<Minor>>,
    /// In spite of the problem, the GPUs are in the mode that they had before this request.
    pub unchanged: bool,
    /// The request was overtaken, so the daemon has not put the problem on record.
    pub unrecorded: bool,
}

/// What a request led to. A problem does not take away the records that came before it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub records: Vec<Record>,
    pub problem: Option<Problem>,
}

impl Report {
    /// Takes in what came next. The first problem stands.
    pub fn add(&mut self, later: Report) {
        self.records.extend(later.records);
        self.problem = self.problem.take().or(later.problem);
    }
}

impl From<Problem> for Report {
    fn from(problem: Problem) -> Report {
        Report {
            records: Vec::new(),
            problem: Some(problem),
        }
    }
}

/// One GPU in `gpu-mode status --json`. What the caller may not know is null.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuStatus {
    pub index: Option<NvmlIndex>,
    pub minor: Option<Minor>,
    pub uuid: Option<Uuid>,
    pub pci: Option<Pci>,
    pub model: Option<String>,
    pub mode: Option<ComputeMode>,
    /// The mode that the owner was given, which tells `mps` from `exclusive`.
    pub job_mode: Option<JobMode>,
    pub in_use: bool,
    pub yours: bool,
    pub job_id: Option<u32>,
    pub user: Option<String>,
    pub returns_to: Option<ComputeMode>,
    pub mig: Option<bool>,
    pub persistence: Option<bool>,
    pub processes: Option<usize>,
    /// It was not read because a request is at work on it, which `error` says too.
    pub being_changed: bool,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub node: String,
    pub version: String,
    pub driver: Option<String>,
    /// Why no GPU could be read.
    pub error: Option<String>,
    /// What failed with GPUs hidden from NVML, and then worked with all in sight.
    pub hiding_failure: Option<String>,
    pub gpus: Vec<GpuStatus>,
}

impl GpuStatus {
    /// The error, with the index by which the table shows this GPU.
    pub fn fault(&self) -> Option<String> {
        let error = self.error.as_ref()?;
        Some(
            self.index
                .map_or_else(|| error.clone(), |index| format!("index {index}: {error}")),
        )
    }

    pub fn gpu(&self) -> Option<Gpu> {
        let id = GpuId {
            uuid: self.uuid.clone()?,
            minor: self.minor?,
            pci: self.pci.clone()?,
        };
        Some(Gpu {
            id,
            index: self.index?,
            model: self.model.clone()?,
        })
    }
}

impl NodeStatus {
    pub fn inventory(&self) -> Inventory {
        Inventory(self.gpus.iter().map(GpuStatus::gpu).collect())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Greeting(Greeting),
    Applied(Applied),
    Policy(Policy),
    Report(Report),
    Status(NodeStatus),
    Error(Problem),
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    #[serde(default)]
    version: String,
    body: T,
}

fn invalid(text: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, text.to_string())
}

pub fn encode<T: Serialize>(body: &T) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Envelope {
        version: VERSION.to_owned(),
        body,
    })?;
    line.push(b'\n');
    Ok(line)
}

/// A message from another version is an error of the kind `Unsupported`, whatever is in it.
pub fn decode<T: DeserializeOwned>(line: &[u8]) -> io::Result<T> {
    let envelope: Envelope<IgnoredAny> = serde_json::from_slice(line).map_err(invalid)?;
    if envelope.version != VERSION {
        let text = format!("it is not from gpu-mode {VERSION}");
        return Err(io::Error::new(ErrorKind::Unsupported, text));
    }
    let envelope: Envelope<T> = serde_json::from_slice(line).map_err(invalid)?;
    Ok(envelope.body)
}

/// One end of a connection, on which every wait has a deadline.
pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub fn new(stream: UnixStream) -> io::Result<Channel> {
        stream.set_write_timeout(Some(WRITE_LIMIT))?;
        Ok(Channel(BufReader::new(stream)))
    }

    pub fn send<T: Serialize>(&mut self, body: &T) -> io::Result<()> {
        self.0.get_ref().write_all(&encode(body)?)
    }

    /// Says that nothing more will be sent, and waits for the other end to close.
    pub fn hang_up(&mut self, limit: Duration) {
        let _ = self.0.get_ref().shutdown(std::net::Shutdown::Write);
        let _ = self.receive::<IgnoredAny>(limit);
    }

    /// The limit is for the whole message, so a trickle cannot stretch it.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: Duration) -> io::Result<T> {
        let (deadline, mut line) = (Instant::now() + limit, Vec::new());
        while line.last() != Some(&b'\n') {
            // Even past the deadline there is one look, for what arrived while this process was
            // stopped.
            let left = deadline.saturating_duration_since(Instant::now());
            self.0
                .get_ref()
                .set_read_timeout(Some(left.max(Duration::from_micros(1))))?;
            let bytes = match self.0.fill_buf() {
                Ok([]) => {
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        "the connection was closed",
                    ));
                }
                Ok(bytes) => bytes,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Err(ErrorKind::TimedOut.into());
                }
                Err(error) => return Err(error),
            };
            let taken = bytes
                .iter()
                .position(|byte| *byte == b'\n')
                .map_or(bytes.len(), |end| end + 1);
            line.extend_from_slice(&bytes[..taken]);
            self.0.consume(taken);
            if line.len() > MAX_MESSAGE {
                return Err(invalid(format!(
                    "a message is longer than {MAX_MESSAGE} bytes"
                )));
            }
        }
        decode(&line)
    }
}
