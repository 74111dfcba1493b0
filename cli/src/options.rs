//! The command-line options that several subcommands share.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use cgward_inventory::Sources;
use cgward_node::{Hints, Node, Root, Version};
use cgward_policy::systemd_syntax::time_span;
use cgward_policy::text::Timestamp;

use crate::exit::Misuse;
use crate::report::Format;

/// The options that every subcommand takes.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Text for people, or JSON for programs
    #[arg(long, short, global = true, value_enum, value_name = "FORMAT", default_value_t)]
    pub output: Format,
    /// containerd's socket [default: the one that this node's containerd serves]
    #[arg(long, global = true, value_name = "SOCKET")]
    pub address: Option<PathBuf>,
}

impl Global {
    pub async fn sources(&self) -> Sources {
        Sources::of_this_node(self.address.as_deref()).await
    }
}

/// Which node to look at.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Target {
    /// Work on the files under DIR, such as a mounted image, in place of this machine
    #[arg(long, value_name = "DIR", conflicts_with = "address")]
    pub sysroot: Option<PathBuf>,
    /// The containerd that reads those files [default: dpkg's, else the oldest that can]
    #[arg(long, value_name = "VERSION", requires = "sysroot")]
    pub containerd_version: Option<Version>,
    /// The kubelet that reads those files [default: dpkg's, else a current one]
    #[arg(long, value_name = "VERSION", requires = "sysroot")]
    pub kubelet_version: Option<Version>,
}

impl Target {
    pub fn root(&self) -> Result<Root, Misuse> {
        match &self.sysroot {
            None => Ok(Root::live()),
            Some(directory) if directory.is_dir() => Ok(Root::under(directory)),
            Some(other) => Err(Misuse(format!("--sysroot {} is not a directory", other.display()))),
        }
    }

    pub async fn observe(&self, root: &Root, global: &Global) -> Node {
        let Self { containerd_version, kubelet_version, .. } = *self;
        let hints = Hints { address: global.address.clone(), containerd_version, kubelet_version };
        Node::observe(root, &hints).await
    }
}

#[derive(Debug, clap::Args)]
pub struct HistoryDirectory {
    /// Where the agent keeps the history of incidents
    #[arg(long, value_name = "DIR", default_value = cgward_history::DEFAULT_DIRECTORY)]
    pub history_dir: PathBuf,
}

/// The value of `--since`.
pub fn moment(text: &str) -> Result<SystemTime, &'static str> {
    let ago = || {
        let has_unit = text.ends_with(char::is_alphabetic);
        SystemTime::now().checked_sub(Duration::from_micros(time_span(text).filter(|_| has_unit)?))
    };
    let at = Timestamp::try_from(text.to_owned()).ok().map(|time| time.0);
    at.or_else(ago)
        .ok_or("give a span such as 10m, 2h or 1d, or a time such as 2026-01-31T12:00:00Z")
}
