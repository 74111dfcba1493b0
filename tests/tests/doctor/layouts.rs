//! Each distribution's fixture.

use crate::sysroot::{CONTAINERD, Sysroot};

const K3S_CONFIG: &str = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml";

#[test]
fn each_layout_is_recognised_with_the_evidence_for_its_driver() {
    for (fixture, layout, driver, evidence) in [
        ("kubeadm", "kubeadm", "systemd", "/var/lib/kubelet/config.yaml:4"),
        ("kind", "kind", "systemd", "/var/lib/kubelet/config.yaml:4"),
        ("eks", "EKS", "systemd", "config.json.d/40-nodeadm.conf:4"),
        ("k3s", "k3s", "systemd", "agent/etc/containerd/config.toml:9"),
        ("rke2", "RKE2", "systemd", "--cgroup-driver in /etc/rancher/rke2/config.yaml:4"),
        ("k0s", "k0s", "cgroupfs", "the default"),
        ("microk8s", "MicroK8s", "cgroupfs", "the default"),
    ] {
        let report = Sysroot::of(fixture).doctor();
        let node = &report.json["node"];
        assert_eq!((&node["layout"], &node["kubelet"]["driver"]), (&layout.into(), &driver.into()));
        assert!(node["kubelet"]["evidence"].as_str().unwrap().ends_with(evidence), "{node:#}");
        let expected: &[&str] =
            if driver == "systemd" { &[] } else { &["driver-init-system:warn"] };
        assert_eq!(report.complaints(), expected, "{fixture}");
        report.expect("shutdown-inhibitor", "skip", &["running node"]);
    }
}

#[test]
fn a_generated_file_is_never_edited() {
    for (fixture, path, from, to, instead) in [
        ("eks", CONTAINERD, "true", "false", "NodeConfig"),
        ("rke2", &K3S_CONFIG.replace("k3s", "rke2"), "true", "false", "config.toml.tmpl"),
        ("k0s", "/run/k0s/containerd-cri.toml", "false", "true", "/etc/k0s/containerd.d"),
        (
            "microk8s",
            "/var/snap/microk8s/current/args/kubelet",
            "# A fixture.",
            "--cgroup-driver systemd",
            "containerd-template.toml",
        ),
    ] {
        let node = Sysroot::of(fixture);
        let before = node.replace(path, from, to).snapshot();
        node.run("fix --all").expect("driver-agreement", "fail", &[instead]);
        assert_eq!(node.snapshot(), before, "{fixture}");
    }
}

#[test]
fn an_operators_drop_in_beside_a_generated_file_is() {
    let node = Sysroot::of("k3s");
    let drop_in = K3S_CONFIG.replace("config.toml", "config-v3.toml.d/gpu.toml");
    let table = "plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.gpu";
    node.write(
        &drop_in,
        format!("version = 3\n[{table}]\nruntime_type = 'io.containerd.runc.v2'\n"),
    );
    node.doctor().expect("driver-agreement", "warn", &["gpu", &drop_in]);
    node.run("fix driver-agreement").expect("driver-agreement", "pass", &[&drop_in]);
    node.doctor().expect_healthy();
}

#[test]
fn an_older_k3s_gives_both_sides_one_driver() {
    let node = Sysroot::of("k3s");
    std::fs::remove_dir_all(node.path("/var/lib/rancher/k3s/agent/etc/kubelet.conf.d")).unwrap();
    node.run("doctor --kubelet-version 1.30").expect_healthy();
    node.replace(
        "/etc/systemd/system/k3s.service",
        "disable=traefik",
        "kubelet-arg=cgroup-driver=cgroupfs",
    );
    node.run("doctor --kubelet-version 1.30").expect(
        "driver-agreement",
        "fail",
        &["k3s.service:5"],
    );
}

#[test]
fn a_k0s_that_has_not_started_is_unknown_not_broken() {
    let node = Sysroot::of("k0s");
    std::fs::remove_dir_all(node.path("/run")).unwrap();
    let report = node.doctor();
    report.expect("containerd-config", "unknown", &["until k0s has started"]);
    assert_eq!(report.code, 2);
}

#[test]
fn the_steps_to_switch_name_what_generates_each_side() {
    let steps = ["worker profile", "/etc/k0s/containerd.d", "kubectl drain"];
    let node = Sysroot::of("k0s");
    node.doctor().expect("driver-init-system", "warn", &steps);
    node.write("/run/k0s/containerd/io.containerd.runtime.v2.task/k8s.io/a/config.json", "{}");
    node.doctor().expect("driver-init-system", "warn", &steps);
}

#[test]
fn a_fault_in_a_generated_file_has_its_remedy_in_the_template() {
    let node = Sysroot::of("k3s");
    node.append(K3S_CONFIG, "[twice]\n[twice]\n").doctor().expect(
        "containerd-config",
        "fail",
        &["k3s overwrites", ".toml.tmpl"],
    );
}

#[test]
fn a_template_that_neither_calls_nor_copies_the_base_is_found() {
    let (node, template) = (Sysroot::of("k3s"), K3S_CONFIG.replace(".toml", "-v3.toml.tmpl"));
    let doctor = || node.run("doctor --containerd-version 2.1");
    node.write(K3S_CONFIG, "version = 3\n").write(&template, "version = 3\n");
    doctor().expect("containerd-config", "fail", &["leaves out the base", "socket"]);
    for whole in ["{{ template \"base\" . }}\n", "[grpc]\naddress = {{ .A }}\n[a.runtimes.runc]\n"]
    {
        node.write(&template, whole);
        doctor().expect("containerd-config", "pass", &[]);
    }
}

#[test]
fn canonicals_snap_has_each_daemons_flags_in_a_file() {
    let (node, args) = (Sysroot::empty(), "/var/snap/k8s/common/args");
    let config = "/base/etc/containerd/config.toml";
    node.write(
        "/etc/systemd/system/snap.k8s.kubelet.service",
        "[Service]\nExecStart=/usr/bin/snap run k8s.kubelet\n",
    )
    .write(&format!("{args}/kubelet"), "--cgroup-driver=\"systemd\"\n")
    .write(&format!("{args}/containerd"), format!("--config=\"{config}\"\n"))
    .write(
        config,
        format!("version = 2\n{}", crate::sysroot::handler("runc", "SystemdCgroup = false")),
    );
    let report = node.run("doctor --containerd-version 1.7");
    assert_eq!(report.json["node"]["layout"], "Canonical Kubernetes");
    report.expect("driver-agreement", "fail", &["args/kubelet:1", config]);
    node.replace(config, "false", "true").run("doctor --containerd-version 1.7").expect_healthy();
}
