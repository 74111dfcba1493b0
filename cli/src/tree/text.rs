//! The table of `cgward tree`: one line for each thing, with its whole name.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anstyle::Style;
use cgward_inventory::usage::Eviction;
use cgward_policy::causes::{self, is_nearly_full, starvation, throttling};
use cgward_policy::finding::{Status, one_line};
use cgward_policy::level::{KubeletCgroup, Level, QosClass, lineage};
use cgward_policy::quantity;
use cgward_policy::table::Role;
use cgward_policy::usage::{Chain, Container, Protection, Usage};

use crate::report::{columns, paint, status_style};

const TITLES: [&str; 11] =
    ["NAME", "CPU", "WEIGHT", "MEMORY", "PEAK", "PROTECTED", "PIDS", "THR", "PSI", "OOM", "GUARD"];
const PROTECTED: usize = 5;
const PROTECTION_LEGEND: &str =
    "PROTECTED: memory.min and memory.low, as in effect/asked where an ancestor grants less.\n";
const LEGEND: &str = "\
Use/limit in effect. ^P, ^Q, ^N: the pod, the QoS class or the node sets that limit.
THR: periods throttled. PSI: percent of time stalled on CPU/memory. OOM: kills.
";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Column {
    Name,
    Cpu,
    Weight,
    Memory,
    Peak,
    Pids,
    Thr,
    Psi,
    Oom,
}

struct Row<'a> {
    depth: usize,
    name: String,
    /// `None` for a heading, and inside the sandbox of a runtime such as gVisor.
    chain: Option<Chain<'a>>,
    oom_kills: Option<u64>,
    container: Option<&'a Container>,
    /// It is a pod with kills that none of its running containers shows.
    has_other_kills: bool,
    protections: BTreeMap<&'static str, Protection>,
}

/// The pods of one class by name and cgroup, each with its containers.
type Pods<'a> = BTreeMap<(String, &'a str), Vec<&'a Container>>;

pub fn text(
    usage: &Usage,
    sort: Option<Column>,
    only_troubled: bool,
    eviction: &Eviction,
) -> String {
    if usage.containers.is_empty() {
        return if usage.is_complete() { "No container runs here.\n" } else { "" }.to_owned();
    }
    let mut rows = rows(usage);
    rows.retain(|row| {
        (sort.is_none() || row.container.is_some() || row.has_other_kills)
            && (!only_troubled || row.is_troubled())
    });
    if let Some(column) = sort {
        rows.iter_mut().for_each(|row| row.depth = 0);
        rows.sort_by_cached_key(|row| (Reverse(row.figure(column)), row.name.clone()));
    }
    if rows.is_empty() {
        return "No row shows trouble. `cgward why` also knows the past.\n".to_owned();
    }
    let header = TITLES.map(|title| paint(Style::new().bold(), title)).to_vec();
    let mut lines = Vec::from_iter([header].into_iter().chain(rows.iter().map(Row::cells)));
    // Most nodes protect no memory, and their table stays narrower.
    let has_protection = rows.iter().any(|row| !row.protections.is_empty());
    if !has_protection {
        lines.iter_mut().for_each(|cells| drop(cells.remove(PROTECTED)));
    }
    let table = columns(&lines);
    let protection = if has_protection { PROTECTION_LEGEND } else { "" };
    let eviction = eviction.threshold.as_ref().map(|threshold| {
        let available = eviction.available.map(|it| format!(", and {} is", quantity::bytes(it)));
        format!(
            "The kubelet evicts pods when less than {} of memory is available{}.\n",
            one_line(threshold),
            available.unwrap_or_default()
        )
    });
    format!("{table}\n{}{LEGEND}{protection}", eviction.unwrap_or_default())
}

