//! cgward against the stock shims of containerd 2.3 and 1.7: one guest, one boot, one containerd,
//! one runc, and each measure taken from the three in turn.

pub mod chart;
mod checks;
mod latency;
mod memory;
mod output;
mod plugin;
mod table;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::cri::{Connection, KeptPod, Runtime};
use crate::machine::{Ingredients, Machine};
use crate::nodes;
use crate::product::Product;
use crate::trial::{Setup, Trial};

#[derive(clap::Args)]
pub struct Sizes {
    /// Pods of each shim, with two containers each, for the memory measures
    #[arg(long, default_value_t = 50)]
    pods: usize,
    /// Execs and stats calls on each shim before its memory is measured again
    #[arg(long, default_value_t = 1000)]
    execs: usize,
    /// Samples of each timing
    #[arg(long, default_value_t = 21)]
    samples: usize,
    /// Seconds to count the wake-ups of idle shims for
    #[arg(long, default_value_t = 60)]
    idle: u64,
    /// The OCI runtime of the timings
    #[arg(long, value_enum, default_value_t = Runtime::Runc14)]
    runtime: Runtime,
    /// Measure the programs in this directory, in place of a release build
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
    /// Take only these measures (repeatable)
    #[arg(long, value_enum)]
    only: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Latency,
    Checks,
    Output,
    Memory,
    Plugin,
}

/// Ratios are relative to the first.
const SHIMS: [Subject; 3] = [
    Subject { name: "cgward", handlers: "cgward", program: "containerd-shim-cgward-v2" },
    Subject { name: "stock 2.3", handlers: "stock", program: "containerd-shim-runc-v2" },
    Subject { name: "stock 1.7", handlers: "old", program: "containerd-shim-runc-v2-1.7" },
];

#[derive(Clone, Copy)]
struct Subject {
    name: &'static str,
    /// How the names of its handlers start.
    handlers: &'static str,
    program: &'static str,
}

impl Subject {
    fn handler(self, runtime: Runtime) -> String {
        format!("{}-systemd-{runtime}", self.handlers)
    }
}

/// Prints the results as a Markdown table.
pub fn run(sizes: &Sizes) -> Result<()> {
    let node = Ingredients::gather(nodes::named("v2")?)?;
    let product =
        sizes.programs.as_deref().map_or_else(|| Product::build(true), Product::in_directory)?;
    let machine = Machine::acquire("the benchmark")?;
    let guest = machine.fresh(&node)?;
    product.install(&guest, node.node)?;
    let t = Trial::new(guest, node.node, Setup::Cgward, true)?;
    t.sh(include_str!("../../guest/tools/both-stock-shims.sh"))?;
    t.wait_for_containerd()?;

    table::begin(SHIMS.map(|shim| shim.name));
    let wanted = |part| sizes.only.is_empty() || sizes.only.contains(&part);
    if wanted(Part::Latency) {
        latency::measure(&t, sizes)?;
    }
    if wanted(Part::Checks) {
        checks::measure_shim(&t, sizes)?;
    }
    if wanted(Part::Output) {
        output::measure(&t)?;
    }
    if wanted(Part::Memory) {
        memory::measure(&t, sizes)?;
    }
    if wanted(Part::Plugin) {
        plugin::measure(&t, sizes)?;
    }
    Ok(())
}

/// Takes `count` samples from each of three, in turn, so that drift affects them alike.
fn interleave<S>(
    count: usize,
    subjects: &[S],
    mut sample: impl FnMut(&S) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    let mut samples = vec![Vec::new(); subjects.len()];
    for round in 0..count {
        for offset in 0..subjects.len() {
            let index = (round + offset) % subjects.len();
            samples[index].push(sample(&subjects[index])?);
        }
    }
    Ok(samples)
}

fn milliseconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64() * 1000.0)
}

/// The milliseconds of a container's create and start. It is then removed, which is not timed.
fn time_start(connection: &Connection, pod: &KeptPod<'_>) -> Result<f64> {
    let mut id = String::new();
    let time = milliseconds(|| pod.run_container().map(|started| id = started))?;
    connection.call(async |cri| cri.remove_container(&id).await).map(|()| time)
}

/// User and system time of a process itself, without its children.
fn cpu_milliseconds(t: &Trial, pid: u32) -> Result<f64> {
    cpu_in(&t.read(format!("/proc/{pid}/stat"))?)
}

fn cpu_in(stat: &str) -> Result<f64> {
    let fields = stat.rsplit_once(") ").context("no name in stat")?.1.split(' ');
    fields.skip(11).take(2).map(|ticks| Ok(ticks.parse::<f64>()? * 10.0)).sum()
}
