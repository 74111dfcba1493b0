//! Between NRI's messages and the OCI spec that the rules read.

use cgward_nri::Changes;
use cgward_nri::api::{self, Notice};
use cgward_policy::finding::Subject;
use cgward_policy::rules::mount_options::{Mount, SharedMounts};
use cgward_policy::spec::{Edits, PROPERTY_ANNOTATION, Resources, Spec};
use serde_json::{Value, json};

pub fn subject_of(notice: &Notice) -> Subject {
    let named = |name: &String| Some(name.clone()).filter(|name| !name.is_empty());
    Subject {
        namespace: named(&notice.pod.namespace),
        pod: named(&notice.pod.name),
        container: named(&notice.container.name),
        handler: None,
    }
}

/// As much of the container's spec as NRI shows.
pub fn spec_of(notice: &Notice) -> Spec {
    let container = &notice.container;
    let properties =
        container.annotations.keys().filter_map(|key| key.strip_prefix(PROPERTY_ANNOTATION));
    let mut resources = (*container.linux.resources).clone();
    // An earlier plugin that raises the memory limit leaves the swap limit behind in what we are
    // shown. containerd makes the two equal once every plugin has answered.
    let limit = resources.memory.limit.value;
    if (1..limit).contains(&resources.memory.swap.value) {
        resources.memory.mut_or_insert_default().swap.mut_or_insert_default().value = limit;
    }
    Spec {
        cgroups_path: container.linux.cgroups_path.clone(),
        resources: resources_of(&resources),
        annotated_properties: properties.map(str::to_owned).collect(),
        subject: subject_of(notice),
    }
}

pub fn resources_of(resources: &api::Resources) -> Resources {
    let api::Resources { memory, cpu, huge_pages, unified, pids, .. } = resources;
    let pages = huge_pages.iter().map(|it| json!({"pageSize": it.page_size, "limit": it.limit}));
    let mut groups = json!({
        "memory": {"limit": memory.limit.value, "reservation": memory.reservation.value, "swap": memory.swap.value},
        "cpu": {"shares": cpu.shares.value, "quota": cpu.quota.value, "period": cpu.period.value, "cpus": cpu.cpus, "mems": cpu.mems},
        "pids": {"limit": pids.limit},
        "unified": unified,
        "hugepageLimits": pages.collect::<Value>(),
    });
    // CRI has no way to leave a field out, and sends zero or nothing in its place.
    if let Some(groups) = groups.as_object_mut() {
        groups.retain(|_, group| match group {
            Value::Object(fields) => {
                fields.retain(|_, value| *value != 0 && *value != "");
                !fields.is_empty()
            }
            list => list.as_array().is_some_and(|items| !items.is_empty()),
        });
    }
    Resources::parse(groups.to_string().as_bytes()).unwrap_or_default()
}

pub fn shared_mounts(notice: &Notice) -> SharedMounts {
    let mounts = notice.container.mounts.iter().cloned().map(|it| Mount {
        destination: it.destination,
        kind: it.kind,
        source: it.source,
        options: Some(it.options),
    });
    SharedMounts::new(mounts, notice.container.linux.namespaces.iter().map(|it| it.kind.as_str()))
}

pub fn create_changes(asked: &Resources, edits: &Edits) -> Changes {
    // Without the removal, containerd fails the create if an earlier plugin has set the same mount.
    let replace = |Mount { destination, kind, source, options }| {
        let removal = api::Mount { destination: format!("-{destination}"), ..Default::default() };
        let options = options.unwrap_or_default();
        [removal, api::Mount { destination, kind, source, options, ..Default::default() }]
    };
    Changes {
        resources: edited(asked, edits),
        annotations: edits.annotations().collect(),
        mounts: edits.mounts.iter().cloned().flat_map(replace).collect(),
    }
}

/// containerd gives an edited update a swap limit equal to its memory limit. If that is the limit
/// which the container already has, it is left out, so that both stay as they are.
pub fn update_changes(request: &Resources, earlier: &Resources, edits: &Edits) -> Changes {
    let mut resources = edited(request, edits);
    let has_swap = earlier.swap_allowance().is_some_and(|allowance| allowance != 0);
    if let Some(resources) =
        resources.as_mut().filter(|_| has_swap && request.memory_limit() == earlier.memory_limit())
    {
        resources.memory.mut_or_insert_default().limit.mut_or_insert_default();
    }
    Changes { resources, ..Changes::default() }
}

