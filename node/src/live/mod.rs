//! Facts that only a running node has. A field that could not be observed holds the reason.

mod api;
pub mod controllers;
pub(crate) mod leftovers;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use cgward_host::plugin_status::PluginStatus;
use cgward_policy::CgroupVersion;
use cgward_policy::mount_options::MountOptions;

use crate::version::Version;
pub use api::{Api, ApiError};
use controllers::{ControllerPin, MissingCause, Realtime};

/// The unit that `cgward fix` installs so that systemd keeps the controllers enabled.
pub const PIN_UNIT: &str = "cgward-controllers.service";

pub type Observed<T> = Result<T, String>;

#[derive(Clone, Debug)]
pub struct Live {
    pub cgroup_version: Observed<CgroupVersion>,
    pub mount_options: Observed<MountOptions>,
    /// The root of its cgroups is not the machine's, as under kind.
    pub is_nested: bool,
    pub missing_controllers: Vec<(&'static str, MissingCause)>,
    /// containerd's own word on its files: nothing if it would load them, or else its reason.
    pub config_refusal: Observed<Option<String>>,
    pub plugin: Observed<Option<Plugin>>,
    pub(crate) was_plugin_required: bool,
    pub in_effect: cgward_host::config::InEffect,
    pub pins: Observed<BTreeMap<&'static str, ControllerPin>>,
    pub realtime: Realtime,
    pub logind_delay: Observed<Duration>,
    pub shutdown_delayers: Observed<Vec<String>>,
    pub leaked_scopes: Observed<Vec<String>>,
    pub leaked_shims: Observed<Vec<i32>>,
    /// The version of each runc that a handler names.
    pub runc: BTreeMap<PathBuf, Version>,
    /// The files that were written after their daemon started.
    pub edited: Vec<EditedFile>,
}

/// An NRI plugin that runs, or that has ended without being told to.
#[derive(Clone, Debug)]
pub struct Plugin {
    pub status: PluginStatus,
    pub is_running: bool,
    pub has_socket: bool,
}

#[derive(Clone, Debug)]
pub struct EditedFile {
    pub path: PathBuf,
    /// The name of the daemon that reads it, and that daemon's service.
    pub daemon: &'static str,
    pub unit: String,
}
