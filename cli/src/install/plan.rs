//! Decides what `install` writes. Each way of writing it is tried on staged files, which are read
//! back as containerd would read them; the first that adds our handler and changes nothing else wins.

use std::path::Path;

use anyhow::{Context, Result};
use cgward_host::config::CONFIG_PATH;
use cgward_node::containerd::{CRI_V2, Config, Handler, Handlers, handler_keys};
use cgward_node::layout::Syntax;
use cgward_node::runtime::Runtime;
use cgward_node::{Node, Root, Version};
use cgward_policy::config::Mode;

use super::args::Args;
use super::destination::{self, Addition, Destination, is_generated};
use super::handler::{self, NewHandler};
use super::outcome::refusal;
use super::removal;
use cgward_node::edit::{Change, Purpose, UndoEntry, toml};

/// The changes that make up one record of the journal. containerd can start after any step.
pub struct InstallStep {
    pub purpose: Purpose,
    pub changes: Vec<Change>,
}

pub struct InstallPlan {
    pub steps: Vec<InstallStep>,
    /// One change for each file, however many steps touch it.
    pub net_changes: Vec<Change>,
    /// The files as they will be once the distribution has regenerated its own.
    pub preview: Root,
    /// The node that has those files.
    pub next: Node,
    pub destination: Destination,
    pub toml: String,
    /// The handler that was copied. `None` if ours is the operator's own, and was left as it is.
    pub source: Option<String>,
}

struct Planner<'a> {
    args: &'a Args,
    node: &'a Node,
    root: &'a Root,
    records: &'a [UndoEntry],
    /// The node without what an earlier run wrote for this handler.
    base: &'a Node,
    config: &'a Config,
    /// The handler that must be the default afterwards.
    default: &'a str,
    source: Option<&'a Handler>,
}

pub fn plan(
    args: &Args,
    node: &Node,
    root: &Root,
    records: &[UndoEntry],
    shim: &Path,
) -> Result<InstallPlan> {
    if let Runtime::Other { name, source } = &node.runtime {
        let message = format!(
            "the kubelet uses {name} ({source}), so no pod could use a handler of containerd"
        );
        return Err(refusal(message, "point the kubelet at containerd first"));
    }
    let name = args.handler.as_str();
    let mut without = root.clone();
    removal::remove(node, &mut without, records, &[name])?;
    let own = node.reread(&without).containerd.config.ok().and_then(|config| {
        let origin = config.handlers.get(name)?.origin.clone();
        origin.filter(|origin| !is_generated(node, &origin.path))
    });
    let was_made_default =
        own.is_none() && removal::restore_default(node, &mut without, records, &[name])?;
    if own.is_none() {
        remove_from_generated(node, &mut without, name)?;
    }
    let base = node.reread(&without);
    let config = base.containerd.require_config().map_err(|problem| {
        let is_pending =
            is_generated(node, &problem.origin.path) && !root.exists(&problem.origin.path);
        if is_pending {
            refusal(problem.to_string(), "install on the started node")
        } else {
            problem.into()
        }
    })?;
    handler::ensure_can_add(&base, config, name)?;
    let is_default = args.set_as_default || was_made_default;
    let default = if is_default { name } else { &config.handlers.default };
    let named = args.from_handler.as_deref();
    let source = own.is_none().then(|| handler::source(&config.handlers, named)).transpose()?;
    let planner = Planner { args, node, root, records, base: &base, config, default, source };

    let variants: Vec<Option<NewHandler>> = source.map_or(vec![None], |source| {
        let ours = |driver| Some(NewHandler::new(node, name, source, shim, driver));
        handler::drivers(&base, source).map(ours).into()
    });
    let destinations = destination::candidates(&base, &without, config, name)?;
    for destination in &destinations {
        for plugin in destination::plugins(config) {
            for ours in &variants {
                if let Some(plan) = planner.attempt(destination, plugin, ours.as_ref())? {
                    return Ok(plan);
                }
            }
        }
    }
    let mut tried: Vec<_> =
        destinations.iter().map(|each| each.file.path.display().to_string()).collect();
    tried.dedup();
    let (wish, remedy) = if args.set_as_default {
        (" as the default", "leave out --set-as-default, and set default_runtime_name by hand")
    } else {
        ("", "run `cgward doctor`, or add the handler by hand")
    };
    let kept = "keeps every other handler and the kubelet's driver as they are";
    Err(refusal(
        format!("no edit of {} adds {name:?}{wish} and {kept}", tried.join(" or ")),
        remedy,
    ))
}

/// Stages the generated files as they were before an earlier run's handler reached them.
fn remove_from_generated(node: &Node, root: &mut Root, name: &str) -> Result<()> {
    if !node.containerd.written_handlers().iter().any(|each| each.name == name && each.is_ours()) {
        return Ok(());
    }
    for path in node.containerd.files() {
        if let Some(text) = root.read_text(path)?.filter(|_| is_generated(node, path)) {
            let without = removal::without_handler(&text, name);
            let without = without.and_then(|text| removal::without_default(&text, name));
            root.stage_text(path, without.unwrap_or(text))?;
        }
    }
    Ok(())
}

