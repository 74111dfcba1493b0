//! Where a cgroup and its files are.

mod huge_pages;
mod mounts;
mod statistics;

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cgward_policy::CgroupVersion;
use nix::fcntl::OFlag;

pub use huge_pages::huge_page_sizes;
use mounts::Mount;
pub use mounts::{Mounts, mount_options};
pub use statistics::Statistics;

use crate::files::open;

/// One cgroup: a directory in each hierarchy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup {
    version: CgroupVersion,
    /// Each path is relative to its mount and starts with a slash.
    places: Vec<(Arc<Mount>, String)>,
}

impl Mounts {
    /// The cgroup with this path in every hierarchy. It need not exist.
    pub fn cgroup(&self, path: &str) -> Cgroup {
        let places = self.all.iter().map(|mount| (mount.clone(), path.to_owned())).collect();
        Cgroup { version: self.version, places }
    }

    /// The cgroup that the text of a `/proc/PID/cgroup` file describes.
    pub fn cgroup_of(&self, membership: &str) -> Cgroup {
        let place = |mount: &Arc<Mount>| {
            let wanted = mount.controllers.first().map_or("", String::as_str);
            let (_, path) = memberships(membership)
                .find(|(names, _)| names.split(',').any(|name| name == wanted))?;
            let below_mount = path
                .strip_prefix(mount.root.as_str())
                .filter(|rest| rest.is_empty() || rest.starts_with('/'));
            Some((
                mount.clone(),
                format!("/{}", below_mount.unwrap_or(path).trim_start_matches('/')),
            ))
        };
        Cgroup { version: self.version, places: self.all.iter().filter_map(place).collect() }
    }
}

impl Cgroup {
    pub fn of_pid(pid: i32) -> io::Result<Self> {
        Ok(Mounts::live()?.cgroup_of(&fs::read_to_string(format!("/proc/{pid}/cgroup"))?))
    }

    pub fn version(&self) -> CgroupVersion {
        self.version
    }

    /// The path below the controller's mount, or `None` where the controller is not mounted.
    pub fn path(&self, controller: &str) -> Option<&str> {
        self.place(controller).map(|(_, path)| path.as_str())
    }

    pub fn dir(&self, controller: &str) -> Option<PathBuf> {
        self.place(controller).map(|(mount, path)| mount.point.join(path.trim_start_matches('/')))
    }

    fn place(&self, controller: &str) -> Option<&(Arc<Mount>, String)> {
        self.places.iter().find(|(mount, _)| mount.serves(controller))
    }

    /// The cgroup above, or `None` at the root.
    pub fn parent(&self) -> Option<Self> {
        let at_root = self.places.iter().all(|(_, path)| path == "/");
        (!at_root).then(|| self.map_paths(|path| path.get(..path.rfind('/').unwrap_or(0).max(1))))
    }

    /// The cgroups above, from the parent to the root.
    pub fn ancestors(&self) -> Vec<Self> {
        std::iter::successors(self.parent(), Self::parent).collect()
    }

    /// The cgroup whose paths are these parts of this one's. It is in no hierarchy for whose path
    /// `cut` gives nothing, so no file of that hierarchy can be reached through it.
    pub fn map_paths(&self, cut: impl Fn(&str) -> Option<&str>) -> Self {
        let place = |(mount, path): &(Arc<Mount>, String)| Some((mount.clone(), cut(path)?.into()));
        Self { version: self.version, places: self.places.iter().filter_map(place).collect() }
    }

    /// Where a control file is. The part of its name before the dot picks the hierarchy.
    pub fn file(&self, name: &str) -> io::Result<PathBuf> {
        let controller =
            name.split_once('.').map(|(controller, _)| controller).filter(|_| !name.contains('/'));
        let controller =
            controller.filter(|controller| !controller.is_empty()).ok_or_else(|| {
                io::Error::new(
                    io::ErrorKind::InvalidInput,
                    format!("{name:?} is not the name of a cgroup file"),
                )
            })?;
        let dir = self.dir(controller).ok_or_else(|| {
            io::Error::new(
                io::ErrorKind::NotFound,
                format!("the {controller} controller is not mounted"),
            )
        })?;
        Ok(dir.join(name))
    }

    /// Reads a file of this machine. Code that decides or repairs goes through a `Host` instead.
    pub fn read(&self, name: &str) -> io::Result<String> {
        read_kernel_file(&self.file(name)?)
    }
}

/// Reads a file of cgroupfs or `/proc`.
pub fn read_kernel_file(path: &Path) -> io::Result<String> {
    // The kernel fills a page with whole lines, so a read of much less has reached the end.
    const SURELY_ALL: usize = 1024;
    let (mut file, mut page) = (open(path, OFlag::empty())?, [0; 4096]);
    let length = file.read(&mut page)?;
    let mut bytes = page[..length].to_vec();
    if length >= SURELY_ALL {
        file.take(u64::MAX).read_to_end(&mut bytes)?;
    }
    String::from_utf8(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// The controller list and path of each line of `/proc/PID/cgroup`. A path may hold colons.
fn memberships(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
}

/// The number after `key` in a file of `key value` lines, such as `memory.stat`.
pub fn counter(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(key)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMBERSHIP: &str =
        "3:cpu,cpuacct:/outer/pod/a:b:c\n2:memory:/pod/c\n1:name=systemd:/x\n0::/y\n";
    const MOUNTINFO: &str = "\
        30 25 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
        31 25 0:27 /outer /sys/fs/cgroup/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n\
        32 25 0:28 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
        33 25 0:28 /pod /elsewhere rw - cgroup cgroup rw,memory\n";

    #[test]
    fn v1_paths_resolve_below_each_mounts_root() {
        let cgroup = Mounts::legacy(MEMBERSHIP, MOUNTINFO.as_bytes()).cgroup_of(MEMBERSHIP);
        assert_eq!(cgroup.dir("cpuacct"), Some("/sys/fs/cgroup/cpu,cpuacct/pod/a:b:c".into()));
        assert_eq!(
            cgroup.file("memory.stat").unwrap(),
            PathBuf::from("/sys/fs/cgroup/memory/pod/c/memory.stat")
        );
        assert_eq!(cgroup.dir("pids"), None);
    }

    #[test]
    fn parents_end_at_the_root() {
        let cgroup = Mounts::unified("/cg").cgroup_of("0::/a/b\n");
        let paths: Vec<_> = std::iter::successors(Some(cgroup), Cgroup::parent)
            .map(|cgroup| cgroup.path("").unwrap().to_owned())
            .collect();
        assert_eq!(paths, ["/a/b", "/a", "/"]);
    }

    #[test]
    fn a_file_name_cannot_leave_the_cgroup() {
        let cgroup = Mounts::unified("/cg").cgroup("/a");
        for name in ["../memory.max", "memory.max/../x", "..", "tasks"] {
            assert_eq!(
                cgroup.file(name).unwrap_err().kind(),
                io::ErrorKind::InvalidInput,
                "{name}"
            );
        }
    }

    #[test]
    fn counters_match_whole_keys() {
        assert_eq!(counter("oom_kill_disable 0\noom_kill 7\n", "oom_kill"), Some(7));
        assert_eq!(counter("SwapFree:     12 kB\n", "SwapFree:"), Some(12));
    }
}
