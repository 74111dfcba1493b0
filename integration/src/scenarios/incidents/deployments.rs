//! The incidents that need a kubelet, in real Deployments under the stock shim.

use std::time::Duration;

use super::answer::{Agent, alarms, ensure_causes, note_text};
use super::workload::{Site, Wish};
use super::{HOG, SPIN};
use crate::cluster::Cluster;
use crate::prelude::*;
use crate::scenarios::cluster::{install, pod};
use crate::trial::wait_for;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("why/crash-loops", crash_loops).long_on(&["cluster"]),
    Scenario::single("why/probes", probes).long_on(&["cluster"]),
    Scenario::single("why/evictions", evictions).long_on(&["cluster"]),
    Scenario::single("why/no-request", no_request).long_on(&["cluster"]),
    Scenario::single("why/sandbox-and-resize", sandbox_and_resize)
        .long_on(&["cluster", "cluster-1.34"]),
];

const ENDS_ON_SIGTERM: &str = "trap 'exit 143' TERM; sleep 100000 & wait";

fn deployment(name: &str, script: &str, resources: Value) -> Value {
    let mut spec = pod(name, None, resources)["spec"].take();
    spec["containers"][0]["command"][2] = json!(script);
    spec["terminationGracePeriodSeconds"] = json!(3);
    let labels = json!({"app": name});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec},
    }})
}

fn spec_of(deployment: &mut Value) -> &mut Value {
    &mut deployment["spec"]["template"]["spec"]
}

fn with_empty_dir(mut deployment: Value, empty_dir: Value) -> Value {
    spec_of(&mut deployment)["volumes"] = json!([{"name": "data", "emptyDir": empty_dir}]);
    spec_of(&mut deployment)["containers"][0]["volumeMounts"] =
        json!([{"name": "data", "mountPath": "/data"}]);
    deployment
}

fn memory(limit: &str) -> Value {
    json!({"limits": {"memory": limit}})
}

fn set_up(t: &Trial) -> Result<Cluster<'_>> {
    let cluster = Cluster::of(t)?;
    install(t, &cluster, false)?;
    Ok(cluster)
}

fn first_pod(cluster: &Cluster, app: &str) -> Result<Value> {
    let pods =
        cluster.kubectl(&["get", "pods", "--selector", &format!("app={app}"), "--output=json"])?;
    Ok(serde_json::from_str::<Value>(&pods)?["items"][0].clone())
}

fn wait_for_restarts(cluster: &Cluster, app: &str, count: u64) -> Result<()> {
    cluster.explained(wait_until(&format!("{app} has been restarted {count} times"), || {
        Ok(first_pod(cluster, app)?["status"]["containerStatuses"][0]["restartCount"].as_u64()
            >= Some(count))
    }))
}

fn delete(t: &Trial, cluster: &Cluster, app: &str) -> Result<()> {
    cluster.kubectl(&["delete", "deployment", app, "--cascade=foreground"])?;
    wait_until("its pods are gone", || {
        Ok(t.try_sh(format!("ls /var/log/pods | grep _{app}-"))?.code != 0
            && t.cri.crictl(&["ps", "--quiet", "--label", &format!("app={app}")])?.is_empty())
    })
}

