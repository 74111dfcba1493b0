//! What the plain agent keeps, under the stock shim.

use std::time::Duration;

use super::HOG;
use super::answer::{Agent, ensure_causes, note_text};
use super::workload::{Site, Wish};
use crate::prelude::*;
use crate::trial::wait_for;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("history/reboot", reboot).long_on(&["v2", "v1"]),
    Scenario::single("history/storm", storm).long_on(&["containerd-2", "v1"]),
    Scenario::single("history/thousand-kills", thousand_kills).long_on(&["v2"]),
    Scenario::single("history/bad-disk", bad_disk).long_on(&["v2"]),
];

const KILLS: &str = r#"cgward_oom_kills_total{level="container"}"#;
const INCIDENTS: &str = r#"cgward_incidents_total{cause="oom-killed",level="container"}"#;
/// For a limit of 20 MiB, which is reached soon and still lets runc start.
const SMALL_HOG: &str = "dd if=/dev/zero of=/dev/null bs=24M count=1";

fn reboot(t: &Trial) -> Result<()> {
    const SECRET: &str = "hunter2-of-the-lab";
    let agent = Agent::start(t, "--interval 5")?;
    let pod = |name| t.pod().shim(Shim::Stock).with(json!({"metadata": {"name": name}})).run();
    let (killed, quiet) = (pod("killed")?, pod("quiet")?);
    let secrets = json!({"envs": [{"key": "TOKEN", "value": SECRET}]});
    let script = format!("sleep 3; exec {HOG} # {SECRET}");
    let app = killed.container().name("app").memory(24 * MIB).sh(&script).with(secrets).run()?;
    quiet.container().sh("trap 'exit 143' TERM; sleep 1000 & wait").run()?.stop(30)?;
    quiet.remove()?;
    app.wait()?;
    agent.wait_for(KILLS, 1)?;
    let own = format!("{}/{}", killed.parent, app.scope());
    let ensure_explained = || {
        let [kill] = ensure_causes(
            t,
            "lab/killed",
            [("oom-killed", &own, &["dd (pid", "24Mi", "of heap"])],
        )?;
        ensure!(kill["count"] == 1 && kill["time"].is_string(), "{kill}");
        Ok(())
    };
    ensure_explained()?;
    // A new agent finds the same evidence, and must not take it for another kill.
    ensure_eq("the kills after a restart", Agent::start(t, "")?.metric(KILLS)?, Some(0))?;
    killed.remove()?;
    t.sh(format!("rm -rf /var/log/pods/*; systemctl stop {}", killed.slice().unwrap_or_default()))?;
    ensure_explained()?;
    let lines = agent.log()?;
    let said = |words: &str| lines.lines().filter(|line| line.contains(words)).count();
    ensure!(said("oom-killed") == 1 && said("quiet") == 0, "the agent's log:\n{lines}");
    let modes = t.sh("cd /var/lib/cgward/history; stat -c '%a %U' . * | sort -u")?;
    ensure_eq("the modes", modes.as_str(), "600 root\n700 root")?;
    ensure_eq(
        "grep for the secret",
        t.try_sh(format!("grep -r {SECRET} /var/lib/cgward"))?.code,
        1,
    )?;

    t.reboot()?;
    ensure_explained()?;
    note_text(t, "why killed")?;
    ensure_eq("by its id", t.cgward(&format!("why {:.12}", app.id))?.code, 1)?;
    ensure_causes(t, "killed --since 1s", [("usage-unknown", "", &["removed"])])?;
    let unknown = t.try_sh("cgward why kiled")?;
    ensure!(unknown.code == 64 && unknown.stderr.contains("lab/killed"), "{unknown:?}");
    ensure!(t.cgward("why quiet")?.code != 0, "a pod that is gone counts as healthy");
    Ok(())
}

/// The count of `why`, and that of the container's row in `tree`.
fn counts(t: &Trial, pod: &str) -> Result<(u64, u64)> {
    let [kill] = ensure_causes(t, pod, [("oom-killed", "", &[])])?;
    let row = t.sh(format!("cgward tree --pod {pod} | awk '/default/ {{ print $9 }}'"))?;
    Ok((kill["count"].as_u64().unwrap_or(0), row.parse()?))
}

