//! k3s and RKE2. One program reads a configuration of its own, and generates both daemons' files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::kubeadm::{PLAIN, bundled_kubelet};
use super::{ContainerdLayout, Distribution, Extension, ExtraFlags, Layout, Obstacle, Syntax};
use crate::kubelet::document;
use crate::launch::Launch;
use crate::node::Node;
use crate::root::{Format, Root};
use crate::source::{FileProblem, Origin};
use crate::spelling::meant;

pub(super) static K3S: Distribution = Distribution {
    name: "k3s",
    markers: &[
        "/var/lib/rancher/k3s/agent",
        "/etc/rancher/k3s/config.yaml",
        "/etc/rancher/k3s/config.yaml.d",
        "/etc/systemd/system/k3s.service",
        "/etc/systemd/system/k3s-agent.service",
    ],
    daemon_keyword: Some("k3s"),
    adapt: |root, layout| adapt(root, layout, "k3s", &["k3s.service", "k3s-agent.service"]),
    ..PLAIN
};

pub(super) static RKE2: Distribution = Distribution {
    name: "RKE2",
    markers: &[
        "/var/lib/rancher/rke2/agent",
        "/etc/rancher/rke2/config.yaml",
        "/etc/rancher/rke2/config.yaml.d",
        "/etc/systemd/system/rke2-server.service",
        "/etc/systemd/system/rke2-agent.service",
    ],
    daemon_keyword: Some("rke2"),
    adapt: |root, layout| {
        adapt(root, layout, "rke2", &["rke2-server.service", "rke2-agent.service"])
    },
    ..PLAIN
};

const TEMPLATES: [&str; 2] = ["config-v3.toml.tmpl", "config.toml.tmpl"];
/// The options that we read, each with its short flag.
const OPTIONS: [&[&str]; 3] =
    [&["data-dir", "d"], &["container-runtime-endpoint"], &["kubelet-arg"]];

/// The option that we read, and that a key of the file is or is a slip for.
pub fn rancher_option(key: &str) -> Option<&'static str> {
    meant(key, OPTIONS.map(|names| names[0]))
}

fn adapt(root: &Root, layout: &mut Layout, program: &str, units: &'static [&'static str]) {
    let options = Options::read(root, program, units);
    let data = options.as_ref().ok().and_then(|options| options.last("data-dir"));
    let data = data.map_or(format!("/var/lib/rancher/{program}"), str::to_owned);
    let etc = Path::new(&data).join("agent/etc");
    layout.kubelet = bundled_kubelet(units);
    layout.kubelet.config_dir = Some(etc.join("kubelet.conf.d"));
    layout.kubelet.follows_containerd = true;
    layout.kubelet.extra = options.map(Options::into_flags);
    layout.containerd = ContainerdLayout::bundled(
        units,
        etc.join("containerd/config.toml"),
        "/run/k3s/containerd/containerd.sock",
        "/run/k3s/containerd",
    );
    layout.generated = vec![
        (
            "*/agent/etc/containerd/config.toml",
            "the template beside it: config-v3.toml.tmpl, or config.toml.tmpl for version 2",
        ),
        ("*/agent/etc/kubelet.conf.d/00-*", "a drop-in of your own beside it"),
        ("*/agent/etc/kubelet.conf.d/*-cli-config*", "the file that kubelet-arg names"),
    ];
    layout.extension = |_, request| {
        let name = TEMPLATES[usize::from(request.format < Some(3))];
        let path = request.node.containerd.config_path.with_file_name(name);
        Ok(Extension::new(path, Syntax::Template, "{{ template \"base\" . }}\n"))
    };
    layout.source_problems = |root, node| {
        hidden_template(root, node).into_iter().chain(stub_template(root, node)).collect()
    };
    layout.install_risks = missed_by_kill_all;
}

/// The program's own options: its command line's, else its environment's, else its files'.
#[derive(Default)]
struct Options {
    values: BTreeMap<&'static str, Vec<String>>,
    uses_docker: bool,
    files: Vec<PathBuf>,
    ignored_lines: Vec<FileProblem>,
}

impl Options {
    /// k3s hides its arguments once it runs, so they are always read from its service.
    fn read(root: &Root, program: &str, units: &[&str]) -> Result<Self, FileProblem> {
        let service = Launch::find(root, None, units)?;
        let variable =
            |name| service.environment.get(&format!("{}_{name}", program.to_uppercase()));
        let main =
            service.path(&["config", "c"]).or_else(|| variable("CONFIG_FILE").map(Into::into));
        let main = main.unwrap_or_else(|| format!("/etc/rancher/{program}/config.yaml").into());
        let drop_ins = root.glob(&main.with_added_extension("d").join("*.y*ml"))?;
        let mut options = Self::default();
        for path in [&main].into_iter().chain(&drop_ins) {
            options.add_file(root, path)?;
        }
        let misnamed = main.with_extension("yml");
        if misnamed != main && root.exists(&misnamed) {
            let remedy = format!("move its settings to {}", main.display());
            let message = format!("has no effect: {program} does not read it");
            options.ignored_lines.push(FileProblem::warning(
                Origin::file(misnamed),
                message,
                remedy,
            ));
        }
        options.values.extend(variable("DATA_DIR").map(|path| ("data-dir", vec![path.clone()])));
        for names in OPTIONS {
            let given: Vec<String> = service.values(names).map(str::to_owned).collect();
            options.values.extend((!given.is_empty()).then(|| (names[0], given)));
        }
        options.uses_docker |= service.switch("docker") == Some("true");
        Ok(options)
    }

