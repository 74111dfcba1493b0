//! Waits for a runtime that is updating a container, since its files and its unit disagree meanwhile.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use cgward_host::cgroup::Cgroup;

use crate::running::Task;

/// An update takes milliseconds on an idle node, and seconds on an overloaded one.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(200);

pub async fn wait_for_updates(tasks: &[&Task]) {
    let ids: BTreeSet<&str> = tasks.iter().map(|task| task.id.as_str()).collect();
    // A runtime runs in its shim's cgroup, which all shims usually share.
    let list_of = |task: &&Task| {
        Some(Cgroup::of_pid(task.shim_pid()?).ok()?.dir("pids")?.join("cgroup.procs"))
    };
    let lists: BTreeSet<_> = tasks.iter().filter_map(list_of).collect();
    let is_updating = || {
        let pids: String = lists.iter().filter_map(|list| fs::read_to_string(list).ok()).collect();
        let mut commands =
            pids.lines().filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).ok());
        commands.any(|command| updated_by(&command).is_some_and(|id| ids.contains(id)))
    };
    let deadline = Instant::now() + LONGEST_WAIT;
    while Instant::now() < deadline && is_updating() {
        tokio::time::sleep(POLL).await;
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
