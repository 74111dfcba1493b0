//! The kubelet: how it is started on each distribution, and with which settings.

pub mod document;
mod duration;
mod node_allocatable;
mod running;
mod settings;

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::launch::{Environment, Launch, expand, parse_environment, words};
use crate::layout::{FlagFiles, Layout};
use crate::process::Process;
use crate::root::Root;
use crate::source::FileProblem;
use crate::version::Version;
pub use node_allocatable::{NodeAllocatable, Reservation};
pub use running::{Allocations, RunningKubelet, parse_allocations};
pub use settings::{DEFAULT_CPU_PERIOD, DRIVER_KEY, Settings};

#[derive(Clone, Debug)]
pub struct Kubelet {
    pub launch: Launch,
    pub version: Option<Version>,
    pub settings: Result<Settings, FileProblem>,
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
        let launch = Launch::find(root, process, layout.kubelet_units).and_then(|launch| {
            if launch.runs("kubelet") { Ok(launch) } else { usual_launch(root, layout, launch) }
        });
        match launch {
            Ok(launch) if launch.arguments.is_empty() && process.is_none() => None,
            Ok(launch) => {
                Some(Self { settings: Settings::read(root, &launch), launch, version: None })
            }
            Err(problem) => {
                let launch = Launch { process: process.cloned(), ..Launch::default() };
                Some(Self { launch, version: None, settings: Err(problem) })
            }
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
        let gate = settings.gates.get("KubeletCgroupDriverFromCRI");
        self.is_at_least(28) && gate.copied().unwrap_or(self.is_at_least(31))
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

/// Reconstructs the command line from the distribution's usual files. This is for a kubelet that is
/// built into another program, started by a script, or has no service.
fn usual_launch(root: &Root, layout: &Layout, mut launch: Launch) -> Result<Launch, FileProblem> {
    let config = layout.kubelet_configs.iter().find(|path| root.exists(path));
    let directory = layout.kubelet_config_dir.filter(|path| root.is_dir(path));
    let mut flags: Vec<String> =
        config.map(|path| format!("--config={path}")).into_iter().collect();
    flags.extend(directory.map(|path| format!("--config-dir={path}")));
    match layout.kubelet_flags {
        FlagFiles::None => {}
        FlagFiles::Environment(paths) => {
            for path in paths {
                let Some(bytes) = root.read(path)? else { continue };
                flags.extend(parse_environment(&bytes).iter().flat_map(|(_, value)| words(value)));
                launch.files.push(path.into());
            }
        }
        FlagFiles::Plain(path) => {
            flags.extend(snap_flags(&root.read_lossy(path)?.unwrap_or_default()));
            launch.files.push(path.into());
        }
        FlagFiles::Rancher(path) => flags.extend(rancher_flags(root, path, &mut launch)?),
    }
    let is_present = !flags.is_empty() || layout.bundles_daemons();
    launch.arguments = ["kubelet".to_owned()].into_iter().chain(flags).collect();
    launch.arguments.retain(|_| is_present);
    Ok(launch)
}

fn snap_flags(text: &str) -> Vec<String> {
    let environment = Environment::from([
        ("SNAP".to_owned(), "/snap/microk8s/current".to_owned()),
        ("SNAP_DATA".to_owned(), "/var/snap/microk8s/current".to_owned()),
        ("SNAP_COMMON".to_owned(), "/var/snap/microk8s/common".to_owned()),
    ]);
    let lines = text.lines().filter(|line| !line.trim().starts_with('#'));
    lines.flat_map(words).flat_map(|word| expand(&word, &environment)).collect()
}

/// `kubelet-arg` from the configuration files, unless the service's command line has its own.
fn rancher_flags(
    root: &Root,
    config: &str,
    launch: &mut Launch,
) -> Result<Vec<String>, FileProblem> {
    // k3s hides its arguments once it runs, so they are always read from its service.
    let service = Launch::of_service(root, &launch.unit)?;
    let mut flags: Vec<String> = Vec::new();
    let drop_ins = root.glob(Path::new(&format!("{config}.d/*.y*ml")))?;
    for path in [PathBuf::from(config)].into_iter().chain(drop_ins) {
        let Some(text) = root.read_text(&path)? else { continue };
        let fields = document::parse(&path, &text)?;
        for key in ["kubelet-arg", "kubelet-arg+"] {
            let Some((value, _)) = fields.get(key) else { continue };
            if !key.ends_with('+') {
                flags.clear();
            }
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            flags.extend(items.iter().filter_map(Value::as_str).map(str::to_owned));
        }
        launch.files.push(path);
    }
    let given: Vec<String> = service.values(&["kubelet-arg"]).map(str::to_owned).collect();
    let flags = if given.is_empty() { flags } else { given };
    Ok(flags.iter().map(|flag| format!("--{}", flag.trim_start_matches('-'))).collect())
}
