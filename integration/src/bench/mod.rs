//! cgward against containerd's two shims, the stock one and the one in Rust. The shims' figures
//! come from one boot, and are taken from the three in turn.

mod agent;
pub mod chart;
mod checks;
mod latency;
mod lifecycle;
mod memory;
mod output;
mod plugin;
mod poll;
mod publisher;
mod table;
mod tools;
mod usage;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;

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
    /// Samples of each timing
    #[arg(long, default_value_t = 41)]
    samples: usize,
    /// Seconds to measure the CPU of idle shims for
    #[arg(long, default_value_t = 60)]
    idle: u64,
    /// Seconds of containerd's poll before the shims' memory is measured
    #[arg(long, default_value_t = 600)]
    polled: u64,
    /// Seconds to watch the agent for, on an idle node
    #[arg(long, default_value_t = 120)]
    agent: u64,
    /// The numbers of containers, with sandboxes, at which the tool and the agent are measured
    #[arg(long, value_delimiter = ',', default_values_t = [20, 200, 500])]
    containers: Vec<usize>,
    /// The OCI runtime of the timings
    #[arg(long, value_enum, default_value_t = Runtime::Runc)]
    runtime: Runtime,
    /// Measure the programs in this directory, in place of a release build
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
    /// Take only these measures (repeatable)
    #[arg(long, value_enum)]
    only: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Lifecycle,
    Latency,
    Checks,
    Plugin,
    Output,
    Poll,
    Memory,
    FullNode,
    Tools,
    Publisher,
}

const CONFIG: &str = "/etc/containerd/config.toml";

/// Ratios are relative to the first.
const SHIMS: [Subject; 3] = [
    Subject { name: "cgward", handlers: "cgward", program: "containerd-shim-cgward-v2" },
    Subject { name: "stock", handlers: "stock", program: "containerd-shim-runc-v2" },
    Subject { name: "Rust", handlers: "rust", program: "containerd-shim-runc-v2-rs" },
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
    let parts = if sizes.only.is_empty() { Part::value_variants() } else { &sizes.only };
    let node = Ingredients::gather(&nodes::BENCH)?;
    let cluster =
        parts.contains(&Part::Publisher).then(|| Ingredients::gather(&nodes::cluster::CLUSTER));
    let cluster = cluster.transpose()?;
    let product =
        sizes.programs.as_deref().map_or_else(|| Product::build(true), Product::in_directory)?;
    let machine = Machine::acquire("the benchmark")?;
    table::begin(SHIMS.map(|shim| shim.name));
    let boot = |node: &Ingredients| {
        let guest = machine.fresh(node)?;
        product.install(&guest, node.node)?;
        Trial::new(guest, node.node, Setup::Cgward, true)
    };
    let t = boot(&node)?;
    let defaults = t.read(CONFIG)?;
    for part in Part::value_variants().iter().filter(|part| parts.contains(part)) {
        match part {
            Part::Lifecycle => lifecycle::measure(&t, sizes),
            Part::Latency => latency::measure(&t, sizes),
            Part::Checks => checks::measure(&t, sizes),
            Part::Plugin => plugin::measure(&t, sizes),
            Part::Output => output::measure(&t),
            Part::Poll => poll::measure(&t, sizes),
            Part::Memory => memory::measure(&t, sizes),
            Part::FullNode => lifecycle::measure_on_a_full_node(&t, sizes),
            Part::Tools | Part::Publisher => break,
        }?;
        if t.read(CONFIG)? != defaults && *part != Part::FullNode {
            t.write(CONFIG, format!("{defaults}\n"))?;
            t.sh("systemctl restart containerd")?;
            t.wait_for_containerd()?;
        }
    }
    drop(t);
    // Each of these needs a node of its own.
    for &size in sizes.containers.iter().filter(|_| parts.contains(&Part::Tools)) {
        tools::measure(&boot(&node)?, sizes, size)?;
    }
    cluster.map_or(Ok(()), |cluster| publisher::measure(&boot(&cluster)?))
}

/// Takes `count` samples from each subject, in turn, so that drift affects them alike.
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
fn time_start(
    connection: &Connection,
    pod: &KeptPod<'_>,
    before_removal: impl FnOnce() -> Result<()>,
) -> Result<f64> {
    let mut id = String::new();
    let time = milliseconds(|| pod.run_container().map(|started| id = started))?;
    before_removal()?;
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

fn main_pid(t: &Trial, service: &str) -> Result<u32> {
    Ok(t.sh(format!("systemctl show --value --property=MainPID {service}"))?.parse()?)
}

/// A field of one of a process's files in `/proc`.
fn field_in_proc(t: &Trial, pid: u32, file: &str, field: &str) -> Result<f64> {
    let text = t.read(format!("/proc/{pid}/{file}"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    Ok(value.and_then(|it| it.split_whitespace().next()).context(field.to_owned())?.parse()?)
}
