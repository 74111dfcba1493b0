//! Waits for a runtime that is updating a container, since its files and its unit disagree meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cgward_guard::ownership::cgroup_of;

use crate::{Sources, Task};

/// An update takes milliseconds on an idle node, and seconds on an overloaded one.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(200);

pub async fn wait_for_updates(sources: &Sources, tasks: &[&Task]) {
    let host = sources.host;
    let ids: BTreeSet<&str> = tasks.iter().map(|task| task.id()).collect();
    // A runtime runs in its shim's cgroup. A pod has one shim, and all shims usually share one cgroup.
    let pods = tasks.iter().map(|it| (it.pod.sandbox_id.as_deref().unwrap_or(it.id()), it));
    let list_of = |task: &&Task| {
        let shim = sources.shim_of(task.container.pid)?;
        Some(cgroup_of(host, shim).ok()?.dir("pids")?.join("cgroup.procs"))
    };
    let lists: BTreeSet<_> = BTreeMap::from_iter(pods).into_values().filter_map(list_of).collect();
    let is_updating = || {
        let pids: String = lists.iter().filter_map(|list| sources.kernel_file(list)).collect();
        let mut commands =
            pids.lines().filter_map(|pid| sources.kernel_file(format!("/proc/{pid}/cmdline")));
        commands.any(|command| updated_by(&command).is_some_and(|id| ids.contains(id)))
    };
    let deadline = host.now() + LONGEST_WAIT;
    while host.now() < deadline && is_updating() {
        host.sleep_until(host.now() + POLL).await;
    }
}

/// The container's id, if this is the command line of a runtime's `update`.
fn updated_by(cmdline: &str) -> Option<&str> {
    cmdline.split_terminator('\0').skip_while(|word| *word != "update").skip(1).last()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_an_update_counts() {
        let id = |command: &str| {
            super::updated_by(&(command.replace(' ', "\0") + "\0")).map(str::to_owned)
        };
        assert_eq!(id("runc --root /run/a update --resources - 4f3c"), Some("4f3c".into()));
        assert_eq!(id("runc --root /run/a exec --detach 4f3c"), None);
    }
}
