//! Kubernetes Events: what each one says, and when it is published.
//!
//! The agent decides both. It hands each [`Series`] that is due to the publisher, a program without
//! privileges which makes the call and returns an [`Answer`].

mod budget;
pub mod lost_limits;
pub mod outbox;
pub mod wording;

use serde::{Deserialize, Serialize};

use crate::finding::Subject;
use crate::text::Timestamp;

/// The abstract Unix socket on which the agent waits for the publisher. Only the containers of
/// their pod share its network namespace. Each message is one line of JSON.
pub const SOCKET: &str = "\0cgward-events";
pub const RESTORED: &str = "LimitRestored";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodReference {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl PodReference {
    /// `None` for a container of no pod.
    pub fn new(subject: &Subject, uid: &str) -> Option<Self> {
        let (namespace, name) = (subject.namespace.clone()?, subject.pod.clone()?);
        Some(Self { namespace, name, uid: uid.to_owned() })
    }
}

/// Occurrences with the same topic become one Event.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Topic {
    /// `None` for the Node.
    pub pod: Option<PodReference>,
    pub container: Option<String>,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Occurrence {
    pub topic: Topic,
    pub message: String,
    /// Zero if it only says more of the last one, or that the last one goes on.
    pub count: u64,
    pub time: Timestamp,
}

/// The whole state of one Event, so that publishing it twice does no more than publishing it once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series {
    /// The end of the Event's name.
    pub id: String,
    pub first_time: Timestamp,
    /// With the count of all, and the message and the time of the latest.
    #[serde(flatten)]
    pub all: Occurrence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    Published,
    /// The API server will not take this Event, as in a namespace that is being deleted.
    Rejected,
    /// It is away or overloaded, so another Event would fare no better.
    Failed,
}
