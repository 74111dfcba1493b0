//! Which scenarios a run takes, on which nodes and with which shims.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, ensure};

use crate::nodes::{self, Node};
use crate::scenario::{Kind, Scenario};
use crate::scenarios;
use crate::trial::Setup;

/// A scenario on one of its nodes.
pub type Case = (&'static Scenario, &'static Node);

#[derive(clap::Args)]
pub struct Selection {
    /// Scenarios whose names start with these, on all of their nodes [default: those of `make test`]
    prefixes: Vec<String>,
    /// Only on this node (repeatable)
    #[arg(long, short)]
    node: Vec<String>,
    /// Only with this shim
    #[arg(long, short)]
    shim: Option<Setup>,
    /// The scenarios, nodes and counts of `make test-all`
    #[arg(long)]
    pub long: bool,
    /// Only one of several equal parts, such as 2/4
    #[arg(long, value_name = "PART/PARTS")]
    shard: Option<Shard>,
    /// Keep each outcome, and run only what has none yet for this build
    #[arg(long, conflicts_with = "keep")]
    pub resume: bool,
    /// Keep the outcomes in this file, which another machine can go on with [default: in the cache]
    #[arg(long, value_name = "FILE", requires = "resume")]
    pub outcomes: Option<PathBuf>,
    /// Use the guest as it was left, not a fresh one for each trial
    #[arg(long)]
    pub keep: bool,
    /// Have the guest for the whole run, not in turns with other runs
    #[arg(long)]
    pub hold: bool,
    /// Also run each `drift` with the cgward in this directory, and note how the findings differ
    #[arg(long, value_name = "DIR")]
    pub reference: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Shard {
    /// From 1.
    part: usize,
    parts: usize,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(part, parts): (&str, &str)| {
            Some(Self { part: part.parse().ok()?, parts: parts.parse().ok()? })
        };
        let shard = text.split_once('/').and_then(parse);
        shard
            .filter(|shard| (1..=shard.parts).contains(&shard.part))
            .ok_or("write it as 1/4, 2/4, 3/4 or 4/4")
    }
}

impl Shard {
    /// The parts take turns, so each gets its share of a slow topic.
    fn of<T: Copy>(self, items: &[T]) -> Vec<T> {
        items.iter().copied().skip(self.part - 1).step_by(self.parts).collect()
    }
}

impl Selection {
    /// The cases of every shard.
    pub fn cases(&self) -> Result<Vec<Case>> {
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
                let names = if self.is_quick_tier() {
                    scenario.nodes.to_vec()
                } else {
                    scenario.all_nodes()
                };
                for name in names {
                    let is_chosen =
                        self.node.is_empty() || self.node.iter().any(|node| node == name);
                    if is_chosen && !self.setups(scenario, name).is_empty() {
                        cases.push((scenario, nodes::named(name)?));
                    }
                }
            }
        }
        ensure!(!cases.is_empty(), "none of those scenarios runs on {}", self.node.join(" or "));
        Ok(cases)
    }

    pub fn shard_of(&self, cases: &[Case]) -> Vec<Case> {
        self.shard.map_or_else(|| cases.to_vec(), |shard| shard.of(cases))
    }

    /// Whether it is all of `make test-all`, or one of its shards.
    pub fn is_everything(&self) -> bool {
        self.long && self.prefixes.is_empty() && self.node.is_empty() && self.shim.is_none()
    }

    fn is_quick_tier(&self) -> bool {
        self.prefixes.is_empty() && !self.long
    }

    pub fn setups(&self, scenario: &Scenario, node: &str) -> Vec<Setup> {
        let is_single = scenario.kind == Kind::Single;
        let applies = |setup: &Setup| match setup {
            Setup::Stock => scenario.has_shims_on(node) && !is_single,
            Setup::Cgward => scenario.has_shims_on(node),
            Setup::Nri => scenario.plugin_nodes.contains(&node),
        };
        let chosen = match self.shim {
            Some(Setup::Stock) if is_single => vec![Setup::Cgward],
            Some(setup) => vec![setup],
            // `make test` has no time for the stock shim, whose outcome says nothing of a change.
            None if self.is_quick_tier() => vec![Setup::Cgward],
            None => vec![Setup::Stock, Setup::Cgward, Setup::Nri],
        };
        chosen.into_iter().filter(applies).collect()
    }

    /// The options that change what an outcome means. Runs share outcomes only if these agree.
    pub fn conditions(&self) -> String {
        format!("{} {} {:?}", self.long, self.is_quick_tier(), self.shim)
    }
}

#[cfg(test)]
mod tests {
    use super::Shard;

    #[test]
    fn the_shards_have_each_item_once() {
        let parts =
            ["1/3", "2/3", "3/3"].map(|text| text.parse::<Shard>().unwrap().of(&[1, 2, 3, 4]));
        assert_eq!(parts, [vec![1, 4], vec![2], vec![3]]);
        for text in ["0/3", "4/3", "1/0", "2", "a/b"] {
            assert!(text.parse::<Shard>().is_err(), "{text}");
        }
    }
}
