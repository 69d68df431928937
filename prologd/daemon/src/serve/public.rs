//! The socket that any user may read the status from. One thread serves it, reads nothing from it
//! and never waits for a client, and root's requests use neither that thread nor its NVML locks.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_mode_core::protocol::Reply;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;

use crate::engine::Engine;
use crate::nvml::Purpose;
use crate::serve::control::{ACCEPT_PAUSE, reply_at_once, turn_away};

/// Answers for each user in each window: enough for every rank of a job to ask at once.
const ANSWERS_PER_WINDOW: u32 = 128;
const WINDOW: Duration = Duration::from_secs(1);
/// Users together cause at most one NVML session in this time, and one after each change.
const SNAPSHOT_AGE: Duration = Duration::from_secs(1);

pub fn start(engine: Arc<Engine>, listener: &UnixListener) -> io::Result<()> {
    let listener = listener.try_clone()?;
    std::thread::Builder::new().spawn(move || serve(&engine, &listener))?;
    Ok(())
}

fn serve(engine: &Engine, listener: &UnixListener) {
    let (mut window_start, mut answered) = (Instant::now(), HashMap::<u32, u32>::new());
    let mut snapshot = None;
    loop {
        let stream = match listener.accept() {
            Ok((stream, _)) => stream,
            Err(_) => {
                std::thread::sleep(ACCEPT_PAUSE);
                continue;
            }
        };
        let Ok(peer) = getsockopt(&stream, PeerCredentials) else {
            continue;
        };
        if window_start.elapsed() > WINDOW {
            (window_start, answered) = (Instant::now(), HashMap::new());
        }
        let count = answered.entry(peer.uid()).or_default();
        *count += 1;
        if *count > ANSWERS_PER_WINDOW {
            turn_away(stream, "too many status requests; try again in a second");
            continue;
        }
        snapshot.take_if(|snapshot| !engine.is_current(snapshot, SNAPSHOT_AGE));
        let snapshot = snapshot.get_or_insert_with(|| engine.snapshot(Purpose::UserSnapshot));
        let _ = reply_at_once(stream, &Reply::Status(engine.status(snapshot, peer.uid())));
    }
}
