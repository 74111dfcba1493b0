//! Handlers that use cgward's shim, by its path or by its own runtime type.

use std::os::unix::fs::PermissionsExt;

use crate::fix::fix_and_undo;
use crate::sysroot::{CONTAINERD, Sysroot, handler};

const SHIM: &str = "/usr/local/bin/containerd-shim-cgward-v2";
const OPTIONS: &str = "/etc/containerd/cgward.options";

fn by_path(options: &str) -> String {
    handler("cgward", options)
        .replace("runtime_type", &format!("runtime_path = '{SHIM}'\nruntime_type"))
}

fn by_type(options: &str) -> String {
    handler("cgward", options).replace("runc.v2", "cgward.v2")
}

fn with_shim(handler: &str) -> Sysroot {
    let node = Sysroot::kubeadm();
    node.append(CONTAINERD, handler).write(SHIM, "");
    std::fs::set_permissions(node.path(SHIM), PermissionsExt::from_mode(0o755)).unwrap();
    node
}

#[test]
fn it_must_be_imported_and_have_its_shim() {
    let node = Sysroot::kubeadm();
    let ours = by_path("SystemdCgroup = true");
    node.write("/etc/containerd/conf.d/cgward.toml", format!("version = 2\n{ours}"));
    node.doctor().expect("handler-served", "fail", &["nothing imports"]);
    node.append(CONTAINERD, &ours).doctor().expect("handler-served", "fail", &[SHIM]);
    with_shim(&ours).doctor().expect("handler-served", "pass", &["cgward"]);
}

#[test]
fn some_releases_of_containerd_ignore_its_path() {
    let node = with_shim(&by_path("SystemdCgroup = true"));
    let doctor = |version| node.run(&format!("doctor --containerd-version {version}"));
    for version in ["1.6.20", "1.7.0"] {
        doctor(version).expect("handler-served", "fail", &[version, "io.containerd.cgward.v2"]);
        doctor(version).expect("known-bad-versions", "warn", &["runtime_path"]);
    }
    for version in ["1.6.21", "1.7.1", "1.6", "1.7", "2.0.0"] {
        doctor(version).expect_healthy();
    }
    node.replace(CONTAINERD, &by_path("SystemdCgroup = true"), &by_path(""));
    doctor("1.6.20").expect("driver-agreement", "warn", &["outside their pods"]);
    doctor("1.6.21").expect("driver-agreement", "warn", &["the shim corrects it"]);
    Sysroot::kubeadm().run("doctor --containerd-version 1.6.20").expect_healthy();
}

#[test]
fn config_path_replaces_the_other_options() {
    for (text, fixed) in [
        ("# why\nsystemd_cgroup = false # so\n", "# why\nsystemd_cgroup = true # so\n"),
        ("\u{feff}Root = '/r'\r\n", "\u{feff}SystemdCgroup = true\r\nRoot = '/r'\r\n"),
    ] {
        let node = with_shim(&by_type(&format!("ConfigPath = '{OPTIONS}'\nSystemdCgroup = true")));
        node.write(OPTIONS, text).doctor().expect("driver-agreement", "warn", &[OPTIONS]);
        let options = "--containerd-version 1.6.20";
        fix_and_undo(&node, options, || assert_eq!(node.read(OPTIONS), fixed));
    }
}

#[test]
fn a_config_path_that_the_shim_would_refuse_fails() {
    let node = with_shim(&by_type(&format!("ConfigPath = '{OPTIONS}'")));
    node.doctor().expect("handler-served", "fail", &[OPTIONS, "does not exist"]);
    for text in ["\nSystemdCgroup = 'true'", "\nSystemdCgroup = yes"] {
        let before = node.write(OPTIONS, text).snapshot();
        node.doctor().expect("handler-served", "fail", &["cgward.options:2"]);
        node.run("fix --all").expect("driver-agreement", "unknown", &["handler-served"]);
        assert_eq!(node.snapshot(), before);
    }
}

#[test]
fn containerd_1_6_passes_our_type_no_other_option() {
    let node = with_shim(&by_type("systemd_cgroup = true"));
    node.run("doctor --containerd-version 1.7").expect_healthy();
    let report = node.run("doctor --containerd-version 1.6");
    report.expect("handler-served", "fail", &["config.toml:12", "ConfigPath"]);
}
