//! A repair leaves alone what was changed on purpose: a resize, or a finding in `ignore`.

use super::{HALF_A_CPU, ensure_quota_repaired, fix, limited, spoil_quota};
use crate::prelude::*;
use crate::task::Tasks;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("repair/task-update", task_update).long_on(&["v2", "v1"]),
    Scenario::single("repair/ignored-finding", ignored_finding).long_on(&["v2"]),
];

/// `docker update` resizes a container this way. The spec that containerd stores keeps the old size.
fn task_update(t: &Trial) -> Result<()> {
    let resize_and_fix = |shim| {
        let pod = t.pod().shim(shim).run()?;
        let app = limited(&pod).run()?;
        // runc 1.1 forgets what an update leaves out, and `fix` would then leave the quota alone.
        let cpu = json!({"quota": HALF_A_CPU.0, "period": HALF_A_CPU.1});
        let larger = json!({"memory": {"limit": 96 * MIB, "swap": 96 * MIB}, "cpu": cpu});
        Tasks::of_pod(&pod)?.update(&app.id, &larger.to_string())?;
        ensure_eq("the limit after the resize", app.cgroup()?.memory()?, 96 * MIB)?;
        spoil_quota(&app)?;
        fix(&app)?;
        ensure_eq("the limit after fix", app.cgroup()?.memory()?, 96 * MIB)?;
        ensure_quota_repaired(&app)?;
        pod.shake()?;
        ensure_eq("the limit after the shake", app.cgroup()?.memory()?, 96 * MIB)
    };
    [Shim::Cgward, Shim::Stock]
        .into_iter()
        .try_for_each(|shim| resize_and_fix(shim).with_context(|| format!("with the {shim} shim")))
}

/// runc does not tell the unit of a swap limit of zero. That is the other finding, and its repair
/// makes systemd rewrite `memory.max` too.
fn ignored_finding(t: &Trial) -> Result<()> {
    t.configure("ignore = [\"limit-lost\"]\n")?;
    let pod = t.pod().shim(Shim::Stock).run()?;
    let app = limited(&pod).run()?;
    let cgroup = app.cgroup()?;
    cgroup.write("memory.max", &(200 * MIB).to_string())?;
    ensure_eq("the unit's swap limit", app.unit_property("MemorySwapMax")?.as_str(), "infinity")?;
    fix(&app)?;
    ensure_eq(
        "the unit's swap limit after fix",
        app.unit_property("MemorySwapMax")?.as_str(),
        "0",
    )?;
    ensure_eq("the ignored limit after fix", cgroup.memory()?, 200 * MIB)?;
    ensure_eq("the quota after fix", cgroup.cpu()?, HALF_A_CPU)
}
