//! No limit changes at a reload, a re-execution of systemd, or an update of another.

use super::every_resource::{EveryResource, RUNTIMES, keeps_a_soft_limit};
use super::snapshot::{self, ensure_unchanged};
use crate::prelude::*;
use crate::task::{Bundle, Tasks};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::fault("durability/every-resource", every_resource)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1", "v2-252", "containerd-2.4", "v2-247", "forky"])
        .with_plugin_on(PLUGIN_NODES),
    Scenario::fault("durability/exact-quota", exact_quota)
        .long_on(&["v2"])
        .with_plugin_on(PLUGIN_NODES_V2),
    Scenario::fault("durability/drop-in", drop_in)
        .on(&["containerd-2"])
        .long_on(&["v2", "v2-252"])
        .with_plugin_on(PLUGIN_NODES_V2),
    Scenario::fault("durability/failed-update", failed_update).long_on(&["v2", "v1"]),
    Scenario::fault("durability/tasks-above-the-default", tasks_above_the_default)
        .long_on(&["v2", "v2-252"])
        .no_fault_on(&["v2"])
        .with_plugin_on(PLUGIN_NODES_V2),
    Scenario::fault("durability/missing-key", missing_key)
        .long_on(&["v2"])
        .with_plugin_on(&["containerd-2.4"]),
    Scenario::single("durability/ignored-write", ignored_write).on(&["v1"]),
];

fn every_resource(t: &Trial) -> Result<()> {
    let every = EveryResource::prepare(t)?;
    let runtimes = RUNTIMES.into_iter().filter(|&runtime| t.can_run(runtime));
    let pods = in_parallel(2, runtimes, |runtime| t.pod().runtime(runtime).run())?;
    let builders = pods
        .iter()
        .flat_map(|pod| [Some(every.container(pod)), every.idle_container(pod)])
        .flatten();
    let apps = in_parallel(2, builders, |builder| builder.run())?;
    let cgroups = apps.iter().map(Container::cgroup).collect::<Result<Vec<_>>>()?;
    let mut held = cgroups.iter().map(snapshot::take).collect::<Result<Vec<_>>>()?;
    let has_disk = |app: &&Container| app.config["devices"].is_array();

    let mut faults = Vec::new();
    for ((app, cgroup), files) in apps.iter().zip(&cgroups).zip(&held) {
        let expected =
            if has_disk(&app) { every.expected() } else { vec![("cpu.idle", "1".to_owned())] };
        let wrong = expected.iter().filter(|(file, value)| files.get(*file) != Some(value));
        faults.extend(wrong.map(|(file, _)| {
            format!("{} after create: {file} is {:?}", app.pod.handler, files.get(*file))
        }));
        let (quota, period) = cgroup.cpu()?;
        ensure!(
            !has_disk(&app) || (period == 50_000 && (quota - 61_728).abs() <= 500),
            "{app:?} got {quota}/{period}"
        );
    }
    let slices: Vec<_> = pods.iter().filter_map(Pod::slice).collect();
    for step in ["the shake", "an unrelated update", "daemon-reexec"] {
        if step == "an unrelated update" {
            in_parallel(2, &apps, |app| app.update(json!({"cpuset_cpus": "1"})))?;
            held.iter_mut().for_each(|files| drop(files.insert("cpuset.cpus".into(), "1".into())));
        } else {
            if step == "daemon-reexec" {
                t.sh("systemctl daemon-reexec")?;
            }
            t.shake(&slices)?;
        }
        for ((app, cgroup), files) in apps.iter().zip(&cgroups).zip(&mut held) {
            let changes = snapshot::changes_since(t, files, cgroup)?;
            if !changes.is_empty() {
                faults.push(format!(
                    "{} after {step}: {}",
                    app.pod.handler,
                    snapshot::describe(files, &changes)
                ));
                *files = snapshot::take(cgroup)?;
            }
        }
    }
    for app in apps.iter().filter(has_disk) {
        if let Err(error) = app.exec("head -c 1 /dev/vdb >/dev/null") {
            faults.push(format!("{} has lost its disk: {error}", app.pod.handler));
        }
    }
    let events = t.cgward("events")?;
    for event in events.findings().iter().filter(|event| event["id"] == "verify") {
        t.note(format!("the runtime left a wrong value: {}", event["message"]));
    }
    ensure_that(faults.is_empty(), faults.join("\n")).is_the_fault_if("after the shake")?;
    let findings = t.cgward("drift")?;
    ensure_eq("drift's findings", findings.findings_but_void_protections(), vec![])
}

