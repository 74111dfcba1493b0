//! Removing cgward from a node that still needs it.

use super::faults::override_unit;
use super::packages::clean_node_with_package;
use super::{CONFIG, SHIM, cgward, containerd_pid, files, run_pod};
use crate::plugin::{PATIENT, Plugin, switch_nri_on, wait_for_first_scan};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("install/pods-remain", pods_remain).long_on(&["v2", "containerd-2"]),
    Scenario::single("install/required-plugin", required_plugin).long_on(&["containerd-2"]),
];

const FEATURES: &str = "/etc/kubernetes/node-feature-discovery/features.d";

fn pods_remain(t: &Trial) -> Result<()> {
    let shim = format!("/usr/local/bin/{SHIM}");
    let earlier = t.pod().handler("").run()?;
    cgward(t, "install --restart --set-as-default", 0, &[])?;
    let (named, unnamed) = (run_pod(t, "cgward", &shim)?, run_pod(t, "", &shim)?);
    t.sh(format!("mkdir -p {FEATURES}"))?;
    t.try_sh("cgward agent --once")?;
    let label = || t.read_optional(format!("{FEATURES}/cgward"));
    let state = || anyhow::Ok((files(t)?, containerd_pid(t)?, label()?.context("no label")?));
    let before = state()?;
    for command in ["uninstall", "uninstall --restart"] {
        cgward(t, command, 1, &["pods-stranded", " 1 pod ", &named.name])?;
    }
    ensure_eq("the node", state()?, before)?;
    named.container().run()?;

    named.remove()?;
    // containerd's unit waits before it stops, so that a pod starts after the check.
    let wait = "touch /run/stopping; until [ -e /run/go ]; do sleep 1; done";
    override_unit(t, &format!("ExecStop=/bin/sh -c '{wait}'"))?;
    let late = std::thread::scope(|scope| {
        let refusal =
            scope.spawn(|| cgward(t, "uninstall --restart", 1, &["1 pod", "rolled back"]));
        wait_until("it restarts containerd", || Ok(t.read_optional("/run/stopping")?.is_some()))?;
        let late = run_pod(t, "cgward", &shim)?;
        t.write("/run/go", "")?;
        refusal.join().expect("the command's thread does not panic").map(|_| late)
    })?;
    late.container().run()?;
    late.remove()?;

    cgward(t, "uninstall --restart", 0, &["restarted"])?;
    ensure_eq("the label", label()?, None)?;
    for pod in [earlier, unnamed] {
        ensure_eq("a new container", pod.container().run()?.exec("echo ran")?.as_str(), "ran")?;
        pod.remove()?;
    }
    t.ensure_nothing_left()
}

fn required_plugin(t: &Trial) -> Result<()> {
    clean_node_with_package(t)?;
    t.sh("dpkg --install /lab/cgward.deb")?;
    t.sh(format!(
        r#"printf '%s\n' '[plugins."io.containerd.nri.v1.nri".default_validator]' 'enable = true' \
            'required_plugins = ["cgward"]' >>{CONFIG}"#
    ))?;
    switch_nri_on(t, PATIENT)?;
    let doctor_says = |id: &str, status: &str, words: &str| {
        let report = t.cgward("doctor")?;
        let found = report.findings().iter().find(|finding| finding["id"] == id);
        let is_said = |it: &Value| it["status"] == status && it.to_string().contains(words);
        ensure!(found.is_some_and(is_said), "of {id}, doctor says {found:?}");
        Ok(())
    };
    let pod = t.pod().handler("runc").run()?;
    ensure!(pod.container().run().is_err(), "a container started without the plugin");
    doctor_says("nri-required", "fail", "no agent runs")?;
    doctor_says("cgward-config", "pass", "no rule is enforced")?;

    Plugin(t).start("--nri-enforce")?;
    doctor_says("nri-required", "pass", "connected")?;
    doctor_says("cgward-config", "pass", "the NRI plugin enforces")?;
    cgward(t, "uninstall", 1, &["nri-required", CONFIG])?;

    // The edit alone is not enough.
    wait_for_first_scan(t)?;
    t.sh(format!("sed -i /^required_plugins/d {CONFIG}"))?;
    let removal = t.try_sh("dpkg --remove cgward")?;
    ensure!(removal.code != 0 && removal.stderr.contains("until it restarts"), "{removal:?}");
    pod.container().run()?;

    t.sh("systemctl restart containerd")?;
    t.wait_for_containerd()?;
    t.sh("dpkg --remove cgward")?;
    pod.container().run().map(drop)
}
