//! Works out the runtime handlers that result from containerd's files, and what has no effect.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::files::{self, File};
use super::handler::{DRIVER_OPTION, Handler, Handlers, RUNC_TYPE};
use super::merge::{CRI_PLUGINS, CRI_V3, Cause, Merge, V2_0};
use super::traced_toml::TracedToml;
use super::{cri_faults, schema};
use crate::root::Root;
use crate::source::{FileProblem, Origin, Source, Sourced};
use crate::version::Version;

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
    pub ineffective: Vec<(Handler, Cause)>,
    /// Every other setting that has no effect.
    pub ignored_lines: Vec<FileProblem>,
    /// Where the CRI plugin is turned off.
    pub cri_disabled: Option<Origin>,
    /// Why the CRI plugin does not start, although containerd loads the files.
    cri_fault: Option<FileProblem>,
    /// Whether the CRI plugin leaves huge page limits out of each container's spec.
    pub drops_huge_pages: Sourced<bool>,
    /// Where cgward's NRI plugin is required.
    pub(super) requires_plugin: Option<Origin>,
    pub address: Option<PathBuf>,
    pub state: Option<PathBuf>,
}

/// The oldest containerd series that can read this root file. It is assumed where the real version
/// is unknown.
pub fn oldest_reader(root: &Root, path: &Path) -> Version {
    match File::parse(root, path, Version::series(1, 7))
        .ok()
        .flatten()
        .map_or(0, |file| file.format())
    {
        ..=2 => Version::series(1, 7),
        3 => Version::series(2, 0),
        _ => Version::series(2, 3),
    }
}

impl Config {
    /// Fails if containerd would not start with these files, or would start without CRI.
    pub fn read(root: &Root, path: &Path, containerd: Version) -> Result<Self, FileProblem> {
        Self::load(root, path, containerd)?.with_working_cri()
    }

    pub(super) fn with_working_cri(mut self) -> Result<Self, FileProblem> {
        self.cri_fault.take().map_or(Ok(self), Err)
    }

    /// Goes only as far as `containerd config dump` does.
    pub fn load(root: &Root, path: &Path, containerd: Version) -> Result<Self, FileProblem> {
        let files = files::load(root, path, containerd)?;
        let merge = Merge::new(&files, containerd)?;
        let cri = merge.cri();
        schema::check_cri_types(&cri, containerd)?;
        let (handlers, cri_fault) = handlers(&cri, path, containerd);
        let cri_fault = cri_fault.or_else(|| cri_faults::first(&cri, &merge.images(), containerd));
        let handlers = handlers.with_options_files(root);
        let last = |keys: &[&str]| {
            files.iter().rev().find_map(|file| file.tree.text(keys)).map(PathBuf::from)
        };
        let huge_pages = cri.at(&["disable_hugetlb_controller"]);
        let mut config = Self {
            files: files.iter().map(|file| file.path.clone()).collect(),
            cri_plugin: merge.plugin_to_write(),
            cri_disabled: files.iter().find_map(|file| {
                let disables =
                    file.tree.texts("disabled_plugins").any(|name| merge.disables_cri(file, name));
                file.tree.at(&["disabled_plugins"]).filter(|_| disables)?.origin.clone()
            }),
            drops_huge_pages: Sourced {
                value: huge_pages.is_none_or(TracedToml::is_true),
                source: huge_pages
                    .and_then(|it| it.origin.clone())
                    .map_or(Source::Default, Source::File),
            },
            address: last(&["plugins", "io.containerd.server.v1.grpc", "address"])
                .or_else(|| last(&["grpc", "address"])),
            requires_plugin: super::required_plugin::written_in(&files),
            state: last(&["state"]),
            cri_origin: cri.origin.clone(),
            ineffective: Vec::new(),
            ignored_lines: Vec::new(),
            handlers,
            cri_fault,
        };
        for file in &files {
            config.ignored_lines.extend(schema::ignored_at_top(&file.tree, containerd));
            for (plugin, table) in file.plugins() {
                config.note_what_is_lost(&merge, file, plugin, table, containerd);
            }
        }
        Ok(config)
    }

