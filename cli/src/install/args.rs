//! The command line of `cgward install`.

use std::path::PathBuf;

use super::handler;
use crate::options::Target;

#[derive(Debug, clap::Args)]
#[command(after_help = "Each run describes the handler in full: one without --audit or \
    --set-as-default undoes that option of an earlier run.")]
pub struct Args {
    /// The new handler's name, which a RuntimeClass refers to
    #[arg(long, value_name = "NAME", default_value = handler::DEFAULT_NAME,
          value_parser = handler::parse_name)]
    pub(super) handler: String,
    /// The handler whose settings to copy [default: containerd's default handler]
    #[arg(long, value_name = "NAME")]
    pub(super) from_handler: Option<String>,
    /// Also run under it the pods that name no RuntimeClass
    #[arg(long)]
    pub(super) set_as_default: bool,
    /// Have the shim only record what it would repair or refuse
    #[arg(long)]
    pub(super) audit: bool,
    /// Restart containerd if need be, confirm that it serves the handler, and roll back if not
    #[arg(long, conflicts_with_all = ["sysroot", "print"])]
    pub(super) restart: bool,
    /// Show the changes, and make none
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Print the handler as TOML, and change nothing
    #[arg(long, conflicts_with_all = ["dry_run", "audit"])]
    pub(super) print: bool,
    /// The shim's path on the node [default: beside this program]
    #[arg(long, value_name = "PATH")]
    pub(super) shim: Option<PathBuf>,
    #[command(flatten)]
    pub(super) target: Target,
}

impl Args {
    pub(super) fn writes(&self) -> bool {
        !self.dry_run && !self.print
    }
}
