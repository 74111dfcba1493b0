//! Lists the words of cgward's own code. `cgward report` writes a stand-in for every other word.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// The crates that name a node's files, or word a finding.
const CRATES: [&str; 9] =
    ["cli", "guard", "host", "inventory", "node", "nri", "policy", "proto", "shim"];

fn main() -> io::Result<()> {
    let mut words = BTreeSet::new();
    for name in CRATES {
        let sources = format!("../{name}/src");
        println!("cargo::rerun-if-changed={sources}");
        collect(Path::new(&sources), &mut words)?;
    }
    let directory = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    fs::write(directory.join("words.txt"), Vec::from_iter(words).join("\n"))
}

fn collect(path: &Path, words: &mut BTreeSet<String>) -> io::Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| collect(&entry?.path(), words));
    }
    if path.extension().is_none_or(|ending| ending != "rs") || path.ends_with("tests.rs") {
        return Ok(());
    }
    let source = fs::read_to_string(path)?;
    let code = source.lines().take_while(|line| *line != "#[cfg(test)]");
    for line in code.filter(|line| !line.trim_start().starts_with("//")) {
        let line = line.replace(r"\n", " ").replace(r"\t", " ");
        for word in line.split(|c: char| !c.is_ascii_alphanumeric()) {
            // serde and `Debug` print a name such as `WouldRepair` whole or in parts.
            let spaced: String = word.chars().flat_map(with_space_if_capital).collect();
            let all = spaced.split(' ').chain([word]).map(str::to_ascii_lowercase);
            words.extend(all.filter(|word| word.starts_with(|c: char| c.is_ascii_alphabetic())));
        }
    }
    Ok(())
}

fn with_space_if_capital(character: char) -> impl Iterator<Item = char> {
    character.is_ascii_uppercase().then_some(' ').into_iter().chain([character])
}
