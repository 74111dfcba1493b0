//! The table of `cgward tree`, in 100 columns.

use std::collections::BTreeMap;

use anstyle::Style;
use cgward_policy::finding::{Status, one_line};
use cgward_policy::level::{KubeletCgroup, Level, QosClass, lineage};
use cgward_policy::quantity;
use cgward_policy::table::Role;

use crate::report::{paint, status_style};
use cgward_policy::usage::{Chain, Container, Usage};

const NAME_WIDTH: usize = 29;
const BAR_WIDTH: u64 = 4;
const LEGEND: &str = "\
Use/limit in effect. ^P, ^Q, ^N: the pod, the QoS class or the node sets that limit.
THR: periods throttled. PSI: percent of time stalled on CPU/memory. OOM: processes killed.
";

struct Gauge {
    title: &'static str,
    limit: Role,
    used: fn(&Chain<'_>) -> Option<u64>,
    spell: fn(u64) -> String,
    /// Of one amount.
    width: usize,
}

const GAUGES: [Gauge; 3] = [
    Gauge {
        title: "CPU",
        limit: Role::CpuQuota,
        used: |it| it.own.millicores(),
        spell: quantity::cpus,
        width: 4,
    },
    Gauge {
        title: "MEMORY",
        limit: Role::MemoryLimit,
        used: |it| it.own.latest.working_set,
        spell: quantity::bytes,
        width: 6,
    },
    Gauge {
        title: "PIDS",
        limit: Role::PidsLimit,
        used: |it| it.own.latest.pids,
        spell: quantity::count,
        width: 4,
    },
];

/// The pods of one class by name and cgroup, each with its containers.
type Pods<'a> = BTreeMap<(String, &'a str), Vec<&'a Container>>;

pub fn text(usage: &Usage) -> String {
    if usage.containers.is_empty() {
        return if usage.is_complete() { "No container runs here.\n" } else { "" }.to_owned();
    }
    let (subjects, mut elsewhere) = (usage.pods(), Vec::new());
    let mut trees: BTreeMap<&str, BTreeMap<QosClass, Pods<'_>>> = BTreeMap::new();
    for container in &usage.containers {
        let above = || container.cgroup.iter().flat_map(|path| lineage(path));
        let pod = above().find_map(|path| match KubeletCgroup::at(path)? {
            KubeletCgroup::Pod { class, .. } => Some((class, path, subjects.get(path)?)),
            _ => None,
        });
        let kubepods =
            above().find(|path| KubeletCgroup::at(path) == Some(KubeletCgroup::Kubepods));
        match pod.zip(kubepods) {
            Some(((class, path, subject), kubepods)) => {
                let pods = trees.entry(kubepods).or_default().entry(class).or_default();
                pods.entry((subject.to_string(), path)).or_default().push(container);
            }
            None => elsewhere.push(container),
        }
    }
    let mut table = Table { usage, text: header() };
    for (kubepods, classes) in trees {
        table.row("", "kubepods", kubepods);
        classes.into_iter().for_each(|(class, pods)| table.class(class, pods));
    }
    elsewhere.retain(|container| !container.is_sandbox);
    if !elsewhere.is_empty() {
        table.text += "Not in a pod's cgroup\n";
        table.containers(" ", elsewhere, |container| container.subject.to_string());
    }
    format!("{}\n{LEGEND}", table.text)
}

fn header() -> String {
    let titles = GAUGES.iter().map(|gauge| format!("{:1$} ", gauge.title, gauge.full_width()));
    let line = format!("{:NAME_WIDTH$} {} THR   PSI  OOM", "NAME", titles.collect::<String>());
    paint(Style::new().bold(), &line) + "\n"
}

struct Table<'a> {
    usage: &'a Usage,
    text: String,
}

impl Table<'_> {
    fn class(&mut self, class: QosClass, pods: Pods<'_>) {
        let parent = pods.keys().next().and_then(|(_, path)| lineage(path).nth(1));
        match parent.filter(|_| class != QosClass::Guaranteed) {
            Some(path) => self.row(" ", &class.to_string(), path),
            None => self.text += &format!(" {class}\n"),
        }
        for ((name, path), containers) in pods {
            // A pod's name is what the user passes to `why`, so it is never cut.
            if name.chars().count() + 2 > NAME_WIDTH {
                self.text += &format!("  {}\n", one_line(&name));
                self.row("   ", "(the whole pod)", path);
            } else {
                self.row("  ", &name, path);
            }
            self.containers("   ", containers, |it| {
                it.subject.container.clone().unwrap_or_default()
            });
        }
    }

    fn containers(
        &mut self,
        indent: &str,
        mut all: Vec<&Container>,
        name: fn(&Container) -> String,
    ) {
        all.sort_by_key(|container| &container.subject);
        for container in all.into_iter().filter(|container| !container.is_sandbox) {
            match &container.cgroup {
                Some(path) => self.row(indent, &name(container), path),
                None => {
                    let name = cut(&format!("{indent}{}", name(container)));
                    self.text += &format!(
                        "{name:NAME_WIDTH$} inside its runtime's sandbox, with no cgroup of its own\n"
                    );
                }
            }
        }
    }

    fn row(&mut self, indent: &str, name: &str, path: &str) {
        let Some(chain) = self.usage.chain(path) else { return };
        let latest = &chain.own.latest;
        let gauges: String = GAUGES.iter().map(|gauge| gauge.text(&chain) + " ").collect();
        let pressure = [latest.cpu_pressure, latest.memory_pressure]
            .map(|percent| or_dash(percent.map(|percent| format!("{:.0}", percent.min(99.0)))));
        self.text += &format!(
            "{:NAME_WIDTH$} {gauges}{} {:>5} {}\n",
            cut(&format!("{indent}{name}")),
            alarming(chain.throttled_percent(), |percent| format!("{percent}%"), Status::Warn),
            pressure.join("/"),
            alarming(chain.own.oom_kills(), quantity::count, Status::Fail),
        );
    }
}

