//! Decides when the agent wakes, and for what. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use cgward_inventory::changes::Change;
use cgward_inventory::monitor::Pass;

/// A resize or a repair writes several files, which one look should cover.
const AFTER_A_WRITE: Duration = Duration::from_millis(200);
/// CRI knows of a start a moment after containerd has announced it. The look then has containerd
/// list every pod, so such looks are also this far apart, however many containers start.
const AFTER_A_START: Duration = Duration::from_secs(2);
/// The kernel has logged a kill by then, and the pod's cgroup, which counts it, is still there.
const AFTER_A_KILL: Duration = Duration::from_secs(1);
/// Reloads and edits come in bursts, and systemd rewrites files for a moment after each reload.
const AFTER_A_RELOAD: Duration = Duration::from_secs(2);
/// However often things change, the agent works for at most a fifth of the time.
const REST_FACTOR: u32 = 4;
/// The net beneath the events. It also finds what causes none, such as a changed device filter.
const FULL_PASS_EVERY: Duration = Duration::from_secs(3600);

#[derive(Debug, PartialEq, Eq)]
pub struct Work {
    pub changes: BTreeSet<Change>,
    pub pass: Pass,
    /// Whether `doctor`'s findings may have changed.
    pub examines_node: bool,
}

pub struct Schedule {
    interval: Duration,
    next_scan: Instant,
    next_full_pass: Instant,
    /// With the time at which each is due. One without waits for the next scan.
    pending: BTreeMap<Change, Option<Instant>>,
    /// The least that the next scan does.
    next_pass: Pass,
    /// How many of the next scans run `doctor`.
    examinations: u8,
    last_overflow: Option<Instant>,
    /// When the latest start or end of a task is due, or was.
    tasks_due: Instant,
    /// No change is looked at before the first, and no scan is brought forward before the second.
    rest: (Instant, Instant),
    /// How soon a scan that did not reach the containers is repeated.
    retry: Duration,
}

