//! Causes as Kubernetes Events, under the stock shim.

use std::time::Duration;

use super::{App, IDLE, running};
use crate::cluster::Cluster;
use crate::prelude::*;
use crate::scenarios::incidents::HOG;
use crate::trial::wait_for;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("cluster/events/causes", causes).long_on(&["cluster"]),
    Scenario::single("cluster/events/series", series).long_on(&["cluster"]),
];

/// Longer than the waits of a series that has been published twice.
const PATIENCE: Duration = Duration::from_secs(200);

fn set_up(t: &Trial) -> Result<Cluster<'_>> {
    let cluster = Cluster::of(t)?;
    cluster.load_image("")?;
    cluster.release("install", "events.enabled=true,agent.intervalSeconds=10")?;
    Ok(cluster)
}

/// Ours about this Pod or Node, with this reason.
fn events(cluster: &Cluster, name: &str, reason: &str) -> Result<Vec<Value>> {
    let fields =
        format!("--field-selector=source=cgward,involvedObject.name={name},reason={reason}");
    let list: Value =
        serde_json::from_str(&cluster.kubectl(&["get", "events", "-A", &fields, "-o=json"])?)?;
    Ok(list["items"].as_array().cloned().unwrap_or_default())
}

/// Waits until there is one such Event, with this count.
fn wait_for_event(cluster: &Cluster, name: &str, reason: &str, count: u64) -> Result<Value> {
    let mut found = Vec::new();
    let waited = wait_for(PATIENCE, &format!("{name} has {reason} {count} times"), || {
        found = events(cluster, name, reason)?;
        Ok(found.iter().filter_map(|it| it["count"].as_u64()).sum::<u64>() >= count)
    });
    cluster.explained(waited.with_context(|| json!(found)))?;
    ensure!(found.len() == 1 && found[0]["count"] == count, "{:#}", json!(found));
    Ok(found.remove(0))
}

fn causes(t: &Trial) -> Result<()> {
    let cluster = set_up(t)?;
    ensure_least_rights(t, &cluster)?;
    cluster.typed(
        "kubectl create role reader --verb=get,list --resource=pods,events
        kubectl create rolebinding reader --role=reader --user=owner",
    )?;
    let thrash = "dd if=/dev/zero of=file bs=1M count=48 oflag=direct; while :; do cat file >/dev/null; done";
    let small = || json!({"memory": "24Mi"});
    for (name, script, limits, id, reason, words) in [
        (
            "hog",
            HOG,
            small(),
            "oom-killed",
            "OomKilled",
            ["limit of 24Mi fired", "resources.limits.memory"],
        ),
        (
            "reader",
            thrash,
            small(),
            "memory-thrashing",
            "MemoryThrashing",
            ["limit of 24Mi", "resources.limits.memory"],
        ),
        (
            "spinner",
            "while :; do :; done",
            json!({"cpu": "100m"}),
            "cpu-throttled",
            "CpuThrottled",
            ["limit of 100m", "resources.limits.cpu"],
        ),
    ] {
        let mut pod = running(name, "lab", script, limits);
        pod["spec"]["restartPolicy"] = json!("Never");
        cluster.create(&[pod])?;
        let event = wait_for_event(&cluster, name, reason, 1)?;
        let described = cluster.kubectl(&["describe", "pod", name, "--as=owner"])?;
        let line = described.lines().find(|line| line.contains(reason) && line.contains("cgward"));
        ensure!(line.is_some_and(|line| words.iter().all(|it| line.contains(it))), "{described}");

        let log = cluster.kubectl(&["logs", "daemonset/cgward", "--timestamps"])?;
        let known = log.lines().find(|line| line.contains(id) && line.contains(name));
        let known = known.and_then(|line| line.split(' ').next()).context(log.clone())?;
        let created = event["metadata"]["creationTimestamp"].as_str().context("a time")?;
        let delay = t.sh(format!("echo $(($(date -d {created} +%s) - $(date -d {known} +%s)))"))?;
        t.note(format!("after {delay} s: {}", line.unwrap_or_default().trim()));
        ensure!(delay.parse::<i64>()? <= 15, "it took {delay} s");
        cluster.kubectl(&["delete", "pod", name])?;
    }
    a_cause_above_the_pods_names_no_neighbour(t, &cluster)
}

fn ensure_least_rights(t: &Trial, cluster: &Cluster) -> Result<()> {
    let rights = |account: &str| {
        let user = format!("--as=system:serviceaccount:default:{account}");
        let table = cluster.kubectl(&["auth", "can-i", "--list", "--no-headers", &user])?;
        anyhow::Ok(Vec::from_iter(
            table.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" ")),
        ))
    };
    let (mut ours, everyones) = (rights("cgward-events")?, rights("default")?);
    ours.retain(|right| !everyones.contains(right));
    ensure_eq("the account's rights", ours, vec!["events [] [] [create patch]".to_owned()])?;
    let holders = t.sh("for pid in $(pgrep cgward); do
            if [ -e /proc/$pid/root/var/run/secrets/kubernetes.io/serviceaccount/token ]; then
                echo $(awk '/^(Name|Uid|CapEff)/ { print $2 }' /proc/$pid/status)
            fi
        done")?;
    ensure_eq("who has a token", holders.as_str(), "cgward-publishe 59643 0000000000000000")
}

