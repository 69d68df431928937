//! The same NVML calls and faults on NVIDIA's libraries 535 and 550 and on our own, each held to
//! the same answers. gpu-mode takes no part. `docs/nvml.md` says what each answer means for it.

use std::time::{Duration, Instant};

use e2e::{Driver, Node, Release, Spec, uuid, wait_until};

scenarios![
    one_release: [
        gpus_are_listed_by_pci_address,
        the_start_attaches_every_gpu_in_turn,
        a_set_needs_cap_sys_admin_and_a_known_mode,
        a_gpu_on_a_nodev_mount_is_left_out,
        a_gpu_that_a_cgroup_denies_is_left_out,
        a_gpu_that_fails_to_open_is_left_out,
        a_lost_gpu_keeps_its_place_and_spares_the_others,
        errors_of_sets_and_reads_reach_the_caller,
        a_start_fails_without_a_matching_module,
        mig_persistence_peers_and_processes_are_reported,
        an_ignored_or_forgotten_set_looks_like_a_success,
        each_hang_holds_the_caller_at_its_place,
        device_files_tell_a_failed_gpu_from_an_absent_one,
        the_real_library_makes_and_resets_device_files,
        the_real_library_needs_cap_chown_for_a_device_group,
        nvidia_smi_succeeds_when_a_set_is_not_supported,
    ],
];

/// By index. Switches and the log go by minor number, and calls by index.
const MINORS: [u32; 4] = [2, 0, 3, 1];
const SECOND_ADDRESS: &str = "00000000:11:00.0";
const THIRD_ADDRESS: &str = "00000000:12:00.0";
const ATTACH_ALL: &str = "attach 2, attach 0, attach 3, attach 1";
const REAL_LIBRARIES: [Driver; 2] = [Driver::Real535, Driver::Real550];
const DEVICE_GROUP: &str =
    "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 2000\nDeviceFileMode: 432\n";

/// A call of `nvml-calls`, and the answer that is expected.
type Exchange<'a> = (&'a str, &'a str);

/// A node with one of the libraries.
struct Subject<'a> {
    driver: Driver,
    node: Node<'a>,
}

impl Subject<'_> {
    #[track_caller]
    fn prints(&self, script: &str, expected: &str) {
        assert_eq!(
            self.node.root(script).ok().text,
            expected,
            "`{script}` with {:?}",
            self.driver
        );
    }

    #[track_caller]
    fn fails_with(&self, script: &str, expected: &str) {
        assert_eq!(
            self.node.root(script).fails().text,
            expected,
            "`{script}` with {:?}",
            self.driver
        );
    }

    /// Makes the calls in one NVML session, after `prefix`, which is the start of a command line.
    #[track_caller]
    fn answers_after(&self, prefix: &str, exchanges: &[Exchange]) {
        let calls: Vec<String> = exchanges
            .iter()
            .map(|(call, _)| format!("'{call}'"))
            .collect();
        let lines: Vec<String> = exchanges
            .iter()
            .map(|(call, answer)| format!("{call}: {answer}"))
            .collect();
        self.clear_log();
        self.prints(
            &format!("{prefix} nvml-calls {}", calls.join(" ")),
            &lines.join("\n"),
        );
    }

    #[track_caller]
    fn answers(&self, exchanges: &[Exchange]) {
        self.answers_after("", exchanges);
    }

    fn clear_log(&self) {
        self.node.write("/run/nvml-sim/log", "");
    }

    fn events(&self) -> String {
        let log = self.node.read("/run/nvml-sim/log");
        let events: Vec<&str> = log
            .lines()
            .filter_map(|line| line.splitn(3, ' ').nth(2))
            .collect();
        events.join(", ")
    }

    #[track_caller]
    fn logged(&self, expected: &str) {
        assert_eq!(self.events(), expected, "the log with {:?}", self.driver);
    }

    /// The second GPU, whose minor number is 0, is nowhere to be found, and those after it have
    /// moved up.
    #[track_caller]
    fn lacks_the_second_gpu_after(&self, prefix: &str) {
        self.answers_after(
            prefix,
            &[
                ("count", "3"),
                ("0/minor", "2"),
                ("1/minor", "3"),
                ("2/minor", "1"),
                ("3/minor", "no handle 2"),
                (&format!("{SECOND_ADDRESS}/minor"), "no handle 6"),
                (&format!("{}/minor", uuid("n1", 1)), "no handle 6"),
                (&format!("{THIRD_ADDRESS}/index"), "1"),
                (&format!("{THIRD_ADDRESS}/uuid"), &uuid("n1", 2)),
            ],
        );
        self.logged("init, attach 2, attach 3, attach 1, shutdown");
    }
}

