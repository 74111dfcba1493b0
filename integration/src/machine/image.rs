//! A node's saved state: its disk, memory and devices just after its first boot.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result};

use super::qemu::{self, Qemu, Start};
use crate::cache::{self, output_of};
use crate::nodes::Node;

const INIT: &str = include_str!("../../guest/init.sh");

/// All that a node is made from. Gathering it needs no guest.
pub struct Ingredients {
    pub node: &'static Node,
    pub(super) base: PathBuf,
    programs: Vec<(&'static str, PathBuf)>,
    pub(super) key: String,
}

impl Ingredients {
    pub fn gather(node: &'static Node) -> Result<Self> {
        let recipes = [cache::AGENT, cache::CRICTL, cache::RUNC_1_4].iter().chain(node.programs);
        // Bootstrapping Debian keeps only one core busy.
        let (base, programs) = thread::scope(|scope| {
            let base = scope.spawn(|| node.suite.build());
            let programs: Result<Vec<_>> =
                recipes.map(|recipe| Ok((recipe.name, recipe.build()?))).collect();
            (base.join().unwrap_or_else(|panic| resume_unwind(panic)), programs)
        });
        let (base, programs) = (base?, programs?);
        let scripts = (INIT, node.configure, node.prepare);
        let inputs = (&base, &programs, scripts, qemu::identity()?, qemu::hardware(node));
        let key = format!("node-{}-{}", node.name, cache::fingerprint(inputs));
        Ok(Self { node, base, programs, key })
    }

    /// The directory of the saved state. If there is none yet, no guest may be running.
    pub(super) fn saved(&self, run_dir: &Path) -> Result<PathBuf> {
        cache::entry(&self.key, |directory| {
            self.make_disk(directory)?;
            let mut qemu = Qemu::start(run_dir, self, directory, Start::Boot)?;
            let booted = self.first_boot(&mut qemu, directory);
            qemu.quit()?;
            booted.with_context(|| format!("the console is in {}/console", run_dir.display()))
        })
    }

    fn first_boot(&self, qemu: &mut Qemu, directory: &Path) -> Result<()> {
        let guest = qemu.guest(directory)?;
        guest.wait_for_boot(None)?;
        for script in self.node.prepare {
            guest.sh(script)?;
        }
        guest.sh("sync")?;
        qemu.save()
    }

    /// Copies the base disk and adds `/lab` to it, which debugfs does without privileges.
    fn make_disk(&self, directory: &Path) -> Result<()> {
        let mut random = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        let token = format!("{:032x}", u128::from_ne_bytes(random));
        let mut files = vec![("token".to_owned(), token.as_str()), ("init".to_owned(), INIT)];
        let scripts = self.node.configure.iter().enumerate();
        files.extend(scripts.map(|(index, script)| (format!("configure-{index:02}"), *script)));

        let mut commands = String::from("mkdir lab\ncd lab\n");
        for (name, content) in files {
            fs::write(directory.join(&name), content)?;
            fs::set_permissions(directory.join(&name), fs::Permissions::from_mode(0o700))?;
            writeln!(commands, "write {name} {name}")?;
        }
        for (name, built) in &self.programs {
            writeln!(commands, "cd /lab\nmkdir {name}\ncd {name}")?;
            for file in fs::read_dir(built)? {
                let file = file?;
                let (from, to) = (file.path(), file.file_name());
                writeln!(commands, "write \"{}\" {}", from.display(), to.display())?;
            }
        }
        fs::write(directory.join("commands"), commands)?;
        output_of(
            Command::new("cp")
                .arg("--sparse=always")
                .arg(self.base.join("disk.img"))
                .arg(directory),
        )?;
        let mut debugfs = Command::new("debugfs");
        debugfs.env("PATH", cache::path_with_sbin()).current_dir(directory);
        output_of(debugfs.args(["-w", "-f", "commands", "disk.img"])).map(drop)
    }
}
