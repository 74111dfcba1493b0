//! Where each distribution keeps its files, and which of them it generates.

use std::path::Path;

use crate::process::Process;
use crate::root::Root;

#[derive(Debug)]
pub struct Layout {
    pub name: &'static str,
    /// The distribution is installed if any of these paths exists.
    markers: &'static [&'static str],
    /// If it ships its own containerd and kubelet: a word in their command lines or unit names.
    daemon_keyword: Option<&'static str>,
    /// Candidates for the service that runs the kubelet, and for containerd's.
    pub kubelet_units: &'static [&'static str],
    pub containerd_units: &'static [&'static str],
    /// If no command line names the kubelet's configuration, it is the first of these that exists.
    pub kubelet_configs: &'static [&'static str],
    pub kubelet_config_dir: Option<&'static str>,
    pub kubelet_flags: FlagFiles,
    pub containerd_config: &'static str,
    pub containerd_config_source: ConfigSource,
    pub socket: &'static str,
    pub state: &'static str,
    /// Path prefixes of the files that the distribution regenerates, each with what to edit
    /// instead.
    generated: &'static [(&'static str, &'static str)],
}

/// What containerd's configuration is generated from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigSource {
    /// Nothing: the operator writes it.
    Operator,
    /// A Go template beside the file, on k3s and RKE2.
    RancherTemplate,
    /// The drop-ins in `/etc/k0s/containerd.d`. k0s restarts containerd when they change.
    K0sDropIns,
    /// `containerd-template.toml` beside the file.
    MicroK8sTemplate,
    /// The NodeConfig files that nodeadm reads when an EKS node boots.
    Nodeadm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlagFiles {
    None,
    /// Environment files whose values are flags.
    Environment(&'static [&'static str]),
    /// A file of flags.
    Plain(&'static str),
    /// `kubelet-arg` in this file and its drop-ins.
    Rancher(&'static str),
}

const KUBEADM: Layout = Layout {
    name: "kubeadm",
    markers: &["/var/lib/kubelet/config.yaml", "/var/lib/kubelet/kubeadm-flags.env"],
    daemon_keyword: None,
    kubelet_units: &["kubelet.service"],
    containerd_units: &["containerd.service"],
    kubelet_configs: &["/var/lib/kubelet/config.yaml"],
    kubelet_config_dir: None,
    kubelet_flags: FlagFiles::Environment(&[
        "/var/lib/kubelet/kubeadm-flags.env",
        "/etc/default/kubelet",
        "/etc/sysconfig/kubelet",
    ]),
    containerd_config: "/etc/containerd/config.toml",
    containerd_config_source: ConfigSource::Operator,
    socket: "/run/containerd/containerd.sock",
    state: "/run/containerd",
    generated: &[],
};

const KIND: Layout = Layout { name: "kind", markers: &["/kind"], ..KUBEADM };
static PLAIN: Layout = Layout { name: "plain", markers: &[], ..KUBEADM };

const EKS: Layout = Layout {
    name: "EKS",
    markers: &["/etc/eks", "/etc/kubernetes/kubelet/config.json"],
    kubelet_configs: &[
        "/etc/kubernetes/kubelet/config.json",
        "/etc/kubernetes/kubelet/kubelet-config.json",
    ],
    kubelet_config_dir: Some("/etc/kubernetes/kubelet/config.json.d"),
    kubelet_flags: FlagFiles::Environment(&["/etc/eks/kubelet/environment"]),
    containerd_config_source: ConfigSource::Nodeadm,
    generated: &[
        ("/etc/containerd/config.toml", "spec.containerd.config in the node's NodeConfig"),
        ("/etc/kubernetes/kubelet/", "spec.kubelet.config in the node's NodeConfig"),
    ],
    ..KUBEADM
};

const K3S: Layout = Layout {
    name: "k3s",
    markers: &["/var/lib/rancher/k3s/agent", "/etc/rancher/k3s/config.yaml"],
    daemon_keyword: Some("k3s"),
    kubelet_units: &["k3s.service", "k3s-agent.service"],
    containerd_units: &["k3s.service", "k3s-agent.service"],
    kubelet_configs: &[],
    kubelet_config_dir: Some("/var/lib/rancher/k3s/agent/etc/kubelet.conf.d"),
    kubelet_flags: FlagFiles::Rancher("/etc/rancher/k3s/config.yaml"),
    containerd_config: "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    containerd_config_source: ConfigSource::RancherTemplate,
    socket: "/run/k3s/containerd/containerd.sock",
    state: "/run/k3s/containerd",
    generated: &[
        ("/var/lib/rancher/k3s/agent/etc/containerd/config.toml", RANCHER_TEMPLATE),
        ("/var/lib/rancher/k3s/agent/etc/kubelet.conf.d/00-", RANCHER_DROP_IN),
    ],
};

const RANCHER_TEMPLATE: &str =
    "the template beside it: config-v3.toml.tmpl, or config.toml.tmpl for version 2";
const RANCHER_DROP_IN: &str = "a drop-in of your own beside it";

const RKE2: Layout = Layout {
    name: "RKE2",
    markers: &["/var/lib/rancher/rke2/agent", "/etc/rancher/rke2/config.yaml"],
    daemon_keyword: Some("rke2"),
    kubelet_units: &["rke2-server.service", "rke2-agent.service"],
    containerd_units: &["rke2-server.service", "rke2-agent.service"],
    kubelet_config_dir: Some("/var/lib/rancher/rke2/agent/etc/kubelet.conf.d"),
    kubelet_flags: FlagFiles::Rancher("/etc/rancher/rke2/config.yaml"),
    containerd_config: "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    generated: &[
        ("/var/lib/rancher/rke2/agent/etc/containerd/config.toml", RANCHER_TEMPLATE),
        ("/var/lib/rancher/rke2/agent/etc/kubelet.conf.d/00-", RANCHER_DROP_IN),
    ],
    ..K3S
};

