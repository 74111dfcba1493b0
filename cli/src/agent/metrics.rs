//! Prometheus' classic text format, the only one that node_exporter's textfile collector reads.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::time::SystemTime;

use cgward_policy::finding::Status;

use super::label::Handler;
use super::repairer::Outcomes;
use super::scan::Scan;

struct Family {
    name: &'static str,
    help: &'static str,
}

const FINDINGS: Family = Family { name: "cgward_findings", help: "Findings of the latest scan." };
const DRIFTED: Family = Family {
    name: "cgward_drifted_containers",
    help: "Running containers in which a resource is not as asked, or will not be after a reload.",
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
const LAST_SCAN: Family = Family {
    name: "cgward_last_scan_timestamp_seconds",
    help: "When a scan last reached the containers, or 0 if none has.",
};

impl Family {
    fn text<const N: usize>(
        &self,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([impl AsRef<str>; N], u64)>,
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
    value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}

pub fn last_scan(time: Option<SystemTime>) -> String {
    let since = time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    LAST_SCAN.single(since.unwrap_or_default().as_secs())
}

pub fn render(scan: &Scan, repairs: Option<&Outcomes>, last_good: Option<SystemTime>) -> String {
    let mut findings = BTreeMap::new();
    for finding in scan.findings() {
        *findings.entry([finding.id.clone(), finding.status.to_string()]).or_default() += 1;
    }
    let actions = scan.actions.iter().map(|((rule, action), &count)| ([rule, action], count));
    let repairs = repairs.map(|outcomes| {
        let Outcomes { done, failed, deferred } = *outcomes;
        REPAIRS.text(["result"], [(["done"], done), (["failed"], failed), (["deferred"], deferred)])
    });
    [
        FINDINGS.text(["id", "status"], findings),
        DRIFTED.text(["resource"], drifted(scan)),
        RULE_ACTIONS.text(["rule", "action"], actions),
        SHIMS.text(["version"], scan.shims.iter().map(|(version, &count)| ([version], count))),
        HANDLER.single((scan.handler == Handler::Works).into()),
        repairs.unwrap_or_default(),
        last_scan(last_good),
    ]
    .concat()
}

/// Counts the drifted containers of each resource. One that could not be checked gets no series,
/// because a zero would mean "healthy".
fn drifted(scan: &Scan) -> impl Iterator<Item = ([&str; 1], u64)> {
    let mut by_resource: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for drift in scan.containers.iter().flatten() {
        let status = drift.finding.status;
        if let Some(resource) = drift.resource.as_ref().filter(|_| status != Status::Unknown) {
            let containers = by_resource.entry(resource).or_default();
            containers.extend((status > Status::Pass).then_some(drift.container_id.as_str()));
        }
    }
    by_resource.into_iter().map(|(resource, containers)| ([resource], containers.len() as u64))
}

#[cfg(test)]
mod tests {
    use cgward_policy::finding::Finding;

    use super::*;
    use crate::drift::findings::Drift;

    fn drift(container: &str, resource: &str, id: &str, status: Status) -> Drift {
        Drift {
            finding: Finding::new(id, status, ""),
            container_id: container.into(),
            resource: Some(resource.into()),
            ..Drift::unknown(String::new())
        }
    }

    fn samples(scan: &Scan) -> Vec<String> {
        let text = render(scan, None, None);
        text.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
    }

    #[test]
    fn a_container_counts_once_for_a_resource_and_unknown_is_no_zero() {
        let containers = vec![
            drift("a", "memory.max", "limit-lost", Status::Fail),
            drift("a", "memory.max", "ancestor-tighter", Status::Warn),
            drift("b", "memory.max", "limit-lost", Status::Fail),
            drift("b", "cpu.max", "limit-held", Status::Pass),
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
            "cgward_handler_working 0",
            "cgward_last_scan_timestamp_seconds 0",
        ];
        assert_eq!(samples(&Scan { containers: Some(containers), ..Scan::default() }), expected);
    }

    #[test]
    fn a_label_cannot_forge_a_sample() {
        let scan = Scan { shims: [("a\"} 1\nb\\".to_owned(), 2)].into(), ..Scan::default() };
        assert_eq!(samples(&scan)[0], r#"cgward_shims{version="a\"} 1\nb\\"} 2"#);
    }

    #[test]
    fn the_manual_lists_each_metric_and_the_alerts_use_no_other() {
        let manual = include_str!("../../../docs/fleet.md");
        let text = render(&Scan::default(), Some(&Outcomes::default()), None);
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
    }
}
