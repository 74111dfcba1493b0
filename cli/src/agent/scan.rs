//! One look at the node, its containers, its shims and their record. Changes nothing.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use cgward_host::record::{RECORD_DIRECTORY, Record};
use cgward_node::root::Root;
use cgward_policy::config::Config;
use cgward_policy::finding::{Finding, Status};
use tokio::time::timeout;

use super::label::{self, Handler};
use super::tally::{Counts, Tally};
use super::{shims, trouble};
use crate::drift::findings::Drift;
use crate::options::Target;
use crate::report::Report;
use crate::running::Running;
use crate::{Global, doctor, drift};

/// Each call has its own deadline, but a node has many containers.
pub const DEADLINE: Duration = Duration::from_secs(180);

#[derive(Debug, Default)]
pub struct Scan {
    /// `doctor`'s findings, and the agent's own.
    pub node: Vec<Finding>,
    /// Every file of every container. `None` if the containers could not be listed.
    pub containers: Option<Vec<Drift>>,
    pub handler: Handler,
    pub shims: BTreeMap<String, u64>,
    pub actions: Counts,
    pub config: Config,
}

impl Scan {
    /// All but the many files that hold what was asked.
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        let drifts = self.containers.iter().flatten().map(|drift| &drift.finding);
        self.node.iter().chain(drifts.filter(|finding| finding.status != Status::Pass))
    }

    /// Whether it reached the containers, whatever it found there.
    pub fn is_good(&self) -> bool {
        self.containers.is_some()
    }

    pub async fn look_at_containers(&mut self, global: &Global) {
        let looking = async { drift::scan(&Running::list(global, None).await?).await };
        self.containers = match within_deadline(looking).await.flatten() {
            Ok(found) => Some(Report::new(found, ()).ignoring(&self.config).findings),
            Err(error) => {
                self.node.push(Drift::unknown(format!("{error:#}")).finding);
                None
            }
        };
    }
}

async fn within_deadline<T>(work: impl Future<Output = T>) -> Result<T> {
    let late = |_| anyhow!("the scan did not end within {} s", DEADLINE.as_secs());
    timeout(DEADLINE, work).await.map_err(late)
}

pub struct Scanner<'a> {
    root: Root,
    target: &'a Target,
    global: &'a Global,
    handler: &'a str,
    record: Record,
    tally: Tally,
}

impl<'a> Scanner<'a> {
    pub fn new(target: &'a Target, global: &'a Global, handler: &'a str) -> Result<Self> {
        let root = target.root()?;
        let record = Record::at(root.on_host(&root.resolve(Path::new(RECORD_DIRECTORY))?));
        Ok(Self { root, target, global, handler, record, tally: Tally::default() })
    }

    pub async fn scan(&mut self) -> Scan {
        let mut scan = Scan::default();
        match self.record.read() {
            Ok((events, _)) => self.tally.add_new(&events),
            Err(error) => scan.node.push(trouble("shim-record", &error.into())),
        }
        scan.actions = self.tally.counts().clone();
        match within_deadline(self.target.observe(&self.root, self.global)).await {
            Ok(node) => {
                let findings = doctor::examine(&node);
                scan.handler = label::judge(&node, &findings, self.handler).await;
                scan.config = node.config();
                scan.node.extend(Report::new(findings, ()).ignoring(&scan.config).findings);
            }
            Err(error) => {
                scan.node.push(trouble("error", &error));
                return scan;
            }
        }
        if self.root.is_live() {
            scan.shims = shims::by_version().await;
            scan.look_at_containers(self.global).await;
        } else {
            scan.node.push(Finding::new("drift", Status::Skip, "needs a running node"));
            scan.containers = Some(Vec::new());
        }
        scan
    }
}
