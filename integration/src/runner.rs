//! Runs scenarios on their nodes, with each shim, and reports the outcomes.

use std::collections::HashSet;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};

use crate::cri::Shim;
use crate::guest::Guest;
use crate::machine::{Ingredients, Machine};
use crate::nodes::{self, Node};
use crate::product::{Product, ProductSource};
use crate::scenario::{Kind, Scenario, Skip};
use crate::scenarios;
use crate::trial::Trial;
use crate::verdict::{self, Verdict};

#[derive(clap::Args)]
pub struct Selection {
    /// Scenarios whose names start with these, on all of their nodes [default: those of `make test`]
    prefixes: Vec<String>,
    /// Only on this node (repeatable)
    #[arg(long, short)]
    node: Vec<String>,
    /// Only with this shim
    #[arg(long, short)]
    shim: Option<Shim>,
    /// The scenarios, nodes and counts of `make test-all`
    #[arg(long)]
    long: bool,
    /// Use the guest as it was left, not a fresh one for each trial
    #[arg(long)]
    keep: bool,
    /// Have the guest for the whole run, not in turns with other runs
    #[arg(long)]
    hold: bool,
}

impl Selection {
    fn cases(&self) -> Result<Vec<(&'static Scenario, &'static Node)>> {
        for name in &self.node {
            nodes::named(name)?;
        }
        for prefix in &self.prefixes {
            let known = scenarios::all().any(|scenario| scenario.name.starts_with(prefix));
            ensure!(known, "no scenario's name starts with {prefix:?}; `lab list` shows them");
        }
        let everything = self.prefixes.is_empty();
        let mut cases = Vec::new();
        for scenario in scenarios::all() {
            if everything || self.prefixes.iter().any(|prefix| scenario.name.starts_with(prefix)) {
                let long = if self.long || !everything { scenario.long_nodes } else { &[] };
                for name in scenario.nodes.iter().chain(long) {
                    if self.node.is_empty() || self.node.iter().any(|node| node == name) {
                        cases.push((scenario, nodes::named(name)?));
                    }
                }
            }
        }
        ensure!(!cases.is_empty(), "none of those scenarios runs on {}", self.node.join(" or "));
        Ok(cases)
    }

    fn shims(&self, kind: Kind) -> Vec<Shim> {
        match (kind, self.shim) {
            (Kind::Single, _) => vec![Shim::Cgward],
            (_, Some(shim)) => vec![shim],
            // `make test` has no time for the stock shim, whose outcome says nothing of a change.
            (_, None) if self.prefixes.is_empty() && !self.long => {
                vec![Shim::Cgward]
            }
            (_, None) => vec![Shim::Stock, Shim::Cgward],
        }
    }
}

/// Returns whether nothing failed.
pub fn run(selection: &Selection, source: &ProductSource) -> Result<bool> {
    let cases = selection.cases()?;
    thread::scope(|scope| {
        // A first run downloads and builds for its nodes while cargo compiles. A failure here shows
        // in the trial that needs the node.
        scope.spawn(|| {
            let mut seen = HashSet::new();
            let mut nodes = cases.iter().map(|case| case.1).filter(|node| seen.insert(node.name));
            let _ = nodes.try_for_each(|node| Ingredients::gather(node).map(drop));
        });
        run_cases(&cases, selection, source)
    })
}

