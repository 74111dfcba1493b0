//! What the plugin does and leaves alone, beside other shims and plugins.

use super::{FRAGILE, JOURNAL, doctors_finding, fragile, kill, wait_for_adoption, wait_for_line};
use crate::cache::Recipe;
use crate::plugin::{PATIENT, Plugin};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("nri/adoption", adoption).on(&["containerd-2"]).long_on(&["v2"]),
    Scenario::single("nri/required", required).with_plugin_on(&["containerd-2"]),
    Scenario::single("nri/audit", audit).with_plugin_on(&["v2"]),
    Scenario::single("nri/mode", mode).long_on(&["containerd-2"]),
    Scenario::single("nri/neighbour", neighbour)
        .needs(&[NEIGHBOUR])
        .with_plugin_on(&["v2", "containerd-2"]),
];

const NEIGHBOUR: Recipe =
    Recipe::new("nri-neighbour", &["recipes/nri-neighbour.sh", "guest/nri-neighbour.go"])
        .of("v0.12.3");

fn doctors_status(t: &Trial) -> Result<Value> {
    Ok(doctors_finding(t)?["status"].take())
}

fn adoption(t: &Trial) -> Result<()> {
    const SECRET: &str = "hunter2-of-the-lab";
    let secrets = json!({"envs": [{"key": "PASSWORD", "value": SECRET}]});
    let script = format!("exec sleep 1d # {SECRET}");
    let (pod, ours) = (t.pod().shim(Shim::Stock).run()?, t.pod().run()?);
    let earlier = fragile(&pod).with(secrets.clone()).sh(&script).run()?;
    let plugin = Plugin(t);
    ensure_eq("doctor, without a plugin", doctors_status(t)?, json!("skip"))?;
    if t.node.name == "v2" {
        plugin.launch("--nri-enforce")?;
        wait_until("it says that NRI is off", || plugin.waits_for("no-socket"))?;
        ensure_eq("doctor, while NRI is off", doctors_status(t)?, json!("fail"))?;
    }
    plugin.set_up(PATIENT)?;
    ensure_eq("doctor, while it is connected", doctors_status(t)?, json!("pass"))?;
    wait_for_adoption(&earlier)?;
    let later = fragile(&pod).with(secrets).sh(&script).run()?;
    pod.shake()?;
    for app in [&earlier, &later] {
        ensure_eq("the pair after the shake", app.cgroup()?.cpu()?, FRAGILE)?;
    }

    let guarded = ours.container().cpu(500, 5000).run()?;
    let repairs = guarded.events()?.iter().filter(|event| event["id"] == "cpu-bandwidth").count();
    ensure_eq("the repairs of a container of cgward's shim", repairs, 1)?;
    let plans = || t.sh("ls /run/cgward/nri/containers");
    ensure!(!plans()?.contains(&guarded.id), "the plugin follows a container of cgward's shim");

    let failed = r#"cgward_nri_calls_total{result="failed"}"#;
    ensure_eq("the calls that failed", plugin.metric(failed)?, Some(0.0))?;

    let stored = "find /run/cgward -type f -exec cat {} +; journalctl -u cgward-agent";
    let report = "cgward report /tmp/r.tar.gz >&2; tar -xzOf /tmp/r.tar.gz";
    let stored = t.sh(stored)? + &t.sh(report)?;
    ensure!(stored.contains(&later.id) && !stored.contains(SECRET), "it has stored:\n{stored}");
    pod.remove()?;
    wait_until("the plans are gone", || Ok(plans()?.is_empty()))
}

/// Without `--nri-enforce` a container fares just as it does without the plugin.
fn audit(t: &Trial) -> Result<()> {
    Plugin(t).start(&format!("--nri-timeout {PATIENT}"))?;
    let pod = t.pod().run()?;
    let error = pod.container().cpu(500, 5000).run().err().context("an illegal pair ran")?;
    ensure!(format!("{error:#}").contains("invalid argument"), "not runc's own error: {error:#}");
    pod.ensure_event("cpu-bandwidth", "would-repair")?;
    let app = fragile(&pod).run()?;
    pod.shake()?;
    ensure!(app.cgroup()?.cpu()? != FRAGILE, "the unit was told");
    app.ensure_event("durability", "would-repair")
}

