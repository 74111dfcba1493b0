//! `cgward uninstall`: removes what `install` added, and keeps what others have written since.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use cgward_host::config::LAST_GOOD_PATH;
use cgward_node::containerd::{Handler, Handlers};
use cgward_node::live::Api;
use cgward_node::{Node, Root};
use cgward_policy::finding::{Finding, Status};

use super::destination::{self, is_generated};
use super::outcome::{Outcome, SERVED, refusal};
use super::plan::others;
use super::restart::ContainerdService;
use super::{handler, removal, shim, stranding, users, validate};
use crate::exit::Exit;
use crate::label;
use crate::options::{Global, Target};
use cgward_node::edit::{Change, Purpose, UndoEntry, UndoLog, remove_if_empty, write_all};

const ID: &str = "uninstall";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The handler to remove [default: every one that `install` added]
    #[arg(long, value_name = "NAME", value_parser = handler::parse_name)]
    handler: Option<String>,
    /// Restart containerd if need be, and roll back if it does not come up
    #[arg(long, conflicts_with = "sysroot")]
    restart: bool,
    /// Show the changes, and make none
    #[arg(long)]
    dry_run: bool,
    /// Go on even if pods name the handler, or containerd requires the NRI plugin
    #[arg(long)]
    force: bool,
    /// Change nothing; name the pods and handlers that need the shim's file, and fail if any does
    #[arg(long, conflicts_with_all = ["handler", "restart", "dry_run", "force"])]
    check_unused: bool,
    /// Change nothing; fail if containerd requires the NRI plugin, so that the agent must stay
    #[arg(long, conflicts_with_all = ["handler", "restart", "dry_run", "force", "check_unused"])]
    check_agent: bool,
    #[command(flatten)]
    target: Target,
}

impl Args {
    /// A package's scripts ask this much wherever they run, as in an image that is being built.
    pub fn only_checks(&self) -> bool {
        self.check_unused || self.check_agent
    }
}

pub async fn run(args: Args, global: &Global) -> Result<Exit> {
    let mut outcome = Outcome::default();
    let ending = if args.check_unused {
        check_unused(&args, global, &mut outcome).await
    } else if args.check_agent {
        check_agent(&args, global, &mut outcome).await
    } else {
        uninstall(&args, global, &mut outcome).await
    };
    outcome.print(ID, ending, args.dry_run || args.only_checks(), global.output)
}

async fn check_agent(args: &Args, global: &Global, outcome: &mut Outcome) -> Result<()> {
    let node = args.target.observe(&args.target.root()?, global).await;
    match (stranding::of_plugin(&node), &node.containerd.config) {
        (Some(failure), _) => outcome.findings.push(failure),
        (None, Ok(_)) => {
            outcome.say(ID, Status::Pass, "containerd does not require the NRI plugin")
        }
        (None, Err(problem)) => outcome.say(ID, Status::Unknown, problem.to_string()),
    }
    Ok(())
}

async fn check_unused(args: &Args, global: &Global, outcome: &mut Outcome) -> Result<()> {
    let root = args.target.root()?;
    let node = args.target.observe(&root, global).await;
    outcome.findings = users::of_shim(&node, &root, node.api().map(|api| &api.handlers));
    outcome.findings.iter_mut().for_each(|finding| finding.status = Status::Fail);
    node.containerd.config?;
    if outcome.findings.is_empty() {
        outcome.say("shim-in-use", Status::Pass, "no pod or handler needs the shim");
    }
    Ok(())
}

