//! Nodes with a real kubelet, which runs one static pod.

use super::{CONTAINERD, IMAGE, Node, SYSTEM, V2};
use crate::cache;

pub const WAIT_FOR_POD: &str = include_str!("../../guest/tools/wait-for-static-pod.sh");
const STANDALONE: &str = include_str!("../../guest/setup/kubelet.sh");

pub const KUBELET: Node = Node {
    name: "kubelet",
    about: "as v2, with kubelet 1.34 in kubeadm's layout and no API server",
    programs: &[cache::CONTAINERD_2, cache::KUBELET],
    configure: &[SYSTEM, CONTAINERD, STANDALONE],
    prepare: &[IMAGE, "systemctl enable --now kubelet", WAIT_FOR_POD],
    ..V2
};

pub const NEWEST_KUBELET: Node = Node {
    name: "kubelet-1.37",
    about: "as kubelet, with kubelet 1.37 and containerd 2.3",
    programs: &[cache::CONTAINERD_2, super::cluster::NEWEST_KUBELET],
    configure: &[SYSTEM, CONTAINERD, "lab-use-containerd-2", STANDALONE],
    ..KUBELET
};
