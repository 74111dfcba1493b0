//! The cases in which `fix` must not change a driver, and the steps that the operator takes
//! instead.

use std::path::Path;

use crate::containerd::Handler;
use crate::kubelet::DRIVER_KEY;
use crate::layout::is_in_image;
use crate::{Init, Node, Origin};
use cgward_policy::Driver;

use super::containerd_files::advice_to_import;

/// The file in which a handler's driver is, or would be, set.
pub fn place_of(node: &Node, handler: &Handler) -> Origin {
    if let (Some(file), None) = (&handler.options_file, &handler.driver_origin) {
        return Origin::file(file);
    }
    let config = node.containerd.config.as_ref().ok();
    let place = handler.driver_place().or_else(|| config?.cri_origin.as_ref());
    place.cloned().unwrap_or_else(|| Origin::file(&node.containerd.config_path))
}

/// If `fix` must not give a handler this driver, returns the steps for doing it by hand.
pub fn for_handler(node: &Node, handler: &Handler, driver: Driver) -> Option<String> {
    let file = place_of(node, handler).path;
    let generator = node.layout.generator_of(&file);
    let change = format!(
        "set SystemdCgroup = {} for {:?} in {}",
        driver == Driver::Systemd,
        handler.name,
        generator.map_or(file.display().to_string(), |instead| {
            format!("{instead} ({} is generated)", file.display())
        })
    );
    let restart = node.containerd.launch.restart_command();
    if driver == Driver::Systemd && node.init == Init::Other {
        Some("the kubelet's driver needs systemd; see driver-init-system".to_owned())
    } else if node.pods_outside(driver).is_some() {
        Some(format!("pods run under the other driver: {}", switch_steps(node, driver)))
    } else if let Some(advice) = cause_to_remove(node, Some(&handler.name)) {
        Some(advice)
    } else if is_in_image(&file) {
        Some(format!(
            "{}; then run `cgward fix driver-agreement`",
            steps_to_leave_image(node, &file)
        ))
    } else if node.may_run_pods(Some(&handler.name)) {
        Some(format!("it has pods: `kubectl drain` the node, {change}, {restart}, then uncordon"))
    } else {
        generator.map(|_| format!("{change}, then {restart}"))
    }
}

/// If the operator has written a driver that has no effect, for the kubelet, the default handler or
/// this one, returns how to give it effect. Changing another setting to match would only hide that.
pub fn cause_to_remove(node: &Node, handler: Option<&str>) -> Option<String> {
    let config = node.containerd.config.as_ref().ok()?;
    let is_meant = |written: &Handler| {
        [handler, Some(&config.handlers.default)].contains(&Some(&written.name))
            && written.driver_origin.is_some()
            && config
                .handlers
                .get(&written.name)
                .is_some_and(|kept| kept.driver != written.driver && kept.driver_origin.is_none())
    };
    let misplaced =
        config.ineffective.iter().map(|(written, cause)| (written, cause.remedy.clone()));
    let unread = node.unread_containerd_files.iter();
    let unread = unread.flat_map(|file| {
        file.handlers.iter().map(|written| (written, advice_to_import(node, file)))
    });
    let advice = misplaced.chain(unread).find(|(written, _)| is_meant(written)).and_then(
        |(written, remedy)| {
            Some(format!("{} has no effect: {remedy}", written.driver_origin.as_ref()?))
        },
    );
    let drain = if node.may_run_pods(None) { "; drain the node first" } else { "" };
    Some(advice.or_else(|| flag_to_remove(node))? + drain)
}

/// The advice for a flag that overrides a file on whose driver the default handler agrees.
pub fn flag_to_remove(node: &Node) -> Option<String> {
    let (fields, handlers) = (&node.settings()?.fields, node.configured()?.handlers);
    let file = fields.overridden.iter().find(|it| it.key == DRIVER_KEY)?;
    let is_meant = file.written == handlers.get(&handlers.default)?.driver.to_string();
    is_meant.then(|| {
        format!(
            "remove the flag {}, which overrides {}, and restart the kubelet",
            fields.source(DRIVER_KEY),
            file.origin
        )
    })
}

/// How to get a file that may be edited, in place of one that is part of the system's image.
pub fn steps_to_leave_image(node: &Node, file: &Path) -> String {
    format!(
        "copy {} to /etc/containerd/config.toml, name that with --config in a drop-in for {}, and \
         run `systemctl daemon-reload`",
        file.display(),
        node.containerd.launch.unit
    )
}

/// If `fix` must not switch the whole node to this driver, returns the reason and the steps for
/// doing it by hand.
pub fn for_node(node: &Node, driver: Driver) -> Option<String> {
    let settings = node.settings()?;
    if let Some(advice) = cause_to_remove(node, None) {
        return Some(advice);
    }
    let reason = if let Some(chosen) = settings.driver.as_ref().filter(|c| c.value != driver) {
        format!("{} is chosen in {}", chosen.value, chosen.source)
    } else if node.may_run_pods(None) {
        "the node has pods".to_owned()
    } else if !generators(node, driver).is_empty() {
        format!("{} generates the files", node.layout.name)
    } else if settings.driver.is_none() && settings.main_file.is_none() {
        "the kubelet has no --config file".to_owned()
    } else {
        return differing(node, driver)
            .find_map(|handler| cause_to_remove(node, Some(&handler.name)));
    };
    Some(format!("{reason}; to switch, {}", switch_steps(node, driver)))
}

pub fn switch_steps(node: &Node, driver: Driver) -> String {
    let generators = generators(node, driver).join(" and ");
    format!(
        "`kubectl drain` the node, stop the kubelet, remove what pods remain with `crictl rmp -fa`, \
         set cgroupDriver: {driver} and every runc handler's SystemdCgroup = {}{}, reboot, then \
         uncordon",
        driver == Driver::Systemd,
        if generators.is_empty() { generators } else { format!(" (through {generators})") }
    )
}

/// The handlers to which the files give another driver than this one.
pub fn differing(node: &Node, driver: Driver) -> impl Iterator<Item = &Handler> {
    node.containerd.written_handlers().iter().filter(move |each| each.disagrees_with(driver))
}

/// What to edit instead of each generated file that a switch would have to change.
fn generators(node: &Node, driver: Driver) -> Vec<&'static str> {
    let kubelet_file = node.settings().and_then(|settings| match &settings.driver {
        Some(chosen) if chosen.value == driver => None,
        Some(chosen) => chosen.source.origin().map(|origin| origin.path.clone()),
        None => settings.main_file.clone(),
    });
    let handler_files = differing(node, driver).map(|handler| place_of(node, handler).path);
    let files = kubelet_file.into_iter().chain(handler_files);
    let mut found: Vec<_> = files.filter_map(|file| node.layout.generator_of(&file)).collect();
    found.dedup();
    found
}
