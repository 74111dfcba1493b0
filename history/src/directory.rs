//! Finds and reads the history's files.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cgward_host::files::read_limited;
use cgward_policy::finding::Subject;
use cgward_policy::text::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::PodHistory;

pub(crate) const MAX_FILE_BYTES: usize = 1 << 20;
pub(crate) const REACH: &str = "reach.json";
const EXTENSION: &str = ".jsonl";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
/// Three parts of this length fit into a file's name.
const LONGEST_PART: usize = 80;

#[derive(Clone, Debug)]
pub struct History(PathBuf);

/// The time in which an agent has been watching, with no gap of hours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    pub(crate) version: u32,
    pub since: Timestamp,
    pub until: Timestamp,
}

impl History {
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        Self(directory.into())
    }

    pub fn directory(&self) -> &Path {
        &self.0
    }

    /// `NAMESPACE_POD_UID.jsonl`, so that a pod is found by its name without reading any file.
    pub fn file_name(uid: &str, subject: &Subject) -> String {
        let [namespace, pod] =
            [&subject.namespace, &subject.pod].map(|it| it.as_deref().unwrap_or_default());
        [namespace, pod, uid].map(part).join("_") + EXTENSION
    }

    /// The files of the pods whose names may begin so.
    pub fn files(&self, start_of_pod: &str) -> io::Result<Vec<String>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(|error| naming(&self.0, &error))?,
        };
        let (start, mut names) = (part(start_of_pod), Vec::new());
        for entry in entries {
            let name = entry?.file_name().into_string().unwrap_or_default();
            if parts_of(&name).is_some_and(|[_, pod, _]| pod.starts_with(&start)) {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// Whether the pod with this uid has a file, under any name.
    pub fn has_uid(&self, uid: &str) -> bool {
        let is_its_own = |name: &String| parts_of(name).is_some_and(|[.., own]| own == part(uid));
        self.files("").is_ok_and(|names| names.iter().any(is_its_own))
    }

    /// Without what is too old. `None` if there is no such file.
    pub fn read(&self, file_name: &str, now: SystemTime) -> io::Result<Option<PodHistory>> {
        let path = self.0.join(file_name);
        let mut history = match read_limited(&path, MAX_FILE_BYTES) {
            Err(error)
                if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) =>
            {
                return Ok(None);
            }
            bytes => PodHistory::parse(&bytes.map_err(|error| naming(&path, &error))?),
        };
        if let Some([.., uid]) = parts_of(file_name).filter(|_| history.uid.is_empty()) {
            uid.clone_into(&mut history.uid);
        }
        history.expire(now);
        Ok(Some(history))
    }

    /// `None` if no agent has kept a history here.
    pub fn reach(&self) -> Option<Reach> {
        serde_json::from_slice(&read_limited(&self.0.join(REACH), MAX_FILE_BYTES).ok()?).ok()
    }
}

fn part(name: &str) -> String {
    utf8_percent_encode(name, ESCAPED).flat_map(str::chars).take(LONGEST_PART).collect()
}

/// The namespace, the pod and the uid. `None` for a file that is no pod's.
pub(crate) fn parts_of(file_name: &str) -> Option<[&str; 3]> {
    let mut parts = file_name.strip_suffix(EXTENSION)?.split('_');
    [parts.next()?, parts.next()?, parts.next()?].into()
}

pub(crate) fn naming(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
