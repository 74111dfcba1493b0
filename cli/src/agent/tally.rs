//! Counts the events in the node's record. The counts keep growing when old events are rotated out.

use std::collections::BTreeMap;

use cgward_host::record::NewEvents;
use cgward_policy::config::Rule;
use cgward_policy::event::Event;
use cgward_policy::verdict::Outcome;

/// The number of events, by rule and action.
pub type Counts = BTreeMap<(String, String), u64>;

/// These start at zero, because Prometheus sees an increase only in a series that already exists.
const ALWAYS_SHOWN: [Outcome; 4] =
    [Outcome::Repaired, Outcome::Refused, Outcome::WouldRepair, Outcome::WouldRefuse];

pub struct Tally {
    counts: Counts,
    reader: NewEvents,
}

impl Default for Tally {
    fn default() -> Self {
        let zero =
            |rule: Rule| ALWAYS_SHOWN.map(|action| ((rule.to_string(), action.to_string()), 0));
        Self {
            counts: Rule::ALL.into_iter().flat_map(zero).collect(),
            reader: NewEvents::default(),
        }
    }
}

impl Tally {
    /// Returns the refusals among them.
    pub fn add_new(&mut self, record: &[Event]) -> Vec<Event> {
        let new = self.reader.among(record);
        for Event { note, .. } in &new {
            *self.counts.entry((note.finding.id.clone(), note.action.to_string())).or_default() +=
                1;
        }
        new.into_iter().filter(|it| it.note.action == Outcome::Refused).cloned().collect()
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
        let event = |number: u8| {
            Event::new(
                std::time::SystemTime::now(),
                &number.to_string(),
                Note::unknown("verify", "m"),
            )
        };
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
