//! `cgward drift`: what each running container asked for, has, and will have after a systemd reload.

pub mod findings;
pub mod repair;
mod table;

use anyhow::Context;
use cgward_guard::observe::Observer;
use cgward_host::LiveHost;
use cgward_host::config::{CONFIG_PATH, load};
use cgward_policy::finding::Status;
use serde::Serialize;

use self::findings::{Drift, findings};
use crate::Global;
use crate::exit::Exit;
use crate::report::Report;
use crate::running::Running;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Show the values that agree too, and name every container
    #[arg(long)]
    all: bool,
    /// Only the container whose id starts with this
    #[arg(long, value_name = "ID")]
    container: Option<String>,
}

#[derive(Serialize)]
struct Scanned {
    containers: usize,
}

pub async fn run(args: Args, global: &Global) -> anyhow::Result<Exit> {
    let running = Running::list(global, args.container.as_deref()).await?;
    let mut found = scan(&running).await?;
    found.retain(|drift| args.all || drift.finding.status != Status::Pass);
    Report::new(found, Scanned { containers: running.tasks.len() })
        .ignoring(&load(CONFIG_PATH.as_ref()).unwrap_or_default())
        .print(global.output, |report| {
            table::text(&report.findings, report.extra.containers, args.all)
        })
}

/// The findings on every file of every container, those that pass too.
pub async fn scan(running: &Running) -> anyhow::Result<Vec<Drift>> {
    let observer = observer().await?;
    let mut found = Vec::new();
    for task in &running.tasks {
        let (subject, observed) = running.observe(&observer, task).await;
        let drifts = match observed {
            Ok(observed) => observed.iter().flat_map(findings).collect(),
            Err(error) => vec![Drift::unknown(format!("{error:#}"))],
        };
        found.extend(drifts.into_iter().map(|drift| drift.of(&task.id, &subject)));
    }
    Ok(found)
}

pub async fn observer() -> anyhow::Result<Observer<'static>> {
    Observer::new(&LiveHost::TOOL).await.context("cannot see this node's cgroups")
}
