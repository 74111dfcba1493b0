//! containerd: how it is started, and what its files say.

mod config;
mod handler;
mod merge;
mod read_handler;
mod traced_toml;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::launch::Launch;
use crate::layout::Layout;
use crate::process::Process;
use crate::root::Root;
use crate::source::FileProblem;
use crate::version::Version;
pub use config::{CRI_PLUGINS, Config};
pub use handler::{
    DRIVER_OPTION, Handler, Handlers, OUR_SHIM, RUNC_TYPE, default_handler_keys, handler_keys,
    ignores_runtime_path,
};
pub use read_handler::is_same_option;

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
    /// Handlers in drop-in directories beside the root file that nothing imports.
    pub unimported: Vec<Handler>,
}

impl Containerd {
    /// The node's containerd, not Docker's private one or another distribution's.
    pub fn process<'a>(daemons: &'a [Process], layout: &Layout) -> Option<&'a Process> {
        let is_containerd =
            |daemon: &&Process| daemon.name() == "containerd" && !daemon.mentions("docker");
        let mut candidates = daemons.iter().filter(is_containerd);
        candidates.clone().find(|daemon| layout.owns(daemon)).or_else(|| candidates.next())
    }

    pub fn read(
        root: &Root,
        layout: &Layout,
        process: Option<&Process>,
        version: Option<Version>,
    ) -> Self {
        let found = Launch::find(root, process, layout.containerd_units);
        let mut launch = found.clone().unwrap_or_default();
        if !launch.runs("containerd") {
            launch.arguments.clear();
        }
        let named = launch.path(&["config", "c"]);
        let config_path = named.clone().unwrap_or_else(|| layout.containerd_config.into());
        let is_version_assumed = version.is_none();
        let version = version.unwrap_or_else(|| config::oldest_reader(root, &config_path));

        let config = found.and_then(|_| Config::read(root, &config_path, version));
        let config = match config {
            Ok(config) if config.files.is_empty() && named.is_some() => {
                Err(FileProblem::missing(&config_path, "--config"))
            }
            Err(problem) => Err(excuse_if_generated(root, layout, problem)),
            config => config,
        };
        let unimported = config
            .as_ref()
            .map_or(Vec::new(), |config| unimported(root, &config_path, config, version));
        Self { launch, version, is_version_assumed, config_path, config, unimported }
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

    pub fn socket(&self, layout: &Layout) -> PathBuf {
        let configured = || self.config.as_ref().ok()?.address.clone();
        self.launch.path(&["address", "a"]).or_else(configured).unwrap_or(layout.socket.into())
    }

    /// The directory that holds a bundle for each task of Kubernetes.
    pub fn bundles(&self, layout: &Layout) -> PathBuf {
        let configured = || self.config.as_ref().ok()?.state.clone();
        let state = self.launch.path(&["state"]).or_else(configured);
        state.unwrap_or(layout.state.into()).join("io.containerd.runtime.v2.task/k8s.io")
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
    FileProblem { message, remedy: "run on the started node".into(), is_fault: false, ..problem }
}

fn unimported(root: &Root, path: &Path, config: &Config, version: Version) -> Vec<Handler> {
    let nearby = root.glob(&path.with_file_name("conf*.d/*.toml")).unwrap_or_default();
    let read: BTreeSet<&PathBuf> = config.files.iter().collect();
    let unread = nearby.iter().filter(|path| !read.contains(path));
    unread.flat_map(|path| config::declared_in(root, path, version)).collect()
}
