//! A unit's resource settings, and what systemd writes to each cgroup file from them.

use std::collections::BTreeMap;

use crate::CgroupVersion::V1;
use crate::bandwidth::{Bandwidth, PERIOD_SINCE};
use crate::cpu_list::CpuList;
use crate::limit::Limit;
use crate::node::Node;
use crate::table::{Reload, Role, TASKS_PROPERTY, ZSWAP_WRITEBACK};
use crate::value::{DEFAULT_ENTRY, Format, MAX, Value};

pub const QUOTA_PERIOD: &str = "CPUQuotaPeriodUSec";
const LARGEST_BFQ_WEIGHT: u64 = 1000;

/// A property's value. As on the bus, a number of `u64::MAX` is unlimited or unset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setting {
    Number(u64),
    Cpus(CpuList),
    /// Relative to something that only systemd knows, such as a percentage of memory.
    Relative,
}

pub type Property = (&'static str, Setting);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unit {
    pub settings: BTreeMap<&'static str, Setting>,
    /// For each property that an administrator's drop-in decides, that file.
    pub drop_ins: BTreeMap<&'static str, String>,
    pub device_policy: String,
    /// Each `DeviceAllow=`: a node or a group, and its access letters.
    pub device_allow: Vec<(String, String)>,
    /// Each controller in `DisableControllers=`, with the file that names it.
    pub disabled: Vec<(String, String)>,
}

/// The manager's settings for a unit whose own files do not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Defaults {
    /// `None` if it is unknown.
    pub tasks_max: Option<u64>,
    pub disables_zswap_writeback: bool,
}

/// What systemd writes to a file when it realizes the unit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rewrite {
    Nothing,
    To(Value),
    Unknown,
}

impl Unit {
    pub fn rewrite(&self, limit: &Limit, node: &Node) -> Rewrite {
        let value = match limit.file.reload {
            Reload::Reset { since, .. } | Reload::Property { since, .. }
                if !node.systemd.at_least(since) =>
            {
                None
            }
            Reload::Untouched => None,
            Reload::Reset { to, unless, .. } => {
                Some(Value::Number(self.number(unless).unwrap_or(to)))
            }
            Reload::Property { name, default, .. } => {
                match self.settings.get(self.deciding(name)) {
                    Some(Setting::Relative) => return Rewrite::Unknown,
                    // The manager's default applies, which the unit's files do not show.
                    None if name == TASKS_PROPERTY => return Rewrite::Unknown,
                    Some(Setting::Cpus(list)) => Some(Value::Cpus(list.clone())),
                    _ => self.convert(limit, self.amount(name).unwrap_or(default), node),
                }
            }
        };
        value.map_or(Rewrite::Nothing, |value| Rewrite::To(limit.as_stored(value)))
    }

    /// Whether the file still holds this limit after systemd has rewritten it.
    pub fn keeps(&self, limit: &Limit, node: &Node) -> bool {
        match self.rewrite(limit, node) {
            Rewrite::Nothing => true,
            Rewrite::To(written) => limit.value.overwritten(written).includes(&limit.value),
            Rewrite::Unknown => false,
        }
    }

    /// Whether what systemd writes to the file meets the limit, though perhaps rounded up.
    pub fn meets(&self, limit: &Limit, node: &Node) -> bool {
        matches!(self.rewrite(limit, node), Rewrite::To(value) if limit.is_met_by(&value))
            || self.keeps(limit, node)
    }

    /// Whether the unit has a setting for the file, or leaves it to systemd's default.
    pub fn has_setting_for(&self, limit: &Limit) -> bool {
        self.property_of(limit).is_some_and(|property| self.settings.contains_key(property))
    }

