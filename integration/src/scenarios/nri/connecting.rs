//! Connecting holds up no pod, and the plugin says why whenever it is not connected.

use std::thread;
use std::time::Duration;

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::{JOURNAL, doctors_finding, fragile, kill, wait_for_adoption, wait_for_line};
use crate::plugin::{DEFAULT_TIMEOUT, PATIENT, Plugin, switch_nri_on};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("nri/connect/during-stop", during_stop).on(&["containerd-2"]),
    Scenario::single("nri/connect/from-pod", from_pod).long_on(&["containerd-2"]),
    Scenario::single("nri/connect/log-in-file", log_in_file).long_on(&["containerd-2"]),
    Scenario::single("nri/connect/no-log", no_log).long_on(&["containerd-2"]),
    Scenario::single("nri/connect/no-inotify", no_inotify).long_on(&["containerd-2"]),
    Scenario::single("nri/connect/window", window).long_on(&["containerd-2"]),
    Scenario::single("nri/connect/old-containerd", old_containerd).long_on(&["v2"]),
    Scenario::single("nri/connect/large-state", large_state).long_on(&["v2"]),
    Scenario::single("nri/connect/left-out", left_out).long_on(&["v2"]),
];

/// containerd logs this once it has the lock.
const SYNCHRONIZING: &str = "Synchronizing NRI (plugin)";
const REGISTERED: &str = "registered as";

/// The metric and `doctor` give this reason.
fn ensure_it_waits(t: &Trial, reason: &str, words: &str) -> Result<()> {
    wait_until(&format!("it waits with {reason}"), || Plugin(t).waits_for(reason))?;
    let finding = doctors_finding(t)?;
    let says_so = finding["message"].as_str().is_some_and(|it| it.contains(words));
    ensure!(says_so && finding["status"] != "pass", "doctor says {finding}");
    Ok(())
}

