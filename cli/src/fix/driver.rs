//! Mends the choice of driver.

use std::path::Path;

use cgward_node::Node;
use cgward_node::containerd::{Handler, edit};
use cgward_node::kubelet::{DRIVER_KEY, document};
use cgward_node::root::Root;
use cgward_policy::Driver;

use super::plan::{Aftermath, Covers, Plan, Refusal};
use crate::doctor::driver::{disagrees, in_use};
use crate::doctor::obstacles::{obstacle, place_of, switch_obstacle};

/// Gives each idle runc handler the kubelet's driver.
pub fn align(node: &Node, root: &mut Root) -> Result<Option<Plan>, Refusal> {
    let Ok((running, kubelet)) = in_use(node) else { return Ok(None) };
    let driver = kubelet.driver;
    let written = written_handlers(node)?;
    let mendable = |handler: &&Handler| {
        disagrees(handler, driver) && obstacle(node, handler, driver).is_none()
    };
    let mut names: Vec<String> = written.iter().filter(mendable).map(|h| h.name.clone()).collect();
    let next = set_handlers(node, root, &names, driver)?;
    if next.configured().and_then(|setup| setup.kubelet).is_none_or(|next| next.driver != driver) {
        return Err(Refusal(format!(
            "the files would start the kubelet with another driver than {driver}"
        )));
    }
    let summary = format!("give {} the {driver} driver", names.join(", "));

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
    let names: Vec<String> = differing.map(|handler| handler.name.clone()).collect();
    if let (None, Some(path)) = (&settings.driver, &settings.main_file) {
        let text = root.read_text(path)?.unwrap_or_default();
        let edited = document::with_field(path, &text, DRIVER_KEY, &driver.to_string());
        root.stage_content(path, edited.ok_or_else(|| uneditable(path))?)?;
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

/// Stages each edit, and reads the files back to see that it changed that one thing.
fn set_handlers(
    node: &Node,
    root: &mut Root,
    names: &[String],
    driver: Driver,
) -> Result<Node, Refusal> {
    let mut node = node.reread(root);
    for name in names {
        let config = node.containerd.config.as_ref().map_err(Clone::clone)?;
        let mut wanted = config.handlers.all.clone();
        let Some(handler) = wanted.iter_mut().find(|handler| handler.name == *name) else {
            continue;
        };
        let path = place_of(&node, handler).path;
        let text = root.read_text(&path)?.unwrap_or_default();
        let edited = match handler.options_file {
            Some(_) => edit::options_with_driver(&text, driver),
            None => edit::with_driver(&text, config.cri_plugin, handler, driver),
        };
        root.stage_content(&path, edited.ok_or_else(|| uneditable(&path))?)?;
        handler.driver = driver;

        node = node.reread(root);
        let found = written_handlers(&node).unwrap_or_default();
        if !found.iter().map(Handler::behaviour).eq(wanted.iter().map(Handler::behaviour)) {
            return Err(uneditable(&path));
        }
    }
    Ok(node)
}

fn uneditable(path: &Path) -> Refusal {
    Refusal(format!(
        "no edit of {} sets the driver and nothing else; set it by hand",
        path.display()
    ))
}
