//! `cgward drift` and `cgward fix`, on containers of the stock shim.

use std::collections::BTreeMap;

use super::every_resource::{EveryResource, RUNTIMES};
use super::snapshot::{self, Changes};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("drift/prediction", prediction).on(&["v2"]).long_on(&[
        "v1",
        "v2-252",
        "containerd-2.4",
        "v2-247",
        "forky",
    ]),
    Scenario::single("drift/after-fix", after_fix).long_on(&[
        "v2",
        "v1",
        "v2-252",
        "containerd-2.4",
    ]),
    Scenario::single("drift/healthy-node", healthy_node).long_on(&["v2", "containerd-2"]),
    Scenario::single("drift/managers-default", managers_default).long_on(&["forky"]),
    Scenario::single("drift/placement", placement).long_on(&["v2", "v1"]),
];

/// By container id.
type AllChanges = BTreeMap<String, Changes>;

fn stock_pods(t: &Trial) -> Result<Vec<Pod<'_>>> {
    let runtimes = RUNTIMES.into_iter().filter(|&runtime| t.can_run(runtime));
    let runtimes = runtimes.take(t.scale(1, RUNTIMES.len()));
    in_parallel(2, runtimes, |runtime| t.pod().shim(Shim::Stock).runtime(runtime).run())
}

fn assorted<'p>(every: &EveryResource, pods: &'p [Pod]) -> Result<Vec<Container<'p>>> {
    let builders = pods.iter().flat_map(|pod| {
        let period_only = pod.container().cpu(0, 5000);
        [Some(every.container(pod)), every.idle_container(pod), Some(period_only)]
    });
    in_parallel(2, builders.flatten(), |builder| builder.run())
}

/// Debian 12's crun never writes a burst. It keeps no record of updates either, so `drift` cannot tell
/// that from a resize to 0.
fn is_ignored_burst(t: &Trial, finding: &Value) -> bool {
    ["v1", "v2-252"].contains(&t.node.name)
        && finding["subject"]["handler"] == "stock-systemd-crun"
        && finding["id"] == "limit-lost"
        && ["cpu.max.burst", "cpu.cfs_burst_us"].iter().any(|&file| finding["resource"] == file)
        && finding["kernel"] == "0"
}

/// What `drift` says that a reload will change, and the ids of those findings.
fn predicted(t: &Trial) -> Result<(AllChanges, Vec<String>)> {
    let (mut changes, mut ids) = (AllChanges::new(), Vec::new());
    for finding in t.cgward("drift")?.findings() {
        let text = |field: &str| finding[field].as_str().map(str::to_owned);
        let is_decided = finding["status"] != "unknown";
        ensure!(is_decided || is_ignored_burst(t, finding), "drift could not tell: {finding}");
        if finding["kernel"] != finding["after_reload"] && finding["container_id"] != "" {
            let of_container = changes.entry(text("container_id").context("an id")?).or_default();
            of_container.insert(text("resource").context("a resource")?, text("after_reload"));
            ids.extend(text("id"));
        }
    }
    Ok((changes, ids))
}

/// Shakes the node, and returns what that did to every container and sandbox.
fn shaken(t: &Trial, pods: &[Pod], apps: &[Container]) -> Result<AllChanges> {
    let mut cgroups = Vec::new();
    for pod in pods {
        let pid = pod.inspect()?["info"]["pid"].as_u64().context("a sandbox's pid")?;
        cgroups.push((&pod.id, Cgroup::of_process(t, pid.try_into()?)?));
    }
    for app in apps {
        cgroups.push((&app.id, app.cgroup()?));
    }
    let before =
        cgroups.iter().map(|(_, cgroup)| snapshot::take(cgroup)).collect::<Result<Vec<_>>>()?;
    t.shake(&pods.iter().filter_map(Pod::slice).collect::<Vec<_>>())?;
    let mut all = AllChanges::new();
    for ((id, cgroup), before) in cgroups.iter().zip(&before) {
        let mut changes = snapshot::changes(before, &snapshot::take(cgroup)?);
        // On v1 the kernel prints this weight bare.
        for (file, value) in
            changes.iter_mut().filter_map(|(file, value)| Some((file, value.as_mut()?)))
        {
            if file == "blkio.bfq.weight" {
                value.insert_str(0, "default ");
            }
        }
        all.extend((!changes.is_empty()).then(|| ((*id).clone(), changes)));
    }
    Ok(all)
}