/// Only the fields that the edits change, because no two plugins may set the same one.
fn edited(asked: &Resources, edits: &Edits) -> Option<api::Resources> {
    let mut changed = api::Resources::default();
    let (before, after) = (json!(asked), json!(edits.apply_to_resources(asked.clone())));
    let differing = |field| Some(&after["cpu"][field]).filter(|new| **new != before["cpu"][field]);
    // A field cannot be removed, but runtimes take zero to mean that it is not set.
    if let Some(quota) = differing("quota") {
        changed.cpu.mut_or_insert_default().quota.mut_or_insert_default().value =
            quota.as_i64().unwrap_or(0);
    }
    if let Some(period) = differing("period") {
        changed.cpu.mut_or_insert_default().period.mut_or_insert_default().value =
            period.as_u64().unwrap_or(0);
    }
    if let Some(shares) = differing("shares").and_then(|it| it.as_u64()) {
        changed.cpu.mut_or_insert_default().shares.mut_or_insert_default().value = shares;
    }
    let keys = after["unified"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, new)| **new != before["unified"][key]);
    changed.unified =
        keys.filter_map(|(key, new)| Some((key.clone(), new.as_str()?.to_owned()))).collect();
    (changed != api::Resources::default()).then_some(changed)
}

#[cfg(test)]
mod tests {
    use cgward_policy::bandwidth::Bandwidth;

    use super::*;

    fn resources(value: &Value) -> Resources {
        Resources::parse(value.to_string().as_bytes()).unwrap()
    }

    fn giving(quota: u64, period: u64) -> Edits {
        Edits { bandwidth: Some(Bandwidth { quota, period }), ..Edits::default() }
    }

    #[test]
    fn a_zero_is_a_field_that_is_not_set() {
        let mut sent = api::Resources::default();
        sent.memory.mut_or_insert_default().limit.mut_or_insert_default();
        sent.cpu.mut_or_insert_default().quota.mut_or_insert_default().value = -1;
        sent.unified.insert("memory.swap.max".into(), "0".into());
        let expected = json!({"cpu": {"quota": -1}, "unified": {"memory.swap.max": "0"}});
        assert_eq!(resources_of(&sent), resources(&expected));
    }

    #[test]
    fn the_swap_limit_follows_a_memory_limit_that_another_plugin_has_raised_past_it() {
        for (shown, expected) in [(32, 48), (48, 48), (96, 96), (-1, -1)] {
            let mut notice = Notice::default();
            let linux = notice.container.mut_or_insert_default().linux.mut_or_insert_default();
            let memory = linux.resources.mut_or_insert_default().memory.mut_or_insert_default();
            memory.limit.mut_or_insert_default().value = 48;
            memory.swap.mut_or_insert_default().value = shown;
            let expected = resources(&json!({"memory": {"limit": 48, "swap": expected}}));
            assert_eq!(spec_of(&notice).resources, expected);
        }
    }

    #[test]
    fn only_a_repaired_field_is_claimed() {
        let asked = resources(
            &json!({"cpu": {"quota": 41_700, "period": 100_000, "shares": 2}, "unified": {"pids.max": "9"}}),
        );
        assert_eq!(create_changes(&asked, &Edits::default()), Changes::default());
        let changed = create_changes(&asked, &giving(42_000, 100_000)).resources.unwrap();
        assert_eq!(resources_of(&changed), resources(&json!({"cpu": {"quota": 42_000}})));
        assert!(changed.cpu.period.is_none() && changed.memory.is_none());
    }

    #[test]
    fn an_edited_update_leaves_out_a_memory_limit_that_would_take_the_swap_with_it() {
        let request =
            resources(&json!({"cpu": {"quota": 500, "period": 5000}, "memory": {"limit": 64}}));
        for (swap, is_left_out) in [(64, false), (128, true)] {
            let earlier = resources(&json!({"memory": {"limit": 64, "swap": swap}}));
            let changed =
                update_changes(&request, &earlier, &giving(1000, 10_000)).resources.unwrap();
            assert_eq!(changed.memory.limit.as_ref().map(|it| it.value), is_left_out.then_some(0));
        }
    }
}
