//! The kubelet that runs on this machine, and the state that it keeps in its root directory.

use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use cgward_host::files::read_limited;

use super::{Allocations, Kubelet, NodeAllocatable, Settings};
use crate::process::Process;
use crate::root::Root;

const MAX_STATE_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub struct RunningKubelet {
    pub pid: i32,
    pub started: SystemTime,
    /// `None` unless they are surely the ones that it runs with: a file may have been edited since,
    /// and a program with a built-in kubelet adds settings of its own.
    pub settings: Option<Settings>,
    directory: PathBuf,
}

impl RunningKubelet {
    pub(crate) fn of(kubelet: Kubelet, process: &Process) -> Self {
        let root = Root::live();
        let is_current = |settings: &Settings| {
            process.name() == "kubelet"
                && !settings.files.iter().any(|file| process.predates(&root, file))
        };
        Self {
            pid: process.pid,
            started: process.started,
            directory: kubelet.directory,
            settings: kubelet.settings.ok().filter(is_current),
        }
    }

    pub fn node_allocatable(&self) -> Option<&NodeAllocatable> {
        self.settings.as_ref()?.node_allocatable.as_ref()
    }

    /// Empty before Kubernetes 1.33, which has no such file.
    pub fn allocations(&self) -> Allocations {
        match read_limited(&self.allocations_file(), MAX_STATE_BYTES) {
            Ok(bytes) => Allocations::parse(&bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Allocations::default(),
            Err(error) => Allocations::unread(error.to_string()),
        }
    }

    /// It replaces this file before it resizes anything.
    pub fn allocations_file(&self) -> PathBuf {
        self.directory.join("allocated_pods_state")
    }

    /// The name of every container that it has started in a pod, even of one that has been removed.
    pub fn started_containers(&self, uid: &str) -> Option<Vec<String>> {
        let entries = fs::read_dir(self.pod_directory(uid)?.join("containers")).ok()?;
        entries.map(|entry| entry.ok()?.file_name().into_string().ok()).collect()
    }

    /// Whether it is known to have removed a pod's volumes, after which it removes the pod's cgroup.
    pub fn has_cleaned_up(&self, uid: &str) -> bool {
        let is_gone = |directory: PathBuf| directory.try_exists().is_ok_and(|exists| !exists);
        self.directory.join("pods").is_dir() && self.pod_directory(uid).is_some_and(is_gone)
    }

    fn pod_directory(&self, uid: &str) -> Option<PathBuf> {
        let is_one_name =
            matches!(Path::new(uid).components().collect::<Vec<_>>()[..], [Component::Normal(_)]);
        is_one_name.then(|| self.directory.join("pods").join(uid))
    }
}
