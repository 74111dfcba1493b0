//! What only a running node can tell. Each part that could not be observed holds the reason.

mod api;
pub mod controllers;
pub(crate) mod leftovers;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use cgward_policy::CgroupVersion;

use crate::version::Version;
pub use api::{Api, ApiError};
use controllers::{Pin, Realtime, Withheld};

/// The unit that `cgward fix` installs to hold controllers.
pub const PIN_UNIT: &str = "cgward-controllers.service";

pub type Observed<T> = Result<T, String>;

#[derive(Clone, Debug)]
pub struct Live {
    pub cgroup_version: Observed<CgroupVersion>,
    pub withheld: Vec<(&'static str, Withheld)>,
    pub pins: Observed<BTreeMap<&'static str, Pin>>,
    pub realtime: Realtime,
    pub logind_delay: Observed<Duration>,
    pub shutdown_delayers: Observed<Vec<String>>,
    pub leaked_scopes: Observed<Vec<String>>,
    pub leaked_shims: Observed<Vec<i32>>,
    /// The version of each runc that a handler names.
    pub runc: BTreeMap<PathBuf, Version>,
    /// Files written since their daemon started: the daemon's name, its unit and the file.
    pub edited: Vec<(&'static str, String, PathBuf)>,
}
