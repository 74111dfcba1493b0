//! Keeps a program's answer while its files stay the same. The agent scans every minute, and starting
//! the kubelet or containerd only to ask again would cost more than the rest of `doctor`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// An answer can also depend on a file that we do not know of, as a wrapper script's does.
const LIFETIME: Duration = Duration::from_secs(1800);

/// A file's device, inode, size and time of last change.
type Stamp = (u64, u64, u64, i64, i64);
/// The question, and the files that its answer depends on.
type Key = (String, Vec<Stamp>);

pub struct Remembered<T>(Mutex<BTreeMap<Key, (Instant, T)>>);

impl<T: Clone> Remembered<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// A failure to get an answer is not kept.
    pub async fn or_ask<E>(
        &self,
        question: &str,
        files: &[&Path],
        ask: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let stamp = |path: &&Path| {
            let file = fs::metadata(path).ok()?;
            Some((file.dev(), file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
        };
        let Some(stamps) = files.iter().map(stamp).collect() else { return ask.await };
        let key = (question.to_owned(), stamps);
        if let Ok(mut answers) = self.0.lock() {
            answers.retain(|_, (asked, _)| asked.elapsed() < LIFETIME);
            if let Some((_, answer)) = answers.get(&key) {
                return Ok(answer.clone());
            }
        }
        let answer = ask.await?;
        if let Ok(mut answers) = self.0.lock() {
            answers.insert(key, (Instant::now(), answer.clone()));
        }
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn it_asks_again_after_a_failure_or_a_change() {
        let (file, answers) = (tempfile::NamedTempFile::new().unwrap(), Remembered::new());
        let files = [file.path()];
        let ask = |question, answer: Result<u8, ()>| {
            answers.or_ask(question, &files, async move { answer })
        };
        assert_eq!(ask("a", Err(())).await, Err(()));
        assert_eq!(
            [ask("a", Ok(1)).await, ask("a", Ok(2)).await, ask("b", Ok(3)).await],
            [Ok(1), Ok(1), Ok(3)]
        );
        fs::write(&file, "new").unwrap();
        assert_eq!(ask("a", Ok(4)).await, Ok(4));
    }
}
