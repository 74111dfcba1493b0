//! Mounts a container's root filesystem on `<bundle>/rootfs`, and unmounts it.
//!
//! Both can wait on a disk for seconds, so each runs on a thread of its own.

mod idmap;
mod loop_device;
pub mod options;

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, io, thread};

use containerd_shim_protos::api::Mount;
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{SysconfVar, sysconf};
use tokio::sync::oneshot;

use self::options::MountOptions;
use crate::bundle::Bundle;
use crate::deadline::Deadline;
use crate::error::{Context, Error, Result};
use crate::launch::THREAD_STACK_SIZE;
use crate::reaper;

const BUSY_ATTEMPTS: u32 = 20;
const BUSY_PAUSE: Duration = Duration::from_millis(50);
const NONE: Option<&str> = None;

/// On failure some of `mounts` may be in place: call [`unmount`].
pub(crate) async fn mount(mounts: &[Mount], bundle: &Path, deadline: Deadline) -> Result<()> {
    let rootfs = Bundle::at(bundle).rootfs();
    for mount in mounts {
        let target = mount_point(&rootfs, &mount.target)?;
        let mounted = match mount.type_.split_once('.') {
            Some((helper @ ("fuse" | "fuse3"), kind)) => {
                mount_with_helper(helper, kind, mount, &target, deadline).await
            }
            _ => {
                let (mount, target, bundle) = (mount.clone(), target.clone(), bundle.to_owned());
                on_own_thread(move || mount_now(&mount, &target, &bundle)).await
            }
        };
        mounted.map_err(|error| {
            let (kind, target) = (&mount.type_, target.display());
            Error::new(error.code, format_args!("mount the {kind} rootfs on {target}: {error}"))
        })?;
    }
    Ok(())
}

/// The thread is detached, so its stack is freed when it ends. tokio's pool keeps the stack of its
/// last thread, which every pod would pay for.
async fn on_own_thread(work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let (done, outcome) = oneshot::channel();
    let builder = thread::Builder::new().stack_size(THREAD_STACK_SIZE);
    builder.spawn(move || drop(done.send(work()))).context("start a thread")?;
    outcome.await.context("wait for a thread")?
}

/// Resolves `target` inside `rootfs`. An image's symbolic links must not lead a mount out of it.
fn mount_point(rootfs: &Path, target: &str) -> Result<PathBuf> {
    let resolve = || {
        fs::DirBuilder::new().recursive(true).mode(0o711).create(rootfs)?;
        if target.is_empty() {
            return Ok(rootfs.to_owned());
        }
        let resolved = rootfs.join(target.trim_start_matches('/')).canonicalize()?;
        match resolved.starts_with(rootfs.canonicalize()?) {
            true => Ok(resolved),
            false => Err(io::Error::other("it leads out of the root filesystem")),
        }
    };
    resolve().with_context(|| format!("find the mount point {target:?} in {}", rootfs.display()))
}

fn mount_now(mount: &Mount, target: &Path, bundle: &Path) -> Result<()> {
    let mut options = MountOptions::parse(&mount.options)?;
    let mapping = options.id_maps.as_ref().map(idmap::Mapping::new).transpose();
    let mapping = mapping.context("make a user namespace for the id map")?;
    // An overlay cannot be idmapped, but its layers can. The overlay keeps its own references to
    // them, so they can be unmounted once it exists.
    let mapped_layers = match &mapping {
        Some(mapping) if mount.type_ == "overlay" => {
            Some(mapping.mount_layers(&mut options.layers, bundle).context("idmap the layers")?)
        }
        _ => None,
    };
    let flags = options.flags;
    let device = options
        .is_loop
        .then(|| {
            loop_device::attach(
                mount.source.as_ref(),
                flags.contains(MsFlags::MS_RDONLY),
                options.is_direct_io,
            )
        })
        .transpose()
        .with_context(|| format!("attach {} to a loop device", mount.source))?;
    let source = device.as_ref().map_or(mount.source.as_str(), |device| &device.path);

    let page_size =
        sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as usize);
    let (data, directory) = options.data(page_size)?;
    let data = Some(data.as_str()).filter(|data| !data.is_empty());
    let call = || nix::mount::mount(Some(source), target, Some(mount.type_.as_str()), flags, data);
    match directory {
        Some(directory) => from_directory(&directory, call).context("enter the layers' parent")?,
        None => call(),
    }
    .map_err(Error::failed)?;

    if let Some(propagation) = options.propagation {
        nix::mount::mount(NONE, target, NONE, propagation, NONE).context("set its propagation")?;
    }
    // A new bind mount ignores `MS_RDONLY`, so it takes a remount to apply it.
    if flags.contains(MsFlags::MS_BIND | MsFlags::MS_RDONLY) {
        let flags = flags | MsFlags::MS_REMOUNT | locked_flags(target);
        nix::mount::mount(NONE, target, NONE, flags, NONE).context("make it read-only")?;
    }
    match mapping {
        Some(mapping) if mapped_layers.is_none() => mapping.mount_over(target).context("idmap it"),
        _ => Ok(()),
    }
}