/// The kernel reports only ten kills in five seconds.
fn storm(t: &Trial) -> Result<()> {
    let site = Site::under(t, Shim::Stock)?;
    let apps = site.start(["a", "b", "c", "d", "e"].map(|name| Wish {
        name,
        mebibytes: Some(20),
        ..Wish::default()
    }))?;
    // Under cgroup v1, only a scan notices that a child was killed.
    let agent = Agent::start(t, if t.node.cgroup_v2 { "--interval 3600" } else { "--interval 2" })?;
    let kills = [10, 10, 10, 1, 1];
    in_parallel(5, apps.iter().zip(kills), |(app, kills)| {
        app.complete(&format!(
            "[ {kills} = 10 ] || sleep 1; for i in $(seq {kills}); do {SMALL_HOG}; done"
        ))
    })?;
    let reported: u64 = t.sh("dmesg | grep -c oom-kill:")?.parse()?;
    t.note(format!("the kernel has reported {reported} of 32 kills"));
    ensure!(reported < 32, "the log was not rate-limited");
    agent.wait_for(KILLS, 32)?;
    for arguments in ["", " --history-dir /none"] {
        for (app, kills) in apps.iter().zip(kills) {
            let [kill] = ensure_causes(
                t,
                &(app.name.clone() + arguments),
                [("oom-killed", &app.own.path, &[])],
            )?;
            ensure_eq(&app.name, &kill["count"], &json!(kills))?;
        }
    }
    ensure_eq("why and tree", [counts(t, "a")?, counts(t, "e")?], [(10, 10), (1, 1)])?;
    ensure_eq("the metrics", [agent.metric(KILLS)?, agent.metric(INCIDENTS)?], [Some(32); 2])
}

fn thousand_kills(t: &Trial) -> Result<()> {
    let site = Site::under(t, Shim::Stock)?;
    let [app] = site.start([Wish { name: "app", mebibytes: Some(20), ..Wish::default() }])?;
    Agent::start(t, "")?;
    app.run(&format!("i=0; while [ $((i += 1)) -le 1000 ]; do {SMALL_HOG}; done 2>/dev/null"))?;
    let wait_for_kills = |kills| {
        wait_for(Duration::from_secs(600), "they are killed", || Ok(app.own.oom_kills()? >= kills))
    };
    wait_for_kills(400)?;
    t.sh("systemctl kill --signal KILL cgward-agent")?;
    let agent = Agent::start(t, "")?;
    wait_for_kills(1000)?;
    ensure_eq("why and tree", counts(t, "app")?, (1000, 1000))?;
    wait_until("the history has them all", || {
        Ok(t.sh("cat /var/lib/cgward/history/*.jsonl")?.contains(r#""count":1000,"#))
    })?;
    t.cri.crictl(&["rmp", "--force", "--all"])?;
    t.sh("dmesg --clear")?;
    let [kill] = ensure_causes(t, "app", [("oom-killed", &app.own.path, &["1000 times"])])?;
    let size = t.sh("cat /var/lib/cgward/history/*.jsonl | wc -lc")?;
    t.note(format!(
        "lines and bytes in the history: {size}; lines in the log: {}",
        agent.log()?.lines().count()
    ));
    ensure_eq("the count", &kill["count"], &json!(1000))
}

fn bad_disk(t: &Trial) -> Result<()> {
    const TROUBLE: &str = r#"cgward_findings{id="history",status="warn"}"#;
    t.sh("mkdir -p /var/lib/cgward; mount -t tmpfs -o size=256k none /var/lib/cgward")?;
    let site = Site::under(t, Shim::Stock)?;
    let [app] = site.start([Wish { name: "app", mebibytes: Some(20), ..Wish::default() }])?;
    let agent = Agent::start(t, "--interval 1")?;
    let stored = || t.sh("cat /var/lib/cgward/history/*.jsonl");
    let kill = |count: u64| {
        app.complete(SMALL_HOG)?;
        agent.wait_for(KILLS, count)
    };
    kill(1)?;
    let faults = [
        ("dd if=/dev/zero of=/var/lib/cgward/filler || true", "rm /var/lib/cgward/filler"),
        // A file that is open for writing, as the lock is, keeps an ordinary remount from working.
        ("mount --bind -o ro /var/lib/cgward /var/lib/cgward", "umount /var/lib/cgward"),
    ];
    for (count, (fault, remedy)) in (2..).zip(faults) {
        let before = stored()?;
        t.sh(fault)?;
        kill(count)?;
        agent.wait_for(TROUBLE, 1)?;
        ensure_eq(fault, stored()?, before)?;
        ensure_eq("why meanwhile", counts(t, "app")?.0, count)?;
        t.sh(remedy)?;
        wait_until("it is written after all", || {
            Ok(stored()?.contains(&format!(r#""count":{count},"#)))
        })?;
    }
    ensure_eq(
        "restarts",
        t.sh("systemctl show --value --property NRestarts cgward-agent")?.as_str(),
        "0",
    )?;

    t.sh(r#"systemctl stop cgward-agent; printf '{"version":1,"inci' | tee -a /var/lib/cgward/history/*.jsonl"#)?;
    ensure_causes(
        t,
        "app",
        [("oom-killed", &app.own.path, &["3 times"]), ("history", "", &["torn"])],
    )?;
    let agent = Agent::start(t, "--interval 1")?;
    app.complete(SMALL_HOG)?;
    agent.wait_for(KILLS, 1)?;
    ensure_eq("after a torn line", counts(t, "app")?.0, 4)
}
