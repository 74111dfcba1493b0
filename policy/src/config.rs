//! The configuration file: which rules run, and what each does about a fault.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::finding::{Finding, Subject};

/// A larger file is refused unread.
pub const MAX_CONFIG_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    Driver,
    CgroupPath,
    CpuBandwidth,
    Delegation,
    Durability,
    MemoryShrink,
    MountOptions,
    Verify,
}

impl Rule {
    pub const ALL: [Self; 8] = [
        Self::Driver,
        Self::CgroupPath,
        Self::CpuBandwidth,
        Self::Delegation,
        Self::Durability,
        Self::MemoryShrink,
        Self::MountOptions,
        Self::Verify,
    ];

    pub fn id(self) -> &'static str {
        match self {
            Self::Driver => "driver",
            Self::CgroupPath => "cgroup-path",
            Self::CpuBandwidth => "cpu-bandwidth",
            Self::Delegation => "delegation",
            Self::Durability => "durability",
            Self::MemoryShrink => "memory-shrink",
            Self::MountOptions => "mount-options",
            Self::Verify => "verify",
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.id())
    }
}

/// What a rule does about a fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleAction {
    /// Fix it where the intent is plain, else refuse.
    #[default]
    Repair,
    Refuse,
    /// Record it and change nothing.
    Audit,
    Off,
}

impl RuleAction {
    /// Whether the rule may change or stop anything.
    pub fn enforces(self) -> bool {
        matches!(self, Self::Repair | Self::Refuse)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Audit,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub mode: Mode,
    /// The findings that the operator has accepted: each an id, or `ID:SUBJECT`.
    pub ignore: Vec<String>,
    pub rules: BTreeMap<Rule, RuleAction>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("the file is larger than {MAX_CONFIG_BYTES} bytes; shorten it")]
    TooLarge,
    #[error("the file is not UTF-8 text; save it as UTF-8")]
    NotText,
    #[error("line {line}: {message}")]
    Invalid { line: usize, message: String },
}

impl Config {
    /// What applies when nothing is known of the operator's wishes.
    pub fn audit() -> Self {
        Self { mode: Mode::Audit, ..Self::default() }
    }

    /// What applies in place of a file with a mistake, if this was the last good one. A line that
    /// asks for audit still counts, since that is how an operator stops cgward in a hurry.
    #[must_use]
    pub fn in_place_of(self, broken: &[u8]) -> Self {
        let asks_for_audit = |line| Self::parse(line).is_ok_and(|line| line.mode == Mode::Audit);
        let mut lines = broken.split_inclusive(|&byte| byte == b'\n');
        if lines.any(asks_for_audit) { Self { mode: Mode::Audit, ..self } } else { self }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, ConfigError> {
        if bytes.len() > MAX_CONFIG_BYTES {
            return Err(ConfigError::TooLarge);
        }
        let text = std::str::from_utf8(bytes).map_err(|_| ConfigError::NotText)?;
        toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            ConfigError::Invalid {
                line: text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1,
                message: crate::finding::one_line(error.message()),
            }
        })
    }

    /// The ids under `ignore`, each with its subject if it has one.
    pub fn ignore_entries(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.ignore
            .iter()
            .map(|entry| entry.split_once(':').map_or((&**entry, None), |(id, it)| (id, Some(it))))
    }

    /// The ids of the findings that are accepted for a container, a pod or a cgroup.
    pub fn ignored_for(&self, subject: &Subject, cgroup: &str) -> Vec<String> {
        let applies = |named: &str| named == cgroup || subject.is_within(named);
        let entries = self.ignore_entries().filter(|(_, named)| named.is_none_or(applies));
        entries.map(|(id, _)| id.to_owned()).collect()
    }

    pub fn ignores(&self, finding: &Finding) -> bool {
        let applies = |named: &str| {
            finding.subject.as_ref().is_some_and(|subject| subject.is_within(named))
                || finding.cgroup.iter().chain(&finding.files).any(|path| path == named)
        };
        self.ignore_entries().any(|(id, named)| id == finding.id && named.is_none_or(applies))
    }

    /// The action set for the rule, whatever the mode: what an audit reports that it would do.
    pub fn configured(&self, rule: Rule) -> RuleAction {
        self.rules.get(&rule).copied().unwrap_or_default()
    }

    /// The action in force. Audit mode does not wake a rule that is off.
    pub fn action(&self, rule: Rule) -> RuleAction {
        match (self.mode, self.configured(rule)) {
            (Mode::Audit, action) if action.enforces() => RuleAction::Audit,
            (_, action) => action,
        }
    }
}
