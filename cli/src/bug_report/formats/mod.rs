//! Writes a node's file anew, from what its parser found. Nothing is copied, and a file whose format
//! is not known here stays empty.

mod command;
mod lines;
mod system;
mod systemd;
mod toml;
mod yaml;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cgward_node::kubelet::flags_in_variable;
use cgward_node::named_cgroups::makes_cgroup;
use cgward_node::root::{Format, file_name};
use cgward_node::{Node, Root};
use cgward_policy::systemd_syntax;
use cgward_policy::text::without_bom;

use super::stand_ins::StandIns;
use command::Commands;

/// A variable can be set from another, and each pass follows one more such step.
const MOST_PASSES: usize = 8;

#[derive(Clone)]
pub struct Original {
    pub format: Option<Format>,
    pub bytes: Vec<u8>,
}

pub struct Writers<'a> {
    node: &'a Node,
    system_files: system::Files,
}

impl<'a> Writers<'a> {
    pub fn of(root: &Root, node: &'a Node) -> Self {
        Self { node, system_files: system::Files::find(root) }
    }

    pub fn rewrite(
        &self,
        files: &BTreeMap<PathBuf, Original>,
        stand_ins: &mut StandIns,
    ) -> BTreeMap<PathBuf, Vec<u8>> {
        let Self { node, system_files } = self;
        let mut commands = Commands::new(stand_ins);
        let (mut written, mut launching) = (BTreeMap::new(), Vec::new());
        for (path, Original { format, bytes }) in files {
            let stand_ins = &mut *commands.stand_ins;
            let content = match format {
                Some(Format::Toml) => toml::containerd(bytes, node.containerd.version, stand_ins),
                Some(Format::OwnConfig) => toml::own_config(bytes, stand_ins),
                Some(Format::Kubelet) => yaml::kubelet(bytes, stand_ins),
                Some(Format::SavedState) => system::saved_state(bytes, stand_ins).into(),
                None if let Some(write) = system_files.writer(path) => {
                    write(&lossy(bytes), stand_ins).into()
                }
                _ => {
                    launching.push((path, *format, bytes));
                    continue;
                }
            };
            written.insert(path.clone(), content);
        }
        // What is shown of a variable depends on its use, which may be in any of these files.
        for _ in 0..MOST_PASSES {
            let uses = commands.variables.clone();
            for &(path, format, bytes) in &launching {
                let text = lossy(bytes);
                let mut content = match format {
                    Some(Format::Unit) => systemd::unit(&text, &mut commands).into(),
                    Some(Format::Environment) => systemd::environment(bytes, &mut commands).into(),
                    Some(Format::Flags) => commands.flags(&text).into(),
                    Some(Format::Rancher) => yaml::rancher(bytes, &mut commands),
                    _ => Vec::new(),
                };
                if matches!(format, Some(Format::Unit | Format::Environment)) {
                    content.extend(flags_left_out(&text, &lossy(&content)).bytes());
                }
                content.extend(cgroups_made(&text, node, commands.stand_ins).bytes());
                written.insert(path.clone(), content);
            }
            if commands.variables == uses {
                break;
            }
        }
        written
    }
}

/// `doctor` looks for the kubelet's flags even in lines that no parser takes, to say that they are
/// lost. This has a line without effect for each such line.
fn flags_left_out(original: &str, written: &str) -> String {
    let mut balance: BTreeMap<Vec<&str>, isize> = BTreeMap::new();
    for (text, weight) in [(original, 1), (written, -1)] {
        for (_, flags) in systemd_syntax::lines(text).filter_map(flags_in_variable) {
            *balance.entry(flags).or_default() += weight;
        }
    }
    let lines = balance.into_iter().map(|(flags, count)| {
        format!("export LOST=\"--{}\"\n", flags.join(" --")).repeat(count.max(0).cast_unsigned())
    });
    lines.collect()
}

/// A comment for each of the kubelet's cgroups that the file seems to make. `doctor` takes that for
/// the line itself.
fn cgroups_made(text: &str, node: &Node, stand_ins: &mut StandIns) -> String {
    let names = node.named_cgroups.iter().map(|cgroup| file_name(Path::new(&cgroup.path)));
    let made = names.filter(|name| text.lines().any(|line| makes_cgroup(line, name)));
    made.map(|name| format!("# cgcreate {}\n", stand_ins.name(&name))).collect()
}

fn lossy(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(without_bom(bytes))
}
