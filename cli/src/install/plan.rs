//! Decides what `install` writes. Each way of writing it is tried on staged files, which are read
//! back as containerd would read them; the first that adds our handler and changes nothing else wins.

use std::path::Path;

use anyhow::{Context, Result};
use cgward_host::config::CONFIG_PATH;
use cgward_node::Node;
use cgward_node::containerd::{Config, Handler, Handlers, handler_keys};
use cgward_node::root::Root;
use cgward_node::version::Version;
use cgward_policy::config::Mode;

use super::args::Args;
use super::handler::{self, Draft};
use super::outcome::refusal;
use super::place::{self, Addition, Form, Place, is_generated};
use super::removal;
use crate::edit::{Change, Purpose, Record, toml};

/// Changes that make one record. After each step, containerd can start.
pub struct Step {
    pub purpose: Purpose,
    pub changes: Vec<Change>,
}

pub struct Plan {
    pub steps: Vec<Step>,
    /// The files, and the node, once the distribution has rendered them too.
    pub preview: Root,
    pub next: Node,
    pub place: Place,
    pub toml: String,
    /// The handler that was copied. `None` if ours is the operator's own, and was left as it is.
    pub source: Option<String>,
}

struct Planner<'a> {
    args: &'a Args,
    node: &'a Node,
    root: &'a Root,
    records: &'a [Record],
    /// The node without what an earlier run wrote for this handler.
    base: &'a Node,
    config: &'a Config,
    /// The default that must result.
    default: &'a str,
}

pub fn plan(
    args: &Args,
    node: &Node,
    root: &Root,
    records: &[Record],
    shim: &Path,
) -> Result<Plan> {
    let name = args.handler.as_str();
    let mut bare = root.clone();
    removal::strip(node, &mut bare, records, &[name])?;
    let own = node.reread(&bare).containerd.config.ok().and_then(|config| {
        let origin = config.handlers.get(name)?.origin.clone();
        origin.filter(|origin| !is_generated(node, root, &origin.path))
    });
    let was_made_default =
        own.is_none() && removal::restore_default(node, &mut bare, records, &[name])?;
    if own.is_none() {
        unrender(node, &mut bare, name)?;
    }
    let base = node.reread(&bare);
    let config = base.containerd.config.as_ref().map_err(Clone::clone)?;
    handler::ensure_room(&base, config, name)?;
    let is_default = args.set_as_default || was_made_default;
    let default = if is_default { name } else { &config.handlers.default };
    let planner = Planner { args, node, root, records, base: &base, config, default };

    let source =
        own.is_none().then(|| handler::source(&config.handlers, args.from_handler.as_deref()));
    let source = source.transpose()?;
    let drafts: Vec<Option<Draft>> = source.map_or(vec![None], |source| {
        let draft = |driver| Some(Draft::new(node, name, source, shim, driver));
        handler::drivers(&base, source).map(draft).into()
    });
    let places = place::candidates(&base, &bare, config, name)?;
    for place in &places {
        for plugin in place::plugins(config) {
            for draft in &drafts {
                if let Some(plan) = planner.attempt(place, plugin, draft.as_ref())? {
                    return Ok(Plan { source: source.map(|source| source.name.clone()), ..plan });
                }
            }
        }
    }
    let mut tried: Vec<_> = places.iter().map(|place| place.path.display().to_string()).collect();
    tried.dedup();
    let (wish, remedy) = match args.set_as_default {
        true => {
            (" as the default", "leave out --set-as-default, and set default_runtime_name by hand")
        }
        false => ("", "run `cgward doctor`, or add the handler by hand"),
    };
    let tried = tried.join(" or ");
    Err(refusal(
        format!(
            "no edit of {tried} adds {name:?}{wish} and keeps every other handler and the kubelet's driver as they are"
        ),
        remedy,
    ))
}

/// Stages the generated files as they were before an earlier run's handler reached them.
fn unrender(node: &Node, root: &mut Root, name: &str) -> Result<()> {
    let Ok(config) = &node.containerd.config else { return Ok(()) };
    if !config.handlers.get(name).is_some_and(Handler::is_ours) {
        return Ok(());
    }
    for path in &config.files {
        if let Some(text) = root.read_text(path)?.filter(|_| is_generated(node, root, path)) {
            let bare = removal::without_handler(&text, name);
            let bare = bare.and_then(|text| removal::without_default(&text, name));
            root.stage_text(path, bare.unwrap_or(text))?;
        }
    }
    Ok(())
}

