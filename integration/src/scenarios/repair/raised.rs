//! A container of 64 MiB has been raised by hand to 1 GiB, and holds 120. Nothing may kill it.

use super::{ensure_unharmed, fix, limited, occupy};
use crate::plugin::{PATIENT, Plugin, switch_nri_on};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("repair/raised-and-adopted", adopted).on(&["containerd-2"]),
    Scenario::single("repair/raised-and-resized", resized)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1"]),
    Scenario::single("repair/raised-and-reloaded", reloaded).long_on(&["v2"]),
];

const RAISED: i64 = 1024 * MIB;

/// With its cgroup, and the process that holds the memory.
fn raised<'p>(pod: &'p Pod) -> Result<(Container<'p>, Cgroup<'p>, String)> {
    let (t, app) = (pod.trial, limited(pod).run()?);
    let cgroup = app.cgroup()?;
    let v1 = ["memory.memsw.limit_in_bytes", "memory.limit_in_bytes"];
    for file in if t.node.cgroup_v2 { &["memory.max"][..] } else { &v1 } {
        cgroup.write(file, &RAISED.to_string())?;
    }
    let holder = occupy(t, &cgroup, 120)?;
    Ok((app, cgroup, holder))
}

/// The limit outlasts a reload, is still reported, and falls once the memory is free.
fn ensure_lowered_only_later(app: &Container, cgroup: &Cgroup, holder: &str) -> Result<()> {
    let t = app.pod.trial;
    ensure_unharmed(app, cgroup)?;
    app.ensure_event("memory-shrink", "reported")?;
    app.pod.shake()?;
    ensure_unharmed(app, cgroup).context("after the shake")?;
    ensure_eq("the limit after the shake", cgroup.memory()?, RAISED)?;
    let drift = t.cgward(&format!("drift --container {}", app.id))?;
    ensure!(
        drift.findings().iter().any(|it| it["id"] == "limit-lost"),
        "drift says {}",
        drift.json
    );
    t.sh(format!("kill -KILL {holder}"))?;
    wait_until("the memory is free", || Ok(cgroup.memory_used()? < 10 * MIB))?;
    fix(app)?;
    ensure_eq("the limit after fix", cgroup.memory()?, 64 * MIB)
}

fn adopted(t: &Trial) -> Result<()> {
    switch_nri_on(t, PATIENT)?;
    let pod = t.pod().shim(Shim::Stock).run()?;
    let (app, cgroup, holder) = raised(&pod)?;
    Plugin(t).start("--nri-enforce")?;
    wait_until("it is adopted", || Ok(!app.is_running()? || !app.events()?.is_empty()))?;
    ensure_unharmed(&app, &cgroup)?;
    let resize = app.update(json!({"cpu_quota": 80_000, "cpu_period": 100_000}));
    ensure_refused(resize, "memory-shrink", &["64.0 MiB"])?;
    Plugin(t).stop()?;
    ensure_lowered_only_later(&app, &cgroup, &holder)
}

fn resized(t: &Trial) -> Result<()> {
    for runtime in t.scale(&[Runtime::Runc][..], &[Runtime::Runc, Runtime::Runc14]) {
        let pod = t.pod().shim(Shim::Cgward).runtime(*runtime).run()?;
        let (app, cgroup, holder) = raised(&pod)?;
        let outcome = app.update(json!({"cpu_quota": 80_000, "cpu_period": 100_000}));
        ensure_unharmed(&app, &cgroup).and(outcome)?;
        ensure_eq("the quota", cgroup.cpu()?, (80_000, 100_000))?;
        ensure_lowered_only_later(&app, &cgroup, &holder)?;
    }
    Ok(())
}

/// `fix` meets it twice: by its name, and in the reload that a withheld controller's remedy takes.
fn reloaded(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let (app, cgroup, _) = raised(&pod)?;
    let report = t.cgward(&format!("fix --container {}", app.id))?;
    let is_postponed = report.findings().iter().any(|finding| finding["id"] == "memory-shrink");
    ensure!(is_postponed, "fix says {}", report.json);
    pod.shake()?;
    ensure_eq("the limit after fix", cgroup.memory()?, RAISED)?;
    t.write(
        "/etc/systemd/system/kubepods.slice.d/veto.conf",
        "[Slice]\nDisableControllers=cpuset\n",
    )?;
    let report = t.cgward("fix controllers-available")?.json.to_string();
    ensure!(report.contains("systemd was reloaded"), "fix says {report}");
    pod.shake()?;
    ensure_unharmed(&app, &cgroup)
}
