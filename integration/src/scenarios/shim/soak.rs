//! Many containers, execs and pods leave the shim and the node as they were.

use cgward_proto::cri::ContainerState;

use super::status_of;
use crate::cri::KeptPod;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("soak/one-pod", one_pod).on(&["v2"]),
    Scenario::single("soak/many-pods", many_pods).long_on(&["v2"]),
];

/// What the allocator may keep beyond its warm state. A leak of 64 bytes a round would exceed it
/// in the long run.
const SLACK_KIB: u32 = 96;
/// crun starts several times faster under emulation, and the shim's work is the same.
const HANDLER: &str = "cgward-systemd-crun";

fn one_pod(t: &Trial) -> Result<()> {
    let connection = t.cri.connect()?;
    let pod = KeptPod::run(&connection, HANDLER, &t.pod().prepare()?.parent)?;
    let (app, shim) = (pod.run_container()?, t.shim_of(&pod.id)?);
    let rounds = |count: i32| {
        in_parallel(2, 0..count, |round| {
            let code = round % 100;
            let job = pod.run_command(&["sh", "-c", &format!("echo job; exit {code}")])?;
            let text = round.to_string();
            let echo =
                connection.call(async |cri| cri.exec_sync(&app, &["echo", &text], 0).await)?;
            ensure_eq("an exec's output", String::from_utf8(echo.stdout)?.trim_end(), &text)?;
            let status =
                || connection.call(async |cri| Ok(cri.container_status(&job).await?.status));
            let mut exit_code = -1;
            wait_until("the job exits", || {
                let status = status()?;
                exit_code = status.exit_code;
                Ok(status.state == ContainerState::CONTAINER_EXITED.into())
            })?;
            ensure_eq("the exit code", exit_code, code)?;
            connection.call(async |cri| {
                cri.container_stats(&app).await?;
                cri.remove_container(&job).await
            })
        })
    };
    let usage = || {
        wait_until("the shim is idle", || Ok(status_of(t, shim, "Threads")? == 1))?;
        let descriptors: u32 = t.sh(format!("ls /proc/{shim}/fd | wc -l"))?.parse()?;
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
    let (connection, parent) = (t.cri.connect()?, t.pod().prepare()?.parent);
    in_parallel(8, 0..t.scale(8, 100), |_| {
        let pod = KeptPod::run(&connection, HANDLER, &parent)?;
        pod.run_container()?;
        pod.remove()
    })?;
    ensure_eq("the shims on the bus", bus_clients()?.as_str(), "0")?;
    resident.remove()?;
    t.ensure_nothing_left()
}
