//! What the limits do to the containers, by the level that sets them: the agent's view of what
//! `cgward why` says of one pod.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use cgward_host::kernel_log;
use cgward_policy::finding::Subject;
use cgward_policy::level::{Level, pod_uid_of};
use cgward_policy::oom::Kill;
use cgward_policy::table::Role;

use crate::running::Running;
use crate::usage::Usage;
use crate::why::oom::Suspect;
use crate::why::suspects;

/// A pod's namespace and name.
pub type PodName = (String, String);

/// One figure for each level: of the whole node, and of each pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ByLevel {
    pub of_node: BTreeMap<Level, f64>,
    pub of_pods: BTreeMap<(PodName, Level), f64>,
}

impl ByLevel {
    fn update(&mut self, subject: &Subject, level: Level, change: impl Fn(f64) -> f64) {
        let of_pod = pod_name(subject).map(|pod| self.of_pods.entry((pod, level)).or_default());
        for figure in of_pod.into_iter().chain([self.of_node.entry(level).or_default()]) {
            *figure = change(*figure);
        }
    }
}

fn pod_name(subject: &Subject) -> Option<PodName> {
    subject.namespace.clone().zip(subject.pod.clone())
}

/// What could not be observed has no figure, because a zero would mean "healthy".
#[derive(Clone, Debug, Default)]
pub struct Effects {
    pub oom_kills: ByLevel,
    /// The worst share of periods since the last scan.
    pub throttled: ByLevel,
    /// The fullest limit's share that is in use.
    pub pids: ByLevel,
}

pub struct LimitWatch {
    earlier: Option<Usage>,
    oom_kills: ByLevel,
    /// The time and pid of each kill that the kernel's log held last. `None` until the first look,
    /// whose kills are not counted: after a restart, Prometheus would take them for new ones.
    seen: Option<BTreeSet<(Option<Duration>, i32)>>,
}

impl LimitWatch {
    pub fn new(counts_past_kills: bool) -> Self {
        Self {
            earlier: None,
            oom_kills: ByLevel::default(),
            seen: counts_past_kills.then(BTreeSet::new),
        }
    }

    /// Adds to `effects` whatever it saw before an error.
    pub async fn look(&mut self, running: &Running, effects: &mut Effects) -> Result<()> {
        let mut usage = Usage::begin(running).await?;
        if let Some(earlier) = &self.earlier {
            usage.since(earlier);
        }
        (effects.throttled, effects.pids) = (throttled(&usage), pids(&usage));
        let counted = self.count_oom_kills(running, &usage).await;
        self.earlier = Some(usage);
        counted.map(|()| effects.oom_kills = self.oom_kills.clone())
    }

    async fn count_oom_kills(&mut self, running: &Running, usage: &Usage) -> Result<()> {
        running.require_pods()?;
        let kills = kernel_log::past_kills().context("cannot read the kernel's log")?;
        let key = |kill: &Kill| (kill.since_boot, kill.pid);
        let seen = self.seen.replace(kills.iter().map(key).collect());
        for kill in
            kills.iter().filter(|kill| seen.as_ref().is_some_and(|seen| !seen.contains(&key(kill))))
        {
            if let Some((subject, level)) = attribute(kill, running, usage).await {
                self.oom_kills.update(&subject, level, |count| count + 1.0);
            }
        }
        // Prometheus sees an increase only in a series that already exists.
        let of_no_pod = Subject::default();
        let subjects = || running.pods.iter().map(|pod| &pod.subject);
        for subject in subjects().chain([&of_no_pod]) {
            for level in Level::AROUND_A_CONTAINER {
                self.oom_kills.update(subject, level, |count| count);
            }
        }
        let names: BTreeSet<PodName> = subjects().filter_map(pod_name).collect();
        self.oom_kills.of_pods.retain(|(pod, _), _| names.contains(pod));
        Ok(())
    }
}

/// `None` if the victim is not known to be a container's process.
async fn attribute(kill: &Kill, running: &Running, usage: &Usage) -> Option<(Subject, Level)> {
    let uid = pod_uid_of(kill.victim_cgroup.as_ref()?);
    let pod = running.pods.iter().find(|pod| Some(&pod.uid) == uid.as_ref());
    let suspects = match (pod, &uid) {
        (Some(pod), _) => suspects::of_pod(running, usage, pod).await,
        (None, Some(uid)) => vec![Suspect { pod_uid: Some(uid), ..Suspect::default() }],
        (None, None) => usage.containers.iter().map(|it| suspects::of_lone(usage, it)).collect(),
    };
    let suspect = suspects.into_iter().find(|suspect| suspect.is_victim_of(kill, &[]))?;
    let level = kill.level(suspect.victim(kill))?;
    Some((suspect.subject, level))
}

fn throttled(usage: &Usage) -> ByLevel {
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

fn pids(usage: &Usage) -> ByLevel {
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
    use crate::pods::tests::pod;
    use crate::usage::Container;
    use crate::usage::chain::tests::{NODE, OWN, QOS, busy, idle};

    #[test]
    fn each_figure_goes_to_the_level_that_sets_the_limit() {
        let subject = pod("shop", "web", "1", &[]).subject_of("app");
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
