//! A value that one cgroup file must hold.

use std::collections::BTreeMap;

use oci_spec::runtime::LinuxResources;

use crate::CgroupVersion::{self, V1, V2};
use crate::asked::{self, Asked};
use crate::bandwidth::Bandwidth;
use crate::node::{Ancestry, Node};
use crate::table::{self, File, Kind, RESOURCES, V1_PERIOD, V1_QUOTA};
use crate::value::{Format, MAX, Value, bytes};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    pub name: String,
    pub value: Value,
    pub file: &'static File,
    pub kind: Kind,
    /// What the file counts in: a page, a huge page, or one.
    granule: u64,
    /// The weight that the other formula makes of the same shares.
    other_weight: Option<u64>,
}

/// The files whose presence decides where `blockIO.weight` goes.
pub fn weight_file(version: CgroupVersion) -> &'static str {
    if version == V1 { "blkio.weight" } else { "io.bfq.weight" }
}

/// The files that a set of resources asks for, and their values.
pub fn limits(resources: &LinuxResources, node: &Node, ancestry: &Ancestry) -> Vec<Limit> {
    let version = node.cgroup;
    let asked = Asked {
        resources,
        version,
        bfq: ancestry.lacking.contains(weight_file(version)) == (version == V1),
    };
    let mut limits = Vec::new();
    for resource in RESOURCES {
        let (Some(file), Some((_, read))) = (resource.file(version), resource.oci) else {
            continue;
        };
        let values = match read(&asked) {
            Some(Value::Entries(sizes)) if file.name.contains('*') => sizes
                .into_iter()
                .map(|(size, amount)| (file.name.replace('*', &size), Value::Number(amount)))
                .collect(),
            value => Vec::from_iter(value.map(|value| (file.name.to_owned(), value))),
        };
        overlay(
            &mut limits,
            values.into_iter().filter_map(|(name, value)| Limit::new(&name, value, node)),
        );
    }
    if let Some(weight) = limits.iter_mut().find(|limit| limit.name == "cpu.weight") {
        weight.other_weight = asked::raw_shares(resources).map(asked::curved_weight);
    }
    let unified: BTreeMap<_, _> =
        resources.unified().iter().flatten().filter(|_| version == V2).collect();
    for (name, text) in unified {
        match Limit::parse(name, text, node) {
            Some(limit) => overlay(&mut limits, [limit]),
            // The runtime writes this last, and we cannot tell what the kernel makes of it.
            None => limits.retain(|limit| limit.name != *name),
        }
    }
    drop_idle_weight(&mut limits);
    limits
}

/// An idle group has no weight: the kernel refuses to set one.
pub(crate) fn drop_idle_weight(limits: &mut Vec<Limit>) {
    if number(limits, "cpu.idle") == Some(1) {
        limits.retain(|limit| !matches!(limit.file.name, "cpu.weight" | "cpu.shares"));
    }
}

/// Adds later limits, each taking the place of an earlier one on the same file.
pub fn overlay(limits: &mut Vec<Limit>, later: impl IntoIterator<Item = Limit>) {
    for limit in later {
        match limits.iter_mut().find(|earlier| earlier.name == limit.name) {
            Some(earlier) => {
                *earlier = Limit { value: earlier.value.overwritten(limit.value), ..limit }
            }
            None => limits.push(limit),
        }
    }
}

pub fn find<'a>(limits: &'a [Limit], name: &str) -> Option<&'a Limit> {
    limits.iter().find(|limit| limit.name == name)
}

pub fn number(limits: &[Limit], name: &str) -> Option<u64> {
    find(limits, name)?.value.number()
}

pub fn bandwidth(limits: &[Limit]) -> Option<Bandwidth> {
    limits.iter().find_map(|limit| limit.value.bandwidth())
}

/// The controller that a file belongs to.
pub fn controller_of(name: &str) -> &str {
    name.split_once('.').map_or(name, |(controller, _)| controller)
}

impl Limit {
    /// `None` for a file that the table does not have.
    pub fn new(name: &str, value: Value, node: &Node) -> Option<Self> {
        let (file, kind) = table::files(node.cgroup).find(|(file, _)| file.is_named(name))?;
        let granule = match file.wildcard(name) {
            Some(size) => bytes(size.strip_suffix('B')?)?,
            None if file.format == Format::Bytes => node.page_size,
            None => 1,
        };
        let limit = Self {
            name: name.to_owned(),
            value: Value::Number(0),
            file,
            kind,
            granule,
            other_weight: None,
        };
        Some(limit.with(value))
    }

