//! `cgward tree`: the node by QoS class, pod and container, with use against the limit in effect.

mod text;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use cgward_policy::verdict::quoted;

use crate::exit::{Exit, Misuse};
use crate::options::Global;
use crate::report::{Format, Report, clear_screen, output_is_closed};
use cgward_history::{DEFAULT_DIRECTORY, History};
use cgward_inventory::Inventory;
use cgward_inventory::inquiry::count_kills;
use cgward_inventory::usage::{Eviction, Sampler};
use cgward_policy::pods::{Pod, Selection, names};
use cgward_policy::usage::Cgroups;

const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Default, clap::Args)]
pub struct Args {
    /// Only the pods with this name, as NAME or NAMESPACE/NAME
    #[arg(long, value_name = "NAME")]
    pod: Option<String>,
    /// Only the pods of this namespace
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,
    /// Show it anew every two seconds, until interrupted
    #[arg(long, short)]
    watch: bool,
    /// List the containers by this column, the highest first, without their pods and classes
    #[arg(long, value_name = "COLUMN")]
    sort: Option<text::Column>,
    /// Only the rows with an OOM kill, throttling, pressure, or a limit that is nearly reached
    #[arg(long)]
    troubled: bool,
}

#[derive(serde::Serialize)]
struct Extra {
    #[serde(flatten)]
    cgroups: Cgroups,
    eviction_threshold: Option<String>,
}

impl Args {
    fn selects(&self) -> bool {
        self.pod.is_some() || self.namespace.is_some()
    }
}

pub async fn run(args: &Args, global: &Global) -> Result<Exit> {
    let (mut inventory, sampler) = begin(args, global).await?;
    if args.selects() && sampler.usage.containers.is_empty() && sampler.usage.is_complete() {
        let given: Vec<_> = args.namespace.iter().chain(&args.pod).map(String::as_str).collect();
        let message = format!("no running pod here matches {}", quoted(&given.join("/")));
        return Err(Misuse(message + "; `cgward tree` alone lists them all").into());
    }
    let (mut usage, history) = (sampler.sampled().await, History::at(DEFAULT_DIRECTORY));
    loop {
        count_kills(&inventory, &history, &mut usage).await;
        if args.watch && global.output == Format::Text && io::stdout().is_terminal() {
            clear_screen()?;
        }
        let eviction = Eviction::observe(&inventory.sources);
        let extra =
            Extra { cgroups: Cgroups::of(&usage), eviction_threshold: eviction.threshold.clone() };
        let exit = Report::new(usage.unknowns(), extra).print(global.output, |report| {
            text::text(&usage, args.sort, args.troubled, &eviction) + &report.findings_text()
        })?;
        if !args.watch || output_is_closed() {
            return Ok(exit);
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
        let mut next;
        (inventory, next) = begin(args, global).await?;
        next.resume(usage);
        next.read_all();
        usage = next.usage;
    }
}

/// The table of the whole node, and apart from it what could not be seen.
pub async fn table(global: &Global) -> Result<(String, String)> {
    let usage = begin(&Args::default(), global).await?.1.sampled().await;
    // The threshold is a setting of the kubelet, which the report gives only after masking.
    let table = text::text(&usage, None, false, &Eviction::default());
    Ok((table, Report::new(usage.unknowns(), ()).findings_text()))
}

async fn begin(args: &Args, global: &Global) -> Result<(Inventory, Sampler)> {
    let mut inventory = Inventory::around(global.sources().await, args.pod.as_deref()).await?;
    let mut sampler = select(args, &mut inventory).await?;
    sampler.add_guards(&inventory);
    sampler.reads_protections = true;
    Ok((inventory, sampler))
}

async fn select(args: &Args, inventory: &mut Inventory) -> Result<Sampler> {
    if !args.selects() {
        let mut sampler = Sampler::of(inventory).await?;
        sampler.add_unnamed(inventory, None);
        return Ok(sampler);
    }
    inventory.require_containers()?;
    let is_wanted = |pod: &&Pod| {
        args.pod.as_ref().is_none_or(|name| names(name, &pod.subject))
            && (args.namespace.is_none() || args.namespace == pod.subject.namespace)
    };
    let ids = inventory.pods.iter().filter(is_wanted).flat_map(Pod::ids).map(str::to_owned);
    inventory.select(Selection { ids: ids.collect(), is_whole_pod: true });
    Sampler::of(inventory).await
}