fn rows(usage: &Usage) -> Vec<Row<'_>> {
    let (subjects, kills, mut elsewhere) = (usage.pods(), usage.oom_kills(), Vec::new());
    let mut trees: BTreeMap<&str, BTreeMap<QosClass, Pods<'_>>> = BTreeMap::new();
    for container in &usage.containers {
        let above = || container.cgroup.iter().flat_map(|path| lineage(path));
        let pod = above().find_map(|path| match KubeletCgroup::at(path)? {
            KubeletCgroup::Pod { class, .. } => Some((class, path, subjects.get(path)?)),
            _ => None,
        });
        let kubepods =
            above().find(|path| KubeletCgroup::at(path) == Some(KubeletCgroup::Kubepods));
        let list = match pod.zip(kubepods) {
            Some(((class, path, subject), kubepods)) => {
                let pods = trees.entry(kubepods).or_default().entry(class).or_default();
                pods.entry((subject.to_string(), path)).or_default()
            }
            None => &mut elsewhere,
        };
        list.extend((!container.is_sandbox).then_some(container));
    }
    let row = |depth, name: &str, path: Option<&str>| Row {
        depth,
        name: one_line(name),
        chain: path.and_then(|path| usage.chain(path)),
        oom_kills: path.and_then(|path| kills.get(path).copied()),
        container: None,
        has_other_kills: false,
        protections: path
            .and_then(|it| Some(usage.protections(&usage.chain(it)?)))
            .unwrap_or_default(),
    };
    let of_containers = |depth, mut all: Vec<_>| {
        all.sort_by_key(|it: &&Container| &it.subject);
        let of = |it| Row {
            container: Some(it),
            ..row(depth, &it.subject.to_string(), it.cgroup.as_deref())
        };
        Vec::from_iter(all.into_iter().map(of))
    };
    let mut rows = Vec::new();
    for (kubepods, classes) in trees {
        rows.push(row(0, "kubepods", Some(kubepods)));
        for (class, pods) in classes {
            let parent = pods.keys().next().and_then(|(_, path)| lineage(path).nth(1));
            rows.push(row(1, &class.to_string(), parent.filter(|_| class != QosClass::Guaranteed)));
            for ((name, path), containers) in pods {
                let (pod, mut below) = (row(2, &name, Some(path)), of_containers(3, containers));
                // A pod's only container stands for it, with the kills of its earlier runs.
                match &mut below[..] {
                    [only] => (only.depth, only.oom_kills) = (2, pod.oom_kills.or(only.oom_kills)),
                    all => {
                        let of_containers = all.iter().filter_map(|it| it.oom_kills).sum();
                        rows.push(Row {
                            has_other_kills: pod.oom_kills > Some(of_containers),
                            ..pod
                        });
                    }
                }
                rows.append(&mut below);
            }
        }
    }
    rows.extend((!elsewhere.is_empty()).then(|| row(0, "Not in a pod's cgroup", None)));
    rows.append(&mut of_containers(1, elsewhere));
    rows
}

