//! `cgward drift`: what each container and each cgroup above it was asked to hold, holds, and will
//! hold after a systemd reload.

mod table;

use std::collections::BTreeSet;

use cgward_host::config::in_effect;
use cgward_host::files::LiveFiles;
use cgward_inventory::Inventory;
use cgward_inventory::survey::{Depth, Survey};
use serde::Serialize;

use crate::exit::Exit;
use crate::options::Global;
use crate::report::Report;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Show the values that agree too, name every container, and ask systemd about every unit
    #[arg(long)]
    all: bool,
    /// Only this pod or container: POD, NAMESPACE/POD[/CONTAINER], or the start of an id
    #[arg(long, value_name = "NAME|ID")]
    container: Option<String>,
}

#[derive(Serialize)]
struct Scanned {
    containers: usize,
}

pub async fn run(args: Args, global: &Global) -> anyhow::Result<Exit> {
    let inventory = Inventory::list(global.sources().await, args.container.as_deref()).await?;
    let survey = Survey::of(&inventory, args.all).await?;
    let depth = if args.all || args.container.is_some() { Depth::Every } else { Depth::Suspects };
    let looks = survey.look_at_all(depth, |look| look.findings).await.into_iter();
    let found = looks.flat_map(|(_, findings)| findings).chain(survey.other_findings()).collect();
    let sandboxes = inventory.pods.iter().flat_map(|pod| &pod.sandboxes).map(|it| it.id.as_str());
    let containers = &BTreeSet::from_iter(inventory.ids()) - &sandboxes.collect();
    Report::new(found, Scanned { containers: inventory.ids().count() })
        .ignoring(&in_effect(&LiveFiles).config)
        .print(global.output, |report| table::text(&report.findings, &containers, args.all))
}
