//! Plants secrets in the files of every fixture, and looks for them in what `report` writes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cgward_node::root::Format;
use cgward_node::{Hints, Node, Root, Version};
use fastrand::Rng;
use serde_json::json;

use super::answers::allowed;
use super::archive::Member;
use super::excerpt::{Excerpt, Reading};
use super::formats::{self, Original};
use super::stand_ins::{Numbers, StandIns};
use cgward_node::doctor::{Facts, examine};

const FIXTURES: [&str; 8] =
    ["every-format", "kubeadm", "kind", "eks", "k3s", "rke2", "k0s", "microk8s"];
const HINTS: Hints = Hints {
    address: None,
    containerd_version: Some(Version(2, 2, 1)),
    kubelet_version: Some(Version(1, 34, 2)),
};
/// How a secret stands among its neighbours. Each `@` becomes its random part.
const SHAPES: [&str; 14] = [
    "@",
    " @ ",
    "\n@\n",
    "@.@",
    " @== ",
    "\"@\"",
    " # @\n",
    " --@=@ ",
    " \\\n@ ",
    "\n@=@\n",
    "\n@ = ['@']\n",
    "\n[@]\n",
    "\n@:\n  - @\n",
    "https://@:@/@",
];

fn copy_of(fixture: &str) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let source = format!("{}/../tests/fixtures/{fixture}/.", env!("CARGO_MANIFEST_DIR"));
    let copied = Command::new("cp").args(["-r", &source]).arg(directory.path()).status();
    assert!(copied.unwrap().success());
    directory
}

/// The secret's random part, and the file with the secret at `position`.
fn planted(bytes: &[u8], position: usize, random: &mut Rng) -> (String, Vec<u8>) {
    let secret: String = std::iter::repeat_with(|| random.alphanumeric()).take(12).collect();
    let shaped = SHAPES[random.usize(..SHAPES.len())].replace('@', &secret);
    (secret, [&bytes[..position], shaped.as_bytes(), &bytes[position..]].concat())
}

/// Whether the text has any half of the secret, in any case.
fn reveals(text: &str, secret: &str) -> bool {
    let (text, secret) = (text.to_lowercase(), secret.to_lowercase());
    (0..=secret.len() / 2).any(|start| text.contains(&secret[start..start + secret.len() / 2]))
}

fn seeded() -> Rng {
    Rng::with_seed(std::env::var("CGWARD_REPORT_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

#[tokio::test]
async fn a_secret_at_any_position_of_any_file_is_not_written() {
    let mut random = seeded();
    for fixture in FIXTURES {
        let directory = copy_of(fixture);
        let root = Root::under(directory.path());
        let Reading { node, originals, .. } = Reading::of(&root, &HINTS).await;
        let writers = formats::Writers::of(&root, &node);
        assert!(originals.len() >= 3, "{fixture}: {:?}", originals.keys());
        for (path, original) in &originals {
            let mut files = originals.clone();
            files.retain(|other, it| {
                other == path || (has_variables(original) && has_variables(it))
            });
            for position in 0..=original.bytes.len() {
                let (secret, text) = planted(&original.bytes, position, &mut random);
                files.get_mut(path).unwrap().bytes = text;
                let written = writers.rewrite(&files, &mut StandIns::default());
                let written = String::from_utf8_lossy(&written[path]);
                assert!(!reveals(&written, &secret), "{fixture}: {path:?}, {position}: {written}");
            }
        }
    }
}

/// Whether what is written of the file depends on other such files.
fn has_variables(file: &Original) -> bool {
    matches!(file.format, Some(Format::Unit | Format::Environment))
}

/// All that the archive of a sysroot would hold: its names, its files and `doctor`'s answer.
async fn archived(root: &Root, excerpt: &mut Excerpt) -> String {
    let node = Node::observe(root, &HINTS).await;
    let answer = json!([examine(&node), Facts::of(&node)]);
    let member = |(path, member): (&PathBuf, &Member)| {
        format!("## {}\n{}", path.display(), String::from_utf8_lossy(&member.content()))
    };
    let files: String = excerpt.members.iter().map(member).collect();
    files + &allowed(answer, Numbers::Harmless, &mut excerpt.stand_ins).to_string()
}

/// `CGWARD_REPORT_STRIDE=1` tries every position, which takes minutes.
#[tokio::test]
async fn with_a_secret_planted_the_archive_gives_the_same_findings_and_none_quotes_it() {
    let stride = std::env::var("CGWARD_REPORT_STRIDE").map_or(50, |it| it.parse().unwrap());
    let (mut random, mut faults) = (seeded(), Vec::new());
    for fixture in FIXTURES {
        let directory = copy_of(fixture);
        let root = Root::under(directory.path());
        for (path, original) in Reading::of(&root, &HINTS).await.originals {
            let bytes = original.bytes;
            for position in (random.usize(..stride)..=bytes.len()).step_by(stride) {
                let (secret, text) = planted(&bytes, position, &mut random);
                fs::write(root.on_host(&path), &text).unwrap();
                let mut excerpt = Excerpt::of(&root, &HINTS).await;
                let differing = excerpt.differing_checks(&HINTS, Path::new("")).await.unwrap();
                let is_revealed = reveals(&archived(&root, &mut excerpt).await, &secret);
                if is_revealed || !differing.is_empty() {
                    let text = String::from_utf8_lossy(&text);
                    faults
                        .push(format!("## {fixture} {path:?} {is_revealed} {differing:?}\n{text}"));
                }
            }
            fs::write(root.on_host(&path), bytes).unwrap();
        }
    }
    assert!(faults.is_empty(), "{}", faults.concat());
}
