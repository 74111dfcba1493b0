//! A set of CPUs or memory nodes, such as `0-3,8`.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The kernel's largest `NR_CPUS`.
const MOST: usize = 8192;

/// Bit `n % 8` of byte `n / 8` stands for number `n`, as in systemd's `AllowedCPUs` property.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuList(Vec<u8>);

impl CpuList {
    /// Reads the kernel's form, with commas, or systemd's, with spaces.
    pub fn parse(text: &str) -> Option<Self> {
        let mut mask = Vec::new();
        for range in text.split([',', ' ']).filter(|range| !range.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
            if first > last || last >= MOST {
                return None;
            }
            mask.resize(mask.len().max(last / 8 + 1), 0);
            for number in first..=last {
                *mask.get_mut(number / 8)? |= 1 << (number % 8);
            }
        }
        Some(Self(mask))
    }

    /// Whether no kernel would take this text. It takes more than [`Self::parse`] reads: `all`, `N`
    /// for the last CPU, and strides such as `0-7:1/2`.
    pub fn is_invalid(text: &str) -> bool {
        let may_be_extended = text.contains([':', 'N']) || text.to_lowercase().contains("all");
        let spaced = text.replace(|character: char| character.is_ascii_whitespace(), " ");
        !may_be_extended && Self::parse(&spaced).is_none()
    }

    pub fn from_mask(mut mask: Vec<u8>) -> Self {
        mask.truncate(mask.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        Self(mask)
    }

    pub fn mask(&self) -> &[u8] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, other: &Self) -> bool {
        other.numbers().all(|number| self.has(number))
    }

    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        let byte = |list: &Self, index: usize| list.0.get(index).copied().unwrap_or(0);
        Self(
            (0..self.0.len().max(other.0.len()))
                .map(|index| byte(self, index) | byte(other, index))
                .collect(),
        )
    }

    pub fn has(&self, number: usize) -> bool {
        self.0.get(number / 8).is_some_and(|byte| byte & (1 << (number % 8)) != 0)
    }

    pub fn numbers(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len() * 8).filter(|&number| self.has(number))
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let starts = self.numbers().filter(|&number| number == 0 || !self.has(number - 1));
        let ends = self.numbers().filter(|&number| !self.has(number + 1));
        let range = |(first, last): (usize, usize)| {
            if first == last { first.to_string() } else { format!("{first}-{last}") }
        };
        f.write_str(&starts.zip(ends).map(range).collect::<Vec<_>>().join(","))
    }
}
