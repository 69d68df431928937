//! Reads the few settings that matter from slurm.conf and cgroup.conf. Asking the controller would fail while it is
//! down, and would give its files rather than this node's.

use std::io;
use std::path::{Path, PathBuf};

use gpu_mode_common::files;

const INCLUDE_DEPTH: u32 = 16;

/// The `Key=value` pairs of a file and of those that it includes.
#[derive(Default)]
pub struct Conf {
    pairs: Vec<(String, String)>,
    /// Every file that was read.
    pub files: Vec<PathBuf>,
}

pub fn read_text(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(path).map_err(files::at(path))?).into_owned())
}

/// The files that an include line in `from` names.
pub fn included(from: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = from.parent().unwrap_or(Path::new("/")).join(pattern);
    glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten().collect()
}

impl Conf {
    pub fn read(path: &Path) -> io::Result<Conf> {
        let mut conf = Conf::default();
        conf.add(path, INCLUDE_DEPTH)?;
        Ok(conf)
    }

    /// Reads a file that Slurm keeps beside slurm.conf, and does without.
    pub fn beside(slurm_conf: &Path, name: &str) -> io::Result<Conf> {
        let path = slurm_conf.with_file_name(name);
        if path.exists() { Conf::read(&path) } else { Ok(Conf { pairs: Vec::new(), files: vec![path] }) }
    }

    fn add(&mut self, path: &Path, depth: u32) -> io::Result<()> {
        let depth = depth.checked_sub(1).ok_or_else(|| files::at(path)(io::Error::other("includes itself")))?;
        self.files.push(path.to_owned());
        let text = read_text(path)?;
        let uncommented: Vec<&str> =
            text.lines().map(|line| line.split('#').next().unwrap_or_default().trim_end()).collect();
        for line in uncommented.join("\n").replace("\\\n", "").lines() {
            let words: Vec<&str> = line.split_whitespace().collect();
            if words.len() == 2 && words[0].eq_ignore_ascii_case("include") {
                let pattern = words[1].replace("%c", &self.get("ClusterName").unwrap_or_default().to_lowercase());
                included(path, &pattern).iter().try_for_each(|file| self.add(file, depth))?;
                continue;
            }
            let line = words.join(" ").replace(" =", "=").replace("= ", "=");
            let pairs = line.split(' ').filter_map(|word| word.split_once('='));
            self.pairs.extend(pairs.map(|(key, value)| (key.to_owned(), value.trim_matches('"').to_owned())));
        }
        Ok(())
    }

    /// Every value of a key that may be repeated, such as `Prolog`.
    pub fn all(&self, key: &str) -> Vec<&str> {
        self.pairs.iter().filter(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.as_str()).collect()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.all(key).pop()
    }

    /// Whether a list such as `PrologFlags` has one of these items.
    pub fn lists(&self, key: &str, wanted: &[&str]) -> bool {
        let mut items = self.get(key).unwrap_or_default().split(',');
        items.any(|item| wanted.iter().any(|name| item.eq_ignore_ascii_case(name)))
    }

    /// Whether the prolog runs on all of a job's nodes when it is allocated. These imply `Alloc` in every release;
    /// `DeferBatch` does not in 22.05 and 24.11.
    pub fn prolog_at_allocation(&self) -> bool {
        self.lists("PrologFlags", &["Alloc", "Contain", "ForceRequeueOnFail", "NoHold", "RunInJob", "X11"])
    }

    pub fn confines_devices(&self, cgroup: &Conf) -> bool {
        self.lists("TaskPlugin", &["cgroup", "task/cgroup"])
            && cgroup.lists("ConstrainDevices", &["yes", "true", "up", "1"])
            && !cgroup.lists("CgroupPlugin", &["disabled"])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn includes_comments_continuations_and_case_read_as_slurm_reads_them() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
        write(
            "slurm.conf",
            "ClusterName=HPC\n#PrologFlags=RunInJob\nINCLUDE %c.conf\nTaskPlugin=affinity,\\\ncgroup\n",
        );
        write("hpc.conf", "prologflags = x11 # and more\r\n");
        let path = dir.path().join("slurm.conf");
        let conf = Conf::read(&path).unwrap();
        assert!(conf.prolog_at_allocation() && !conf.lists("PrologFlags", &["RunInJob"]));
        assert!(!conf.confines_devices(&Conf::beside(&path, "cgroup.conf").unwrap()));
        write("cgroup.conf", "ConstrainDevices=\"Yes\"");
        assert!(conf.confines_devices(&Conf::beside(&path, "cgroup.conf").unwrap()));
        write("hpc.conf", "PrologFlags=DeferBatch");
        assert!(!Conf::read(&path).unwrap().prolog_at_allocation());
        write("hpc.conf", "include slurm.conf");
        assert!(Conf::read(&path).is_err());
    }
}
