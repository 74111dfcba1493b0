//! The shim as a replacement for the stock one: its contract, and its faults.

pub mod bad_input;
pub mod checkpoint;
pub mod differential;
pub mod endings;
pub mod launch;
pub mod namespaces;
pub mod outages;
pub mod overload;
pub mod restarts;
pub mod rootfs;
pub mod soak;
pub mod stdio;

use crate::prelude::*;
use crate::task::Answer;

const SLEEP: &str = "exec sleep 100000";
const WRAPPER: &str = "/usr/local/bin/runc-wrapper";

/// A runtime that misbehaves on a verb for as long as the file `/tmp/FAULT-VERB` exists.
const FAULTY_RUNTIME: &str = r#"#!/bin/sh
for verb; do case $verb in create|start|exec|update|pause|kill|delete|state) break;; esac; done
[ ! -e /tmp/crash-$verb ] || kill -SEGV $$
[ ! -e /tmp/late-crash-$verb ] || { runc "$@"; kill -SEGV $$; }
while [ -e /tmp/hang-$verb ]; do echo $$ >/tmp/hung-$verb; sleep 0.3; done
exec runc "$@"
"#;

fn runtime_type(shim: Shim) -> &'static str {
    match shim {
        Shim::Stock => "io.containerd.runc.v2",
        Shim::Cgward => "io.containerd.cgward.v2",
    }
}

fn wait_for_file(t: &Trial, path: &str, text: &str) -> Result<()> {
    wait_until(&format!("{path} holds {text:?}"), || {
        Ok(t.read_optional(path)?.is_some_and(|content| content.contains(text)))
    })
}

/// A number from `/proc/PID/status`, such as `PPid`, or `RssAnon` in KiB.
fn status_of(t: &Trial, pid: u32, field: &str) -> Result<u32> {
    let status = t.read(format!("/proc/{pid}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    Ok(value.and_then(|value| value.split_whitespace().next()).context("no such field")?.parse()?)
}

fn ensure_fails<T: std::fmt::Debug>(answer: Answer<T>, words: &str) -> Result<()> {
    match answer {
        Err(failure) if failure.message.contains(words) => Ok(()),
        other => bail!("expected a failure that says {words:?}, got {other:?}"),
    }
}
