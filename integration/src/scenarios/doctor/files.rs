//! cgward reads containerd's configuration files as containerd does.

use std::collections::BTreeMap;
use std::path::Path;

use super::{expect, having};
use crate::config_dump::reading_of;
use crate::config_dump::trees::{RUNC, Tree};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("doctor/handlers", handlers).on(&["containerd-2"]).long_on(&["v2", "v2-252"]),
    Scenario::single("doctor/containerd-judges", containerd_judges)
        .long_on(&["v2", "containerd-2"]),
];

/// The default handler's name, each handler's type and driver, and the answer to the kubelet.
type Loaded = (String, BTreeMap<String, (String, bool)>, Option<String>);

fn handlers(t: &Trial) -> Result<()> {
    let version = t.cgward("doctor")?.json["node"]["containerd"]["version"].clone();
    let version = version.as_str().context("no version")?;
    t.write("/etc/systemd/system/containerd.service.d/once.conf", "[Service]\nRestart=no\n")?;
    t.sh("systemctl daemon-reload")?;
    let mut random = fastrand::Rng::with_seed(7);
    let (rounds, mut refused) = (t.scale(2, 30), 0);
    let mut differences = Vec::new();
    for round in 0..rounds {
        let tree = Tree::new(&mut random, Path::new("/etc/containerd"), version.starts_with('2'));
        t.sh("rm -rf /etc/containerd; mkdir -p /etc/containerd/conf.d")?;
        tree.files().try_for_each(|(path, text)| t.write(&path.to_string_lossy(), text))?;
        let (computed, loaded) = (computed(t, version)?, loaded(t)?);
        refused += usize::from(loaded.is_none());
        let same = ensure_eq(&format!("the handlers of tree {round}:\n{tree}"), computed, loaded);
        differences.extend(same.err().map(|error| error.to_string()));
    }
    ensure!(differences.is_empty(), "{}", differences.join("\n"));
    t.note(format!("containerd {version}: {rounds} trees, {refused} of them refused"));
    ensure!(refused < rounds, "containerd refused every tree");
    Ok(())
}

/// `None` if containerd does not come up with CRI.
fn loaded(t: &Trial) -> Result<Option<Loaded>> {
    if t.try_sh("systemctl reset-failed containerd; systemctl restart containerd")?.code != 0 {
        return Ok(None);
    }
    let mut info = None;
    wait_until("CRI answers, or is not there", || {
        let answer = t.cri.crictl_json(&["info"]);
        let is_absent = answer.as_ref().is_err_and(|e| format!("{e:#}").contains("Unimplemented"));
        info = answer.ok();
        Ok(info.is_some() || is_absent)
    })?;
    let Some(config) = info.as_ref().map(|info| &info["config"]["containerd"]) else {
        return Ok(None);
    };
    let runtimes = config["runtimes"].as_object().context("no runtimes")?.iter();
    let handlers = runtimes.map(|(name, runtime)| {
        let kind = runtime["runtimeType"].as_str().unwrap_or_default().to_owned();
        let is_systemd = kind == RUNC && runtime["options"]["SystemdCgroup"] == true;
        (name.clone(), (kind, is_systemd))
    });
    let told = t.cri.crictl(&["runtime-config"]).ok();
    let told = told.and_then(|text| Some(text.split_whitespace().last()?.to_lowercase()));
    Ok(Some((
        config["defaultRuntimeName"].as_str().unwrap_or_default().into(),
        handlers.collect(),
        told,
    )))
}

fn computed(t: &Trial, version: &str) -> Result<Option<Loaded>> {
    let report = t.cgward(&format!("doctor --sysroot / --containerd-version {version}"))?;
    let node = &report.json["node"];
    let Some((default, handlers)) = reading_of(node) else {
        ensure_eq(
            "failures of containerd-config",
            having(&report, "containerd-config", "fail").len(),
            1,
        )?;
        return Ok(None);
    };
    let told = node["containerd"]["tells_kubelet"].as_str().map(str::to_owned);
    Ok(Some((default, handlers, told)))
}

/// A fault in a plugin of which cgward knows nothing.
fn containerd_judges(t: &Trial) -> Result<()> {
    expect(&t.cgward("doctor")?, "containerd-config", "pass", &[])?;
    t.sh(r#"printf '[plugins."io.containerd.gc.v1.scheduler"]\npause_threshold = "x"\n' >>/etc/containerd/config.toml"#)?;
    expect(&t.cgward("doctor")?, "containerd-config", "fail", &["containerd refuses its files"])?;
    ensure!(t.try_sh("systemctl restart containerd")?.code != 0, "containerd started with it");
    Ok(())
}
