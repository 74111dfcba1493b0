//! A release from observing to installing to gone, under running pods.

use super::{App, INSTALLING, ensure_exec_and_logs, ensure_stats, pod};
use crate::cluster::{Cluster, chart};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("cluster/release", release).long_on(&["cluster"]),
    Scenario::single("cluster/rendered", rendered).long_on(&["cluster"]),
];

const CONFIG: &str = "/etc/containerd/config.toml";
const SHIM: &str = "/usr/local/bin/containerd-shim-cgward-v2";
const FEATURES: &str = "/etc/kubernetes/node-feature-discovery/features.d";
const AGENTS: &str = "--selector=app.kubernetes.io/name=cgward";

fn release(t: &Trial) -> Result<()> {
    let cluster = Cluster::of(t)?;
    nodes_that_would_start_together_are_refused(&cluster)?;
    cluster.load_image("")?;
    let containerd = || t.sh("systemctl show --property=MainPID containerd");
    let label = || t.read_optional(format!("{FEATURES}/cgward"));
    let (config, first_containerd) = (t.read(CONFIG)?, containerd()?);
    t.sh(format!("mkdir -p {FEATURES}"))?;

    let limited = json!({"limits": {"memory": "64Mi"}});
    cluster.run(&[pod("stock", None, limited.clone())])?;
    cluster.release("install", "agent.intervalSeconds=60")?;
    let left = t.sh("find /usr/local/bin /etc /var/lib -maxdepth 4 -name '*cgward*' -not -path '/var/lib/kubelet/*' -not -path /var/lib/cgward")?;
    ensure_eq("what observing left on the node", left.as_str(), "")?;
    ensure_eq("what it keeps", t.sh("ls /var/lib/cgward")?.as_str(), "history")?;
    ensure_eq("containerd", (&t.read(CONFIG)?, &containerd()?), (&config, &first_containerd))?;

    // As the default, the handler also takes pods that name no class; but not the chart's own.
    let installing = format!("{INSTALLING},install.setAsDefault=true");
    cluster.release("upgrade", &installing)?;
    ensure!(label()?.is_some(), "the node has no label");
    cluster.run(&[pod("ours", Some("cgward"), limited)])?;
    let apps = || {
        ["stock", "ours"].iter().map(|name| App::of(t, &cluster, name)).collect::<Result<Vec<_>>>()
    };
    let (before, second_containerd) = (apps()?, containerd()?);
    before[0].ensure_shim("runc")?;
    before[1].ensure_shim("cgward")?;

    let installed = t.read(CONFIG)?;
    cluster.kubectl(&["delete", "pod", AGENTS])?;
    wait_until("the agent has a new pod", || {
        Ok(!cluster.kubectl(&["get", "pod", AGENTS, "-o=name"])?.is_empty())
    })?;
    cluster.kubectl(&["wait", "pod", AGENTS, "--for=condition=Ready", "--timeout=300s"])?;
    ensure_eq(
        "after the agent's pod was deleted",
        (&apps()?, &t.read(CONFIG)?),
        (&before, &installed),
    )?;

    let stock = Cgroup::of_process(t, before[0].pid)?;
    stock.write("memory.max", "max")?;
    cluster.load_image("next")?;
    cluster.release("upgrade", &format!("{installing},repair.enabled=true"))?;
    ensure_eq("the end of the new shim", t.sh(format!("tail -c 4 {SHIM}"))?.as_str(), "next")?;
    ensure_eq("after the upgrade", (&apps()?, &containerd()?), (&before, &second_containerd))?;
    ensure_eq("the repaired limit", stock.memory()?, 64 * MIB)?;
    let agent =
        cluster.kubectl(&["get", "pod", AGENTS, "-o=jsonpath={.items[0].metadata.name}"])?;
    App::of(t, &cluster, &agent)?.ensure_shim("runc")?;
    let metrics =
        cluster.get_raw(&format!("/api/v1/namespaces/default/pods/{agent}:9643/proxy/metrics"))?;
    let shims = format!("cgward_shims{{version=\"{}\"}} 1\n", env!("CARGO_PKG_VERSION"));
    // A capability that the pod lacked would leave some check unknown.
    ensure!(
        metrics.contains(&shims) && !metrics.contains("status=\"unknown\""),
        "the metrics are:\n{metrics}"
    );

    cluster.ensure_uninstall_is_refused("1 pod can start no new container: default/ours")?;
    ensure_eq(
        "after the refusal",
        (&apps()?, &t.read(CONFIG)?, &containerd()?, label()?.is_some()),
        (&before, &installed, &second_containerd, true),
    )?;
    let rights = cluster.kubectl(&["get", "rolebindings,clusterrolebindings", "-o=name"])?;
    ensure!(!rights.contains("cgward"), "the hook has kept some of: {rights}");
    ensure_exec_and_logs(&cluster, "ours")?;
    ensure_stats(&cluster, &["stock", "ours"])?;

    // Turning the opt-in off keeps the pod's class, and the hook that removes the handler.
    let refusal = cluster.release("upgrade", &installing).err().context("no rollback is needed")?;
    ensure!(refusal.to_string().contains("no deployed releases"), "helm said: {refusal}");
    cluster.helm(&["rollback", "cgward", "3"])?;
    let off = "install.enabled=false";
    cluster.release("upgrade", off)?;
    cluster.get("runtimeclass/cgward")?;
    let hooks = cluster.helm(&["get", "hooks", "cgward"])?;
    ensure!(hooks.contains("--handler=cgward"), "with {off}, the hooks are: {hooks}");
    cluster.release("upgrade", &installing)?;

    cluster.kubectl(&["delete", "pod", "ours", "--grace-period=1"])?;
    wait_until("its shim has gone", || {
        Ok(t.read_optional(format!("/proc/{}/stat", before[1].shim_pid))?.is_none())
    })?;
    cluster.uninstall()?;
    ensure_eq("after the uninstall", (&t.read(CONFIG)?, label()?), (&config, None))?;
    let kinds =
        "daemonsets,runtimeclasses,jobs,roles,rolebindings,clusterroles,clusterrolebindings";
    let left = cluster.kubectl(&["get", kinds, "-o=name"])?;
    ensure!(!left.contains("cgward"), "the release left some of: {left}");
    ensure_eq("the programs", t.sh("find /usr/local/bin -name '*cgward*'")?.as_str(), "")?;
    ensure_eq("the stock pod", &App::of(t, &cluster, "stock")?, &before[0])
}