fn check_each(drivers: &[Driver], spec: Spec, check: impl Fn(&Subject)) {
    for &driver in drivers {
        let cluster = spec.clone().minors(MINORS).driver(driver).boot();
        check(&Subject {
            driver,
            node: cluster.n1(),
        });
    }
}

fn on_every_library(release: Release, check: impl Fn(&Subject)) {
    check_each(&Driver::ALL, Spec::new(release), check);
}

fn gpus_are_listed_by_pci_address(release: Release) {
    on_every_library(release, |nvml| {
        nvml.answers(&[
            ("version", "0.0-simulated"),
            ("count", "4"),
            ("0/minor", "2"),
            ("1/minor", "0"),
            ("2/minor", "3"),
            ("3/minor", "1"),
            ("4/minor", "no handle 2"),
            ("1/uuid", &uuid("n1", 1)),
            ("1/pci", SECOND_ADDRESS),
            ("1/name", "Simulated GPU"),
            (&format!("{THIRD_ADDRESS}/index"), "2"),
            (&format!("{}/index", uuid("n1", 3)), "3"),
            ("00000000:77:00.0/index", "no handle 6"),
        ]);
        // The module still lists this GPU first.
        nvml.node
            .root("sed -i s/:10:/:1F:/ /run/nvml-sim/gpus")
            .ok();
        nvml.answers(&[
            ("0/minor", "0"),
            ("3/minor", "2"),
            ("3/pci", "00000000:1F:00.0"),
        ]);
        nvml.logged("init, attach 0, attach 3, attach 1, attach 2, shutdown");
    });
}

fn the_start_attaches_every_gpu_in_turn(release: Release) {
    on_every_library(release, |nvml| {
        nvml.answers(&[("3/mode", "3"), ("3/mode", "3")]);
        nvml.logged(&format!("init, {ATTACH_ALL}, shutdown"));

        nvml.node.switch("attach-ms", "300");
        nvml.node.switch("init-ms", "400");
        let start = Instant::now();
        nvml.answers(&[]);
        assert!(
            start.elapsed() >= Duration::from_millis(400 + 4 * 300),
            "with {:?}",
            nvml.driver
        );
        nvml.logged(&format!("init, {ATTACH_ALL}, shutdown"));
    });
}

fn a_set_needs_cap_sys_admin_and_a_known_mode(release: Release) {
    on_every_library(release, |nvml| {
        let refused = [("1/set=0", "error 4"), ("1/mode", "3")];
        nvml.answers_after("as-user alice", &refused);
        nvml.answers_after("setpriv --bounding-set=-sys_admin", &refused);
        nvml.answers(&[
            ("1/set=0", "ok"),
            ("2/set=2", "ok"),
            ("3/set=1", "error 3"),
            ("1/mode", "0"),
        ]);
        nvml.logged(&format!("init, {ATTACH_ALL}, set 0 0, set 3 2, shutdown"));
        nvml.answers_after(
            "as-user alice",
            &[
                ("0/mode", "3"),
                ("1/mode", "0"),
                ("2/mode", "2"),
                ("3/mode", "3"),
            ],
        );
        nvml.prints("modes", "EDPE");
    });
}

fn a_gpu_on_a_nodev_mount_is_left_out(release: Release) {
    let hiding = |minors: &str| {
        let hide = format!(
            "for minor in {minors}; do mount --bind -o nodev /dev/nvidia$minor \
             /dev/nvidia$minor; done"
        );
        format!("unshare --mount sh -ec '{hide}; exec \"$@\"' -")
    };
    on_every_library(release, |nvml| {
        nvml.lacks_the_second_gpu_after(&hiding("0"));
        nvml.answers_after(&hiding("0 1 2 3"), &[("count", "0")]);

        // A GPU that is hidden cannot hang the start either.
        nvml.node.switch("0.hang-open", "");
        nvml.answers_after(
            &hiding("0 1 2"),
            &[("count", "1"), (&format!("{THIRD_ADDRESS}/set=0"), "ok")],
        );
        nvml.logged("init, attach 3, set 3 0, shutdown");
        nvml.node.unswitch("0.hang-open");
        nvml.prints("modes", "EEDE");
    });
}

