//! Each of `gpu-mode doctor`'s findings, provoked. Those about faults are provoked by the tests of
//! those faults.

use e2e::{Cluster, Release, Spec, plugin_dir, uuid, wait_until};

use crate::crashes::without_epilog;

scenarios![
    each_release: [
        a_correct_cluster_is_clean_and_shows_its_map,
        a_misplaced_plugin_is_named_and_no_restart_is_advised,
        a_slurmd_that_was_not_restarted_is_found,
    ],
    one_release: [
        work_in_progress_is_no_finding,
        plugstack_mistakes_are_found,
        prolog_flags_and_rival_scripts_are_found,
        gpu_and_driver_findings,
        daemon_log_and_ledger_findings,
    ],
];

/// What doctor says once it has read the site's scripts and found nothing.
pub const NO_RIVALS: &str = "no other plugin or script";

/// Runs `damage` on n1, and checks that doctor then has a finding of this level whose message and
/// fix have these parts.
#[track_caller]
pub fn finds(cluster: &Cluster, damage: &str, level: &str, message: &str, fix: &str) {
    cluster.n1().root(damage).ok();
    let result = cluster.n1().root("gpu-mode doctor --json").result();
    let (Ok(output) | Err(output)) = &result;
    let report = output.json();
    let findings = report["findings"].as_array().unwrap();
    let has = |text: &serde_json::Value, part| text.as_str().unwrap_or_default().contains(part);
    let found = findings
        .iter()
        .any(|it| it["level"] == level && has(&it["message"], message) && has(&it["fix"], fix));
    assert!(
        found,
        "no {level} `{message}` with `{fix}` after `{damage}`:\n{report:#}"
    );
    assert_eq!(
        result.is_err(),
        findings.iter().any(|it| it["level"] == "error")
    );
}

fn a_correct_cluster_is_clean_and_shows_its_map(release: Release) {
    let cluster = Spec::new(release).minors([2, 3, 0, 1]).confined().start();
    let row = format!(
        "0         /dev/nvidia0       0      2           {}",
        uuid("n1", 2)
    );
    cluster
        .n1()
        .root("gpu-mode doctor")
        .ok()
        .has("errors: 0, warnings: 0")
        .has(&row);
    cluster
        .root("gpu-mode doctor")
        .ok()
        .has("errors: 0, warnings: 0")
        .has("checked as a login node");
    cluster.user("gpu-mode doctor").ok().has("that needs root");
    cluster
        .root("SLURM_CONF=/nowhere gpu-mode doctor")
        .fails()
        .has("/nowhere");
    cluster
        .root("mv /etc/slurm/slurm.conf /work; gpu-mode doctor")
        .fails()
        .has("none of the usual places")
        .has("SLURM_CONF=");
}

fn plugstack_mistakes_are_found(release: Release) {
    let cluster = Spec::new(release).start();
    let stack = |lines: &str| format!("printf '{lines}\\n' >/etc/slurm/plugstack.conf");
    for (lines, level, message, fix) in [
        (
            "# required gpu_mode.so",
            "error",
            "is not in /etc/slurm/plugstack.conf",
            "'1i include /usr/share/gpu-mode/",
        ),
        ("optional gpu_mode.so", "error", "is optional", "`required`"),
        (
            "required gpu_mode.so\\ninclude ../../usr/share/gpu-mode/*",
            "error",
            "more than once",
            "keep one",
        ),
        (
            "required gpu_mode.so disable=yes",
            "error",
            "'disable=yes' is not understood",
            "disabled=yes",
        ),
        (
            "required gpu_mode.so disabled=yes",
            "warning",
            "disabled=yes",
            "remove it",
        ),
        (
            "required gpu_mode.so helper=/gone",
            "error",
            "/gone is missing",
            "helper=PATH",
        ),
        (
            "required /gone/gpu_mode.so",
            "error",
            "not in Slurm's plugin folder",
            release,
        ),
        (
            "required gpu_mode.so\\noptional lua.so /etc/slurm/lua.d/*",
            "warning",
            "a.lua also sets compute",
            "gpu_cmode=yes",
        ),
    ] {
        cluster
            .root("mkdir -p /etc/slurm/lua.d; echo 'name = \"gpu_cmode\"' >/etc/slurm/lua.d/a.lua")
            .ok();
        finds(&cluster, &stack(lines), level, message, fix);
    }
}

