//! Whether cgward's handlers, and the default one, can run a pod.

use std::path::Path;

use cgward_node::Node;
use cgward_node::containerd::Handler;
use cgward_policy::finding::{Finding, Status};

use super::files::advice_to_move;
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
    for handler in config.iter().flat_map(|config| &config.ineffective).filter(is_gone) {
        let trouble = "is lost when containerd merges its files".to_owned();
        report(Status::Fail, handler, trouble, &advice_to_move(node));
    }
    for handler in node.containerd.unimported.iter().filter(is_gone) {
        let root_file = node.containerd.config_path.display();
        let remedy = format!("add it, by its absolute path, to `imports` in {root_file}");
        report(Status::Fail, handler, "is in a file that nothing imports".to_owned(), &remedy);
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
        Some(of_problem(handler.options_problem.as_ref()?).about_handler(&handler.name))
    }));
    conclude(findings, &checked)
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
