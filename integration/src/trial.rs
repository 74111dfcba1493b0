//! One run of a scenario: on one node, with one shim.

use std::ops::Deref;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cri::{Cri, PodBuilder, Runtime, Shim};
use crate::guest::Guest;
use crate::nodes::Node;
use crate::plugin::{PATIENT, Plugin};
use crate::reference;

pub const MIB: i64 = 1 << 20;

/// What stands between containerd and the runtime in a trial.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Setup {
    Stock,
    Cgward,
    /// The stock shim, with cgward's NRI plugin.
    Nri,
}

/// Dereferences to the [`Guest`], for commands and files.
pub struct Trial {
    pub node: &'static Node,
    pub shim: Shim,
    pub has_plugin: bool,
    pub(crate) has_reference: bool,
    pub cri: Cri,
    guest: Guest,
    long: bool,
    notes: Mutex<Vec<String>>,
}

impl Deref for Trial {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.guest
    }
}

/// What `cgward … --output json` answered.
#[derive(Debug)]
pub struct Report {
    pub code: i32,
    pub json: Value,
}

impl Report {
    /// For pods that ask for a memory protection which, as on most nodes, no ancestor grants.
    pub fn findings_but_void_protections(&self) -> Vec<&Value> {
        let is_void = |it: &Value| {
            it["id"] == "ancestor-tighter"
                && ["memory.min", "memory.low"].iter().any(|file| it["resource"] == *file)
        };
        self.findings().iter().filter(|it| !is_void(it)).collect()
    }

    pub fn findings(&self) -> &[Value] {
        self.json["findings"].as_array().map_or(&[], Vec::as_slice)
    }
}

impl Trial {
    pub fn new(guest: Guest, node: &'static Node, setup: Setup, long: bool) -> Result<Self> {
        let shim = if setup == Setup::Cgward { Shim::Cgward } else { Shim::Stock };
        let (has_plugin, cri) = (setup == Setup::Nri, Cri::new(&guest)?);
        let trial = Self {
            node,
            shim,
            has_plugin,
            has_reference: false,
            cri,
            guest,
            long,
            notes: Mutex::default(),
        };
        if has_plugin {
            Plugin(&trial).set_up(PATIENT)?;
        }
        Ok(trial)
    }