fn a_misplaced_plugin_is_named_and_no_restart_is_advised(release: Release) {
    let (right, wrong) = (plugin_dir(), plugin_dir().replace("slurm-wlm", "slurm"));
    let misplace = format!(
        "mkdir {wrong}; mv {right}/gpu_mode.so {right}/gpu-mode-helper {wrong}; mv /etc/slurm/plugstack.conf /work"
    );
    let cluster = Spec::new(release).prepare(&misplace).start();
    let message = format!("{wrong}/gpu_mode.so is misplaced: Slurm looks only in {right}");
    finds(
        &cluster,
        "",
        "error",
        &message,
        &format!("SLURM_PLUGIN_DIR={right}"),
    );
    cluster
        .n1()
        .root("gpu-mode doctor")
        .fails()
        .has(&message)
        .lacks("start slurmd")
        .lacks("include /usr/share");
    finds(
        &cluster,
        "mv /work/plugstack.conf /etc/slurm",
        "error",
        &message,
        "cp -p",
    );
    cluster
        .user("sbatch --wrap true")
        .fails()
        .has("gpu_mode.so");
    cluster
        .n1()
        .root("gpu-mode doctor")
        .fails()
        .has(&message)
        .lacks("start slurmd");

    cluster
        .n1()
        .root("(! gpu-mode doctor) | sed -n 's/^ *fix: \\(cp .*\\), and .*/\\1/p' | sh")
        .ok();
    cluster.n1().restart_slurmd();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "modes")
        .completes()
        .is("DEEE");
    finds(
        &cluster,
        "chmod 640 /etc/slurm/plugstack.conf",
        "warning",
        "cannot be read by every user",
        "chmod a+r",
    );
    cluster
        .user("sbatch --wrap true")
        .fails()
        .has("Permission denied");
}

fn a_slurmd_that_was_not_restarted_is_found(release: Release) {
    let cluster = Spec::new(release).start();
    let replace = format!(
        "cd {}; cp gpu_mode.so new; mv new gpu_mode.so",
        plugin_dir()
    );
    finds(
        &cluster,
        &replace,
        "warning",
        "replaced after slurmd started",
        "restart slurmd",
    );
    finds(
        &cluster,
        "rm /run/gpu-mode/node.json",
        "error",
        "was not recorded",
        "restart slurmd",
    );
    without_epilog(&cluster, || cluster.n1().restart_slurmd());
    finds(
        &cluster,
        "",
        "error",
        "has not loaded the plugin",
        "restart slurmd",
    );
    cluster.n1().restart_slurmd();
    finds(
        &cluster,
        "echo junk >/etc/slurm/gres.conf",
        "error",
        "gres.conf line 1",
        "correct that",
    );
    finds(
        &cluster,
        "echo Name=nothing File=/dev/null >/etc/slurm/gres.conf; echo Junk=1 >>/etc/slurm/gres.conf",
        "error",
        "gres.conf",
        "correct that",
    );
    finds(
        &cluster,
        "mv /usr/bin/scontrol /work",
        "error",
        "scontrol is not beside slurmd",
        "set slurm_prefix",
    );
    finds(
        &cluster,
        "stop slurmd",
        "error",
        "slurmd is not running",
        "start slurmd",
    );
}

