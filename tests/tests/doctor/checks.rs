//! What each check that needs no running node finds.

use serde_json::json;

use crate::sysroot::{CONTAINERD, KUBELET, KUBELET_HEAD, Sysroot, VENDOR, handler};

#[test]
fn one_odd_handler_among_three_is_named_with_both_files() {
    let node = Sysroot::kubeadm();
    node.append(
        CONTAINERD,
        &(handler("gpu", "SystemdCgroup = false") + &handler("crun", "SystemdCgroup = true")),
    );
    node.append(CONTAINERD, &handler("kata", "").replace("runc.v2", "kata.v2"));
    let idle = node.doctor();
    assert_eq!((idle.complaints(), idle.code), (vec!["driver-agreement:warn".into()], 0));
    let report = node.make_default("gpu").doctor();
    let finding = report.expect("driver-agreement", "fail", &["config.toml:12", "config.yaml:4"]);
    assert_eq!(finding["files"], json!([CONTAINERD, KUBELET]));
    assert_eq!(finding["subject"], json!({"handler": "gpu"}));
    report.expect("driver-agreement", "skip", &["kata"]);
    assert_eq!((report.code, &report.json["schema"]), (1, &json!(1)));
}

#[test]
fn the_runtime_beats_a_flag_which_beats_drop_ins_which_beat_the_file() {
    let node = Sysroot::kubeadm();
    let driver = |options: &str| node.run(options).json["node"]["kubelet"]["driver"].clone();
    node.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--config-dir /d");
    for (name, driver) in [("10.conf", "systemd"), ("9/a.conf", "cgroupfs"), ("z.yaml", "systemd")]
    {
        node.write(&format!("/d/{name}"), format!("{KUBELET_HEAD}cgroupDriver: {driver}"));
    }
    assert_eq!(driver("doctor"), "cgroupfs");
    node.append("/etc/default/kubelet", " --cgroup-driver=systemd");
    assert_eq!(driver("doctor"), "systemd");
    node.replace(CONTAINERD, "true", "false");
    assert_eq!(driver("doctor --containerd-version 2.1"), "cgroupfs");
    assert_eq!(driver("doctor --containerd-version 2.1 --kubelet-version 1.30"), "systemd");
    node.append(KUBELET, "featureGates: {KubeletCgroupDriverFromCRI: false}");
    assert_eq!(driver("doctor --containerd-version 2.1"), "systemd");
}

#[test]
fn an_import_replaces_the_plugin_before_containerd_2() {
    let node = Sysroot::kubeadm();
    node.replace(
        CONTAINERD,
        "version = 2",
        "version = 2\nimports = ['/etc/containerd/conf.d/*.toml']",
    );
    let mirror = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry]\nconfig_path = '/c'";
    node.write("/etc/containerd/conf.d/mirror.toml", mirror);
    let report = node.doctor();
    report.expect("containerd-config", "warn", &["config.toml:9", "mirror.toml"]);
    report.expect("driver-agreement", "fail", &["mirror.toml"]);
    let package = "Package: containerd.io\nStatus: install ok installed\nVersion: 2.1.4-1\n";
    node.write("/var/lib/dpkg/status", package).doctor().expect_healthy();
}

#[test]
fn the_systemd_driver_needs_systemd() {
    let node = Sysroot::kubeadm();
    let before = node.write("/sbin/openrc", "").snapshot();
    node.run("fix --all").expect("driver-init-system", "fail", &["is chosen in"]);
    assert_eq!(node.snapshot(), before);
}

