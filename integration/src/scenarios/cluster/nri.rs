//! One `helm install` protects the pods that run, on a containerd 2 that nobody has touched.

use super::{App, pod};
use crate::cache;
use crate::cluster::Cluster;
use crate::plugin::{PATIENT, switch_nri_on};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("cluster/nri", nri).needs(&[cache::CONTAINERD_2]).long_on(&["cluster-1.34"]),
    Scenario::single("cluster/required-plugin", required).long_on(&["cluster"]),
];

fn nri(t: &Trial) -> Result<()> {
    t.sh("lab-use-containerd-2; systemctl restart containerd")?;
    t.wait_for_containerd()?;
    let cluster = Cluster::of(t)?;
    cluster.load_image("")?;
    // runc 1.1 rounds the unit's quota up to a whole percent, which a reload then writes.
    let limits = json!({"limits": {"cpu": "417m", "memory": "64Mi"}});
    cluster.run(&[pod("earlier", None, limits.clone())])?;
    let earlier = App::of(t, &cluster, "earlier")?;
    let quota_of = |app: &App| {
        t.sh(format!(
            "systemctl show --value --property CPUQuotaPerSecUSec cri-containerd-{}.scope",
            app.id
        ))
    };
    ensure_eq("the unit's quota at first", quota_of(&earlier)?.as_str(), "420ms")?;
    let containerd = || t.sh("pidof containerd; cat /etc/containerd/config.toml");
    let before = containerd()?;

    cluster.release("install", "nri.enabled=true,nri.enforce=true")?;
    cluster.run(&[pod("later", None, limits)])?;
    for name in ["earlier", "later"] {
        let app = App::of(t, &cluster, name)?;
        app.ensure_shim("runc")?;
        cluster
            .explained(wait_until("the unit has been told", || Ok(quota_of(&app)? == "417ms")))?;
        let cgroup = Cgroup::of_process(t, app.pid)?;
        t.shake(&[cgroup.path.rsplit('/').nth(1).context("a slice")?])?;
        let held = (cgroup.cpu()?, cgroup.read("memory.oom.group")?);
        ensure_eq("the limits after the shake", held, ((41_700, 100_000), "1".to_owned()))?;
    }
    cluster.uninstall()?;
    ensure_eq("the first pod", App::of(t, &cluster, "earlier")?, earlier)?;
    ensure_eq("containerd's pid and file", containerd()?, before)
}

/// Neither turning the plugin off nor `helm uninstall` takes it from a node that requires it.
fn required(t: &Trial) -> Result<()> {
    t.sh(r#"printf '%s\n' '[plugins."io.containerd.nri.v1.nri".default_validator]' 'enable = true' \
            'required_plugins = ["cgward"]' 'tolerate_missing_plugins_annotation = "cgward-optional"' \
            >>/etc/containerd/config.toml"#)?;
    switch_nri_on(t, PATIENT)?;
    let cluster = Cluster::of(t)?;
    cluster.load_image("")?;
    // `--set` would make a boolean of "true". containerd reads "T" alike.
    let tolerated = "podAnnotations.cgward-optional=T";
    cluster.release("install", &format!("{tolerated},nri.enabled=true"))?;
    cluster.release("upgrade", &format!("{tolerated},nri.enabled=false"))?;
    cluster.run(&[pod("app", None, json!({}))])?;
    cluster.ensure_uninstall_is_refused("node lab: containerd requires cgward's NRI plugin")?;
    cluster.run(&[pod("later", None, json!({}))])
}