fn crash_loops(t: &Trial) -> Result<()> {
    let cluster = set_up(t)?;
    let agent = Agent::start(t, "")?;
    let fills = "dd if=/dev/zero of=/data/$RANDOM bs=64k count=1000";
    cluster.create(&[
        deployment("web", &format!("sleep 1000 & {HOG}"), memory("24Mi")),
        with_empty_dir(deployment("cache", fills, memory("32Mi")), json!({"medium": "Memory"})),
        deployment("web-admin", ENDS_ON_SIGTERM, memory("24Mi")),
    ])?;
    wait_for_restarts(&cluster, "web", 2)?;
    wait_for_restarts(&cluster, "cache", 1)?;
    for arguments in ["deploy/cache", "deploy/cache --history-dir /none"] {
        let found = alarms(t, arguments)?;
        let is_of_tmpfs = |it: &Value| {
            it["id"] == "oom-killed"
                && it["message"].to_string().contains("tmpfs")
                && it["remedy"].to_string().contains("emptyDir")
        };
        ensure!(found.first().is_some_and(is_of_tmpfs), "{arguments}: {:#}", json!(found));
    }
    note_text(t, "why deploy/cache")?;
    // The first kill took the whole container, and each later one only the runtime.
    t.sh("pkill -STOP -x kubelet; sleep 5")?;
    let of_why: u64 = alarms(t, "deploy/cache")?
        .iter()
        .filter(|it| it["id"] == "oom-killed")
        .filter_map(|it| it["count"].as_u64())
        .sum();
    ensure_eq(
        "the count of tree",
        t.sh("cgward tree | awk '/cache-/ { print $9 }'")?,
        of_why.to_string(),
    )?;
    t.sh("pkill -CONT -x kubelet")?;
    note_text(t, "why")?;

    let first = first_pod(&cluster, "web")?["metadata"]["name"].clone();
    cluster.kubectl(&["delete", "pod", first.as_str().unwrap_or_default()])?;
    wait_for_restarts(&cluster, "web", 1)?;
    note_text(t, "tree")?;
    ["web", "cache", "web-admin"].iter().try_for_each(|app| {
        cluster.kubectl(&["scale", "deployment", app, "--replicas=0"]).map(drop)
    })?;
    wait_until("the pods are gone", || Ok(t.cri.crictl(&["ps", "--all", "--quiet"])?.is_empty()))?;
    // They came slowly enough for the kernel to report each.
    let in_the_log = t.sh("dmesg | grep -c 'memory: usage .* limit 24576kB'")?;
    let [kill] =
        ensure_causes(t, "deploy/web", [("oom-killed", "", &["24Mi", "all of the container's"])])?;
    ensure_eq("the kills of both pods", kill["count"].to_string(), in_the_log)?;
    note_text(t, "why default/deployment/web")?;
    ensure!(
        agent.kept()?.iter().all(|it| !it.contains("admin")),
        "a routine stop was kept: {:?}",
        agent.kept()?
    );
    let unknown = t.try_sh("cgward why web")?;
    ensure!(unknown.code == 64 && unknown.stderr.contains("default/deploy/web"), "{unknown:?}");
    Ok(())
}

fn probes(t: &Trial) -> Result<()> {
    let cluster = set_up(t)?;
    let agent = Agent::start(t, "")?;
    let probed = |name, command| {
        let mut deployment = deployment(name, "exec sleep 100000", memory("64Mi"));
        let probe = json!({"exec": {"command": [command]}, "periodSeconds": 5, "timeoutSeconds": 30, "failureThreshold": 1});
        spec_of(&mut deployment)["containers"][0]["livenessProbe"] = probe;
        deployment
    };
    cluster.create(&[probed("sick", "false"), probed("well", "true")])?;
    wait_for_restarts(&cluster, "sick", 1)?;
    agent.wait_until_kept("exited")?;
    for arguments in ["deploy/sick", "deploy/sick --history-dir /none"] {
        let [exit] = ensure_causes(
            t,
            arguments,
            [("exited", "", &["137", "liveness", "outlasted its grace period"])],
        )?;
        ensure!(exit["cgroup"].to_string().contains("cri-containerd-"), "{exit}");
    }
    ensure_causes(t, "deploy/well", [])?;

    // From this level on, the kubelet logs each probe that fails.
    t.sh("echo KUBELET_EXTRA_ARGS=-v=1 >/etc/default/kubelet; systemctl restart kubelet")?;
    cluster.create(&[probed("logged", "false")])?;
    wait_for_restarts(&cluster, "logged", 1)?;
    let [exit] =
        ensure_causes(t, "deploy/logged", [("exited", "", &["its liveness probe had failed"])])?;
    ensure_eq("the field", &exit["field"], &json!("livenessProbe"))
}

