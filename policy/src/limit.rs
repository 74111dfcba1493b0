//! A value that one cgroup file must hold.

use std::collections::BTreeMap;

use oci_spec::runtime::LinuxResources;

use crate::CgroupVersion::{V1, V2};
use crate::asked::{self, Asked};
use crate::bandwidth::Bandwidth;
use crate::node::{Ancestry, Node};
use crate::table::{self, File, Kind, Reload, Role, Sent, V1_PERIOD, V1_QUOTA};
use crate::value::{Format, MAX, Value, bytes};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    pub name: String,
    pub value: Value,
    pub file: &'static File,
    pub kind: Kind,
    pub role: Role,
    /// What the file counts in: a page, a huge page, or one.
    granule: u64,
    /// The weight that the other formula makes of the same shares.
    other_weight: Option<u64>,
}

/// The files that a set of resources asks for, and their values.
pub fn limits(resources: &LinuxResources, node: &Node, ancestry: &Ancestry) -> Vec<Limit> {
    let version = node.cgroup;
    let asked = Asked {
        resources,
        version,
        bfq: ancestry.lacking.contains(table::io_scheduler_file(version)) == (version == V1),
    };
    let mut limits = Vec::new();
    for (file, resource) in table::files(version) {
        let values = match resource.oci.and_then(|fields| (fields.read)(&asked)) {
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
    if let Some(weight) = limits.iter_mut().find(|limit| limit.role == Role::CpuWeight)
        && version == V2
    {
        weight.other_weight = asked::raw_shares(resources).map(asked::curved_weight);
    }
    let unified: BTreeMap<_, _> =
        resources.unified().iter().flatten().filter(|_| version == V2).collect();
    let parsed: Vec<Limit> =
        unified.iter().filter_map(|(name, text)| Limit::parse(name, text, node)).collect();
    // The runtime writes these keys last. If one cannot be read, what its file will hold is unknown.
    limits.retain(|limit| {
        unified.get(&limit.name).is_none_or(|text| limit.file.format.parse(text).is_some())
    });
    overlay(&mut limits, parsed);
    drop_idle_weight(&mut limits);
    limits
}

/// An idle group has no weight: the kernel refuses to set one.
pub(crate) fn drop_idle_weight(limits: &mut Vec<Limit>) {
    if number(limits, Role::CpuIdle) == Some(1) {
        limits.retain(|limit| limit.role != Role::CpuWeight);
    }
}

/// Adds later limits, each taking the place of an earlier one on the same file.
pub fn overlay(limits: &mut Vec<Limit>, later: impl IntoIterator<Item = Limit>) {
    // A spec can name thousands of huge page sizes, so a search for each would take too long.
    let mut positions: BTreeMap<String, usize> =
        limits.iter().enumerate().map(|(position, limit)| (limit.name.clone(), position)).collect();
    for limit in later {
        let position = *positions.entry(limit.name.clone()).or_insert(limits.len());
        match limits.get_mut(position) {
            Some(earlier) => {
                *earlier = Limit { value: earlier.value.overwritten(limit.value), ..limit }
            }
            None => limits.push(limit),
        }
    }
}

/// Those of `limits` that `earlier` does not have, or has with another value.
pub fn changed_since<'a>(limits: &'a [Limit], earlier: &[Limit]) -> Vec<&'a Limit> {
    let earlier: BTreeMap<&str, &Limit> =
        earlier.iter().map(|limit| (limit.name.as_str(), limit)).collect();
    limits.iter().filter(|limit| earlier.get(limit.name.as_str()) != Some(limit)).collect()
}

/// A placeholder for each file that systemd writes, or that the kernel checks such a write against.
pub fn affected_by_systemd(node: &Node) -> Vec<Limit> {
    let affected = table::files(node.cgroup).filter(|(file, resource)| {
        file.reload != Reload::Untouched
            || matches!(resource.role, Role::SwapLimit | Role::CpuBurst | Role::CpuIdle)
    });
    affected.filter_map(|(file, _)| Limit::new(file.name, Value::Number(0), node)).collect()
}

pub fn find<'a>(limits: &'a [Limit], name: &str) -> Option<&'a Limit> {
    limits.iter().find(|limit| limit.name == name)
}

pub fn number(limits: &[Limit], role: Role) -> Option<u64> {
    limits.iter().find(|limit| limit.role == role)?.value.number()
}

pub fn bandwidth(limits: &[Limit]) -> Option<Bandwidth> {
    limits.iter().find_map(|limit| limit.value.bandwidth())
}

/// A huge page size as specs and file names spell it, such as `2MB`.
pub(crate) fn huge_page_bytes(size: &str) -> Option<u64> {
    bytes(size.strip_suffix('B')?)
}

