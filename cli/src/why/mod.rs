//! `cgward why`: which limit did what to a pod or a container.

mod text;

use anyhow::Result;
use cgward_inventory::{Inventory, evidence};
use cgward_policy::usage::Cgroups;

use crate::exit::Exit;
use crate::options::Global;
use crate::report::Report;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// POD, NAMESPACE/POD, NAMESPACE/POD/CONTAINER or the start of an id; it may have exited
    #[arg(value_name = "POD|CONTAINER", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
}

pub async fn run(args: &Args, global: &Global) -> Result<Exit> {
    let name = args.name.as_str();
    let inventory = Inventory::around(global.sources().await, Some(name)).await?;
    let (causes, usage) = evidence::causes_for(name, inventory).await?;
    Report::new(causes, Cgroups::of(&usage))
        .print(global.output, |report| text::text(name, &report.findings, &usage))
}