/// `helm template | kubectl apply`, from installing to removing.
fn rendered(t: &Trial) -> Result<()> {
    let cluster = Cluster::of(t)?;
    cluster.load_image("")?;
    let config = t.read(CONFIG)?;
    let apply = |option: &str| {
        let values = "rollout.allAtOnce=true,rollout.minReadySeconds=0,cleanup.kubectlImage=lab.test/kubectl:1";
        let options =
            ["--disable-openapi-validation", "--set", INSTALLING, "--set", values, option];
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(
            &file,
            cluster.helm(&[&["template", "cgward", &chart()], &options[..]].concat())?,
        )?;
        cluster.kubectl(&["apply", "--validate=false", "-f", &file.path().to_string_lossy()])?;
        cluster.wait_for_agent()
    };
    // With a cluster to ask, Helm prints the hook, which must then do nothing.
    apply("--dry-run=server")?;
    let mut job = Value::Null;
    wait_until("the Job has ended", || {
        job = cluster.get("job/cgward-cleanup")?["status"].take();
        Ok(job["failed"] == 1 || job["succeeded"] == 1)
    })?;
    ensure!(t.read(CONFIG)? != config, "the Job has uninstalled the handler");
    let log = cluster.kubectl(&["logs", "job/cgward-cleanup"])?;
    ensure!(job["failed"] == 1 && log.contains("Helm did not apply"), "the Job said: {log}");

    apply("--set=install.remove=true")?;
    ensure_eq("containerd's file", t.read(CONFIG)?, config)?;
    ensure_eq("the programs", t.sh("find /usr/local/bin -name '*cgward*'")?.as_str(), "")
}

/// A second node, which has no kubelet, gets a pod that never becomes available.
fn nodes_that_would_start_together_are_refused(cluster: &Cluster) -> Result<()> {
    let labels = json!({"kubernetes.io/os": "linux"});
    cluster.create(&[json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "second", "labels": labels}})])?;
    let chart = chart();
    let helm = |verb: &str, options: &[&str]| {
        cluster.helm(&[&[verb, "cgward", &chart, "--disable-openapi-validation"], options].concat())
    };
    let try_to = |verb, values| helm(verb, &["--dry-run=server", "--set", INSTALLING, values]);
    let ensure_refused = |verb, words: &str| {
        let error = try_to(verb, "--set=rollout.allAtOnce=false").err();
        let said = error.context("two nodes may install at once")?.to_string();
        ensure!(said.contains(words), "helm said: {said}");
        Ok(())
    };
    ensure_refused("install", "2 nodes would start")?;
    try_to("install", r"--set=nodeSelector.kubernetes\.io/hostname=lab")?;

    helm("install", &["--set=rollout.minReadySeconds=3600"])?;
    wait_until("both nodes have a pod", || {
        Ok(cluster.get("daemonset/cgward")?["status"]["numberUnavailable"] == 2)
    })?;
    ensure_refused("upgrade", "2 nodes have no available pod")?;
    cluster.uninstall()?;
    cluster.kubectl(&["delete", "node", "second"])?;
    cluster.kubectl(&["delete", "pod", AGENTS, "--force"]).map(drop)
}
