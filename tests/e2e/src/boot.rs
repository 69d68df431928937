//! Makes a cluster's machines, and starts its daemons.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use nix::sys::stat::{Mode, SFlag, makedev, mknod, umask};

use crate::machine::{self, Cgroups};
use crate::spec::Platform;
use crate::{Cluster, Release, Spec, documented, repository, root, staged, wait_until};

/// The kernel has no driver for these. The simulated module answers for NVIDIA's.
fn make_device_files(layer: &Path) {
    let make = |name: &str, major, minor| {
        let path = layer.join("dev").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        mknod(&path, SFlag::S_IFCHR, Mode::S_IRUSR, makedev(major, minor)).unwrap();
    };
    make("nvidiactl", 195, 255);
    for minor in 0..16 {
        make(&format!("nvidia{minor}"), 195, minor);
    }
    for minor in 0..4 {
        make(&format!("dri/renderD{}", 128 + minor), 226, 128 + minor);
        make(&format!("nvidia-caps/nvidia-cap{minor}"), 240, minor);
    }
}

/// Makes the virtual machine in which this process runs the cluster's one node.
fn settle_in_machine(layers: &[PathBuf]) {
    let mut settle = Command::new(repository().join("tests/cluster/settle.sh"));
    let status = settle.args(layers).status().unwrap();
    assert!(
        status.success(),
        "the virtual machine could not be made a node"
    );
}

/// Returns the sandbox's keeper, and the host's id for its first process.
fn open_sandbox(
    release: Release,
    scratch: &Path,
    init: &str,
    layers: &[PathBuf],
) -> (Option<Child>, u32) {
    let mount = scratch.join("mount");
    fs::create_dir(&mount).unwrap();
    let mut sandbox = Command::new(repository().join("tests/cluster/sandbox.sh"));
    sandbox.args([root(release), mount]).arg(init).args(layers);
    let mut sandbox = sandbox
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::new(sandbox.stdout.take().unwrap())
        .read_line(&mut line)
        .unwrap();
    let pid = line
        .trim()
        .strip_prefix("pid ")
        .and_then(|pid| pid.parse().ok());
    (
        Some(sandbox),
        pid.expect("the sandbox did not start; it needs root, namespaces and overlayfs"),
    )
}

impl Spec {
    fn write_files(&self, layer: &Path) {
        for (path, text) in self.render() {
            let path = layer.join(&path[1..]);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
    }

    /// The machines, with no Slurm daemon running yet.
    pub fn boot(&self) -> Cluster {
        if self.platform == Platform::Machine && !machine::is_guest() {
            machine::move_test(Cgroups::V2);
        }
        // The cluster's users must be able to read its files, whatever the developer's umask.
        umask(Mode::S_IWGRP | Mode::S_IWOTH);
        let release = self.release;
        assert!(
            staged(release).exists(),
            "Slurm {release} is not staged; use `make test-e2e`"
        );
        let scratch = tempfile::Builder::new()
            .prefix("gpu-mode-test-")
            .tempdir()
            .unwrap();
        let layer = scratch.path().join("layer");
        self.write_files(&layer);
        make_device_files(&layer);
        let mut layers = vec![layer, staged("tools")];
        layers.extend(self.driver.layers());
        layers.extend(self.layers.iter().cloned());
        if self.platform != Platform::BareSystemd {
            layers.push(staged(release));
        }
        let (sandbox, pid) = match self.platform {
            Platform::Nodes => open_sandbox(release, scratch.path(), "nodes", &layers),
            Platform::BareSystemd => open_sandbox(release, scratch.path(), "systemd", &layers),
            Platform::Machine => {
                settle_in_machine(&layers);
                (None, 1)
            }
        };

        let nodes = self.nodes.clone();
        let cluster = Cluster {
            release,
            nodes,
            sandbox,
            pid,
            syslog: Arc::default(),
            _scratch: scratch,
        };
        self.needed_hierarchies()
            .iter()
            .for_each(|kind| cluster.need_cgroup(kind));
        if self.platform == Platform::Nodes {
            cluster.listen_to_syslog();
        } else {
            wait_until("systemd", || {
                cluster
                    .root("systemctl is-active multi-user.target")
                    .succeeded()
            });
        }
        cluster.root(&self.prepare).ok();
        cluster
    }

    pub fn start(&self) -> Cluster {
        let cluster = self.boot();
        if self.platform == Platform::Nodes {
            cluster.start_controller();
            cluster
                .nodes()
                .filter(|_| self.daemon)
                .for_each(|node| node.start_daemon());
            cluster
                .nodes()
                .for_each(|node| drop(node.root("start slurmd -D").ok()));
        } else {
            cluster.root("systemctl start munge slurmctld slurmd").ok();
        }
        cluster.wait_until_idle();
        // A node is idle as soon as it answers, but its prologs are told of no GPU until it has registered.
        wait_until("the nodes to register", || {
            let versions = cluster.root("sinfo -h -N -o %v").ok().text;
            versions
                .lines()
                .all(|version| version.starts_with(self.release))
        });
        if self.platform == Platform::Machine {
            cluster.root(&documented("README.md", "Switch it on")).ok();
            cluster.wait_until_idle();
        }
        cluster
    }
}
