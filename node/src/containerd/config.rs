//! Loads containerd's configuration files, and works out the runtime handlers that result.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::handler::{DRIVER_OPTION, Handler, Handlers, RUNC_TYPE};
pub use super::merge::CRI_PLUGINS;
use super::merge::{V2_0, format_of, merge};
use super::read_handler::option;
use super::traced_toml::TracedToml;
use crate::root::Root;
use crate::source::{FileProblem, Origin};
use crate::version::Version;

const MAX_FILES: usize = 1000;

#[derive(Clone, Debug)]
pub struct Config {
    /// The files that containerd reads, in order. Empty if it runs on its defaults.
    pub files: Vec<PathBuf>,
    /// The plugin name under which new CRI settings belong.
    pub cri_plugin: &'static str,
    /// The last place at which a file has that plugin's table.
    pub cri_origin: Option<Origin>,
    pub handlers: Handlers,
    /// Handlers that a file defines, but which do not survive the merge, or whose driver does not.
    pub ineffective: Vec<Handler>,
    /// Where the CRI plugin is turned off.
    pub cri_disabled: Option<Origin>,
    pub address: Option<PathBuf>,
    pub state: Option<PathBuf>,
}

/// The oldest containerd series that can read this root file. It is assumed where the real version
/// is unknown.
pub fn oldest_reader(root: &Root, path: &Path) -> Version {
    match parse(root, path, Version::series(1, 7)).ok().flatten().as_ref().map_or(0, format_of) {
        ..=2 => Version::series(1, 7),
        3 => Version::series(2, 0),
        _ => Version::series(2, 3),
    }
}

/// The handlers that one file defines, under any plugin name.
pub fn declared_in(root: &Root, path: &Path, containerd: Version) -> Vec<Handler> {
    parse(root, path, containerd)
        .ok()
        .flatten()
        .map_or(Vec::new(), |tree| declared(&tree, containerd))
}

impl Config {
    pub fn read(root: &Root, path: &Path, containerd: Version) -> Result<Self, FileProblem> {
        let (files, trees): (Vec<_>, Vec<_>) = load(root, path, containerd)?.into_iter().unzip();
        let mut ineffective: Vec<Handler> =
            trees.iter().flat_map(|t| declared(t, containerd)).collect();
        let cri_disabled = trees.iter().find_map(|tree| {
            let disables = tree.texts("disabled_plugins").any(|name| CRI_PLUGINS.contains(&name));
            tree.at(&["disabled_plugins"]).filter(|_| disables)?.origin.clone()
        });
        let last = |keys: &[&str]| trees.iter().rev().find_map(|t| t.text(keys)).map(PathBuf::from);
        let address = last(&["plugins", "io.containerd.server.v1.grpc", "address"])
            .or_else(|| last(&["grpc", "address"]));
        let state = last(&["state"]);

        let (cri_plugin, cri) = merge(trees, path, containerd)?;
        let handlers = handlers(&cri, path, containerd)?.with_options_files(root);
        ineffective.retain(|written| {
            handlers
                .get(&written.name)
                .is_none_or(|kept| written.driver_origin.is_some() && kept.driver_origin.is_none())
        });
        let cri_origin = cri.origin;
        Ok(Self {
            files,
            cri_plugin,
            cri_origin,
            handlers,
            ineffective,
            cri_disabled,
            address,
            state,
        })
    }
}

fn parse(root: &Root, path: &Path, containerd: Version) -> Result<Option<TracedToml>, FileProblem> {
    let Some(text) = root.read_utf8(path)? else { return Ok(None) };
    if text.has_bom && containerd >= V2_0 {
        let message = "begins with a byte order mark, which containerd 2 refuses";
        return Err(FileProblem::invalid(Origin::line(path, 1), message, "save it as plain UTF-8"));
    }
    let tree = TracedToml::parse(path, &text.body)?;
    tree.require("version", "a number, without quotes", Value::is_u64)?;
    for key in ["imports", "disabled_plugins"] {
        let is_list =
            |value: &Value| value.as_array().is_some_and(|all| all.iter().all(Value::is_string));
        tree.require(key, "a list of strings, in brackets", is_list)?;
    }
    Ok(Some(tree))
}