fn prediction(t: &Trial) -> Result<()> {
    let every = EveryResource::prepare(t)?;
    let mut pods = stock_pods(t)?;
    let assorted_pods = pods.len();
    pods.push(t.pod().shim(Shim::Stock).run()?);
    let mut apps = assorted(&every, &pods[..assorted_pods])?;
    let overridden = pods[0].container().memory(64 * MIB).cpu(30_000, 100_000).run()?;
    let drop_in = format!("/etc/systemd/system/{}.d/99-site.conf", overridden.scope());
    t.write(&drop_in, "[Scope]\nMemoryMax=2G\nCPUQuota=75%\nTasksMax=77\n")?;
    apps.extend([overridden, pods[assorted_pods].container().cpu(50_000, 100_000).run()?]);
    let vetoed = pods[assorted_pods].slice().context("a slice")?;
    t.write(
        &format!("/etc/systemd/system/{vetoed}.d/veto.conf"),
        "[Slice]\nDisableControllers=cpu\n",
    )?;

    let (predicted, ids) = predicted(t)?;
    t.note(format!(
        "{} changes predicted in {} of {} containers",
        ids.len(),
        predicted.len(),
        apps.len() + pods.len()
    ));
    ensure!(
        ids.iter().any(|id| id == "reload-changes")
            && ids.iter().any(|id| id == "drop-in-override"),
        "only {ids:?}"
    );
    ensure_eq("what the shake changed", shaken(t, &pods, &apps)?, predicted)
}

/// runc gives the unit no swap limit of zero, and no unit holds `memory.oom.group`.
fn healthy_node(t: &Trial) -> Result<()> {
    const SWAP: &str = "memory.swap.max";
    let pod = t.pod().shim(Shim::Stock).run()?;
    let as_the_kubelet = json!({"unified": {"memory.oom.group": "1"}});
    let apps = in_parallel(2, 0..2, |_| {
        pod.container().memory(64 * MIB).resources(as_the_kubelet.clone()).run()
    })?;
    let fresh = t.try_sh("cgward drift")?;
    t.note(&fresh.stdout);
    ensure_eq("the exit code on a fresh node", fresh.code, 0)?;
    ensure!(fresh.stdout.contains("\n0 of 2 running containers"), "it does not read as healthy");
    let mentions = [SWAP, "memory.oom.group"].map(|file| fresh.stdout.matches(file).count());
    ensure_eq("how often each file is named", mentions, [1, 1])?;

    let ensure_swap_finding = |id: &str, status: &str| {
        let report = t.cgward(&format!("drift --container {}", apps[0].id))?;
        let of_swap = report.findings().iter().filter(|it| it["resource"] == SWAP);
        let found: Vec<_> = of_swap.map(|it| json!([it["id"], it["status"]])).collect();
        ensure_eq("the finding on the swap limit", found, vec![json!([id, status])])
    };
    t.sh("swapon /swap")?;
    ensure_swap_finding("reload-changes", "fail")?;
    pod.shake()?;
    ensure_swap_finding("limit-lost", "fail")?;
    t.sh("swapoff /swap")?;
    ensure_swap_finding("limit-lost", "warn")?;

    // Swap may be turned on later, so the limit is kept without it too.
    t.cgward(&format!("fix --container {}", apps[0].id))?;
    let guarded_pod = t.pod().shim(Shim::Cgward).run()?;
    let guarded = guarded_pod.container().memory(64 * MIB).run()?;
    t.shake(&[&pod, &guarded_pod].into_iter().filter_map(Pod::slice).collect::<Vec<_>>())?;
    let limits = (apps[0].cgroup()?.read(SWAP)?, guarded.cgroup()?.read(SWAP)?);
    ensure_eq("the repaired and the guarded swap limit", limits, ("0".into(), "0".into()))
}

