//! For the tests of building and packaging: the packages, and a machine to install them on.

use std::process::{Command, Stdio};
use std::sync::LazyLock;

use e2e::{Cluster, Release, Spec, documented, host, plugin_dir, root, target_dir};

/// For builds that only have to work: they are neither optimised nor allowed to slow the other
/// tests.
pub const QUICKLY: &str = "renice -n 19 $$ >/dev/null; export \
                           CARGO_PROFILE_RELEASE_{OPT_LEVEL=0,LTO=off,CODEGEN_UNITS=256}";

/// Defines `stand_in NAME VERSION [PROVIDES]`, which makes an empty RPM in the current folder.
/// Debian's RPM database is empty, so these say what an RPM system's own packages would provide.
pub const STAND_IN: &str = r#"
    stand_in() {
        printf '%s\n' "Name: $1" "Version: $2" 'Release: 1' 'Summary: -' 'License: MIT' "${3:+Provides: $3}" \
            %description %files >stand-in.spec
        rpmbuild --quiet -bb -D "_topdir $PWD/stand-in" stand-in.spec && mv stand-in/RPMS/*/*.rpm .
    }"#;

/// make's variables for one of the cluster's Slurms.
pub fn slurm_of(release: Release) -> String {
    format!(
        "SLURM_INCLUDE_DIR={}/usr/include SLURM_PLUGIN_DIR={}",
        root(release).display(),
        plugin_dir()
    )
}

pub fn prefix(release: Release) -> String {
    format!("/opt/slurm-{release}")
}

/// The folder of all the packages, which are built once.
pub static BUILT: LazyLock<String> = LazyLock::new(|| {
    let out = format!("{}/packages", target_dir().display());
    let (old, new) = (slurm_of("24.11"), slurm_of("26.05"));
    host(&format!(
        "rm -rf {out}
        make -s rpm deb {old} DIST={out}/dist
        make -s rpm deb {old} DIST={out}/next RELEASE=2
        make -s rpm deb {old} DIST={out}/for-el SLURM_PLUGIN_DIR=/usr/lib64/slurm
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
    host(&format!(
        "cd {out}; {STAND_IN}
        provided() {{ ls \"$@\" | $(rpm -E %_rpmconfigdir)/elfdeps --provides | sort -u | xargs; }}
        libraries=$(provided {old}/usr/lib/*/{{ld-linux*,libc,libm,libdl,libpthread,libgcc_s}}.so.?)
        stand_in system 9 \"system-release /bin/sh rtld(GNU_HASH) $libraries\"
        stand_in slurm 24.11 \"$(provided {old}/usr/lib/*/libslurm.so)\"
        stand_in slurm 26.05 \"$(provided {new}/usr/lib/*/libslurm.so)\"",
        old = root("24.11").display(),
        new = root("26.05").display(),
    ))
    .ok();
    out
});

/// Unpacks files from a folder of the host into a folder of the cluster.
pub fn copy_in(cluster: &Cluster, from: &str, files: &str, to: &str) {
    let mut pack = Command::new("bash")
        .arg("-c")
        .arg(format!("cd {from} && tar -c {files}"))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let unpack = [
        "tar",
        "-x",
        "--no-same-owner",
        "--no-overwrite-dir",
        "-C",
        to,
    ];
    assert!(
        cluster
            .enter()
            .args(unpack)
            .stdin(pack.stdout.take().unwrap())
            .status()
            .unwrap()
            .success()
    );
    assert!(pack.wait().unwrap().success());
}

/// A machine with Slurm running, and the packages in /work.
pub fn machine(release: Release) -> Cluster {
    let built = &*BUILT;
    let cluster = Spec::new(release).bare_systemd().start();
    copy_in(
        &cluster,
        built,
        "--exclude='*.src.rpm' dist next for-el 26.05 prefixed *.rpm",
        "/work",
    );
    cluster
        .root(
            "rpm -U system-*.rpm slurm-24.11*.rpm && printf '[main]\\nassumeyes=1\\n' \
             >/etc/dnf/dnf.conf",
        )
        .ok();
    cluster
}

pub fn install_rpms(cluster: &Cluster) {
    cluster
        .root(&documented("README.md", "Install the packages"))
        .ok();
}

pub fn switch_on(cluster: &Cluster) {
    switch_on_as_in("README.md", cluster);
}

/// Follows a README, and runs the headline job through the hardened unit.
pub fn switch_on_as_in(readme: &str, cluster: &Cluster) {
    cluster
        .user("sbatch --help")
        .ok()
        .has("--gres")
        .lacks("gpu-mode");
    cluster
        .root("! systemctl is-enabled prologd && ! systemctl is-active prologd")
        .ok()
        .is("disabled\ninactive");
    cluster
        .root(&documented(readme, "Switch it on"))
        .ok()
        .has("errors: 0, warnings: 0");
    cluster.wait_until_idle();
    let job = cluster.submit("--gres=gpu:2 --gpu-mode=p2p", "modes; gpu-mode status");
    job.completes().has("DDEE").has("(yours)");
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 0:E>D 1:E>D", "restore ok 0:D>E 1:D>E"]
    );
    cluster.assert_clean();
}
