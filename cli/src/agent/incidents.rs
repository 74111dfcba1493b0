//! Counts the incidents that enter the history, for the metrics.

use std::collections::{BTreeMap, BTreeSet};

use cgward_policy::causes::exits::EVICTED;
use cgward_policy::causes::{Cause, INCIDENTS};
use cgward_policy::level::Level;
use cgward_policy::oom::OOM_KILLED;
use cgward_policy::pods::Pod;
use cgward_policy::usage::effects::{PodName, pod_name};

/// The level is `None` where nothing shows whose limit it was. Prometheus sees an increase only in
/// a series that already exists, so the usual ones start at zero.
#[derive(Debug, Default)]
pub struct IncidentCounts {
    pub by_cause: BTreeMap<(&'static str, Option<Level>), u64>,
    pub kills_of_pods: BTreeMap<(PodName, Option<Level>), u64>,
}

impl IncidentCounts {
    pub fn add(&mut self, Cause { finding, count, .. }: &Cause) {
        let Some(id) = INCIDENTS.into_iter().find(|id| *id == finding.id) else { return };
        *self.by_cause.entry((id, finding.level)).or_default() += count.unwrap_or(1);
        if let Some(pod) = finding.subject.as_ref().and_then(pod_name).filter(|_| id == OOM_KILLED)
        {
            *self.kills_of_pods.entry((pod, finding.level)).or_default() += count.unwrap_or(1);
        }
    }

    /// Call it once the node has been looked at, since a zero means "healthy".
    pub fn follow(&mut self, pods: &[Pod], counts_pods: bool) {
        let usual = INCIDENTS
            .map(|id| (id, Some(if id == EVICTED { Level::Node } else { Level::Container })));
        let levels = Level::AROUND_A_CONTAINER.map(Some);
        let of_kills = levels.into_iter().chain([None]).map(|level| (OOM_KILLED, level));
        for key in usual.into_iter().chain(of_kills) {
            self.by_cause.entry(key).or_default();
        }
        let pods = pods.iter().filter(|_| counts_pods);
        let names: BTreeSet<PodName> = pods.filter_map(|pod| pod_name(&pod.subject)).collect();
        self.kills_of_pods.retain(|(pod, _), _| names.contains(pod));
        for key in names.iter().flat_map(|pod| levels.map(|level| (pod.clone(), level))) {
            self.kills_of_pods.entry(key).or_default();
        }
    }
}
