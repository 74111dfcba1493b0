//! `cgward report`: its archive gives the same findings, and holds no credential.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::sysroot::*;

const SECRET: &str = "hunter2";

/// Returns the archive unpacked, after comparing `doctor`'s answers and looking for the secret.
fn unpacked(node: &Sysroot) -> Sysroot {
    let versions = " --containerd-version 2.1.4 --kubelet-version 1.33.2";
    let (copy, scratch) = (Sysroot::empty(), tempfile::tempdir().unwrap());
    let archive = scratch.path().join("a.tar.gz");
    node.run(&format!("report {}{versions}", archive.display())).expect_healthy();
    assert_eq!(fs::metadata(&archive).unwrap().permissions().mode() & 0o777, 0o600);
    let mut tar = Command::new("tar");
    tar.arg("-xzf").arg(&archive).args(["--strip-components", "1", "-C"]).arg(copy.path("/"));
    assert!(tar.status().unwrap().success());

    let doctor = |node: &Sysroot, versions: &str| {
        String::from_utf8(node.output(&format!("doctor --output json{versions}")).stdout).unwrap()
    };
    assert_eq!(doctor(&copy, ""), doctor(node, versions));
    assert_eq!(copy.read("/cgward-report/doctor.json"), doctor(node, versions));
    let found = Command::new("grep").args(["-r", SECRET]).arg(copy.path("/")).output().unwrap();
    assert_eq!((found.status.code(), String::from_utf8_lossy(&found.stdout)), (Some(1), "".into()));
    copy
}

#[test]
fn each_layout_gives_the_same_findings() {
    for layout in ["kubeadm", "kind", "eks", "k3s", "rke2", "k0s", "microk8s"] {
        unpacked(&Sysroot::of(layout));
    }
}

#[test]
fn no_credential_of_containerd_or_the_kubelet_is_in_it() {
    let node = Sysroot::kubeadm();
    let registry = r#"[plugins."io.containerd.grpc.v1.cri".registry"#;
    node.append(CONTAINERD, &format!(
        "# the old one was {SECRET}\n{registry}.configs.\"r.test\".auth]\nusername = '{SECRET}'\npassword = \"\"\"\n{SECRET}==\n\"\"\"\n\
         {registry}.mirrors.\"r.test\"]\nendpoint = ['https://me:{SECRET}@r.test']\n"
    ))
    .append(KUBELET, &format!("podPidsLimit: 9\nstaticPodURLHeader:\n  X-Mine: [{SECRET}]\n"))
    .write("/etc/kubernetes/kubelet.conf", format!("users:\n- user: {{token: {SECRET}}}\n"))
    .write(
        "/etc/systemd/system/kubelet.service.d/proxy.conf",
        format!("[Service]\nEnvironment=\"HTTPS_PROXY=http://me:{SECRET}@proxy\" A={SECRET}\n"),
    );
    let copy = unpacked(&node);
    assert!(copy.read(KUBELET).contains("podPidsLimit: 9"));
    assert!(copy.read(CONTAINERD).contains("username = 'xxxxxxx'"));

    // A file that does not parse.
    unpacked(node.append(CONTAINERD, &format!("other = {SECRET}\n")));
}

#[test]
fn no_token_of_k3s_is_in_it() {
    let node = Sysroot::of("k3s");
    node.write("/etc/rancher/k3s/config.yaml", format!("token: K10a::server:{SECRET}\nkubelet-arg: [pod-max-pids=9]\n"))
        .write("/etc/systemd/system/k3s.service.env", format!("K3S_TOKEN={SECRET}\n"))
        .write(
            "/etc/systemd/system/k3s.service.d/a.conf",
            format!("[Service]\nExecStart=\nExecStart=/usr/local/bin/k3s server \\\n '-t' \\\n '{SECRET}' --datastore-endpoint=mysql://me:{SECRET}@db\n"),
        );
    unpacked(&node).doctor().expect("kubelet-cgroups", "warn", &["podPidsLimit is 9"]);
}

#[test]
fn it_overwrites_nothing() {
    let node = Sysroot::kubeadm();
    let before = node.snapshot();
    for file in [CONTAINERD, "/absent/a.tar.gz"] {
        assert_eq!(
            node.output(&format!("report {}", node.path(file).display())).status.code(),
            Some(64)
        );
    }
    assert_eq!(node.snapshot(), before);
}
