//! Is the plugin switched on, built for this Slurm, and loaded by the running slurmd?

use std::path::{Path, PathBuf};
use std::time::Duration;

use elf::{ElfBytes, endian::AnyEndian};

use super::{Report, Site, installed};
use crate::slurm::controller::Controller;
use crate::slurm::node::Node;
use crate::slurm::plugstack::{self, PLUGIN_FILE};
use crate::slurm::{command, slurmd};
use crate::util::join;

const RESTART: &str = "systemctl restart slurmd";
const TRACE_LIMIT: Duration = Duration::from_secs(5);

/// The release in the plugin's `plugin_version`, which is what Slurm compares. Outside Slurm it cannot be loaded.
fn built_for(plugin: &Path) -> Option<(u32, u32)> {
    let bytes = std::fs::read(plugin).ok()?;
    let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes).ok()?;
    let (symbols, names) = elf.dynamic_symbol_table().ok()??;
    let symbol = symbols.iter().find(|it| names.get(it.st_name as usize).is_ok_and(|name| name == "plugin_version"))?;
    let section = elf.section_headers()?.get(symbol.st_shndx.into()).ok()?;
    let at = usize::try_from(symbol.st_value.checked_sub(section.sh_addr)?).ok()?;
    let version = u32::from_ne_bytes(*elf.section_data(&section).ok()?.0.get(at..)?.first_chunk()?);
    Some((version >> 16, (version >> 8) & 0xff))
}

fn commands(site: &Site) -> std::io::Result<Controller> {
    let slurmd = site.slurmd.as_ref().map(|(_, slurmd)| slurmd).or(site.node.as_ref().map(|node| &node.slurmd));
    Controller::beside(slurmd.map(|slurmd| slurmd.program.as_path()), Some(&site.slurm_conf))
}

/// The plugin folder that Slurm was built with, which is also where its programs find their own library.
fn default_folders(site: &Site) -> Option<Vec<PathBuf>> {
    let bin = commands(site).ok()?.bin.canonicalize().ok()?;
    let mut trace = command::new(&bin.join("scontrol"), Some(&site.slurm_conf));
    trace.arg("-V").env("LD_TRACE_LOADED_OBJECTS", "1");
    let libraries = command::output(trace, TRACE_LIMIT).unwrap_or_default();
    if let Some(folder) = libraries.split_whitespace().find_map(|word| word.strip_suffix("/libslurmfull.so")) {
        return Some(vec![folder.into()]);
    }
    Some(["../lib64/slurm", "../lib/slurm"].map(|folder| bin.join(folder)).to_vec())
}

/// The file that Slurm would load for a plugin's name.
pub fn find(site: &Site, plugin: &Path) -> Option<PathBuf> {
    let folders = match site.conf.get("PluginDir") {
        _ if plugin.is_absolute() => vec![PathBuf::new()],
        Some(list) => std::env::split_paths(list).collect(),
        None => default_folders(site)?,
    };
    folders.into_iter().map(|folder| folder.join(plugin)).find(|path| path.is_file())
}

fn check_release(site: &Site, plugin: &Path, report: &mut Report) {
    let name = |(major, minor): (u32, u32)| format!("{major}.{minor:02}");
    let slurm = match commands(site).and_then(|it| slurmd::release_of(&it.bin.join("scontrol"), &site.slurm_conf)) {
        Ok(release) => release,
        Err(error) => return report.error("slurm", error, "set slurm_prefix in /etc/gpu-mode/prologd.toml"),
    };
    let install = format!("install the gpu-mode-spank package built for Slurm {}", name(slurm));
    let Some(file) = find(site, plugin) else {
        return report.error("release", format!("{} is not in Slurm's plugin folder", plugin.display()), install);
    };
    match built_for(&file) {
        Some(built) if built == slurm => {
            report.ok("release", format!("{} is for Slurm {}", file.display(), name(slurm)))
        }
        built => {
            let built = built.map_or_else(|| "no known release".to_owned(), |it| format!("Slurm {}", name(it)));
            report.error(
                "release",
                format!("{} is built for {built}, which stops sbatch and slurmd", file.display()),
                install,
            );
        }
    }
}

pub fn check(site: &Site, report: &mut Report) {
    let ours: Vec<_> = site.plugins.iter().filter(|entry| entry.is_ours()).collect();
    let Some(entry) = ours.first() else {
        let stack = plugstack::path(&site.slurm_conf, &site.conf);
        let fragments = installed("share/gpu-mode");
        let line = if fragments.is_dir() {
            format!("include {}/*.conf", fragments.display())
        } else {
            format!("required {PLUGIN_FILE}")
        };
        let fix = format!("echo '{line}' >> {}", Site::to_edit(&stack));
        report.error("plugin", format!("{PLUGIN_FILE} is not in {} or its includes", stack.display()), fix);
        return check_release(site, Path::new(PLUGIN_FILE), report);
    };
    let (file, args) = (Site::to_edit(&entry.file), entry.args());
    if !entry.required {
        let fix = format!("change `optional` to `required` in {file}");
        report.error("plugin", "the plugin is optional, so Slurm runs the jobs that it refuses", fix);
    } else if ours.len() > 1 {
        let files = join(ours.iter().map(|entry| entry.file.display()), " and ");
        report.error("plugin", "the plugin is listed more than once", format!("keep one of the lines in {files}"));
    } else {
        report.ok("plugin", format!("required in {file}"));
    }
    for word in &args.not_understood {
        let fix = format!("in {file}, use only gpu_cmode=yes, on_node_fault=drain|fail-job, helper=PATH, disabled=yes");
        report.error("plugin", format!("the argument '{word}' is not understood, and is ignored"), fix);
    }
    if args.disabled {
        report.warning("plugin", "disabled=yes is set, so no mode is changed", format!("remove it from {file}"));
    }
    if site.slurmd.is_some() && !Path::new(&args.helper).is_file() {
        report.error("plugin", format!("the helper {} is missing", args.helper), format!("set helper=PATH in {file}"));
    }
    check_release(site, &entry.plugin, report);
}

/// Returns the node as slurmd has it or, if that was not captured, as it would after a restart.
pub fn check_slurmd(site: &Site, report: &mut Report) -> Option<Node> {
    let Some((pid, slurmd)) = &site.slurmd else {
        report.error("slurmd", "slurmd is not running", "systemctl start slurmd");
        return site.node.clone();
    };
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let on_disk = Node::read(slurmd.clone(), &site.slurm_conf);
    match (maps.lines().find(|line| line.contains(PLUGIN_FILE)), &site.node, &on_disk) {
        (None, ..) => report.error("slurmd", "slurmd has not loaded the plugin, so it skips the prolog", RESTART),
        (_, _, Err(problem)) => report.error("slurmd", problem, "correct what `slurmd -G` reports"),
        (_, None, _) => report.error("slurmd", "slurmd's GRES list was not captured when it started", RESTART),
        (_, Some(node), Ok(now)) if node.in_doubt || !node.same_setup(now) => {
            report.error("slurmd", "the node's GPU set-up was edited after slurmd started", RESTART);
        }
        (Some(line), ..) if line.ends_with("(deleted)") => {
            report.warning("slurmd", "the plugin was replaced after slurmd started", RESTART);
        }
        _ => report.ok("slurmd", "has loaded the plugin"),
    }
    site.node.clone().or(on_disk.ok())
}
