//! Files as people save them, and files that their daemons refuse.

use crate::sysroot::{CONTAINERD, KUBELET, Sysroot, VENDOR, handler};

const DROP_IN: &str = "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf";
const BAND: &str = "shutdownGracePeriodByPodPriority: [{shutdownGracePeriodSeconds: 20.0}]";

#[test]
fn line_endings_and_a_byte_order_mark_change_nothing() {
    let eks_files =
        ["/etc/kubernetes/kubelet/config.json.d/40-nodeadm.conf", "/etc/eks/kubelet/environment"];
    for (fixture, files) in
        [("kubeadm", &[CONTAINERD, KUBELET, VENDOR, DROP_IN][..]), ("eks", &eks_files)]
    {
        let node = Sysroot::of(fixture);
        let clean = node.doctor().json;
        for path in files {
            node.write(path, format!("\u{feff}{}", node.read(path).replace('\n', "\r\n")));
            assert_eq!(node.doctor().json, clean, "{path}");
        }
    }
}

#[test]
fn only_the_kubelet_reads_utf_16() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let node = Sysroot::kubeadm();
        let clean = node.doctor().json;
        let resave = |path| {
            let text = format!("\u{feff}{}", node.read(path));
            node.write(path, text.encode_utf16().flat_map(unit).collect::<Vec<_>>()).doctor()
        };
        assert_eq!(resave(KUBELET).json, clean);
        resave(CONTAINERD).expect("containerd-config", "fail", &["config.toml:1", "UTF-8"]);
    }
}

#[test]
fn a_byte_that_is_not_utf_8_is_reported_with_its_line() {
    for (path, id) in [(KUBELET, "kubelet-config"), (CONTAINERD, "containerd-config")] {
        let report = Sysroot::kubeadm().write(path, b"\n\n# caf\xe9\n").doctor();
        report.expect(id, "fail", &[&format!("{path}:3"), "UTF-8"]);
    }
}

#[test]
fn other_quoting_changes_nothing() {
    let node = Sysroot::kubeadm();
    let clean = node.doctor().json;
    for (path, from, to) in [
        (KUBELET, "cgroupDriver: systemd", "'cgroupDriver':   \"systemd\" # why"),
        (KUBELET, "20s", "0h0m20s"),
        (CONTAINERD, "\"io.containerd.grpc.v1.cri\"", "'io.containerd.grpc.v1.cri' "),
        (CONTAINERD, "SystemdCgroup = true", "\"SystemdCgroup\"=true # why"),
        (KUBELET, "shutdownGracePeriod: 0h0m20s", BAND),
        (VENDOR, "\n", "\r"),
        (DROP_IN, "\n", "\r"),
        (VENDOR, "=30", " = 0.5 min "),
        (DROP_IN, "\"KUBELET_CONFIG_ARGS=--config=", "\"A=b\" KUBELET_CONFIG_ARGS=\"--config "),
    ] {
        assert_eq!(node.replace(path, from, to).doctor().json, clean, "{to}");
    }
}

