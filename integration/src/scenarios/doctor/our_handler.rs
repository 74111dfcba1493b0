//! `doctor`'s findings on cgward's handlers agree with what containerd 1.6.20 does with them.

use super::{CONTAINERD_CONFIG, expect, having, restart_containerd};
use crate::prelude::*;
use crate::trial::Report;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("doctor/ignored-path", ignored_path).long_on(&["v2-252", "v2"]),
    Scenario::single("doctor/config-path", config_path).long_on(&["v2-252"]),
];

fn ignored_path(t: &Trial) -> Result<()> {
    let table = r#"[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.by-path]
        runtime_type = "io.containerd.runc.v2"
        runtime_path = "/usr/local/bin/containerd-shim-cgward-v2"
        options = { SystemdCgroup = true }"#;
    t.sh(format!("echo {} >>{CONTAINERD_CONFIG}", quote(table)))?;
    expect(&t.cgward("doctor")?, "containerd-config", "pass", &[])?;
    restart_containerd(t)?;
    let pod = t.pod().handler("by-path").run()?;
    let shim = t.sh(format!("readlink /proc/{}/exe", pod.shim_pid()?))?;
    t.note(format!("containerd starts {shim}"));
    let report = t.cgward("doctor")?;
    let is_ignored = !shim.contains("cgward");
    for (id, status) in [("handler-served", "fail"), ("known-bad-versions", "warn")] {
        let findings = having(&report, id, status);
        let says_so = findings.iter().any(|f| f.to_string().contains("ignores runtime_path"));
        ensure_eq(&format!("whether {id} says that the path is ignored"), says_so, is_ignored)?;
    }
    Ok(())
}

fn config_path(t: &Trial) -> Result<()> {
    let name = "cgward-systemd-runc";
    let options = format!("/etc/containerd/{name}.options");
    let facts = |report: Report| {
        let handlers = report.json["node"]["handlers"].as_array()?;
        let handler = handlers.iter().find(|handler| handler["name"] == name)?;
        Some((handler["driver"].clone(), handler["evidence"].clone()))
    };
    let said = |driver| Some((json!(driver), json!(format!("{options}:1"))));
    ensure_eq("the driver", facts(t.cgward("doctor")?), said("systemd"))?;

    // The shim's refusal shows the driver that it was given, with containerd not restarted.
    t.write(&options, "\u{feff}systemd_cgroup = false\r\n")?;
    ensure_eq("the driver after an edit", facts(t.cgward("doctor")?), said("cgroupfs"))?;
    t.configure("[rules]\ndriver = 'refuse'")?;
    let refusal = t.pod().handler(name).run().err().context("the shim took another driver")?;
    ensure!(format!("{refusal:#}").contains("cgward: driver"), "{refusal:#}");

    t.write(&options, "SystemdCgroup = 'true'\n")?;
    expect(&t.cgward("doctor")?, "handler-served", "fail", &[name, "without quotes"])?;
    ensure!(t.pod().handler(name).run().is_err(), "the shim took a file that we reject");
    Ok(())
}
