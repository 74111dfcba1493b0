//! A containerd that a user runs, whose containers are scopes of that user's systemd.

use crate::prelude::*;

pub const SCENARIOS: &[Scenario] =
    &[Scenario::regression("rootless/lifecycle", lifecycle).long_on(&["rootless"])];

const SCOPES: &str = "/user.slice/user-1000.slice/user@1000.service/user.slice";

fn lifecycle(t: &Trial) -> Result<()> {
    t.sh(include_str!("../../guest/tools/rootless-containerd.sh"))?;
    // ctr has the driver's flag only for the stock shim's type.
    t.write("/home/tenant/options.toml", "SystemdCgroup = true")?;
    let runtime = match t.shim {
        Shim::Stock => "io.containerd.runc.v2 --runc-systemd-cgroup",
        Shim::Cgward => "io.containerd.cgward.v2 --runtime-config-path /home/tenant/options.toml",
    };
    let ctr = |arguments: &str| t.try_sh(format!("exec as-rootless ctr {arguments}"));
    let run = |id: &str, options: &str, script: &str| {
        ctr(&format!(
            "run --runtime {runtime} --env PATH=/bin --cgroup user.slice:ctr:{id} \
             --memory-limit {} {options} --rootfs /home/tenant/rootfs {id} sh -c {}",
            32 * MIB,
            quote(script)
        ))
    };

    run("app", "--detach --null-io --cpus 0.5", "exec sleep 1000")?.success("run")?;
    let cgroup = Cgroup::at(t, &format!("{SCOPES}/ctr-app.scope"));
    let limits = || anyhow::Ok((cgroup.memory()?, cgroup.cpu()?));
    ensure_eq("the limits", limits()?, (32 * MIB, (50_000, 100_000)))?;
    let answer = ctr("task exec --exec-id one app sh -c 'echo ran; exit 5'")?;
    ensure_eq("an exec", (answer.code, answer.stdout.trim()), (5, "ran"))?;
    let metrics = ctr("task metrics app")?.success("metrics")?;
    ensure!(metrics.contains(&(32 * MIB).to_string()), "the metrics lack the limit: {metrics}");
    t.sh("as-tenant systemctl --user daemon-reload
          as-tenant systemd-run --user --quiet --scope --slice user.slice true")?;
    ensure_eq("the limits after the shake", limits()?, (32 * MIB, (50_000, 100_000)))?;
    ctr("task rm --force app")?.success("removing the task")?;
    ctr("container rm app")?.success("removing the container")?;

    let greedy = run("greedy", "--rm", "exec dd if=/dev/zero of=/dev/null bs=64M count=1")?;
    ensure_eq("the exit code above the limit", greedy.code, 137)?;
    if !t.is_stock() {
        // The shim knows only the system's units, so it must not vouch for the user's.
        let events = t.sh(r#"as-rootless cgward events --output json |
            jq -r '.findings[] | "\(.container_id) \(.id) \(.action)"'"#)?;
        let expected =
            ["app durability unknown", "greedy durability unknown", "greedy oom-killed reported"];
        ensure_eq("the events", events, expected.join("\n"))?;
    }
    wait_until("no shim is left", || Ok(t.try_sh("pgrep containerd-shim")?.code == 1))
}
