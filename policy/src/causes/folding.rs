//! Makes one cause of many occurrences, and puts the worst first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Cause;
use crate::finding::Subject;
use crate::level::Level;

/// What two occurrences in one pod must share to be one cause. The container's id is not part of
/// it, since each restart has another.
pub type Kind = (String, Option<String>, Option<Level>, Option<String>, Option<i32>);

impl Cause {
    pub fn kind(&self) -> Kind {
        let finding = &self.finding;
        let container = finding.subject.as_ref().and_then(|it| it.container.clone());
        (finding.id.clone(), container, finding.level, self.value.clone(), self.exit_code)
    }

    /// Whether it was seen during the sample. One that the history has too began at its `first_time`.
    pub fn is_going_on(&self) -> bool {
        self.time.is_none() && !self.is_past && (self.count.is_none() || self.first_time.is_some())
    }

    /// Adds a later occurrence, whose evidence replaces this one's.
    pub fn absorb(&mut self, later: Self) {
        let count = self.count.unwrap_or(0).saturating_add(later.count.unwrap_or(0));
        let first_time = self.first_time.into_iter().chain(later.first_time).min();
        let time = self.time.max(later.time).filter(|_| !later.is_going_on());
        // Totals say less than what was seen while it happened.
        if !later.is_past {
            *self = later;
        }
        (self.count, self.first_time, self.time) = ((count > 0).then_some(count), first_time, time);
    }
}

/// `causes` are the oldest first. With `across_pods`, they are taken to be of one workload.
pub fn fold(causes: impl IntoIterator<Item = Cause>, across_pods: bool) -> Vec<Cause> {
    let (mut folded, mut places) = (Vec::<Cause>::new(), BTreeMap::new());
    for cause in causes {
        // What slows a pod now is that pod's own matter.
        let is_apart = !across_pods || cause.count.is_none() || cause.lost_percent.is_some();
        let pod = cause.finding.subject.as_ref().filter(|_| is_apart);
        let pod = pod.map(|Subject { namespace, pod, .. }| (namespace.clone(), pod.clone()));
        let place =
            *places.entry((pod, cause.kind(), cause.finding.status)).or_insert(folded.len());
        match folded.get_mut(place) {
            Some(earlier) => earlier.absorb(cause),
            None => folded.push(cause),
        }
    }
    folded.sort_by_key(|it| Reverse((it.finding.status, it.lost_percent, it.count, it.time)));
    folded
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;
    use crate::finding::{Finding, Status};

    fn cause(id: &str, status: Status, pod: &str) -> Cause {
        let subject = Subject { pod: Some(pod.into()), ..Subject::default() };
        Cause::from(Finding::new(id, status, format!("{id} {pod}"))).of(None, &subject)
    }

    fn said(causes: Vec<Cause>, across_pods: bool) -> Vec<String> {
        fold(causes, across_pods).into_iter().map(|it| it.dated().finding.message).collect()
    }

    #[test]
    fn a_crash_loop_is_one_cause_with_its_latest_evidence() {
        let kill = |pod, count, at| {
            cause("kill", Status::Fail, pod)
                .occurred(count, Some(SystemTime::UNIX_EPOCH + Duration::from_secs(at)))
        };
        let kills = vec![kill("a", 2, 1), kill("a", 1, 2), kill("b", 1, 3)];
        assert_eq!(
            said(kills.clone(), false),
            [
                "3 times, from 1970-01-01T00:00:01Z to 1970-01-01T00:00:02Z, kill a",
                "at 1970-01-01T00:00:03Z, kill b"
            ]
        );
        assert_eq!(
            said(kills, true),
            ["4 times, from 1970-01-01T00:00:01Z to 1970-01-01T00:00:03Z, kill b"]
        );
    }

    #[test]
    fn a_failure_comes_first_and_then_what_costs_most() {
        let slow = |id, percent| cause(id, Status::Warn, "a").losing(Some(percent));
        let causes = vec![slow("little", 12), slow("much", 80), cause("kill", Status::Fail, "a")];
        assert_eq!(said(causes, false), ["kill a", "much a", "little a"]);
    }
}
