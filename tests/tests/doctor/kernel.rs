//! What the kernel lacks, the limits on containerd's service, and handlers that cannot work.

use crate::sysroot::{CONTAINERD, KUBELET, Sysroot, handler};

const SERVICE: &str = "/etc/systemd/system/containerd.service";

#[test]
fn a_feature_is_missed_only_where_the_node_uses_it() {
    let node = Sysroot::kubeadm();
    node.write("/boot/config-6.1", "CONFIG_FAIR_GROUP_SCHED=y\n")
        .write("/proc/cmdline", "swapaccount=0");
    node.doctor().expect("kernel-features", "fail", &["CONFIG_CFS_BANDWIDTH"]);
    node.append(KUBELET, "cpuCFSQuota: false\nfailSwapOn: false\n").doctor().expect_healthy();
    node.write("/proc/swaps", "Filename\n/swap\n").doctor().expect(
        "kernel-features",
        "warn",
        &["swap accounting"],
    );
    node.remove("/proc").write("/etc/sysctl.conf", "vm.nr_hugepages=8");
    node.doctor().expect("kernel-features", "warn", &["hugetlb controller"]);
    node.append("/boot/config-6.1", "CONFIG_CGROUP_HUGETLB=y\n");
    node.doctor().expect(
        "kernel-features",
        "warn",
        &["disable_hugetlb_controller is true (the default)"],
    );
    node.append(
        CONTAINERD,
        "[plugins.'io.containerd.grpc.v1.cri']\ndisable_hugetlb_controller = false",
    );
    node.doctor().expect_healthy();
}

#[test]
fn a_raspberry_pi_needs_an_argument_added_not_removed() {
    let node = Sysroot::kubeadm();
    node.write("/proc/cmdline", "cgroup_disable=memory");
    node.doctor().expect("controllers-available", "fail", &["remove that argument"]);
    node.write("/boot/firmware/cmdline.txt", "ro\n");
    node.doctor().expect(
        "controllers-available",
        "fail",
        &["add cgroup_enable=memory", "/boot/firmware/cmdline.txt"],
    );
    node.append("/proc/cmdline", " cgroup_enable=memory").doctor().expect_healthy();
}

#[test]
fn the_cgroup_version_is_taken_from_the_files_or_said_to_be_unseen() {
    let node = Sysroot::kubeadm();
    let doctor = || node.run("doctor --kubelet-version 1.35 --containerd-version 2.1");
    doctor().expect("known-bad-versions", "skip", &["the cgroup version"]);
    node.write("/etc/default/grub", "GRUB_CMDLINE_LINUX=\"ro systemd.unified_cgroup_hierarchy=0\"");
    doctor().expect("known-bad-versions", "fail", &["cgroup v1"]);
}

#[test]
fn every_shim_counts_against_the_limits_of_containerds_service() {
    let node = Sysroot::kubeadm();
    node.write(SERVICE, "[Service]\nExecStart=/bin/containerd\n");
    node.write("/etc/systemd/system.conf.d/a.conf", "[Manager]\nDefaultTasksMax=512\n");
    node.doctor().expect(
        "containerd-limits",
        "warn",
        &["DefaultTasksMax=512", "TasksMax=infinity"],
    );
    node.append(SERVICE, "TasksMax=infinity\nMemoryMax=infinity\n").doctor().expect_healthy();
    node.append(SERVICE, "MemoryMax=200M\n").doctor().expect(
        "containerd-limits",
        "warn",
        &["containerd.service:5"],
    );
    for line in ["MemoryMax=\"1G\"", "TasksMax=100 # note"] {
        node.write(
            SERVICE,
            format!("[Service]\nExecStart=/bin/containerd\nTasksMax=infinity\n{line}\n"),
        );
        node.doctor().expect(
            "containerd-limits",
            "warn",
            &["containerd.service:4", "has no effect"],
        );
    }
}

#[test]
fn a_handler_that_cannot_work_fails_once_it_is_the_default() {
    let gvisor = handler("odd", "ConfigPath = '/etc/runsc.toml'").replace("runc.v2", "runsc.v1");
    for (table, id, words) in [
        (
            handler("odd", "SystemdCgroup = true").replace("runc.v2", "runc.v1"),
            "containerd-config",
            "has removed",
        ),
        (handler("odd", "SystemdCgroup = 'true'"), "containerd-config", "without quotes"),
        (gvisor.clone(), "driver-agreement", "systemd-cgroup"),
    ] {
        let node = Sysroot::kubeadm();
        let doctor = || node.run("doctor --containerd-version 2.1");
        node.append(CONTAINERD, &table).write("/etc/runsc.toml", "[runsc_config]\n");
        assert_eq!(doctor().complaints(), [format!("{id}:warn")]);
        node.make_default("odd");
        doctor().expect(id, "fail", &[words]);
    }
    let node = Sysroot::kubeadm();
    node.append(CONTAINERD, &gvisor)
        .write("/etc/runsc.toml", "[runsc_config]\nsystemd-cgroup = 'true'");
    node.doctor().expect_healthy();
}

#[test]
fn containers_of_our_shim_without_their_handler_fail() {
    let node = Sysroot::kubeadm();
    node.write("/run/containerd/io.containerd.runtime.v2.task/k8s.io/a/cgward.json", "{}");
    node.doctor().expect("handler-served", "fail", &["no new container"]);
}
