//! Which stops are under way, according to containerd's log. Nothing here does I/O.
//!
//! CRI does not show that a container is being stopped, but containerd logs the start and the end of
//! each such call, at its default level.

use std::mem;
use std::time::{Duration, SystemTime};

use cgward_policy::causes::logs::{grace_in, id_after, time_of, values};

/// All that is read of a line comes well before this.
const MAX_LINE_BYTES: usize = 16 << 10;
/// A kubelet cancels a stop two minutes after its grace period. One that seems to last longer has
/// only lost its last line.
const OVERTIME: Duration = Duration::from_secs(150);
/// A stop of an id that starts so is our own, and stops nothing.
pub(super) const MARKER: &str = "cgward-marker-";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Stop {
    /// Of a container or a sandbox, as the caller gave it.
    pub id: String,
    pub grace: Duration,
    began: SystemTime,
}

/// Why a stop may be under way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// The one whose grace period ends last.
    Stop(Stop),
    /// The log has been rotated, and a stop may have begun before its first line.
    ShortLog,
}

#[derive(Debug, Default)]
pub(super) struct Stops {
    line: Vec<u8>,
    first_time: Option<SystemTime>,
    has_containerds_start: bool,
    unended: Vec<Stop>,
    last_marker: Option<String>,
}

impl Stops {
    /// Takes the next bytes of the log.
    pub fn push(&mut self, bytes: &[u8], now: SystemTime) {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(part.iter().take(MAX_LINE_BYTES - self.line.len()));
            if part.ends_with(b"\n") {
                let line = mem::take(&mut self.line);
                self.take_line(&String::from_utf8_lossy(&line), now);
            }
        }
    }

    pub fn has_marker(&self, id: &str) -> bool {
        self.last_marker.as_deref() == Some(id)
    }

    /// No stop is expected to have a longer grace period than `longest_grace`.
    pub fn obstacle(&self, longest_grace: Duration, now: SystemTime) -> Option<Obstacle> {
        let age = |time| now.duration_since(time).unwrap_or_default();
        let left = |stop: &Stop| stop.grace.saturating_add(OVERTIME).checked_sub(age(stop.began));
        let last = self.unended.iter().filter_map(|stop| Some((left(stop)?, stop)));
        if let Some((_, stop)) = last.max_by_key(|(left, _)| *left) {
            return Some(Obstacle::Stop(stop.clone()));
        }
        let is_complete = self.has_containerds_start
            || self.first_time.is_some_and(|first| age(first) >= longest_grace);
        (!is_complete).then_some(Obstacle::ShortLog)
    }

    fn take_line(&mut self, line: &str, now: SystemTime) {
        if self.first_time.is_none() {
            self.first_time = time_of(line);
        }
        if values(line, "msg").any(|message| message.starts_with("starting containerd")) {
            // The stops of an earlier containerd have ended with it.
            self.unended.clear();
            self.has_containerds_start = true;
        }
        let Some((id, outcome)) = values(line, "msg").find_map(stop_in) else { return };
        if outcome.starts_with(" returns") || outcome.starts_with(" failed") {
            // Of two stops of one container, the shorter is taken to have ended first.
            let same = self.unended.iter().enumerate().filter(|(_, stop)| stop.id == id);
            if let Some((index, _)) = same.min_by_key(|(_, stop)| stop.grace) {
                self.unended.remove(index);
            }
        } else if id.starts_with(MARKER) {
            self.last_marker = Some(id.to_owned());
        } else {
            let grace = grace_in(outcome).unwrap_or_default();
            let began = time_of(line).unwrap_or(now);
            self.unended.push(Stop { id: id.to_owned(), grace, began });
        }
    }
}

