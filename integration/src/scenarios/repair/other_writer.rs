//! Another process keeps overwriting a limit. cgward gives up, and does not claim to have won.

use std::thread;
use std::time::Duration;

use super::{limited, stopped_fix};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("repair/write-back-gives-up", write_back_gives_up).long_on(&["v2"]),
    Scenario::single("repair/unconfirmed-write", unconfirmed_write).long_on(&["v2"]),
];

const MOST_WRITE_BACKS: usize = 8;
/// The shim's pauses double and add up to about 7 s, so a further one would end within this time.
const LONGER_THAN_A_PAUSE: Duration = Duration::from_secs(10);

fn write_back_gives_up(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let app = limited(&pod).resources(json!({"unified": {"memory.oom.group": "1"}})).run()?;
    let rival = r#": >/tmp/write-backs
        echo 0 >"$1"
        while sleep 0.05; do
            read -r value <"$1"
            [ "$value" = 0 ] || { echo undone >>/tmp/write-backs; echo 0 >"$1"; }
        done >/dev/null 2>&1 &"#;
    t.sh_with(rival, &[&app.cgroup()?.path_of("memory.oom.group")])?;
    let write_backs = || anyhow::Ok(t.read("/tmp/write-backs")?.lines().count());
    let reports = || {
        let is_report =
            |event: &Value| event["id"] == "durability" && event["action"] == "reported";
        anyhow::Ok(app.events()?.into_iter().filter(is_report).count())
    };
    wait_until("the shim gives up", || Ok(write_backs()? > MOST_WRITE_BACKS || reports()? > 0))?;
    thread::sleep(LONGER_THAN_A_PAUSE);
    let count = write_backs()?;
    ensure!((1..=MOST_WRITE_BACKS).contains(&count), "the shim wrote back {count} times");
    ensure_eq("the events that report it", reports()?, 1)
}

/// Just after `fix` has written the limit, another process overwrites it and containerd stops. So
/// the limit is wrong, and a second look through containerd fails.
fn unconfirmed_write(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).driver(Driver::Cgroupfs).run()?;
    let app = limited(&pod).run()?;
    let cgroup = app.cgroup()?;
    let overwrite = || cgroup.write("memory.max", &(200 * MIB).to_string());
    overwrite()?;
    let ending = stopped_fix::run(&app, &cgroup.path_of("memory.max"), |_| {
        overwrite()?;
        t.sh("systemctl stop containerd").map(drop)
    })?;
    let report: Value = serde_json::from_str(&ending.output.stdout)?;
    let findings = report["findings"].as_array().context("no findings")?;
    let says_done = ending.output.code == 0 || findings.iter().any(|it| it["status"] == "pass");
    // It may notice and write again. What it may not do is report a limit that is not there.
    let limit = cgroup.memory()?;
    ensure!(
        !says_done || limit == 64 * MIB,
        "the limit is {limit}, but fix {}: {report}",
        ending.cause
    );
    Ok(())
}
