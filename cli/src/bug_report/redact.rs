//! Masks every word of the node's files that `doctor` does not need.
//!
//! No list could name each place where a credential may be. So a word is kept only if masking it
//! changes what `doctor` says.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use cgward_node::root::Entry;
use cgward_node::{Hints, Node, Root};
use serde_json::{Value, json};

use super::words::{self, Word};
use crate::doctor::{Facts, examine};

/// What has not been tried by then is masked.
const DEADLINE: Duration = Duration::from_secs(120);

pub async fn diagnosis(root: &Root, hints: &Hints) -> Value {
    let node = Node::observe(root, hints).await;
    json!([examine(&node), Facts::of(&node)])
}

/// Returns `root` with a masked copy of each of `files` staged.
pub async fn redact(mut root: Root, hints: &Hints, files: Vec<(PathBuf, Vec<u8>)>) -> Result<Root> {
    let began = Instant::now();
    let mut open = Vec::new();
    for (path, mut text) in files {
        // UTF-16, say. Its words cannot be told apart, so none is kept.
        if text.contains(&0) {
            text.clear();
        }
        let (secrets, others): (Vec<Word>, _) =
            words::values(&text).into_iter().partition(|word| word.is_secret);
        words::mask(&mut text, &secrets);
        root.stage(&path, Entry::File(text.clone()))?;
        open.push((path, text, others));
    }
    let expected = diagnosis(&root, hints).await;
    for (path, mut text, others) in open {
        let mut groups = vec![&others[..]];
        while let Some(group) = groups.pop().filter(|group| !group.is_empty()) {
            let mut trial = text.clone();
            words::mask(&mut trial, group);
            root.stage(&path, Entry::File(trial.clone()))?;
            if began.elapsed() > DEADLINE || diagnosis(&root, hints).await == expected {
                text = trial;
            } else if group.len() > 1 {
                let (first, second) = group.split_at(group.len() / 2);
                groups.extend([second, first]);
            }
        }
        root.stage(&path, Entry::File(text))?;
    }
    Ok(root)
}
