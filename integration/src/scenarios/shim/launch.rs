//! What a handler's configuration and containerd's own settings do to the shim.

use super::{SLEEP, status_of};
use crate::prelude::*;
use crate::task::{Bundle, Tasks};
use crate::trial::wait_for;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("launch/options", options).long_on(&["v2", "v1", "containerd-2"]),
    Scenario::single("launch/features", features)
        .on(&["containerd-2"])
        .long_on(&["containerd-2.4"]),
    Scenario::single("launch/footprint", footprint).on(&["v2"]),
];

const HANDLERS: &str = r#"
[RUNTIMES.typed]
  runtime_type = "io.containerd.runc.v2"
  runtime_path = "/usr/local/bin/containerd-shim-cgward-v2"
  options = { Root = "/run/typed", ShimCgroup = "/shims", SystemdCgroup = true }
[RUNTIMES.inline]
  runtime_type = "io.containerd.cgward.v2"
  options = { Root = "/run/inline", ShimCgroup = "/shims", SystemdCgroup = true }
[RUNTIMES.file]
  runtime_type = "io.containerd.cgward.v2"
  options = { ConfigPath = "/etc/file.toml" }
[RUNTIMES.lost]
  runtime_type = "io.containerd.cgward.v2"
  options = { ConfigPath = "/etc/lost.toml" }
"#;

fn options(t: &Trial) -> Result<()> {
    let runtimes = r#"plugins."io.containerd.grpc.v1.cri".containerd.runtimes"#;
    let config = t.read("/etc/containerd/config.toml")? + &HANDLERS.replace("RUNTIMES", runtimes);
    t.write("/etc/containerd/config.toml", config)?;
    t.write(
        "/etc/file.toml",
        "root = '/run/file'\r\nshim_cgroup = '/shims'\r\nsystemd_cgroup = true",
    )?;
    t.write("/etc/lost.toml", "ShimCgroup = '/absent'")?;
    let hierarchy = if t.node.cgroup_v2 { "" } else { "memory" };
    t.sh(format!("mkdir /sys/fs/cgroup/{hierarchy}/shims; systemctl restart containerd"))?;
    t.wait_for_containerd()?;

    // containerd 1.6.20 ignores `runtime_path`, and drops the inline options of a custom type.
    let has_all_forms = !t.sh("containerd --version")?.contains(" 1.6.");
    let handlers =
        ["typed", "file", "inline"].into_iter().filter(|name| has_all_forms || *name == "file");
    in_parallel(2, handlers, |handler| {
        let pod = t.pod().handler(handler).run()?;
        let app = pod.container().run()?;
        t.sh(format!("test -d /run/{handler}/k8s.io/{}", app.id)).context("Root is ignored")?;
        let shim = pod.shim_pid()?;
        let program = t.sh(format!("readlink /proc/{shim}/exe"))?;
        ensure!(program.ends_with("shim-cgward-v2"), "the handler {handler} runs {program}");
        ensure_eq("the shim's cgroup", Cgroup::of_process(t, shim)?.path.as_str(), "/shims")?;
        let score =
            |pid: &str| anyhow::Ok(t.sh(format!("cat /proc/{pid}/oom_score_adj"))?.parse::<i32>()?);
        ensure_eq(
            "its OOM score",
            score(&shim.to_string())?,
            score("$(pidof -s containerd)")? + 1,
        )?;
        pod.remove()
    })?;
    let error = t.pod().handler("lost").run().err().context("an absent ShimCgroup is accepted")?;
    ensure!(format!("{error:#}").contains("ShimCgroup \"/absent\""), "{error:#}");
    t.ensure_nothing_left()
}

fn features(t: &Trial) -> Result<()> {
    let info = t.cri.crictl_json(&["info"])?;
    let handlers = info["runtimeHandlers"].as_array().context("no handlers")?;
    let features = |name: String| {
        let handler = handlers.iter().find(|handler| handler["name"] == name);
        handler.map(|handler| &handler["features"]).context(name)
    };
    for runtime in [Runtime::Runc, Runtime::Runc14, Runtime::Crun] {
        let [stock, ours] =
            ["stock", "cgward"].map(|shim| features(format!("{shim}-systemd-{runtime}")));
        ensure_eq(&format!("the features with {runtime}"), ours?, stock?)?;
    }
    let modern = features("cgward-systemd-runc14".into())?;
    ensure!(modern["user_namespaces"] == true, "runc 1.4 has only {modern}");
    Ok(())
}

/// What the shim costs, in things that can be counted.
fn footprint(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let shim = pod.shim_pid()?;
    // A file for each process: in a shared one, another thread's line can part a call that tried the
    // wrong directory from its ENOENT.
    t.sh(format!(
        "strace -ff -ttt -b execve -e trace=execve -s 200 -o /tmp/calls -p {shim} >/dev/null 2>&1 &
        echo $! >/tmp/tracer"
    ))?;
    wait_until("strace attaches", || Ok(status_of(t, shim, "TracerPid")? != 0))?;
    let app = pod.container().run()?;
    app.stop(0)?;
    app.remove()?;
    t.sh("kill $(cat /tmp/tracer)")?;
    let verbs = t.sh(
        r#"sort /tmp/calls.* | grep -v ENOENT | grep -oE '"(create|start|kill|ps|state|delete)"' | xargs"#,
    )?;
    ensure_eq("the calls of runc", verbs.as_str(), "create start delete")?;

    let _running = pod.container().memory(64 * MIB).run()?;
    wait_until("only one thread is left", || Ok(status_of(t, shim, "Threads")? == 1))?;
    let switches = || status_of(t, shim, "voluntary_ctxt_switches");
    let quiet = std::time::Duration::from_secs(t.scale(5, 60));
    // Timers that were set for calls now finished may still fire, once.
    wait_for(
        quiet * 2 + std::time::Duration::from_secs(130),
        "the shim sleeps without waking",
        || {
            let before = switches()?;
            std::thread::sleep(quiet);
            Ok(switches()? == before)
        },
    )?;

    // The shim raises its own limit on open files, and must not pass that on.
    let bundle = Bundle::new(t, "limits", SLEEP)?;
    let tasks = Tasks::launch(t, Shim::Cgward, &bundle)?;
    let init = tasks.run(&bundle.request_with_runtime("crun")?)?;
    let limit =
        |pid| t.sh(format!("prlimit --pid {pid} --nofile --output SOFT --noheadings --raw"));
    ensure!(limit(tasks.connect("")?.shim_pid)? != "1024", "the shim's limit is not raised");
    ensure_eq("the container's limit on open files", limit(init)?.as_str(), "1024")
}
