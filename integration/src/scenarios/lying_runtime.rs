//! A runtime that reports success, but leaves the container other than it was asked to.

use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::fault("lying-runtime/wrong-limit", wrong_limit)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1"])
        .with_plugin_on(PLUGIN_NODES),
    Scenario::fault("lying-runtime/wrong-cgroup", wrong_cgroup)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1"])
        .with_plugin_on(PLUGIN_NODES),
    Scenario::fault("lying-runtime/ignored-write", ignored_write)
        .long_on(&["v1"])
        .with_plugin_on(&["v1-2.0"]),
];

/// Runs a pod whose runtime then follows each `create` with `sabotage`. That script has the new
/// process in `$pid`, the root of the memory hierarchy in `$root`, and the process's place in `$path`.
fn sabotaged_pod<'t>(t: &'t Trial, sabotage: &str) -> Result<Pod<'t>> {
    let pod = t.pod().runtime(Runtime::Wrapper).run()?;
    let (root, line) = if t.node.cgroup_v2 { ("", "0::") } else { ("/memory", ".*:memory:") };
    t.set_wrapper(&format!(
        r#"#!/bin/sh
        case " $* " in *" create "*) ;; *) exec runc "$@" ;; esac
        runc "$@" || exit
        while [ "$1" != --pid-file ]; do shift; done
        pid=$(cat "$2") root=/sys/fs/cgroup{root}
        path=$(sed -n 's/^{line}//p' /proc/$pid/cgroup)
        {sabotage}"#
    ))?;
    Ok(pod)
}

fn wrong_limit(t: &Trial) -> Result<()> {
    let (hierarchy, file) =
        if t.node.cgroup_v2 { ("", "memory.max") } else { ("/memory", "memory.limit_in_bytes") };
    let pod = sabotaged_pod(t, &format!("echo {} >$root$path/{file}", 40 * MIB))?;
    let script = format!("cat /sys/fs/cgroup{hierarchy}/{file}; exec sleep 1000");
    let app = pod.container().memory(64 * MIB).sh(&script).run()?;
    app.wait_for_log("\n")?;
    ensure_eq("the limit that the workload first saw", app.logs()?.trim().parse()?, 64 * MIB)
        .is_the_fault()?;
    app.ensure_event("verify", "repaired")
}

/// This kernel ignores a write to the soft limit, so that file stands in for the hard one.
fn ignored_write(t: &Trial) -> Result<()> {
    let sabotage = "cd $root$path; mount --bind memory.soft_limit_in_bytes memory.limit_in_bytes";
    let pod = sabotaged_pod(t, sabotage)?;
    let app = pod.container().resources(json!({"memory_limit_in_bytes": 64 * MIB})).create()?;
    ensure_refused(app.start(), "verify", &["memory.limit_in_bytes", "ignores a write"])
        .is_the_fault_if(ACCEPTED)
}

fn wrong_cgroup(t: &Trial) -> Result<()> {
    let pod = sabotaged_pod(t, "mkdir $root/elsewhere && echo $pid >$root/elsewhere/cgroup.procs")?;
    let app = pod.container().memory(64 * MIB).sh("echo ran; exec sleep 1000").create()?;
    ensure_refused(app.start(), "verify", &[&app.scope(), "/elsewhere"])
        .is_the_fault_if(ACCEPTED)?;
    app.ensure_event("verify", "refused")?;
    t.ensure_nothing_left_of(&app.id)?;
    let elsewhere = Cgroup::at(t, "/elsewhere");
    wait_until("the stray process is gone", || Ok(elsewhere.read("cgroup.procs")?.is_empty()))?;
    ensure_eq("the workload's output", app.logs()?.as_str(), "")
}