/// The root file and its imports, breadth first.
fn load(
    root: &Root,
    path: &Path,
    containerd: Version,
) -> Result<Vec<(PathBuf, TracedToml)>, FileProblem> {
    let mut loaded: Vec<(PathBuf, TracedToml)> = Vec::new();
    let mut pending = VecDeque::from([(path.to_owned(), None::<Origin>)]);
    // A file is loaded once, so a pattern that many files import is also expanded only once.
    let (mut seen_files, mut seen_patterns) = (BTreeSet::from([path.to_owned()]), BTreeSet::new());
    while let Some((path, importer)) = pending.pop_front() {
        let Some(tree) = parse(root, &path, containerd)? else {
            match importer {
                Some(importer) => return Err(FileProblem::missing(&path, importer)),
                None => continue,
            }
        };
        let here = tree.at(&["imports"]).and_then(|imports| imports.origin.clone());
        for import in tree.texts("imports") {
            let is_pattern = import.contains('*');
            let is_from_top = is_pattern && globs_in_working_directory(containerd);
            let base = if is_from_top { "/".into() } else { path.with_file_name("") };
            let import = clean(&base.join(import));
            if is_pattern && !seen_patterns.insert(import.clone()) {
                continue;
            }
            let paths = if is_pattern { root.glob(&import)? } else { vec![import] };
            let unseen = paths.into_iter().filter(|path| seen_files.insert(path.clone()));
            pending.extend(unseen.map(|path| (path, here.clone())));
        }
        if loaded.len() == MAX_FILES {
            let error = std::io::Error::other(format!("more than {MAX_FILES} files are imported"));
            return Err(FileProblem::unreadable(&path, &error));
        }
        loaded.push((path, tree));
    }
    Ok(loaded)
}

/// These releases resolve a relative pattern against their working directory, which for a service
/// is `/`.
fn globs_in_working_directory(containerd: Version) -> bool {
    containerd < Version(1, 6, 29) || (Version(1, 7, 0)..Version(1, 7, 16)).contains(&containerd)
}

/// Removes `..` without looking at the disk, as Go does.
fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for part in path {
        if part == ".." {
            cleaned.pop();
        } else {
            cleaned.push(part);
        }
    }
    cleaned
}

fn handlers(cri: &TracedToml, path: &Path, containerd: Version) -> Result<Handlers, FileProblem> {
    let built_in = json!({"runc": {"runtime_type": RUNC_TYPE, "options": {DRIVER_OPTION: false}}});
    let mut tables = TracedToml::from_json(&built_in);
    if let Some(written) = cri.at(&["containerd", "runtimes"]) {
        // Before 2.0, the built-in `runc` handler is dropped once a file defines any handler.
        tables.overlay(written.clone(), if containerd < V2_0 { 0 } else { usize::MAX });
    }
    let mut default = cri.text(&["containerd", "default_runtime_name"]).unwrap_or("runc");
    if containerd < V2_0 {
        for (key, name) in
            [("untrusted_workload_runtime", "untrusted"), ("default_runtime", "default")]
        {
            let old_style = cri.at(&["containerd", key]);
            if let Some(table) = old_style.filter(|table| table.text(&["runtime_type"]).is_some()) {
                *tables.table(&[name]) = table.clone();
                default = if name == "default" { name } else { default };
            }
        }
    }
    let Some(default_table) = tables.at(&[default]) else {
        let place = cri.at(&["containerd", "default_runtime_name"]).unwrap_or(&tables);
        let message = format!("the default handler {default:?} is not among the runtimes");
        return Err(place.problem(path, message, "define it, or change default_runtime_name"));
    };
    let legacy = cri.at(&["systemd_cgroup"]).filter(|flag| flag.value == Some(Value::Bool(true)));
    let is_legacy = default_table.text(&["runtime_type"]) == Some("io.containerd.runtime.v1.linux");
    if let Some(flag) = legacy.filter(|_| containerd < V2_0 && !is_legacy) {
        let message = "systemd_cgroup = true keeps the CRI plugin from loading".to_owned();
        let remedy = "remove it, and set SystemdCgroup = true in the handler's options";
        return Err(flag.problem(path, message, remedy));
    }
    let mut all = Vec::new();
    for (name, table) in &tables.children {
        let handler = Handler::new(name, table, containerd);
        if let Some(option) = option(table, DRIVER_OPTION, containerd).filter(|_| handler.is_runc())
            && !option.value.as_ref().is_some_and(Value::is_boolean)
        {
            let message = format!("{DRIVER_OPTION} is not a boolean, so no pod of {name:?} starts");
            return Err(option.problem(path, message, "write true or false, without quotes"));
        }
        all.push(handler);
    }
    Ok(Handlers { default: default.to_owned(), all })
}

fn declared(tree: &TracedToml, containerd: Version) -> Vec<Handler> {
    let tables = CRI_PLUGINS.map(|plugin| tree.at(&["plugins", plugin, "containerd", "runtimes"]));
    let tables = tables.into_iter().flatten().flat_map(|runtimes| &runtimes.children);
    tables.map(|(name, table)| Handler::new(name, table, containerd)).collect()
}
