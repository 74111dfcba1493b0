//! Prometheus' classic text format, the only one that node_exporter's textfile collector reads.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Display, Write};
use std::time::SystemTime;

use cgward_policy::drift::Drift;
use cgward_policy::finding::Status;
use cgward_policy::level::Level;
use cgward_policy::oom::OOM_KILLED;
use cgward_policy::usage::effects::{ByLevel, Effects};

use super::nri::{Health, Reason};
use super::pod_events::{Calls, Figures};
use super::repairer::Outcomes;
use super::scan::State;
use crate::label::Handler;

struct Family {
    name: &'static str,
    help: &'static str,
}

const FINDINGS: Family = Family { name: "cgward_findings", help: "The current findings." };
const DRIFTED: Family = Family {
    name: "cgward_drifted_containers",
    help: "Running containers in which a resource is not as asked, or will not be after a reload.",
};
const DRIFTED_CGROUPS: Family = Family {
    name: "cgward_drifted_cgroups",
    help: "Cgroups of a level that are not as asked, or will not be after a reload.",
};
const UNENFORCED: Family = Family {
    name: "cgward_unenforced_limits",
    help: "Limits that were asked and are not in force now, and containers outside their pod.",
};
/// Each of these three is for the whole node, then for one pod.
const OOM_KILLS: [Family; 2] = families(
    ["cgward_oom_kills_total", "cgward_pod_oom_kills_total"],
    "OOM kills in containers, by the level whose limit fired.",
);
const THROTTLED: [Family; 2] = families(
    ["cgward_throttled_ratio", "cgward_pod_throttled_ratio"],
    "The highest share of periods in which a level's CPU limit throttled a container, since the last scan.",
);
const PIDS: [Family; 2] = families(
    ["cgward_pids_used_ratio", "cgward_pod_pids_used_ratio"],
    "The highest share of a level's limit on processes that is in use.",
);
const INCIDENTS: Family = Family {
    name: "cgward_incidents_total",
    help: "Kills, exits, evictions and episodes of slowness, by the id that `why` gives them.",
};
const RULE_ACTIONS: Family = Family {
    name: "cgward_rule_actions_total",
    help: "What the shims' rules did or would have done.",
};
const SHIMS: Family = Family { name: "cgward_shims", help: "Running cgward shims." };
const HANDLER: Family =
    Family { name: "cgward_handler_working", help: "1 if the handler is known to work, else 0." };
const REPAIRS: Family =
    Family { name: "cgward_repairs_total", help: "The agent's repairs of containers." };
const NRI_CONNECTED: Family =
    Family { name: "cgward_nri_connected", help: "1 while the NRI plugin is connected, else 0." };
const NRI_WAITING: Family = Family {
    name: "cgward_nri_waiting",
    help: "1 for the reason why the NRI plugin is not connected, else 0.",
};
const NRI_CALLS: Family = Family {
    name: "cgward_nri_calls_total",
    help: "containerd's calls to the NRI plugin, by whether the checks ended in time, ended late or failed.",
};
const EVENT_CALLS: Family =
    Family { name: "cgward_event_calls_total", help: "The publisher's calls to the API server." };
const EVENTS_PENDING: Family =
    Family { name: "cgward_events_pending", help: "Kubernetes Events that wait to be published." };
const EVENTS_DROPPED: Family = Family {
    name: "cgward_events_dropped_total",
    help: "Kubernetes Events that were given up, since too many waited or the API server rejected them.",
};
const LAST_SCAN: Family = Family {
    name: "cgward_last_scan_timestamp_seconds",
    help: "When a scan last reached the containers, or 0 if none has.",
};

