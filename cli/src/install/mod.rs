//! `cgward install` and `uninstall`: our handler in containerd's configuration.

mod handler;
mod ledger;
mod outcome;
mod place;
mod plan;
mod restart;
mod shim;
pub mod uninstall;
mod users;
mod validate;

use std::path::PathBuf;

use anyhow::Result;
use cgward_node::Node;
use cgward_node::root::Root;
use cgward_policy::config::Mode;
use cgward_policy::finding::Status;

use crate::Global;
use crate::edit::{Change, Journal, Record};
use crate::exit::Exit;
use crate::options::Target;
use outcome::{Outcome, refusal};
use place::Form;
use plan::Plan;
use restart::Daemon;
use shim::Shim;

const ID: &str = "install";
const SERVED: &str = "handler-served";

#[derive(Debug, clap::Args)]
#[command(after_help = "Each run describes the handler in full: one without --audit or \
    --set-as-default takes back an earlier run's.")]
pub struct Args {
    /// The new handler's name, which a RuntimeClass refers to
    #[arg(long, value_name = "NAME", default_value = handler::DEFAULT_NAME,
          value_parser = handler::parse_name)]
    handler: String,
    /// The handler whose settings to copy [default: containerd's default handler]
    #[arg(long, value_name = "NAME")]
    from_handler: Option<String>,
    /// Also run under it the pods that name no RuntimeClass
    #[arg(long)]
    set_as_default: bool,
    /// Have the shim only record what it would repair or refuse
    #[arg(long)]
    audit: bool,
    /// Restart containerd if need be, confirm that it serves the handler, and roll back if not
    #[arg(long, conflicts_with_all = ["sysroot", "print"])]
    restart: bool,
    /// Show the changes, and make none
    #[arg(long)]
    dry_run: bool,
    /// Print the handler as TOML, and change nothing
    #[arg(long, conflicts_with_all = ["dry_run", "audit"])]
    print: bool,
    /// The shim's path on the node [default: beside this program]
    #[arg(long, value_name = "PATH")]
    shim: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
}

impl Args {
    fn source(&self) -> Option<&str> {
        self.from_handler.as_deref()
    }

    fn writes(&self) -> bool {
        !self.dry_run && !self.print
    }
}

pub async fn run(args: Args, global: &Global) -> Result<Exit> {
    let mut outcome = Outcome::default();
    let ending = install(&args, global, &mut outcome).await;
    outcome.print(ID, ending, !args.writes(), global.output)
}

async fn install(args: &Args, global: &Global, outcome: &mut Outcome) -> Result<()> {
    let root = args.target.root()?;
    let mut journal = Journal::open(&root, args.writes())?;
    let node = args.target.observe(&root, global).await;
    let shim = Shim::find(&node, &root, args.shim.as_deref())?;
    let plan = plan::plan(args, &node, &root, journal.records(), &shim.path)?;
    if args.print {
        outcome.toml = Some(plan.toml);
        return Ok(());
    }

    let daemon = Daemon::of(&node, &root, global);
    let is_pending = is_pending(args, &node, &root, journal.records());
    let is_stale = root.is_live() && (is_pending || is_stale(args, &node, &plan));
    let must_restart = args.restart && is_stale && plan.place.form != Form::NodeConfig;
    if root.is_live() {
        shim.try_out().await?;
        validate::with_containerd(&plan.next, &plan.preview, Some(&args.handler)).await?;
    }
    if must_restart {
        daemon.check(&plan.next).await?;
    }
    let changes = net_changes(&root, &plan)?;
    if args.writes() {
        let receipt = shim.receipt(&root)?;
        journal.apply(&receipt.purpose, &receipt.changes)?;
        let earlier = journal.records().len();
        let written = shim.copy(&root).and_then(|()| {
            plan.steps.iter().try_for_each(|step| journal.apply(&step.purpose, &step.changes))
        });
        if let Err(error) = written {
            roll_back(&root, &mut journal, earlier)?;
            return Err(error);
        }
        if must_restart && let Err(failure) = confirm(args, &daemon, &plan).await {
            // With nothing new to write, the suspect is what an earlier run wrote.
            let suspects = usize::from(plan.steps.is_empty() && is_pending);
            roll_back(&root, &mut journal, earlier - suspects)?;
            return Err(daemon.recover(&failure).await);
        }
    }
    outcome.changes = changes;
    describe(args, &plan, &shim, outcome);

    let name = &args.handler;
    if !root.is_live() {
        outcome.say(SERVED, Status::Skip, "under --sysroot, containerd is not asked");
        if !root.is_executable(&shim.path) {
            let message = format!("{} is not under the sysroot", shim.path.display());
            outcome.warn("shim-missing", message, "copy it there, or name it with --shim");
        }
    } else if !is_stale || (must_restart && args.writes()) {
        let how = if is_stale { format!("restarted {}; ", daemon.unit) } else { String::new() };
        outcome.say(SERVED, Status::Pass, format!("{how}containerd serves handler {name:?}"));
    } else if must_restart {
        outcome.say(SERVED, Status::Skip, format!("would restart {}", daemon.unit));
    } else if plan.place.form == Form::NodeConfig {
        let (message, remedy) = ("nodeadm reads the new file only at boot", "reboot the node");
        if args.restart {
            return Err(refusal(message, remedy));
        }
        outcome.warn(SERVED, message, remedy);
    } else {
        outcome.warn(SERVED, format!("containerd has yet to load {name:?}"), daemon.remedy());
    }
    Ok(())
}