impl Row<'_> {
    fn figure(&self, column: Column) -> Option<u64> {
        let chain = self.chain.as_ref()?;
        let details = chain.own.latest.details();
        match column {
            Column::Name => None,
            Column::Cpu => chain.own.millicores(),
            Column::Weight => details.cpu_weight,
            Column::Memory => details.working_set,
            Column::Peak => details.most_memory,
            Column::Pids => chain.own.latest.pids,
            Column::Thr => chain.throttled_percent(),
            Column::Psi => self.pressures().into_iter().max()?,
            Column::Oom => self.oom_kills,
        }
    }

    fn pressures(&self) -> [Option<u64>; 2] {
        let details = self.chain.as_ref().map(|chain| chain.own.latest.details());
        details.map_or([None; 2], |it| {
            [it.cpu_pressure, it.memory_pressure].map(|it| Some(it?.round() as u64))
        })
    }

    fn is_nearly_full(&self, column: Column, role: Role) -> bool {
        let limit = self.chain.as_ref().and_then(|chain| chain.in_effect_for(role));
        self.figure(column)
            .zip(limit)
            .is_some_and(|(used, limit)| is_nearly_full(used, limit.amount()))
    }

    fn is_throttled(&self) -> bool {
        self.figure(Column::Thr) >= Some(throttling::NOTABLE_PERCENT)
    }

    fn is_stalled(&self) -> bool {
        let [cpu, memory] = self.pressures();
        cpu >= Some(starvation::NOTABLE_WAIT) || memory >= Some(causes::NOTABLE_WAIT)
    }

    fn is_troubled(&self) -> bool {
        self.oom_kills > Some(0)
            || self.is_throttled()
            || self.is_stalled()
            || self.is_nearly_full(Column::Memory, Role::MemoryLimit)
            || self.is_nearly_full(Column::Pids, Role::PidsLimit)
    }

    fn protected(&self) -> String {
        let spell = |(file, Protection { own, effective, bound_by }): (&&str, &Protection)| {
            let (name, [own, effective]) =
                (file.trim_start_matches("memory."), [*own, *effective].map(quantity::bytes));
            match bound_by.as_deref().map(Level::above) {
                None => format!("{name}={own}"),
                above => {
                    alarming(format!("{name}={effective}/{own}{}", mark(above)), true, Status::Warn)
                }
            }
        };
        let all = Vec::from_iter(self.protections.iter().rev().map(spell));
        or_dash((!all.is_empty()).then(|| all.join(",")))
    }

    fn cells(&self) -> Vec<String> {
        let name = format!("{}{}", " ".repeat(self.depth), self.name);
        let Some(chain) = &self.chain else {
            let inside = self
                .container
                .map(|_| "inside its runtime's sandbox, with no cgroup of its own".to_owned());
            return [name]
                .into_iter()
                .chain(vec![String::new(); TITLES.len() - 2])
                .chain([inside.unwrap_or_default()])
                .collect();
        };
        let spelt = |column, spell: fn(u64) -> String| or_dash(self.figure(column).map(spell));
        let gauge = |column, role, spell| {
            let bound = chain.in_effect_for(role);
            let mark = mark(bound.map(|bound| bound.by.level).filter(|&it| it != chain.own.level));
            let text =
                format!("{}/{}{mark}", spelt(column, spell), or_dash(bound.map(|it| it.text())));
            alarming(text, self.is_nearly_full(column, role), Status::Warn)
        };
        vec![
            name,
            gauge(Column::Cpu, Role::CpuQuota, quantity::cpus),
            spelt(Column::Weight, |weight| weight.to_string()),
            gauge(Column::Memory, Role::MemoryLimit, quantity::bytes),
            spelt(Column::Peak, quantity::bytes),
            self.protected(),
            gauge(Column::Pids, Role::PidsLimit, quantity::count),
            alarming(
                spelt(Column::Thr, |percent| format!("{percent}%")),
                self.is_throttled(),
                Status::Warn,
            ),
            alarming(
                self.pressures().map(|it| or_dash(it.map(quantity::count))).join("/"),
                self.is_stalled(),
                Status::Warn,
            ),
            alarming(spelt(Column::Oom, quantity::count), self.oom_kills > Some(0), Status::Fail),
            self.container.and_then(|it| it.guard).unwrap_or_default().to_owned(),
        ]
    }
}

/// Says that a cgroup above decides.
fn mark(above: Option<Level>) -> &'static str {
    match above {
        Some(Level::Pod) => "^P",
        Some(Level::Qos) => "^Q",
        Some(_) => "^N",
        None => "",
    }
}

fn alarming(text: String, is_alarming: bool, status: Status) -> String {
    if is_alarming { paint(status_style(status), &text) } else { text }
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".to_owned())
}

#[cfg(test)]
mod tests {
    use cgward_policy::finding::Subject;
    use cgward_policy::mount_options::MountOptions;
    use cgward_policy::usage::examples::{NODE, OWN, POD, QOS, busy, idle, killed};

