//! Seeded pods of every shape, made by a real kubelet, raise no false alarm.

use std::time::Duration;

use super::{hold_still, install, pod, provide_huge_pages, runtime_class};
use crate::cluster::Cluster;
use crate::prelude::*;
use crate::scenarios::incidents::answer::Agent;
use crate::scenarios::limits::snapshot::{AllCgroups, predicted_changes};
use crate::trial::{Report, wait_for};

/// 200 pods, of which one node has 50. The even seeds have the static CPU policy and reservations,
/// and every third the protection and throttling of memory.
pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("cluster/healthy-pods/1", |t| run(t, 1, 25)).long_on(BOTH),
    Scenario::single("cluster/healthy-pods/2", |t| run(t, 2, 50)).long_on(&["cluster"]),
    Scenario::single("cluster/healthy-pods/3", |t| run(t, 3, 25)).long_on(&["cluster"]),
    Scenario::single("cluster/healthy-pods/4", |t| run(t, 4, 25)).long_on(BOTH),
    Scenario::single("cluster/healthy-pods/5", |t| run(t, 5, 25)).long_on(&["cluster"]),
    Scenario::single("cluster/healthy-pods/6", |t| run(t, 6, 25)).long_on(&["cluster"]),
    Scenario::single("cluster/healthy-pods/7", |t| run(t, 7, 25)).long_on(&["cluster"]),
];

const BOTH: &[&str] = &["cluster", "cluster-1.34"];

/// More at once would overload an emulated node, whose calls then time out.
const STARTING_AT_ONCE: usize = 5;
const PATIENCE: Duration = Duration::from_secs(600);
const STATIC_CPUS_AND_RESERVATIONS: &str = "
    systemctl stop kubelet
    systemd-run --quiet --slice kube.slice --property Delegate=yes sleep infinity
    rm /var/lib/kubelet/cpu_manager_state
    cat >>/var/lib/kubelet/config.yaml <<YAML
cpuManagerPolicy: static
podPidsLimit: 500
kubeReserved: {cpu: 50m, memory: 100Mi, pid: '1000'}
systemReserved: {memory: 50Mi}
kubeReservedCgroup: /kube.slice
enforceNodeAllocatable: [pods, kube-reserved]
YAML";
const MEMORY_QOS: &str = "
    printf 'memoryReservationPolicy: TieredReservation\nmemoryThrottlingFactor: 0.9\n' >>/var/lib/kubelet/config.yaml";

fn run(t: &Trial, seed: u64, count: usize) -> Result<()> {
    let cluster = Cluster::of(t)?;
    // Each pod names its node, so these two would only take CPU time.
    t.sh("systemctl stop kube-scheduler kube-controller-manager")?;
    install(t, &cluster, true)?;
    let mut with_overhead = runtime_class("overhead", "runc");
    with_overhead["overhead"] = json!({"podFixed": {"cpu": "15m", "memory": "4Mi"}});
    cluster.create(&[with_overhead])?;
    if seed.is_multiple_of(2) {
        t.sh(STATIC_CPUS_AND_RESERVATIONS)?;
    }
    if seed.is_multiple_of(3) {
        t.sh(MEMORY_QOS)?;
    }
    provide_huge_pages(t, Some(&cluster))?;
    let agent = Agent::start(t, "--repair")?;
    let mut dice = fastrand::Rng::with_seed(seed);
    let pods: Vec<Value> = (0..count).map(|index| seeded_pod(&mut dice, index)).collect();
    let resized = cluster.explained(start_and_resize(t, &cluster, &pods))?;
    // Kubernetes resizes a pod's own limits from 1.36.
    if t.node.name == "cluster" {
        cluster.explained(resize_pods_under_repair(t, &cluster, &agent))?;
    }
    ensure_resizes_hold(t, &cluster)?;

    hold_still(t)?;
    let answer = t.cgward("why")?;
    ensure!(answer.findings().is_empty(), "why finds trouble: {:#}", answer.json["findings"]);
    ensure_eq("the history", agent.kept()?, vec![])?;
    t.sh("systemctl stop cgward-agent")?;
    let report = t.cgward("drift --all")?;
    ensure_no_alarm(&report)?;
    let warnings = ensure_warnings_come_true(t, &report)?;
    let of_pods = || {
        report.findings().iter().filter(|it| it["level"] == "pod" && it["resource"] == "memory.max")
    };
    ensure_eq("the pods that were checked", of_pods().count(), count)?;
    let limited = of_pods().filter(|it| it["asked"].is_string()).count();
    t.note(format!("{count} pods, {limited} with a memory limit, {resized} resized; {warnings} warnings, all true"));
    Ok(())
}

