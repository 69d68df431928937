//! What we read of Slurm's files and notations, compared with what the real Slurm makes of the same
//! text.

use e2e::{Cluster, Release, Spec};
use gpu_mode_core::hostlist;
use serde_json::Value;

use crate::doctor::finds;

scenarios![
    each_release: [
        a_nested_include_leads_to_the_right_gpu,
        slurm_conf_and_cgroup_conf_are_read_as_slurm_reads_them,
        what_is_not_understood_is_never_skipped,
        plugstack_conf_is_read_as_slurm_reads_it,
        host_lists_are_read_as_slurm_reads_them,
    ],
];

const SHUFFLED: [u32; 4] = [2, 3, 0, 1];

fn a_nested_include_leads_to_the_right_gpu(release: Release) {
    let nested = if release == "22.05" {
        "tasks.conf"
    } else {
        "site/tasks.conf"
    };
    let cluster = Spec::new(release)
        .minors(SHUFFLED)
        .confined()
        .set("TaskPlugin", "")
        .line("include site/all.conf")
        .file("/etc/slurm/site/all.conf", &format!("include {nested}\n"))
        .file("/etc/slurm/site/tasks.conf", "TaskPlugin=task/cgroup\n")
        .start();
    // An edit that changes no job's GPUs needs no restart.
    cluster.write("/etc/slurm/site/tasks.conf", "TaskPlugin=cgroup\n");
    let job = cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "modes; hold")
        .held();
    assert_eq!(cluster.n1().modes(), "EEDE");
    job.go().completes().is("D");
    cluster.n1().root("gpu-mode doctor").ok().has("warnings: 0");
    cluster.assert_clean();
}

/// Text for the end of slurm.conf, and for the end of cgroup.conf.
const VARIANTS: [(&str, &str); 9] = [
    (
        "taskplugin = cgroup\r\nprologflags=\"contain\"\r",
        "constraindevices = \"Yes\"\r",
    ),
    (
        "TaskPlugin=task/none\nTaskPlugin=\\ # comment\ntask/cgroup\nPrologFlags=NoHold",
        "ConstrainDevices=up",
    ),
    (
        "TaskPlugin=task/cgroup\nTaskPlugin=task/none\nPrologFlags=Serial",
        "ConstrainDevices=yes",
    ),
    (
        "TaskPlugin=task/cgroup # PrologFlags=Alloc",
        "ConstrainDevices=yes\nConstrainDevices=no",
    ),
    ("Include %c.conf", "INCLUDE /etc/slurm/site/devices.conf"),
    ("include ../shared/tasks.conf", "include site/devices.conf"),
    ("include site/twins.conf", "ConstrainDevices=1"),
    (
        "TaskPlugin=task/cgroup\nMailDomain=a\\#b\\\\\nPrologFlags=Alloc",
        "#ConstrainDevices=yes",
    ),
    (
        "TaskPlugin=task/cgroup\nMailDomain=\"a PrologFlags=Alloc TaskPlugin=task/none\"",
        "ConstrainDevices=true",
    ),
];

/// Whether a job's device cgroup really hides GPUs, and whether the controller has `Alloc`.
fn as_slurm_has_it(cluster: &Cluster) -> (bool, bool) {
    let visible = cluster.user("srun --quiet --gres=gpu:1 modes").ok().text;
    let flags = cluster
        .root("scontrol show config | grep '^PrologFlags'")
        .ok()
        .text;
    (
        visible.lines().last().unwrap().len() == 1,
        flags.contains("Alloc"),
    )
}

fn as_we_have_it(cluster: &Cluster) -> (bool, bool) {
    let node: Value = serde_json::from_str(&cluster.n1().read("/run/gpu-mode/node.json")).unwrap();
    (
        node["layout"]["confined"] == true,
        node["prolog_at_allocation"] == true,
    )
}

fn slurm_conf_and_cgroup_conf_are_read_as_slurm_reads_them(release: Release) {
    let confining = "TaskPlugin=task/cgroup\nPrologFlags=Alloc\n";
    let cluster = Spec::new(release)
        .confined()
        .set("TaskPlugin", "")
        .set("PrologFlags", "")
        .line("include variant.conf")
        .file("/etc/slurm/variant.conf", "\n")
        .file("/etc/slurm/sim.conf", confining)
        .file("/etc/shared/tasks.conf", confining)
        .file("/etc/slurm/site/devices.conf", "ConstrainDevices=yes\n")
        // Which of these two is meant depends on the release.
        .file("/etc/slurm/site/twins.conf", "include twin.conf\n")
        .file("/etc/slurm/site/twin.conf", confining)
        .file("/etc/slurm/twin.conf", "TaskPlugin=task/none\n")
        .start();
    let mut seen = std::collections::BTreeSet::new();
    for (slurm_conf, cgroup_conf) in VARIANTS {
        cluster.wait_until_idle();
        cluster.root("stop slurmctld").ok();
        cluster.write("/etc/slurm/variant.conf", &format!("{slurm_conf}\n"));
        cluster.write(
            "/etc/slurm/cgroup.conf",
            &format!("CgroupPlugin=cgroup/v1\n{cgroup_conf}\n"),
        );
        cluster.start_controller();
        cluster.n1().restart_slurmd();
        let real = as_slurm_has_it(&cluster);
        assert_eq!(as_we_have_it(&cluster), real, "{slurm_conf}\n{cgroup_conf}");
        seen.insert(real);
    }
    assert_eq!(seen.len(), 4, "the variants do not cover every outcome");
}