/// The id in a message about a stop, and what follows it.
fn stop_in(message: &str) -> Option<(&str, &str)> {
    ["StopContainer for ", "StopPodSandbox for "].iter().find_map(|call| id_after(call, message))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const TIME: &str = "1970-01-01T01:00:00.000000000+01:00";
    const START: &str = "starting containerd";
    const LONG: &str = r#"StopContainer for "a1" with timeout 100 (s)"#;
    const ENDED: &str = r#"StopContainer for "a1" returns successfully"#;

    fn text(message: &str) -> String {
        format!("time={TIME:?} level=info msg={message:?}")
    }

    fn read(lines: impl IntoIterator<Item = String>) -> Stops {
        let log: String = lines.into_iter().map(|line| line + "\n").collect();
        let mut stops = Stops::default();
        log.as_bytes().chunks(7).for_each(|part| stops.push(part, at(86_400)));
        stops
    }

    fn at(second: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(second)
    }

    fn obstacle(messages: &[&str], second: u64) -> Option<Obstacle> {
        read(messages.iter().copied().map(text)).obstacle(Duration::from_secs(600), at(second))
    }

    fn stop(id: &str, grace: u64) -> Option<Obstacle> {
        Some(Obstacle::Stop(Stop {
            id: id.into(),
            grace: Duration::from_secs(grace),
            began: at(0),
        }))
    }

    #[test]
    fn a_stop_is_read_as_text_as_json_and_inside_a_supervisors_line() {
        let forms: [fn(&str) -> String; 3] = [
            text,
            |message| json!({"level": "info", "msg": message, "time": TIME}).to_string(),
            |message| format!("time=\"1970-01-01 00:00:00\" level=info msg={:?}", text(message)),
        ];
        for form in forms {
            let after = |messages: &[&str]| {
                read(messages.iter().copied().map(form)).obstacle(Duration::MAX, at(1))
            };
            assert_eq!(after(&[START, LONG]), stop("a1", 100), "{}", form(LONG));
            assert_eq!(after(&[START, LONG, ENDED]), None, "{}", form(ENDED));
        }
    }

    #[test]
    fn each_stop_needs_its_own_end() {
        let short = r#"StopContainer for "a1" with timeout 2 (s)"#;
        let failed = r#"StopContainer for "a1" failed"#;
        let other = r#"StopContainer for "b2" returns successfully"#;
        assert_eq!(obstacle(&[START, ENDED, LONG, other], 1), stop("a1", 100));
        assert_eq!(obstacle(&[START, LONG, short, failed], 1), stop("a1", 100));
        assert_eq!(obstacle(&[START, LONG, short, failed, ENDED], 1), None);
        let pod = [START, r#"StopPodSandbox for "c3""#, r#"StopPodSandbox for "c3" failed"#];
        assert_eq!((obstacle(&pod[..2], 1), obstacle(&pod, 1)), (stop("c3", 0), None));
    }

    #[test]
    fn a_stop_without_an_end_lasts_until_its_caller_or_containerd_has_gone() {
        assert_eq!(obstacle(&[START, LONG], 250), stop("a1", 100));
        assert_eq!(obstacle(&[START, LONG], 251), None);
        assert_eq!(obstacle(&[START, LONG, START], 1), None);
        let endless = format!(r#"StopContainer for "a1" with timeout {} (s)"#, u64::MAX);
        assert_eq!(obstacle(&[START, &endless], 1 << 30), stop("a1", u64::MAX));
    }

    #[test]
    fn a_rotated_log_proves_nothing_until_it_is_as_old_as_the_longest_grace_period() {
        assert_eq!(obstacle(&[], 9999), Some(Obstacle::ShortLog));
        assert_eq!(obstacle(&["loading"], 599), Some(Obstacle::ShortLog));
        assert_eq!(obstacle(&["loading"], 600), None);
    }

    #[test]
    fn only_the_line_that_starts_a_stop_shows_the_marker() {
        let id = format!("{MARKER}1");
        // This one is logged even at a level that leaves out the start of each stop.
        assert!(!read([text(&format!("StopContainer for {id:?} failed"))]).has_marker(&id));
        let start = format!("StopContainer for {id:?} with timeout 0 (s)");
        let stops = read([text(START), "é".repeat(MAX_LINE_BYTES), text(&start)]);
        assert!(stops.has_marker(&id) && !stops.has_marker(&format!("{MARKER}2")));
        assert_eq!(stops.obstacle(Duration::MAX, at(1)), None);
    }
}
