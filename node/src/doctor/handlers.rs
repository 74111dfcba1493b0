//! Whether cgward's handlers, the default one and those of running pods can run a container.

use std::path::Path;

use crate::Node;
use crate::containerd::{Handler, Handlers};
use cgward_policy::finding::{Finding, Status};

use super::containerd_files::advice_to_import;
use super::findings::*;

const PATH_REMEDY: &str = "upgrade containerd to 1.6.21, 1.7.1 or later; or put the shim on \
    containerd's PATH and set runtime_type = \"io.containerd.cgward.v2\", with the options in a \
    file that ConfigPath names";

pub fn served(node: &Node) -> CheckResult {
    let running = require_running(node)?.handlers;
    let config = node.containerd.config.as_ref().ok();
    let written = config.map_or(running, |config| &config.handlers);
    let restart = node.containerd.launch.restart_command();
    let mut findings = Vec::new();
    let mut report = |status, handler: &Handler, trouble: String, remedy: &str| {
        let place =
            handler.origin.as_ref().map(|origin| format!(" ({origin})")).unwrap_or_default();
        let found = finding(status, format!("handler {:?}{place} {trouble}", handler.name));
        findings.push(found.at(&handler.origin).about_handler(&handler.name).with_remedy(remedy));
    };

    let is_gone = |handler: &&Handler| handler.is_ours() && written.get(&handler.name).is_none();
    for (handler, cause) in
        config.iter().flat_map(|config| &config.ineffective).filter(|(it, _)| is_gone(&it))
    {
        let trouble = format!("is lost when containerd merges its files: {}", cause.reason);
        report(Status::Fail, handler, trouble, &cause.remedy);
    }
    for file in &node.unread_containerd_files {
        for handler in file.handlers.iter().filter(is_gone) {
            report(
                Status::Fail,
                handler,
                "is in a file that nothing imports".to_owned(),
                &advice_to_import(node, file),
            );
        }
    }
    for handler in running.all.iter().filter(is_gone) {
        let trouble =
            "is loaded but in no file, so it ends with containerd's next start".to_owned();
        report(Status::Warn, handler, trouble, &format!("restore it, or finish with {restart}"));
    }
    // A copy of a node's configuration has no runc, so runc is looked for only on a running node.
    let is_live = node.live.is_some();
    let matters = |h: &&Handler| h.is_ours() || (is_live && h.name == written.default);
    let checked: Vec<&Handler> = written.all.iter().filter(matters).collect();
    for handler in &checked {
        let loaded = running.get(&handler.name);
        if handler.is_ours() && loaded.is_none_or(|loaded| loaded.shim() != handler.shim()) {
            report(Status::Fail, handler, "is not loaded".to_owned(), &restart);
        }
        if handler.is_ours() && handler.is_path_ignored {
            let version = node.containerd.version;
            let trouble = format!("runs without cgward: containerd {version} ignores runtime_path");
            report(Status::Fail, handler, trouble, PATH_REMEDY);
        }
        let shim = handler.shim();
        let programs = [Some(shim.as_path()), handler.runtime().filter(|_| is_live)];
        for program in programs.into_iter().flatten().filter(|program| is_missing(node, program)) {
            let trouble =
                format!("needs {}, which is missing or not executable", program.display());
            report(Status::Fail, handler, trouble, "install it, or correct the handler's path");
        }
    }
    findings.extend(checked.iter().filter_map(|handler| {
        let problem = handler.options_problem.as_ref().filter(|_| handler.is_ours())?;
        Some(of_problem(problem).about_handler(&handler.name))
    }));
    findings.extend(stranded_pods(node, running));
    conclude(findings, &checked)
}

/// Pods whose handler containerd no longer has. They run on, until a container has to start again.
fn stranded_pods(node: &Node, loaded: &Handlers) -> Vec<Finding> {
    let stranded = |what: String| {
        finding(
            Status::Fail,
            format!("{what}, which containerd does not have: they can start no new container"),
        )
        .with_remedy("recreate those pods, or restore the handler")
    };
    let Some(api) = node.api() else {
        let is_stranded = node.our_bundles > 0 && !loaded.all.iter().any(Handler::is_ours);
        let what = || {
            format!("{} of cgward's shim need its handler", count(node.our_bundles, "container"))
        };
        return is_stranded.then(|| stranded(what())).into_iter().collect();
    };
    let gone = api.pods.iter().filter(|(name, _)| loaded.get(name).is_none());
    gone.map(|(name, &pods)| {
        stranded(format!("{} under handler {name:?}", count(pods, "pod"))).about_handler(name)
    })
    .collect()
}

/// Without root we cannot see a bundled containerd's search path, nor into its directories.
fn is_missing(node: &Node, program: &Path) -> bool {
    let is_hidden = node.live.is_some() && node.api().is_none() && node.layout.bundles_daemons();
    !is_hidden && node.programs.get(program).is_some_and(Option::is_none)
}

fn conclude(findings: Vec<Finding>, checked: &[&Handler]) -> CheckResult {
    if findings.is_empty() && !checked.iter().any(|handler| handler.is_ours()) {
        return Err(skip("no handler uses cgward's shim"));
    }
    let names = first_few(checked.iter().map(|handler| &handler.name));
    or_pass(findings, format!("in place, with their programs: {names}"))
}
