//! Something that the shim depends on fails: runc hangs or crashes, the system bus is down, or a
//! failed unit has the container's name.

use std::time::Duration;

use containerd_shim_protos::api::*;
use containerd_shim_protos::protobuf::Message;

use super::{FAULTY_RUNTIME, SLEEP, WRAPPER, ensure_fails, wait_for_file};
use crate::prelude::*;
use crate::task::{Bundle, Tasks, any, exec_request};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::fault("outages/runc-hangs", runc_hangs).long_on(&["v2"]),
    Scenario::fault("outages/runc-crashes", runc_crashes).on(&["v2"]).long_on(&["v1"]),
    Scenario::regression("outages/bus", bus).long_on(&["v2", "v1"]),
    Scenario::fault("outages/failed-scope", failed_scope)
        .on(&["v1"])
        .long_on(&["v2"])
        .no_fault_on(&["v2"]),
];

/// Long enough for a call to reach the runtime on a busy guest.
const DEADLINE: Duration = Duration::from_secs(8);

fn runc_hangs(t: &Trial) -> Result<()> {
    t.set_wrapper(FAULTY_RUNTIME)?;
    let (healthy, stuck) = (Bundle::new(t, "healthy", SLEEP)?, Bundle::new(t, "stuck", SLEEP)?);
    let tasks = Tasks::launch(t, t.shim, &healthy)?;
    tasks.run(&healthy.request())?;
    let id = || stuck.id.clone();

    let create = stuck.request_with_runtime(WRAPPER)?;
    hang(t, &tasks, "Create", &create).is_the_fault_if("other calls waited")?;
    t.ensure_nothing_left_of(&stuck.id)?;
    ensure_fails(tasks.state(&stuck.id, ""), "")?;
    tasks.create(&create)?;

    hang(t, &tasks, "Start", &StartRequest { id: id(), ..Default::default() })?;
    tasks.start(&stuck.id, "")?;

    let resources = Some(any("resources", r#"{"pids":{"limit":9}}"#)).into();
    let update = UpdateTaskRequest { id: id(), resources, ..Default::default() };
    hang(t, &tasks, "Update", &update)?;
    tasks.call::<Empty>("Update", &update)?;

    hang(t, &tasks, "Kill", &KillRequest { id: id(), signal: 9, ..Default::default() })?;
    tasks.kill(&stuck.id, "", 9, false)?;
    tasks.wait(&stuck.id, "")?;

    hang(t, &tasks, "Delete", &DeleteRequest { id: id(), ..Default::default() })?;
    ensure_eq("the exit code", tasks.delete(&stuck.id, "")?, 137)?;
    t.ensure_nothing_left_of(&stuck.id)
}

/// Makes a call that hangs in the runtime. Others must be answered meanwhile, and the runtime
/// must be gone after the deadline.
fn hang(t: &Trial, tasks: &Tasks, method: &str, request: &impl Message) -> Result<()> {
    let verb = method.to_lowercase();
    t.sh(format!("touch /tmp/hang-{verb}"))?;
    std::thread::scope(|scope| {
        let call = scope.spawn(|| tasks.call_within::<Empty>(DEADLINE, method, request));
        wait_for_file(t, &format!("/tmp/hung-{verb}"), "")?;
        tasks.stats("healthy")?;
        tasks.state(if method == "Create" { "healthy" } else { "stuck" }, "")?;
        ensure!(!call.is_finished(), "other calls waited for a hanging {verb}");
        ensure!(call.join().is_ok_and(|answer| answer.is_err()), "a hanging {verb} succeeded");
        Ok(())
    })?;
    wait_until(&format!("the hanging {verb} is killed"), || {
        Ok(t.try_sh("pgrep -x runc-wrapper")?.code == 1)
    })?;
    t.sh(format!("rm /tmp/hang-{verb}")).map(drop)
}

fn runc_crashes(t: &Trial) -> Result<()> {
    t.set_wrapper(FAULTY_RUNTIME)?;
    let bundle = Bundle::new(t, "crashing", SLEEP)?;
    let (id, create) = (&bundle.id, bundle.request_with_runtime(WRAPPER)?);
    let tasks = Tasks::launch(t, t.shim, &bundle)?;
    let fault = |name: &str| t.sh(format!("rm -f /tmp/*crash-*; touch /tmp/{name}"));

    fault("late-crash-create")?;
    ensure_fails(tasks.create(&create), "create failed")?;
    ensure_eq(
        "what a crashed create left",
        t.try_sh("ls /run/containerd/runc/direct")?.stdout,
        "".into(),
    )
    .is_the_fault()?;
    t.ensure_nothing_left_of(id)?;
    fault("crash-start")?;
    tasks.create(&create)?;
    ensure_fails(tasks.start(id, ""), "start failed")?;
    ensure_eq("its status", tasks.status(id, "")?, Status::CREATED)?;
    fault("late-crash-start")?;
    tasks.start(id, "")?;
    ensure_eq("its status", tasks.status(id, "")?, Status::RUNNING)?;

    fault("late-crash-exec")?;
    tasks.add_exec(&exec_request(id, "probe", SLEEP))?;
    ensure_fails(tasks.start(id, "probe"), "exec failed")?;
    wait_until("the failed exec's process is gone", || Ok(tasks.pids(id)?.len() == 1))?;
    fault("late-crash-delete")?;
    ensure_fails(tasks.destroy(id), "delete failed")?;
    fault("none")?;
    ensure_eq("the exit code", tasks.delete(id, "")?, 137)?;
    t.ensure_nothing_left_of(id)
}

fn bus(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let app = pod.container().memory(64 * MIB).run()?;
    let pid = app.pid()?;
    let in_service = |limit: i64| {
        app.update(json!({"memory_limit_in_bytes": limit, "memory_swap_limit_in_bytes": limit}))?;
        ensure_eq("the updated limit", app.cgroup()?.memory()?, limit)?;
        let added = pod.container().memory(limit).run()?;
        ensure_eq("a new container's limit", added.cgroup()?.memory()?, limit)?;
        added.remove()
    };
    t.sh("systemctl restart dbus.service")?;
    in_service(60 * MIB).context("after a restart of the bus")?;
    t.sh("systemctl stop dbus.socket dbus.service")?;
    in_service(56 * MIB).context("without a bus")?;

    t.sh("systemctl start dbus.socket dbus.service; systemctl kill --signal STOP dbus.service")?;
    // runc waits for the bus too, so this may fail; what matters is that it ends.
    let frozen = t.cri.crictl(&["--timeout", "20s", "update", "--cpu-share", "512", &app.id]);
    let outcome = frozen.map_or_else(|error| error.to_string(), |_| "it succeeded".into());
    t.note(format!("an update with a frozen bus: {outcome}"));
    wait_until("runc is killed", || Ok(t.try_sh("pgrep -x runc")?.code == 1))?;
    t.cri.crictl(&["stats", "--id", &app.id])?;
    t.sh("systemctl kill --signal CONT dbus.service")?;
    in_service(52 * MIB).context("after the bus was frozen")?;
    ensure_eq("the container's pid", app.pid()?, pid)
}

fn failed_scope(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let app = pod.container().memory(64 * MIB).create()?;
    let scope = app.scope();
    t.try_sh(format!("systemd-run --scope --unit {scope} --property RuntimeMaxSec=1 sleep 100"))?;
    wait_until("the scope has failed", || Ok(app.unit_property("ActiveState")? == "failed"))?;
    app.start()?;
    let cgroup = app.cgroup()?;
    ensure_eq("its cgroup", &cgroup.path, &format!("{}/{scope}", pod.parent))?;
    ensure_eq("its unit", app.unit_property("ActiveState")?.as_str(), "active").is_the_fault()?;
    ensure_eq("its limit", cgroup.memory()?, 64 * MIB)
}
