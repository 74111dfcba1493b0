//! The pods that a question can be about: those on the node, and those that only the history, the
//! shims' record or the kubelet's log still names.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use anyhow::Result;
use cgward_history::{History, Incident, PodHistory};
use cgward_policy::causes::logs::{DaemonLog, Logs};
use cgward_policy::causes::runs::{Told, id_in};
use cgward_policy::event::Event;
use cgward_policy::finding::{Finding, Status, Subject};
use cgward_policy::level::pod_uid_of;
use cgward_policy::pods::{Member, Pod, State};
use cgward_policy::question::Question;
use cgward_policy::workload::Workload;

use crate::evidence::logs;
use crate::usage::unnamed;
use crate::{Inventory, pods};

/// A controller cuts a long name, but to no fewer characters than this.
const KEPT_OF_A_NAME: usize = 50;

pub struct Subjects<'a> {
    inventory: &'a Inventory,
    history: &'a History,
    pub pods: Vec<Pod>,
    /// So many of them, at the start, are on the node.
    pub present: usize,
    /// By the pod's place.
    histories: BTreeMap<usize, PodHistory>,
    read_files: BTreeSet<String>,
    pub unknowns: Vec<Finding>,
}

impl<'a> Subjects<'a> {
    pub fn present(inventory: &'a Inventory, history: &'a History, name: Option<&str>) -> Self {
        let mut pods = inventory.pods.clone();
        let members: BTreeSet<&str> = inventory.pods.iter().flat_map(Pod::ids).collect();
        let tasks = inventory.tasks.iter().map(|task| (task.id(), &task.container.spec.subject));
        let all = tasks.chain(inventory.unseen.iter().map(|it| (it.id.as_str(), &it.subject)));
        pods.extend(
            all.filter(|(id, _)| !members.contains(id))
                .map(|(id, subject)| pods::of_lone(id, subject)),
        );
        if inventory.sources.containerd_failure().is_some() {
            let known: BTreeSet<&str> = inventory.ids().collect();
            let mut workloads = unnamed::workloads(&inventory.sources);
            workloads.retain(|it| {
                !known.contains(it.id.as_str())
                    && name.is_none_or(|name| unnamed::answers_to(it, name))
            });
            pods.extend(workloads.iter().map(|it| pods::of_lone(&it.id, &it.subject)));
        } else {
            pods.extend(pods::unlisted(&inventory.sources, &inventory.pods));
        }
        let (histories, read_files, unknowns) = Default::default();
        Self { inventory, history, present: pods.len(), pods, histories, read_files, unknowns }
    }

    /// Looks further only while nothing has matched. It may read the daemons' log into `logs`.
    pub async fn resolve(
        &mut self,
        name: Option<&str>,
        events: &[Event],
        since: Option<SystemTime>,
        logs: &mut Logs,
    ) -> Result<Option<Question>> {
        let workload = name.and_then(Workload::parse);
        let pod = name.and_then(|name| name.split('/').take(2).last());
        for start in [workload.map(|it| it.name), pod.or(Some(""))].into_iter().flatten() {
            self.add_histories(&start.chars().take(KEPT_OF_A_NAME).collect::<String>());
        }
        if self.question(name)?.is_none() {
            self.add_histories("");
        }
        self.add_recorded(events);
        if name.is_none() || self.question(name)?.is_none() {
            self.add_victims(logs);
        }
        if let Some(name) = name
            && self.question(Some(name))?.is_none()
            && let Some(question) = Question::of_victim(name, &self.pods, logs)?
        {
            return Ok(Some(self.with_histories(question)));
        }
        // A StatefulSet's pod takes the name of the one before it.
        let is_reused = pod
            .is_some_and(|pod| pod.rsplit('-').next().is_some_and(|it| it.parse::<u32>().is_ok()));
        let is_of_many = name.is_none() || workload.is_some() || is_reused;
        if self.question(name)?.is_none() || (is_of_many && self.history.reach().is_none()) {
            logs.daemons = logs::of_daemons(&self.inventory.sources, since).await;
            logs.daemons.iter().for_each(|log| self.add_evicted(log));
        }
        Ok(self.question(name)?.map(|question| self.with_histories(question)))
    }

    fn with_histories(&mut self, question: Question) -> Question {
        for &place in &question.pods {
            if let Some(pod) = self.pods.get(place) {
                self.add_history(
                    History::file_name(&pod.uid, &pod.subject),
                    &[(pod.uid.clone(), place)].into(),
                );
            }
        }
        question
    }

    fn question(&self, name: Option<&str>) -> Result<Option<Question>> {
        let all = || Question { pods: (0..self.pods.len()).collect(), ..Question::default() };
        let Some(name) = name else { return Ok(Some(all())) };
        let question = Question::of(name, &self.pods, self.present)?;
        // Without containerd, a service also answers to the start of its unit's name.
        let is_unit = |pod: &Pod| pod.uid.contains('.') && pod.uid.starts_with(name);
        let pods: Vec<usize> =
            (0..self.present).filter(|&it| self.pods.get(it).is_some_and(is_unit)).collect();
        Ok(question.or((!pods.is_empty()).then(|| Question { pods, ..Question::default() })))
    }

