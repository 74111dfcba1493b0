//! Finds the running daemons: containerd's socket and bundles, and the kubelet.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use cgward_proto::grpc::{Channel, Error};

use crate::containerd::BUNDLES;
use crate::kubelet::{Kubelet, RunningKubelet};
use crate::launch::Launch;
use crate::layout::Layout;
use crate::process::{Process, ProcessTable, is_own_pid_namespace};
use crate::root::Root;
use crate::runtime;

#[derive(Clone, Debug, Default)]
pub struct Daemons {
    pub socket: PathBuf,
    /// Whether the user chose that socket.
    pub is_socket_named: bool,
    /// Has a directory for each of containerd's namespaces, with a bundle for each task.
    pub bundles: Option<PathBuf>,
    /// Whether a shim of that containerd runs in there.
    pub are_bundles_sure: bool,
    pub kubelet: Option<RunningKubelet>,
    /// Of containerd, the kubelet and the programs that have either built in.
    pub pids: Vec<i32>,
    /// The daemons are outside this PID namespace, so their process ids mean nothing here.
    pub are_out_of_sight: bool,
}

impl Daemons {
    /// With the containerd at `address`, else the kubelet's, else this machine's.
    pub fn find(address: Option<&Path>) -> Self {
        let (root, table) = (Root::live(), ProcessTable::read());
        let daemons = table.daemons();
        let process = Kubelet::process(&daemons);
        let layout = Layout::detect(&root, process);
        let kubelet = Kubelet::read(&root, &layout, process);
        let (runtime, containerd) = runtime::find(&root, &layout, kubelet.as_ref(), &daemons, None);
        let socket = address.map_or_else(|| runtime.socket(&containerd), |it| bare(it).to_owned());
        // A running shim knows better than a file, which may have been edited since.
        let resolved = socket.canonicalize().unwrap_or_else(|_| socket.clone());
        let bundles = table.shims().find_map(|shim| bundles_of(&shim, &resolved));
        let is_configured =
            address.is_none() || containerd.socket().canonicalize().ok() == Some(resolved);
        let configured = || is_configured.then(|| containerd.bundles().with_file_name(""));
        Self {
            are_bundles_sure: bundles.is_some(),
            bundles: bundles.or_else(configured),
            socket,
            is_socket_named: address.is_some(),
            kubelet: kubelet.zip(process).map(|(it, process)| RunningKubelet::of(it, process)),
            pids: daemons.iter().map(|daemon| daemon.pid).collect(),
            are_out_of_sight: daemons.is_empty()
                && table.shims().next().is_none()
                && is_own_pid_namespace(Path::new("/proc")),
        }
    }
}

/// A shim starts in the first bundle of its pod. `None` for a shim of another containerd.
fn bundles_of(shim: &Process, socket: &Path) -> Option<PathBuf> {
    let launch = Launch { arguments: shim.arguments.clone(), ..Launch::default() };
    let address = launch.path(&["address"])?;
    if address.canonicalize().unwrap_or(address) != socket {
        return None;
    }
    let bundle = fs::read_link(format!("/proc/{}/cwd", shim.pid)).ok()?;
    let bundles = bundle.ancestors().nth(2).filter(|it| it.ends_with(BUNDLES))?;
    bundles.is_dir().then(|| bundles.to_owned())
}

fn bare(address: &Path) -> &Path {
    address.to_str().and_then(|text| text.strip_prefix("unix://")).map_or(address, Path::new)
}

/// Connects to a socket, named by its path or as `unix://PATH`.
pub async fn connect(address: &Path) -> anyhow::Result<Channel> {
    Channel::connect(bare(address)).await.map_err(|error| match &error {
        Error::Connect { cause, .. } if cause.kind() == ErrorKind::PermissionDenied => {
            anyhow!("{error}; run as root")
        }
        _ => anyhow!("{error}; start containerd, or name its socket with --address"),
    })
}
