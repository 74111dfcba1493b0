//! Whether the kubelet, each handler and the init system fit together.

use crate::containerd::Handler;
use crate::drivers::{DriverSetup, Evidence, KubeletDriver};
use crate::{Init, Node, Origin};
use cgward_policy::Driver;
use cgward_policy::config::{Rule, RuleAction};
use cgward_policy::finding::{Finding, Status};

use super::findings::*;
use super::manual_steps::{self, place_of, switch_steps};

pub fn agreement(node: &Node) -> CheckResult {
    let (running, kubelet) = in_use(node)?;
    let mut findings = Vec::new();
    let mut agreeing = 0;
    for handler in &running.handlers.all {
        if handler.options_problem.is_some() {
            let check = if handler.is_ours() { "handler-served" } else { "containerd-config" };
            let reason = format!("handler {:?} has no known driver; see {check}", handler.name);
            let is_idle = !handler.is_ours() && !node.depends_on_handler(&handler.name);
            findings.push(
                if is_idle { skip(reason) } else { unknown(reason) }.about_handler(&handler.name),
            );
        } else if let Some((driver, origin)) = &handler.runsc {
            findings.extend(
                (*driver != kubelet.driver)
                    .then(|| runsc_mismatch(node, handler, origin, &kubelet)),
            );
        } else if handler.disagrees_with(kubelet.driver) {
            findings.push(mismatch(node, handler, &kubelet));
        } else if handler.has_driver() {
            agreeing += 1;
        } else {
            let Handler { name, runtime_type, .. } = handler;
            let reason = format!("handler {name:?} is of type {runtime_type:?}, not runc");
            findings.push(skip(reason).about_handler(name));
        }
    }
    if let Some(configured) = node.configured() {
        findings.extend(pending(node, &running, &configured, kubelet.driver));
        findings.extend(pods_in_other_tree(node, &configured));
    }
    findings.extend(overridden(node, &kubelet));
    or_pass(
        findings,
        format!("the kubelet and {} use {}", count(agreeing, "handler"), kubelet.driver),
    )
}

/// The handlers as they run, and the driver of the kubelet that uses them.
pub fn in_use(node: &Node) -> Result<(DriverSetup<'_>, KubeletDriver), Box<Finding>> {
    require_kubelet(node)?;
    let running = require_running(node)?;
    let kubelet = running.kubelet.clone().ok_or_else(|| {
        let reason =
            format!("{} gives the kubelet its driver, in no file that is here", node.layout.name);
        Box::new(
            unknown(reason)
                .with_remedy("run on the started node, or set the driver in its configuration"),
        )
    })?;
    Ok((running, kubelet))
}

fn mismatch(node: &Node, handler: &Handler, kubelet: &KubeletDriver) -> Finding {
    let written = node.as_written(handler);
    let place = place_of(node, written.unwrap_or(handler));
    let evidence = match written.map(|written| (&written.driver_origin, &written.similar_key)) {
        Some((Some(origin), _)) => origin.to_string(),
        Some((None, Some(miss))) if handler.options_file.is_none() => {
            format!("SystemdCgroup at {miss} is misspelt, or outside the options table")
        }
        Some((None, _)) => format!("SystemdCgroup is not set in {place}"),
        None => "as loaded; its file has changed since".to_owned(),
    };
    let is_corrected =
        handler.runs_our_shim() && node.config().action(Rule::Driver) == RuleAction::Repair;
    let (status, effect) = match kubelet.driver {
        _ if is_corrected => (Status::Warn, "the shim corrects it for each pod"),
        driver => (status_of_handler(node, &handler.name), effect_under(driver)),
    };
    let message = format!(
        "handler {:?} uses {} ({evidence}) but the kubelet uses {} ({}): {effect}",
        handler.name, handler.driver, kubelet.driver, kubelet.evidence
    );
    let restart = node.containerd.launch.restart_command();
    let by_fix = |written: &Handler| match written.options_file {
        Some(_) => "run `cgward fix driver-agreement`".into(),
        None => "run `cgward fix driver-agreement`, then restart containerd".into(),
    };
    let remedy = match written {
        Some(it) => manual_steps::for_handler(node, it, kubelet.driver).unwrap_or(by_fix(it)),
        None if node.may_run_pods(Some(&handler.name)) => format!("drain the node, then {restart}"),
        None => restart,
    };
    let found = finding(status, message).at([&place]).at(&kubelet_place(node, kubelet));
    found.about_handler(&handler.name).with_remedy(remedy)
}

fn effect_under(kubelet: Driver) -> &'static str {
    match kubelet {
        Driver::Systemd => "its containers run outside their pods' limits",
        Driver::Cgroupfs => "its pods cannot start",
    }
}