    pub fn told_of(&self, place: usize) -> Option<&Told> {
        self.histories.get(&place).map(|history| &history.told)
    }

    pub fn past_of(&self, place: usize) -> (Vec<Incident>, Told) {
        self.histories
            .get(&place)
            .map(|it| (it.incidents.clone(), it.told.clone()))
            .unwrap_or_default()
    }

    fn add_histories(&mut self, start_of_pod: &str) {
        let places =
            self.pods.iter().enumerate().map(|(place, pod)| (pod.uid.clone(), place)).collect();
        match self.history.files(start_of_pod) {
            Ok(files) => files.into_iter().for_each(|file| self.add_history(file, &places)),
            Err(error) => self.cannot_read(&error.to_string()),
        }
    }

    /// `places` has those of the known pods, by their uids.
    fn add_history(&mut self, file: String, places: &BTreeMap<String, usize>) {
        if !self.read_files.insert(file.clone()) {
            return;
        }
        let history = match self.history.read(&file, SystemTime::now()) {
            Ok(Some(history)) => history,
            Ok(None) => return,
            Err(error) => return self.cannot_read(&error.to_string()),
        };
        if history.unreadable > 0 {
            let path = self.history.directory().join(file);
            self.cannot_read(&format!(
                "{} of the lines in {} are torn, or of a later release",
                history.unreadable,
                path.display()
            ));
        }
        let place = places.get(&history.uid).copied().unwrap_or(self.pods.len());
        if place == self.pods.len() {
            let mut pod = Pod {
                uid: history.uid.clone(),
                subject: history.subject.clone(),
                ..Pod::default()
            };
            for cause in history.incidents.iter().map(|incident| &incident.cause) {
                add_member(&mut pod, cause.container_id.as_deref(), cause.finding.subject.as_ref());
            }
            self.pods.push(pod);
        }
        self.histories.insert(place, history);
    }

    fn cannot_read(&mut self, why: &str) {
        let finding = Finding::new(
            "history",
            Status::Unknown,
            format!("cannot read all of the history: {why}"),
        );
        if !self.unknowns.contains(&finding) {
            self.unknowns.push(finding);
        }
    }

    /// A pod whose sandbox was refused, or that has been deleted, may be left only in the record.
    fn add_recorded(&mut self, events: &[Event]) {
        let key = |subject: &Subject, id: &str| match subject.pod {
            Some(_) => Subject { container: None, handler: None, ..subject.clone() }.to_string(),
            None => id.to_owned(),
        };
        let known: BTreeSet<String> =
            self.pods.iter().map(|pod| key(&pod.subject, &pod.uid)).collect();
        let mut recorded = BTreeMap::<String, Pod>::new();
        for Event { container_id, note, .. } in events {
            let subject = note.finding.subject.clone().unwrap_or_default();
            let key = key(&subject, container_id);
            if !known.contains(&key) {
                let pod = recorded.entry(key).or_default();
                pod.uid =
                    note.finding.cgroup.as_deref().and_then(pod_uid_of).unwrap_or(pod.uid.clone());
                add_member(pod, Some(container_id), Some(&subject));
                pod.subject = Subject { container: None, ..subject };
            }
        }
        self.pods.extend(recorded.into_values());
    }

    /// The kernel's log names a pod only by its uid.
    fn add_victims(&mut self, logs: &Logs) {
        let known = self.pods.iter().flat_map(|pod| pod.ids().chain([pod.uid.as_str()]));
        let known: BTreeSet<&str> = known.collect();
        let paths = logs
            .kernel
            .iter()
            .flat_map(|log| &log.kills)
            .filter_map(|it| it.kill.victim_cgroup.as_ref());
        let uids = paths
            .filter(|path| id_in(path).is_none_or(|id| !known.contains(id)))
            .filter_map(|path| self.inventory.sources.own_pod_in_log(path));
        let uids: BTreeSet<String> = uids.filter(|uid| !known.contains(uid.as_str())).collect();
        self.pods.extend(uids.iter().map(|uid| pods::nameless(uid)));
    }

    fn add_evicted(&mut self, log: &DaemonLog) {
        let named = self.pods.iter().map(|pod| (pod.subject.to_string(), pod.created));
        let mut created: BTreeMap<String, _> = named.collect();
        for eviction in &log.evictions {
            let is_of_an_earlier_pod = |created| eviction.time.is_some() && eviction.time < created;
            if !created.insert(eviction.pod.clone(), None).is_none_or(is_of_an_earlier_pod) {
                continue;
            }
            let (namespace, pod) =
                eviction.pod.split_once('/').map(|(a, b)| (a.into(), b.into())).unzip();
            self.pods.push(Pod {
                subject: Subject { namespace, pod, ..Subject::default() },
                ..Pod::default()
            });
        }
    }
}

/// containerd is not asked about it, since it has been removed.
fn add_member(pod: &mut Pod, id: Option<&str>, subject: Option<&Subject>) {
    if let Some(id) = id.filter(|id| pod.ids().all(|known| known != *id)) {
        let name = subject.and_then(|it| it.container.clone()).unwrap_or_default();
        pod.containers.push(Member {
            id: id.to_owned(),
            name,
            state: State::Unsure,
            created: None,
        });
    }
}