async fn uninstall(args: &Args, global: &Global, outcome: &mut Outcome) -> Result<()> {
    let root = args.target.root()?;
    let mut journal = UndoLog::open(&root, !args.dry_run)?;
    let records = journal.records().to_vec();
    let node = args.target.observe(&root, global).await;
    let installed = removal::installed(&node, &root, &records);
    let is_wanted = |name: &&str| args.handler.as_deref().is_none_or(|wanted| wanted == *name);
    let names: Vec<&str> = installed.iter().map(String::as_str).filter(is_wanted).collect();
    let is_last = names.len() == installed.len();

    let (staged, undone) = plan(&node, &root, &records, &names, is_last)?;
    let next = node.reread(&staged);
    let changes = Change::meaningful(&root, &staged)?;
    let service = ContainerdService::of(&node, global);
    let mut served = node.api().map(|api| api.handlers.clone());
    // After an earlier run without `--restart`, the handler is in no file, but containerd still
    // serves it.
    let is_gone = |served: &Handlers| {
        let mut ours = served.all.iter().filter(|h| h.is_ours() && is_wanted(&h.name.as_str()));
        ours.all(|ours| stays(&next, &names, &ours.name, served))
    };
    let is_stale = served.as_ref().map_or(!changes.is_empty(), |served| !is_gone(served));
    let goes = |name: &str| {
        let loaded = node.api().and_then(|api| api.handlers.get(name));
        loaded.is_some_and(Handler::is_ours) && is_wanted(&name) && !is_kept(&next, &names, name)
    };
    let mut harm = stranding::of_node(&node, goes, !names.is_empty());
    // With `--handler`, the user may well mean to keep the agent.
    harm.extend(stranding::of_plugin(&node).filter(|_| args.handler.is_none()));
    if !harm.is_empty() && !args.force {
        outcome.findings = harm;
        return Err(refusal("nothing was changed", "mend the above, or give --force"));
    }
    let waits_for_boot =
        changes.iter().any(|change| destination::is_read_at_boot(&node, &root, &change.path));
    let must_restart = args.restart && is_stale && !waits_for_boot;
    // A configuration that was already broken is not validated, so that our part of it can still be
    // removed.
    if root.is_live() && !changes.is_empty() && node.api().is_some() && next.configured().is_some()
    {
        validate::with_containerd(&next, &staged, None).await?;
    }
    if must_restart {
        service.check(&next).await?;
    }

    if !args.dry_run {
        write_all(&root, &changes)?;
        if must_restart {
            // A pod may have started since the check.
            let is_harmless = |api: Api| match stranding::of_pods(&api, goes).pop() {
                Some(stranded) if !args.force => Err(anyhow!(stranded.message)),
                _ => Ok(api),
            };
            match service.restart(is_gone, outcome).await.and_then(is_harmless) {
                Ok(api) => served = Some(api.handlers),
                Err(failure) => {
                    let back: Vec<_> = changes.iter().rev().map(Change::reversed).collect();
                    write_all(&root, &back)?;
                    return Err(service.recover(&failure, outcome).await);
                }
            }
        }
        if root.is_live() && harm.is_empty() {
            label::withdraw(&names)?;
        }
        // The records are forgotten last. Undoing one twice does no harm, so a killed run can be
        // repeated.
        undone.iter().try_for_each(|record| journal.forget(record))?;
    } else if must_restart {
        served = None;
    }
    outcome.changes = changes;

    let users = users::of_shim(&next, &staged, served.as_ref());
    if is_last && users.is_empty() {
        remove_shim_files(args, &root, &mut journal, outcome)?;
        // While the file is broken, the copy is what a plugin or an agent still follows.
        if !args.dry_run && node.own_config.is_ok() {
            remove_last_good_config(&root)?;
        }
    }
    let would = if args.dry_run { "would be " } else { "" };
    let message = match names.is_empty() {
        true => "containerd's files hold no such handler from `cgward install`".to_owned(),
        false => format!("handler {} {would}removed", names.join(", ")),
    };
    outcome.conclude(ID, message);
    if must_restart {
        outcome.say(SERVED, Status::Pass, format!("{} {would}restarted", service.unit));
    } else if is_stale && root.is_live() {
        let remedy = if waits_for_boot { "reboot the node".to_owned() } else { service.remedy() };
        outcome.warn(SERVED, "containerd has yet to load the change", remedy);
    }
    outcome.findings.extend(harm.into_iter().map(|it| Finding { status: Status::Warn, ..it }));
    if is_last {
        outcome.findings.extend(users);
    }
    Ok(())
}

