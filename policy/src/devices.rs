//! Device access: what a container can use, and which of it a unit's list would take away.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::node::Node;
use crate::unit::Unit;

pub const READ: u8 = 2;
pub const WRITE: u8 = 4;
pub const MKNOD: u8 = 1;

/// Access to a device or a range of devices. `None` stands for every number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Grant {
    pub block: bool,
    pub major: Option<u32>,
    pub minor: Option<u32>,
    pub access: u8,
}

const fn character(major: u32, minor: Option<u32>) -> Grant {
    Grant { block: false, major: Some(major), minor, access: READ | WRITE | MKNOD }
}

/// null, zero, full, random, urandom, tty, ptmx and the terminals: systemd's own short list.
const PSEUDO: [Grant; 8] = [
    character(1, Some(3)),
    character(1, Some(5)),
    character(1, Some(7)),
    character(1, Some(8)),
    character(1, Some(9)),
    character(5, Some(0)),
    character(5, Some(2)),
    character(136, None),
];
/// The console and tun, which runtimes add to those.
const CUSTOMARY: [Grant; 2] = [character(5, Some(1)), character(10, Some(200))];

impl Grant {
    pub fn everything() -> Vec<Self> {
        [false, true]
            .map(|block| Self { block, major: None, minor: None, access: READ | WRITE | MKNOD })
            .into()
    }

    fn spans(&self, other: &Self) -> bool {
        let spans = |this: Option<u32>, that| this.is_none() || this == that;
        self.block == other.block
            && spans(self.major, other.major)
            && spans(self.minor, other.minor)
    }

    /// Whether `allowed` lets a container read and write all that this does.
    pub fn is_within(&self, allowed: &[Self]) -> bool {
        let access = allowed
            .iter()
            .filter(|grant| grant.spans(self))
            .fold(0, |access, grant| access | grant.access);
        self.access & (READ | WRITE) & !access == 0
    }

    fn letters(&self) -> String {
        [(READ, 'r'), (WRITE, 'w'), (MKNOD, 'm')]
            .iter()
            .filter(|(bit, _)| self.access & bit != 0)
            .map(|(_, c)| c)
            .collect()
    }

    /// As a `DeviceAllow=` entry. There is none for every major, short of allowing all devices.
    fn unit_entry(&self) -> Option<(String, String)> {
        let (kind, major) = (if self.block { "block" } else { "char" }, self.major?);
        let device = self.minor.map_or_else(
            || format!("{kind}-{major}"),
            |minor| format!("/dev/{kind}/{major}:{minor}"),
        );
        Some((device, self.letters()))
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number =
            |number: Option<u32>| number.map_or("*".to_owned(), |number| number.to_string());
        write!(
            f,
            "{} {}:{} {}",
            if self.block { 'b' } else { 'c' },
            number(self.major),
            number(self.minor),
            self.letters()
        )
    }
}

/// The grants as `DeviceAllow=` entries, if a unit can name them all. Before 240, systemd takes a
/// device's numbers only if a node of that name exists.
pub fn unit_entries(grants: &[Grant], node: &Node) -> Option<Vec<(String, String)>> {
    grants.iter().map(|grant| grant.unit_entry().filter(|_| node.systemd.at_least(240))).collect()
}

pub fn list(grants: &[Grant]) -> String {
    grants.iter().map(Grant::to_string).collect::<Vec<_>>().join(", ")
}

fn access_of(letters: &str) -> u8 {
    [(READ, 'r'), (WRITE, 'w'), (MKNOD, 'm')]
        .iter()
        .filter(|(_, c)| letters.contains(*c))
        .map(|(bit, _)| bit)
        .sum()
}

fn numbers(text: &str) -> Option<(Option<u32>, Option<u32>)> {
    let number = |text: &str| if text == "*" { Some(None) } else { text.parse().ok().map(Some) };
    let (major, minor) = text.split_once(':')?;
    Some((number(major)?, number(minor)?))
}

/// Reads cgroup v1's `devices.list`.
pub fn parse_list(text: &str) -> Vec<Grant> {
    let grants = |line: &str| {
        let [kind, device, letters] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (major, minor) = numbers(device)?;
        let grant = Grant { block: kind == "b", major, minor, access: access_of(letters) };
        Some(if kind == "a" { Grant::everything() } else { vec![grant] })
    };
    text.lines().filter_map(grants).flatten().collect()
}

/// Whether a container has only what every container has, or else everything.
pub fn is_ordinary(usable: &[Grant]) -> bool {
    let customary: Vec<Grant> = PSEUDO.into_iter().chain(CUSTOMARY).collect();
    usable.iter().all(|grant| grant.is_within(&customary))
        || Grant::everything().iter().all(|all| all.is_within(usable))
}

/// Resolves the device paths and driver names in a `DeviceAllow=` list.
pub trait DeviceNames {
    /// Whether the node at a path is a block device, and its numbers.
    fn node(&self, path: &str) -> Option<(bool, u32, u32)>;
    /// The majors of the drivers in `/proc/devices` whose names match a pattern.
    fn majors(&self, block: bool, pattern: &str) -> Vec<u32>;
}

/// What a container may use once systemd has applied the unit's list.
pub fn allowed_by(unit: &Unit, names: &dyn DeviceNames) -> Vec<Grant> {
    let mut allowed = match unit.device_policy.as_str() {
        "strict" => Vec::new(),
        "" | "auto" if unit.device_allow.is_empty() => return Grant::everything(),
        _ => PSEUDO.to_vec(),
    };
    for (device, letters) in &unit.device_allow {
        let access = access_of(if letters.is_empty() { "rwm" } else { letters });
        let block = device.starts_with("block-") || device.starts_with("/dev/block/");
        let numbered = device
            .strip_prefix("/dev/char/")
            .or(device.strip_prefix("/dev/block/"))
            .and_then(numbers);
        if let Some(group) = device.strip_prefix("char-").or(device.strip_prefix("block-")) {
            let majors = match group.parse() {
                _ if group == "*" => vec![None],
                Ok(major) => vec![Some(major)],
                Err(_) => names.majors(block, group).into_iter().map(Some).collect(),
            };
            allowed.extend(majors.into_iter().map(|major| Grant {
                block,
                major,
                minor: None,
                access,
            }));
        } else if let Some((major, minor)) = numbered {
            allowed.push(Grant { block, major, minor, access });
        } else if let Some((block, major, minor)) = names.node(device) {
            allowed.push(Grant { block, major: Some(major), minor: Some(minor), access });
        }
    }
    allowed
}

/// What is usable now and would not be under `allowed`.
pub fn revoked(usable: &[Grant], allowed: &[Grant]) -> Vec<Grant> {
    usable.iter().filter(|grant| !grant.is_within(allowed)).copied().collect()
}

/// Those of the revoked devices that the container was given on purpose. Some runc releases allow
/// every container `/dev/net/tun` without listing it in the unit, which is not worth a finding.
pub fn extraordinary(usable: &[Grant], revoked: &[Grant]) -> Vec<Grant> {
    if is_ordinary(usable) {
        return Vec::new();
    }
    revoked.iter().filter(|&&grant| !is_ordinary(&[grant])).copied().collect()
}