#[test]
fn a_file_that_its_daemon_refuses_is_reported_with_its_line_and_never_written() {
    for (path, from, to, line, words) in [
        (CONTAINERD, "= true", "= yes", 8, "not valid TOML"),
        (CONTAINERD, "= true", "= 'true'", 8, "without quotes"),
        (CONTAINERD, "= 2\n", "= 2\nimports = ['gone.toml']\n", 3, "does not exist"),
        (CONTAINERD, "runtimes.runc", "runtimes.gpu", 4, "default handler"),
        (
            CONTAINERD,
            "= 2\n",
            "= 2\nplugins.'io.containerd.grpc.v1.cri'.systemd_cgroup = true\n",
            3,
            "remove it",
        ),
        (CONTAINERD, "= 2\n", "= '2'\n", 2, "a number"),
        (CONTAINERD, "= 2\n", "= 2\nimports = 'a.toml'\n", 3, "a list"),
        (KUBELET, "20s", "500ms", 5, "under 1s"),
        (KUBELET, "20s", "20s\nshutdownGracePeriodCriticalPods: 21s", 6, "is a part"),
        (KUBELET, "20s", "20s\nfeatureGates: {GracefulNodeShutdown: false}", 5, "gate"),
        (KUBELET, "20s", &format!("20s\n{BAND}"), 5, "one of the two"),
        (KUBELET, "# A fixture.", "{\"a\": 1,\n}", 2, "not JSON"),
        (KUBELET, "20s", "20", 5, "with its unit"),
        (KUBELET, "systemd", "Systemd", 4, "systemd or cgroupfs"),
        (KUBELET, "systemd", "a: b", 4, "not a YAML"),
        (KUBELET, "KubeletConf", "InitConf", 3, "KubeletConfiguration"),
    ] {
        let node = Sysroot::kubeadm();
        node.append(CONTAINERD, &handler("odd", "")).replace(path, from, to);
        let before = node.snapshot();
        let id = if path == KUBELET { "kubelet-config" } else { "containerd-config" };
        for command in ["doctor", "fix --all", "fix driver-agreement"] {
            let report = node.run(command);
            report.expect(id, "fail", &[&format!("{path}:{line}"), words]);
            report.expect("driver-agreement", "unknown", &[]);
        }
        assert_eq!(node.snapshot(), before, "{to}");
    }
}

#[test]
fn containerd_2_refuses_a_byte_order_mark_and_a_newer_drop_in() {
    let node = Sysroot::kubeadm();
    node.replace(CONTAINERD, "= 2\n", "= 2\nimports = ['new.toml']\n");
    node.write("/etc/containerd/new.toml", "version = 3");
    node.run("doctor --containerd-version 2.3.5").expect_healthy();
    node.run("doctor --containerd-version 2.3.4").expect(
        "containerd-config",
        "fail",
        &["new.toml:1"],
    );
    node.write("/etc/containerd/new.toml", "\u{feff}version = 2");
    node.run("doctor --containerd-version 2.0").expect(
        "containerd-config",
        "fail",
        &["byte order"],
    );
}

#[test]
fn later_releases_of_containerd_1_refuse_version_3() {
    let node = Sysroot::kubeadm();
    node.replace(CONTAINERD, "version = 2", "version = 3");
    let doctor = |version| node.run(&format!("doctor --containerd-version {version}"));
    for (lenient, strict) in [("1.6.31", "1.6.32"), ("1.7.16", "1.7.17")] {
        doctor(lenient).expect_healthy();
        doctor(strict).expect("containerd-config", "fail", &["config.toml:2", "in version 2"]);
    }
}

#[test]
fn early_releases_of_containerd_1_do_not_look_for_a_pattern_beside_the_file() {
    let node = Sysroot::kubeadm();
    node.replace(CONTAINERD, "version = 2", "version = 2\nimports = ['conf.d/*.toml']");
    let mirror = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry]\nconfig_path = '/c'";
    node.write("/etc/containerd/conf.d/mirror.toml", mirror);
    let doctor = |version| node.run(&format!("doctor --containerd-version {version}"));
    for (blind, seeing) in [("1.6.20", "1.6.30"), ("1.7.15", "1.7.16")] {
        assert_eq!(doctor(blind).complaints(), ["containerd-config:warn"]);
        doctor(seeing).expect("driver-agreement", "fail", &["mirror.toml"]);
    }
    node.replace(CONTAINERD, "*.toml", "mirror.toml");
    doctor("1.6.20").expect("driver-agreement", "fail", &["mirror.toml"]);
}

#[test]
fn containerd_1_judges_every_file_by_the_last_version() {
    let node = Sysroot::kubeadm();
    node.replace(CONTAINERD, "version = 2", "version = 3\nimports = ['more.toml']");
    let doctor =
        |more| node.write("/etc/containerd/more.toml", more).run("doctor --containerd-version 1.7");
    doctor("version = 2").expect_healthy();
    node.replace(CONTAINERD, "version = 3", "version = 2");
    doctor("[plugins.cri]").expect("containerd-config", "fail", &["more.toml:1", "no plugin"]);
}

