//! The table that people read: a row for each distinct finding, with the cgroups that have it.

use std::collections::{BTreeMap, BTreeSet};

use cgward_policy::finding::{Finding, Status, one_line};

use crate::report::{columns, paint, status_style};
use cgward_policy::drift::Drift;

/// More containers than this under one row are counted, not named.
const MOST_NAMED: usize = 5;
const HEADER: &str = "STATUS\tRESOURCE\tASKED\tUNIT\tKERNEL\tAFTER RELOAD";

pub fn text(findings: &[Drift], containers: &BTreeSet<&str>, name_all: bool) -> String {
    let mut groups: BTreeMap<_, Vec<&Drift>> = BTreeMap::new();
    for drift in findings.iter().filter(|drift| name_all || !drift.is_node_wide) {
        let key = (
            std::cmp::Reverse(drift.finding.status),
            cells(drift),
            &drift.finding.message,
            &drift.finding.files,
        );
        groups.entry(key).or_default().push(drift);
    }
    let rows = groups.keys().map(|(status, cells, ..)| vec![status.0.to_string(), cells.clone()]);
    let table = columns(&Vec::from_iter([vec![HEADER.to_owned()]].into_iter().chain(rows)));

    let mut lines = table.lines();
    let mut text = lines
        .next()
        .filter(|_| !groups.is_empty())
        .map(|header| format!("{header}\n"))
        .unwrap_or_default();
    for (row, ((status, ..), group)) in lines.zip(&groups) {
        let word = status.0.to_string();
        text += &format!("{}\n", row.replacen(&word, &paint(status_style(status.0), &word), 1));
        text.extend(
            details(group, name_all).iter().map(|detail| format!("    {}\n", one_line(detail))),
        );
    }
    let paragraphs = [text, of_the_node(findings), summary(findings, containers)];
    Vec::from_iter(paragraphs.into_iter().filter(|it| !it.is_empty())).join("\n")
}

/// What is node-wide, once for each file.
fn of_the_node(findings: &[Drift]) -> String {
    let mut by_file: BTreeMap<_, Vec<&Finding>> = BTreeMap::new();
    for drift in findings.iter().filter(|it| it.is_node_wide && it.finding.status > Status::Pass) {
        by_file
            .entry(drift.resource.as_deref().unwrap_or_default())
            .or_default()
            .push(&drift.finding);
    }
    let notes = by_file.into_iter().filter_map(|(file, all)| {
        let Finding { message, remedy, .. } = all.first()?;
        let (count, plural) = (all.len(), if all.len() == 1 { "" } else { "s" });
        let remedy = remedy.as_ref()?;
        Some(format!(
            "note: {file}, in {count} container{plural}: {message}\n    remedy: {remedy}\n"
        ))
    });
    notes.collect()
}

fn summary(findings: &[Drift], containers: &BTreeSet<&str>) -> String {
    let open =
        findings.iter().filter(|drift| drift.finding.status > Status::Pass && !drift.is_node_wide);
    let (adrift, others): (BTreeSet<&str>, BTreeSet<&str>) =
        open.map(Drift::target).filter(|it| !it.is_empty()).partition(|it| containers.contains(it));
    let others = match others.len() {
        0 => String::new(),
        1 => " One other cgroup has findings.".to_owned(),
        count => format!(" {count} other cgroups have findings."),
    };
    format!("{} of {} running containers have findings.{others}\n", adrift.len(), containers.len())
}

fn cells(drift: &Drift) -> String {
    let cell = |value: &Option<String>| match value.as_deref() {
        None => "-".to_owned(),
        Some("") => "(empty)".to_owned(),
        Some(text) => one_line(text),
    };
    [&drift.resource, &drift.asked, &drift.unit, &drift.kernel, &drift.after_reload]
        .map(cell)
        .join("\t")
}

fn details(group: &[&Drift], name_all: bool) -> Vec<String> {
    let name = |drift: &&Drift| {
        let Finding { subject, level, cgroup, .. } = &drift.finding;
        match (subject, cgroup.as_deref().unwrap_or_default()) {
            (Some(subject), _) if drift.container_id.is_empty() => format!("{subject} (the pod)"),
            (Some(subject), _) => format!("{subject} ({:.13})", drift.container_id),
            (None, path) => {
                level.map_or("the node".to_owned(), |level| format!("{path} ({level})"))
            }
        }
    };
    let named = if name_all { group.len() } else { MOST_NAMED };
    let mut details: Vec<String> = group.iter().take(named).map(name).collect();
    details.extend((group.len() > named).then(|| format!("and {} more", group.len() - named)));
    if let Some(finding) =
        group.first().map(|drift| &drift.finding).filter(|finding| finding.status != Status::Pass)
    {
        details.push(format!("{}: {}", finding.id, finding.message));
        details.extend(finding.files.iter().map(|file| format!("file: {file}")));
        details.extend(finding.remedy.iter().map(|remedy| format!("remedy: {remedy}")));
    }
    details
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_node_wide_is_said_once_and_held_against_no_container() {
        let drift = |id: &str, file, status| Drift {
            container_id: id.into(),
            is_node_wide: status == Status::Warn,
            ..Drift::on(file, Finding::new("id", status, "message").with_remedy("do this"))
        };
        let tasks = BTreeSet::from(["a", "b"]);
        let mut findings =
            ["a", "b"].map(|id| drift(id, "memory.oom.group", Status::Warn)).to_vec();
        let note = "note: memory.oom.group, in 2 containers: message\n    remedy: do this\n";
        let healthy = format!("{note}\n0 of 2 running containers have findings.\n");
        assert_eq!(text(&findings, &tasks, false), healthy);
        assert!(text(&findings, &tasks, true).starts_with("STATUS"));

        findings.push(drift("b", "memory.max", Status::Fail));
        let faulty = text(&findings, &tasks, false);
        assert!(faulty.contains("\n\n1 of 2 running containers"), "{faulty}");
        assert_eq!(faulty.matches("memory.oom.group").count(), 1, "{faulty}");
    }
}