/// Whether an earlier run's write is the last that its file has seen, and containerd has not loaded
/// it. Someone else's edit is no reason for us to restart containerd.
fn is_pending(args: &Args, node: &Node, root: &Root, records: &[Record]) -> bool {
    let edited = || node.live.iter().flat_map(|live| &live.edited);
    let is_served = node.api().is_some_and(|api| api.handlers.get(&args.handler).is_some());
    let is_unloaded = |change: &Change| {
        root.entry(&change.path).is_ok_and(|entry| entry == change.after)
            && (!is_served || edited().any(|(_, _, path)| *path == change.path))
    };
    let last = records.last().filter(|last| ledger::handler_of(last) == Some(&args.handler));
    last.is_some_and(|last| last.changes.iter().any(is_unloaded))
}

/// Whether containerd runs on anything but the planned handler.
fn is_stale(args: &Args, node: &Node, plan: &Plan) -> bool {
    let (Some(api), Ok(config)) = (node.api(), &plan.next.containerd.config) else { return true };
    let purpose = ledger::handler_purpose(&args.handler);
    plan.steps.iter().any(|step| step.purpose == purpose)
        || !restart::agree(&api.handlers, &config.handlers, &args.handler)
}

async fn confirm(args: &Args, daemon: &Daemon, plan: &Plan) -> Result<()> {
    let setup = plan.next.configured();
    let setup = setup.ok_or_else(|| anyhow::anyhow!("the new files cannot be read"))?;
    let api =
        daemon.restart(|served| restart::agree(served, setup.handlers, &args.handler)).await?;
    match api.told.zip(setup.told).filter(|(told, expected)| told != expected) {
        Some((told, _)) => anyhow::bail!("containerd now tells the kubelet to use {told}"),
        None => Ok(()),
    }
}

/// Takes back every record after the first `kept`.
fn roll_back(root: &Root, journal: &mut Journal, kept: usize) -> Result<()> {
    while let Some(record) = journal.records().get(kept..).and_then(<[_]>::last).cloned() {
        let mut staged = root.clone();
        ledger::revert(&mut staged, &record)?;
        journal.take_back(&record, &Change::between(root, &staged)?)?;
    }
    Ok(())
}

/// One change for each file, however many steps touch it.
fn net_changes(root: &Root, plan: &Plan) -> Result<Vec<Change>> {
    let mut staged = root.clone();
    for change in plan.steps.iter().flat_map(|step| &step.changes) {
        staged.stage(&change.path, change.after.clone())?;
    }
    Change::between(root, &staged)
}

fn describe(args: &Args, plan: &Plan, shim: &Shim, outcome: &mut Outcome) {
    let (name, would) = (&args.handler, if args.writes() { "" } else { "would be " });
    if let Some(source) = &shim.copy_of {
        let message = format!("{} {would}copied to {}", source.display(), shim.path.display());
        outcome.say("shim-copy", Status::Pass, message);
    }
    let handlers = plan.next.containerd.config.as_ref().map(|config| &config.handlers);
    let default = handlers.map_or("", |handlers| &handlers.default);
    let mode = if plan.next.config().mode == Mode::Audit { "audit" } else { "enforce" };
    let state = match &plan.source {
        None => "was written by hand, and is left as it is".to_owned(),
        Some(source) => {
            let verb =
                if plan.steps.is_empty() { "is already" } else { &format!("{would}written") };
            format!("(a copy of {source:?}) {verb} in {}", plan.place.path.display())
        }
    };
    outcome.conclude(ID, format!("handler {name:?} {state}; default {default:?}, mode {mode}"));
}
