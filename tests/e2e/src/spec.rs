//! What a cluster looks like. The usual one has a node `n1` with four GPUs in exclusive mode and no
//! device cgroup.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::{Driver, Release, cache};

/// The UUID of the GPU that starts at this NVML index.
pub fn uuid(node: &str, index: usize) -> String {
    format!("GPU-5e1a7ed0-0000-0000-{:0>4}-{index:012x}", &node[1..])
}

/// What the cluster runs on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Platform {
    /// A sandbox with namespaces for each node.
    Nodes,
    /// A sandbox whose first process is systemd.
    BareSystemd,
    /// A whole virtual machine, with systemd and only cgroup v2.
    Machine,
}

#[derive(Clone)]
pub struct Spec {
    pub release: Release,
    pub(crate) driver: Driver,
    pub(crate) nodes: Vec<&'static str>,
    cpu_nodes: Vec<&'static str>,
    /// In NVML's order.
    minors: Vec<u32>,
    gres: Option<(String, String)>,
    settings: BTreeMap<String, String>,
    extra_lines: String,
    confined: bool,
    plugin_line: String,
    files: Vec<(String, String)>,
    pub(crate) daemon: bool,
    pub(crate) platform: Platform,
    pub(crate) prepare: String,
    /// More folders to copy over the root.
    pub(crate) layers: Vec<PathBuf>,
}

const SETTINGS: &str = "ClusterName=sim SlurmctldHost=ctl SlurmUser=root \
                        ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none \
                        SelectType=select/cons_tres SelectTypeParameters=CR_CPU \
                        SlurmdParameters=config_overrides \
                        SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1 \
                        GresTypes=gpu PrologFlags=Alloc \
                        StateSaveLocation=/var/spool/slurmctld \
                        SlurmdSpoolDir=/var/spool/slurmd-%n SlurmdPidFile=/run/slurmd.pid \
                        SlurmctldPidFile=/run/slurmctld.pid ReturnToService=2 KillWait=2 \
                        MailProg=/bin/true";

impl Spec {
    pub fn new(release: Release) -> Spec {
        let settings = SETTINGS
            .split(' ')
            .filter_map(|setting| setting.split_once('='));
        Spec {
            release,
            driver: Driver::usual_for(release),
            nodes: vec!["n1"],
            cpu_nodes: Vec::new(),
            minors: vec![0, 1, 2, 3],
            gres: None,
            settings: settings
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .collect(),
            extra_lines: String::new(),
            confined: false,
            plugin_line: "include /usr/share/gpu-mode/*.conf".to_owned(),
            files: Vec::new(),
            daemon: true,
            platform: Platform::Nodes,
            prepare: String::new(),
            layers: Vec::new(),
        }
    }

    pub fn driver(self, driver: Driver) -> Spec {
        Spec { driver, ..self }
    }

    pub fn two_nodes(self) -> Spec {
        self.nodes(&["n1", "n2"])
    }

