//! The one guest of this machine: whose turn it is, and which node it runs.

mod image;
mod qemu;

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Result;

pub use self::image::Ingredients;
use self::qemu::{Qemu, Start};
use crate::cache;
use crate::guest::Guest;

/// The right to use the guest. Dropping it pauses the guest, which then costs no CPU.
pub struct Machine {
    run_dir: PathBuf,
    _lock: File,
}

impl Machine {
    /// Waits for the guest to be free.
    pub fn acquire(purpose: &str) -> Result<Self> {
        let run_dir = run_dir()?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&run_dir)?;
        let user = run_dir.join("user");
        let announce = || {
            let user = fs::read_to_string(&user).unwrap_or_default();
            eprintln!("lab: waiting for the guest, in use for {user}");
        };
        // Whoever waits holds the queue, so a run cannot take the guest straight back.
        let mut announced = false;
        let _queue = cache::lock(&run_dir.join("queue"), || {
            announce();
            announced = true;
        })?;
        let lock = cache::lock(&run_dir.join("lock"), || {
            if !announced {
                announce();
            }
        })?;
        fs::write(user, format!("{purpose} (process {})", std::process::id()))?;
        Ok(Self { run_dir, _lock: lock })
    }

    /// The node as it was just after its first boot.
    pub fn fresh(&self, node: &Ingredients) -> Result<Guest> {
        self.stop()?;
        let saved = node.saved(&self.run_dir)?;
        let mut qemu = Qemu::start(&self.run_dir, node, &saved, Start::Restore)?;
        fs::write(self.run_dir.join("owner"), Self::owner(node))?;
        qemu.resume(&saved)
    }

    /// The node as this checkout last left it, if nothing else has used the guest since.
    pub fn as_left(&self, node: &Ingredients) -> Result<Guest> {
        let owner = fs::read_to_string(self.run_dir.join("owner")).unwrap_or_default();
        match Qemu::attach(&self.run_dir) {
            Some(mut qemu) if owner == Self::owner(node) => {
                qemu.resume(&node.saved(&self.run_dir)?)
            }
            other => {
                drop(other);
                eprintln!("lab: starting a fresh {} node", node.node.name);
                self.fresh(node)
            }
        }
    }

    /// The end of the guest's console, for when its agent no longer answers.
    pub fn console_tail() -> String {
        let console = run_dir().and_then(|run_dir| Ok(fs::read(run_dir.join(qemu::CONSOLE))?));
        let text = String::from_utf8_lossy(&console.unwrap_or_default()).into_owned();
        let lines: Vec<_> = text.lines().collect();
        lines[lines.len().saturating_sub(70)..].join("\n")
    }

    pub fn stop(&self) -> Result<()> {
        fs::write(self.run_dir.join("owner"), "")?;
        Qemu::attach(&self.run_dir).map_or(Ok(()), Qemu::quit)
    }

    fn owner(node: &Ingredients) -> String {
        format!("{} {}", node.key, cache::source_dir().display())
    }
}

fn run_dir() -> Result<PathBuf> {
    Ok(cache::root()?.join("run"))
}

impl Drop for Machine {
    fn drop(&mut self) {
        if let Some(mut qemu) = Qemu::attach(&self.run_dir) {
            let _ = qemu.pause();
        }
    }
}