    fn note_what_is_lost(
        &mut self,
        merge: &Merge<'_>,
        file: &File,
        plugin: &str,
        table: &TracedToml,
        containerd: Version,
    ) {
        let is_replaced = containerd < V2_0 && table.origin != self.cri_origin;
        let is_read = merge.reads(file, plugin);
        let is_lost = |written: &Handler| {
            self.handlers.get(&written.name).is_none_or(|kept| {
                let is_overridden = is_read && kept.driver_origin.is_some();
                let is_same = kept.driver_origin.is_some() && kept.driver == written.driver;
                written.driver_origin.is_some() && !is_overridden && !is_same
            })
        };
        let lost: Vec<Handler> = declared(table, containerd).into_iter().filter(is_lost).collect();
        let cause = || merge.cause(file, plugin);
        if is_read && !is_replaced {
            self.ignored_lines.extend(schema::ignored_in_cri(table, containerd, plugin != CRI_V3));
        } else if lost.is_empty()
            && schema::has_cri_settings(table)
            && (plugin.contains("cri") || CRI_PLUGINS.contains(&plugin))
        {
            let Cause { reason, remedy, .. } = cause();
            let message = format!("this table has no effect: {reason}");
            self.ignored_lines.push(FileProblem::warning(
                table.origin.clone().unwrap_or_default(),
                message,
                remedy,
            ));
        }
        self.ineffective.extend(lost.into_iter().map(|handler| (handler, cause())));
    }
}

/// The handlers that are written anywhere below a table, in the right place or not.
pub(super) fn declared(table: &TracedToml, containerd: Version) -> Vec<Handler> {
    let lists = table.descendants().into_iter().filter(|(key, _)| *key == "runtimes");
    let tables = lists
        .flat_map(|(_, runtimes)| &runtimes.children)
        .filter(|(_, table)| table.value.is_none());
    tables.map(|(name, table)| Handler::new(name, table, containerd)).collect()
}

/// The handlers, and why the CRI plugin cannot work with them if that is so.
fn handlers(cri: &TracedToml, path: &Path, containerd: Version) -> (Handlers, Option<FileProblem>) {
    let built_in = json!({"runc": {"runtime_type": RUNC_TYPE, "options": {DRIVER_OPTION: false}}});
    let mut tables = TracedToml::from_json(&built_in);
    if let Some(written) = cri.at(&["containerd", "runtimes"]) {
        // Before 2.0, the built-in `runc` handler is dropped once a file defines any handler.
        tables.overlay(written.clone(), if containerd < V2_0 { 0 } else { usize::MAX });
    }
    let named = cri.at(&["containerd", "default_runtime_name"]);
    let mut default =
        named.and_then(|name| name.value.as_ref()).and_then(Value::as_str).unwrap_or("runc");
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
    let all = tables.children.iter().map(|(name, table)| Handler::new(name, table, containerd));
    let handlers = Handlers { default: default.to_owned(), all: all.collect() };
    let legacy = cri.at(&["systemd_cgroup"]).filter(|flag| flag.is_true() && containerd < V2_0);
    let fault = match (handlers.get(default), legacy) {
        (None, _) => Some(named.unwrap_or(&tables).problem(
            path,
            format!("the default handler {default:?} is not among the runtimes"),
            "define it, or change default_runtime_name",
        )),
        (Some(default), Some(flag)) if default.runtime_type != "io.containerd.runtime.v1.linux" => {
            Some(flag.problem(
                path,
                "systemd_cgroup = true keeps the CRI plugin from loading".to_owned(),
                "remove it, and set SystemdCgroup = true in the handler's options",
            ))
        }
        (Some(default), _) => default.options_problem.clone().filter(|_| default.is_runc()),
    };
    (handlers, fault)
}
