//! The input and the reply of `start`, whose formats differ between containerd releases.

use containerd_shim::bootstrap::{BootstrapParams, BootstrapResult};
use containerd_shim::{Flags, StartOpts};
use protobuf::Message;
use protobuf::well_known_types::any::Any;

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handshake {
    /// containerd 1.6 takes only the address.
    Bare,
    /// containerd 1.7 to 2.2 take JSON.
    Json,
    /// 2.3 and later speak protobuf in both directions.
    Protobuf,
}

/// What releases before 2.3 pass through the environment.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    pub ttrpc_address: String,
    pub has_max_shim_version: bool,
}

impl Environment {
    pub(super) fn of_this_process() -> Self {
        Self {
            ttrpc_address: std::env::var("TTRPC_ADDRESS").unwrap_or_default(),
            has_max_shim_version: std::env::var_os("MAX_SHIM_VERSION").is_some(),
        }
    }
}

/// Detects the handshake from standard input. Parameters that the input lacks are taken from the
/// flags and the environment.
pub fn parse(
    input: &[u8],
    flags: Flags,
    environment: Environment,
) -> Result<(Handshake, StartOpts)> {
    // An options message also decodes as `BootstrapParams`, but its id and namespace then do not
    // match the flags.
    let parameters = BootstrapParams::parse_from_bytes(input)
        .ok()
        .filter(|given| given.instance_id == flags.id && given.namespace == flags.namespace);
    let (handshake, mut start) = match parameters {
        Some(parameters) => (Handshake::Protobuf, StartOpts::from(parameters)),
        None => {
            let options = Any::parse_from_bytes(input).map_err(|error| {
                Error::invalid(format_args!("the input is not a message from containerd: {error}"))
            })?;
            let start = StartOpts {
                id: flags.id,
                namespace: flags.namespace,
                extensions: vec![options],
                ..StartOpts::default()
            };
            let json = environment.has_max_shim_version;
            (if json { Handshake::Json } else { Handshake::Bare }, start)
        }
    };
    start.debug |= flags.debug;
    if start.address.is_empty() {
        start.address = flags.address;
    }
    if start.ttrpc_address.is_empty() {
        start.ttrpc_address = environment.ttrpc_address;
    }
    if start.ttrpc_address.is_empty() {
        return Err(Error::invalid("no address for events; containerd sets TTRPC_ADDRESS"));
    }
    Ok((handshake, start))
}

impl Handshake {
    /// Every release is offered Task v2. With v3, containerd 2 watches only the sandbox's connection,
    /// and so would not clean up the pod's other containers if the shim were killed.
    pub fn reply(self, address: &str) -> Vec<u8> {
        match self {
            Self::Bare => address.into(),
            Self::Json => {
                let address = serde_json::to_string(address).unwrap_or_default();
                format!(r#"{{"version":2,"address":{address},"protocol":"ttrpc"}}"#).into()
            }
            Self::Protobuf => BootstrapResult {
                version: 2,
                address: address.into(),
                protocol: "ttrpc".into(),
                ..BootstrapResult::default()
            }
            .write_to_bytes()
            .unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_with(input: &[u8], has_max_shim_version: bool) -> Result<(Handshake, StartOpts)> {
        let flags = Flags { id: "c".into(), namespace: "n".into(), ..Flags::default() };
        parse(input, flags, Environment { ttrpc_address: "/env".into(), has_max_shim_version })
    }

    #[test]
    fn older_releases_send_options_or_nothing() {
        let options = Any { type_url: "t".into(), value: b"v".into(), ..Any::default() };
        let (handshake, start) = parse_with(&options.write_to_bytes().unwrap(), true).unwrap();
        assert_eq!((handshake, start.extensions), (Handshake::Json, vec![options]));
        assert_eq!(parse_with(b"", false).unwrap().0, Handshake::Bare);
    }

    #[test]
    fn bootstrap_parameters_win_over_the_environment() {
        let parameters = BootstrapParams {
            instance_id: "c".into(),
            namespace: "n".into(),
            containerd_ttrpc_address: "/given".into(),
            ..BootstrapParams::default()
        };
        let (handshake, start) = parse_with(&parameters.write_to_bytes().unwrap(), true).unwrap();
        assert_eq!((handshake, start.ttrpc_address.as_str()), (Handshake::Protobuf, "/given"));
    }

    #[test]
    fn releases_that_may_be_1_7_are_offered_task_v2() {
        assert_eq!(Handshake::Bare.reply("unix:///s"), b"unix:///s");
        let json = br#"{"version":2,"address":"unix:///s","protocol":"ttrpc"}"#;
        assert_eq!(Handshake::Json.reply("unix:///s"), json);
    }
}
