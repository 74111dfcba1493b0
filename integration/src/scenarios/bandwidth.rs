//! CPU quotas and periods that systemd, runc or the kernel make hard to keep.

use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::regression("bandwidth/short-period", short_period)
        .on(&["v1"])
        .long_on(&["v2", "v2-252"])
        .with_plugin_on(PLUGIN_NODES),
    Scenario::regression("bandwidth/updates-at-the-pod-limit", updates_at_the_pod_limit)
        .long_on(&["v1"])
        .with_plugin_on(&["v1-2.0"]),
    Scenario::regression("bandwidth/period-without-a-quota", period_without_a_quota)
        .on(&["v1"])
        .long_on(&["v2", "v2-252"])
        .with_plugin_on(PLUGIN_NODES_V2),
    Scenario::fault("bandwidth/lifted-quota", lifted_quota)
        .long_on(&["v1", "v2", "v2-252"])
        .no_fault_on(&["v2", "v2-252"])
        .with_plugin_on(PLUGIN_NODES),
    Scenario::fault("bandwidth/rounding-above-the-pod", rounding_above_the_pod)
        .on(&["v1"])
        .with_plugin_on(&["v1-2.0"]),
    Scenario::fault("bandwidth/rescaled", rescaled)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1", "v2-252"])
        .with_plugin_on(PLUGIN_NODES),
    Scenario::fault("bandwidth/inexpressible", inexpressible)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1"])
        .with_plugin_on(PLUGIN_NODES),
];

/// Checks the kernel's pair now and after the shake.
fn ensure_kept(app: &Container, pair: (i64, i64)) -> Result<()> {
    let cgroup = app.cgroup()?;
    ensure_eq("the quota and period", cgroup.cpu()?, pair)?;
    app.pod.shake()?;
    ensure_eq("the quota and period after the shake", cgroup.cpu()?, pair)
}

fn short_period(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let app = pod.container().cpu(2500, 5000).run()?;
    ensure_eq("CPUQuotaPeriodUSec", app.unit_property("CPUQuotaPeriodUSec")?.as_str(), "5ms")?;
    ensure_kept(&app, (2500, 5000))
}

/// On cgroup v1 the quota and the period are written one at a time, and the kernel refuses a step
/// that exceeds the pod. 20000/100000 is also what a systemd older than 242 makes of 1000/5000.
fn updates_at_the_pod_limit(t: &Trial) -> Result<()> {
    const SHORT: (i64, i64) = (1000, 5000);
    const LONG: (i64, i64) = (20_000, 100_000);
    let run = |driver| {
        let pod = t.pod().driver(driver).cpu(SHORT.0, SHORT.1).run()?;
        let app = pod.container().cpu(SHORT.0, SHORT.1).run()?;
        let cgroup = app.cgroup()?;
        ensure_eq("the first pair", cgroup.cpu()?, SHORT)?;
        for (pair, too_early) in
            [(LONG, ("cpu.cfs_quota_us", LONG.0)), (SHORT, ("cpu.cfs_period_us", SHORT.1))]
        {
            let (file, value) = too_early;
            ensure!(
                cgroup.write(file, &value.to_string()).is_err(),
                "the kernel took {file} first"
            );
            app.update(json!({"cpu_quota": pair.0, "cpu_period": pair.1}))?;
            ensure_kept(&app, pair)?;
        }
        Ok(())
    };
    let drivers = [Driver::Systemd, Driver::Cgroupfs];
    in_parallel(2, drivers, |driver| run(driver).with_context(|| format!("with {driver}")))
        .map(drop)
}

/// What a kubelet with its own period asks for a container without a CPU limit.
fn period_without_a_quota(t: &Trial) -> Result<()> {
    let pod = t.pod().runtime(Runtime::Crun).run()?;
    let app = pod.container().cpu(0, 5000).run()?;
    app.update(json!({"cpu_shares": 512}))?;
    ensure_eq("the quota", app.cgroup()?.cpu()?.0, -1)
}

