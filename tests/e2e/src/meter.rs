//! Counts what Slurm's commands on the nodes ask the controller. They reach it through a relay, and
//! each connection carries one call.

use crate::{Cluster, wait_until};

const RELAY: &str = "#!/bin/sh
echo >>/work/meter/calls
tee -a /work/meter/bytes | socat -t 60 - TCP:ctl:6817 | tee -a /work/meter/bytes
";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traffic {
    pub calls: u64,
    /// In both directions.
    pub bytes: u64,
}

pub struct Meter<'a>(&'a Cluster);

impl Meter<'_> {
    pub fn on(cluster: &Cluster) -> Meter<'_> {
        cluster.write("/work/relay", RELAY);
        cluster
            .root(
                "cp -r /etc/slurm meter; echo SlurmctldPort=6816 >>meter/slurm.conf; chmod +x relay
                 start socat -t 60 TCP-LISTEN:6816,fork,reuseaddr EXEC:/work/relay",
            )
            .ok();
        wait_until("the relay", || {
            let listening = cluster.root("ss -Hltn sport = :6816").ok();
            listening.text.contains("6816")
        });
        for node in cluster.nodes() {
            for command in ["squeue", "sinfo", "scontrol", "scancel"] {
                node.intercept(command, "export SLURM_CONF=/work/meter/slurm.conf");
            }
        }
        Meter(cluster)
    }

    pub fn during(&self, work: impl FnOnce()) -> Traffic {
        let files = ["/work/meter/calls", "/work/meter/bytes"];
        files.iter().for_each(|file| self.0.write(file, ""));
        work();
        wait_until("the relay to finish", || {
            self.0.processes("-x tee").is_empty()
        });
        let [calls, bytes] = files.map(|file| self.0.path(file).metadata().unwrap().len());
        Traffic { calls, bytes }
    }
}
