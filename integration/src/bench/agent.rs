//! What the agent with `--nri --repair` costs an idle node, beside its peers, and how soon it acts.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::usage::{cpu_of_daemons, timed};
use super::{cpu_milliseconds, field_in_proc, main_pid, table};
use crate::cache::Recipe;
use crate::plugin::{PATIENT, Plugin, set_up_agent};
use crate::trial::{MIB, Trial, wait_for};

const SOURCES: &[&str] = &["recipes/peers.sh"];
/// Each with its command line, which leaves every setting at its default.
const PEERS: [(Recipe, &str); 2] = [
    (Recipe::new("cadvisor", SOURCES), "cadvisor"),
    (Recipe { optional_tool: Some("clang-19"), ..Recipe::new("below", SOURCES) }, "below record"),
];
/// The agent's default, in seconds.
const INTERVAL: u64 = 60;
const SCANS_IN_AN_HOUR: f64 = 60.0;
const PATIENCE: Duration = Duration::from_secs(900);

/// The milliseconds in a minute that watching the agent's process for a few minutes does not show.
pub struct Unseen {
    /// What a scan causes in the daemons.
    of_scans: f64,
    /// The hourly full pass, in the agent and in the daemons.
    of_full_passes: f64,
}

impl Unseen {
    pub fn measure(t: &Trial) -> Result<Self> {
        let in_daemons = |work: &dyn Fn() -> Result<()>| {
            let before = cpu_of_daemons(t)?;
            work().and_then(|()| Ok(cpu_of_daemons(t)? - before))
        };
        let scans = || Plugin(t).metric("cgward_last_scan_timestamp_seconds");
        const SECONDS: u64 = 20;
        let wait = || t.sh(format!("sleep {SECONDS}")).map(drop);
        set_up_agent(t, "--listen 127.0.0.1:9643 --interval 1")?;
        t.sh("systemctl start cgward-agent")?;
        wait_for(PATIENCE, "the first scan", || Ok(scans()? > Some(0.0)))?;
        wait()?;
        let with_agent = in_daemons(&wait)?;
        t.sh("systemctl stop cgward-agent")?;
        let without = in_daemons(&wait)?;

        // These two do what a full pass does.
        let (before, began) = (cpu_of_daemons(t)?, Instant::now());
        let own = timed(t, "cgward doctor")?.cpu + timed(t, "cgward drift --all")?.cpu;
        let idle = without * began.elapsed().as_secs_f64() / SECONDS as f64;
        let of_full_passes = (own + cpu_of_daemons(t)? - before - idle) / SCANS_IN_AN_HOUR;
        // A scan and its interval take under two seconds, so there were more scans than this counts.
        Ok(Self {
            of_scans: (with_agent - without).max(0.0) / (SECONDS / 2) as f64,
            of_full_passes,
        })
    }
}

