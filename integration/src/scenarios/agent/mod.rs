//! `cgward agent` under its systemd unit, and the monitoring files of `deploy/`.

pub mod changes;

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::process::Command;

use crate::cache::output_of;
use crate::cluster::deploy_dir;
use crate::cluster::prometheus::PROMTOOL;
use crate::plugin::set_up_agent;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("agent/broken-config", broken_config).long_on(&["v2"]),
    Scenario::single("agent/repair", repair).on(&["v2"]).long_on(&["v1"]),
    Scenario::single("agent/shims-and-label", shims_and_label).long_on(&["v2"]),
    Scenario::single("agent/back-off", back_off).long_on(&["v2"]),
    Scenario::single("agent/outages", outages).long_on(&["v2"]),
];

const TEXTFILE: &str = "/run/cgward.prom";
const LAST_SCAN: &str = "cgward_last_scan_timestamp_seconds";

struct Metrics(String);

impl Metrics {
    fn get(&self, series: &str) -> Option<u64> {
        self.0.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    fn ensure(&self, series: &str, value: u64) -> Result<()> {
        ensure!(self.get(series) == Some(value), "{series} is not {value} in:\n{}", self.0);
        Ok(())
    }

    fn ensure_promtool_accepts(&self) -> Result<()> {
        let mut input: File = tempfile::tempfile()?;
        writeln!(input, "{}", self.0)?;
        input.rewind()?;
        let output = promtool()?.args(["check", "metrics"]).stdin(input).output()?;
        ensure!(output.status.success(), "promtool: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }
}

fn promtool() -> Result<Command> {
    let mut command = Command::new(PROMTOOL.build()?.join("promtool"));
    command.current_dir(deploy_dir().join("prometheus"));
    Ok(command)
}

/// Starts the agent anew, and returns its first metrics.
fn start(t: &Trial, options: &str) -> Result<Metrics> {
    set_up_agent(t, &format!("--textfile {TEXTFILE} {options}"))?;
    t.sh(format!("systemctl stop cgward-agent; rm -f {TEXTFILE}; systemctl start cgward-agent"))?;
    wait_for(t, "the first scan", |metrics| metrics.get(LAST_SCAN).is_some())
}

fn wait_for(t: &Trial, what: &str, holds: impl Fn(&Metrics) -> bool) -> Result<Metrics> {
    let mut metrics = Metrics(String::new());
    let waited = wait_until(what, || {
        metrics.0 = t.read_optional(TEXTFILE)?.unwrap_or_default();
        Ok(holds(&metrics))
    });
    waited.with_context(|| format!("{}\n{}", metrics.0, log(t).unwrap_or_default()))?;
    Ok(metrics)
}

fn log(t: &Trial) -> Result<String> {
    t.sh("journalctl --unit cgward-agent --output cat --lines 30")
}

fn repairs(result: &str) -> String {
    format!("cgward_repairs_total{{result=\"{result}\"}}")
}

fn repair(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let app = pod.container().memory(64 * MIB).run()?;
    let cgroup = app.cgroup()?;
    let (file, property) = if t.node.cgroup_v2 {
        ("memory.max", "MemoryMax")
    } else {
        ("memory.limit_in_bytes", "MemoryLimit")
    };
    let drifted = format!("cgward_drifted_containers{{resource=\"{file}\"}}");
    cgroup.write(file, &(60 * MIB).to_string())?;

    let observed = start(t, "--interval 3600 --listen 127.0.0.1:9643")?;
    observed.ensure(&drifted, 1)?;
    observed.ensure(r#"cgward_findings{id="limit-lost",status="fail"}"#, 1)?;
    ensure!(
        !observed.0.contains("status=\"unknown\""),
        "under its unit, the agent logs:\n{}",
        log(t)?
    );
    let served =
        t.sh("busybox wget -qO- http://127.0.0.1:9643/healthz http://127.0.0.1:9643/metrics")?;
    ensure_eq("what is served", served, format!("ok\n{}", observed.0))?;
    ensure_eq("the limit without --repair", cgroup.memory()?, 60 * MIB)?;

    let plugin = fs::read(deploy_dir().join("node-problem-detector/cgward-plugin.sh"))?;
    t.write_program("/usr/local/bin/cgward-plugin.sh", plugin)?;
    let problem = t.try_sh("cgward-plugin.sh drift")?;
    ensure!(
        problem.code == 1 && problem.stdout.contains(&format!("first: {file} ")),
        "the plugin: {problem:?}"
    );

    start(t, "--interval 3600 --repair")?.ensure(&drifted, 0)?;
    ensure_eq("the repaired limit", cgroup.memory()?, 64 * MIB)?;

    // The next scan is an hour away, so only an event can bring this repair about.
    t.sh(format!(
        "systemctl set-property --runtime {} {property}=56M; systemctl daemon-reload",
        app.scope()
    ))?;
    let mended = wait_for(t, "the reload brings a repair", |metrics| {
        metrics.get(&repairs("done")) == Some(2)
    })?;
    mended.ensure(&drifted, 0)?;
    t.sh("systemctl stop cgward-agent")?;
    pod.shake()?;
    ensure_eq("the limit after the shake", cgroup.memory()?, 64 * MIB)?;

    observed.ensure_promtool_accepts()?;
    mended.ensure_promtool_accepts()?;
    output_of(promtool()?.args(["check", "rules", "alerts.yaml"]))?;
    output_of(promtool()?.args(["test", "rules", "alerts.test.yaml"])).map(drop)
}

fn shims_and_label(t: &Trial) -> Result<()> {
    let pod = t.pod().drivers(Driver::Systemd, Driver::Cgroupfs).run()?;
    t.sh("mkdir /run/features")?;
    let once = |handler: &str| {
        let scan = t.try_sh(format!(
            "cgward agent --once --features-dir /run/features --handler {handler}"
        ))?;
        anyhow::Ok((Metrics(scan.stdout), t.read_optional("/run/features/cgward")?))
    };
    let (metrics, label) = once(&pod.handler)?;
    metrics.ensure(r#"cgward_rule_actions_total{rule="driver",action="repaired"}"#, 1)?;
    metrics.ensure("cgward_handler_working", 1)?;
    metrics.ensure_promtool_accepts()?;
    let label = label.context("no label")?;
    ensure!(label.ends_with("/cgward=true") && !label.contains("expiry"), "the file is {label}");

    // The running shim keeps its program, and so its version.
    t.sh("cp /usr/local/bin/containerd-shim-cgward-v2 /lab/shim")?;
    t.write_program("/usr/local/bin/containerd-shim-cgward-v2", "")?;
    let (metrics, kept) = once(&pod.handler)?;
    metrics.ensure(&format!("cgward_shims{{version=\"{}\"}}", env!("CARGO_PKG_VERSION")), 1)?;
    metrics.ensure("cgward_handler_working", 0)?;
    ensure_eq("the label while a pod has selected it", kept, Some(label))?;
    t.sh("mv /lab/shim /usr/local/bin/containerd-shim-cgward-v2")?;
    let handler = pod.handler.clone();
    pod.remove()?;
    t.write_program("/usr/local/bin/containerd-shim-cgward-v2", "")?;
    ensure_eq("the label with an empty shim and no pod", once(&handler)?.1, None)
}

/// After a mistake in the file, every command says what is in force, and follows its `ignore`.
fn broken_config(t: &Trial) -> Result<()> {
    let good = "ignore = ['limit-lost', 'restart-pending']\n";
    t.configure(good)?;
    let ours = t.pod().run()?;
    ours.container().run()?;
    let stock = t.pod().shim(Shim::Stock).run()?;
    stock.container().memory(64 * MIB).run()?.cgroup()?.write("memory.max", "max")?;
    t.sh("touch /etc/containerd/config.toml")?;
    t.configure(&format!("{good}ignroe = []\n"))?;

    let (doctor, drift) = (t.cgward("doctor")?, t.cgward("drift")?);
    let found = |id: &str| {
        let mut all = doctor.findings().iter().chain(drift.findings());
        all.find(|finding| finding["id"] == id).with_context(|| format!("no finding {id}"))
    };
    let said = found("cgward-config")?["message"].as_str().context("a message")?;
    let words = ["ignroe", "the last good configuration", "the shim enforces"];
    ensure!(words.iter().all(|words| said.contains(words)), "doctor says: {said}");
    for id in ["limit-lost", "restart-pending"] {
        ensure_eq(id, &found(id)?["status"], &json!("skip"))?;
    }
    let metrics = start(t, "--interval 3600")?;
    metrics.ensure(r#"cgward_findings{id="cgward-config",status="fail"}"#, 1)?;
    wait_until("the agent has logged it", || {
        Ok(t.sh("journalctl --unit cgward-agent --output cat")?.contains(said))
    })
}

fn back_off(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let apps =
        in_parallel(2, 0..2, |_| pod.container().memory(64 * MIB).cpu(50_000, 100_000).run())?;
    let cgroups = apps.iter().map(Container::cgroup).collect::<Result<Vec<_>>>()?;
    cgroups.iter().try_for_each(|cgroup| cgroup.write("memory.max", "max"))?;
    let limited = start(t, "--interval 3600 --repair --max-repairs 1")?;
    limited.ensure(&repairs("done"), 1)?;
    limited.ensure(&repairs("deferred"), 1)?;
    limited.ensure(r#"cgward_drifted_containers{resource="memory.max"}"#, 1)?;

    start(t, "--interval 1 --repair")?;
    let rival = &cgroups[0];
    for _ in 0..3 {
        rival.write("cpu.max", "90000 100000")?;
        wait_until("the quota is repaired", || Ok(rival.cpu()? == (50_000, 100_000)))?;
        if t.read(TEXTFILE)?.contains("repair-abandoned") {
            bail!("it gave up too soon:\n{}", log(t)?);
        }
    }
    rival.write("cpu.max", "90000 100000")?;
    let abandoned = r#"cgward_findings{id="repair-abandoned",status="warn"}"#;
    wait_for(t, "the agent gives up", |metrics| metrics.get(abandoned) == Some(1))?;
    cgroups[1].write("cpu.max", "90000 100000")?;
    wait_until("the other container is repaired", || Ok(cgroups[1].cpu()? == (50_000, 100_000)))?;
    ensure_eq("the contested quota", rival.cpu()?, (90_000, 100_000))?;

    // The bundle still has the old quota; containerd has the new one.
    apps[0].update(json!({"cpu_quota": 70_000, "cpu_period": 100_000}))?;
    rival.write("cpu.max", "90000 100000")?;
    wait_until("the resized quota is repaired", || Ok(rival.cpu()? == (70_000, 100_000)))
}

fn outages(t: &Trial) -> Result<()> {
    start(t, "--interval 3600")?;
    let is_unknown =
        |metrics: &Metrics| metrics.0.contains(r#"{id="drift-unknown",status="unknown"} 1"#);
    let good = Metrics(t.read(TEXTFILE)?).get(LAST_SCAN);
    t.sh("systemctl stop containerd; systemctl daemon-reexec")?;
    let blind = wait_for(t, "a scan without containerd", is_unknown)?;
    ensure_eq("the last good scan", blind.get(LAST_SCAN), good)?;

    t.sh("systemctl start containerd; systemctl restart dbus")?;
    wait_for(t, "a scan after the bus is back", |metrics| metrics.get(LAST_SCAN) > good)?;
    t.sh(format!("rm {TEXTFILE}; systemctl daemon-reload"))?;
    wait_for(t, "the next reload is heard", |metrics| metrics.get(LAST_SCAN).is_some())?;
    ensure_eq(
        "restarts",
        t.sh("systemctl show --value --property NRestarts cgward-agent")?.as_str(),
        "0",
    )
}
