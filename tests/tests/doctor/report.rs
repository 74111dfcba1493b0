//! `cgward report`: its archive gives the same findings, and holds no secret.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use serde_json::Value;

use crate::sysroot::*;

const SECRET: &str = "hunter2";
const VERSIONS: &str = "--containerd-version 2.2.1 --kubelet-version 1.33.2";
const REGISTRY: &str = r#"plugins."io.containerd.grpc.v1.cri".registry"#;

/// Returns the archive unpacked, and what `report` said.
fn written(node: &Sysroot) -> (Sysroot, Report) {
    let (copy, scratch) = (Sysroot::empty(), tempfile::tempdir().unwrap());
    let archive = scratch.path().join("a.tar.gz");
    let said = node.run(&format!("report {} {VERSIONS}", archive.display()));
    assert_eq!(fs::metadata(&archive).unwrap().permissions().mode() & 0o777, 0o600);
    let mut tar = Command::new("tar");
    tar.arg("-xzf").arg(&archive).args(["--strip-components", "1", "-C"]).arg(copy.path("/"));
    assert!(tar.status().unwrap().success());
    (copy, said)
}

/// Returns the archive unpacked, after comparing `doctor`'s answers, and looking for the secret in
/// every name, link and file.
#[track_caller]
fn unpacked(node: &Sysroot, secret: &str) -> Sysroot {
    let (copy, said) = written(node);
    said.expect_healthy();
    let original = node.run(&format!("doctor {VERSIONS}"));
    assert_eq!(copy.doctor().complaints(), original.complaints());
    assert_eq!(Report { json: stored(&copy), code: 0 }.complaints(), original.complaints());
    let entries = copy.snapshot().into_iter().map(|entry| format!("{entry:?}"));
    let revealing: Vec<_> = entries.filter(|entry| entry.contains(secret)).collect();
    assert!(revealing.is_empty(), "{revealing:#?}");
    copy
}

fn stored(copy: &Sysroot) -> Value {
    serde_json::from_str(&copy.read("/cgward-report/doctor.json")).unwrap()
}

#[test]
fn each_layout_gives_the_same_findings_word_for_word() {
    for layout in ["kubeadm", "kind", "eks", "k3s", "rke2", "k0s", "microk8s"] {
        let node = Sysroot::of(layout);
        let (copy, original) =
            (unpacked(&node, "fixture"), node.run(&format!("doctor {VERSIONS}")));
        assert_eq!(copy.doctor().json, original.json, "{layout}");
        assert_eq!(stored(&copy), original.json, "{layout}");
    }
}

#[test]
fn a_secret_is_not_in_it_wherever_it_is_written() {
    let unit = "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf";
    for (path, text) in [
        // A unit's continued line, which a finding then quotes.
        (unit, "ExecStart=\nExecStart=/usr/bin/kubelet --v=2 \\\n  @=1\n"),
        // An item of a list.
        (CONTAINERD, "[proxy_plugins.a]\nargs = [\n[\"x\"],\n\"@=1\",\n]\n"),
        (KUBELET, "staticPodURLHeader:\n  X-Mine:\n  - @: x\n"),
        // The first word of a comment.
        (KUBELET, "# @: the old token\n"),
        // A wrapped value.
        (CONTAINERD, "[R.configs.a.auth]\npassword = \"\"\"\nabc\n@=x\n\"\"\"\n"),
        // A mirror's name.
        (CONTAINERD, "[R.mirrors.\"r.test/@\"]\nendpoint = ['https://r.test']\n"),
        // A plain value.
        (CONTAINERD, "[R.configs.a.auth]\npassword = '@'\n"),
        // The value of a key that is on the allow-list, and files that do not parse.
        (KUBELET, "cgroupRoot: /@\ncpuManagerPolicy: @\n"),
        (CONTAINERD, "other = @\n"),
        (KUBELET, "a: *@\n"),
    ] {
        let node = Sysroot::kubeadm();
        node.append(path, &text.replace('@', SECRET).replace("[R", &format!("[{REGISTRY}")));
        unpacked(&node, SECRET);
    }
}