#[test]
fn the_file_that_caps_the_shutdown_delay_is_named() {
    let node = Sysroot::kubeadm();
    let bands = "shutdownGracePeriodByPodPriority:\n- {priority: 0, shutdownGracePeriodSeconds: 20}\n\
                 - {priority: 9, shutdownGracePeriodSeconds: 11}\n";
    node.replace(KUBELET, "shutdownGracePeriod: 20s\n", bands);
    node.doctor().expect("shutdown-delay", "fail", &["31s", &format!("{VENDOR}:3")]);
    std::fs::rename(node.path(VENDOR), node.path(&VENDOR.replace("unattended", "10"))).unwrap();
    node.doctor().expect("shutdown-delay", "pass", &["its own drop-in"]);
    node.write("/run/systemd/logind.conf.d/z.conf", "[Login]\nInhibitDelayMaxSec=9 # short");
    assert_eq!(node.doctor().complaints(), ["logind-config:warn"]);
}

#[test]
fn a_cpu_period_needs_its_gate_its_bounds_and_systemd_242() {
    let node = Sysroot::kubeadm();
    node.append(KUBELET, "cpuCFSQuotaPeriod: 5ms\n");
    node.run("doctor --kubelet-version 1.34").expect("cpu-period", "fail", &["gate"]);
    node.append(KUBELET, "featureGates:\n  CustomCPUCFSQuotaPeriod: true\n");
    node.write("/usr/lib/systemd/libsystemd-shared-239.so", "");
    node.doctor().expect("cpu-period", "fail", &["systemd 239", "config.yaml:6"]);
    node.write("/usr/lib/systemd/libsystemd-shared-242.so", "");
    node.doctor().expect("cpu-period", "pass", &["200m"]);
    node.replace(KUBELET, "5ms", "500us").doctor().expect("cpu-period", "fail", &["bounds"]);
}

#[test]
fn our_own_configuration_is_checked_and_its_ignore_list_applied() {
    let node = Sysroot::kubeadm();
    let before = node
        .replace(KUBELET, "20s", "60s")
        .write("/etc/cgward/config.toml", "ignore = ['shutdown-delay']")
        .snapshot();
    node.doctor().expect_healthy();
    node.run("fix --all").expect_healthy();
    assert_eq!(node.snapshot(), before);
    let stray = Sysroot::kubeadm();
    stray.write("/etc/cgward/config.toml", "ignore = ['limit-lost', 'cpu_period']");
    stray.doctor().expect("cgward-config", "warn", &["cpu_period"]);
    node.append("/etc/cgward/config.toml", "\nmood = 'audit'");
    node.doctor().expect("cgward-config", "fail", &["config.toml:2", "mood"]);
}

#[test]
fn text_is_plain_off_a_terminal_and_misuse_has_its_own_code() {
    let node = Sysroot::kubeadm();
    let text =
        String::from_utf8(node.replace(KUBELET, "20s", "60s").output("doctor").stdout).unwrap();
    assert!(
        text.starts_with("node        kubeadm layout, systemd\n") && !text.contains('\x1b'),
        "{text}"
    );
    assert!(text.contains("remedy: run `cgward fix shutdown-delay`"), "{text}");
    for misuse in
        ["fix no-such-check", "fix --all cpu-period", "fix --restart", "doctor --output xml"]
    {
        assert_eq!(node.output(misuse).status.code(), Some(64), "{misuse}");
    }
    let missing =
        cgward_tests::cgward().args(["doctor", "--sysroot", "/no/such"]).output().unwrap();
    assert_eq!(missing.status.code(), Some(64));
}

#[test]
fn a_unit_is_read_from_every_directory_that_systemd_searches() {
    for directory in
        ["/run/systemd/generator", "/etc/systemd/system.attached", "/lib/systemd/system"]
    {
        let (node, path) = (Sysroot::kubeadm(), format!("{directory}/kubepods.slice.d/a.conf"));
        node.write(&path, "[Slice]\nDisableControllers=cpu\n");
        node.doctor().expect("controllers-available", "fail", &[&path]);
    }
}

#[test]
fn a_closed_pipe_is_no_crash() {
    let node = Sysroot::kubeadm();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = cgward_tests::cgward();
    let output =
        command.args(["doctor", "--sysroot"]).arg(node.path("")).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
}
