//! The usual layout, which is kubeadm's, and kind, which adds little to it.

use super::{Distribution, ExtraFlags, KubeletLayout};

pub(super) static PLAIN: Distribution = Distribution {
    name: "plain",
    markers: &[],
    os_id: None,
    daemon_keyword: None,
    adapt: |_, _| {},
};

pub(super) static KUBEADM: Distribution = Distribution {
    name: "kubeadm",
    markers: &["/var/lib/kubelet/config.yaml", "/var/lib/kubelet/kubeadm-flags.env"],
    ..PLAIN
};

pub(super) static KIND: Distribution = Distribution {
    name: "kind",
    markers: &["/kind"],
    adapt: |_, layout| layout.kubelet.makes_cgroup_root = true,
    ..PLAIN
};

pub(super) fn kubelet() -> KubeletLayout {
    KubeletLayout {
        units: &["kubelet.service"],
        configs: vec!["/var/lib/kubelet/config.yaml".into()],
        config_dir: None,
        root_dir: "/var/lib/kubelet".into(),
        flag_files: &[
            "/var/lib/kubelet/kubeadm-flags.env",
            "/etc/default/kubelet",
            "/etc/sysconfig/kubelet",
        ],
        extra: Ok(ExtraFlags::default()),
        follows_containerd: false,
        makes_cgroup_root: false,
    }
}

/// The base for a kubelet that a distribution's own program starts, and that reads none of the above.
pub(super) fn bundled_kubelet(units: &'static [&'static str]) -> KubeletLayout {
    KubeletLayout { units, configs: Vec::new(), flag_files: &[], ..kubelet() }
}
