//! Reads how a node's daemons are configured: containerd, the kubelet and logind, on each
//! Kubernetes distribution. Everything that is found ends up in [`Node`], as plain data. [`doctor`]
//! checks that, [`remedies`] plans what `fix` changes, and [`edit`] changes the files.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod cgroups;
pub mod containerd;
pub mod daemons;
pub mod doctor;
pub mod drivers;
pub mod drop_ins;
pub mod edit;
pub mod init;
pub mod kernel;
pub mod kubelet;
pub mod launch;
pub mod layout;
pub mod live;
pub mod log_source;
pub mod logind;
pub mod named_cgroups;
mod node;
mod observe;
pub mod os_release;
pub mod process;
pub mod remedies;
mod remembered;
pub mod root;
pub mod runtime;
pub mod source;
pub mod spelling;
pub mod text;
pub mod version;

pub use init::Init;
pub use kubelet::Kubelet;
pub use launch::Launch;
pub use node::Node;
pub use observe::Hints;
pub use process::Process;
pub use root::{Entry, Root};
pub use source::{FileProblem, Origin, Sourced};
pub use text::Text;
pub use version::Version;