fn evictions(t: &Trial) -> Result<()> {
    let cluster = set_up(t)?;
    let agent = Agent::start(t, "")?;
    let writes = format!("dd if=/dev/zero of=/data/file bs=1M count=4; {ENDS_ON_SIGTERM}");
    let storing = |name, limit| {
        with_empty_dir(deployment(name, &writes, memory("64Mi")), json!({"sizeLimit": limit}))
    };
    cluster.create(&[storing("full", "1Mi"), storing("roomy", "100Mi")])?;
    let wait_for_eviction = |app: &str| {
        let is_evicted = |pod: &Value| {
            pod["metadata"]["labels"]["app"] == app && pod["status"]["reason"] == "Evicted"
        };
        cluster.explained(wait_for(Duration::from_secs(240), "it is evicted", || {
            Ok(cluster.get("pods")?["items"].as_array().context("pods")?.iter().any(is_evicted))
        }))
    };
    wait_for_eviction("full")?;
    agent.wait_until_kept("evicted")?;
    ensure_causes(t, "deploy/roomy", [])?;
    delete(t, &cluster, "full")?;
    for arguments in ["deploy/full", "deploy/full --history-dir /none"] {
        ensure_causes(t, arguments, [("evicted", "", &["storage limit", "sizeLimit"])])?;
    }
    ensure!(note_text(t, "tree")?.contains("less than 1Mi of memory"), "tree lacks the threshold");

    // No controller is to replace the pod, which the node would only reject.
    t.sh("systemctl stop kube-controller-manager
        sed -i 's/memory.available: 1Mi/memory.available: 95%/' /var/lib/kubelet/config.yaml; systemctl restart kubelet")?;
    wait_for_eviction("roomy")?;
    wait_until("the agent has it", || {
        Ok(agent.kept()?.iter().any(|it| it.starts_with("roomy") && it.ends_with("evicted")))
    })?;
    let [eviction] =
        ensure_causes(t, "deploy/roomy", [("evicted", "", &["available memory", "no OOM kill"])])?;
    ensure_eq("the level", &eviction["level"], &json!("node"))
}

fn no_request(t: &Trial) -> Result<()> {
    let cluster = set_up(t)?;
    let spins = format!("for i in 1 2 3; do sh -c '{SPIN}' & done; wait");
    cluster.create(&[
        deployment("meek", SPIN, json!({})),
        deployment("busy", &spins, json!({"requests": {"cpu": "1"}})),
    ])?;
    cluster.kubectl(&[
        "wait",
        "--for=condition=Available",
        "--timeout=300s",
        "deployment",
        "--all",
    ])?;
    let class = "/kubepods.slice/kubepods-besteffort.slice";
    ensure_causes(
        t,
        "deploy/meek",
        [("cpu-starved", class, &["default/busy-", "resources.requests.cpu"])],
    )?;
    ensure_causes(t, "deploy/busy", []).map(drop)
}

fn sandbox_and_resize(t: &Trial) -> Result<()> {
    let site = Site::under(t, Shim::Stock)?;
    let cluster = site.cluster.as_ref().context("a cluster")?;
    let wish = |name| Wish { name, mebibytes: Some(64), ..Default::default() };
    let [stuck, resized] = site.start(["stuck", "resized"].map(wish))?;
    stuck.run("dd if=/dev/zero bs=40M count=1 | sleep 1000")?;
    wait_until("it has its memory", || Ok(stuck.own.memory_used()? > 40 * MIB))?;
    let shrunk = json!([{"name": "app", "resources": {"limits": {"memory": "24Mi"}, "requests": {"memory": "24Mi"}}}]);
    ["stuck", "resized"].iter().try_for_each(|name| cluster.resize(name, shrunk.clone()))?;
    cluster.explained(wait_until("one is resized, and the other refused", || {
        Ok(resized.own.memory()? == 24 * MIB
            && cluster.get("pod/stuck")?["status"]["conditions"]
                .to_string()
                .contains("cannot decrease"))
    }))?;
    ensure_causes(t, "stuck", [("resize-stuck", &stuck.own.path, &["to 24Mi", "still has 64Mi"])])?;
    ensure_causes(t, "resized", [])?;

    cluster.create(&[deployment("tiny", ENDS_ON_SIGTERM, memory("128Ki"))])?;
    wait_until("its sandbox is killed", || Ok(t.sh("dmesg")?.contains("Killed process")))?;
    let [kill] = ensure_causes(
        t,
        "deploy/tiny",
        [("oom-killed", "", &["the pod's sandbox", "128Ki", "too small"])],
    )?;
    ensure!(
        kill["level"] == "pod" && kill["bound_by"].to_string().contains("burstable-pod"),
        "{kill}"
    );
    Ok(())
}
