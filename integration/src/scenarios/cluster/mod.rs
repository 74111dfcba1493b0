//! The Helm chart, and pods under a real Kubernetes.

pub mod events;
pub mod healthy_pods;
pub mod in_a_container;
pub mod monitoring;
pub mod node_label;
pub mod nri;
pub mod plugin;
pub mod pods;
pub mod release;
pub mod rollout;
pub mod values;

use crate::cluster::Cluster;
use crate::prelude::*;

const IDLE: &str = "exec sleep 2000000000";
const INSTALLING: &str = "install.enabled=true,install.restartContainerd=true";

/// A pod whose container `app` logs the pod's name. The node's network is quicker to set up.
pub fn pod(name: &str, class: Option<&str>, resources: Value) -> Value {
    let script = format!("echo I am {name}; exec sleep 2000000000");
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "runtimeClassName": class,
        "hostNetwork": true,
        "automountServiceAccountToken": false,
        "containers": [{"name": "app", "image": IMAGE, "command": ["sh", "-c", script], "resources": resources}],
    }})
}

/// A pod on this node whose container runs `script`, in an emptyDir.
fn running(name: &str, node: &str, script: &str, limits: Value) -> Value {
    let mut pod = pod(name, None, json!({"limits": limits}));
    let spec = &mut pod["spec"];
    (spec["nodeName"], spec["terminationGracePeriodSeconds"]) = (json!(node), json!(1));
    spec["volumes"] = json!([{"name": "data", "emptyDir": {}}]);
    let app = &mut spec["containers"][0];
    (app["command"][2], app["workingDir"]) = (json!(script), json!("/data"));
    app["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    pod
}

/// Switches NRI on, which containerd 1.7 has off.
fn switch_nri_on(cluster: &Cluster, node: &str) -> Result<()> {
    cluster.on(node, &crate::plugin::switching_nri_on(crate::plugin::PATIENT)).map(drop)
}

fn runtime_class(name: &str, handler: &str) -> Value {
    json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": handler})
}

/// Puts the programs on the node without the chart, and perhaps the handler with its RuntimeClass.
pub fn install(t: &Trial, cluster: &Cluster, with_handler: bool) -> Result<()> {
    t.sh("cp /lab/product/* /usr/local/bin/")?;
    if with_handler {
        t.sh("cgward install --restart")?;
        cluster.create(&[runtime_class("cgward", "cgward")])?;
    }
    Ok(())
}

/// Stops the kubelet's process, so that it rewrites no cgroup between two looks at them.
pub fn hold_still(t: &Trial) -> Result<()> {
    t.sh("pkill -STOP -x kubelet").map(drop)
}

/// A kubelet counts the node's huge pages only when it starts.
pub fn provide_huge_pages(t: &Trial, cluster: Option<&Cluster>) -> Result<()> {
    t.sh("echo 8 >/proc/sys/vm/nr_hugepages")?;
    let Some(cluster) = cluster else { return Ok(()) };
    t.sh("systemctl restart kubelet")?;
    cluster.explained(wait_until("the node offers huge pages", || {
        Ok(cluster.get("node/lab")?["status"]["allocatable"]["hugepages-2Mi"] == "16Mi")
    }))
}

/// A pod's running `app`, as the node sees it.
#[derive(Debug, PartialEq)]
struct App {
    id: String,
    pid: u32,
    shim_pid: String,
    shim: String,
}

impl App {
    fn of(t: &Trial, cluster: &Cluster, pod: &str) -> Result<Self> {
        let status = &cluster.get(&format!("pod/{pod}"))?["status"]["containerStatuses"][0];
        ensure!(
            status["ready"] == true && status["restartCount"] == 0,
            "{pod} is disturbed: {status}"
        );
        let id = status["containerID"].as_str().and_then(|id| id.strip_prefix("containerd://"));
        let id = id.context("a container id")?.to_owned();
        let pid = t.cri.crictl_json(&["inspect", &id])?["info"]["pid"].as_u64().context("a pid")?;
        let process = t.read(format!("/proc/{pid}/status"))?;
        let shim_pid =
            process.lines().find_map(|line| line.strip_prefix("PPid:")).context("a parent")?;
        let shim_pid = shim_pid.trim().to_owned();
        let command = t.read(format!("/proc/{shim_pid}/cmdline"))?;
        let shim = command.split('\0').next().and_then(|path| path.rsplit('/').next());
        Ok(Self { id, pid: pid.try_into()?, shim_pid, shim: shim.context("a name")?.to_owned() })
    }

    fn ensure_shim(&self, name: &str) -> Result<()> {
        ensure_eq("the shim", &self.shim, &format!("containerd-shim-{name}-v2"))
    }
}

fn ensure_exec_and_logs(cluster: &Cluster, pod: &str) -> Result<()> {
    let answer =
        cluster.kubectl(&["exec", pod, "-c", "app", "--", "sh", "-c", "echo $((6 * 7))"])?;
    ensure_eq("exec", answer.as_str(), "42")?;
    ensure_eq("the log", cluster.kubectl(&["logs", pod, "-c", "app"])?, format!("I am {pod}"))
}

/// The kubelet's own figures for each pod's `app`.
fn ensure_stats(cluster: &Cluster, pods: &[&str]) -> Result<()> {
    wait_until("the kubelet's stats show the containers", || {
        let summary = cluster.get_raw("/api/v1/nodes/lab/proxy/stats/summary")?;
        let summary: Value = serde_json::from_str(&summary)?;
        let shows = |name: &&str| {
            let mut all = summary["pods"].as_array().into_iter().flatten();
            let pod = all.find(|pod| pod["podRef"]["name"] == *name);
            pod.and_then(|pod| pod["containers"].as_array()).into_iter().flatten().any(|app| {
                let figures =
                    [&app["cpu"]["usageCoreNanoSeconds"], &app["memory"]["workingSetBytes"]];
                app["name"] == "app" && figures.iter().all(|figure| figure.as_u64() > Some(0))
            })
        };
        Ok(pods.iter().all(shows))
    })
}
