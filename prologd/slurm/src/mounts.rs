//! The mounts that this thread sees.

use std::io;

use procfs::process::MountInfo;

/// A user's mount points need not be UTF-8, which would fail the crate's reader of the whole table.
pub fn mounts() -> io::Result<Vec<MountInfo>> {
    let table = std::fs::read("/proc/thread-self/mountinfo")?;
    let parse = |row: &str| {
        let mut mount = MountInfo::from_line(row).ok()?;
        mount.mount_point = mount
            .mount_point
            .to_string_lossy()
            .replace("\\040", " ")
            .into();
        Some(mount)
    };
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter_map(parse)
        .collect())
}
