//! Brings what the agent knows of the node up to date, as far as it is due. Changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use cgward_guard::stamps::Stamps;
use cgward_history::History;
use cgward_host::LiveHost;
use cgward_host::record::{RECORD_DIRECTORY, Record};
use cgward_inventory::changes::{Change, Changes};
use cgward_inventory::monitor::{Monitor, Pass};
use cgward_inventory::recorder::Recorder;
use cgward_inventory::survey::Identity;
use cgward_node::doctor;
use cgward_node::root::Root;
use cgward_policy::config::Config;
use cgward_policy::drift::Drift;
use cgward_policy::event::Event;
use cgward_policy::finding::{Finding, Status};
use cgward_policy::level::Level;
use cgward_policy::usage::UNKNOWN;
use cgward_policy::usage::effects::Effects;
use tokio::time::timeout;

use super::args::Args;
use super::incidents::IncidentCounts;
use super::limits::LimitWatch;
use super::pod_events::{Figures, PodEvents};
use super::schedule::{Schedule, Work};
use super::tally::{Counts, Tally};
use super::{log, shims};
use crate::label::{self, Handler};
use crate::options::{Global, Target};
use crate::report::{Report, note};

/// Each call has its own deadline, but a node has many containers.
pub const DEADLINE: Duration = Duration::from_secs(180);

/// What the agent publishes.
#[derive(Debug, Default)]
pub struct State {
    /// `doctor`'s findings.
    pub node: Vec<Finding>,
    /// The agent's own, by the part of its work that they come from.
    pub own: BTreeMap<Part, Vec<Finding>>,
    /// `drift`'s, but for those that pass.
    pub cgroups: Vec<Drift>,
    pub checked_files: BTreeSet<String>,
    pub checked_levels: BTreeSet<Level>,
    /// Whether the last scan reached the containers, whatever it found there.
    pub is_good: bool,
    pub handler: Handler,
    pub is_handler_unused: bool,
    pub shims: BTreeMap<String, u64>,
    pub actions: Counts,
    pub effects: Effects,
    pub incidents: IncidentCounts,
    pub pod_events: Option<Figures>,
    pub config: Config,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Record,
    Doctor,
    Cgroups,
    Watches,
    Usage,
    Endings,
    History,
    Recovery,
    Repairs,
    Label,
}

impl State {
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        let cgroups = self.cgroups.iter().map(|drift| &drift.finding);
        self.node.iter().chain(self.own.values().flatten()).chain(cgroups)
    }

    /// Replaces the findings of one part.
    pub fn report(&mut self, part: Part, findings: impl IntoIterator<Item = Finding>) {
        self.own.insert(part, findings.into_iter().collect());
    }

    pub fn copy_findings(&mut self, monitor: &Monitor) {
        let findings = Report::new(monitor.findings().cloned().collect(), ());
        self.cgroups = findings.ignoring(&self.config).findings;
        self.checked_files.clone_from(&monitor.checked_files);
        self.checked_levels.clone_from(&monitor.checked_levels);
    }
}

pub fn trouble(id: &str, error: &anyhow::Error) -> Finding {
    Finding::new(id, Status::Unknown, format!("{error:#}"))
}

async fn within_deadline<T>(work: impl Future<Output = T>) -> Result<T> {
    let late = |_| anyhow!("the scan did not end within {} s", DEADLINE.as_secs());
    timeout(DEADLINE, Box::pin(work)).await.map_err(late)
}

