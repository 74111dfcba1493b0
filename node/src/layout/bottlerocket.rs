//! Bottlerocket renders all of `/etc` from its settings. A second containerd runs its host
//! containers.

use super::kubeadm::PLAIN;
use super::{Distribution, Layout};
use crate::root::Root;

pub(super) static BOTTLEROCKET: Distribution =
    Distribution { name: "Bottlerocket", os_id: Some("bottlerocket"), adapt, ..PLAIN };

fn adapt(_: &Root, layout: &mut Layout) {
    layout.kubelet.configs = vec!["/etc/kubernetes/kubelet/config".into()];
    layout.generated = vec![
        ("/etc/containerd/*", "a Bottlerocket variant of your own"),
        ("/etc/kubernetes/*", "settings.kubernetes"),
    ];
}
