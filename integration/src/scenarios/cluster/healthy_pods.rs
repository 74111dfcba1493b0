//! Seeded pods of every shape, made by a real kubelet, raise no false alarm.

use std::time::Duration;

use super::{hold_still, install, pod, provide_huge_pages, runtime_class};
use crate::cluster::Cluster;
use crate::prelude::*;
use crate::scenarios::limits::snapshot::{AllCgroups, predicted_changes};
use crate::trial::{Report, wait_for};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("cluster/healthy-pods/default-kubelet", |t| run(t, 1, false))
        .long_on(&["cluster"]),
    Scenario::single("cluster/healthy-pods/static-cpus", |t| run(t, 2, true)).long_on(&["cluster"]),
];

const BATCH: usize = 20;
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

fn run(t: &Trial, seed: u64, has_static_cpus: bool) -> Result<()> {
    let cluster = Cluster::of(t)?;
    install(t, &cluster, true)?;
    let mut with_overhead = runtime_class("overhead", "runc");
    with_overhead["overhead"] = json!({"podFixed": {"cpu": "15m", "memory": "4Mi"}});
    cluster.create(&[with_overhead])?;
    if has_static_cpus {
        t.sh(STATIC_CPUS_AND_RESERVATIONS)?;
    }
    provide_huge_pages(t, Some(&cluster))?;
    let mut dice = fastrand::Rng::with_seed(seed);
    for batch in 0..t.scale(1, 5) {
        let pods: Vec<Value> =
            (0..BATCH).map(|index| seeded_pod(&mut dice, batch, index)).collect();
        try_batch(t, &cluster, &pods).with_context(|| format!("in batch {batch}"))?;
    }
    Ok(())
}

fn try_batch(t: &Trial, cluster: &Cluster, pods: &[Value]) -> Result<()> {
    let mut scans = 0;
    let mut scan_until = |what: &str, is_done: &dyn Fn(&Value) -> bool| {
        cluster.explained(wait_for(Duration::from_secs(900), what, || {
            scans += 1;
            ensure_no_alarm(&t.cgward("drift")?)?;
            Ok(cluster.get("pods")?["items"].as_array().context("pods")?.iter().all(is_done))
        }))
    };
    cluster.create(pods)?;
    scan_until("every pod runs", &|pod| {
        let containers = pod["status"]["containerStatuses"].as_array();
        containers.is_some_and(|all| all.iter().all(|container| container["ready"] == true))
    })?;
    let resizes: Vec<_> = pods
        .iter()
        .filter_map(|pod| Some((pod["metadata"]["name"].as_str()?, resize(pod)?)))
        .collect();
    std::thread::scope(|scope| {
        // The scans go on meanwhile, so that they meet resizes at every stage.
        let patching = scope.spawn(|| {
            resizes.iter().try_for_each(|(name, change)| cluster.resize(name, change.clone()))
        });
        scan_until("every resize has ended", &|pod| {
            let (asked, given) =
                (&pod["spec"]["containers"][0], &pod["status"]["containerStatuses"][0]);
            let is_resized = resizes.iter().any(|(name, _)| pod["metadata"]["name"] == *name);
            !is_resized
                || (pod["metadata"]["generation"] == 2 && asked["resources"] == given["resources"])
        })?;
        patching.join().expect("patching does not panic")
    })?;

    hold_still(t)?;
    let report = t.cgward("drift --all")?;
    ensure_no_alarm(&report)?;
    let warnings = ensure_warnings_come_true(t, &report)?;
    let is_checked = |it: &&Value| {
        it["level"] == "pod" && it["resource"] == "memory.max" && it["asked"].is_string()
    };
    t.note(format!(
        "{} pods, {} with a memory limit, {} resized; {scans} scans on the way; {warnings} warnings, all true",
        pods.len(),
        report.findings().iter().filter(is_checked).count(),
        resizes.len(),
    ));
    t.sh("pkill -CONT -x kubelet")?;
    cluster.kubectl(&["delete", "pods", "--all", "--timeout=600s"]).map(drop)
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

/// The requests are small, so that a batch fits on two CPUs, one of them perhaps exclusive.
fn seeded_pod(dice: &mut fastrand::Rng, batch: usize, index: usize) -> Value {
    let class = [None, None, Some("cgward"), Some("cgward"), Some("overhead")][dice.usize(..5)];
    let mut pod = pod(&format!("pod-{batch}-{index}"), class, json!({}));
    let is_fully_limited = dice.bool();
    let has_pod_level_limits = index % 10 == 9;
    let resources = |dice: &mut fastrand::Rng| {
        let memory = format!("{}Mi", dice.u32(24..48));
        let cpu = format!("{}m", dice.u32(300..600));
        match index {
            0 => json!({"limits": {"cpu": "1", "memory": memory}}),
            1..=3 => {
                json!({"limits": {"cpu": format!("{}m", dice.u32(70..100)), "memory": memory}})
            }
            4..=5 => json!({}),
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
        apps[0]["resources"]["limits"]["hugepages-2Mi"] = json!("4Mi");
    }
    let spec = &mut pod["spec"];
    (spec["containers"], spec["initContainers"]) = (json!(apps), json!(inits));
    spec["terminationGracePeriodSeconds"] = json!(1);
    if has_pod_level_limits {
        spec["resources"] = json!({"limits": {"cpu": "1234m", "memory": "150Mi"}, "requests": {"cpu": "10m", "memory": "32Mi"}});
    }
    pod
}

/// Raises one limit and lowers the other, in a Burstable pod. Kubernetes cannot resize a pod with
/// pod-level limits, and a resize zeroes huge page limits, which is a true alarm.
fn resize(pod: &Value) -> Option<Value> {
    let resources = &pod["spec"]["containers"][0]["resources"];
    let limits = resources["limits"].as_object().filter(|limits| !limits.is_empty())?;
    if resources["requests"].is_null()
        || pod["spec"]["resources"].is_object()
        || limits.contains_key("hugepages-2Mi")
    {
        return None;
    }
    let changed =
        |name: &String| (name.clone(), json!(if name == "cpu" { "257m" } else { "56Mi" }));
    let limits: serde_json::Map<_, _> = limits.keys().map(changed).collect();
    Some(json!([{"name": "app", "resources": {"limits": limits}}]))
}
