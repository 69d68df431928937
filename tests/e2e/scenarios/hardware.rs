//! The folder of `make test-hardware`, on the simulated module and with no Slurm running.

use e2e::{Cluster, Driver, Ended, Matched, Output, Release, Spec, repository, staged, wait_until};

scenarios![
    one_release: [
        by_default_it_changes_nothing_and_says_that_it_is_simulated,
        it_refutes_what_the_driver_does_otherwise,
        what_it_cannot_try_is_not_confirmed,
        with_no_gpu_it_says_so_and_fails,
        with_the_flag_it_runs_the_selftests_and_leaves_nothing,
        an_interrupt_leaves_nothing_either,
    ],
];

const PROGRAM: &str = "/work/alice/hardware/test-hardware";

/// A machine that has nothing of ours but the folder. GPU 2 is in default mode.
fn machine(spec: Spec) -> Cluster {
    let cluster = spec.boot();
    let folder = cluster.path("/work/alice/hardware");
    std::fs::create_dir_all(&folder).unwrap();
    for file in staged("hardware").read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
    let node = cluster.n1();
    node.root(
        "rm /usr/bin/{gpu-mode,scontrol,squeue} /usr/sbin/prologd; nvidia-smi -i 2 -c DEFAULT",
    )
    .ok();
    node.switch("lists-cuda", "");
    cluster
}

fn as_alice(cluster: &Cluster) -> Ended {
    cluster.n1().as_user("alice", PROGRAM)
}

/// Checks the row whose assumption starts in this way.
#[track_caller]
fn row(table: &Output<Matched>, result: &str, assumption: &str, seen: &str) {
    let start = format!("{result:9}  {assumption}");
    let is_it = |line: &str| line.starts_with(&start) && line.contains(seen);
    assert!(
        table.text.lines().any(is_it),
        "no `{start}` with `{seen}` in\n{}",
        table.text
    );
}

#[track_caller]
fn assert_nothing_is_left(cluster: &Cluster) {
    let node = cluster.n1();
    assert_eq!(node.modes(), "EEDE");
    node.root("find /dev/shm /run -name 'gpu-mode*'")
        .ok()
        .is("");
    assert_eq!(
        cluster.processes("-f '[m]ps-control|[p]rologd|[c]uda-client'"),
        [""; 0]
    );
}

fn documented_assumptions() -> Vec<String> {
    let text = std::fs::read_to_string(repository().join("docs/nvml.md")).unwrap();
    let rows = text
        .lines()
        .filter_map(|line| line.strip_prefix("| "))
        .skip(1);
    let first_cell = |row: &str| row.split(" |").next().unwrap().replace('`', "");
    rows.map(first_cell).collect()
}

fn by_default_it_changes_nothing_and_says_that_it_is_simulated(release: Release) {
    for (driver, user) in [(Driver::Real550, "alice"), (Driver::Real535, "root")] {
        let cluster = machine(Spec::new(release).driver(driver));
        let node = cluster.n1();
        let sets = || node.read("/run/nvml-sim/log").matches(" set ").count();
        let sets_before = sets();
        let table = node.as_user(user, PROGRAM).ok().has("SIMULATED");
        let table = table.has("NVIDIA driver 0.0-simulated, GPUs: 4 (Simulated GPU)");
        for (assumption, seen) in [
            ("NVML numbers GPUs", "0,1,2,3"),
            (
                "NVML reports the compute",
                "exclusive, persistence on, MIG off",
            ),
            ("NVML reports whether two GPUs", "Ok"),
            ("NVML leaves out a hidden GPU", "lists 0"),
            ("With the others hidden", "GPU 3 alone"),
            ("CUDA numbers GPUs", "4 of 4"),
            ("Default mode admits", "2 of 2"),
            ("Exclusive mode admits", "1 of 2"),
            ("NVML lists a GPU's processes", "lists 1"),
            ("With no daemon", "started"),
            ("An ordinary user's MPS daemon", "in p2p mode"),
            ("An MPS client gets", "GPU 2 and 3"),
            ("An MPS client's numbers", "GPU 2 and 3"),
            (
                "Small kernels run through MPS, from 1 ",
                "a second with MPS",
            ),
            ("Small kernels run through MPS, from 16", " without"),
        ] {
            row(&table, "confirmed", assumption, seen);
        }
        row(
            &table,
            "not tried",
            "Prohibited mode",
            "no idle GPU is in that mode",
        );
        row(&table, "not tried", "selftest", "--set-modes");
        let documented = documented_assumptions();
        assert!(documented.len() > 10, "{documented:?}");
        let table = documented.iter().fold(table, |table, it| table.has(it));
        table.lacks("alice").lacks("n1").lacks("GPU-");
        assert_eq!(sets(), sets_before);
        assert_nothing_is_left(&cluster);
    }
}

fn it_refutes_what_the_driver_does_otherwise(release: Release) {
    let cluster = machine(Spec::new(release));
    for (switch, value, assumption, seen) in [
        (
            "hidden.3.read-error",
            "4",
            "With the others hidden",
            "cannot read it",
        ),
        ("cuda-ignores-modes", "", "Exclusive mode admits", "2 of 2"),
        ("cuda-ignores-mps", "", "An ordinary user's", "without MPS"),
        // NVIDIA's daemon is then asked, and it has started no server for a simulated client.
        ("cuda-before-12.3", "", "An ordinary user's", "without MPS"),
    ] {
        cluster.n1().switch(switch, value);
        row(
            &as_alice(&cluster).exits(1).has("SIMULATED"),
            "REFUTED",
            assumption,
            seen,
        );
        cluster.n1().unswitch(switch);
    }
    assert_nothing_is_left(&cluster);
}

