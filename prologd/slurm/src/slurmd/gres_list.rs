//! Reads slurmd's GRES list from the output of `slurmd -G`.
//!
//! A position is a device's place in this output. A row's `Index=` is something else: the number in
//! its last file name.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use gpu_mode_core::allocation::{Device, Layout};
use gpu_mode_core::devices::FIRST_CONTROL_MINOR;
use gpu_mode_core::gpu::{Minor, Position};
use gpu_mode_core::hostlist;
use gpu_mode_core::node::GresList;

const NVIDIA_MAJOR: u64 = 195;
/// The names under which Slurm hands out GPUs and shares of them.
const GPU_NAMES: [&str; 3] = ["gpu", "shard", "mps"];

/// What follows `Gres Name=` in each row. What precedes it differs by release.
fn rows(output: &str) -> impl Iterator<Item = &str> {
    output
        .lines()
        .filter_map(|line| line.split_once("Gres Name="))
        .map(|(_, row)| row)
}

fn name_of(row: &str) -> &str {
    row.split(' ').next().unwrap_or_default()
}

fn field<'a>(row: &'a str, key: &str) -> Option<&'a str> {
    row.split(' ').find_map(|word| word.strip_prefix(key))
}

fn not_understood(row: &str) -> String {
    format!("a row of `slurmd -G` is not understood: {row:.120}")
}

/// The kernel's own word where the file exists, since that is what a device cgroup goes by.
fn nvidia_minor(file: &str) -> Option<Minor> {
    let minor = match std::fs::metadata(file) {
        Ok(metadata) if metadata.file_type().is_char_device() => {
            let device = metadata.rdev();
            (nix::sys::stat::major(device) == NVIDIA_MAJOR)
                .then(|| nix::sys::stat::minor(device) as u32)?
        }
        _ => file.strip_prefix("/dev/nvidia")?.parse().ok()?,
    };
    (minor < FIRST_CONTROL_MINOR).then_some(Minor(minor))
}

/// The GPUs that Slurm hands out under another name than `gpu`. Its device cgroup denies those too.
pub fn minors_of_other_gres(output: &str) -> Result<Vec<Minor>, String> {
    let mut minors = Vec::new();
    for row in rows(output).filter(|row| !GPU_NAMES.contains(&name_of(row))) {
        let Some(list) = field(row, "File=") else {
            continue;
        };
        let files = hostlist::expand(list).ok_or_else(|| not_understood(row))?;
        minors.extend(files.iter().filter_map(|file| nvidia_minor(file)));
    }
    Ok(minors)
}

pub fn parse(output: &str) -> Result<GresList, String> {
    let mut list = GresList::default();
    for row in rows(output) {
        let field = |key: &str| field(row, key);
        let not_understood = || not_understood(row);
        let name = name_of(row);
        if !GPU_NAMES.contains(&name) {
            continue;
        }
        let count: usize = field("Count=")
            .and_then(|count| count.parse().ok())
            .ok_or_else(not_understood)?;
        let files = field("File=")
            .map_or(Some(Vec::new()), hostlist::expand)
            .ok_or_else(not_understood)?;
        match (name, count) {
            (_, 0) => continue,
            ("gpu", _) if files.is_empty() => {
                return Err("gres.conf gives GPUs no File=".to_owned());
            }
            ("gpu", 1) => list.files.push(files),
            ("gpu", _) if count == files.len() => {
                list.files.extend(files.into_iter().map(|file| vec![file]))
            }
            ("gpu", _) => return Err(not_understood()),
            _ => {
                list.has_sharing = true;
                list.shared_files.extend(files);
                continue;
            }
        }
        let kind = field("Type=").unwrap_or_default().to_owned();
        if !list.types.contains(&kind) {
            list.types.push(kind);
        }
    }
    Ok(list)
}

pub fn layout(list: &GresList, confined: bool) -> Layout {
    let device = |files: &Vec<String>| match files.iter().find_map(|file| nvidia_minor(file)) {
        None => Device::Foreign,
        Some(minor) if files.iter().any(|file| file.contains("/nvidia-caps/")) => {
            Device::Mig(minor)
        }
        Some(minor) => Device::Whole(minor),
    };
    let is_shared = |files: &Vec<String>| {
        list.has_sharing
            && (list.shared_files.is_empty()
                || files.iter().any(|it| list.shared_files.contains(it)))
    };
    let shareable = (0..)
        .zip(&list.files)
        .filter(|(_, files)| is_shared(files))
        .map(|(at, _)| Position(at));
    Layout {
        devices: list.files.iter().map(device).collect(),
        shareable: shareable.collect(),
        confined,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_follow_the_rows_and_not_their_index() {
        let list = parse(
            "slurmd: gpu/nvml: 4 GPU system device(s) detected\nslurmd: Gres Name=gpu Type=v100 \
             Count=2 Index=7 ID=1 File=/dev/nvidia[46,47] Links=(null) \
             Flags=HAS_FILE\n[2026-01-01T00:00:00.000] Gres Name=shard Type=(null) Count=4 \
             Index=7 ID=2 File=/dev/nvidia47 Flags=X\nGres Name=nic Type=(null) Count=1 ID=3 \
             Links=(null)\nGres Name=gpu Type=1g.5gb Count=1 Index=22 ID=1 \
             File=/dev/nvidia40,/dev/nvidia-caps/nvidia-cap22\nGres Name=gpu Type=v100 Count=1 \
             Index=128 ID=1 File=/dev/dri/renderD128\n",
        )
        .unwrap();
        let layout = layout(&list, true);
        let devices = [
            Device::Whole(Minor(46)),
            Device::Whole(Minor(47)),
            Device::Mig(Minor(40)),
            Device::Foreign,
        ];
        assert_eq!(layout.devices, devices);
        assert_eq!(layout.shareable, [Position(1)]);
        assert_eq!(list.types, ["v100", "1g.5gb"]);
    }

    #[test]
    fn a_row_that_does_not_add_up_is_an_error() {
        for row in [
            "Count=3 File=/dev/nvidia[0-1]",
            "Count=2 ID=1",
            "Count=x File=/dev/nvidia0",
            "Count=1 File=/dev/[",
        ] {
            assert!(
                parse(&format!("Gres Name=gpu Type=a {row}")).is_err(),
                "{row}"
            );
        }
    }
}
