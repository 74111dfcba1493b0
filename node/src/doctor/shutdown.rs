//! Whether the kubelet gets the time that it wants to stop pods at shutdown.

use std::time::Duration;

use crate::{Init, Kubelet, Node, Sourced};
use cgward_policy::finding::{Finding, Status};

use super::findings::*;

fn configured(node: &Node) -> Result<(&Kubelet, &Sourced<Duration>), Box<Finding>> {
    let (kubelet, settings) = require_kubelet(node)?;
    let grace = settings.shutdown_grace.as_ref();
    Ok((kubelet, grace.ok_or_else(|| skip("graceful shutdown is not configured"))?))
}

pub fn delay(node: &Node) -> CheckResult {
    let (_, Sourced { value: grace, source: asked }) = configured(node)?;
    if node.init == Init::Other {
        let message = format!("the kubelet wants {grace:?} ({asked}), but this node has no logind");
        let remedy = "drain the node before a shutdown, and remove the setting";
        return Ok(vec![finding(Status::Warn, message).at(asked.origin()).with_remedy(remedy)]);
    }
    let now = &node.logind.as_ref().map_err(of_problem)?.delay;
    let Sourced { value: delay, source } =
        &node.logind_after_kubelet.as_ref().map_err(of_problem)?.delay;
    if now.value >= *grace {
        return pass(format!(
            "logind allows {} ({source}); the kubelet wants {grace:?}",
            format_duration(*delay)
        ));
    }
    if delay >= grace {
        return pass(format!("the kubelet wants {grace:?}, and its own drop-in will win"));
    }
    let message = format!(
        "the kubelet wants {grace:?} ({asked}), but logind allows {} ({source}) even after the \
         kubelet writes 99-kubelet.conf: pods get no time at all",
        format_duration(*delay)
    );
    let found = finding(Status::Fail, message).at(source.origin()).at(asked.origin());
    Ok(vec![found.with_remedy("run `cgward fix shutdown-delay`, then restart the kubelet")])
}

pub fn inhibitor(node: &Node) -> CheckResult {
    let live = require_live(node)?;
    let (kubelet, Sourced { value: grace, source }) = configured(node)?;
    if !kubelet.is_running() {
        return Err(skip("the kubelet is not running"));
    }
    if !node.init.is_systemd() {
        return Err(skip("this node has no logind"));
    }
    let holds_lock = observed(&live.shutdown_delayers)?.iter().any(|who| who == "kubelet");
    let loaded = *observed(&live.logind_delay)?;
    let trouble = match holds_lock {
        true if loaded >= *grace => {
            return pass(format!("the kubelet holds a lock for {}", format_duration(loaded)));
        }
        true => format!("logind honours its lock for only {}", format_duration(loaded)),
        false => "it holds no delay lock, and tries only when it starts".to_owned(),
    };
    let is_capped =
        node.logind_after_kubelet.as_ref().is_ok_and(|after| after.delay.value < *grace);
    let first = if is_capped { "`cgward fix shutdown-delay`, then " } else { "" };
    let message = format!("the kubelet wants {grace:?} at shutdown ({source}), but {trouble}");
    let remedy = format!("{first}{}", kubelet.launch.restart_command());
    Ok(vec![finding(Status::Fail, message).at(source.origin()).with_remedy(remedy)])
}
