//! The plugin holds up no pod and catches up afterwards, with containerd's own two-second deadline.

use std::thread;
use std::time::{Duration, Instant};

use super::{FRAGILE, fragile, wait_for_adoption};
use crate::cri::KeptPod;
use crate::plugin::{DEFAULT_TIMEOUT, Plugin};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("nri/interruptions", interruptions).long_on(&["containerd-2"]),
    Scenario::single("nri/full-node", full_node).long_on(&["containerd-2"]),
];

const SEED: u64 = 16;
const RESTART_CONTAINERD: &str = "systemctl restart containerd";
const INTERRUPTIONS: [&str; 3] = [
    "systemctl kill --signal KILL cgward-agent; sleep 2; systemctl restart cgward-agent",
    "systemctl kill --signal STOP cgward-agent; sleep 4; systemctl kill --signal CONT cgward-agent",
    RESTART_CONTAINERD,
];

fn interruptions(t: &Trial) -> Result<()> {
    let plugin = Plugin(t);
    plugin.set_up(DEFAULT_TIMEOUT)?;
    let mut dice = fastrand::Rng::with_seed(SEED);
    let (mut started, mut repeated) = (Vec::new(), 0);
    let (mut usual, mut longest) = (Duration::ZERO, Duration::ZERO);
    let start = || {
        let pod = t.pod().shim(Shim::Stock).run()?;
        let id = fragile(&pod).run()?.id;
        anyhow::Ok((pod, id))
    };
    for number in 0..t.scale(30, 100) {
        let interruption =
            (number % 4 == 1).then(|| INTERRUPTIONS[number / 4 % INTERRUPTIONS.len()]);
        let (delay, began) = (usual.mul_f64(dice.f64()), Instant::now());
        let (outcome, took) = thread::scope(|scope| {
            let interrupter = interruption.map(|script| {
                scope.spawn(move || {
                    thread::sleep(delay);
                    t.sh(script)
                })
            });
            let outcome = (start(), began.elapsed());
            interrupter
                .map(|thread| thread.join().expect("it does not panic"))
                .transpose()
                .map(|_| outcome)
        })?;
        t.wait_for_containerd()?;
        started.push(match outcome {
            // A call that containerd's restart cuts off fails without any plugin too, and a kubelet
            // then starts the pod anew.
            Err(_) if interruption == Some(RESTART_CONTAINERD) => {
                repeated += 1;
                start()?
            }
            outcome => outcome.with_context(|| format!("pod {number}, during {interruption:?}"))?,
        });
        longest = longest.max(took);
        if interruption.is_none() {
            usual = took;
        }
    }
    plugin.wait_until_connected()?;
    let apps: Vec<_> = started.iter().map(|(pod, id)| Container::of(pod, id)).collect();
    apps.iter().try_for_each(wait_for_adoption)?;
    t.shake(&started.iter().filter_map(|(pod, _)| pod.slice()).collect::<Vec<_>>())?;
    for app in &apps {
        let cgroup = app.cgroup()?;
        ensure_eq(
            "the limits after the shake",
            (cgroup.cpu()?, cgroup.memory()?),
            (FRAGILE, 32 * MIB),
        )?;
    }
    t.note(format!(
        "{} pods; {repeated} starts were cut off by containerd's restart; the longest took {longest:.1?}, and the last undisturbed one {usual:.1?}",
        apps.len()
    ));
    Ok(())
}

/// containerd drops a plugin that does not answer `Synchronize` in time.
fn full_node(t: &Trial) -> Result<()> {
    const CONTAINERS: usize = 250;
    in_parallel(2, 0..10, |_| {
        let connection = t.cri.connect()?;
        let pod = KeptPod::run(&connection, "stock-systemd-runc", &t.pod().prepare()?.parent)?;
        (0..CONTAINERS / 10).try_for_each(|_| pod.run_container().map(drop))
    })?;
    let began = Instant::now();
    Plugin(t).launch("--nri-enforce")?;
    let log = || Plugin(t).log();
    wait_until("it is connected", || Ok(log()?.contains("NRI: connected")))?;
    let pod = t.pod().shim(Shim::Stock).run()?;
    let app = fragile(&pod).run().context("a start while it adopts")?;
    Plugin(t).wait_until_adopted(CONTAINERS + 1)?;
    t.note(format!("it had adopted {CONTAINERS} containers after {:.0?}", began.elapsed()));
    wait_for_adoption(&app)?;
    let log = log()?;
    // Before that, a synchronization of so many that is merely slow gets such a line too.
    let (_, connected) = log.split_once("NRI: connected").context("the first connection")?;
    ensure!(
        !connected.contains("NRI: containers start unchecked"),
        "it lost its connection:\n{log}"
    );
    Ok(())
}
