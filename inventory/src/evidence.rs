//! Gathers what `cgward why` needs of a pod or a container: its cgroups' counters, the shims' record
//! and the kernel's log.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::Result;
use cgward_host::kernel_log;
use cgward_host::record::{RECORD_DIRECTORY, Record};
use cgward_policy::causes::oom::{self, Evidence, Suspect};
use cgward_policy::causes::{Cause, latest_of_each, limits};
use cgward_policy::event::Event;
use cgward_policy::finding::{Finding, Status, Subject};
use cgward_policy::level::{KubeletCgroup, Level, pod_uid_of};
use cgward_policy::oom::{Kill, OOM_KILLED};
use cgward_policy::pods::{BadName, Pod, Selection, abbreviates, names};
use cgward_policy::usage::{Sample, UNKNOWN, Usage};
use cgward_policy::verdict::Outcome;

use crate::usage::Sampler;
use crate::{Inventory, Sources, suspects};

const REFUSED: &str = "refused";
/// More than this many of those who share a limit are counted, not named.
const MOST_NAMED: usize = 3;

/// What has happened to the pod or container with this name, and what it uses.
pub async fn causes_for(name: &str, mut inventory: Inventory) -> Result<(Vec<Cause>, Usage)> {
    let mut unknowns = Vec::new();
    let record = Record::at(RECORD_DIRECTORY).read();
    let events = or_unknown(record, REFUSED, "the shims' record", &mut unknowns).0;
    let kills = or_unknown(kernel_log::past_kills(), OOM_KILLED, "the kernel's log", &mut unknowns);
    let kills = with_times(kills);
    if inventory.sources.containerd_failure().is_some() {
        // The answer already counts as unknown, and the likely cause is that the user is not root.
        unknowns.clear();
    }
    let known = inventory.ids().chain(inventory.pods.iter().flat_map(Pod::ids)).collect();
    let selection = Selection::of(name, &inventory.pods, &known)?;
    let (named, is_known) = (events_of(name, selection.as_ref(), &events), selection.is_some());
    inventory.select(selection.unwrap_or_default());
    let mut sampler = Sampler::of(&inventory).await?;
    if !is_known {
        sampler.add_unnamed(&inventory, Some(name));
    }
    let has_cgroups = !sampler.usage.containers.is_empty();
    let usage = if has_cgroups { sampler.sampled().await } else { sampler.usage };

    let mut causes = refusals(&named);
    if is_known || has_cgroups {
        causes.extend(oom_kills(&inventory, &usage, &kills, &events).await);
        causes.extend(of_limits(&inventory, &usage));
    } else if named.is_empty() && usage.is_complete() {
        return Err(BadName::no_such("pod or container", name).into());
    } else {
        // A pod whose sandbox was refused, or that has been deleted, is left only in the record.
        causes.extend(oom::of_removed(&named, &kills));
        if causes.is_empty() && usage.is_complete() {
            let message = "it has been removed with its cgroups, so what held it back is not known";
            causes.push(Finding::new(UNKNOWN, Status::Unknown, message).into());
        }
    }
    causes.extend(unknowns.into_iter().chain(usage.unknowns().into_iter().map(Cause::from)));
    Ok((causes, usage))
}

fn events_of<'a>(name: &str, selection: Option<&Selection>, events: &'a [Event]) -> Vec<&'a Event> {
    let is_named = |event: &&Event| {
        event.note.finding.subject.as_ref().is_some_and(|subject| names(name, subject))
            || selection.map_or(abbreviates(name, &event.container_id), |it| {
                it.ids.contains(&event.container_id)
            })
    };
    events.iter().filter(is_named).collect()
}

fn with_times(kills: Vec<Kill>) -> Vec<(Kill, Option<SystemTime>)> {
    kills.into_iter().map(|kill| (kill.clone(), kernel_log::time_of(&kill))).collect()
}

fn or_unknown<T: Default>(
    read: std::io::Result<T>,
    id: &str,
    what: &str,
    causes: &mut Vec<Cause>,
) -> T {
    read.unwrap_or_else(|error| {
        causes
            .push(Finding::new(id, Status::Unknown, format!("cannot read {what}: {error}")).into());
        T::default()
    })
}

