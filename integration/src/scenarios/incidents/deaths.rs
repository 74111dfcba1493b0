//! Why a container died, under the stock shim and with no agent.

use std::thread::sleep;
use std::time::Duration;

use super::HOG;
use super::answer::{ensure_causes, note_text};
use super::workload::{Site, Wish};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("why/what-filled", what_filled)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1", "v2-247"]),
    Scenario::single("why/exits", exits).long_on(&["containerd-2", "containerd-2.4", "v2", "v1"]),
    Scenario::single("why/runtime-killed", runtime_killed).long_on(&["v2", "v1"]),
    Scenario::single("why/bystander", bystander).long_on(&["v2", "v1"]),
];

const WHOLE: &str = r#"{"linux": {"resources": {"unified": {"memory.oom.group": "1"}}}}"#;

fn small(name: &str) -> Wish<'_> {
    Wish { name, mebibytes: Some(24), ..Wish::default() }
}

fn what_filled(t: &Trial) -> Result<()> {
    let site = Site::under(t, Shim::Stock)?;
    let [heap, tmpfs, cache] = site.start(["heap", "tmpfs", "cache"].map(small))?;
    heap.complete(HOG)?;
    let [kill] =
        ensure_causes(t, "heap", [("oom-killed", &heap.own.path, &["of heap", "child process"])])?;
    ensure!(
        !kill.to_string().contains("tmpfs") && kill["field"] == "resources.limits.memory",
        "{kill}"
    );
    tmpfs.run("exec dd if=/dev/zero of=/dev/shm/file bs=64k count=640")?;
    tmpfs.wait_for_exit()?;
    ensure_causes(t, "tmpfs", [("oom-killed", &tmpfs.own.path, &["of tmpfs", "ended with it"])])?;
    // Clean cache fills its limit, and harms nothing.
    ensure_eq(
        "reading",
        cache.complete("truncate -s 64M /tmp/file; cat /tmp/file >/dev/null")?.as_str(),
        "0",
    )?;
    ensure!(cache.own.memory_used()? > 20 * MIB, "the cache has not filled the limit");
    ensure_causes(t, "cache", [])?;
    if !t.node.cgroup_v2 {
        return Ok(());
    }
    let [group] = site.start([Wish { with: WHOLE, ..small("group") }])?;
    group.run(&format!("sleep 1000 & sleep 1000 & {HOG}"))?;
    group.wait_for_exit()?;
    let words = &["all of the container's processes", "singleProcessOOMKill"];
    let [kill] = ensure_causes(t, "group", [("oom-killed", &group.own.path, words)])?;
    ensure!(group.pod.oom_kills()? > 1, "the kernel counts only one process");
    let tree = t.cgward("tree --pod group")?.json;
    let pod = tree["cgroups"].as_array().context("cgroups")?.iter().find(|it| it["level"] == "pod");
    ensure_eq(
        "the counts of why and tree",
        (&kill["count"], pod.map(|it| &it["usage"]["oom_kills"])),
        (&json!(1), Some(&json!(1))),
    )?;
    let listed = note_text(t, "why")?;
    let names: Vec<_> = listed
        .lines()
        .filter_map(|line| line.strip_prefix("default/")?.split('/').next())
        .collect();
    ensure_eq("the node's list", names, vec!["group", "tmpfs", "heap"])
}

