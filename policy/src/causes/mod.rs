//! The answers of `cgward why`. Each cause is a pure function from evidence to a finding.
//!
//! - Why it died: [`oom`] and [`exits`], from a pod's [`runs`] and the node's [`logs`].
//! - Why it is slow, or what it is refused: [`of_running`], from two readings of its cgroups.
//! - [`folding`] makes one cause of many occurrences.

pub mod exits;
pub mod folding;
mod io;
mod limits;
pub mod logs;
mod memory;
pub mod oom;
pub mod resize;
pub mod runs;
pub mod starvation;
pub mod throttling;

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::finding::{Finding, Status, Subject};
use crate::level::Level;
use crate::table::Role;
use crate::text::{Timestamp, timestamp};
use crate::usage::{Bound, Chain, Sample, UNKNOWN};

pub use self::limits::is_nearly_full;

pub const REFUSED: &str = "refused";
/// The causes that the history keeps.
pub const INCIDENTS: [&str; 12] = [
    crate::oom::OOM_KILLED,
    exits::EXITED,
    exits::EVICTED,
    throttling::ID,
    starvation::ID,
    memory::THRASHING,
    memory::STALLED,
    memory::SWAPPING,
    io::ID,
    limits::PIDS,
    limits::HUGE_PAGES,
    limits::FILES,
];
/// A container is slowed by memory or I/O if it waits for that this percentage of the time.
pub const NOTABLE_WAIT: u64 = 10;

const CPU_LIMIT: &str = "resources.limits.cpu";
const CPU_REQUEST: &str = "resources.requests.cpu";
const MEMORY_LIMIT: &str = "resources.limits.memory";
const MEMORY_REQUEST: &str = "resources.requests.memory";
const NOT_THE_KUBELETS: &str =
    "the kubelet sets no such limit there, so find what did, and remove it";
/// More than this many neighbours are counted, not named.
const MOST_NAMED: usize = 3;

/// The history stores this as it is, so a field may be added but not changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    #[serde(flatten)]
    pub finding: Finding,
    pub container_id: Option<String>,
    /// The file that is responsible, and its content.
    pub resource: Option<String>,
    pub value: Option<String>,
    /// The field of the Pod to change.
    pub field: Option<String>,
    /// Of the latest occurrence and of the first. `None` for what is going on, or has no date.
    pub time: Option<Timestamp>,
    pub first_time: Option<Timestamp>,
    /// How many kills, exits, refusals or episodes.
    pub count: Option<u64>,
    pub exit_code: Option<i32>,
    /// The share of the time that it cost.
    pub lost_percent: Option<u64>,
    /// It rests on a counter's total, so it may have been over for long.
    #[serde(skip)]
    pub is_past: bool,
}

impl From<Finding> for Cause {
    fn from(finding: Finding) -> Self {
        Self {
            finding,
            container_id: None,
            resource: None,
            value: None,
            field: None,
            time: None,
            first_time: None,
            count: None,
            exit_code: None,
            lost_percent: None,
            is_past: false,
        }
    }
}

impl Cause {
    /// Something that happened to the first cgroup of `chain`.
    fn in_cgroup(id: &str, status: Status, message: String, chain: &Chain<'_>) -> Self {
        let cgroup = Some(chain.own.path.clone());
        Finding { cgroup, ..Finding::new(id, status, message) }.into()
    }

    fn bound_by(self, bound: Bound<'_>) -> Self {
        self.bound_by_file(bound.by, &bound.limit.name, bound.limit.value.to_string())
    }

    fn bound_by_file(mut self, by: &Sample, file: &str, value: String) -> Self {
        (self.finding.level, self.finding.bound_by) = (Some(by.level), Some(by.path.clone()));
        Self { resource: Some(file.to_owned()), value: Some(value), ..self }
    }

    fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { finding: self.finding.with_remedy(remedy), ..self }
    }

    fn with_field(self, field: &str) -> Self {
        Self { field: Some(field.to_owned()), ..self }
    }

    /// For a limit that the Pod sets, if it is the container's or the pod's.
    fn advising_to_raise(self, field: &str, what: &str) -> Self {
        match self.finding.level {
            Some(Level::Container) => self.with_field(field).with_remedy(format!("raise the container's {what}, {field}")),
            Some(Level::Pod) => self.with_field(field).with_remedy(format!(
                "raise the pod's {what}, {field}; if the pod did not ask for this one, `cgward drift` shows that"
            )),
            _ => self.with_remedy(NOT_THE_KUBELETS),
        }
    }

    fn losing(self, percent: Option<u64>) -> Self {
        Self { lost_percent: percent, ..self }
    }

    #[must_use]
    pub fn of(self, id: Option<&str>, subject: &Subject) -> Self {
        let finding = self.finding.with_subject(subject.clone());
        Self { finding, container_id: id.map(str::to_owned), ..self }
    }

    #[must_use]
    pub fn occurred(self, count: u64, time: Option<SystemTime>) -> Self {
        let time = time.map(Timestamp);
        Self { count: Some(count), time, first_time: time, ..self }
    }

    /// Begins its message with how often it happened, and when.
    #[must_use]
    pub fn dated(mut self) -> Self {
        let [first, last] = [self.first_time, self.time].map(|it| Some(timestamp(it?.0)));
        let count = self.count.unwrap_or(1);
        let how_often = if count > 1 { format!("{}, ", times(count)) } else { String::new() };
        let when = match (first, last) {
            (Some(first), Some(last)) if first != last => format!("from {first} to {last}, "),
            (_, Some(last)) if count > 1 => format!("last at {last}, "),
            (_, Some(last)) => format!("at {last}, "),
            (Some(first), None) => format!("since {first}, "),
            (None, None) => String::new(),
        };
        self.finding.message.insert_str(0, &(how_often + &when));
        self
    }
}

/// What is known of a running container, besides its cgroups.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub age: Option<Duration>,
    /// Says who else is below a cgroup, as in "the containers a and b".
    pub sharers: &'a dyn Fn(&Sample) -> Option<String>,
    /// Observed only where [`starvation::is_suspect`].
    pub contention: Option<&'a starvation::Contention>,
}

impl Context<'_> {
    pub const NONE: Self = Self { age: None, sharers: &|_| None, contention: None };

    /// Whether so many lost microseconds matter beside the container's age. A slow start does not,
    /// once the container has run a hundred times as long.
    fn has_lost_much(&self, lost: u64) -> bool {
        let lost = Duration::from_micros(lost);
        lost >= Duration::from_secs(2) && self.age.is_none_or(|age| lost >= age / 100)
    }
}

/// What slows the first cgroup of `chain` down, and what it is refused.
pub fn of_running(chain: &Chain<'_>, context: Context<'_>) -> Vec<Cause> {
    let mut causes = throttling::causes(chain, context);
    causes.extend(starvation::cause(chain, context));
    causes.extend(memory::causes(chain, context));
    causes.extend(io::causes(chain));
    causes.extend(limits::causes(chain));
    causes
}

/// Names the causes that this kernel cannot show.
pub fn out_of_reach(chain: &Chain<'_>) -> Option<Cause> {
    let details = chain.own.latest.details();
    let why = match chain.own.latest.limit(Role::MemoryLimit) {
        _ if details.cpu_wait.is_some() => return None,
        Some(limit) if limit.name != "memory.max" => "cgroup v1 does not measure waiting",
        _ => "the kernel does not measure waiting here; boot it with psi=1",
    };
    let message = format!(
        "a wait for a CPU, and all but heavy thrashing or swapping, cannot be known: {why}"
    );
    Some(Finding::new(UNKNOWN, Status::Skip, message).into())
}

/// A counter above the pod counts other pods' troubles too, and from before this one began.
fn is_the_pods_own(sample: &Sample) -> bool {
    matches!(sample.level, Level::Container | Level::Pod)
}

/// Such as `once` or `3 times`.
pub fn times(count: u64) -> String {
    if count == 1 { "once".to_owned() } else { format!("{count} times") }
}

/// The first few names, and how many more there are.
pub fn listed(names: impl IntoIterator<Item = String>) -> String {
    let mut names: Vec<String> = names.into_iter().collect();
    if let Some(more @ 1..) = names.len().checked_sub(MOST_NAMED) {
        names.splice(MOST_NAMED.., [format!("and {more} more")]);
    }
    names.join(", ")
}

/// Each cause's status, id, binding cgroup and value.
#[cfg(test)]
fn brief(causes: impl IntoIterator<Item = Cause>) -> Vec<String> {
    let brief = |Cause { finding, value, .. }| {
        let (by, value) = (finding.bound_by.unwrap_or("-".into()), value.unwrap_or("-".into()));
        format!("{} {} {by} {value}", finding.status, finding.id)
    };
    causes.into_iter().map(brief).collect()
}
