//! The agent's options.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::value_parser;

use super::nri;
use crate::label;
use crate::options::{HistoryDirectory, Target};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Serve /metrics and /healthz on this address, such as 127.0.0.1:9643
    #[arg(long, value_name = "IP:PORT", conflicts_with = "once")]
    pub(super) listen: Option<SocketAddr>,
    /// Write the metrics to this .prom file, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE")]
    pub(super) textfile: Option<PathBuf>,
    /// Seconds between scans; a changed limit or file is noticed at once
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u64).range(1..=86_400))]
    pub(super) interval: u64,
    /// Scan once, print the metrics unless --textfile takes them, and exit as `doctor` does
    #[arg(long)]
    pub(super) once: bool,
    /// Also publish OOM kills, throttling and pids for each pod, with its namespace and name as labels
    #[arg(long)]
    pub(super) pod_metrics: bool,
    /// Repair drifted cgroups, as `cgward fix` does
    #[arg(long, conflicts_with = "sysroot")]
    pub(super) repair: bool,
    /// Repair at most this many cgroups in any minute
    #[arg(long, value_name = "COUNT", default_value_t = 30, requires = "repair",
          conflicts_with = "sysroot", value_parser = value_parser!(u16).range(1..))]
    pub(super) max_repairs: u16,
    /// The handler that must work for the node to be labelled
    #[arg(long, value_name = "NAME", default_value = "cgward")]
    pub(super) handler: String,
    /// Node Feature Discovery's directory; while it does not exist, no label is written
    #[arg(long, value_name = "DIR", default_value = label::FEATURES_DIRECTORY)]
    pub(super) features_dir: PathBuf,
    #[command(flatten)]
    pub(super) history: HistoryDirectory,
    /// Keep no history of incidents for `cgward why`
    #[arg(long, conflicts_with = "history_dir")]
    pub(super) no_history: bool,
    /// Hand Kubernetes Events to the chart's publisher, which runs as this user
    #[arg(long, value_name = "UID", hide = true, conflicts_with_all = ["once", "sysroot"])]
    pub(super) publisher_uid: Option<u32>,
    #[command(flatten)]
    pub(super) nri: nri::Args,
    #[command(flatten)]
    pub(super) target: Target,
}
