//! The kubelet's driver and containerd's, with the real kubelet to show which is in force.

use super::{CONTAINERD_CONFIG, KUBELET_CONFIG, expect, having, restart_containerd};
use crate::nodes::kubelet::WAIT_FOR_POD;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("doctor/odd-handler", odd_handler).long_on(&["kubelet"]),
    Scenario::single("doctor/busy-handler", busy_handler).long_on(&["kubelet"]),
    Scenario::single("doctor/cgroupfs-pods", cgroupfs_pods).long_on(&["kubelet"]),
    Scenario::single("doctor/edited-kubelet", edited_kubelet).long_on(&["kubelet"]),
    Scenario::single("doctor/runtime-answer", runtime_answer).long_on(&["kubelet"]),
];

/// Each handler's `SystemdCgroup` line ends with its name.
fn set_driver(t: &Trial, handler: &str, is_systemd: bool) -> Result<()> {
    t.sh(format!("sed -i '/# {handler}$/s/= [a-z]*/= {is_systemd}/' {CONTAINERD_CONFIG}")).map(drop)
}

fn remove_pods(t: &Trial) -> Result<()> {
    t.sh("systemctl stop kubelet; rm /run/static-pod/started")?;
    t.cri.crictl(&["rmp", "--force", "--all"]).map(drop)
}

fn start_pod(t: &Trial) -> Result<String> {
    t.sh("systemctl start kubelet")?;
    t.sh(WAIT_FOR_POD)?;
    t.sh("cat /proc/$(pgrep -of '^sh -c trap exit')/cgroup")
}

fn configs(t: &Trial) -> Result<Vec<Option<String>>> {
    t.read_all(&[CONTAINERD_CONFIG, KUBELET_CONFIG])
}

fn odd_handler(t: &Trial) -> Result<()> {
    let healthy = configs(t)?;
    set_driver(t, "second", false)?;
    let report = t.cgward("doctor")?;
    expect(&report, "driver-agreement", "warn", &["after the next restart", "second"])?;
    expect(&report, "restart-pending", "warn", &[CONTAINERD_CONFIG])?;
    restart_containerd(t)?;
    let details = ["second", CONTAINERD_CONFIG, KUBELET_CONFIG, "cgward fix"];
    expect(&t.cgward("doctor")?, "driver-agreement", "warn", &details)?;

    let report = t.cgward("fix driver-agreement")?;
    expect(&report, "driver-agreement", "warn", &["systemctl restart containerd.service"])?;
    ensure_eq("the mended files", configs(t)?, healthy)
}

fn busy_handler(t: &Trial) -> Result<()> {
    let healthy = configs(t)?;
    // A kubelet kills the pods that are not its own.
    t.sh("systemctl stop kubelet")?;
    set_driver(t, "second", false)?;
    restart_containerd(t)?;
    let odd = configs(t)?;
    let pod = t.pod().handler("second").run()?;
    expect(&t.cgward("fix driver-agreement")?, "driver-agreement", "fail", &["drain"])?;
    ensure_eq("the files, with a pod on the handler", &configs(t)?, &odd)?;
    pod.remove()?;

    let report = t.cgward("fix driver-agreement --restart")?;
    expect(&report, "driver-agreement", "pass", &["restarted containerd.service"])?;
    ensure_eq("the mended files", &configs(t)?, &healthy)?;
    t.wait_for_containerd()?;
    let pod = t.pod().handler("second").run()?;
    let app = pod.container().run()?;
    ensure!(app.cgroup()?.path.starts_with(&pod.parent), "the container is outside its pod");
    expect(&t.cgward("doctor")?, "driver-agreement", "pass", &["3 handlers"])?;

    expect(&t.cgward("fix --undo")?, "driver-agreement", "fail", &["under running pods"])?;
    ensure_eq("the files after a refused undo", configs(t)?, healthy)
}

