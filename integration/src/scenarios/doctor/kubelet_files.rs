//! cgward reads the kubelet's configuration file as the kubelet does.

use super::{KUBELET_CONFIG, having};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("doctor/kubelet-spellings", kubelet_spellings).long_on(&["kubelet"]),
    Scenario::single("doctor/kubelet-grace", kubelet_grace).long_on(&["kubelet"]),
    Scenario::single("doctor/kubelet-starts", kubelet_starts).long_on(&["kubelet", "kubelet-1.37"]),
];

/// Settings for the kubelet's file. One that begins with a dash is flags instead.
const SAMPLE: &[&str] = &[
    "",
    "enforceNodeAllocatable: [pods, system-reserved]",
    "enforceNodeAllocatable: [pod]",
    "enforceNodeAllocatable: [pods, pods]",
    "enforceNodeAllocatable: [none, pods]",
    "cgroupsPerQOS: false",
    "systemCgroups: /system.slice",
    "cgroupRoot: /absent",
    "cgroupRoot: /system.slice",
    "enforceNodeAllocatable: [kube-reserved]\nkubeReserved: {cpu: 100m}\nkubeReservedCgroup: /system.slice/kubelet.service",
    "enforceNodeAllocatable: [system-reserved]\nsystemReserved: {cpu: 100m}\nsystemReservedCgroup: /system",
    "kubeReserved: {cpu: 1}",
    "kubeReserved: {memory: 1GB}",
    "kubeReserved: {pids: '9'}",
    "kubeReserved: {memory: 1Ti}",
    "memorySwap: {swapBehavior: UnlimitedSwap}",
    "cpuManagerPolicy: Static",
    "cpuManagerPolicy: static",
    "cpuManagerPolicy: static\nreservedSystemCPUs: '0'",
    "cpuManagerPolicyOptions: {full-pcpus-only: 'true'}",
    "reservedSystemCPUs: '7'",
    "reservedSystemCPUs: '0'\nkubeReservedCgroup: /system.slice",
    "topologyManagerPolicy: single",
    "memoryManagerPolicy: Static\nreservedMemory: [{numaNode: 0, limits: {memory: 2Mi}}]",
    "memoryManagerPolicy: Static\nreservedMemory: [{numaNode: 0, limits: {memory: 1Mi}}]",
    "maxPods: '110'",
    "authentication: {webhook: {enabled: false, cacheTTL: 120}}",
    "featureGates: {CPUManager: true}",
    "featureGates: {SidecarContainers: false}",
    "featureGates: {MemoryQOS: true}",
    "evictionSoft: {memory.available: 2Mi}",
    "evictionHard: {memory.availble: 1Mi}",
    "evictionHard: {memory.available: '0'}",
    "evictionSoftGracePeriod: {pid.available: '90'}",
    "evictionMinimumReclaim: {memory.available: 0%}",
    "qosReserved: {cpu: 50%}",
    "memoryThrottlingFactor: 90",
    "reservedMemory: [{numaNode: 0, limits: {cpu: 1}}]",
    "memoryManagerPolicy: Static\nreservedMemory: [{numaNode: 0, limits: {memory: 1Mi, hugepages-2Mi: 4Mi}}]",
    "cpuManagerPolicy: static\nreservedSystemCPUs: '0'\ncpuManagerPolicyOptions: {full-cpus-only: 'true'}",
    "cpuManagerPolicy: static\nreservedSystemCPUs: '0'\ncpuManagerPolicyOptions: {align-by-socket: 'true'}",
    "topologyManagerScope: node",
    "topologyManagerPolicy: restricted\ntopologyManagerPolicyOptions: {max-allowable-numa-nodes: '4'}",
    "--feature-gates=NodeSwap",
    "cpuCFSQuotaPeriod: 10ms",
    "cpuCFSQuotaPeriod: 10ms\nfeatureGates: {AllAlpha: true}",
    "--container-runtime=remote",
    "--fail-swap-on false",
    "--pod-pids-limit=99",
    "--pod_max_pids 99",
];

/// `doctor` fails exactly where the real kubelet does not get as far as running pods.
fn kubelet_starts(t: &Trial) -> Result<()> {
    const FORGET: &str = "rm -f /var/lib/kubelet/*_manager_state";
    const STATIC: &str = "cpuManagerPolicy: static\nreservedSystemCPUs: '0'";
    let original = t.read(KUBELET_CONFIG)?;
    t.sh("systemctl stop kubelet; rm /etc/kubernetes/manifests/*")?;
    let with_state = [
        (STATIC, ":"),
        (
            "",
            r#"echo '{"policyName": "static", "checksum": 1}' >/var/lib/kubelet/cpu_manager_state"#,
        ),
        ("", "cd /var/lib/kubelet; rm cpu_manager_state; : >memory_manager_state"),
        ("failSwapOn: true", "rm -f /var/lib/kubelet/*_manager_state; swapon /swap"),
    ];
    // In 1.37 `AllAlpha` opens gates that need others, and `doctor` does not know which need which.
    let applies = |settings: &&&str| t.node.name == "kubelet" || !settings.contains("AllAlpha");
    // The last of the sample leaves the state of the default policy.
    let cases = SAMPLE.iter().filter(applies).map(|&settings| (settings, FORGET)).chain(with_state);
    let (mut differences, mut started, mut tried) = (Vec::new(), 0, 0);
    for (settings, preparation) in cases {
        let (flags, lines) =
            if settings.starts_with('-') { (settings, "") } else { ("", settings) };
        t.write(KUBELET_CONFIG, format!("{original}\n{lines}\n"))?;
        t.sh(format!(
            "{preparation}; echo KUBELET_EXTRA_ARGS={} >/etc/default/kubelet",
            quote(flags)
        ))?;
        let report = t.cgward("doctor")?;
        let checks = ["kubelet-config", "kubelet-cgroups", "kubelet-managers", "cpu-period"];
        let failures = checks.map(|id| having(&report, id, "fail")).concat();
        let outcome = t.try_sh(format!(
            "set -- {flags}\n{}",
            include_str!("../../../guest/tools/try-kubelet.sh")
        ))?;
        (started, tried) = (started + usize::from(outcome.code == 0), tried + 1);
        if failures.is_empty() != (outcome.code == 0) {
            differences.push(format!(
                "{settings:?}: we say {}; the kubelet: {}",
                json!(failures),
                outcome.stdout
            ));
        }
    }
    t.note(format!("the kubelet started with {started} of {tried} settings"));
    ensure!(differences.is_empty(), "{}", differences.join("\n"));
    // Both would also agree on a file that the scenario itself has broken.
    ensure_eq("the settings with which the kubelet started", started, 6)
}

