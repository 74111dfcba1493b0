//! Where each distribution keeps its files, which of them it generates, and how it is extended.
//!
//! All that is particular to a distribution is in its own file here, which `KNOWN` lists.

mod bottlerocket;
mod canonical;
mod eks;
mod gke;
mod k0s;
mod kubeadm;
mod microk8s;
mod rancher;
mod snap;
mod talos;

use std::path::{Path, PathBuf};

use crate::drop_ins::units_matching;
use crate::node::Node;
use crate::os_release::OsRelease;
use crate::process::Process;
use crate::root::Root;
use crate::source::FileProblem;
pub use k0s::K0S_MARKER;
pub use rancher::rancher_option;

/// They are tried in this order, so a distribution that also has another's paths comes first.
static KNOWN: [&Distribution; 11] = [
    &rancher::RKE2,
    &rancher::K3S,
    &k0s::K0S,
    &microk8s::MICROK8S,
    &canonical::CANONICAL,
    &bottlerocket::BOTTLEROCKET,
    &talos::TALOS,
    &gke::GKE,
    &eks::EKS,
    &kubeadm::KIND,
    &kubeadm::KUBEADM,
];

#[derive(Debug)]
struct Distribution {
    name: &'static str,
    /// It is installed if any of these paths exists, or if `os-release` has this id.
    markers: &'static [&'static str],
    os_id: Option<&'static str>,
    /// If it ships its own containerd and kubelet: a word in their command lines or unit names.
    daemon_keyword: Option<&'static str>,
    /// Changes what differs from the usual layout.
    adapt: fn(&Root, &mut Layout),
}

#[derive(Clone, Debug)]
pub struct Layout {
    distribution: &'static Distribution,
    pub name: &'static str,
    pub kubelet: KubeletLayout,
    pub containerd: ContainerdLayout,
    /// Patterns for the files that the distribution regenerates, each with what to edit instead.
    generated: Vec<(&'static str, &'static str)>,
    /// Where a handler goes if containerd's root file is generated.
    pub extension: fn(&Root, &Request<'_>) -> Result<Extension, Obstacle>,
    /// Whether the distribution restarts containerd by itself when that place changes.
    pub restarts_containerd: bool,
    /// What is wrong with the files that containerd's configuration is generated from.
    pub source_problems: fn(&Root, &Node) -> Vec<FileProblem>,
    /// What will later go wrong for a node that has a handler with this shim.
    pub install_risks: fn(&Root, &Node, &Path) -> Vec<Obstacle>,
}

#[derive(Clone, Debug)]
pub struct KubeletLayout {
    /// Candidates for the service that runs it.
    pub units: &'static [&'static str],
    /// If no command line names its configuration, it is the first of these that exists.
    pub configs: Vec<PathBuf>,
    pub config_dir: Option<PathBuf>,
    pub root_dir: PathBuf,
    /// Environment files whose values are its flags.
    pub flag_files: &'static [&'static str],
    /// The flags that the distribution's own configuration gives a kubelet that it starts.
    pub extra: Result<ExtraFlags, FileProblem>,
    /// Whether the distribution gives it the driver of its own containerd, in no file that we see.
    pub follows_containerd: bool,
    pub makes_cgroup_root: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ExtraFlags {
    pub words: Vec<String>,
    pub files: Vec<PathBuf>,
    pub ignored_lines: Vec<FileProblem>,
}

#[derive(Clone, Debug)]
pub struct ContainerdLayout {
    /// Candidates for the service that runs it.
    pub units: Vec<String>,
    /// Whether that service runs the distribution's own program, which then starts containerd.
    pub is_bundled: bool,
    pub config: PathBuf,
    pub socket: PathBuf,
    pub state: PathBuf,
}

/// What a distribution needs to know to choose the place for a new handler.
#[derive(Debug)]
pub struct Request<'a> {
    pub node: &'a Node,
    /// The `version` of containerd's root file.
    pub format: Option<u64>,
    /// The name for a new file, without its extension.
    pub stem: &'a str,
}

/// A file from which the distribution generates containerd's.
#[derive(Clone, Debug)]
pub struct Extension {
    pub path: PathBuf,
    pub syntax: Syntax,
    /// What a new file must hold before any handler.
    pub initial_text: String,
    /// The CRI plugin's name in that file, if it may differ from the name in the generated one.
    pub plugin: Option<&'static str>,
    pub is_read_at_boot: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    Toml,
    /// A Go template that renders TOML.
    Template,
    /// YAML that begins with `head`, and has the TOML below it with this indentation.
    InYaml {
        head: &'static str,
        indent: &'static str,
    },
}

