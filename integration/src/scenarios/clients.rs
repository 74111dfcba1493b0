//! Docker Engine and nerdctl, with cgward as a named runtime. They share a command line.

use std::fmt::Display;

use crate::cache::Recipe;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    docker("docker/lifecycle", lifecycle),
    docker("docker/update", update),
    docker("docker/oom", oom),
    docker("docker/restart-policy", restart_policy),
    docker("docker/live-restore", live_restore),
    nerdctl("nerdctl/lifecycle", lifecycle),
    nerdctl("nerdctl/update", update),
    nerdctl("nerdctl/oom", oom),
    nerdctl("nerdctl/restart-policy", restart_policy),
];

const NERDCTL: Recipe = Recipe::new("nerdctl", &["recipes/nerdctl.sh"]).of("v2.4.2");

const fn docker(name: &'static str, run: fn(&Trial) -> Result<()>) -> Scenario {
    Scenario::regression(name, run).long_on(&["docker"])
}

const fn nerdctl(name: &'static str, run: fn(&Trial) -> Result<()>) -> Scenario {
    Scenario::regression(name, run).needs(&[NERDCTL]).long_on(&["containerd-2"])
}

fn has_docker(t: &Trial) -> bool {
    t.node.name == "docker"
}

fn client(t: &Trial) -> &'static str {
    // The lab's image is in CRI's namespace.
    if has_docker(t) { "docker" } else { "/lab/nerdctl/nerdctl --namespace k8s.io" }
}

/// Exits with the code in `/tmp/code`, once there is one.
const UNTIL_TOLD: &str = "until [ -s /tmp/code ]; do sleep 1; done; exit $(cat /tmp/code)";

struct ClientContainer<'t> {
    trial: &'t Trial,
    id: String,
}

impl<'t> ClientContainer<'t> {
    /// Starts `script` in the background, under the trial's shim.
    fn run(trial: &'t Trial, options: &str, script: &str) -> Result<Self> {
        let runtime = match (trial.shim, has_docker(trial)) {
            (Shim::Stock, _) => "--runtime io.containerd.runc.v2",
            (Shim::Cgward, true) => "--runtime cgward",
            (Shim::Cgward, false) => "--runtime io.containerd.cgward.v2",
        };
        // nerdctl's own network needs CNI plugins where the lab has none.
        let network = if has_docker(trial) { "bridge" } else { "none" };
        if !trial.is_stock() {
            // Nothing can then pass by way of the default runtime.
            trial.sh("chmod -x /usr/bin/containerd-shim-runc-v2")?;
        }
        let (client, script) = (client(trial), quote(script));
        let id = trial.sh(format!(
            "exec {client} run --detach {runtime} --network {network} {options} {IMAGE} sh -c {script}"
        ))?;
        Ok(Self { trial, id })
    }

    /// Runs `docker COMMAND ID`, or the same with nerdctl.
    fn command(&self, command: impl Display) -> Result<String> {
        self.trial.sh(format!("exec {} {command} {}", client(self.trial), self.id))
    }

    /// nerdctl wants a terminal of its own, whose input must stay open.
    fn exec_with_terminal(&self, script: &str) -> Result<String> {
        let exec = format!("{} exec -it {} sh -c {}", client(self.trial), self.id, quote(script));
        let keep_open =
            r#"input=$(mktemp -u); mkfifo "$input"; script -qec "$1" /dev/null <>"$input""#;
        self.trial.sh_with(keep_open, &[&exec])
    }

    fn inspect(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.command("inspect --format '{{json .}}'")?)?)
    }

    fn pid(&self) -> Result<u32> {
        Ok(self.inspect()?["State"]["Pid"].as_u64().context("a pid")?.try_into()?)
    }

    fn cgroup(&self) -> Result<Cgroup<'t>> {
        Cgroup::of_process(self.trial, self.pid()?)
    }

    /// Ends a container that runs [`UNTIL_TOLD`], and checks that the client learns its exit code.
    fn ensure_exits_with(&self, code: u8) -> Result<()> {
        self.trial.write(&format!("/proc/{}/root/tmp/code", self.pid()?), code.to_string())?;
        ensure_eq("the exit code", self.command("wait")?, code.to_string())
    }

    fn remove(self) -> Result<()> {
        self.command("rm --force")?;
        self.trial.ensure_nothing_left()
    }
}

