//! The settings with which containerd starts, but its CRI plugin does not load.

use std::path::Path;

use super::traced_toml::TracedToml;
use crate::kubelet::is_go_duration;
use crate::source::FileProblem;
use crate::version::Version;

const TO_HOSTS: &str = "move them to hosts.toml files in the directory of config_path";

/// `runtime` and `images` are the merged tables of the two plugins, which are one before containerd 2.
pub(super) fn first(
    runtime: &TracedToml,
    images: &TracedToml,
    containerd: Version,
) -> Option<FileProblem> {
    let durations =
        [(images, "image_pull_progress_timeout"), (runtime, "drain_exec_sync_io_timeout")];
    let mut durations = durations.into_iter().filter(|_| containerd >= Version(1, 7, 0));
    let duration = durations.find_map(|(table, key)| {
        let text = table.text(&[key]).filter(|it| !is_go_duration(it))?;
        Some(fault(
            table.at(&[key])?,
            &format!("{key} = {text:?}"),
            "give a duration with its unit, such as \"5m\"",
        ))
    });
    let mut handlers =
        runtime.at(&["containerd", "runtimes"]).into_iter().flat_map(|it| it.children.values());
    registry(images, containerd)
        .or(duration)
        .or_else(|| plugin_directories(runtime, containerd))
        .or_else(|| handlers.find_map(|handler| of_handler(handler, containerd)))
}

fn fault(place: &TracedToml, what: &str, remedy: &str) -> FileProblem {
    place.problem(Path::new(""), format!("{what} keeps the CRI plugin from loading"), remedy)
}

fn registry(images: &TracedToml, containerd: Version) -> Option<FileProblem> {
    let registry = images.at(&["registry"])?;
    let entries = |key| registry.at(&[key]).into_iter().flat_map(|it| it.children.values());
    let mirror = entries("mirrors").next();
    if registry.text(&["config_path"]).is_some() {
        let tls = entries("configs").find_map(|it| it.at(&["tls"])).filter(|_| containerd.0 < 2);
        let (what, place) = mirror.map(|it| ("mirrors", it)).or(tls.map(|it| ("tls", it)))?;
        return Some(fault(
            place,
            &format!("a table of {what} beside config_path"),
            &format!("remove config_path, or {TO_HOSTS}"),
        ));
    }
    let has_default = (Version(2, 2, 0)..Version(2, 2, 2)).contains(&containerd);
    let mirror = mirror.filter(|_| has_default && registry.at(&["config_path"]).is_none())?;
    let what =
        format!("containerd {containerd} gives config_path a default, so a table of mirrors");
    Some(fault(mirror, &what, &format!("upgrade to 2.2.2, or {TO_HOSTS}")))
}

fn plugin_directories(runtime: &TracedToml, containerd: Version) -> Option<FileProblem> {
    let cni = runtime.at(&["cni"]).filter(|_| containerd >= Version(2, 1, 0))?;
    let several = Vec::from_iter(cni.texts("bin_dirs"));
    // A list that only repeats the default gives way.
    let has_both =
        cni.text(&["bin_dir"]).is_some() && !several.is_empty() && several != ["/opt/cni/bin"];
    Some(fault(
        cni.at(&["bin_dir"]).filter(|_| has_both)?,
        "bin_dir beside bin_dirs",
        "remove bin_dir",
    ))
}

fn of_handler(handler: &TracedToml, containerd: Version) -> Option<FileProblem> {
    const WITHOUT: &str = "privileged_without_host_devices";
    let all_allowed = format!("{WITHOUT}_all_devices_allowed");
    let switch = |key: &str| handler.at(&[key]).filter(|it| it.is_true());
    if let Some(place) =
        switch(&all_allowed).filter(|_| switch(WITHOUT).is_none() && containerd >= Version(1, 7, 0))
    {
        return Some(fault(
            place,
            &format!("{all_allowed} alone"),
            &format!("set {WITHOUT} too, or neither"),
        ));
    }
    let io = handler
        .text(&["io_type"])
        .filter(|it| containerd.0 >= 2 && !["fifo", "streaming"].contains(it))?;
    Some(fault(
        handler.at(&["io_type"])?,
        &format!("io_type = {io:?}"),
        "make it \"fifo\" or \"streaming\"",
    ))
}