#[test]
fn no_name_of_a_file_a_link_or_a_handler_is_in_it() {
    let node = Sysroot::of("every-format");
    fs::rename(node.path("/etc/containerd"), node.path("/etc/acme/runtime")).unwrap();
    symlink("acme/runtime", node.path("/etc/containerd")).unwrap();
    let copy = unpacked(&node, "acme");
    let report = copy.doctor();
    report.expect("shutdown-delay", "fail", &["wants 60s", "allows 10s"]);
    for words in ["podPidsLimit is 9", "kubelet.service:9: the kubelet exits on --cgroup-drivr"] {
        assert!(
            report.json.to_string().contains(words) && stored(&copy).to_string().contains(words)
        );
    }
}

#[test]
fn no_token_of_k3s_is_in_it() {
    let node = Sysroot::of("k3s");
    node.write("/etc/rancher/k3s/config.yaml", format!("token: K10a::server:{SECRET}\nkubelet-arg: [pod-max-pids=9]\n"))
        .write("/etc/systemd/system/k3s.service.env", format!("K3S_TOKEN={SECRET}\n"))
        .write(
            "/etc/systemd/system/k3s.service.d/a.conf",
            format!("[Service]\nEnvironmentFile=/etc/systemd/system/%n.env\nExecStart=\nExecStart=/usr/local/bin/k3s server \\\n '-t' \\\n '{SECRET}' --datastore-endpoint=mysql://me:{SECRET}@db\n"),
        );
    unpacked(&node, SECRET).doctor().expect("kubelet-cgroups", "warn", &["podPidsLimit is 9"]);
}

#[test]
fn a_value_off_the_allow_list_is_left_out_even_if_it_is_a_number_or_a_common_word() {
    for secret in ["73914628", "remedy-pod"] {
        let node = Sysroot::kubeadm();
        node.append(CONTAINERD, &format!("[{REGISTRY}.configs.a.auth]\nroot = '{secret}'\n"))
            .append(KUBELET, &format!("providerID: {secret}\n"))
            .write(
                "/etc/default/kubelet",
                format!("A={secret}\nKUBELET_EXTRA_ARGS=--node-ip {secret}"),
            );
        unpacked(&node, secret);
    }
}

#[test]
fn a_file_that_is_no_text_or_too_large_gives_the_same_findings() {
    let utf16 = |text: String| -> Vec<u8> {
        format!("\u{feff}{text}# {SECRET}\n").encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    for path in [CONTAINERD, KUBELET] {
        let text = Sysroot::kubeadm().read(path);
        let large = format!("# {SECRET}\n").repeat(1 << 17).into();
        for bytes in [utf16(text.clone()), [text.as_bytes(), b"\xe9"].concat(), large] {
            unpacked(Sysroot::kubeadm().write(path, bytes), SECRET);
        }
    }
}

#[test]
fn other_line_endings_and_quotes_around_variables_give_the_same_findings() {
    for (path, from, to) in [
        ("/etc/default/kubelet", "\n", "\r"),
        ("/etc/systemd/system/kubelet.service.d/acme.cfg", "A=", "acme=1 A="),
    ] {
        unpacked(Sysroot::of("every-format").replace(path, from, to), "acme");
    }
}

#[test]
fn it_says_so_if_a_finding_depends_on_a_part_of_a_hidden_word() {
    let node = Sysroot::kubeadm();
    node.replace(CONTAINERD, "version = 2\n", "version = 2\nimports = ['conf.d/hun*.toml']\n")
        .write(&format!("/etc/containerd/conf.d/{SECRET}.toml"), handler("a", ""));
    written(&node).1.expect("report", "warn", &["containerd-config", "go by its doctor.json"]);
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
