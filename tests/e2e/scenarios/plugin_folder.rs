//! The plugin goes into the folder that Slurm will search, or the build stops. Nothing is compiled
//! here: make is asked what it would do for each way in which Slurm is laid out.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use e2e::{Ended, Release, host, root};
use tempfile::TempDir;

scenarios![
    one_release: [
        slurms_own_plugins_show_the_folder,
        without_them_the_library_names_the_folder,
        a_folder_that_is_not_certain_stops_the_build,
        a_folder_that_is_given_is_taken,
        named_headers_go_with_their_own_slurms_folder,
    ],
];

/// Makes the parts of a Slurm in the current folder. A library holds its default plugin folder
/// among other paths.
const PARTS: &str = r#"
    plugins() { mkdir -p $1 && touch $1/auth_munge.so; }
    misplaced() { mkdir -p $1 && touch $1/gpu_mode.so; }
    library() { mkdir -p $1 && printf '%s\0' /etc/slurm "$2" /var/spool/slurmd >$1/libslurm.so; }"#;

/// A Slurm with real headers, and whatever else `layout` makes.
struct Prefix(TempDir);

impl Prefix {
    fn new(release: Release, layout: &str) -> Prefix {
        let prefix = Prefix(tempfile::tempdir().unwrap());
        fs::set_permissions(prefix.0.path(), fs::Permissions::from_mode(0o777)).unwrap();
        let headers = format!(
            "mkdir include; cp -r {}/usr/include/slurm include",
            root(release).display()
        );
        host(&format!(
            "cd {}; {headers}\n{PARTS}\n{layout}",
            prefix.path()
        ))
        .ok();
        prefix
    }

    fn path(&self) -> String {
        self.0.path().display().to_string()
    }

    fn make(&self, arguments: &str) -> Ended {
        host(&format!(
            "make SLURM_PREFIX={0} CARGO_TARGET_DIR={0}/target {arguments}",
            self.path()
        ))
    }

    #[track_caller]
    fn assert_folder(&self, folder: &str) {
        let folder = format!("{}/{folder}", self.path());
        self.make("--dry-run install")
            .ok()
            .has(&format!(" {folder}/gpu_mode.so\n"));
        self.make("--dry-run rpm")
            .ok()
            .has(&format!("SLURM_PLUGIN_DIR='{folder}'"));
        self.make("--dry-run deb")
            .ok()
            .has(&format!("SLURM_PLUGIN_DIR='{folder}'"));
    }
}

fn slurms_own_plugins_show_the_folder(release: Release) {
    let layouts = [
        // EL and OpenHPC, SchedMD's debs, and a prefix
        (
            "plugins lib64/slurm; library lib64 $PWD/lib64/slurm",
            "lib64/slurm",
        ),
        (
            "plugins lib/x86_64-linux-gnu/slurm",
            "lib/x86_64-linux-gnu/slurm",
        ),
        ("plugins lib/slurm; ln -s lib lib64", "lib64/slurm"),
        // Moved after it was built
        (
            "plugins lib/slurm; library lib /opt/elsewhere/lib/slurm",
            "lib/slurm",
        ),
        // With what an earlier build or an earlier Slurm left
        (
            "plugins lib/slurm-wlm; misplaced lib/slurm",
            "lib/slurm-wlm",
        ),
        ("plugins lib/slurm; misplaced lib/slurm-wlm", "lib/slurm"),
        (
            "plugins lib/slurm; plugins lib/slurm-wlm; library lib $PWD/lib/slurm",
            "lib/slurm",
        ),
    ];
    for (layout, folder) in layouts {
        Prefix::new(release, layout).assert_folder(folder);
    }
}

fn without_them_the_library_names_the_folder(release: Release) {
    Prefix::new(release, "library lib64 $PWD/lib64/slurm").assert_folder("lib64/slurm");
    Prefix::new(
        release,
        "library lib $PWD/lib/slurm-wlm; misplaced lib/slurm",
    )
    .assert_folder("lib/slurm-wlm");
}

fn a_folder_that_is_not_certain_stops_the_build(release: Release) {
    let layouts = [
        "",
        "misplaced lib/slurm",
        "library lib /opt/elsewhere/lib/slurm; mkdir lib/slurm",
        "plugins lib/slurm; plugins lib64/slurm",
    ];
    for layout in layouts {
        let prefix = Prefix::new(release, layout);
        for goal in ["install DESTDIR=/dev/null", "rpm", "deb"] {
            let output = prefix.make(goal).fails().has("Set SLURM_PLUGIN_DIR");
            assert_eq!(output.text.lines().count(), 1, "{}", output.text);
            assert!(!prefix.0.path().join("target").exists());
        }
    }
}

fn a_folder_that_is_given_is_taken(release: Release) {
    for layout in ["", "plugins lib/slurm"] {
        let prefix = Prefix::new(release, layout);
        prefix
            .make("--dry-run install SLURM_PLUGIN_DIR=/site/plugins")
            .ok()
            .has(" /site/plugins/gpu_mode.so\n");
        prefix
            .make("--dry-run install SLURM_PLUGIN_DIR=/site/a:/site/b")
            .fails()
            .has("to one folder");
        prefix
            .make("--dry-run install SLURM_PLUGIN_DIR=plugins")
            .fails()
            .has("by its full path");
    }
}

fn named_headers_go_with_their_own_slurms_folder(release: Release) {
    let on_path = Prefix::new(
        release,
        "plugins lib/slurm; install -D /bin/true bin/sbatch",
    );
    let install_with = |headers: &Prefix| {
        let variables = format!(
            "SLURM_INCLUDE_DIR={0}/include CARGO_TARGET_DIR={0}/target",
            headers.path()
        );
        host(&format!(
            "PATH={}/bin:$PATH make --dry-run install {variables}",
            on_path.path()
        ))
    };
    let named = Prefix::new(release, "plugins lib64/slurm");
    install_with(&named)
        .ok()
        .has(&format!(" {}/lib64/slurm/gpu_mode.so\n", named.path()));
    install_with(&Prefix::new(release, ""))
        .fails()
        .has("Set SLURM_PLUGIN_DIR");
}
