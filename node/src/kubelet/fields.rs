//! The kubelet's settings by key, each with its source. Drop-ins override its file, and flags
//! override both.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::document;
use super::types::{WrongType, wrong_type};
use crate::launch::Launch;
use crate::root::Root;
use crate::source::{FileProblem, Origin, Source, Sourced};
use crate::spelling::{lookalike, meant};

/// How a flag's value is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    Text,
    Switch,
    Number,
    List,
    /// Names, each with a string.
    Map,
    /// Each NUMA node's amounts.
    ReservedMemory,
    /// It is checked where it is read.
    Other,
}

/// The settings that we read: each one's key, its flag if it has one, and its shape.
const KNOWN: [(&str, &str, Shape); 37] = [
    ("cgroupDriver", "cgroup-driver", Shape::Text),
    ("cgroupRoot", "cgroup-root", Shape::Text),
    ("cgroupsPerQOS", "cgroups-per-qos", Shape::Switch),
    ("containerRuntimeEndpoint", "container-runtime-endpoint", Shape::Text),
    ("cpuCFSQuota", "cpu-cfs-quota", Shape::Switch),
    ("cpuCFSQuotaPeriod", "cpu-cfs-quota-period", Shape::Other),
    ("cpuManagerPolicy", "cpu-manager-policy", Shape::Text),
    ("cpuManagerPolicyOptions", "cpu-manager-policy-options", Shape::Map),
    ("enforceNodeAllocatable", "enforce-node-allocatable", Shape::List),
    ("evictionHard", "eviction-hard", Shape::Map),
    ("evictionMinimumReclaim", "eviction-minimum-reclaim", Shape::Map),
    ("evictionSoft", "eviction-soft", Shape::Map),
    ("evictionSoftGracePeriod", "eviction-soft-grace-period", Shape::Map),
    ("failCgroupV1", "fail-cgroupv1", Shape::Switch),
    ("failSwapOn", "fail-swap-on", Shape::Switch),
    ("featureGates", "", Shape::Other),
    ("kubeReserved", "kube-reserved", Shape::Map),
    ("kubeReservedCgroup", "kube-reserved-cgroup", Shape::Text),
    ("kubeletCgroups", "kubelet-cgroups", Shape::Text),
    ("memoryManagerPolicy", "memory-manager-policy", Shape::Text),
    ("memorySwap", "", Shape::Map),
    ("memoryThrottlingFactor", "", Shape::Other),
    ("mergeDefaultEvictionSettings", "", Shape::Switch),
    ("podPidsLimit", "pod-max-pids", Shape::Number),
    ("qosReserved", "qos-reserved", Shape::Map),
    ("reservedMemory", "reserved-memory", Shape::ReservedMemory),
    ("reservedSystemCPUs", "reserved-cpus", Shape::Text),
    ("shutdownGracePeriod", "", Shape::Other),
    ("shutdownGracePeriodByPodPriority", "", Shape::Other),
    ("shutdownGracePeriodCriticalPods", "", Shape::Other),
    ("singleProcessOOMKill", "", Shape::Switch),
    ("systemCgroups", "system-cgroups", Shape::Text),
    ("systemReserved", "system-reserved", Shape::Map),
    ("systemReservedCgroup", "system-reserved-cgroup", Shape::Text),
    ("topologyManagerPolicy", "topology-manager-policy", Shape::Text),
    ("topologyManagerPolicyOptions", "topology-manager-policy-options", Shape::Map),
    ("topologyManagerScope", "topology-manager-scope", Shape::Text),
];

#[derive(Clone, Debug, Default)]
pub struct Fields {
    values: BTreeMap<String, Sourced<Value>>,
    pub gates: BTreeMap<String, Sourced<bool>>,
    /// The values in files for which a flag gives another.
    pub overridden: Vec<Overridden>,
    /// The keys that the kubelet does not know. It only logs them.
    pub ignored_lines: Vec<FileProblem>,
}

#[derive(Clone, Debug)]
pub struct Overridden {
    pub key: &'static str,
    pub written: Value,
    pub origin: Origin,
}

