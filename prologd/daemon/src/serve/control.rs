//! The root-only socket: one thread for each connection, which hands its requests to the engine.

use std::io::{self, ErrorKind};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use gpu_mode_core::cause::Cause;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Channel, Reply};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;

use crate::engine::Engine;
use crate::serve::workers::Workers;

/// How long a client may take to send its request, and a selftest between two steps.
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
const TRIAL_LIMIT: Duration = Duration::from_secs(120);
/// After accept has failed, as it does when descriptors run out.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub fn accept(workers: &Arc<Workers>, listener: &UnixListener) {
    let stream = match listener.accept() {
        Ok((stream, _)) => stream,
        Err(error) if error.kind() == ErrorKind::WouldBlock => return,
        Err(_) => return std::thread::sleep(ACCEPT_PAUSE),
    };
    // The kernel says who the peer is, whatever has become of the socket's permissions.
    let peer = getsockopt(&stream, PeerCredentials);
    if !peer.is_ok_and(|peer| peer.uid() == 0) {
        return turn_away(stream, "only root may use prologd's control socket");
    }
    let started = stream
        .try_clone()
        .and_then(|stream| workers.start(|engine| converse(engine, stream)));
    // Silence would count as a daemon that does not answer, and drain the node for a failure of our
    // own.
    if started.is_err() {
        turn_away(stream, "prologd has too many requests in hand; try again");
    }
}

/// Says why, without ever waiting for the client.
pub fn turn_away(stream: UnixStream, why: &str) {
    let _ = reply_at_once(stream, &Reply::Error(Problem::new(Cause::Internal, why)));
}

pub fn reply_at_once(stream: UnixStream, reply: &Reply) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    Channel::new(stream)?.send(reply)
}

fn converse(engine: &Engine, stream: UnixStream) {
    let Ok(mut channel) = Channel::new(stream) else {
        return;
    };
    // A client that has gone may still have left a restore to do, so failures to send end nothing.
    let _ = channel.send(&Reply::Greeting(engine.greeting()));
    let mut connection = engine.connection();
    let error = loop {
        let limit = if connection.is_selftest() {
            TRIAL_LIMIT
        } else {
            REQUEST_LIMIT
        };
        let request = match channel.receive(limit) {
            Ok(request) => request,
            Err(error) => break error,
        };
        let mut send = |reply: Reply| drop(channel.send(&reply));
        let answered = catch_unwind(AssertUnwindSafe(|| connection.answer(request, &mut send)));
        if answered.is_err() {
            send(Reply::Error(
                Problem::new(Cause::Internal, "prologd failed on this request")
                    .advise("tell your admin"),
            ));
        }
    };
    let _ = channel.send(&Reply::Error(Problem::new(
        Cause::Internal,
        format!("bad request: {error}"),
    )));
    drop(channel);
    connection.close();
}