fn band(seconds: &str) -> String {
    format!(r#""shutdownGracePeriodByPodPriority": [{{"shutdownGracePeriodSeconds": {seconds}}}]"#)
}

fn kubelet_grace(t: &Trial) -> Result<()> {
    t.sh("systemctl stop kubelet")?;
    for settings in [
        "shutdownGracePeriod: 9s\nshutdownGracePeriodCriticalPods: 9s",
        "shutdownGracePeriod: 9s\nshutdownGracePeriodCriticalPods: 10s",
        "shutdownGracePeriodCriticalPods: 10s",
        "shutdownGracePeriod: 500ms",
        &format!("shutdownGracePeriod: 9s\n{}", band("40")),
        &format!("shutdownGracePeriod: 0s\n{}", band("40")),
        "shutdownGracePeriod: 9s\nfeatureGates:\n  GracefulNodeShutdown: false\n  \
         GracefulNodeShutdownBasedOnPodPriority: false",
    ] {
        let head = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration";
        t.write(KUBELET_CONFIG, format!("{head}\n{settings}\n"))?;
        let said = refusal(t)?;
        let ours = !having(&t.cgward("doctor --sysroot /")?, "kubelet-config", "fail").is_empty();
        let what = format!("whether we refuse {settings:?}, of which the kubelet says {said}");
        ensure_eq(&what, ours, said.contains("shutdownGracePeriod"))?;
    }
    Ok(())
}

/// With a flag that it refuses, the kubelet lists all that is wrong, and does not start.
fn refusal(t: &Trial) -> Result<String> {
    Ok(t.try_sh(format!("kubelet --config {KUBELET_CONFIG} --event-qps=-1"))?.stderr)
}

/// The kubelet validates after loading. Given a period that it refuses, it says what it has read.
fn kubelet_spellings(t: &Trial) -> Result<()> {
    let yaml = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\ncpuCFSQuotaPeriod: 7s\n";
    let json = "{\n\t\"apiVersion\": \"kubelet.config.k8s.io/v1beta1\",\n\t\"kind\": \"KubeletConfiguration\",\n\t\"cpuCFSQuotaPeriod\": \"7s\"\n}\n";
    let utf16 = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spellings = [
        yaml.to_owned(),
        format!("\u{feff}# note\n---\n{yaml}").replace('\n', "\r\n"),
        yaml.replace("7s", "'7s' # note"),
        yaml.replace("7s", "7"),
        yaml.replace("7s", "7 s"),
        yaml.replace("cpuCFSQuotaPeriod", "CpuCFSQuotaPeriod"),
        yaml.replace("7s", "8s\ncpuCFSQuotaPeriod: 7s"),
        yaml.replace("kind", "#kind"),
        yaml.replace("kind", "\tkind"),
        format!("{yaml}---\ncpuCFSQuotaPeriod: 8s\n"),
        String::new(),
        json.to_owned(),
        format!("\u{feff}{json}").replace('\n', "\r\n"),
        json.replace("7s\"", "7s\","),
        json.replace("7s\"", "7s\" // note"),
        format!("{{{}}}", yaml.trim().replace('\n', ", ")),
        format!("{yaml}{}", band("40.0")),
        format!("{yaml}{}", band("null")),
        json.replace("7s\"", &format!("7s\", {}", band("40.0"))),
    ];
    t.sh("systemctl stop kubelet")?;
    let mut differences = Vec::new();
    for bytes in spellings.map(String::into_bytes).into_iter().chain([utf16]) {
        t.write(KUBELET_CONFIG, &bytes)?;
        let said = refusal(t)?;
        let theirs = (said.contains("failed to load kubelet config"), said.contains("{7s}"));
        let report = t.cgward("doctor --sysroot /")?;
        let is_refused = !having(&report, "kubelet-config", "fail").is_empty();
        let periods = having(&report, "cpu-period", "fail");
        let ours =
            (is_refused, periods.iter().any(|finding| finding.to_string().contains("is 7s")));
        if ours != theirs {
            let text = String::from_utf8_lossy(&bytes).into_owned();
            differences
                .push(format!("{text:?}: we (refuse, read 7s) = {ours:?}; the kubelet: {said}"));
        }
    }
    ensure!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}
