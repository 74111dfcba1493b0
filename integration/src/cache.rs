//! What the lab downloads and builds, kept between runs and shared by all checkouts.

use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, io};

use anyhow::{Context, Result, ensure};

use crate::scenario::skip;

/// The `integration` directory of the checkout that this program was built from.
pub fn source_dir() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn root() -> Result<PathBuf> {
    let root = match (env::var_os("CGWARD_LAB_CACHE"), env::var_os("XDG_CACHE_HOME")) {
        (Some(directory), _) => std::path::absolute(directory)?,
        (None, Some(caches)) => Path::new(&caches).join("cgward-lab"),
        (None, None) => env::home_dir().context("HOME is not set")?.join(".cache/cgward-lab"),
    };
    fs::create_dir_all(&root).with_context(|| format!("creating {}", root.display()))?;
    Ok(root)
}

pub fn fingerprint(inputs: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// Locks `path`, calling `on_wait` first if another process holds it.
pub fn lock(path: &Path, on_wait: impl FnOnce()) -> Result<File> {
    let file = File::options().create(true).append(true).open(path);
    let file = file.with_context(|| format!("opening {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            on_wait();
            file.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error.into()),
    }
    Ok(file)
}

/// The directory `name`, filled by `build` unless an earlier run completed it.
pub fn entry(name: &str, build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let root = root()?;
    let directory = root.join(name);
    let _building = lock(&root.join(format!("{name}.lock")), || {
        eprintln!("lab: waiting for another run to build {name}");
    })?;
    if !directory.exists() {
        eprintln!("lab: building {name}");
        let started = Instant::now();
        let partial = root.join(format!("{name}.partial"));
        // An interrupted mmdebstrap can leave the host's /dev/shm mounted in here.
        output_of(Command::new("rm").args(["-rf", "--one-file-system"]).arg(&partial))
            .with_context(|| {
                format!(
                    "unmount what an earlier build left in {}, and remove it",
                    partial.display()
                )
            })?;
        fs::create_dir(&partial)?;
        build(&partial).with_context(|| format!("building {name}"))?;
        fs::rename(&partial, &directory)?;
        eprintln!("lab: built {name} in {} s", started.elapsed().as_secs());
    }
    Ok(directory)
}

/// Runs a program of the host to its end and returns its output; failure carries its errors.
pub fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("running {program}; `make setup` installs it"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program}: {}\n{}", output.status, errors.trim_end());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// `PATH` with the directories where Debian keeps the filesystem tools.
pub fn path_with_sbin() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

/// A script under `recipes/` that fills a directory. It runs again only when it is edited.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    /// The script's first argument, and the directory under `/lab` that a guest finds the result in.
    pub name: &'static str,
    /// The script's second argument, such as a version.
    pub variant: &'static str,
    /// The script, then any file that it reads, relative to `integration/`.
    pub sources: &'static [&'static str],
    /// A program that `make setup` cannot install. Without it, what needs the recipe is skipped.
    pub optional_tool: Option<&'static str>,
}

const GO: &[&str] = &["recipes/go-programs.sh"];
pub const TRIXIE: Recipe = Recipe::new("trixie", &["recipes/debian.sh"]);
pub const BOOKWORM: Recipe = Recipe::new("bookworm", &["recipes/debian.sh"]);
pub const QEMU: Recipe = Recipe::new("qemu", &["recipes/qemu.sh"]);
pub const AGENT: Recipe = Recipe::new("agent", &["recipes/agent.sh", "guest/agent.rs"]);
pub const CRICTL: Recipe = Recipe::new("crictl", GO).of("v1.34.0");
pub const CRITEST: Recipe = Recipe::new("critest", GO).of("v1.34.0");
pub const CONTAINERD_2: Recipe = Recipe::new("containerd", GO).of("v2.3.4");
pub const CONTAINERD_2_0: Recipe = Recipe::new("containerd-2.0", GO).of("v2.0.14");
pub const CONTAINERD_2_2: Recipe = Recipe::new("containerd-2.2", GO).of("v2.2.10");
pub const CONTAINERD_2_4: Recipe = Recipe::new("containerd-2.4", GO).of("v2.4.2");
pub const RUNC_1_4: Recipe = Recipe::new("runc", GO).of("v1.4.1");
pub const RUNC_1_5: Recipe = Recipe::new("runc-1.5", GO).of("v1.5.3");
pub const RUNC_1_6: Recipe = Recipe::new("runc-1.6", GO).of("v1.6.1");
pub const KUBELET: Recipe =
    Recipe { optional_tool: Some("micromamba"), ..Recipe::new("kubelet", &["recipes/kubelet.sh"]) };

impl Recipe {
    pub const fn new(name: &'static str, sources: &'static [&'static str]) -> Self {
        Self { name, variant: "", sources, optional_tool: None }
    }

    pub const fn of(self, variant: &'static str) -> Self {
        Self { variant, ..self }
    }

    pub fn build(&self) -> Result<PathBuf> {
        let sources: Vec<_> = self.sources.iter().map(|path| source_dir().join(path)).collect();
        let texts = sources.iter().map(fs::read).collect::<io::Result<Vec<_>>>()?;
        entry(&format!("{}-{}", self.name, fingerprint((texts, self.variant))), |directory| {
            let path = path_with_sbin();
            if let Some(tool) = self.optional_tool
                && !env::split_paths(&path).any(|directory| directory.join(tool).exists())
            {
                return Err(skip(format!("{} comes from {tool}, which is missing", self.name)));
            }
            let mut script = Command::new("sh");
            script
                .arg(&sources[0])
                .args([self.name, self.variant])
                .current_dir(directory)
                .env("PATH", path);
            output_of(&mut script).map(drop)
        })
    }
}
