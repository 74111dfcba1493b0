//! What the node tool still says when a shim, containerd or systemd does not answer, and what it asks
//! of them when they do.

use crate::prelude::*;
use crate::trial::Report;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("inventory/stopped-shim", stopped_shim).on(&["containerd-2"]).long_on(&["v2"]),
    Scenario::single("inventory/stopped-containerd", stopped_containerd).long_on(&["containerd-2"]),
    Scenario::single("inventory/no-bus", no_bus).long_on(&["containerd-2"]),
    Scenario::single("inventory/no-host-pid", no_host_pid).long_on(&["containerd-2"]),
    Scenario::single("inventory/files-only", files_only).long_on(&["containerd-2", "v2", "v1"]),
    Scenario::single("inventory/stale-bundle", stale_bundle).long_on(&["containerd-2"]),
    Scenario::single("inventory/outside-cri", outside_cri).long_on(&["containerd-2"]),
];

const LIMIT: i64 = 64 * MIB;

fn stock_pod(t: &Trial) -> Result<Pod<'_>> {
    t.pod().shim(Shim::Stock).memory(256 * MIB).run()
}

fn with_lost_limit<'p>(pod: &'p Pod<'p>) -> Result<Container<'p>> {
    let app = pod.container().name("app").memory(LIMIT).run()?;
    app.cgroup()?.write("memory.max", "max")?;
    Ok(app)
}

/// The id of each finding that fails or is unknown, with the name of its container.
fn alarms(report: &Report) -> Vec<String> {
    let all = report.findings().iter();
    let alarms = all.filter(|it| it["status"] == "fail" || it["status"] == "unknown");
    let brief = |it: &Value| {
        let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
        [&it["status"], &it["id"], &it["subject"]["container"]].map(text).join(" ")
    };
    let mut alarms: Vec<_> = alarms.map(brief).collect();
    alarms.sort();
    alarms
}

fn ensure_alarms(report: &Report, expected: &[&str]) -> Result<()> {
    ensure!(alarms(report) == expected, "expected {expected:?} in {:#}", report.json);
    Ok(())
}

fn ensure_why_names_the_limit(t: &Trial, pod: &Pod<'_>) -> Result<()> {
    let why = t.try_sh(format!("cgward why {}", pod.name))?;
    let names_it = |line: &str| line.contains("/app: ") && line.contains("of 256Mi (the pod's)");
    ensure!(why.stdout.lines().any(names_it), "why: {why:?}");
    Ok(())
}

fn stopped_shim(t: &Trial) -> Result<()> {
    let pod = stock_pod(t)?;
    let app = with_lost_limit(&pod)?;
    t.sh(format!("kill -STOP {}", pod.shim_pid()?))?;
    let cgroup = Cgroup::at(t, &format!("{}/{}", pod.cgroup().path, app.scope()));
    ensure_alarms(&t.cgward("drift")?, &["fail limit-lost app"])?;
    ensure_why_names_the_limit(t, &pod)?;
    ensure_eq("tree's exit code", t.cgward("tree")?.code, 0)?;
    t.cgward(&format!("fix --container {}", pod.name))?;
    ensure_eq("the limit after `fix`", cgroup.memory()?, LIMIT)
}

fn stopped_containerd(t: &Trial) -> Result<()> {
    let pod = stock_pod(t)?;
    let cgroup = with_lost_limit(&pod)?.cgroup()?;
    // crun keeps no record of a resize, so only containerd could tell of one.
    let unrecorded = t.pod().shim(Shim::Stock).runtime(Runtime::Crun).run()?;
    unrecorded.container().name("unrecorded").memory(LIMIT).run()?;
    let expected = [
        "fail limit-lost app",
        "unknown drift-unknown -",
        "unknown drift-unknown sandbox",
        "unknown drift-unknown unrecorded",
    ];
    for stop in [
        "kill -STOP $(pidof containerd)",
        "kill -CONT $(pidof containerd); systemctl stop containerd",
    ] {
        t.sh(stop)?;
        ensure_alarms(&t.cgward("drift")?, &expected)?;
        ensure_why_names_the_limit(t, &pod)?;
    }
    let fix = t.cgward(&format!("fix --container {}", pod.name))?;
    ensure!(fix.code != 0, "`fix` says: {}", fix.json);
    ensure_eq("the limit without containerd's word", cgroup.read("memory.max")?.as_str(), "max")
}

fn no_bus(t: &Trial) -> Result<()> {
    let pod = stock_pod(t)?;
    with_lost_limit(&pod)?;
    pod.container().name("healthy").memory(LIMIT).run()?;
    t.sh("systemctl stop dbus.socket dbus.service")?;
    ensure_alarms(&t.cgward("drift")?, &["fail limit-lost app"])?;
    t.sh("mv /run/systemd/private /run/systemd/moved")?;
    let expected = ["fail limit-lost app", "unknown drift-unknown -", "unknown drift-unknown app"];
    ensure_alarms(&t.cgward("drift")?, &expected)?;
    ensure_why_names_the_limit(t, &pod)
}

