//! Virtual Kubernetes nodes under QEMU, and the scenarios that run on them.

pub mod bench;
pub mod cache;
pub mod checks;
pub mod cluster;
pub mod config_dump;
pub mod cri;
pub mod demo;
pub mod fault;
pub mod guest;
pub mod machine;
mod manual;
pub mod nodes;
pub mod plugin;
pub mod product;
mod reference;
pub mod results;
pub mod runner;
pub mod scenario;
pub mod scenarios;
pub mod selection;
pub mod task;
pub mod trial;
pub mod verdict;

/// What a scenario file needs.
pub mod prelude {
    pub use anyhow::{Context, Result, bail, ensure};
    pub use serde_json::{Value, json};

    pub use crate::checks::{ACCEPTED, ensure_eq, ensure_refused, ensure_that};
    pub use crate::cri::{
        Cgroup, Container, ContainerBuilder, Driver, IMAGE, Pod, PodBuilder, Runtime, Shim,
    };
    pub use crate::fault::FaultCheck;
    pub use crate::guest::quote;
    pub use crate::nodes::{PLUGIN_NODES, PLUGIN_NODES_V2};
    pub use crate::scenario::{Scenario, skip};
    pub use crate::trial::{MIB, Trial, in_parallel, wait_until};
}
