//! What is installed: the packages with their scriptlets and `make install`, under real systemd and real Slurm.

use std::process::{Command, Stdio};
use std::sync::LazyLock;

use e2e::{Cluster, Release, Spec, documented, host, plugin_dir, root, target_dir, wait_until};

scenarios![
    the_source_rpm_rebuilds_offline,
    make_install_works_from_a_fresh_clone,
    the_rpms_install_upgrade_under_a_job_and_are_removed,
    the_debs_install_upgrade_under_a_job_and_are_removed,
    the_rpms_need_no_glibc_above_2_28,
    slurm_is_upgraded_with_its_plugin_under_a_job,
    plugins_for_two_prefixes_install_side_by_side,
    the_unit_is_hardened_and_comes_back,
    logrotate_loses_no_record,
];

/// These builds only have to work, so they are neither optimised nor allowed to slow the other tests.
const QUICKLY: &str = "unset CARGO_TARGET_DIR; renice -n 19 $$ >/dev/null; \
    export CARGO_PROFILE_RELEASE_{OPT_LEVEL=0,LTO=off,CODEGEN_UNITS=256}";

fn slurm_of(release: Release) -> String {
    format!("SLURM_INCLUDE_DIR={}/usr/include SLURM_PLUGIN_DIR={}", root(release).display(), plugin_dir())
}

fn prefix(release: Release) -> String {
    format!("/opt/slurm-{release}")
}

/// The folder of all the packages, which are built once.
static BUILT: LazyLock<String> = LazyLock::new(|| {
    let out = format!("{}/packages", target_dir().display());
    let (old, new) = (slurm_of("24.11"), slurm_of("26.05"));
    host(&format!(
        "set -e; rm -rf {out}
        make -s rpm deb {old} DIST={out}/dist
        make -s rpm deb {old} DIST={out}/next RELEASE=2
        make -s rpm {new} DIST={out}/26.05 RELEASE=2"
    ))
    .ok();
    for release in ["24.11", "26.05"] {
        let (prefix, include) = (prefix(release), root(release).join("usr/include"));
        let slurm = format!(
            "SLURM_PREFIX={prefix} SLURM_INCLUDE_DIR={} SLURM_PLUGIN_DIR={prefix}/lib/slurm",
            include.display()
        );
        host(&format!("make -s rpm deb {slurm} DIST={out}/prefixed")).ok();
    }
    // Debian's RPM database is empty, so stand-ins say what an RPM system's own packages would provide.
    let system = format!(
        "$(rpm -qp --requires {out}/dist/*.$(uname -m).rpm | grep -Ev 'slurm|^rpmlib|^config' | sort -u | xargs)"
    );
    for (name, version, provides) in [
        ("system", "1", &*system),
        ("slurm", "24.11", "libslurm.so.42()(64bit)"),
        ("slurm", "26.05", "libslurm.so.45()(64bit)"),
    ] {
        let spec = format!(
            "Name: {name}\nVersion: {version}\nRelease: 1\nSummary: -\nLicense: MIT\nProvides: {provides}\n%description\n%files"
        );
        host(&format!("cd {out}; cat >stub.spec <<END\n{spec}\nEND\nrpmbuild --quiet -bb -D '_topdir {out}/top' stub.spec && mv top/RPMS/*/*.rpm .")).ok();
    }
    out
});

/// Unpacks files from a folder of the host into a folder of the cluster.
fn copy_in(cluster: &Cluster, from: &str, files: &str, to: &str) {
    let mut pack = Command::new("bash")
        .arg("-c")
        .arg(format!("cd {from} && tar -c {files}"))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let unpack = ["tar", "-x", "--no-same-owner", "--no-overwrite-dir", "-C", to];
    assert!(cluster.enter().args(unpack).stdin(pack.stdout.take().unwrap()).status().unwrap().success());
    assert!(pack.wait().unwrap().success());
}

/// A machine with Slurm running, and the packages in /work.
fn machine(release: Release) -> Cluster {
    let built = &*BUILT;
    let cluster = Spec::new(release).bare_systemd().start();
    copy_in(&cluster, built, "--exclude='*.src.rpm' dist next 26.05 prefixed *.rpm", "/work");
    cluster.root("rpm -U system-*.rpm slurm-24.11*.rpm").ok();
    cluster
}

