//! Whether the kernel, the kubelet and systemd all support the kubelet's CPU period.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::kubelet::{DEFAULT_CPU_PERIOD, Stage};
use crate::{Node, Sourced};
use cgward_policy::finding::Status;
use cgward_policy::{CgroupVersion, Driver};

use super::driver::in_use;
use super::findings::*;

const KERNEL_BOUNDS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(1);
const SYSTEMD_KNOWS_PERIODS: u32 = 242;
const GATE: &str = "CustomCPUCFSQuotaPeriod";
/// The first kubelet that may not need the gate.
const GATE_ENDS: u32 = 36;

pub fn supported(node: &Node) -> CheckResult {
    let (kubelet, settings) = require_kubelet(node)?;
    let Sourced { value: period, source } = &settings.cpu_period;
    let complain = |status, trouble: &str, remedy: &str| {
        let message = format!("cpuCFSQuotaPeriod is {period:?} ({source}), {trouble}");
        Ok(vec![finding(status, message).at(source.origin()).with_remedy(remedy)])
    };
    if *period == DEFAULT_CPU_PERIOD {
        return pass("100ms, which every node supports");
    }
    if !KERNEL_BOUNDS.contains(period) {
        return complain(Status::Fail, "outside the kernel's bounds", "choose 1ms to 1s");
    }
    let open_gate = format!("add `{GATE}: true` to featureGates, or remove the period");
    match settings.gate(GATE, Stage::Alpha) {
        Some(true) => {}
        None if kubelet.version.is_none() => {
            return complain(Status::Warn, "which up to 1.35 needs a feature gate", &open_gate);
        }
        None if kubelet.is_at_least(GATE_ENDS) => {}
        _ => {
            return complain(
                Status::Fail,
                "which the kubelet refuses without its gate",
                &open_gate,
            );
        }
    }
    if !settings.enforces_cpu_limits() {
        return pass(format!("{period:?}, unused while cpuCFSQuota is false"));
    }
    if in_use(node)?.1.driver == Driver::Systemd {
        let unsure = if node.live.is_some() { unknown } else { skip };
        let systemd =
            node.init.systemd_version().ok_or_else(|| unsure("systemd's version is not known"))?;
        if systemd < SYSTEMD_KNOWS_PERIODS {
            let effect = match node.cgroup_version() == Some(CgroupVersion::V2) {
                true => "each reload resets it",
                false => "each reload resets it, and on cgroup v1 containers fail with EINVAL",
            };
            let trouble = format!("but runc tells systemd {systemd} of no period: {effect}");
            return complain(
                Status::Fail,
                &trouble,
                "remove the period, or use systemd 242 or later",
            );
        }
    }
    // The kernel's smallest quota is one millisecond.
    let least_millicores = 1_000_000u128.div_ceil(period.as_micros());
    pass(format!("{period:?} is supported; a limit under {least_millicores}m is raised to that"))
}
