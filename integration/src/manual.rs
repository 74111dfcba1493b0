//! Puts the outcomes of a whole `make test-all` into the manual.

use std::fs;

use anyhow::{Context, Result};

use crate::cache::source_dir;
use crate::results::{Outcome, Results};

const PAGE: &str = "../docs/compatibility.md";
const BEGIN: &str = "<!-- `make test-all` writes what follows. -->\n";
const END: &str = "<!-- Up to here. -->";
/// The scenarios whose notes give counts that a user would ask for.
const DETAILED: [&str; 4] = ["conformance/", "containerd-tests/", "oom/fast", "soak/"];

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
    let mut outcomes = outcomes.collect::<Option<Vec<_>>>()?;
    outcomes.retain(|it| DETAILED.iter().any(|prefix| it.scenario.starts_with(prefix)));
    let rows: String = outcomes.into_iter().map(row).collect();
    let counts = results.table(cases.iter().copied());
    Some(format!("\n{counts}\n\n| Scenario | Node | Trials |\n|---|---|---|\n{rows}\n"))
}

fn row(Outcome { scenario, node, lines, .. }: &Outcome) -> String {
    let words = |line: &String| {
        line.lines().next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let lines: Vec<_> = lines.iter().map(words).collect();
    format!("| `{scenario}` | `{node}` | {} |\n", lines.join("<br>").replace('|', "\\|"))
}

fn with_section(page: &str, section: &str) -> Option<String> {
    let (before, rest) = page.split_once(BEGIN)?;
    Some(format!("{before}{BEGIN}{section}{END}{}", rest.split_once(END)?.1))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::Verdict;

    #[test]
    fn only_a_whole_run_replaces_the_manuals_tables() {
        let mut results = Results::default();
        let lines = vec!["cgward  9 s  passes".into(), "     a|b\nits log".into()];
        let (scenario, node) = ("soak/one-pod".into(), "v2".into());
        let (inputs, verdict) = (String::new(), Verdict::Passed);
        results.add(Outcome { scenario, node, inputs, verdict, lines }).unwrap();
        assert_eq!(tables(&results, &[("soak/one-pod", "v2"), ("soak/one-pod", "v1")]), None);

        let tables = tables(&results, &[("soak/one-pod", "v2")]).unwrap();
        assert!(tables.contains("| `soak/one-pod` | `v2` | cgward 9 s passes<br>a\\|b |\n"));
        let page = fs::read_to_string(source_dir().join(PAGE)).unwrap();
        let once = with_section(&page, &tables).unwrap();
        assert!(once.contains(&tables) && once.ends_with(page.split(END).last().unwrap()));
        assert_eq!(with_section(&once, &tables), Some(once));
    }
}
