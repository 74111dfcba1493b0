//! What a shim takes from its node while its pod runs: memory, threads and wake-ups.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{SHIMS, Sizes, Subject, interleave, sum_in_proc, table};
use crate::cri::KeptPod;
use crate::cri::{Connection, Runtime};
use crate::trial::{Trial, in_parallel};

/// Long enough for the timers of the last calls to expire.
const SETTLING_TIME: Duration = Duration::from_secs(10);

pub fn measure(t: &Trial, sizes: &Sizes) -> Result<()> {
    let connection = t.cri.connect()?;
    let mut groups: Vec<Vec<Resident>> = SHIMS.iter().map(|_| Vec::new()).collect();
    for _ in 0..sizes.pods {
        let added = in_parallel(3, SHIMS, |shim| Resident::run(t, &connection, shim))?;
        groups.iter_mut().zip(added).for_each(|(group, pod)| group.push(pod));
    }
    let each = |read: &dyn Fn(&Resident) -> Result<f64>| -> Result<Vec<Vec<f64>>> {
        groups.iter().map(|group| group.iter().map(read).collect()).collect()
    };
    let pods = sizes.pods;
    table::row(
        &format!("PSS per pod, of {pods} pods, KiB"),
        Some(0.2),
        &each(&|pod| pod.sum("smaps_rollup", "Pss"))?,
    );
    table::row("Of that, private", None, &each(&|pod| pod.sum("smaps_rollup", "Pss_Anon"))?);
    table::row("Threads", None, &each(&|pod| pod.sum("status", "Threads"))?);

    let used: Vec<_> = groups.iter().filter_map(|group| group.first()).collect();
    interleave(sizes.execs, &used, |pod| {
        let place = || format!("container {} of the {} shim", pod.container, pod.name);
        let exec = connection.call(async |cri| cri.exec_sync(&pod.container, &["true"], 0).await);
        exec.with_context(|| format!("an exec in {}", place()))?;
        let stats = connection.call(async |cri| cri.container_stats(&pod.container).await);
        stats.map(|_| 0.0).with_context(|| format!("the stats of {}", place()))
    })?;
    let after = interleave(1, &used, |pod| pod.sum("smaps_rollup", "Pss"))?;
    table::row(&format!("PSS after {} execs and stats calls, KiB", sizes.execs), Some(0.2), &after);

    let switches = || each(&|pod| pod.sum("task/*/status", "voluntary_ctxt_switches"));
    sleep(SETTLING_TIME);
    let before = switches()?;
    sleep(Duration::from_secs(sizes.idle));
    let mut wake_ups = switches()?;
    for (after, before) in wake_ups.iter_mut().flatten().zip(before.iter().flatten()) {
        *after -= before;
    }
    table::row(&format!("Wake-ups in {} idle seconds", sizes.idle), None, &wake_ups);
    Ok(())
}

struct Resident<'t> {
    trial: &'t Trial,
    name: &'static str,
    shim: u32,
    container: String,
}

impl<'t> Resident<'t> {
    /// crun starts ten times faster under emulation, and a shim keeps nothing of the runtime.
    fn run(t: &'t Trial, connection: &Connection, shim: Subject) -> Result<Self> {
        let parent = t.pod().prepare()?.parent;
        let pod = KeptPod::run(connection, &shim.handler(Runtime::Crun), &parent)?;
        pod.run_container()?;
        let container = pod.run_container()?;
        Ok(Self { trial: t, name: shim.name, shim: t.shim_of(&pod.id)?, container })
    }

    fn sum(&self, files: &str, field: &str) -> Result<f64> {
        sum_in_proc(self.trial, self.shim, files, field)
    }
}