/// Scans while pods are starting and while they are being resized. Returns how many were resized.
fn start_and_resize(t: &Trial, cluster: &Cluster, pods: &[Value]) -> Result<usize> {
    let mut resized = 0;
    for (number, wave) in pods.chunks(STARTING_AT_ONCE).enumerate() {
        cluster.create(wave)?;
        wait_for_all_but(cluster, STARTING_AT_ONCE - 1)?;
        if number % 3 != 1 {
            continue;
        }
        let running = list(cluster)?;
        let fresh =
            running.iter().filter(|pod| is_settled(pod) && pod["metadata"]["generation"] == 1);
        let resizes: Vec<_> = fresh
            .filter_map(|pod| Some((pod["metadata"]["name"].as_str()?, resize(pod)?)))
            .take(4)
            .collect();
        resized += resizes.len();
        // It has no limits, and the pod keeps its own.
        if let Some((name, _)) = resizes.first() {
            cluster.kubectl(&[
                "debug",
                name,
                "--image",
                IMAGE,
                "--profile=baseline",
                "--",
                "sleep",
                "2000000000",
            ])?;
        }
        std::thread::scope(|scope| {
            let patching = scope.spawn(|| {
                resizes.into_iter().try_for_each(|(name, change)| cluster.resize(name, change))
            });
            let report = t.cgward("drift");
            patching.join().expect("patching does not panic").and(ensure_no_alarm(&report?))
        })?;
    }
    wait_for_all_but(cluster, 0).map(|()| resized)
}

fn list(cluster: &Cluster) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(cluster.get("pods")?["items"].take())?)
}

fn wait_for_all_but(cluster: &Cluster, most: usize) -> Result<()> {
    wait_for(PATIENCE, "pods have settled", || {
        // Listing the pods costs the guest much, so it is done less often than usual.
        std::thread::sleep(Duration::from_secs(3));
        Ok(list(cluster)?.iter().filter(|pod| !is_settled(pod)).count() <= most)
    })
}

fn cgroup_of<'t>(t: &'t Trial, pod: &Value) -> Result<Cgroup<'t>> {
    let uid = pod["metadata"]["uid"].as_str().context("a uid")?.replace('-', "_");
    let found = t.sh(format!(
        "cd /sys/fs/cgroup; find kubepods.slice -maxdepth 2 -name '*-pod{uid}.slice'"
    ))?;
    Ok(Cgroup::at(t, &format!("/{found}")))
}

