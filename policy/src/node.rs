//! What a node is made of, as far as the rules care.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::bandwidth::Bandwidth;

/// The hierarchy that holds the controllers. A hybrid node counts as v1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupVersion {
    V1,
    V2,
}

impl fmt::Display for CgroupVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V1 => "v1",
            Self::V2 => "v2",
        })
    }
}

/// Who creates a container's cgroup: systemd, or the runtime by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    Systemd,
    Cgroupfs,
}

impl Driver {
    /// The driver that a handler's `SystemdCgroup` option selects.
    pub fn from_systemd_cgroup(systemd_cgroup: bool) -> Self {
        if systemd_cgroup { Self::Systemd } else { Self::Cgroupfs }
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Systemd => "systemd",
            Self::Cgroupfs => "cgroupfs",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Systemd {
    Absent,
    Version(u32),
    /// It runs, but would not say which version it is.
    Unversioned,
}

impl Systemd {
    /// A manager of unknown version is taken for the oldest that runs cgroup v2 in full.
    pub fn at_least(self, wanted: u32) -> bool {
        match self {
            Self::Absent => false,
            Self::Version(version) => version >= wanted,
            Self::Unversioned => 244 >= wanted,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    pub cgroup: CgroupVersion,
    pub systemd: Systemd,
    pub page_size: u64,
    /// The runtime may be using a user's manager, or ignoring cgroup errors altogether.
    pub rootless: bool,
}

impl Node {
    pub fn new(cgroup: CgroupVersion, systemd: Systemd) -> Self {
        Self { cgroup, systemd, page_size: 4096, rootless: false }
    }
}

/// What was seen above the place where a container goes. The default knows nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ancestry {
    /// The controllers that the root offers (v2) or that are mounted (v1).
    pub available: Option<BTreeSet<String>>,
    /// From the root down to the container's parent; v2 only.
    pub ancestors: Vec<Ancestor>,
    /// The nearest ancestor with a CPU quota; v1 only, where exceeding it is an error.
    pub cpu_ceiling: Option<Ceiling>,
    /// Files that this kernel is known not to have.
    pub lacking: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ancestor {
    pub path: String,
    /// Its `cgroup.subtree_control`, or `None` if it does not exist yet.
    pub enabled: Option<BTreeSet<String>>,
    /// It holds processes or threads, and is not the host's root, which may.
    pub occupied: bool,
    /// Each controller that its slice's `DisableControllers=` names, with the file that says so.
    pub disabled: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ceiling {
    pub path: String,
    pub bandwidth: Bandwidth,
}
