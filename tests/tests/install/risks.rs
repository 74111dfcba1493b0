//! Nodes on which a handler would do harm or be lost, now or at the next boot or upgrade.

use crate::sysroot::{CONTAINERD, KUBELET, Sysroot};

const NODEADM: &str = "/etc/systemd/system/nodeadm-run.service";
const K0S_ROOT: &str = "/etc/k0s/containerd.toml";

#[test]
fn a_kubelet_on_another_runtime_gets_no_handler() {
    let node = Sysroot::kubeadm();
    node.remove("/var/lib/kubelet/kubeadm-flags.env");
    node.append(KUBELET, "containerRuntimeEndpoint: unix:///run/crio/crio.sock").refuses(
        "install",
        1,
        &["CRI-O"],
    );
}

#[test]
fn a_file_of_the_systems_image_is_never_edited() {
    let vendor = "/usr/share/containerd/config.toml";
    let named = Sysroot::kubeadm();
    named.write(
        "/usr/lib/systemd/system/containerd.service",
        format!("[Service]\nExecStart=/bin/containerd -c {vendor}"),
    );
    let linked = Sysroot::kubeadm();
    for node in [&named, &linked] {
        node.write(vendor, node.read(CONTAINERD).replace("true", "false")).remove(CONTAINERD);
    }
    std::os::unix::fs::symlink(vendor, linked.path(CONTAINERD)).unwrap();
    for node in [named, linked] {
        node.refuses("install", 1, &["system's image", "--config"]);
        node.refuses("fix --all", 1, &["/etc"]);
    }
}

#[test]
fn eks_is_extended_only_where_nodeadm_reads_drop_ins_and_in_the_operators_dialect() {
    let (old, new) = ("io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime");
    for (theirs, ours) in [("", old), (old, old), (new, new)] {
        let node = Sysroot::of("eks");
        node.replace(CONTAINERD, "version = 2", "version = 3").replace(CONTAINERD, old, new);
        node.write("/run/eks/nodeadm/config.json", format!("[plugins.'{theirs}'.containerd]"));
        node.ok("install --containerd-version 2.1");
        assert!(node.read("/etc/eks/nodeadm.d/cgward.yaml").contains(ours), "{theirs}");
    }
    let node = Sysroot::of("eks");
    node.replace(NODEADM, "nodeadm.d", "other").refuses("install", 1, &["user data"]);
    node.remove(NODEADM).refuses("install", 1, &["user data"]);
}

#[test]
fn k0s_1_36_is_warned_of_before_and_named_after() {
    let node = Sysroot::of("k0s");
    node.ok("install").expect("install-risk", "warn", &["1.36", "`cgward uninstall` before"]);
    node.doctor().expect("containerd-config", "warn", &["cgward.toml", "1.36"]);
    let upgraded = "--kubelet-version 1.36 --containerd-version 2.3";
    node.run(&format!("doctor {upgraded}")).expect(
        "containerd-config",
        "fail",
        &["cgward.toml", "version 2"],
    );
    node.refuses(&format!("install {upgraded}"), 1, &["start k0s"]);
    node.ok(&format!("uninstall {upgraded}"));

    node.write(
        K0S_ROOT,
        "# k0s_managed=true\nversion = 3\nimports = ['/etc/k0s/containerd.d/*.toml']\n",
    );
    assert_eq!(node.ok(&format!("install {upgraded}")).complaints(), ["shim-missing:warn"]);
    node.run(&format!("doctor {upgraded}")).expect("containerd-config", "pass", &[]);
}

#[test]
fn what_a_reboot_an_upgrade_or_a_kill_all_script_would_do_is_said() {
    let risk = |node: &Sysroot, words| {
        drop(
            node.ok("install --containerd-version 1.7")
                .expect("install-risk", "warn", &[words])
                .clone(),
        )
    };
    risk(Sysroot::kubeadm().write("/etc/os-release", "ID=cos"), "each boot");
    let overlay = "/dev/a / ext4 ro\nnone /tmp tmpfs rw\nnone /etc overlay rw,upperdir=/tmp/etc\n";
    risk(Sysroot::kubeadm().write("/proc/mounts", overlay), "next boot");
    risk(
        Sysroot::kubeadm().write(CONTAINERD, "[plugins.cri]\nsandbox_image = 'a'\n"),
        "2.0 to 2.2",
    );
    risk(&Sysroot::of("rke2"), "rke2-killall.sh");
    let matched = "install --shim /var/lib/rancher/rke2/data/cgward/bin/containerd-shim-cgward-v2";
    assert_eq!(Sysroot::of("rke2").ok(matched).complaints(), ["shim-missing:warn"]);
    for (id, instead) in [("bottlerocket", "variant"), ("talos", "machine configuration")] {
        let node = Sysroot::kubeadm();
        node.write("/etc/cri/containerd.toml", node.read(CONTAINERD))
            .write("/etc/os-release", format!("ID={id}"));
        node.refuses("install", 1, &[instead]);
    }
}
