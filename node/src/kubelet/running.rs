//! The kubelet that runs on this machine, and the state that it keeps in its root directory.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use cgward_host::files::read_limited;
use cgward_policy::pod_limits::Allocation;
use cgward_policy::quantity;
use serde::Deserialize;

use super::{Kubelet, NodeAllocatable, Settings};
use crate::process::Process;
use crate::root::Root;

const MAX_STATE_BYTES: usize = 16 << 20;

/// By pod uid.
pub type Allocations = BTreeMap<String, PodAllocation>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodAllocation {
    pub pod_level: Allocation,
    /// By name.
    pub containers: BTreeMap<String, Allocation>,
}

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

    /// Empty before Kubernetes 1.33, or if a later release has changed this private format.
    pub fn allocations(&self) -> Allocations {
        let bytes = read_limited(&self.allocations_file(), MAX_STATE_BYTES);
        bytes.ok().and_then(|bytes| parse_allocations(&bytes)).unwrap_or_default()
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

/// The file is JSON whose `data` is JSON again.
pub fn parse_allocations(bytes: &[u8]) -> Option<Allocations> {
    #[derive(Deserialize)]
    struct Checkpoint {
        data: String,
    }
    #[derive(Deserialize)]
    struct State {
        entries: BTreeMap<String, PodState>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct PodState {
        container_resources: BTreeMap<String, Resources>,
        pod_level_resources: Option<Resources>,
    }
    #[derive(Default, Deserialize)]
    struct Resources {
        #[serde(default)]
        limits: BTreeMap<String, String>,
    }
    let checkpoint: Checkpoint = serde_json::from_slice(bytes).ok()?;
    let state: State = serde_json::from_str(&checkpoint.data).ok()?;
    let of_pod = |pod: PodState| {
        let containers = pod.container_resources.into_iter();
        Some(PodAllocation {
            pod_level: allocation(&pod.pod_level_resources.unwrap_or_default().limits)?,
            containers: containers
                .map(|(name, it)| Some((name, allocation(&it.limits)?)))
                .collect::<Option<_>>()?,
        })
    };
    Some(state.entries.into_iter().filter_map(|(uid, pod)| Some((uid, of_pod(pod)?))).collect())
}

fn allocation(limits: &BTreeMap<String, String>) -> Option<Allocation> {
    let mut allocation = Allocation::default();
    // A limit of zero is none.
    let nonzero = |amount: u64| Some(amount).filter(|&amount| amount > 0);
    for (name, text) in limits {
        match (name.as_str(), name.strip_prefix("hugepages-")) {
            ("cpu", _) => allocation.millicores = nonzero(quantity::parse_milli(text)?),
            ("memory", _) => allocation.memory = nonzero(quantity::parse(text)?),
            (_, Some(size)) => {
                let size = quantity::huge_page_size(quantity::parse(size)?);
                allocation.huge_pages.insert(size, quantity::parse(text)?);
            }
            _ => {}
        }
    }
    Some(allocation)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_with_a_limit_that_is_not_understood_is_left_out() {
        let pod = |limits| json!({"ContainerResources": {"app": {"limits": limits}, "bare": {}}});
        let good =
            pod(json!({"cpu": "117m", "memory": "64Mi", "hugepages-2Mi": "8Mi", "a.b/gpu": "1"}));
        let data = json!({"entries": {"good": good, "odd": pod(json!({"cpu": "fast"}))}});
        let file = json!({"data": data.to_string(), "checksum": 1}).to_string();
        let huge_pages = [("2MB".to_owned(), 8 << 20)].into();
        let app = Allocation { memory: Some(64 << 20), millicores: Some(117), huge_pages };
        let containers = [("app".to_owned(), app), ("bare".to_owned(), Allocation::default())];
        let good = PodAllocation { containers: containers.into(), ..PodAllocation::default() };
        assert_eq!(parse_allocations(file.as_bytes()), Some([("good".into(), good)].into()));
        assert_eq!(parse_allocations(br#"{"data": "{\"v2\": []}"}"#), None);
    }

    #[test]
    fn pod_level_limits_are_read_where_there_are_any() {
        let pod = |own| json!({"ContainerResources": {"app": {}}, "PodLevelResources": own});
        let limited = pod(json!({"limits": {"memory": "1Gi"}, "requests": {"cpu": "1"}}));
        let data = json!({"entries": {"limited": limited, "plain": pod(json!(null))}});
        let pods =
            parse_allocations(json!({"data": data.to_string()}).to_string().as_bytes()).unwrap();
        let one_gibibyte = Allocation { memory: Some(1 << 30), ..Allocation::default() };
        assert_eq!(pods["limited"].pod_level, one_gibibyte);
        assert_eq!(pods["plain"].pod_level, Allocation::default());
    }
}
