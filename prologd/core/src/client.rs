//! The helper's and the admin commands' end of the daemon's sockets.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use gpu_mode_job::files;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};

use crate::cause::Cause;
use crate::config::deadlines;
use crate::problem::Problem;
use crate::protocol::{
    CONTROL_SOCKET, Channel, Greeting, NodeStatus, Reply, Report, Request, STATUS_SOCKET, VERSION,
};
use crate::util::run_path;

/// The daemon greets before it does anything else, so this much silence means that it is stopped or
/// stuck.
const GREETING_LIMIT: Duration = Duration::from_secs(10);
const STATUS_LIMIT: Duration = Duration::from_secs(30);

fn connect(name: &str) -> io::Result<Channel> {
    let path = run_path(name);
    let stream = UnixStream::from(socket::socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC,
        None,
    )?);
    // This also bounds connect, which waits while the daemon's backlog is full.
    stream.set_write_timeout(Some(GREETING_LIMIT))?;
    socket::connect(stream.as_raw_fd(), &UnixAddr::new(&path)?)
        .map_err(|errno| files::at(&path)(errno.into()))?;
    if socket::getsockopt(&stream, PeerCredentials)?.uid() != 0 {
        return Err(io::Error::new(
            ErrorKind::InvalidData,
            format!("{} is not root's", path.display()),
        ));
    }
    Channel::new(stream)
}

/// An upgrade has replaced the programs, and prologd has not been restarted yet.
pub fn other_version() -> Problem {
    let what_happened = format!("the running prologd is not of this program's version, {VERSION}");
    Problem::new(Cause::Internal, what_happened)
        .advise("an admin must finish the upgrade, and run `systemctl restart prologd`")
}

fn unanswered(error: io::Error) -> Problem {
    match error.kind() {
        ErrorKind::Unsupported => other_version(),
        ErrorKind::InvalidData => Problem::new(
            Cause::Internal,
            format!("prologd is not understood: {error}"),
        ),
        ErrorKind::PermissionDenied => {
            Problem::new(Cause::Internal, format!("only root may do this ({error})"))
        }
        _ => Problem::new(Cause::Daemon, format!("prologd does not answer ({error})"))
            .advise("an admin must run `systemctl start prologd`"),
    }
}

fn next_reply(channel: &mut Channel, limit: Duration) -> Result<Reply, Problem> {
    match channel.receive(limit).map_err(unanswered)? {
        Reply::Error(problem) => Err(problem),
        reply => Ok(reply),
    }
}

pub fn unexpected() -> Problem {
    Problem::new(
        Cause::Internal,
        "prologd's answer does not fit the question",
    )
    .advise("an admin must restart it")
}

/// A connection to the control socket.
pub struct Control {
    channel: Channel,
    greeting: Option<Greeting>,
}

impl Control {
    pub fn open() -> Result<Control, Problem> {
        Ok(Control {
            channel: connect(CONTROL_SOCKET).map_err(unanswered)?,
            greeting: None,
        })
    }

    pub fn greeting(&mut self) -> Result<Greeting, Problem> {
        if let Some(greeting) = &self.greeting {
            return Ok(greeting.clone());
        }
        match next_reply(&mut self.channel, GREETING_LIMIT)? {
            Reply::Greeting(greeting) => Ok(self.greeting.insert(greeting).clone()),
            _ => Err(unexpected()),
        }
    }

    /// Sends before it waits for the greeting, so a daemon that was only stopped still gets the
    /// request.
    pub fn ask(&mut self, request: &Request) -> Result<Reply, Problem> {
        let sent = self.channel.send(request);
        let timeout = Duration::from_secs(self.greeting()?.nvml_timeout_secs.into());
        sent.map_err(unanswered)?;
        next_reply(&mut self.channel, deadlines::request_limit(timeout))
    }
}

/// The answer to a request for work whose result is audit records.
pub fn report_in(reply: Result<Reply, Problem>) -> Report {
    match reply {
        Ok(Reply::Report(report)) => report,
        Ok(_) => unexpected().into(),
        Err(problem) => problem.into(),
    }
}

/// Root asks on the control socket, where no user can be in the way.
pub fn status() -> Result<NodeStatus, Problem> {
    let reply = if nix::unistd::geteuid().is_root() {
        Control::open()?.ask(&Request::Status)?
    } else {
        next_reply(
            &mut connect(STATUS_SOCKET).map_err(unanswered)?,
            STATUS_LIMIT,
        )?
    };
    match reply {
        Reply::Status(status) => Ok(status),
        _ => Err(unexpected()),
    }
}
