//! Whether containerd will accept its files, and whether all that is in them takes effect.

use crate::containerd::{Cause, Config, Handler, RUNC_TYPE, UnreadFile};
use crate::{Node, Origin};
use cgward_policy::finding::{Finding, Status};

use super::findings::*;

pub fn check(node: &Node) -> CheckResult {
    require_containerd(node)?;
    let mut findings: Vec<Finding> = of_problems(&node.source_problems).collect();
    match require_loaded(node) {
        Ok(config) => {
            findings.extend(doubts(node));
            findings.extend(faults(node, config));
            findings.extend(without_effect(node, config));
            let files = if config.files.is_empty() {
                "no file".to_owned()
            } else {
                count(config.files.len(), "file")
            };
            or_pass(findings, format!("{files}, {}", count(config.handlers.all.len(), "handler")))
        }
        Err(reason) => Ok([*reason].into_iter().chain(findings).collect()),
    }
}

/// Our reading of the files, unless the node's containerd says otherwise.
fn require_loaded(node: &Node) -> Result<&Config, Box<Finding>> {
    let containerd = &node.containerd;
    let said = node.live.as_ref().and_then(|live| live.config_refusal.as_ref().ok());
    let config = match (&containerd.config, said) {
        (Ok(config), Some(Some(reason))) => {
            let mut refused =
                finding(Status::Fail, format!("containerd refuses its files: {reason}"));
            refused.files = config.files.iter().map(|path| path.display().to_string()).collect();
            return Err(refused
                .with_remedy("correct them until `containerd config dump` succeeds")
                .into());
        }
        (Err(problem), Some(None)) if containerd.expects_refusal => {
            let message =
                format!("containerd loads its files, but cgward cannot follow it: {problem}");
            return Err(unknown(message).at([&problem.origin]).with_remedy(&problem.remedy).into());
        }
        (config, _) => config.as_ref().map_err(of_problem)?,
    };
    let is_empty_sysroot =
        node.live.is_none() && node.kubelet.is_none() && containerd.launch.files.is_empty();
    if config.files.is_empty() && is_empty_sysroot {
        let nothing = unknown("the sysroot holds no configuration of containerd or the kubelet");
        return Err(nothing.with_remedy("name the directory that holds the node's etc").into());
    }
    Ok(config)
}

fn doubts(node: &Node) -> impl Iterator<Item = Finding> {
    let unasked = node.live.as_ref().and_then(|live| live.config_refusal.as_ref().err());
    let unasked = unasked.map(|why| {
        *unknown(format!("containerd was not asked whether it would load its files: {why}"))
    });
    let unversioned = node.handlers_depend_on_version.then(|| {
        unknown("containerd 1 and 2 get different handlers from these files, and its version is not known")
            .with_remedy("give --containerd-version")
    });
    unasked.into_iter().chain(unversioned)
}

fn faults(node: &Node, config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(origin) = config.cri_disabled.as_ref().filter(|_| node.kubelet.is_some()) {
        let message =
            format!("{origin}: the CRI plugin is disabled, so the kubelet has no runtime");
        let remedy = "take it out of disabled_plugins, and restart containerd";
        findings.push(finding(Status::Fail, message).at([origin]).with_remedy(remedy));
    }
    for handler in &config.handlers.all {
        let Handler { name, runtime_type, .. } = handler;
        let place = handler.origin.clone().unwrap_or_default();
        let of_type = |trouble: String| {
            let remedy = format!("give it runtime_type = {RUNC_TYPE:?}");
            finding(Status::Fail, format!("{place}: handler {name:?} {trouble}"))
                .at([&place])
                .with_remedy(remedy)
        };
        let fault = match &handler.options_problem {
            _ if runtime_type.is_empty() => of_type("has no runtime_type".to_owned()),
            _ if handler.has_removed_type(node.containerd.version) => {
                of_type(format!("is of type {runtime_type}, whose shim containerd 2 has removed"))
            }
            Some(problem) if !handler.is_ours() => *of_problem(problem),
            _ => continue,
        };
        findings
            .push(Finding { status: status_of_handler(node, name), ..fault }.about_handler(name));
    }
    findings
}

/// cgward's own handlers are left to `handler-served`.
fn without_effect(node: &Node, config: &Config) -> Vec<Finding> {
    let lost = config.ineffective.iter().filter(|(handler, _)| !handler.is_ours());
    let lost = lost.map(|(handler, Cause { reason, remedy, .. })| {
        let place = handler.driver_place().cloned().unwrap_or_default();
        let message =
            format!("{place}: this setting of handler {:?} has no effect: {reason}", handler.name);
        finding(Status::Warn, message).at([&place]).about_handler(&handler.name).with_remedy(remedy)
    });
    let is_only_ours = |file: &&UnreadFile| {
        !file.handlers.is_empty() && file.handlers.iter().all(Handler::is_ours)
    };
    let unread =
        node.unread_containerd_files.iter().filter(|file| !is_only_ours(file)).map(|file| {
            let why = match file.is_usual_root {
                true => format!(
                    "containerd reads {}, which does not import it",
                    node.containerd.config_path.display()
                ),
                false => "nothing imports it".to_owned(),
            };
            let message = format!("{} has no effect: {why}", file.path.display());
            finding(Status::Warn, message)
                .at([&Origin::file(&file.path)])
                .with_remedy(advice_to_import(node, file))
        });
    let lines = config.ignored_lines.iter().chain(&node.containerd.launch.broken_lines);
    lost.chain(unread).chain(of_problems(lines)).collect()
}

pub fn advice_to_import(node: &Node, file: &UnreadFile) -> String {
    let root_file = &node.containerd.config_path;
    match node.layout.generator_of(root_file) {
        Some(instead) => format!("move its settings to {instead}"),
        None if file.is_usual_root => {
            format!("name it with --config in {}, or remove it", node.containerd.launch.unit)
        }
        None => format!("add it, by its absolute path, to `imports` in {}", root_file.display()),
    }
}
