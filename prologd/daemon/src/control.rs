//! The root-only socket: one thread for each connection, which hands its requests to the engine.

use std::io::{self, ErrorKind};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use crate::Daemon;
use crate::engine::Engine;
use gpu_mode_shared::audit::Record;
use gpu_mode_shared::ledger::Job;
use gpu_mode_shared::problem::{Cause, Problem};
use gpu_mode_shared::protocol::{Channel, Greeting, Reply, Request};
use gpu_mode_shared::util::lock;

/// Far more than a node has jobs starting at once.
const MAX_WORKERS: usize = 512;
/// How long a client may take to send its request, and a selftest between two steps.
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
const TRIAL_LIMIT: Duration = Duration::from_secs(120);
/// After accept has failed, as it does when descriptors run out.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Counts the threads at work.
#[derive(Default)]
pub struct Workers {
    count: Mutex<usize>,
    ended: Condvar,
}

impl Workers {
    pub fn wait_until_idle(&self, limit: Duration) {
        drop(
            self.ended
                .wait_timeout_while(lock(&self.count), limit, |count| *count > 0),
        );
    }
}

struct Worker(Arc<Daemon>);

impl Drop for Worker {
    fn drop(&mut self) {
        *lock(&self.0.workers.count) -= 1;
        self.0.workers.ended.notify_all();
    }
}

pub fn in_worker(daemon: &Arc<Daemon>, task: impl FnOnce(&Daemon) + Send + 'static) -> bool {
    *lock(&daemon.workers.count) += 1;
    let worker = Worker(daemon.clone());
    let spawned = std::thread::Builder::new().spawn(move || {
        task(&worker.0);
        worker.0.engine.publish_metrics();
    });
    spawned
        .inspect_err(|error| tracing::error!("cannot start a thread: {error}"))
        .is_ok()
}

pub fn accept(daemon: &Arc<Daemon>, listener: &UnixListener) {
    let stream = match listener.accept() {
        Ok((stream, _)) => stream,
        Err(error) if error.kind() == ErrorKind::WouldBlock => return,
        Err(_) => return std::thread::sleep(ACCEPT_PAUSE),
    };
    // The kernel says who the peer is, whatever has become of the socket's permissions.
    if !getsockopt(&stream, PeerCredentials).is_ok_and(|peer| peer.uid() == 0) {
        turn_away(stream, "only root may use prologd's control socket");
        return;
    }
    // Silence would count as a daemon that does not answer, and drain the node for a failure of our own.
    let has_room = *lock(&daemon.workers.count) < MAX_WORKERS;
    if !(has_room
        && stream
            .try_clone()
            .is_ok_and(|stream| in_worker(daemon, |daemon| converse(daemon, stream))))
    {
        turn_away(stream, "prologd has too many requests in hand; try again");
    }
}

/// Says why, without ever waiting for the client.
pub fn turn_away(stream: UnixStream, why: &str) {
    let _ = reply_at_once(stream, &Reply::Error(Cause::Internal.says(why)));
}

pub fn reply_at_once(stream: UnixStream, reply: &Reply) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    Channel::new(stream)?.send(reply)
}

fn greeting(daemon: &Daemon) -> Greeting {
    let config = daemon.engine.config();
    Greeting {
        nvml_timeout_secs: config.nvml_timeout.as_secs() as u32,
        has_default: config.policy.has_default(),
        has_baseline: config.policy.baseline.is_some(),
        needs_groups: config.policy.needs_groups(),
        reload_error: lock(&daemon.reload_error).clone(),
    }
}

/// Sends the reply to a request. A hook has it before NVML is shut down.
fn answer(engine: &Engine, request: Request, selftest: &mut Option<Job>, channel: &mut Channel) {
    // A client that has gone may still have left a restore to do, so failures to send end nothing.
    let mut send = |reply: &Reply| drop(channel.send(reply));
    let done =
        |records: Result<Vec<Record>, Problem>| records.map_or_else(Reply::Error, Reply::Done);
    match request {
        Request::Apply(apply) => engine
            .apply(&apply)
            .tell(|applied| send(&Reply::Applied(applied))),
        Request::Restore { job_id, admin } => engine
            .restore(job_id, admin.as_deref())
            .tell(|records| send(&done(records))),
        Request::Release(id) => send(&Reply::Done(engine.release(id))),
        Request::Record(record) => {
            engine.record(&record);
            send(&Reply::Done(vec![record]));
        }
        Request::Reconcile(reconcile) => send(&done(engine.reconcile(&reconcile))),
        Request::Trial(trial) => {
            let first = selftest.is_none();
            let job = selftest.get_or_insert_with(|| engine.admin_job(&trial.admin));
            send(&done(engine.trial(job, &trial, first)));
        }
        Request::Status => {
            let status = engine.root_look().map(|look| engine.status(&look, 0));
            send(&status.map_or_else(Reply::Error, Reply::Status));
        }
    }
}

fn converse(daemon: &Daemon, stream: UnixStream) {
    let Ok(mut channel) = Channel::new(stream) else {
        return;
    };
    let _ = channel.send(&Reply::Greeting(greeting(daemon)));
    let (mut selftest, mut applied) = (None, false);
    loop {
        match channel.receive(if selftest.is_some() {
            TRIAL_LIMIT
        } else {
            REQUEST_LIMIT
        }) {
            Ok(request) => {
                applied |= matches!(request, Request::Apply(_));
                let answered = catch_unwind(AssertUnwindSafe(|| {
                    answer(&daemon.engine, request, &mut selftest, &mut channel)
                }));
                if answered.is_err() {
                    let crashed =
                        Cause::Internal.says("prologd failed on this request; tell your admin");
                    let _ = channel.send(&Reply::Error(crashed));
                }
            }
            Err(error) => {
                let _ = channel.send(&Reply::Error(
                    Cause::Internal.says(format!("bad request: {error}")),
                ));
                break;
            }
        }
    }
    drop(channel);
    if let Some(job) = selftest {
        daemon.engine.release(job.id);
    }
    if applied {
        daemon.engine.tidy();
    }
}