fn run_cases(
    cases: &[(&'static Scenario, &'static Node)],
    selection: &Selection,
    source: &ProductSource,
) -> Result<bool> {
    let product = source.load()?;
    let held = selection.hold.then(|| Machine::acquire("a whole run")).transpose()?;
    let (mut passed, mut skipped, mut failed) = (0, 0, Vec::new());
    for &(scenario, node) in cases {
        let title = format!("{} on {}", scenario.name, node.name);
        let mut verdict = Verdict::Passed;
        let mut lines = Vec::new();
        for shim in selection.shims(scenario.kind) {
            let case =
                Case { scenario, node, shim, selection, product: &product, held: held.as_ref() };
            verdict = verdict.max(case.run_trial(&title, &mut lines));
        }
        let label = match scenario.kind_on(node.name) {
            Kind::Fault => " (fault)",
            Kind::Regression => " (regression check)",
            Kind::Single => "",
        };
        let word = ["ok  ", "skip", "FAIL"][verdict as usize];
        println!("{word} {title}{label}\n       {}", lines.join("\n").replace('\n', "\n       "));
        match verdict {
            Verdict::Passed => passed += 1,
            Verdict::Skipped => skipped += 1,
            Verdict::Failed => failed.push(title),
        }
    }
    println!();
    failed.iter().for_each(|title| println!("failed: {title}"));
    println!("{passed} passed, {} failed, {skipped} skipped", failed.len());
    Ok(failed.is_empty())
}

struct Case<'a> {
    scenario: &'static Scenario,
    node: &'static Node,
    shim: Shim,
    selection: &'a Selection,
    product: &'a Product,
    held: Option<&'a Machine>,
}

impl Case<'_> {
    /// Runs one trial and adds a description of its outcome to `lines`.
    fn run_trial(&self, title: &str, lines: &mut Vec<String>) -> Verdict {
        let shim = self.shim;
        let (_turn, started, trial) = match self.set_up(title) {
            Ok(ready) => ready,
            Err(error) => {
                lines.push(format!("{shim:6} did not run: {error:#}"));
                return if error.is::<Skip>() { Verdict::Skipped } else { Verdict::Failed };
            }
        };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| (self.scenario.run)(&trial)))
            .unwrap_or_else(|panic| {
                let literal = panic.downcast_ref::<&str>().copied();
                let message = panic.downcast_ref::<String>().map(String::as_str).or(literal);
                Err(anyhow!("panicked: {}", message.unwrap_or_default()))
            });
        let (verdict, story) = verdict::judge(self.scenario.kind_on(self.node.name), shim, outcome);
        lines.push(format!("{shim:6} {:3} s  {story}", started.elapsed().as_secs()));
        let log = (verdict == Verdict::Failed).then(|| containerd_log(&trial));
        lines.extend(trial.into_notes().iter().map(|note| format!("{:14}{note}", "")));
        lines.extend(log);
        verdict
    }

    fn set_up(&self, title: &str) -> Result<(Option<Machine>, Instant, Trial)> {
        let ingredients = Ingredients::gather(self.node)?;
        (self.scenario.prepare)()?;
        let mut programs = Vec::new();
        for recipe in self.scenario.programs {
            for file in fs::read_dir(recipe.build()?)? {
                let file = file?;
                let path = format!("/lab/{}/{}", recipe.name, file.file_name().display());
                programs.push((path, fs::read(file.path())?));
            }
        }
        let turn = self.held.is_none().then(|| Machine::acquire(title)).transpose()?;
        let machine = turn.as_ref().or(self.held).context("no guest")?;
        let start = if self.selection.keep { Machine::as_left } else { Machine::fresh };
        let guest = start(machine, &ingredients)?;
        let started = Instant::now();
        self.product.install(&guest, self.node)?;
        for (path, content) in programs {
            guest.write_program(&path, content)?;
        }
        Ok((turn, started, Trial::new(guest, self.node, self.shim, self.selection.long)?))
    }
}

fn containerd_log(guest: &Guest) -> String {
    let script =
        "{ cat /var/log/containerd.log || journalctl -b -u containerd -o cat; } 2>/dev/null |
        grep -v 'loading plugin' | tac |
        sed '9,$ { /level=info/ { /cgward/!d } }' | head -n 30 | tac | cut -c -700";
    let log = guest.with_timeout(Duration::from_secs(30)).sh(script);
    match log {
        Ok(log) => format!("containerd's last warnings and last lines:\n{log}"),
        Err(error) => format!("{error:#}\nthe end of the console:\n{}", Machine::console_tail()),
    }
}