#[test]
fn containerd_2_3_migrates_the_old_plugin_name_in_version_3_too() {
    let node = Sysroot::kubeadm();
    node.replace(CONTAINERD, "version = 2", "version = 3");
    node.run("doctor --containerd-version 2.3").expect_healthy();
    node.run("doctor --containerd-version 2.2").expect("containerd-config", "warn", &["no effect"]);
    node.replace(CONTAINERD, "version = 3", "version = 4");
    node.doctor().expect("containerd-config", "warn", &["no effect"]);
}

#[test]
fn a_disabled_cri_plugin_fails() {
    let node = Sysroot::kubeadm();
    node.write(CONTAINERD, "# as packaged\ndisabled_plugins = [\"cri\"]\n");
    node.doctor().expect("containerd-config", "fail", &["config.toml:2", "disabled"]);
}

#[test]
fn what_cannot_be_read_is_unknown() {
    let node = Sysroot::kubeadm();
    node.write(KUBELET, "#".repeat((1 << 20) + 1));
    std::fs::remove_file(node.path(CONTAINERD)).unwrap();
    assert!(
        std::process::Command::new("mkfifo").arg(node.path(CONTAINERD)).status().unwrap().success()
    );
    let report = node.doctor();
    report.expect("kubelet-config", "unknown", &["larger than the limit"]);
    report.expect("containerd-config", "unknown", &["not a regular file"]);
    assert_eq!(report.code, 2);
}

#[test]
fn a_setting_that_its_daemon_ignores_is_pointed_out() {
    for (path, from, to, id, status, words) in [
        (VENDOR, "InhibitDelay", "inhibitdelay", "logind-config", "warn", "maxdelay.conf:3"),
        (VENDOR, "[Login]", "[login]", "logind-config", "warn", "under [Login]"),
        (KUBELET, "shutdownGrace", "ShutdownGrace", "kubelet-config", "warn", "config.yaml:5"),
        (CONTAINERD, "Cgroup", "CGroup", "driver-agreement", "fail", "config.toml:8 is misspelt"),
        (CONTAINERD, "version = 2", "", "driver-agreement", "fail", "`version = 2`"),
    ] {
        Sysroot::kubeadm().replace(path, from, to).doctor().expect(id, status, &[words]);
    }
}

#[test]
fn a_copy_without_var_is_unknown_not_broken() {
    let node = Sysroot::kubeadm();
    std::fs::remove_file(node.path(KUBELET)).unwrap();
    node.doctor().expect("kubelet-config", "fail", &["does not exist"]);
    std::fs::remove_dir_all(node.path("/var")).unwrap();
    node.doctor().expect("kubelet-config", "unknown", &["the sysroot has no /var"]);
}

#[test]
fn what_a_release_of_containerd_cannot_parse_is_named() {
    for (from, to, refusing, accepting, words) in [
        (
            "SystemdCgroup = true",
            "SystemdCgroup = true\na = { b = 1, }",
            "2.3",
            "2.4",
            "closing brace",
        ),
        (
            "SystemdCgroup = true",
            "SystemdCgroup = true\na = {\nb = 1 }",
            "2.3",
            "1.7",
            "line break",
        ),
        ("= 2\n", "= 2\n[plugins.zfs]\n", "1.7", "2.0", "whole id"),
        ("= 2\n", "= 2\ndisabled_plugins = ['zfs']\n", "2.4", "", "whole id"),
        ("= true", "=\u{a0}true", "2.4", "", "no-break space (U+00A0)"),
        ("runtime_type", "pod_annotations = 'a'\nruntime_type", "1.7", "", "a list"),
    ] {
        let node = Sysroot::kubeadm();
        let doctor = |version| node.run(&format!("doctor --containerd-version {version}"));
        node.replace(CONTAINERD, from, to);
        doctor(refusing).expect("containerd-config", "fail", &[words]);
        if !accepting.is_empty() {
            doctor(accepting).expect_healthy();
        }
    }
}
