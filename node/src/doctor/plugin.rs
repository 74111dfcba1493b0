//! Whether the NRI plugin is connected. While it is not, containerd starts containers without it.

use crate::{Node, Version};
use cgward_host::plugin_status::PluginMode;
use cgward_policy::finding::Status;

use super::findings::*;

pub fn connected(node: &Node) -> CheckResult {
    let plugin = observed(&require_live(node)?.plugin)?;
    let plugin = plugin.as_ref().ok_or_else(|| skip("no agent runs with --nri"))?;
    let status = &plugin.status;
    let mode = PluginMode::of(status.enforces, &node.config());
    let (trouble, remedy) = match (&status.problem, node.containerd.version) {
        _ if !plugin.is_running => {
            ("the agent has ended".to_owned(), "see its log, and start it again")
        }
        (None, _) => return pass(format!("connected, and {mode}")),
        (_, version) if version < Version(1, 7, 0) && !plugin.has_socket => {
            (format!("containerd {version} has no NRI"), "upgrade containerd, or use cgward's shim")
        }
        (Some(problem), _) => {
            (problem.clone(), status.remedy.as_deref().unwrap_or("see the agent's log"))
        }
    };
    let severity = if mode == PluginMode::Enforcing { Status::Fail } else { Status::Warn };
    Ok(vec![
        finding(severity, format!("containers start unchecked: {trouble}")).with_remedy(remedy),
    ])
}
