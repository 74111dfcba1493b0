//! A node without systemd, and a node inside another's cgroup.

use super::ordinary::lifecycle;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::regression("no-systemd/lifecycle", without_systemd).long_on(&["no-systemd"]),
    Scenario::fault("no-systemd/systemd-asked-for", systemd_asked_for).long_on(&["no-systemd"]),
    Scenario::fault("nested/withheld-controller", withheld_controller).long_on(&["nested"]),
];

fn without_systemd(t: &Trial) -> Result<()> {
    ensure_eq("init", t.read("/proc/1/comm")?.contains("systemd"), false)?;
    lifecycle(t.pod())?;
    ensure_eq("the findings", t.cgward("events")?.findings(), &[])?;
    t.ensure_nothing_left()
}

/// critest, for one, sends slices to any containerd 1.x.
fn systemd_asked_for(t: &Trial) -> Result<()> {
    use Driver::{Cgroupfs, Systemd};
    for (kubelet, handler) in [(Systemd, Cgroupfs), (Systemd, Systemd), (Cgroupfs, Systemd)] {
        let pod = t.pod().drivers(kubelet, handler).run()?;
        let app = pod.container().memory(32 * MIB).run()?;
        let cgroup = app.cgroup()?;
        let name = if kubelet == Systemd { app.scope() } else { app.id.clone() };
        ensure_eq("the cgroup", &cgroup.path, &format!("{}/{name}", pod.parent)).is_the_fault()?;
        app.update(json!({"memory_limit_in_bytes": 24 * MIB}))?;
        ensure_eq("the limit", cgroup.memory()?, 24 * MIB)?;
        pod.remove()?;
    }
    t.ensure_nothing_left()
}

fn withheld_controller(t: &Trial) -> Result<()> {
    let offered = t.read("/sys/fs/cgroup/cgroup.controllers")?;
    ensure_eq("the node's controllers", offered.as_str(), "cpu memory pids")?;
    let run = |driver| {
        let pod = t.pod().driver(driver).run()?;
        let limited = pod.container().memory(32 * MIB).cpu(50_000, 100_000).run()?.cgroup()?;
        ensure_eq(
            "the limits",
            (limited.memory()?, limited.cpu()?),
            (32 * MIB, (50_000, 100_000)),
        )?;
        let pinned = pod.container().resources(json!({"cpuset_cpus": "1"})).create()?;
        ensure_refused(pinned.start(), "delegation", &["cpuset"])
            .is_the_fault_if("cpuset.cpus: no such file or directory")?;
        pod.remove()
    };
    let drivers = [Driver::Systemd, Driver::Cgroupfs];
    in_parallel(2, drivers, |driver| run(driver).with_context(|| format!("with {driver}")))?;
    t.ensure_nothing_left()
}
