//! Whether the NRI plugin is connected. While it is not, containerd starts containers without it.

use cgward_node::{Node, Version};
use cgward_policy::finding::Status;

use super::findings::*;

pub fn connected(node: &Node) -> CheckResult {
    let plugin = observed(&require_live(node)?.plugin)?;
    let plugin = plugin.as_ref().ok_or_else(|| skip("no agent runs with --nri"))?;
    let status = &plugin.status;
    let (trouble, remedy) = match (&status.problem, node.containerd.version) {
        _ if !plugin.is_running => {
            ("the agent has ended".to_owned(), "see its log, and start it again")
        }
        (None, _) if status.enforces => return pass("connected, and enforcing"),
        (None, _) => return pass("connected, and auditing"),
        (Some(problem), _) if plugin.has_socket || node.api().is_none() => {
            (problem.clone(), "see the logs of containerd and the agent")
        }
        (_, version) if version < Version(1, 7, 0) => {
            (format!("containerd {version} has no NRI"), "upgrade containerd, or use cgward's shim")
        }
        _ => (
            format!("NRI is off, or its socket is not {}", status.socket.display()),
            "set disable = false under [plugins.\"io.containerd.nri.v1.nri\"], and restart containerd; or give --nri-socket",
        ),
    };
    let severity = if status.enforces { Status::Fail } else { Status::Warn };
    Ok(vec![
        finding(severity, format!("containers start unchecked: {trouble}")).with_remedy(remedy),
    ])
}
