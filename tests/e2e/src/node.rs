//! One compute node: its daemons, its simulated driver and its audit log.

use std::fs;

use serde_json::Value;

use crate::{Cluster, Ended, Output, wait_for, wait_until};

#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub(crate) cluster: &'a Cluster,
    pub name: &'static str,
}

impl Node<'_> {
    pub fn root(&self, script: &str) -> Ended {
        self.as_user("root", script)
    }

    /// Runs a script as in an ssh login, outside any job.
    pub fn as_user(&self, user: &str, script: &str) -> Ended {
        self.cluster.run(Some(self.name), user, script)
    }

    /// Only for the node's own folders: `/run`, `/var/log` and `/etc/gpu-mode`.
    fn own(&self, path: &str) -> String {
        format!("/nodes/{}{path}", self.name)
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        self.cluster.read(&self.own(path))
    }

    #[track_caller]
    pub fn has_file(&self, path: &str) -> bool {
        self.cluster.has_file(&self.own(path))
    }

    #[track_caller]
    pub fn wait_for_text(&self, path: &str, part: &str) {
        self.cluster.wait_for_text(&self.own(path), part);
    }

    pub fn write(&self, path: &str, text: &str) {
        self.cluster.write(&self.own(path), text);
    }

    /// The modes by NVIDIA's nvidia-smi, in NVML's order: `DDEE` is two GPUs in DEFAULT and two
    /// exclusive.
    pub fn modes(&self) -> String {
        self.root("modes").ok().text
    }

    /// Sets one of the simulator's switches.
    pub fn switch(&self, name: &str, value: &str) {
        self.write(&format!("/run/nvml-sim/{name}"), value);
    }

    pub fn unswitch(&self, name: &str) {
        fs::remove_file(
            self.cluster
                .path(&self.own(&format!("/run/nvml-sim/{name}"))),
        )
        .unwrap();
    }

    /// What the daemon's children did in the driver, as (process id, event), where the event starts
    /// with `kind`.
    pub fn driver_events(&self, kind: &str) -> Vec<(String, String)> {
        let log = self.read("/run/nvml-sim/log");
        let events = log
            .lines()
            .filter_map(|line| line.split_once(" prologd-nvml "));
        events
            .filter(|(_, event)| event.starts_with(kind))
            .map(|(pid, event)| (pid.into(), event.into()))
            .collect()
    }

    pub fn sessions(&self) -> usize {
        self.driver_events("init").len()
    }

    /// The daemon's sets, as `set MINOR MODE`, sorted.
    pub fn sets(&self) -> Vec<String> {
        let mut sets: Vec<String> = self
            .driver_events("set")
            .into_iter()
            .map(|(_, event)| event)
            .collect();
        sets.sort();
        sets
    }

    /// Sets a `hang` switch, runs `trigger`, and returns the id of the NVML child once it hangs
    /// there.
    pub fn hang_at(&self, point: &str, trigger: impl FnOnce()) -> String {
        let before = self.driver_events(point).len();
        self.switch(point, "");
        trigger();
        wait_for(point, || {
            self.driver_events(point)
                .get(before)
                .map(|(pid, _)| pid.clone())
        })
    }

    /// Puts a script in front of one of Slurm's commands, on this node alone. `body` runs first.
    pub fn intercept(&self, command: &str, body: &str) {
        let (real, file) = (
            format!("/work/real-{}", self.name),
            format!("/work/{}-{command}", self.name),
        );
        let script = format!("#!/bin/bash\nPATH=/usr/bin\n{body}\nexec {real}/{command} \"$@\"\n");
        self.cluster.write(&file, &script);
        self.root(&format!(
            "install -D -t {real} /usr/bin/{command}; chmod 755 {file}; \
             mount --bind {file} /usr/bin/{command}"
        ))
        .ok();
    }

    pub fn start_daemon(&self) {
        self.root("start prologd").ok();
        // Unlike `status`, this costs no NVML session.
        wait_until("prologd", || {
            self.root("socat - UNIX-CONNECT:/run/gpu-mode/control.sock")
                .result()
                .is_ok_and(|said| said.text.contains("greeting"))
        });
    }

    pub fn stop_daemon(&self, signal: &str) {
        self.root(&format!("stop prologd {signal}")).ok();
    }

    /// Replaces the configuration, and waits until the daemon has read it.
    pub fn reconfigure(&self, text: &str) {
        let reads = || {
            self.read("/var/log/prologd.out")
                .matches("configuration")
                .count()
        };
        let before = reads();
        self.write("/etc/gpu-mode/prologd.toml", text);
        self.root("kill -HUP $(</run/prologd.started)").ok();
        wait_until("the reload", || reads() > before);
    }

    pub fn restart_slurmd(&self) {
        let started = || {
            self.read("/var/log/slurmd.out")
                .matches("slurmd started on")
                .count()
        };
        let before = started();
        self.root("stop slurmd && start slurmd -D").ok();
        wait_until("slurmd", || started() > before);
    }

    /// The reason, once the node is drained.
    #[track_caller]
    pub fn drain_reason(&self) -> Output {
        wait_for("a drain", || {
            Some(
                self.cluster
                    .root(&format!("sinfo -h -n {} -t drain -o %E", self.name))
                    .ok(),
            )
            .filter(|it| !it.text.is_empty())
        })
    }

    pub fn resume(&self) {
        self.cluster
            .root(&format!(
                "scontrol update NodeName={} State=RESUME",
                self.name
            ))
            .ok();
    }

    /// The jobs that hold GPUs by the ledger. An admin's command that holds one counts as job 0.
    #[track_caller]
    pub fn jobs_in_ledger(&self) -> Vec<u32> {
        let file = "/run/gpu-mode/ledger.json";
        // The daemon writes its first ledger just before its first set.
        if self.sets().is_empty() && !self.has_file(file) {
            return Vec::new();
        }
        let ledger: Value = serde_json::from_str(&self.read(file)).unwrap();
        let job_id = |holding: &Value| holding["job"]["id"]["job_id"].as_u64().unwrap_or(0) as u32;
        ledger["holdings"]
            .as_array()
            .unwrap()
            .iter()
            .map(job_id)
            .collect()
    }

    #[track_caller]
    pub fn records(&self) -> Vec<Value> {
        // A line with no end is still being written.
        self.read("/var/log/gpu-mode/audit.jsonl")
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub fn records_of(&self, job_id: u32) -> Vec<Value> {
        self.records()
            .into_iter()
            .filter(|record| record["job_id"] == job_id)
            .collect()
    }

    /// A job's records in short, as in `apply ok 0:E>D 1:E>D`.
    pub fn story(&self, job_id: u32) -> Vec<String> {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let letter = |mode: &Value| text(mode)[..1].to_uppercase();
        let gpu = |gpu: &Value| {
            format!(
                " {}:{}>{}",
                gpu["minor"],
                letter(&gpu["before"]),
                letter(&gpu["after"])
            )
        };
        let gpus = |record: &Value| {
            record["gpus"]
                .as_array()
                .unwrap()
                .iter()
                .map(gpu)
                .collect::<String>()
        };
        self.records_of(job_id)
            .iter()
            .map(|it| format!("{} {}{}", text(&it["event"]), text(&it["result"]), gpus(it)))
            .collect()
    }
}
