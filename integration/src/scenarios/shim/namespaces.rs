//! Containers that share a PID namespace, or have a user namespace.

use super::SLEEP;
use crate::prelude::*;
use crate::task::{Bundle, EventLog, Tasks, exec_request};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::regression("namespaces/shared-pids", shared_pids).long_on(&[
        "v2",
        "v1",
        "containerd-2",
    ]),
    Scenario::fault("namespaces/init-exits-last", init_exits_last)
        .on(&["v2"])
        .long_on(&["v1"])
        .no_fault_on(&["v2"]),
    Scenario::regression("namespaces/user", user_namespace).long_on(&["containerd-2"]),
];

/// The kernel does not end the children of a process that is not its namespace's init.
fn shared_pids(t: &Trial) -> Result<()> {
    let (pod_wide, node_wide) = (0, 2);
    in_parallel(2, [(pod_wide, Runtime::Crun), (node_wide, Runtime::Runc)], |(mode, runtime)| {
        let shared = json!({"linux": {"security_context": {"namespace_options": {"pid": mode}}}});
        let pod = t.pod().runtime(runtime).with(shared).run()?;
        let neighbour = pod.container().run()?;
        let app = pod.container().sh(&format!("sleep 5555{mode} & echo pid $$; exit 3")).run()?;
        ensure_eq("the exit code", app.wait()?.code, 3)?;
        ensure!(app.logs()? != "pid 1\n", "the container has a PID namespace of its own");
        let survivors = t.try_sh(format!("pgrep -xf 'sleep 5555{mode}'"))?.stdout;
        ensure_eq("the surviving children", survivors.as_str(), "")?;
        ensure!(neighbour.is_running()?, "its neighbour was killed too");
        pod.remove()
    })?;
    t.ensure_nothing_left()
}

fn init_exits_last(t: &Trial) -> Result<()> {
    let events = EventLog::start(t)?;
    let host_pids = json!({"linux": {"namespaces": [{"type": "mount"}]}});
    in_parallel(2, [("own-pids", json!({})), ("host-pids", host_pids)], |(id, patch)| {
        let bundle = Bundle::with(t, id, SLEEP, patch)?;
        let tasks = Tasks::launch(t, t.shim, &bundle)?;
        tasks.run(&bundle.request())?;
        tasks.add_exec(&exec_request(id, "guest", SLEEP))?;
        tasks.start(id, "guest")?;
        tasks.destroy(id)?;
        let expected = [
            "create",
            "start",
            "exec-added guest",
            "exec-started guest",
            "exit guest 137",
            "exit 137",
            "delete 137",
        ];
        ensure_eq(id, events.of(id)?, expected.map(String::from).into())
            .is_the_fault_if(r#""exit 137", "exit guest 137""#)
    })
    .map(drop)
}

fn user_namespace(t: &Trial) -> Result<()> {
    let range = json!([{"host_id": 200_000, "container_id": 0, "length": 65536}]);
    let options = json!({"userns_options": {"mode": 0, "uids": range, "gids": range}});
    let mapped = json!({"linux": {"security_context": {"namespace_options": options}}});
    let pod = t.pod().runtime(Runtime::Runc14).own_network().with(mapped).run()?;
    // Reopening stdout works only if the pipe belongs to the namespace's root.
    let script =
        "echo $(cat /proc/self/uid_map) $(stat -c %u /bin/busybox) >/dev/stdout; exec sleep 1000";
    let app = pod.container().sh(script).run()?;
    app.wait_for_log("0 200000 65536 0\n")?;
    ensure_eq("an exec's output", app.exec("touch /new; id -u >/dev/stdout")?.as_str(), "0")?;
    pod.remove()?;
    t.ensure_nothing_left()
}