/// A reload has hit all `containers`, so the plugin has to repair each one that it adopts. `size`
/// counts the sandboxes too.
pub fn measure(
    t: &Trial,
    seconds: u64,
    size: usize,
    containers: usize,
    unseen: &Unseen,
) -> Result<()> {
    let plugin = Plugin(t);
    let began = Instant::now();
    plugin.launch(&format!("--nri-enforce --nri-timeout {PATIENT} --repair"))?;
    let saved = "ls /run/systemd/transient/cri-*.scope.d/50-MemorySwapMax.conf 2>/dev/null | wc -l";
    wait_for(PATIENCE, "all are adopted", || {
        sleep(Duration::from_secs(2));
        Ok(t.sh(saved)?.parse::<usize>()? >= containers)
    })?;
    table::row(
        &format!("Adopting those {containers} that are no sandbox, s"),
        None,
        &[vec![began.elapsed().as_secs_f64()]],
    );
    // By then it has looked again at all that the adoption has changed.
    sleep(Duration::from_secs(2 * INTERVAL + 10));

    let (agent, containerd) = (main_pid(t, "cgward-agent")?, main_pid(t, "containerd")?);
    let [(own, memory), (of_containerd, _)] = watch(t, [agent, containerd], seconds)?;
    let all = own + unseen.of_scans + unseen.of_full_passes;
    let name = format!("The idle agent's CPU at {size}, and containerd's, ms in a minute");
    table::row(&name, Some(0.02), &[vec![all], vec![of_containerd]]);
    table::row("Of that, its scans", None, &[vec![own]]);
    table::row("What they cause in the daemons", None, &[vec![unseen.of_scans]]);
    table::row(
        "The hourly full pass, with the daemons' part",
        None,
        &[vec![unseen.of_full_passes]],
    );
    table::row("PSS of that agent, KiB", None, std::slice::from_ref(&memory));
    let repairs = (0..5).map(|number| time_repair(t, number)).collect::<Result<_>>()?;
    table::row("From a lost limit to its repair, ms", None, &[repairs]);
    plugin.stop()?;

    t.sh("mkdir -p /var/log/below")?;
    for (recipe, command) in PEERS {
        let program = match recipe.build() {
            Ok(directory) => fs::read(directory.join(recipe.name))?,
            Err(error) => {
                eprintln!("bench: {} is left out: {error:#}", recipe.name);
                continue;
            }
        };
        t.write_program(&format!("/usr/local/bin/{}", recipe.name), program)?;
        t.sh(format!("systemd-run --quiet --unit peer-{} {command}; sleep 30", recipe.name))?;
        let [(cpu, peers_memory)] = watch(t, [main_pid(t, &format!("peer-{}", recipe.name))?], 30)?;
        t.sh(format!("systemctl kill --signal KILL peer-{}", recipe.name))?;
        let name = |figure| format!("The agent's {figure} at {size} against {}'s", recipe.name);
        table::row(&(name("CPU") + ", ms in a minute"), None, &[vec![all], vec![cpu]]);
        let most = |samples: &[f64]| vec![samples.iter().copied().fold(0.0, f64::max)];
        table::row(&(name("highest PSS") + ", KiB"), None, &[most(&memory), most(&peers_memory)]);
    }
    Ok(())
}

/// Each process's milliseconds of CPU in a minute, and its PSS every ten seconds.
pub fn watch<const N: usize>(
    t: &Trial,
    pids: [u32; N],
    seconds: u64,
) -> Result<[(f64, Vec<f64>); N]> {
    let (mut figures, began) = (pids.map(|_| (0.0, Vec::new())), Instant::now());
    for (pid, (cpu, _)) in pids.iter().zip(&mut figures) {
        *cpu = cpu_milliseconds(t, *pid)?;
    }
    while began.elapsed().as_secs() < seconds {
        sleep(Duration::from_secs(10));
        figures[0].1.push(field_in_proc(t, pids[0], "smaps_rollup", "Pss")?);
    }
    for (pid, (cpu, _)) in pids.iter().zip(&mut figures) {
        *cpu = (cpu_milliseconds(t, *pid)? - *cpu) * 60.0 / began.elapsed().as_secs_f64();
    }
    Ok(figures)
}

/// Of another container each time, since the agent gives up on one that is changed again and again.
fn time_repair(t: &Trial, number: usize) -> Result<f64> {
    let limit = 64 * MIB;
    let script = format!(
        r#"file=$(grep -lx {limit} /sys/fs/cgroup/kubepods.slice/*/*/*.scope/memory.max | sed -n {}p)
        sleep 5; exec 3<> <(:); echo max >"$file"; began=$EPOCHREALTIME
        until read -r held <"$file" && [ "$held" = {limit} ]; do read -rt 0.05 -u 3 || true; done
        echo $(((${{EPOCHREALTIME/./}} - ${{began/./}}) / 1000))"#,
        number + 1
    );
    Ok(t.sh_with(r#"exec bash -c "$1""#, &[&script])?.parse()?)
}
