//! Controllers, leftovers and missing programs.

use super::{KUBELET_CONFIG, complaints, expect, having, restart_containerd};
use crate::prelude::*;
use crate::trial::Report;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("doctor/healthy", healthy).on(&["containerd-2"]).long_on(&[
        "v2",
        "v1",
        "v2-252",
        "containerd-2.0",
        "containerd-2.4",
        "v2-247",
        "forky",
    ]),
    Scenario::single("doctor/vanishing-cpuset", vanishing_cpuset).long_on(&["v2", "v2-252"]),
    Scenario::single("doctor/withheld", withheld).long_on(&["v2"]),
    Scenario::single("doctor/outer-namespace", outer_namespace).long_on(&["nested"]),
    Scenario::single("doctor/no-systemd", no_systemd).long_on(&["no-systemd"]),
    Scenario::single("doctor/leftovers", leftovers).long_on(&["v2", "containerd-2"]),
];

fn healthy(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let report = t.cgward("doctor")?;
    // Debian 12's runc is one of those that lose GPUs.
    let is_runc_old = t.sh("runc --version")?.contains("version 1.1.5");
    let expected = if is_runc_old { vec!["known-bad-versions"] } else { vec![] };
    ensure_eq("the complaints", complaints(&report), expected)?;
    ensure_eq("the trees", &report.json["node"]["trees"], &json!({"/kubepods.slice": 1}))?;
    expect(&report, "containerd-api", "pass", &["1 pod"])?;
    expect(&report, "handler-served", "pass", &[])?;

    let output =
        t.try_sh("setpriv --reuid 65534 --regid 65534 --clear-groups cgward doctor -o json")?;
    let unprivileged = Report { code: output.code, json: serde_json::from_str(&output.stdout)? };
    ensure_eq("the exit code without root", unprivileged.code, 2)?;
    expect(&unprivileged, "containerd-api", "unknown", &["run as root"])?;
    expect(&unprivileged, "controllers-available", "pass", &[])?;
    let version = |report: &Report| report.json["node"]["containerd"]["version"].clone();
    ensure_eq("containerd's version without root", version(&unprivileged), version(&report))?;
    pod.remove()
}

fn has_cpuset(t: &Trial) -> Result<bool> {
    Ok(t.read("/sys/fs/cgroup/cgroup.subtree_control")?.contains("cpuset"))
}

