//! GKE, and Container-Optimized OS elsewhere. `/etc` is reset at each boot.

use super::kubeadm::PLAIN;
use super::{Distribution, Layout, Obstacle};
use crate::root::Root;

pub(super) static GKE: Distribution = Distribution {
    name: "GKE",
    markers: &["/home/kubernetes/kubelet-config.yaml", "/home/kubernetes/bin/kubelet"],
    os_id: Some("cos"),
    adapt,
    ..PLAIN
};

fn adapt(_: &Root, layout: &mut Layout) {
    layout.kubelet.configs.insert(0, "/home/kubernetes/kubelet-config.yaml".into());
    layout.install_risks = |_, _, _| {
        vec![Obstacle::new(
            "this node resets containerd's files at each boot, and the handler is then lost",
            "install with the Helm chart, which adds it again after a reboot",
        )]
    };
}
