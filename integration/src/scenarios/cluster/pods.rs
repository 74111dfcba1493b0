//! From `helm install` to pods of every kind, beside a stock pod.

use super::{App, INSTALLING, ensure_exec_and_logs, ensure_stats, pod};
use crate::cluster::Cluster;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] =
    &[Scenario::single("cluster/pods", pods).long_on(&["cluster", "cluster-1.34"])];

const OURS: Option<&str> = Some("cgward");
const SHORT_PERIOD: &str = "
    printf 'cpuCFSQuotaPeriod: 5ms\nfeatureGates: {CustomCPUCFSQuotaPeriod: true}\n' >>/var/lib/kubelet/config.yaml
    systemctl restart kubelet";

fn pods(t: &Trial) -> Result<()> {
    let cluster = Cluster::of(t)?;
    cluster.load_image("")?;
    cluster.run(&[pod("stock", None, json!({}))])?;
    cluster.release("install", INSTALLING)?;
    each_class(t, &cluster, 100_000).context("with the default period")?;
    App::of(t, &cluster, "stock")?.ensure_shim("runc")?;
    t.sh(SHORT_PERIOD)?;
    each_class(t, &cluster, 5000).context("with cpuCFSQuotaPeriod: 5ms")?;
    refusal(t, &cluster)
}

fn each_class(t: &Trial, cluster: &Cluster, period: i64) -> Result<()> {
    let names = ["guaranteed", "burstable", "besteffort"].map(|class| format!("{class}-{period}"));
    let limits =
        |milli: i64, mib: i64| json!({"cpu": format!("{milli}m"), "memory": format!("{mib}Mi")});
    let mut pods = [
        pod(&names[0], OURS, json!({"limits": limits(600, 64)})),
        pod(&names[1], OURS, json!({"requests": limits(10, 16), "limits": limits(1500, 48)})),
        pod(&names[2], OURS, json!({})),
    ];
    pods[0]["spec"]["hostNetwork"] = json!(false);
    pods[1]["spec"]["initContainers"] =
        json!([{"name": "init", "image": IMAGE, "command": ["echo", "first"]}]);
    cluster.run(&pods)?;

    let quota = |milli: i64| (milli * period / 1000, period);
    let expected = [
        ("Guaranteed", quota(600), 64 * MIB),
        ("Burstable", quota(1500), 48 * MIB),
        ("BestEffort", (-1, 100_000), i64::MAX),
    ];
    let (mut apps, mut slices) = (Vec::new(), Vec::new());
    for (name, (class, cpu, memory)) in names.iter().zip(expected) {
        let (app, object) = (App::of(t, cluster, name)?, cluster.get(&format!("pod/{name}"))?);
        app.ensure_shim("cgward")?;
        ensure_eq("the class", &object["status"]["qosClass"], &json!(class))?;
        let cgroup = Cgroup::of_process(t, app.pid)?;
        let uid = object["metadata"]["uid"].as_str().context("a uid")?.replace('-', "_");
        let slice = cgroup.path.split('/').find(|part| part.ends_with(&format!("pod{uid}.slice")));
        slices.push(
            slice
                .with_context(|| format!("{name} runs outside its pod, in {}", cgroup.path))?
                .to_owned(),
        );
        ensure_eq(name, (cgroup.cpu()?, cgroup.memory()?), (cpu, memory))?;
        apps.push((app, cgroup));
    }
    ensure_eq(
        "the init container's log",
        cluster.kubectl(&["logs", &names[1], "-c", "init"])?.as_str(),
        "first",
    )?;
    ensure_exec_and_logs(cluster, &names[0])?;

    let (before, cgroup) = &apps[0];
    let resources = json!({"requests": limits(700, 96), "limits": limits(700, 96)});
    cluster.resize(&names[0], json!([{"name": "app", "resources": resources}]))?;
    cluster.explained(wait_until("the kubelet reports the resize", || {
        let pod = cluster.get(&format!("pod/{}", names[0]))?;
        Ok(pod["status"]["containerStatuses"][0]["resources"] == resources
            && cgroup.memory()? == 96 * MIB)
    }))?;
    t.shake(&[&slices[0]])?;
    ensure_eq(
        "after the resize and the shake",
        (cgroup.cpu()?, cgroup.memory()?),
        (quota(700), 96 * MIB),
    )?;
    ensure_eq("the resized container", &App::of(t, cluster, &names[0])?, before)?;
    t.note(format!("resized in place to cpu.max {:?}", cgroup.read("cpu.max")?));
    ensure_stats(cluster, &[&names[0], &names[1], &names[2], "stock"])
}

fn refusal(t: &Trial, cluster: &Cluster) -> Result<()> {
    t.configure("[rules]\ndurability = \"refuse\"\n")?;
    t.write("/etc/systemd/system/cri-containerd-.scope.d/99-site.conf", "[Scope]\nMemoryMax=2G\n")?;
    let mut refused = pod("refused", OURS, json!({"limits": {"memory": "64Mi"}}));
    refused["spec"]["restartPolicy"] = json!("Never");
    cluster.create(&[refused])?;
    let failed = ["wait", "pod/refused", "--for=jsonpath={.status.phase}=Failed", "--timeout=90s"];
    cluster.explained(cluster.kubectl(&failed))?;

    let events = t.cgward("events --pod refused")?;
    let event = events.findings().iter().find(|event| event["action"] == "refused");
    let event = event.with_context(|| format!("no refusal in {}", events.json))?;
    let text = |field: &str| event[field].as_str().unwrap_or("?");
    let line = format!("cgward: durability: {}; {}", text("message"), text("remedy"));
    let description = cluster.kubectl(&["describe", "pod", "refused"])?;
    ensure!(description.contains(&line), "the description lacks {line:?}:\n{description}");
    t.note(format!("kubectl describe pod shows: {line}"));
    Ok(())
}
