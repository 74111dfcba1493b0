//! containerd, the shim and its binary go away under running containers.

use super::{FAULTY_RUNTIME, status_of, wait_for_file};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::fault("restarts/containerd-killed", containerd_killed)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1"])
        .no_fault_on(&["v1"]),
    Scenario::fault("restarts/during-create", during_create)
        .long_on(&["v2", "v1", "containerd-2"])
        .no_fault_on(&["v2", "containerd-2"]),
    Scenario::regression("restarts/containerd-upgraded", containerd_upgraded).long_on(&["v2"]),
    Scenario::fault("restarts/shim-killed", shim_killed).long_on(&["containerd-2", "v2", "v1"]),
    Scenario::single("restarts/binary-replaced", binary_replaced).long_on(&["v2", "containerd-2"]),
];

/// Logs a line at SIGUSR1, and exits with a last one at SIGUSR2.
const OBEDIENT: &str = "trap 'n=$((n + 1)); echo line $n' USR1; trap 'echo last words; exit 9' USR2
    echo ready; sleep 100000 & while :; do wait; done";

fn run_obedient<'p>(pod: &'p Pod) -> Result<(Container<'p>, u32)> {
    let app = pod.container().sh(OBEDIENT).run()?;
    app.wait_for_log("ready")?;
    let pid = app.pid()?;
    Ok((app, pid))
}

/// Stopping the unit keeps systemd from starting it again.
fn kill_containerd(t: &Trial) -> Result<()> {
    t.sh("kill -KILL $(pidof containerd); systemctl stop containerd").map(drop)
}

fn start_containerd(t: &Trial) -> Result<()> {
    t.sh("systemctl restart containerd")?;
    t.wait_for_containerd()
}

fn wait_until_gone(t: &Trial, pid: u32) -> Result<()> {
    wait_until(&format!("process {pid} is gone"), || {
        Ok(t.read_optional(format!("/proc/{pid}/comm"))?.is_none())
    })
}

/// Exec, logs, a new container and a stop all work in a pod that was there before.
fn ensure_in_service(pod: &Pod, app: &Container, pid: u32) -> Result<()> {
    let t = pod.trial;
    ensure_eq("the container's pid", app.pid()?, pid)?;
    ensure_eq("an exec's output", app.exec("echo alive")?.as_str(), "alive")?;
    let added = pod.container().run()?;
    ensure_eq("a new container's shim", status_of(t, added.pid()?, "PPid")?, pod.shim_pid()?)?;
    t.sh(format!("kill -USR2 {pid}"))?;
    ensure_eq("the exit code", app.wait()?.code, 9)?;
    app.wait_for_log("last words")?;
    pod.remove()
}

fn containerd_killed(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let ((stays, stays_pid), (exits, exits_pid)) = (run_obedient(&pod)?, run_obedient(&pod)?);
    kill_containerd(t)?;
    t.sh(format!("kill -USR1 {stays_pid}; kill -USR2 {exits_pid}"))?;
    wait_until_gone(t, exits_pid)?;
    start_containerd(t)?;

    ensure_eq("the code of an exit while containerd was down", exits.wait()?.code, 9)
        .is_the_fault()?;
    stays.wait_for_log("line 1")?;
    ensure_in_service(&pod, &stays, stays_pid)?;
    t.ensure_nothing_left()
}

/// One create adds to a running pod; the other is a new pod's first.
fn during_create(t: &Trial) -> Result<()> {
    t.set_wrapper(FAULTY_RUNTIME)?;
    let builder = t.pod().runtime(Runtime::Wrapper);
    let pod = builder.clone().run()?;
    let (app, pid) = run_obedient(&pod)?;
    let (member, mut newcomer) = (pod.container().create()?, builder.prepare()?);
    t.sh("touch /tmp/hang-create")?;
    std::thread::scope(|scope| {
        let first = scope.spawn(|| member.start());
        wait_for_file(t, "/tmp/hung-create", "")?;
        let hung = t.read("/tmp/hung-create")?;
        let second = scope.spawn(|| newcomer.start());
        wait_until("both creates hang", || {
            Ok(t.read("/tmp/hung-create").is_ok_and(|other| !other.is_empty() && other != hung))
        })?;
        kill_containerd(t)?;
        ensure!([first, second].into_iter().all(|call| call.join().is_ok_and(|it| it.is_err())));
        Ok(())
    })?;
    t.sh("rm /tmp/hang-create")?;
    start_containerd(t)?;

    // containerd 1.6 keeps the bundle of a task that it cannot find for as long as the shim lives.
    let bundle =
        format!("state: /run/containerd/io.containerd.runtime.v2.task/k8s.io/{}", member.id);
    t.ensure_nothing_left_but(&member.id, if t.node.name == "v1" { &bundle } else { "" })?;
    ensure_in_service(&pod, &app, pid)?;
    t.cri.crictl(&["rmp", "--all", "--force"])?;
    t.ensure_nothing_left().is_the_fault_if("containerd-shim\nsocket: ")
}

fn containerd_upgraded(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let (app, pid) = run_obedient(&pod)?;
    t.sh("lab-use-containerd-2")?;
    start_containerd(t)?;
    ensure!(t.cri.crictl(&["version"])?.contains("2.3."), "containerd is not upgraded");
    ensure_in_service(&pod, &app, pid)?;
    t.ensure_nothing_left()
}

fn shim_killed(t: &Trial) -> Result<()> {
    let pods = in_parallel(2, [(); 2], |()| t.pod().run())?;
    let (victim, bystander) = (&pods[0], &pods[1]);
    let (lost, (app, pid)) = (victim.container().run()?, run_obedient(bystander)?);
    // After a restart, containerd has only the bundles to tell it whose `delete` to run.
    start_containerd(t)?;
    t.sh(format!("kill -KILL {}", victim.shim_pid()?))?;
    ensure!(lost.wait()?.code != 0, "a lost container is reported as a success");
    victim.remove()?;
    t.ensure_nothing_left_of(&lost.id)?;
    t.ensure_nothing_left_of(&victim.id)?;
    ensure_in_service(bystander, &app, pid)?;
    t.ensure_nothing_left().is_the_fault_if("left behind:\nsocket: ")
}

fn binary_replaced(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let (app, pid) = run_obedient(&pod)?;
    t.sh("cd /usr/local/bin; cp containerd-shim-cgward-v2 new; echo >>new; mv new containerd-shim-cgward-v2")?;
    let program = t.sh(format!("readlink /proc/{}/exe", pod.shim_pid()?))?;
    ensure!(program.ends_with("(deleted)"), "the shim runs {program}");
    let later = pod.container().run()?;
    start_containerd(t)?;
    ensure!(later.is_running()?, "a container from after the upgrade was lost at a restart");
    ensure_in_service(&pod, &app, pid)?;
    t.ensure_nothing_left()
}
