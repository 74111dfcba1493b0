//! The `cgroups` that `tree` and `why` add to their JSON.

use std::collections::BTreeMap;

use crate::finding::Subject;
use crate::level::Level;
use crate::limit;
use serde::Serialize;

use super::{Chain, Protection, Usage};

#[derive(Debug, Serialize)]
pub struct Cgroups {
    cgroups: Vec<Entry>,
}

#[derive(Debug, Serialize)]
struct Entry {
    cgroup: String,
    level: Level,
    subject: Option<Subject>,
    container_id: Option<String>,
    limits: BTreeMap<String, FileLimit>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    protections: BTreeMap<&'static str, Protection>,
    cpu_weight: Option<u64>,
    guard: Option<&'static str>,
    usage: Amounts,
}

/// `own` is null where the cgroup lacks the file, and `bound_by` where nothing limits it.
#[derive(Debug, Serialize)]
struct FileLimit {
    own: Option<String>,
    effective: String,
    bound_by: Option<String>,
}

#[derive(Debug, Serialize)]
struct Amounts {
    millicores: Option<u64>,
    working_set_bytes: Option<u64>,
    peak_memory_bytes: Option<u64>,
    pids: Option<u64>,
    throttled_percent: Option<u64>,
    cpu_pressure: Option<f64>,
    memory_pressure: Option<f64>,
    oom_kills: Option<u64>,
}

impl Cgroups {
    pub fn of(usage: &Usage) -> Self {
        let (pods, kills) = (usage.pods(), usage.oom_kills());
        let containers = usage.containers.iter();
        let containers: BTreeMap<_, _> =
            containers.filter_map(|it| Some((it.cgroup.as_ref()?, it))).collect();
        let entry = |path: &String| {
            let (chain, container) = (usage.chain(path)?, containers.get(path));
            Some(Entry {
                cgroup: path.clone(),
                level: chain.own.level,
                subject: container.map(|it| &it.subject).or(pods.get(path.as_str())).cloned(),
                container_id: container.map(|container| container.id.clone()),
                limits: limits(&chain),
                protections: usage.protections(&chain),
                cpu_weight: chain.own.latest.details().cpu_weight,
                guard: container.and_then(|container| container.guard),
                usage: amounts(&chain, kills.get(path.as_str()).copied()),
            })
        };
        Self { cgroups: usage.samples.keys().filter_map(entry).collect() }
    }
}

fn limits(chain: &Chain<'_>) -> BTreeMap<String, FileLimit> {
    let mut limits = BTreeMap::new();
    for file in chain.samples().flat_map(|sample| &sample.latest.limits) {
        limits.entry(file.name.clone()).or_insert_with(|| {
            let (own, bound) =
                (limit::find(&chain.own.latest.limits, &file.name), chain.in_effect(&file.name));
            FileLimit {
                own: own.map(|own| own.value.to_string()),
                effective: bound.map_or(file, |bound| bound.limit).value.to_string(),
                bound_by: bound.map(|bound| bound.by.path.clone()),
            }
        });
    }
    limits
}

fn amounts(chain: &Chain<'_>, oom_kills: Option<u64>) -> Amounts {
    let latest = chain.own.latest.details();
    Amounts {
        millicores: chain.own.millicores(),
        working_set_bytes: latest.working_set,
        peak_memory_bytes: latest.most_memory,
        pids: chain.own.latest.pids,
        throttled_percent: chain.throttled_percent(),
        cpu_pressure: latest.cpu_pressure,
        memory_pressure: latest.memory_pressure,
        oom_kills,
    }
}
