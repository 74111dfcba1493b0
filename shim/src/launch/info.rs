//! `-info`: the shim's version and its runtime's features, from which containerd learns whether
//! a handler can do user namespaces and recursive read-only mounts.

use std::time::Duration;

use containerd_shim_protos::types::introspection::{RuntimeInfo, RuntimeVersion};
use protobuf::Message;
use protobuf::well_known_types::any::Any;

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
