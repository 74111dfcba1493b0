//! The list of checks. Each is a pure function of the observed node.

use crate::Node;
use cgward_host::config::CONFIG_PATH;
use cgward_policy::drift::DriftId;
use cgward_policy::finding::{Finding, Status};

use super::findings::*;
use super::{
    containerd_files, controllers, driver, enforcement, files, handlers, kernel, kubelet_cgroups,
    kubelet_files, kubelet_managers, leftovers, mount_options, period, plugin, required_plugin,
    service_limits, shutdown, versions,
};

#[derive(Debug)]
pub struct Check {
    pub id: &'static str,
    /// Whether it checks that a configuration can be read, which other checks depend on.
    pub is_of_config: bool,
    decide: fn(&Node) -> CheckResult,
}

const fn check(id: &'static str, decide: fn(&Node) -> CheckResult) -> Check {
    Check { id, is_of_config: false, decide }
}

const fn config_check(id: &'static str, decide: fn(&Node) -> CheckResult) -> Check {
    Check { id, is_of_config: true, decide }
}

pub static CHECKS: [Check; 25] = [
    config_check("cgward-config", own_config),
    config_check("containerd-config", containerd_files::check),
    config_check("kubelet-config", kubelet_files::check),
    config_check("logind-config", files::logind),
    check("containerd-api", files::api),
    check("restart-pending", files::restart_pending),
    check("driver-init-system", driver::init_system),
    check("driver-agreement", driver::agreement),
    check("handler-served", handlers::served),
    check("nri-plugin", plugin::connected),
    check("nri-required", required_plugin::check),
    check("containerd-limits", service_limits::check),
    check("kubelet-cgroups", kubelet_cgroups::check),
    check("kubelet-managers", kubelet_managers::check),
    check("kernel-features", kernel::features),
    check("cgroup-mount-options", mount_options::check),
    check("controllers-available", controllers::available),
    check("controllers-pinned", controllers::pinned),
    check("realtime-threads", controllers::realtime),
    check("cpu-period", period::supported),
    check("shutdown-delay", shutdown::delay),
    check("shutdown-inhibitor", shutdown::inhibitor),
    check("leaked-scopes", leftovers::scopes),
    check("childless-shims", leftovers::shims),
    check("known-bad-versions", versions::combinations),
];

impl Check {
    pub fn run(&self, node: &Node) -> Vec<Finding> {
        let findings = (self.decide)(node).unwrap_or_else(|reason| vec![*reason]);
        let findings = findings.into_iter().map(|it| Finding { id: self.id.to_owned(), ..it });
        findings.map(|finding| with_lasting_remedy(node, finding)).collect()
    }
}

/// An edit of a file that the distribution generates is lost at its next start.
fn with_lasting_remedy(node: &Node, mut finding: Finding) -> Finding {
    let generated = finding
        .files
        .iter()
        .find_map(|file| Some((file, node.layout.generator_of(file.as_ref())?)));
    if let (Some((file, instead)), Some(remedy)) = (generated, &mut finding.remedy)
        && [Status::Warn, Status::Fail].contains(&finding.status)
        && finding.id != "restart-pending"
        && !remedy.contains(instead)
    {
        *remedy += &format!(
            "; {} overwrites {file}, so make any change of it in {instead}",
            node.layout.name
        );
    }
    finding
}

pub fn examine(node: &Node) -> Vec<Finding> {
    CHECKS.iter().flat_map(|check| check.run(node)).collect()
}

/// Checks cgward's own configuration. It is in this file because it needs every check's id.
fn own_config(node: &Node) -> CheckResult {
    let config = node.own_config.as_ref().map_err(|problem| {
        let mut failure = of_problem(problem);
        if let Some(in_effect) = node.live.as_ref().and_then(|live| live.in_effect.problem.as_ref())
        {
            failure.message = format!("{in_effect}; {}", enforcement::describe(node));
        }
        failure
    })?;
    let is_known = |id: &str| {
        CHECKS.iter().any(|check| check.id == id)
            || DriftId::ALL.iter().any(|drift| drift.name() == id)
    };
    let unknown_ids = config.ignore_entries().filter(|(id, _)| !is_known(id)).map(|(id, _)| {
        finding(Status::Warn, format!("ignore names {id:?}, which is no finding's id"))
            .with_file(CONFIG_PATH)
            .with_remedy("spell it as doctor or drift prints it, or remove it")
    });
    or_pass(unknown_ids.collect(), format!("valid; {}", enforcement::describe(node)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_each_check_and_says_which_have_a_remedy() {
        let rows = include_str!("../../../docs/doctor.md").lines();
        let rows = rows.filter_map(|row| row.strip_prefix("| `")?.split_once('`'));
        let listed = Vec::from_iter(rows.map(|(id, cells)| (id, !cells.ends_with("| |"))));
        let has_remedy = |id| crate::remedies::for_check(id).is_some();
        assert_eq!(listed, Vec::from_iter(CHECKS.iter().map(|it| (it.id, has_remedy(it.id)))));
    }
}
