//! Finds a pod's or a container's OOM kills in the evidence that is left of them.
//!
//! The kernel's log says the most, but is overwritten in time. For a container that it does not name,
//! the shim's record comes next, then CRI's exit reason and the cgroups' counters.

use std::time::SystemTime;

use crate::event::Event;
use crate::finding::{Status, Subject};
use crate::level::{Level, lies_in, pod_uid_of};
use crate::oom::{Kill, OOM_KILLED, OomScope, Victim};
use crate::table::Role;

use super::{Cause, latest_of_each, times};
use crate::text::timestamp;
use crate::usage::{Chain, Sample};

/// A container that was asked about, running or not.
#[derive(Clone, Debug, Default)]
pub struct Suspect<'a> {
    /// `None` stands for the pod's containers that the kubelet has removed.
    pub id: Option<&'a str>,
    pub subject: Subject,
    pub pod_uid: Option<&'a str>,
    pub cgroup: Option<String>,
    pub memory_limit: Option<u64>,
    pub is_alone: bool,
    /// While it runs. For the removed containers it is the pod's.
    pub chain: Option<Chain<'a>>,
    /// When it ended, if CRI gives an OOM kill as the reason.
    pub ended_by_oom: Option<SystemTime>,
}

pub struct Evidence<'a> {
    pub kills: &'a [(Kill, Option<SystemTime>)],
    pub events: &'a [Event],
    /// Every container and sandbox that containerd still knows.
    pub known_ids: &'a [&'a str],
}

impl Suspect<'_> {
    pub fn is_victim_of(&self, kill: &Kill, known_ids: &[&str]) -> bool {
        let Some(path) = &kill.victim_cgroup else { return false };
        match (self.id, &self.cgroup) {
            (Some(_), cgroup) => cgroup.as_ref().is_some_and(|own| lies_in(path, own)),
            (None, _) => {
                pod_uid_of(path).is_some_and(|uid| Some(uid.as_str()) == self.pod_uid)
                    && !known_ids.iter().any(|id| path.contains(id))
            }
        }
    }

    pub fn victim<'a>(&'a self, kill: &'a Kill) -> Victim<'a> {
        let cgroup = self.cgroup.as_ref().or(kill.victim_cgroup.as_ref());
        Victim {
            cgroup: cgroup.map_or("", String::as_str),
            memory_limit: self.memory_limit,
            is_alone: self.is_alone,
        }
    }

    fn cause(&self, kill: &Kill, count: u64, time: Option<SystemTime>) -> Cause {
        let mut cause = Cause::from(kill.finding(self.victim(kill), Status::Fail));
        cause.finding.cgroup.take_if(|cgroup| cgroup.is_empty());
        cause.value = kill.limit.map(|limit| limit.to_string());
        dated(cause, count, time).of(self.id, &self.subject)
    }

    /// One cause for each limit that fired.
    fn logged(&self, evidence: &Evidence<'_>) -> Vec<Cause> {
        let own =
            evidence.kills.iter().filter(|(kill, _)| self.is_victim_of(kill, evidence.known_ids));
        let by_limit = latest_of_each(own, |(kill, _)| (kill.level(self.victim(kill)), kill.limit));
        let in_the_log: u64 = by_limit.iter().map(|(_, count)| count).sum();
        let mut causes: Vec<Cause> = by_limit
            .into_iter()
            .map(|((kill, time), count)| self.cause(kill, count, *time))
            .collect();
        // The log leaves out the cgroup of kills in quick succession, and of all but the first of a group.
        let counted = self.id.and(self.chain.as_ref()).and_then(|chain| chain.own.oom_kills());
        if let Some((last, all)) = causes.last_mut().zip(counted.filter(|&all| all > in_the_log)) {
            last.finding.message += &format!("; its cgroup counts {all} kills in all");
        }
        causes
    }

    fn recorded(&self, evidence: &Evidence<'_>) -> Option<Cause> {
        let is_own = |event: &&Event| match self.id {
            Some(id) => event.container_id == id,
            None => {
                event.note.finding.cgroup.as_deref().and_then(pod_uid_of).as_deref() == self.pod_uid
                    && !evidence.known_ids.contains(&event.container_id.as_str())
            }
        };
        let kills = evidence.events.iter().filter(|event| event.note.finding.id == OOM_KILLED);
        kills.rev().find(is_own).map(of_event)
    }

    fn counted(&self) -> Option<Cause> {
        let counted = self.chain.as_ref().and_then(|chain| chain.own.oom_kills()).unwrap_or(0);
        let count = counted.max(self.ended_by_oom.is_some().into());
        // A limit above the pod may have fired for another pod, so it proves nothing.
        let mut nearby =
            self.chain.iter().flat_map(Chain::samples).filter(|it| it.level <= Level::Pod);
        let fired = nearby.find(|sample| sample.latest.own_ooms > Some(0));
        // The counters have no dates, so the pod's limit may have fired for another container's kill.
        let is_shared = |sample: &&Sample| sample.oom_kills() > Some(counted);
        let (fired, doubtful) = (fired.filter(|it| !is_shared(it)), fired.filter(is_shared));
        let kill = Kill {
            scope: fired.map(|sample| OomScope::Cgroup(sample.path.clone())),
            limit: fired.and_then(|sample| Some(sample.limit(Role::MemoryLimit)?.amount())),
            ..Kill::default()
        };
        let mut cause = (count > 0).then(|| self.cause(&kill, count, self.ended_by_oom))?;
        if let Some(limit) = doubtful.and_then(|pod| pod.limit(Role::MemoryLimit)) {
            cause.finding.message += &format!(
                "; the pod's limit of {} may have, or it fired for another container",
                limit.text()
            );
        }
        Some(cause)
    }
}

