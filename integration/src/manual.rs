//! Puts the outcomes of a whole `make test-all` into the manual.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs;

use anyhow::{Context, Result};

use crate::cache::source_dir;
use crate::results::{Outcome, Results};

const PAGE: &str = "../docs/compatibility.md";
const BEGIN: &str = "<!-- `make test-all` writes what follows. -->\n";
const END: &str = "<!-- Up to here. -->";
/// Other people's test suites, by how the names of their scenarios start. The first match counts.
const SUITES: [(&str, &str); 4] = [
    ("conformance/newest/", "critest 1.37"),
    ("conformance/", "critest 1.34"),
    ("containerd-tests/client", "containerd's `integration/client`"),
    ("containerd-tests/cri", "containerd's CRI `integration`"),
];
/// The scenarios whose notes are quoted, because their figures differ from run to run.
const QUOTED: [&str; 2] = ["oom/fast", "soak/one-pod"];

/// Leaves the page alone until every one of the cases has an outcome.
pub fn update(results: &Results, cases: &[(&str, &str)]) -> Result<()> {
    let path = source_dir().join(PAGE);
    let Some(tables) = tables(results, cases) else { return Ok(()) };
    let page = with_section(&fs::read_to_string(&path)?, &tables);
    fs::write(&path, page.with_context(|| format!("{PAGE} lacks {BEGIN:?} or {END:?}"))?)?;
    println!("The tables of docs/compatibility.md are now this run's.");
    Ok(())
}

fn tables(results: &Results, cases: &[(&str, &str)]) -> Option<String> {
    let outcomes = cases.iter().map(|(scenario, node)| results.find(scenario, node));
    let outcomes = outcomes.collect::<Option<Vec<_>>>()?;
    let by_node = results.table(cases.iter().copied());
    Some(format!("\n{by_node}\n\n{}\n{}\n", suites_table(&outcomes), quoted_table(&outcomes)))
}

/// A suite runs as several scenarios, so this adds up their tests.
fn suites_table(outcomes: &[&Outcome]) -> String {
    let mut totals = BTreeMap::<_, BTreeMap<_, (u32, u32)>>::new();
    for outcome in outcomes {
        let suite = SUITES.iter().find(|(prefix, _)| outcome.scenario.starts_with(prefix));
        let Some((_, suite)) = suite else { continue };
        let by_setup = totals.entry((suite, &outcome.node)).or_default();
        for (setup, note) in notes(outcome) {
            let Some((passed, failed)) = passed_and_failed(note) else { continue };
            let total = by_setup.entry(setup).or_default();
            *total = (total.0 + passed, total.1 + failed);
        }
    }
    let mut table = String::from(
        "| Tests passed | Node | The stock shim | With the NRI plugin | cgward |\n|---|---|--:|--:|--:|\n",
    );
    for ((suite, node), by_setup) in totals {
        let cells = ["stock", "nri", "cgward"].map(|setup| match by_setup.get(setup) {
            Some((passed, failed)) => format!("{passed} of {}", passed + failed),
            None => String::new(),
        });
        let _ = writeln!(table, "| {suite} | `{node}` | {} |", cells.join(" | "));
    }
    table
}

fn quoted_table(outcomes: &[&Outcome]) -> String {
    let mut table =
        String::from("| Scenario | Node | The stock shim | cgward |\n|---|---|---|---|\n");
    for outcome in outcomes.iter().filter(|outcome| QUOTED.contains(&outcome.scenario.as_str())) {
        let cells = ["stock", "cgward"].map(|wanted| {
            let notes = notes(outcome).into_iter().filter(|&(setup, _)| setup == wanted);
            notes.map(|(_, note)| note).collect::<Vec<_>>().join("; ").replace('|', "\\|")
        });
        let Outcome { scenario, node, .. } = outcome;
        let _ = writeln!(table, "| `{scenario}` | `{node}` | {} |", cells.join(" | "));
    }
    table
}

