//! Makes one series of repeats, and decides which is published next.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::budget::{Budget, Rate};
use super::{Answer, Occurrence, Series};

const OF_NODE: Rate = Rate { burst: 6, period: Duration::from_secs(30) };
const OF_POD: Rate = Rate { burst: 4, period: Duration::from_secs(120) };
/// A repeat leaves this many of the node's calls, and of the pod's, to incidents that are new.
const SPARED: (u32, u32) = (3, 1);
/// The seconds that a series waits after its first call, after its second, and so on. The last is
/// shorter than an Event's life, so that one about something which goes on does not expire.
const WAITS: [u64; 4] = [30, 120, 480, 1800];
/// The seconds for which nothing is tried after one failure, after two, and so on.
const WAITS_AFTER_FAILURE: [u64; 5] = [2, 5, 10, 30, 60];
/// The API server keeps an Event for this long by default. A later repeat begins another series.
const LIFE: Duration = Duration::from_secs(3600);
const MOST_REJECTIONS: usize = 4;
const MOST_SERIES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outbox {
    /// The one that has waited longest comes first.
    entries: Vec<Entry>,
    of_node: Budget,
    /// By uid.
    of_pods: BTreeMap<String, Budget>,
    failures: Attempts,
    last_id: u64,
    /// How many series were given up unpublished.
    #[serde(skip)]
    pub dropped: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Entry {
    series: Series,
    is_published: bool,
    calls: Attempts,
    rejections: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Attempts {
    count: usize,
    last: Option<SystemTime>,
}

impl Attempts {
    fn add(&mut self, now: SystemTime) {
        *self = Self { count: self.count.saturating_add(1), last: Some(now) };
    }

    /// One that seems to lie ahead, since the clock has been set back, causes no wait.
    fn allow_at(self, waits: &[u64], now: SystemTime) -> SystemTime {
        let wait = waits.iter().take(self.count).next_back().copied().unwrap_or(0);
        let last = self.last.filter(|&last| last <= now);
        last.map_or(now, |last| last + Duration::from_secs(wait))
    }
}

impl Outbox {
    pub fn add(&mut self, new: Occurrence, now: SystemTime) {
        let is_over = |occurrence: &Occurrence| occurrence.time.0 + LIFE < now;
        self.entries.retain(|it| !(it.is_published && is_over(&it.series.all)));
        if is_over(&new) {
            return;
        }
        if let Some(entry) = self.entries.iter_mut().find(|it| it.series.all.topic == new.topic) {
            let old = &entry.series.all;
            let (count, time) = (old.count.saturating_add(new.count), old.time.max(new.time));
            let all = Occurrence { count, time, ..new };
            entry.is_published &= all == *old;
            entry.series.all = all;
            return;
        }
        let nanoseconds = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        self.last_id = self.last_id.saturating_add(1).max(nanoseconds as u64);
        let (id, first_time) = (format!("{:x}", self.last_id), new.time);
        let series = Series { id, first_time, all: Occurrence { count: new.count.max(1), ..new } };
        let calls = Attempts::default();
        self.entries.push(Entry { series, is_published: false, calls, rejections: 0 });
        if self.entries.len() > MOST_SERIES {
            self.make_room();
        }
    }

    /// Forgets a series that is published, or else the oldest of the namespace that has the most.
    fn make_room(&mut self) {
        let namespace =
            |it: &Entry| it.series.all.topic.pod.as_ref().map(|it| it.namespace.clone());
        let mut counts = BTreeMap::<_, usize>::new();
        self.entries.iter().for_each(|it| *counts.entry(namespace(it)).or_default() += 1);
        let worth = |it: &Entry| (!it.is_published, Reverse(counts.get(&namespace(it))));
        if let Some((place, _)) = self.entries.iter().enumerate().min_by_key(|(_, it)| worth(it)) {
            self.dropped += u64::from(!self.entries.remove(place).is_published);
        }
    }

    pub fn pending(&self) -> usize {
        self.entries.iter().filter(|it| !it.is_published).count()
    }

    /// The series to publish next, and the moment from which that is allowed.
    pub fn next(&self, now: SystemTime) -> Option<(SystemTime, &Series)> {
        let retry = self.failures.allow_at(&WAITS_AFTER_FAILURE, now).max(now);
        let due = |entry: &Entry| {
            let (by_node, by_pod) = if entry.calls.count == 0 { (0, 0) } else { SPARED };
            let pod = entry.series.all.topic.pod.as_ref();
            let of_pod = pod.and_then(|pod| self.of_pods.get(&pod.uid)).copied();
            retry
                .max(entry.calls.allow_at(&WAITS, now))
                .max(self.of_node.allows_at(OF_NODE, by_node, now))
                .max(of_pod.unwrap_or_default().allows_at(OF_POD, by_pod, now))
        };
        let pending = self.entries.iter().filter(|it| !it.is_published);
        let first = pending.min_by_key(|entry| (due(entry), entry.calls.count > 0))?;
        Some((due(first), &first.series))
    }

    /// The series may have grown since it was `sent`, and is then still to be published.
    pub fn settle(&mut self, sent: &Series, answer: Answer, now: SystemTime) {
        let place = self.entries.iter().position(|it| it.series.id == sent.id);
        // It goes to the back in any case, so that one which always fails holds up no other.
        let entry = place.map(|place| self.entries.remove(place));
        if answer == Answer::Failed {
            self.failures.add(now);
            return self.entries.extend(entry);
        }
        self.failures = Attempts::default();
        self.of_node.spend(OF_NODE, now);
        self.of_pods.retain(|_, budget| !budget.is_full(now));
        if let Some(pod) = &sent.all.topic.pod {
            self.of_pods.entry(pod.uid.clone()).or_default().spend(OF_POD, now);
        }
        let Some(mut entry) = entry else { return };
        entry.calls.add(now);
        entry.is_published = answer == Answer::Published && entry.series == *sent;
        entry.rejections = if answer == Answer::Rejected { entry.rejections + 1 } else { 0 };
        match entry.rejections < MOST_REJECTIONS {
            true => self.entries.push(entry),
            false => self.dropped += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{PodReference, Topic};
    use super::*;
    use crate::text::Timestamp;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000 + seconds)
    }

    fn occurrence(pod: &str, reason: &str, second: u64) -> Occurrence {
        let (namespace, name) = pod.split_once('/').unwrap_or(("a", pod));
        let pod = PodReference { namespace: namespace.into(), name: name.into(), uid: pod.into() };
        let topic = Topic { pod: Some(pod), container: None, reason: reason.into() };
        Occurrence { topic, message: "m".into(), count: 1, time: Timestamp(at(second)) }
    }

    /// Each call, with its second. The outbox is stored and opened again now and then, as by a restart.
    fn calls(
        seconds: u64,
        happens: impl Fn(u64) -> Vec<Occurrence>,
        answer: impl Fn(u64, &Series) -> Answer,
    ) -> Vec<(u64, Series, Answer)> {
        let (mut outbox, mut calls) = (Outbox::default(), Vec::new());
        for second in 0..seconds {
            happens(second).into_iter().for_each(|it| outbox.add(it, at(second)));
            if let Some((_, series)) = outbox.next(at(second)).filter(|(due, _)| *due <= at(second))
            {
                let (series, answer) = (series.clone(), answer(second, series));
                outbox.settle(&series, answer, at(second));
                calls.push((second, series, answer));
            }
            if second.is_multiple_of(97) {
                outbox = serde_json::from_str(&serde_json::to_string(&outbox).unwrap()).unwrap();
            }
        }
        calls
    }

    fn published(_: u64, _: &Series) -> Answer {
        Answer::Published
    }

    #[test]
    fn a_hundred_kills_are_one_series_and_a_handful_of_calls() {
        let happens = |s: u64| {
            Vec::from_iter((s < 500 && s.is_multiple_of(5)).then(|| occurrence("p", "r", s)))
        };
        let calls = calls(7200, happens, published);
        let brief = Vec::from_iter(calls.iter().map(|(second, it, _)| (*second, it.all.count)));
        assert_eq!(brief, [(0, 1), (30, 7), (150, 31), (630, 100)]);
        assert!(calls.iter().all(|(_, it, _)| it.id == calls[0].1.id));
    }

    #[test]
    fn a_storm_keeps_to_the_rates_of_the_node_and_of_the_pod() {
        let of_many = calls(3600, |s| vec![occurrence(&(s % 200).to_string(), "r", s)], published);
        assert_eq!(of_many.len(), 6 + 3599 / 30);
        let of_one = calls(3600, |s| vec![occurrence("p", &(s % 200).to_string(), s)], published);
        assert_eq!(of_one.len(), 4 + 3599 / 120);
    }

    #[test]
    fn a_new_incident_does_not_wait_for_the_repeats_of_others() {
        let happens = |s: u64| {
            let new = (s == 1000).then(|| occurrence("new", "r", s));
            new.into_iter().chain([occurrence(&(s % 20).to_string(), "r", s)]).collect()
        };
        let calls = calls(1001, happens, published);
        let (second, series, _) = calls.last().unwrap();
        assert_eq!((*second, &series.all), (1000, &occurrence("new", "r", 1000)));
    }

    #[test]
    fn an_outage_of_hours_loses_and_doubles_nothing() {
        let happens = |s: u64| {
            Vec::from_iter(
                (s < 9000 && s.is_multiple_of(100))
                    .then(|| occurrence(&(s % 300).to_string(), "r", s)),
            )
        };
        let calls =
            calls(
                12_000,
                happens,
                |s, _| if s < 10_000 { Answer::Failed } else { Answer::Published },
            );
        let (failed, done): (Vec<_>, Vec<_>) = calls.iter().partition(|it| it.2 == Answer::Failed);
        assert_eq!(Vec::from_iter(done.iter().map(|it| it.1.all.count)), [30, 30, 30]);
        assert!(failed.len() <= 10_000 / 60 + 5, "{}", failed.len());
    }

    #[test]
    fn one_that_is_rejected_is_given_up_and_holds_up_no_other() {
        let happens = |s: u64| {
            Vec::from_iter(
                ["bad", "good"].map(|pod| occurrence(pod, "r", s)).into_iter().filter(|_| s == 0),
            )
        };
        let is_bad = |it: &Series| it.all.topic.pod.as_ref().unwrap().name == "bad";
        let calls =
            calls(
                9000,
                happens,
                |_, it| if is_bad(it) { Answer::Rejected } else { Answer::Published },
            );
        let brief = Vec::from_iter(calls.iter().map(|(second, it, _)| (*second, is_bad(it))));
        assert_eq!(brief, [(0, true), (1, false), (30, true), (150, true), (630, true)]);
    }

    #[test]
    fn a_series_that_grows_during_its_call_is_published_again() {
        let mut outbox = Outbox::default();
        outbox.add(occurrence("p", "r", 0), at(0));
        let sent = outbox.next(at(0)).unwrap().1.clone();
        outbox.add(occurrence("p", "r", 1), at(1));
        outbox.settle(&sent, Answer::Published, at(2));
        assert_eq!(outbox.next(at(2)).map(|(due, it)| (due, it.all.count)), Some((at(32), 2)));
    }

    #[test]
    fn what_is_older_than_an_event_lives_is_not_published_and_ends_its_series() {
        let happens = |s| match s {
            0 | 5000 => vec![occurrence("p", "r", s)],
            4000 => vec![occurrence("old", "r", 0)],
            _ => Vec::new(),
        };
        let calls = calls(6000, happens, published);
        assert!(calls.len() == 2 && calls[0].1.id != calls[1].1.id && calls[1].1.all.count == 1);
    }

    #[test]
    fn a_full_outbox_drops_those_of_the_noisiest_namespace() {
        let mut outbox = Outbox::default();
        outbox.add(occurrence("quiet/p", "r", 0), at(0));
        (0..MOST_SERIES).for_each(|n| outbox.add(occurrence(&format!("noisy/{n}"), "r", 1), at(1)));
        assert_eq!((outbox.pending(), outbox.dropped), (MOST_SERIES, 1));
        assert_eq!(outbox.next(at(1)).unwrap().1.all, occurrence("quiet/p", "r", 0));
    }

    #[test]
    fn a_clock_that_is_set_back_holds_nothing_up() {
        let mut outbox = Outbox::default();
        outbox.add(occurrence("p", "r", 90_000), at(90_000));
        let sent = outbox.next(at(90_000)).unwrap().1.clone();
        outbox.settle(&sent, Answer::Published, at(90_000));
        outbox.add(occurrence("p", "r", 0), at(0));
        assert_eq!(outbox.next(at(0)).unwrap().0, at(0));
    }
}
