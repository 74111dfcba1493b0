//! Follows the kubelet to the runtime that it uses. A node may have several.

use std::path::{Path, PathBuf};

use crate::containerd::Containerd;
use crate::drop_ins::units_matching;
use crate::kubelet::Kubelet;
use crate::layout::{ContainerdLayout, Layout};
use crate::process::Process;
use crate::root::Root;
use crate::source::{FileProblem, Source, Sourced};
use crate::version::Version;

/// A word in the socket's path, and the runtime that it shows.
const OTHER_RUNTIMES: [(&str, &str); 4] = [
    ("crio", "CRI-O"),
    ("cri-o", "CRI-O"),
    ("cri-docker", "cri-dockerd"),
    ("dockershim", "Docker"),
];

/// What the kubelet's endpoint leads to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Runtime {
    /// The containerd that was found. Also the answer where there is no kubelet to follow.
    Containerd,
    Other {
        name: &'static str,
        source: Source,
    },
    /// A socket that the files of no containerd name.
    Unknown(Sourced<PathBuf>),
}

/// The kubelet's containerd. If it has none, the distribution's own, which may still run containers.
pub fn find(
    root: &Root,
    layout: &Layout,
    kubelet: Option<&Kubelet>,
    daemons: &[Process],
    version: Option<Version>,
) -> (Runtime, Containerd) {
    let is_containerd =
        |daemon: &&Process| daemon.name() == "containerd" && !daemon.mentions("docker");
    let running: Vec<&Process> = daemons.iter().filter(is_containerd).collect();
    let own_process =
        running.iter().find(|daemon| layout.owns(daemon)).or(running.first()).copied();
    let read = |home, process| Containerd::read(root, layout, home, process, version);
    let own = read(layout.containerd.clone(), own_process);

    let named = kubelet.and_then(|kubelet| kubelet.settings.as_ref().ok()?.endpoint.clone());
    let endpoint = named.unwrap_or_else(|| Sourced::by_default(layout.containerd.socket.clone()));
    let wanted = normalised(root, &endpoint.value);
    let serves = |containerd: &Containerd| normalised(root, &containerd.socket()) == wanted;
    let is_foreign = own.home.is_bundled && own_process.is_some_and(|daemon| !layout.owns(daemon));
    if kubelet.is_none() || (serves(&own) && !is_foreign) {
        return (Runtime::Containerd, own);
    }
    let of_unit = |unit| ContainerdLayout { units: vec![unit], ..ContainerdLayout::usual() };
    let installed = units_matching(root, "*containerd*.service").into_iter().map(of_unit);
    let homes = installed.chain([ContainerdLayout::usual()]).map(|home| (home, None));
    let candidates =
        running.iter().map(|&daemon| (ContainerdLayout::usual(), Some(daemon))).chain(homes);
    if let Some(found) = candidates.map(|(home, process)| read(home, process)).find(serves) {
        return (Runtime::Containerd, found);
    }
    let path = endpoint.value.to_string_lossy();
    match OTHER_RUNTIMES.iter().find(|(word, _)| path.contains(word)) {
        Some((_, name)) => (Runtime::Other { name, source: endpoint.source }, own),
        // A file that cannot be read may well name that socket.
        None if own.config.is_err() || endpoint.source == Source::Default => {
            (Runtime::Containerd, own)
        }
        None => (Runtime::Unknown(endpoint), own),
    }
}

impl Runtime {
    /// If the kubelet's containerd was not found, the files of another must not be taken for its own.
    pub fn restrict(&self, containerd: Containerd) -> Containerd {
        let Self::Unknown(Sourced { value, source }) = self else { return containerd };
        let problem = FileProblem::unknown(
            source.origin().cloned().unwrap_or_default(),
            format!(
                "the kubelet uses {}, but the containerd that was found serves {}",
                value.display(),
                containerd.socket().display()
            ),
            "make the two agree, or run on the node while the kubelet's runtime runs",
        );
        Containerd { config: Err(problem), ..containerd }
    }

    /// The socket on which to ask about the node's containers.
    pub fn socket(&self, containerd: &Containerd) -> PathBuf {
        match self {
            Self::Unknown(endpoint) => endpoint.value.clone(),
            _ => containerd.socket(),
        }
    }
}

/// A copy of a node's files often lacks the link from `/var/run` to `/run`.
fn normalised(root: &Root, socket: &Path) -> PathBuf {
    let socket = socket
        .strip_prefix("/var/run")
        .map_or(socket.to_owned(), |rest| Path::new("/run").join(rest));
    root.resolve(&socket).unwrap_or(socket)
}
