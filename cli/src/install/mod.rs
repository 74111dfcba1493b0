//! `cgward install` and `uninstall`: our handler in containerd's configuration.

mod args;
mod compact;
mod destination;
mod handler;
pub mod helm_hook;
mod outcome;
mod plan;
mod removal;
mod restart;
mod risks;
mod shim;
mod stranding;
pub mod uninstall;
mod users;
mod validate;

use anyhow::{Context, Result, bail};
use cgward_node::{Node, Root};
use cgward_policy::config::Mode;
use cgward_policy::finding::Status;

use crate::exit::Exit;
use crate::options::Global;
pub use args::Args;
use cgward_node::edit::{Change, Purpose, UndoEntry, UndoLog};
use outcome::{Outcome, SERVED, refusal};
use plan::InstallPlan;
use restart::ContainerdService;
use shim::Shim;

const ID: &str = "install";

pub async fn run(args: Args, global: &Global) -> Result<Exit> {
    let mut outcome = Outcome::default();
    let ending = install(&args, global, &mut outcome).await;
    outcome.print(ID, ending, !args.writes(), global.output)
}

async fn install(args: &Args, global: &Global, outcome: &mut Outcome) -> Result<()> {
    let root = args.target.root()?;
    let mut journal = UndoLog::open(&root, args.writes())?;
    let node = args.target.observe(&root, global).await;
    let shim = Shim::find(&node, &root, args.shim.as_deref())?;
    let plan = plan::plan(args, &node, &root, journal.records(), &shim.path)?;
    if args.print {
        outcome.toml = Some(plan.toml);
        return Ok(());
    }

    let service = ContainerdService::of(&node, global);
    let is_pending = is_pending(args, &node, &root, journal.records());
    let is_stale = root.is_live() && (is_pending || is_stale(args, &node, &plan));
    let waits_for_boot = plan.destination.file.is_read_at_boot;
    let must_restart = args.restart && is_stale && !waits_for_boot;
    if root.is_live() {
        shim.ensure_runs().await?;
        validate::with_containerd(&plan.next, &plan.preview, Some(&args.handler)).await?;
    }
    if must_restart {
        service.check(&plan.next).await?;
    }
    if args.writes() {
        for step in &plan.steps {
            compact::before_adding(&step.purpose, &node, &root, &mut journal)?;
        }
        journal.apply(&Purpose::ShimFiles, &shim.mark_as_copy(&root)?)?;
        let earlier = journal.records().len();
        let written = shim.copy(&root).and_then(|()| {
            plan.steps.iter().try_for_each(|step| journal.apply(&step.purpose, &step.changes))
        });
        if let Err(error) = written {
            roll_back(&root, &mut journal, earlier)?;
            return Err(error);
        }
        if must_restart && let Err(failure) = confirm(args, &service, &plan, outcome).await {
            // If this run wrote nothing, the likely cause is what the run before it wrote, so that
            // is undone.
            let earlier_to_undo = usize::from(plan.steps.is_empty() && is_pending);
            roll_back(&root, &mut journal, earlier - earlier_to_undo)?;
            return Err(service.recover(&failure, outcome).await);
        }
    }
    outcome.changes = plan.net_changes.clone();
    describe(args, &plan, &shim, outcome);
    for risk in risks::of(&node, &root, &plan, &shim.path) {
        outcome.warn("install-risk", risk.message, risk.remedy);
    }

    let name = &args.handler;
    if !root.is_live() {
        outcome.say(SERVED, Status::Skip, "under --sysroot, containerd is not asked");
        if !root.is_executable(&shim.path) {
            let message = format!("{} is not under the sysroot", shim.path.display());
            outcome.warn("shim-missing", message, "copy it there, or name it with --shim");
        }
    } else if !is_stale || (must_restart && args.writes()) {
        let how = if is_stale { format!("restarted {}; ", service.unit) } else { String::new() };
        outcome.say(SERVED, Status::Pass, format!("{how}containerd serves handler {name:?}"));
    } else if must_restart {
        outcome.say(SERVED, Status::Skip, format!("would restart {}", service.unit));
    } else if waits_for_boot {
        let (message, remedy) =
            (format!("{} reads the new file only at boot", node.layout.name), "reboot the node");
        if args.restart {
            return Err(refusal(message, remedy));
        }
        outcome.warn(SERVED, message, remedy);
    } else {
        outcome.warn(SERVED, format!("containerd has yet to load {name:?}"), service.remedy());
    }
    Ok(())
}

/// Whether the latest change to a file is an earlier `install`'s, and containerd has not loaded it.
/// An edit by someone else is no reason for us to restart containerd.
fn is_pending(args: &Args, node: &Node, root: &Root, records: &[UndoEntry]) -> bool {
    let edited = || node.live.iter().flat_map(|live| &live.edited);
    let is_served = node.api().is_some_and(|api| api.handlers.get(&args.handler).is_some());
    let is_unloaded = |change: &Change| {
        root.entry(&change.path).is_ok_and(|entry| entry == change.after)
            && (!is_served || edited().any(|file| file.path == change.path))
    };
    let last = records.last().filter(|last| last.handler() == Some(&args.handler));
    last.is_some_and(|last| last.changes.iter().any(is_unloaded))
}

/// Whether what containerd has loaded differs from the planned handler.
fn is_stale(args: &Args, node: &Node, plan: &InstallPlan) -> bool {
    let (Some(api), Ok(config)) = (node.api(), &plan.next.containerd.config) else { return true };
    let purpose = Purpose::Handler(args.handler.clone());
    plan.steps.iter().any(|step| step.purpose == purpose)
        || !restart::agree(&api.handlers, &config.handlers, &args.handler)
}

async fn confirm(
    args: &Args,
    service: &ContainerdService,
    plan: &InstallPlan,
    outcome: &mut Outcome,
) -> Result<()> {
    let setup = plan.next.configured().context("the new files cannot be read")?;
    let api = service
        .restart(|served| restart::agree(served, setup.handlers, &args.handler), outcome)
        .await?;
    match api.reported_driver.zip(setup.reported_driver) {
        Some((now, wanted)) if now != wanted => {
            bail!("containerd now tells the kubelet to use {now}")
        }
        _ => Ok(()),
    }
}

/// Undoes every record after the first `kept`.
fn roll_back(root: &Root, journal: &mut UndoLog, kept: usize) -> Result<()> {
    while let Some(record) = journal.records().get(kept..).and_then(<[_]>::last).cloned() {
        let mut staged = root.clone();
        record.stage_undo(&mut staged)?;
        journal.undo(&record, &Change::between(root, &staged)?)?;
    }
    Ok(())
}

fn describe(args: &Args, plan: &InstallPlan, shim: &Shim, outcome: &mut Outcome) {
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
            format!("(a copy of {source:?}) {verb} in {}", plan.destination.file.path.display())
        }
    };
    outcome.conclude(ID, format!("handler {name:?} {state}; default {default:?}, mode {mode}"));
}
