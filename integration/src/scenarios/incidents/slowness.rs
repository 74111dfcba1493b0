//! Why a container is slow, under the stock shim. Beside each stands one that only looks like it.

use std::thread::sleep;
use std::time::Duration;

use super::SPIN;
use super::answer::{Agent, alarms, ensure_causes, note_text};
use super::workload::{Site, Wish, Workload};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("why/thrashing", thrashing).long_on(&["v2", "v1", "v2-247"]),
    Scenario::single("why/swapping", swapping).long_on(&["v2"]),
    Scenario::single("why/bursts", bursts).long_on(&["v2", "v1"]),
    Scenario::single("why/starved", starved).long_on(&["v2"]),
    Scenario::single("why/io-and-files", io_and_files).long_on(&["v2", "v1"]),
];

/// The agent samples a container at most every fifth scan.
const OFTEN: &str = "--interval 1";

/// It has had time to fill its limit, or for the kernel's averages to rise.
fn settle() {
    sleep(Duration::from_secs(4));
}

fn thrashing(t: &Trial) -> Result<()> {
    let site = Site::under(t, Shim::Stock)?;
    let wish = |name, mebibytes| Wish { name, mebibytes: Some(mebibytes), ..Wish::default() };
    let [tight, roomy, streaming] =
        site.start([wish("tight", 24), wish("roomy", 96), wish("streaming", 24)])?;
    let reread = "while :; do cat /tmp/file >/dev/null; done";
    for app in [&tight, &roomy] {
        // The node's dd, since an old busybox cannot write past the page cache.
        t.sh(format!("dd if=/dev/zero of={} bs=1M count=48 oflag=direct", app.file("file")))?;
    }
    let agent = Agent::start(t, OFTEN)?;
    for (app, line) in
        [(&roomy, reread), (&streaming, "truncate -s 100G /tmp/file; cat /tmp/file >/dev/null")]
    {
        app.run(line)?;
        settle();
        ensure_causes(t, &app.name, [])?;
        app.signal("STOP")?;
    }
    tight.run(reread)?;
    settle();
    let [cause] =
        ensure_causes(t, "tight", [("memory-thrashing", &tight.own.path, &["limit of 24Mi"])])?;
    ensure!(
        cause["lost_percent"].is_u64() == t.node.cgroup_v2
            && cause["field"] == "resources.limits.memory",
        "{cause}"
    );
    if !t.node.cgroup_v2 {
        let text = note_text(t, "why tight")?;
        ensure!(text.contains("cannot be known: cgroup v1"), "{text}");
        return Ok(());
    }
    agent.wait_until_kept("tight memory-thrashing")?;
    note_text(t, "why tight")?;
    ensure_eq("the history", agent.kept()?, vec!["tight memory-thrashing".to_owned()])
}

fn swapping(t: &Trial) -> Result<()> {
    t.sh("swapon /swap")?;
    let site = Site::under(t, Shim::Stock)?;
    let with = r#"{"linux": {"resources": {"memory_swap_limit_in_bytes": 134217728}}}"#;
    let [hot, cold] = site.start(["hot", "cold"].map(|name| Wish {
        name,
        mebibytes: Some(16),
        with,
        ..Wish::default()
    }))?;
    cold.run("dd if=/dev/urandom bs=24M count=1 iflag=fullblock | sleep 1000")?;
    wait_until("pages lie in swap", || {
        Ok(cold.own.read("memory.swap.current")?.parse::<i64>()? > 6 * MIB)
    })?;
    settle();
    ensure_causes(t, "cold", [])?;
    hot.run("dd if=/dev/urandom of=/dev/null bs=24M iflag=fullblock")?;
    settle();
    ensure_causes(t, "hot", [("swapping", &hot.own.path, &["in swap", "limit of 16Mi"])]).map(drop)
}

