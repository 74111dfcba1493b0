//! The scenarios, one topic to a file.

use crate::scenario::Scenario;

mod agent;
mod bandwidth;
mod clients;
pub(crate) mod cluster;
mod conformance;
mod containerd_tests;
mod delegation;
mod doctor;
mod driver;
mod incidents;
mod install;
mod inventory;
mod limits;
mod lying_runtime;
mod model;
mod nri;
mod ordinary;
mod repair;
mod rootless;
mod shim;
mod unusual_nodes;

const TOPICS: &[&[Scenario]] = &[
    ordinary::SCENARIOS,
    driver::SCENARIOS,
    bandwidth::SCENARIOS,
    delegation::SCENARIOS,
    lying_runtime::SCENARIOS,
    limits::durability::SCENARIOS,
    limits::devices::SCENARIOS,
    limits::memory_shrink::SCENARIOS,
    limits::mount_options::SCENARIOS,
    limits::protection::SCENARIOS,
    limits::oom::SCENARIOS,
    limits::drift::SCENARIOS,
    limits::random::SCENARIOS,
    limits::runtimes::SCENARIOS,
    incidents::why::SCENARIOS,
    incidents::deaths::SCENARIOS,
    incidents::slowness::SCENARIOS,
    incidents::history::SCENARIOS,
    incidents::deployments::SCENARIOS,
    incidents::levels::SCENARIOS,
    repair::foreign_cgroups::SCENARIOS,
    repair::unasked::SCENARIOS,
    repair::neighbours::SCENARIOS,
    repair::resizes::SCENARIOS,
    repair::raised::SCENARIOS,
    repair::stalled::SCENARIOS,
    repair::settings::SCENARIOS,
    repair::interrupted::SCENARIOS,
    repair::other_writer::SCENARIOS,
    repair::small_quotas::SCENARIOS,
    repair::upgrade::SCENARIOS,
    model::SCENARIOS,
    install::packages::SCENARIOS,
    install::faults::SCENARIOS,
    install::removal::SCENARIOS,
    inventory::SCENARIOS,
    agent::SCENARIOS,
    agent::changes::SCENARIOS,
    nri::plugin::SCENARIOS,
    nri::connecting::SCENARIOS,
    nri::mishaps::SCENARIOS,
    nri::outages::SCENARIOS,
    cluster::values::SCENARIOS,
    cluster::in_a_container::SCENARIOS,
    cluster::pods::SCENARIOS,
    cluster::nri::SCENARIOS,
    cluster::release::SCENARIOS,
    cluster::plugin::SCENARIOS,
    cluster::events::SCENARIOS,
    cluster::rollout::SCENARIOS,
    cluster::monitoring::SCENARIOS,
    cluster::node_label::SCENARIOS,
    cluster::healthy_pods::SCENARIOS,
    unusual_nodes::SCENARIOS,
    rootless::SCENARIOS,
    conformance::SCENARIOS,
    containerd_tests::SCENARIOS,
    clients::SCENARIOS,
    shim::differential::SCENARIOS,
    shim::stdio::SCENARIOS,
    shim::namespaces::SCENARIOS,
    shim::rootfs::SCENARIOS,
    shim::checkpoint::SCENARIOS,
    shim::launch::SCENARIOS,
    shim::restarts::SCENARIOS,
    shim::endings::SCENARIOS,
    shim::outages::SCENARIOS,
    shim::overload::SCENARIOS,
    shim::bad_input::SCENARIOS,
    shim::soak::SCENARIOS,
    doctor::drivers::SCENARIOS,
    doctor::files::SCENARIOS,
    doctor::health::SCENARIOS,
    doctor::kubelet_files::SCENARIOS,
    doctor::our_handler::SCENARIOS,
    doctor::report::SCENARIOS,
    doctor::shutdown::SCENARIOS,
    doctor::sudo::SCENARIOS,
];

pub fn all() -> impl Iterator<Item = &'static Scenario> {
    TOPICS.iter().copied().flatten()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::scenario::{Kind, Scenario};

    #[test]
    fn each_has_its_own_name_and_known_nodes() {
        let mut names = BTreeSet::new();
        for scenario in super::all() {
            assert!(names.insert(scenario.name), "two scenarios are named {}", scenario.name);
            let nodes = scenario.all_nodes();
            assert!(!nodes.is_empty(), "{} runs nowhere", scenario.name);
            for node in nodes {
                crate::nodes::named(node).unwrap();
            }
        }
    }

    #[test]
    fn a_fault_is_shown_on_some_of_its_nodes() {
        for scenario in super::all() {
            let Scenario { name, kind, fault_free_nodes, .. } = scenario;
            let nodes = scenario.all_nodes();
            for node in *fault_free_nodes {
                assert_eq!(*kind, Kind::Fault, "{name} has no fault to be free of");
                assert!(nodes.contains(node), "{name} does not run on {node}");
                assert_eq!(scenario.kind_on(node), Kind::Regression);
            }
            let keeps_its_kind = nodes.iter().any(|node| scenario.kind_on(node) == *kind);
            assert!(keeps_its_kind, "{name} shows its fault nowhere, so it is a regression check");
        }
    }
}
