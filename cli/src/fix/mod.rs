//! `cgward fix`: applies the remedies of `doctor` and `drift`.

mod cgroups;
mod session;
mod steps;

use cgward_policy::finding::{Finding, Status};
use clap::builder::PossibleValuesParser;

use crate::exit::Exit;
use crate::options::{Global, Target};
use crate::repairs;
use crate::report::Report;
use cgward_node::doctor::CHECKS;
use cgward_node::edit::{Change, Diffs, Purpose, UndoLog};
use session::Session;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The checks of `doctor` whose faults to fix; with none, only lists what could be done
    #[arg(value_name = "CHECK", hide_possible_values = true,
          value_parser = PossibleValuesParser::new(CHECKS.iter().map(|check| check.id)))]
    checks: Vec<String>,
    /// Repair the limits of one running pod or container: POD, NAMESPACE/POD[/CONTAINER], or the start of an id
    #[arg(long, value_name = "NAME|ID", conflicts_with_all = ["checks", "all", "undo", "sysroot"])]
    container: Option<String>,
    /// Fix everything that can be fixed, on the node and in its containers
    #[arg(long, conflicts_with = "checks")]
    all: bool,
    /// Show the changes, and make none
    #[arg(long)]
    dry_run: bool,
    /// Restore the files that earlier runs changed, for these checks or for all
    #[arg(long)]
    undo: bool,
    /// Restart the services that must read a changed file
    #[arg(long, conflicts_with_all = ["sysroot", "container"])]
    restart: bool,
    #[command(flatten)]
    target: Target,
}

impl Args {
    fn is_listing(&self) -> bool {
        self.checks.is_empty() && self.container.is_none() && !self.all && !self.undo
    }

    fn writes(&self) -> bool {
        !self.dry_run && !self.is_listing()
    }

    fn covers(&self, check: &str) -> bool {
        self.checks.is_empty() || self.checks.iter().any(|named| named == check)
    }
}

pub async fn run(args: Args, global: &Global) -> anyhow::Result<Exit> {
    // First of all, since a container may be frozen until then.
    let mut findings = match args.target.sysroot {
        None => repairs::recover(args.dry_run).await,
        Some(_) => Vec::new(),
    };
    let (of_node, changes) = match args.container {
        Some(_) => Default::default(),
        None => fix_node(&args, global).await?,
    };
    findings.extend(of_node);
    if args.checks.is_empty() && !args.undo && args.target.sysroot.is_none() {
        findings.extend(mend_containers(&args, global).await?);
    }
    Report::new(findings, Diffs::new(&changes, !args.writes())).print(global.output, |report| {
        let diffs = if args.is_listing() { String::new() } else { report.extra.text() };
        let last_word = match report.findings.is_empty() {
            true if args.undo => "Nothing to undo.\n",
            true => "Nothing to fix.\n",
            false if args.is_listing() => "\nNothing was changed. Name a check, or give --all.\n",
            false => "",
        };
        diffs + &report.findings_text() + last_word
    })
}

async fn fix_node(args: &Args, global: &Global) -> anyhow::Result<(Vec<Finding>, Vec<Change>)> {
    let root = args.target.root()?;
    let journal = (args.writes() || args.undo).then(|| UndoLog::open(&root, args.writes()));
    let journal = journal.transpose()?;
    let records: Vec<_> = journal.iter().flat_map(UndoLog::records).cloned().collect();
    let node = args.target.observe(&root, global).await;
    let config = node.config();
    let mut session = Session::new(global, root, node, journal.filter(|_| args.writes()));
    if args.undo {
        for record in records.iter().rev() {
            if let Purpose::Fix(check) = &record.purpose
                && args.covers(check)
            {
                session.undo(check, record).await;
            }
        }
    } else {
        let is_named = !args.checks.is_empty();
        for check in CHECKS.iter().filter(|check| args.covers(check.id)) {
            if is_named || !config.ignore.iter().any(|id| id == check.id) {
                session.fix(check, is_named).await;
            }
        }
    }
    Ok(session.finish(args.restart).await)
}

async fn mend_containers(args: &Args, global: &Global) -> anyhow::Result<Vec<Finding>> {
    match cgroups::run(global, args.container.as_deref(), !args.writes()).await {
        // The node's remedies matter most when containerd is down, so they are still reported.
        Err(error) if args.container.is_none() => {
            let message = format!("the containers were not looked at: {error:#}");
            Ok(vec![Finding::new("drift-unknown", Status::Unknown, message)])
        }
        outcome => outcome,
    }
}