/// `doctor` and the log say what is in effect, which `--nri-enforce` alone does not decide.
fn mode(t: &Trial) -> Result<()> {
    let plugin = Plugin(t);
    let ensure_mode = |mode: &str| {
        let said = format!("connected, and {mode}");
        ensure_eq("doctor's message", doctors_finding(t)?["message"].as_str(), Some(&said))?;
        wait_until(&format!("the log says {said}"), || {
            Ok(plugin
                .log()?
                .lines()
                .rfind(|line| line.contains("NRI: "))
                .is_some_and(|it| it.ends_with(&said)))
        })
    };
    t.configure("mode = \"audit\"\n")?;
    plugin.set_up(PATIENT)?;
    let pod = t.pod().shim(Shim::Stock).run()?;
    let app = fragile(&pod).run()?;
    ensure_mode("auditing, since the mode in effect is audit")?;
    t.configure("mode = \"enforce\"\n")?;
    ensure_mode("enforcing")?;
    wait_for_adoption(&app)?;
    t.configure("mode = \"enforce\"\nignroe = []\n")?;
    ensure_mode("enforcing").context("with a mistake in the file")
}

/// containerd fails a create in which two plugins set one field.
fn neighbour(t: &Trial) -> Result<()> {
    t.sh("systemd-run --unit neighbour /lab/nri-neighbour/nri-neighbour")?;
    wait_until("the neighbour is connected", || Ok(t.read_optional("/run/neighbour")?.is_some()))?;
    let pod = t.pod().run()?;
    // The neighbour raises the first one's memory limit, and lowers the second one's.
    for (asked, memory, expected) in [(FRAGILE, 32, FRAGILE), ((500, 5000), 64, (1000, 10_000))] {
        let app = pod.container().cpu(asked.0, asked.1).memory(memory * MIB).run()?;
        app.update(json!({"cpu_shares": 512}))?;
        pod.shake()?;
        let cgroup = app.cgroup()?;
        let held = (cgroup.cpu()?, cgroup.memory()?, cgroup.read("cpuset.cpus")?);
        ensure_eq("the limits after the shake", held, (expected, 48 * MIB, "1".to_owned()))?;
        ensure_eq("the swap limit after the shake", &*cgroup.read("memory.swap.max")?, "0")?;
    }
    // systemd keeps the neighbour's 41705 only rounded.
    let app = pod.container().name("burst").cpu(20_000, 100_000).memory(32 * MIB).run()?;
    pod.shake()?;
    ensure_eq("the neighbour's quota after the shake", app.cgroup()?.cpu()?, (41_710, 100_000))?;
    ensure_eq("drift's findings", t.cgward("drift")?.findings(), &[])
}

/// The settings that the manual gives.
fn required(t: &Trial) -> Result<()> {
    t.sh(r#"cat >>/etc/containerd/config.toml <<'TOML'
[plugins."io.containerd.nri.v1.nri".default_validator]
  enable = true
  required_plugins = ["cgward"]
  tolerate_missing_plugins_annotation = "cgward-optional"
TOML
        systemctl restart containerd"#)?;
    t.wait_for_containerd()?;
    let plugin = Plugin(t);
    plugin.start("--nri-enforce")?;
    let pod = t.pod().run()?;
    pod.container().run().context("with the plugin")?;
    plugin.stop()?;
    // containerd counts a plugin that has gone until a call to it has failed.
    pod.container().run().context("the first without the plugin")?;
    let error = pod.container().run().err().context("it started without the plugin")?;
    ensure!(format!("{error:#}").contains("required plugin"), "another error: {error:#}");
    let exempt = t.pod().with(json!({"annotations": {"cgward-optional": "true"}})).run()?;
    let stubborn = exempt.container().sh("exec sleep 1d").run().context("an exempt pod")?;

    // Waiting for this stop would only prolong the outage.
    std::thread::scope(|scope| {
        scope.spawn(|| stubborn.stop(100));
        let connecting = wait_for_line(t, JOURNAL, "with timeout 100")
            .and_then(|()| plugin.launch("--nri-enforce"))
            .and_then(|()| wait_until("it connects", || plugin.waits_for("unsynchronized")));
        kill(&stubborn).and(connecting)
    })?;
    plugin.wait_until_connected()
}
