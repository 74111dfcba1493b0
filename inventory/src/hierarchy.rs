//! The node's cgroups as directories, by their paths.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cgward_policy::level::{KubeletCgroup, lineage, pod_uid_of};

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

    /// The uid of the pod that a path in the kernel's log names, if it is surely of this node. Nodes
    /// that are containers, as under kind, share that log with each other and with their machine.
    pub(crate) fn own_pod_in_log(&self, path: &str) -> Option<String> {
        let kubepods =
            lineage(path).find(|it| KubeletCgroup::at(it) == Some(KubeletCgroup::Kubepods))?;
        // Only the machine's root has no type.
        let is_nested = self.cgroup_file("/", "cgroup.type").is_some();
        pod_uid_of(path).filter(|_| !is_nested && lineage(kubepods).count() <= 2)
    }

    /// The path of each pod's cgroup, by its uid. It outlasts the pod's containers.
    pub(crate) fn pod_cgroups(&self) -> BTreeMap<String, String> {
        let top = self.children_of("/");
        let mut groups: Vec<String> =
            top.iter().filter(|it| KubeletCgroup::at(it).is_some()).cloned().collect();
        if groups.is_empty() {
            // The kubelet has a `cgroupRoot`.
            groups = top.iter().flat_map(|path| self.children_of(path)).collect();
        }
        let mut pods = BTreeMap::new();
        while let Some(path) = groups.pop() {
            match KubeletCgroup::at(&path) {
                Some(KubeletCgroup::Pod { uid, .. }) => drop(pods.insert(uid, path)),
                Some(_) => groups.extend(self.children_of(&path)),
                None => {}
            }
        }
        pods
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
