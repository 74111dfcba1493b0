//! Docker Engine, with cgward as a named runtime.

use std::fmt::Display;

use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::regression("docker/lifecycle", lifecycle).long_on(&["docker"]),
    Scenario::regression("docker/update", update).long_on(&["docker"]),
    Scenario::regression("docker/oom", oom).long_on(&["docker"]),
    Scenario::regression("docker/restart-policy", restart_policy).long_on(&["docker"]),
    Scenario::regression("docker/live-restore", live_restore).long_on(&["docker"]),
];

/// Exits with the code in `/tmp/code`, once there is one.
const UNTIL_TOLD: &str = "until [ -s /tmp/code ]; do sleep 1; done; exit $(cat /tmp/code)";

struct DockerContainer<'t> {
    trial: &'t Trial,
    id: String,
}

impl<'t> DockerContainer<'t> {
    /// Starts `script` in the background, under the trial's shim.
    fn run(trial: &'t Trial, options: &str, script: &str) -> Result<Self> {
        let runtime = if trial.is_stock() {
            "runc"
        } else {
            // Nothing can then pass by way of the default runtime.
            trial.sh("chmod -x /usr/bin/containerd-shim-runc-v2")?;
            "cgward"
        };
        let script = quote(script);
        let id = trial.sh(format!(
            "exec docker run --detach --runtime {runtime} {options} {IMAGE} sh -c {script}"
        ))?;
        Ok(Self { trial, id })
    }

    /// Runs `docker COMMAND ID`.
    fn docker(&self, command: impl Display) -> Result<String> {
        self.trial.sh(format!("exec docker {command} {}", self.id))
    }

    fn exec(&self, options: &str, script: &str) -> Result<String> {
        self.trial.sh(format!("exec docker exec {options} {} sh -c {}", self.id, quote(script)))
    }

    fn inspect(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.docker("inspect --format '{{json .}}'")?)?)
    }

    fn pid(&self) -> Result<u32> {
        Ok(self.inspect()?["State"]["Pid"].as_u64().context("a pid")?.try_into()?)
    }

    fn cgroup(&self) -> Result<Cgroup<'t>> {
        Cgroup::of_process(self.trial, self.pid()?)
    }

    /// Ends a container that runs [`UNTIL_TOLD`], and checks that Docker learns its exit code.
    fn ensure_exits_with(&self, code: u8) -> Result<()> {
        self.trial.write(&format!("/proc/{}/root/tmp/code", self.pid()?), code.to_string())?;
        ensure_eq("the exit code", self.docker("wait")?, code.to_string())
    }

    fn remove(self) -> Result<()> {
        self.docker("rm --force")?;
        self.trial.ensure_nothing_left()
    }
}

fn lifecycle(t: &Trial) -> Result<()> {
    let script = format!("echo out; echo err >&2; {UNTIL_TOLD}");
    let app = DockerContainer::run(t, "--memory 64m", &script)?;
    let terminal = app.exec("--tty", "tty")?;
    ensure!(terminal.starts_with("/dev/pts/"), "the exec's terminal is {terminal:?}");
    let logs = t.try_sh(format!("exec docker logs {}", app.id))?;
    ensure_eq("the logs", (logs.stdout.trim(), logs.stderr.trim()), ("out", "err"))?;

    let usage = app.docker("stats --no-stream --format '{{.MemUsage}}'")?;
    ensure!(usage.ends_with("/ 64MiB") && !usage.starts_with("0B"), "the memory use is {usage}");

    let cgroup = app.cgroup()?;
    for (command, frozen) in [("pause", "1"), ("unpause", "0")] {
        app.docker(command)?;
        ensure_eq(&format!("after {command}"), cgroup.read("cgroup.freeze")?.as_str(), frozen)?;
    }
    app.ensure_exits_with(7)?;
    app.remove()
}

/// `docker update` sends only `Task.Update`, so the spec that containerd stores keeps the old limits.
fn update(t: &Trial) -> Result<()> {
    let app = DockerContainer::run(t, "--memory 64m --memory-swap 64m --cpus 0.5", UNTIL_TOLD)?;
    let cgroup = app.cgroup()?;
    let limits = || anyhow::Ok((cgroup.memory()?, cgroup.cpu()?.0));
    let plan = t.cgward(&format!("explain {}", app.id))?;
    ensure_eq("the cgroup that explain names", &plan.json["cgroup"], &json!(cgroup.path))?;

    app.docker("update --memory 96m --memory-swap 96m --cpus 0.75")?;
    let resized = (96 * MIB, 75_000);
    ensure_eq("the limits after the update", limits()?, resized)?;

    // The lost quota gives `fix` something to repair beside the new memory limit.
    cgroup.set_quota(20_000)?;
    let drift = t.cgward("drift")?;
    let lost = drift.findings().iter().filter(|finding| finding["id"] == "limit-lost");
    let lost: Vec<_> =
        lost.map(|finding| (&finding["container_id"], &finding["resource"])).collect();
    ensure_eq("the lost limits", lost, vec![(&json!(app.id), &json!("cpu.max"))])?;
    let fixed = t.cgward("fix --all")?;
    ensure!(fixed.code == 0, "fix exited with {}: {}", fixed.code, fixed.json);
    ensure_eq("the limits after fix", limits()?, resized)?;
    t.shake(&["system.slice"])?;
    ensure_eq("the limits after the shake", limits()?, resized)?;
    let drift = t.cgward("drift")?;
    ensure!(drift.code == 0, "after fix, drift says {}", drift.json);
    app.remove()
}

/// The container waits first, because the stock shim misses a kill that comes straight after the start.
fn oom(t: &Trial) -> Result<()> {
    let script = "sleep 3; exec dd if=/dev/zero of=/dev/null bs=64M count=1";
    let app = DockerContainer::run(t, "--memory 16m --memory-swap 16m", script)?;
    ensure_eq("the exit code", app.docker("wait")?.as_str(), "137")?;
    ensure_eq("OOMKilled", &app.inspect()?["State"]["OOMKilled"], &json!(true))?;
    app.remove()
}

/// Docker gives each new start the same id, and so the same bundle, socket and unit.
fn restart_policy(t: &Trial) -> Result<()> {
    let app = DockerContainer::run(t, "--restart on-failure:2 --memory 64m", "echo ran; exit 3")?;
    wait_until("Docker gives up", || Ok(app.inspect()?["State"]["Status"] == "exited"))?;
    let ended = app.inspect()?;
    let found = (&ended["RestartCount"], &ended["State"]["ExitCode"]);
    ensure_eq("the restarts and the exit code", found, (&json!(2), &json!(3)))?;
    ensure_eq("the logs", app.docker("logs")?.as_str(), "ran\nran\nran")?;
    app.remove()
}

fn live_restore(t: &Trial) -> Result<()> {
    let app = DockerContainer::run(t, "--memory 64m", UNTIL_TOLD)?;
    let pid = app.pid()?;
    for daemons in ["docker", "containerd docker"] {
        t.sh(format!("exec systemctl restart {daemons}"))?;
        ensure_eq(&format!("the pid after restarting {daemons}"), app.pid()?, pid)?;
        app.exec("", &format!("echo {daemons} >/proc/1/fd/1"))?;
        wait_until("the output is logged", || Ok(app.docker("logs --tail 1")? == daemons))?;
    }
    app.ensure_exits_with(5)?;
    app.remove()
}
