//! The threads that work on the engine, which the daemon briefly waits for before it exits.

use std::io;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use gpu_mode_core::util::lock;

use crate::engine::Engine;

/// Far more than a node has jobs starting at once.
const MAX_WORKERS: usize = 512;

pub struct Workers {
    engine: Arc<Engine>,
    count: Mutex<usize>,
    ended: Condvar,
}

/// Is counted until it is dropped.
struct Worker(Arc<Workers>);

impl Drop for Worker {
    fn drop(&mut self) {
        *lock(&self.0.count) -= 1;
        self.0.ended.notify_all();
    }
}

impl Workers {
    pub fn new(engine: Arc<Engine>) -> Arc<Workers> {
        Arc::new(Workers {
            engine,
            count: Mutex::new(0),
            ended: Condvar::new(),
        })
    }

    pub fn start(self: &Arc<Self>, task: impl FnOnce(&Engine) + Send + 'static) -> io::Result<()> {
        let mut count = lock(&self.count);
        if *count >= MAX_WORKERS {
            return Err(io::Error::other("too many requests are in hand"));
        }
        *count += 1;
        drop(count);
        let worker = Worker(self.clone());
        let spawned = std::thread::Builder::new().spawn(move || {
            task(&worker.0.engine);
            worker.0.engine.publish_metrics();
        });
        if let Err(error) = &spawned {
            tracing::error!("cannot start a thread: {error}");
        }
        spawned.map(drop)
    }

    pub fn wait_until_idle(&self, limit: Duration) {
        drop(
            self.ended
                .wait_timeout_while(lock(&self.count), limit, |count| *count > 0),
        );
    }
}
