//! Starts CUDA processes with the variables that a job's tasks get.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use gpu_mode_core::gpu::Uuid;
use gpu_mode_job::mps::{self, DEVICES_VARIABLE};
use tempfile::TempDir;

use crate::child::{self, RunningRole};
use crate::cuda::{Failure, Opened};

const KERNELS_FOR: Duration = Duration::from_secs(1);

/// A folder like a job's. Processes that are led to it use no MPS daemon of anybody else's, and
/// none at all until one is started there.
pub struct Folder(TempDir);

/// A process that has a GPU open until this is dropped.
pub struct Client {
    role: RunningRole,
    pub opened: Opened,
}

impl Folder {
    pub fn make() -> io::Result<Folder> {
        let mut builder = tempfile::Builder::new();
        builder
            .prefix("gpu-mode-test-")
            .permissions(Permissions::from_mode(0o700));
        Ok(Folder(builder.tempdir_in("/dev/shm")?))
    }

    pub fn path(&self) -> String {
        self.0.path().display().to_string()
    }

    fn command(&self, role: &str) -> Command {
        let mut command = child::command(role);
        // CUDA would otherwise keep the compiled kernel in the user's home.
        command
            .envs(mps::variables(&self.path()))
            .env("CUDA_CACHE_DISABLE", "1");
        command
    }

    /// The GPUs that the user's own `CUDA_VISIBLE_DEVICES` allows, if they have one.
    pub fn gpus_of_user(&self) -> Result<Vec<Uuid>, Failure> {
        RunningRole::start(self.command("list-cuda"))?.answer()?
    }

    pub fn gpus_in_cudas_order(&self) -> Result<Vec<Uuid>, Failure> {
        let mut command = self.command("list-cuda");
        command
            .env_remove(DEVICES_VARIABLE)
            .env_remove("CUDA_DEVICE_ORDER");
        RunningRole::start(command)?.answer()?
    }

    /// Starts this many processes at once. `gpu` is their `CUDA_VISIBLE_DEVICES`.
    pub fn clients(&self, gpu: &str, count: usize) -> Result<Vec<Client>, Failure> {
        let mut roles = Vec::new();
        for _ in 0..count {
            let mut command = self.command("cuda-client");
            command.env(DEVICES_VARIABLE, gpu);
            roles.push(RunningRole::start(command)?);
        }
        let once_open = |mut role: RunningRole| {
            let opened = role.answer::<Result<Opened, Failure>>()??;
            Ok(Client { role, opened })
        };
        roles.into_iter().map(once_open).collect()
    }

    pub fn client(&self, gpu: &str) -> Result<Client, Failure> {
        Ok(self.clients(gpu, 1)?.remove(0))
    }
}

/// The kernels that these processes run in a second, all together.
pub fn kernel_rate(mut clients: Vec<Client>) -> Result<f64, Failure> {
    for client in &mut clients {
        client.role.tell(&KERNELS_FOR)?;
    }
    let rate_of = |client: &mut Client| client.role.answer::<Result<f64, Failure>>()?;
    clients.iter_mut().map(rate_of).sum()
}
