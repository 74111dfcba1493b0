//! Gives pods their controllers, and makes systemd keep them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cgward_node::Node;
use cgward_node::live::PIN_UNIT;
use cgward_node::live::controllers::{MissingCause, NEEDED_V2};
use cgward_node::root::{Entry, Root};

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
    let mut units: BTreeSet<&str> =
        needed_but_disabled(node).iter().map(|disabled| &*disabled.slice).collect();
    for slice in &units {
        let disabled_controllers =
            node.disabled_controllers.iter().flatten().filter(|disabled| disabled.slice == *slice);
        let kept =
            disabled_controllers.map(|disabled| disabled.controller.as_str()).filter(|name| {
                !NEEDED_V2.contains(name)
                    && name.chars().all(|c| c.is_ascii_lowercase() || c == '-')
            });
        let kept: String = kept.map(|name| format!("DisableControllers={name}\n")).collect();
        root.stage_text(
            &drop_in(slice),
            format!("{HEADER}\n[Slice]\nDisableControllers=\n{kept}"),
        )?;
    }
    for (_, cause) in node.live.iter().flat_map(|live| &live.missing_controllers) {
        if let MissingCause::UserService(service) = cause {
            root.stage_text(
                &drop_in(service),
                format!("{HEADER}\n[Service]\nDelegate={needed}\n"),
            )?;
            units.insert(service);
        }
    }
    let next = node.reread(root);
    if let Some(disabled) = needed_but_disabled(&next).first() {
        return Err(CannotFix(format!(
            "{} is read after any drop-in of ours; edit it",
            disabled.origin
        )));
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
    root.stage(
        &Path::new(UNITS).join("multi-user.target.wants").join(PIN_UNIT),
        Entry::Link(path),
    )?;
    let steps = is_changed.then_some(Step::ReloadSystemd).into_iter().chain([Step::StartPinUnit]);
    Ok(Some(FixPlan {
        summary: format!("hold {needed} in {slice} with {PIN_UNIT}"),
        follow_up: FollowUp { steps: steps.collect(), restarts: Vec::new() },
        covers: Covers::All,
    }))
}
