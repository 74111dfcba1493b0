//! Loads the configuration file.

use std::io;
use std::path::{Path, PathBuf};

use cgward_policy::config::{Config, ConfigError, MAX_CONFIG_BYTES};
use cgward_policy::verdict::{Judge, Note};

use crate::files::{Files, LiveFiles};

pub const CONFIG_PATH: &str = "/etc/cgward/config.toml";

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{}: {source}", path.display())]
    Broken { path: PathBuf, source: ConfigError },
}

/// The file's settings, or the defaults where there is no file.
pub fn load(path: &Path) -> Result<Config, LoadError> {
    load_from(&LiveFiles, path)
}

fn load_from(files: &dyn Files, path: &Path) -> Result<Config, LoadError> {
    let broken = |source| LoadError::Broken { path: path.to_owned(), source };
    match files.read(path, MAX_CONFIG_BYTES) {
        Ok(bytes) => Config::parse(&bytes).map_err(broken),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Config::default()),
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
            Err(broken(ConfigError::TooLarge))
        }
        Err(source) => Err(LoadError::Unreadable { path: path.to_owned(), source }),
    }
}

/// The judge of one create or update. With a broken file it only audits, and says so.
/// The file is read anew each time, so that a change needs no restart.
pub fn judge(files: &dyn Files) -> Judge {
    load_from(files, Path::new(CONFIG_PATH)).map(Judge::new).unwrap_or_else(|error| {
        let mut judge = Judge::new(Config::audit());
        judge.notes.push(Note::unknown(
            "config",
            &format!("{error}; every rule only audits until that is corrected"),
        ));
        judge
    })
}