fn runsc_mismatch(
    node: &Node,
    handler: &Handler,
    origin: &Origin,
    kubelet: &KubeletDriver,
) -> Finding {
    let KubeletDriver { driver, evidence } = kubelet;
    let (name, effect) = (&handler.name, effect_under(*driver));
    let message = format!(
        "runsc of handler {name:?} ({origin}) does not use the kubelet's driver, {driver} ({evidence}): {effect}"
    );
    let remedy = format!(
        "set systemd-cgroup = \"{}\" under [runsc_config], in the file that the handler's ConfigPath names",
        *driver == Driver::Systemd
    );
    finding(status_of_handler(node, name), message)
        .at([origin])
        .about_handler(name)
        .with_remedy(remedy)
}

fn kubelet_place(node: &Node, kubelet: &KubeletDriver) -> Option<Origin> {
    let main_file = || node.settings()?.main_file.as_ref().map(Origin::file);
    kubelet.evidence.origin().cloned().or_else(main_file)
}

/// Disagreements that are in the files, but not yet loaded.
fn pending(
    node: &Node,
    running: &DriverSetup<'_>,
    configured: &DriverSetup<'_>,
    in_use: Driver,
) -> Vec<Finding> {
    let Some(next) = &configured.kubelet else { return Vec::new() };
    let is_reported =
        |name| running.handlers.get(name).is_some_and(|now| now.disagrees_with(in_use));
    let handlers = configured.handlers.all.iter();
    let handlers = handlers.filter(|h| h.disagrees_with(next.driver) && !is_reported(&h.name));
    handlers
        .map(|handler| {
            let place = place_of(node, handler);
            let message = format!(
                "after the next restart, handler {:?} will use {} ({place}) but the kubelet {} ({})",
                handler.name, handler.driver, next.driver, next.evidence
            );
            let found = finding(Status::Warn, message).at([&place]).at(&kubelet_place(node, next));
            let remedy = "make them agree before restarting containerd or the kubelet";
            found.about_handler(&handler.name).with_remedy(remedy)
        })
        .collect()
}

/// Pods in a tree that the kubelet will not look at once it restarts.
fn pods_in_other_tree(node: &Node, configured: &DriverSetup<'_>) -> Option<Finding> {
    let next = configured.kubelet.as_ref()?;
    let tree = node.pods_outside(next.driver)?;
    let message = format!(
        "{} under {}, the tree of the {} driver, but the kubelet starts with {} ({})",
        count(tree.running_pods, "running pod"),
        tree.path(),
        tree.driver,
        next.driver,
        next.evidence
    );
    let remedy =
        format!("change that back to {}; or {}", tree.driver, switch_steps(node, next.driver));
    Some(finding(Status::Fail, message).at(&kubelet_place(node, next)).with_remedy(remedy))
}

fn overridden(node: &Node, kubelet: &KubeletDriver) -> Option<Finding> {
    let chosen =
        node.settings()?.driver.as_ref().filter(|chosen| chosen.value != kubelet.driver)?;
    let message = format!(
        "the kubelet is set to {} ({}) but uses {} ({})",
        chosen.value, chosen.source, kubelet.driver, kubelet.evidence
    );
    let found =
        finding(Status::Warn, message).at(chosen.source.origin()).at(kubelet.evidence.origin());
    let remedy = manual_steps::cause_to_remove(node, None).unwrap_or_else(|| {
        format!("set the kubelet to {}; or {}", kubelet.driver, switch_steps(node, chosen.value))
    });
    matches!(kubelet.evidence, Evidence::Runtime(_)).then(|| found.with_remedy(remedy))
}

pub fn init_system(node: &Node) -> CheckResult {
    let (_, kubelet) = in_use(node)?;
    let KubeletDriver { driver, evidence } = &kubelet;
    let (status, wanted, trouble) = match (node.init, driver) {
        (Init::Unknown, _) => return Err(skip("the files do not show which init system runs")),
        (Init::Systemd(_), Driver::Cgroupfs) => {
            (Status::Warn, Driver::Systemd, "on a systemd host, so two managers share one tree")
        }
        (Init::Other, Driver::Systemd) => {
            (Status::Fail, Driver::Cgroupfs, "but systemd does not run, so no pod can start")
        }
        (init, _) => return pass(format!("the {driver} driver suits a node with {init}")),
    };
    let remedy = manual_steps::for_node(node, wanted).unwrap_or_else(|| {
        "run `cgward fix driver-init-system`, then restart containerd and the kubelet".into()
    });
    let message = format!("the kubelet uses {driver} ({evidence}) {trouble}");
    Ok(vec![finding(status, message).at(&kubelet_place(node, &kubelet)).with_remedy(remedy)])
}
