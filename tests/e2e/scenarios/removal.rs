//! The packages refuse a removal that would stop Slurm or drain the node, however slurm.conf is
//! written.

use e2e::{Cluster, Ended, Release};

use crate::packaged::machine;

scenarios![
    one_release: [
        a_required_plugin_is_found_wherever_slurm_finds_it,
        a_hook_is_found_however_it_is_named,
        what_is_not_understood_is_refused_with_a_way_out,
        what_needs_nothing_of_ours_is_no_obstacle,
    ],
];

/// Both kinds of package are installed over each other, so that each one's script can be asked.
fn installed(release: Release) -> Cluster {
    let cluster = machine(release);
    cluster
        .root("dpkg -i dist/*.deb && rpm -i dist/*.rpm && cp -a /etc/slurm /etc/slurm.plain")
        .ok();
    cluster
}

/// Starts from the plain configuration, and runs `script` in its folder.
fn configure(cluster: &Cluster, script: &str) {
    let helpers = r#"add() { printf '%s\n' "${@:2}" >>"$1"; }; required='required gpu_mode.so'"#;
    let reset = "rm -r /etc/slurm; cp -a /etc/slurm.plain /etc/slurm; cd /etc/slurm; mkdir site";
    cluster.root(&format!("{helpers}; {reset}\n{script}")).ok();
}

/// What a package's removal scripts say: dpkg's under dash, and RPM's under bash as on EL.
fn verdicts(cluster: &Cluster, package: &str, environment: &str) -> [Ended; 2] {
    [
        cluster.root(&format!(
            "{environment} /var/lib/dpkg/info/{package}.prerm remove"
        )),
        cluster.root(&format!(
            "rpm -q --qf %{{PREUN}} {package} >preun && {environment} bash --posix preun 0"
        )),
    ]
}

#[track_caller]
fn assert_refused(cluster: &Cluster, package: &str, environment: &str, why: &str) {
    for verdict in verdicts(cluster, package, environment) {
        verdict.fails().has(why);
    }
}

#[track_caller]
fn assert_allowed(cluster: &Cluster, package: &str, environment: &str) {
    for verdict in verdicts(cluster, package, environment) {
        verdict.ok().is("");
    }
}

const ANYWAY: &str = "GPU_MODE_REMOVE_ANYWAY=yes";

fn a_required_plugin_is_found_wherever_slurm_finds_it(release: Release) {
    let cluster = installed(release);
    let stack = "add site/stack \"$required\"";
    let set_ups = [
        "add plugstack.conf 'include site/*.conf'; add site/a.conf 'include b'; printf \
         '\\trequired\\tgpu_mode.so' >site/b",
        &format!("{stack}; add slurm.conf 'plugstackCONFIG = \"/etc/slurm/site/stack\" # ours'"),
        &format!("{stack}; add slurm.conf 'PlugStackConfig=/etc/slurm/\\' site/stack"),
        &format!("{stack}; add slurm.conf $'PlugStackConfig=/etc/slurm/site/stack\\r'"),
        "add 'site/a stack' \"$required\"; add slurm.conf 'PlugStackConfig=\"/etc/slurm/site/a \
         stack\"'",
        "add 'site/#1' \"$required\"; add slurm.conf 'PlugStackConfig=/etc/slurm/site/\\#1'",
        &format!(
            "{stack}; add slurm.conf 'INCLUDE %c.conf'; add sim.conf \
             PlugStackConfig=$PWD/site/stack"
        ),
        &format!(
            "{stack}; add slurm.conf 'include site/a'; add site/a 'include site/b'
            add site/b PlugStackConfig=$PWD/site/stack"
        ),
    ];
    for set_up in set_ups {
        configure(&cluster, set_up);
        cluster.user("sbatch --help").ok().has("--gpu-mode");
        assert_refused(
            &cluster,
            "gpu-mode-spank",
            ANYWAY,
            "Slurm still requires the plugin",
        );
        assert_refused(
            &cluster,
            "gpu-mode",
            ANYWAY,
            "Slurm still requires the plugin",
        );
    }

    // Slurm 22.05 looks beside the including file.
    let nested = "add slurm.conf 'include site/a'; add site/a 'include b'; add site/b \
                  PlugStackConfig=$PWD/site/stack";
    configure(&cluster, &format!("{stack}; {nested}"));
    assert_refused(
        &cluster,
        "gpu-mode-spank",
        "",
        "out of /etc/slurm/site/stack",
    );

    // The admin's own SLURM_CONF does not hide the node's.
    configure(
        &cluster,
        "add plugstack.conf \"$required\"; cp slurm.conf site",
    );
    assert_refused(
        &cluster,
        "gpu-mode-spank",
        "SLURM_CONF=/etc/slurm/site/slurm.conf",
        "/etc/slurm/plugstack.conf",
    );
}

