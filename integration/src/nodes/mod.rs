//! The kinds of node that the guest can be.

mod docker;
mod unusual;
mod versions;

pub mod cluster;
pub mod kubelet;

use anyhow::{Context, Result};

pub use self::versions::BENCH;
use crate::cache::{self, Recipe};

pub static ALL: &[&Node] = &[
    &V2, // one per line
    &V1,
    &V2_252,
    &CONTAINERD_2,
    &versions::CONTAINERD_2_0,
    &versions::CONTAINERD_2_0_ON_V1,
    &versions::CONTAINERD_2_4,
    &versions::SYSTEMD_247,
    &versions::FORKY,
    &BENCH,
    &docker::DOCKER,
    &kubelet::KUBELET,
    &kubelet::NEWEST_KUBELET,
    &cluster::CLUSTER,
    &cluster::CLUSTER_1_34,
    &unusual::NO_SYSTEMD,
    &unusual::NESTED,
    &unusual::ROOTLESS,
];

/// Where the rules are tried through NRI: containerd 1.7, 2.0 and 2.4, and cgroup v1.
pub const PLUGIN_NODES: &[&str] = &["v2", "containerd-2.0", "containerd-2.4", "v1-2.0"];
pub const PLUGIN_NODES_V2: &[&str] = PLUGIN_NODES.split_at(3).0;

/// A change to any field but `about` and `after_install` costs one boot, never a download.
pub struct Node {
    pub name: &'static str,
    pub about: &'static str,
    pub suite: Recipe,
    pub cgroup_v2: bool,
    pub has_systemd: bool,
    pub kernel_arguments: &'static str,
    /// Whether its two emulated CPUs share one thread of the host, which leaves a core for the lab.
    pub one_host_thread: bool,
    /// Placed under `/lab/NAME`, beside crictl and runc 1.4, which every node has.
    pub programs: &'static [Recipe],
    /// Scripts that run once, before init starts.
    pub configure: &'static [&'static str],
    /// Scripts that run once containerd is up, before the node is saved.
    pub prepare: &'static [&'static str],
    /// A script that runs whenever cgward's programs have been copied in.
    pub after_install: &'static str,
}

pub const SYSTEM: &str = include_str!("../../guest/setup/system.sh");
pub const CONTAINERD: &str = include_str!("../../guest/setup/containerd.sh");
pub const IMAGE: &str = include_str!("../../guest/setup/image.sh");

pub const V2: Node = Node {
    name: "v2",
    about: "cgroup v2, systemd 257, containerd 1.7 (Debian 13)",
    suite: cache::TRIXIE,
    cgroup_v2: true,
    has_systemd: true,
    kernel_arguments: "",
    one_host_thread: false,
    programs: &[cache::CONTAINERD_2],
    configure: &[SYSTEM, CONTAINERD],
    prepare: &[IMAGE],
    after_install: "",
};

pub const V2_252: Node = Node {
    name: "v2-252",
    about: "cgroup v2, systemd 252, containerd 1.6 (Debian 12)",
    suite: cache::BOOKWORM,
    programs: &[],
    ..V2
};

pub const V1: Node = Node {
    name: "v1",
    about: "cgroup v1, systemd 252, containerd 1.6 (Debian 12)",
    cgroup_v2: false,
    kernel_arguments: "systemd.unified_cgroup_hierarchy=0",
    ..V2_252
};

pub const CONTAINERD_2: Node = Node {
    name: "containerd-2",
    about: "cgroup v2, systemd 257, containerd 2.3 (Debian 13)",
    configure: &[SYSTEM, CONTAINERD, "lab-use-containerd-2"],
    // containerd 2 asks each handler's shim for its features when it starts.
    after_install: concat!(
        "systemctl restart containerd\n",
        include_str!("../../guest/tools/wait-for-boot.sh")
    ),
    ..V2
};

pub fn named(name: &str) -> Result<&'static Node> {
    ALL.iter().copied().find(|node| node.name == name).with_context(|| {
        let names: Vec<_> = ALL.iter().map(|node| node.name).collect();
        format!("there is no node {name:?}; the nodes are {}", names.join(", "))
    })
}
