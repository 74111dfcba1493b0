//! The answers of `cgward why`: which limit did what to a container.

pub mod limits;
pub mod oom;

use crate::finding::{Finding, Status, Subject};
use serde::Serialize;

use crate::usage::{Bound, Chain};

#[derive(Clone, Debug, Serialize)]
pub struct Cause {
    #[serde(flatten)]
    pub finding: Finding,
    pub container_id: Option<String>,
    /// The file that is responsible, and its content.
    pub resource: Option<String>,
    pub value: Option<String>,
    /// Of the latest occurrence, for what is known from a log.
    pub time: Option<String>,
}

impl From<Finding> for Cause {
    fn from(finding: Finding) -> Self {
        Self { finding, container_id: None, resource: None, value: None, time: None }
    }
}

impl Cause {
    /// Something that `bound` did to the first cgroup of `chain`.
    pub fn new(
        id: &str,
        status: Status,
        message: String,
        chain: &Chain<'_>,
        bound: Bound<'_>,
    ) -> Self {
        let finding = Finding {
            level: Some(bound.by.level),
            cgroup: Some(chain.own.path.clone()),
            bound_by: Some(bound.by.path.clone()),
            ..Finding::new(id, status, message)
        };
        let (resource, value) = (bound.limit.name.clone(), bound.limit.value.to_string());
        Self { resource: Some(resource), value: Some(value), ..finding.into() }
    }

    #[must_use]
    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { finding: self.finding.with_remedy(remedy), ..self }
    }

    #[must_use]
    pub fn of(self, id: Option<&str>, subject: &Subject) -> Self {
        let finding = self.finding.with_subject(subject.clone());
        Self { finding, container_id: id.map(str::to_owned), ..self }
    }
}

/// Such as `once` or `3 times`.
pub fn times(count: u64) -> String {
    if count == 1 { "once".to_owned() } else { format!("{count} times") }
}

/// For each key, the last item that has it and how many do.
pub fn latest_of_each<'a, T, K: PartialEq>(
    items: impl Iterator<Item = &'a T>,
    key: impl Fn(&'a T) -> K,
) -> Vec<(&'a T, u64)> {
    let mut latest: Vec<(&T, u64)> = Vec::new();
    for item in items {
        match latest.iter_mut().find(|(earlier, _)| key(earlier) == key(item)) {
            Some(entry) => *entry = (item, entry.1 + 1),
            None => latest.push((item, 1)),
        }
    }
    latest
}
