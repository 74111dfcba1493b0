//! The sentences of `cgward why`.

use std::collections::BTreeSet;
use std::time::SystemTime;

use cgward_inventory::inquiry::Answer;
use cgward_policy::causes::Cause;
use cgward_policy::finding::{Status, one_line};
use cgward_policy::level::Level;
use cgward_policy::quantity;
use cgward_policy::table::Role;
use cgward_policy::text::timestamp;
use cgward_policy::usage::Chain;

use crate::report::{columns, paint, status_style};

/// What this kernel cannot show comes as a finding of its own.
fn checked(causes: &[Cause]) -> String {
    let shows_waits = causes.iter().all(|cause| cause.finding.status != Status::Skip);
    let waits = if shows_waits { "waits for CPU, memory and I/O" } else { "I/O limits" };
    format!(
        "Checked: OOM kills, exits, evictions, throttling, {waits}, processes, open files, huge pages and resizes."
    )
}

pub fn of_one(name: &str, Answer { causes, usage, horizon, pods }: &Answer) -> String {
    let checked = checked(causes);
    let mut paragraphs: Vec<String> = causes.iter().map(paragraph).collect();
    if causes.iter().all(|cause| cause.finding.status <= Status::Pass) {
        paragraphs.insert(
            0,
            format!(
                "Nothing is seen to have killed {} or held it back.\n{checked}\n",
                one_line(name)
            ),
        );
    }
    let mut lines = Vec::new();
    for container in usage.containers.iter().filter(|container| !container.is_sandbox) {
        let limits = match container.cgroup.as_ref().and_then(|path| usage.chain(path)) {
            Some(chain) => use_and_limits(&chain),
            None => "unknown, since it runs inside its runtime's sandbox".to_owned(),
        };
        lines.push(format!("  {}: {limits}\n", one_line(&container.subject.to_string())));
    }
    lines.sort();
    if !lines.is_empty() {
        paragraphs.push(format!("In use, of the limits in effect:\n{}", lines.concat()));
    } else if usage.is_complete() {
        let subject = if pods.len() > 1 {
            format!("Its {} pods have", pods.len())
        } else {
            "It has".to_owned()
        };
        paragraphs.push(format!("{subject} no running container.\n"));
    }
    paragraphs.push(horizon.sentence() + "\n");
    paragraphs.join("\n")
}

/// One line for each troubled container, with its worst cause first.
pub fn of_node(
    Answer { causes, usage, horizon, .. }: &Answer,
    since: Option<SystemTime>,
) -> String {
    let (troubles, others): (Vec<_>, Vec<_>) =
        causes.iter().partition(|it| [Status::Fail, Status::Warn].contains(&it.finding.status));
    let mut rows =
        vec![["NAME", "CAUSE", "COUNT", "TIME LOST", "LAST", "ALSO"].map(str::to_owned).to_vec()];
    let mut listed = BTreeSet::new();
    for worst in troubles.iter().filter(|it| listed.insert(it.finding.name())) {
        let same = troubles.iter().filter(|it| it.finding.subject == worst.finding.subject);
        let also: BTreeSet<&str> =
            same.map(|it| it.finding.id.as_str()).filter(|id| *id != worst.finding.id).collect();
        rows.push(vec![
            one_line(&worst.finding.name().unwrap_or_default()),
            paint(status_style(worst.finding.status), &worst.finding.id),
            worst.count.map_or("-".to_owned(), |count| count.to_string()),
            worst.lost_percent.map_or("-".to_owned(), |percent| format!("{percent}%")),
            worst.time.map_or(if worst.is_going_on() { "now" } else { "-" }.to_owned(), |time| {
                timestamp(time.0)
            }),
            Vec::from_iter(also).join(","),
        ]);
    }
    let (since, running) = (since.map(timestamp).unwrap_or_default(), usage.workloads().count());
    let checked = checked(causes);
    let mut paragraphs = vec![match troubles.is_empty() {
        true => format!(
            "Nothing is seen to have killed a container since {since}, or to hold back one of the {running} that run.\n{checked}\n"
        ),
        false => {
            format!("{}\nSince {since}. `cgward why NAME` says what to change.\n", columns(&rows))
        }
    }];
    paragraphs.extend(others.into_iter().map(paragraph));
    paragraphs.push(horizon.sentence() + "\n");
    paragraphs.join("\n")
}

fn paragraph(Cause { finding, resource, value, .. }: &Cause) -> String {
    let subject = finding.subject.as_ref().map(|it| format!(" {it}")).unwrap_or_default();
    let title = paint(status_style(finding.status), &finding.id);
    let mut text = format!("{title}{}\n  {}\n", one_line(&subject), sentence(&finding.message));
    if let Some(cgroup) = finding.bound_by.as_ref().filter(|_| finding.status != Status::Unknown) {
        let content = resource.iter().zip(value).map(|(file, value)| format!(", {file} {value}"));
        text += &format!(
            "  Cgroup: {}\n",
            one_line(&format!("{cgroup}{}", content.collect::<String>()))
        );
    }
    text.extend(finding.remedy.iter().map(|remedy| format!("  {}\n", sentence(remedy))));
    text
}

fn sentence(text: &str) -> String {
    let mut characters = text.chars();
    let first = characters.next().into_iter().flat_map(char::to_uppercase);
    one_line(&first.chain(characters).chain(['.']).collect::<String>())
}

fn use_and_limits(chain: &Chain<'_>) -> String {
    let (latest, details) = (&chain.own.latest, chain.own.latest.details());
    let peak = details.most_memory.map(|peak| format!(" (peak {})", quantity::bytes(peak)));
    let figures = [
        ("CPU", Role::CpuQuota, chain.own.millicores().map(quantity::cpus)),
        (
            "memory",
            Role::MemoryLimit,
            details.working_set.map(|it| quantity::bytes(it) + &peak.unwrap_or_default()),
        ),
        ("memory.high", Role::MemoryHigh, details.memory.map(quantity::bytes)),
        ("pids", Role::PidsLimit, latest.pids.map(quantity::count)),
    ];
    let limits = figures.into_iter().filter_map(|(name, role, used)| {
        let limit = match chain.in_effect_for(role) {
            Some(bound) if bound.by.level == Level::Container => bound.text(),
            Some(bound) => format!("{} ({})", bound.text(), bound.by.level.owner()),
            None if role == Role::MemoryHigh => return None,
            None => "unlimited".to_owned(),
        };
        Some(format!("{name} {} of {limit}", used.unwrap_or("?".to_owned())))
    });
    let files = details
        .open_files
        .as_ref()
        .map(|it| format!("open files {} of {}", it.open, quantity::count(it.soft_limit)));
    limits.chain(files).collect::<Vec<_>>().join(", ")
}
