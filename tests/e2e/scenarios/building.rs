//! Building as a site does: offline, with Debian 13's own Rust, on a host that has only
//! libslurm-dev of Slurm.

use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

use e2e::{Ended, Release, Spec, host, plugin_dir, repository, root, target_dir};

use crate::packaged::{BUILT, QUICKLY, STAND_IN, copy_in, machine, slurm_of, switch_on};

scenarios![
    one_release: [
        the_source_rpm_rebuilds_offline,
        a_deb_built_with_only_libslurm_dev_runs_the_headline_job,
        make_install_works_under_umask_077,
        the_whole_workspace_holds_to_the_oldest_rust,
        missing_or_old_headers_are_one_line_from_make,
        cargo_says_the_same_about_headers,
        rpmbuild_stops_before_it_compiles,
        a_missing_or_old_rust_is_one_line,
        the_source_rpm_asks_for_what_a_site_has,
    ],
];

/// A fresh folder for the build host, with the source RPM in it.
fn work_folder(name: &str) -> String {
    let work = format!("{}/builder/{name}", target_dir().display());
    host(&format!(
        "rm -rf {work} && mkdir -p {work} && cp {}/dist/*.src.rpm {work}",
        *BUILT
    ))
    .ok();
    work
}

/// Runs a script on the build host, in `work`.
fn on_builder(work: &str, script: &str) -> Ended {
    let mut builder = Command::new(repository().join("tests/cluster/builder.sh"));
    builder.arg("run").arg(root("builder")).arg(work);
    Ended::of(builder, &format!("{QUICKLY}\n{script}"))
}

const REBUILD: &str = "rpmbuild --rebuild -D '_topdir /work/top' gpu-mode-*.src.rpm";
const ENTER_SOURCE: &str = "cd /work/top/BUILD/*/gpu-mode-*/";

/// The folder in which the source RPM was rebuilt. The tree that this leaves makes the rest, so it
/// is compiled once.
static REBUILT: LazyLock<String> = LazyLock::new(|| {
    let work = work_folder("rebuilt");
    let script = format!(
        "umask 077
        {REBUILD} --noclean
        {ENTER_SOURCE}
        make deb GLIBC= DIST=/work/dist
        make install DESTDIR=/work/usr
        make install DESTDIR=/work/local PREFIX=/usr/local"
    );
    on_builder(&work, &script).ok();
    work
});

fn in_rebuilt_source(script: &str) -> Ended {
    static TURN: Mutex<()> = Mutex::new(());
    let work = &*REBUILT;
    let _claim = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    on_builder(work, &format!("{ENTER_SOURCE}\n{script}"))
}

fn the_source_rpm_rebuilds_offline(release: Release) {
    let (work, cluster) = (&*REBUILT, machine(release));
    cluster.root("mkdir rebuilt").ok();
    copy_in(
        &cluster,
        &format!("{work}/top/RPMS/*"),
        "*.rpm",
        "/work/rebuilt",
    );
    cluster.root("dnf install rebuilt/*.rpm").ok();
    switch_on(&cluster);
}

fn a_deb_built_with_only_libslurm_dev_runs_the_headline_job(release: Release) {
    assert!(
        !root("builder").join(&plugin_dir()[1..]).exists(),
        "the build host has Slurm's plugins"
    );
    let (work, cluster) = (&*REBUILT, Spec::new(release).bare_systemd().start());
    copy_in(&cluster, work, "dist", "/work");
    cluster.root("dpkg -i dist/*.deb").ok();
    switch_on(&cluster);
}

fn make_install_works_under_umask_077(release: Release) {
    let work = &*REBUILT;
    host(&format!(
        "find {work}/usr {work}/local ! -perm -444 -o -perm -100 ! -perm -111"
    ))
    .ok()
    .is("");
    let cluster = Spec::new(release).bare_systemd().start();
    copy_in(&cluster, &format!("{work}/usr"), ".", "/");
    switch_on(&cluster);

    // Under another prefix, doctor's own advice leads to a working node.
    let cluster = Spec::new(release).bare_systemd().start();
    copy_in(&cluster, &format!("{work}/local"), ".", "/");
    cluster
        .root(
            "(! gpu-mode doctor) | sed -En 's/^ *fix: ((echo|sed) )/\\1/p' | sh -e && systemctl \
             daemon-reload",
        )
        .ok();
    cluster
        .root("systemctl start prologd && systemctl restart slurmd")
        .ok();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "modes")
        .completes()
        .is("DEEE");
}

fn the_whole_workspace_holds_to_the_oldest_rust(_: Release) {
    let oldest = env!("CARGO_PKG_RUST_VERSION");
    in_rebuilt_source("rustc --version")
        .ok()
        .has(&format!("rustc {oldest}."));
    in_rebuilt_source("cat packaging/rpm/gpu-mode.spec")
        .ok()
        .has(&format!("cargo >= {oldest}\n"));
    in_rebuilt_source("cargo check --workspace --all-targets --release --locked").ok();
}

const GET_HEADERS: &str = "Install slurm-devel (RPM) or libslurm-dev (Debian) of Slurm 22.05 or \
                           later, or slurm-devel-ohpc (OpenHPC), or set SLURM_PREFIX or \
                           SLURM_INCLUDE_DIR";

/// What is done to the build host's headers, and what a build is to say then.
const BAD_HEADERS: [(&str, &str); 3] = [
    (
        "rm -r /usr/include/slurm",
        "Slurm's headers are not in /usr/include",
    ),
    (
        "rm /usr/include/slurm/slurm_version.h",
        "Slurm's headers in /usr/include are older than 22.05",
    ),
    (
        "sed -i -E 's/(SLURM_VERSION_NUMBER) 0x.*/\\1 0x150808/' \
         /usr/include/slurm/slurm_version.h",
        "Slurm's headers in /usr/include are older than 22.05",
    ),
];

