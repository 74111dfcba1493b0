//! On cgroup v1, no rounding to a whole percent may leave a container less CPU than it asked for.

use super::{fix, set_pod_quotas};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("repair/small-quotas", small_quotas).long_on(&["v1"]),
    Scenario::single("repair/smallest-quotas-at-create", smallest_at_create).long_on(&["v1"]),
];

const PERIOD: i64 = 100_000;
/// The least that the kernel takes. It is also a whole percent, so nothing rounds it.
const LEAST: i64 = 1000;

fn pod_of_each_runtime(t: &Trial) -> Result<Vec<Pod<'_>>> {
    let runtimes = [Runtime::Runc, Runtime::Runc14, Runtime::Crun];
    in_parallel(3, runtimes, |runtime| t.pod().runtime(runtime).run())
}

/// Each container has its pod's whole quota, so the kernel would refuse it the percent above.
fn create_at<'p>(pods: &'p [Pod], quota: i64) -> Result<Vec<Container<'p>>> {
    set_pod_quotas(pods, quota)?;
    let apps = in_parallel(3, pods, |pod| {
        let app = pod.container().cpu(quota, PERIOD).create()?;
        // The runtime's own set-up runs under the quota, which takes minutes under emulation.
        pod.trial.cri.crictl(&["--timeout", "15m", "start", &app.id])?;
        Ok(app)
    })?;
    ensure_exact(&apps, quota, "create")?;
    Ok(apps)
}

fn small_quotas(t: &Trial) -> Result<()> {
    let pods = pod_of_each_runtime(t)?;
    let apps = create_at(&pods, 12_500)?;
    ensure_never_less(t, &apps, 12_500)?;
    let update = |quota| in_parallel(3, &apps, |app| app.update(json!({"cpu_quota": quota})));
    // The kernel does not let a pod's quota go below its container's.
    update(LEAST)?;
    for quota in [1500, 2500] {
        set_pod_quotas(&pods, quota)?;
        update(quota)?;
        ensure_exact(&apps, quota, "an update")?;
        ensure_never_less(t, &apps, quota)?;
    }
    Ok(())
}

fn smallest_at_create(t: &Trial) -> Result<()> {
    let pods = pod_of_each_runtime(t)?;
    for quota in [1500, 2500] {
        let apps = create_at(&pods, quota)?;
        shake(t, &apps)?;
        ensure_quotas(&apps, quota, "the shake", i64::ge)?;
    }
    Ok(())
}

fn ensure_exact(apps: &[Container], asked: i64, step: &str) -> Result<()> {
    ensure_quotas(apps, asked, step, i64::eq)?;
    // Had systemd rounded the pod's quota up meanwhile, the step would have had room to spare.
    apps.iter().try_for_each(|app| ensure_eq("the pod's quota", app.pod.cgroup().cpu()?.0, asked))
}

fn ensure_never_less(t: &Trial, apps: &[Container], asked: i64) -> Result<()> {
    // This crun leaves no record of a resize, so `fix` never changes a quota under it.
    for app in apps.iter().filter(|app| !app.pod.handler.ends_with("crun")) {
        app.cgroup()?.set_quota(LEAST)?;
        fix(app)?;
    }
    ensure_quotas(apps, asked, "fix", i64::ge)?;
    shake(t, apps)?;
    ensure_quotas(apps, asked, "the shake", i64::ge)
}

fn shake(t: &Trial, apps: &[Container]) -> Result<()> {
    t.shake(&apps.iter().filter_map(|app| app.pod.slice()).collect::<Vec<_>>())
}

fn ensure_quotas(
    apps: &[Container],
    asked: i64,
    step: &str,
    is_right: fn(&i64, &i64) -> bool,
) -> Result<()> {
    let mut wrong = Vec::new();
    for app in apps {
        let (quota, period) = app.cgroup()?.cpu()?;
        if period != PERIOD || !is_right(&quota, &asked) {
            wrong.push(format!("{} has {quota}/{period}", app.pod.handler));
        }
    }
    ensure!(wrong.is_empty(), "asked for {asked}, but after {step} {}", wrong.join(", "));
    Ok(())
}