const K0S: Layout = Layout {
    name: "k0s",
    markers: &["/etc/k0s/containerd.toml", "/var/lib/k0s/kubelet-config.yaml", "/run/k0s/kubelet"],
    daemon_keyword: Some("k0s"),
    kubelet_units: &["k0sworker.service", "k0scontroller.service"],
    containerd_units: &["k0sworker.service", "k0scontroller.service"],
    kubelet_configs: &["/run/k0s/kubelet/config.yaml", "/var/lib/k0s/kubelet-config.yaml"],
    kubelet_config_dir: None,
    kubelet_flags: FlagFiles::None,
    containerd_config: "/etc/k0s/containerd.toml",
    containerd_config_source: ConfigSource::K0sDropIns,
    socket: "/run/k0s/containerd.sock",
    state: "/run/k0s/containerd",
    generated: &[
        ("/run/k0s/kubelet/", K0S_PROFILE),
        ("/var/lib/k0s/kubelet-config.yaml", K0S_PROFILE),
        ("/run/k0s/containerd", K0S_DROP_IN),
        ("/etc/k0s/containerd.toml", K0S_DROP_IN),
    ],
};

const K0S_PROFILE: &str = "the worker profile in k0s.yaml";
const K0S_DROP_IN: &str = "a drop-in under /etc/k0s/containerd.d";

const MICROK8S: Layout = Layout {
    name: "MicroK8s",
    markers: &["/var/snap/microk8s/current/args"],
    daemon_keyword: Some("microk8s"),
    kubelet_units: &["snap.microk8s.daemon-kubelite.service"],
    containerd_units: &["snap.microk8s.daemon-containerd.service"],
    kubelet_configs: &[],
    kubelet_config_dir: None,
    kubelet_flags: FlagFiles::Plain("/var/snap/microk8s/current/args/kubelet"),
    containerd_config: "/var/snap/microk8s/current/args/containerd.toml",
    containerd_config_source: ConfigSource::MicroK8sTemplate,
    socket: "/var/snap/microk8s/common/run/containerd.sock",
    state: "/var/snap/microk8s/common/run/containerd",
    generated: &[("args/containerd.toml", "containerd-template.toml beside it")],
};

/// They are tried in this order, so a distribution that also has another's paths comes first.
static KNOWN: [Layout; 7] = [RKE2, K3S, K0S, MICROK8S, EKS, KIND, KUBEADM];

impl Layout {
    /// A running kubelet counts for more than files, since an uninstalled distribution often leaves
    /// files behind.
    pub fn detect(root: &Root, kubelet: Option<&Process>) -> &'static Self {
        let is_installed = |layout: &&Self| layout.markers.iter().any(|path| root.exists(path));
        let mut known = KNOWN.iter();
        match kubelet {
            Some(kubelet) => known.find(|layout| match layout.daemon_keyword {
                None => is_installed(layout),
                Some(word) => kubelet.mentions(word),
            }),
            None => known.find(is_installed),
        }
        .unwrap_or(&PLAIN)
    }

    /// Whether a daemon is this distribution's own, not one that runs beside it.
    pub fn owns(&self, daemon: &Process) -> bool {
        let mut keywords = KNOWN.iter().filter_map(|layout| layout.daemon_keyword);
        keywords.find(|word| daemon.mentions(word)) == self.daemon_keyword
    }

    /// Whether the distribution ships its own containerd and kubelet, as k3s does.
    pub fn bundles_daemons(&self) -> bool {
        self.daemon_keyword.is_some()
    }

    /// If the distribution overwrites this file, returns what to edit instead.
    pub fn generator_of(&self, path: &Path) -> Option<&'static str> {
        let path = path.to_str()?;
        let is_drop_in = path.contains(".toml.d/");
        // MicroK8s keeps its files under a directory named after its revision.
        let path = path
            .split_once("/microk8s/")
            .and_then(|(_, rest)| rest.split_once('/'))
            .map_or(path, |(_, rest)| rest);
        let (_, instead) = self.generated.iter().find(|(prefix, _)| path.starts_with(prefix))?;
        (!is_drop_in).then_some(*instead)
    }

    /// Whether a bundled daemon writes this file itself, just after it has started.
    pub fn rewrites_at_start(&self, path: &Path) -> bool {
        // k3s and RKE2 copy the files that `kubelet-arg` names into their drop-in directory.
        let is_copy = path.to_string_lossy().contains("-cli-config");
        self.bundles_daemons() && (is_copy || self.generator_of(path).is_some())
    }
}