/// Checks that make prints one line and makes nothing.
#[track_caller]
fn assert_stops(work: &str, script: &str, message: &str) {
    let output = on_builder(work, script).fails().has(message);
    assert_eq!(output.text.lines().count(), 1, "{}", output.text);
    assert!(!Path::new(work).join("target").exists());
}

/// A folder with the source in it.
fn source_folder(name: &str) -> String {
    let work = work_folder(name);
    let source = "rpm2archive - <*.src.rpm | tar -xzO --wildcards '*[0-9].tar.gz'";
    on_builder(&work, &format!("{source} | tar -xz --strip-components=1")).ok();
    work
}

fn missing_or_old_headers_are_one_line_from_make(_: Release) {
    let work = source_folder("headers");
    for goal in ["", "install", "rpm", "deb"] {
        for (damage, cause) in BAD_HEADERS {
            assert_stops(
                &work,
                &format!("{damage}; make {goal}"),
                &format!("{cause}. {GET_HEADERS}"),
            );
        }
    }
    for goal in ["rpm", "deb"] {
        let script =
            format!("rm /usr/lib/*/libslurm.so; make {goal} SLURM_PLUGIN_DIR=/site/plugins");
        assert_stops(
            &work,
            &script,
            "libslurm.so is not beside /usr/include. Install",
        );
    }
    assert_stops(&work, "rm /usr/bin/rpmbuild; make rpm", "Install rpm-build");
}

fn cargo_says_the_same_about_headers(_: Release) {
    for (damage, cause) in BAD_HEADERS {
        let build = in_rebuilt_source(&format!("{damage}; cargo build --release -p spank-plugin"));
        build.exits(101).has(&format!("{cause}. {GET_HEADERS}"));
    }
}

fn rpmbuild_stops_before_it_compiles(_: Release) {
    let work = work_folder("rpmbuild");
    let [no_headers, _, old_headers] = BAD_HEADERS;
    for (damage, cause) in [
        no_headers,
        old_headers,
        (
            "rm /usr/lib/*/libslurm.so",
            "for rpmbuild, slurm_plugin_dir",
        ),
    ] {
        on_builder(&work, &format!("{damage}; {REBUILD}"))
            .fails()
            .has_once(cause)
            .lacks("cargo build");
    }
}

fn a_missing_or_old_rust_is_one_line(release: Release) {
    let work = source_folder("rust");
    let install = format!("Install cargo {} or later", env!("CARGO_PKG_RUST_VERSION"));
    let older = "printf '#!/bin/sh\\necho cargo 1.84.1\\n' >/usr/bin/cargo";
    for goal in ["", "install", "install-programs", "rpm", "deb"] {
        assert_stops(
            &work,
            &format!("rm /usr/bin/cargo; make {goal}"),
            &format!("cargo cannot be run. {install}"),
        );
        assert_stops(
            &work,
            &format!("{older}; make {goal}"),
            &format!("Rust 1.84.1 is too old. {install}"),
        );
    }
    // What is built already is installed without Rust, as under sudo.
    let slurm = slurm_of(release);
    host(&format!(
        "make -s install CARGO=/nowhere GLIBC=2.28 {slurm} DESTDIR={work}/installed"
    ))
    .ok();
}

/// The source RPM was made on Debian. Stand-ins in a repository make the build host look like EL.
fn the_source_rpm_asks_for_what_a_site_has(_: Release) {
    let work = work_folder("builddep");
    let stand_ins = format!(
        "{STAND_IN}
        for package in clang-devel gcc make binutils; do stand_in $package 1; done
        for version in 1.84.1 1.85.0; do stand_in cargo $version; done
        for version in 20.11.9 24.11.5; do stand_in slurm-devel $version; done
        stand_in slurm-devel-ohpc 24.11.5"
    );
    on_builder(&work, &stand_ins).ok();
    let tools = "{clang-devel,gcc,make,binutils}-1-*.rpm";

    let builddep = format!(
        "mkdir repo; cp {tools} cargo-*.rpm slurm-devel-ohpc-*.rpm repo; createrepo_c --quiet repo
        dnf builddep --quiet --assumeyes --releasever=9 --nogpgcheck --repofrompath=site,repo gpu-mode-*.src.rpm
        rpm -q cargo clang-devel slurm-devel-ohpc"
    );
    on_builder(&work, &builddep).ok().has("cargo-1.85.0");

    let check = |installed: &str, options: &str| {
        let install = format!("rpm -i {tools} {installed}; rpm -i gpu-mode-*.src.rpm");
        on_builder(
            &work,
            &format!(
                "{install}; rpmbuild -bp --nobuild -D 'rhel 9' {options} ~/rpmbuild/SPECS/*.spec"
            ),
        )
    };
    check("cargo-1.85* slurm-devel-24*", "").ok();
    check("cargo-1.85* slurm-devel-ohpc*", "").ok();
    check("cargo-1.85*", "-D 'slurm_prefix /opt/slurm'").ok();
    check("slurm-devel-24*", "--with rustup").ok();
    check("cargo-1.85* slurm-devel-20*", "")
        .fails()
        .has("(slurm-devel >= 22.05 or slurm-devel-ohpc >= 22.05) is needed");
    check("cargo-1.84* slurm-devel-24*", "")
        .fails()
        .has("cargo >= 1.85 is needed");
}
