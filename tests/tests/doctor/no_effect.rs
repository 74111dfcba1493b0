//! Settings that have no effect. The remedy removes the cause, and `fix` does not cover it up.

use crate::sysroot::{CONTAINERD, KUBELET, KUBELET_HEAD, Sysroot, handler};

const DEFAULTS: &str = "/etc/default/kubelet";
const CRI: &str = "plugins.'io.containerd.grpc.v1.cri'";

#[track_caller]
fn is_left_to_the_operator(node: &Sysroot, options: &str, remedy: &str) {
    let before = node.snapshot();
    let report = node.run(&format!("fix --all {options}"));
    let findings = report.json["findings"].as_array().unwrap();
    assert!(
        !findings.is_empty() && findings.iter().all(|it| it.to_string().contains(remedy)),
        "{findings:#?}"
    );
    assert_eq!(node.snapshot(), before);
}

#[test]
fn a_flag_that_overrides_the_file_is_to_be_removed() {
    let node = Sysroot::kubeadm();
    node.write(DEFAULTS, "KUBELET_EXTRA_ARGS=--cgroup-driver=cgroupfs");
    node.doctor().expect("kubelet-config", "warn", &["config.yaml:4", "remove the flag", DEFAULTS]);
    is_left_to_the_operator(&node, "--containerd-version 1.7", "remove the flag");
    // Here the node runs on the flag, so it is the key that must go.
    node.replace(CONTAINERD, "true", "false").doctor().expect(
        "kubelet-config",
        "warn",
        &["remove cgroupDriver"],
    );
}

#[test]
fn containerd_2_0_to_2_2_lose_old_settings_to_a_missing_or_a_newer_version() {
    let node = Sysroot::kubeadm();
    node.replace(CONTAINERD, "version = 2", "");
    node.run("doctor --containerd-version 2.2").expect(
        "containerd-config",
        "warn",
        &["no `version`"],
    );
    is_left_to_the_operator(&node, "--containerd-version 2.2", "`version = 2`");
    node.run("doctor --containerd-version 2.3").expect_healthy();

    let node = Sysroot::kubeadm();
    node.replace(CONTAINERD, "= 2", "= 2\nimports = ['new.toml']")
        .write("/etc/containerd/new.toml", "version = 3");
    node.run("doctor --containerd-version 2.1").expect(
        "containerd-config",
        "warn",
        &["new.toml has version 3", "version 2"],
    );
    is_left_to_the_operator(&node, "--containerd-version 2.1", "one version");
}

#[test]
fn what_never_reaches_containerd_is_named() {
    let gpu = format!("version = 2\n{}", handler("gpu", ""));
    for (path, text, version, words) in [
        ("/etc/containerd/config.d/gpu.toml", gpu.clone(), "2.1", "nothing imports it"),
        (CONTAINERD, "[debug]\nimports = ['a.toml']".into(), "1.7", "above every table"),
        (CONTAINERD, "binary_name = 'crun'".into(), "2.1", "spell it BinaryName"),
        (CONTAINERD, format!("[{CRI}]\nsystemd_cgroup = true"), "2.1", "in each handler's options"),
        (CONTAINERD, format!("[{CRI}]\ndefault_runtime_name = 'a'"), "1.7", "`containerd` table"),
        (
            CONTAINERD,
            "[plugins.cri]\nsandbox_image = 'a'".into(),
            "2.2",
            "this table has no effect",
        ),
        (
            CONTAINERD,
            handler("gpu", "").replace(".containerd.runtimes", ".runtimes"),
            "2.4",
            "\\\"gpu\\\" has no effect",
        ),
    ] {
        let node = Sysroot::kubeadm();
        if path == CONTAINERD {
            node.append(path, &text)
        } else {
            node.write(path, &text)
        };
        let report = node.run(&format!("doctor --containerd-version {version}"));
        report.expect("containerd-config", "warn", &[path, words]);
        assert_eq!(report.code, 0);
    }
    Sysroot::of("k3s").write(CONTAINERD, gpu).doctor().expect(
        "containerd-config",
        "warn",
        &[CONTAINERD, "template"],
    );
}

#[test]
fn a_default_that_this_release_no_longer_has_is_no_finding() {
    let node = Sysroot::kubeadm();
    node.append(
        CONTAINERD,
        &format!("[{CRI}]\nsystemd_cgroup = false\nsandbox_image = 'a'\nfuture_key = 1\n"),
    );
    node.append(CONTAINERD, &format!("[{CRI}.containerd.default_runtime]\nruntime_type = ''\n"));
    node.write("/etc/containerd/conf.d/old.toml.bak", handler("gpu", ""));
    node.run("doctor --containerd-version 2.1").expect_healthy();
}

#[test]
fn what_never_reaches_the_kubelet_is_named() {
    let drop_in = "/etc/systemd/system/kubelet.service.d/site";
    let unit = |variable| format!("[Service]\nEnvironment=\"{variable}=--pod-max-pids=99\"\n");
    let own = |lines| format!("{KUBELET_HEAD}cgroupDriver: systemd\n{lines}");
    for (path, text, words) in [
        (DEFAULTS, "export KUBELET_EXTRA_ARGS=--pod-max-pids=99".to_owned(), "`export`"),
        (
            "/etc/sysconfig/kubelet",
            "KUBELET_EXTRA_ARGS=--pod-max-pids=99".into(),
            "does not read this file",
        ),
        (drop_in, unit("KUBELET_EXTRA_ARGS"), "end in .conf"),
        (&format!("{drop_in}.conf"), unit("KUBELET_CGROUP_ARGS"), "ExecStart does not use it"),
        (KUBELET, own("pod-max-pids: 99"), "spell it podPidsLimit"),
        (KUBELET, own("logging:\n  failSwapOn: false"), "indentation"),
    ] {
        let report = Sysroot::kubeadm().write(path, text).doctor();
        report.expect("kubelet-config", "warn", &[path, words]);
    }
    let node = Sysroot::kubeadm();
    node.replace(
        "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf",
        "$KUBELET_CONFIG_ARGS",
        "",
    );
    node.doctor().expect("kubelet-config", "warn", &[KUBELET, "without --config"]);
    let rke2 = Sysroot::of("rke2");
    rke2.replace("/etc/rancher/rke2/config.yaml", "kubelet-arg", "kubelet-args");
    rke2.doctor().expect("kubelet-config", "warn", &["spell it kubelet-arg"]);
}

#[test]
fn ignore_can_name_one_handler() {
    let node = Sysroot::kubeadm();
    node.append(CONTAINERD, &(handler("untrusted", "") + &handler("gpu", "")));
    node.write("/etc/cgward/config.toml", "ignore = ['driver-agreement:untrusted']");
    node.doctor().expect("driver-agreement", "warn", &["gpu"]);
    node.run("fix --all").expect_healthy();
    node.doctor().expect("driver-agreement", "skip", &["ignored (warn)", "untrusted"]);
}
