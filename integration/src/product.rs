//! The two programs under test: built from this checkout for the guest, or taken from a directory.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cache;
use crate::guest::Guest;
use crate::nodes::Node;

const INSTALLED: &str = "/lab/installed";
/// The parts of the checkout that go into no program, package or chart.
const NOT_SHIPPED: [&str; 11] = [
    ".ci",
    ".github",
    "CHANGELOG.md",
    "Makefile",
    "README.md",
    "docs",
    "fuzz",
    "integration",
    "sim",
    "tests",
    "*/tests/*",
];

/// The file names of the shim and the node tool.
pub const PROGRAMS: [&str; 2] = ["containerd-shim-cgward-v2", "cgward"];

// Where the programs under test come from. clap would print a doc comment as a command's help.
#[derive(clap::Args)]
pub struct ProductSource {
    /// Test the release build, not the one that is quick to compile
    #[arg(long)]
    release: bool,
    /// Test the shim and cgward in this directory, such as an earlier release's, and build nothing
    #[arg(long, value_name = "DIR", conflicts_with = "release")]
    programs: Option<PathBuf>,
}

impl ProductSource {
    pub fn load(&self) -> Result<Product> {
        match &self.programs {
            Some(directory) => Product::in_directory(directory),
            None => Product::build(self.release),
        }
    }

    /// What tells this build from others. That of a checkout is the same on every machine, although
    /// the programs may differ there in the paths that the compiler has put into them.
    pub fn build_id(&self, product: &Product) -> Result<String> {
        if self.programs.is_some() {
            return Ok(product.fingerprint.clone());
        }
        let root = cache::source_dir().join("..");
        let mut git = Command::new("git");
        git.current_dir(&root).args(["ls-files", "--cached", "--others", "--exclude-standard"]);
        let listing = cache::output_of(git.args(NOT_SHIPPED.map(|path| format!(":!{path}"))))?;
        let names: BTreeSet<_> = listing.lines().collect();
        let files: Vec<_> =
            names.iter().map(|name| (name, fs::read(root.join(name)).ok())).collect();
        let compiler = cache::output_of(Command::new("rustc").current_dir(&root).arg("--version"))?;
        Ok(cache::fingerprint((files, compiler, self.release)))
    }
}

/// Held in memory, so that a later build cannot change them in the middle of a run.
pub struct Product {
    programs: Vec<(String, Vec<u8>)>,
    pub fingerprint: String,
}

impl Product {
    pub fn in_directory(directory: &Path) -> Result<Self> {
        Self::read(PROGRAMS.map(|name| directory.join(name)))
    }

    pub fn build(release: bool) -> Result<Self> {
        Self::read(Self::compile(release, &[])?)
    }

    /// The third program of the chart's image. Few scenarios need it, and it is slow to compile.
    pub fn publisher() -> Result<PathBuf> {
        let mut built = Self::compile(true, &["--package", "cgward-publisher"])?;
        built.pop().context("cargo named no program")
    }

    fn compile(release: bool, selection: &[&str]) -> Result<Vec<PathBuf>> {
        let output = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
            .current_dir(cache::source_dir().join(".."))
            .args(["build", "--target", "x86_64-unknown-linux-musl"])
            .args(["--profile", if release { "release" } else { "lab" }])
            .args(selection)
            .arg("--message-format=json-render-diagnostics")
            .stderr(Stdio::inherit())
            .output()
            .context("running cargo")?;
        ensure!(output.status.success(), "the programs did not build");
        let mut paths = Vec::new();
        for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>() {
            paths.extend(message?["executable"].as_str().map(PathBuf::from));
        }
        Ok(paths)
    }

    fn read(paths: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let mut programs = Vec::new();
        for path in paths {
            let name = path.file_name().context("a program without a name")?;
            let content = fs::read(&path).with_context(|| format!("reading {}", path.display()))?;
            programs.push((format!("/usr/local/bin/{}", name.display()), content));
        }
        programs.sort();
        Ok(Self { fingerprint: cache::fingerprint(&programs), programs })
    }

    /// Writes the node tool into a directory of this machine, and returns its path.
    pub fn unpack_tool(&self, directory: &Path) -> Result<PathBuf> {
        let tool = self.programs.iter().find(|(path, _)| path.ends_with("/cgward"));
        let path = directory.join("cgward");
        fs::write(&path, &tool.context("the node tool was not built")?.1)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        Ok(path)
    }

    pub fn install(&self, guest: &Guest, node: &Node) -> Result<()> {
        if guest.read_optional(INSTALLED)?.as_ref() != Some(&self.fingerprint) {
            for (path, content) in &self.programs {
                guest.write_program(path, content)?;
            }
            guest.sh(format!("{}\necho {} >{INSTALLED}", node.after_install, self.fingerprint))?;
        }
        Ok(())
    }
}
