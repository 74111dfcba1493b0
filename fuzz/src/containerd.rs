//! What comes from containerd: its configuration, our edits of it, and its answers.

use std::path::Path;

use cgward_node::containerd::{CRI_PLUGINS, Config, Handlers};
use cgward_node::edit::toml;
use cgward_node::remedies::driver_text;
use cgward_node::root::Root;
use cgward_node::version::Version;
use cgward_policy::Driver;
use cgward_policy::text::without_bom;
use cgward_proto::cri::StatusResponse;
use cgward_proto::grpc;

const ROOT_FILE: &str = "/etc/containerd/config.toml";
const DROP_IN: &str = "/etc/containerd/conf.d/a.toml";
/// One for each way of merging files.
const VERSIONS: [Version; 4] =
    [Version(1, 6, 20), Version(1, 7, 24), Version(2, 0, 0), Version(2, 3, 4)];

/// A zero byte separates the root file from a drop-in.
pub fn fuzz(input: &[u8]) {
    let _ = grpc::unframe::<StatusResponse>(input);
    let version = VERSIONS[input.len() % VERSIONS.len()];
    let text = String::from_utf8_lossy(without_bom(input));
    let _ = Handlers::from_status(&text, version);
    let (text, drop_in) = text.split_once('\0').unwrap_or((&text, ""));

    let mut root = Root::under("/nonexistent");
    for (path, content) in [(ROOT_FILE, text), (DROP_IN, drop_in)] {
        root.stage_text(Path::new(path), content).expect("the path has no link");
    }
    if let Ok(config) = Config::read(&root, Path::new(ROOT_FILE), version) {
        for handler in config.handlers.all.iter().take(2) {
            let edited =
                driver_text::in_config(text, config.cri_plugin, &[handler], Driver::Systemd);
            assert!(edited.is_none_or(|edited| toml::meaning(&edited).is_some()));
        }
    }
    let _ = driver_text::in_options_file(drop_in, Driver::Systemd);
    install_and_remove(text);
}

/// Removing what was added leaves a file that says what it said before.
fn install_and_remove(text: &str) {
    let Some(before) = toml::meaning(text) else { return };
    let cri = ["plugins", CRI_PLUGINS[1], "containerd"];
    let handler = [&cri[..], &["runtimes", "cgward"]].concat();
    let default = [&cri[..], &["default_runtime_name"]].concat();
    let table = [("runtime_type".to_owned(), "a".into())].into_iter().collect();
    let added = toml::add_table(text, &handler, &toml::table_text(&handler, &table));
    for (keys, edited) in [(&handler, added), (&default, toml::set(text, &default, "'cgward'"))] {
        let Some(edited) = edited.filter(|_| toml::at(&before, keys).is_none()) else { continue };
        let after = toml::meaning(&edited).expect("an edit keeps the file valid");
        assert!(toml::at(&after, keys).is_some());
        let restored = toml::remove(&edited, keys).expect("what was added can be removed");
        assert_eq!(toml::meaning(&restored).as_ref(), Some(&before));
    }
}
