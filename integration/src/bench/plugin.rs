//! What the NRI plugin adds to a container's create and start under the stock shim.
//!
//! Starting or stopping the plugin takes seconds, in which a shared host's speed can change by more
//! than the plugin adds. So each start is compared with a control that runs straight after it.

use anyhow::Result;

use super::{Sizes, interleave, milliseconds, table, time_start};
use crate::cri::KeptPod;
use crate::plugin::{PATIENT, Plugin};
use crate::trial::{Trial, wait_until};

/// Starts after each time that the plugin is started or stopped.
const IN_A_ROW: usize = 6;
/// Like a start, it mostly loads Go programs. The plugin has no part in it.
const CONTROL: &str = "runc --version; runc --version; runc --version";

pub fn measure(t: &Trial, sizes: &Sizes) -> Result<()> {
    let plugin = Plugin(t);
    plugin.set_up(PATIENT)?;
    let connection = t.cri.connect()?;
    let handler = format!("stock-systemd-{}", sizes.runtime);
    let pod = KeptPod::run(&connection, &handler, &t.pod().prepare()?.parent)?;
    let mut starts = [Vec::new(), Vec::new()];
    let to_control = interleave(sizes.samples, &[true, false], |&is_on| {
        if is_on {
            plugin.start("--nri-enforce")?;
            // An agent examines the whole node when it starts, which is no part of a container's start.
            wait_until("the agent has scanned the node", || {
                Ok(plugin.metric("cgward_last_scan_timestamp_seconds")?.is_some_and(|at| at > 0.0))
            })?
        } else {
            plugin.stop()?
        }
        // The first shares the node with the plugin's adoption of the pod, or with its end.
        time_start(&connection, &pod, || Ok(()))?;
        let (mut total, mut controls) = (0.0, 0.0);
        for _ in 0..IN_A_ROW {
            total += time_start(&connection, &pod, || {
                milliseconds(|| t.sh(CONTROL).map(drop)).map(|time| controls += time)
            })?;
        }
        starts[usize::from(!is_on)].push(total / IN_A_ROW as f64);
        Ok(total / controls)
    })?;
    table::row("Create and start with the NRI plugin, and without, ms", None, &starts);
    let added = to_control[0].iter().zip(&to_control[1]).map(|(on, off)| 100.0 * (on / off - 1.0));
    table::estimate("What the plugin adds, against the control, %", added.collect(), Some(4.0));
    plugin.stop()?;
    pod.remove()
}