/// Has `launch` start the agent while two containers are in their grace periods, which begin one
/// after the other. The command `log` prints containerd's log.
fn connect_during_stops(t: &Trial, log: &str, launch: impl FnOnce() -> Result<()>) -> Result<()> {
    let (pod, plugin) = (t.pod().shim(Shim::Stock).run()?, Plugin(t));
    // The first process of a PID namespace ignores SIGTERM.
    let stubborn = || pod.container().sh("exec sleep 1d").run();
    let (first, second) = (stubborn()?, stubborn()?);
    let is_running =
        |app: &Container| anyhow::Ok(t.cri.crictl(&["ps", "--quiet", "--id", &app.id])? == app.id);
    let has_begun =
        |app: &Container| wait_for_line(t, log, &format!(r#"{}\" with timeout"#, app.id));
    thread::scope(|scope| {
        scope.spawn(|| first.stop(100));
        let outcome = (|| {
            has_begun(&first)?;
            launch()?;
            wait_until("it waits or connects", || {
                Ok(plugin.waits_for("stop-under-way")? || t.sh(log)?.contains(REGISTERED))
            })?;
            t.pod().shim(Shim::Stock).run()?.container().run()?;
            ensure!(
                is_running(&first)?,
                "another pod's start was held up until the stop had ended"
            );

            scope.spawn(|| second.stop(100));
            has_begun(&second)?;
            kill(&first)?;
            ensure_it_waits(t, "stop-under-way", &second.id[..12])?;
            ensure!(!t.sh(log)?.contains(REGISTERED), "it connected during a stop");
            Ok(())
        })();
        kill(&first).and(kill(&second)).and(outcome)
    })?;
    plugin.wait_until_connected()
}

fn during_stop(t: &Trial) -> Result<()> {
    switch_nri_on(t, PATIENT)?;
    connect_during_stops(t, JOURNAL, || Plugin(t).launch(""))?;
    let log = Plugin(t).log()?;
    ensure!(log.contains("whose grace period is 100 s"), "the agent's log:\n{log}");
    let followers = t.sh("ps -C journalctl -o stat= | grep -cv Z || true")?;
    ensure_eq("the journalctl processes once it is connected", followers.as_str(), "0")
}

/// With the namespaces and the capabilities that the chart gives the agent.
fn from_pod(t: &Trial) -> Result<()> {
    const NODE: u8 = 2;
    switch_nri_on(t, PATIENT)?;
    let host_pid = json!({"linux": {"security_context": {"namespace_options": {"pid": NODE}}}});
    let pod = t.pod().shim(Shim::Stock).with(host_pid).run()?;
    let capabilities = "SYS_ADMIN SYS_CHROOT SYS_PTRACE SYSLOG NET_ADMIN DAC_OVERRIDE CHOWN FOWNER";
    let command = "/cgward on-host --in-child -- agent --nri --listen=127.0.0.1:9643";
    let agent = pod.container().with(json!({
        "command": Vec::from_iter(command.split(' ')),
        "mounts": [{"host_path": t.sh("command -v cgward")?, "container_path": "/cgward"}],
        "linux": {"security_context": {"capabilities": {
            "drop_capabilities": ["ALL"],
            "add_capabilities": Vec::from_iter(capabilities.split(' ')),
        }}},
    }));
    connect_during_stops(t, JOURNAL, || agent.run().map(drop))
}

/// As under k3s, containerd's parent has the file open, and containerd only a pipe. The log is JSON.
fn log_in_file(t: &Trial) -> Result<()> {
    t.sh(r#"printf '[debug]\nformat = "json"\n' >>/etc/containerd/config.toml
        mkdir -p /etc/systemd/system/containerd.service.d
        cat >/etc/systemd/system/containerd.service.d/supervisor.conf <<'UNIT'
[Service]
NotifyAccess=all
KillMode=control-group
ExecStart=
ExecStart=sh -c 'exec 3>>/var/log/containerd.log; containerd 2>&1 3>&- | cat >&3'
UNIT
        systemctl daemon-reload"#)?;
    switch_nri_on(t, PATIENT)?;
    connect_during_stops(t, "cat /var/log/containerd.log", || Plugin(t).launch(""))
}

/// As on a node with more containers under the stock shim than root has inotify instances.
fn no_inotify(t: &Trial) -> Result<()> {
    switch_nri_on(t, PATIENT)?;
    connect_during_stops(t, JOURNAL, || {
        t.sh("echo 1 >/proc/sys/fs/inotify/max_user_instances")?;
        Plugin(t).launch("")
    })
}

fn no_log(t: &Trial) -> Result<()> {
    t.sh(r#"printf '[debug]\nlevel = "warn"\n' >>/etc/containerd/config.toml"#)?;
    let plugin = Plugin(t);
    plugin.set_up(PATIENT).context("while no container runs")?;
    t.pod().shim(Shim::Stock).run()?.container().run()?;
    plugin.launch("")?;
    ensure_it_waits(t, "no-log", "it does not show stops")?;
    plugin.start("--nri-no-wait")
}

/// A stop that begins after the plugin's marker may go unseen until containerd has the lock.
fn window(t: &Trial) -> Result<()> {
    const CONNECTIONS: usize = 10;
    switch_nri_on(t, DEFAULT_TIMEOUT)?;
    t.pod().shim(Shim::Stock).run()?.container().run()?;
    (0..CONNECTIONS).try_for_each(|_| Plugin(t).start(""))?;
    let (mut marker, mut registered) = (None, None);
    let (mut from_marker, mut from_registration) = (Vec::new(), Vec::new());
    for line in t.sh(JOURNAL)?.lines() {
        let time = line.split('"').nth(1).and_then(|it| OffsetDateTime::parse(it, &Rfc3339).ok());
        let since = |earlier: Option<_>| time.zip(earlier).map(|(now, then)| now - then);
        if line.contains("cgward-marker-") && line.contains("with timeout") {
            marker = time;
        } else if line.contains(REGISTERED) {
            registered = time;
        } else if line.contains(SYNCHRONIZING) {
            from_marker.extend(since(marker.take()).map(time::Duration::unsigned_abs));
            from_registration.extend(since(registered.take()).map(time::Duration::unsigned_abs));
        }
    }
    for (what, mut times) in [("marker", from_marker), ("registration", from_registration)] {
        ensure_eq(&format!("the connections with a {what}"), times.len(), CONNECTIONS)?;
        times.sort();
        t.note(format!("from the {what} to the lock: {times:.0?}"));
    }
    Ok(())
}

/// This containerd only claims to be 1.7.15, which is all that the plugin goes by.
fn old_containerd(t: &Trial) -> Result<()> {
    t.sh(r"LC_ALL=C sed -i 's/1\.7\.24/1.7.15/g' /usr/bin/containerd")?;
    switch_nri_on(t, PATIENT)?;
    let plugin = Plugin(t);
    plugin.launch("--nri-no-wait")?;
    wait_until("it refuses or connects", || {
        Ok(plugin.waits_for("old-containerd")? || t.sh(JOURNAL)?.contains(SYNCHRONIZING))
    })?;
    ensure!(!t.sh(JOURNAL)?.contains(SYNCHRONIZING), "it connected");
    ensure_it_waits(t, "old-containerd", "containerd 1.7.15 can then deadlock")
}

/// containerd 1.7.24 sends its whole state in one message, which here is larger than ttrpc allows.
fn large_state(t: &Trial) -> Result<()> {
    switch_nri_on(t, PATIENT)?;
    let pod = t.pod().shim(Shim::Stock).run()?;
    let large = json!({"envs": Vec::from_iter((0..10).map(|number| {
        json!({"key": format!("KEY{number}"), "value": "x".repeat(100_000)})
    }))});
    (0..5).try_for_each(|_| pod.container().with(large.clone()).run().map(drop))?;
    Plugin(t).start(&format!("--nri-enforce --nri-timeout {PATIENT}"))?;
    pod.container().cpu(500, 5000).run().context("a pair that only the plugin makes legal")?;
    ensure_eq("the connections", t.sh(JOURNAL)?.matches(SYNCHRONIZING).count(), 1)
}

/// containerd 1.7.24 keeps the socket of a plugin that has answered `Synchronize` too late.
fn left_out(t: &Trial) -> Result<()> {
    switch_nri_on(t, DEFAULT_TIMEOUT)?;
    let (pod, plugin) = (t.pod().shim(Shim::Stock).run()?, Plugin(t));
    (0..4).try_for_each(|_| pod.container().run().map(drop))?;
    // containerd waits for this shim while it lists its containers, which gives us time.
    let shim = t.shim_of(&pod.id)?;
    t.sh(format!("kill -STOP {shim}"))?;
    plugin.launch("--nri-enforce")?;
    wait_for_line(t, JOURNAL, SYNCHRONIZING)?;
    t.sh(format!("systemctl kill --signal STOP cgward-agent; kill -CONT {shim}"))?;
    wait_for_line(t, JOURNAL, "failed to synchronize plugin")?;
    t.sh("systemctl kill --signal CONT cgward-agent")?;
    plugin.wait_until_connected()?;
    // The plugin takes an earlier create for one that had begun before it connected.
    thread::sleep(Duration::from_secs(6));
    wait_for_adoption(&fragile(&pod).run()?)?;
    let log = plugin.log()?;
    ensure!(log.contains("without consulting the plugin"), "the agent's log:\n{log}");
    Ok(())
}
