//! Talos renders all of `/etc` from its machine configuration. A second containerd runs its own
//! services.

use super::kubeadm::PLAIN;
use super::{Distribution, Layout};
use crate::root::Root;

pub(super) static TALOS: Distribution =
    Distribution { name: "Talos", os_id: Some("talos"), adapt, ..PLAIN };

fn adapt(_: &Root, layout: &mut Layout) {
    layout.kubelet.configs = vec!["/etc/kubernetes/kubelet.yaml".into()];
    layout.containerd.config = "/etc/cri/containerd.toml".into();
    layout.generated = vec![("/etc/*", "the machine configuration")];
}
