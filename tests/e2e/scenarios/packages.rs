//! What is installed: the packages with their scriptlets, under real dnf, dpkg, systemd
//! and Slurm.

use e2e::{Cluster, Release, Spec, documented, host, plugin_dir, root, skip, staged, wait_until};

use crate::doctor::finds;
use crate::packaged::{BUILT, copy_in, install_rpms, machine, prefix, switch_on};

scenarios![
    one_release: [
        the_rpms_install_upgrade_under_a_job_and_are_removed,
        the_debs_install_upgrade_under_a_job_and_are_removed,
        a_package_for_another_kind_of_slurm_is_refused,
        the_rpms_need_no_glibc_above_2_28,
        a_job_runs_with_the_programs_on_el8s_glibc,
        slurm_is_upgraded_with_its_plugin_under_a_job,
        plugins_for_two_prefixes_install_side_by_side,
        an_upgrade_keeps_a_daemon_that_could_not_start_again,
        logrotate_loses_no_record,
        doctor_names_a_plugin_for_another_release,
    ],
];

fn upgrade_and_remove(cluster: &Cluster, upgrade: &str, remove: &str) {
    let daemon = || cluster.root("systemctl show -P MainPID prologd").ok().text;
    cluster
        .root("echo 'nvml_timeout_secs = 30' >>/etc/gpu-mode/prologd.toml")
        .ok();
    let (job, before) = (
        cluster
            .submit("--gres=gpu:2 --gpu-mode=p2p", "hold; srun modes; hold")
            .held(),
        daemon(),
    );
    cluster.root(upgrade).ok();
    assert!(daemon() != before && daemon() != "0");
    cluster
        .root("tail -n 1 /etc/gpu-mode/prologd.toml")
        .ok()
        .is("nvml_timeout_secs = 30");
    job.go().held();

    cluster
        .root(remove)
        .fails()
        .has("gpu-mode restore --all --force")
        .has("out of /etc/slurm/plugstack.conf");
    cluster
        .root("systemctl is-enabled prologd && systemctl is-active prologd")
        .ok();
    job.go().completes().is("DDEE");
    cluster.assert_clean();
    cluster
        .root(remove)
        .fails()
        .has("Slurm still requires the plugin")
        .lacks("restore --all");
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "modes")
        .completes()
        .is("DEEE");
    cluster
        .root("echo Epilog=/usr/libexec/gpu-mode/epilog >>/etc/slurm/slurm.conf")
        .ok();
    cluster
        .root(remove)
        .fails()
        .has("/usr/libexec/gpu-mode/epilog, a prolog or an epilog, calls gpu-mode");
    let switch_off = documented("docs/install.md", "Remove");
    cluster
        .root(&format!("{switch_off}\n{remove}\n{switch_off}"))
        .ok();
    let plugin = format!("{}/gpu_mode.so", plugin_dir());
    for file in ["/usr/sbin/prologd", "/usr/bin/gpu-mode", &plugin] {
        assert!(!cluster.has_file(file), "{file}");
    }
    assert_eq!(cluster.processes("-x prologd"), [""; 0]);
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 0:E>D 1:E>D", "restore ok 0:D>E 1:D>E"]
    );
    cluster
        .submit("--gres=gpu:1", "modes")
        .completes()
        .is("EEEE");
}

fn the_rpms_install_upgrade_under_a_job_and_are_removed(release: Release) {
    let cluster = machine(release);
    // As in a node image: no systemd, running or installed, and no driver.
    let image = "mount -t tmpfs tmpfs /run; mount --bind /dev/null /usr/bin/systemctl; rpm -U \
                 dist/*.rpm && rpm -q gpu-mode-spank && rpm -e gpu-mode gpu-mode-spank";
    cluster
        .root(&format!("unshare --mount sh -c '{image}'"))
        .ok()
        .has("+slurm24.11-1")
        .lacks("scriptlet");
    install_rpms(&cluster);
    cluster
        .root("rpm -V gpu-mode gpu-mode-spank; rpm -qc gpu-mode")
        .ok()
        .is("/etc/gpu-mode/prologd.toml\n/etc/logrotate.d/gpu-mode");
    switch_on(&cluster);
    upgrade_and_remove(
        &cluster,
        "dnf upgrade next/*.rpm",
        "dnf remove gpu-mode gpu-mode-spank",
    );
    cluster
        .root("rpm -qa --qf '%{NAME}\\n' | sort")
        .ok()
        .is("slurm\nsystem");
}

fn the_debs_install_upgrade_under_a_job_and_are_removed(release: Release) {
    let cluster = machine(release);
    cluster.root("dpkg -i dist/*.deb").ok();
    switch_on(&cluster);
    upgrade_and_remove(
        &cluster,
        "dpkg -i next/*.deb",
        "dpkg --purge gpu-mode gpu-mode-spank",
    );
}