fn what_is_not_understood_is_never_skipped(release: Release) {
    let spec = Spec::new(release)
        .line("include site.conf")
        .file("/etc/slurm/site.conf", "\n");
    let cluster = spec
        .prepare("echo 'include gpus.conf' >>/etc/slurm/gres.conf; echo >/etc/slurm/gpus.conf")
        .start();
    finds(
        &cluster,
        "rm /etc/slurm/gpus.conf",
        "error",
        "gres.conf line 2: /etc/slurm/gpus.conf: No such",
        "correct that",
    );
    cluster.n1().root("rm /run/gpu-mode/node.json").ok();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "echo ran")
        .is_sent_away("/etc/slurm/gpus.conf: No such file");
    cluster.assert_clean();
    finds(
        &cluster,
        "echo 'TaskPlugin task/cgroup' >/etc/slurm/site.conf",
        "error",
        "site.conf line 1",
        "correct that",
    );
    cluster.root("squeue").fails().has("site.conf");
}

fn plugstack_conf_is_read_as_slurm_reads_it(release: Release) {
    let cluster = Spec::new(release)
        .file("/etc/slurm/hidden/.ours.conf", "required gpu_mode.so\n")
        .file("/etc/slurm/stack/outer.conf", "include inner/[a-c]?.conf\n")
        .file(
            "/etc/slurm/stack/inner/b1.conf",
            "\trequired  gpu_mode.so# comment",
        )
        .boot();
    let mut seen = std::collections::BTreeSet::new();
    for lines in [
        "include /usr/share/gpu-mode/*.conf\r\n",
        "include /usr/share/gpu-mode/*.conf # comment\r\n",
        "Include /usr/share/gpu-mode/*.conf\n",
        "REQUIRED gpu_mode.so\n",
        "required gpu_mode.so\r\n",
        "include hidden/*\n",
        "include hidden/.*.conf\n",
        "include gone.conf\ninclude stack/outer.conf\n",
        "include stack/**/outer.conf\n",
        "include /usr/share/gpu-mode\n",
    ] {
        cluster.write("/etc/slurm/plugstack.conf", lines);
        let help = cluster.user("sbatch --help").result();
        let loaded = help.is_ok_and(|help| help.text.contains("--gpu-mode"));
        let doctor = cluster.root(&format!("gpu-mode doctor # with {lines:?}"));
        let found = "plugin       required in";
        if loaded {
            doctor.ok().has(found);
        } else {
            doctor.fails().has("errors: ").lacks(found);
        }
        seen.insert(loaded);
    }
    assert_eq!(seen.len(), 2);
}

/// A node name with digits where Slurm's notation has trouble with them.
fn random_name(random: &mut fastrand::Rng) -> String {
    let stem = ["n", "gpu-", "r1n", "r12n", "a.b_", "", "n1-ib"][random.usize(..7)];
    let number = [0, 7, 98, 4_294_967_294, 20_261_225_000_000][random.usize(..5)] + random.u64(..4);
    let width = [0, 2, 3, 18][random.usize(..4)];
    format!(
        "{stem}{number:0width$}{}",
        ["", "", "", "x"][random.usize(..4)]
    )
}

fn host_lists_are_read_as_slurm_reads_them(release: Release) {
    let cluster = Spec::new(release).boot();
    let mut random = fastrand::Rng::with_seed(8);
    let mut lists = [
        "r[1-2,12]n[7-9]",
        "n[1-12][0-3]",
        "n[098-100],7 gpu-[0-1]",
        "n[1-2,7-]",
        "n[+7]",
    ]
    .map(str::to_owned)
    .to_vec();
    for _ in 0..20 {
        let names: Vec<String> = (0..40).map(|_| random_name(&mut random)).collect();
        lists.push(
            cluster
                .root(&format!("scontrol show hostlistsorted {}", names.join(",")))
                .ok()
                .text,
        );
    }
    let strangers: Vec<String> = (0..300).map(|_| random_name(&mut random)).collect();
    for list in lists {
        let members = cluster
            .root(&format!("scontrol show hostnames '{list}'"))
            .ok()
            .text;
        for name in members.lines().chain(strangers.iter().map(String::as_str)) {
            let is_member = members.lines().any(|member| member == name);
            assert_eq!(
                hostlist::contains(&list, name),
                Some(is_member),
                "{name} in {list}"
            );
        }
    }
}