impl Gauge {
    fn full_width(&self) -> usize {
        BAR_WIDTH as usize + " /^P".len() + 2 * self.width
    }

    fn text(&self, chain: &Chain<'_>) -> String {
        let (used, bound) = ((self.used)(chain), chain.in_effect_for(self.limit));
        let mark = match bound.map(|bound| bound.by.level).filter(|&level| level != chain.own.level)
        {
            Some(Level::Pod) => "^P",
            Some(Level::Qos) => "^Q",
            Some(_) => "^N",
            None => "",
        };
        let limit = or_dash(bound.map(|bound| bound.text())) + mark;
        let bar = used
            .zip(bound)
            .map_or(" ".repeat(BAR_WIDTH as usize), |(used, it)| bar(used, it.amount()));
        format!(
            "{bar} {:>1$}/{limit:2$}",
            or_dash(used.map(self.spell)),
            self.width,
            self.width + 2
        )
    }
}

fn bar(used: u64, limit: u64) -> String {
    let percent = used.saturating_mul(100).checked_div(limit).unwrap_or(100).min(100);
    let full = (percent * BAR_WIDTH + 50) / 100;
    let status = match percent {
        90.. => Status::Fail,
        75.. => Status::Warn,
        _ => Status::Pass,
    };
    let cells = (0..BAR_WIDTH).map(|cell| if cell < full { '█' } else { '░' });
    paint(status_style(status), &cells.collect::<String>())
}

/// A figure that is coloured unless it is zero.
fn alarming(figure: Option<u64>, spell: fn(u64) -> String, status: Status) -> String {
    let text = format!("{:>4}", or_dash(figure.map(spell)));
    if figure > Some(0) { paint(status_style(status), &text) } else { text }
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".to_owned())
}

fn cut(name: &str) -> String {
    let name = one_line(name);
    match name.chars().count() > NAME_WIDTH {
        true => name.chars().take(NAME_WIDTH - 1).chain(['…']).collect(),
        false => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use cgward_policy::finding::Subject;
    use cgward_policy::usage::examples::{NODE, OWN, POD, QOS, busy, idle};

    fn lines(pod_name: &str, container: &str) -> Vec<String> {
        let [namespace, pod, container] = ["shop", pod_name, container].map(|it| Some(it.into()));
        let subject = Subject { namespace, pod, container, handler: None };
        let app = Container { subject, cgroup: Some(OWN.into()), ..Container::default() };
        let sandbox = Container { is_sandbox: true, ..app.clone() };
        let mut own = busy(OWN, "20000 100000", 150, 4);
        own.latest.working_set = Some(1023 << 20);
        (own.latest.pids, own.latest.oom_kills) = (Some(3), Some(2));
        let above = [
            idle(POD, &[("memory.max", "1023M")]),
            idle(QOS, &[]),
            idle(NODE, &[("pids.max", "4194304")]),
        ];
        let text = text(&Usage::of(vec![sandbox, app], above.into_iter().chain([own])));
        anstream::adapter::strip_str(&text).to_string().lines().map(str::to_owned).collect()
    }

    #[test]
    fn a_container_has_one_line_that_marks_an_ancestors_limit() {
        let lines = lines("web", "app");
        let names =
            lines.iter().take(6).map(|line| line.chars().take(NAME_WIDTH).collect::<String>());
        let names: Vec<_> = names.map(|name| name.trim_end().to_owned()).collect();
        assert_eq!(names, ["NAME", "kubepods", " Burstable", "  shop/web", "   app", ""]);
        assert_eq!(
            lines[4].split_whitespace().collect::<Vec<_>>().join(" "),
            "app ███░ 150m/200m ████ 1023Mi/1023Mi^P ░░░░ 3/4.1M^N 40% -/- 2"
        );
    }

    #[test]
    fn long_names_keep_to_100_columns_and_forge_no_line() {
        let lines = lines(&"p".repeat(63), &"c\n".repeat(40));
        assert_eq!(lines[3], format!("  shop/{}", "p".repeat(63)));
        let widths: Vec<_> = lines.iter().map(|line| line.chars().count()).collect();
        assert_eq!(widths[..7], [100, 100, 100, 70, 100, 100, 0]);
    }
}
