//! One pod's incidents, and the lines of its file.

use std::time::{Duration, SystemTime};

use cgward_policy::causes::Cause;
use cgward_policy::causes::runs::Told;
use cgward_policy::finding::Subject;
use cgward_policy::text::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{MAX_AGE, VERSION};

/// An occurrence this soon after the last of its kind belongs to the same episode. The kubelet
/// restarts a crashing container within five minutes.
const EPISODE_GAP: Duration = Duration::from_secs(15 * 60);
const MOST_INCIDENTS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodHistory {
    pub uid: String,
    pub subject: Subject,
    pub told: Told,
    /// The one that was noted last comes last.
    pub incidents: Vec<Incident>,
    /// How many lines were torn, or of a later version.
    pub unreadable: usize,
    /// Those of a later version, which are written back as they are.
    foreign: Vec<String>,
}

/// One episode.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    /// When the agent last added to it. The cause itself may have no date.
    pub noted: Timestamp,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Added {
    /// So many kills, exits or episodes.
    New(u64),
    /// It only says more of an episode, or that one goes on.
    Continued,
}

#[derive(Serialize, Deserialize)]
struct Line {
    version: u32,
    #[serde(flatten)]
    content: Content,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Pod { uid: String, subject: Subject, told: Told },
    Incident(Box<Incident>),
}

impl Incident {
    pub fn latest(&self) -> SystemTime {
        self.cause.time.unwrap_or(self.noted).0
    }
}

impl PodHistory {
    pub fn new(uid: &str, subject: &Subject) -> Self {
        Self { uid: uid.to_owned(), subject: subject.clone(), ..Self::default() }
    }

    /// A cause without a count is something that goes on, such as throttling.
    pub fn add(&mut self, mut cause: Cause, now: SystemTime) -> Added {
        let is_recent = |it: &Incident| now <= it.noted.0 + EPISODE_GAP;
        // More detail on a kill can include whose limit it was.
        let container = |it: &Cause| it.finding.subject.as_ref()?.container.clone();
        let is_same = |it: &Cause| match cause.count {
            Some(0) => {
                it.finding.id == cause.finding.id
                    && container(it).is_none_or(|name| Some(name) == container(&cause))
            }
            _ => it.kind() == cause.kind(),
        };
        let episode = self.incidents.iter().rposition(|it| is_recent(it) && is_same(&it.cause));
        let mut episode = episode.map(|place| self.incidents.remove(place).cause);
        let count = cause.count.unwrap_or(episode.is_none().into());
        cause.count = Some(count);
        match &mut episode {
            // Of several kills, it is not known which one the detail is of.
            Some(episode)
                if count == 0 && episode.count > Some(1) && episode.kind() != cause.kind() => {}
            Some(episode) => episode.absorb(cause),
            None => episode = (count > 0).then_some(cause),
        }
        self.incidents.extend(episode.map(|cause| Incident { noted: Timestamp(now), cause }));
        self.shorten();
        if count > 0 { Added::New(count) } else { Added::Continued }
    }

    /// Whether the incident that was noted last has the words of this cause.
    pub fn ends_with(&self, cause: &Cause) -> bool {
        self.incidents.last().is_some_and(|it| it.cause.finding == cause.finding)
    }

    /// The oldest episodes of one kind become one, so that no count is lost.
    fn shorten(&mut self) {
        while self.incidents.len() > MOST_INCIDENTS {
            let kinds: Vec<_> = self.incidents.iter().map(|it| it.cause.kind()).collect();
            let next_alike = |(first, kind)| {
                Some((first, kinds.iter().skip(first + 1).position(|it| it == kind)?))
            };
            let pair = kinds.iter().enumerate().find_map(next_alike);
            let mut older = self.incidents.remove(pair.map_or(0, |(first, _)| first)).cause;
            if let Some(later) = pair.and_then(|(first, gap)| self.incidents.get_mut(first + gap)) {
                older.absorb(later.cause.clone());
                later.cause = older;
            }
        }
    }

    pub fn expire(&mut self, now: SystemTime) {
        self.incidents.retain(|incident| now < incident.latest() + MAX_AGE);
    }

    /// A line that cannot be read costs only itself.
    pub fn parse(bytes: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let mut history = Self::default();
        for line in String::from_utf8_lossy(bytes).lines().filter(|line| !line.is_empty()) {
            match serde_json::from_str(line) {
                Ok(Line { version: VERSION, content: Content::Pod { uid, subject, told } }) => {
                    (history.uid, history.subject, history.told) = (uid, subject, told);
                }
                Ok(Line { version: VERSION, content: Content::Incident(incident) }) => {
                    history.incidents.push(*incident);
                }
                _ => {
                    let is_foreign =
                        serde_json::from_str(line).is_ok_and(|it: Versioned| it.version > VERSION);
                    history.foreign.extend(is_foreign.then(|| line.to_owned()));
                    history.unreadable += 1;
                }
            }
        }
        if history.uid.is_empty() {
            let named = history.incidents.iter().find_map(|it| it.cause.finding.subject.clone());
            history.subject = Subject { container: None, ..named.unwrap_or_default() };
        }
        history
    }

    pub(crate) fn text(&self) -> serde_json::Result<String> {
        let (uid, subject, told) = (self.uid.clone(), self.subject.clone(), self.told.clone());
        let incidents = self.incidents.iter().map(|it| Content::Incident(Box::new(it.clone())));
        let contents = [Content::Pod { uid, subject, told }].into_iter().chain(incidents);
        let lines =
            contents.map(|content| serde_json::to_string(&Line { version: VERSION, content }));
        lines.chain(self.foreign.iter().cloned().map(Ok)).map(|line| Ok(line? + "\n")).collect()
    }
}
