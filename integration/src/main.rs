//! The lab's command line.

use std::io::{self, IsTerminal};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::Result;
use cgward_lab::guest::Guest;
use cgward_lab::machine::{Ingredients, Machine};
use cgward_lab::product::ProductSource;
use cgward_lab::selection::Selection;
use cgward_lab::{bench, config_dump, demo, nodes, runner, scenarios};
use clap::{Parser, Subcommand};

/// Runs cgward on virtual nodes
#[derive(Parser)]
#[command(name = "lab")]
struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Stop the guest afterwards; it is otherwise left paused, for `lab sh`
    #[arg(long, global = true)]
    stop: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Run scenarios
    Run {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        source: ProductSource,
    },
    /// Download and build what `run` needs for these scenarios, so that no build slows a guest
    Gather(Selection),
    /// Run a command, a script from standard input or a shell, on a node as it was left
    Sh {
        /// Start from a fresh node
        #[arg(long)]
        fresh: bool,
        #[command(flatten)]
        source: ProductSource,
        node: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Compare doctor's reading of generated files with `containerd config dump`; needs no guest
    ConfigDump(config_dump::Options),
    /// Show the same faulty pods under the stock shim and under cgward
    Demo(ProductSource),
    /// Measure the release build against the stock shims
    Bench(bench::Sizes),
    /// Draw docs/performance.svg from the table in docs/performance.md
    Chart,
    /// List the nodes and the scenarios
    List,
    /// Stop the guest
    Stop,
}

fn main() -> ExitCode {
    let Arguments { action, stop } = Arguments::parse();
    let stop = stop || matches!(action, Action::Stop);
    let code = match action {
        Action::Run { selection, source } => {
            runner::run(&selection, &source).map(|passed| u8::from(!passed))
        }
        Action::Gather(selection) => runner::gather(&selection).map(|()| 0),
        Action::Sh { fresh, source, node, command } => {
            shell(&node, &command.join(" "), fresh, &source)
        }
        Action::ConfigDump(options) => config_dump::run(&options).map(|agrees| u8::from(!agrees)),
        Action::Demo(source) => demo::run(&source).map(|()| 0),
        Action::Bench(sizes) => bench::run(&sizes).map(|()| 0),
        Action::Chart => bench::chart::draw().map(|()| 0),
        Action::Stop => Ok(0),
        Action::List => {
            list();
            Ok(0)
        }
    };
    let stopped = if stop { Machine::acquire("stopping").and_then(|m| m.stop()) } else { Ok(()) };
    stopped.and(code).inspect_err(|error| eprintln!("lab: {error:#}")).unwrap_or(2).into()
}

fn list() {
    println!("Nodes:");
    for node in nodes::ALL {
        println!("  {:16}{}", node.name, node.about);
    }
    println!("\nScenarios, with the nodes that only `make test-all` uses in brackets:");
    for scenario in scenarios::all() {
        let quick = scenario.nodes.iter().map(|node| node.to_string());
        let long = scenario.long_nodes.iter().map(|node| format!("[{node}]"));
        let with_plugin = scenario.plugin_nodes.iter().map(|node| format!("[{node}+nri]"));
        let nodes: Vec<_> = quick.chain(long).chain(with_plugin).collect();
        let kind = format!("{:?}", scenario.kind).to_lowercase();
        println!("  {:44}{kind:12}{}", scenario.name, nodes.join(" "));
    }
}

fn shell(node: &str, command: &str, fresh: bool, source: &ProductSource) -> Result<u8> {
    let node = Ingredients::gather(nodes::named(node)?)?;
    let product = source.load()?;
    let machine = Machine::acquire("a shell")?;
    let guest = if fresh { machine.fresh(&node) } else { machine.as_left(&node) }?;
    product.install(&guest, node.node)?;
    match command {
        "" if io::stdin().is_terminal() => interactive(&guest),
        "" => attach(&guest, r#"exec bash -c "$(cat)""#),
        command => attach(&guest, command),
    }
}

fn attach(guest: &Guest, script: &str) -> Result<u8> {
    Ok(guest.stream(
        script,
        &[],
        Some(Box::new(io::stdin())),
        &mut io::stdout(),
        &mut io::stderr(),
    )? as u8)
}

fn interactive(guest: &Guest) -> Result<u8> {
    let stty = |args: &[&str]| -> Result<String> {
        let output = Command::new("stty").args(args).stdin(Stdio::inherit()).output()?;
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    };
    let (settings, size) = (stty(&["-g"])?, stty(&["size"])?.replace(' ', " cols "));
    stty(&["raw", "-echo"])?;
    let script = format!("TERM=xterm exec script -qec 'stty rows {size}; exec bash' /dev/null");
    let code = attach(&guest.with_timeout(Duration::from_secs(86_400)), &script);
    stty(&[&settings])?;
    code
}