fn prolog_flags_and_rival_scripts_are_found(release: Release) {
    let cluster = Spec::new(release).start();
    let flags = |value: &str| format!("sed -i '/PrologFlags/c {value}' /etc/slurm/slurm.conf");
    finds(
        &cluster,
        &flags("PrologFlags=NoHold"),
        "warning",
        "NoHold",
        "remove NoHold",
    );
    finds(
        &cluster,
        &flags("#PrologFlags"),
        "warning",
        "without Alloc",
        "PrologFlags=Alloc ",
    );
    for (key, line) in [
        ("Prolog", "nvidia-smi -i 0 -c 3"),
        ("Epilog", "nvidia-smi --compute-mode=3"),
        ("HealthCheckProgram", "nvidia-smi -c3"),
    ] {
        let add =
            format!("echo '{line}' >/work/{key}; echo {key}=/work/{key} >>/etc/slurm/slurm.conf");
        finds(
            &cluster,
            &add,
            "warning",
            &format!("/work/{key} also sets compute modes"),
            "baseline",
        );
        cluster
            .n1()
            .root(&format!(
                "printf '# {line}\\nnvidia-smi | grep -c GPU' >/work/{key}; gpu-mode doctor"
            ))
            .fails()
            .has("edited after slurmd started")
            .has(NO_RIVALS)
            .lacks("also sets");
    }
}

fn gpu_and_driver_findings(release: Release) {
    let gres_conf = "Name=gpu File=/dev/nvidia[0,3]\nName=shard Count=4";
    let cluster = Spec::new(release)
        .set("GresTypes", "gpu,shard")
        .gres("gpu:2,shard:4", gres_conf)
        .start();
    let switch = |name: &str, value: &str| format!("echo {value} >/run/nvml-sim/{name}");
    finds(
        &cluster,
        "",
        "error",
        "number this node's GPUs differently",
        "set ConstrainDevices=yes",
    );
    finds(
        &cluster,
        "",
        "warning",
        "does not manage /dev/nvidia1, /dev/nvidia2",
        "gres.conf",
    );
    finds(&cluster, "", "note", "a share of positions 0,1", "");
    finds(
        &cluster,
        &switch("3.no-persistence", ""),
        "warning",
        "persistence mode is off on /dev/nvidia3",
        "nvidia-persistenced",
    );
    finds(
        &cluster,
        &switch("3.mig", ""),
        "note",
        "MIG is on for /dev/nvidia3",
        "",
    );
    finds(
        &cluster,
        &switch("3.lost", "15"),
        "error",
        "GPU 3 (/dev/nvidia3) is lost",
        "dmesg",
    );
    finds(
        &cluster,
        &switch("init-error", "9"),
        "error",
        "kernel driver is not loaded",
        "nvidia-smi",
    );
}

fn daemon_log_and_ledger_findings(release: Release) {
    let cluster = Spec::new(release).start();
    let dead = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    cluster.n1().root("gpu-mode doctor").ok().has("warnings: 0");
    without_epilog(&cluster, || drop(dead.go().completes()));
    finds(
        &cluster,
        "",
        "warning",
        "job 1 is over but still holds GPUs",
        "gpu-mode reconcile",
    );
    finds(
        &cluster,
        "chmod o+w /var/log/gpu-mode/audit.jsonl",
        "error",
        "chmod go-w /var/log/gpu-mode/audit.jsonl",
        "run",
    );
    finds(
        &cluster,
        "mount -t tmpfs -o mode=750 tmpfs /var/log/gpu-mode",
        "warning",
        "lost at a reboot",
        "audit_path",
    );
    finds(
        &cluster,
        "stop prologd",
        "error",
        "prologd does not answer",
        "systemctl enable --now prologd",
    );
    finds(
        &cluster,
        "echo junk >/run/gpu-mode/ledger.json",
        "error",
        "ledger.json",
        "restart prologd",
    );
}

fn work_in_progress_is_no_finding(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let is_healthy = || drop(node.root("gpu-mode doctor --quiet --strict").ok().is(""));
    node.hang_at("0.hang-set", || {
        _ = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold")
    });
    is_healthy();
    node.unswitch("0.hang-set");
    let job = cluster.job(1).held();
    node.hang_at("0.hang-set", || _ = job.go());
    is_healthy();
    node.unswitch("0.hang-set");

    let array = cluster.submit("--array=1-24 --gres=gpu:1 --gpu-mode=p2p", "true");
    wait_until("the short jobs", || {
        is_healthy();
        array.field("State") == "COMPLETED"
    });
    cluster.assert_clean();
}
