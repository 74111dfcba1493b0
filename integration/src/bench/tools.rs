//! What the node tool and the agent take, on nodes of several sizes that the stock shim runs.

use anyhow::{Result, ensure};

use super::usage::timed;
use super::{SHIMS, Sizes, agent, interleave, poll, table};
use crate::cri::KeptPod;
use crate::plugin::{PATIENT, switch_nri_on};
use crate::trial::{MIB, Trial, in_parallel};

/// With its sandbox.
const CONTAINERS_IN_A_POD: usize = 4;
const SAMPLES: usize = 5;
/// The second for which `tree` and `why` wait between their two readings.
const WAIT_MS: f64 = 1000.0;
const STATS: &str = "crictl --timeout 5m stats -o json";
const DRIFT: &str = "cgward drift --output json";
/// As many pods as fit, each with one kill.
const FILL_HISTORY: &str = r#"mkdir -p /var/lib/cgward/history; cd /var/lib/cgward/history; now=$(date -u +%FT%TZ)
    for ((n = 0; n < 3500; n++)); do
        subject='"subject":{"namespace":"lab","pod":"gone-'$n'"}'
        printf '{"version":1,"pod":{"uid":"%s",%s,"told":{}}}\n{"version":1,"incident":{"noted":"%s","cause":%s}}\n' \
            "u$n" "$subject" "$now" '{"id":"oom-killed","status":"fail","message":"m","count":1,'"$subject}" >"lab_gone-${n}_u$n.jsonl"
    done"#;

pub fn measure(t: &Trial, sizes: &Sizes, size: usize) -> Result<()> {
    // The stock shim takes an instance for each container, and the kernel allows root only 128.
    t.sh("sysctl fs.inotify.max_user_instances=8192")?;
    poll::switch_off(t)?;
    let pods = in_parallel(2, 0..size / CONTAINERS_IN_A_POD, |_| {
        let (connection, slice) = (t.cri.connect()?, t.pod().memory(256 * MIB).prepare()?);
        let handler = SHIMS[1].handler(sizes.runtime);
        let uid = slice.config["metadata"]["uid"].as_str().unwrap_or_default();
        let pod = KeptPod::run_as(&connection, &handler, &slice.parent, uid)?;
        (1..CONTAINERS_IN_A_POD).try_for_each(|_| pod.run_container().map(drop))?;
        Ok((pod.id, slice.slice().unwrap_or_default().to_owned()))
    })?;
    // containerd's own polling would hide what the agent causes in it, so that is measured first.
    let unseen = (sizes.agent > 0).then(|| agent::Unseen::measure(t)).transpose()?;
    poll::switch_on(t)?;
    switch_nri_on(t, PATIENT)?;

    let why = format!("cgward why {}", pods[0].0);
    t.sh_with(r#"exec bash -c "$1""#, &[FILL_HISTORY])?;
    let commands = [DRIFT, STATS, "cgward tree", &why, "cgward why gone-7"];
    let mut times = interleave(SAMPLES, &commands, |command| Ok(timed(t, command)?.elapsed))?;
    times[2..4].iter_mut().flatten().for_each(|time| *time -= WAIT_MS);
    let name = format!("`drift` over {size} containers, and `crictl stats -o json`, ms");
    table::row(&name, Some(0.5), &times[..2]);
    table::row("`tree`, less its second of sampling", None, &times[2..3]);
    let name = format!(
        "`why` for one pod of {size} containers on a full history, less the same, and `crictl stats`, ms"
    );
    table::row(&name, Some(1.0), &[times[3].clone(), times[1].clone()]);
    table::row("`why` for a pod that is gone, which takes no sample", None, &times[4..]);

    let slices: Vec<&str> = pods.iter().map(|(_, slice)| slice.as_str()).collect();
    // A reload resets each container's swap limit, which is a failure only where there is swap.
    t.sh("swapon /swap; systemctl daemon-reload")?;
    slices.chunks(10).try_for_each(|slices| t.realize(slices))?;
    let report = t.cgward("drift")?;
    let lost = report.findings().iter().filter(|it| it["status"] == "fail").count();
    ensure!(lost == size - pods.len(), "the reload has hit {lost} containers");
    let times = interleave(SAMPLES, &commands[..2], |command| Ok(timed(t, command)?.elapsed))?;
    table::row(&format!("`drift` over {size} after a reload, and the same, ms"), Some(1.5), &times);
    unseen.map_or(Ok(()), |unseen| agent::measure(t, sizes.agent, size, lost, &unseen))
}
