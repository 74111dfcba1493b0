//! How long containerd's calls take, over a kept connection.

use anyhow::{Context, Result};
use serde_json::json;

use super::{SHIMS, Sizes, cpu_milliseconds, interleave, milliseconds, table, time_start};
use crate::cri::KeptPod;
use crate::cri::Runtime;
use crate::task::Bundle;
use crate::trial::Trial;

struct Running<'c> {
    pod: KeptPod<'c>,
    handler: &'c str,
    container: String,
    shim: u32,
}

pub fn measure(t: &Trial, sizes: &Sizes) -> Result<()> {
    let connection = t.cri.connect()?;
    let parent = t.pod().prepare()?.parent;
    let handlers = SHIMS.map(|shim| shim.handler(sizes.runtime));
    let mut pods = Vec::new();
    for handler in &handlers {
        let pod = KeptPod::run(&connection, handler, &parent)?;
        let container = pod.run_container()?;
        pods.push(Running { handler, container, shim: t.shim_of(&pod.id)?, pod });
    }
    let starts = interleave(sizes.samples, &pods, |running| {
        time_start(&connection, &running.pod, || Ok(()))
    })?;
    table::row("Create and start in a running pod, ms", Some(1.0), &starts);

    let with_own_share = |measure, target, count, call: &dyn Fn(&str) -> Result<()>| {
        let used = || interleave(1, &pods, |running| cpu_milliseconds(t, running.shim));
        let before = used()?;
        let times = interleave(count, &pods, |running| {
            milliseconds(|| call(&running.container)).with_context(|| {
                format!("timing {measure:?} under the handler {}", running.handler)
            })
        })?;
        table::row(measure, Some(target), &times);
        let each =
            |(after, before): (Vec<f64>, Vec<f64>)| vec![(after[0] - before[0]) / count as f64];
        let own: Vec<_> = used()?.into_iter().zip(before).map(each).collect();
        table::row("Of that, the shim's own CPU (mean)", None, &own);
        anyhow::Ok(())
    };
    with_own_share("Exec round trip, ms", 0.9, sizes.samples * 3, &|id| {
        connection.call(async |cri| cri.exec_sync(id, &["true"], 0).await).map(drop)
    })?;
    with_own_share("Stats call, ms", 0.45, sizes.samples * 20, &|id| {
        connection.call(async |cri| cri.container_stats(id).await).map(drop)
    })?;
    let versions = interleave(sizes.samples * 20, &[()], |()| {
        milliseconds(|| connection.call(async |cri| cri.version().await).map(drop))
    })?;
    table::row("The floor of a call: CRI's `Version`, ms", None, &versions);
    pods.iter().try_for_each(|running| running.pod.remove())?;
    measure_floor(t, sizes)
}

/// The runtime alone, timed inside the guest.
fn measure_floor(t: &Trial, sizes: &Sizes) -> Result<()> {
    let bare = json!({"root": {"path": "/lab/busybox"}, "linux": {"cgroupsPath": ":floor:c"}});
    let bundle = Bundle::with(t, "floor", "exec sleep 1000", bare)?;
    let program = match sizes.runtime {
        Runtime::Runc => "runc",
        Runtime::Runc14 => "runc-1.4",
        Runtime::Crun => "crun",
        Runtime::Wrapper => "runc-wrapper",
    };
    let script = r#"cd "$1"; exec bash -ec '
        run() { "$0" --systemd-cgroup "$@" </dev/null >/dev/null 2>&1; }
        run run --detach c
        for ((n = 0; n < $1; n++)); do
            began=$EPOCHREALTIME; run exec c true; echo $((${EPOCHREALTIME/./} - ${began/./}))
        done
        run delete --force c' "$2" "$3""#;
    let printed = t.sh_with(script, &[&bundle.path, program, &sizes.samples.to_string()])?;
    let execs = printed.lines().map(|micros| Ok(micros.parse::<f64>()? / 1000.0));
    table::row("The floor of an exec: bare `exec`, ms", None, &[execs.collect::<Result<_>>()?]);
    Ok(())
}