#[derive(Clone, Debug)]
pub struct Obstacle {
    pub message: String,
    pub remedy: String,
}

impl Extension {
    pub fn new(path: impl Into<PathBuf>, syntax: Syntax, initial_text: &str) -> Self {
        let (path, initial_text) = (path.into(), initial_text.to_owned());
        Self { path, syntax, initial_text, plugin: None, is_read_at_boot: false }
    }
}

impl Obstacle {
    pub fn new(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { message: message.into(), remedy: remedy.into() }
    }
}

impl ContainerdLayout {
    pub fn usual() -> Self {
        Self {
            units: vec!["containerd.service".into()],
            is_bundled: false,
            config: "/etc/containerd/config.toml".into(),
            socket: "/run/containerd/containerd.sock".into(),
            state: "/run/containerd".into(),
        }
    }

    fn bundled(units: &[&str], config: PathBuf, socket: &str, state: &str) -> Self {
        let units = units.iter().map(|&unit| unit.to_owned()).collect();
        Self { units, is_bundled: true, config, socket: socket.into(), state: state.into() }
    }
}

impl Layout {
    /// A running kubelet counts for more than files, and a service for more than other files, since
    /// an uninstalled distribution often leaves some behind.
    pub fn detect(root: &Root, kubelet: Option<&Process>) -> Self {
        let os = OsRelease::read(root);
        let has_unit = |pattern: &str| !units_matching(root, pattern).is_empty();
        let is_in_use = |known: &&&Distribution| {
            let is_installed = || {
                known.markers.iter().any(|path| root.exists(path))
                    || known.os_id.is_some_and(|id| os.is_like(id))
            };
            match (known.daemon_keyword, kubelet) {
                (None, _) => is_installed(),
                (Some(word), Some(kubelet)) => kubelet.mentions(word),
                (Some(word), None) => {
                    is_installed()
                        && (has_unit(&format!("*{word}*.service")) || !has_unit("kubelet.service"))
                }
            }
        };
        Self::of(root, KNOWN.iter().find(is_in_use).map_or(&kubeadm::PLAIN, |known| known))
    }

    /// The same distribution, with its files read again.
    pub fn reread(&self, root: &Root) -> Self {
        Self::of(root, self.distribution)
    }

    fn of(root: &Root, distribution: &'static Distribution) -> Self {
        let mut layout = Self {
            distribution,
            name: distribution.name,
            kubelet: kubeadm::kubelet(),
            containerd: ContainerdLayout::usual(),
            generated: Vec::new(),
            extension: no_extension,
            restarts_containerd: false,
            source_problems: |_, _| Vec::new(),
            install_risks: |_, _, _| Vec::new(),
        };
        (distribution.adapt)(root, &mut layout);
        layout
    }

    /// Whether a daemon is this distribution's own, not one that runs beside it.
    pub fn owns(&self, daemon: &Process) -> bool {
        let mut keywords = KNOWN.iter().filter_map(|known| known.daemon_keyword);
        keywords.find(|word| daemon.mentions(word)) == self.distribution.daemon_keyword
    }

    /// Whether the distribution ships its own containerd and kubelet, as k3s does.
    pub fn bundles_daemons(&self) -> bool {
        self.distribution.daemon_keyword.is_some()
    }

    /// If the distribution overwrites this file, returns what to edit instead.
    pub fn generator_of(&self, path: &Path) -> Option<&'static str> {
        let matches = |pattern| glob::Pattern::new(pattern).is_ok_and(|it| it.matches_path(path));
        self.generated.iter().find(|(pattern, _)| matches(pattern)).map(|(_, instead)| *instead)
    }

    /// Whether a bundled daemon writes this file itself, just after it has started.
    pub fn rewrites_at_start(&self, path: &Path) -> bool {
        self.bundles_daemons() && self.generator_of(path).is_some()
    }
}

fn no_extension(_: &Root, request: &Request<'_>) -> Result<Extension, Obstacle> {
    let (layout, file) = (&request.node.layout, &request.node.containerd.config_path);
    let source = layout.generator_of(file).unwrap_or("its source");
    Err(Obstacle::new(
        format!("{} overwrites {}", layout.name, file.display()),
        format!("add the handler to {source}"),
    ))
}

/// Whether a resolved path belongs to the operating system's image, which is read-only on some
/// systems, and is replaced by an upgrade on all.
pub fn is_in_image(path: &Path) -> bool {
    ["/usr", "/lib", "/nix/store", "/snap"].iter().any(|top| path.starts_with(top))
        && !path.starts_with("/usr/local")
}
