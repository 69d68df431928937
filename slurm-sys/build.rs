//! Finds Slurm's headers and generates the few bindings that the plugin uses.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Rust binds symbols at load time, so each of these must exist in the oldest supported release, 22.05.
const FUNCTIONS: &str = "spank_(context|option_register|get_item|getenv|setenv|unsetenv|job_control_(un)?setenv)\
                         |slurm_(error|spank_log)";

fn variable(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn include_dir() -> Result<PathBuf, String> {
    let candidates = match (variable("SLURM_INCLUDE_DIR"), variable("SLURM_PREFIX")) {
        (Some(dir), _) => vec![dir],
        (None, Some(prefix)) => vec![prefix.join("include")],
        (None, None) => vec!["/usr/include".into(), "/usr/local/include".into()],
    };
    candidates.iter().find(|dir| dir.join("slurm/spank.h").is_file()).cloned().ok_or_else(|| {
        format!(
            "slurm/spank.h is not in {candidates:?}. Install slurm-devel (RPM) or libslurm-dev (Debian), or set \
             SLURM_PREFIX, or SLURM_INCLUDE_DIR to the folder that holds slurm/spank.h"
        )
    })
}

fn generate() -> Result<(), Box<dyn Error>> {
    let include = include_dir()?;
    // Only slurm/ is made visible: the rest of that folder may be the C library of another system.
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let link = out.join("slurm");
    let _ = std::fs::remove_file(&link);
    std::os::unix::fs::symlink(include.join("slurm").canonicalize()?, &link)?;
    println!("cargo::rerun-if-changed={}", include.join("slurm").display());

    bindgen::builder()
        .header_contents("spank-wrapper.h", "#include <stdint.h>\n#include <slurm/spank.h>\n")
        .clang_arg(format!("-I{}", out.display()))
        .allowlist_function(FUNCTIONS)
        .allowlist_var("SLURM_VERSION_NUMBER")
        .prepend_enum_name(false)
        .generate_comments(false)
        .layout_tests(false)
        .generate()?
        .write_to_file(Path::new(&out).join("spank.rs"))?;
    Ok(())
}

fn main() -> ExitCode {
    match generate() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            println!("cargo::error={error}");
            ExitCode::FAILURE
        }
    }
}
