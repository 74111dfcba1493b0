//! Files with which containerd starts, but serves no pod or loses them all.

use crate::sysroot::{CONTAINERD, Sysroot};

const CRI: &str = r#"plugins."io.containerd.grpc.v1.cri""#;

#[test]
fn what_keeps_the_cri_plugin_from_loading_fails_in_those_releases() {
    let (path, mirror) =
        ("[CRI.registry]\nconfig_path = '/h'\n", "[CRI.registry.mirrors.a]\nendpoint = ['b']\n");
    let handler = "[CRI.containerd.runtimes.other]\nruntime_type = 'io.containerd.runc.v2'\n";
    for (added, failing, passing, words) in [
        (format!("{path}{mirror}"), &["1.6.20", "2.3"][..], &[][..], "config_path"),
        (format!("{path}[CRI.registry.mirrors]\n"), &[], &["1.7", "2.3"], ""),
        (mirror.to_owned(), &["2.2.0", "2.2.1"], &["1.7", "2.1", "2.2.2"], "upgrade to 2.2.2"),
        (format!("{path}[CRI.registry.configs.a.tls]\nca_file = 'c'\n"), &["1.7"], &["2.0"], "tls"),
        (
            "[CRI.cni]\nbin_dir = '/a'\nbin_dirs = ['/b']\n".to_owned(),
            &["2.1"],
            &["2.0"],
            "remove bin_dir",
        ),
        (format!("{handler}io_type = 'pipe'\n"), &["2.0"], &["1.7"], "streaming"),
        (
            format!("{handler}privileged_without_host_devices_all_devices_allowed = true\n"),
            &["1.7"],
            &["1.6"],
            "or neither",
        ),
    ] {
        let node = Sysroot::kubeadm();
        node.append(CONTAINERD, &added.replace("CRI", CRI));
        let doctor = |version: &str| node.run(&format!("doctor --containerd-version {version}"));
        for version in failing {
            doctor(version).expect("containerd-config", "fail", &["config.toml:", words]);
        }
        for version in passing {
            doctor(version).expect("containerd-config", "pass", &[]);
        }
    }
}

#[test]
fn a_kill_mode_that_ends_the_shims_is_a_warning() {
    let node = Sysroot::kubeadm();
    let with = |mode: &str| {
        let unit = format!("[Service]\nExecStart=/usr/bin/containerd\nKillMode={mode}\n");
        node.write("/etc/systemd/system/containerd.service", unit).doctor()
    };
    with("process").expect_healthy();
    with("mixed").expect(
        "containerd-limits",
        "warn",
        &["containerd.service:3", "KillMode=process"],
    );
}
