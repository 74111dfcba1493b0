//! Whether logind's files can be read, and whether each daemon runs on the files that it has now.

use crate::live::{ApiError, EditedFile};
use crate::{Init, Node, Origin};
use cgward_policy::finding::Status;

use super::findings::*;

pub fn logind(node: &Node) -> CheckResult {
    if node.init == Init::Other {
        return Err(skip("this node has no systemd"));
    }
    let ignored_lines = &node.logind.as_ref().map_err(of_problem)?.ignored_lines;
    or_pass(of_problems(ignored_lines).collect(), "every shutdown delay in its files is valid")
}

pub fn api(node: &Node) -> CheckResult {
    if let Some(Err(error)) = node.api.as_ref().filter(|_| node.lacks_containerd()) {
        return Err(unknown(format!("containerd does not seem to be installed: {error}")));
    }
    require_containerd(node)?;
    let error = match node.api.as_ref().ok_or_else(|| skip("needs a running node"))? {
        Ok(api) => {
            return pass(format!("it answers, with {}", count(api.pods.values().sum(), "pod")));
        }
        Err(error) => error,
    };
    let launch = &node.containerd.launch;
    let logs = format!("see `journalctl -u {}` for the reason", launch.unit);
    Ok(vec![match (error, node.kubelet.is_some()) {
        (ApiError::NoCri, true) => finding(Status::Fail, error.to_string()).with_remedy(logs),
        (ApiError::NoCri, false) => *skip(format!("{error}, and no kubelet needs it")),
        (_, true) if launch.process.is_none() && !launch.files.is_empty() => {
            finding(Status::Fail, format!("containerd is not running: {error}")).with_remedy(logs)
        }
        _ => *unknown(format!("{error}; its handlers were read from files alone")),
    }])
}

pub fn restart_pending(node: &Node) -> CheckResult {
    let findings = require_live(node)?.edited.iter().map(|EditedFile { path, daemon, unit }| {
        finding(Status::Warn, format!("{} was written after {daemon} started", path.display()))
            .at([&Origin::file(path)])
            .with_remedy(format!("check the change, then `systemctl restart {unit}`"))
    });
    or_pass(findings.collect(), "no file is newer than the daemon that reads it")
}