/// The suspects are of one pod, with the one for its removed containers last.
pub fn causes(suspects: &[Suspect<'_>], evidence: &Evidence<'_>) -> Vec<Cause> {
    let mut causes = Vec::new();
    for suspect in suspects {
        let logged = suspect.logged(evidence);
        // The pod's counter includes the kills that have been told already.
        let counted = || suspect.counted().filter(|_| suspect.id.is_some() || causes.is_empty());
        let other =
            logged.is_empty().then(|| suspect.recorded(evidence).or_else(counted)).flatten();
        causes.extend(logged.into_iter().chain(other));
    }
    causes
}

/// The latest kill of a pod or container that only these events are left of. Under the NRI plugin
/// none of them is a kill, but they have the ids to look for in the kernel's log.
pub fn of_removed(events: &[&Event], kills: &[(Kill, Option<SystemTime>)]) -> Option<Cause> {
    let recorded = events.iter().rfind(|event| event.note.finding.id == OOM_KILLED);
    let logged = |(kill, time): &(Kill, Option<SystemTime>)| {
        let path = kill.victim_cgroup.as_ref()?;
        let has_id = |id: &str| path.split(['/', '-', '.', ':']).any(|word| word == id);
        let event = events.iter().find(|event| has_id(&event.container_id))?;
        let subject = event.note.finding.subject.clone().unwrap_or_default();
        let suspect = Suspect { id: Some(&event.container_id), subject, ..Suspect::default() };
        Some(suspect.cause(kill, 1, *time))
    };
    recorded.map(|event| of_event(event)).or_else(|| kills.iter().rev().find_map(logged))
}

/// What the record says, as a cause.
fn of_event(event: &Event) -> Cause {
    let mut cause = Cause::from(event.note.finding.clone());
    cause.finding.status = Status::Fail;
    cause.container_id = Some(event.container_id.clone());
    dated(cause, 1, event.at())
}

pub fn dated(mut cause: Cause, count: u64, time: Option<SystemTime>) -> Cause {
    cause.time = time.map(timestamp);
    let when = match (count, &cause.time) {
        (1, None) => String::new(),
        (1, Some(time)) => format!("at {time}, "),
        (_, None) => format!("{}, ", times(count)),
        (_, Some(time)) => format!("{}, last at {time}, ", times(count)),
    };
    cause.finding.message.insert_str(0, &when);
    cause
}

#[cfg(test)]
mod tests {
    use crate::verdict::Note;

    use super::*;
    use crate::usage::examples::{OWN, POD, chain, idle};

    fn kill(victim: &str, fired: &str, mebibytes: u64) -> (Kill, Option<SystemTime>) {
        let kill = Kill {
            pid: 7,
            process: Some("dd".into()),
            victim_cgroup: Some(victim.into()),
            scope: Some(OomScope::Cgroup(fired.into())),
            limit: Some(mebibytes << 20),
            ..Kill::default()
        };
        (kill, Some(SystemTime::UNIX_EPOCH))
    }

    fn app<'a>() -> Suspect<'a> {
        let (id, pod_uid, cgroup) = (Some("1app"), Some("1"), Some(OWN.into()));
        Suspect {
            id,
            pod_uid,
            cgroup,
            memory_limit: Some(24 << 20),
            is_alone: true,
            ..Suspect::default()
        }
    }

    fn messages(suspects: &[Suspect<'_>], kills: &[(Kill, Option<SystemTime>)]) -> Vec<String> {
        let evidence = Evidence { kills, events: &[], known_ids: &["1app"] };
        causes(suspects, &evidence).into_iter().map(|cause| cause.finding.message).collect()
    }

    #[test]
    fn kills_are_counted_by_limit_and_a_removed_container_keeps_its_own() {
        let kills = [
            kill(OWN, OWN, 24),
            kill(&format!("{OWN}/child"), POD, 24),
            kill(&format!("{POD}/gone"), POD, 20),
            kill("/kubepods/pod2/other", "/kubepods", 300),
        ];
        assert_eq!(
            messages(&[app(), Suspect { id: None, cgroup: None, ..app() }], &kills),
            [
                "2 times, last at 1970-01-01T00:00:00Z, the kernel killed dd (pid 7): the container's memory limit of 24Mi fired",
                "at 1970-01-01T00:00:00Z, the kernel killed dd (pid 7): the pod's memory limit of 20Mi fired",
            ]
        );
    }

    #[test]
    fn without_the_log_the_counters_and_the_exit_reason_still_tell() {
        let mut samples =
            [idle(OWN, &[("memory.max", "24M")]), idle(POD, &[("memory.max", "20M")])];
        let running = |samples| Suspect { chain: Some(chain(samples)), ..app() };
        let quiet = samples.clone();
        assert_eq!(messages(&[running(&quiet)], &[]), [""; 0]);
        samples[0].latest.oom_kills = Some(1);
        (samples[1].latest.oom_kills, samples[1].latest.own_ooms) = (Some(1), Some(1));
        let removed = Suspect { id: None, ..running(&samples[1..]) };
        assert_eq!(
            messages(&[running(&samples), removed], &[]),
            ["the kernel killed a process: the pod's memory limit of 20Mi fired"]
        );
        let ended = Suspect { ended_by_oom: Some(SystemTime::UNIX_EPOCH), ..app() };
        assert!(messages(&[ended], &[])[0].ends_with("does not show whose limit fired"));
    }

    #[test]
    fn a_siblings_old_kill_does_not_convict_the_pods_limit() {
        let mut samples =
            [idle(OWN, &[("memory.max", "24M")]), idle(POD, &[("memory.max", "40M")])];
        samples[0].latest.oom_kills = Some(1);
        (samples[1].latest.oom_kills, samples[1].latest.own_ooms) = (Some(2), Some(1));
        let suspect = Suspect { chain: Some(chain(&samples)), ..app() };
        let finding = suspect.counted().unwrap().finding;
        assert!(finding.message.contains("the pod's limit of 40Mi may have"), "{finding:?}");
        assert_eq!((finding.level, finding.bound_by), (None, None));
    }

    #[test]
    fn kills_that_the_log_leaves_out_are_counted_too() {
        let mut samples = [idle(OWN, &[("memory.max", "24M")])];
        samples[0].latest.oom_kills = Some(10);
        let said =
            messages(&[Suspect { chain: Some(chain(&samples)), ..app() }], &[kill(OWN, OWN, 24)]);
        assert!(said[0].ends_with("fired; its cgroup counts 10 kills in all"), "{said:?}");
    }

    #[test]
    fn a_removed_containers_kill_is_found_by_the_id_in_any_of_its_events() {
        let event = Event::new(SystemTime::now(), "1a", Note::unknown("durability", "m"));
        let own = format!("{POD}/cri-containerd-1a.scope");
        let kills = [kill(&own, &own, 24), kill(&format!("{POD}/1ab"), POD, 20)];
        let message = of_removed(&[&event], &kills).unwrap().finding.message;
        assert!(message.ends_with("the container's memory limit of 24Mi fired"), "{message}");
        assert!(of_removed(&[&event], &kills[1..]).is_none());
    }
}