fn no_host_pid(t: &Trial) -> Result<()> {
    let pod = stock_pod(t)?;
    with_lost_limit(&pod)?;
    let apart = |arguments| t.report_of("unshare --pid --fork --mount-proc cgward", arguments);
    for (arguments, id) in [("drift", "drift-unknown"), ("tree", "usage-unknown")] {
        let report = apart(arguments)?;
        let expected = ["app", "sandbox"].map(|name| format!("unknown {id} {name}"));
        ensure_alarms(&report, &expected.each_ref().map(String::as_str))?;
        ensure!(report.code == 2 && report.json.to_string().contains("hostPID"), "{report:?}");
    }
    ensure_eq("the agent's exit code", apart("agent --once")?.code != 0, true)
}

/// Under both shims, and on a pod that has been resized.
fn files_only(t: &Trial) -> Result<()> {
    let pods = [stock_pod(t)?, t.pod().shim(Shim::Cgward).run()?];
    let mut ids = Vec::from_iter(pods.iter().map(|pod| pod.id.clone()));
    for pod in &pods {
        for is_resized in [false, true] {
            let app = pod.container().memory(LIMIT).cpu(41_700, 100_000).run()?;
            if is_resized {
                let limit = 2 * LIMIT;
                app.update(
                    json!({"memory_limit_in_bytes": limit, "memory_swap_limit_in_bytes": limit}),
                )?;
            }
            ids.push(app.id);
        }
    }
    let calls = |what: &str| {
        t.sh("strace -f -s 4096 -o /tmp/calls -e trace=write,writev,sendto,sendmsg cgward drift >/dev/null || true")?;
        let calls = t.sh("grep -v 'write(1,' /tmp/calls")?;
        ensure!(calls.contains("DefaultTasksMax"), "strace saw no call: {calls}");
        let asked: Vec<_> = ids.iter().filter(|id| calls.contains(&id[1..])).collect();
        ensure!(asked.is_empty(), "{what}, it asked about {asked:?}");
        Ok(())
    };
    ensure_alarms(&t.cgward("drift")?, &[])?;
    calls("on a healthy node")?;
    if t.node.cgroup_v2 {
        t.sh("swapon /swap")?;
        pods[0].shake()?;
        ensure!(!alarms(&t.cgward("drift")?).is_empty(), "the reload has reset no swap limit");
        calls("after a reload")?;
    }
    Ok(())
}

/// The bundle still has the first limit, and so does the cgroup again.
fn stale_bundle(t: &Trial) -> Result<()> {
    for runtime in [Runtime::Runc, Runtime::Crun] {
        let pod = t.pod().shim(Shim::Stock).runtime(runtime).run()?;
        let app = pod.container().name("app").memory(LIMIT).run()?;
        let limit = 2 * LIMIT;
        app.update(json!({"memory_limit_in_bytes": limit, "memory_swap_limit_in_bytes": limit}))?;
        ensure_alarms(&t.cgward("drift")?, &[])?;
        app.cgroup()?.write("memory.max", &LIMIT.to_string())?;
        let report = t.cgward("drift")?;
        let lost = report
            .findings()
            .iter()
            .find(|it| it["resource"] == "memory.max" && it["id"] == "limit-lost");
        let lost = lost.with_context(|| format!("under {runtime}: {}", report.json))?;
        ensure_eq("what is asked", &lost["asked"], &json!(limit.to_string()))?;
        pod.remove()?;
    }
    Ok(())
}

/// Without CRI, only files and shims say which of the bundles run.
fn outside_cri(t: &Trial) -> Result<()> {
    t.sh(format!(
        "ctr() {{ command ctr --namespace k8s.io \"$@\"; }}
        for id in running ended reused; do ctr run -d --null-io --memory-limit {LIMIT} {IMAGE} $id sleep 1d; done
        for id in ended reused; do ctr task kill --signal KILL $id; done
        until [ $(ctr task list | grep -c STOPPED) = 2 ]; do sleep 0.2; done
        printf 1 >/run/containerd/io.containerd.runtime.v2.task/k8s.io/reused/init.pid
        echo max >/sys/fs/cgroup/k8s.io/running/memory.max"
    ))?;
    let report = t.cgward("drift")?;
    ensure_alarms(&report, &["fail limit-lost running"])?;
    ensure_eq("the containers", &report.json["containers"], &json!(1))?;
    let handler = &report.findings()[0]["subject"]["handler"];
    ensure_eq("its handler", handler, &json!("io.containerd.runc.v2"))
}
