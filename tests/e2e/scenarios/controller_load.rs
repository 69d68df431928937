//! What gpu-mode asks the controller, counted on the wire.

use e2e::{Cluster, Meter, Release, Spec, plugin_dir, wait_until};

use crate::crashes::without_epilog;
use crate::which_gpus::TWO_TYPES;

scenarios![
    each_release: [
        a_healthy_node_asks_nothing_between_jobs,
        a_job_with_no_process_here_costs_one_call_whatever_the_queue,
        a_job_costs_one_call_at_most,
        stopping_a_refused_job_does_not_list_the_queue,
        a_job_that_the_controller_has_forgotten_is_over,
    ],
    one_release: [
        shares_and_several_types_cost_no_call_between_jobs,
        a_job_that_has_moved_is_over_here,
        no_gpu_is_idle_while_a_job_may_be_on_it,
        the_verdict_of_a_cpu_job_with_no_epilog_goes_after_a_day,
        without_alloc_selftest_spares_a_job_that_has_had_no_prolog,
    ],
];

const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";
const BASELINE: &str = "baseline = 'exclusive'\n[[rule]]\npartition = 'gpu'";

/// `doctor` cannot learn the usual plugin folder from the meter's stand-in for `scontrol`.
fn with_baseline(release: Release) -> Cluster {
    let spec = Spec::new(release).set("PluginDir", &plugin_dir());
    spec.config(BASELINE).start()
}

fn allocate(cluster: &Cluster, options: &str, job_id: u32) {
    cluster.user(&format!("salloc --no-shell {options}")).ok();
    wait_until("the prolog", || {
        let verdict = format!("grep -x outcome=run /run/gpu-mode/jobs/{job_id}");
        cluster.n1().root(&verdict).succeeded()
    });
}

fn a_healthy_node_asks_nothing_between_jobs(release: Release) {
    let cluster = with_baseline(release);
    let (node, meter) = (cluster.n1(), Meter::on(&cluster));
    let admins_commands = || {
        node.root("nvidia-smi -i 3 -c DEFAULT; gpu-mode reconcile")
            .ok()
            .has("3: p2p -> exclusive");
        node.root("gpu-mode doctor --strict; gpu-mode selftest --gpu 3")
            .ok();
    };
    assert_eq!(meter.during(admins_commands).calls, 0);

    for options in [P2P, "--gres=gpu:1", ""] {
        cluster.submit(options, "hold").held();
    }
    allocate(&cluster, "", 4);
    assert_eq!(meter.during(admins_commands).calls, 0);
    let restore = || {
        node.root("gpu-mode restore --all")
            .fails()
            .has("job 1 is still running");
    };
    assert_eq!(meter.during(restore).calls, 0);
    assert_eq!(node.modes(), "DEEE");
}

fn a_job_with_no_process_here_costs_one_call_whatever_the_queue(release: Release) {
    let cluster = with_baseline(release);
    let (node, meter) = (cluster.n1(), Meter::on(&cluster));
    allocate(&cluster, P2P, 1);
    let reconcile = || drop(node.root("gpu-mode reconcile").ok().is("nothing to do"));
    let alone = meter.during(reconcile);
    cluster
        .user("for _ in {1..20}; do sbatch -H --wrap true; done")
        .ok();
    let with_queue = meter.during(reconcile);
    assert_eq!((alone.calls, with_queue.calls), (1, 1));
    // MUNGE's credentials vary a little in length.
    assert!(with_queue.bytes < alone.bytes + 100, "{with_queue:?}");

    let doctor = || drop(node.root("gpu-mode doctor --strict").ok());
    let restore = || {
        drop(
            node.root("gpu-mode restore --job 1")
                .fails()
                .has("still running"),
        )
    };
    assert_eq!(meter.during(doctor).calls, 1);
    assert_eq!(meter.during(restore).calls, 1);
    assert_eq!(node.modes(), "DEEE");
}

fn a_job_costs_one_call_at_most(release: Release) {
    // The script's node is the last to end its prolog, so that no look at the job is repeated.
    let last = "#!/bin/sh\nPATH=/usr/bin\ntouch /work/done-$SLURMD_NODENAME
                while [ $SLURMD_NODENAME = n1 ] && [ ! -e /work/go ]; do sleep 0.1; done
                [ $SLURMD_NODENAME != n1 ] || sleep 1\n";
    let cluster = Spec::new(release)
        .nodes(&["n1", "n2", "n3", "n4"])
        .without_gpus(&["n3", "n4"])
        .set("Prolog", "/etc/slurm/prolog.sh")
        .file("/etc/slurm/prolog.sh", last)
        .start();
    let meter = Meter::on(&cluster);
    let two_parts = |first: &str, second: &str| format!("{first} : {second}");
    for (options, calls) in [
        (format!("-w n1 {P2P}"), 0),
        ("-N2 -w n1,n2".to_owned(), 0),
        ("-N2 -w n1,n2 --gres=gpu:1".to_owned(), 0),
        (format!("-N2 -w n1,n2 {P2P}"), 1),
        ("-N2 -w n1,n2 --gpu-mode=p2p".to_owned(), 0),
        ("-N2 -w n3,n4 --gpu-mode=p2p".to_owned(), 0),
        (two_parts("-w n3", "-w n4"), 0),
        (two_parts(&format!("-w n1 {P2P}"), "-w n2"), 1),
        // Only the controller knows whether the second has GPUs.
        (two_parts("-w n1", "-w n2"), 1),
        (two_parts("-w n1", "-w n2 --gres=gpu:1"), 1),
    ] {
        let traffic = meter.during(|| {
            cluster.root("rm -f go done-*").ok();
            let job = cluster.submit(&options, "echo ran");
            if options.contains("n2") {
                wait_until("the second node's prolog to end", || {
                    cluster.has_file("/work/done-n2")
                });
            }
            cluster.write("/work/go", "");
            job.completes().has("ran");
            cluster.wait_until_idle();
        });
        assert_eq!(traffic.calls, calls, "{options}");
    }
}

