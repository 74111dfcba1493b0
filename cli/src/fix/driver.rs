//! Mends the choice of driver.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use cgward_node::Node;
use cgward_node::containerd::Handler;
use cgward_node::kubelet::{DRIVER_KEY, document};
use cgward_node::root::Root;
use cgward_policy::Driver;

use super::driver_text;
use super::plan::{Aftermath, Covers, Plan, Refusal};
use crate::doctor::driver::{disagrees, in_use};
use crate::doctor::obstacles::{obstacle, place_of, switch_obstacle};
use crate::doctor::verdict::some_of;

/// Gives each idle runc handler the kubelet's driver.
pub fn align(node: &Node, root: &mut Root) -> Result<Option<Plan>, Refusal> {
    let Ok((running, kubelet)) = in_use(node) else { return Ok(None) };
    let driver = kubelet.driver;
    let written = written_handlers(node)?;
    let mendable = |handler: &&Handler| {
        disagrees(handler, driver) && obstacle(node, handler, driver).is_none()
    };
    let mut names: BTreeSet<String> =
        written.iter().filter(mendable).map(|h| h.name.clone()).collect();
    let next = set_handlers(node, root, &names, driver)?;
    if next.configured().and_then(|setup| setup.kubelet).is_none_or(|next| next.driver != driver) {
        return Err(Refusal(format!(
            "the files would start the kubelet with another driver than {driver}"
        )));
    }
    let summary = format!("give {} the {driver} driver", Vec::from_iter(names.clone()).join(", "));

    // An earlier run may have mended the file, which leaves the restart.
    let is_idle = |handler: &&Handler| !node.may_run_pods(Some(&handler.name));
    let stale = running
        .handlers
        .all
        .iter()
        .filter(|h| disagrees(h, driver) && node.as_written(h).is_none());
    let summary = if names.is_empty() { "load the corrected handlers".to_owned() } else { summary };
    names.extend(stale.filter(is_idle).map(|handler| handler.name.clone()));
    let is_read_per_pod = |name: &String| {
        running.handlers.get(name).is_some_and(|handler| handler.options_file.is_some())
    };
    let then = match names.iter().all(is_read_per_pod) {
        true => Aftermath::default(),
        false => Aftermath::of("driver-agreement", &next),
    };
    Ok((!names.is_empty()).then_some(Plan { summary, then, covers: Covers::Handlers(names) }))
}

/// Sets both sides to the driver that suits the init system.
pub fn switch(node: &Node, root: &mut Root) -> Result<Option<Plan>, Refusal> {
    let driver = Driver::from_systemd_cgroup(node.init.is_systemd());
    let Some(settings) = node.settings().filter(|_| switch_obstacle(node, driver).is_none()) else {
        return Ok(None);
    };
    let differing = written_handlers(node)?.iter().filter(|handler| disagrees(handler, driver));
    let names: BTreeSet<String> = differing.map(|handler| handler.name.clone()).collect();
    if let (None, Some(path)) = (&settings.driver, &settings.main_file) {
        let text = root.read_text(path)?.unwrap_or_default();
        let edited = document::with_field(path, &text, DRIVER_KEY, &driver.to_string());
        root.stage_text(path, edited.ok_or_else(|| uneditable([path]))?)?;
    }
    let next = set_handlers(node, root, &names, driver)?;
    let chosen = next.settings().and_then(|settings| settings.driver.as_ref());
    if chosen.is_none_or(|chosen| chosen.value != driver) {
        return Err(Refusal(format!("another of the kubelet's files clears {DRIVER_KEY}")));
    }
    let summary = format!("give the kubelet and every runc handler the {driver} driver");
    Ok(Some(Plan {
        summary,
        then: Aftermath::of("driver-init-system", &next),
        covers: Covers::All,
    }))
}

fn written_handlers(node: &Node) -> Result<&[Handler], Refusal> {
    Ok(&node.containerd.config.as_ref().map_err(Clone::clone)?.handlers.all)
}

/// Edits each file once, then reads all of them back to confirm that only these drivers changed.
fn set_handlers(
    node: &Node,
    root: &mut Root,
    names: &BTreeSet<String>,
    driver: Driver,
) -> Result<Node, Refusal> {
    let config = node.containerd.config.as_ref().map_err(Clone::clone)?;
    let mut by_file: BTreeMap<PathBuf, Vec<&Handler>> = BTreeMap::new();
    for handler in names.iter().filter_map(|name| config.handlers.get(name)) {
        by_file.entry(place_of(node, handler).path).or_default().push(handler);
    }
    for (path, handlers) in &by_file {
        let text = root.read_text(path)?.unwrap_or_default();
        let edited = match handlers.iter().all(|handler| handler.options_file.is_some()) {
            true => driver_text::in_options_file(&text, driver),
            false => driver_text::in_config(&text, config.cri_plugin, handlers, driver),
        };
        root.stage_text(path, edited.ok_or_else(|| uneditable([path]))?)?;
    }

    let mut wanted = config.handlers.all.clone();
    wanted.iter_mut().filter(|each| names.contains(&each.name)).for_each(|h| h.driver = driver);
    let next = node.reread(root);
    let found = written_handlers(&next).unwrap_or_default();
    if !found.iter().map(Handler::behaviour).eq(wanted.iter().map(Handler::behaviour)) {
        return Err(uneditable(by_file.keys()));
    }
    Ok(next)
}

fn uneditable<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Refusal {
    let files = some_of(paths.into_iter().map(|path| path.display()));
    Refusal(format!("no edit of {files} sets the driver and nothing else; set it by hand"))
}
