//! The commands of `docs/rollout.md`, as typed, over two nodes with running pods.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{IDLE, running, switch_nri_on};
use crate::cluster::Cluster;
use crate::prelude::*;
use crate::trial::wait_for;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("cluster/rollout/helm", |t| rollout(t, false)).long_on(&["cluster-1.34"]),
    Scenario::single("cluster/rollout/rendered", |t| rollout(t, true)).long_on(&["cluster-1.34"]),
];

const PAGE: &str = include_str!("../../../../docs/rollout.md");

/// The commands under a heading. Those for Helm come first, and those without it second.
fn commands(heading: &str, is_rendered: bool) -> Result<String> {
    let (_, section) = PAGE.split_once(&format!("\n## {heading}\n")).context(heading.to_owned())?;
    let section = section.split("\n## ").next().unwrap_or(section);
    let blocks =
        Vec::from_iter(section.split("```sh\n").skip(1).filter_map(|it| it.split("```").next()));
    let block = if is_rendered { blocks.last() } else { blocks.first() };
    // The wait after each node proves nothing here.
    Ok(block
        .context("a block of commands")?
        .replace("REGISTRY/cgward", "localhost/cgward,rollout.minReadySeconds=1"))
}

/// Each running container of the workloads, which a restart would give another id.
fn containers(cluster: &Cluster) -> Result<String> {
    cluster.kubectl(&[
        "get",
        "pods",
        "-o=jsonpath={.items[*].status.containerStatuses[*]['containerID','restartCount','ready']}",
    ])
}

/// What the record says was done to the workloads, or would have been.
fn recorded(cluster: &Cluster, action: &str) -> Result<BTreeSet<String>> {
    let mut all = BTreeSet::new();
    for node in cluster.nodes() {
        let output =
            cluster.plugin(&["events", "--node", node, "--action", action, "--output=json"])?;
        let report: Value = serde_json::from_slice(&output.stdout)?;
        let events = report["findings"].as_array().into_iter().flatten();
        let of_workloads = events.filter(|it| it["subject"]["namespace"] == "default");
        all.extend(
            of_workloads
                .map(|it| format!("{} {}: {}", it["subject"]["pod"], it["id"], it["message"])),
        );
    }
    Ok(all)
}

fn rollout(t: &Trial, is_rendered: bool) -> Result<()> {
    let cluster = Cluster::of(t)?;
    cluster.add_second_node()?;
    cluster.load_image("")?;
    t.sh("ctr -n k8s.io images tag lab.test/kubectl:1 registry.k8s.io/kubectl:v1.34.3
        ctr -n k8s.io images export - registry.k8s.io/kubectl:v1.34.3 | on-second ctr -n k8s.io images import -")?;
    let on_both = |name: &str| {
        ["lab", "second"].map(|node| {
            running(&format!("{name}-{node}"), node, IDLE, json!({"cpu": "417m", "memory": "48Mi"}))
        })
    };
    cluster.run(&on_both("early"))?;
    let start = commands("Before you start", is_rendered)?;
    let typed = |heading: &str, patience: &str| {
        let script =
            format!("{start}\n{}", commands(heading, is_rendered)?).replace("NODE", "second");
        cluster.typed(
            &script.replace("rollout status", &format!("rollout status --timeout={patience}")),
        )
    };
    let step = |heading: &str| {
        let before = containers(&cluster)?;
        let said = typed(heading, "400s").context(heading.to_owned())?;
        ensure_eq(&format!("the containers after {heading}"), containers(&cluster)?, before)?;
        t.note(format!("{heading}:\n{said}"));
        anyhow::Ok(said)
    };

    step("1. Observe")?;
    ensure_it_stops_where_nri_is_off(&cluster, || typed("2. Audit", "45s"))?;
    cluster.nodes().iter().try_for_each(|node| switch_nri_on(&cluster, node))?;
    step("2. Audit")?;
    cluster.run(&on_both("audited"))?;
    let wait_for_all = |action: &str| {
        let mut found = BTreeSet::new();
        let waited = wait_for(Duration::from_secs(120), &format!("each pod has {action}"), || {
            found = recorded(&cluster, action)?;
            Ok(found.iter().map(|it| it.split(' ').next()).collect::<BTreeSet<_>>().len() == 4)
        });
        waited.with_context(|| format!("{found:#?}")).map(|()| found)
    };
    let foretold = wait_for_all("would-repair")?;
    ensure_eq("what audit has done", recorded(&cluster, "repaired")?, BTreeSet::new())?;
    step("3. Enforce")?;
    ensure_eq("what enforce has done", wait_for_all("repaired")?, foretold)?;

    step("4. Install the handler")?;
    let mut ours = on_both("ours");
    ours.iter_mut().for_each(|pod| pod["spec"]["runtimeClassName"] = json!("cgward"));
    cluster.run(&ours)?;
    for (pod, guard) in [("ours-second", "shim"), ("early-second", "nri")] {
        let tree = String::from_utf8(cluster.plugin(&["tree", pod])?.stdout)?;
        ensure!(tree.split_whitespace().any(|word| word == guard), "{tree}");
    }
    cluster.kubectl(&["delete", "pod", "ours-lab", "ours-second"])?;

    step("5. Go back")?;
    for node in cluster.nodes() {
        let left = cluster.on(node, "find /usr/local/bin -name '*cgward*'; grep -F 'runtimes.cgward]' /etc/containerd/config.toml || true")?;
        ensure_eq(&format!("what is left on {node}"), left.as_str(), "")?;
    }
    let kinds = "daemonsets,runtimeclasses,serviceaccounts,clusterroles,clusterrolebindings";
    let left = cluster.kubectl(&["get", kinds, "-A", "-o=name"])?;
    ensure!(!left.contains("cgward"), "some of these are left: {left}");
    Ok(())
}

fn ensure_it_stops_where_nri_is_off(
    cluster: &Cluster,
    audit: impl Fn() -> Result<String>,
) -> Result<()> {
    let agents =
        || cluster.nodes().iter().map(|node| cluster.agent_on(node)).collect::<Result<Vec<_>>>();
    let before = agents()?;
    let error = audit().err().context("the rollout has ended, although NRI is off")?.to_string();
    ensure!(error.contains("timed out"), "{error}");
    let pairs = before.into_iter().zip(agents()?).zip(cluster.nodes());
    let reached = Vec::from_iter(pairs.filter(|((old, new), _)| old != new).map(|(_, node)| *node));
    let [node] = reached[..] else { bail!("the rollout has reached {reached:?}") };
    let doctor = String::from_utf8(cluster.plugin(&["doctor", "--node", node])?.stdout)?;
    ensure!(doctor.contains("NRI is off") && doctor.contains("disable = false"), "{doctor}");
    Ok(())
}
