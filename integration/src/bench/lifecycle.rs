//! A pod's life from its sandbox's start to its removal, and whose CPU that takes.

use anyhow::{Context, Result, ensure};

use super::memory::Resident;
use super::{SHIMS, Sizes, interleave, milliseconds, poll, table};
use crate::cri::{Connection, KeptPod};
use crate::trial::{Trial, in_parallel};

/// The kubelet's default limit.
const PODS_OF_A_FULL_NODE: usize = 110;
const SECOND_CPU: &str = "/sys/devices/system/cpu/cpu1/online";
/// The scheduler reports each stretch for which a thread has run.
const EVENT: &str = "/sys/kernel/tracing/events/sched/sched_stat_runtime";
const BY_NAME: &str = "hist:keys=comm:vals=runtime";
/// How the names of each party's threads start. The first match counts.
const PARTIES: [(&str, &[&str]); 3] = [
    ("the shim's processes", &["containerd-shim", "tokio"]),
    ("the runtime", &["runc", "crun"]),
    ("containerd and systemd", &["containerd", "systemd", "dbus"]),
];

pub fn measure(t: &Trial, sizes: &Sizes) -> Result<()> {
    let connection = t.cri.connect()?;
    let lives = timings(t, &connection, sizes)?;
    table::row("Pod lifecycle, ms", Some(0.6), &lives);

    // Two emulated CPUs take turns on the host, and each counts the other's turn as its own time.
    t.sh(format!("echo 0 >{SECOND_CPU}"))?;
    let mut used = PARTIES.map(|_| vec![Vec::new(); SHIMS.len()]);
    let lives = interleave(sizes.samples.div_ceil(2), &Vec::from_iter(0..SHIMS.len()), |&shim| {
        in_a_new_slice(t, |parent| {
            t.sh(format!("echo {BY_NAME} >{EVENT}/trigger"))?;
            let time = live(&connection, &SHIMS[shim].handler(sizes.runtime), parent)?;
            let traced = t.sh(format!("cat {EVENT}/hist; echo '!{BY_NAME}' >{EVENT}/trigger"))?;
            used.iter_mut().zip(by_party(&traced)?).for_each(|(all, its)| all[shim].push(its));
            Ok(time)
        })
    })?;
    t.sh(format!("echo 1 >{SECOND_CPU}"))?;
    table::row("The same on one CPU, and traced", None, &lives);
    for ((party, _), used) in PARTIES.iter().zip(&used) {
        table::row(&format!("Of that, the CPU of {party}"), None, used);
    }
    let rest = lives[0].iter().zip(&used[0][0]).map(|(time, ours)| time - ours).collect();
    table::row(
        "The floor: that lifecycle less all of cgward's CPU",
        None,
        &[rest, lives[1].clone()],
    );
    Ok(())
}

/// Adds pods to those that an earlier part has left.
pub fn measure_on_a_full_node(t: &Trial, sizes: &Sizes) -> Result<()> {
    poll::switch_off(t)?;
    let connection = t.cri.connect()?;
    let running: usize = t.sh("crictl --timeout 1m pods --quiet | wc -l")?.parse()?;
    in_parallel(2, running..PODS_OF_A_FULL_NODE, |_| Resident::run(t, &connection, SHIMS[1]))?;
    let pods = running.max(PODS_OF_A_FULL_NODE);
    let lives = timings(t, &connection, sizes)?;
    table::row(&format!("Pod lifecycle beside {pods} pods, ms"), Some(0.6), &lives);
    Ok(())
}

fn timings(t: &Trial, connection: &Connection, sizes: &Sizes) -> Result<Vec<Vec<f64>>> {
    let handlers = SHIMS.map(|shim| shim.handler(sizes.runtime));
    let time = |handler: &String| in_a_new_slice(t, |parent| live(connection, handler, parent));
    // The first round loads each program from the disk.
    interleave(1, &handlers, time)?;
    interleave(sizes.samples, &handlers, time)
}

fn live(connection: &Connection, handler: &str, parent: &str) -> Result<f64> {
    milliseconds(|| {
        let pod = KeptPod::run(connection, handler, parent)?;
        pod.run_container()?;
        pod.remove()
    })
}

/// The kubelet makes a slice for each pod, and stops it afterwards.
fn in_a_new_slice(t: &Trial, work: impl FnOnce(&str) -> Result<f64>) -> Result<f64> {
    let pod = t.pod().prepare()?;
    let time = work(&pod.parent)?;
    t.sh_with(r#"systemctl stop "$1""#, &[pod.slice().context("a pod without a slice")?])?;
    Ok(time)
}

/// The milliseconds of each of [`PARTIES`].
fn by_party(histogram: &str) -> Result<[f64; 3]> {
    let mut used = [0.0; 3];
    for row in histogram.lines().filter_map(|line| line.strip_prefix("{ comm: ")) {
        let is_of = |(_, starts): &(&str, &[&str])| starts.iter().any(|it| row.starts_with(it));
        if let Some(party) = PARTIES.iter().position(is_of) {
            used[party] += row.rsplit(' ').next().unwrap_or_default().parse::<f64>()? / 1e6;
        }
    }
    ensure!(used.iter().all(|&time| time > 0.0), "a party is missing from:\n{histogram}");
    Ok(used)
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_thread_counts_for_one_party() {
        let names = ["containerd-shim", "containerd", "runc:[2:INIT]", "sh", "systemd-journal"];
        let rows =
            names.map(|name| format!("{{ comm: {name:16} }} hitcount: 9  runtime: 2000000\n"));
        assert_eq!(super::by_party(&rows.concat()).unwrap(), [2.0, 2.0, 4.0]);
        assert!(super::by_party(&rows[0]).is_err());
    }
}
