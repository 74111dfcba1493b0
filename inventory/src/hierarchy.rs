//! The node's cgroups as directories, by their paths.

use std::path::PathBuf;

use crate::Sources;

impl Sources {
    /// Where a cgroup is in the hierarchy that every kubelet uses, on v1 too.
    pub(crate) fn directory_of(&self, path: &str) -> Option<PathBuf> {
        self.host.mounts().ok()?.cgroup(path).dir("memory")
    }

    pub(crate) fn has_cgroup(&self, path: &str) -> bool {
        self.directory_of(path).is_some_and(|directory| self.exists(&directory))
    }

    pub(crate) fn cgroup_file(&self, path: &str, name: &str) -> Option<String> {
        self.kernel_file(self.directory_of(path)?.join(name))
    }

    /// The paths of the cgroups directly below one.
    pub(crate) fn children_of(&self, path: &str) -> Vec<String> {
        let entries = self.directory_of(path).and_then(|directory| self.host.list(&directory).ok());
        let children = entries.into_iter().flatten().filter(|entry| entry.is_directory);
        let mut paths: Vec<_> = children
            .map(|entry| format!("{}/{}", path.trim_end_matches('/'), entry.name))
            .collect();
        paths.sort();
        paths
    }
}
