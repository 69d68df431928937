//! The NVML child. It runs as `prologd --nvml-child`, with a socket to the daemon as standard
//! input.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::fcntl::Flock;
use nix::sys::{prctl, signal::Signal};

use super::hide::hide;
use super::library::{self, Library};
use super::{Answer, Call, DriverError, Purpose, Scan};
use gpu_mode_core::gpu::Minor;
use gpu_mode_core::protocol::{self, Channel};
use gpu_mode_core::util::{lock, run_path, try_lock_file};

/// Holds one lock file for each GPU and purpose.
pub const BUSY_DIR: &str = "busy";
/// A snapshot waits this long for another snapshot, and a change for a killed child to be gone.
const LOCK_LIMIT: Duration = Duration::from_secs(1);
const SLOW_BATCH: Duration = Duration::from_millis(2);
/// The daemon ends a child much sooner. This is for a daemon that is itself stuck.
const IDLE_LIMIT: Duration = Duration::from_secs(3600);

/// The kernel keeps this lock for as long as a call cannot be killed, whatever becomes of the
/// daemon.
fn occupy(purpose: Purpose, call: &Call) -> Result<Flock<File>, DriverError> {
    let path = run_path(BUSY_DIR).join(format!("{purpose:?}-{}", call.gpu().pci));
    let deadline = Instant::now() + LOCK_LIMIT;
    loop {
        match try_lock_file(&path) {
            Ok(Some(lock)) => return Ok(lock),
            Err(error) => return Err(DriverError::Child(error.to_string())),
            Ok(None) if Instant::now() > deadline => return Err(DriverError::Busy),
            Ok(None) => std::thread::sleep(Duration::from_millis(2)),
        }
    }
}

fn perform(library: &Library<'_>, purpose: Purpose, call: &Call) -> Answer {
    let _busy = occupy(purpose, call)?;
    library.perform(call)
}

/// Does `work` for each number below `count`. Most calls take less time than starting a thread
/// does, so they are made one after another, until one is slow: then each that is left gets a
/// thread, and none waits for a GPU that hangs.
fn side_by_side(count: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let work_off = || {
        std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|at| *at < count)
            .for_each(&work)
    };
    let (working, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let (next, work_off) = (&next, &work_off);
        if count > 1 {
            scope.spawn(move || {
                if finished.recv_timeout(SLOW_BATCH) == Err(RecvTimeoutError::Timeout) {
                    (next.load(Relaxed)..count).for_each(|_| drop(scope.spawn(work_off)));
                }
            });
        }
        work_off();
        drop(working);
    });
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
        side_by_side(calls.len(), |number| {
            let line = protocol::encode(&(number, perform(&library, purpose, &calls[number])));
            let _ = line.and_then(|line| lock(&writer).write_all(&line));
        });
    }
    Ok(())
}
