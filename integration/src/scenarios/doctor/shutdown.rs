//! Graceful shutdown, against the real kubelet and the real logind.

use std::time::{Duration, Instant};

use super::{KUBELET_CONFIG, complaints, expect};
use crate::nodes::kubelet::WAIT_FOR_POD;
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("doctor/shutdown", mended).long_on(&["kubelet", "kubelet-1.37"]),
    Scenario::single("doctor/drained-at-reboot", reboot).long_on(&["kubelet"]),
    Scenario::single("doctor/logind-trees", trees).long_on(&["v2", "v2-252"]),
];

const VENDOR_FILE: &str = "/usr/lib/systemd/logind.conf.d/unattended-upgrades-logind-maxdelay.conf";
const DRAINED: &str = "/var/lib/static-pod/drained";
const ASK_DELAY: &str = "busctl get-property org.freedesktop.login1 /org/freedesktop/login1 \
                         org.freedesktop.login1.Manager InhibitDelayMaxUSec";

fn loaded_seconds(t: &Trial) -> Result<u64> {
    Ok(t.sh(ASK_DELAY)?.trim_start_matches("t ").parse::<u64>()? / 1_000_000)
}

fn is_locked(t: &Trial) -> Result<bool> {
    let locks = t.sh("systemd-inhibit --list --no-legend")?;
    Ok(locks.lines().any(|lock| lock.starts_with("kubelet") && lock.trim_end().ends_with("delay")))
}

fn median_time(t: &Trial, command: &str) -> Result<Duration> {
    let time = |_| {
        let started = Instant::now();
        t.sh(command).map(|_| started.elapsed())
    };
    let mut times = (0..5).map(time).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[2])
}

fn mended(t: &Trial) -> Result<()> {
    let gave_up = "journalctl -u kubelet -b | grep -q 'Failed to start node shutdown manager'";
    wait_until("the kubelet gives up on its lock", || Ok(t.try_sh(gave_up)?.code == 0))?;
    ensure_eq("the delay and the lock", (loaded_seconds(t)?, is_locked(t)?), (30, false))?;
    let report = t.cgward("doctor")?;
    ensure_eq("the complaints", complaints(&report), vec!["shutdown-delay", "shutdown-inhibitor"])?;
    ensure_eq("the exit code", report.code, 1)?;
    expect(&report, "shutdown-delay", "fail", &[VENDOR_FILE, KUBELET_CONFIG])?;

    let (vendor, pid) = (t.read(VENDOR_FILE)?, t.sh("pidof kubelet")?);
    expect(&t.cgward("fix shutdown-delay")?, "shutdown-delay", "warn", &["logind reports 60s"])?;
    ensure_eq("the delay", loaded_seconds(t)?, 60)?;
    ensure_eq(
        "the vendor's file and the kubelet",
        (t.read(VENDOR_FILE)?, t.sh("pidof kubelet")?),
        (vendor, pid),
    )?;
    let report = t.cgward("fix shutdown-inhibitor --restart")?;
    expect(&report, "shutdown-inhibitor", "pass", &["restarted kubelet.service"])?;
    wait_until("the kubelet holds its lock", || is_locked(t))?;

    let report = t.cgward("doctor")?;
    ensure_eq("the complaints and the exit code", (complaints(&report), report.code), (vec![], 0))?;
    if t.scale(true, false) {
        return Ok(());
    }

    let (whole, part) = (median_time(t, "cgward doctor")?, median_time(t, "kubelet --version")?);
    t.note(format!(
        "on the healthy node doctor takes {whole:.1?}; `kubelet --version`, {part:.1?}"
    ));
    t.sh(format!("sed -i s/60s/90s/ {KUBELET_CONFIG}"))?;
    expect(&t.cgward("doctor")?, "restart-pending", "warn", &[KUBELET_CONFIG])?;
    t.sh("systemctl restart kubelet")?;
    wait_until("the kubelet raises the delay", || Ok(loaded_seconds(t)? == 90 && is_locked(t)?))?;

    t.cgward("fix --undo")
        .and_then(|report| expect(&report, "shutdown-delay", "warn", &["reports 30s"]))?;
    ensure_eq("the delay after undoing", loaded_seconds(t)?, 30)
}