/// The first line of each note, with the setup that it is about. Notes are indented under their
/// trial's line, which starts with the setup. A trial of cgward that also runs the stock shim
/// labels those notes.
fn notes(outcome: &Outcome) -> Vec<(&str, &str)> {
    let (mut trial, mut notes) = ("", Vec::new());
    for line in &outcome.lines {
        match line.split_once(' ') {
            Some(("", note)) => {
                let note = note.lines().next().unwrap_or_default().trim();
                let of_stock = trial == "cgward" && note.starts_with("stock: ");
                notes.push((if of_stock { "stock" } else { trial }, note));
            }
            Some((setup, _)) => trial = setup,
            None => {}
        }
    }
    notes
}

/// Reads "21 specs passed and 0 failed" or "85 passed, 0 failed".
fn passed_and_failed(note: &str) -> Option<(u32, u32)> {
    let number_before =
        |word| note.split_once(word)?.0.rsplit(' ').find_map(|word| word.parse().ok());
    Some((number_before(" passed")?, number_before(" failed")?))
}

fn with_section(page: &str, section: &str) -> Option<String> {
    let (before, rest) = page.split_once(BEGIN)?;
    Some(format!("{before}{BEGIN}{section}{END}{}", rest.split_once(END)?.1))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::Verdict;

    fn outcome(scenario: &str, lines: &[&str]) -> Outcome {
        Outcome {
            scenario: scenario.into(),
            node: "v1".into(),
            inputs: String::new(),
            verdict: Verdict::Passed,
            lines: lines.iter().map(|&line| line.into()).collect(),
        }
    }

    #[test]
    fn only_a_whole_run_replaces_the_manuals_tables() {
        let mut results = Results::default();
        let lines = [
            "stock   9 s  shows the fault",
            "   7 of 20",
            "cgward  9 s  passes",
            "   a|b\nits log",
        ];
        results.add(outcome("oom/fast", &lines)).unwrap();
        assert_eq!(tables(&results, &[("oom/fast", "v1"), ("oom/fast", "v2")]), None);

        let tables = tables(&results, &[("oom/fast", "v1")]).unwrap();
        assert!(tables.contains("| `oom/fast` | `v1` | 7 of 20 | a\\|b |\n"));
        let page = fs::read_to_string(source_dir().join(PAGE)).unwrap();
        let once = with_section(&page, &tables).unwrap();
        assert!(once.contains(&tables) && once.ends_with(page.split(END).last().unwrap()));
        assert_eq!(with_section(&once, &tables), Some(once));
    }

    #[test]
    fn the_parts_of_a_suite_are_added_up_for_each_setup() {
        let rest = [
            "stock   9 s  passes",
            "   stock: 24 specs passed and 0 failed, of the suite's 113",
            "   critest skipped 1: failed to generate spec",
            "cgward  9 s  passes",
            "   cgward: 25 specs passed and 0 failed, of the suite's 113",
            "nri     9 s  passes",
            "   stock: 23 specs passed and 0 failed, of the suite's 113",
        ];
        let both_shims = [
            "cgward  3 s  passes",
            "   cgward: 0 specs passed and 2 failed, of the suite's 113",
            "   stock: 0 specs passed and 3 failed, of the suite's 113",
        ];
        let newest = ["cgward  3 s  passes", "   cgward: 1 specs passed and 0 failed, of 142"];
        let table = suites_table(&[
            &outcome("conformance/rest", &rest),
            &outcome("conformance/unknown-ids", &both_shims),
            &outcome("conformance/newest/oom-killed", &newest),
            &outcome("containerd-tests/cri", &["stock  9 s", "   57 passed, 1 failed, 3 skipped"]),
        ]);
        let rows = [
            "| containerd's CRI `integration` | `v1` | 57 of 58 |  |  |",
            "| critest 1.34 | `v1` | 24 of 27 | 23 of 23 | 25 of 27 |",
            "| critest 1.37 | `v1` |  |  | 1 of 1 |",
        ];
        assert_eq!(table.lines().skip(2).collect::<Vec<_>>(), rows);
    }
}
