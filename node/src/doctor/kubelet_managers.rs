//! Whether the kubelet's CPU, memory and topology managers will start.

use std::collections::BTreeSet;

use crate::kubelet::{Fields, SavedState};
use crate::{Node, Origin};
use cgward_policy::cpu_list::CpuList;
use cgward_policy::finding::{Finding, Status};
use cgward_policy::quantity;
use serde_json::Value;

use super::findings::*;
use super::kubelet_files::SettingFindings;
use super::kubelet_options;

const CPU: &str = "cpuManagerPolicy";
const MEMORY: &str = "memoryManagerPolicy";
const RESERVED_CPUS: &str = "reservedSystemCPUs";
const RESERVATIONS: [&str; 2] = ["systemReserved", "kubeReserved"];
/// Each manager's policies, the default first.
const POLICIES: [(&str, &[&str]); 3] = [
    (CPU, &["none", "static"]),
    (MEMORY, &["None", "Static"]),
    ("topologyManagerPolicy", &["none", "best-effort", "restricted", "single-numa-node"]),
];

pub fn check(node: &Node) -> CheckResult {
    let (kubelet, settings) = require_kubelet(node)?;
    let (fields, mut found) = (&settings.fields, SettingFindings::new(settings));
    let [cpu, memory, _] = POLICIES.map(|(key, known)| {
        let policy = fields.text(key).unwrap_or(known[0]);
        if !known.contains(&policy) {
            found.refuse(
                key,
                "it has no such policy",
                &format!("write one of {}, in just that case", known.join(", ")),
            );
        }
        known.contains(&policy).then_some(policy)
    });
    let reserved = reserved_cpus(node, fields, &mut found);
    let reserves_cpu =
        |key| fields.map(key).get("cpu").is_some_and(|it| quantity::parse_milli(it) != Some(0));
    if cpu == Some("static")
        && fields.text(RESERVED_CPUS).is_none()
        && !RESERVATIONS.into_iter().any(reserves_cpu)
    {
        found.refuse(
            CPU,
            "no CPU is reserved",
            &format!("set {RESERVED_CPUS}, or a cpu in kubeReserved"),
        );
    }
    if cpu == Some("none") && !fields.map("cpuManagerPolicyOptions").is_empty() {
        found.refuse(
            "cpuManagerPolicyOptions",
            "the policy is none",
            &format!("set {CPU}: static, or remove the options"),
        );
    }
    kubelet_options::check(kubelet, settings, &mut found);
    each_numa_reservation(fields, memory == Some("Static"), &mut found);
    if memory == Some("Static") {
        reserved_memory(node, fields, &mut found);
    }
    let mut findings = found.all;
    if let Some(next) = &node.kubelet_next_start {
        for (state, key, policy) in
            [(&next.cpu_state, CPU, cpu), (&next.memory_state, MEMORY, memory)]
        {
            match (state, policy) {
                (Err(problem), _) => findings.push(*of_problem(problem)),
                (Ok(Some(state)), Some(policy)) => {
                    findings.extend(stale(node, state, key, policy, reserved.as_ref()))
                }
                _ => {}
            }
        }
    }
    or_pass(
        findings,
        format!(
            "CPU policy {}, memory policy {}",
            cpu.unwrap_or_default(),
            memory.unwrap_or_default()
        ),
    )
}

fn reserved_cpus(node: &Node, fields: &Fields, found: &mut SettingFindings<'_>) -> Option<CpuList> {
    let text = fields.text(RESERVED_CPUS)?;
    let list = CpuList::parse(text).filter(|_| !text.contains(' '));
    let beside = ["systemReservedCgroup", "kubeReservedCgroup"]
        .into_iter()
        .find(|key| fields.text(key).is_some());
    match (&list, &node.kernel.online_cpus, beside) {
        (None, ..) => found.refuse(
            RESERVED_CPUS,
            "that is no list of CPUs",
            "write it as 0-1,8 with no spaces",
        ),
        (Some(list), Some(online), _) if !online.contains(list) => {
            found.refuse(
                RESERVED_CPUS,
                &format!("the node has only CPUs {online}"),
                "reserve some of those",
            );
        }
        (.., Some(key)) => {
            found.refuse(RESERVED_CPUS, &format!("{key} is set too"), "remove one of the two")
        }
        _ => {}
    }
    list
}

fn amount(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| quantity::parse(value.as_str()?))
}

