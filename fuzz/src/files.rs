//! What administrators write: our configuration, unit files, and the daemons' own files.

use std::path::Path;

use cgward_node::kubelet::document;
use cgward_node::launch;
use cgward_node::text::Text;
use cgward_node::version::Version;
use cgward_policy::config::Config;
use cgward_policy::limit::Limit;
use cgward_policy::node::{Node, Systemd};
use cgward_policy::unit::Unit;
use cgward_policy::value::Value;
use cgward_policy::{CgroupVersion, systemd_syntax, table};

pub fn fuzz(input: &[u8]) {
    let _ = cgward_node::kubelet::Allocations::parse(input);
    let _ = cgward_policy::quantity::parse_milli(&String::from_utf8_lossy(input));
    let _ = Config::parse(input);

    let text = String::from_utf8_lossy(input);
    let _ = (systemd_syntax::time_span(&text), systemd_syntax::size(&text), Version::find(&text));
    let mut unit = Unit::default();
    unit.read("99-site.conf", &text, true);
    for cgroup in [CgroupVersion::V1, CgroupVersion::V2] {
        let node = Node::new(cgroup, Systemd::Version(257));
        let limits = table::files(cgroup)
            .filter_map(|(file, _)| Limit::new(file.name, Value::Number(1), &node));
        limits.for_each(|limit| drop(unit.rewrite(&limit, &node)));
    }

    let environment = launch::parse_environment(input).into_iter().take(8).collect();
    launch::words(&text).iter().take(8).for_each(|word| drop(launch::expand(word, &environment)));

    let path = Path::new("config.yaml");
    let Ok(Text { body: text, .. }) = Text::decode(path, input) else { return };
    if let Some(edited) = document::with_field(path, &text, "cgroupDriver", "systemd") {
        let fields = document::parse(path, &edited).expect("an edit keeps the file valid");
        assert_eq!(fields["cgroupDriver"].0, "systemd");
    }
}