/// A value that systemd gives every unit is no drift, although no unit's files have it.
fn managers_default(t: &Trial) -> Result<()> {
    const FILE: &str = "memory.zswap.writeback";
    t.write("/etc/systemd/system.conf.d/lab.conf", "[Manager]\nDefaultMemoryZSwapWriteback=no\n")?;
    t.sh("systemctl daemon-reload")?;
    let pod = t.pod().shim(Shim::Stock).run()?;
    let app = pod.container().memory(64 * MIB).run()?;
    pod.shake()?;
    ensure_eq(FILE, app.cgroup()?.read(FILE)?.as_str(), "0")?;
    let report = t.cgward("drift")?;
    let alarms: Vec<_> = report.findings().iter().filter(|it| it["resource"] == FILE).collect();
    ensure_eq("drift's findings on that file", alarms, vec![])
}

fn after_fix(t: &Trial) -> Result<()> {
    let every = EveryResource::prepare(t)?;
    let pods = stock_pods(t)?;
    // Some have lost their limits already; the others are about to.
    let mut apps = vec![every.container(&pods[0]).run()?];
    pods[0].shake()?;
    apps.extend(assorted(&every, &pods)?);
    let pids = apps.iter().map(Container::pid).collect::<Result<Vec<_>>>()?;

    let unfixed = t.cgward("drift")?.json;
    t.cgward("fix --all --dry-run")?;
    ensure_eq("drift after a dry run", &t.cgward("drift")?.json, &unfixed)?;
    let fixed = t.cgward("fix --all")?;
    let failed = |finding: &&Value| finding["subject"].is_object() && finding["status"] == "fail";
    ensure_eq(
        "fix's failures",
        fixed.findings().iter().filter(failed).collect::<Vec<_>>(),
        vec![],
    )?;
    let restored = snapshot::take(&apps[0].cgroup()?)?;
    // The stock shim leaves a burst to the runtime, so that is the fix's doing too.
    for (file, value) in every.expected() {
        ensure_eq(file, restored.get(file), Some(&value))?;
    }

    let (predicted, ids) = predicted(t)?;
    ensure!(
        ids.iter().all(|id| id == "unit-cannot-hold"),
        "after the fix, drift has {ids:?}: {predicted:?}"
    );
    t.note(format!(
        "a unit cannot hold: {:?}",
        predicted.values().flat_map(Changes::keys).collect::<std::collections::BTreeSet<_>>()
    ));
    ensure_eq("what the shake changed", shaken(t, &pods, &apps)?, predicted)?;
    ensure_eq("the processes", apps.iter().map(Container::pid).collect::<Result<Vec<_>>>()?, pids)
}

fn placement(t: &Trial) -> Result<()> {
    let astray = t.pod().shim(Shim::Stock).drivers(Driver::Systemd, Driver::Cgroupfs).run()?;
    let pod = t.pod().shim(Shim::Stock).memory(100 * MIB).run()?;
    let resized = pod.container().name("resized").memory(64 * MIB).run()?;
    resized.update(
        json!({"memory_limit_in_bytes": 200 * MIB, "memory_swap_limit_in_bytes": 300 * MIB}),
    )?;

    let report = t.cgward("drift")?;
    let brief = |finding: &Value| {
        json!([finding["id"], finding["subject"]["pod"], finding["subject"]["container"]])
    };
    let mut found: Vec<_> = report.findings().iter().map(brief).collect();
    found.sort_by_key(Value::to_string);
    let expected = [
        json!(["ancestor-tighter", pod.name, "resized"]),
        json!(["outside-pod", astray.name, "sandbox"]),
    ];
    ensure_eq("the findings", &found[..], &expected)?;
    ensure_eq("the exit code", report.code, 1)?;
    let tighter = report
        .findings()
        .iter()
        .find(|finding| finding["id"] == "ancestor-tighter")
        .context("a finding")?;
    ensure_eq("what was asked", &tighter["asked"], &json!((200 * MIB).to_string()))?;
    ensure_eq("the handler", &tighter["subject"]["handler"], &json!(pod.handler))?;
    let text = t.try_sh("cgward drift")?.stdout;
    ensure!(
        text.contains("AFTER RELOAD") && text.contains(&format!("lab/{}/resized", pod.name)),
        "the table is:\n{text}"
    );
    Ok(())
}