fn what_it_cannot_try_is_not_confirmed(release: Release) {
    let cluster = machine(Spec::new(release));
    let node = cluster.n1();
    (0..4).for_each(|minor| node.switch(&format!("{minor}.no-persistence"), ""));
    node.switch("attach-ms", "500");
    let only_gpu_0 = format!("CUDA_VISIBLE_DEVICES=0 {PROGRAM}");
    let table = node.as_user("alice", &only_gpu_0).ok().has("SIMULATED");
    row(
        &table,
        "confirmed",
        "The module does not attach",
        "ms for 4",
    );
    row(
        &table,
        "confirmed",
        "Without persistence mode, GPUs are",
        "ms for 1",
    );
    row(
        &table,
        "not tried",
        "Default mode",
        "no idle GPU is in that mode",
    );
    row(
        &table,
        "confirmed",
        "An ordinary user's",
        "in exclusive mode",
    );
    row(
        &table,
        "confirmed",
        "Small kernels",
        "exclusive mode admits only one",
    );
    row(&table, "not tried", "An MPS client gets", "two idle GPUs");
    row(
        &table,
        "not tried",
        "An MPS client's numbers",
        "the machine's",
    );
    node.unswitch("attach-ms");

    node.switch("cuda-drops-kernels", "");
    let table = as_alice(&cluster).ok().has("SIMULATED");
    row(
        &table,
        "not tried",
        "Small kernels",
        "without MPS, the GPU counted 0 of",
    );
    node.unswitch("cuda-drops-kernels");

    node.root("rm /usr/sbin/nvidia-cuda-mps-server; sed -i 2,4d /run/nvml-sim/gpus")
        .ok();
    let table = as_alice(&cluster).ok().has("GPUs: 1 ");
    row(&table, "confirmed", "NVML leaves out", "lists 0");
    row(&table, "not tried", "With the others hidden", "two GPUs");
    row(
        &table,
        "not tried",
        "An ordinary user's",
        "nvidia-cuda-mps-server",
    );

    node.switch("0.process", "1");
    // Nobody can make a user namespace inside a chroot.
    let cannot_mount = format!("mount --rbind / /mnt; chroot --userspec=alice /mnt {PROGRAM}");
    let table = node.root(&cannot_mount).ok().has("SIMULATED");
    row(&table, "not tried", "NVML leaves out", "may not mount");
    row(&table, "not tried", "Small kernels", "no whole GPU is idle");
}

fn with_no_gpu_it_says_so_and_fails(release: Release) {
    let cluster = machine(Spec::new(release));
    for removed in ["/run/nvml-sim/gpus", "/usr/lib/libnvidia-ml.so.1"] {
        cluster.n1().root(&format!("rm {removed}")).ok();
        as_alice(&cluster)
            .exits(1)
            .has("no GPU was found")
            .lacks("confirmed");
    }
}

fn with_the_flag_it_runs_the_selftests_and_leaves_nothing(release: Release) {
    let cluster = machine(Spec::new(release));
    let (node, with_flag) = (cluster.n1(), format!("{PROGRAM} --set-modes"));
    node.as_user("alice", &with_flag).exits(1).has("needs root");
    let table = node
        .root(&format!("SUDO_UID=1000 SUDO_USER=alice {with_flag}"))
        .ok()
        .has("SIMULATED");
    row(
        &table,
        "confirmed",
        "selftest: set prohibited",
        "reads back as prohibited",
    );
    row(
        &table,
        "confirmed",
        "selftest: set with NVML seeing only",
        " ms",
    );
    row(
        &table,
        "confirmed",
        "selftest --mps: with MPS it admits two",
        "second admitted",
    );
    table.lacks("alice").lacks("n1");
    node.root("alice/hardware/gpu-mode audit --check").ok();
    assert_nothing_is_left(&cluster);

    node.switch("0.ignore-set", "");
    let table = node.root(&with_flag).exits(1).has("SIMULATED");
    row(
        &table,
        "REFUTED",
        "selftest: set p2p",
        "reads back as exclusive",
    );
    assert_nothing_is_left(&cluster);
}

fn an_interrupt_leaves_nothing_either(release: Release) {
    let cluster = machine(Spec::new(release));
    let node = cluster.n1();
    // As from a terminal, the signal goes to the whole process group.
    let interrupt = || {
        node.root("kill -HUP -- -$(</run/test-hardware.started)")
            .ok();
        wait_until("its end", || {
            cluster.processes("-x test-hardware").is_empty()
        });
        let output = node.root("cat /var/log/test-hardware.out; rm /var/log/test-hardware.out");
        output.ok().has("interrupted").lacks("RESULT");
        assert_nothing_is_left(&cluster);
    };
    node.switch("hang-cuda", "");
    node.root(&format!("start {PROGRAM} --set-modes")).ok();
    wait_until("the first set", || node.modes() == "DEDE");
    interrupt();

    node.unswitch("hang-cuda");
    node.switch("hang-cuda-with-mps", "");
    node.root(&format!("start {PROGRAM}")).ok();
    wait_until("a client of the daemon", || {
        !cluster.processes("-f '[m]ps-control -f'").is_empty()
            && !cluster.processes("-f '[c]uda-client'").is_empty()
    });
    interrupt();
}
