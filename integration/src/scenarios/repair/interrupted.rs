//! On cgroup v1 a repair freezes the container while it calls systemd. No signal may leave it so.

use super::{ensure_quota_repaired, limited, spoil_quota, stopped_fix};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("repair/signal-while-frozen", signal_while_frozen).on(&["v1"]),
    Scenario::single("repair/sigkill-while-frozen", sigkill_while_frozen).long_on(&["v1"]),
];

const STATE: &str = "freezer.state";

/// Sends `signal` to a `fix` that has just frozen `app`, and requires it to die of that.
fn interrupt_fix(app: &Container, signal: &str) -> Result<()> {
    let cgroup = app.cgroup()?;
    spoil_quota(app)?;
    let ending = stopped_fix::run(app, &cgroup.path_of(STATE), |pid| {
        wait_until("the container is frozen", || Ok(cgroup.read(STATE)? == "FROZEN"))?;
        app.pod.trial.sh(format!("kill -{signal} {pid}")).map(drop)
    })?;
    ensure_eq("how fix ended", ending.cause, format!("killed by SIG{signal}"))
}

fn signal_while_frozen(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let app = limited(&pod).run()?;
    for signal in ["TERM", "INT", "HUP"] {
        interrupt_fix(&app, signal)?;
        let state = app.cgroup()?.read(STATE)?;
        ensure_eq(&format!("the container after SIG{signal}"), state.as_str(), "THAWED")?;
        ensure_quota_repaired(&app).with_context(|| format!("after SIG{signal}"))?;
    }
    Ok(())
}

fn sigkill_while_frozen(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let (app, paused) = (limited(&pod).run()?, limited(&pod).run()?);
    let (cgroup, paused_cgroup) = (app.cgroup()?, paused.cgroup()?);
    t.sh(format!("ctr --namespace k8s.io task pause {}", paused.id))?;
    for next in [&format!("fix --container {}", pod.id), "fix", "agent --once"] {
        interrupt_fix(&app, "KILL")?;
        ensure_eq("the container after SIGKILL", cgroup.read(STATE)?.as_str(), "FROZEN")?;
        t.cgward(next)?;
        let states = [cgroup.read(STATE)?, paused_cgroup.read(STATE)?];
        let what = format!("the container, and one paused on purpose, after `cgward {next}`");
        ensure_eq(&what, states, ["THAWED", "FROZEN"].map(String::from))?;
    }
    Ok(())
}
