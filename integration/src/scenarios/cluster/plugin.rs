//! `kubectl cgward`, through an agent that only observes.

use super::pod;
use crate::cluster::Cluster;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] =
    &[Scenario::single("cluster/plugin", plugin).long_on(&["cluster"])];

fn plugin(t: &Trial) -> Result<()> {
    let cluster = Cluster::of(t)?;
    cluster.load_image("")?;
    cluster.release("install", "agent.podMetrics=true,agent.intervalSeconds=5")?;
    let mut hog = pod("hog", None, json!({"limits": {"memory": "24Mi"}}));
    hog["spec"]["restartPolicy"] = json!("Never");
    hog["spec"]["containers"][0]["command"][2] = json!("exec dd if=/dev/zero of=/dev/null bs=40M");
    cluster.create(&[hog])?;
    cluster.kubectl(&[
        "wait",
        "pod/hog",
        "--for=jsonpath={.status.phase}=Failed",
        "--timeout=300s",
    ])?;

    for (arguments, code, expected) in [
        (&["why", "hog"][..], 1, "the container's memory limit of 24Mi fired"),
        (&["why", "default/hog/app", "-o", "json"], 1, r#""id": "oom-killed""#),
        (&["why"], 1, "default/hog/app  lab   oom-killed"),
        (&["why", "ds/cgward"], 0, "On the node lab:"),
        (&["doctor"], 0, "it answers, with"),
        (&["events", "--since=1h"], 0, "No events."),
        (&["tree"], 0, "/agent "),
        (&["drift", "--node", "lab"], 0, "of 1 running containers"),
        (&["drift", "--node=elsewhere"], 2, "no agent runs on the node elsewhere"),
        (&["why", "hogg"], 64, "The nearest: default/hog"),
    ] {
        let output = cluster.plugin(arguments)?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(
            output.status.code() == Some(code) && text.contains(expected),
            "{arguments:?}: {}\n{text}",
            output.status
        );
    }
    // Without the plugin, too, the agent's container answers for the node.
    let inside = |command| cluster.kubectl(&["exec", "ds/cgward", "--", "cgward", command]);
    let event = json!({"version": 1, "time": 1, "container_id": "c", "id": "driver",
        "status": "warn", "message": "on the node", "action": "reported"});
    t.write("/run/cgward/events.jsonl", format!("{event}\n"))?;
    let (events, doctor) = (inside("events")?, inside("doctor")?);
    ensure!(events.contains("on the node"), "events said: {events}");
    ensure!(doctor.contains("it answers, with"), "doctor said: {doctor}");

    let agent = cluster.kubectl(&[
        "get",
        "pod",
        "--selector=app.kubernetes.io/name=cgward",
        "-o=jsonpath={.items[0].metadata.name}",
    ])?;
    let series = r#"cgward_pod_oom_kills_total{namespace="default",pod="hog",level="container"} 1"#;
    cluster.explained(wait_until(series, || {
        Ok(cluster
            .get_raw(&format!("/api/v1/namespaces/default/pods/{agent}:9643/proxy/metrics"))?
            .contains(series))
    }))?;

    cluster.kubectl(&["delete", "pod", "hog"])?;
    t.sh("dmesg --clear")?;
    let of_the_past = String::from_utf8(cluster.plugin(&["why", "hog"])?.stdout)?;
    ensure!(of_the_past.contains("limit of 24Mi fired"), "of a deleted pod: {of_the_past}");

    let id = t.cri.crictl(&["ps", "--quiet", "--name", "agent"])?;
    t.cri.crictl(&["stop", "--timeout", "60", &id])?;
    let status = t.cri.crictl_json(&["inspect", &id])?["status"].take();
    ensure_eq("the agent's exit code after SIGTERM", &status["exitCode"], &json!(0))
}
