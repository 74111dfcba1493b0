//! Runtime handlers, from containerd's files or from the running daemon.

use std::path::{Path, PathBuf};

use cgward_policy::Driver;
use serde_json::Value;

use crate::root::file_name;
use crate::source::{FileProblem, Origin};
use crate::version::Version;

pub const RUNC_TYPE: &str = "io.containerd.runc.v2";
pub const DRIVER_OPTION: &str = "SystemdCgroup";
pub const OUR_TYPE: &str = "io.containerd.cgward.v2";
pub const OUR_SHIM: &str = "containerd-shim-cgward-v2";

#[derive(Clone, Debug)]
pub struct Handler {
    pub name: String,
    pub runtime_type: String,
    pub runtime_path: Option<PathBuf>,
    /// Whether this containerd starts the shim of `runtime_type` in spite of `runtime_path`.
    pub is_path_ignored: bool,
    /// containerd takes an empty table for none.
    pub has_options: bool,
    /// For cgward's own type: the file that `ConfigPath` names, which replaces all other options.
    pub options_file: Option<PathBuf>,
    /// Why the shim cannot use that file, or why an option does not reach the shim.
    pub options_problem: Option<FileProblem>,
    pub binary_name: Option<String>,
    /// The driver that its options select. It is meaningful only if [`Self::has_driver`].
    pub driver: Driver,
    /// For gVisor: the driver that runsc's own file selects, and where. `None` if that is not known.
    pub runsc: Option<(Driver, Origin)>,
    /// Where `SystemdCgroup` is set, and where the handler is defined.
    pub driver_origin: Option<Origin>,
    pub origin: Option<Origin>,
    /// The handler's whole table.
    pub settings: Value,
    /// Where a key resembles `SystemdCgroup`, in the options table or beside it. It may be a typo.
    pub similar_key: Option<Origin>,
}

impl Handler {
    /// The handler's shim: a path, or a name to look up on containerd's `PATH`.
    pub fn shim(&self) -> PathBuf {
        let named = match self.runtime_type.rsplit('.').collect::<Vec<_>>()[..] {
            [version, name, ..] if !self.runtime_type.starts_with('/') => {
                format!("containerd-shim-{name}-{version}")
            }
            _ => self.runtime_type.clone(),
        };
        self.runtime_path.clone().unwrap_or_else(|| named.into())
    }

    pub fn is_ours(&self) -> bool {
        file_name(&self.shim()) == OUR_SHIM
    }

    /// Whether containerd really starts cgward's shim for this handler.
    pub fn runs_our_shim(&self) -> bool {
        self.is_ours() && !self.is_path_ignored
    }

    /// Whether its shim reads `SystemdCgroup` as the stock shim does.
    pub fn has_driver(&self) -> bool {
        self.is_runc() || self.is_ours()
    }

    /// Whether it is known to use another driver than this one.
    pub fn disagrees_with(&self, driver: Driver) -> bool {
        self.has_driver() && self.options_problem.is_none() && self.driver != driver
    }

    /// Whether it takes runc's options, `SystemdCgroup` among them.
    pub fn is_runc(&self) -> bool {
        matches!(self.runtime_type.as_str(), RUNC_TYPE | "io.containerd.runc.v1")
    }

    /// Whether it names a shim that this containerd no longer has.
    pub fn has_removed_type(&self, containerd: Version) -> bool {
        let is_removed = self.runtime_type == "io.containerd.runtime.v1.linux"
            || (self.runtime_type == "io.containerd.runc.v1" && self.runtime_path.is_none());
        is_removed && containerd >= Version(2, 0, 0)
    }

    /// The OCI runtime that its shim executes.
    pub fn runtime(&self) -> Option<&Path> {
        let name = self.binary_name.as_deref().unwrap_or("runc");
        self.has_driver().then_some(Path::new(name))
    }

    /// Where its driver is set or, if it is not, where the handler is defined.
    pub fn driver_place(&self) -> Option<&Origin> {
        self.driver_origin.as_ref().or(self.origin.as_ref())
    }

    /// The settings to compare to see whether two handlers behave alike.
    pub fn behaviour(&self) -> impl PartialEq + std::fmt::Debug {
        (&self.name, &self.runtime_type, &self.runtime_path, &self.binary_name, self.driver)
    }
}

/// The keys that lead to a handler's table.
pub fn handler_keys<'a>(plugin: &'a str, name: &'a str) -> [&'a str; 5] {
    ["plugins", plugin, "containerd", "runtimes", name]
}

/// The keys that lead to the name of the default handler.
pub fn default_handler_keys(plugin: &str) -> [&str; 4] {
    ["plugins", plugin, "containerd", "default_runtime_name"]
}

/// These releases parse `runtime_path` and report it, but do not pass it on to the task.
pub fn ignores_runtime_path(containerd: Version) -> bool {
    containerd < Version(1, 6, 21) || containerd == Version(1, 7, 0)
}

#[derive(Clone, Debug)]
pub struct Handlers {
    pub default: String,
    /// Sorted by name, which [`Self::get`] relies on.
    pub all: Vec<Handler>,
}

impl Handlers {
    pub fn get(&self, name: &str) -> Option<&Handler> {
        self.all.get(self.all.binary_search_by(|handler| handler.name.as_str().cmp(name)).ok()?)
    }

    /// The handler whose driver containerd 2 reports to the kubelet, if there is one.
    pub fn deciding_driver(&self) -> Option<&Handler> {
        let mut in_order = self.get(&self.default).into_iter().chain(&self.all);
        in_order.find(|handler| handler.runtime_type == RUNC_TYPE && handler.has_options)
    }
}
