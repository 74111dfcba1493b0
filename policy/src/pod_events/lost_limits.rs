//! Tells of a lost limit once, and once more when it is seen to hold again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Occurrence, PodReference, RESTORED, Topic};
use crate::drift::{Drift, DriftId};
use crate::finding::Status;
use crate::level::pod_uid_of;
use crate::pods::Pod;

/// For each container's id or cgroup's path, the files that have been told to be lost.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LostLimits(BTreeMap<String, BTreeMap<String, Topic>>);

impl LostLimits {
    /// `findings` are all of the node's that do not pass.
    pub fn follow(&mut self, findings: &[Drift], pods: &[Pod], now: SystemTime) -> Vec<Occurrence> {
        let (mut news, owners) = (Vec::new(), Owners::of(pods));
        let doubts =
            findings.iter().filter(|it| it.is_lost() || it.finding.status == Status::Unknown);
        // A doubt with no target is about every target, and one with no file about every file.
        let doubts: BTreeSet<_> = doubts.map(|it| (it.target(), it.resource.as_deref())).collect();
        self.0.retain(|target, files| {
            let has_ended = owners.of_target(target).is_none();
            files.retain(|file, topic| {
                let in_doubt = |target| {
                    [None, Some(&**file)].iter().any(|&file| doubts.contains(&(target, file)))
                };
                let holds = !has_ended && !in_doubt(target) && !in_doubt("");
                let topic = Topic { reason: RESTORED.to_owned(), ..topic.clone() };
                let what = format!("{file} is as it was asked again");
                news.extend(holds.then(|| Occurrence::new(topic, &what, None, now)));
                !holds
            });
            !has_ended && !files.is_empty()
        });
        for drift in findings.iter().filter(|it| it.is_unenforced()) {
            let (Some(file), Some(pod)) = (&drift.resource, owners.of_target(drift.target()))
            else {
                continue;
            };
            let subject = drift.finding.subject.clone().unwrap_or_default();
            let topic = Topic::new(pod, &subject, &drift.finding.id);
            let files = self.0.entry(drift.target().to_owned()).or_default();
            if files.insert(file.clone(), topic.clone()).is_none() {
                news.push(lost(drift, file, topic, now));
            }
        }
        news
    }
}

/// The pods that run, by their uids and by the ids of their running containers.
struct Owners<'a>(BTreeMap<&'a str, &'a Pod>);

impl<'a> Owners<'a> {
    fn of(pods: &'a [Pod]) -> Self {
        let keys = |pod: &'a Pod| {
            let running = pod.members().filter(|it| it.is_running());
            running.flat_map(move |it| [(it.id.as_str(), pod), (pod.uid.as_str(), pod)])
        };
        Self(pods.iter().flat_map(keys).collect())
    }

    /// The pod of a container or a cgroup, or `Some(None)` above the pods. `None` if it runs in no pod.
    fn of_target(&self, target: &str) -> Option<Option<PodReference>> {
        let uid = pod_uid_of(target);
        if uid.is_none() && target.starts_with('/') {
            return Some(None);
        }
        let pod = self.0.get(uid.as_deref().unwrap_or(target))?;
        PodReference::new(&pod.subject, &pod.uid).map(Some)
    }
}

fn lost(drift: &Drift, file: &str, topic: Topic, now: SystemTime) -> Occurrence {
    let finding = &drift.finding;
    if finding.id == DriftId::OutsidePod.name() {
        return Occurrence::new(topic, &finding.message, finding.remedy.as_deref(), now);
    }
    let whose = match drift.container_id.is_empty() {
        true => finding.level.map_or("a cgroup's", |level| level.owner()),
        false => "its",
    };
    let held = drift.kernel.as_deref().unwrap_or("missing");
    let what = format!(
        "{whose} {file} is {held}, but {} was asked",
        drift.asked.as_deref().unwrap_or("another")
    );
    let remedy = "the Pod is not at fault, and `cgward drift` on the node has the remedy";
    Occurrence::new(topic, &what, Some(remedy), now)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::{Finding, Subject};
    use crate::pods::{Member, State};

    fn pods(state: State) -> [Pod; 1] {
        let subject =
            Subject { namespace: Some("a".into()), pod: Some("p".into()), ..Subject::default() };
        let containers = vec![Member { id: "c".into(), name: "app".into(), state, created: None }];
        [Pod { uid: "1".into(), subject, containers, ..Pod::default() }]
    }

    fn lost(target: &str, file: &str) -> Drift {
        let finding =
            Finding { cgroup: Some(target.into()), ..Finding::new("limit-lost", Status::Fail, "") };
        let container_id = if target.starts_with('/') { String::new() } else { target.into() };
        Drift {
            container_id,
            asked: Some("64".into()),
            kernel: Some("max".into()),
            ..Drift::on(file, finding)
        }
    }

    fn told(limits: &mut LostLimits, findings: &[Drift], state: State) -> Vec<(bool, String)> {
        let news = limits.follow(findings, &pods(state), SystemTime::UNIX_EPOCH);
        news.into_iter().map(|it| (it.topic.pod.is_some(), it.topic.reason)).collect()
    }

    #[test]
    fn a_loss_and_its_end_are_told_once_each_on_the_pod_or_the_node() {
        for (target, on_pod) in [("c", true), ("/kubepods/pod1", true), ("/kubepods", false)] {
            let (mut limits, findings) = (LostLimits::default(), [lost(target, "memory.max")]);
            assert_eq!(
                told(&mut limits, &findings, State::Running),
                [(on_pod, "LimitLost".into())]
            );
            assert_eq!(told(&mut limits, &findings, State::Running), []);
            assert_eq!(told(&mut limits, &[], State::Running), [(on_pod, RESTORED.into())]);
            assert_eq!(limits, LostLimits::default());
        }
    }

    #[test]
    fn what_is_unknown_ignored_or_ended_is_not_called_restored() {
        let (mut limits, mut ignored) = (LostLimits::default(), lost("c", "memory.max"));
        told(&mut limits, &[ignored.clone()], State::Running);
        ignored.finding.status = Status::Skip;
        let of_node = Drift::unknown(String::new());
        for finding in [ignored, Drift { container_id: "c".into(), ..of_node.clone() }, of_node] {
            assert_eq!(told(&mut limits, &[finding], State::Running), []);
        }
        assert_eq!(told(&mut limits, &[], State::Exited), []);
        assert_eq!(limits, LostLimits::default());
    }

    #[test]
    fn what_a_reload_does_to_every_stock_container_is_not_told() {
        let findings = [lost("c", "memory.oom.group")];
        assert_eq!(told(&mut LostLimits::default(), &findings, State::Running), []);
    }
}
