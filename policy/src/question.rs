//! Which pods a question of `why` is about.

use std::collections::{BTreeMap, BTreeSet};

use crate::causes::logs::Logs;
use crate::causes::runs::id_in;
use crate::finding::Subject;
use crate::level::pod_uid_of;
use crate::pods::{BadName, Pod, Selection, names};
use crate::workload::{Workload, deployment_of, stem};

const MOST_SUGGESTED: usize = 5;
/// Two names are alike from this Jaro-Winkler similarity.
const ALIKE: f64 = 0.85;

/// The pods by their places in the list that they were picked from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Question {
    pub pods: Vec<usize>,
    /// With its earlier runs. `None` for whole pods.
    pub container: Option<String>,
    pub is_of_a_workload: bool,
}

impl Question {
    /// Takes `name` for a whole id, a pod or a container, a workload, or the start of an id, in that
    /// order. The first `present` of the pods are on the node, and the others are gone.
    pub fn of(name: &str, pods: &[Pod], present: usize) -> Result<Option<Self>, BadName> {
        let ids: BTreeSet<&str> = pods.iter().flat_map(Pod::ids).collect();
        if !ids.contains(name) {
            let container = name.splitn(3, '/').nth(2);
            let is_named = |pod: &Pod| match container {
                Some(container) => {
                    names(name, &pod.subject_of(container))
                        && (pod.containers.is_empty()
                            || pod.members().any(|it| it.name == container))
                }
                None => names(name, &pod.subject),
            };
            let named = of_one(name, pods, present, is_named, Subject::to_string)?;
            if !named.is_empty() {
                return Ok(Some(Self {
                    pods: named,
                    container: container.map(str::to_owned),
                    is_of_a_workload: false,
                }));
            }
        }
        if let Some(workload) = Workload::parse(name) {
            let in_full =
                |it: &Subject| format!("{}/{name}", it.namespace.as_deref().unwrap_or_default());
            let owned = of_one(name, pods, present, |pod| workload.owns(&pod.subject), in_full)?;
            return Ok((!owned.is_empty()).then_some(Self {
                pods: owned,
                container: None,
                is_of_a_workload: true,
            }));
        }
        let Some(Selection { ids, .. }) = Selection::of(name, &[], &ids)? else { return Ok(None) };
        Ok(pods.iter().enumerate().find_map(|(place, pod)| {
            let member = pod.members().find(|it| ids.contains(&it.id))?;
            Some(Self {
                pods: vec![place],
                container: Some(member.name.clone()),
                is_of_a_workload: false,
            })
        }))
    }

    /// Takes `name` for the id of a container that was killed and removed, as the kubelet removes one
    /// at its restart. Only its pod is known then.
    pub fn of_victim(name: &str, pods: &[Pod], logs: &Logs) -> Result<Option<Self>, BadName> {
        let kills = logs.kernel.iter().flat_map(|log| &log.kills);
        let paths = kills.filter_map(|it| it.kill.victim_cgroup.as_deref());
        let uids: BTreeMap<&str, String> =
            paths.filter_map(|path| Some((id_in(path)?, pod_uid_of(path)?))).collect();
        let selection = Selection::of(name, &[], &uids.keys().copied().collect())?;
        let uid = selection.and_then(|it| uids.get(it.ids.first()?.as_str()));
        let place = pods.iter().position(|pod| Some(&pod.uid) == uid);
        Ok(place.map(|place| Self { pods: vec![place], ..Self::default() }))
    }

    /// What befell a whole pod befell each of its containers.
    pub fn covers(&self, subject: Option<&Subject>) -> bool {
        let container = subject.and_then(|it| it.container.as_ref());
        self.container.is_none() || container.is_none() || container == self.container.as_ref()
    }
}

/// The matching pods, which must all have one full name. One that is present settles which.
fn of_one(
    name: &str,
    pods: &[Pod],
    present: usize,
    matches: impl Fn(&Pod) -> bool,
    in_full: impl Fn(&Subject) -> String,
) -> Result<Vec<usize>, BadName> {
    let matching = pods.iter().enumerate().filter(|(_, pod)| matches(pod));
    let matching: Vec<(usize, String)> =
        matching.map(|(place, pod)| (place, in_full(&pod.subject))).collect();
    let is_any_present = matching.iter().any(|(place, _)| *place < present);
    let choices = matching.iter().filter(|(place, _)| *place < present || !is_any_present);
    let choices: BTreeSet<String> = choices.map(|(_, full)| full.clone()).collect();
    if choices.len() > 1 {
        return Err(BadName::ambiguous(name, choices));
    }
    Ok(matching
        .into_iter()
        .filter(|(_, full)| choices.contains(full))
        .map(|(place, _)| place)
        .collect())
}