/// The controller that a file belongs to.
pub fn controller_of(name: &str) -> &str {
    name.split_once('.').map_or(name, |(controller, _)| controller)
}

impl Limit {
    /// `None` for a file that the table does not have.
    pub fn new(name: &str, value: Value, node: &Node) -> Option<Self> {
        let (file, resource) = table::files(node.cgroup).find(|(file, _)| file.is_named(name))?;
        let granule = match file.wildcard(name) {
            Some(size) => huge_page_bytes(size)?,
            None if file.format == Format::Bytes => node.page_size,
            None => 1,
        };
        let limit = Self {
            name: name.to_owned(),
            value: Value::Number(0),
            file,
            kind: resource.kind,
            role: resource.role,
            granule,
            other_weight: None,
        };
        Some(limit.with(value))
    }

    pub fn parse(name: &str, text: &str, node: &Node) -> Option<Self> {
        let limit = Self::new(name, Value::Number(0), node)?;
        Some(limit.with(limit.file.format.parse(text)?))
    }

    /// The limit on huge pages of a size such as `2MB`.
    pub fn of_huge_pages(size: &str, bytes: u64, node: &Node) -> Option<Self> {
        let (file, _) = table::files(node.cgroup).find(|(file, _)| file.name.contains('*'))?;
        Self::new(&file.name.replace('*', size), Value::Number(bytes), node)
    }

    /// The same file, holding exactly this value.
    #[must_use]
    pub fn with(&self, value: Value) -> Self {
        Self { name: self.name.clone(), value: self.as_stored(value), other_weight: None, ..*self }
    }

    /// The same limit in the file's twin, if it has one.
    pub fn twin(&self) -> Option<Self> {
        let name = self.file.twin?.replace('*', self.file.wildcard(&self.name)?);
        Some(Self { name, ..self.clone() })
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

    /// Whether it is the CPU pair, or the burst that goes with it.
    pub fn is_cpu_bandwidth(&self) -> bool {
        self.file.format == Format::Bandwidth || self.role == Role::CpuBurst
    }

    pub fn is_memory_or_swap(&self) -> bool {
        matches!(self.role, Role::MemoryLimit | Role::SwapLimit)
    }

    pub fn is_upper_limit(&self) -> bool {
        self.kind == Kind::HardLimit || self.role == Role::SwapLimit
    }

    /// Whether runtimes write this value to a file that systemd manages without setting a property.
    pub fn is_unsent(&self) -> bool {
        match self.file.reload {
            Reload::Reset { .. } | Reload::Property { sent: Sent::Never, .. } => true,
            Reload::Property { sent: Sent::ByRuncUnlessZero, .. } => self.value == Value::Number(0),
            Reload::Untouched | Reload::Property { .. } => false,
        }
    }

    pub fn controller(&self) -> &str {
        controller_of(&self.name)
    }

    /// Whether a file that holds `found` gives what this limit asks. A CPU share may be up to one
    /// percent more, since systemd and runtimes round it up, but never less.
    pub fn is_met_by(&self, found: &Value) -> bool {
        let pairs = self.value.bandwidth().zip(found.bandwidth());
        self.is_met_exactly_by(found)
            || pairs.is_some_and(|(wanted, found)| found.exceeds(wanted) && wanted.is_near(found))
    }

    /// Whether `found` is this very limit, as the kernel or a runtime may express it.
    pub fn is_met_exactly_by(&self, found: &Value) -> bool {
        match (&self.value, found) {
            (Value::Bandwidth(wanted), Value::Bandwidth(found)) => {
                // The kernel may stretch a short period, and rounds the quota when it does.
                wanted.over(found.period).quota.abs_diff(found.quota)
                    <= u64::from(wanted.period != found.period)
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

    /// Whether it asks for nothing, and so needs neither a controller nor a file.
    pub fn asks_nothing(&self) -> bool {
        self.is_unlimited() || (self.value == Value::Number(0) && self.kind == Kind::Optional)
    }

    pub fn is_unlimited(&self) -> bool {
        match &self.value {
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
                    (V1_QUOTA.to_owned(), self.text_of(pair.quota)),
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
                let detour = [(V1_QUOTA, self.text_of(MAX)), (V1_PERIOD, pair.period.to_string())];
                detour
                    .into_iter()
                    .filter(|_| period_moves)
                    .chain([(V1_QUOTA, self.text_of(pair.quota))])
                    .collect()
            }
            Value::Entries(entries) => entries
                .iter()
                .map(|(key, amount)| (name, self.file.format.entry_line(key, *amount)))
                .collect(),
            Value::Number(amount) => vec![(name, self.text_of(*amount))],
            value => vec![(name, value.to_string())],
        }
    }

    fn text_of(&self, amount: u64) -> String {
        if amount == MAX { self.file.unlimited.to_owned() } else { amount.to_string() }
    }
}