/// First with nothing wrong, which must raise no alarm. Then each pod loses its limits just before a
/// resize, and then just after one, so that the agent is repairing the very files that the kubelet writes.
fn resize_pods_under_repair(t: &Trial, cluster: &Cluster, agent: &Agent) -> Result<()> {
    let mut pods = list(cluster)?;
    pods.retain(|pod| pod["spec"]["resources"].is_object());
    let resize = |pod: &Value, cpu: &str, memory: &str| {
        let name = pod["metadata"]["name"].as_str().context("a name")?;
        cluster.resize_spec(name, json!({"resources": {"limits": {"cpu": cpu, "memory": memory}}}))
    };
    std::thread::scope(|scope| {
        let patching = scope.spawn(|| pods.iter().try_for_each(|pod| resize(pod, "917m", "300Mi")));
        let report = t.cgward("drift");
        patching.join().expect("patching does not panic").and(ensure_no_alarm(&report?))
    })?;
    wait_for_all_but(cluster, 0)?;
    ensure_resizes_hold(t, cluster)?;
    for (index, pod) in pods.iter().enumerate() {
        let cgroup = cgroup_of(t, pod)?;
        cgroup.write("memory.max", "max")?;
        cgroup.write("cpu.max", "max")?;
        // The agent writes two to three seconds after a loss. The first resize follows that at once,
        // and the others come before it or meet it.
        match index {
            0 => wait_until("the agent has repaired a pod", || Ok(cgroup.memory()? < i64::MAX))?,
            _ => std::thread::sleep(Duration::from_millis(700) * (index as u32 % 5)),
        }
        resize(pod, "1511m", "210Mi")?;
    }
    wait_for_all_but(cluster, 0)?;
    let cgroups = pods.iter().map(|pod| cgroup_of(t, pod)).collect::<Result<Vec<_>>>()?;
    for (pod, cgroup) in pods.iter().zip(&cgroups) {
        resize(pod, "1133m", "260Mi")?;
        // Each step of the resize has systemd write all of the pod's files again.
        wait_until("the pod has its new limits", || {
            Ok(cgroup.memory()? >= 260 * MIB && cgroup.cpu()?.0 < 120_000)
        })?;
        cgroup.write("memory.max", "max")?;
    }
    wait_for_all_but(cluster, 0)?;
    for cgroup in &cgroups {
        wait_until("the pod has a limit again", || Ok(cgroup.memory()? < i64::MAX))?;
    }
    let repairs = agent.metric(r#"cgward_repairs_total{result="done"}"#)?.unwrap_or(0);
    ensure!(repairs > 1, "the agent has made {repairs} repairs:\n{}", agent.log()?);
    t.note(format!(
        "{} pods resized three times at the pod level, amid {repairs} repairs",
        pods.len()
    ));
    // A repair that undid a resize would come within this time.
    std::thread::sleep(Duration::from_secs(6));
    Ok(())
}

/// The pod's own limits, or else those of its resized container, are what the Pod says now.
fn ensure_resizes_hold(t: &Trial, cluster: &Cluster) -> Result<()> {
    for pod in list(cluster)?.iter().filter(|pod| pod["metadata"]["generation"] != 1) {
        let (spec, mut cgroup) = (&pod["spec"], cgroup_of(t, pod)?);
        let mut limits = &spec["resources"]["limits"];
        let overhead = |name: &str, unit| amount(&spec["overhead"][name], unit).unwrap_or(0);
        let mut overheads = (overhead("cpu", "m"), overhead("memory", "Mi"));
        if limits.is_null() {
            let id =
                pod["status"]["containerStatuses"][0]["containerID"].as_str().context("an id")?;
            let scope = id.replace("containerd://", "cri-containerd-");
            cgroup = Cgroup::at(t, &format!("{}/{scope}.scope", cgroup.path));
            (limits, overheads) = (&spec["containers"][0]["resources"]["limits"], (0, 0));
        }
        let what = format!("{} with {limits}", pod["metadata"]["name"]);
        if let Some(mebibytes) = amount(&limits["memory"], "Mi") {
            ensure_eq(&what, cgroup.memory()?, (mebibytes + overheads.1) * MIB)?;
        }
        if let Some(millicores) = amount(&limits["cpu"], "m") {
            // Runtimes round a quota up to a whole percent.
            let excess = cgroup.cpu()?.0 - (millicores + overheads.0) * 100;
            ensure!((0..1000).contains(&excess), "{what} has {:?}", cgroup.cpu()?);
        }
    }
    Ok(())
}

fn amount(quantity: &Value, unit: &str) -> Option<i64> {
    quantity.as_str()?.strip_suffix(unit)?.parse().ok()
}

/// Every container runs, and the kubelet has carried out the latest resize.
fn is_settled(pod: &Value) -> bool {
    let statuses = pod["status"]["containerStatuses"].as_array();
    let (asked, given) = (&pod["spec"]["containers"][0], &pod["status"]["containerStatuses"][0]);
    let is_resizing = || pod["status"]["conditions"].to_string().contains("PodResize");
    statuses.is_some_and(|all| all.iter().all(|container| container["ready"] == true))
        && (pod["metadata"]["generation"] == 1
            || match pod["spec"]["resources"].is_object() {
                true => {
                    pod["status"]["observedGeneration"] == pod["metadata"]["generation"]
                        && !is_resizing()
                }
                false => asked["resources"]["limits"] == given["resources"]["limits"],
            })
}

/// A healthy node has no other warning than a prediction for the next reload.
fn ensure_no_alarm(report: &Report) -> Result<()> {
    let is_harmless = |finding: &&Value| {
        let predicts = finding["kernel"] != finding["after_reload"]
            && ["reload-changes", "unit-cannot-hold"].iter().any(|id| finding["id"] == *id);
        finding["status"] == "pass" || (finding["status"] == "warn" && predicts)
    };
    let alarms: Vec<_> = report.findings().iter().filter(|it| !is_harmless(it)).collect();
    ensure!(alarms.is_empty() && report.code == 0, "false alarms: {}", json!(alarms));
    Ok(())
}

fn ensure_warnings_come_true(t: &Trial, report: &Report) -> Result<usize> {
    let (predicted, before) = (predicted_changes(report)?, AllCgroups::take(t)?);
    let slices =
        t.sh("cd /sys/fs/cgroup/kubepods.slice; find . -name '*-pod*.slice' -printf '%f\n'")?;
    t.shake(&slices.lines().collect::<Vec<_>>())?;
    ensure_eq("what the shake changed", &before.changes_below(t, "/kubepods.slice")?, &predicted)?;
    Ok(predicted.values().flatten().count())
}

/// The requests are small, so that all pods fit on two CPUs, one of them perhaps exclusive.
fn seeded_pod(dice: &mut fastrand::Rng, index: usize) -> Value {
    let class = [None, None, Some("cgward"), Some("cgward"), Some("overhead")][dice.usize(..5)];
    let mut pod = pod(&format!("pod-{index}"), class, json!({}));
    let is_fully_limited = dice.bool();
    let has_pod_level_limits = [6, 9].contains(&(index % 10));
    let resources = |dice: &mut fastrand::Rng| {
        let memory = format!("{}Mi", dice.u32(48..80));
        let cpu = format!("{}m", dice.u32(300..600));
        match index {
            0 => json!({"limits": {"cpu": "1", "memory": memory}}),
            _ if index % 10 == 1 => {
                json!({"limits": {"cpu": format!("{}m", dice.u32(55..65)), "memory": memory}})
            }
            _ if index % 10 == 4 => json!({}),
            _ if has_pod_level_limits && dice.bool() => json!({}),
            _ => {
                let limits = [("cpu", cpu), ("memory", memory)].into_iter();
                let limits = limits.filter(|_| is_fully_limited || dice.bool());
                let limits: serde_json::Map<_, _> =
                    limits.map(|(name, it)| (name.into(), it.into())).collect();
                json!({"limits": limits, "requests": {"cpu": "2m", "memory": "8Mi"}})
            }
        }
    };
    let container = |dice: &mut fastrand::Rng, name: &str, command: Value| json!({"name": name, "image": IMAGE, "command": command, "resources": resources(dice)});
    let sleep = || json!(["sleep", "2000000000"]);
    let (mut apps, mut inits) = (vec![container(dice, "app", sleep())], Vec::new());
    match dice.u8(..8) {
        _ if index == 0 => {}
        0 => apps.push(container(dice, "second", sleep())),
        1 | 2 => inits.push(container(dice, "init", json!(["true"]))),
        kind @ (3 | 4) => {
            inits.push(container(dice, "sidecar", sleep()));
            inits[0]["restartPolicy"] = json!("Always");
            inits.extend((kind == 4).then(|| container(dice, "init", json!(["true"]))));
        }
        _ => {}
    }
    if index % 10 == 8 {
        apps[0]["resources"]["limits"]["hugepages-2Mi"] = json!("2Mi");
    }
    let spec = &mut pod["spec"];
    (spec["containers"], spec["initContainers"]) = (json!(apps), json!(inits));
    spec["nodeName"] = json!("lab");
    if has_pod_level_limits {
        spec["resources"] = json!({"limits": {"cpu": "1234m", "memory": "250Mi"}, "requests": {"cpu": "10m", "memory": "32Mi"}});
    }
    pod
}

/// Raises one limit and lowers the other, in a Burstable pod. One with pod-level limits is resized
/// later, and a resize zeroes huge page limits, which is a true alarm.
fn resize(pod: &Value) -> Option<Value> {
    let resources = &pod["spec"]["containers"][0]["resources"];
    let limits = resources["limits"].as_object().filter(|limits| !limits.is_empty())?;
    if pod["status"]["qosClass"] != "Burstable"
        || pod["spec"]["resources"].is_object()
        || limits.contains_key("hugepages-2Mi")
    {
        return None;
    }
    let changed =
        |name: &String| (name.clone(), json!(if name == "cpu" { "257m" } else { "96Mi" }));
    let limits: serde_json::Map<_, _> = limits.keys().map(changed).collect();
    Some(json!([{"name": "app", "resources": {"limits": limits}}]))
}