    use super::*;

    /// The first container is throttled, and any other is idle.
    fn lines(
        pod: &str,
        containers: &[&str],
        sort: Option<Column>,
        only_troubled: bool,
    ) -> Vec<String> {
        let paths = [OWN.to_owned(), format!("{POD}/2log")];
        let container = |(name, path): (&&str, &String)| {
            let [namespace, pod, container] = ["shop", pod, name].map(|it| Some(it.into()));
            let subject = Subject { namespace, pod, container, handler: None };
            Container {
                subject,
                cgroup: Some(path.clone()),
                guard: Some("nri"),
                ..Container::default()
            }
        };
        let mut own = busy(OWN, "20000 100000", 150, 4);
        let details = own.latest.details_mut();
        (details.working_set, details.most_memory, details.cpu_weight) =
            (Some(9 << 20), Some(20 << 20), Some(4));
        own.latest.pids = Some(3);
        let samples = [
            own,
            idle(&paths[1], &[]),
            killed(POD, 8, 4),
            idle(QOS, &[]),
            idle(NODE, &[("pids.max", "4194304")]),
        ];
        let usage = Usage::of(containers.iter().zip(&paths).map(container).collect(), samples);
        let text =
            anstream::adapter::strip_str(&text(&usage, sort, only_troubled, &Eviction::default()))
                .to_string();
        let lines = text.lines().take_while(|line| !line.is_empty());
        lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    }

    fn names(lines: Vec<String>) -> Vec<String> {
        lines.iter().skip(1).filter_map(|line| Some(line.split(' ').next()?.to_owned())).collect()
    }

    #[test]
    fn a_pod_of_one_container_has_one_line_with_its_whole_name_and_all_its_kills() {
        let pod = "p".repeat(63);
        assert_eq!(
            lines(&pod, &["a\nb"], None, false)[3..],
            [format!(r"shop/{pod}/a\nb 150m/200m 4 9Mi/24Mi^P 20Mi 3/4.1M^N 40% -/- 4 nri")]
        );
    }

    #[test]
    fn a_protection_shows_as_far_as_the_ancestors_grant_it() {
        let protecting = |path, min: u64, low: u64| {
            let mut sample = idle(path, &[]);
            sample.latest.details_mut().protections =
                [("memory.min", min << 20), ("memory.low", low << 20)].into();
            sample
        };
        let samples = [
            protecting(OWN, 8, 16),
            protecting(POD, 8, 16),
            protecting(QOS, 8, 0),
            protecting(NODE, 9, 4),
        ];
        let container = Container { cgroup: Some(OWN.into()), ..Container::default() };
        let mut usage = Usage::of(vec![container], samples);
        for (options, cell) in
            [("", "min=8Mi,low=0/16Mi^Q"), ("memory_recursiveprot", "min=8Mi,low=4Mi/16Mi^N")]
        {
            usage.mount_options = MountOptions::new(options, options);
            let text = text(&usage, None, false, &Eviction::default());
            let text = anstream::adapter::strip_str(&text).to_string();
            assert!(text.contains(cell) && text.contains("PROTECTED:"), "{text}");
        }
    }

    #[test]
    fn it_sorts_the_containers_and_keeps_to_trouble() {
        let shown = |sort, only_troubled| names(lines("web", &["z", "log"], sort, only_troubled));
        assert_eq!(
            shown(None, false),
            ["kubepods", "Burstable", "shop/web", "shop/web/log", "shop/web/z"]
        );
        assert_eq!(shown(Some(Column::Cpu), false), ["shop/web/z", "shop/web", "shop/web/log"]);
        assert_eq!(shown(Some(Column::Oom), true), ["shop/web", "shop/web/z"]);
        assert_eq!(shown(None, true), ["shop/web", "shop/web/z"]);
    }
}
