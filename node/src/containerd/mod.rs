//! containerd: how it is started, and what its files say.

mod config;
mod cri_faults;
mod dump;
mod files;
mod handler;
mod merge;
mod read_handler;
mod required_plugin;
mod runsc;
mod schema;
mod service;
mod syntax;
mod traced_toml;
mod unread;

use std::path::{Path, PathBuf};

use cgward_policy::finding::Status;

use cgward_proto::containerd::CRI_NAMESPACE;

use crate::launch::Launch;
use crate::layout::{ContainerdLayout, Layout};
use crate::process::Process;
use crate::root::Root;
use crate::source::{FileProblem, Origin};
use crate::version::Version;
pub use config::Config;
pub use dump::{Dump, dump};
pub use handler::{
    DRIVER_OPTION, Handler, Handlers, OUR_SHIM, OUR_TYPE, RUNC_TYPE, default_handler_keys,
    handler_keys, ignores_runtime_path,
};
pub use merge::{CRI_PLUGINS, CRI_V1, CRI_V2, CRI_V3, Cause};
pub use read_handler::is_same_option;
pub use required_plugin::Requirement;
pub use schema::{KnownKey, is_sought_anywhere, known_key};
pub use service::{SERVICE_LIMITS, Service};
pub use syntax::{RefusedSyntax, refused_syntax};
pub use traced_toml::TracedToml;
pub use unread::UnreadFile;

/// In containerd's state directory.
pub const BUNDLES: &str = "io.containerd.runtime.v2.task";
/// One series for each way of reading files.
const SERIES: [Version; 3] = [Version::series(1, 7), Version::series(2, 0), Version::series(2, 3)];
const SEARCH_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

#[derive(Clone, Debug)]
pub struct Containerd {
    pub launch: Launch,
    pub version: Version,
    /// Whether the real version is unknown, so that `version` is the oldest that reads these files.
    pub is_version_assumed: bool,
    pub config_path: PathBuf,
    pub config: Result<Config, FileProblem>,
    /// Whether `containerd config dump` should show the fault in `config` too.
    pub expects_refusal: bool,
    /// What holds where its command line and its files say nothing.
    pub home: ContainerdLayout,
}

impl Containerd {
    pub fn read(
        root: &Root,
        layout: &Layout,
        home: ContainerdLayout,
        process: Option<&Process>,
        version: Option<Version>,
    ) -> Self {
        let units: Vec<&str> = home.units.iter().map(String::as_str).collect();
        let service = Launch::find(root, process, &units);
        let found = service.clone().and_then(|launch| match launch.arguments.is_empty() {
            false if launch.runs("containerd") => Ok(launch),
            false if !home.is_bundled => launch.behind_wrapper("containerd"),
            _ => Ok(Launch { arguments: Vec::new(), ..launch }),
        });
        let unknown = || Launch { arguments: Vec::new(), ..service.unwrap_or_default() };
        let launch = found.clone().unwrap_or_else(|_| unknown());
        let named = launch.path(&["config", "c"]);
        let config_path = named.clone().unwrap_or_else(|| home.config.clone());
        let is_version_assumed = version.is_none();
        let version = version.unwrap_or_else(|| config::oldest_reader(root, &config_path));

        let loaded = found.map(|_| Config::load(root, &config_path, version));
        // The dump passes over a file that is missing, but the daemon does not.
        let expects_refusal = matches!(&loaded, Ok(Err(problem))
            if problem.status == Status::Fail && root.exists(&problem.origin.path));
        let config = loaded.flatten().and_then(|config| match config.files.is_empty() {
            true if named.is_some() || layout.generator_of(&config_path).is_some() => {
                Err(root.missing(&config_path, "--config"))
            }
            _ => config.with_working_cri(),
        });
        let config = config.map_err(|problem| excuse_if_generated(root, layout, problem));
        Self { launch, version, is_version_assumed, config_path, config, expects_refusal, home }
    }

