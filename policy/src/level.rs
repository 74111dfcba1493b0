//! The levels of a node's cgroup tree, and how the kubelet names its cgroups.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where crun puts a container's process and its limits, below the scope.
pub const CRUN_SUBGROUP: &str = "/container";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Container,
    Pod,
    Qos,
    /// `kubepods`, or any other cgroup above a container.
    Node,
    /// A cgroup in which the kubelet enforces `kubeReserved` or `systemReserved`.
    Reserved,
}

impl Level {
    /// The levels whose limits apply to a container.
    pub const AROUND_A_CONTAINER: [Self; 4] = [Self::Container, Self::Pod, Self::Qos, Self::Node];

    /// The level of the cgroup at `path`, which is a container's own, or above or below that.
    pub fn of(path: &str, container: &str) -> Self {
        let scope = container.strip_suffix(CRUN_SUBGROUP).filter(|it| it.ends_with(".scope"));
        if lies_in(path, scope.unwrap_or(container)) { Self::Container } else { Self::above(path) }
    }

    /// The level of a cgroup that is no container's own.
    pub fn above(path: &str) -> Self {
        match KubeletCgroup::at(path) {
            Some(KubeletCgroup::Pod { .. }) => Self::Pod,
            Some(KubeletCgroup::Qos(_)) => Self::Qos,
            Some(KubeletCgroup::Kubepods) | None => Self::Node,
        }
    }

    /// For a sentence such as "the pod's limit".
    pub fn owner(self) -> &'static str {
        match self {
            Self::Container => "the container's",
            Self::Pod => "the pod's",
            Self::Qos => "the QoS class's",
            Self::Node => "the node's",
            Self::Reserved => "the reserved cgroup's",
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Container => "container",
            Self::Pod => "pod",
            Self::Qos => "qos",
            Self::Node => "node",
            Self::Reserved => "reserved",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QosClass {
    Guaranteed,
    Burstable,
    BestEffort,
}

impl fmt::Display for QosClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Guaranteed => "Guaranteed",
            Self::Burstable => "Burstable",
            Self::BestEffort => "BestEffort",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KubeletCgroup {
    Kubepods,
    /// Guaranteed pods have no such cgroup: they are directly below `kubepods`.
    Qos(QosClass),
    Pod {
        class: QosClass,
        uid: String,
    },
}

impl KubeletCgroup {
    /// What the kubelet keeps at this path, under either driver and any `cgroupRoot`.
    pub fn at(path: &str) -> Option<Self> {
        // A slice's name repeats the names of the slices above it.
        let names: Vec<&str> = match path.rsplit('/').next()?.strip_suffix(".slice") {
            Some(stem) => stem.split('-').collect(),
            None => path.split('/').collect(),
        };
        let class = |name: &str| match name {
            "burstable" => Some(QosClass::Burstable),
            "besteffort" => Some(QosClass::BestEffort),
            _ => None,
        };
        let pod = |class, name: &str| {
            let uid =
                name.strip_prefix("pod").filter(|uid| !uid.is_empty() && !uid.contains('.'))?;
            Some(Self::Pod { class, uid: uid.replace('_', "-") })
        };
        match names[..] {
            [.., "kubepods"] => Some(Self::Kubepods),
            [.., "kubepods", name] => {
                class(name).map(Self::Qos).or_else(|| pod(QosClass::Guaranteed, name))
            }
            [.., "kubepods", qos, name] => pod(class(qos)?, name),
            _ => None,
        }
    }
}

/// The path itself, then each one above it, without the root.
pub fn lineage(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| Some(path.rsplit_once('/')?.0))
        .filter(|path| path.len() > 1)
}

/// The uid of the pod that a cgroup belongs to.
pub fn pod_uid_of(path: &str) -> Option<String> {
    lineage(path).find_map(|path| match KubeletCgroup::at(path)? {
        KubeletCgroup::Pod { uid, .. } => Some(uid),
        _ => None,
    })
}

/// Whether `path` is `cgroup` or lies below it. It may have an extra prefix, as the paths in the
/// kernel's log have when the node is itself a container.
pub fn lies_in(path: &str, cgroup: &str) -> bool {
    let ends_a_name = |end: usize| matches!(path.as_bytes().get(end), None | Some(b'/'));
    !cgroup.is_empty() && path.match_indices(cgroup).any(|(at, _)| ends_a_name(at + cgroup.len()))
}

#[cfg(test)]
mod tests {
    use super::QosClass::*;
    use super::*;

    #[test]
    fn the_kubelets_cgroups_are_known_under_both_drivers_and_any_root() {
        let pod = |class| Some(KubeletCgroup::Pod { class, uid: "1-a".into() });
        for (path, expected) in [
            ("/kubepods", Some(KubeletCgroup::Kubepods)),
            ("/kubelet.slice/kubelet-kubepods.slice", Some(KubeletCgroup::Kubepods)),
            ("/root/kubepods/besteffort", Some(KubeletCgroup::Qos(BestEffort))),
            ("/kubepods.slice/kubepods-burstable.slice", Some(KubeletCgroup::Qos(Burstable))),
            ("/kubepods/pod1-a", pod(Guaranteed)),
            ("/kubepods/burstable/pod1-a", pod(Burstable)),
            ("/kubepods.slice/kubepods-pod1_a.slice", pod(Guaranteed)),
            ("/k.slice/k-kubepods.slice/x/k-kubepods-besteffort-pod1_a.slice", pod(BestEffort)),
            ("/kubepods/pod1-a/podman", None),
            ("/kubepods/podruntime.service", None),
            ("/system.slice/kubepods-pod1.slice:cri-containerd:a", None),
            ("/podruntime.slice", None),
            ("/", None),
        ] {
            assert_eq!(KubeletCgroup::at(path), expected, "{path}");
        }
    }

    #[test]
    fn cruns_scope_and_a_child_cgroup_count_as_the_container() {
        let pod = "/kubepods.slice/kubepods-pod1.slice";
        let own = format!("{pod}/a.scope/container");
        for (path, level) in [
            (format!("/outer{own}/child"), Level::Container),
            (format!("{pod}/a.scope"), Level::Container),
            (format!("/outer{pod}"), Level::Pod),
            ("/kubepods.slice".to_owned(), Level::Node),
        ] {
            assert_eq!(Level::of(&path, &own), level, "{path}");
        }
        assert_eq!(pod_uid_of(&own).as_deref(), Some("1"));
        assert!(!lies_in("/pod/ab", "/pod/a"));
    }
}
