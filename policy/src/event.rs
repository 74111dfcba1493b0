//! One line of the node's record: what a rule did to a container, and when.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::verdict::Note;

pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub version: u32,
    /// Milliseconds since the epoch.
    pub time: u64,
    pub container_id: String,
    #[serde(flatten)]
    pub note: Note,
}

impl Event {
    pub fn new(time: SystemTime, container_id: &str, note: Note) -> Self {
        let time = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
        let container_id = container_id.to_owned();
        Self { version: FORMAT_VERSION, time: time as u64, container_id, note }
    }

    pub fn at(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(self.time))
    }
}
