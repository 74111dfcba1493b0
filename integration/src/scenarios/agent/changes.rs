//! The agent notices changes without a scan, and copes when inotify fails it. The next scan is an
//! hour away, unless a scenario says otherwise.

use std::time::{Duration, Instant};

use super::{LAST_SCAN, Metrics, log, repairs, start, wait_for};
use crate::cri::KeptPod;
use crate::plugin::{PATIENT, Plugin, switch_nri_on};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("agent/changes", changes).on(&["containerd-2"]).long_on(&["v1", "v2-252"]),
    Scenario::single("agent/stale-unit", stale_unit).long_on(&["containerd-2"]),
    Scenario::single("agent/overflow", overflow).long_on(&["containerd-2"]),
    Scenario::single("agent/no-watches", no_watches).long_on(&["containerd-2"]),
    Scenario::single("agent/churn", churn).long_on(&["containerd-2"]),
];

const LIMIT: i64 = 64 * MIB;
const NO_INOTIFY: &str = r#"cgward_findings{id="inotify",status="warn"}"#;
const AGENT: &str = "$(systemctl show --value --property MainPID cgward-agent)";

fn memory_file(t: &Trial) -> &'static str {
    if t.node.cgroup_v2 { "memory.max" } else { "memory.limit_in_bytes" }
}

/// It is lowered, since v1 allows no limit above that of memory and swap.
fn lose_limit(t: &Trial, cgroup: &Cgroup<'_>) -> Result<()> {
    cgroup.write(memory_file(t), &(LIMIT - 4 * MIB).to_string())
}

fn wait_for_repair(t: &Trial, cgroup: &Cgroup<'_>) -> Result<()> {
    let repaired = wait_until("the limit is repaired", || Ok(cgroup.memory()? == LIMIT));
    repaired.with_context(|| log(t).unwrap_or_default())
}