    /// The same daemon, with its files read again as this version would read them.
    pub fn reread(&self, root: &Root, layout: &Layout, version: Option<Version>) -> Self {
        Self::read(root, layout, self.home.clone(), self.launch.process.as_ref(), version)
    }

    /// Whether its version is unknown, and a later one would get other handlers from its files.
    pub fn depends_on_version(&self, root: &Root) -> bool {
        let Some(assumed) = self.config.as_ref().ok().filter(|_| self.is_version_assumed) else {
            return false;
        };
        let lacks = |these: &Handlers, those: &Handlers| {
            let mut written = those.all.iter().filter(|handler| handler.origin.is_some());
            written
                .any(|it| these.get(&it.name).is_none_or(|same| same.behaviour() != it.behaviour()))
        };
        let later = SERIES.into_iter().filter(|&series| series > self.version);
        // A release that refuses the files cannot be the one that a working node has.
        let mut readings =
            later.filter_map(|series| Config::read(root, &self.config_path, series).ok());
        readings.any(|Config { handlers, .. }| {
            handlers.default != assumed.handlers.default
                || lacks(&handlers, &assumed.handlers)
                || lacks(&assumed.handlers, &handlers)
        })
    }

    /// The configuration, for a caller that cannot go on without it.
    pub fn require_config(&self) -> Result<&Config, FileProblem> {
        self.config.as_ref().map_err(Clone::clone)
    }

    /// The handlers that its files define. Empty if the files cannot be read.
    pub fn written_handlers(&self) -> &[Handler] {
        self.config.as_ref().map_or(&[], |config| &config.handlers.all)
    }

    /// The files that it reads. Empty if they cannot be read.
    pub fn files(&self) -> &[PathBuf] {
        self.config.as_ref().map_or(&[], |config| &config.files)
    }

    pub fn socket(&self) -> PathBuf {
        let configured = || self.config.as_ref().ok()?.address.clone();
        self.launch.path(&["address", "a"]).or_else(configured).unwrap_or(self.home.socket.clone())
    }

    /// The directory that holds a bundle for each task of Kubernetes.
    pub fn bundles(&self) -> PathBuf {
        let configured = || self.config.as_ref().ok()?.state.clone();
        let state = self.launch.path(&["state"]).or_else(configured);
        state.unwrap_or(self.home.state.clone()).join(BUNDLES).join(CRI_NAMESPACE)
    }

    /// Finds a shim or a runtime as containerd would.
    pub fn locate(&self, root: &Root, program: &Path) -> Option<PathBuf> {
        let own = self.launch.process.as_ref().and_then(Process::search_path);
        let beside = self.launch.arguments.first().and_then(|first| Path::new(first).parent());
        let directories = own.unwrap_or_else(|| SEARCH_PATH.map(PathBuf::from).into());
        let directories = directories.iter().map(PathBuf::as_path).chain(beside);
        let mut places = directories.map(|directory| directory.join(program));
        places.find(|path| path.is_absolute() && root.is_executable(path))
    }

    pub async fn ask_version(&self) -> Option<Version> {
        let installed = || self.locate(&Root::live(), Path::new("containerd"));
        let program = self.launch.process.as_ref().map_or_else(installed, Process::program)?;
        Version::ask(&program, "containerd").await
    }

    /// Whether it answers the kubelet's `RuntimeConfig` call with a driver.
    pub fn reports_a_driver(&self) -> bool {
        self.version >= Version(2, 0, 0)
    }
}

/// A generated file does not exist until its distribution has started, so its absence is not a
/// fault.
fn excuse_if_generated(root: &Root, layout: &Layout, problem: FileProblem) -> FileProblem {
    if layout.generator_of(&problem.origin.path).is_none() || root.exists(&problem.origin.path) {
        return problem;
    }
    let message = format!("does not exist until {} has started", layout.name);
    FileProblem::unknown(Origin::file(problem.origin.path), message, "run on the started node")
}
