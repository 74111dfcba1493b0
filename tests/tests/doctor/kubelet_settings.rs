//! The kubelet's flags, its cgroup settings, and its managers with their saved state.

use crate::sysroot::{KUBELET, Report, Sysroot};

const CPU_STATE: &str = "/var/lib/kubelet/cpu_manager_state";
const STATIC: &str = "cpuManagerPolicy: static\nreservedSystemCPUs: '0'";

fn with(settings: &str) -> Sysroot {
    let node = Sysroot::kubeadm();
    node.append(KUBELET, settings);
    node
}

fn with_options(options: &str) -> String {
    format!("{STATIC}\ncpuManagerPolicyOptions: {{{options}}}")
}

fn doctor(node: &Sysroot) -> Report {
    node.run("doctor --kubelet-version 1.34")
}

fn enforcing(whose: &str, cgroup: &str) -> String {
    format!(
        "enforceNodeAllocatable: [pods, {whose}-reserved]\n{whose}Reserved: {{memory: 1Gi}}\n{whose}ReservedCgroup: {cgroup}"
    )
}

#[test]
fn each_setting_that_stops_the_kubelet_is_named() {
    for (settings, id, words) in [
        ("enforceNodeAllocatable: [system-reserved]", "cgroups", "needs systemReservedCgroup"),
        ("enforceNodeAllocatable: [pod]", "cgroups", "does not know"),
        ("enforceNodeAllocatable: [none, pods]", "cgroups", "stand alone"),
        ("cgroupsPerQOS: false", "cgroups", "enforceNodeAllocatable: []"),
        ("systemCgroups: /system.slice", "cgroups", "cgroupRoot"),
        ("cgroupRoot: /pods.slice", "cgroups", "/pods.slice.slice"),
        (&enforcing("kube", "/system.slice/kubelet.service"), "cgroups", "/kubelet.service.slice"),
        ("kubeReserved: {memory: 1GB}", "cgroups", "no amount"),
        ("kubeReserved: {pids: '9'}", "cgroups", "cannot reserve"),
        ("kubeReserved: {cpu: 1}", "config", "in quotes"),
        ("podPidsLimit: 99999999", "cgroups", "no pod starts"),
        ("memorySwap: {swapBehavior: UnlimitedSwap}", "cgroups", "LimitedSwap"),
        ("cpuManagerPolicy: Static", "managers", "none, static"),
        ("cpuManagerPolicy: static", "managers", "no CPU is reserved"),
        ("cpuManagerPolicyOptions: {full-pcpus-only: 'true'}", "managers", "the policy is none"),
        ("reservedSystemCPUs: '0'\nkubeReservedCgroup: /a", "managers", "kubeReservedCgroup"),
        ("memoryManagerPolicy: Static", "managers", "100Mi"),
        ("maxPods: '110'", "config", "without quotes"),
        ("authentication: {webhook: {cacheTTL: 120}}", "config", "webhook.cacheTTL is 120"),
        ("featureGates: {NodeSwap: 'true'}", "config", "featureGates.NodeSwap"),
        ("featureGates: {CPUManager: true}", "config", "no longer has"),
        ("featureGates: {MemoryManager: false}", "config", "cannot be closed"),
        ("featureGates: {MemoryQOS: true}", "config", "spell it MemoryQoS"),
        ("evictionSoft: {memory.available: 1Gi}", "cgroups", "evictionSoftGracePeriod"),
        ("evictionHard: {memory.availble: 1Gi}", "cgroups", "spell it memory.available"),
        ("evictionHard: {memory.available: '0'}", "cgroups", "above 0"),
        ("evictionHard: {nodefs.available: 110%}", "cgroups", "up to 100"),
        ("evictionSoftGracePeriod: {pid.available: '90'}", "cgroups", "its unit"),
        ("qosReserved: {cpu: 50%}", "cgroups", "percentage of memory"),
        ("memoryThrottlingFactor: 90", "cgroups", "at most 1"),
        ("reservedMemory: [{numaNode: 0, limits: {cpu: 1}}]", "managers", "only memory"),
        (&with_options("full-cpus-only: 'true'"), "managers", "spell it full-pcpus-only"),
        (&with_options("full-pcpus-only: 'yes'"), "managers", "cannot be"),
        (&with_options("align-by-socket: 'true'"), "managers", "CPUManagerPolicyAlphaOptions"),
        ("topologyManagerScope: node", "managers", "container or pod"),
        (
            "topologyManagerPolicy: restricted\ntopologyManagerPolicyOptions: {max-allowable-numa-nodes: '4'}",
            "managers",
            "from 8",
        ),
        (
            "memoryManagerPolicy: Static\nreservedMemory: [{numaNode: 0, limits: {memory: 100Mi, hugepages-2Mi: 4Mi}}]",
            "managers",
            "take the huge pages out",
        ),
    ] {
        doctor(&with(settings)).expect(&format!("kubelet-{id}"), "fail", &["config.yaml:", words]);
    }
}