/// The latest refusal of each container by each rule.
fn refusals(events: &[&Event]) -> Vec<Cause> {
    let refused = events.iter().copied().filter(|event| event.note.action == Outcome::Refused);
    let latest =
        latest_of_each(refused, |event| (&event.note.finding.id, &event.note.finding.subject));
    let cause = |(event, count): (&Event, u64)| {
        let rule = &event.note.finding;
        let message = format!("cgward's rule {} refused it: {}", rule.id, rule.message);
        let finding = Finding { id: REFUSED.to_owned(), message, ..rule.clone() };
        let cause = Cause { container_id: Some(event.container_id.clone()), ..finding.into() };
        oom::dated(cause, count, event.at())
    };
    latest.into_iter().map(cause).collect()
}

async fn oom_kills(
    inventory: &Inventory,
    usage: &Usage,
    kills: &[(Kill, Option<SystemTime>)],
    events: &[Event],
) -> Vec<Cause> {
    let Some(selection) = &inventory.selection else { return Vec::new() };
    let pods: Vec<&Pod> = inventory.pods.iter().filter(|pod| selection.touches(pod)).collect();
    let known_ids: Vec<&str> = pods.iter().flat_map(|pod| pod.ids()).collect();
    let evidence = Evidence { kills, events, known_ids: &known_ids };
    let mut causes = Vec::new();
    for pod in &pods {
        let mut suspects = suspects::of_pod(inventory, usage, pod).await;
        let is_selected =
            |suspect: &Suspect<'_>| suspect.id.is_some_and(|id| selection.ids.contains(id));
        let subjects: Vec<Subject> =
            suspects.iter().filter(|it| is_selected(it)).map(|it| it.subject.clone()).collect();
        // The earlier runs of a container are part of its story.
        suspects.retain(|suspect| selection.is_whole_pod || subjects.contains(&suspect.subject));
        causes.extend(oom::causes(&suspects, &evidence));
    }
    for container in usage.containers.iter().filter(|it| !known_ids.contains(&it.id.as_str())) {
        causes.extend(oom::causes(&[suspects::of_lone(usage, container)], &evidence));
    }
    causes
}

fn of_limits(Inventory { sources, pods, .. }: &Inventory, usage: &Usage) -> Vec<Cause> {
    let causes = usage.workloads().flat_map(|(container, chain)| {
        let pod = pods.iter().find(|pod| pod.ids().any(|id| id == container.id));
        let name = container.subject.container.as_deref().unwrap_or_default();
        let sharers = |sample: &Sample| match (sample.level, pod) {
            (Level::Pod, Some(pod)) => {
                listed("container", pod.running_beside(name).map(str::to_owned))
            }
            (Level::Qos, _) => {
                listed("pod", pods_below(sources, pods, &sample.path, &chain.own.path))
            }
            _ if KubeletCgroup::at(&sample.path).is_some() => Some("every other pod".to_owned()),
            _ => Some("every other cgroup below it".to_owned()),
        };
        let causes = limits::causes(&chain, &sharers).into_iter();
        causes.map(|cause| cause.of(Some(&container.id), &container.subject))
    });
    causes.collect()
}

/// The names of the running pods directly below `path`, but for the one that holds `own`.
fn pods_below(
    sources: &Sources,
    pods: &[Pod],
    path: &str,
    own: &str,
) -> impl Iterator<Item = String> {
    let uids = sources.children_of(path).into_iter().map(|child| pod_uid_of(&child));
    let uids: BTreeSet<String> = uids.filter(|uid| *uid != pod_uid_of(own)).flatten().collect();
    let pods =
        pods.iter().filter(move |pod| uids.contains(&pod.uid) && pod.ready_sandbox().is_some());
    pods.map(|pod| pod.subject.to_string())
}

fn listed(kind: &str, names: impl Iterator<Item = String>) -> Option<String> {
    let mut names: Vec<String> = names.collect();
    let count = names.len();
    if count > MOST_NAMED {
        names.splice(MOST_NAMED.., [format!("and {} more", count - MOST_NAMED)]);
    }
    (count > 0)
        .then(|| format!("the {kind}{} {}", if count == 1 { "" } else { "s" }, names.join(", ")))
}