pub struct Scanner<'a> {
    pub state: State,
    /// `None` under a sysroot, and before the first scan.
    pub monitor: Option<Monitor>,
    /// `None` under a sysroot, and for a single scan.
    pub changes: Option<Changes>,
    root: Root,
    target: &'a Target,
    global: &'a Global,
    handler: &'a str,
    record: Record,
    record_stamps: Stamps,
    tally: Tally,
    limits: LimitWatch,
    pub recorder: Recorder,
    pod_events: Option<PodEvents>,
    counts_pods: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(args: &'a Args, global: &'a Global) -> Result<Self> {
        let (target, handler, is_once) = (&args.target, args.handler.as_str(), args.once);
        let root = target.root()?;
        let history =
            (!args.no_history && !is_once).then(|| History::at(&args.history.history_dir));
        Ok(Self {
            state: State::default(),
            monitor: None,
            changes: (root.is_live() && !is_once).then(|| Changes::new(&LiveHost::TOOL)),
            record: Record::at(root.on_host(&root.resolve(Path::new(RECORD_DIRECTORY))?)),
            record_stamps: Stamps::default(),
            tally: Tally::default(),
            limits: LimitWatch::default(),
            recorder: Recorder::new(history, is_once),
            pod_events: args.publisher_uid.map(PodEvents::start).transpose()?,
            counts_pods: args.pod_metrics,
            root,
            target,
            global,
            handler,
        })
    }

    /// Returns the cgroups that it has looked at.
    pub async fn work(&mut self, work: &Work, schedule: &mut Schedule) -> BTreeSet<Identity> {
        let is_scan = work.pass >= Pass::Scan;
        let refusals = if is_scan { self.count_events() } else { Vec::new() };
        if is_scan {
            self.changes.iter_mut().for_each(|changes| changes.recover(work.pass == Pass::Full));
        }
        let has_examined = !work.examines_node || self.examine_node(schedule).await;
        let looked_at = match self.root.is_live() {
            true => self.look_at_cgroups(work).await,
            false => {
                let skipped = Finding::new("drift", Status::Skip, "needs a running node");
                self.state.report(Part::Cgroups, [skipped]);
                self.state.is_good = true;
                BTreeSet::new()
            }
        };
        self.state.is_good &= has_examined;
        if let (Some(events), Some(monitor)) = (&self.pod_events, &self.monitor)
            && !refusals.is_empty()
        {
            events.add_refusals(&refusals, &monitor.inventory.pods);
        }
        self.tell_of_limits();
        let failure = self.changes.as_ref().and_then(Changes::failure);
        if self.changes.is_none() || failure.is_some() {
            schedule.doubt_everything();
        } else if is_scan && !self.state.is_good {
            schedule.doubt_the_node();
        }
        let failure = Report::new(Vec::from_iter(failure), ()).ignoring(&self.state.config);
        self.state.report(Part::Watches, failure.findings);
        looked_at
    }

    /// A finding that is absent means that the limit holds only if every cgroup was looked at.
    pub fn tell_of_limits(&self) {
        if let (Some(events), Some(monitor)) = (&self.pod_events, &self.monitor)
            && monitor.sees_the_node()
            && monitor.inventory.pods_unknown.is_none()
            && self.state.own.get(&Part::Cgroups).is_some_and(Vec::is_empty)
        {
            events.follow_limits(&self.state.cgroups, &monitor.inventory.pods);
        }
    }

    /// Returns the refusals that are new.
    fn count_events(&mut self) -> Vec<Event> {
        let (stamps, mut refusals) =
            (Stamps::take(&LiveHost::TOOL, [self.record.current_file()]), Vec::new());
        if stamps != self.record_stamps {
            let read = self.record.read().map(|(events, _)| refusals = self.tally.add_new(&events));
            self.record_stamps = if read.is_ok() { stamps } else { Stamps::default() };
            self.state
                .report(Part::Record, read.err().map(|it| trouble("shim-record", &it.into())));
            self.state.actions = self.tally.counts().clone();
        }
        refusals
    }

    /// Runs `doctor`, and finds the daemons anew. Says whether it ended in time.
    async fn examine_node(&mut self, schedule: &mut Schedule) -> bool {
        let (root, state) = (self.root.recording(), &mut self.state);
        let node = match within_deadline(self.target.observe(&root, self.global)).await {
            Ok(node) => node,
            Err(error) => {
                (state.node, state.handler) = Default::default();
                state.report(Part::Doctor, [trouble("error", &error)]);
                return false;
            }
        };
        let findings = doctor::examine(&node);
        state.handler = label::judge(&node, &findings, self.handler).await;
        state.is_handler_unused = label::is_unused(&node, self.handler);
        let unrecorded = node.remember_plugin_requirement().err().map(|error| {
            trouble("nri-required", &anyhow!("cannot record that the plugin is required: {error}"))
        });
        state.config = node.config();
        state.node = Report::new(findings, ()).ignoring(&state.config).findings;
        // Such trouble can pass without an event, and must not keep an alert firing then.
        let has_handler = node.api().is_some_and(|api| api.handlers.get(self.handler).is_some());
        if state.node.iter().chain(&unrecorded).any(|finding| finding.status > Status::Warn)
            || (has_handler && state.handler != Handler::Works)
        {
            schedule.doubt_the_node();
        }
        state.report(Part::Doctor, unrecorded);
        if !root.is_live() {
            return true;
        }
        let sources = self.global.sources().await;
        if let Some(changes) = &mut self.changes {
            changes.follow_containerd(&sources.daemons.socket);
            if changes.watch_configuration(root.accesses()) {
                schedule.doubt_the_node();
            }
        }
        match &mut self.monitor {
            Some(monitor) => monitor.inventory.sources = Rc::new(sources),
            None => self.monitor = Some(Monitor::new(sources)),
        }
        true
    }

    async fn look_at_cgroups(&mut self, work: &Work) -> BTreeSet<Identity> {
        let (state, Some(monitor)) = (&mut self.state, &mut self.monitor) else {
            return BTreeSet::new();
        };
        let updating = monitor.update(&work.changes, work.pass, self.changes.as_mut());
        let updated = within_deadline(updating).await.flatten();
        let unknown = |error: &anyhow::Error| Drift::unknown(format!("{error:#}")).finding;
        state.report(Part::Cgroups, updated.as_ref().err().map(unknown));
        state.copy_findings(monitor);
        self.limits.note(work);
        if work.examines_node {
            state.shims = shims::by_version(&monitor.inventory).await;
        }
        if work.pass >= Pass::Scan {
            state.is_good = updated.is_ok() && monitor.sees_the_node();
        }
        updated.unwrap_or_default()
    }

    /// Reads what the limits have done to the containers, and keeps and logs each new incident.
    pub async fn record(&mut self, work: &Work) {
        let (state, Some(Monitor { inventory, .. })) = (&mut self.state, &self.monitor) else {
            return;
        };
        let (recorder, is_scan) = (&mut self.recorder, work.pass >= Pass::Scan);
        let unknown = |outcome: Result<()>| outcome.err().map(|error| trouble(UNKNOWN, &error));
        let looking = recorder.look_at_endings(inventory, &work.changes, self.changes.as_mut());
        state.report(Part::Endings, unknown(within_deadline(looking).await.flatten()));
        if is_scan {
            state.effects = Effects::default();
            let looking = async {
                let scanned = self.limits.look(inventory, &mut state.effects).await?;
                recorder.look_at_running(inventory, scanned).await
            };
            let outcome = within_deadline(looking).await.flatten();
            state.report(Part::Usage, unknown(outcome));
        }
        let news = recorder.finish(inventory, is_scan).await;
        if let Some(events) = &self.pod_events {
            events.add_incidents(&news);
            state.pod_events = Some(events.figures());
        }
        for incident in news.into_iter().map(|it| it.cause).filter(|it| it.count != Some(0)) {
            state.incidents.add(&incident);
            if self.changes.is_some() {
                note(&log::line(&incident.dated().finding));
            }
        }
        if is_scan && inventory.pods_unknown.is_none() {
            state.incidents.follow(&inventory.pods, self.counts_pods);
        }
        let failure = Report::new(Vec::from_iter(recorder.failure()), ()).ignoring(&state.config);
        state.report(Part::History, failure.findings);
    }

    pub async fn next_changes(&mut self) -> Vec<Change> {
        match &mut self.changes {
            Some(changes) => changes.next().await,
            None => std::future::pending().await,
        }
    }
}
