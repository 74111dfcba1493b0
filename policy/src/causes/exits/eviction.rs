//! A pod that the kubelet has evicted. Only its log shows that on the node.

use super::{EVICTED, has_ended};
use crate::causes::logs::{Eviction, Logs};
use crate::causes::runs::PodEvidence;
use crate::causes::{Cause, MEMORY_REQUEST};
use crate::finding::{Finding, Status};
use crate::level::Level;

pub fn eviction_of<'l>(evidence: &PodEvidence<'_>, logs: &'l Logs) -> Option<&'l Eviction> {
    let (pod, name) = (evidence.pod, evidence.pod.subject.to_string());
    // A StatefulSet's next pod has the same name.
    let created = pod.members().filter_map(|it| it.created).max();
    let is_its_own = |it: &&Eviction| it.pod == name && (it.time.is_none() || it.time >= created);
    logs.daemons.as_ref().filter(|_| has_ended(evidence.pod))?.evictions.iter().find(is_its_own)
}

pub fn evicted(evidence: &PodEvidence<'_>, eviction: &Eviction) -> Cause {
    let (why, level, field, remedy) = match eviction.resource {
        Some("memory") => (
            "the node's available memory fell below its eviction threshold; that is no OOM kill".to_owned(),
            Level::Node,
            MEMORY_REQUEST,
            "to what it uses, since the pods that exceed their request by most go first",
        ),
        Some(resource) => (
            format!("the node was short of {resource}"),
            Level::Node,
            "priorityClassName",
            "or have it use less, since the pods that use most go first",
        ),
        None => (
            "it logged no shortage on the node, which it omits when a pod exceeds its own storage limit".to_owned(),
            Level::Pod,
            "resources.limits.ephemeral-storage",
            "or the sizeLimit of its emptyDir; `kubectl describe pod` says which was exceeded",
        ),
    };
    let finding = Finding::new(EVICTED, Status::Fail, format!("the kubelet evicted it: {why}"));
    let cgroup = evidence.chain.as_ref().map(|chain| chain.own.path.clone());
    Cause::from(Finding { level: Some(level), cgroup, ..finding })
        .with_field(field)
        .with_remedy(format!("raise {field} {remedy}"))
        .of(None, &evidence.pod.subject)
        .occurred(1, eviction.time)
}