fn reboot(t: &Trial) -> Result<()> {
    t.reboot()?;
    ensure!(t.read_optional(DRAINED)?.is_none(), "the pod was drained without a lock");
    t.sh(WAIT_FOR_POD)?;
    expect(&t.cgward("fix --all --restart")?, "shutdown-delay", "pass", &["restarted kubelet"])?;
    wait_until("the kubelet holds its lock", || is_locked(t))?;
    let is_adopted = "journalctl -b _PID=$(pidof kubelet) | grep -q 'Observed pod startup\\|MountVolume\\|VerifyControllerAttachedVolume'";
    wait_until("the kubelet has taken its pod back", || Ok(t.try_sh(is_adopted)?.code == 0))?;
    t.reboot()?;
    ensure!(t.read_optional(DRAINED)?.is_some(), "the pod's preStop hook did not finish");
    wait_until("the kubelet holds its lock after a reboot", || is_locked(t))?;
    ensure_eq("the delay after a reboot", loaded_seconds(t)?, 60)
}

fn trees(t: &Trial) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(5);
    let mut seen = std::collections::BTreeSet::new();
    let mut differences = Vec::new();
    let rounds = t.scale(12, 120);
    for round in 0..rounds {
        let tree = random_tree(&mut random);
        // logind has handled the signal by the time it answers one query, so the second is current.
        let script = format!(
            "rm -rf {{/etc,/run,/usr/local/lib,/usr/lib}}/systemd/logind.conf{{,.d}}\n{tree}\n\
             kill -HUP $(pidof systemd-logind); {ASK_DELAY} >/dev/null; {ASK_DELAY}"
        );
        let loaded: u64 =
            t.sh_with("exec bash -ec \"$1\"", &[&script])?.trim_start_matches("t ").parse()?;
        let computed =
            t.cgward("doctor --sysroot /")?.json["node"]["logind"]["delay_usec"].as_u64();
        let same =
            ensure_eq(&format!("the delay of tree {round}:\n{tree:?}"), computed, Some(loaded));
        differences.extend(same.err().map(|error| error.to_string()));
        seen.insert(loaded);
    }
    ensure!(differences.is_empty(), "{}", differences.join("\n"));
    t.note(format!("{rounds} trees, {} different delays", seen.len()));
    ensure!(seen.len() * 3 > rounds, "the trees are too alike to show anything");
    Ok(())
}

/// A script that writes a few files. `N` stands for a number that tells them apart.
fn random_tree(random: &mut fastrand::Rng) -> String {
    const PREFIXES: [&str; 4] = ["/etc", "/run", "/usr/local/lib", "/usr/lib"];
    const NAMES: [&str; 10] = [
        "",
        ".d/10-a.conf",
        ".d/99-kubelet.conf",
        ".d/99-kubelet.conf",
        ".d/Z.conf",
        ".d/z.conf",
        ".d/z.conf",
        ".d/z-z.conf",
        ".d/zz.conf.bak",
        ".d/.z.conf",
    ];
    const HEADS: [&str; 10] = [
        "[Login]\n",
        "[Login]\n",
        "[Login]\n",
        "\u{feff}[Login]\n",
        "# note\n [Login] \n",
        "\u{feff}# note\n[Login]\n",
        "[login]\n",
        "[Login]\n[Other]\n",
        "",
        "[Login\n",
    ];
    const LINES: [&str; 22] = [
        "=N",
        "=Ns",
        " = N sec ",
        "=Nmin",
        "=1min Ns",
        "=1minN",
        "=N.5",
        "=.Nh",
        "=Nms",
        "=+N",
        "=N 7",
        "=\\\n# note\n N",
        "=infinity",
        "=",
        "=\"N\"",
        "=N # note",
        "=-N",
        "=N.",
        "=N parsecs",
        "=N.1.2",
        "=N+3",
        "X=N",
    ];
    let mut script = String::new();
    for _ in 0..random.usize(2..7) {
        let mut pick = |items: &[&'static str]| items[random.usize(..items.len())];
        let path = format!("{}/systemd/logind.conf{}", pick(&PREFIXES), pick(&NAMES));
        let text = [
            pick(&HEADS),
            "InhibitDelayMaxSec",
            pick(&LINES),
            "\nInhibitDelayMaxSec",
            pick(&LINES),
            "\n",
        ];
        let text = text[..if random.bool() { 3 } else { 6 }].concat();
        let text = text.replace('N', &random.u32(6..99).to_string());
        let text = text.replace('\n', ["\r\n", "\r", "\n", "\n", "\n"][random.usize(..5)]);
        script += &format!("p={path}; mkdir -p ${{p%/*}}; rm -f $p; ");
        script += &match random.u8(..8) {
            0 => "ln -s /dev/null $p\n".to_owned(),
            1 => ": >$p\n".to_owned(),
            _ => format!("printf %s {} >$p\n", quote(text)),
        };
    }
    script
}
