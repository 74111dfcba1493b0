//! `cgward doctor`: prints the node's checks.

use cgward_node::doctor::{Facts, examine};
use cgward_policy::finding::{Finding, Status};

use crate::exit::Exit;
use crate::options::{Global, Target};
use crate::report::Report;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

#[derive(serde::Serialize)]
struct Extra {
    node: Facts,
}

pub async fn run(args: Args, global: &Global) -> anyhow::Result<Exit> {
    let node = args.target.observe(&args.target.root()?, global).await;
    let report = Report::new(examine(&node), Extra { node: Facts::of(&node) });
    report.ignoring(&node.config()).print(global.output, |report| {
        format!("{}\n{}\n{}\n", report.extra.node, report.findings_text(), tally(&report.findings))
    })
}

fn tally(findings: &[Finding]) -> String {
    let statuses = [Status::Fail, Status::Unknown, Status::Warn, Status::Pass, Status::Skip];
    let counts = statuses.iter().filter_map(|&status| {
        let count = findings.iter().filter(|finding| finding.status == status).count();
        (count > 0).then(|| format!("{count} {status}"))
    });
    counts.collect::<Vec<_>>().join(", ")
}
