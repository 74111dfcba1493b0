//! Answers `cgward why`: what the history has, and what the node shows that is not in it yet.

mod kills;
mod subjects;

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use anyhow::Result;
use cgward_history::{History, Writer};
use cgward_host::record::{RECORD_DIRECTORY, Record};
use cgward_policy::causes::logs::Logs;
use cgward_policy::causes::runs::{PodEvidence, Run};
use cgward_policy::causes::{self, Cause, REFUSED, exits, folding, oom};
use cgward_policy::event::Event;
use cgward_policy::finding::{Finding, Status};
use cgward_policy::oom::OOM_KILLED;
use cgward_policy::pods::{BadName, Pod};
use cgward_policy::question::{Question, nearest};
use cgward_policy::text::{Timestamp, timestamp};
use cgward_policy::usage::{UNKNOWN, Usage};
use cgward_policy::verdict::Outcome;
use serde::Serialize;

pub use self::kills::count_kills;
use self::subjects::Subjects;
use crate::Inventory;
use crate::evidence::running::Neighbourhood;
use crate::evidence::{logs, runs};
use crate::usage::Sampler;

pub struct Answer {
    /// The worst first.
    pub causes: Vec<Cause>,
    pub usage: Usage,
    pub horizon: Horizon,
    /// What was asked about, present or gone.
    pub pods: Vec<Pod>,
}

/// How far back each source reaches.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Horizon {
    pub history_since: Option<Timestamp>,
    /// Only if no agent has added to it for hours.
    pub history_until: Option<Timestamp>,
    pub kernel_log_since: Option<Timestamp>,
}

impl Horizon {
    fn of(history: &History, logs: &Logs) -> Self {
        let reach = history.reach();
        let has_ended = |until: &Timestamp| until.0 + Writer::LONGEST_SILENCE < SystemTime::now();
        Self {
            history_since: reach.map(|it| it.since),
            history_until: reach.map(|it| it.until).filter(has_ended),
            kernel_log_since: logs.kernel.as_ref().and_then(|log| log.begins).map(Timestamp),
        }
    }

    pub fn sentence(&self) -> String {
        let text = |time: Option<Timestamp>| time.map(|it| timestamp(it.0));
        let log = text(self.kernel_log_since)
            .map(|since| format!(", and the kernel's log from {since} on"));
        let left =
            format!("what is left of the pods that are still here{}", log.unwrap_or_default());
        match (text(self.history_since), text(self.history_until)) {
            (Some(since), None) => format!("The history reaches back to {since}."),
            (Some(since), Some(until)) => {
                format!("The history covers {since} to {until}. After that there is only {left}.")
            }
            (None, _) => format!(
                "No history is kept here, so there is only {left}. `cgward agent` keeps one."
            ),
        }
    }
}

