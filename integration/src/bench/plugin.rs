//! What the NRI plugin adds to a container's create and start under the stock shim.
//!
//! Starting or stopping the agent takes seconds, in which a shared host's speed can change by more
//! than the plugin adds. So each start is compared with a control that runs straight after it.

use anyhow::Result;

use super::{Sizes, interleave, milliseconds, table, time_start};
use crate::cri::KeptPod;
use crate::plugin::{PATIENT, Plugin, launch_agent, switch_nri_on, wait_for_first_scan};
use crate::trial::Trial;

/// Starts after each time that the agent is started or stopped.
const IN_A_ROW: usize = 6;
/// Like a start, it mostly loads Go programs. The plugin has no part in it.
const CONTROL: &str = "runc --version; runc --version; runc --version";

/// No start waits for the rest of the agent, which looks at each new container and records each
/// that is killed. But the emulated CPUs share a thread, so that work slows the next start too.
#[derive(Clone, Copy)]
enum Agent {
    WithPlugin,
    WithoutPlugin,
    Stopped,
}

impl Agent {
    fn bring_about(self, t: &Trial) -> Result<()> {
        let plugin = Plugin(t);
        match self {
            Self::WithPlugin => plugin.start("--nri-enforce")?,
            Self::WithoutPlugin => launch_agent(t, "")?,
            Self::Stopped => return plugin.stop(),
        }
        // An agent examines the whole node when it starts, which is no part of a container's start.
        wait_for_first_scan(t)
    }
}

pub fn measure(t: &Trial, sizes: &Sizes) -> Result<()> {
    switch_nri_on(t, PATIENT)?;
    let connection = t.cri.connect()?;
    let handler = format!("stock-systemd-{}", sizes.runtime);
    let pod = KeptPod::run(&connection, &handler, &t.pod().prepare()?.parent)?;
    let agents = [Agent::WithPlugin, Agent::WithoutPlugin, Agent::Stopped];
    let mut starts = agents.map(|_| Vec::new());
    let to_control = interleave(sizes.samples, &agents, |&agent| {
        agent.bring_about(t)?;
        // The first shares the node with the plugin's adoption of the pod, or with its end.
        time_start(&connection, &pod, || Ok(()))?;
        let (mut total, mut controls) = (0.0, 0.0);
        for _ in 0..IN_A_ROW {
            total += time_start(&connection, &pod, || {
                milliseconds(|| t.sh(CONTROL).map(drop)).map(|time| controls += time)
            })?;
        }
        starts[agent as usize].push(total / IN_A_ROW as f64);
        Ok(total / controls)
    })?;
    table::row("Create and start with the plugin, the agent alone, and neither, ms", None, &starts);
    for (measure, without) in [
        ("What the plugin adds to the agent alone, %", Agent::WithoutPlugin),
        ("What both add, %", Agent::Stopped),
    ] {
        let pairs = to_control[0].iter().zip(&to_control[without as usize]);
        let added = pairs.map(|(with, without)| 100.0 * (with / without - 1.0));
        table::estimate(measure, added.collect(), Some(4.0));
    }
    Agent::Stopped.bring_about(t)?;
    pod.remove()
}
