//! The containerd and CRI messages that containerd-shim-protos lacks and, with the `grpc` feature,
//! clients for containerd's socket.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[cfg(feature = "grpc")]
pub mod containerd;
#[cfg(feature = "grpc")]
pub mod cri;
#[cfg(feature = "grpc")]
pub mod grpc;

mod generated {
    include!(concat!(env!("OUT_DIR"), "/generated/mod.rs"));
}

#[cfg(feature = "grpc")]
pub use generated::kubernetes;
pub use protobuf;

/// What containerd sends to a shim whose handler has a custom runtime type.
pub mod runtime_options {
    pub use crate::generated::runtime_options::Options;
}
