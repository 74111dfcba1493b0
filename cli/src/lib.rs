//! The node tool. Each subcommand is a module with its `Args` and a `run`.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod agent;
pub mod bug_report;
pub mod doctor;
pub mod drift;
pub mod events;
pub mod exit;
pub mod explain;
pub mod fix;
pub mod install;
mod label;
pub mod manuals;
pub mod options;
mod repairs;
pub mod report;
pub mod tree;
mod vantage;
pub mod why;

use std::ffi::OsString;

use cgward_policy::pods::BadName;
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::exit::{Exit, Misuse};
use crate::options::Global;
use crate::vantage::Needs;

/// Explains, checks and repairs the cgroup limits of a containerd node.
#[derive(Debug, Parser)]
#[command(name = "cgward", version, after_help = exit::HELP)]
pub struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Show the node by QoS class, pod and container, with use against the limit in effect
    Tree(tree::Args),
    /// Say why a pod or a workload was killed, ended or is slow, and what to change
    Why(why::Args),
    /// Show what the shim would do with a container's spec
    Explain(explain::Args),
    /// Show what the shims on this node repaired, refused or would have refused
    Events(events::Args),
    /// Compare the limits of each container, pod and level above with what was asked, now and after a systemd reload
    Drift(drift::Args),
    /// Check the node for faults that come before any pod; changes nothing
    Doctor(doctor::Args),
    /// Write one archive for a bug report: versions, configuration, findings, cgroups and events
    Report(bug_report::Args),
    /// Run `doctor` and `drift` continuously, and publish metrics and a node label
    Agent(agent::Args),
    /// The Helm chart's way from a pod into its node
    #[command(hide = true)]
    OnHost(agent::on_host::Args),
    /// The Helm chart's Job for `helm uninstall`
    #[command(hide = true, subcommand)]
    HelmHook(install::helm_hook::Step),
    /// Apply the remedies of `doctor` and `drift`
    Fix(fix::Args),
    /// Add a handler for cgward's shim to containerd's configuration
    Install(install::Args),
    /// Remove what `install` added
    Uninstall(install::uninstall::Args),
    /// Write the man pages and shell completions
    Manuals(manuals::Args),
}

impl Cli {
    /// A command needs the node unless it is listed here, so that a new one is safe too.
    fn needs(&self, matches: &ArgMatches) -> Needs {
        let is_given = |option: &str| {
            matches.subcommand().is_some_and(|(_, given)| {
                given.ids().any(|id| id == option)
                    && given.value_source(option) == Some(ValueSource::CommandLine)
            })
        };
        let needs = match &self.command {
            Command::OnHost(_) | Command::HelmHook(_) | Command::Manuals(_) => Needs::Nothing,
            _ if is_given("sysroot") || is_given("record") => Needs::Nothing,
            Command::Events(_) => return Needs::Node,
            Command::Uninstall(args) if args.only_checks() => Needs::NodeIfInReach,
            Command::Explain(args) => args.needs(),
            _ => Needs::Node,
        };
        if needs == Needs::Node && self.global.address.is_some() { Needs::NamedNode } else { needs }
    }
}

async fn dispatch(command: Command, global: &Global) -> anyhow::Result<Exit> {
    match command {
        Command::Tree(args) => tree::run(&args, global).await,
        Command::Why(args) => why::run(&args, global).await,
        Command::Explain(args) => explain::run(args, global).await,
        Command::Events(args) => events::run(&args, global),
        Command::Drift(args) => drift::run(args, global).await,
        Command::Doctor(args) => doctor::run(args, global).await,
        Command::Report(args) => bug_report::run(&args, global).await,
        Command::Agent(args) => agent::run(args, global).await,
        Command::OnHost(args) => agent::on_host::run(&args).await,
        Command::HelmHook(step) => install::helm_hook::run(&step, global).await,
        Command::Fix(args) => fix::run(args, global).await,
        Command::Install(args) => install::run(args, global).await,
        Command::Uninstall(args) => install::uninstall::run(args, global).await,
        Command::Manuals(args) => manuals::run(&args),
    }
}

/// Runs a command line, the program's name first.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> Exit {
    let parsed = Cli::command()
        .try_get_matches_from(arguments)
        .and_then(|matches| Cli::from_arg_matches(&matches).map(|cli| (cli.needs(&matches), cli)));
    let (needs, Cli { global, command }) = match parsed {
        Ok(parsed) => parsed,
        Err(error) => {
            report::print_usage(&error);
            return if error.use_stderr() { Exit::Misuse } else { Exit::Healthy };
        }
    };
    // A repair defers signals on this thread, which works only if no other thread takes them.
    let block_signals = || _ = nix::sys::signal::SigSet::all().thread_block();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .on_thread_start(block_signals)
        .enable_all()
        .build();
    let outcome =
        vantage::secure(needs).and_then(|()| runtime?.block_on(dispatch(command, &global)));
    outcome.unwrap_or_else(|error| {
        report::print_error(global.output, &error);
        if error.is::<Misuse>() || error.is::<BadName>() { Exit::Misuse } else { Exit::Unknown }
    })
}