    /// A pod of this trial's shim: systemd on both sides where the node has it, and no limits.
    pub fn pod(&self) -> PodBuilder<'_> {
        PodBuilder::new(self)
    }

    /// Whether the trial is without cgward, in either form.
    pub fn is_stock(&self) -> bool {
        self.shim == Shim::Stock && !self.has_plugin
    }

    /// The crun of Debian 11 and 12 does not know the version of containerd 2's specs.
    pub fn can_run(&self, runtime: Runtime) -> bool {
        runtime != Runtime::Crun || !["v1-2.0", "v2-247"].contains(&self.node.name)
    }

    /// `quick` under `make test`, `long` under `make test-all`.
    pub fn scale<T>(&self, quick: T, long: T) -> T {
        if self.long { long } else { quick }
    }

    /// Records an observation, which is printed under the outcome.
    pub fn note(&self, text: impl Into<String>) {
        self.notes.lock().expect("pushing does not panic").push(text.into());
    }

    pub(crate) fn into_notes(self) -> Vec<String> {
        self.notes.into_inner().unwrap_or_default()
    }

    pub fn configure(&self, toml: &str) -> Result<()> {
        self.write("/etc/cgward/config.toml", toml)
    }

    /// Replaces the script that the `Runtime::Wrapper` handlers run in place of runc.
    pub fn set_wrapper(&self, script: &str) -> Result<()> {
        self.write_program("/usr/local/bin/runc-wrapper", script)
    }

    /// Runs `cgward ARGUMENTS --output json`.
    pub fn cgward(&self, arguments: &str) -> Result<Report> {
        let report = self.report_of("cgward", arguments)?;
        if self.has_reference && arguments.starts_with("drift") {
            reference::compare(self, arguments, &report)?;
            // Only without options does it trust the files.
            if arguments != "drift" {
                reference::compare(self, "drift", &self.report_of("cgward", "drift")?)?;
            }
        }
        Ok(report)
    }

    pub(crate) fn report_of(&self, program: &str, arguments: &str) -> Result<Report> {
        let output = self.try_sh(format!("exec {program} {arguments} --output json"))?;
        let json = serde_json::from_str(&output.stdout);
        let json = json.with_context(|| format!("cgward {arguments}: {output:?}"))?;
        Ok(Report { code: output.code, json })
    }

    /// "The shake": reloads systemd, then starts a scope in each of `slices`. A reload alone often
    /// changes nothing; the new scope makes systemd rewrite the cgroup files of the units there.
    pub fn shake(&self, slices: &[&str]) -> Result<()> {
        self.sh("systemctl daemon-reload")?;
        self.realize(slices)
    }

    /// The second half of the shake.
    pub fn realize(&self, slices: &[&str]) -> Result<()> {
        let script = r#"for slice; do systemd-run --quiet --scope --slice="$slice" true; done"#;
        self.sh_with(script, slices).map(drop)
    }

    /// A pod's shim is the parent of its sandbox's process.
    pub fn shim_of(&self, pod_id: &str) -> Result<u32> {
        let sandbox = self.cri.crictl_json(&["inspectp", pod_id])?["info"]["pid"].take();
        let status = self.read(format!("/proc/{sandbox}/status"))?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"));
        Ok(parent.context("a status without PPid")?.trim().parse()?)
    }

    /// Returns once containerd serves CRI, as after a restart.
    pub fn wait_for_containerd(&self) -> Result<()> {
        wait_until("containerd serves CRI", || Ok(self.cri.crictl(&["pods", "--quiet"]).is_ok()))
    }

    /// No process, mount, socket, cgroup, unit or state of any container or shim remains.
    pub fn ensure_nothing_left(&self) -> Result<()> {
        self.ensure_no_leftovers(&[], "")
    }

    /// No mount, cgroup, unit or state of this container remains.
    pub fn ensure_nothing_left_of(&self, id: &str) -> Result<()> {
        self.ensure_nothing_left_but(id, "")
    }

    /// The same, except for one line of what `leftovers.sh` lists.
    pub fn ensure_nothing_left_but(&self, id: &str, allowed: &str) -> Result<()> {
        self.ensure_no_leftovers(&[id], allowed)
    }

    fn ensure_no_leftovers(&self, id: &[&str], allowed: &str) -> Result<()> {
        let mut left = String::new();
        // A shim exits, and systemd collects a scope, a moment after the call that ends them.
        let gone = wait_for(Duration::from_secs(30), "nothing is left", || {
            left = self.sh_with(include_str!("../guest/tools/leftovers.sh"), id)?;
            Ok(left.is_empty() || left == allowed)
        });
        gone.with_context(|| format!("left behind:\n{left}"))
    }
}

/// Polls until `holds`, for as long as the slowest step may take on a busy emulated guest.
pub fn wait_until(what: &str, holds: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(Duration::from_secs(90), what, holds)
}

pub fn wait_for(
    limit: Duration,
    what: &str,
    mut holds: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let started = Instant::now();
    while !holds()? {
        ensure!(started.elapsed() < limit, "waited {} s until {what}", limit.as_secs());
        thread::sleep(
            (started.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_secs(1)),
        );
    }
    Ok(())
}

/// Maps `items` on `width` threads, keeping their order. No item is begun after one has failed.
pub fn in_parallel<I: Send, O: Send>(
    width: usize,
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<O> + Sync,
) -> Result<Vec<O>> {
    let queue = Mutex::new(items.into_iter().enumerate().collect::<Vec<_>>().into_iter());
    let queue = || queue.lock().expect("taking an item does not panic");
    let worker = || {
        let run =
            |(index, item)| (index, work(item).inspect_err(|_| queue().by_ref().for_each(drop)));
        std::iter::from_fn(|| queue().next()).map(run).collect::<Vec<_>>()
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..width).map(|_| scope.spawn(worker)).collect();
        let joined = workers.into_iter().map(|worker| worker.join());
        joined
            .flat_map(|done| done.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
