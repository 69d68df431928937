//! Finds Slurm's headers and generates the few bindings that the plugin uses.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Rust binds symbols at load time, so each of these must exist in the oldest supported release,
/// 22.05.
const FUNCTIONS: &str = "spank_(context|option_register|get_item|getenv|setenv|unsetenv|job_control_(un)?setenv)|slurm_(error|spank_log)";

/// Slurm 22.05.0, as `SLURM_VERSION_NUMBER` has it.
const OLDEST_SLURM: u32 = 0x16_05_00;

/// packaging/needs.mk says the same to those who run make.
const GET_HEADERS: &str = "Install slurm-devel (RPM) or libslurm-dev (Debian) of Slurm 22.05 or \
                           later, or slurm-devel-ohpc (OpenHPC), or set SLURM_PREFIX or \
                           SLURM_INCLUDE_DIR";

fn variable(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn include_dir() -> Result<PathBuf, String> {
    let candidates = match (variable("SLURM_INCLUDE_DIR"), variable("SLURM_PREFIX")) {
        (Some(dir), _) => vec![dir],
        (None, Some(prefix)) => vec![prefix.join("include")],
        (None, None) => vec!["/usr/include".into(), "/usr/local/include".into()],
    };
    match candidates
        .iter()
        .find(|dir| dir.join("slurm/spank.h").is_file())
    {
        Some(dir) => Ok(dir.clone()),
        None => Err(format!(
            "Slurm's headers are not in {}. {GET_HEADERS}",
            candidates[0].display()
        )),
    }
}

/// Old releases have no slurm_version.h.
fn slurm_version(include: &Path) -> Option<u32> {
    let header = std::fs::read_to_string(include.join("slurm/slurm_version.h")).ok()?;
    let number = header
        .lines()
        .find_map(|line| line.strip_prefix("#define SLURM_VERSION_NUMBER"))?;
    u32::from_str_radix(number.trim().strip_prefix("0x")?, 16).ok()
}

fn generate() -> Result<(), Box<dyn Error>> {
    let include = include_dir()?;
    if slurm_version(&include).unwrap_or(0) < OLDEST_SLURM {
        return Err(format!(
            "Slurm's headers in {} are older than 22.05. {GET_HEADERS}",
            include.display()
        )
        .into());
    }
    // Only slurm/ is made visible: the rest of that folder may be the C library of another system.
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let link = out.join("slurm");
    let _ = std::fs::remove_file(&link);
    std::os::unix::fs::symlink(include.join("slurm").canonicalize()?, &link)?;
    println!(
        "cargo::rerun-if-changed={}",
        include.join("slurm").display()
    );

    bindgen::builder()
        .header_contents(
            "spank-wrapper.h",
            "#include <stdint.h>\n#include <slurm/spank.h>\n",
        )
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
