//! Bad input is named, with a remedy, and nothing is written.

use crate::sysroot::{CONTAINERD, Sysroot};
use crate::{CRI, JOURNAL};

#[test]
fn bad_arguments_are_misuse() {
    let node = Sysroot::of("microk8s");
    for name in ["", "Upper", "a.b", "../x", "a\"]", "a-", &"x".repeat(64)] {
        node.refuses(&format!("install --handler={name}"), 64, &["RuntimeClass"]);
    }
    node.refuses("install --from-handler gpu", 64, &["no handler \"gpu\"", "one of: runc"]);
    node.refuses("install --from-handler kata", 64, &["containerd-shim-kata-v2"]);
    node.refuses("install --shim /bin/sh", 64, &["/bin/sh", "containerd-shim-cgward-v2"]);
    node.refuses("install --restart", 64, &["--sysroot"]);
    node.refuses("uninstall --restart", 64, &["--sysroot"]);
}

#[test]
fn a_name_that_is_taken_is_refused() {
    Sysroot::kubeadm().refuses("install --handler runc", 1, &["\"runc\" exists", "--handler"]);
}

#[test]
fn a_configuration_that_cannot_serve_pods_is_refused() {
    let node = Sysroot::kubeadm();
    node.write(CONTAINERD, "version = 2\n[broken\n").refuses("install", 1, &["config.toml:2"]);
    node.write(CONTAINERD, b"# \xff\n").refuses("install", 1, &["UTF-8"]);
    node.write(CONTAINERD, "disabled_plugins = ['cri']\n");
    node.refuses("install", 1, &["config.toml:1", "disabled_plugins"]);
    node.write(CONTAINERD, "#".repeat(2 << 20)).refuses("install", 2, &["limit"]);
}

#[test]
fn a_file_whose_meaning_depends_on_containerds_version_needs_that_version() {
    let node = Sysroot::kubeadm();
    node.replace(CONTAINERD, "version = 2", "");
    node.refuses("install", 1, &["config.toml:4", "--containerd-version"]);
    node.refuses("install --containerd-version 2.1", 1, &["`version = 2`"]);
    node.ok("install --containerd-version 2.3");
    assert_eq!(node.handlers("2.3"), "cgward=systemd *runc=systemd");
}

#[test]
fn a_broken_file_of_our_own_is_not_overwritten() {
    let node = Sysroot::kubeadm();
    node.write("/etc/cgward/config.toml", "mod = 1\n");
    node.refuses("install --audit", 1, &["/etc/cgward/config.toml:1"]);
    node.write(JOURNAL, r#"{"version": 9}"#);
    node.refuses("install", 2, &["version 9"]);
    node.refuses("uninstall", 2, &["version 9"]);
}

#[test]
fn a_generated_file_is_never_the_way_out() {
    let rendered = "/var/lib/rancher/rke2/agent/etc/containerd/config.toml";
    let node = Sysroot::of("rke2");
    // A template cannot open a table that the base template has opened.
    node.append(rendered, &format!("[{CRI}.containerd]\nsnapshotter = 'overlayfs'\n"));
    node.refuses("install --set-as-default", 1, &["config.toml.tmpl", "--set-as-default"]);
    std::fs::remove_file(node.path(rendered)).unwrap();
    node.refuses("install", 1, &["until RKE2 has started"]);
    Sysroot::of("eks").write("/etc/eks/bootstrap.sh", "").refuses(
        "install",
        1,
        &["EKS overwrites"],
    );
}

#[test]
fn an_edited_part_of_a_template_is_left_to_the_operator() {
    let template = "/var/lib/rancher/rke2/agent/etc/containerd/config.toml.tmpl";
    let node = Sysroot::of("rke2");
    node.ok("install");
    node.replace(template, "true", "{{ .SystemdCgroup }}");
    node.refuses("uninstall", 1, &[template, "by hand"]);
    node.write(template, "{{ template \"base\" . }}\n").ok("uninstall");
    assert!(!node.path(JOURNAL).exists());
}
