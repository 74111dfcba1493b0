//! What a scenario is, and where it runs.

use std::fmt;
use std::panic::Location;

use anyhow::Result;

use crate::cache::Recipe;
use crate::trial::Trial;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// cgward must pass, and the stock shim must fail the check that is marked as the fault.
    Fault,
    /// Both shims must pass.
    Regression,
    /// Runs once: it tests `cgward` itself, or picks the shim of each pod.
    Single,
}

pub struct Scenario {
    pub name: &'static str,
    /// The file that defines it, from the root of the checkout.
    pub file: &'static str,
    pub kind: Kind,
    pub run: fn(&Trial) -> Result<()>,
    pub nodes: &'static [&'static str],
    pub long_nodes: &'static [&'static str],
    /// The nodes of a `fault` scenario on which the stock shim does not have the fault.
    pub fault_free_nodes: &'static [&'static str],
    /// The nodes on which `make test-all` runs it under the stock shim with the NRI plugin.
    pub plugin_nodes: &'static [&'static str],
    pub programs: &'static [Recipe],
    pub prepare: fn() -> Result<()>,
}

impl Scenario {
    #[track_caller]
    pub const fn fault(name: &'static str, run: fn(&Trial) -> Result<()>) -> Self {
        Self {
            name,
            file: Location::caller().file(),
            kind: Kind::Fault,
            run,
            nodes: &[],
            long_nodes: &[],
            fault_free_nodes: &[],
            plugin_nodes: &[],
            programs: &[],
            prepare: || Ok(()),
        }
    }

    #[track_caller]
    pub const fn regression(name: &'static str, run: fn(&Trial) -> Result<()>) -> Self {
        Self { kind: Kind::Regression, ..Self::fault(name, run) }
    }

    #[track_caller]
    pub const fn single(name: &'static str, run: fn(&Trial) -> Result<()>) -> Self {
        Self { kind: Kind::Single, ..Self::fault(name, run) }
    }

    /// The nodes that `make test` runs it on.
    pub const fn on(self, nodes: &'static [&'static str]) -> Self {
        Self { nodes, ..self }
    }

    /// The nodes that `make test-all` adds.
    pub const fn long_on(self, long_nodes: &'static [&'static str]) -> Self {
        Self { long_nodes, ..self }
    }

    /// The stock shim does not have the fault on these nodes, so there both shims must pass.
    pub const fn no_fault_on(self, fault_free_nodes: &'static [&'static str]) -> Self {
        Self { fault_free_nodes, ..self }
    }

    pub const fn with_plugin_on(self, plugin_nodes: &'static [&'static str]) -> Self {
        Self { plugin_nodes, ..self }
    }

    /// Whether it runs there with the shims alone, in either tier.
    pub fn has_shims_on(&self, node: &str) -> bool {
        self.nodes.contains(&node) || self.long_nodes.contains(&node)
    }

    /// The nodes of `make test-all`, each once.
    pub fn all_nodes(&self) -> Vec<&'static str> {
        let more = self.plugin_nodes.iter().filter(|node| !self.has_shims_on(node));
        self.nodes.iter().chain(self.long_nodes).chain(more).copied().collect()
    }

    pub fn kind_on(&self, node: &str) -> Kind {
        if self.fault_free_nodes.contains(&node) { Kind::Regression } else { self.kind }
    }

    /// Slow work on the host, done before the guest is taken.
    pub const fn after(self, prepare: fn() -> Result<()>) -> Self {
        Self { prepare, ..self }
    }

    /// Programs to copy to `/lab/NAME` first.
    pub const fn needs(self, programs: &'static [Recipe]) -> Self {
        Self { programs, ..self }
    }
}

#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

/// The error that makes a scenario count as skipped.
pub fn skip(reason: impl Into<String>) -> anyhow::Error {
    Skip(reason.into()).into()
}
