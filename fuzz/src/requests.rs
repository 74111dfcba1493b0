//! What containerd and the runtime send the shim, apart from the spec.

use cgward_shim::launch::handshake::{self, Environment};
use cgward_shim::options::Options;
use cgward_shim::rootfs::options::MountOptions;
use cgward_shim::runtime::failure;
use cgward_shim::stdio::target::Target;

pub fn fuzz(input: &[u8]) {
    let environment = Environment { ttrpc_address: "/events".into(), has_max_shim_version: true };
    if let Ok((_, start)) = handshake::parse(input, containerd_shim::Flags::default(), environment)
    {
        // A generic message may name a file, and fuzzing should open none.
        let typed = start.extensions.iter().filter(|any| any.type_url.ends_with("runc.v1.Options"));
        typed.for_each(|any| drop(Options::from_any(Some(any))));
    }
    let _ = Options::from_toml(input);
    let _ = failure::in_log(input);

    let text = String::from_utf8_lossy(input);
    let _ = Target::parse(&text);
    let options: Vec<String> = text.lines().map(str::to_owned).collect();
    const PAGE: usize = 256;
    if let Ok((data, _)) = MountOptions::parse(&options).and_then(|options| options.data(PAGE)) {
        assert!(data.len() < PAGE, "the kernel would cut these options short");
    }
}