fn a_gpu_that_a_cgroup_denies_is_left_out(release: Release) {
    check_each(&Driver::ALL, Spec::new(release).confined(), |nvml| {
        let group = "/sys/fs/cgroup/devices/job";
        nvml.node
            .root(&format!(
                "mkdir {group} && echo 'c 195:0 rwm' >{group}/devices.deny"
            ))
            .ok();
        nvml.lacks_the_second_gpu_after(&format!("echo $$ >{group}/cgroup.procs;"));
    });
}

fn a_gpu_that_fails_to_open_is_left_out(release: Release) {
    const EIO: &str = "5";
    const ENODEV: &str = "19";
    on_every_library(release, |nvml| {
        for errno in [EIO, ENODEV] {
            nvml.node.switch("0.open-error", errno);
            nvml.lacks_the_second_gpu_after("");
        }
        for minor in MINORS {
            nvml.node.switch(&format!("{minor}.open-error"), EIO);
        }
        nvml.answers(&[("count", "0")]);
    });
}

fn a_lost_gpu_keeps_its_place_and_spares_the_others(release: Release) {
    on_every_library(release, |nvml| {
        for code in ["15", "999"] {
            let lost = format!("no handle {code}");
            let afterwards = [
                ("count", "4"),
                ("1/mode", &*lost),
                (&format!("{SECOND_ADDRESS}/mode"), &lost),
                (&format!("{THIRD_ADDRESS}/index"), "2"),
                (&format!("{}/index", uuid("n1", 2)), "2"),
            ];
            let lose = format!("sh:echo {code} >/run/nvml-sim/0.lost");
            nvml.answers(&[&[("1/mode", "3"), (&lose, "ok")], &afterwards[..]].concat());
            nvml.answers(&afterwards);
            nvml.node.unswitch("0.lost");
        }
    });
}

fn errors_of_sets_and_reads_reach_the_caller(release: Release) {
    on_every_library(release, |nvml| {
        for code in ["3", "4", "15", "999"] {
            let error = format!("error {code}");
            nvml.node.switch("0.set-error", code);
            nvml.node.switch("3.read-error", code);
            nvml.answers(&[
                ("1/set=0", &error),
                ("1/mode", "3"),
                ("2/mode", &error),
                ("2/minor", "3"),
            ]);
        }
        nvml.node.switch("1.set-timeouts", "2");
        nvml.answers(&[
            ("3/set=0", "error 999"),
            ("3/set=0", "error 999"),
            ("3/mode", "3"),
            ("3/set=0", "ok"),
            ("3/mode", "0"),
        ]);
    });
}

fn a_start_fails_without_a_matching_module(release: Release) {
    on_every_library(release, |nvml| {
        for code in ["9", "18"] {
            nvml.clear_log();
            nvml.node.switch("init-error", code);
            nvml.fails_with("nvml-calls count", &format!("init: error {code}"));
            nvml.logged("init");
        }
    });
}

fn mig_persistence_peers_and_processes_are_reported(release: Release) {
    on_every_library(release, |nvml| {
        for switch in ["0.mig", "3.no-peers", "1.no-persistence"] {
            nvml.node.switch(switch, "");
        }
        nvml.node.switch("2.process", "1");
        nvml.answers(&[
            ("0/mig", "0"),
            ("1/mig", "1"),
            ("1/set=3", "error 3"),
            ("1/mode", "3"),
            ("0/persistence", "1"),
            ("3/persistence", "0"),
            ("0/peer=2", "1"),
            ("0/peer=3", "0"),
            ("0/processes", "[1]"),
            ("0/processes-v2", "[1]"),
            ("2/processes", "[]"),
            ("0/set=2", "ok"),
        ]);
    });
}