    fn add_file(&mut self, root: &Root, path: &Path) -> Result<(), FileProblem> {
        root.note_format(path, Format::Rancher);
        let Some(text) = root.read_text(path)? else { return Ok(()) };
        for (key, (value, line)) in document::parse(path, &text)? {
            if key == "docker" {
                self.uses_docker = value == true || value == "true";
            }
            // A plus after the key adds to the earlier files' list.
            let name = key.trim_end_matches('+');
            let Some(known) = rancher_option(name) else { continue };
            if known != name {
                let (origin, message) = (Origin::line(path, line), format!("{key} is no option"));
                self.ignored_lines.push(FileProblem::warning(
                    origin,
                    message,
                    format!("spell it {known}"),
                ));
                continue;
            }
            let values = self.values.entry(known).or_default();
            values.retain(|_| name != key);
            let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
            values.extend(items.iter().filter_map(Value::as_str).map(str::to_owned));
        }
        self.files.push(path.to_owned());
        Ok(())
    }

    fn last(&self, name: &str) -> Option<&str> {
        self.values.get(name)?.last().map(String::as_str).filter(|value| !value.is_empty())
    }

    fn into_flags(self) -> ExtraFlags {
        let docker = self.uses_docker.then_some("unix:///run/k3s/cri-dockerd/cri-dockerd.sock");
        let endpoint = docker.or(self.last("container-runtime-endpoint"));
        let endpoint = endpoint.map(|it| format!("--container-runtime-endpoint={it}"));
        let given = self.values.get("kubelet-arg").into_iter().flatten();
        let given = given.map(|flag| format!("--{}", flag.trim_start_matches('-')));
        let words = endpoint.into_iter().chain(given).collect();
        ExtraFlags { words, files: self.files, ignored_lines: self.ignored_lines }
    }
}

/// Only the newest template that this containerd can use is rendered.
fn hidden_template(root: &Root, node: &Node) -> Vec<FileProblem> {
    let [new, old] = TEMPLATES.map(|name| node.containerd.config_path.with_file_name(name));
    let (hidden, why) = match node.containerd.reports_a_driver() {
        true if root.exists(&new) => (old, format!("{} is rendered in its place", TEMPLATES[0])),
        false if !node.containerd.is_version_assumed => {
            (new, "containerd 1 needs version 2".into())
        }
        _ => return Vec::new(),
    };
    let remedy = "move its settings to the other template, and remove it";
    let warning =
        FileProblem::warning(Origin::file(&hidden), format!("has no effect: {why}"), remedy);
    root.exists(hidden).then_some(warning).into_iter().collect()
}

/// A template replaces all that would be generated, unless it calls the base. One that has copied the
/// base instead has its handlers, and in version 3 its socket.
fn stub_template(root: &Root, node: &Node) -> Option<FileProblem> {
    let paths = TEMPLATES.map(|name| node.containerd.config_path.with_file_name(name));
    let path = paths
        .iter()
        .skip(usize::from(!node.containerd.reports_a_driver()))
        .find(|it| root.exists(it))?;
    let text = root.hint(path).filter(|text| !text.is_empty() && !text.contains("\"base\""))?;
    let (config, name) = (node.containerd.config.as_ref().ok(), node.layout.name);
    let lacks_socket = path.ends_with(TEMPLATES[0])
        && !text.contains("address")
        && config.is_none_or(|it| it.address.is_none());
    let lacks_handlers =
        !text.contains("runtimes") && config.is_none_or(|it| it.cri_origin.is_none());
    let (origin, remedy) = (
        Origin::file(path),
        "begin it with {{ template \"base\" . }}, and keep only tables that the base lacks",
    );
    let message = |lack: &str| format!("leaves out the base, so containerd has {lack}");
    match (lacks_socket, lacks_handlers) {
        (true, _) => Some(FileProblem::invalid(
            origin,
            message(&format!("not {name}'s socket, and {name} waits for it for ever")),
            remedy,
        )),
        (_, true) => Some(FileProblem::warning(
            origin,
            message(&format!("none of {name}'s settings for pods")),
            remedy,
        )),
        _ => None,
    }
}

/// The script finds shims by their path, below the data directory.
fn missed_by_kill_all(_: &Root, node: &Node, shim: &Path) -> Vec<Obstacle> {
    let Some(data) = node.layout.containerd.config.ancestors().nth(4) else { return Vec::new() };
    if shim.ancestors().nth(3) == Some(&data.join("data")) {
        return Vec::new();
    }
    let script = format!("{}-killall.sh", node.layout.name.to_lowercase());
    vec![Obstacle::new(
        format!("{script} does not stop this shim's pods, but removes their mounts and network"),
        format!(
            "drain the node before you run it; or keep the shim in {}, and name it with --shim",
            data.join("data/cgward/bin").display()
        ),
    )]
}
