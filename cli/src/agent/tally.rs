//! Counts the events in the node's record. The counts keep growing when old events are rotated out.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use cgward_host::record::Event;
use cgward_policy::config::Rule;
use cgward_policy::verdict::Outcome;

/// The number of events, by rule and action.
pub type Counts = BTreeMap<(String, String), u64>;

/// These start at zero, because Prometheus sees an increase only in a series that already exists.
const ALWAYS_SHOWN: [Outcome; 4] =
    [Outcome::Repaired, Outcome::Refused, Outcome::WouldRepair, Outcome::WouldRefuse];

pub struct Tally {
    counts: Counts,
    /// Hashes of the events in the last two reads of the record. One is not enough, because a read
    /// during a rotation misses a whole file.
    seen: [HashSet<u64>; 2],
}

impl Default for Tally {
    fn default() -> Self {
        let zero =
            |rule: Rule| ALWAYS_SHOWN.map(|action| ((rule.to_string(), action.to_string()), 0));
        Self { counts: Rule::ALL.into_iter().flat_map(zero).collect(), seen: Default::default() }
    }
}

impl Tally {
    pub fn add_new(&mut self, record: &[Event]) {
        let mut read = HashSet::new();
        for Event { time, container_id, note, .. } in record {
            let mut hasher = DefaultHasher::new();
            (time, container_id, &note.finding.id, note.action, &note.finding.message)
                .hash(&mut hasher);
            let key = hasher.finish();
            read.insert(key);
            if !self.seen.iter().any(|seen| seen.contains(&key)) {
                *self
                    .counts
                    .entry((note.finding.id.clone(), note.action.to_string()))
                    .or_default() += 1;
            }
        }
        self.seen.swap(0, 1);
        self.seen[0] = read;
    }

    pub fn counts(&self) -> &Counts {
        &self.counts
    }
}

#[cfg(test)]
mod tests {
    use cgward_policy::verdict::Note;

    use super::*;

    #[test]
    fn each_event_counts_once_however_the_record_rotates() {
        let event = |number: u8| Event::now(&number.to_string(), Note::unknown("verify", "m"));
        let events: Vec<Event> = (0..6).map(event).collect();
        let mut tally = Tally::default();
        // The fourth read happens during a rotation, and sees only the older file.
        for (reading, total) in [(0..2, 2), (0..2, 2), (0..4, 4), (0..2, 4), (2..5, 5), (4..6, 6)] {
            tally.add_new(&events[reading]);
            assert_eq!(tally.counts()[&("verify".into(), "unknown".into())], total);
        }
        assert_eq!(tally.counts()[&("driver".into(), "refused".into())], 0);
    }
}