fn stopping_a_refused_job_does_not_list_the_queue(release: Release) {
    let cluster = Spec::new(release).start();
    let (node, meter) = (cluster.n1(), Meter::on(&cluster));
    cluster
        .user("for _ in {1..50}; do sbatch -H --wrap true; done")
        .ok();
    let whole_queue = meter.during(|| drop(node.root("squeue").ok()));
    node.switch("0.set-error", "3");
    let cancel = || {
        drop(
            cluster
                .user(&format!("salloc {P2P} true"))
                .fails()
                .has("NOT_SUPPORTED"),
        )
    };
    let requeue = || {
        drop(
            cluster
                .submit(&format!("--array=1 {P2P}"), "echo ran")
                .is_sent_away("NOT_SUPPORTED"),
        )
    };
    for traffic in [meter.during(cancel), meter.during(requeue)] {
        assert!(
            (1..whole_queue.bytes).contains(&traffic.bytes),
            "{traffic:?} {whole_queue:?}"
        );
    }
}

fn a_job_that_the_controller_has_forgotten_is_over(release: Release) {
    let cluster = Spec::new(release).start();
    let dead = cluster.submit(P2P, "hold").held();
    without_epilog(&cluster, || drop(dead.go().completes()));
    cluster
        .root("stop slurmctld; rm /var/spool/slurmctld/job_state*")
        .ok();
    cluster.start_controller();
    cluster.root("squeue -j 1").fails().has("Invalid job id");
    cluster.n1().root("gpu-mode reconcile").ok().has("reclaim");
    cluster.assert_clean();
}

fn shares_and_several_types_cost_no_call_between_jobs(release: Release) {
    let shards = "Name=gpu File=/dev/nvidia[0-3]\nName=shard Count=4 File=/dev/nvidia0";
    for (gres, gres_conf, options) in [
        ("gpu:v100:2,gpu:a100:2", TWO_TYPES, "--gres=gpu:a100:1"),
        ("gpu:4,shard:4", shards, "--gres=shard:1"),
    ] {
        let spec = Spec::new(release).set("GresTypes", "gpu,shard").confined();
        let cluster = spec.gres(gres, gres_conf).config(BASELINE).start();
        let meter = Meter::on(&cluster);
        cluster.submit(options, "hold").held();
        cluster.submit("", "hold").held();
        let reconcile = || drop(cluster.n1().root("gpu-mode reconcile").ok());
        assert_eq!(meter.during(reconcile).calls, 0, "{gres}");
    }
}

fn a_job_that_has_moved_is_over_here(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    let job = cluster.submit(P2P, "hold").held();
    without_epilog(&cluster, || {
        cluster.root("scontrol requeuehold 1").ok();
        job.requeued();
    });
    cluster
        .root("rm held-1; scontrol update JobId=1 ExcNodeList=n1")
        .ok();
    job.start_again().held();
    cluster.n1().root("gpu-mode reconcile").ok().has("reclaim");
    let modes = Vec::from_iter(cluster.nodes().map(|node| node.modes()));
    assert_eq!(modes, ["EEEE", "DEEE"]);
}

fn the_verdict_of_a_cpu_job_with_no_epilog_goes_after_a_day(release: Release) {
    let cluster = Spec::new(release).start();
    let (node, verdict) = (cluster.n1(), "/run/gpu-mode/jobs/1");
    let dead = cluster.submit("", "hold").held();
    without_epilog(&cluster, || drop(dead.go().completes()));
    node.root("gpu-mode reconcile").ok();
    assert!(node.has_file(verdict));
    node.root(&format!(
        "sed -i \"s/^run=.*/run=$(date -d '25 hours ago' +%s%N)/\" {verdict}; gpu-mode reconcile"
    ))
    .ok();
    assert!(!node.has_file(verdict));
}

fn without_alloc_selftest_spares_a_job_that_has_had_no_prolog(release: Release) {
    let cluster = Spec::new(release).set("PrologFlags", "").start();
    cluster.user("salloc --no-shell --gres=gpu:1").ok();
    let selftest = || cluster.n1().root("gpu-mode selftest");
    selftest().fails().has("this node has jobs");
    assert_eq!(cluster.n1().sets(), [""; 0]);
    cluster.job(1).cancel().end();
    selftest().ok();
}

fn no_gpu_is_idle_while_a_job_may_be_on_it(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    // It started before gpu-mode was switched on.
    without_epilog(&cluster, || {
        _ = cluster.submit("--gres=gpu:1", "hold").held()
    });
    node.reconfigure("baseline = 'p2p'");
    let reconcile = || drop(node.root("gpu-mode reconcile").ok().is("nothing to do"));
    reconcile();
    node.root("gpu-mode selftest")
        .ok()
        .has("GPU 1 (/dev/nvidia1");

    // A slurmstepd that was killed leaves its socket behind.
    node.root("touch /var/spool/slurmd-n1/n1_77.0; scontrol listpids")
        .fails()
        .has("Unable to connect")
        .lacks("batch");
    reconcile();
    assert_eq!(node.modes(), "EEEE");
}