impl Planner<'_> {
    fn attempt(
        &self,
        destination: &Destination,
        plugin: &str,
        ours: Option<&NewHandler>,
    ) -> Result<Option<InstallPlan>> {
        let name = self.args.handler.as_str();
        let addition_under = |plugin| {
            let tables = ours.map(|ours| ours.text(plugin));
            Addition { plugin, name, tables, as_default: self.args.set_as_default }
        };
        let addition = addition_under(destination.file.plugin.unwrap_or(plugin));
        let mut steps = Vec::new();
        let mut done = self.root.clone();
        let mut step = |purpose: Purpose, next: &Root| {
            let changes = Change::meaningful(&done, next)?;
            steps.push(InstallStep { purpose, changes });
            done = next.clone();
            anyhow::Ok(())
        };

        let mut staged = self.root.clone();
        self.stage_mode(&mut staged)?;
        step(Purpose::AuditMode(name.to_owned()), &staged)?;
        if let Some((path, options)) = ours.and_then(|ours| ours.options_file.as_ref()) {
            staged.stage_text(path, options.as_str())?;
            step(Purpose::ShimFiles, &staged)?;
        }
        if ours.is_some() {
            self.stage_prerequisites(&mut staged, destination, plugin)?;
            step(Purpose::Prerequisite, &staged)?;
        }
        removal::remove(self.node, &mut staged, self.records, &[name])?;
        if ours.is_some() || addition.as_default {
            let text = staged.read_text(&destination.file.path)?.unwrap_or_default();
            let Some(text) = destination.with(&text, &addition) else { return Ok(None) };
            staged.stage_text(&destination.file.path, text)?;
        }
        step(Purpose::Handler(name.to_owned()), &staged)?;

        if let Some(rendered) = destination.rendered.as_ref().filter(|_| ours.is_some()) {
            remove_from_generated(self.node, &mut staged, name)?;
            let text = staged.read_text(rendered)?.unwrap_or_default();
            let Some(text) = destination.predict_rendered(&text, &addition_under(plugin)) else {
                return Ok(None);
            };
            staged.stage_text(rendered, text)?;
        }
        let next = self.node.reread(&staged);
        if !self.accepts(&next, ours) {
            return Ok(None);
        }
        steps.retain(|step| !step.changes.is_empty());
        let mut written = self.root.clone();
        for change in steps.iter().flat_map(|step| &step.changes) {
            written.stage(&change.path, change.after.clone())?;
        }
        Ok(Some(InstallPlan {
            steps,
            net_changes: Change::between(self.root, &written)?,
            preview: staged,
            next,
            destination: destination.clone(),
            toml: addition.merged_into("").unwrap_or_default(),
            source: self.source.map(|source| source.name.clone()),
        }))
    }

    /// Sets audit mode, or undoes an earlier run's setting of it.
    fn stage_mode(&self, root: &mut Root) -> Result<()> {
        if !self.args.audit {
            let purpose = Purpose::AuditMode(self.args.handler.clone());
            let mut earlier = self.records.iter().rev().filter(|record| record.purpose == purpose);
            return earlier.try_for_each(|record| record.stage_undo(root));
        }
        if self.node.own_config.as_ref().map_err(Clone::clone)?.mode != Mode::Audit {
            let path = Path::new(CONFIG_PATH);
            let text =
                toml::set(&root.read_text(path)?.unwrap_or_default(), &["mode"], "\"audit\"");
            root.stage_text(path, text.with_context(|| format!("cannot edit {CONFIG_PATH}"))?)?;
        }
        Ok(())
    }

    fn stage_prerequisites(
        &self,
        root: &mut Root,
        destination: &Destination,
        plugin: &str,
    ) -> Result<()> {
        let initial_text = &destination.file.initial_text;
        let is_blank =
            |text: &str| destination.rendered.is_none() && toml::meaning(text) == toml::meaning("");
        let mut text = match root.read_text(&destination.file.path)? {
            Some(text) if is_blank(&text) && plugin == CRI_V2 => toml::append(&text, initial_text),
            text => text.unwrap_or_else(|| initial_text.clone()),
        };
        let built_in = self.config.handlers.get("runc").filter(|runc| runc.origin.is_none());
        if let Some(runc) = built_in.and_then(|runc| runc.settings.as_object())
            && self.base.containerd.version < Version(2, 0, 0)
            && destination.rendered.is_none()
        {
            let why = "containerd 1.x drops its built-in handler once a file has any other";
            let keys = handler_keys(plugin, "runc");
            let lines = format!("{}: {why}.\n{}", toml::MARK, toml::table_text(&keys, runc));
            text = toml::add_table(&text, &keys, &lines).unwrap_or(text);
        }
        if !matches!(destination.file.syntax, Syntax::InYaml { .. }) && !text.is_empty() {
            root.stage_text(&destination.file.path, text)?;
        }
        Ok(())
    }

    /// Whether `next` has our handler and the right default, and is otherwise unchanged.
    fn accepts(&self, next: &Node, ours: Option<&NewHandler>) -> bool {
        let Ok(Config { handlers: after, .. }) = &next.containerd.config else { return false };
        let (name, before) = (self.args.handler.as_str(), &self.config.handlers);
        let containerd = &self.base.containerd;
        let may_report = containerd.reports_a_driver() || containerd.is_version_assumed;
        after.get(name).is_some_and(|found| ours.is_none_or(|ours| ours.matches(found)))
            && after.default == self.default
            && !next.handlers_depend_on_version
            && others(after, &[name]) == others(before, &[name])
            && (!may_report || next.driver_reported_for(after) == next.driver_reported_for(before))
    }
}

/// The settings of every handler but these.
pub fn others(handlers: &Handlers, names: &[&str]) -> Vec<(String, serde_json::Value)> {
    let others = handlers.all.iter().filter(|handler| !names.contains(&handler.name.as_str()));
    others.map(|handler| (handler.name.clone(), handler.settings.clone())).collect()
}
