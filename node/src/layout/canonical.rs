//! Canonical Kubernetes, the snap `k8s`, keeps each daemon's flags in a file.

use std::path::Path;

use super::kubeadm::{PLAIN, bundled_kubelet};
use super::{Distribution, Layout, snap};
use crate::launch::Launch;
use crate::root::Root;

const ARGS: &str = "/var/snap/k8s/common/args";

pub(super) static CANONICAL: Distribution = Distribution {
    name: "Canonical Kubernetes",
    markers: &[ARGS],
    daemon_keyword: Some("snap.k8s."),
    adapt,
    ..PLAIN
};

fn adapt(root: &Root, layout: &mut Layout) {
    let flags_of = |daemon: &str| snap::flags(root, "k8s", &Path::new(ARGS).join(daemon));
    layout.kubelet = bundled_kubelet(&["snap.k8s.kubelet.service"]);
    layout.kubelet.extra = flags_of("kubelet");
    // Its containerd has the usual paths, unless another base directory was chosen at bootstrap.
    let arguments = flags_of("containerd").unwrap_or_default().words;
    let (flags, home) = (Launch { arguments, ..Launch::default() }, &mut layout.containerd);
    (home.units, home.is_bundled) = (vec!["snap.k8s.containerd.service".into()], true);
    for (name, path) in
        [("config", &mut home.config), ("address", &mut home.socket), ("state", &mut home.state)]
    {
        if let Some(given) = flags.path(&[name]) {
            *path = given;
        }
    }
}
