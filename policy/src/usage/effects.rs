//! What the limits do to the containers, by the level that sets them.

use std::collections::BTreeMap;

use super::Usage;
use crate::finding::Subject;
use crate::level::Level;
use crate::table::Role;

/// A pod's namespace and name.
pub type PodName = (String, String);

/// One figure for each level: of the whole node, and of each pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ByLevel {
    pub of_node: BTreeMap<Level, f64>,
    pub of_pods: BTreeMap<(PodName, Level), f64>,
}

impl ByLevel {
    pub fn update(&mut self, subject: &Subject, level: Level, change: impl Fn(f64) -> f64) {
        let of_pod = pod_name(subject).map(|pod| self.of_pods.entry((pod, level)).or_default());
        for figure in of_pod.into_iter().chain([self.of_node.entry(level).or_default()]) {
            *figure = change(*figure);
        }
    }
}

pub fn pod_name(subject: &Subject) -> Option<PodName> {
    subject.namespace.clone().zip(subject.pod.clone())
}

/// What could not be observed has no figure, because a zero would mean "healthy".
#[derive(Clone, Debug, Default)]
pub struct Effects {
    /// The worst share of periods since the last scan.
    pub throttled: ByLevel,
    /// The fullest limit's share that is in use.
    pub pids: ByLevel,
}

pub fn throttled(usage: &Usage) -> ByLevel {
    let mut figures = ByLevel::default();
    for (container, chain) in
        usage.workloads().filter(|(_, chain)| chain.throttled_percent().is_some())
    {
        let found = chain.throttlings().into_iter().map(|it| (it.quota.by.level, it.percent));
        for (level, percent) in
            Level::AROUND_A_CONTAINER.map(|level| (level, 0)).into_iter().chain(found)
        {
            figures.update(&container.subject, level, |worst| worst.max(percent as f64 / 100.0));
        }
    }
    figures
}

pub fn pids(usage: &Usage) -> ByLevel {
    let mut figures = ByLevel::default();
    for (container, chain) in usage.workloads() {
        for sample in chain.samples() {
            if let Some((bound, used)) = sample.limit(Role::PidsLimit).zip(sample.latest.pids) {
                let share = (used as f64 / bound.amount().max(1) as f64 * 1000.0).round() / 1000.0;
                figures.update(&container.subject, sample.level, |fullest| fullest.max(share));
            }
        }
    }
    figures
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::Container;
    use crate::usage::examples::{NODE, OWN, QOS, busy, idle};

    #[test]
    fn each_figure_goes_to_the_level_that_sets_the_limit() {
        let subject = Subject {
            namespace: Some("shop".into()),
            pod: Some("web".into()),
            ..Subject::default()
        };
        let app = Container { subject, cgroup: Some(OWN.into()), ..Container::default() };
        let mut node = idle(NODE, &[("pids.max", "40")]);
        node.latest.pids = Some(38);
        let usage = Usage::of(
            vec![app],
            [busy(OWN, "max 100000", 5, 0), busy(QOS, "1000 100000", 10, 7), node],
        );
        assert_eq!(Vec::from_iter(throttled(&usage).of_node.into_values()), [0.0, 0.0, 0.7, 0.0]);
        assert_eq!(
            pids(&usage).of_pods,
            [((("shop".into(), "web".into()), Level::Node), 0.95)].into()
        );
    }
}