    /// The property that systemd writes the file from.
    pub fn property_of(&self, limit: &Limit) -> Option<&'static str> {
        limit.file.property_name().map(|name| self.deciding(name))
    }

    /// The properties with which this unit would keep the limit, if there are any. A CPU pair that
    /// it cannot keep exactly is rounded up, so that a reload never takes CPU time away.
    pub fn properties_for(&self, limit: &Limit, node: &Node) -> Option<Vec<Property>> {
        let name = limit.file.property_name()?;
        let number = |number| vec![(name, Setting::Number(number))];
        let properties = match &limit.value {
            Value::Cpus(list) => vec![(name, Setting::Cpus(list.clone()))],
            Value::Bandwidth(pair) => {
                let period = node
                    .systemd
                    .at_least(PERIOD_SINCE)
                    .then_some((QUOTA_PERIOD, Setting::Number(pair.period)));
                number(pair.unit_rate(node.systemd)?).into_iter().chain(period).collect()
            }
            Value::Number(idle) if limit.role == Role::CpuIdle => {
                number(if *idle == 1 { 0 } else { 100 })
            }
            Value::Number(amount) => number(*amount),
            Value::Entries(entries) => {
                let weight = *entries.get(DEFAULT_ENTRY)?;
                let weight = if is_scaled(limit, node) && weight > 100 {
                    (weight - 100).checked_mul(11)?.checked_add(100)?
                } else {
                    weight
                };
                let range = if node.cgroup == V1 { 10..=1000 } else { 1..=10_000 };
                number(Some(weight).filter(|weight| range.contains(weight))?)
            }
        };
        let updated = self.with(&properties);
        let helps =
            updated.keeps(limit, node) || (updated.meets(limit, node) && !self.meets(limit, node));
        helps.then_some(properties)
    }

    /// Fills in the manager's defaults. That for tasks applies to every unit but a slice.
    #[must_use]
    pub fn with_defaults(mut self, name: &str, defaults: Defaults) -> Self {
        if let Some(tasks) = if name.ends_with(".slice") { Some(MAX) } else { defaults.tasks_max } {
            self.settings.entry(TASKS_PROPERTY).or_insert(Setting::Number(tasks));
        }
        if defaults.disables_zswap_writeback {
            self.settings.entry(ZSWAP_WRITEBACK).or_insert(Setting::Number(0));
        }
        self
    }

    #[must_use]
    pub fn with(&self, properties: &[Property]) -> Self {
        let mut unit = self.clone();
        unit.settings.extend(properties.iter().cloned());
        unit
    }

    /// The drop-in that decides a file and outranks what is set over the bus, which systemd saves
    /// as `50-PROPERTY.conf`.
    pub fn overriding_drop_in(&self, limit: &Limit) -> Option<&str> {
        self.drop_ins_of(limit)
            .find(|(property, path)| path.rsplit('/').next() > Some(&format!("50-{property}.conf")))
            .map(|(_, path)| path)
    }

    /// Any drop-in that decides a file.
    pub fn drop_in(&self, limit: &Limit) -> Option<&str> {
        self.drop_ins_of(limit).next().map(|(_, path)| path)
    }

    fn drop_ins_of(&self, limit: &Limit) -> impl Iterator<Item = (&'static str, &str)> {
        let period = (limit.file.format == Format::Bandwidth).then_some(QUOTA_PERIOD);
        self.property_of(limit)
            .into_iter()
            .chain(period)
            .filter_map(|property| Some((property, self.drop_ins.get(property)?.as_str())))
    }

    fn number(&self, property: &str) -> Option<u64> {
        match self.settings.get(property) {
            Some(Setting::Number(number)) if *number != MAX => Some(*number),
            _ => None,
        }
    }

    fn is_set(&self, property: &str) -> bool {
        self.number(property).is_some_and(|number| number != 0)
            || self.settings.get(property) == Some(&Setting::Relative)
    }

    /// Where a unit has both a v1 property and its v2 counterpart, systemd uses the latter, on
    /// either hierarchy.
    fn deciding(&self, property: &'static str) -> &'static str {
        let v2_memory = ["MemoryMax", "MemoryHigh", "MemoryLow", "MemoryMin"];
        match property {
            "MemoryLimit"
                if v2_memory.iter().any(|name| self.is_set(name))
                    || self.number("MemorySwapMax").is_some() =>
            {
                "MemoryMax"
            }
            "CPUShares" if self.number("CPUWeight").is_some() => "CPUWeight",
            "BlockIOWeight" if self.is_set("IOWeight") || self.is_set("IOAccounting") => "IOWeight",
            _ => property,
        }
    }

    /// A property's number, converted from its v2 counterpart where that decides.
    fn amount(&self, property: &'static str) -> Option<u64> {
        let number = self.number(self.deciding(property))?;
        Some(match (property, self.deciding(property)) {
            ("CPUShares", "CPUWeight") => (number.saturating_mul(1024) / 100).clamp(2, 262_144),
            ("BlockIOWeight", "IOWeight") => number.saturating_mul(5).clamp(10, 1000),
            _ => number,
        })
    }

    fn convert(&self, limit: &Limit, amount: u64, node: &Node) -> Option<Value> {
        Some(match limit.file.format {
            Format::CpuList => Value::Cpus(CpuList::default()),
            Format::Bandwidth => {
                let period =
                    self.number(QUOTA_PERIOD).filter(|_| node.systemd.at_least(PERIOD_SINCE));
                Value::Bandwidth(Bandwidth::of_unit(amount, period))
            }
            Format::Weights => {
                let weight = if is_scaled(limit, node) && amount > 100 {
                    100 + (amount - 100) / 11
                } else {
                    amount
                };
                // The kernel refuses the write.
                if limit.role == Role::BfqWeight && weight > LARGEST_BFQ_WEIGHT {
                    return None;
                }
                Value::Entries([(DEFAULT_ENTRY.to_owned(), weight)].into())
            }
            // A weight of zero stands for idle, and then no weight is written.
            _ if limit.role == Role::CpuIdle => Value::Number(u64::from(amount == 0)),
            _ if limit.role == Role::CpuWeight && amount == 0 => return None,
            _ => Value::Number(amount),
        })
    }
}

/// From 249, systemd scales a weight above 100 down into the BFQ scheduler's range. Earlier versions
/// write it as it is.
fn is_scaled(limit: &Limit, node: &Node) -> bool {
    limit.role == Role::BfqWeight && node.systemd.at_least(249)
}
