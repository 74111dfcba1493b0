//! What a cgroup file holds, read from and written as the kernel's text.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::bandwidth::Bandwidth;
use crate::cpu_list::CpuList;

/// No limit.
pub const MAX: u64 = u64::MAX;
/// The entry of a weight file that holds for every device.
pub const DEFAULT_ENTRY: &str = "default";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Value {
    Number(u64),
    Bandwidth(Bandwidth),
    Cpus(CpuList),
    /// By device, or by device and kind, as in `8:0 rbps`. A missing entry equals [`MAX`].
    Entries(BTreeMap<String, u64>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Number,
    /// A size that the kernel rounds down to whole pages.
    Bytes,
    /// `QUOTA PERIOD`; on v1, two files.
    Bandwidth,
    CpuList,
    /// `default 100`, and `8:0 200` for a device.
    Weights,
    /// `8:0 1000`, where zero lifts the limit.
    Throttles,
    /// `8:0 rbps=1000 wbps=max`.
    Nested,
}

impl Format {
    /// Reads text as the kernel does when it is written, or as it prints it.
    pub fn parse(self, text: &str) -> Option<Value> {
        let text = text.trim();
        Some(match self {
            Self::Number => Value::Number(number(text)?),
            Self::Bytes => Value::Number(bytes(text)?),
            Self::CpuList => Value::Cpus(CpuList::parse(text)?),
            Self::Bandwidth => match text.split_whitespace().collect::<Vec<_>>()[..] {
                [quota] => Value::Bandwidth(Bandwidth::new(number(quota)?, 0)),
                [quota, period] => {
                    Value::Bandwidth(Bandwidth::new(number(quota)?, period.parse().ok()?))
                }
                _ => return None,
            },
            Self::Weights | Self::Throttles | Self::Nested => {
                let mut entries = BTreeMap::new();
                for line in text.lines() {
                    self.parse_entries(line, &mut entries)?;
                }
                Value::Entries(entries)
            }
        })
    }

    fn parse_entries(self, line: &str, entries: &mut BTreeMap<String, u64>) -> Option<()> {
        match (self, &line.split_whitespace().collect::<Vec<_>>()[..]) {
            (_, []) => {}
            (Self::Nested, [device, fields @ ..]) => {
                for field in fields {
                    let (kind, amount) = field.split_once('=')?;
                    entries.insert(format!("{device} {kind}"), number(amount)?);
                }
            }
            (Self::Weights, [weight]) => {
                entries.insert(DEFAULT_ENTRY.to_owned(), weight.parse().ok()?);
            }
            (_, [device, amount]) => {
                let amount = if *amount == self.unset() { MAX } else { amount.parse().ok()? };
                entries.insert((*device).to_owned(), amount);
            }
            _ => return None,
        }
        Some(())
    }

    /// How an entry is removed.
    fn unset(self) -> &'static str {
        match self {
            Self::Weights => DEFAULT_ENTRY,
            Self::Throttles => "0",
            _ => "max",
        }
    }

    /// The line that sets one entry.
    pub fn entry_line(self, key: &str, amount: u64) -> String {
        let amount = if amount == MAX { self.unset().to_owned() } else { amount.to_string() };
        match self {
            Self::Nested => format!("{key}={amount}"),
            // Every kernel takes a bare default weight; not all take the word before it.
            _ if key == DEFAULT_ENTRY => amount,
            _ => format!("{key} {amount}"),
        }
    }
}

impl Value {
    /// What the kernel keeps of a size, in a file that counts in units of `granule` bytes.
    #[must_use]
    pub fn rounded_to(self, granule: u64) -> Self {
        let whole = |bytes: u64| bytes - bytes.checked_rem(granule).unwrap_or(0);
        match self {
            Self::Number(bytes) if bytes >= whole(i64::MAX as u64) => Self::Number(MAX),
            Self::Number(bytes) => Self::Number(whole(bytes)),
            other => other,
        }
    }

    /// Whether a file that holds `self` holds all that `wanted` says.
    pub fn includes(&self, wanted: &Self) -> bool {
        match (self, wanted) {
            (Self::Entries(held), Self::Entries(wanted)) => {
                wanted.iter().all(|(key, amount)| held.get(key).unwrap_or(&MAX) == amount)
            }
            _ => self == wanted,
        }
    }

    /// What a file that holds `self` holds once `written` is written to it.
    #[must_use]
    pub fn overwritten(&self, written: Self) -> Self {
        match (self, written) {
            (Self::Entries(held), Self::Entries(written)) => {
                Self::Entries(held.clone().into_iter().chain(written).collect())
            }
            (_, written) => written,
        }
    }

    /// Whether `self`, as an upper limit, allows less than `other`.
    pub fn is_below(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Number(this), Self::Number(that)) => this < that,
            (Self::Bandwidth(this), Self::Bandwidth(that)) => that.exceeds(*this),
            (Self::Cpus(this), Self::Cpus(that)) => !this.is_empty() && !this.contains(that),
            _ => false,
        }
    }

    pub fn number(&self) -> Option<u64> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }

    pub fn bandwidth(&self) -> Option<Bandwidth> {
        if let Self::Bandwidth(bandwidth) = self { Some(*bandwidth) } else { None }
    }
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(MAX) => f.write_str("max"),
            Self::Number(number) => write!(f, "{number}"),
            Self::Bandwidth(Bandwidth { quota, period }) => {
                write!(f, "{} {period}", Self::Number(*quota))
            }
            Self::Cpus(list) => write!(f, "{list}"),
            Self::Entries(entries) => {
                let entry = |(key, amount): (&String, &u64)| {
                    format!(
                        "{key}{}{}",
                        if key.contains(' ') { '=' } else { ' ' },
                        Self::Number(*amount)
                    )
                };
                f.write_str(&entries.iter().map(entry).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

/// The kernel takes a leading zero for octal in some files and not in others, so such a number
/// counts as unreadable.
fn number(text: &str) -> Option<u64> {
    match text {
        "max" | "-1" => Some(MAX),
        _ if text.len() > 1 && text.starts_with('0') => None,
        _ => text.parse().ok(),
    }
}

/// A size with the kernel's suffixes, such as `64M`.
pub(crate) fn bytes(text: &str) -> Option<u64> {
    let suffix = text.chars().last()?.to_ascii_uppercase();
    match "KMGTPE".find(suffix) {
        Some(power) => number(text.get(..text.len() - 1)?)?.checked_mul(1 << (10 * (power + 1))),
        None => number(text),
    }
}