    /// From `n1` to `n4`.
    pub fn nodes(self, names: &[&'static str]) -> Spec {
        Spec {
            nodes: names.to_vec(),
            ..self
        }
    }

    /// Each node's GPUs by minor number, in NVML's order.
    pub fn minors(self, minors: impl IntoIterator<Item = u32>) -> Spec {
        Spec {
            minors: minors.into_iter().collect(),
            ..self
        }
    }

    /// The node's `Gres=` in slurm.conf, and gres.conf.
    pub fn gres(self, node: &str, gres_conf: &str) -> Spec {
        Spec {
            gres: Some((node.to_owned(), gres_conf.to_owned())),
            ..self
        }
    }

    /// Slurm knows of no GPU on these nodes.
    pub fn without_gpus(self, names: &[&'static str]) -> Spec {
        Spec {
            cpu_nodes: names.to_vec(),
            ..self
        }
    }

    /// Sets a key of slurm.conf. An empty value removes it.
    pub fn set(mut self, key: &str, value: &str) -> Spec {
        self.settings.insert(key.to_owned(), value.to_owned());
        self
    }

    /// Adds a line at the end of slurm.conf.
    pub fn line(self, line: &str) -> Spec {
        Spec {
            extra_lines: format!("{}{line}\n", self.extra_lines),
            ..self
        }
    }

    /// `ConstrainDevices=yes`, with cgroup v1.
    pub fn confined(self) -> Spec {
        Spec {
            confined: true,
            ..self
        }
        .set("TaskPlugin", "task/cgroup")
        .set("ProctrackType", "proctrack/cgroup")
    }

    pub fn plugin_args(self, args: &str) -> Spec {
        Spec {
            plugin_line: format!("required gpu_mode.so {args}"),
            ..self
        }
    }

    /// Each node's prologd.toml.
    pub fn config(self, text: &str) -> Spec {
        self.nodes.clone().iter().fold(self, |spec, node| {
            spec.file(&format!("/nodes/{node}/etc/gpu-mode/prologd.toml"), text)
        })
    }

    /// Files in `/usr/local/bin`, and `*.sh` in `/etc/slurm`, are executable.
    pub fn file(mut self, path: &str, text: &str) -> Spec {
        self.files.push((path.to_owned(), text.to_owned()));
        self
    }

    /// A script to run as root before any daemon starts.
    pub fn prepare(self, script: &str) -> Spec {
        Spec {
            prepare: format!("{}{script}\n", self.prepare),
            ..self
        }
    }

    /// Open MPI's launcher crashes where loopback is the only network device, so this adds one that
    /// leads nowhere. It also tells Open MPI not to bind ranks to cores, of which the nodes claim
    /// more than the host has.
    pub fn ready_for_open_mpi(self) -> Spec {
        self.prepare("ip link add eth0 type veth peer eth1; ip address add 192.0.2.1/24 dev eth0")
            .prepare("ip link set eth0 up; ip link set eth1 up")
            .prepare("mkdir .prte; echo hwloc_default_binding_policy=none >.prte/mca-params.conf")
    }

    /// slurmdbd on MariaDB, with the accounts that `start-accounting` lists.
    pub fn accounting(self) -> Spec {
        self.set("AccountingStorageType", "accounting_storage/slurmdbd")
            .set("AccountingStorageHost", "ctl")
            .set("AccountingStorageEnforce", "associations,qos")
            .prepare("start-accounting")
    }

    /// submitit, dask-jobqueue and Snakemake, on Slurm 24.11.
    pub fn workflow_tools(mut self) -> Spec {
        self.layers.push(cache().join("workflows"));
        self
    }

    pub fn without_daemon(self) -> Spec {
        Spec {
            daemon: false,
            ..self
        }
    }

    /// One machine with systemd as its first process, and Slurm but no gpu-mode.
    pub fn bare_systemd(self) -> Spec {
        // A test can start these more often than the five times in ten seconds that systemd allows.
        let no_limit = "[Unit]\nStartLimitIntervalSec=0\n";
        Spec {
            platform: Platform::BareSystemd,
            plugin_line: String::new(),
            ..self
        }
        .set("SlurmUser", "slurm")
        .set("SlurmctldPidFile", "/run/slurmctld/pid")
        .set("SlurmctldHost", "n1")
        .file("/etc/systemd/system/slurmd.service.d/limit.conf", no_limit)
        .file(
            "/etc/systemd/system/slurmctld.service.d/limit.conf",
            no_limit,
        )
        .set("PrologFlags", "")
    }

    /// One virtual machine with systemd, cgroup v2 and `ConstrainDevices=yes`. gpu-mode is
    /// installed, and `start` switches it on as the README says. A test can have only one such
    /// cluster.
    pub fn cgroup_v2(self) -> Spec {
        Spec {
            platform: Platform::Machine,
            ..self.bare_systemd().confined()
        }
    }

    pub(crate) fn needed_hierarchies(&self) -> &'static [&'static str] {
        match self.platform {
            Platform::BareSystemd => &["unified"],
            Platform::Nodes if self.confined => &["devices", "freezer"],
            Platform::Nodes | Platform::Machine => &[],
        }
    }

    /// Every file that describes the cluster, by its path inside it.
    pub(crate) fn render(&self) -> Vec<(String, String)> {
        let count = self.minors.len();
        let usual = (
            format!("gpu:{count}"),
            format!("Name=gpu File=/dev/nvidia[0-{}]", count - 1),
        );
        let (gres, gres_conf) = self.gres.clone().unwrap_or(usual);
        let settings = self.settings.iter().filter(|(_, value)| !value.is_empty());
        let mut conf: String = settings
            .map(|(key, value)| format!("{key}={value}\n"))
            .collect();
        let mut files = Vec::new();
        for (port, node) in (6821..).zip(&self.nodes) {
            conf += &format!("NodeName={node} Port={port} CPUs=16 RealMemory=1000");
            if !self.cpu_nodes.contains(node) {
                conf += &format!(" Gres={gres}");
            }
            conf += "\n";
            let sim = format!("/nodes/{node}/run/nvml-sim");
            let line = |(at, minor)| {
                format!(
                    "{minor} {} 00000000:{:02X}:00.0 Simulated GPU\n",
                    uuid(node, at),
                    16 + at
                )
            };
            files.push((
                format!("{sim}/gpus"),
                self.minors.iter().enumerate().map(line).collect(),
            ));
            files.extend(
                (0..count).map(|at| (format!("{sim}/{}.mode", uuid(node, at)), "3".to_owned())),
            );
            files.push((format!("{sim}/log"), String::new()));
        }
        conf += &format!(
            "PartitionName=gpu Nodes=ALL Default=YES\n{}",
            self.extra_lines
        );
        let cgroup = match self.confined {
            true if self.platform == Platform::Machine => {
                "CgroupPlugin=cgroup/v2\nConstrainDevices=yes"
            }
            true => "CgroupPlugin=cgroup/v1\nConstrainDevices=yes",
            false if self.release == "22.05" => "CgroupPlugin=cgroup/v1",
            false => "CgroupPlugin=disabled",
        };
        for (name, text) in [
            ("slurm", &*conf),
            ("gres", &gres_conf),
            ("cgroup", cgroup),
            ("plugstack", &self.plugin_line),
        ] {
            files.push((format!("/etc/slurm/{name}.conf"), format!("{text}\n")));
        }
        files.extend(self.files.iter().cloned());
        files
    }
}