fn lifecycle(t: &Trial) -> Result<()> {
    let script = format!("echo out; echo err >&2; {UNTIL_TOLD}");
    let app = ClientContainer::run(t, "--memory 64m", &script)?;
    let terminal = app.exec_with_terminal("tty")?;
    ensure!(terminal.contains("/dev/pts/"), "the exec's terminal is {terminal:?}");
    let logs = t.try_sh(format!("exec {} logs {}", client(t), app.id))?;
    ensure_eq("the logs", (logs.stdout.trim(), logs.stderr.trim()), ("out", "err"))?;

    let usage = app.command("stats --no-stream --format '{{.MemUsage}}'")?;
    ensure!(usage.ends_with("/ 64MiB") && !usage.starts_with("0B"), "the memory use is {usage}");

    let cgroup = app.cgroup()?;
    for (command, frozen) in [("pause", "1"), ("unpause", "0")] {
        app.command(command)?;
        ensure_eq(&format!("after {command}"), cgroup.read("cgroup.freeze")?.as_str(), frozen)?;
    }
    app.ensure_exits_with(7)?;
    app.remove()
}

/// `docker update` sends only `Task.Update`, so the spec that containerd stores keeps the old limits.
fn update(t: &Trial) -> Result<()> {
    let app = ClientContainer::run(t, "--memory 64m --memory-swap 64m --cpus 0.5", UNTIL_TOLD)?;
    let cgroup = app.cgroup()?;
    let limits = || anyhow::Ok((cgroup.memory()?, cgroup.cpu()?.0));
    let plan = t.cgward(&format!("explain {}", app.id))?;
    ensure_eq("the cgroup that explain names", &plan.json["cgroup"], &json!(cgroup.path))?;

    app.command("update --memory 96m --memory-swap 96m --cpus 0.75")?;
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
    let app = ClientContainer::run(t, "--memory 16m --memory-swap 16m", script)?;
    ensure_eq("the exit code", app.command("wait")?.as_str(), "137")?;
    // nerdctl has no such field.
    if has_docker(t) {
        ensure_eq("OOMKilled", &app.inspect()?["State"]["OOMKilled"], &json!(true))?;
    }
    app.remove()
}

/// Each new start has the same id, and so the same bundle, socket and unit.
fn restart_policy(t: &Trial) -> Result<()> {
    let app = ClientContainer::run(t, "--restart on-failure:2 --memory 64m", "echo ran; exit 3")?;
    // containerd counts a restart before it makes it, so only the output shows that it happened.
    wait_until("it has run three times", || Ok(app.command("logs")?.lines().count() >= 3))?;
    let mut state = Value::Null;
    wait_until("it has exited after two restarts", || {
        let mut container = app.inspect()?;
        state = container["State"].take();
        Ok(container["RestartCount"] == 2 && state["Status"] == "exited")
    })?;
    ensure_eq("the exit code", &state["ExitCode"], &json!(3))?;
    ensure_eq("the logs", app.command("logs")?.as_str(), "ran\nran\nran")?;
    app.remove()
}

fn live_restore(t: &Trial) -> Result<()> {
    let app = ClientContainer::run(t, "--memory 64m", UNTIL_TOLD)?;
    let pid = app.pid()?;
    for daemons in ["docker", "containerd docker"] {
        t.sh(format!("exec systemctl restart {daemons}"))?;
        ensure_eq(&format!("the pid after restarting {daemons}"), app.pid()?, pid)?;
        app.exec_with_terminal(&format!("echo {daemons} >/proc/1/fd/1"))?;
        wait_until("the output is logged", || Ok(app.command("logs --tail 1")? == daemons))?;
    }
    app.ensure_exits_with(5)?;
    app.remove()
}
