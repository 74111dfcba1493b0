//! MicroK8s keeps each daemon's flags in a file, and renders containerd's from a template.

use std::path::Path;

use super::kubeadm::{PLAIN, bundled_kubelet};
use super::{ContainerdLayout, Distribution, Extension, Layout, Syntax, no_extension, snap};
use crate::root::Root;

const ARGS: &str = "/var/snap/microk8s/current/args";

pub(super) static MICROK8S: Distribution = Distribution {
    name: "MicroK8s",
    markers: &[ARGS],
    daemon_keyword: Some("microk8s"),
    adapt,
    ..PLAIN
};

fn adapt(root: &Root, layout: &mut Layout) {
    layout.kubelet = bundled_kubelet(&["snap.microk8s.daemon-kubelite.service"]);
    layout.kubelet.extra = snap::flags(root, "microk8s", &Path::new(ARGS).join("kubelet"));
    layout.containerd = ContainerdLayout::bundled(
        &["snap.microk8s.daemon-containerd.service"],
        Path::new(ARGS).join("containerd.toml"),
        "/var/snap/microk8s/common/run/containerd.sock",
        "/var/snap/microk8s/common/run/containerd",
    );
    // The directory above `args` is named after the snap's revision.
    layout.generated =
        vec![("*/microk8s/*/args/containerd.toml", "containerd-template.toml beside it")];
    layout.extension = |root, request| {
        let path = request.node.containerd.config_path.with_file_name("containerd-template.toml");
        match root.exists(&path) {
            true => Ok(Extension::new(path, Syntax::Toml, "")),
            false => no_extension(root, request),
        }
    };
}
