//! What the NRI plugin adds to a container's create and start under the stock shim.

use anyhow::Result;

use super::{Sizes, interleave, table, time_start};
use crate::cri::KeptPod;
use crate::plugin::{PATIENT, Plugin};
use crate::trial::Trial;

/// Starts after each time that the plugin is started or stopped.
const IN_A_ROW: usize = 6;

pub fn measure(t: &Trial, sizes: &Sizes) -> Result<()> {
    let plugin = Plugin(t);
    plugin.set_up(PATIENT)?;
    let connection = t.cri.connect()?;
    let handler = format!("stock-systemd-{}", sizes.runtime);
    let pod = KeptPod::run(&connection, &handler, &t.pod().prepare()?.parent)?;
    let start = || time_start(&connection, &pod);
    let means = interleave(sizes.samples, &[true, false], |&is_on| {
        if is_on {
            plugin.start("--nri-enforce")?
        } else {
            plugin.stop()?
        }
        // The first shares the node with the agent's first scan, or its end.
        start()?;
        Ok((0..IN_A_ROW).map(|_| start()).sum::<Result<f64>>()? / IN_A_ROW as f64)
    })?;
    let added = means[0].iter().zip(&means[1]).map(|(on, off)| 100.0 * (on / off - 1.0)).collect();
    table::row("Create and start under the stock shim, ms", None, &means[1..]);
    table::estimate("What the NRI plugin adds to that, %", added, Some(10.0));
    Ok(())
}
