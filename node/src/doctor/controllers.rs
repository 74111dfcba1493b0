//! Whether the kubelet can have its controllers, and keep them.

use crate::Node;
use crate::cgroups::DisabledController;
use crate::live::controllers::{MissingCause, NEEDED_V2, needed};
use cgward_policy::finding::{Finding, Status};
use cgward_policy::{CgroupVersion, Driver};

use super::findings::*;

/// From this minor version on, the kubelet asks systemd for cpuset, unless it has a CPU manager
/// policy.
const KUBELET_PINS_CPUSET: u32 = 32;

pub fn available(node: &Node) -> CheckResult {
    node.disabled_controllers.as_ref().map_err(of_problem)?;
    let disabled = needed_but_disabled(node);
    let mut findings: Vec<Finding> = disabled.iter().copied().map(disabled_by_slice).collect();
    let is_explained = |name: &str, cause: &MissingCause| {
        matches!(cause, MissingCause::Ancestor(_))
            && disabled.iter().any(|each| each.controller == name)
    };
    let unexplained =
        node.missing_controllers.iter().filter(|(name, cause)| !is_explained(name, cause));
    findings.extend(unexplained.map(|(controller, cause)| missing(node, controller, cause)));
    if !findings.is_empty() {
        return Ok(findings);
    }
    let version = *observed(&require_live(node)?.cgroup_version)?;
    pass(needed(version).join(", "))
}

/// The `DisableControllers` entries that take from pods a controller that they need.
pub fn needed_but_disabled(node: &Node) -> Vec<&DisabledController> {
    let disabled = node.disabled_controllers.iter().flatten();
    disabled.filter(|each| NEEDED_V2.contains(&each.controller.as_str())).collect()
}

/// The faults that come from a unit's settings, and that a drop-in can therefore correct.
pub fn caused_by_units(node: &Node) -> Vec<Finding> {
    let causes = node.missing_controllers.iter();
    let undelegated = causes.filter(|(_, cause)| matches!(cause, MissingCause::UserService(_)));
    let undelegated = undelegated.map(|(controller, cause)| missing(node, controller, cause));
    needed_but_disabled(node).into_iter().map(disabled_by_slice).chain(undelegated).collect()
}

fn disabled_by_slice(disabled: &DisabledController) -> Finding {
    let DisabledController { slice, controller, origin } = disabled;
    let message = format!("{controller} is withheld by DisableControllers on {slice} ({origin})");
    finding(Status::Fail, message)
        .at([origin])
        .with_remedy("run `cgward fix controllers-available`")
}

fn missing(node: &Node, controller: &str, cause: &MissingCause) -> Finding {
    let (why, remedy) = match cause {
        // The firmware adds the argument that turns it off, so there is none to remove.
        MissingCause::KernelArgument(_) | MissingCause::NotInKernel
            if let Some(file) = &node.kernel.pi_arguments =>
        {
            (
                "a Raspberry Pi boots with it turned off".to_owned(),
                format!(
                    "add cgroup_enable={controller} at the end of the first line of {}, and reboot",
                    file.display()
                ),
            )
        }
        MissingCause::KernelArgument(argument) => (
            format!("the kernel argument {argument} turns it off"),
            "remove that argument, and reboot".to_owned(),
        ),
        MissingCause::NotInKernel => (
            "the kernel lacks it".to_owned(),
            format!("boot with cgroup_enable={controller}, or use a kernel built with it"),
        ),
        MissingCause::NotMounted => (
            "its hierarchy is not mounted".to_owned(),
            format!("mount it under /sys/fs/cgroup/{controller} at boot"),
        ),
        MissingCause::BoundToV1 => (
            "a cgroup v1 hierarchy holds it".to_owned(),
            format!("boot with cgroup_no_v1={controller}, or stop what mounts that hierarchy"),
        ),
        MissingCause::OuterNamespace => (
            "the cgroup namespace that this node runs in was not given it".to_owned(),
            "on the outer host, delegate it to the unit or user that runs this node".to_owned(),
        ),
        MissingCause::UserService(service) => (
            format!("{service} is not delegated it"),
            "run `cgward fix controllers-available` through sudo, then log in again".to_owned(),
        ),
        MissingCause::Ancestor(cgroup) => (
            format!("{cgroup}/cgroup.subtree_control does not pass it down to the pods"),
            "run `cgward fix controllers-pinned`, then restart the kubelet".to_owned(),
        ),
    };
    finding(Status::Fail, format!("{controller} is missing: {why}")).with_remedy(remedy)
}

pub fn pinned(node: &Node) -> CheckResult {
    let live = require_live(node)?;
    if !node.init.is_systemd() || *observed(&live.cgroup_version)? == CgroupVersion::V1 {
        return Err(skip("only systemd on cgroup v2 takes controllers away"));
    }
    let pins = observed(&live.pins)?;
    let slice = node.kubepods_tree().parent_slice();
    let at_risk = pins.iter().filter(|(controller, pin)| {
        let is_managed = **controller != "cpuset" || node.systemd_manages_cpuset() != Some(false);
        is_managed
            && pin.unit.is_none()
            && (pin.is_enabled || kubelet_bypasses_systemd(node, controller))
    });
    let findings = at_risk.map(|(controller, pin)| {
        let (status, state) = match (node.may_run_pods(None), pin.is_enabled) {
            (true, true) => (Status::Warn, "only running pods hold"),
            (false, true) => (Status::Fail, "cgroup.subtree_control lists"),
            (_, false) => (Status::Fail, "the kubelet needs"),
        };
        let message = format!(
            "{state} {controller} in {slice}, but no service or slice asks for it: systemd will \
             take it away while the kubelet starts"
        );
        finding(status, message).with_remedy("run `cgward fix controllers-pinned`")
    });
    let held =
        pins.iter().filter_map(|(name, pin)| Some(format!("{name} by {}", pin.unit.as_ref()?)));
    or_pass(findings.collect(), format!("held: {}", first_few(held)))
}

/// Whether the kubelet enables this controller itself, without asking systemd for it.
fn kubelet_bypasses_systemd(node: &Node, controller: &str) -> bool {
    let (Some(kubelet), Some(settings)) = (&node.kubelet, node.settings()) else { return false };
    let asks_for_cpuset = kubelet.is_at_least(KUBELET_PINS_CPUSET) && !settings.has_static_cpus();
    node.kubepods_tree().driver == Driver::Cgroupfs || (controller == "cpuset" && !asks_for_cpuset)
}

pub fn realtime(node: &Node) -> CheckResult {
    let live = require_live(node)?;
    if *observed(&live.cgroup_version)? == CgroupVersion::V1 {
        return Err(skip("only cgroup v2 is affected"));
    }
    let blockers = &live.realtime.blockers;
    if blockers.is_empty() {
        return pass("no realtime thread keeps the cpu controller off");
    }
    let threads =
        first_few(blockers.iter().map(|(name, pid, cgroup)| format!("{name} ({pid}) in {cgroup}")));
    let (status, effect) = match live.realtime.is_grouped {
        Some(true) => (Status::Fail, "keep the cpu controller from being enabled"),
        _ => (Status::Warn, "keep the cpu controller off if the kernel has CONFIG_RT_GROUP_SCHED"),
    };
    let remedy = "run them without realtime priority, or boot with rt_group_sched=0 (Linux 6.16)";
    Ok(vec![finding(status, format!("realtime threads {effect}: {threads}")).with_remedy(remedy)])
}
