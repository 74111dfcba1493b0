//! The node's cgroups as directories, by their paths.

use std::io;

use cgward_host::files::Files;
use cgward_host::{Host, LiveHost};

/// Where a cgroup is in the hierarchy that every kubelet uses, on v1 too.
pub fn directory_of(path: &str) -> io::Result<std::path::PathBuf> {
    let directory = LiveHost::TOOL.mounts()?.cgroup(path).dir("memory");
    directory.ok_or(io::Error::other("the memory controller is not mounted"))
}

pub fn exists(path: &str) -> bool {
    directory_of(path).is_ok_and(|directory| directory.is_dir())
}

/// The paths of the cgroups directly below one.
pub fn children_of(path: &str) -> Vec<String> {
    let entries = directory_of(path).and_then(|directory| LiveHost::TOOL.list(&directory));
    let children = entries.into_iter().flatten().filter(|entry| entry.is_directory);
    let mut paths: Vec<_> =
        children.map(|entry| format!("{}/{}", path.trim_end_matches('/'), entry.name)).collect();
    paths.sort();
    paths
}