const fn families([of_node, of_pod]: [&'static str; 2], help: &'static str) -> [Family; 2] {
    [Family { name: of_node, help }, Family { name: of_pod, help }]
}

fn by_level(effects: &Effects) -> [(&'static [Family; 2], &ByLevel); 2] {
    [(&THROTTLED, &effects.throttled), (&PIDS, &effects.pids)]
}

fn label(level: Option<Level>) -> String {
    level.map_or("unknown".to_owned(), |level| level.to_string())
}

impl Family {
    fn text<const N: usize>(
        &self,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([impl AsRef<str>; N], impl Display)>,
    ) -> String {
        let Self { name, help } = self;
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let mut text = format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        for (values, number) in samples {
            let pair = |(label, value): (&&str, &str)| format!("{label}=\"{}\"", escaped(value));
            let pairs: Vec<_> =
                labels.iter().zip(values.iter().map(AsRef::as_ref)).map(pair).collect();
            let braces = if N == 0 { String::new() } else { format!("{{{}}}", pairs.join(",")) };
            let _ = writeln!(text, "{name}{braces} {number}");
        }
        text
    }

    fn single(&self, number: u64) -> String {
        self.text([], [([""; 0], number)])
    }
}

fn escaped(value: &str) -> String {
    let value = cgward_policy::text::printable(value);
    value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}

pub fn last_scan(time: Option<SystemTime>) -> String {
    let since = time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    LAST_SCAN.single(since.unwrap_or_default().as_secs())
}

pub fn render(state: &State, repairs: Option<&Outcomes>, last_good: Option<SystemTime>) -> String {
    let mut findings = BTreeMap::<_, u64>::new();
    for finding in state.findings() {
        *findings.entry([finding.id.clone(), finding.status.to_string()]).or_default() += 1;
    }
    let actions = state.actions.iter().map(|((rule, action), &count)| ([rule, action], count));
    let repairs = repairs.map(|outcomes| {
        let Outcomes { done, failed, deferred } = *outcomes;
        REPAIRS.text(["result"], [(["done"], done), (["failed"], failed), (["deferred"], deferred)])
    });
    let effects = by_level(&state.effects).map(|([family, _], figures)| {
        family.text(
            ["level"],
            figures.of_node.iter().map(|(level, figure)| ([level.to_string()], figure)),
        )
    });
    let unenforced = state.cgroups.iter().filter(|drift| drift.is_unenforced()).count();
    let unenforced = (state.is_good || unenforced > 0).then_some(([""; 0], unenforced));
    let incidents = || state.incidents.by_cause.iter();
    let kills = incidents().filter(|((id, _), _)| *id == OOM_KILLED);
    [
        FINDINGS.text(["id", "status"], findings),
        DRIFTED.text(["resource"], drifted(state, &state.checked_files, resource_of_container)),
        DRIFTED_CGROUPS.text(["level"], drifted(state, &state.checked_levels, level_of_cgroup)),
        UNENFORCED.text([], unenforced),
        INCIDENTS.text(
            ["cause", "level"],
            incidents().map(|(&(id, level), count)| ([id.to_owned(), label(level)], count)),
        ),
        OOM_KILLS[0].text(["level"], kills.map(|(&(_, level), count)| ([label(level)], count))),
        effects.concat(),
        RULE_ACTIONS.text(["rule", "action"], actions),
        SHIMS.text(["version"], state.shims.iter().map(|(version, &count)| ([version], count))),
        HANDLER.single((state.handler == Handler::Works).into()),
        repairs.unwrap_or_default(),
        state.pod_events.map(of_pod_events).unwrap_or_default(),
        last_scan(last_good),
    ]
    .concat()
}

fn of_pod_events(Figures { calls, pending, dropped }: Figures) -> String {
    let Calls { published, rejected, failed } = calls;
    let calls = [(["published"], published), (["rejected"], rejected), (["failed"], failed)];
    EVENT_CALLS.text(["result"], calls)
        + &EVENTS_PENDING.single(pending as u64)
        + &EVENTS_DROPPED.single(dropped)
}

pub fn of_plugin(Health { waiting, in_time, late, failed }: Health) -> String {
    let reasons = Reason::ALL.map(|(reason, label)| ([label], u8::from(waiting == Some(reason))));
    NRI_CONNECTED.single(waiting.is_none().into())
        + &NRI_WAITING.text(["reason"], reasons)
        + &NRI_CALLS
            .text(["result"], [(["in-time"], in_time), (["late"], late), (["failed"], failed)])
}

pub fn of_pods(State { effects, incidents, .. }: &State) -> String {
    let kills = incidents.kills_of_pods.iter();
    let kills = kills.map(|(((namespace, pod), level), count)| {
        ([namespace.clone(), pod.clone(), label(*level)], count)
    });
    let texts = by_level(effects).map(|([_, family], figures)| {
        let samples = figures.of_pods.iter();
        let samples = samples.map(|(((namespace, pod), level), it)| {
            ([namespace.clone(), pod.clone(), level.to_string()], it)
        });
        family.text(["namespace", "pod", "level"], samples)
    });
    OOM_KILLS[1].text(["namespace", "pod", "level"], kills) + &texts.concat()
}

fn resource_of_container(drift: &Drift) -> Option<String> {
    drift.resource.clone().filter(|_| !drift.container_id.is_empty())
}

fn level_of_cgroup(drift: &Drift) -> Option<String> {
    let level = if drift.container_id.is_empty() { drift.finding.level? } else { Level::Container };
    Some(level.to_string())
}

/// Counts the drifted cgroups for each value of a label. A value for which nothing could be checked
/// gets no series, because a zero would mean "healthy".
fn drifted(
    state: &State,
    checked: &BTreeSet<impl ToString>,
    label: fn(&Drift) -> Option<String>,
) -> impl Iterator<Item = ([String; 1], usize)> {
    let mut by_label: BTreeMap<String, BTreeSet<&str>> =
        checked.iter().map(|value| (value.to_string(), BTreeSet::new())).collect();
    for drift in &state.cgroups {
        let status = drift.finding.status;
        if let Some(value) = label(drift).filter(|_| status != Status::Unknown) {
            let has_drifted = status > Status::Pass && !drift.is_rounding && !drift.is_node_wide;
            by_label.entry(value).or_default().extend(has_drifted.then_some(drift.target()));
        }
    }
    by_label.into_iter().map(|(value, targets)| ([value], targets.len()))
}

#[cfg(test)]
mod tests {
    use cgward_policy::finding::Finding;

    use super::*;

    fn drift(container: &str, resource: &str, id: &str, status: Status) -> Drift {
        Drift {
            finding: Finding::new(id, status, ""),
            container_id: container.into(),
            resource: Some(resource.into()),
            ..Drift::unknown(String::new())
        }
    }

    fn samples(state: &State) -> Vec<String> {
        let text = render(state, None, None);
        text.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
    }

    #[test]
    fn a_container_counts_once_for_a_resource_and_unknown_is_no_zero() {
        let containers = vec![
            drift("a", "memory.max", "limit-lost", Status::Fail),
            drift("a", "memory.max", "ancestor-tighter", Status::Warn),
            drift("b", "memory.max", "limit-lost", Status::Fail),
            drift("b", "pids.max", "reload-changes", Status::Skip),
            drift("b", "io.weight", "reload-changes", Status::Unknown),
        ];
        let expected = [
            r#"cgward_findings{id="ancestor-tighter",status="warn"} 1"#,
            r#"cgward_findings{id="limit-lost",status="fail"} 2"#,
            r#"cgward_findings{id="reload-changes",status="skip"} 1"#,
            r#"cgward_findings{id="reload-changes",status="unknown"} 1"#,
            r#"cgward_drifted_containers{resource="cpu.max"} 0"#,
            r#"cgward_drifted_containers{resource="memory.max"} 2"#,
            r#"cgward_drifted_containers{resource="pids.max"} 0"#,
            r#"cgward_drifted_cgroups{level="container"} 2"#,
            "cgward_unenforced_limits 2",
            "cgward_handler_working 0",
            "cgward_last_scan_timestamp_seconds 0",
        ];
        let checked_files = ["cpu.max".to_owned()].into();
        assert_eq!(
            samples(&State { cgroups: containers, checked_files, ..State::default() }),
            expected
        );
    }

    #[test]
    fn a_label_cannot_forge_a_sample() {
        let scan = State { shims: [("a\"} 1\nb\\".to_owned(), 2)].into(), ..State::default() };
        assert_eq!(samples(&scan)[0], r#"cgward_shims{version="a\"} 1\nb\\"} 2"#);
    }

    #[test]
    fn the_manual_lists_each_metric_and_no_query_uses_another() {
        let manual = include_str!("../../../docs/fleet.md");
        let text = render(&State::default(), Some(&Outcomes::default()), None)
            + &of_pods(&State::default())
            + &of_pod_events(Figures::default())
            + &of_plugin(Health::default());
        let names: BTreeSet<_> = text
            .lines()
            .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
            .collect();
        let named = |text: &'static str| -> BTreeSet<_> {
            let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
            words.filter(|word| word.starts_with("cgward_")).collect()
        };
        assert_eq!(named(manual), names);
        assert!(named(include_str!("../../../deploy/chart/cgward/alerts.yaml")).is_subset(&names));
        let dashboard = named(include_str!("../../../deploy/grafana-dashboard.json"));
        assert!(!dashboard.is_empty() && dashboard.is_subset(&names), "{dashboard:?}");
    }
}
