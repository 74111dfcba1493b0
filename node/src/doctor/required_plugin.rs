//! Whether the NRI plugin is there on a node whose containerd creates no container without it.

use crate::Node;
use crate::containerd::Requirement;
use cgward_policy::finding::{Finding, Status};

use super::findings::*;

pub fn check(node: &Node) -> CheckResult {
    require_containerd(node)?;
    let live = require_live(node)?;
    let Some(requirement) = node.plugin_requirement() else {
        return Err(match node.containerd.config {
            Ok(_) => skip("containerd does not require cgward's plugin"),
            Err(_) => skip("containerd's files are not known; see containerd-config"),
        });
    };
    let trouble = match observed(&live.plugin)?.as_ref().filter(|plugin| plugin.is_running) {
        None => "no agent runs with --nri",
        Some(plugin) if plugin.status.problem.is_some() => "it is not connected",
        Some(_) => return pass("containerd requires the plugin, and it is connected"),
    };
    let consequence = format!("but {trouble}, so ordinary pods can start no container");
    Ok(vec![failure(node, &requirement, &consequence, "run the agent with --nri; or ")])
}

/// A failure that says where the plugin is required, and how to end that.
pub fn failure(node: &Node, requirement: &Requirement, consequence: &str, or: &str) -> Finding {
    let restart = node.containerd.launch.restart_command();
    let (place, remedy, origin) = match requirement {
        Requirement::Written(origin) => (
            format!("({origin})"),
            format!("{or}take \"cgward\" out of required_plugins there, then {restart}"),
            Some(origin),
        ),
        Requirement::StillLoaded => ("until it restarts".into(), format!("{or}{restart}"), None),
    };
    let message = format!("containerd requires cgward's NRI plugin {place}, {consequence}");
    finding(Status::Fail, message).at(origin).with_remedy(remedy)
}
