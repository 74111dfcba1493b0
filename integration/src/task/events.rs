//! The task events that reach containerd.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::NAMESPACE;
use crate::trial::{Trial, wait_for, wait_until};

const FILE: &str = "/tmp/events";

pub struct EventLog<'t>(&'t Trial);

impl<'t> EventLog<'t> {
    pub fn start(t: &'t Trial) -> Result<Self> {
        t.sh(format!("ctr -n {NAMESPACE} events >{FILE} 2>&1 </dev/null &"))?;
        // The subscription is in place once it reports an event of our own making.
        wait_until("ctr hears events", || {
            t.sh(format!("ctr namespaces label {NAMESPACE} probe=1"))?;
            Ok(t.read(FILE)?.contains("/namespaces/update"))
        })?;
        Ok(Self(t))
    }

    /// Waits for the container's deletion, then gives each of its events as a topic, an exec's id
    /// and a non-zero exit code, such as `exit probe 3`.
    pub fn of(&self, id: &str) -> Result<Vec<String>> {
        self.until(id, |event| event.starts_with("delete"))
    }

    /// The container's events so far, once one of them is `awaited`.
    pub fn until(&self, id: &str, awaited: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let mut events: Vec<String> = Vec::new();
        let mut heard = String::new();
        wait_for(Duration::from_secs(20), &format!("containerd hears the event of {id}"), || {
            heard = self.0.read(FILE)?;
            events = heard.lines().filter_map(|line| summarize(line, id)).collect();
            Ok(events.iter().any(|event| awaited(event)))
        })
        .context(heard)?;
        Ok(events)
    }
}

fn summarize(line: &str, id: &str) -> Option<String> {
    let (topic, json) = line.split_once(" /tasks/")?.1.split_once(' ')?;
    let event: Value = serde_json::from_str(json).ok()?;
    let exec = event["exec_id"].as_str().or(event["id"].as_str()).filter(|exec| *exec != id);
    let code = event["exit_status"].as_u64().map(|code| code.to_string());
    let words = [Some(topic), exec, code.as_deref()].into_iter().flatten();
    (event["container_id"] == id).then(|| words.collect::<Vec<_>>().join(" "))
}