fn a_package_for_another_kind_of_slurm_is_refused(release: Release) {
    let cluster = machine(release);
    for install in [
        "dnf install for-el/gpu-mode-spank*.rpm",
        "dpkg -i for-el/gpu-mode-spank*.deb",
    ] {
        cluster.root(install).fails().has(&format!(
            "in /usr/lib64/slurm, but Slurm looks in {}.",
            plugin_dir()
        ));
        cluster
            .root("find /usr/lib64 /usr/share -name gpu_mode.so -o -name gpu-mode.conf")
            .ok()
            .is("");
    }
    cluster
        .root(&format!(
            "echo PluginDir={}:/usr/lib64/slurm/ >>/etc/slurm/slurm.conf",
            plugin_dir()
        ))
        .ok();
    cluster.root("dnf install for-el/*.rpm").ok();
    switch_on(&cluster);
}

fn doctor_names_a_plugin_for_another_release(release: Release) {
    let cluster = Spec::new(release).start();
    let other = format!("{}{}/gpu_mode.so", staged("22.05").display(), plugin_dir());
    std::fs::copy(other, cluster.path("/work/gpu_mode.so")).unwrap();
    let require_it = "echo required /work/gpu_mode.so >/etc/slurm/plugstack.conf";
    finds(
        &cluster,
        require_it,
        "error",
        "built for Slurm 22.05",
        release,
    );
    cluster
        .user("sbatch --wrap true")
        .fails()
        .has("Incompatible");
}

fn the_rpms_need_no_glibc_above_2_28(_: Release) {
    let needs = host(&format!(
        "rpm -qp --requires {}/dist/*.$(uname -m).rpm",
        *BUILT
    ))
    .ok()
    .has("libc.so.6")
    .lacks("nvidia")
    .text;
    let minor = |rest: &str| {
        rest.split(['.', ')'])
            .next()
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    assert_eq!(
        needs.split("(GLIBC_2.").skip(1).map(minor).max(),
        Some(28),
        "{needs}"
    );
}

fn a_job_runs_with_the_programs_on_el8s_glibc(release: Release) {
    let fetched = root(release).with_file_name("el8-glibc");
    if !fetched.join("complete").exists() {
        skip("EL8's glibc is fetched with micromamba, which is not on PATH");
    }
    let cluster = machine(release);
    install_rpms(&cluster);
    cluster.root("mkdir /opt/el8").ok();
    copy_in(
        &cluster,
        &format!(
            "{}/files/*-conda-linux-gnu/sysroot/lib64",
            fetched.display()
        ),
        "*.so*",
        "/opt/el8",
    );
    let loader = "/opt/el8/ld-2.28.so --library-path /opt/el8";
    cluster
        .root(&format!("{loader} /opt/el8/libc.so.6"))
        .ok()
        .has("version 2.28")
        .has("Red Hat");

    let patchelf =
        "patchelf --set-interpreter /opt/el8/ld-2.28.so --force-rpath --set-rpath /opt/el8";
    cluster
        .root(&format!(
            "{patchelf} /usr/sbin/prologd && {patchelf} /usr/bin/gpu-mode && {patchelf} {}/gpu-mode-helper", plugin_dir()
        ))
        .ok();
    switch_on(&cluster);
    let libc_of = |pid: &str| format!("grep -Eo '/[^ ]*/libc[-.][^ ]*' /proc/{pid}/maps | sort -u");
    cluster
        .root(&libc_of("$(systemctl show -P MainPID prologd)"))
        .ok()
        .is("/opt/el8/libc-2.28.so");
    // Opening the pipe returns once the command has opened it too.
    let waiting_command = "mkfifo pipe; gpu-mode audit pipe >/dev/null 2>&1 & exec 3>pipe";
    cluster
        .root(&format!("{waiting_command}; {}", libc_of("$!")))
        .ok()
        .is("/opt/el8/libc-2.28.so");

    // Debian's Slurm cannot run on that glibc, so the loader binds the plugin alone. Only Slurm's
    // names may be left.
    let bind = format!("env LD_TRACE_LOADED_OBJECTS=1 LD_WARN=1 LD_BIND_NOW=1 {loader}");
    cluster
        .root(&format!("{bind} /usr/bin/sbatch"))
        .ok()
        .has("not found");
    let bound = cluster
        .root(&format!("{bind} {}/gpu_mode.so", plugin_dir()))
        .ok();
    let bound = bound
        .has("/opt/el8/libc.so.6")
        .lacks("not found")
        .has("undefined symbol: spank_context");
    for symbol in bound.text.split("undefined symbol: ").skip(1) {
        assert!(
            symbol.starts_with("spank_") || symbol.starts_with("slurm_"),
            "{}",
            bound.text
        );
    }
}

fn slurm_is_upgraded_with_its_plugin_under_a_job(release: Release) {
    let cluster = machine(release);
    install_rpms(&cluster);
    switch_on(&cluster);
    // It starts no program while the C library is being replaced under it.
    let job = cluster
        .submit(
            "--gres=gpu:2 --gpu-mode=p2p",
            "mkfifo gate; : >held-$SLURM_JOB_ID; read <gate; modes",
        )
        .held();
    cluster
        .root("dnf upgrade --best slurm-26.05*.rpm")
        .fails()
        .has("requires libslurm.so.42()(64bit)");
    cluster
        .root("dnf upgrade --best 26.05/gpu-mode-spank*.rpm")
        .fails()
        .has("nothing provides libslurm.so.45()(64bit)");

    cluster
        .root(
            "systemctl stop slurmd slurmctld && dnf upgrade slurm-26.05*.rpm \
             26.05/gpu-mode-spank*.rpm",
        )
        .ok();
    let slurm = "usr/lib/*-linux-gnu usr/sbin/slurm{ctld,d,stepd}* \
                 usr/bin/s{alloc,batch,cancel,control,info,queue,run}";
    copy_in(
        &cluster,
        &root("26.05").display().to_string(),
        &format!("--exclude=systemd {slurm}"),
        "/",
    );
    cluster
        .root("systemctl start slurmctld slurmd && sbatch -V")
        .ok()
        .has("26.05");
    wait_until("doctor", || {
        cluster.root("gpu-mode doctor --strict").succeeded()
    });
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "modes")
        .completes()
        .is("DDDE");
    cluster.user("echo >gate").ok();
    job.completes().is("DDEE");
    cluster.assert_clean();
}

