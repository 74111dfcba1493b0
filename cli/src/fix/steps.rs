//! Makes changed files take effect, and reads the effect back.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cgward_host::bus::Bus;
use cgward_host::cgroup::mount_options;
use cgward_host::{logind, manager};
use cgward_node::cgroups::MOUNT;
use cgward_node::live::PIN_UNIT;
use rustix::fs::CWD;
use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fsconfig_set_flag, fspick};
use tokio::time::{Instant, sleep};

use super::cgroups;
use crate::options::Global;
use cgward_node::doctor::findings::{count, format_duration};
use cgward_node::remedies::plan::Step;

const RELOAD_DEADLINE: Duration = Duration::from_secs(10);
const RELOAD_POLL: Duration = Duration::from_millis(50);

/// Carries out a step, and returns a description of its result.
pub(super) async fn take(step: Step, global: &Global) -> Result<String> {
    match step {
        Step::ReloadSystemd => reload_systemd(global).await,
        Step::StartPinUnit => {
            manager::restart(PIN_UNIT).await?;
            Ok(format!("{PIN_UNIT} is active"))
        }
        Step::AddMountOptions(options) => add_mount_options(&options),
        Step::ReloadLogind(expected) => {
            let bus = Bus::system().await?;
            logind::reload(&bus).await?;
            let give_up = Instant::now() + RELOAD_DEADLINE;
            loop {
                let loaded = logind::delay(&bus).await?;
                let seen = format!("logind reports {}", format_duration(loaded));
                if loaded == expected {
                    return Ok(seen);
                }
                let expected = format_duration(expected);
                ensure!(Instant::now() < give_up, "{seen} after a reload, not {expected}");
                sleep(RELOAD_POLL).await;
            }
        }
    }
}

/// A reload rewrites each container's files from its unit, which loses limits and can kill. So the
/// units are put right first, and what no unit holds is restored afterwards.
async fn reload_systemd(global: &Global) -> Result<String> {
    let repaired = cgroups::repair_all(global).await.context(
        "systemd was not reloaded, since that could reset the limits of running containers",
    )?;
    manager::reload(&Bus::to_systemd().await?).await?;
    let restored = cgroups::repair_all(global).await.context("after reloading systemd")?;
    Ok(match repaired + restored {
        0 => "systemd was reloaded".to_owned(),
        repairs => {
            format!("systemd was reloaded, with {} to keep limits", count(repairs, "repair"))
        }
    })
}

/// The kernel replaces the whole set, so those in effect are given again.
fn add_mount_options(options: &[String]) -> Result<String> {
    let reconfigure = || {
        let mount = fspick(CWD, MOUNT, FsPickFlags::FSPICK_CLOEXEC)?;
        for option in mount_options()?.in_effect.iter().chain(options) {
            fsconfig_set_flag(&mount, option)?;
        }
        fsconfig_reconfigure(&mount)?;
        mount_options()
    };
    let now = reconfigure().with_context(|| format!("cannot remount {MOUNT}"))?;
    ensure!(
        options.iter().all(|option| now.has(option)),
        "the kernel takes them only from the node's own cgroup namespace; run this on the node"
    );
    Ok(format!("it has {}", Vec::from_iter(now.in_effect).join(", ")))
}
