//! Pods that the previous release's shim and plugin guard run on under this checkout's programs.

use std::process::Command;

use super::limited;
use crate::cache::{self, Recipe};
use crate::plugin::{PATIENT, Plugin};
use crate::prelude::*;
use crate::product::PROGRAMS;
use crate::scenarios::limits::snapshot;

pub const SCENARIOS: &[Scenario] = &[Scenario::single("repair/upgrade", upgrade)
    .after(find_the_commit)
    .needs(&[PREVIOUS_RELEASE])
    .long_on(&["containerd-2", "v1"])];

const PREVIOUS_RELEASE: Recipe = Recipe::new(
    "previous-release",
    &["recipes/previous-release.sh", "recipes/previous-release.commit"],
);

/// A tarball or a shallow clone does not have it.
fn find_the_commit() -> Result<()> {
    let commit = include_str!("../../../recipes/previous-release.commit").trim();
    let mut git = Command::new("git");
    git.current_dir(cache::source_dir()).args(["cat-file", "-e", commit]);
    let reason =
        format!("the previous release is built from commit {commit:.7}, which git does not find");
    cache::output_of(&mut git).map(drop).map_err(|_| skip(reason))
}

/// Replaces the files as a package manager does, so that a running shim keeps its own.
fn install_from(t: &Trial, directory: &str) -> Result<()> {
    for name in PROGRAMS {
        t.sh(format!("cp --remove-destination {directory}/{name} /usr/local/bin/"))?;
    }
    Ok(())
}

fn upgrade(t: &Trial) -> Result<()> {
    t.sh("mkdir /lab/current; mv /usr/local/bin/*cgward* /lab/current/")?;
    install_from(t, "/lab/previous-release")?;
    // The handler leaves an entry in the undo file.
    let config = t.read("/etc/containerd/config.toml")?;
    t.sh("cgward install")?;
    let has_nri = t.node.name != "v1";
    if has_nri {
        Plugin(t).set_up(PATIENT)?;
    }
    let (pod, stock) = (t.pod().run()?, t.pod().shim(Shim::Stock).run()?);
    let unified = if t.node.cgroup_v2 { json!({"memory.oom.group": "1"}) } else { json!({}) };
    // The rules have to rescale this pair, which leaves an event in the record.
    let run = |pod| limited(pod).cpu(500, 1000).resources(json!({"unified": unified})).run();
    let (app, guarded) = (run(&pod)?, has_nri.then(|| run(&stock)).transpose()?);
    let pids =
        || [&app].into_iter().chain(&guarded).map(Container::pid).collect::<Result<Vec<_>>>();
    let before = pids()?;

    install_from(t, "/lab/current")?;
    t.sh("systemctl restart containerd")?;
    t.wait_for_containerd()?;
    let program = t.sh(format!("readlink /proc/{}/exe", pod.shim_pid()?))?;
    ensure!(program.ends_with("(deleted)"), "the pod's shim runs {program}");

    guarded.iter().try_for_each(ensure_the_plugin_goes_on)?;
    ensure_in_service(&app)?;
    ensure_the_tool_reads(&app)?;
    ensure_eq("the containers' processes", pids()?, before)?;
    [&pod, &stock].into_iter().try_for_each(Pod::remove)?;
    t.sh("systemctl stop cgward-agent || true; cgward uninstall")?;
    let after = t.read("/etc/containerd/config.toml")?;
    ensure!(after.starts_with(&config) && !after.contains("runtimes.cgward]"), "{after}");
    t.ensure_nothing_left()
}

/// The new plugin takes over a container of the stock shim from the old one's state.
fn ensure_the_plugin_goes_on(app: &Container) -> Result<()> {
    let (t, cgroup) = (app.pod.trial, app.cgroup()?);
    Plugin(t).start(&format!("--nri-enforce --nri-timeout {PATIENT}"))?;
    wait_until("the plugin guards it", || {
        Ok(t.sh(format!("cgward tree --pod {}", app.pod.name))?.contains(" nri\n"))
    })?;
    app.ensure_event("cpu-bandwidth", "repaired")?;
    let before = snapshot::take(&cgroup)?;
    app.pod.shake()?;
    snapshot::ensure_unchanged(t, &before, &cgroup, "after the shake")
}

fn ensure_in_service(app: &Container) -> Result<()> {
    let (pod, t) = (app.pod, app.pod.trial);
    ensure_eq("an exec's output", app.exec("echo alive")?.as_str(), "alive")?;
    let stats = t.cri.crictl_json(&["stats", "--output", "json", "--id", &app.id])?;
    ensure!(!stats["stats"][0]["memory"]["workingSetBytes"].is_null(), "the stats are {stats}");

    app.update(json!({"memory_limit_in_bytes": 96 * MIB, "memory_swap_limit_in_bytes": 96 * MIB}))?;
    let cgroup = app.cgroup()?;
    ensure_eq("the updated limit", cgroup.memory()?, 96 * MIB)?;
    let before = snapshot::take(&cgroup)?;
    pod.shake()?;
    snapshot::ensure_unchanged(t, &before, &cgroup, "after the shake")?;

    let added = limited(pod).run()?;
    ensure_eq("a new container's limit", added.cgroup()?.memory()?, 64 * MIB)?;
    let parent = t.sh(format!("ps -o ppid= -p {}", added.pid()?))?;
    ensure_eq("a new container's shim", parent.trim().parse()?, pod.shim_pid()?)
}

/// The bundle's state and the record of events are the old shim's.
fn ensure_the_tool_reads(app: &Container) -> Result<()> {
    let t = app.pod.trial;
    app.ensure_event("cpu-bandwidth", "repaired")?;
    ensure_eq(
        "drift's findings",
        t.cgward(&format!("drift --container {}", app.id))?.findings(),
        &[],
    )?;
    let plan = t.cgward(&format!("explain {}", app.id))?;
    let file = if t.node.cgroup_v2 { "memory.max" } else { "memory.limit_in_bytes" };
    let planned = (plan.code, &plan.json["cgroup_files"][file]);
    ensure_eq("explain's exit code and memory limit", planned, (0, &json!((96 * MIB).to_string())))
}