/// Without a name, it is about every pod.
pub async fn answer(
    inventory: &Inventory,
    history: &History,
    name: Option<&str>,
    since: Option<SystemTime>,
) -> Result<Answer> {
    let (sources, mut unknowns) = (&*inventory.sources, Vec::new());
    let record = Record::at(RECORD_DIRECTORY).read();
    let events =
        or_unknown(record, REFUSED, "the shims' record", &mut unknowns).unwrap_or_default().0;
    let kernel = or_unknown(
        logs::of_kernel(sources, &inventory.pods),
        OOM_KILLED,
        "the kernel's log",
        &mut unknowns,
    );
    let mut logs = Logs { kernel, daemons: None };
    let horizon = Horizon::of(history, &logs);
    let mut subjects = Subjects::present(inventory, history, name);
    let question = subjects.resolve(name, &events, since, &mut logs).await?;
    unknowns.append(&mut subjects.unknowns);
    if sources.containerd_failure().is_some() {
        // The answer already counts as unknown, and the likely cause is that the user is not root.
        unknowns.clear();
    }
    let is_blind = inventory.pods_unknown.is_some() || inventory.tasks_unknown.is_some();
    let question = match (question, name) {
        (None, Some(name)) if !is_blind && unknowns.is_empty() => {
            return Err(no_such(name, &subjects.pods, &horizon).into());
        }
        (question, _) => question.unwrap_or_default(),
    };
    let asked: Vec<&Pod> =
        question.pods.iter().filter_map(|&place| subjects.pods.get(place)).collect();

    let sampler = sampler_for(inventory, &asked, &question, name).await?;
    let sampling = async {
        let mut sampler = sampler;
        if sampler.usage.workloads().next().is_some() {
            return sampler.sampled().await;
        }
        sampler.read_all();
        sampler.usage
    };
    let gathering = gather(inventory, &subjects, &question, &events, &mut logs);
    let (usage, (mut evidence, needs_daemon_log)) = tokio::join!(sampling, gathering);
    if needs_daemon_log && logs.daemons.is_none() && !is_blind {
        let message =
            "cannot read the logs of containerd and the kubelet, which show stops and evictions";
        unknowns.push(Finding::new(UNKNOWN, Status::Unknown, message));
    }
    runs::add_cgroups(&mut evidence, &usage);

    let (mut found, mut kills_of_pods, boot) = (Vec::new(), BTreeMap::new(), sources.boot_id());
    for (&place, evidence) in question.pods.iter().zip(&evidence) {
        let (past, mut told) = subjects.past_of(place);
        told.enter_boot(&boot);
        found.extend(past.into_iter().filter(|it| Some(it.latest()) >= since).map(|it| it.cause));
        // Without a count it would only say more of a kill that is in the history.
        found.extend(
            oom::causes(evidence, &logs, &mut told).into_iter().filter(|it| it.count > Some(0)),
        );
        // The list leaves out a stop that is likely to be part of a rollout.
        found.extend(exits::causes(
            evidence,
            &logs,
            &mut told,
            name.is_none().then(SystemTime::now),
        ));
        kills_of_pods
            .extend(evidence.chain.as_ref().map(|chain| (chain.own.path.clone(), told.kills())));
    }
    found.extend(refusals(&asked, &events));
    found.retain(|cause| since.is_none() || cause.time.is_none_or(|time| Some(time.0) >= since));
    found.sort_by_key(|cause| (cause.time.is_none(), cause.time));
    let neighbourhood = Neighbourhood::of(inventory);
    found.extend(neighbourhood.stuck_resizes(&usage).await);
    found.extend(neighbourhood.causes(&usage).await);
    found.retain(|cause| question.covers(cause.finding.subject.as_ref()));
    found.retain(|cause| name.is_some() || cause.finding.status > Status::Pass);
    let mut causes: Vec<Cause> =
        folding::fold(found, question.is_of_a_workload).into_iter().map(Cause::dated).collect();

    let is_gone = |&place: &usize| place >= subjects.present;
    if name.is_some()
        && usage.is_complete()
        && causes.iter().all(|it| it.finding.status <= Status::Pass)
    {
        let why = if question.pods.iter().all(is_gone) {
            Some("it has been removed with its cgroups, and no incident of it is known")
        } else {
            asked
                .iter()
                .all(|pod| pod.members().next().is_none())
                .then_some("it has no sandbox, and no incident of it is known")
        };
        causes.extend(why.map(|why| Finding::new(UNKNOWN, Status::Unknown, why).into()));
    }
    causes.extend(unknowns.into_iter().chain(usage.unknowns()).map(Cause::from));
    causes.extend(usage.workloads().next().and_then(|(_, chain)| causes::out_of_reach(&chain)));
    let pods = asked.into_iter().cloned().collect();
    Ok(Answer { causes, usage: Usage { kills_of_pods, ..usage }, horizon, pods })
}

fn no_such(name: &str, pods: &[Pod], horizon: &Horizon) -> BadName {
    let error = BadName::no_such("pod, workload or container", name);
    let error = match nearest(name, pods).join(", ") {
        nearest if nearest.is_empty() => error,
        nearest => error.adding(&format!("The nearest: {nearest}")),
    };
    error.adding(horizon.sentence().trim_end_matches('.'))
}

fn or_unknown<T>(
    read: std::io::Result<T>,
    id: &str,
    what: &str,
    unknowns: &mut Vec<Finding>,
) -> Option<T> {
    let unknown = |error| Finding::new(id, Status::Unknown, format!("cannot read {what}: {error}"));
    read.map_err(|error| unknowns.push(unknown(error))).ok()
}