fn bursts(t: &Trial) -> Result<()> {
    let site = Site::under(t, Shim::Stock)?;
    let [bursty] =
        site.start([Wish { name: "bursty", millicores: Some(200), ..Wish::default() }])?;
    // Under emulation, runc alone can use more CPU than any real start does.
    let pod = t.pod().shim(Shim::Stock).runtime(Runtime::Crun).run()?;
    let briefly = format!("timeout 1 sh -c '{SPIN}'; exec sleep 1000");
    let starting = pod.container().cpu(20_000, 100_000).sh(&briefly).run()?;
    bursty.complete(&format!("timeout 8 sh -c '{SPIN}'"))?;
    sleep(Duration::from_secs(2));
    ensure!(
        !starting.cgroup()?.read("cpu.stat")?.contains("nr_throttled 0"),
        "the start was not throttled"
    );
    ensure_causes(t, &pod.name, [])?;
    ensure_causes(
        t,
        "bursty",
        [("cpu-throttled", &bursty.own.path, &["200m", "not held back now"])],
    )
    .map(drop)
}

fn starved(t: &Trial) -> Result<()> {
    let site = Site::under(t, Shim::Stock)?;
    let with = r#"{"linux": {"resources": {"cpuset_cpus": "1"}}}"#;
    let [weak, strong] =
        site.start(["weak", "strong"].map(|name| Wish { name, with, ..Wish::default() }))?;
    strong.run(&format!("sh -c '{SPIN}' &"))?;
    settle();
    // It is pinned and busy, and has its CPU.
    ensure_causes(t, "strong", [])?;

    weak.pod.write("cpu.weight", "1")?;
    weak.run(SPIN)?;
    settle();
    let [cause] = ensure_causes(
        t,
        "weak",
        [("cpu-starved", &weak.pod.path, &["went to default/strong/app"])],
    )?;
    ensure_eq(
        "the weight",
        (&cause["value"], &cause["field"]),
        (&json!("1"), &json!("resources.requests.cpu")),
    )?;
    ensure_causes(t, "strong", [])?;
    let agent = Agent::start(t, OFTEN)?;
    agent.wait_until_kept("weak cpu-starved")?;
    t.sh(format!("systemctl stop cgward-agent; kill -STOP {}", weak.pid))?;
    ensure_eq("the history", agent.kept()?, vec!["weak cpu-starved".to_owned()])?;

    strong.run(SPIN)?;
    settle();
    ensure_causes(t, "strong", [("cpu-starved", &strong.own.path, &["cpuset, 1,"])]).map(drop)
}

fn io_and_files(t: &Trial) -> Result<()> {
    let site = Site::under(t, Shim::Stock)?;
    let with = r#"{"devices": [{"container_path": "/dev/vdb", "host_path": "/dev/vdb", "permissions": "rw"}]}"#;
    let [held, light, full] =
        site.start(["held", "light", "full"].map(|name| Wish { name, with, ..Wish::default() }))?;
    let device = t.read("/sys/block/vdb/dev")?;
    // cgroup v1 does not pass the limit down.
    let limited = |app: &'_ Workload<'_>| {
        if t.node.cgroup_v2 { app.pod.path.clone() } else { app.own.path.clone() }
    };
    for app in [&held, &light] {
        let cgroup = Cgroup::at(t, &limited(app));
        match t.node.cgroup_v2 {
            true => cgroup.write("io.max", &format!("{device} wbps=262144"))?,
            false => {
                cgroup.write("blkio.throttle.write_bps_device", &format!("{device} 262144"))?
            }
        }
    }
    let write = "dd if=/dev/zero of=/dev/vdb bs=16k oflag=direct";
    held.run(&format!("while :; do {write}; done"))?;
    light.run(&format!("ulimit -Sn 64; while sleep 1; do {write} count=1; done"))?;
    let open = (3..32).map(|number| format!("{number}</dev/null")).collect::<Vec<_>>().join(" ");
    full.run(&format!("sleep 1000 {open} &"))?;
    settle();
    ensure_eq("with files to spare", alarms(t, "full")?, vec![])?;
    t.sh(format!("prlimit --nofile=32: --pid $(pgrep -P {} -x sleep)", full.pid))?;

    ensure_causes(t, "held", [("io-throttled", &limited(&held), &["256KiB", &device])])?;
    ensure_causes(t, "light", [])?;
    ensure_causes(t, "full", [("files-exhausted", &full.own.path, &["sleep", "limit is 32"])])?;
    Agent::start(t, OFTEN)?.wait_until_kept("full files-exhausted")
}