impl Planner<'_> {
    fn attempt(&self, place: &Place, plugin: &str, draft: Option<&Draft>) -> Result<Option<Plan>> {
        let name = self.args.handler.as_str();
        let tables = draft.map(|draft| draft.text(plugin));
        let addition = Addition { plugin, name, tables, as_default: self.args.set_as_default };
        let mut steps = Vec::new();
        let mut done = self.root.clone();
        let mut step = |purpose: Purpose, next: &Root| {
            let changes = Change::meaningful(&done, next)?;
            steps.push(Step { purpose, changes });
            done = next.clone();
            anyhow::Ok(())
        };

        let mut staged = self.root.clone();
        self.stage_mode(&mut staged)?;
        step(Purpose::AuditMode(name.to_owned()), &staged)?;
        if let Some((path, options)) = draft.and_then(|draft| draft.options_file.as_ref()) {
            staged.stage_text(path, options.as_str())?;
            step(Purpose::ShimFiles, &staged)?;
        }
        if draft.is_some() {
            self.stage_groundwork(&mut staged, place, plugin)?;
            step(Purpose::Prerequisite, &staged)?;
        }
        removal::strip(self.node, &mut staged, self.records, &[name])?;
        if draft.is_some() || addition.as_default {
            let text = staged.read_text(&place.path)?.unwrap_or_default();
            let Some(text) = place.with(&text, &addition) else { return Ok(None) };
            staged.stage_text(&place.path, text)?;
        }
        step(Purpose::Handler(name.to_owned()), &staged)?;

        if let Some(rendered) = place.rendered.as_ref().filter(|_| draft.is_some()) {
            unrender(self.node, &mut staged, name)?;
            let text = staged.read_text(rendered)?.unwrap_or_default();
            let Some(text) = place.foresee(&text, &addition) else { return Ok(None) };
            staged.stage_text(rendered, text)?;
        }
        let next = self.node.reread(&staged);
        if !next.containerd.config.as_ref().is_ok_and(|next| self.accepts(&next.handlers, draft)) {
            return Ok(None);
        }
        steps.retain(|step| !step.changes.is_empty());
        let toml = addition.merged_into("").unwrap_or_default();
        Ok(Some(Plan { steps, preview: staged, next, place: place.clone(), toml, source: None }))
    }

    /// Sets the audit mode, or takes back an earlier run's.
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

    fn stage_groundwork(&self, root: &mut Root, place: &Place, plugin: &str) -> Result<()> {
        let mut text = root.read_text(&place.path)?.unwrap_or_else(|| place.seed.clone());
        let built_in = self.config.handlers.get("runc").filter(|runc| runc.origin.is_none());
        if let Some(runc) = built_in.and_then(|runc| runc.settings.as_object())
            && self.base.containerd.version < Version(2, 0, 0)
            && place.rendered.is_none()
        {
            let why = "containerd 1.x drops its built-in handler once a file has any other";
            let keys = handler_keys(plugin, "runc");
            let lines = format!("{}: {why}.\n{}", toml::MARK, toml::table_text(&keys, runc));
            text = toml::add_table(&text, &keys, &lines).unwrap_or(text);
        }
        if place.form != Form::NodeConfig && !text.is_empty() {
            root.stage_text(&place.path, text)?;
        }
        Ok(())
    }

    fn accepts(&self, next: &Handlers, draft: Option<&Draft>) -> bool {
        let (name, before) = (self.args.handler.as_str(), &self.config.handlers);
        let containerd = &self.base.containerd;
        let may_tell = containerd.names_a_driver() || containerd.is_version_assumed;
        next.get(name).is_some_and(|ours| draft.is_none_or(|draft| draft.is(ours)))
            && next.default == self.default
            && others(next, &[name]) == others(before, &[name])
            && (!may_tell
                || self.base.driver_reported_for(next) == self.base.driver_reported_for(before))
    }
}

/// The settings of every handler but these.
pub fn others(handlers: &Handlers, names: &[&str]) -> Vec<(String, serde_json::Value)> {
    let others = handlers.all.iter().filter(|handler| !names.contains(&handler.name.as_str()));
    others.map(|handler| (handler.name.clone(), handler.settings.clone())).collect()
}
