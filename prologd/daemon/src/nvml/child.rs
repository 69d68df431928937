//! The NVML child. It runs as `prologd --nvml-child`, with a socket to the daemon as standard
//! input.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use gpu_mode_core::gpu::Minor;
use gpu_mode_core::protocol::{self, Channel};
use gpu_mode_core::util::{lock, run_path};
use gpu_mode_job::lock::{BUSY, LockKind, take_path};
use nix::sys::prctl;
use nix::sys::signal::Signal;

use super::hide::hide;
use super::library::{self, Library};
use super::{Answer, Call, DriverError, Purpose, Scan};

/// Holds one lock file for each GPU and purpose.
pub const BUSY_DIR: &str = "busy";
/// A snapshot waits this long for another snapshot, and a change for a killed child to be gone.
const LOCK_LIMIT: Duration = Duration::from_secs(1);
/// The daemon ends a child much sooner. This is for a daemon that is itself stuck.
const IDLE_LIMIT: Duration = Duration::from_secs(3600);

/// The kernel keeps this lock for as long as a call cannot be killed, whatever becomes of the
/// daemon.
fn occupy(purpose: Purpose, call: &Call) -> Result<File, DriverError> {
    let path = run_path(BUSY_DIR).join(format!("{purpose:?}-{}", call.gpu().pci));
    take_path(&path, LockKind::Exclusive, LOCK_LIMIT).map_err(|error| match error.kind() {
        BUSY => DriverError::Busy,
        _ => DriverError::Child(error.to_string()),
    })
}

fn perform(library: &Library<'_>, purpose: Purpose, call: &Call) -> Answer {
    let _busy = occupy(purpose, call)?;
    library.perform(call)
}

/// Tells the daemon that NVML did not start. No GPU is to blame for that.
fn report_no_start(channel: &mut Channel, error: DriverError) -> io::Result<()> {
    let error = match error {
        DriverError::Lost(why) => DriverError::NoStart(why),
        other => other,
    };
    channel.send(&Err::<Scan, _>(error))
}

/// Learns which GPUs to leave alone, and reports what NVML found of the others. Then answers
/// batches of calls, each as soon as it is done, until the daemon hangs up.
pub fn serve(daemon_pid: u32) -> io::Result<()> {
    // Otherwise a call that a dead daemon had queued could land after its successor's.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if std::os::unix::process::parent_id() != daemon_pid {
        return Ok(());
    }
    prctl::set_name(c"prologd-nvml")?;
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let writer = Mutex::new(stream.try_clone()?);
    let mut channel = Channel::new(stream)?;

    let mut hidden: BTreeSet<Minor> = channel.receive(IDLE_LIMIT)?;
    // Where GPUs cannot be hidden, NVML sees them all.
    let hiding_error = hide(&hidden).err().map(|errno| errno.to_string());
    if hiding_error.is_some() {
        hidden.clear();
    }
    let nvml = match library::start() {
        Ok(nvml) => nvml,
        Err(error) => return report_no_start(&mut channel, error),
    };
    let library = match Library::list(&nvml, &hidden) {
        Ok(library) => library,
        Err(error) => return report_no_start(&mut channel, error),
    };
    channel.send(&Ok::<_, DriverError>(Scan {
        hiding_error,
        ..library.scan.clone()
    }))?;

    while let Ok((purpose, calls)) = channel.receive::<(Purpose, Vec<Call>)>(IDLE_LIMIT) {
        // Each call has a thread, so that none waits for a GPU that hangs.
        std::thread::scope(|scope| {
            for (number, call) in calls.iter().enumerate() {
                let (library, writer) = (&library, &writer);
                scope.spawn(move || {
                    let line = protocol::encode(&(number, perform(library, purpose, call)));
                    let _ = line.and_then(|line| lock(writer).write_all(&line));
                });
            }
        });
    }
    Ok(())
}
