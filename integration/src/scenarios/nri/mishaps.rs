//! The plugin after its own restart, and beside a slow shim.

use super::{fragile, wait_for_adoption};
use crate::plugin::{PATIENT, Plugin, switch_nri_on};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("nri/lasting-refusal", lasting_refusal).long_on(&["containerd-2", "v2"]),
    Scenario::single("nri/slow-shim", slow_shim).long_on(&["containerd-2"]),
];

/// A refusal follows from where the pod is and from the configuration, both as they are now.
fn lasting_refusal(t: &Trial) -> Result<()> {
    let plugin = Plugin(t);
    plugin.set_up(PATIENT)?;
    let pod = t.pod().shim(Shim::Stock).drivers(Driver::Systemd, Driver::Cgroupfs).run()?;
    let is_refused = || ensure_refused(pod.container().create(), "driver", &["SystemdCgroup"]);
    is_refused()?;
    plugin.start(&format!("--nri-enforce --nri-timeout {PATIENT}"))?;
    is_refused().context("after the agent's restart")?;
    t.configure("mode = \"audit\"\n")?;
    pod.container().run().context("in audit")?.ensure_event("driver", "would-refuse")
}

/// An adoption asks no shim. One that fails holds up no other, is recorded, and is tried again.
fn slow_shim(t: &Trial) -> Result<()> {
    switch_nri_on(t, PATIENT)?;
    let (slow, other) = (t.pod().shim(Shim::Stock).run()?, t.pod().shim(Shim::Stock).run()?);
    let (app, hidden) = (fragile(&slow).run()?, fragile(&other).run()?);
    let shim = t.shim_of(&slow.id)?;
    let spec =
        format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{}/config.json", hidden.id);
    t.sh(format!("kill -STOP {shim}; mv {spec} {spec}.away"))?;
    Plugin(t).launch("--nri-enforce")?;
    wait_for_adoption(&app)?;
    wait_until("it has tried the other", || Ok(hidden.ensure_event("verify", "unknown").is_ok()))?;
    t.sh(format!("kill -CONT {shim}; mv {spec}.away {spec}"))?;
    wait_for_adoption(&hidden)
}
