//! `cgward doctor`: the node's checks. Each is a pure function of what was observed.

mod controllers;
pub mod driver;
mod facts;
mod files;
mod handlers;
mod leftovers;
pub mod obstacles;
mod period;
mod shutdown;
pub mod verdict;
mod versions;

use cgward_node::Node;
use cgward_policy::finding::{Finding, Status};

use crate::Global;
use crate::exit::Exit;
use crate::options::Target;
use crate::report::Report;
pub use controllers::harmful_vetoes;
use facts::Facts;
use verdict::Verdict;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

#[derive(Debug)]
pub struct Check {
    pub id: &'static str,
    decide: fn(&Node) -> Verdict,
}

const fn check(id: &'static str, decide: fn(&Node) -> Verdict) -> Check {
    Check { id, decide }
}

pub static CHECKS: [Check; 18] = [
    check("cgward-config", files::own),
    check("containerd-config", files::containerd),
    check("kubelet-config", files::kubelet),
    check("logind-config", files::logind),
    check("containerd-api", files::api),
    check("restart-pending", files::restart_pending),
    check("driver-init-system", driver::init_system),
    check("driver-agreement", driver::agreement),
    check("handler-served", handlers::served),
    check("controllers-available", controllers::available),
    check("controllers-pinned", controllers::pinned),
    check("realtime-threads", controllers::realtime),
    check("cpu-period", period::holdable),
    check("shutdown-delay", shutdown::delay),
    check("shutdown-inhibitor", shutdown::inhibitor),
    check("leaked-scopes", leftovers::scopes),
    check("childless-shims", leftovers::shims),
    check("known-bad-versions", versions::combinations),
];

impl Check {
    pub fn run(&self, node: &Node) -> Vec<Finding> {
        let findings = (self.decide)(node).unwrap_or_else(|reason| vec![*reason]);
        findings.into_iter().map(|finding| Finding { id: self.id.to_owned(), ..finding }).collect()
    }
}

pub fn examine(node: &Node) -> Vec<Finding> {
    CHECKS.iter().flat_map(|check| check.run(node)).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_a_section_for_each_check_and_no_other() {
        let manual = include_str!("../../../docs/doctor.md");
        let sections: Vec<&str> = manual.split("\n### `").skip(1).collect();
        let ids: Vec<&str> = sections.iter().filter_map(|text| text.split('`').next()).collect();
        assert_eq!(ids, CHECKS.iter().map(|check| check.id).collect::<Vec<_>>());
        for (id, text) in ids.iter().zip(&sections) {
            assert!(text.contains("Cause") && text.contains("Remedy"), "{id}");
            assert_eq!(text.contains("**`fix`**"), crate::fix::can_mend(id), "{id}");
        }
    }
}
