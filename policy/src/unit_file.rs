//! Reads a unit's settings from its files: all that it knows after a reload.

use crate::bandwidth::UNLIMITED;
use crate::cpu_list::CpuList;
use crate::systemd_syntax::{assignments, boolean, percentage, size, time_span};
use crate::table::{self, OOM_POLICY, QUOTA_PROPERTY, TASKS_PROPERTY, ZSWAP_WRITEBACK};
use crate::unit::{QUOTA_PERIOD, Setting, Unit};
use crate::value::{Format, MAX};

/// Every property that bears on a file of the table: its own, and those that are only read.
pub fn properties() -> impl Iterator<Item = &'static str> {
    table::properties().map(|(name, _)| name).chain([
        QUOTA_PERIOD,
        "IOAccounting",
        OOM_POLICY,
        ZSWAP_WRITEBACK,
    ])
}

/// The names of the drop-in directories of a unit, the most specific first, but for its type's.
pub fn drop_in_directories(unit: &str) -> Vec<String> {
    let Some((stem, kind)) = unit.rsplit_once('.') else { return Vec::new() };
    let prefixes = stem
        .rmatch_indices(['-', '@'])
        .filter(|&(at, _)| at > 0)
        .filter_map(|(at, _)| stem.get(..=at));
    [stem].into_iter().chain(prefixes).map(|name| format!("{name}.{kind}.d")).collect()
}

/// The name of each file and drop-in directory that systemd reads for a unit.
pub fn names_for(unit: &str) -> impl Iterator<Item = String> {
    let of_type = format!("{}.d", unit.rsplit('.').next().unwrap_or_default());
    drop_in_directories(unit).into_iter().chain([unit.to_owned(), of_type])
}

impl Unit {
    /// Adds the next file. `is_administrators` is false for those that systemd wrote itself.
    pub fn read(&mut self, path: &str, text: &str, is_administrators: bool) {
        for line in assignments(text)
            .into_iter()
            .filter(|line| matches!(line.section.as_str(), "Scope" | "Slice" | "Service"))
        {
            match (line.key.as_str(), line.value.as_str()) {
                ("DevicePolicy", policy) => policy.clone_into(&mut self.device_policy),
                ("DeviceAllow", "") => self.device_allow.clear(),
                ("DeviceAllow", rule) => {
                    let (device, access) =
                        rule.split_once(char::is_whitespace).unwrap_or((rule, "rwm"));
                    self.device_allow.push((device.to_owned(), access.trim().to_owned()));
                }
                ("DisableControllers", "") => self.disabled.clear(),
                ("DisableControllers", names) => {
                    self.disabled.extend(
                        names.split_whitespace().map(|name| (name.to_owned(), path.to_owned())),
                    );
                }
                (key, value) => self.assign(key, value, Some(path).filter(|_| is_administrators)),
            }
        }
    }

    fn assign(&mut self, key: &str, value: &str, drop_in: Option<&str>) {
        let key = match key {
            "CPUQuota" => QUOTA_PROPERTY,
            "CPUQuotaPeriodSec" => QUOTA_PERIOD,
            QUOTA_PROPERTY | QUOTA_PERIOD => return,
            other => other,
        };
        let Some(property) = properties().find(|property| *property == key) else { return };
        if value.is_empty() {
            self.settings.remove(property);
        } else if let Some(setting) = self.parse(property, value) {
            self.settings.insert(property, setting);
        } else {
            // systemd warns of a value that it cannot read, and keeps the one before.
            return;
        }
        match drop_in {
            Some(path) => self.drop_ins.insert(property, path.to_owned()),
            None => self.drop_ins.remove(property),
        };
    }

    fn parse(&self, property: &str, value: &str) -> Option<Setting> {
        let format = table::properties().find(|(name, _)| *name == property).map(|row| row.1);
        if format == Some(Format::CpuList) {
            let list = CpuList::parse(value)?;
            let earlier = if let Some(Setting::Cpus(earlier)) = self.settings.get(property) {
                earlier
            } else {
                &list
            };
            return Some(Setting::Cpus(list.union(earlier)));
        }
        Some(Setting::Number(match (property, value) {
            (QUOTA_PROPERTY, _) => {
                percentage(value).filter(|&share| share != 0 && share != UNLIMITED)?
            }
            (QUOTA_PERIOD, _) => time_span(value)?,
            ("IOAccounting" | ZSWAP_WRITEBACK, _) => boolean(value)?.into(),
            (OOM_POLICY, _) => (value == "kill").into(),
            ("CPUWeight", "idle") => 0,
            (TASKS_PROPERTY, "infinity") => MAX,
            _ if percentage(value).is_some() => return Some(Setting::Relative),
            _ if format == Some(Format::Bytes) => size(value)?,
            _ => value.parse().ok()?,
        }))
    }
}
