//! The options of the CPU and topology managers on which the kubelet exits.

use cgward_policy::finding::Status;

use super::kubelet_files::SettingFindings;
use crate::Version;
use crate::kubelet::{Kubelet, Settings, Stage, go_bool};
use crate::spelling::meant;

const OF_CPU: &str = "cpuManagerPolicyOptions";
const OF_TOPOLOGY: &str = "topologyManagerPolicyOptions";
/// The last release whose options are listed here.
const LISTED: Version = Version::series(1, 37);
const FULL_CORES: &str = "full-pcpus-only";
const ACROSS_NUMA: &str = "distribute-cpus-across-numa";
const ACROSS_CORES: &str = "distribute-cpus-across-cores";
const BY_CACHE: &str = "prefer-align-cpus-by-uncorecache";
const BY_SOCKET: &str = "align-by-socket";
const MOST_NODES: &str = "max-allowable-numa-nodes";
/// Each option's key and name, the minor version that added it, and the one from which it needs no alpha gate.
const OPTIONS: [(&str, &str, u32, u32); 8] = [
    (OF_CPU, FULL_CORES, 22, 23),
    (OF_CPU, ACROSS_NUMA, 23, 33),
    (OF_CPU, BY_SOCKET, 25, 38),
    (OF_CPU, ACROSS_CORES, 31, 38),
    (OF_CPU, "strict-cpu-reservation", 32, 33),
    (OF_CPU, BY_CACHE, 32, 34),
    (OF_TOPOLOGY, "prefer-closest-numa-nodes", 26, 28),
    (OF_TOPOLOGY, MOST_NODES, 31, 31),
];
const CONFLICTS: [[&str; 2]; 4] = [
    [FULL_CORES, ACROSS_CORES],
    [ACROSS_NUMA, ACROSS_CORES],
    [BY_CACHE, ACROSS_CORES],
    [BY_CACHE, ACROSS_NUMA],
];

pub fn check(kubelet: &Kubelet, settings: &Settings, found: &mut SettingFindings<'_>) {
    let fields = &settings.fields;
    if fields.text("topologyManagerScope").is_some_and(|it| !["container", "pod"].contains(&it)) {
        found.refuse("topologyManagerScope", "it has no such scope", "write container or pod");
    }
    // Under the policy none, a manager does not look into its options.
    let topology = fields.text("topologyManagerPolicy").filter(|policy| *policy != "none");
    if topology.is_some() {
        each_option(kubelet, settings, OF_TOPOLOGY, "TopologyManagerPolicyAlphaOptions", found);
    }
    if !settings.has_static_cpus() {
        return;
    }
    each_option(kubelet, settings, OF_CPU, "CPUManagerPolicyAlphaOptions", found);
    let options = fields.map(OF_CPU);
    let is_on = |name: &str| options.get(name).and_then(|it| go_bool(it)) == Some(true);
    for [one, other] in CONFLICTS.into_iter().filter(|pair| pair.iter().all(|it| is_on(it))) {
        found.refuse(OF_CPU, &format!("{one} excludes {other}"), "keep one of the two");
    }
    if is_on(BY_SOCKET) && topology == Some("single-numa-node") {
        found.refuse(
            OF_CPU,
            &format!("{BY_SOCKET} excludes the topology policy single-numa-node"),
            "keep one of the two",
        );
    }
}

fn each_option(
    kubelet: &Kubelet,
    settings: &Settings,
    key: &str,
    gate: &str,
    found: &mut SettingFindings<'_>,
) {
    let known = || OPTIONS.into_iter().filter(|it| it.0 == key);
    let names = Vec::from_iter(known().map(|it| it.1));
    for (name, text) in settings.fields.map(key) {
        let Some((.., added, beta)) = known().find(|it| it.1 == name) else {
            let because = format!("it has no option {name:?}");
            match meant(name, names.iter().copied()) {
                Some(meant) => found.refuse(key, &because, &format!("spell it {meant}")),
                None if kubelet.version.is_some_and(|it| it <= LISTED) => {
                    found.refuse(key, &because, &format!("choose among {}", names.join(", ")));
                }
                None => found.add(
                    Status::Warn,
                    key,
                    &format!("kubelet {LISTED} exits, because {because}"),
                    "remove it, unless your release has it",
                ),
            }
            continue;
        };
        if !kubelet.is_at_least(added) {
            found.refuse(key, &format!("{name} needs Kubernetes 1.{added}"), "remove the option");
        } else if !kubelet.is_at_least(beta) && settings.gate(gate, Stage::Alpha) != Some(true) {
            found.refuse(
                key,
                &format!("{name} is still alpha"),
                &format!("add `{gate}: true` to featureGates"),
            );
        } else if name == MOST_NODES && !text.parse().is_ok_and(|nodes: u32| nodes >= 8) {
            found.refuse(key, &format!("{name} cannot be {text:?}"), "make it a number from 8");
        } else if name != MOST_NODES && go_bool(text).is_none() {
            found.refuse(
                key,
                &format!("{name} cannot be {text:?}"),
                "make it \"true\" or \"false\"",
            );
        }
    }
}
