//! Whether the kubelet can have its controllers, and keep them.

use cgward_node::Node;
use cgward_node::cgroups::Veto;
use cgward_node::live::controllers::{NEEDED_V2, Withheld, needed};
use cgward_policy::finding::{Finding, Status};
use cgward_policy::{CgroupVersion, Driver};

use super::verdict::{
    self, Detail, Verdict, finding, observed, of_problem, or_pass, pass, skip, some_of,
};

/// The first kubelet that asks systemd for cpuset, and then only without a CPU manager policy.
const KUBELET_PINS_CPUSET: u32 = 32;

pub fn available(node: &Node) -> Verdict {
    node.vetoes.as_ref().map_err(of_problem)?;
    let vetoes = harmful_vetoes(node);
    let mut findings: Vec<Finding> = vetoes.iter().map(|veto| vetoed(veto)).collect();
    if node.live.is_none() && !findings.is_empty() {
        return Ok(findings);
    }
    let live = verdict::live(node)?;
    let version = *observed(&live.cgroup_version)?;
    let is_explained = |controller: &str, cause: &Withheld| {
        matches!(cause, Withheld::Ancestor(_)) && vetoes.iter().any(|v| v.controller == controller)
    };
    let missing = live.withheld.iter().filter(|(name, cause)| !is_explained(name, cause));
    findings.extend(missing.map(|(controller, cause)| withheld(controller, cause)));
    or_pass(findings, needed(version).join(", "))
}

/// The `DisableControllers` entries that take a needed controller from pods.
pub fn harmful_vetoes(node: &Node) -> Vec<&Veto> {
    let vetoes = node.vetoes.iter().flatten();
    vetoes.filter(|veto| NEEDED_V2.contains(&veto.controller.as_str())).collect()
}

/// The faults that come from a unit's settings, and that a drop-in can therefore correct.
pub fn caused_by_units(node: &Node) -> Vec<Finding> {
    let missing = node.live.iter().flat_map(|live| &live.withheld);
    let undelegated = missing.filter(|(_, cause)| matches!(cause, Withheld::UserService(_)));
    let undelegated = undelegated.map(|(controller, cause)| withheld(controller, cause));
    harmful_vetoes(node).into_iter().map(vetoed).chain(undelegated).collect()
}

fn vetoed(Veto { slice, controller, origin }: &Veto) -> Finding {
    let message = format!("{controller} is withheld by DisableControllers on {slice} ({origin})");
    finding(Status::Fail, message)
        .at([origin])
        .with_remedy("run `cgward fix controllers-available`")
}

fn withheld(controller: &str, cause: &Withheld) -> Finding {
    let (why, remedy) = match cause {
        Withheld::KernelArgument(argument) => (
            format!("the kernel argument {argument} turns it off"),
            "remove that argument, and reboot".to_owned(),
        ),
        Withheld::NotInKernel => (
            "the kernel lacks it".to_owned(),
            format!("boot with cgroup_enable={controller}, or use a kernel built with it"),
        ),
        Withheld::NotMounted => (
            "its hierarchy is not mounted".to_owned(),
            format!("mount it under /sys/fs/cgroup/{controller} at boot"),
        ),
        Withheld::BoundToV1 => (
            "a cgroup v1 hierarchy holds it".to_owned(),
            format!("boot with cgroup_no_v1={controller}, or stop what mounts that hierarchy"),
        ),
        Withheld::OuterNamespace => (
            "the cgroup namespace that this node runs in was not given it".to_owned(),
            "on the outer host, delegate it to the unit or user that runs this node".to_owned(),
        ),
        Withheld::UserService(service) => (
            format!("{service} is not delegated it"),
            "run `cgward fix controllers-available` through sudo, then log in again".to_owned(),
        ),
        Withheld::Ancestor(cgroup) => (
            format!("{cgroup}/cgroup.subtree_control does not pass it down to the pods"),
            "run `cgward fix controllers-pinned`, then restart the kubelet".to_owned(),
        ),
    };
    finding(Status::Fail, format!("{controller} is missing: {why}")).with_remedy(remedy)
}

pub fn pinned(node: &Node) -> Verdict {
    let live = verdict::live(node)?;
    if !node.init.is_systemd() || *observed(&live.cgroup_version)? == CgroupVersion::V1 {
        return Err(skip("only systemd on cgroup v2 takes controllers away"));
    }
    let pins = observed(&live.pins)?;
    let slice = node.tree().parent_slice();
    let at_risk = pins.iter().filter(|(controller, pin)| {
        let is_managed =
            **controller != "cpuset" || node.init.systemd_version().is_none_or(|v| v >= 244);
        is_managed
            && pin.unit.is_none()
            && (pin.is_enabled || kubelet_leaves_unasked(node, controller))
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
    or_pass(findings.collect(), format!("held: {}", some_of(held)))
}

/// Whether the kubelet will enable a controller behind systemd's back.
fn kubelet_leaves_unasked(node: &Node, controller: &str) -> bool {
    let (Some(kubelet), Some(settings)) = (&node.kubelet, node.settings()) else { return false };
    let asks_for_cpuset = kubelet.is_at_least(KUBELET_PINS_CPUSET) && !settings.has_static_cpus;
    node.tree().driver == Driver::Cgroupfs || (controller == "cpuset" && !asks_for_cpuset)
}

pub fn realtime(node: &Node) -> Verdict {
    let live = verdict::live(node)?;
    if *observed(&live.cgroup_version)? == CgroupVersion::V1 {
        return Err(skip("only cgroup v2 is affected"));
    }
    let blockers = &live.realtime.blockers;
    if blockers.is_empty() {
        return pass("no realtime thread keeps the cpu controller off");
    }
    let threads =
        some_of(blockers.iter().map(|(name, pid, cgroup)| format!("{name} ({pid}) in {cgroup}")));
    let (status, effect) = match live.realtime.is_grouped {
        Some(true) => (Status::Fail, "keep the cpu controller from being enabled"),
        _ => (Status::Warn, "keep the cpu controller off if the kernel has CONFIG_RT_GROUP_SCHED"),
    };
    let remedy = "run them without realtime priority, or boot with rt_group_sched=0 (Linux 6.16)";
    Ok(vec![finding(status, format!("realtime threads {effect}: {threads}")).with_remedy(remedy)])
}
