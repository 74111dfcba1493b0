//! Corrects the cgroup driver of containerd's handlers and of the kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::containerd::Handler;
use crate::kubelet::{DRIVER_KEY, document};
use crate::{Node, Root};
use cgward_policy::Driver;

use super::driver_text;
use super::plan::{CannotFix, Covers, FixPlan, FollowUp, Planned};
use crate::doctor::driver::in_use;
use crate::doctor::findings::first_few;
use crate::doctor::manual_steps::{self, place_of};

/// Gives the kubelet's driver to each runc handler that has no pods.
pub fn match_kubelet(node: &Node, root: &mut Root) -> Planned {
    let Ok((running, kubelet)) = in_use(node) else { return Ok(None) };
    let driver = kubelet.driver;
    let config = node.config();
    // An id alone is overruled by naming the check. An entry for one handler never is.
    let is_accepted = |handler: &Handler| {
        config.ignore_entries().any(|it| it == ("driver-agreement", Some(&handler.name)))
    };
    let fixable = manual_steps::differing(node, driver)
        .filter(|handler| !is_accepted(handler))
        .filter(|handler| manual_steps::for_handler(node, handler, driver).is_none());
    let mut names: BTreeSet<String> = fixable.map(|handler| handler.name.clone()).collect();
    let next = set_handlers(node, root, &names, driver)?;
    if next.configured().and_then(|setup| setup.kubelet).is_none_or(|next| next.driver != driver) {
        return Err(CannotFix(format!(
            "the files would start the kubelet with another driver than {driver}"
        )));
    }
    let summary = match names.is_empty() {
        true => "load the corrected handlers".to_owned(),
        false => format!("give {} the {driver} driver", Vec::from_iter(names.clone()).join(", ")),
    };

    // An earlier run may have corrected the file already, so that only the restart is left to do.
    for loaded in running.handlers.all.iter().filter(|handler| handler.disagrees_with(driver)) {
        if node.as_written(loaded).is_none() && !node.may_run_pods(Some(&loaded.name)) {
            names.insert(loaded.name.clone());
        }
    }
    let is_read_per_pod = |name: &String| {
        running.handlers.get(name).is_some_and(|handler| handler.options_file.is_some())
    };
    let follow_up = match names.iter().all(is_read_per_pod) {
        true => FollowUp::default(),
        false => FollowUp::restart_containerd(&next),
    };
    Ok((!names.is_empty()).then_some(FixPlan {
        summary,
        follow_up,
        covers: Covers::Handlers(names),
    }))
}

/// Sets containerd and the kubelet to the driver that suits the init system.
pub fn match_init_system(node: &Node, root: &mut Root) -> Planned {
    let driver = Driver::from_systemd_cgroup(node.init.is_systemd());
    let Some(settings) = node.settings().filter(|_| manual_steps::for_node(node, driver).is_none())
    else {
        return Ok(None);
    };
    let differing = manual_steps::differing(node, driver);
    let names: BTreeSet<String> = differing.map(|handler| handler.name.clone()).collect();
    if let (None, Some(path)) = (&settings.driver, &settings.main_file) {
        let text = root.read_text(path)?.unwrap_or_default();
        let edited = document::with_field(path, &text, DRIVER_KEY, &driver.to_string());
        root.stage_text(path, edited.ok_or_else(|| uneditable([path]))?)?;
    }
    let next = set_handlers(node, root, &names, driver)?;
    let chosen = next.settings().and_then(|settings| settings.driver.as_ref());
    if chosen.is_none_or(|chosen| chosen.value != driver) {
        return Err(CannotFix(format!("another of the kubelet's files clears {DRIVER_KEY}")));
    }
    let summary = format!("give the kubelet and every runc handler the {driver} driver");
    Ok(Some(FixPlan { summary, follow_up: FollowUp::restart_both(&next), covers: Covers::All }))
}

/// Edits each file once, then reads all of them back to confirm that only these drivers changed.
fn set_handlers(
    node: &Node,
    root: &mut Root,
    names: &BTreeSet<String>,
    driver: Driver,
) -> Result<Node, CannotFix> {
    let config = node.containerd.require_config()?;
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
    if node.handlers_depend_on_version || next.handlers_depend_on_version {
        return Err(CannotFix(
            "the effect depends on containerd's version; give --containerd-version".into(),
        ));
    }
    let found = next.containerd.written_handlers();
    if !found.iter().map(Handler::behaviour).eq(wanted.iter().map(Handler::behaviour)) {
        return Err(uneditable(by_file.keys()));
    }
    Ok(next)
}

fn uneditable<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> CannotFix {
    let files = first_few(paths.into_iter().map(|path| path.display()));
    CannotFix(format!("no edit of {files} sets the driver and nothing else; set it by hand"))
}