/// The limit of their QoS class kills one namespace's pod, while another's holds memory too.
fn a_cause_above_the_pods_names_no_neighbour(t: &Trial, cluster: &Cluster) -> Result<()> {
    cluster.typed("kubectl create namespace secret; kubectl -n secret wait --for=create serviceaccount/default")?;
    let holds = "dd if=/dev/zero bs=12M count=1 | sleep 2000000000";
    let mut neighbour = running("neighbour", "lab", holds, json!({}));
    neighbour["metadata"]["namespace"] = json!("secret");
    cluster.create(&[neighbour])?;
    cluster.kubectl(&[
        "wait",
        "-n=secret",
        "pod/neighbour",
        "--for=condition=Ready",
        "--timeout=300s",
    ])?;
    cluster.run(&[running("victim", "lab", IDLE, json!({}))])?;
    t.sh("systemctl set-property --runtime kubepods-besteffort.slice MemoryMax=48M")?;
    ensure!(
        cluster.kubectl(&["exec", "victim", "--", "sh", "-c", HOG]).is_err(),
        "it was not killed"
    );
    for name in ["victim", "lab"] {
        let message = wait_for_event(cluster, name, "OomKilled", 1)?["message"].to_string();
        ensure!(
            message.contains("QoS class")
                && !message.contains("neighbour")
                && !message.contains("secret"),
            "{message}"
        );
        t.note(format!("{name}: {message}"));
    }
    let why = String::from_utf8(cluster.plugin(&["why", "victim"])?.stdout)?;
    ensure!(why.contains("secret/neighbour"), "there was no name to leave out: {why}");
    let described = cluster.kubectl(&["describe", "node", "lab"])?;
    ensure!(described.contains("OomKilled"), "{described}");
    Ok(())
}

fn series(t: &Trial) -> Result<()> {
    // A hundred restarts would take eight hours. Clearing `memory.oom.group` by hand is not enough,
    // since a recent runc also has systemd stop the container.
    t.sh("echo 'singleProcessOOMKill: true' >>/var/lib/kubelet/config.yaml; systemctl restart kubelet")?;
    let cluster = set_up(t)?;
    let pods = ["looping", "unheard"];
    let kills = format!(
        "while :; do until [ -e go ]; do sleep 1; done; n=$(cat go); rm go; for i in $(seq $n); do {HOG}; done; touch done; done"
    );
    cluster.run(&pods.map(|name| running(name, "lab", &kills, json!({"memory": "16Mi"}))))?;
    let [looping, unheard] = pods.map(|name| App::of(t, &cluster, name).map(|app| app.pid));
    let (looping, unheard) = (looping?, unheard?);
    let kill = |pid: u32, count: u32| {
        let data = format!("/proc/{pid}/root/data");
        t.sh(format!("cd {data}; rm -f done; echo {count} >next; mv next go; until [ -e done ]; do sleep 1; done"))
    };
    kill(looping, 100)?;
    wait_for_event(&cluster, "looping", "OomKilled", 100)?;
    let metrics = cluster.get_raw("/metrics")?;
    let applied = metrics.lines().filter(|line| {
        ["apiserver_request_total{", r#"resource="events""#, r#"verb="APPLY""#]
            .iter()
            .all(|it| line.contains(it))
    });
    let calls: u64 = applied.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum();
    t.note(format!("100 kills made {calls} calls"));
    ensure!((1..=5).contains(&calls), "{calls} calls");

    t.sh("systemctl kill --signal KILL kube-apiserver; systemctl stop kube-apiserver")?;
    kill(unheard, 3)?;
    let agent = || t.cri.crictl(&["ps", "--quiet", "--name", "agent"]);
    let first = agent()?;
    wait_until("the agent has gone on without the API server", || {
        Ok(t.sh(format!("crictl logs {first} 2>&1"))?.contains("default/unheard")
            && t.sh("crictl logs $(crictl ps -q --name publisher) 2>&1")?.contains("Events wait"))
    })?;
    t.cri.crictl(&["stop", "--timeout", "60", &first])?;
    kill(unheard, 2)?;
    wait_until("the agent is back", || Ok(!agent()?.is_empty()))?;
    t.sh("systemctl start kube-apiserver")?;
    wait_for(PATIENCE, "the API server is back", || Ok(cluster.get_raw("/readyz").is_ok()))?;
    wait_for_event(&cluster, "unheard", "OomKilled", 5)?;

    let cgroup = Cgroup::of_process(t, looping)?;
    for (value, reason) in [("max", "LimitLost"), ("16M", "LimitRestored")] {
        cgroup.write("memory.max", value)?;
        t.note(wait_for_event(&cluster, "looping", reason, 1)?["message"].to_string());
    }
    wait_for_event(&cluster, "looping", "OomKilled", 100)?;
    wait_for_event(&cluster, "unheard", "OomKilled", 5).map(drop)
}
