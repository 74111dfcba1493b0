//! Gives pods their controllers, and makes systemd keep them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::live::PIN_UNIT;
use crate::live::controllers::{MissingCause, NEEDED_V2};
use crate::{Entry, Node, Root};

use super::plan::{CannotFix, Covers, FixPlan, FollowUp, Planned, Step};
use crate::doctor::controllers::{caused_by_units, needed_but_disabled};

const UNITS: &str = "/etc/systemd/system";
/// Drop-ins apply in order of name, and ours must apply last.
const DROP_IN: &str = "zz-cgward-controllers.conf";
const HEADER: &str = "# Written by `cgward fix`; `cgward fix --undo` removes it.";

/// Takes the needed controllers out of `DisableControllers`, and delegates them to a rootless
/// kubelet's `user@` service.
pub fn enable(node: &Node, root: &mut Root) -> Planned {
    let needed = NEEDED_V2.join(" ");
    let mut units: BTreeSet<&str> = needed_but_disabled(node).iter().map(|d| &*d.slice).collect();
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_lowercase() || c == '-');
    for slice in &units {
        // The list can only be cleared as a whole, so its other entries are written again.
        let mut text = format!("{HEADER}\n[Slice]\nDisableControllers=\n");
        for each in node.disabled_controllers.iter().flatten().filter(|d| d.slice == *slice) {
            if is_name(&each.controller) && !NEEDED_V2.contains(&each.controller.as_str()) {
                text += &format!("DisableControllers={}\n", each.controller);
            }
        }
        root.stage_text(&drop_in(slice), text)?;
    }
    for (_, cause) in &node.missing_controllers {
        if let MissingCause::UserService(service) = cause {
            let text = format!("{HEADER}\n[Service]\nDelegate={needed}\n");
            root.stage_text(&drop_in(service), text)?;
            units.insert(service);
        }
    }
    let next = node.reread(root);
    if let Some(origin) = needed_but_disabled(&next).first().map(|disabled| &disabled.origin) {
        return Err(CannotFix(format!("{origin} is read after any drop-in of ours; edit it")));
    }
    let names: Vec<&str> = units.into_iter().collect();
    Ok((!names.is_empty()).then(|| FixPlan {
        summary: format!("let {} have {needed}", names.join(", ")),
        follow_up: FollowUp::reload_systemd(&next),
        covers: Covers::Findings(caused_by_units(node)),
    }))
}

fn drop_in(unit: &str) -> PathBuf {
    format!("{UNITS}/{unit}.d/{DROP_IN}").into()
}

/// Installs a unit that asks systemd for the controllers. Unlike a drop-in, a new unit needs no
/// reload of systemd, which could reset containers' limits.
pub fn pin(node: &Node, root: &mut Root) -> Planned {
    let slice = node.kubepods_tree().parent_slice();
    let kubelet = node.kubelet.as_ref().map_or("kubelet.service", |kubelet| &kubelet.launch.unit);
    let is_name =
        |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@:".contains(c));
    if let Some(odd) = [slice, kubelet].into_iter().find(|name| !is_name(name)) {
        return Err(CannotFix(format!("{odd:?} is not a unit name")));
    }
    let needed = NEEDED_V2.join(" ");
    let unit = format!(
        "{HEADER}\n\
         [Unit]\n\
         Description=Keep the cgroup controllers that pods need\n\
         Before={kubelet}\n\n\
         [Service]\n\
         Type=oneshot\n\
         RemainAfterExit=yes\n\
         ExecStart=/bin/true\n\
         Slice={slice}\n\
         Delegate={needed}\n\n\
         [Install]\n\
         WantedBy=multi-user.target\n"
    );
    let path = Path::new(UNITS).join(PIN_UNIT);
    if matches!(root.entry(&path), Ok(Entry::Link(_))) {
        return Err(CannotFix(format!(
            "{PIN_UNIT} is masked or linked; remove {}",
            path.display()
        )));
    }
    let is_changed = root.read(&path)?.is_some_and(|old| old != unit.as_bytes());
    root.stage(&path, Entry::File(unit.into()))?;
    let enabled = Path::new(UNITS).join("multi-user.target.wants").join(PIN_UNIT);
    root.stage(&enabled, Entry::Link(path))?;
    let steps = is_changed.then_some(Step::ReloadSystemd).into_iter().chain([Step::StartPinUnit]);
    Ok(Some(FixPlan {
        summary: format!("hold {needed} in {slice} with {PIN_UNIT}"),
        follow_up: FollowUp { steps: steps.collect(), restarts: Vec::new() },
        covers: Covers::All,
    }))
}