impl Schedule {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self {
            interval,
            next_scan: now,
            next_full_pass: now,
            pending: BTreeMap::new(),
            next_pass: Pass::Scan,
            examinations: 0,
            last_overflow: None,
            tasks_due: now,
            rest: (now, now),
            retry: AFTER_A_RELOAD,
        }
    }

    pub fn note(&mut self, change: Change, now: Instant) {
        // Where the queue overflows again and again, a pass each interval must do.
        let overflows_again = change == Change::Overflow
            && self.last_overflow.replace(now).is_some_and(|last| now < last + self.interval);
        let delay = match change {
            Change::Cgroup(_) | Change::Ancestor(_) | Change::UnitFiles(_) => Some(AFTER_A_WRITE),
            Change::Task(_) => {
                if self.tasks_due < now + AFTER_A_START && !self.pending.contains_key(&change) {
                    self.tasks_due = self.tasks_due.max(now) + AFTER_A_START;
                }
                Some(self.tasks_due.saturating_duration_since(now))
            }
            Change::OomKill => Some(AFTER_A_KILL),
            Change::Plan(_) | Change::Service | Change::Refusal(_) => None,
            Change::Configuration | Change::Reload | Change::Gap | Change::Overflow => {
                if change != Change::Configuration {
                    (self.next_pass, self.retry) =
                        (self.next_pass.max(Pass::Files), AFTER_A_RELOAD);
                }
                if !overflows_again {
                    self.next_scan = self.next_scan.min((now + AFTER_A_RELOAD).max(self.rest.1));
                }
                None
            }
        };
        if !matches!(
            change,
            Change::Cgroup(_) | Change::Plan(_) | Change::OomKill | Change::Refusal(_)
        ) {
            // The first may come while a daemon is still starting, or a shim still ending.
            self.examinations = 2;
        }
        self.pending.entry(change).or_insert(delay.map(|delay| (now + delay).max(self.rest.0)));
    }

    /// Has the next scan run `doctor` too.
    pub fn doubt_the_node(&mut self) {
        self.examinations = self.examinations.max(1);
    }

    /// Has it read every cgroup besides.
    pub fn doubt_everything(&mut self) {
        self.next_pass = self.next_pass.max(Pass::Files);
        self.doubt_the_node();
    }

    pub fn next_wake(&self) -> Instant {
        self.pending.values().flatten().copied().fold(self.next_scan, Instant::min)
    }

    /// What is due, with whatever will be in a moment.
    pub fn take(&mut self, now: Instant) -> Work {
        let is_scan = self.next_scan <= now;
        let is_due =
            |due: &mut Option<Instant>| due.map_or(is_scan, |it| it <= now + AFTER_A_WRITE);
        let changes =
            self.pending.extract_if(.., |_, due| is_due(due)).map(|(change, _)| change).collect();
        if !is_scan {
            return Work { changes, pass: Pass::Changes, examines_node: false };
        }
        let mut pass = std::mem::replace(&mut self.next_pass, Pass::Scan);
        if self.next_full_pass <= now {
            (pass, self.next_full_pass) = (Pass::Full, now + FULL_PASS_EVERY);
        }
        let examines_node = self.examinations > 0 || pass == Pass::Full;
        self.examinations = self.examinations.saturating_sub(1);
        Work { changes, pass, examines_node }
    }

    /// `busy` is the CPU time that the work took.
    pub fn finish(&mut self, work: &Work, is_good: bool, busy: Duration, now: Instant) {
        let rest = REST_FACTOR * busy;
        // A lost limit must not wait for long because of a large pass before it.
        self.rest.0 = now + rest.min(AFTER_A_RELOAD);
        if work.pass >= Pass::Scan {
            self.rest.1 = now + rest;
            self.next_scan =
                now + if is_good { self.interval } else { self.retry.max(rest).min(self.interval) };
            self.retry = if is_good { AFTER_A_RELOAD } else { (2 * self.retry).min(self.interval) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);
    const SECOND: Duration = Duration::from_secs(1);

    /// Does the next work, and says when that was.
    fn step(schedule: &mut Schedule, is_good: bool, busy: Duration) -> (Instant, Work) {
        let now = schedule.next_wake();
        let work = schedule.take(now);
        schedule.finish(&work, is_good, busy, now);
        (now, work)
    }

    fn after_the_first_scan(busy: Duration) -> (Schedule, Instant) {
        let mut schedule = Schedule::new(MINUTE, Instant::now());
        let (now, first) = step(&mut schedule, true, busy);
        assert_eq!((first.pass, first.examines_node), (Pass::Full, true));
        (schedule, now)
    }

    #[test]
    fn an_idle_node_gets_a_light_scan_each_interval_and_a_full_pass_each_hour() {
        let (mut schedule, start) = after_the_first_scan(SECOND);
        for minute in 1..=120 {
            let (now, work) = step(&mut schedule, true, Duration::ZERO);
            let pass = if minute % 60 == 0 { Pass::Full } else { Pass::Scan };
            assert_eq!((now - start, work.pass), (minute * MINUTE, pass));
            assert_eq!(work.examines_node, pass == Pass::Full);
        }
    }

    #[test]
    fn a_write_is_looked_at_alone_and_does_not_move_the_scan() {
        let (mut schedule, start) = after_the_first_scan(Duration::ZERO);
        let written = Change::Cgroup("/a".into());
        schedule.note(Change::Plan("b".into()), start);
        for _ in 0..2 {
            schedule.note(written.clone(), start + SECOND);
        }
        let (now, work) = step(&mut schedule, true, Duration::ZERO);
        assert_eq!(now, start + SECOND + AFTER_A_WRITE);
        assert_eq!(
            work,
            Work { changes: [written].into(), pass: Pass::Changes, examines_node: false }
        );
        let (now, work) = step(&mut schedule, true, Duration::ZERO);
        assert_eq!((now, work.changes), (start + MINUTE, [Change::Plan("b".into())].into()));
    }

    #[test]
    fn reloads_take_a_fifth_of_the_time_and_do_not_hold_up_a_write() {
        let (mut schedule, start) = after_the_first_scan(5 * SECOND);
        schedule.note(Change::Reload, start);
        schedule.note(Change::Cgroup("/a".into()), start);
        assert_eq!(step(&mut schedule, true, Duration::ZERO).0, start + 2 * SECOND);
        let (now, work) = step(&mut schedule, true, Duration::ZERO);
        assert_eq!((now, work.pass, work.examines_node), (start + 20 * SECOND, Pass::Files, true));
    }

    #[test]
    fn a_start_is_not_taken_early_by_a_scan_and_has_doctor_run_twice() {
        let (mut schedule, start) = after_the_first_scan(Duration::ZERO);
        schedule.note(Change::Task("a".into()), start + MINUTE - SECOND);
        let works = [(); 4].map(|()| step(&mut schedule, true, Duration::ZERO).1);
        let brief = works.map(|work| (work.pass, work.changes.len(), work.examines_node));
        let scan = |examines_node| (Pass::Scan, 0, examines_node);
        assert_eq!(brief, [scan(true), (Pass::Changes, 1, false), scan(true), scan(false)]);
    }

    #[test]
    fn starts_that_follow_each_other_share_their_looks() {
        let (mut schedule, start) = after_the_first_scan(Duration::ZERO);
        for number in 0..4 {
            schedule.note(Change::Task(number.to_string()), start + number * SECOND / 2);
        }
        let looks = [(); 2].map(|()| step(&mut schedule, true, Duration::ZERO));
        let brief = looks.map(|(now, work)| ((now - start).as_secs(), work.changes.len()));
        assert_eq!(brief, [(2, 1), (4, 3)]);
    }

    #[test]
    fn only_the_first_of_many_overflows_brings_a_pass_forward() {
        let (mut schedule, mut now) = after_the_first_scan(Duration::ZERO);
        for pause in [AFTER_A_RELOAD, MINUTE] {
            schedule.note(Change::Overflow, now);
            let (then, work) = step(&mut schedule, true, Duration::ZERO);
            assert_eq!((then - now, work.pass), (pause, Pass::Files));
            now = then;
        }
    }

    #[test]
    fn a_bad_scan_is_repeated_ever_later_until_the_interval() {
        let (mut schedule, _) = after_the_first_scan(Duration::ZERO);
        let times: Vec<_> = (0..8).map(|_| step(&mut schedule, false, Duration::ZERO).0).collect();
        let pauses: Vec<_> = times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()).collect();
        assert_eq!(pauses, [2, 4, 8, 16, 32, 60, 60]);
    }
}
