//! The kubelet: how it is started on each distribution, and with which settings.

mod allocations;
pub mod document;
mod duration;
mod fields;
pub mod flags;
mod node_allocatable;
mod running;
mod saved_state;
mod settings;
mod types;
mod unread;

use std::path::{Path, PathBuf};

use crate::launch::{Launch, parse_environment, words};
use crate::layout::Layout;
use crate::process::Process;
use crate::root::{Format, Root};
use crate::source::FileProblem;
use crate::version::Version;
pub use allocations::Allocations;
pub(crate) use duration::{go_duration, is_go_duration};
pub(crate) use fields::go_bool;
pub use fields::{Fields, Overridden, key_of_flag};
use flags::OddWord;
pub use node_allocatable::{NodeAllocatable, Reservation};
pub use running::RunningKubelet;
pub use saved_state::SavedState;
pub use settings::{DEFAULT_CPU_PERIOD, DRIVER_KEY, Settings, Stage};
pub use types::wrong_type;
pub use unread::flags_in_variable;

#[derive(Clone, Debug)]
pub struct Kubelet {
    pub launch: Launch,
    pub version: Option<Version>,
    pub settings: Result<Settings, FileProblem>,
    /// Where it keeps its state.
    pub directory: PathBuf,
}

/// What the kubelet will meet at its next start, beyond its settings.
#[derive(Clone, Debug)]
pub struct NextStart {
    pub odd_words: Vec<OddWord>,
    /// The files and lines that never reach it.
    pub unread: Vec<FileProblem>,
    pub cpu_state: Result<Option<SavedState>, FileProblem>,
    pub memory_state: Result<Option<SavedState>, FileProblem>,
}

impl Kubelet {
    /// The kubelet's process, or that of a program with a built-in kubelet, such as k3s.
    pub fn process(daemons: &[Process]) -> Option<&Process> {
        let embeds = |daemon: &&Process| {
            let title = daemon.arguments.join(" ");
            let role = title.split_whitespace().nth(1);
            daemon.name() == "kubelite"
                || (daemon.name().starts_with("k3s") && matches!(role, Some("server" | "agent")))
        };
        let is_kubelet = |daemon: &&Process| {
            daemon.name() == "kubelet" && !daemon.arguments.iter().any(|word| word == "--version")
        };
        daemons.iter().find(is_kubelet).or_else(|| daemons.iter().find(embeds))
    }

    /// `None` on a node without a kubelet.
    pub fn read(root: &Root, layout: &Layout, process: Option<&Process>) -> Option<Self> {
        let found = Launch::find(root, process, layout.kubelet.units);
        let (launch, settings) = match found.and_then(|launch| own_launch(root, layout, launch)) {
            Ok(launch) if launch.arguments.is_empty() && process.is_none() => return None,
            Ok(launch) => {
                let settings = Settings::read(root, &launch);
                (launch, settings)
            }
            Err(problem) => {
                (Launch { process: process.cloned(), ..Launch::default() }, Err(problem))
            }
        };
        let directory =
            launch.path(&["root-dir"]).unwrap_or_else(|| layout.kubelet.root_dir.clone());
        Some(Self { launch, version: None, settings, directory })
    }

    pub fn next_start(&self, root: &Root, layout: &Layout) -> NextStart {
        // A running kubelet has the flags that its files held when it started.
        let written = match &self.launch.process {
            Some(process)
                if !layout.bundles_daemons() && process.unit() != Some(&self.launch.unit) =>
            {
                None
            }
            Some(_) => Launch::of_service(root, &self.launch.unit)
                .and_then(|it| own_launch(root, layout, it))
                .ok(),
            None => Some(self.launch.clone()),
        };
        let written = written.unwrap_or_default();
        let mut unread = written.broken_lines.clone();
        if let (true, Ok(extra)) = (layout.bundles_daemons(), &layout.kubelet.extra) {
            unread.extend_from_slice(&extra.ignored_lines);
        } else if !written.arguments.is_empty() {
            unread.extend(unread::problems(root, &layout.kubelet, &written));
        }
        NextStart {
            odd_words: flags::odd_words(root, &written),
            unread,
            cpu_state: SavedState::read(root, &self.directory, "cpu"),
            memory_state: SavedState::read(root, &self.directory, "memory"),
        }
    }

    pub fn is_running(&self) -> bool {
        self.launch.process.is_some()
    }

    /// Whether it is at least Kubernetes 1.`minor`. An unknown version counts as a current one.
    pub fn is_at_least(&self, minor: u32) -> bool {
        self.version.is_none_or(|version| version >= Version(1, minor, 0))
    }

    /// Whether it asks the runtime which driver to use.
    pub fn asks_runtime(&self, settings: &Settings) -> bool {
        let is_beta = self.is_at_least(31);
        let gate = settings
            .gate("KubeletCgroupDriverFromCRI", if is_beta { Stage::Beta } else { Stage::Alpha });
        let is_stable = self.version >= Some(Version(1, 34, 0));
        is_stable || (self.is_at_least(28) && gate.unwrap_or(is_beta))
    }

    pub async fn ask_version(&self) -> Option<Version> {
        match &self.launch.process {
            Some(process) if process.name() == "kubelite" => {
                let snap =
                    Root::live().read_lossy("/snap/microk8s/current/meta/snap.yaml").ok()??;
                Version::find(snap.lines().find(|line| line.starts_with("version:"))?)
            }
            Some(process) => {
                let name = if process.name() == "kubelet" { "kubelet" } else { "k3s" };
                Version::ask(&process.program()?, name).await
            }
            None => {
                let program = Path::new(self.launch.arguments.first()?);
                Version::ask(Some(program).filter(|path| path.is_absolute())?, "kubelet").await
            }
        }
    }
}

/// The kubelet's own command line, given that of its process or its service.
fn own_launch(root: &Root, layout: &Layout, launch: Launch) -> Result<Launch, FileProblem> {
    if launch.runs("kubelet") {
        Ok(launch)
    } else if launch.arguments.is_empty() || layout.bundles_daemons() {
        usual_launch(root, layout, launch)
    } else {
        launch.behind_wrapper("kubelet")
    }
}

/// Reconstructs the command line from the distribution's usual files. This is for a kubelet that
/// the distribution's own program starts, or that has no service.
fn usual_launch(root: &Root, layout: &Layout, mut launch: Launch) -> Result<Launch, FileProblem> {
    let usual = &layout.kubelet;
    let config = usual.configs.iter().find(|path| root.exists(path));
    let directory = usual.config_dir.as_ref().filter(|path| root.is_dir(path));
    let mut flags = Vec::from_iter(config.map(|path| format!("--config={}", path.display())));
    flags.extend(directory.map(|path| format!("--config-dir={}", path.display())));
    for path in usual.flag_files {
        root.note_format(path, Format::Environment);
        let Some(bytes) = root.read(path)? else { continue };
        let variables = parse_environment(&bytes);
        let lists = variables.iter().filter(|(_, value)| value.trim_start().starts_with('-'));
        flags.extend(lists.flat_map(|(_, value)| words(value)));
        launch.files.push(path.into());
    }
    let extra = usual.extra.clone()?;
    flags.extend(extra.words);
    launch.files.extend(extra.files);
    let is_present = !flags.is_empty() || layout.bundles_daemons();
    launch.arguments = ["kubelet".to_owned()].into_iter().chain(flags).collect();
    launch.arguments.retain(|_| is_present);
    Ok(launch)
}