fn an_ignored_or_forgotten_set_looks_like_a_success(release: Release) {
    on_every_library(release, |nvml| {
        nvml.node.switch("2.ignore-set", "");
        nvml.node.switch("0.forget", "");
        nvml.answers(&[
            ("0/set=0", "ok"),
            ("0/mode", "3"),
            ("1/set=2", "ok"),
            ("1/mode", "2"),
        ]);
        nvml.answers(&[("1/mode", "0")]);
    });
}

fn each_hang_holds_the_caller_at_its_place(release: Release) {
    let places = [
        ("hang-init", "init".to_owned()),
        ("3.hang-open", "init, attach 2, attach 0".to_owned()),
        ("0.hang-read", format!("init, {ATTACH_ALL}")),
        ("0.hang-set", format!("init, {ATTACH_ALL}")),
        ("0.hang-after-set", format!("init, {ATTACH_ALL}, set 0 3")),
        ("hang-shutdown", format!("init, {ATTACH_ALL}, set 0 3")),
    ];
    on_every_library(release, |nvml| {
        for (hang, before) in &places {
            nvml.clear_log();
            nvml.node.switch(hang, "");
            std::thread::scope(|scope| {
                scope.spawn(|| nvml.prints("nvml-calls 1/mode 1/set=3", "1/mode: 3\n1/set=3: ok"));
                wait_until(hang, || nvml.events().contains(hang));
                std::thread::sleep(Duration::from_millis(100));
                nvml.logged(&format!("{before}, {hang}"));
                nvml.node.unswitch(hang);
            });
            assert!(
                nvml.events().ends_with(", shutdown"),
                "after {hang} with {:?}",
                nvml.driver
            );
        }
    });
}

fn device_files_tell_a_failed_gpu_from_an_absent_one(release: Release) {
    on_every_library(release, |nvml| {
        nvml.node.switch("1.open-error", "5");
        nvml.prints("cat /dev/nvidia0 && echo opened", "opened");
        nvml.fails_with("cat /dev/nvidia1", "cat: /dev/nvidia1: Input/output error");
        nvml.fails_with("cat /dev/nvidia4", "cat: /dev/nvidia4: No such device");
        nvml.logged("");
    });
}

fn the_real_library_makes_and_resets_device_files(release: Release) {
    check_each(&REAL_LIBRARIES, Spec::new(release), |nvml| {
        nvml.node
            .root("rm /dev/nvidia0 && chmod 600 /dev/nvidia1 && chown alice /dev/nvidia2")
            .ok();
        nvml.answers_after("as-user bob", &[("count", "2")]);
        nvml.answers(&[("count", "4")]);
        nvml.prints(
            "stat -c '%T %a %U' /dev/nvidia[0-2]",
            "0 666 root\n1 666 root\n2 666 root",
        );
    });
}

fn the_real_library_needs_cap_chown_for_a_device_group(release: Release) {
    check_each(&REAL_LIBRARIES, Spec::new(release), |nvml| {
        let without_chown = "setpriv --bounding-set=-chown";
        nvml.node.switch("params", DEVICE_GROUP);
        nvml.answers_after(without_chown, &[("count", "4")]);
        nvml.prints("stat -c '%a %G' /dev/nvidia0", "660 root");

        nvml.node.root("rm /dev/nvidia0").ok();
        nvml.lacks_the_second_gpu_after(without_chown);
        nvml.node.root("rm /dev/nvidiactl").ok();
        nvml.fails_with(
            &format!("{without_chown} nvml-calls count"),
            "init: error 9",
        );

        nvml.answers(&[("count", "4")]);
        nvml.prints(
            "stat -c '%a %G' /dev/nvidiactl /dev/nvidia0",
            "660 ops\n660 ops",
        );
    });
}

fn nvidia_smi_succeeds_when_a_set_is_not_supported(release: Release) {
    check_each(&REAL_LIBRARIES, Spec::new(release), |nvml| {
        nvml.node.switch("2.set-error", "3");
        nvml.node
            .root("nvidia-smi -i 0 -c DEFAULT")
            .ok()
            .has("Not Supported");
        nvml.prints("modes", "EEEE");
    });
}
