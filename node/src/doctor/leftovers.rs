//! Scopes and shims that containerd has forgotten.

use crate::Node;
use cgward_policy::finding::Status;

use super::findings::*;

pub fn scopes(node: &Node) -> CheckResult {
    require_containerd(node)?;
    let live = require_live(node)?;
    if !node.init.is_systemd() {
        return Err(skip("this node has no systemd"));
    }
    let leaked = observed(&live.leaked_scopes)?;
    if leaked.is_empty() {
        return pass("every container scope has its container");
    }
    let message =
        format!("{} without a container: {}", count(leaked.len(), "scope"), first_few(leaked));
    let remedy = "look with `systemctl status UNIT`, then `systemctl stop` or `reset-failed` it";
    Ok(vec![finding(Status::Warn, message).with_remedy(remedy)])
}

pub fn shims(node: &Node) -> CheckResult {
    require_containerd(node)?;
    let leaked = observed(&require_live(node)?.leaked_shims)?;
    if leaked.is_empty() {
        return pass("every shim has a child or a container");
    }
    let (shims, pids) = (count(leaked.len(), "shim"), first_few(leaked));
    let message = format!("{shims} with no child and no container: pid {pids}");
    Ok(vec![finding(Status::Warn, message).with_remedy("end each with `kill -9 PID`")])
}