/// 417m at 5 ms, as a kubelet with a short period asks it: systemd 257 can keep that exactly.
fn exact_quota(t: &Trial) -> Result<()> {
    let pods =
        in_parallel(2, [Runtime::Runc, Runtime::Runc14], |runtime| t.pod().runtime(runtime).run())?;
    let apps = in_parallel(2, &pods, |pod| pod.container().cpu(2085, 5000).run())?;
    t.shake(&pods.iter().filter_map(Pod::slice).collect::<Vec<_>>())?;
    apps.iter().try_for_each(|app| {
        ensure_eq("the pair after the shake", app.cgroup()?.cpu()?, (2085, 5000)).is_the_fault()
    })
}

fn drop_in(t: &Trial) -> Result<()> {
    const WINS: &str = "/etc/systemd/system/cri-containerd-.scope.d/99-site.conf";
    const LOSES: &str = "/etc/systemd/system/cri-containerd-.scope.d/10-site.conf";
    t.write(WINS, "\u{feff}# Saved on Windows.\r\n[Scope]\r\nMemoryMax = 2G\r\n")?;
    t.write(LOSES, "[Scope]\nTasksMax=500\nMemorySwapMax=1G\n")?;
    t.sh("systemctl daemon-reload")?;
    let pod = t.pod().run()?;
    let app =
        pod.container().memory(64 * MIB).resources(json!({"unified": {"pids.max": "50"}})).run()?;
    let cgroup = app.cgroup()?;
    let before = snapshot::take(&cgroup)?;
    pod.shake()?;
    ensure_unchanged(t, &before, &cgroup, "after the shake")
        .is_the_fault_if("memory.max 67108864 -> 2147483648")?;
    ensure_eq("the memory limit", cgroup.memory()?, 64 * MIB)?;
    let named: Vec<Value> =
        app.events()?.iter().filter_map(|event| event.get("files").cloned()).collect();
    ensure_eq("the drop-ins named", named, vec![json!([WINS])])
}

/// The runtime changes the quota, and on v2 the memory limit, and then fails on a CPU that the node
/// does not have.
fn failed_update(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let app = pod.container().memory(64 * MIB).cpu(50_000, 100_000).run()?;
    let cgroup = app.cgroup()?;
    let before = snapshot::take(&cgroup)?;
    let update = json!({
        "memory_limit_in_bytes": 128 * MIB, "memory_swap_limit_in_bytes": 256 * MIB,
        "cpu_quota": 4000, "cpu_period": 5000, "cpu_shares": 700, "cpuset_cpus": "999",
    });
    ensure!(app.update(update).is_err(), "CPU 999 was accepted");
    ensure_unchanged(t, &before, &cgroup, "after the failed update").is_the_fault_if("-> 4000")?;
    pod.shake()?;
    ensure_unchanged(t, &before, &cgroup, "after the shake")?;
    app.update(json!({"cpu_quota": 60_000}))?;
    ensure_eq("the pair after a good update", cgroup.cpu()?, (60_000, 100_000))
}

/// crun writes `pids.max` below the scope, which systemd gives `DefaultTasksMax` unless it is told.
/// crun 1.21 tells it of a `unified` key, and crun 1.8 does not.
fn tasks_above_the_default(t: &Trial) -> Result<()> {
    let default: u64 = t.sh("systemctl show --value --property DefaultTasksMax")?.parse()?;
    let asked = (default + 1000).to_string();
    let pod = t.pod().runtime(Runtime::Crun).run()?;
    let app = pod.container().resources(json!({"unified": {"pids.max": asked}})).run()?;
    pod.shake()?;
    ensure_eq("pids.max", &app.cgroup()?.read("pids.max")?, &asked)?;
    let of_scope = app.unit_property("TasksMax")?;
    let is_enough = of_scope == "infinity" || of_scope == asked;
    ensure_that(is_enough, format!("the scope's TasksMax is {of_scope}")).is_the_fault()
}

fn missing_key(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let container = pod.container().resources(json!({"unified": {"memory.nonesuch": "1"}}));
    container
        .ensure_refused("verify", &["memory.nonesuch", "this kernel"])
        .is_the_fault_if("no such file or directory")
}

fn ignored_write(t: &Trial) -> Result<()> {
    if keeps_a_soft_limit(t)? {
        return Err(skip("this kernel keeps a soft limit"));
    }
    let resources = json!({"memory": {"reservation": 16 * MIB}});
    let linux = json!({"linux": {"cgroupsPath": "/direct/soft", "resources": resources}});
    let bundle = Bundle::with(t, "soft", "exit 3", linux)?;
    let tasks = Tasks::launch(t, t.shim, &bundle)?;
    ensure_eq("the exit code", tasks.complete(&bundle.request())?, 3)?;
    let events = t.cgward("events")?;
    let actions = events.findings().iter().map(|event| json!([event["id"], event["action"]]));
    ensure_eq("the events", actions.collect(), vec![json!(["verify", "reported"])])
}
