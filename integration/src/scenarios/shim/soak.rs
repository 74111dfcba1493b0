//! Many containers, execs and pods leave the shim and the node as they were.

use super::status_of;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("soak/one-pod", one_pod).long_on(&["v2"]),
    Scenario::single("soak/many-pods", many_pods).long_on(&["v2"]),
];

/// What the allocator may keep beyond its warm state. A leak of 64 bytes a round would exceed it
/// in the long run.
const SLACK_KIB: u32 = 96;

fn one_pod(t: &Trial) -> Result<()> {
    // crun starts several times faster under emulation, and the shim's work is the same.
    let pod = t.pod().runtime(Runtime::Crun).run()?;
    let (app, shim) = (pod.container().run()?, pod.shim_pid()?);
    let rounds = |count: u32| {
        in_parallel(2, 0..count, |round| {
            let code = i64::from(round % 100);
            let job =
                pod.container().memory(32 * MIB).sh(&format!("echo job; exit {code}")).run()?;
            ensure_eq("an exec's output", app.exec(&format!("echo {round}"))?, round.to_string())?;
            ensure_eq("the exit code", job.wait()?.code, code)?;
            t.cri.crictl(&["stats", "--id", &app.id])?;
            job.remove()
        })
    };
    let usage = || {
        wait_until("the shim is idle", || Ok(status_of(t, shim, "Threads")? == 1))?;
        // The files of the lasting container's statistics are open or not, as the last calls were timed.
        let others =
            format!("readlink /proc/{shim}/fd/* | grep -vc '^/sys/fs/cgroup/.*{}'", app.id);
        let descriptors: u32 = t.sh(others)?.parse()?;
        anyhow::Ok((descriptors, status_of(t, shim, "RssAnon")?))
    };
    rounds(t.scale(4, 20))?;
    let before = usage()?;
    let count = t.scale(10, 1000);
    rounds(count)?;
    let after = usage()?;
    t.note(format!("descriptors and private KiB: {before:?}, then {after:?} after {count} rounds"));
    ensure_eq("the descriptors", after.0, before.0)?;
    ensure!(after.1 <= before.1 + SLACK_KIB, "the shim grew from {} to {} KiB", before.1, after.1);
    pod.remove()?;
    t.ensure_nothing_left()
}

fn many_pods(t: &Trial) -> Result<()> {
    let bus_clients = || t.sh("busctl list --unique --no-legend | grep -c containerd-shim || true");
    let resident = t.pod().run()?;
    in_parallel(8, 0..t.scale(8, 100), |_| {
        let pod = t.pod().runtime(Runtime::Crun).run()?;
        pod.container().memory(32 * MIB).run()?;
        pod.remove()
    })?;
    ensure_eq("the shims on the bus", bus_clients()?.as_str(), "0")?;
    resident.remove()?;
    t.ensure_nothing_left()
}
