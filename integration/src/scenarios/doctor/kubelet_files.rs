//! cgward reads the kubelet's configuration file as the kubelet does.

use super::{KUBELET_CONFIG, having};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("doctor/kubelet-spellings", kubelet_spellings).long_on(&["kubelet"]),
    Scenario::single("doctor/kubelet-grace", kubelet_grace).long_on(&["kubelet"]),
];

fn band(seconds: &str) -> String {
    format!(r#""shutdownGracePeriodByPodPriority": [{{"shutdownGracePeriodSeconds": {seconds}}}]"#)
}

fn kubelet_grace(t: &Trial) -> Result<()> {
    t.sh("systemctl stop kubelet")?;
    for settings in [
        "shutdownGracePeriod: 9s\nshutdownGracePeriodCriticalPods: 9s",
        "shutdownGracePeriod: 9s\nshutdownGracePeriodCriticalPods: 10s",
        "shutdownGracePeriodCriticalPods: 10s",
        "shutdownGracePeriod: 500ms",
        &format!("shutdownGracePeriod: 9s\n{}", band("40")),
        &format!("shutdownGracePeriod: 0s\n{}", band("40")),
        "shutdownGracePeriod: 9s\nfeatureGates:\n  GracefulNodeShutdown: false\n  \
         GracefulNodeShutdownBasedOnPodPriority: false",
    ] {
        let head = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration";
        t.write(KUBELET_CONFIG, format!("{head}\n{settings}\n"))?;
        let said = refusal(t)?;
        let ours = !having(&t.cgward("doctor --sysroot /")?, "kubelet-config", "fail").is_empty();
        let what = format!("whether we refuse {settings:?}, of which the kubelet says {said}");
        ensure_eq(&what, ours, said.contains("shutdownGracePeriod"))?;
    }
    Ok(())
}

/// With a flag that it refuses, the kubelet lists all that is wrong, and does not start.
fn refusal(t: &Trial) -> Result<String> {
    Ok(t.try_sh(format!("kubelet --config {KUBELET_CONFIG} --event-qps=-1"))?.stderr)
}

/// The kubelet validates after loading. Given a period that it refuses, it says what it has read.
fn kubelet_spellings(t: &Trial) -> Result<()> {
    let yaml = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\ncpuCFSQuotaPeriod: 7s\n";
    let json = "{\n\t\"apiVersion\": \"kubelet.config.k8s.io/v1beta1\",\n\t\"kind\": \"KubeletConfiguration\",\n\t\"cpuCFSQuotaPeriod\": \"7s\"\n}\n";
    let utf16 = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spellings = [
        yaml.to_owned(),
        format!("\u{feff}# note\n---\n{yaml}").replace('\n', "\r\n"),
        yaml.replace("7s", "'7s' # note"),
        yaml.replace("7s", "7"),
        yaml.replace("7s", "7 s"),
        yaml.replace("cpuCFSQuotaPeriod", "CpuCFSQuotaPeriod"),
        yaml.replace("7s", "8s\ncpuCFSQuotaPeriod: 7s"),
        yaml.replace("kind", "#kind"),
        yaml.replace("kind", "\tkind"),
        format!("{yaml}---\ncpuCFSQuotaPeriod: 8s\n"),
        String::new(),
        json.to_owned(),
        format!("\u{feff}{json}").replace('\n', "\r\n"),
        json.replace("7s\"", "7s\","),
        json.replace("7s\"", "7s\" // note"),
        format!("{{{}}}", yaml.trim().replace('\n', ", ")),
        format!("{yaml}{}", band("40.0")),
        format!("{yaml}{}", band("null")),
        json.replace("7s\"", &format!("7s\", {}", band("40.0"))),
    ];
    t.sh("systemctl stop kubelet")?;
    let mut differences = Vec::new();
    for bytes in spellings.map(String::into_bytes).into_iter().chain([utf16]) {
        t.write(KUBELET_CONFIG, &bytes)?;
        let said = refusal(t)?;
        let theirs = (said.contains("failed to load kubelet config"), said.contains("{7s}"));
        let report = t.cgward("doctor --sysroot /")?;
        let is_refused = !having(&report, "kubelet-config", "fail").is_empty();
        let periods = having(&report, "cpu-period", "fail");
        let ours =
            (is_refused, periods.iter().any(|finding| finding.to_string().contains("is 7s")));
        if ours != theirs {
            let text = String::from_utf8_lossy(&bytes).into_owned();
            differences
                .push(format!("{text:?}: we (refuse, read 7s) = {ours:?}; the kubelet: {said}"));
        }
    }
    ensure!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}