/// The flags that a remount must repeat. Without them it would lift these restrictions, or the
/// kernel would refuse it.
fn locked_flags(target: &Path) -> MsFlags {
    let restrictions = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    // These three flags have the same values in statvfs(2) as in mount(2).
    let current = nix::sys::statvfs::statvfs(target).map_or(0, |found| found.flags().bits());
    MsFlags::from_bits_truncate(current) & restrictions
}

/// Changes the directory of this thread alone, for the length of `call`.
fn from_directory<T>(directory: &Path, call: impl FnOnce() -> T) -> io::Result<T> {
    unshare(CloneFlags::CLONE_FS)?;
    env::set_current_dir(directory)?;
    let outcome = call();
    env::set_current_dir("/")?;
    Ok(outcome)
}

async fn mount_with_helper(
    helper: &str,
    kind: &str,
    mount: &Mount,
    target: &Path,
    deadline: Deadline,
) -> Result<()> {
    let program = format!("mount.{helper}");
    let mut command = Command::new(&program);
    command.arg(&mount.source).arg(target);
    command.args(mount.options.iter().flat_map(|option| ["-o", option])).args(["-t", kind]);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    let mut child = reaper::spawn(&mut command).with_context(|| format!("run {program}"))?;
    let exit =
        deadline.timeout(&program, child.wait()).await.inspect_err(|_| child.kill_group())?;
    match exit.status {
        0 => Ok(()),
        status => Err(Error::failed(format_args!(
            "{program} ended with status {status}; containerd's log has its output"
        ))),
    }
}

pub(crate) async fn unmount(bundle: &Path) -> Result<()> {
    let bundle = bundle.to_owned();
    on_own_thread(move || unmount_now(&bundle)).await
}

/// Succeeds if nothing is mounted.
pub(crate) fn unmount_now(bundle: &Path) -> Result<()> {
    idmap::unmount_layers(bundle);
    let rootfs = Bundle::at(bundle).rootfs();
    let mut attempts = 0;
    // Mounts may be stacked, so go on until there is none.
    loop {
        let lazily =
            if attempts < BUSY_ATTEMPTS { MntFlags::empty() } else { MntFlags::MNT_DETACH };
        match umount2(&rootfs, lazily | MntFlags::UMOUNT_NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::EINVAL | Errno::ENOENT) => break,
            Err(Errno::EBUSY) if attempts < BUSY_ATTEMPTS => {
                attempts += 1;
                // Either there are mounts below it, or a process that is exiting still uses it.
                if !unmount_below(&rootfs) {
                    std::thread::sleep(BUSY_PAUSE);
                }
            }
            Err(errno) => {
                return Err(errno).with_context(|| format!("unmount {}", rootfs.display()));
            }
        }
    }
    if attempts == BUSY_ATTEMPTS {
        log::warn!("{} stayed busy, and was detached", rootfs.display());
    }
    Ok(())
}

/// Detaches the mounts inside `rootfs`, and says whether there were any.
fn unmount_below(rootfs: &Path) -> bool {
    let (Ok(rootfs), Ok(table)) = (rootfs.canonicalize(), fs::read("/proc/self/mounts")) else {
        return false;
    };
    let table = String::from_utf8_lossy(&table);
    let points = table.lines().rev().filter_map(|line| line.split(' ').nth(1));
    points
        .map(|point| PathBuf::from(point.replace(r"\040", " ")))
        .filter(|point| point.starts_with(&rootfs) && *point != rootfs)
        .filter(|point| umount2(point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW).is_ok())
        .count()
        > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_stays_inside_the_rootfs() {
        let bundle = tempfile::tempdir().unwrap();
        let rootfs = bundle.path().canonicalize().unwrap().join("rootfs");
        assert_eq!(mount_point(&rootfs, ""), Ok(rootfs.clone()));
        fs::create_dir(rootfs.join("data")).unwrap();
        std::os::unix::fs::symlink(bundle.path(), rootfs.join("link")).unwrap();
        assert_eq!(mount_point(&rootfs, "/data"), Ok(rootfs.join("data")));
        for target in ["..", "/link"] {
            assert!(mount_point(&rootfs, target).unwrap_err().message.contains("leads out"));
        }
    }
}