#[test]
fn the_settings_of_working_nodes_pass() {
    for settings in [
        STATIC,
        &with_options("full-pcpus-only: 'true', strict-cpu-reservation: 'false'"),
        "evictionSoft: {memory.available: 1Gi, nodefs.available: 0%}\nevictionSoftGracePeriod: {memory.available: 1m30s}",
        "featureGates: {MemoryManager: true, FromTheFuture: false}\nclusterDNS: [10.0.0.10]\nsyncFrequency: 0s",
        "cgroupRoot: /\nsystemCgroups: /system.slice\npodPidsLimit: -1\nmemorySwap: {}",
        "systemReservedCgroup: /system\nkubeReservedCgroup: /runtime",
        &enforcing("system", "/system.slice").replace("-reserved]", "-reserved-compressible]"),
        "cpuCFSQuotaPeriod: 10ms\nfeatureGates: {AllAlpha: true}",
        "memoryManagerPolicy: Static\nkubeReserved: {memory: 924Mi}\nreservedMemory: [{numaNode: 0, limits: {memory: 1Gi}}]",
    ] {
        doctor(&with(settings)).expect_healthy();
    }
}

#[test]
fn a_named_cgroup_needs_a_unit_that_makes_it_and_may_cap_the_daemons() {
    let node = with(&enforcing("kube", "/runtime.slice"));
    doctor(&node).expect("kubelet-cgroups", "warn", &["no unit here makes it"]);
    doctor(node.write(
        "/etc/systemd/system/containerd.service.d/a.conf",
        "[Service]\nSlice=runtime.slice",
    ))
    .expect_healthy();
    doctor(node.replace(KUBELET, "1Gi", "100Mi")).expect(
        "kubelet-cgroups",
        "warn",
        &["100Mi", "every shim"],
    );
    doctor(&with(&enforcing("system", "/system"))).expect(
        "kubelet-cgroups",
        "warn",
        &["/system.slice", "1Gi"],
    );
}

#[test]
fn saved_state_must_fit_the_settings_and_the_cpus() {
    let saved = |policy, cpus| {
        format!(r#"{{"policyName": "{policy}", "defaultCpuSet": "{cpus}", "checksum": 1}}"#)
    };
    let node = with(STATIC);
    node.write("/sys/devices/system/cpu/online", "0-3\n");
    doctor(node.write(CPU_STATE, saved("static", "0-3"))).expect_healthy();
    for (state, words) in [
        (saved("none", ""), "policy none"),
        (saved("static", "0-1"), "CPUs 0-1"),
        (String::new(), "damaged"),
    ] {
        doctor(node.write(CPU_STATE, state)).expect(
            "kubelet-managers",
            "fail",
            &[CPU_STATE, words, "drain"],
        );
    }
    let memory = CPU_STATE.replace("cpu", "memory");
    doctor(with("").write(&memory, saved("Static", ""))).expect(
        "kubelet-managers",
        "fail",
        &[&memory],
    );
}

#[test]
fn swap_stops_a_kubelet_that_does_not_allow_it() {
    let node = with("");
    doctor(node.write("/etc/fstab", "/swap.img none swap sw 0 0\n")).expect(
        "kubelet-cgroups",
        "warn",
        &["fstab:1"],
    );
    doctor(node.write("/proc/swaps", "Filename\n/swap.img file 1 0 -2\n")).expect(
        "kubelet-cgroups",
        "fail",
        &["swap is on"],
    );
    doctor(node.append(KUBELET, "failSwapOn: false")).expect_healthy();
}

#[test]
fn a_flag_that_does_not_exist_is_judged_by_the_version() {
    let node = Sysroot::kubeadm();
    let given = |flags: &str, version: &str| {
        node.write("/etc/default/kubelet", format!("KUBELET_EXTRA_ARGS={flags}"))
            .run(&format!("doctor --kubelet-version {version}"))
    };
    given("--container-runtime=remote --feature-gates=CPUManager=true", "1.26").expect_healthy();
    for (flags, version, status, words) in [
        ("--container-runtime=remote", "1.27", "fail", "remove the flag"),
        ("--pod-pids-limit=99", "1.30", "fail", "--pod-max-pids"),
        ("--shutdown-grace-period 9s", "1.30", "fail", "set shutdownGracePeriod"),
        ("--feature-gates=CPUManager=true", "1.33", "fail", "/etc/default/kubelet:1"),
        ("--feature-gates=NodeSwap", "1.33", "fail", "NAME=true"),
        ("--fail-swap-on false", "1.30", "fail", "--NAME=VALUE"),
        ("\u{2013}v=2", "1.30", "fail", "U+2013"),
        ("--from-the-future", "1.34", "fail", "--help"),
        ("--from-the-future", "1.40", "warn", "--help"),
    ] {
        given(flags, version).expect("kubelet-config", status, &[words]);
    }
}

#[test]
fn another_api_version_is_refused_and_a_pass_says_what_was_not_checked() {
    let node = with("");
    doctor(&node).expect("kubelet-config", "pass", &["only those about resources"]);
    doctor(node.replace(KUBELET, "v1beta1", "v1")).expect("kubelet-config", "fail", &["v1beta1"]);
}
