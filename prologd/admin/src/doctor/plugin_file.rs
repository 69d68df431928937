//! Is the plugin's file where Slurm looks for it, and built for this Slurm?

use std::path::{Path, PathBuf};
use std::time::Duration;

use elf::ElfBytes;
use elf::endian::AnyEndian;
use elf::symbol::Symbol;
use gpu_mode_core::node::Release;
use gpu_mode_core::util::join;
use gpu_mode_job::plugin_args::HELPER_PROGRAM;
use gpu_mode_slurm::program;
use gpu_mode_slurm::slurmd::plugstack::{self, PLUGIN_FILE};

use super::Diagnosis;
use super::site::Site;

/// The name of these findings. While one is an error, slurmd cannot start with the plugin switched
/// on.
pub const CHECK: &str = "release";
const TRACE_LIMIT: Duration = Duration::from_secs(5);
/// Where a build that did not know Slurm's folder may have put the plugin.
const LIKELY_FOLDERS: [&str; 4] = [
    "/usr/lib*/slurm*",
    "/usr/lib/*/slurm*",
    "/usr/local/lib*/slurm*",
    "/opt/*/lib*/slurm*",
];

/// A symbol that a library defines.
fn symbol(elf: &ElfBytes<'_, AnyEndian>, wanted: &str) -> Option<Symbol> {
    let (symbols, names) = elf.dynamic_symbol_table().ok()??;
    let mut defined = symbols.iter().filter(|symbol| !symbol.is_undefined());
    defined.find(|symbol| {
        names
            .get(symbol.st_name as usize)
            .is_ok_and(|name| name == wanted)
    })
}

/// The release in the plugin's `plugin_version`, which is what Slurm compares. Outside Slurm it
/// cannot be loaded.
fn built_for(plugin: &Path) -> Option<Release> {
    let bytes = std::fs::read(plugin).ok()?;
    let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes).ok()?;
    let symbol = symbol(&elf, "plugin_version")?;
    let section = elf.section_headers()?.get(symbol.st_shndx.into()).ok()?;
    let at = usize::try_from(symbol.st_value.checked_sub(section.sh_addr)?).ok()?;
    let version = u32::from_ne_bytes(
        *elf.section_data(&section)
            .ok()?
            .0
            .get(at..)?
            .first_chunk()?,
    );
    Some(Release(version >> 16, (version >> 8) & 0xff))
}

/// Whether a plugin has this hook. `None` if the file cannot be read as a library.
pub fn exports(plugin: &Path, hook: &str) -> Option<bool> {
    let bytes = std::fs::read(plugin).ok()?;
    let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes).ok()?;
    Some(symbol(&elf, hook).is_some())
}

/// The plugin folder that Slurm was built with, which is also where its programs find their own
/// library.
fn default_folders(site: &Site) -> Option<Vec<PathBuf>> {
    let (commands, _) = site.commands.as_ref().ok()?;
    let mut trace = commands.command("scontrol");
    trace.arg("-V").env("LD_TRACE_LOADED_OBJECTS", "1");
    let libraries = program::output(trace, TRACE_LIMIT).unwrap_or_default();
    if let Some(folder) = libraries
        .split_whitespace()
        .find_map(|word| word.strip_suffix("/libslurmfull.so"))
    {
        return Some(vec![folder.into()]);
    }
    let prefix = commands.bin.canonicalize().ok()?.parent()?.to_owned();
    Some(
        ["lib64/slurm", "lib/slurm"]
            .iter()
            .map(|folder| prefix.join(folder))
            .filter(|it| it.is_dir())
            .collect(),
    )
}

fn searched_folders(site: &Site) -> Vec<PathBuf> {
    match site.conf.get("PluginDir") {
        Some(list) => std::env::split_paths(list).collect(),
        None => default_folders(site).unwrap_or_default(),
    }
}

/// The file that Slurm would load for a plugin's name.
pub fn find(site: &Site, plugin: &Path) -> Option<PathBuf> {
    let folders = if plugin.is_absolute() {
        vec![PathBuf::new()]
    } else {
        searched_folders(site)
    };
    folders
        .into_iter()
        .map(|folder| folder.join(plugin))
        .find(|path| path.is_file())
}

/// A plugin for this release that is not where Slurm looks.
fn misplaced(site: &Site, release: Release) -> Option<PathBuf> {
    let mut folders: Vec<PathBuf> = default_folders(site).unwrap_or_default();
    let near = [searched_folders(site), folders.clone()].concat();
    folders.extend(
        near.iter()
            .filter_map(|folder| folder.parent())
            .flat_map(|up| [up.to_owned(), up.join("*")]),
    );
    folders.extend(LIKELY_FOLDERS.map(PathBuf::from));
    let mut files = folders
        .iter()
        .flat_map(|folder| plugstack::matching(folder, PLUGIN_FILE).unwrap_or_default());
    files.find(|file| built_for(file) == Some(release))
}

fn install(release: Release) -> String {
    format!("install the gpu-mode-spank package built for Slurm {release}")
}

fn report_missing(site: &Site, plugin: &Path, release: Release, report: &mut Diagnosis) {
    let folders = searched_folders(site);
    let harm = "requiring it stops sbatch and slurmd";
    match (misplaced(site, release), folders.first()) {
        (Some(found), Some(right)) if plugin.is_relative() => report.error(
            CHECK,
            format!(
                "{} is misplaced: Slurm looks only in {}, so {harm}",
                found.display(),
                join(folders.iter().map(|folder| folder.display()), " and ")
            ),
            format!(
                "cp -p {} {} {2}, and build the next package with SLURM_PLUGIN_DIR={2}",
                found.display(),
                found.with_file_name(HELPER_PROGRAM).display(),
                right.display()
            ),
        ),
        _ => {
            let message = format!(
                "{} is not in Slurm's plugin folder, so {harm}",
                plugin.display()
            );
            report.error(CHECK, message, install(release));
        }
    }
}

fn check_helper(plugin: &Path, release: Release, report: &mut Diagnosis) {
    let real_file = plugin.canonicalize().unwrap_or_else(|_| plugin.to_owned());
    let helper = real_file.with_file_name(HELPER_PROGRAM);
    if !helper.is_file() {
        let message = format!(
            "{} is missing, and the plugin needs it for jobs with GPUs",
            helper.display()
        );
        report.error(CHECK, message, install(release));
    }
}

/// Returns the plugin's file, if Slurm will find one.
pub fn check(site: &Site, plugin: &Path, report: &mut Diagnosis) -> Option<PathBuf> {
    let release = match &site.commands {
        Ok((_, release)) => *release,
        Err(error) => {
            report.error(
                "slurm",
                error,
                "set slurm_prefix in /etc/gpu-mode/prologd.toml",
            );
            return None;
        }
    };
    let Some(file) = find(site, plugin) else {
        report_missing(site, plugin, release, report);
        return None;
    };
    match built_for(&file) {
        Some(built) if built == release => {
            report.ok(CHECK, format!("{} is for Slurm {release}", file.display()));
            check_helper(&file, release, report);
        }
        built => {
            let built = built.map_or_else(
                || "no known release".to_owned(),
                |built| format!("Slurm {built}"),
            );
            let message = format!(
                "{} is built for {built}, which stops sbatch and slurmd",
                file.display()
            );
            report.error(CHECK, message, install(release));
        }
    }
    Some(file)
}
