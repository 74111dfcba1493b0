//! Runs scenarios on their nodes, with each shim, and reports the outcomes.

use std::collections::{HashMap, HashSet};
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow};

use crate::cache;
use crate::guest::Guest;
use crate::machine::{Ingredients, Machine};
use crate::manual;
use crate::nodes::Node;
use crate::product::{Product, ProductSource};
use crate::reference;
use crate::results::{Outcome, Results};
use crate::scenario::{Kind, Scenario, Skip};
use crate::scenarios;
use crate::selection::{Case, Selection};
use crate::trial::{Setup, Trial};
use crate::verdict::{self, Verdict};

/// Returns whether nothing failed.
pub fn run(selection: &Selection, source: &ProductSource) -> Result<bool> {
    let all = selection.cases()?;
    let cases = selection.shard_of(&all);
    let results = thread::scope(|scope| {
        // A first run downloads and builds for its nodes while cargo compiles. A failure here shows
        // in the trial that needs the node.
        scope.spawn(|| {
            let mut seen = HashSet::new();
            let mut nodes = cases.iter().map(|case| case.1).filter(|node| seen.insert(node.name));
            let _ = nodes.try_for_each(|node| Ingredients::gather(node).map(drop));
        });
        run_cases(&cases, selection, source)
    })?;
    let names = |(scenario, node): &Case| (scenario.name, node.name);
    println!("\n{}", results.table(all.iter().map(names)));
    if selection.is_everything() {
        manual::update(&results, &all.iter().map(names).collect::<Vec<_>>())?;
    }
    let outcomes =
        cases.iter().map(names).filter_map(|(scenario, node)| results.find(scenario, node));
    let failed: Vec<_> = outcomes.filter(|outcome| outcome.verdict == Verdict::Failed).collect();
    failed.iter().for_each(|outcome| println!("failed: {} on {}", outcome.scenario, outcome.node));
    Ok(failed.is_empty())
}

/// What cannot be had on this machine is left for the run to report as skipped.
pub fn gather(selection: &Selection) -> Result<()> {
    for (scenario, node) in selection.shard_of(&selection.cases()?) {
        let gathered = Ingredients::gather(node)
            .and_then(|_| (scenario.prepare)())
            .and_then(|()| scenario.programs.iter().try_for_each(|it| it.build().map(drop)));
        gathered.or_else(|error| error.downcast::<Skip>().map(drop))?;
    }
    Ok(())
}

/// The fingerprint of each scenario's inputs: the build, the options, and the scenario's own file.
/// The rest of the lab is left out, so that correcting one scenario does not undo hours of others.
fn inputs_by_scenario(
    selection: &Selection,
    build_id: &str,
) -> Result<HashMap<&'static str, String>> {
    let inputs = |scenario: &Scenario| {
        let text = fs::read(cache::source_dir().join("..").join(scenario.file))?;
        Ok((scenario.name, cache::fingerprint((build_id, selection.conditions(), text))))
    };
    scenarios::all().map(inputs).collect()
}

fn run_cases(cases: &[Case], selection: &Selection, source: &ProductSource) -> Result<Results> {
    let product = &source.load()?;
    let (mut results, mut inputs) = Default::default();
    if selection.resume {
        let path = selection.outcomes.clone().unwrap_or(cache::root()?.join("outcomes.jsonl"));
        eprintln!("lab: outcomes are kept in {}; remove it to start afresh", path.display());
        inputs = inputs_by_scenario(selection, &source.build_id(product)?)?;
        results = Results::kept_in(&path, |it| inputs.get(&*it.scenario) == Some(&it.inputs))?;
    }
    let held = selection.hold.then(|| Machine::acquire("a whole run")).transpose()?;
    for &(scenario, node) in cases {
        let title = format!("{} on {}", scenario.name, node.name);
        let label = match scenario.kind_on(node.name) {
            Kind::Fault => " (fault)",
            Kind::Regression => " (regression check)",
            Kind::Single => "",
        };
        let print = |Outcome { verdict, lines, .. }: &Outcome| {
            let word = ["ok  ", "skip", "FAIL"][*verdict as usize];
            println!(
                "{word} {title}{label}\n       {}",
                lines.join("\n").replace('\n', "\n       ")
            );
        };
        // A skip depends on the machine, which may since have been given what it lacked.
        let earlier = results.find(scenario.name, node.name);
        if let Some(outcome) = earlier.filter(|outcome| outcome.verdict != Verdict::Skipped) {
            print(outcome);
            continue;
        }
        let (mut verdict, mut lines) = (Verdict::Passed, Vec::new());
        for setup in selection.setups(scenario, node.name) {
            let plan = TrialPlan { scenario, node, setup, selection, product, held: held.as_ref() };
            verdict = verdict.max(plan.run_trial(&title, &mut lines));
        }
        let inputs = inputs.get(scenario.name).cloned().unwrap_or_default();
        let outcome = Outcome {
            scenario: scenario.name.into(),
            node: node.name.into(),
            inputs,
            verdict,
            lines,
        };
        print(&outcome);
        results.add(outcome)?;
    }
    Ok(results)
}

struct TrialPlan<'a> {
    scenario: &'static Scenario,
    node: &'static Node,
    setup: Setup,
    selection: &'a Selection,
    product: &'a Product,
    held: Option<&'a Machine>,
}

impl TrialPlan<'_> {
    /// Runs one trial and adds a description of its outcome to `lines`.
    fn run_trial(&self, title: &str, lines: &mut Vec<String>) -> Verdict {
        let setup = self.setup;
        let (_turn, started, trial) = match self.set_up(title) {
            Ok(ready) => ready,
            Err(error) => {
                lines.push(format!("{setup:6} did not run: {error:#}"));
                return if error.is::<Skip>() { Verdict::Skipped } else { Verdict::Failed };
            }
        };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| (self.scenario.run)(&trial)))
            .unwrap_or_else(|panic| {
                let literal = panic.downcast_ref::<&str>().copied();
                let message = panic.downcast_ref::<String>().map(String::as_str).or(literal);
                Err(anyhow!("panicked: {}", message.unwrap_or_default()))
            });
        let (verdict, story) =
            verdict::judge(self.scenario.kind_on(self.node.name), setup, outcome);
        lines.push(format!("{setup:6} {:3} s  {story}", started.elapsed().as_secs()));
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
        if let Some(directory) = &self.selection.reference {
            programs.push((reference::PROGRAM.to_owned(), fs::read(directory.join("cgward"))?));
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
        let mut trial = Trial::new(guest, self.node, self.setup, self.selection.long)?;
        trial.has_reference = self.selection.reference.is_some();
        Ok((turn, started, trial))
    }
}

fn containerd_log(guest: &Guest) -> String {
    let script =
        "{ cat /var/log/containerd.log || journalctl -b -u containerd -o cat; } 2>/dev/null |
        grep -v 'loading plugin' | tac |
        sed '9,$ { /level=info/ { /cgward/!d } }' | head -n 30 | tac | cut -c -700
        journalctl -b -q -u cgward-agent -o cat -n 10 2>/dev/null | cut -c -700";
    let log = guest.with_timeout(Duration::from_secs(30)).sh(script);
    match log {
        Ok(log) => format!("containerd's last warnings and last lines:\n{log}"),
        Err(error) => format!("{error:#}\nthe end of the console:\n{}", Machine::console_tail()),
    }
}
