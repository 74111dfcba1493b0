//! `-info`: the shim's version and its runtime's features, from which containerd learns whether
//! a handler can do user namespaces and recursive read-only mounts.

use std::time::Duration;

use containerd_shim_protos::types::introspection::{RuntimeInfo, RuntimeVersion};
use protobuf::Message;
use protobuf::well_known_types::any::Any;
use serde_json::Value;

use super::{VERSION, block_on, read_input, reply};
use crate::deadline::Deadline;
use crate::error::{Context, Result};
use crate::options::Options;
use crate::{logging, runtime};

const RUNTIME_NAME: &str = "io.containerd.cgward.v2";
const FEATURES_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/features/Features";
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(30);

pub fn run() -> Result<()> {
    logging::init(false);
    let given = Any::parse_from_bytes(&read_input()?).context("decode the runtime options")?;
    let options = Options::from_any(Some(&given))?;
    // A runtime too old to have the `features` command still runs containers, so a failure is only
    // logged.
    let features =
        block_on(async { runtime::features(&options, Deadline::after(RUNTIME_TIMEOUT)).await })
            .inspect_err(|error| log::warn!("{error}"))
            .ok()
            .map(
                |json| {
                    if Options::are_generic(&given) { without_user_namespaces(json) } else { json }
                },
            )
            .map(|value| Any { type_url: FEATURES_TYPE.into(), value, ..Any::default() });
    let info = RuntimeInfo {
        name: RUNTIME_NAME.into(),
        version: Some(RuntimeVersion { version: VERSION.into(), ..Default::default() }).into(),
        options: Some(given).filter(|given| !given.type_url.is_empty()).into(),
        features: features.into(),
        ..RuntimeInfo::default()
    };
    reply(&info.write_to_bytes().context("encode the reply")?)
}

/// containerd cannot start a container in a user namespace unless its handler has runc's own type of
/// options. So with any other, the kubelet must not be told that it can.
fn without_user_namespaces(json: Vec<u8>) -> Vec<u8> {
    let Ok(mut features) = serde_json::from_slice::<Value>(&json) else { return json };
    if let Some(Value::Array(namespaces)) = features.pointer_mut("/linux/namespaces") {
        namespaces.retain(|name| name != "user");
    }
    features.to_string().into_bytes()
}
