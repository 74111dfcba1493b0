//! Whether each configuration can be read, and is the one that its daemon runs on.

use cgward_node::live::{ApiError, EditedFile};
use cgward_node::{FileProblem, Init, Node, Origin};
use cgward_policy::finding::{Finding, Status};

use super::findings::*;

pub fn containerd(node: &Node) -> CheckResult {
    let containerd = &node.containerd;
    let config = containerd.config.as_ref().map_err(of_problem)?;
    let is_empty_sysroot =
        node.live.is_none() && node.kubelet.is_none() && containerd.launch.files.is_empty();
    if config.files.is_empty() && is_empty_sysroot {
        let nothing = unknown("the sysroot holds no configuration of containerd or the kubelet");
        return Err(nothing.with_remedy("name the directory that holds the node's etc").into());
    }
    let mut findings = Vec::new();
    if let Some(origin) = config.cri_disabled.as_ref().filter(|_| node.kubelet.is_some()) {
        let message =
            format!("{origin}: the CRI plugin is disabled, so the kubelet has no runtime");
        let remedy = "take it out of disabled_plugins, and restart containerd";
        findings.push(finding(Status::Fail, message).at([origin]).with_remedy(remedy));
    }
    for handler in config.handlers.all.iter().filter(|handler| handler.runtime_type.is_empty()) {
        let place = handler.origin.clone().unwrap_or_default();
        let message = format!("{place}: handler {:?} has no runtime_type", handler.name);
        let found = finding(Status::Fail, message).at([&place]).about_handler(&handler.name);
        findings.push(found.with_remedy("add runtime_type = \"io.containerd.runc.v2\" to it"));
    }
    for handler in config.ineffective.iter().filter(|handler| !handler.is_ours()) {
        let place = handler.driver_place().cloned().unwrap_or_default();
        let message = format!("{place}: this setting of handler {:?} has no effect", handler.name);
        let found = finding(Status::Warn, message).at([&place]).about_handler(&handler.name);
        findings.push(found.with_remedy(advice_to_move(node)));
    }
    let files = match config.files.len() {
        0 => "no file".to_owned(),
        files => count(files, "file"),
    };
    or_pass(findings, format!("{files}, {}", count(config.handlers.all.len(), "handler")))
}

/// Advice on where to move a handler's settings so that this containerd reads them.
pub fn advice_to_move(node: &Node) -> String {
    let Ok(config) = &node.containerd.config else { return String::new() };
    let file =
        config.cri_origin.as_ref().map_or(&node.containerd.config_path, |origin| &origin.path);
    let why = match config.cri_plugin {
        "cri" => ", or begin the file with `version = 2`",
        _ if node.containerd.reports_a_driver() => "",
        _ => "; containerd 1 keeps only the last file's table of each plugin",
    };
    format!("move it under [plugins.{:?}] in {}{why}", config.cri_plugin, file.display())
}

pub fn kubelet(node: &Node) -> CheckResult {
    let kubelet = require_installed_kubelet(node)?;
    let settings = kubelet.settings.as_ref().map_err(of_problem)?;
    match settings.files.len() {
        0 => pass("no file; flags alone"),
        files => or_pass(warnings(&settings.ignored_lines), count(files, "file")),
    }
}

fn warnings(ignored_lines: &[FileProblem]) -> Vec<Finding> {
    ignored_lines.iter().map(|line| Finding { status: Status::Warn, ..*of_problem(line) }).collect()
}

pub fn logind(node: &Node) -> CheckResult {
    if node.init == Init::Other {
        return Err(skip("this node has no systemd"));
    }
    let ignored_lines = &node.logind.as_ref().map_err(of_problem)?.ignored_lines;
    or_pass(warnings(ignored_lines), "every shutdown delay in its files is valid")
}

pub fn api(node: &Node) -> CheckResult {
    let error = match node.api.as_ref().ok_or_else(|| skip("needs a running node"))? {
        Ok(api) => {
            return pass(format!("it answers, with {}", count(api.pods.values().sum(), "pod")));
        }
        Err(error) => error,
    };
    let launch = &node.containerd.launch;
    let logs = format!("see `journalctl -u {}` for the reason", launch.unit);
    Ok(vec![match (error, node.kubelet.is_some()) {
        (ApiError::NoCri, true) => finding(Status::Fail, error.to_string()).with_remedy(logs),
        (ApiError::NoCri, false) => *skip(format!("{error}, and no kubelet needs it")),
        (_, true) if launch.process.is_none() && !launch.files.is_empty() => {
            finding(Status::Fail, format!("containerd is not running: {error}")).with_remedy(logs)
        }
        _ => *unknown(format!("{error}; its handlers were read from files alone")),
    }])
}

pub fn restart_pending(node: &Node) -> CheckResult {
    let findings = require_live(node)?.edited.iter().map(|EditedFile { path, daemon, unit }| {
        finding(Status::Warn, format!("{} was written after {daemon} started", path.display()))
            .at([&Origin::file(path)])
            .with_remedy(format!("check the change, then `systemctl restart {unit}`"))
    });
    or_pass(findings.collect(), "no file is newer than the daemon that reads it")
}
