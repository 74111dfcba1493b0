//! A Kubernetes cluster of one node, with its control plane.

use super::{CONTAINERD, IMAGE, Node, SYSTEM, V2};
use crate::cache::{self, Recipe};

const fn part(name: &'static str) -> Recipe {
    Recipe { optional_tool: Some("micromamba"), ..Recipe::new(name, &["recipes/cluster.sh"]) }
}

const fn newest(name: &'static str) -> Recipe {
    Recipe::new(name, &["recipes/kubernetes-from-source.sh"]).of("v1.37.2")
}

pub const NEWEST_KUBELET: Recipe = newest("kubelet");
pub const KEYS: Recipe = Recipe::new("keys", &["recipes/cluster.sh"]);
pub const HELM: Recipe = part("helm");

const KUBELET: &str = include_str!("../../guest/setup/kubelet.sh");
const CONTROL_PLANE: &str = include_str!("../../guest/setup/cluster.sh");

pub const CLUSTER: Node = Node {
    name: "cluster",
    about: "Kubernetes 1.37 with its control plane, on containerd 2.4 and runc 1.5 (Debian 13)",
    programs: &[
        NEWEST_KUBELET,
        newest("control-plane"),
        KEYS,
        cache::CONTAINERD_2_4,
        cache::RUNC_1_5,
    ],
    configure: &[
        SYSTEM,
        CONTAINERD,
        "ln -f /lab/containerd-2.4/* /usr/bin/; ln -f /lab/runc-1.5/runc /usr/sbin/runc",
        KUBELET,
        CONTROL_PLANE,
    ],
    ..CLUSTER_1_34
};

pub const CLUSTER_1_34: Node = Node {
    name: "cluster-1.34",
    about: "as v2, with Kubernetes 1.34: etcd, API server, scheduler, controllers and kubelet",
    programs: &[cache::KUBELET, part("control-plane"), KEYS],
    configure: &[SYSTEM, CONTAINERD, KUBELET, CONTROL_PLANE],
    prepare: &[
        IMAGE,
        include_str!("../../guest/setup/cluster-start.sh"),
        include_str!("../../guest/tools/wait-for-cluster.sh"),
    ],
    // The chart must bring the programs. The image is made from these.
    after_install: "mkdir -p /lab/product; mv /usr/local/bin/*cgward* /lab/product/",
    ..V2
};

impl Node {
    /// Only a cluster has one. It includes kubectl.
    pub fn control_plane(&self) -> Option<&Recipe> {
        self.programs.iter().find(|recipe| recipe.name == "control-plane")
    }
}
