//! `cgward why`: what killed, ended or slowed a pod, now or in the last days.

mod text;

use std::time::{Duration, SystemTime};

use anyhow::Result;
use cgward_history::History;
use cgward_inventory::Inventory;
use cgward_inventory::inquiry::{self, Horizon};
use cgward_policy::usage::Cgroups;
use serde::Serialize;

use crate::exit::Exit;
use crate::options::{Global, HistoryDirectory, moment};
use crate::report::Report;

/// How far back the list of the whole node goes, unless `--since` says.
const LISTED_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// POD, NAMESPACE/POD[/CONTAINER], a workload such as deploy/web or shop/sts/db, or the start of
    /// an id; it may be gone. Without it, the node's troubled containers are listed
    #[arg(value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Only the last 10m, 2h or 1d, or since a time such as 2026-01-31T12:00:00Z [default: 1d for the list, else all]
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<SystemTime>,
    #[command(flatten)]
    history: HistoryDirectory,
}

#[derive(Serialize)]
struct Extra {
    #[serde(flatten)]
    cgroups: Cgroups,
    horizon: Horizon,
}

pub async fn run(args: &Args, global: &Global) -> Result<Exit> {
    let name = args.name.as_deref();
    let since = args.since.or(SystemTime::now().checked_sub(LISTED_FOR).filter(|_| name.is_none()));
    let inventory = Inventory::around(global.sources().await, name).await?;
    let answer =
        inquiry::answer(&inventory, &History::at(&args.history.history_dir), name, since).await?;
    let extra = Extra { cgroups: Cgroups::of(&answer.usage), horizon: answer.horizon };
    Report::new(answer.causes.clone(), extra).print(global.output, |_| match name {
        Some(name) => text::of_one(name, &answer),
        None => text::of_node(&answer, since),
    })
}
