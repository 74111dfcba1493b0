//! The alerts and the dashboard, against a real Prometheus and two nodes.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{App, running, switch_nri_on};
use crate::cluster::prometheus::Prometheus;
use crate::cluster::{Cluster, deploy_dir};
use crate::prelude::*;
use crate::trial::wait_for;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("cluster/monitoring/quiet", quiet).long_on(&["cluster", "cluster-1.34"]),
    Scenario::single("cluster/monitoring/faults", faults).long_on(&["cluster-1.34"]),
];

const IDLE: &str = "trap 'exit 0' TERM; sleep 2000000000 & wait";
const HOG: &str = "dd if=/dev/zero of=/dev/null bs=60M count=1";
/// A reload, and then a scope in each pod, with which systemd rewrites the files of its containers.
const SHAKE: &str = "systemctl daemon-reload; cd /sys/fs/cgroup/kubepods.slice
    for slice in kubepods-pod*.slice; do systemd-run --quiet --scope --slice=$slice true; done";

fn two_nodes(t: &Trial) -> Result<Cluster<'_>> {
    let cluster = Cluster::of(t)?;
    cluster.add_second_node()?;
    cluster.load_image("")?;
    Ok(cluster)
}

/// Under the stock shim and an agent that only observes, so nothing undoes what a reload does.
fn quiet(t: &Trial) -> Result<()> {
    let cluster = two_nodes(t)?;
    // runc rounds this quota for the unit, and the kubelet the pod's.
    let limits = || json!({"cpu": "417m", "memory": "48Mi"});
    cluster.run(
        &["lab", "second"].map(|node| running(&format!("stays-{node}"), node, IDLE, limits())),
    )?;
    cluster.release("install", "events.enabled=true")?;
    let prometheus = Prometheus::watch(&cluster)?;
    let (began, mut rounds) = (Instant::now(), 0);
    while began.elapsed() < Duration::from_secs(60 * t.scale(7, 60)) {
        let node = cluster.nodes()[rounds % 2];
        let name = |kind: &str| format!("{kind}-{rounds}");
        cluster.run(&[running(&name("web"), node, IDLE, limits())])?;
        if rounds % 10 < 2 {
            cluster.on(node, SHAKE)?;
        }
        let ending = [("job", "true"), ("hog", HOG)].map(|(kind, script)| {
            let mut pod = running(&name(kind), node, script, limits());
            pod["spec"]["restartPolicy"] = json!("Never");
            pod
        });
        cluster.create(&ending)?;
        let larger = json!({"cpu": "533m", "memory": "64Mi"});
        cluster.resize(
            &name("web"),
            json!([{"name": "app", "resources": {"limits": larger, "requests": larger}}]),
        )?;
        cluster.kubectl(&[
            "wait",
            "pod",
            &name("hog"),
            "--for=jsonpath={.status.phase}=Failed",
            "--timeout=300s",
        ])?;
        cluster.kubectl(&["delete", "pod", &name("web"), &name("job"), &name("hog")])?;
        rounds += 1;
        let pages = prometheus
            .query(r#"count_over_time(ALERTS{alertstate="firing", severity!="info"}[1d])"#)?;
        cluster.explained(ensure_that(
            pages.is_empty(),
            format!("these have fired: {}", json!(pages)),
        ))?;
    }
    let counted = format!("sum(cgward_oom_kills_total) >= {rounds}");
    wait_until("the last kill is scraped", || Ok(!prometheus.query(&counted)?.is_empty()))?;
    let kills = prometheus.query(&counted)?;
    let kills = &kills.first().context("no kill was counted")?["value"][1];
    let pending = prometheus.query("count by (alertname, id) (count_over_time(ALERTS[1d]))")?;
    let reasons = cluster.kubectl(&[
        "get",
        "events",
        "--field-selector=source=cgward",
        "-o=jsonpath={.items[*].reason}",
    ])?;
    let reasons = BTreeSet::from_iter(reasons.split(' '));
    t.note(format!(
        "{} pods came and went in {} min, with {kills} kills; Events: {reasons:?}; ever pending: {}",
        3 * rounds, began.elapsed().as_secs() / 60, json!(pending)
    ));
    ensure_eq("the kills that both nodes count", kills, &json!(rounds.to_string()))?;
    let reset = prometheus.query(r#"cgward_findings{id="limit-lost", status="fail"}"#)?;
    // From 1.5.2, runc has the unit keep `memory.oom.group`.
    let hit = if t.node.name == "cluster" { 0 } else { 2 };
    ensure_eq("the nodes that a reload has hit", reset.len(), hit)?;
    ensure!(reasons.contains("OomKilled") && !reasons.contains("LimitLost"), "{reasons:?}");
    ensure_eq("the alerts of any severity", prometheus.fired()?, BTreeSet::new())
}

/// All at once, since most alerts wait for five minutes.
fn faults(t: &Trial) -> Result<()> {
    let cluster = two_nodes(t)?;
    switch_nri_on(&cluster, "lab")?;
    let holds = "dd if=/dev/zero bs=30M count=1 | sleep 2000000000";
    let forks = "for i in $(seq 19); do sleep 2000000000 & done; wait";
    cluster.run(&[
        running("holder", "lab", holds, json!({"memory": "64Mi", "cpu": "500m"})),
        running("forker", "lab", forks, json!({"memory": "64Mi"})),
        running("victim", "lab", IDLE, json!({})),
    ])?;
    let values = "nri.enabled=true,nri.enforce=true,repair.enabled=true,events.enabled=true,rollout.allAtOnce=true";
    cluster.typed(&format!(
        "helm install cgward deploy/chart/cgward --set {values},agent.intervalSeconds=20"
    ))?;
    wait_for(Duration::from_secs(300), "the first node's agent is ready", || {
        Ok(cluster.get("daemonset/cgward")?["status"]["numberReady"] == 1)
    })?;
    let prometheus = Prometheus::watch(&cluster)?;
    cluster.on("second", "pkill -STOP -f '^cgward agent'")?;

    let (holder, forker) = (App::of(t, &cluster, "holder")?, App::of(t, &cluster, "forker")?);
    let shrink = format!("crictl update --memory {} {}", 16 * MIB, holder.id);
    ensure_refused(t.sh(&shrink), "memory-shrink", &[])?;
    t.configure(r#"mode = "audit""#)?;
    t.try_sh(&shrink)?;
    let cgroup = Cgroup::of_process(t, forker.pid)?;
    cgroup.write("memory.max", "max")?;
    cgroup.write("pids.max", "21")?;
    t.sh("systemctl set-property --runtime kubepods-besteffort.slice MemoryMax=48M")?;
    ensure!(
        cluster.kubectl(&["exec", "victim", "--", "sh", "-c", HOG]).is_err(),
        "it was not killed"
    );

    // The last good configuration stays in force, so nothing is repaired.
    t.configure("mode = 3")?;
    t.sh("sed -i 's/^disable = false/disable = true/' /etc/containerd/config.toml; systemctl restart containerd")?;

    let of_first = [
        "LimitNotEnforced",
        "Refusing",
        "WouldRefuse",
        "OomKilledByAncestor",
        "PidsNearlyExhausted",
        "NriDisconnected",
        "CheckFailing",
    ];
    let mut expected = BTreeSet::from(of_first.map(|alert| format!("Cgward{alert} lab")));
    expected.insert("CgwardScanStale second".to_owned());
    let waited = wait_for(Duration::from_secs(450), "the alerts fire", || {
        Ok(prometheus.fired()?.is_superset(&expected))
    });
    cluster.explained(ensure_eq("what has fired", &prometheus.fired()?, &expected).and(waited))?;
    ensure_each_panel_has_data(&prometheus)?;
    let refusal = cluster.kubectl(&[
        "get",
        "events",
        "--field-selector=source=cgward,reason=Refused",
        "--no-headers",
    ])?;
    ensure!(
        refusal.contains("pod/holder") && refusal.contains("memory-shrink"),
        "the Events: {refusal}"
    );
    t.note(refusal);

    let rules = std::fs::read_to_string(deploy_dir().join("prometheus/alerts.yaml"))?;
    ensure_eq("the number of alerts", rules.matches("- alert:").count(), expected.len())
}

fn ensure_each_panel_has_data(prometheus: &Prometheus) -> Result<()> {
    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(deploy_dir().join("grafana-dashboard.json"))?)?;
    for panel in dashboard["panels"].as_array().context("the panels")? {
        for target in panel["targets"].as_array().context("a panel's queries")? {
            let query = target["expr"].as_str().context("a query")?.replace("$node", ".*");
            ensure!(
                !prometheus.query(&query)?.is_empty(),
                "{} has no data: {query}",
                panel["title"]
            );
        }
    }
    Ok(())
}
