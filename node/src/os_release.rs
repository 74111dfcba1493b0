//! The operating system, as its `os-release` file names it.

use crate::launch::parse_environment;
use crate::root::Root;

#[derive(Clone, Debug, Default)]
pub struct OsRelease {
    /// `ID`, then each of `ID_LIKE`.
    ids: Vec<String>,
}

impl OsRelease {
    pub fn read(root: &Root) -> Self {
        let text = root.hint("/etc/os-release").or_else(|| root.hint("/usr/lib/os-release"));
        let mut ids = Vec::new();
        for (name, value) in parse_environment(text.unwrap_or_default().as_bytes()) {
            if name == "ID" || name == "ID_LIKE" {
                ids.extend(value.split_whitespace().map(str::to_owned));
            }
        }
        Self { ids }
    }

    /// Whether it is this system, or derives from it.
    pub fn is_like(&self, id: &str) -> bool {
        self.ids.iter().any(|own| own == id)
    }
}
