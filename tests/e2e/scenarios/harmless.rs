//! Slurm works exactly as it would without us, whatever we run on a node and however we are
//! switched on.

use e2e::{Cluster, Release, Spec, documented, host, plugin_dir, root, skip, wait_until};

use crate::doctor::finds;

scenarios![
    each_release: [
        auth_slurm_keeps_its_socket,
        doctor_changes_nothing,
        a_slurmd_that_may_not_mount_is_served,
        a_plugin_that_is_listed_twice_sets_the_mode_once,
        the_readmes_edits_can_be_repeated_and_come_first,
    ],
    one_release: [
        slurmd_g_cannot_write_to_the_node,
        a_job_without_a_mode_does_not_wait_for_the_gres_list,
    ],
];

const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";

fn auth_slurm_keeps_its_socket(release: Release) {
    if release < "23.11" {
        skip("this release has no auth/slurm");
    }
    let cluster = Spec::new(release)
        .set("AuthType", "auth/slurm")
        .set("CredType", "cred/slurm")
        .prepare("head -c 1024 /dev/urandom | install -m 600 /dev/stdin /etc/slurm/slurm.key")
        .start();
    let slurm_works = || {
        cluster.n1().as_user("alice", "squeue -h").ok().is("");
        cluster.submit("", "srun echo ran").completes().is("ran");
        cluster.submit(P2P, "srun modes").completes().is("DEEE");
    };
    slurm_works();
    cluster.n1().root("gpu-mode doctor").ok();
    slurm_works();
    let recorded = || {
        cluster
            .n1()
            .root("stat -c %y /run/gpu-mode/node.json 2>/dev/null || true")
            .ok()
            .text
    };
    let before = recorded();
    cluster.root("scontrol reconfigure").ok();
    wait_until("the new record", || {
        ![before.as_str(), ""].contains(&recorded().as_str())
    });
    slurm_works();
    cluster.assert_clean();
}

/// Each file and folder that Slurm or we could have touched, with its inode and the time of its
/// last change.
fn snapshot(cluster: &Cluster) -> String {
    let places = "/etc /run /tmp /dev /var/log /var/spool/slurmd-n1 /sys/fs/cgroup";
    let not_ours = "-path /run/nvml-sim -o -path /dev/pts -o -path /sys/fs/cgroup/'*' -type f";
    let listing =
        format!("find {places} \\( {not_ours} \\) -prune -o -printf '%p %i %C@\\n' | sort");
    cluster.n1().root(&listing).ok().text
}

fn doctor_changes_nothing(release: Release) {
    let cluster = Spec::new(release)
        .set("SlurmdLogFile", "/var/log/slurmd.log")
        .confined()
        .start();
    let job = cluster.submit(P2P, "hold; srun modes").held();
    // The daemon makes its own lock files at the first look, whoever asks.
    cluster.n1().root("gpu-mode status").ok();
    let before = snapshot(&cluster);
    assert!(
        before.contains("/var/log/slurmd.log") && before.contains("/job_1"),
        "{before}"
    );
    cluster
        .n1()
        .root("gpu-mode doctor")
        .ok()
        .has("has loaded the plugin");
    let after = snapshot(&cluster);
    let changed: Vec<&str> = after
        .lines()
        .filter(|line| !before.lines().any(|old| old == *line))
        .collect();
    assert_eq!(
        (changed, after.lines().count()),
        (Vec::new(), before.lines().count())
    );
    job.go().completes().is("D");
}

/// A later release's `slurmd -G` may write where none does today. This one is made to try.
fn slurmd_g_cannot_write_to_the_node(release: Release) {
    let cluster = Spec::new(release).confined().start();
    let places =
        "/run /run/gpu-mode /var/log /var/spool/slurmd-n1 /etc/slurm /sys/fs/cgroup/devices";
    let meddler = format!(
        "#!/bin/bash\nfor place in {places}; do [[ $1 != -G ]] || mkdir $place/meddled \
         2>/dev/null; done\n[[ $1 != -G ]] || echo tried >/dev/tried\nexec -a slurmd /work/slurmd \
         \"$@\"\n"
    );
    cluster.write("/work/meddler", &meddler);
    let replace = "file=$(realpath /usr/sbin/slurmd); cp $file /work/slurmd; rm $file; install \
                   /work/meddler $file";
    cluster.root(replace).ok();
    cluster
        .n1()
        .root("gpu-mode doctor")
        .ok()
        .has("has loaded the plugin");
    cluster
        .n1()
        .root(&format!("cat /dev/tried; find {places} -name meddled"))
        .ok()
        .is("tried");
}

fn a_slurmd_that_may_not_mount_is_served(release: Release) {
    let cluster = Spec::new(release).boot();
    cluster.start_controller();
    cluster.n1().start_daemon();
    cluster
        .n1()
        .root("setpriv --bounding-set=-sys_admin start slurmd -D")
        .ok();
    cluster.wait_until_idle();
    cluster.submit(P2P, "modes").completes().is("DEEE");
    cluster
        .n1()
        .root("ls /run | grep gpu-mode")
        .ok()
        .is("gpu-mode");
    let unprotected = "`slurmd -G` ran without its read-only view";
    cluster
        .n1()
        .wait_for_text("/var/log/slurmd.out", unprotected);
    cluster
        .n1()
        .root("gpu-mode doctor --quiet")
        .ok()
        .has(unprotected);
    cluster.assert_clean();
}

