//! Holds each `drift` that a scenario runs against that of another build, such as a release.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};

use crate::trial::{Report, Trial};

pub const PROGRAM: &str = "/lab/reference/cgward";
/// Messages and remedies are for people, and may change.
const WHAT: [&str; 8] =
    ["id", "status", "level", "resource", "asked", "unit", "kernel", "after_reload"];
const WHERE: [&str; 4] = ["subject", "bound_by", "cgroup", "container_id"];

/// Notes how the two differ. That is no failure, since the difference may be a fault that was mended.
pub fn compare(t: &Trial, arguments: &str, ours: &Report) -> Result<()> {
    let (ours, theirs) = (findings(ours), findings(&t.report_of(PROGRAM, arguments)?));
    if ours == theirs {
        t.note(format!("`{arguments}`: the same {} findings as the reference", ours.len()));
    } else if ours != findings(&t.report_of("cgward", arguments)?) {
        t.note(format!("`{arguments}`: not compared, since the node was changing"));
    } else {
        t.note(format!("`{arguments}`: the same {} findings, but for:", (&ours & &theirs).len()));
        for (whose, only) in [("ours", &ours - &theirs), ("the reference's", &theirs - &ours)] {
            let mut counts = BTreeMap::<_, usize>::new();
            only.into_iter().for_each(|(what, _)| *counts.entry(what).or_default() += 1);
            counts
                .iter()
                .for_each(|(what, count)| t.note(format!("  {count} only {whose}: {what}")));
        }
    }
    Ok(())
}

fn findings(report: &Report) -> BTreeSet<(String, String)> {
    let brief = |finding: &Value| {
        let [what, place] = [&WHAT[..], &WHERE]
            .map(|fields| json!(Vec::from_iter(fields.iter().map(|it| &finding[it]))));
        (what.to_string(), place.to_string())
    };
    report.findings().iter().map(brief).collect()
}
