//! Following the kubelet to its own arguments and its own runtime, without guessing.

use crate::sysroot::{CONTAINERD, KUBELET, Sysroot, handler};

const OVERRIDE: &str = "/etc/systemd/system/kubelet.service.d/20-site.conf";

fn started_by(command: &str) -> Sysroot {
    let node = Sysroot::kubeadm();
    node.write(OVERRIDE, format!("[Service]\nExecStart=\nExecStart={command}\n"));
    node.write("/etc/kubelet/own.yaml", node.read(KUBELET).replace("systemd", "cgroupfs"));
    node
}

fn with_endpoint(socket: &str) -> Sysroot {
    let node = Sysroot::kubeadm();
    node.remove("/var/lib/kubelet/kubeadm-flags.env");
    node.append(KUBELET, &format!("containerRuntimeEndpoint: unix://{socket}\n"));
    node
}

#[test]
fn the_arguments_are_read_behind_a_wrapper_and_through_specifiers() {
    let node = started_by("/usr/bin/nice /usr/bin/kubelet --config=%E/%p/own.yaml");
    node.doctor().expect("driver-agreement", "fail", &["/etc/kubelet/own.yaml:4"]);
}

#[test]
fn what_the_files_do_not_show_is_unknown_and_nothing_is_written() {
    for command in
        ["/opt/absent --v=2", "/bin/sh -c kubelet", "/usr/bin/kubelet --config=/etc/%b.yaml"]
    {
        let node = started_by(command);
        let before = node.replace(CONTAINERD, "true", "false").snapshot();
        node.doctor().expect("kubelet-config", "unknown", &[]);
        node.run("fix --all").expect("driver-agreement", "unknown", &[]);
        assert_eq!(node.snapshot(), before);
    }
}

#[test]
fn a_bad_header_ends_only_its_own_drop_in() {
    let node = Sysroot::kubeadm();
    node.write(&OVERRIDE.replace("20", "05"), "[Service] # local\n");
    assert_eq!(node.doctor().complaints(), ["kubelet-config:warn"]);
    node.write("/usr/lib/systemd/system/kubelet.service", "[Service\n");
    node.doctor().expect("kubelet-config", "fail", &["kubelet.service:1"]);
}

#[test]
fn containerd_is_not_judged_under_another_runtime() {
    for (socket, name) in
        [("/var/run/crio/crio.sock", "CRI-O"), ("/run/cri-dockerd.sock", "cri-dockerd")]
    {
        let report = with_endpoint(socket).write(CONTAINERD, "disabled_plugins = ['cri']").doctor();
        report.expect_healthy();
        report.expect("containerd-config", "skip", &[name]);
    }
    let renamed = with_endpoint("/run/dockershim.sock");
    renamed.append(CONTAINERD, "[grpc]\naddress = '/var/run/dockershim.sock'\n");
    renamed.doctor().expect("driver-agreement", "pass", &[]);
}

#[test]
fn of_two_containerds_the_kubelets_is_read() {
    let node = with_endpoint("/run/pods.sock");
    node.doctor().expect("containerd-config", "unknown", &["/run/pods.sock"]);
    node.write("/etc/pods.toml", node.read(CONTAINERD))
        .write(CONTAINERD, "disabled_plugins = ['cri']");
    let unit = "[Service]\nExecStart=/bin/containerd -c /etc/pods.toml -a /run/pods.sock\n";
    let report = node.write("/etc/systemd/system/pod-containerd.service", unit).doctor();
    report.expect_healthy();
    assert_eq!(report.json["node"]["containerd"]["config"], "/etc/pods.toml");
}

#[test]
fn k3s_is_followed_to_its_data_directory_and_to_another_containerd() {
    let node = Sysroot::of("k3s");
    std::fs::rename(node.path("/var/lib/rancher/k3s"), node.path("/data")).unwrap();
    node.doctor().expect("containerd-config", "unknown", &["until k3s has started"]);
    node.write("/etc/rancher/k3s/config.yaml.d/a.yaml", "data-dir: /data")
        .doctor()
        .expect_healthy();
    node.remove("/etc/rancher").replace(
        "/etc/systemd/system/k3s.service",
        "server",
        "server -d /data",
    );
    node.doctor().expect_healthy();

    node.write(
        "/etc/rancher/k3s/config.yaml",
        "container-runtime-endpoint: /run/containerd/containerd.sock",
    );
    node.write(CONTAINERD, format!("version = 2\n{}", handler("runc", "")));
    node.doctor().expect("driver-agreement", "fail", &[CONTAINERD]);
    node.remove("/data").doctor().expect("driver-agreement", "unknown", &["k3s gives"]);
}

#[test]
fn the_extra_arguments_of_k0s_count() {
    let unit = "[Service]\nExecStart=/bin/k0s worker \"--kubelet-extra-args=--v=2 --cgroup-driver=systemd\"\n";
    let node = Sysroot::of("k0s");
    node.write("/etc/systemd/system/k0sworker.service", unit);
    node.doctor().expect("driver-agreement", "fail", &["k0sworker.service:2"]);
}

#[test]
fn the_leftovers_of_an_uninstalled_distribution_do_not_count() {
    let node = Sysroot::kubeadm();
    let report = node.write("/etc/rancher/k3s/config.yaml", "").doctor();
    assert_eq!(report.json["node"]["layout"], "kubeadm");
}

#[test]
fn files_that_each_series_reads_differently_need_the_version() {
    let node = Sysroot::kubeadm();
    let before = node.write(CONTAINERD, "[plugins.cri]\nsandbox_image = 'a'\n").snapshot();
    node.run("fix --all").expect("driver-agreement", "fail", &["--containerd-version"]);
    assert_eq!(node.snapshot(), before);
    node.write(CONTAINERD, handler("runc", "SystemdCgroup = true"));
    node.doctor().expect("containerd-config", "unknown", &["--containerd-version"]);
}
