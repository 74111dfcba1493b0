//! Lets the kubelet's own drop-in decide logind's delay.

use std::path::Path;

use crate::logind::{DELAY_KEY, KUBELET_DROP_IN, LOCAL_DROP_INS, Logind, kubelet_drop_in};
use crate::root::{Entry, NULL_DEVICE, Root, file_name};
use crate::{Init, Node};
use cgward_policy::systemd_syntax::{assignments, lines};

use super::plan::{CannotFix, Covers, FixPlan, FollowUp, Planned};

/// Disables every assignment of the delay that is read after the kubelet's drop-in. Adding a file
/// of ours that sorts last would work today, but would block the next increase of the grace period.
pub fn raise_delay(node: &Node, root: &mut Root) -> Planned {
    let Some(grace) = node.shutdown_grace().map(|grace| grace.value) else { return Ok(None) };
    if node.init == Init::Other {
        return Ok(None);
    }
    let own = Path::new(KUBELET_DROP_IN);
    let assignments = &node.logind.as_ref().map_err(Clone::clone)?.assignments;
    let mut later: Vec<&Path> = assignments.iter().map(|each| each.origin.path.as_path()).collect();
    later.retain(|path| !path.ends_with("systemd/logind.conf") && file_name(path) > file_name(own));
    later.dedup();
    for path in later {
        disable_delay(root, path)?;
    }
    let read = |root: &Root| Logind::read(root, node.init.systemd_version());
    if read(root)?.delay.value < grace {
        root.stage(own, Entry::File(kubelet_drop_in(grace).into()))?;
    }
    let result = read(root)?;
    if result.delay.value < grace {
        let stop = result.ignored_lines.last().cloned();
        return Err(stop
            .map_or_else(|| CannotFix(format!("{} still wins", result.delay.source)), Into::into));
    }
    let summary = format!("let 99-kubelet.conf set logind's delay to {grace:?}");
    Ok(Some(FixPlan {
        summary,
        follow_up: FollowUp::reload_logind(&node.reread(root)),
        covers: Covers::All,
    }))
}

/// Disables the delay in one file, writing only below `/etc`. A vendor's file is hidden by one of
/// the same name: a link to `/dev/null`, or a copy that keeps its other settings.
fn disable_delay(root: &mut Root, path: &Path) -> Result<(), CannotFix> {
    let local = Path::new(LOCAL_DROP_INS).join(&*file_name(path));
    let text = root.read_utf8(path)?.unwrap_or_default();
    let settings = assignments(&text.body);
    let delays = || settings.iter().filter(|each| each.section == "Login" && each.key == DELAY_KEY);
    if local != path && delays().count() == settings.len() {
        return Ok(root.stage(&local, Entry::Link(NULL_DEVICE.into()))?);
    }
    let mut lines: Vec<String> = lines(&text.body).map(str::to_owned).collect();
    for setting in delays() {
        // A setting may be continued over several lines, of which we know the last.
        for line in lines.iter_mut().take(setting.line).rev() {
            let is_first = line.contains(DELAY_KEY) && !line.trim_start().starts_with(['#', ';']);
            line.insert_str(0, "# left to the kubelet by cgward fix: ");
            if is_first {
                break;
            }
        }
    }
    Ok(root.stage(&local, Entry::File(text.encode_edited(&lines.concat())))?)
}

/// Plans a restart of the kubelet, which takes its inhibitor lock only when it starts.
pub fn retake_lock(node: &Node, _: &mut Root) -> Planned {
    let allowed = node.logind_after_kubelet.as_ref().map_err(Clone::clone)?.delay.value;
    Ok(node.shutdown_grace().filter(|grace| grace.value <= allowed).map(|_| FixPlan {
        summary: "have the kubelet take its lock".to_owned(),
        follow_up: FollowUp::restart_kubelet(node),
        covers: Covers::All,
    }))
}