fn plugins_for_two_prefixes_install_side_by_side(release: Release) {
    let cluster = machine(release);
    let both = format!(
        "ls {}/lib/slurm/gpu_mode.so {}/lib/slurm/gpu_mode.so",
        prefix("24.11"),
        prefix("26.05")
    );
    cluster
        .root(&format!(
            "dpkg -i prefixed/*.deb && {both} && dpkg --purge \
             gpu-mode{{,-spank-24.11,-spank-26.05}}"
        ))
        .ok();
    cluster
        .root(&format!("rpm -e slurm && rpm -i prefixed/*.rpm && {both}"))
        .ok();
    cluster
        .root(&format!(
            "echo PluginDir={}:{}/lib/slurm >>/etc/slurm/slurm.conf",
            plugin_dir(),
            prefix("24.11")
        ))
        .ok();
    switch_on(&cluster);
    cluster
        .root(&format!(
            "install -D /usr/bin/sbatch {}/bin/sbatch; rpm -e gpu-mode-spank-24.11",
            prefix("24.11")
        ))
        .fails()
        .has("Slurm still requires the plugin");
    cluster.root("rpm -e gpu-mode-spank-26.05").ok();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "modes")
        .completes()
        .is("DEEE");
}

fn an_upgrade_keeps_a_daemon_that_could_not_start_again(release: Release) {
    let cluster = machine(release);
    install_rpms(&cluster);
    switch_on(&cluster);
    let job = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    cluster
        .root("echo junk >>/etc/gpu-mode/prologd.toml; dnf upgrade next/*.rpm")
        .ok()
        .has("the old prologd goes on");
    job.go().completes();
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 0:E>D", "restore ok 0:D>E"]
    );
    cluster
        .root("sed -i /junk/d /etc/gpu-mode/prologd.toml; systemctl restart prologd")
        .ok();
    cluster.assert_clean();
}

fn logrotate_loses_no_record(release: Release) {
    let cluster = Spec::new(release).start();
    let hooks = "export SLURM_JOB_UID=0 SLURMD_NODENAME=n1 SLURM_JOB_GPUS=0 SPANK_GPU_MODE=p2p
        for SLURM_JOB_ID in {1..100}; do export SLURM_JOB_ID; gpu-mode prolog; gpu-mode epilog; done &
        for _ in {1..20}; do logrotate --force /etc/logrotate.d/gpu-mode; sleep 0.1; done; wait";
    cluster.n1().root(hooks).ok().is("");
    cluster
        .n1()
        .root("ls /var/log/gpu-mode")
        .ok()
        .has("audit.jsonl.2.gz");
    cluster
        .n1()
        .root("gpu-mode audit --json --gpu 0 | wc -l")
        .ok()
        .is("200");
    cluster.assert_clean();
}