fn install_rpms(cluster: &Cluster) {
    cluster.root(&documented("README.md", "Install the packages")).ok();
}

/// Follows the README, and runs the headline job through the hardened unit.
fn switch_on(cluster: &Cluster) {
    cluster.user("sbatch --help").ok().lacks("gpu-mode");
    cluster.root("systemctl is-enabled prologd; systemctl is-active prologd").is("disabled\ninactive");
    cluster.root(&format!("set -e\n{}", documented("README.md", "Switch it on"))).ok().has("errors: 0, warnings: 0");
    cluster.wait_until_idle();
    let job = cluster.submit("--gres=gpu:2 --gpu-mode=p2p", "modes; gpu-mode status");
    job.completes().has("DDEE").has("(yours)");
    assert_eq!(cluster.n1().story(job.id), ["apply ok 0:E>D 1:E>D", "restore ok 0:D>E 1:D>E"]);
    cluster.assert_clean();
}

fn upgrade_and_remove(cluster: &Cluster, upgrade: &str, remove: &str) {
    let daemon = || cluster.root("systemctl show -P MainPID prologd").text;
    cluster.root("echo 'nvml_timeout_secs = 30' >>/etc/gpu-mode/prologd.toml").ok();
    let (job, before) = (cluster.submit("--gres=gpu:2 --gpu-mode=p2p", "hold; srun modes; hold").held(), daemon());
    cluster.root(upgrade).ok();
    assert!(daemon() != before && daemon() != "0");
    cluster.root("tail -n 1 /etc/gpu-mode/prologd.toml").is("nvml_timeout_secs = 30");
    job.go().held();

    cluster.root(remove).fails().has("gpu-mode restore --all --force").has("out of /etc/slurm/plugstack.conf");
    job.go().completes().is("DDEE");
    cluster.assert_clean();
    cluster.root(remove).fails().lacks("restore --all").has("Slurm still requires the plugin");
    cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "modes").completes().is("DEEE");
    cluster.root("echo Epilog=/usr/libexec/gpu-mode/epilog >>/etc/slurm/slurm.conf").ok();
    cluster.root(remove).fails().has("/usr/libexec/gpu-mode/epilog, named in /etc/slurm/slurm.conf, calls gpu-mode");
    cluster.root(&format!("set -e\n{}\n{remove}", documented("docs/install.md", "Remove"))).ok();
    cluster
        .root(&format!(
            "ls /usr/sbin/prologd /usr/bin/gpu-mode {}/gpu_mode.so 2>/dev/null; pgrep -x prologd",
            plugin_dir()
        ))
        .is("");
    assert_eq!(cluster.n1().story(job.id), ["apply ok 0:E>D 1:E>D", "restore ok 0:D>E 1:D>E"]);
    cluster.submit("--gres=gpu:1", "modes").completes().is("EEEE");
}

fn the_rpms_install_upgrade_under_a_job_and_are_removed(release: Release) {
    let cluster = machine(release);
    // As in a node image: no systemd, running or installed, and no driver.
    let image = "mount -t tmpfs tmpfs /run; mount --bind /dev/null /usr/bin/systemctl; \
        rpm -U dist/*.rpm && rpm -q gpu-mode-spank && rpm -e gpu-mode gpu-mode-spank";
    cluster.root(&format!("unshare --mount sh -c '{image}'")).ok().has("+slurm24.11-1").lacks("scriptlet");
    install_rpms(&cluster);
    cluster
        .root("rpm -V gpu-mode gpu-mode-spank; rpm -qc gpu-mode")
        .is("/etc/gpu-mode/prologd.toml\n/etc/logrotate.d/gpu-mode");
    switch_on(&cluster);
    upgrade_and_remove(&cluster, "rpm -U next/*.rpm", "rpm -e gpu-mode gpu-mode-spank");
}

fn the_debs_install_upgrade_under_a_job_and_are_removed(release: Release) {
    let cluster = machine(release);
    cluster.root("dpkg -i dist/*.deb").ok();
    switch_on(&cluster);
    upgrade_and_remove(&cluster, "dpkg -i next/*.deb", "dpkg --purge gpu-mode gpu-mode-spank");
}