/// The names that a user may have meant, the likeliest first. A Deployment stands for its pods.
pub fn nearest(name: &str, pods: &[Pod]) -> Vec<String> {
    let mut parts: Vec<&str> = name.split('/').collect();
    if parts.len() > 2 && Workload::parse(name).is_none() {
        parts.truncate(2);
    }
    let word = parts.last().copied().unwrap_or_default().to_lowercase();
    let likeness = |pod: &Pod| {
        let own = pod.subject.pod.as_deref()?;
        let is_part = (word.len() > 1 && own.contains(&word))
            || pod.containers.iter().any(|it| it.name == word);
        let likeness =
            strsim::jaro_winkler(stem(&word), stem(own)).max(if is_part { ALIKE } else { 0.0 });
        let name = deployment_of(&pod.subject).unwrap_or_else(|| pod.subject.to_string());
        (likeness >= ALIKE).then_some((((1.0 - likeness) * 1000.0) as u32, name))
    };
    let (alike, mut seen): (BTreeSet<_>, _) =
        (pods.iter().filter_map(likeness).collect(), BTreeSet::new());
    alike
        .into_iter()
        .map(|(_, name)| name)
        .filter(|name| seen.insert(name.clone()))
        .take(MOST_SUGGESTED)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pods::{Member, State};

    /// The last three are gone.
    fn pods() -> Vec<Pod> {
        let names = [
            "shop/web-7d4b9c8f6d-x2x9k",
            "shop/db-0",
            "job/report",
            "shop/db-0",
            "test/db-0",
            "shop/web-7d4b9c8f6d-bbbbb",
        ];
        let pod = |(place, name): (usize, &str)| {
            let (namespace, pod) = name.split_once('/').unwrap();
            let app = Member {
                id: place.to_string().repeat(64),
                name: "app".into(),
                state: State::Running,
                created: None,
            };
            let subject = Subject {
                namespace: Some(namespace.into()),
                pod: Some(pod.into()),
                ..Subject::default()
            };
            Pod { subject, containers: vec![app], ..Pod::default() }
        };
        names.into_iter().enumerate().map(pod).collect()
    }

    #[test]
    fn a_name_picks_past_pods_too() {
        let picked = |name, present| match Question::of(name, &pods(), present) {
            Ok(question) => format!("{:?}", question.map(|it| (it.pods, it.container))),
            Err(error) => error.to_string(),
        };
        for (name, expected) in [
            ("db-0", "Some(([1, 3], None))"),
            ("test/db-0/app", "Some(([4], Some(\"app\")))"),
            ("deploy/web", "Some(([0, 5], None))"),
            ("job/report", "Some(([2], None))"),
            ("555555", "Some(([5], Some(\"app\")))"),
            ("shop/db-0/other", "None"),
            ("sts/web", "None"),
        ] {
            assert_eq!(picked(name, 3), expected, "{name}");
        }
        assert!(picked("sts/db", 0).ends_with("give one of shop/sts/db, test/sts/db"));
    }

    #[test]
    fn a_name_that_matches_nothing_gets_the_nearest() {
        for name in ["web", "shop/web", "deploy/webb", "web-7d4b9c8f6d-zzzzz"] {
            assert_eq!(nearest(name, &pods()), ["shop/deploy/web"], "{name}");
        }
        assert_eq!(nearest("shop/db-0/other", &pods()), ["shop/db-0", "test/db-0"]);
        assert_eq!(nearest("zookeeper", &pods()), [""; 0]);
    }

    #[test]
    fn a_removed_victims_id_names_its_pod() {
        use crate::causes::runs::examples::{kill, logs};
        let path = format!("/kubepods/burstable/podu/{}", "ab".repeat(32));
        let pods = ["other", "u"].map(|uid| Pod { uid: uid.into(), ..Pod::default() });
        let logs = logs(&[kill(&path, &path, 24, 100)], &[]);
        let places = |name| Question::of_victim(name, &pods, &logs).unwrap().map(|it| it.pods);
        assert_eq!(["ababab", "ababcd"].map(places), [Some(vec![1]), None]);
    }
}
