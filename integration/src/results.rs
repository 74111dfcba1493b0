//! The outcomes of a run, kept so that one which is cut short can go on where it stopped.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::verdict::Verdict;

/// One scenario on one node, with all of its trials.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub scenario: String,
    pub node: String,
    /// A fingerprint of all that must stay the same for it to count in a later run.
    pub inputs: String,
    pub verdict: Verdict,
    /// What was printed for each trial.
    pub lines: Vec<String>,
}

#[derive(Default)]
pub struct Results {
    outcomes: Vec<Outcome>,
    file: Option<File>,
}

impl Results {
    /// Reads what earlier runs left in `path`, and keeps new outcomes there. Failures are kept too:
    /// running them again would hide a test that fails only at times.
    pub fn kept_in(path: &Path, is_current: impl Fn(&Outcome) -> bool) -> Result<Self> {
        let file = File::options().create(true).read(true).append(true).open(path);
        let mut file = file.with_context(|| format!("opening {}", path.display()))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        // A run that was killed may have left half a line.
        let lines = bytes.split(|&byte| byte == b'\n');
        let outcomes = lines.filter_map(|line| serde_json::from_slice(line).ok());
        Ok(Self { outcomes: outcomes.filter(is_current).collect(), file: Some(file) })
    }

    pub fn find(&self, scenario: &str, node: &str) -> Option<&Outcome> {
        self.outcomes.iter().rfind(|outcome| outcome.scenario == scenario && outcome.node == node)
    }

    pub fn add(&mut self, outcome: Outcome) -> Result<()> {
        if let Some(file) = &mut self.file {
            file.write_all(format!("\n{}", serde_json::to_string(&outcome)?).as_bytes())?;
        }
        self.outcomes.push(outcome);
        Ok(())
    }

    /// A Markdown table that counts these scenarios by their node and their outcome.
    pub fn table<'a>(&self, cases: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
        const COLUMNS: [Option<Verdict>; 4] =
            [Some(Verdict::Passed), Some(Verdict::Failed), Some(Verdict::Skipped), None];
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for (scenario, node) in cases {
            let verdict = self.find(scenario, node).map(|outcome| outcome.verdict);
            by_node.entry(node).or_default().push(verdict);
        }
        let all = by_node.values().flatten().copied().collect();
        let mut table =
            String::from("| Node | Passed | Failed | Skipped | Not run |\n|---|--:|--:|--:|--:|");
        for (node, verdicts) in by_node.into_iter().chain([("All", all)]) {
            let count = |column| verdicts.iter().filter(|&&verdict| verdict == column).count();
            let counts = COLUMNS.map(|column| count(column).to_string());
            let _ = write!(table, "\n| {node} | {} |", counts.join(" | "));
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(scenario: &str, node: &str, verdict: Verdict) -> Outcome {
        Outcome {
            scenario: scenario.into(),
            node: node.into(),
            inputs: "this build".into(),
            verdict,
            lines: vec!["a\nb".into()],
        }
    }

    #[test]
    fn a_later_run_finds_each_whole_outcome_of_its_own_build() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("results");
        let open = || Results::kept_in(&path, |outcome| outcome.inputs == "this build");
        let (failed, passed) =
            (outcome("a", "v1", Verdict::Failed), outcome("b", "v1", Verdict::Passed));
        open().unwrap().add(failed.clone()).unwrap();
        File::options()
            .append(true)
            .open(&path)
            .unwrap()
            .write_all(b"\n{\"scenario\":\"c\xc3")
            .unwrap();
        open().unwrap().add(passed.clone()).unwrap();
        let stale =
            Outcome { inputs: "another build".into(), ..outcome("a", "v1", Verdict::Passed) };
        open().unwrap().add(stale).unwrap();

        let results = open().unwrap();
        assert_eq!(results.outcomes, [failed, passed]);
        assert_eq!(results.find("a", "v2"), None);
    }

    #[test]
    fn the_table_counts_what_has_not_run() {
        let mut results = Results::default();
        results.add(outcome("a", "v1", Verdict::Passed)).unwrap();
        results.add(outcome("a", "v2", Verdict::Failed)).unwrap();
        let table = results.table([("a", "v1"), ("a", "v2"), ("b", "v2")]);
        let rows = ["| v1 | 1 | 0 | 0 | 0 |", "| v2 | 0 | 1 | 0 | 1 |", "| All | 1 | 1 | 0 | 1 |"];
        assert_eq!(table.lines().skip(2).collect::<Vec<_>>(), rows);
    }
}
