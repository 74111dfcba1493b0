//! `cgward report`: one archive with what someone else needs to understand this node.

mod archive;
mod redact;
mod words;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use cgward_node::root::Entry;
use cgward_node::{Hints, Node, Root, Version};
use cgward_policy::finding::{Finding, Status};
use tokio::process::Command;
use tokio::time::timeout;

use crate::exit::{Exit, Misuse};
use crate::options::{Global, Target};
use crate::report::Report;
use archive::{Archive, Member, TOP};

const ID: &str = "report";
const COMMAND_DEADLINE: Duration = Duration::from_secs(180);
/// What is asked of a running node, and the file that each answer goes into.
const COMMANDS: [(&str, &[&str]); 4] = [
    ("doctor.json", &["doctor", "--output", "json"]),
    ("drift.json", &["drift", "--output", "json"]),
    ("events.json", &["events", "--output", "json"]),
    ("tree.txt", &["tree"]),
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The archive to write
    #[arg(default_value = "cgward-report.tar.gz")]
    file: PathBuf,
    #[command(flatten)]
    target: Target,
}

pub async fn run(args: &Args, global: &Global) -> Result<Exit> {
    let (root, name) = (args.target.root()?, args.file.display());
    if args.file.symlink_metadata().is_ok() {
        return Err(Misuse(format!("{name} exists; remove it, or name another file")).into());
    }
    let archive = Archive::begin(&args.file);
    let mut archive = archive
        .map_err(|error| Misuse(format!("cannot write {name}: {error}; name another file")))?;
    let node = args.target.observe(&root, global).await;
    let hints = Hints {
        address: None,
        containerd_version: Some(node.containerd.version)
            .filter(|_| !node.containerd.is_version_assumed),
        kubelet_version: node.kubelet.as_ref().and_then(|kubelet| kubelet.version),
    };
    // A running node is read as a sysroot too, so that the copy has what `--sysroot` will look for.
    let files = if root.is_live() { Root::under("/") } else { root.clone() };
    let mut findings = Vec::new();
    if !copy_files(&files, &hints, &mut archive).await? {
        let message = "with its files masked, `doctor --sysroot` says something else of this node";
        findings.push(Finding::new(ID, Status::Warn, message).with_remedy("go by its doctor.json"));
    }
    let versions = Path::new(Version::IN_REPORT);
    archive.add(versions, &plain(versions_of(&node, &hints).into()))?;
    for (file, arguments) in &COMMANDS[..if root.is_live() { COMMANDS.len() } else { 1 }] {
        let answer = ask(arguments, &args.target, &hints, global).await;
        let answer = answer.unwrap_or_else(|error| {
            findings.push(Finding::new(ID, Status::Unknown, format!("{file} is empty: {error:#}")));
            Vec::new()
        });
        archive.add(&versions.with_file_name(file), &plain(answer))?;
    }
    archive.finish().with_context(|| format!("cannot write {name}"))?;
    let message = format!("wrote {name}; unpack it, and run `cgward doctor --sysroot {TOP}`");
    findings.push(Finding::new(ID, Status::Pass, message));
    Report::new(findings, ()).print(global.output, Report::findings_text)
}

fn plain(content: Vec<u8>) -> Member {
    Member::File { content, is_executable: false }
}

/// Adds what `doctor` looks at: masked where it reads a file, and empty where it only sees that one
/// is there. Returns whether it says the same of the masked files.
async fn copy_files(root: &Root, hints: &Hints, archive: &mut Archive) -> Result<bool> {
    let recording = root.recording();
    let original = redact::diagnosis(&recording, hints).await;
    let mut accesses = recording.accesses();
    let own = Path::new(Version::IN_REPORT).parent();
    accesses.retain(|path, _| own.is_none_or(|own| !path.starts_with(own)));
    let read = accesses.iter().filter(|(_, is_read)| **is_read).filter_map(|(path, _)| {
        let Ok(Entry::File(text)) = root.entry(path) else { return None };
        Some((path.clone(), text))
    });
    let masked = redact::redact(root.clone(), hints, read.collect()).await?;
    for path in accesses.keys() {
        let Ok(metadata) = fs::symlink_metadata(root.on_host(path)) else { continue };
        let member = match (fs::read_link(root.on_host(path)), masked.staged().get(path)) {
            (Ok(target), _) => Member::Link(target),
            _ if metadata.is_dir() => Member::Directory,
            (_, Some(Entry::File(content))) => {
                Member::File { content: content.clone(), is_executable: root.is_executable(path) }
            }
            _ => Member::File { content: Vec::new(), is_executable: root.is_executable(path) },
        };
        archive.add(path, &member)?;
    }
    Ok(redact::diagnosis(&masked, hints).await == original)
}

fn versions_of(node: &Node, hints: &Hints) -> String {
    let versions = [
        ("cgward", Some(env!("CARGO_PKG_VERSION").to_owned())),
        ("containerd", hints.containerd_version.map(|version| version.to_string())),
        ("kubelet", hints.kubelet_version.map(|version| version.to_string())),
        ("systemd", node.init.systemd_version().map(|version| version.to_string())),
        (
            "linux",
            node.live
                .as_ref()
                .map(|_| rustix::system::uname().release().to_string_lossy().into_owned()),
        ),
    ];
    versions
        .into_iter()
        .filter_map(|(name, version)| Some(format!("{name} {}\n", version?)))
        .collect()
}

/// What another of our commands prints. One that fails prints why, and that is kept too.
async fn ask(
    arguments: &[&str],
    target: &Target,
    hints: &Hints,
    global: &Global,
) -> Result<Vec<u8>> {
    let mut command = Command::new("/proc/self/exe");
    command.args(arguments).kill_on_drop(true);
    if let Some(address) = &global.address {
        command.arg("--address").arg(address);
    }
    if let Some(sysroot) = &target.sysroot {
        command.arg("--sysroot").arg(sysroot);
        command.args(hints.containerd_version.map(|it| format!("--containerd-version={it}")));
        command.args(hints.kubelet_version.map(|it| format!("--kubelet-version={it}")));
    }
    let output =
        timeout(COMMAND_DEADLINE, command.output()).await.context("the command did not end")??;
    Ok(if output.stdout.is_empty() { output.stderr } else { output.stdout })
}