/// The flags of the settings that we read.
pub(super) fn known_flags() -> impl Iterator<Item = &'static str> {
    KNOWN.into_iter().map(|(_, flag, _)| flag).filter(|flag| !flag.is_empty())
}

/// The key that a flag sets, or that a flag which does not exist seems to be named after.
pub fn key_of_flag(flag: &str) -> Option<(&'static str, &'static str)> {
    let key = meant(flag, KNOWN.map(|(key, ..)| key));
    KNOWN.iter().find(|it| it.1 == flag || Some(it.0) == key).map(|&(key, flag, _)| (key, flag))
}

impl Fields {
    pub(super) fn add_file(
        &mut self,
        path: &Path,
        fields: document::Fields,
    ) -> Result<(), FileProblem> {
        for (key, (mut value, line)) in fields {
            let origin = Origin::line(path, line);
            self.note_if_ignored(&key, &value, &origin);
            if let Some(WrongType { found, expected }) = wrong_type(&key, &value) {
                return Err(FileProblem::invalid(origin, found, format!("make it {expected}")));
            }
            for (name, on) in
                value.as_object().into_iter().flatten().filter(|_| key == "featureGates")
            {
                let source = Source::File(origin.clone());
                self.gates.insert(name.clone(), Sourced { value: *on == true, source });
            }
            // A drop-in's map is merged with the earlier one, key by key.
            if let Some(Value::Object(earlier)) = self.values.get(&key).map(|field| &field.value)
                && let Value::Object(later) = &mut value
            {
                *later = earlier.clone().into_iter().chain(std::mem::take(later)).collect();
            }
            self.values.insert(key, Sourced { value, source: Source::File(origin) });
        }
        Ok(())
    }

    fn note_if_ignored(&mut self, key: &str, value: &Value, origin: &Origin) {
        let mut note = |what: String, remedy: String| {
            let message = format!("the kubelet ignores {what}");
            self.ignored_lines.push(FileProblem::warning(origin.clone(), message, remedy));
        };
        let name = key.split([':', '=']).next().unwrap_or(key);
        match (key_of_flag(name).filter(|(meant, _)| *meant != key), lookalike(key)) {
            (Some((meant, _)), Some(odd)) => {
                note(format!("{key}, which has {odd}"), format!("spell it {meant}"))
            }
            (Some((meant, _)), None) => note(key.to_owned(), format!("spell it {meant}")),
            _ if key == "swapBehavior" => {
                note(key.to_owned(), "put it under memorySwap".to_owned())
            }
            _ => {}
        }
        let mut below = vec![value];
        while let Some(value) = below.pop() {
            for (inner, value) in value.as_object().into_iter().flatten() {
                if KNOWN.iter().any(|it| it.0 == inner) {
                    note(format!("{inner} under {key}"), "remove its indentation".to_owned());
                }
                below.push(value);
            }
        }
    }

    pub(super) fn add_flags(&mut self, root: &Root, launch: &Launch) -> Result<(), FileProblem> {
        let origins = launch.origins(root);
        for (key, flag, shape) in KNOWN.into_iter().filter(|it| !it.1.is_empty()) {
            let given: Vec<&str> = match shape {
                Shape::Switch => launch.switch(flag).into_iter().collect(),
                _ => launch.values(&[flag]).collect(),
            };
            let Some(last) = given.last() else { continue };
            let source = Source::Flag(flag, origins.get(flag).cloned());
            let value = shape.of_flag(&given).ok_or_else(|| {
                refusal(
                    &source,
                    format!("--{flag} is {last:?}"),
                    "write it as `kubelet --help` shows",
                )
            })?;
            if let Some(Sourced { value: written, source: Source::File(origin) }) = self.value(key)
                && !is_same(written, &value)
            {
                self.overridden.push(Overridden { key, written: written.clone(), origin });
            }
            self.values.insert(key.to_owned(), Sourced { value, source });
        }
        let gates = launch.values(&["feature-gates"]).flat_map(|list| list.split(','));
        let source = Source::Flag("feature-gates", origins.get("feature-gates").cloned());
        for gate in gates.filter(|gate| !gate.is_empty()) {
            let (name, on) = gate.split_once('=').unwrap_or((gate, ""));
            let value = go_bool(on.trim()).ok_or_else(|| {
                refusal(
                    &source,
                    format!("--feature-gates has {gate:?}"),
                    "write it as NAME=true or NAME=false",
                )
            })?;
            self.gates.insert(name.trim().to_owned(), Sourced { value, source: source.clone() });
        }
        Ok(())
    }

