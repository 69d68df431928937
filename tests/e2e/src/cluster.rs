//! Runs commands in a cluster, and ends it when it is dropped.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;

use crate::{Ended, Job, Node, Output, Release, machine, patience, skip, wait_until};

const PATH: &str = "/usr/local/bin:/usr/sbin:/usr/bin:/opt/slurm/bin:/opt/slurm/sbin";

pub struct Cluster {
    pub release: Release,
    pub(crate) nodes: Vec<&'static str>,
    /// None where the cluster is the whole virtual machine.
    pub(crate) sandbox: Option<Child>,
    /// The host's id for the cluster's first process.
    pub(crate) pid: u32,
    pub(crate) syslog: Arc<Mutex<String>>,
    pub(crate) _scratch: TempDir,
}

impl Cluster {
    /// Where the host lacks a v1 hierarchy, the test starts again in a virtual machine that has it.
    pub fn need_cgroup(&self, kind: &str) {
        if self.read("/etc/cgroup-hierarchies").contains(kind) {
            return;
        }
        if kind == "unified" || machine::is_guest() {
            skip(&format!(
                "this host has no {kind} cgroup hierarchy to spare"
            ));
        }
        machine::move_to_v1_machine();
    }

    pub(crate) fn listen_to_syslog(&self) {
        let socket = UnixDatagram::bind(self.path("/dev/log")).unwrap();
        fs::set_permissions(self.path("/dev/log"), fs::Permissions::from_mode(0o666)).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_secs(1)))
            .unwrap();
        let log = Arc::downgrade(&self.syslog);
        std::thread::spawn(move || {
            let mut message = vec![0; 1 << 16];
            while let (received, Some(log)) = (socket.recv(&mut message), log.upgrade()) {
                let text = String::from_utf8_lossy(&message[..received.unwrap_or(0)]);
                if text.contains("gpu-mode") {
                    *log.lock().unwrap() += &format!("{}\n", text.trim_end());
                }
            }
        });
    }

    /// The messages to the system log that mention gpu-mode.
    pub fn syslog(&self) -> String {
        self.syslog.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for_syslog(&self, part: &str) {
        wait_until(&format!("`{part}` in the system log"), || {
            self.syslog().contains(part)
        });
    }

    /// Where the host sees a file of the cluster.
    pub fn path(&self, inside: &str) -> PathBuf {
        format!("/proc/{}/root{inside}", self.pid).into()
    }

    #[track_caller]
    pub fn read(&self, inside: &str) -> String {
        match fs::read(self.path(inside)) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) => panic!("cannot read {inside}: {error}"),
        }
    }

    /// The file's folder must be there, so that a mistyped path does not pass for an absent file.
    #[track_caller]
    pub fn has_file(&self, inside: &str) -> bool {
        let path = self.path(inside);
        assert!(path.parent().unwrap().is_dir(), "{inside} has no folder");
        path.exists()
    }

    /// Waits until a file exists and has this text in it.
    #[track_caller]
    pub fn wait_for_text(&self, inside: &str, part: &str) {
        wait_until(&format!("`{part}` in {inside}"), || {
            fs::read(self.path(inside))
                .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(part))
        });
    }

    pub fn write(&self, inside: &str, text: &str) {
        fs::write(self.path(inside), text).unwrap();
    }

    /// A command that runs inside the cluster, as root on the login node, once its arguments are
    /// added.
    pub fn enter(&self) -> Command {
        self.enter_node(None)
    }

    /// A node has mounts, a name and cgroups of its own, unless it is the whole machine.
    fn enter_node(&self, node: Option<&str>) -> Command {
        let nodes_process =
            node.and_then(|name| fs::read_to_string(self.path(&format!("/nodes/{name}/pid"))).ok());
        let namespaces = match nodes_process {
            Some(pid) => self.path(&format!("/proc/{}/ns", pid.trim())),
            None => format!("/proc/{}/ns", self.pid).into(),
        };
        let mut command = Command::new("/usr/bin/nsenter");
        command.env_clear().env("PATH", PATH).env("HOME", "/work");
        command.args(["--target", &self.pid.to_string(), "--pid", "--net", "--ipc"]);
        for (option, file) in [("mount", "mnt"), ("uts", "uts"), ("cgroup", "cgroup")] {
            command.arg(format!("--{option}={}", namespaces.join(file).display()));
        }
        command
    }

    /// Runs a script on a node, or else on the login node. Slurm's commands retry for minutes,
    /// hence the time limit.
    pub(crate) fn run(&self, node: Option<&str>, user: &str, script: &str) -> Ended {
        let mut command = self.enter_node(node);
        let seconds = patience().as_secs().to_string();
        command
            .env("USER", user)
            .args(["timeout", "--signal=KILL", &seconds]);
        if user != "root" {
            command.args(["setpriv", "--reuid", user, "--regid", user, "--init-groups"]);
        }
        command.args(["bash", "-c"]);
        Ended::of(command, &format!("cd /work; {script}"))
    }

    /// Runs a script as root on the login node.
    pub fn root(&self, script: &str) -> Ended {
        self.run(None, "root", script)
    }

    /// Runs a script as alice on the login node.
    pub fn user(&self, script: &str) -> Ended {
        self.run(None, "alice", script)
    }

    /// The ids of the processes, on any node, that `pgrep` finds with these arguments.
    #[track_caller]
    pub fn processes(&self, arguments: &str) -> Vec<String> {
        // pgrep exits with 1 if it finds none, and with more if it could not look.
        let found = self.root(&format!("pgrep {arguments} || [ $? = 1 ]")).ok();
        found.text.lines().map(str::to_owned).collect()
    }

    #[track_caller]
    pub fn node(&self, name: &'static str) -> Node<'_> {
        assert!(self.nodes.contains(&name), "this cluster has no {name}");
        Node {
            cluster: self,
            name,
        }
    }

    pub fn n1(&self) -> Node<'_> {
        self.node("n1")
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node<'_>> {
        self.nodes.iter().map(|name| self.node(name))
    }

    /// Submits a batch job as alice. `script` may start with `#SBATCH` lines. Like a user's, it goes on
    /// after a command has failed.
    #[track_caller]
    pub fn submit(&self, options: &str, script: &str) -> Job<'_> {
        self.submit_as("alice", options, script)
    }

    #[track_caller]
    pub fn submit_as(&self, user: &str, options: &str, script: &str) -> Job<'_> {
        let sbatch = format!(
            "sbatch --parsable -o /work/%j.out --open-mode=append {options} <<'END-OF-JOB'"
        );
        let output = self
            .run(
                None,
                user,
                &format!("{sbatch}\n#!/bin/bash\n{script}\nEND-OF-JOB"),
            )
            .ok();
        self.job(output.text.lines().last().unwrap().parse().unwrap())
    }

    pub fn job(&self, id: u32) -> Job<'_> {
        Job { cluster: self, id }
    }

    #[track_caller]
    pub fn start_controller(&self) {
        self.root("start slurmctld -D").ok();
        // A command that finds no controller sleeps for a second before it tries again.
        wait_until("slurmctld", || {
            self.root("ss -Hltn sport = :6817")
                .ok()
                .text
                .contains("6817")
        });
    }

    /// Waits until no job is left, and fails if a node is drained then.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        wait_until("the nodes to be idle", || {
            let Ok(Output { text: nodes, .. }) = self.root("sinfo -h -N -o '%T %E'").result()
            else {
                return false;
            };
            assert!(!nodes.contains("drain"), "a node is drained: {nodes}");
            !nodes.is_empty() && nodes.lines().all(|line| line.starts_with("idle "))
        });
    }

    /// What must hold after almost any test: nothing drained, every GPU exclusive again, and
    /// nothing left on record.
    #[track_caller]
    pub fn assert_clean(&self) {
        self.wait_until_idle();
        for node in self.nodes() {
            let gpus = node.read("/run/nvml-sim/gpus").lines().count();
            assert_eq!(node.modes(), "E".repeat(gpus), "on {}", node.name);
            assert_eq!(node.jobs_in_ledger(), [0; 0], "on {}", node.name);
            node.root("gpu-mode audit --check").ok();
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() && std::env::var_os("CLUSTER_LOGS").is_some() {
            let logs = self.enter().arg("show-logs").output().unwrap();
            let test = std::thread::current();
            eprintln!(
                "The cluster of {}:\n{}\n{}",
                test.name().unwrap_or("a test"),
                String::from_utf8_lossy(&logs.stdout),
                self.syslog()
            );
        }
        if let Some(sandbox) = &mut self.sandbox {
            drop(sandbox.stdin.take());
            let _ = sandbox.wait();
        }
    }
}
