//! What a cgroup should hold, and how sure that is.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use crate::limit::{self, Limit};
use crate::spec::{LinuxResources, Resources};
use crate::table::{RESOURCES, Role};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    pub limits: Vec<Limit>,
    /// The rules have already decided on these values, so a CPU pair is to be held exactly.
    pub is_planned: bool,
    /// Where two records of what was asked disagree, the other one's value. A file may hold either.
    pub alternatives: Vec<Limit>,
    /// The stored values that the runtime's record overrides.
    pub overridden: Vec<Limit>,
    /// The files that an update could have changed without leaving a record.
    pub unconfirmed: Vec<String>,
    /// The unit properties that were asked for as such, as a spec's annotations can.
    pub properties: Vec<String>,
    /// The files that a cgward shim writes back when systemd resets them.
    pub written_back: Vec<String>,
}

impl Wanted {
    pub fn planned(limits: Vec<Limit>) -> Self {
        Self { limits, is_planned: true, ..Self::default() }
    }

    /// What a running container asks for now.
    ///
    /// `declared` is what containerd or the shim has stored, which a client can bypass with an
    /// update of the task alone. `recorded` is the part that the runtime vouches for, and wins.
    /// Under a cgward shim, `planned` has the content that it planned for each file.
    pub fn of_container(
        declared: Vec<Limit>,
        mut recorded: Vec<Limit>,
        planned: Option<&BTreeMap<String, String>>,
    ) -> Self {
        if let Some(planned) = planned {
            recorded = recorded
                .into_iter()
                .filter_map(|each| as_asked(each, &declared, planned))
                .collect();
        }
        let names: BTreeSet<&String> = recorded.iter().map(|limit| &limit.name).collect();
        let unconfirmed = declared.iter().map(|limit| &limit.name);
        let unconfirmed = unconfirmed.filter(|name| !names.contains(name)).cloned().collect();
        let mut limits = declared.clone();
        limit::overlay(&mut limits, recorded);
        limit::drop_idle_weight(&mut limits);
        let overridden: Vec<Limit> =
            limit::changed_since(&declared, &limits).into_iter().cloned().collect();
        // The shim rolls back an update that it refuses after the runtime has recorded it.
        let alternatives = if planned.is_some() { overridden.clone() } else { Vec::new() };
        Self { limits, alternatives, overridden, unconfirmed, ..Self::default() }
    }

    /// containerd stores a resize before the runtime makes it, and the runtime records it last. So
    /// the record is in doubt for a file that holds the stored value.
    pub fn doubt_the_record(&mut self, kernel: &[Limit]) {
        let is_held = |stored: &&Limit| {
            let Some(held) = limit::find(kernel, &stored.name) else { return false };
            let pairs = held.value.bandwidth().zip(stored.value.bandwidth());
            // A unit can keep its old swap limit through a resize, and write that at a reload.
            stored.role != Role::SwapLimit
                && pairs.map_or(stored.is_met_by(&held.value), |(held, it)| held.is_rounding_of(it))
        };
        self.unconfirmed.extend(self.overridden.iter().filter(is_held).map(|it| it.name.clone()));
    }

    /// The same, with the planned value for each file that is still asked what it was when the plan
    /// was made. `sources` has those values, and any that the runtime was given in their place.
    #[must_use]
    pub fn with_plan(mut self, plan: &[Limit], sources: &[Limit], just_applied: &[String]) -> Self {
        self.limits.retain(|limit| limit::find(plan, &limit.name).is_some());
        for limit in &mut self.limits {
            let is_source = |it: &Limit| it.name == limit.name && it.value == limit.value;
            if let Some(planned) = limit::find(plan, &limit.name)
                && sources.iter().any(is_source)
            {
                *limit = planned.clone();
                self.unconfirmed.retain(|name| *name != limit.name || !just_applied.contains(name));
            }
        }
        Self { is_planned: true, written_back: Vec::new(), ..self }
    }
}

/// The shim may give the runtime a rescaled CPU pair and burst, or no quota at all. So the runtime's
/// record of those shows a resize only if it is no rounding of what was asked, and is not the shim's
/// own plan, which on cgroup v1 is lower where an ancestor allows no more.
fn as_asked(
    recorded: Limit,
    declared: &[Limit],
    planned: &BTreeMap<String, String>,
) -> Option<Limit> {
    let Some(asked) = limit::find(declared, &recorded.name).filter(|_| recorded.is_cpu_bandwidth())
    else {
        return Some(recorded);
    };
    let mut contents = recorded.contents(&recorded.value).into_iter();
    let is_planned = contents.all(|(file, content)| planned.get(&file) == Some(&content));
    match recorded.value.bandwidth().zip(asked.value.bandwidth()) {
        Some((given, pair)) if !given.is_rounding_of(pair) && !is_planned => {
            given.is_limited().then_some(recorded)
        }
        _ => Some(asked.clone()),
    }
}

/// The resources in runc's `state.json`, which `runc update` rewrites.
#[derive(Debug, Deserialize)]
pub struct RuncState {
    config: RuncConfig,
}

#[derive(Debug, Deserialize)]
struct RuncConfig {
    cgroups: Map<String, Json>,
}

/// Of `declared`, what no update can change, with runc's latest value for the rest where it has one.
///
/// Before 1.3, runc forgets each field that the last update did not name. Other runtimes keep no
/// record at all. What is missing here may therefore have any value.
pub fn recorded_resources(
    declared: &Resources,
    runc: Option<&RuncState>,
) -> serde_json::Result<LinuxResources> {
    let state = runc.map(|runc| &runc.config.cgroups);
    let latest = |key: &str| state?.get(key).filter(|value| !value.is_null());
    let mut recorded: Map<String, Json> = serde_json::from_value(json!(declared.typed()?))?;
    for (fields, role) in RESOURCES.iter().filter_map(|row| Some((row.oci?, row.role))) {
        for (name, key) in fields.names.iter().zip(fields.runc_state_keys) {
            // A runc that does not have these two cannot have changed them.
            let is_recent = matches!(role, Role::CpuBurst | Role::CpuIdle);
            if is_recent && state.is_some() && latest(key).is_none() {
                continue;
            }
            if let Some((group, field)) = name.split_once('.')
                && let Json::Object(fields) = recorded.entry(group).or_insert_with(|| json!({}))
            {
                fields.remove(field);
                fields.extend(latest(key).map(|value| (field.to_owned(), value.clone())));
            }
        }
    }
    recorded.insert("unified".to_owned(), json!(latest("unified")));
    serde_json::from_value(recorded.into())
}