fn a_job_without_a_mode_does_not_wait_for_the_gres_list(release: Release) {
    let cluster = Spec::new(release).start();
    cluster.n1().root("rm /run/gpu-mode/node.json").ok();
    cluster
        .submit("--gres=gpu:1", "echo ran")
        .completes()
        .is("ran");
    assert!(!cluster.n1().has_file("/run/gpu-mode/node.json"));
    cluster.n1().reconfigure("baseline = 'p2p'");
    cluster
        .submit("--gres=gpu:1", "modes")
        .completes()
        .is("DEEE");
}

fn a_plugin_that_is_listed_twice_sets_the_mode_once(release: Release) {
    let include = "include /usr/share/gpu-mode/*.conf";
    let cluster = Spec::new(release)
        .two_nodes()
        .prepare(&format!(
            "cp {0}/gpu_mode.so {0}/gpu-mode-helper /work",
            plugin_dir()
        ))
        .start();
    let show =
        "sh -c 'echo $SLURMD_NODENAME ${SLURM_JOB_GPU_MODE-none} $(modes) ${_GPU_MODE_STARTED-}'";
    for lines in [
        format!("{include}\n{include}\n"),
        format!(
            "{include}\nrequired /work/gpu_mode.so\nrequired gpu_mode.so on_node_fault=fail-job\n"
        ),
        format!("optional gpu_mode.so\n{include}\n"),
    ] {
        cluster.write("/etc/slurm/plugstack.conf", &lines);
        cluster.n1().restart_slurmd();
        let job = cluster.submit(
            &format!("-w n1 {P2P}"),
            &format!("{show}; srun --gpu-mode=exclusive echo ran; true"),
        );
        job.completes()
            .has("n1 p2p DEEE\n")
            .has("are in p2p mode")
            .lacks("\nran");
        // Two copies of the plugin's file share no memory, so each refuses the step.
        let refusals = vec!["refuse refused"; 1 + lines.matches("/work/").count()];
        let story = [vec!["apply ok 0:E>D"], refusals, vec!["restore ok 0:D>E"]].concat();
        assert_eq!(cluster.n1().story(job.id), story);
        cluster
            .user(&format!("SRUN_GPU_MODE=p2p srun -w n1 --gres=gpu:1 {show}"))
            .ok()
            .is("n1 p2p DEEE");
        cluster.wait_until_idle();
        let components = format!("#SBATCH -w n1 --gres=gpu:1\n#SBATCH hetjob\n#SBATCH -w n2 {P2P}");
        let job = cluster.submit("", &format!("{components}\nsrun {show} : {show} | sort"));
        job.completes().is("n1 none EEEE\nn2 p2p DEEE");
        cluster.assert_clean();
    }
}

/// Builds a SPANK plugin with one hook, such as `job_epilog`, as /work/NAME.so.
pub fn add_plugin(cluster: &Cluster, name: &str, hook: &str, body: &str) {
    let source = format!(
        "#include <stdlib.h>\n#include <slurm/spank.h>\nSPANK_PLUGIN({name}, 1)\nint \
         slurm_spank_{hook}(spank_t handle, int count, char **words) {{ {body} }}"
    );
    let scratch = tempfile::tempdir().unwrap();
    host(&format!(
        "cd {}; ln -s {}/usr/include/slurm .; cc -shared -fPIC -I. -include stdint.h -x c -o \
         plugin.so - <<<'{source}'",
        open_to_all(scratch.path()),
        root(cluster.release).display()
    ))
    .ok();
    std::fs::copy(
        scratch.path().join("plugin.so"),
        cluster.path(&format!("/work/{name}.so")),
    )
    .unwrap();
}

/// Under sudo, commands on the host run as the user.
fn open_to_all(folder: &std::path::Path) -> String {
    std::fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    folder.display().to_string()
}

fn the_readmes_edits_can_be_repeated_and_come_first(release: Release) {
    let steps = documented("README.md", "Switch it on");
    let edits = format!("umask 077\n{}", steps.split("systemctl").next().unwrap());
    let cluster = Spec::new(release).set("PrologFlags", "").start();
    let edit_twice = || cluster.root(&format!("{edits}\n{edits}")).ok().is("");

    cluster.root("rm /etc/slurm/plugstack.conf").ok();
    edit_twice();
    cluster
        .user("sbatch --help")
        .ok()
        .has_once("--gpu-mode=MODE");
    cluster
        .root("grep PrologFlags /etc/slurm/slurm.conf")
        .ok()
        .is("PrologFlags=Alloc");
    cluster
        .root(
            "cd /etc/slurm; sed -i '1c include flags.conf' slurm.conf; echo prologflags=Alloc \
             >flags.conf",
        )
        .ok();
    edit_twice();
    cluster
        .root("grep -c PrologFlags /etc/slurm/slurm.conf")
        .exits(1)
        .is("0");

    add_plugin(&cluster, "failing", "job_epilog", "return -1;");
    let last =
        "printf 'required /work/failing.so\\nrequired gpu_mode.so' >/etc/slurm/plugstack.conf";
    finds(
        &cluster,
        last,
        "warning",
        "/work/failing.so comes first",
        "to the top of /etc/slurm/plugstack.conf",
    );
    cluster.write("/etc/slurm/plugstack.conf", "required /work/failing.so");
    edit_twice();
    cluster.root("stop slurmctld; start slurmctld -D").ok();
    cluster.n1().restart_slurmd();
    cluster
        .n1()
        .root("gpu-mode doctor")
        .ok()
        .has("has loaded the plugin")
        .lacks("comes first")
        .lacks("more than once");
    let job = cluster.submit(P2P, "modes");
    cluster.n1().drain_reason().has("Epilog");
    job.output().is("DEEE");
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 0:E>D", "restore ok 0:D>E"]
    );
}