/// What the kubelet does when it starts: it enables cpuset by hand, then sets a property.
fn start_like_a_kubelet(t: &Trial, between: impl FnOnce() -> Result<()>) -> Result<()> {
    t.sh("systemctl start kubepods.slice; echo +cpuset >/sys/fs/cgroup/cgroup.subtree_control")?;
    between()?;
    t.sh("busctl call org.freedesktop.systemd1 /org/freedesktop/systemd1 \
          org.freedesktop.systemd1.Manager SetUnitProperties 'sba(sv)' kubepods.slice true \
          2 CPUWeight t 79 IOWeight t 79
          systemctl is-active kubepods.slice")
        .map(drop)
}

fn vanishing_cpuset(t: &Trial) -> Result<()> {
    t.write("/etc/systemd/system/containerd.service.d/no.conf", "[Service]\nDelegate=no\n")?;
    t.sh("systemctl daemon-reload")?;
    restart_containerd(t)?;
    start_like_a_kubelet(t, || {
        expect(&t.cgward("doctor")?, "controllers-pinned", "fail", &["cpuset"])?;
        ensure!(has_cpuset(t)?, "cpuset went before the property was set");
        Ok(())
    })?;
    ensure!(!has_cpuset(t)?, "cpuset did not vanish");

    let stays = || {
        t.sh("systemctl stop kubepods.slice; systemctl revert kubepods.slice")?;
        start_like_a_kubelet(t, || Ok(()))?;
        t.shake(&["kubepods.slice"])?;
        ensure!(has_cpuset(t)?, "cpuset vanished");
        expect(
            &t.cgward("doctor")?,
            "controllers-pinned",
            "pass",
            &["cpuset by cgward-controllers"],
        )
    };
    t.sh("echo +cpuset >/sys/fs/cgroup/cgroup.subtree_control")?;
    expect(&t.cgward("fix controllers-pinned")?, "controllers-pinned", "pass", &["is active"])?;
    stays()?;
    if t.scale(false, true) {
        t.reboot()?;
        ensure!(has_cpuset(t)?, "cpuset is not enabled after a reboot");
        stays()?;
    }
    Ok(())
}

fn withheld(t: &Trial) -> Result<()> {
    let veto = "/etc/systemd/system/-.slice.d/site.conf";
    t.write(veto, "[Slice]\nDisableControllers=io cpu \"cpuset\"\n")?;
    t.sh("systemctl daemon-reload; systemd-run --quiet --unit=audio chrt 1 sleep 1000")?;
    let enabled = || -> Result<_> {
        let list = t.read("/sys/fs/cgroup/cgroup.subtree_control")?;
        Ok(["cpu", "io"].map(|wanted| list.split(' ').any(|name| name == wanted)))
    };
    wait_until("systemd withholds both", || Ok(enabled()? == [false, false]))?;
    ensure!(has_cpuset(t)?, "systemd took a quoted name for a controller");
    t.sh("rm -f /boot/config-*")?;
    let report = t.cgward("doctor")?;
    expect(&report, "controllers-available", "fail", &["cpu is withheld", veto])?;
    expect(&report, "realtime-threads", "warn", &["sleep", "audio.service"])?;

    expect(
        &t.cgward("fix controllers-available")?,
        "controllers-available",
        "pass",
        &["reloaded"],
    )?;
    wait_until("systemd withholds only io", || Ok(enabled()? == [true, false]))?;
    ensure_eq("the complaints", complaints(&t.cgward("doctor")?), vec![])
}

fn outer_namespace(t: &Trial) -> Result<()> {
    let report = t.cgward("doctor")?;
    expect(&report, "controllers-available", "fail", &["cpuset", "cgroup namespace"])?;
    ensure_eq("the complaints", complaints(&report), vec!["controllers-available"])?;
    let report = t.cgward("fix controllers-available")?;
    ensure_eq("the changes of fix", &report.json["changes"], &json!([]))?;
    expect(&report, "controllers-available", "fail", &["outer host"])
}

fn no_systemd(t: &Trial) -> Result<()> {
    let report = t.cgward("doctor")?;
    ensure_eq("the complaints and the exit code", (complaints(&report), report.code), (vec![], 0))?;
    let head = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration";
    t.write(KUBELET_CONFIG, format!("{head}\ncgroupDriver: systemd\n"))?;
    let place = format!("{KUBELET_CONFIG}:3");
    expect(&t.cgward("doctor")?, "driver-init-system", "fail", &[&place, "systemd does not run"])
}

fn leftovers(t: &Trial) -> Result<()> {
    let (pod, stock) = (t.pod().run()?, t.pod().shim(Shim::Stock).run()?);
    // The shim started by hand below stands for these only if they bear the same flags.
    for pod in [&pod, &stock] {
        let line = t.read(format!("/proc/{}/cmdline", pod.shim_pid()?))?.replace('\0', " ");
        let id = format!("-id {}", pod.id);
        for flag in ["-namespace k8s.io", &id, "-address /run/containerd/containerd.sock"] {
            ensure!(line.contains(flag), "no {flag} in {line}");
        }
    }
    stock.remove()?;
    t.sh(r#"systemd-run --quiet --scope --unit=cri-containerd-lost sh -c 'sleep 1000 >/dev/null 2>&1 &'
        mkdir /run/lost; cd /run/lost; echo '{}' >config.json; : >log
        # The shim of 2.3 takes the address from here, not from the flag.
        export GRPC_ADDRESS=/run/containerd/containerd.sock
        containerd-shim-runc-v2 -namespace k8s.io -id lost -address $GRPC_ADDRESS start </dev/null
        mv /usr/local/bin/containerd-shim-cgward-v2 /usr/local/bin/moved"#)?;
    let pid = t.sh("pgrep -f '^[^ ]*containerd-shim-runc-v2 .*-id lost'")?;
    let report = t.cgward("doctor")?;
    expect(&report, "leaked-scopes", "warn", &["1 scope", "cri-containerd-lost.scope"])?;
    expect(&report, "childless-shims", "warn", &["1 shim", &pid])?;
    ensure_eq("handlers without their shim", having(&report, "handler-served", "fail").len(), 8)?;
    t.sh("mv /usr/local/bin/moved /usr/local/bin/containerd-shim-cgward-v2")?;
    pod.remove()
}