async fn sampler_for(
    inventory: &Inventory,
    pods: &[&Pod],
    question: &Question,
    name: Option<&str>,
) -> Result<Sampler> {
    let ids: BTreeSet<&str> = pods.iter().flat_map(|pod| pod.ids()).collect();
    // The pod's other containers are read too, since its count of kills includes theirs.
    let mut sampler =
        Sampler::of_some(inventory, |id| name.is_none() || ids.contains(id), true).await?;
    if inventory.ids().all(|id| !ids.contains(id)) || name.is_none() {
        sampler.add_unnamed(inventory, name.filter(|_| !question.is_of_a_workload));
    }
    let running: BTreeSet<&str> = inventory.ids().collect();
    let mut idle = pods.iter().filter(|pod| pod.ids().all(|id| !running.contains(id))).peekable();
    let paths =
        if idle.peek().is_some() { inventory.sources.pod_cgroups() } else { BTreeMap::new() };
    idle.filter_map(|pod| paths.get(&pod.uid)).for_each(|path| sampler.add_pod(path));
    Ok(sampler)
}

/// Each pod's runs, and whether the daemons' log could explain one. If so, it reads that into `logs`.
async fn gather<'a>(
    inventory: &Inventory,
    subjects: &'a Subjects<'_>,
    question: &Question,
    events: &'a [Event],
    logs: &mut Logs,
) -> (Vec<PodEvidence<'a>>, bool) {
    let (mut all, mut first_ends, no_exits) = (Vec::new(), Vec::new(), BTreeMap::new());
    for (place, pod) in
        question.pods.iter().filter_map(|&place| Some((place, subjects.pods.get(place)?)))
    {
        let told = subjects.told_of(place);
        let mut evidence =
            runs::of_pod(inventory, pod, &told.cloned().unwrap_or_default(), &no_exits).await;
        // What the record has is in the history too, where it may not be known by the same id.
        if told.is_none() {
            add_recorded(&mut evidence, events);
        }
        let is_settled = told.is_some() && place >= subjects.present;
        if !is_settled
            && exits::needs_daemon_log(&evidence, logs, &told.cloned().unwrap_or_default())
        {
            first_ends.push(runs::first_end(&evidence).or(pod.created));
        }
        all.push(evidence);
    }
    if let Some(since) = first_ends.iter().copied().min().filter(|_| logs.daemons.is_none()) {
        logs.daemons = logs::of_daemons(&inventory.sources, since).await;
    }
    (all, !first_ends.is_empty())
}

fn is_of(pod: &Pod, event: &Event) -> bool {
    let subject = event.note.finding.subject.as_ref().filter(|it| it.pod.is_some());
    subject.is_some_and(|it| (&it.namespace, &it.pod) == (&pod.subject.namespace, &pod.subject.pod))
        || pod.ids().any(|id| id == event.container_id)
}

fn add_recorded<'a>(evidence: &mut PodEvidence<'a>, events: &'a [Event]) {
    let kills = events.iter().filter(|event| event.note.finding.id == OOM_KILLED);
    // An earlier pod may have had the same name.
    for event in
        kills.filter(|event| is_of(evidence.pod, event) && event.at() >= evidence.pod.created)
    {
        if evidence.runs.iter().all(|run| run.id != event.container_id) {
            let subject = event.note.finding.subject.clone().unwrap_or_default();
            evidence
                .runs
                .insert(0, Run { id: event.container_id.clone(), subject, ..Run::default() });
        }
        let own = evidence.runs.iter_mut().filter(|run| run.id == event.container_id);
        own.for_each(|run| run.recorded = Some(event));
    }
}

fn refusals(pods: &[&Pod], events: &[Event]) -> Vec<Cause> {
    let cause = |event: &Event| {
        let rule = &event.note.finding;
        let message = format!("cgward's rule {} refused it: {}", rule.id, rule.message);
        let finding = Finding { id: REFUSED.to_owned(), message, ..rule.clone() };
        let (container_id, value) = (Some(event.container_id.clone()), Some(rule.id.clone()));
        Cause { container_id, value, ..finding.into() }.occurred(1, event.at())
    };
    let refused = events.iter().filter(|event| event.note.action == Outcome::Refused);
    refused.filter(|event| pods.iter().any(|pod| is_of(pod, event))).map(cause).collect()
}