fn exits(t: &Trial) -> Result<()> {
    let site = Site::under(t, Shim::Stock)?;
    let [outlived, stubborn, hunted, shot, failed, done] =
        site.start(["outlived", "stubborn", "hunted", "shot", "failed", "done"].map(small))?;
    outlived.complete(HOG)?;
    outlived.run("trap 'exit 143' TERM; sleep 1000 & wait")?;

    t.cri.crictl(&["stop", "--timeout", "2", &stubborn.id])?;
    let [exit] = ensure_causes(
        t,
        "stubborn",
        [("exited", &stubborn.own.path, &["137", "grace period of 2 s"])],
    )?;
    ensure_eq("the exit code", &exit["exit_code"], &json!(137))?;

    // As Talos does it.
    let line = format!(
        r#"<12>[talos] Sending SIGKILL to cgroup {{"cgroup": "/sys/fs/cgroup{}"}}"#,
        hunted.pod.path
    );
    t.sh_with(r#"echo "$1" >/dev/kmsg"#, &[&line])?;
    match t.node.cgroup_v2 {
        true => hunted.own.write("cgroup.kill", "1")?,
        false => t.sh(format!("kill -KILL {}", hunted.pid)).map(drop)?,
    }
    t.sh(format!("kill -KILL {}", shot.pid))?;
    failed.run("exit 3")?;
    done.run("exit 0")?;
    [&hunted, &shot, &failed, &done].iter().try_for_each(|app| app.wait_for_exit())?;
    ensure_causes(t, "hunted", [("exited", &hunted.own.path, &["137", "Talos"])])?;
    let by_itself = ["exited with 3", "nothing on the node is seen to have stopped it"];
    ensure_causes(t, "failed", [("exited", &failed.own.path, &by_itself)])?;
    ensure_causes(t, "shot", [("exited", &shot.own.path, &["137", "containerd logged no stop"])])?;
    ensure_causes(t, "done", [])?;

    // An exit within seconds of a kill may follow from it.
    sleep(Duration::from_secs(7));
    t.cri.crictl(&["stop", "--timeout", "30", &outlived.id])?;
    let expected =
        || [("oom-killed", "", &["ran on"][..]), ("exited", &outlived.own.path, &["143"])];
    let [kill, exit] = ensure_causes(t, "outlived", expected())?;
    ensure!(
        kill["time"].is_string() && kill["time"].as_str() < exit["time"].as_str(),
        "{kill} {exit}"
    );
    t.sh("dmesg --clear")?;
    let [kill, _] = ensure_causes(t, "outlived", expected())?;
    ensure_eq("the kill's date without the log", &kill["time"], &Value::Null)
}

fn runtime_killed(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let app = pod.container().memory(128 << 10).create()?;
    ensure!(app.start().is_err(), "it has started in 128 KiB");
    let own = format!("{}/{}", pod.parent, app.scope());
    // cgroup v1 refuses a limit below what is in use, and kills nothing.
    let id = if t.node.cgroup_v2 { "oom-killed" } else { "exited" };
    ensure_causes(t, &pod.name, [(id, &own, &["the runtime", "128Ki", "too small"])]).map(drop)
}

/// The pod that is killed is not the one that has the memory.
fn bystander(t: &Trial) -> Result<()> {
    let site = Site::under(t, Shim::Stock)?;
    let wish = |name, with| Wish { name, with, ..Wish::default() };
    let [victim, hog] = site.start([
        wish("victim", r#"{"linux": {"resources": {"oom_score_adj": 1000}}}"#),
        wish("hog", r#"{"linux": {"resources": {"oom_score_adj": -500}}}"#),
    ])?;
    // Reserving most of the memory takes no time, unlike filling it.
    t.sh("sync; echo 3 >/proc/sys/vm/drop_caches
        echo $((($(awk '/MemAvailable/ { print $2 }' /proc/meminfo) - 250000) / 2048)) >/proc/sys/vm/nr_hugepages")?;
    let holder = "dd if=/dev/zero bs=20M count=1 | sleep 1000 &";
    victim.run("dd if=/dev/zero bs=60M count=1 | sleep 1000 &")?;
    wait_until("the victim has its memory", || Ok(victim.own.memory_used()? > 60 * MIB))?;
    wait_until("the victim is killed", || {
        let before = hog.own.memory_used()?;
        hog.run(holder)?;
        let is_killed = || anyhow::Ok(victim.own.oom_kills().map_or(true, |kills| kills > 0));
        wait_until("it has grown", || {
            Ok(is_killed()? || hog.own.memory_used()? > before + 15 * MIB)
        })?;
        is_killed()
    })?;
    t.sh("echo 0 >/proc/sys/vm/nr_hugepages")?;
    let words = &["the node ran out of memory", "held by default/hog"];
    let [kill] = ensure_causes(t, "victim", [("oom-killed", &victim.own.path, words)])?;
    ensure_eq("the level", &kill["level"], &json!("node"))
}