/// A kubelet asks for -1 where a container has CPUs of its own. runc needs it to lift a quota.
fn lifted_quota(t: &Trial) -> Result<()> {
    let run = |runtime, driver| -> Result<()> {
        let pod = t.pod().runtime(runtime).driver(driver).cpu(50_000, 100_000).run()?;
        // Debian 12's crun fails on -1 under cgroup v1.
        let app = pod.container().cpu(-1, 100_000).run().is_the_fault_if("result out of range")?;
        let cgroup = app.cgroup()?;
        ensure_eq("the first quota", cgroup.cpu()?.0, -1)?;
        app.update(json!({"cpu_quota": 400_000, "cpu_period": 1_000_000}))?;
        ensure_kept(&app, (400_000, 1_000_000))?;
        app.update(json!({"cpu_quota": -1, "cpu_period": 100_000}))?;
        app.update(json!({"cpu_shares": 512}))?;
        ensure_kept(&app, (-1, 100_000))?;
        if driver == Driver::Systemd {
            let quota = app.unit_property("CPUQuotaPerSecUSec")?;
            ensure_eq("the scope's quota", quota.as_str(), "infinity")?;
        }
        Ok(())
    };
    let kinds = [
        (Runtime::Crun, Driver::Systemd),
        (Runtime::Crun, Driver::Cgroupfs),
        (Runtime::Runc14, Driver::Systemd),
    ];
    kinds.into_iter().filter(|kind| t.can_run(kind.0)).try_for_each(|(runtime, driver)| {
        run(runtime, driver).with_context(|| format!("{runtime:?} with {driver}"))
    })
}

/// runc 1.4 rounds a quota up to a whole percent, which an older kubelet did not do for the pod.
fn rounding_above_the_pod(t: &Trial) -> Result<()> {
    let pod = t.pod().runtime(Runtime::Runc14).cpu(41_700, 100_000).run()?;
    // The sandbox's arrival made systemd write its own 42%; the kubelet's next pass undoes that.
    pod.cgroup().write("cpu.cfs_quota_us", "41700")?;
    let app = pod.container().cpu(41_700, 100_000).run().is_the_fault_if("invalid argument")?;
    ensure_eq("the pod's pair", pod.cgroup().cpu()?, (41_700, 100_000))?;
    let cgroup = app.cgroup()?;
    ensure_eq("the container's pair", cgroup.cpu()?, (41_700, 100_000))?;
    // The shake raises the pod's quota and the container's to 42%. The shim then writes its own back.
    pod.shake()?;
    wait_until("the pair is exact again", || Ok(cgroup.cpu()? == (41_700, 100_000)))
}

fn rescaled(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let apps = in_parallel(3, [(500, 5000), (50_000, 500), (400_000, 2_000_000)], |asked| {
        let app =
            pod.container().cpu(asked.0, asked.1).run().is_the_fault_if("invalid argument")?;
        let got = app.cgroup()?.cpu()?;
        ensure!(got.0 * asked.1 == asked.0 * got.1, "{asked:?} became {got:?}, another share");
        app.ensure_event("cpu-bandwidth", "repaired")?;
        // CRI sends the unrepaired pair again with every update.
        app.update(json!({"cpu_shares": 512}))?;
        Ok((app, got))
    })?;
    pod.shake()?;
    for (app, pair) in apps {
        ensure_eq("the pair after an update and the shake", app.cgroup()?.cpu()?, pair)?;
    }
    let unit = if t.has_plugin { "cgward-agent" } else { "containerd" };
    let logged =
        t.sh(format!("journalctl --unit {unit} --output cat"))?.matches("cpu-bandwidth").count();
    ensure!(logged >= 3, "the log of {unit} mentions {logged} of the 3 repairs");
    Ok(())
}

/// The smallest legal share is 1000/1000000.
fn inexpressible(t: &Trial) -> Result<()> {
    for driver in [Driver::Cgroupfs, Driver::Systemd] {
        let pod = t.pod().driver(driver).run()?;
        let container = pod.container().cpu(77, 900_000);
        container
            .ensure_refused("cpu-bandwidth", &["77", "900000", "1000", "1000000"])
            .is_the_fault_if("invalid argument")?;
        pod.ensure_event("cpu-bandwidth", "refused")?;
    }
    Ok(())
}
