//! Has containerd itself read its files, with `containerd config dump`.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Containerd;
use crate::process::Process;
use crate::root::Root;

const DEADLINE: Duration = Duration::from_secs(60);

/// The merged configuration as TOML, or else containerd's reason for refusing it.
pub type Dump = Result<String, String>;

impl Containerd {
    /// The program that a restart would run, which may be newer than the running one.
    pub fn program(&self) -> Option<PathBuf> {
        let started_as = self.launch.arguments.first().map_or("containerd", String::as_str);
        let installed = self.locate(&Root::live(), Path::new(started_as));
        installed.or_else(|| self.launch.process.as_ref().and_then(Process::program))
    }
}

/// Fails if containerd could not be asked.
pub async fn dump(program: &Path, config: &Path) -> Result<Dump> {
    let mut command = tokio::process::Command::new(program);
    // Some releases resolve a relative import from their working directory, which is `/` for a service.
    command
        .arg0("containerd")
        .current_dir("/")
        .arg("--config")
        .arg(config)
        .args(["config", "dump"]);
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(DEADLINE, output).await;
    let output = output.context("`containerd config dump` gave no answer in 60 s")?;
    let output = output.with_context(|| format!("cannot run {}", program.display()))?;
    let code = output.status.code().context("`containerd config dump` was killed")?;
    if code == 0 {
        return Ok(Ok(String::from_utf8_lossy(&output.stdout).into_owned()));
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let panic = said.lines().find(|line| line.starts_with("panic:"));
    Ok(Err(panic.or(said.trim().lines().last()).unwrap_or_default().to_owned()))
}