fn each_numa_reservation(fields: &Fields, is_static: bool, found: &mut SettingFindings<'_>) {
    const KEY: &str = "reservedMemory";
    let mut seen = BTreeSet::new();
    for numa in fields.value(KEY).and_then(|it| it.value.as_array()).into_iter().flatten() {
        for (name, value) in numa["limits"].as_object().into_iter().flatten() {
            let (is_huge, number) =
                (name.starts_with("hugepages-"), numa["numaNode"].as_i64().unwrap_or(0));
            let (because, remedy) = if !is_huge && name != "memory" {
                (format!("it cannot reserve {name:?} there"), "name only memory")
            } else if amount(value) == Some(0) {
                (format!("{name} is zero"), "take that entry out")
            } else if !seen.insert((number, name)) {
                (format!("NUMA node {number} has {name} twice"), "keep one")
            } else if is_huge && is_static {
                (
                    format!("no other setting can reserve huge pages, so {name} never adds up"),
                    "take the huge pages out",
                )
            } else {
                continue;
            };
            found.refuse(KEY, &because, remedy);
        }
    }
}

/// The NUMA nodes' reservations must add up to all that the node keeps from pods.
fn reserved_memory(node: &Node, fields: &Fields, found: &mut SettingFindings<'_>) {
    let nodes =
        fields.value("reservedMemory").and_then(|it| it.value.as_array()).into_iter().flatten();
    let given =
        nodes.filter_map(|numa| amount(&numa["limits"]["memory"])).fold(0, u64::saturating_add);
    let threshold = match fields.value("evictionHard") {
        Some(_) => fields
            .map("evictionHard")
            .get("memory.available")
            .map_or(Some(0), |it| quantity::parse(it)),
        // Only a kubelet with a file has this default, and a distribution may set its own.
        None => (!node.layout.bundles_daemons()).then_some(100 << 20),
    };
    let reserved = RESERVATIONS
        .map(|key| fields.map(key).get("memory").map_or(Some(0), |it| quantity::parse(it)));
    let wanted =
        reserved.into_iter().chain([threshold]).try_fold(0u64, |sum, it| sum.checked_add(it?));
    if given == 0 || wanted.is_some_and(|wanted| wanted != given) {
        let sum = wanted.map(|bytes| format!(", {}", quantity::bytes(bytes))).unwrap_or_default();
        let remedy = format!(
            "make it add up to kubeReserved, systemReserved and the hard eviction threshold{sum}"
        );
        found.refuse(
            MEMORY,
            &format!("reservedMemory adds up to {}", quantity::bytes(given)),
            &remedy,
        );
    }
}

fn stale(
    node: &Node,
    state: &SavedState,
    key: &str,
    policy: &str,
    reserved: Option<&CpuList>,
) -> Option<Finding> {
    let known = state
        .shared_cpus
        .union(&state.assigned_cpus)
        .union(reserved.unwrap_or(&CpuList::default()));
    let online = node.kernel.online_cpus.as_ref().filter(|_| key == CPU && policy == "static");
    // With an option that keeps reserved CPUs out of the shared set, which they are is not saved.
    let has_options =
        node.settings().is_some_and(|it| !it.fields.map("cpuManagerPolicyOptions").is_empty());
    let trouble = match (&state.policy, online) {
        (None, _) => "is damaged".to_owned(),
        (Some(saved), _) if saved != policy => {
            format!("was saved under the policy {saved}, but {key} is {policy}")
        }
        (_, Some(online))
            if !state.shared_cpus.is_empty()
                && (!online.contains(&known) || !(has_options || known.contains(online))) =>
        {
            format!("was saved for CPUs {known}, but the node has {online}")
        }
        _ if reserved.is_some_and(|it| key == CPU && overlaps(it, &state.assigned_cpus)) => {
            format!("gives containers some of {RESERVED_CPUS}")
        }
        _ => return None,
    };
    let message =
        format!("{} {trouble}, so the kubelet exits at its next start", state.path.display());
    let found = finding(Status::Fail, message).at([&Origin::file(&state.path)]);
    Some(
        found.with_remedy("drain the node, stop the kubelet, delete that file, and start it again"),
    )
}

fn overlaps(one: &CpuList, other: &CpuList) -> bool {
    one.mask().iter().zip(other.mask()).any(|(one, other)| one & other != 0)
}
