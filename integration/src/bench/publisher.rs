//! What the publisher of Events costs a node, idle and at the highest rate that the agent allows.

use anyhow::Result;
use serde_json::json;

use super::agent::watch;
use super::table;
use crate::cluster::Cluster;
use crate::scenarios::cluster::pod;
use crate::trial::{Trial, wait_until};

const SECONDS: u64 = 60;

pub fn measure(t: &Trial) -> Result<()> {
    let cluster = Cluster::of(t)?;
    cluster.load_image("")?;
    cluster.release("install", "events.enabled=true")?;
    let pid = t.sh("pidof cgward-publisher")?.parse()?;
    let rows = |state: &str| {
        let [(cpu, memory)] = watch(t, [pid], SECONDS)?;
        table::row(&format!("The publisher's CPU {state}, ms in a minute"), None, &[vec![cpu]]);
        table::row(&format!("Its PSS {state}, KiB"), None, &[memory]);
        anyhow::Ok(())
    };
    rows("when idle")?;
    let hog = |number: u8| {
        let mut hog = pod(&format!("hog-{number}"), None, json!({"limits": {"memory": "16Mi"}}));
        hog["spec"]["restartPolicy"] = json!("Never");
        hog["spec"]["containers"][0]["command"][2] = json!("dd if=/dev/zero of=/dev/null bs=40M");
        hog
    };
    cluster.create(&Vec::from_iter((0..10).map(hog)))?;
    wait_until("the first kill", || Ok(t.sh("grep oom_kill /proc/vmstat")? != "oom_kill 0"))?;
    rows("in a storm")
}
