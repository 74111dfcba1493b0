//! Asks a running node what its files cannot tell.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cgward_host::bus::Bus;
use cgward_host::cgroup::Mounts;
use cgward_host::logind;
use cgward_host::plugin_status::{self, PluginStatus};
use cgward_policy::CgroupVersion;
use cgward_policy::finding::Status;
use cgward_proto::grpc::Channel;

use crate::containerd::{Handler, dump};
use crate::kubelet::Kubelet;
use crate::launch::Launch;
use crate::live::controllers::{self, Realtime};
use crate::live::{EditedFile, Live, Observed, PIN_UNIT, Plugin, leftovers};
use crate::node::Node;
use crate::process::{Process, ProcessTable};
use crate::remembered::Remembered;
use crate::root::{Root, file_name};
use crate::version::Version;

pub(super) async fn observe(
    node: &Node,
    table: &ProcessTable,
    channel: Observed<&Channel>,
) -> Live {
    let root = &Root::live();
    let tree = node.kubepods_tree();
    let mounts = Mounts::live().map_err(|error| format!("cannot find the cgroups: {error}"));
    let kubelet = node.kubelet.as_ref().and_then(|kubelet| kubelet.launch.process.as_ref());
    // A rootless kubelet needs root to delegate controllers to it, so it is looked at through sudo.
    let callers = if kubelet.is_none() { Process::of_sudo_caller() } else { Vec::new() };
    let kubelet_cgroup = kubelet.or(Kubelet::process(&callers)).map_or("/", |it| &it.cgroup);
    let cgroup_version = mounts.clone().map(Mounts::version);
    let is_v2 = cgroup_version == Ok(CgroupVersion::V2);

    let bus = match node.init.is_systemd() {
        true => Bus::to_systemd().await.map_err(text),
        false => Err("systemd does not run".to_owned()),
    };
    let bus = || bus.as_ref().map_err(String::clone);
    let bundles = node.containerd.bundles();
    let likely = [PIN_UNIT, &node.containerd.launch.unit];
    let pins = async {
        let bus = bus().and_then(|bus| is_v2.then_some(bus).ok_or("not cgroup v2".into()))?;
        controllers::pins(bus, root, tree, &likely).await.map_err(text)
    };
    // A call to logind starts it if it is not running, so it is called only if the kubelet needs
    // it.
    let logind = || bus().and_then(|bus| node.shutdown_grace().map(|_| bus).ok_or(String::new()));
    let (pins, logind_delay, shutdown_delayers, leaked_scopes, leaked_shims, runc, config_refusal) = tokio::join!(
        pins,
        async { logind::delay(logind()?).await.map_err(text) },
        async { logind::shutdown_delayers(logind()?).await.map_err(text) },
        async { leftovers::scopes(bus()?, &bundles, channel.clone()?).await.map_err(text) },
        async { leftovers::shims(table, channel.clone()?).await.map_err(text) },
        runc_versions(node),
        config_refusal(node, root),
    );
    Live {
        missing_controllers: mounts
            .map(|mounts| controllers::missing_controllers(root, mounts, tree, kubelet_cgroup))
            .unwrap_or_default(),
        realtime: if is_v2 { controllers::realtime(root) } else { Realtime::default() },
        mount_options: cgward_host::cgroup::mount_options()
            .map_err(|error| format!("cannot read the mount's options: {error}")),
        is_nested: controllers::is_nested(root),
        edited: edited(node, root),
        plugin: plugin(),
        in_effect: cgward_host::config::in_effect(&cgward_host::files::LiveFiles),
        was_plugin_required: node.was_plugin_required(root),
        cgroup_version,
        pins,
        logind_delay,
        shutdown_delayers,
        leaked_scopes,
        leaked_shims,
        runc,
        config_refusal,
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

fn plugin() -> Observed<Option<Plugin>> {
    let status =
        PluginStatus::read().map_err(|error| format!("cannot read its status: {error}"))?;
    let describe = |status: PluginStatus| Plugin {
        is_running: plugin_status::is_running(),
        has_socket: status.socket.exists(),
        status,
    };
    Ok(status.map(describe))
}

async fn config_refusal(node: &Node, root: &Root) -> Observed<Option<String>> {
    let containerd = &node.containerd;
    // Whatever keeps us from reading a file would keep a containerd that we run from it too.
    if let Err(problem) = &containerd.config
        && problem.status == Status::Unknown
    {
        return Err(problem.to_string());
    }
    if !root.exists(&containerd.config_path) {
        return Ok(None);
    }
    let program = containerd.program().ok_or("containerd's program was not found")?;
    let ask = async {
        let dump = dump(&program, &containerd.config_path).await;
        Ok(dump.map_err(|error| format!("{error:#}"))?.err())
    };
    // Where our own reading has failed, we do not know all of the files.
    let Ok(config) = &containerd.config else { return ask.await };
    let files: Vec<&Path> = config.files.iter().chain([&program]).map(PathBuf::as_path).collect();
    static REFUSALS: Remembered<Option<String>> = Remembered::new();
    REFUSALS.or_ask("config dump", &files, ask).await
}

async fn runc_versions(node: &Node) -> BTreeMap<PathBuf, Version> {
    let mut versions = BTreeMap::new();
    // Whoever serves the socket can name any program, so a path counts only if the files name it.
    let written = node.containerd.written_handlers().iter();
    for runtime in written.filter_map(Handler::runtime).chain([Path::new("runc")]) {
        if file_name(runtime) == "runc"
            && !versions.contains_key(runtime)
            && let Some(Some(program)) = node.programs.get(runtime)
            && let Some(version) = Version::ask(program, "runc").await
        {
            versions.insert(runtime.to_owned(), version);
        }
    }
    versions
}

fn edited(node: &Node, root: &Root) -> Vec<EditedFile> {
    let of = |daemon, launch: &Launch, configs: &[PathBuf]| -> Vec<_> {
        let Some(process) = &launch.process else { return Vec::new() };
        let is_newer = |path: &&PathBuf| process.predates(root, path);
        // `systemctl set-property` applies at once, and every reload reruns the generators.
        let is_systemds = |part: &str| part == "system.control" || part.starts_with("generator");
        let needs_restart = |path: &&PathBuf| {
            let below =
                ["/etc/systemd", "/run/systemd"].iter().find_map(|top| path.strip_prefix(top).ok());
            !below.and_then(|below| below.iter().next()?.to_str()).is_some_and(is_systemds)
        };
        let files = configs.iter().chain(&launch.files).filter(needs_restart);
        let files = files.filter(|path| !node.layout.rewrites_at_start(path)).filter(is_newer);
        files
            .map(|path| EditedFile { path: path.clone(), daemon, unit: launch.unit.clone() })
            .collect()
    };
    let containerd = &node.containerd;
    let mut edited = of("containerd", &containerd.launch, containerd.files());
    if let (Some(kubelet), Some(settings)) = (&node.kubelet, node.settings()) {
        edited.extend(of("the kubelet", &kubelet.launch, &settings.files));
    }
    edited
}