fn wait_for_finding(t: &Trial, id: &str, is_there: bool) -> Result<Metrics> {
    let series =
        ["warn", "fail"].map(|status| format!(r#"cgward_findings{{id="{id}",status="{status}"}}"#));
    let what = format!("{id} is {}", if is_there { "found" } else { "gone" });
    wait_for(t, &what, |metrics| series.iter().any(|it| metrics.get(it).is_some()) == is_there)
}

fn changes(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let bystander = pod.container().memory(LIMIT).run()?;
    start(t, "--interval 3600 --repair")?;
    let app = pod.container().memory(LIMIT).run()?;
    let cgroup = app.cgroup()?;
    // The first is lost before the agent has seen the container, and the second after.
    lose_limit(t, &cgroup)?;
    wait_for_repair(t, &cgroup)?;
    wait_for_finding(t, "limit-lost", false)?;
    std::thread::sleep(Duration::from_secs(5));
    t.sh(format!(
        "systemd-run --quiet --unit tracer strace -f -o /tmp/opened -e trace=open,openat -p {AGENT}
        until grep -q 'TracerPid:.[1-9]' /proc/{AGENT}/status; do sleep 0.1; done"
    ))?;
    lose_limit(t, &cgroup)?;
    wait_for_repair(t, &cgroup)?;
    let opened = t.sh("systemctl stop tracer; cat /tmp/opened")?;
    ensure!(opened.contains(&app.id) && !opened.contains(&bystander.id), "it opened:\n{opened}");

    let drop_in = format!("/etc/systemd/system/{}.d/99-site.conf", app.scope());
    t.write(&drop_in, "[Scope]\nMemoryMax=48M\n")?;
    wait_for_finding(t, "drop-in-override", true)?;
    t.sh(format!("rm {drop_in}"))?;
    wait_for_finding(t, "drop-in-override", false)?;

    pod.cgroup().write(memory_file(t), &(LIMIT / 2).to_string())?;
    wait_for_finding(t, "ancestor-tighter", true)?;
    [app, bystander].iter().try_for_each(Container::remove)?;
    wait_for_finding(t, "ancestor-tighter", false)?;

    t.configure("ignroe = []\n")?;
    wait_for_finding(t, "cgward-config", true)?;
    t.configure("")?;
    wait_for_finding(t, "cgward-config", false).map(drop)
}

/// Only systemd's memory has the wrong limit, which no file shows.
fn stale_unit(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let app = pod.container().memory(LIMIT).run()?;
    let drop_in = format!("/run/systemd/transient/{}.d/50-MemoryMax.conf", app.scope());
    t.sh(format!("systemctl set-property --runtime {} MemoryMax=1G", app.scope()))?;
    t.write(&drop_in, format!("[Scope]\nMemoryMax={LIMIT}\n"))?;
    app.cgroup()?.write("memory.max", &LIMIT.to_string())?;
    let is_stale = |finding: &Value| finding["id"] == "unit-stale";
    ensure!(t.cgward("drift --all")?.findings().iter().any(is_stale), "`drift --all` misses it");

    let series = r#"cgward_findings{id="unit-stale",status="warn"}"#;
    let first = start(t, "--interval 1")?;
    first.ensure(series, 1)?;
    let later = first.get(LAST_SCAN).map(|time| time + 5);
    wait_for(t, "more scans", |now| now.get(LAST_SCAN) > later)?.ensure(series, 1)?;
    t.sh("systemctl daemon-reload")?;
    wait_for_finding(t, "unit-stale", false).map(drop)
}

/// The write that matters comes after the queue is full, so only the full pass can find it.
fn overflow(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let [noisy, quiet] = [(); 2].map(|()| pod.container().memory(LIMIT).run()?.cgroup());
    let (noisy, quiet) = (noisy?, quiet?);
    t.sh("sysctl fs.inotify.max_queued_events=16")?;
    let before = start(t, "--interval 3600 --repair")?;
    before.ensure(&repairs("done"), 2)?;
    let (high, low) = (noisy.path_of("memory.high"), noisy.path_of("memory.low"));
    t.sh(format!(
        "kill -STOP {AGENT}; for _ in $(seq 50); do echo max >{high}; echo 0 >{low}; done"
    ))?;
    lose_limit(t, &quiet)?;
    t.sh(format!("kill -CONT {AGENT}"))?;
    wait_for_repair(t, &quiet)?;
    wait_for(t, "a full pass", |now| now.get(LAST_SCAN) > before.get(LAST_SCAN))?;
    // The watches work afterwards too.
    t.sh("sleep 5")?;
    lose_limit(t, &noisy)?;
    wait_for_repair(t, &noisy)
}

fn no_watches(t: &Trial) -> Result<()> {
    let pod = t.pod().shim(Shim::Stock).run()?;
    let cgroup = pod.container().memory(LIMIT).run()?.cgroup()?;
    // It has two descriptors of the instance, and each lists every watch.
    let watches = || {
        t.sh(format!("cat /proc/{AGENT}/fdinfo/* 2>/dev/null | sort -u | grep -c ^inotify || true"))
    };
    let usual =
        t.sh("sysctl fs.inotify.max_user_watches fs.inotify.max_user_instances | tr -d ' '")?;
    start(t, "--interval 3600")?;
    let needed: usize = watches()?.parse()?;
    t.note(format!("it takes {needed} watches for one pod"));
    let scarce = format!("max_user_watches={}", needed * 3 / 2);
    // With the third there are enough, but the kubelet would be left too few.
    for setting in ["max_user_watches=1", "max_user_instances=1", &scarce] {
        t.sh(format!("sysctl fs.inotify.{setting}"))?;
        start(t, "--interval 2 --repair")?.ensure(NO_INOTIFY, 1).context(setting.to_owned())?;
        ensure_eq("the watches that it keeps", watches()?.as_str(), "0")?;
        lose_limit(t, &cgroup)?;
        wait_for_repair(t, &cgroup)?;
        t.sh(format!("sysctl {}", usual.replace('\n', " ")))?;
        wait_for_finding(t, "inotify", false)?;
        ensure!(watches()? != "0", "it watches nothing after the limit was raised");
    }
    ensure!(
        log(t)?.contains("inotify: warn: changes are noticed only at each scan"),
        "{}",
        log(t)?
    );
    Ok(())
}

/// Under crun and cgroupfs, where pods start soonest.
fn churn(t: &Trial) -> Result<()> {
    const ROUNDS: usize = 9;
    const PODS_IN_A_ROUND: usize = 50;
    /// The agent remembers a pod that has gone for up to this long, so its memory rises until then,
    /// however many rounds the machine gets through in that time.
    const WARM_UP: Duration = Duration::from_secs(300);
    switch_nri_on(t, PATIENT)?;
    let options =
        format!("--nri-enforce --nri-timeout {PATIENT} --repair --pod-metrics --interval 20");
    Plugin(t).start(&options)?;
    let measure = || {
        let script = format!(
            "awk '/^RssAnon/ {{ print $2 }}' /proc/{AGENT}/status; ls /proc/{AGENT}/fd | wc -l
            cat /proc/{AGENT}/fdinfo/* 2>/dev/null | sort -u | grep -c ^inotify"
        );
        t.sh(script)?.lines().map(|number| Ok(number.parse()?)).collect::<Result<Vec<u64>>>()
    };
    let (mut samples, mut warm_up_rounds, began) = (Vec::new(), 0, Instant::now());
    while samples.len() < warm_up_rounds + ROUNDS {
        let round = samples.len();
        let busy = in_parallel(2, 0..2, |lane| {
            let (connection, mut pods) = (t.cri.connect()?, std::collections::VecDeque::new());
            let remove = |(pod, parent): (KeptPod<'_>, String)| {
                pod.remove()?;
                t.sh(format!("rmdir /sys/fs/cgroup{parent}")).map(drop)
            };
            for number in 0..PODS_IN_A_ROUND / 2 {
                let uid = format!("{round}-{lane}-{number}");
                let parent = format!("/kubepods/burstable/pod{uid}");
                let pod = KeptPod::run_as(&connection, "stock-cgroupfs-crun", &parent, &uid)?;
                pod.run_container()?;
                pods.push_back((pod, parent));
                // Each lives long enough for the agent to see it.
                if pods.len() > 4 {
                    pods.pop_front().map(remove).transpose()?;
                }
            }
            let busy = measure()?;
            pods.into_iter().try_for_each(remove).map(|()| busy)
        })?;
        t.sh("sleep 5")?;
        let quiet = measure()?;
        ensure!(busy.iter().all(|it| it[2] > quiet[2]), "it has not watched the pods: {busy:?}");
        warm_up_rounds += usize::from(began.elapsed() < WARM_UP);
        samples.push(quiet);
    }
    t.note(format!(
        "KiB of own memory, descriptors and watches after each round: {samples:?}, \
         in {:.0?}; the first {warm_up_rounds} warm its memory up",
        began.elapsed()
    ));
    let least =
        |rounds: &[Vec<u64>], figure: usize| rounds.iter().map(|it| it[figure]).min().unwrap_or(0);
    // A leak of one KiB for each pod would exceed the first allowance.
    let bounds = [("memory", warm_up_rounds, 256), ("descriptors", 1, 0), ("watches", 1, 0)];
    for (figure, (name, first_round, allowance)) in bounds.into_iter().enumerate() {
        let early = least(&samples[first_round..][..2], figure);
        let late = least(&samples[samples.len() - 2..], figure);
        ensure!(late <= early + allowance, "its {name} grew from {early} to {late}");
    }
    ensure_eq("the plans that are left", t.sh("ls /run/cgward/nri/containers")?.as_str(), "")
}