fn a_hook_is_found_however_it_is_named(release: Release) {
    let cluster = installed(release);
    let set_ups = [
        "add slurm.conf 'epilog=\"/usr/libexec/gpu-mode/epilog\"'",
        "add slurm.conf 'include site/hooks'; add site/hooks Prolog=/usr/libexec/gpu-mode/prolog \
         Prolog=/bin/true",
        "add slurm.conf \"Prolog=$PWD/site/*\"; add site/10 true; ln -s \
         /usr/libexec/gpu-mode/prolog site/20",
        "add slurm.conf \"Prolog=\\\"$PWD/site/a b\\\"\"; add 'site/a b' '\"gpu-mode\"  prolog'",
        "add slurm.conf Epilog=$PWD/site/a; add site/a helper=/usr/bin/gpu-mode '$helper epilog'",
        "add slurm.conf Prolog=$PWD/site/a; add site/a '[ ${#SLURM_JOB_GPUS} = 0 ] || \
         /usr/libexec/gpu-mode/prolog'",
        "add slurm.conf Prolog=$PWD/site/a; add site/a hooks=/usr/libexec/gpu-mode '$hooks/prolog'",
        "add slurm.conf Prolog=$PWD/site/a; add site/a \"run-parts $PWD/prolog.d\"
        mkdir prolog.d; add prolog.d/50 /usr/libexec/gpu-mode/prolog; chmod +x prolog.d/50",
    ];
    for set_up in set_ups {
        configure(&cluster, set_up);
        assert_refused(
            &cluster,
            "gpu-mode",
            ANYWAY,
            "calls gpu-mode and would drain this node",
        );
        assert_allowed(&cluster, "gpu-mode-spank", "");
    }

    // dnf goes on with the rest, and leaves the package that refused whole.
    cluster
        .root("dnf remove gpu-mode gpu-mode-spank")
        .fails()
        .has("Take that call out");
    cluster
        .root("rpm -qa --qf '%{NAME}\\n' 'gpu-mode*'")
        .ok()
        .is("gpu-mode");
    cluster.root("dnf check && rpm -V gpu-mode").ok();
}

fn what_is_not_understood_is_refused_with_a_way_out(release: Release) {
    let cluster = installed(release);
    let set_ups = [
        (
            "add slurm.conf 'include gone.conf'",
            "/etc/slurm/gone.conf: No such file",
        ),
        ("add slurm.conf 'include %x.conf'", "%x.conf"),
        ("add slurm.conf 'include site'", "site"),
        (
            "add slurm.conf 'import site/a'",
            "this line is not understood",
        ),
        (
            "add slurm.conf PlugStackConfig=elsewhere",
            "elsewhere is not an absolute path",
        ),
        (
            "add slurm.conf Epilog=/home/slurm/epilog",
            "/home/slurm/epilog is absent, or RPM hides it",
        ),
        (
            "add plugstack.conf 'include plugstack.conf'",
            "the includes never end",
        ),
    ];
    for (set_up, why) in set_ups {
        configure(&cluster, set_up);
        assert_refused(&cluster, "gpu-mode", "", why);
        assert_allowed(&cluster, "gpu-mode", ANYWAY);
    }
    // Each removal takes away the programs that the other kind of package asks.
    for (install, remove) in [
        (
            "rpm -i --force dist/*.rpm",
            "dnf remove gpu-mode gpu-mode-spank",
        ),
        (
            "dpkg -i dist/*.deb",
            "dpkg --remove gpu-mode gpu-mode-spank",
        ),
    ] {
        cluster.root(install).ok();
        cluster.root(remove).fails().has(ANYWAY);
        cluster.root(&format!("{ANYWAY} {remove}")).ok();
    }
    assert!(!cluster.has_file("/usr/bin/gpu-mode"));
}

fn what_needs_nothing_of_ours_is_no_obstacle(release: Release) {
    let cluster = installed(release);
    let set_ups = [
        "add plugstack.conf \"#$required\" 'optional gpu_mode.so' 'required not_gpu_mode.so' \
         'include none/*.conf'",
        "add slurm.conf '#Prolog=/usr/libexec/gpu-mode/prolog' 'Epilog=/only/on/compute/nodes' \
         'Prolog=/bin/true'",
        "add slurm.conf Prolog=$PWD/site/a; add site/a '# gpu-mode prolog' 'true # gpu-mode \
         prolog' 'echo $SLURM_JOB_GPU_MODE'",
        "add slurm.conf 'include site/a' 'NodeName=n2 Reason=\"in repair\" \\' ' Features=a,b'; \
         add site/a ''",
        "rm slurm.conf",
    ];
    for set_up in set_ups {
        configure(&cluster, set_up);
        assert_allowed(&cluster, "gpu-mode", "");
        assert_allowed(&cluster, "gpu-mode-spank", "");
    }
    configure(&cluster, "add plugstack.conf \"$required disabled=yes\"");
    assert_allowed(&cluster, "gpu-mode", "");
    assert_refused(
        &cluster,
        "gpu-mode-spank",
        "",
        "Slurm still requires the plugin",
    );
}