fn the_rpms_need_no_glibc_above_2_28(_: Release) {
    let needs = host(&format!("rpm -qp --requires {}/dist/*.$(uname -m).rpm", *BUILT)).ok().lacks("nvidia").text;
    let minor = |rest: &str| rest.split(['.', ')']).next().unwrap().parse::<u32>().unwrap();
    assert_eq!(needs.split("(GLIBC_2.").skip(1).map(minor).max(), Some(28), "{needs}");
}

fn slurm_is_upgraded_with_its_plugin_under_a_job(release: Release) {
    let cluster = machine(release);
    install_rpms(&cluster);
    switch_on(&cluster);
    // It starts no program while the C library is being replaced under it.
    let job =
        cluster.submit("--gres=gpu:2 --gpu-mode=p2p", "mkfifo gate; : >held-$SLURM_JOB_ID; read <gate; modes").held();
    cluster
        .root("rpm -U slurm-26.05*.rpm")
        .fails()
        .has("libslurm.so.42()(64bit) is needed by (installed) gpu-mode-spank");
    cluster.root("rpm -U 26.05/gpu-mode-spank*.rpm").fails().has("libslurm.so.45()(64bit) is needed");

    cluster.root("systemctl stop slurmd slurmctld && rpm -U slurm-26.05*.rpm 26.05/gpu-mode-spank*.rpm").ok();
    let slurm =
        "usr/lib/*-linux-gnu usr/sbin/slurm{ctld,d,stepd}* usr/bin/s{alloc,batch,cancel,control,info,queue,run}";
    copy_in(&cluster, &root("26.05").display().to_string(), &format!("--exclude=systemd {slurm}"), "/");
    cluster.root("systemctl start slurmctld slurmd && sbatch -V").ok().has("26.05");
    wait_until("doctor", || cluster.root("gpu-mode doctor").text.contains("errors: 0, warnings: 0"));
    cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "modes").completes().is("DDDE");
    cluster.user("echo >gate").ok();
    job.completes().is("DDEE");
    cluster.assert_clean();
}

fn plugins_for_two_prefixes_install_side_by_side(release: Release) {
    let cluster = machine(release);
    let both = format!("ls {}/lib/slurm/gpu_mode.so {}/lib/slurm/gpu_mode.so", prefix("24.11"), prefix("26.05"));
    cluster
        .root(&format!("dpkg -i prefixed/*.deb && {both} && dpkg --purge gpu-mode{{,-spank-24.11,-spank-26.05}}"))
        .ok();
    cluster.root(&format!("rpm -e slurm && rpm -i prefixed/*.rpm && {both}")).ok();
    cluster
        .root(&format!("echo PluginDir={}:{}/lib/slurm >>/etc/slurm/slurm.conf", plugin_dir(), prefix("24.11")))
        .ok();
    switch_on(&cluster);
    cluster
        .root(&format!("install -D /usr/bin/sbatch {}/bin/sbatch; rpm -e gpu-mode-spank-24.11", prefix("24.11")))
        .fails();
    cluster.root("rpm -e gpu-mode-spank-26.05").ok();
    cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "modes").completes().is("DEEE");
}