/// Whether a handler that containerd serves should stay: the files still define it, and agree with
/// containerd on whether it is the default.
fn stays(next: &Node, removed: &[&str], name: &str, served: &Handlers) -> bool {
    let is_default = next.configured().is_some_and(|setup| setup.handlers.default == name);
    is_kept(next, removed, name) && (served.default != name || is_default)
}

/// Whether the files still define a handler.
fn is_kept(next: &Node, removed: &[&str], name: &str) -> bool {
    let origin = next.configured().and_then(|setup| setup.handlers.get(name)?.origin.as_ref());
    // A generated file keeps what we removed until it is rendered again.
    origin.is_some_and(|origin| !(removed.contains(&name) && is_generated(next, &origin.path)))
}

/// Stages the files without the handlers. Also returns the records that are then fully undone.
fn plan<'a>(
    node: &Node,
    root: &Root,
    records: &'a [UndoEntry],
    names: &[&str],
    is_last: bool,
) -> Result<(Root, Vec<&'a UndoEntry>)> {
    let mut staged = root.clone();
    removal::remove(node, &mut staged, records, names)?;
    removal::restore_default(node, &mut staged, records, names)?;
    let is_named = |record: &&UndoEntry| record.handler().is_some_and(|name| names.contains(&name));
    let mut undone: Vec<&UndoEntry> = records.iter().rev().filter(is_named).collect();

    let remaining = |node: &Node| node.configured().map(|setup| others(setup.handlers, names));
    let before = remaining(node);
    for record in records.iter().rev().filter(|record| record.purpose == Purpose::Prerequisite) {
        let mut without = staged.clone();
        let is_unneeded = record.stage_undo(&mut without).is_ok()
            && before.as_ref().is_none_or(|_| remaining(&node.reread(&without)) == before);
        if is_unneeded {
            staged = without;
        }
        let is_undone = |c: &Change| staged.entry(&c.path).is_ok_and(|entry| entry == c.before);
        undone.extend((is_last || record.changes.iter().all(is_undone)).then_some(record));
    }

    let next = node.reread(&staged);
    if before.is_some() && remaining(&next) != before {
        next.containerd.require_config()?;
        let message = format!("removing {} would change another handler", names.join(", "));
        return Err(refusal(message, "remove it by hand, then run this again"));
    }
    if let Some(reason) = node.switch_under_pods(&next) {
        return Err(refusal(reason, "drain the node first"));
    }
    Ok((staged, undone))
}

/// Removes the files that only the shim reads, and our copy of the shim.
fn remove_shim_files(
    args: &Args,
    root: &Root,
    journal: &mut UndoLog,
    outcome: &mut Outcome,
) -> Result<()> {
    let is_for_shim =
        |r: &&UndoEntry| matches!(r.purpose, Purpose::ShimFiles | Purpose::AuditMode(_));
    let records: Vec<UndoEntry> =
        journal.records().iter().rev().filter(is_for_shim).cloned().collect();
    let mut staged = root.clone();
    records.iter().try_for_each(|record| record.stage_undo(&mut staged))?;
    let changes = Change::between(root, &staged)?;
    if shim::is_copy(root) {
        let would = if args.dry_run { "would be " } else { "" };
        outcome.say("shim-copy", Status::Pass, format!("{} {would}removed", shim::USUAL_PATH));
    }
    if !args.dry_run {
        shim::remove_copy(root)?;
        write_all(root, &changes)?;
        records.iter().try_for_each(|record| journal.forget(record))?;
    }
    outcome.changes.extend(changes);
    Ok(())
}

fn remove_last_good_config(root: &Root) -> Result<()> {
    let path = root.resolve_parent(Path::new(LAST_GOOD_PATH))?;
    if root.exists(&path) {
        std::fs::remove_file(root.on_host(&path))
            .with_context(|| format!("cannot remove {LAST_GOOD_PATH}"))?;
        remove_if_empty(root, &[path.with_file_name("")]);
    }
    Ok(())
}