    pub fn parse(name: &str, text: &str, node: &Node) -> Option<Self> {
        let limit = Self::new(name, Value::Number(0), node)?;
        Some(limit.with(limit.file.format.parse(text)?))
    }

    /// The same file, holding exactly this value.
    #[must_use]
    pub fn with(&self, value: Value) -> Self {
        Self { name: self.name.clone(), value: self.as_stored(value), other_weight: None, ..*self }
    }

    /// What the file shows once `value` is written to it.
    pub fn as_stored(&self, value: Value) -> Value {
        if self.file.format == Format::Bytes { value.rounded_to(self.granule) } else { value }
    }

    /// The limit that takes the file back to `before`, removing the entries that this one adds.
    #[must_use]
    pub fn undone(&self, before: Value) -> Self {
        match &self.value {
            Value::Entries(added) => self.with(
                Value::Entries(added.keys().map(|key| (key.clone(), MAX)).collect())
                    .overwritten(before),
            ),
            _ => self.with(before),
        }
    }

    pub fn is_burst(&self) -> bool {
        self.name.contains("burst")
    }

    pub fn controller(&self) -> &str {
        controller_of(&self.name)
    }

    /// Whether `found` is an honest rendering of this limit. With `rounded`, a CPU share may be
    /// off by the percent that systemd and runtimes round to.
    pub fn is_met_by(&self, found: &Value, rounded: bool) -> bool {
        match (&self.value, found) {
            (Value::Bandwidth(wanted), Value::Bandwidth(found)) => {
                // The kernel may stretch a short period, and rounds the quota when it does.
                wanted.over(found.period).quota.abs_diff(found.quota)
                    <= u64::from(wanted.period != found.period)
                    || (rounded && wanted.is_near(*found))
            }
            // Floating point may land the curve on either side of a whole number.
            (_, Value::Number(found))
                if self.other_weight.is_some_and(|weight| weight.abs_diff(*found) <= 1) =>
            {
                true
            }
            (wanted, found) => found.includes(wanted),
        }
    }

    /// Whether asking this changes nothing where the controller is missing.
    pub fn is_vacuous(&self) -> bool {
        match &self.value {
            Value::Number(0) => self.kind == Kind::Optional,
            Value::Number(amount) => *amount == MAX,
            Value::Bandwidth(pair) => !pair.is_limited(),
            _ => false,
        }
    }

    /// The file names and contents that `value` stands for: two for a CPU pair on v1.
    pub fn contents(&self, value: &Value) -> Vec<(String, String)> {
        match value {
            Value::Bandwidth(pair) if self.name == V1_QUOTA => {
                vec![
                    (V1_QUOTA.to_owned(), v1_text(pair.quota)),
                    (V1_PERIOD.to_owned(), pair.period.to_string()),
                ]
            }
            _ => vec![(self.name.clone(), value.to_string())],
        }
    }

    /// The writes, in order, that take the file from `current` to this limit. The v1 kernel checks
    /// each write of a CPU pair against the ancestors, so the quota is lifted while the period moves.
    pub fn writes(&self, current: Option<&Value>) -> Vec<(&str, String)> {
        let name = self.name.as_str();
        match &self.value {
            Value::Bandwidth(pair) if name == V1_QUOTA => {
                let period_moves =
                    current.and_then(Value::bandwidth).is_none_or(|old| old.period != pair.period);
                let detour = [(V1_QUOTA, v1_text(MAX)), (V1_PERIOD, pair.period.to_string())];
                detour
                    .into_iter()
                    .filter(|_| period_moves)
                    .chain([(V1_QUOTA, v1_text(pair.quota))])
                    .collect()
            }
            Value::Entries(entries) => entries
                .iter()
                .map(|(key, amount)| (name, self.file.format.entry_line(key, *amount)))
                .collect(),
            Value::Number(amount) if name.ends_with("_in_bytes") || name.ends_with("_us") => {
                vec![(name, v1_text(*amount))]
            }
            value => vec![(name, value.to_string())],
        }
    }
}

fn v1_text(amount: u64) -> String {
    if amount == MAX { "-1".to_owned() } else { amount.to_string() }
}