fn the_unit_is_hardened_and_comes_back(release: Release) {
    let cluster = machine(release);
    install_rpms(&cluster);
    switch_on(&cluster);
    cluster.root("systemd-analyze security --offline=true --threshold=30 prologd.service").ok();
    let daemon = "/proc/$(systemctl show -P MainPID prologd)";
    cluster
        .root(&format!("grep -E 'Seccomp:|CapEff' {daemon}/status | xargs"))
        .is("CapEff: 0000000008200002 Seccomp: 2");
    cluster.root(&format!("[ $(readlink {daemon}/ns/net) != $(readlink /proc/1/ns/net) ]")).ok();
    let gpus = format!("GPU={},{}", e2e::uuid("n1", 0), e2e::uuid("n1", 1));
    cluster
        .root(&format!("journalctl -o cat JOB_ID=1 {gpus}"))
        .has_once(r#""event":"apply""#)
        .has_once(r#""event":"restore""#);
    cluster.root("journalctl -t gpu-mode | gpu-mode audit --job 1 /dev/stdin").ok().has("0,1: p2p -> exclusive");

    cluster.root("echo junk >/etc/gpu-mode/prologd.toml; systemctl reload prologd").fails();
    cluster
        .root("echo 'metrics_path = \"/var/lib/m/gpu.prom\"' >/etc/gpu-mode/prologd.toml; install -d -o bob /var/lib/m")
        .ok();
    cluster.root("systemctl reload prologd && systemctl is-active gpu-mode-reconcile.timer").ok();
    wait_until("the metrics", || {
        cluster.root("systemctl start gpu-mode-reconcile && grep -q compute_mode /var/lib/m/gpu.prom").code == 0
    });

    // The ledger outlasts a stop, the socket starts the daemon, and a daemon that dies or freezes is replaced.
    let job = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    cluster.root("systemctl stop prologd.socket prologd && systemctl start prologd.socket").ok();
    cluster.user("gpu-mode status").ok().has("(yours)");
    let quick = "mkdir /run/systemd/system/prologd.service.d; cd $_; printf '[Service]\\nWatchdogSec=3\\nWatchdogSignal=KILL' >a.conf";
    cluster.root(&format!("{quick}; systemctl daemon-reload; systemctl restart prologd; sleep 7")).ok();
    let restarts = || cluster.root("systemctl is-active -q prologd && systemctl show -P NRestarts prologd").text;
    assert_eq!(restarts(), "0");
    for (signal, count) in [("KILL", "1"), ("STOP", "2")] {
        cluster.root(&format!("kill -{signal} $(systemctl show -P MainPID prologd)")).ok();
        wait_until("the restart", || restarts() == count);
    }
    job.go().completes();
    cluster.assert_clean();
}

fn logrotate_loses_no_record(release: Release) {
    let cluster = Spec::new(release).start();
    let hooks = "export SLURM_JOB_UID=0 SLURMD_NODENAME=n1 SLURM_JOB_GPUS=0 SPANK_GPU_MODE=p2p
        for SLURM_JOB_ID in {1..100}; do export SLURM_JOB_ID; gpu-mode prolog; gpu-mode epilog; done &
        for _ in {1..20}; do logrotate --force /etc/logrotate.d/gpu-mode; sleep 0.1; done; wait";
    cluster.n1().root(hooks).ok().is("");
    cluster.n1().root("ls /var/log/gpu-mode").has("audit.jsonl.2.gz");
    cluster.n1().root("gpu-mode audit --json --gpu 0 | wc -l").is("200");
    cluster.assert_clean();
}

fn the_source_rpm_rebuilds_offline(release: Release) {
    let (built, include) = (&*BUILT, root(release).join("usr/include"));
    let rebuild = format!(
        "rpmbuild --rebuild -D '_topdir {built}/rebuild' -D 'slurm_prefix {}'",
        include.parent().unwrap().display()
    );
    let offline = format!("CARGO_HOME={built}/no-cache unshare --net --map-current-user");
    host(&format!("{QUICKLY}; {offline} {rebuild} {built}/dist/*.src.rpm")).ok();
    host(&format!("rpm -qpl {built}/rebuild/RPMS/*/*.rpm")).has("/usr/sbin/prologd").has("/slurm-wlm/gpu_mode.so");
}

fn make_install_works_from_a_fresh_clone(release: Release) {
    let out = format!("{}/clone", target_dir().display());
    host(&format!("{QUICKLY}; rm -rf {out}; git clone -q file://$PWD {out}")).ok();
    host(&format!("{QUICKLY}; make -C {out} SLURM_PREFIX=/nowhere"))
        .fails()
        .has("Install slurm-devel (RPM) or libslurm-dev");
    host(&format!("{QUICKLY}; make -C {out} install DESTDIR={out}/root {}", slurm_of(release))).ok();
    let cluster = Spec::new(release).bare_systemd().start();
    copy_in(&cluster, &format!("{out}/root"), ".", "/");
    switch_on(&cluster);

    // Under another prefix, doctor's own advice leads to a working node.
    host(&format!("{QUICKLY}; make -C {out} install PREFIX=/usr/local DESTDIR={out}/local {}", slurm_of(release))).ok();
    let cluster = Spec::new(release).bare_systemd().start();
    copy_in(&cluster, &format!("{out}/local"), ".", "/");
    cluster.root("gpu-mode doctor | sed -n 's/^ *fix: echo /echo /p' | sh && systemctl daemon-reload").ok();
    cluster.root("systemctl start prologd && systemctl restart slurmd").ok();
    cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "modes").completes().is("DEEE");
}