fn cgroupfs_pods(t: &Trial) -> Result<()> {
    remove_pods(t)?;
    t.sh(format!("sed -i 's/= true/= false/' {CONTAINERD_CONFIG}"))?;
    restart_containerd(t)?;
    let cgroup = start_pod(t)?;
    ensure!(cgroup.contains("/system.slice/"), "the mismatch left the pod in {cgroup}");
    let report = t.cgward("doctor")?;
    let counts = ["fail", "warn"].map(|status| having(&report, "driver-agreement", status).len());
    ensure_eq(
        "failures, for the default handler, and warnings, for the idle ones",
        counts,
        [1, 2],
    )?;

    remove_pods(t)?;
    t.sh(format!("sed -i '/^cgroupDriver/d; /^shutdownGrace/d' {KUBELET_CONFIG}"))?;
    let cgroup = start_pod(t)?;
    ensure!(cgroup.starts_with("0::/kubepods/"), "the pod is in {cgroup}");
    let before = (configs(t)?, t.sh("pidof kubelet containerd")?);
    for command in ["doctor", "fix --all --restart", "fix driver-init-system --sysroot /"] {
        expect(&t.cgward(command)?, "driver-init-system", "warn", &["has pods", "drain"])?;
    }
    ensure_eq("the files and daemons", (configs(t)?, t.sh("pidof kubelet containerd")?), before)?;

    remove_pods(t)?;
    expect(
        &t.cgward("fix driver-init-system --restart")?,
        "driver-init-system",
        "pass",
        &["systemd"],
    )?;
    let cgroup = start_pod(t)?;
    ensure!(cgroup.starts_with("0::/kubepods.slice/"), "the pod is in {cgroup}");
    ensure_eq("complaints", super::complaints(&t.cgward("doctor")?), vec![])
}

/// The running kubelet keeps its driver, whatever its file has come to say.
fn edited_kubelet(t: &Trial) -> Result<()> {
    t.sh(format!("sed -i s/systemd/cgroupfs/ {KUBELET_CONFIG}"))?;
    let report = t.cgward("doctor")?;
    ensure_eq("its driver", &report.json["node"]["kubelet"]["driver"], &json!("systemd"))?;
    expect(&report, "driver-agreement", "fail", &["1 running pod", "back to systemd"])?;
    let before = (configs(t)?, t.sh("pidof kubelet containerd")?);
    ensure_eq("the exit code of fix", t.cgward("fix --all --restart")?.code, 1)?;
    ensure_eq("the files and daemons", (configs(t)?, t.sh("pidof kubelet containerd")?), before)
}

fn runtime_answer(t: &Trial) -> Result<()> {
    remove_pods(t)?;
    t.sh("lab-use-containerd-2; echo KUBELET_EXTRA_ARGS=--cgroup-driver=cgroupfs >/etc/default/kubelet")?;
    restart_containerd(t)?;
    let cgroup = start_pod(t)?;
    ensure!(cgroup.starts_with("0::/kubepods.slice/"), "the flag beat containerd: {cgroup}");
    let report = t.cgward("doctor")?;
    ensure_eq(
        "the kubelet's driver",
        &report.json["node"]["kubelet"]["driver"],
        &json!("systemd"),
    )?;
    expect(
        &report,
        "driver-agreement",
        "warn",
        &["/etc/default/kubelet:1", "containerd's answer"],
    )?;

    set_driver(t, "runc", false)?;
    restart_containerd(t)?;
    let report = t.cgward("doctor")?;
    let facts = &report.json["node"];
    let drivers = (&facts["kubelet"]["driver"], &facts["containerd"]["tells_kubelet"]);
    ensure_eq(
        "the kubelet's driver and the new answer",
        drivers,
        (&json!("systemd"), &json!("cgroupfs")),
    )?;
    let before = configs(t)?;
    ensure_eq("the exit code of fix", t.cgward("fix driver-agreement --restart")?.code, 1)?;
    ensure_eq("the files", configs(t)?, before)
}
