//! `delegation`: every controller that a container needs reaches it.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::config::Rule;
use crate::limit::Limit;
use crate::node::{Ancestor, Ancestry, Node};
use crate::table::Kind;
use crate::verdict::{Fault, Judge, RuleRefusal};
use crate::{CgroupVersion, Driver};

/// Controllers to add to one cgroup's `cgroup.subtree_control`, creating it if need be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Enable {
    pub path: String,
    pub controllers: Vec<String>,
}

/// A cgroup that holds processes can still pass these on; runc then makes the container threaded.
const THREADED: [&str; 2] = ["cpuset", "pids"];

/// What to enable, from the root down. Under systemd that is nothing: a scope's `Delegate=yes`
/// makes systemd enable every controller that it is allowed to.
pub fn delegate(
    limits: &[Limit],
    driver: Driver,
    node: &Node,
    ancestry: &Ancestry,
    judge: &mut Judge,
) -> Result<Vec<Enable>, RuleRefusal> {
    let mut needed = BTreeSet::new();
    for limit in limits.iter().filter(|limit| !limit.asks_nothing() && !node.rootless) {
        let Some(fault) = withheld(limit, driver, node, ancestry) else {
            needed.insert(limit.controller());
            continue;
        };
        // The runtime starts the container despite `DisableControllers=`, so there only a missing
        // hard limit is worth a refusal.
        let runtime_fails = fault.file.is_none() && limit.kind == Kind::Weight;
        if limit.kind == Kind::HardLimit || runtime_fails {
            return judge.fatal(fault).map(|()| Vec::new());
        }
        judge.report(fault);
    }
    if driver == Driver::Systemd || ancestry.ancestors.iter().any(|ancestor| ancestor.occupied) {
        return Ok(Vec::new());
    }
    let missing = |ancestor: &Ancestor| Enable {
        path: ancestor.path.clone(),
        controllers: needed
            .iter()
            .filter(|name| !ancestor.enables(name))
            .map(|&name| name.to_owned())
            .collect(),
    };
    let enable: Vec<Enable> = ancestry
        .ancestors
        .iter()
        .map(missing)
        .filter(|step| !step.controllers.is_empty())
        .collect();

    // A parent with no child yet enables nothing, and a missing one is the runtime's to make.
    let above_parent = ancestry.ancestors.split_last().map_or(&[][..], |(_, above)| above);
    let mut gaps = above_parent.iter().filter(|ancestor| ancestor.enabled.is_some()).map(missing);
    let go_ahead = match gaps.find(|step| !step.controllers.is_empty()) {
        Some(Enable { path, controllers }) => {
            let names = controllers.join(", ");
            let wrong = format!("the ancestor {path} does not enable that for its children");
            let remedy = format!("add {names} to its cgroup.subtree_control");
            let fault =
                Fault::new(Rule::Delegation, format!("the limits need {names}"), wrong, remedy);
            judge.repairable(fault, "enable from there down")?
        }
        None => judge.enforces(Rule::Delegation),
    };
    Ok(if go_ahead { enable } else { Vec::new() })
}

impl Ancestor {
    fn enables(&self, controller: &str) -> bool {
        self.enabled.as_ref().is_some_and(|enabled| enabled.contains(controller))
    }
}

/// Why the limit's controller cannot reach the container, at the first ancestor that stops it.
fn withheld(limit: &Limit, driver: Driver, node: &Node, ancestry: &Ancestry) -> Option<Fault> {
    let controller = limit.controller();
    let asked = format!("{} = {} needs the {controller} controller", limit.name, limit.value);
    let fault = |wrong: String, remedy: String| Fault::new(Rule::Delegation, &asked, wrong, remedy);
    if ancestry.available.as_ref().is_some_and(|available| !available.contains(controller)) {
        let wrong = match node.cgroup {
            CgroupVersion::V1 => "it is not mounted",
            CgroupVersion::V2 => "the root cgroup / does not offer it",
        };
        let remedy = "enable it in the kernel (see cgroup_disable=) or delegate it to this node; `cgward doctor` names the cause";
        return Some(fault(wrong.to_owned(), remedy.to_owned()));
    }
    ancestry.ancestors.iter().find_map(|ancestor| {
        let path = &ancestor.path;
        if let Some((_, file)) = ancestor.disabled.iter().find(|(name, _)| name == controller && driver == Driver::Systemd) {
            let wrong = format!("the ancestor {path} has DisableControllers={controller}, so systemd takes it away");
            return Some(fault(wrong, format!("remove that setting from {file}")).in_file(file));
        }
        (ancestor.occupied && !THREADED.contains(&controller)).then(|| {
            let wrong = format!("the ancestor {path} holds processes, and the kernel then passes no such controller on");
            fault(wrong, format!("move the processes of {path} into a child cgroup"))
        })
    })
}
