//! The sentences of `cgward why`.

use cgward_policy::finding::{Status, one_line};
use cgward_policy::level::Level;
use cgward_policy::table::Role;

use crate::report::{paint, status_style};
use cgward_policy::causes::Cause;
use cgward_policy::usage::{Chain, Usage};

const SHOWN: [(&str, Role); 4] = [
    ("CPU", Role::CpuQuota),
    ("memory", Role::MemoryLimit),
    ("memory.high", Role::MemoryHigh),
    ("pids", Role::PidsLimit),
];

pub fn text(name: &str, causes: &[Cause], usage: &Usage) -> String {
    let mut paragraphs: Vec<String> = causes.iter().map(paragraph).collect();
    if causes.is_empty() {
        paragraphs.push(format!("No limit is seen to have held {} back.\n", one_line(name)));
    }
    let mut lines = Vec::new();
    for container in usage.containers.iter().filter(|container| !container.is_sandbox) {
        let limits = match container.cgroup.as_ref().and_then(|path| usage.chain(path)) {
            Some(chain) => limits_in_effect(&chain),
            None => "unknown, since it runs inside its runtime's sandbox".to_owned(),
        };
        lines.push(format!("  {}: {limits}\n", one_line(&container.subject.to_string())));
    }
    lines.sort();
    if !lines.is_empty() {
        paragraphs.push(format!("Limits in effect:\n{}", lines.concat()));
    } else if usage.is_complete() {
        paragraphs.push("It has no running container.\n".to_owned());
    }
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

fn limits_in_effect(chain: &Chain<'_>) -> String {
    let limits = SHOWN.iter().filter_map(|&(name, role)| match chain.in_effect_for(role) {
        Some(bound) if bound.by.level == Level::Container => {
            Some(format!("{name} {}", bound.text()))
        }
        Some(bound) => Some(format!("{name} {} ({})", bound.text(), bound.by.level.owner())),
        None if role == Role::MemoryHigh => None,
        None => Some(format!("{name} unlimited")),
    });
    limits.collect::<Vec<_>>().join(", ")
}