    /// A null or an empty string leaves the default in force.
    pub fn value(&self, key: &str) -> Option<Sourced<&Value>> {
        let field =
            self.values.get(key).filter(|field| !field.value.is_null() && field.value != "")?;
        Some(Sourced { value: &field.value, source: field.source.clone() })
    }

    /// Fails if the setting is there, and `convert` does not take it.
    pub fn get<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Sourced<T>>, FileProblem> {
        let Some(Sourced { value, source }) = self.value(key) else { return Ok(None) };
        let refusal =
            || refusal(&source, format!("{key} is {value}"), &format!("make it {expected}"));
        Ok(Some(Sourced { value: convert(value).ok_or_else(refusal)?, source }))
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.value(key)?.value.as_str()
    }

    pub fn switch(&self, key: &str) -> Option<bool> {
        self.value(key)?.value.as_bool()
    }

    pub fn number(&self, key: &str) -> Option<i64> {
        self.value(key)?.value.as_i64()
    }

    pub fn list(&self, key: &str) -> Option<Vec<&str>> {
        Some(self.value(key)?.value.as_array()?.iter().filter_map(Value::as_str).collect())
    }

    pub fn map(&self, key: &str) -> BTreeMap<&str, &str> {
        let entries =
            self.value(key).and_then(|field| field.value.as_object()).into_iter().flatten();
        entries.filter_map(|(name, value)| Some((name.as_str(), value.as_str()?))).collect()
    }

    pub fn source(&self, key: &str) -> Source {
        self.value(key).map(|field| field.source).unwrap_or_default()
    }
}

fn refusal(source: &Source, message: String, remedy: &str) -> FileProblem {
    let origin = source.origin().cloned().unwrap_or_else(|| Origin::file(source.to_string()));
    FileProblem::invalid(origin, message, remedy)
}

/// Whether a flag only repeats a file. A duration of zero is how kubeadm writes "not set".
fn is_same(written: &Value, given: &Value) -> bool {
    let socket = |value: &Value| {
        Some(value.as_str()?.trim_start_matches("unix://").replace("/var/run/", "/run/"))
    };
    written == given || written == "0s" || (written.is_string() && socket(written) == socket(given))
}

pub fn go_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

impl Shape {
    /// The setting as a file would have it, from each value that its flag was given.
    fn of_flag(self, given: &[&str]) -> Option<Value> {
        let last = *given.last()?;
        let items = |list| str::split(list, ',').map(str::trim).filter(|item| !item.is_empty());
        let map = |lists: &[&str]| -> Option<Map<_, _>> {
            let pairs = lists
                .iter()
                .flat_map(|list| list.split(','))
                .filter(|item| !item.trim().is_empty());
            pairs
                .map(|pair| {
                    pair.split_once(['=', '<']).map(|(k, v)| (k.trim().into(), v.trim().into()))
                })
                .collect()
        };
        match self {
            Self::Text | Self::Other => Some(last.into()),
            Self::Switch => go_bool(last).map(Into::into),
            Self::Number => last.parse::<i64>().ok().map(Into::into),
            Self::List => Some(given.iter().copied().flat_map(items).collect()),
            Self::Map => map(given).map(Into::into),
            Self::ReservedMemory => {
                let nodes =
                    given.iter().flat_map(|list| list.split(';')).filter(|it| !it.is_empty());
                let node = |text: &str| {
                    let (number, limits) = text.split_once(':')?;
                    Some(
                        json!({"numaNode": number.trim().parse::<u64>().ok()?, "limits": map(&[limits])?}),
                    )
                };
                nodes.map(node).collect()
            }
        }
    }
}
