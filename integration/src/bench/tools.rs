//! What the node tool and the agent take, on a node that the stock shim runs.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::{SHIMS, Sizes, cpu_in, cpu_milliseconds, interleave, main_pid, sum_in_proc, table};
use crate::cri::KeptPod;
use crate::plugin::{PATIENT, Plugin};
use crate::trial::{MIB, Trial};

/// With its sandbox.
const CONTAINERS_IN_A_POD: usize = 4;
/// The numbers of containers at which the commands are timed.
const NODE_SIZES: [usize; 2] = [20, 200];
const SAMPLES: usize = 7;
/// The second for which `tree` and `why` wait between their two readings.
const WAIT_MS: f64 = 1000.0;
const PARTIES: [&str; 4] = ["systemd", "dbus-daemon", "containerd", "containerd-shim"];

pub fn measure(t: &Trial, sizes: &Sizes) -> Result<()> {
    let connection = t.cri.connect()?;
    let mut pods = Vec::new();
    for size in NODE_SIZES {
        while pods.len() * CONTAINERS_IN_A_POD < size {
            let slice = t.pod().memory(256 * MIB).prepare()?;
            let handler = SHIMS[1].handler(sizes.runtime);
            let uid = slice.config["metadata"]["uid"].as_str().unwrap_or_default();
            let pod = KeptPod::run_as(&connection, &handler, &slice.parent, uid)?;
            (1..CONTAINERS_IN_A_POD).try_for_each(|_| pod.run_container().map(drop))?;
            pods.push(pod);
        }
        measure_commands(t, size, &pods[0].id)?;
    }
    if sizes.agent > 0 { measure_agent(t, sizes.agent) } else { Ok(()) }
}

fn measure_commands(t: &Trial, size: usize, pod: &str) -> Result<()> {
    let why = format!("cgward why {pod}");
    let commands = ["crictl stats -o json", DRIFT, "cgward tree", &why];
    let mut times = interleave(SAMPLES, &commands, |command| Ok(timed(t, command)?.elapsed))?;
    times[2..].iter_mut().flatten().for_each(|time| *time -= WAIT_MS);
    let name = format!("`drift` over {size} containers, and `crictl stats -o json`, ms");
    table::row(
        &name,
        (size == NODE_SIZES[1]).then_some(0.5),
        &[times[1].clone(), times[0].clone()],
    );
    table::row("`tree`, less its second of sampling", None, &times[2..3]);
    table::row("`why` for one pod, less the same", None, &times[3..]);
    if size == NODE_SIZES[1] { divide_drift(t) } else { Ok(()) }
}

const DRIFT: &str = "cgward drift --output json";

/// Says whose CPU a scan's time is.
fn divide_drift(t: &Trial) -> Result<()> {
    let (mut own, mut others) = (Vec::new(), PARTIES.map(|_| Vec::new()));
    for _ in 0..SAMPLES {
        let before = cpu_by_party(t)?;
        own.push(timed(t, DRIFT)?.cpu);
        let used = cpu_by_party(t)?.into_iter().zip(before).map(|(now, then)| now - then);
        others.iter_mut().zip(used).for_each(|(samples, used)| samples.push(used));
    }
    table::row("The CPU of that `drift`: its own", None, &[own]);
    for (party, samples) in PARTIES.into_iter().zip(others) {
        table::row(&format!("The CPU of that `drift`: {party}"), None, &[samples]);
    }
    Ok(())
}

/// In milliseconds.
struct Timed {
    elapsed: f64,
    cpu: f64,
}

fn timed(t: &Trial, command: &str) -> Result<Timed> {
    // cgward's exit code is 1 or 2 for findings.
    let script = r#"exec bash -c 'TIMEFORMAT="%R %U %S"; { time $0 >/dev/null 2>&3; } 3>&2 2>&1
        (( $? < 3 ))' "$1""#;
    let printed = t.sh_with(script, &[command])?;
    let times = printed.split(' ').map(|seconds| Ok(seconds.parse::<f64>()? * 1000.0));
    let [elapsed, user, system] = times.collect::<Result<Vec<_>>>()?[..] else {
        anyhow::bail!("expected three times, got {printed:?}");
    };
    Ok(Timed { elapsed, cpu: user + system })
}

/// The milliseconds that each of [`PARTIES`] has used so far.
fn cpu_by_party(t: &Trial) -> Result<[f64; 4]> {
    let mut used = [0.0; 4];
    // A process may end between the listing and the reading.
    for stat in t.sh("cat /proc/[0-9]*/stat 2>/dev/null || true")?.lines() {
        if let Some(party) = PARTIES.iter().position(|name| stat.contains(&format!("({name})"))) {
            used[party] += cpu_in(stat)?;
        }
    }
    Ok(used)
}

/// containerd keeps its default here, and asks for every container's stats each second.
fn measure_agent(t: &Trial, seconds: u64) -> Result<()> {
    t.sh("sed -i /stats_collect_period/d /etc/containerd/config.toml")?;
    let plugin = Plugin(t);
    plugin.set_up(PATIENT)?;
    plugin.wait_until_adopted(NODE_SIZES[1] - NODE_SIZES[1] / CONTAINERS_IN_A_POD)?;
    let pids = [main_pid(t, "cgward-agent")?, main_pid(t, "containerd")?];
    let used = || interleave(1, &pids, |&pid| cpu_milliseconds(t, pid));
    let (before, mut memory) = (used()?, Vec::new());
    for _ in 0..seconds.div_ceil(10) {
        sleep(Duration::from_secs(10));
        memory.push(sum_in_proc(t, pids[0], "smaps_rollup", "Pss")?);
    }
    let spent = used()?.into_iter().zip(before).map(|(now, then)| vec![now[0] - then[0]]);
    let name =
        format!("CPU of the agent with NRI, and of containerd, in {seconds} idle seconds, ms");
    table::row(&name, Some(0.1), &spent.collect::<Vec<_>>());
    table::row("PSS of that agent, KiB", None, &[memory]);
    Ok(())
}
