//! Holds `doctor --sysroot` to `containerd config dump`, for each series of containerd.
//!
//! Both only read files, so they run on this machine, where that takes milliseconds.

pub mod trees;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cache::{self, Recipe, output_of};
use crate::prelude::*;
use crate::product::ProductSource;
use trees::Tree;

/// Debian's programs come out of a node's disk. The first three are built for `make test` anyway.
const SERIES: [Recipe; 6] = [
    cache::BOOKWORM,
    cache::TRIXIE,
    cache::CONTAINERD_2,
    cache::CONTAINERD_2_0,
    cache::CONTAINERD_2_2,
    cache::CONTAINERD_2_4,
];
const SHOWN_DISAGREEMENTS: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// 500 trees for every series, in place of 100 for three
    #[arg(long)]
    long: bool,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    source: ProductSource,
}

/// The default handler's name, and each handler's type with whether it uses systemd. `None` if
/// containerd refuses the files, or if they do not define the default handler.
type Reading = Option<(String, BTreeMap<String, (String, bool)>)>;

/// Returns whether all readings agree.
pub fn run(options: &Options) -> Result<bool> {
    let directory = tempfile::tempdir()?;
    let cgward = options.source.load()?.unpack_tool(directory.path())?;
    let (series, rounds) = if options.long { (&SERIES[..], 500) } else { (&SERIES[..3], 100) };
    let mut agrees = true;
    for recipe in series {
        let containerd = program_of(recipe, directory.path())?;
        let version = version_of(recipe, &containerd)?;
        let mut random = fastrand::Rng::with_seed(options.seed);
        let (mut refused, mut disagreements) = (0, 0);
        for round in 0..rounds {
            let scratch = tempfile::tempdir_in(directory.path())?;
            let files = scratch.path().join("files");
            let tree = Tree::with_misspellings(&mut random, &files, version.starts_with('2'));
            tree.write(Path::new("/"))?;
            let (theirs, said) = dumped(&containerd, &tree, version.starts_with('2'))?;
            let (ours, found) = diagnosed(&cgward, &version, &tree, &scratch.path().join("root"))?;
            refused += usize::from(theirs.is_none());
            disagreements += usize::from(ours != theirs);
            if ours != theirs && disagreements <= SHOWN_DISAGREEMENTS {
                println!(
                    "tree {round}:\n{tree}containerd: {theirs:?} {said}\ndoctor: {ours:?} {found}\n"
                );
            }
        }
        println!(
            "containerd {version}: {rounds} trees, {refused} refused, {disagreements} disagreements"
        );
        ensure!((1..rounds).contains(&refused), "the trees must be of both kinds");
        agrees &= disagreements == 0;
    }
    Ok(agrees)
}

fn program_of(recipe: &Recipe, directory: &Path) -> Result<PathBuf> {
    let built = recipe.build()?;
    if !built.join("disk.img").exists() {
        return Ok(built.join("containerd"));
    }
    let program = directory.join(recipe.name);
    let mut debugfs = Command::new("debugfs");
    debugfs.env("PATH", cache::path_with_sbin()).current_dir(directory);
    output_of(
        debugfs
            .args(["-R", &format!("dump -p /usr/bin/containerd {}", recipe.name)])
            .arg(built.join("disk.img")),
    )?;
    Ok(program)
}

fn version_of(recipe: &Recipe, containerd: &Path) -> Result<String> {
    let said = output_of(Command::new(containerd).arg("--version"))?;
    let version = said.split([' ', '~', '+']).nth(2).context("containerd gave no version")?;
    Ok(recipe.variant.strip_prefix('v').unwrap_or(version).to_owned())
}

fn dumped(containerd: &Path, tree: &Tree, is_second: bool) -> Result<(Reading, String)> {
    let mut command = Command::new(containerd);
    let output = command
        .current_dir("/")
        .arg("--config")
        .arg(tree.root_file())
        .args(["config", "dump"])
        .output()?;
    let said =
        String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default().to_owned();
    if !output.status.success() {
        return Ok((None, said));
    }
    let dump: Value = toml::from_str(&String::from_utf8(output.stdout)?)?;
    let plugin =
        if is_second { "io.containerd.cri.v1.runtime" } else { "io.containerd.grpc.v1.cri" };
    let table = &dump["plugins"][plugin]["containerd"];
    let handlers = table["runtimes"].as_object().into_iter().flatten().map(|(name, handler)| {
        let kind = text(&handler["runtime_type"]);
        let is_systemd = kind == trees::RUNC && handler["options"]["SystemdCgroup"] == true;
        (name.clone(), (kind, is_systemd))
    });
    let (default, handlers) =
        (text(&table["default_runtime_name"]), handlers.collect::<BTreeMap<_, _>>());
    Ok((handlers.contains_key(&default).then_some((default, handlers)), said))
}

fn diagnosed(
    cgward: &Path,
    version: &str,
    tree: &Tree,
    sysroot: &Path,
) -> Result<(Reading, String)> {
    tree.write(sysroot)?;
    let units = sysroot.join("etc/systemd/system");
    fs::create_dir_all(&units)?;
    let unit =
        format!("[Service]\nExecStart=/bin/containerd --config {}\n", tree.root_file().display());
    fs::write(units.join("containerd.service"), unit)?;
    let mut command = Command::new(cgward);
    command
        .args(["doctor", "--output", "json", "--containerd-version", version, "--sysroot"])
        .arg(sysroot);
    let report: Value = serde_json::from_slice(&command.output()?.stdout)?;
    let findings = report["findings"].as_array().context("no findings")?.iter();
    let failures: Vec<_> =
        findings.filter(|it| it["id"] == "containerd-config" && it["status"] == "fail").collect();
    let reading = reading_of(&report["node"]);
    ensure!(
        reading.is_some() || !failures.is_empty(),
        "doctor has no handlers, and does not say why:\n{tree}"
    );
    Ok((reading, json!(failures).to_string()))
}

/// Takes the handlers from the facts in doctor's report.
pub fn reading_of(node: &Value) -> Reading {
    let handlers = node["handlers"].as_array()?;
    let default = handlers.iter().find(|handler| handler["default"] == true)?;
    let handlers = handlers
        .iter()
        .map(|it| (text(&it["name"]), (text(&it["runtime_type"]), it["driver"] == "systemd")));
    Some((text(&default["name"]), handlers.collect()))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
