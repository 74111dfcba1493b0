//! The OCI runtime's command line: runc's, which crun and wrappers share.

mod binary;
pub mod failure;
mod invocation;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cgward_guard::container::DEFAULT_RUNTIME_ROOT;
use containerd_shim_protos::shim::oci::CheckpointOptions;
use protobuf::UnknownValueRef;

pub use self::binary::{is_crun, is_sandboxed};
use self::invocation::Invocation;
use crate::bundle::Bundle;
use crate::deadline::Deadline;
use crate::error::{Context, Error, Result};
use crate::options::Options;
use crate::stdio::ProcessEnds;

/// The runtime, as it applies to one container.
pub(crate) struct Runtime {
    binary: PathBuf,
    is_runc_or_crun: bool,
    root: PathBuf,
    id: String,
    bundle: Bundle,
    options: Options,
}

/// The runtime's commands that create a container process.
#[derive(Clone, Copy)]
pub(crate) enum Launch<'a> {
    Create,
    Restore(&'a Checkpoint),
    Exec { process_file: &'a Path },
}

pub(crate) struct Checkpoint {
    pub image: String,
    pub parent: String,
}

impl Runtime {
    pub fn new(options: &Options, namespace: &str, id: &str, bundle: &Bundle) -> Self {
        let binary = binary::path_from(options);
        let root = if options.root.is_empty() { DEFAULT_RUNTIME_ROOT } else { &options.root };
        Self {
            is_runc_or_crun: binary::is_runc_or_crun(binary),
            binary: binary.into(),
            root: Path::new(root).join(namespace),
            id: id.into(),
            bundle: bundle.clone(),
            options: options.clone(),
        }
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Whether this is runc or crun itself. The shim knows how those behave, and skips some calls.
    /// Any other runtime, a wrapper included, gets every call that the stock shim would make.
    pub fn is_runc_or_crun(&self) -> bool {
        self.is_runc_or_crun
    }

    pub fn is_known_to_be_deleted(&self) -> bool {
        self.is_runc_or_crun && self.root.join(&self.id).try_exists().is_ok_and(|exists| !exists)
    }

    fn invoke(&self, verb: &'static str) -> Invocation {
        let mut invocation = Invocation::new(&self.binary, verb);
        invocation.option("--root", &self.root);
        // runc does nothing at all if it cannot open its log.
        if self.bundle.path().is_dir() {
            invocation.log_to(self.bundle.file("log.json"));
        }
        // A removal is worth finishing even if the shim is killed.
        if verb != "delete" {
            invocation.end_with_shim();
        }
        invocation.flag("--systemd-cgroup", self.options.systemd_cgroup).arg(verb);
        invocation
    }

    pub async fn launch(
        &self,
        launch: Launch<'_>,
        pid_file: &Path,
        ends: ProcessEnds,
        deadline: Deadline,
    ) -> Result<()> {
        let mut invocation = match launch {
            Launch::Create => {
                let mut create = self.invoke("create");
                create
                    .option("--bundle", self.bundle.path())
                    .flag("--no-pivot", self.options.no_pivot_root)
                    .flag("--no-new-keyring", self.options.no_new_keyring);
                create
            }
            Launch::Restore(checkpoint) => {
                let work = match self.options.criu_work_path.as_str() {
                    "" => self.bundle.file("work"),
                    path => path.into(),
                };
                let mut restore = self.invoke("restore");
                restore
                    .option("--bundle", self.bundle.path())
                    .option("--image-path", &checkpoint.image)
                    .option("--parent-path", &checkpoint.parent)
                    .option("--work-path", work)
                    .flag("--no-pivot", self.options.no_pivot_root)
                    .arg("--no-subreaper")
                    .arg("--detach");
                restore
            }
            Launch::Exec { process_file } => {
                let mut exec = self.invoke("exec");
                exec.option("--process", process_file).arg("--detach");
                exec
            }
        };
        invocation.option("--pid-file", pid_file);
        invocation
            .option("--console-socket", ends.console_socket.as_deref().unwrap_or("".as_ref()));
        invocation.arg(&self.id);
        invocation.run_attached(ends, deadline).await
    }

    /// Runs a verb that takes only the container's id, such as `start` or `pause`.
    pub async fn run_verb(&self, verb: &'static str, deadline: Deadline) -> Result<()> {
        self.run_with_id(self.invoke(verb), deadline).await.map(drop)
    }

    pub async fn delete(&self, deadline: Deadline) -> Result<()> {
        self.run_verb("delete", deadline).await.or_else(ignore_absence)
    }

    pub async fn force_delete(&self, deadline: Deadline) -> Result<()> {
        let mut invocation = self.invoke("delete");
        invocation.arg("--force");
        self.run_with_id(invocation, deadline).await.map(drop).or_else(ignore_absence)
    }

    pub async fn kill(&self, signal: u32, all: bool, deadline: Deadline) -> Result<()> {
        let mut invocation = self.invoke("kill");
        invocation.flag("--all", all).arg(&self.id).arg(signal.to_string());
        invocation.run(None, deadline).await.map(drop).map_err(
            |error| match failure::means_finished(&error.message) {
                true => Error::already_finished(),
                false => error,
            },
        )
    }

    pub async fn update(&self, resources: &[u8], deadline: Deadline) -> Result<()> {
        let mut invocation = self.invoke("update");
        invocation.option("--resources", "-").arg(&self.id);
        invocation.run(Some(resources), deadline).await.map(drop)
    }

    pub async fn pids(&self, deadline: Deadline) -> Result<Vec<u32>> {
        let mut invocation = self.invoke("ps");
        invocation.option("--format", "json");
        let pids: Option<_> =
            serde_json::from_slice(&self.run_with_id(invocation, deadline).await?)
                .context("read the runtime's list of processes")?;
        Ok(pids.unwrap_or_default())
    }

    /// The container's OCI status: `created`, `running`, `paused` or `stopped`.
    pub async fn status(&self, deadline: Deadline) -> Result<String> {
        #[derive(serde::Deserialize)]
        struct State {
            status: String,
        }
        let json = self.run_with_id(self.invoke("state"), deadline).await?;
        let state: State = serde_json::from_slice(&json).context("read the runtime's state")?;
        Ok(state.status)
    }

    pub async fn checkpoint(
        &self,
        image: &str,
        work: &Path,
        options: &CheckpointOptions,
        deadline: Deadline,
    ) -> Result<()> {
        let mut invocation = self.invoke("checkpoint");
        invocation
            .option("--image-path", image)
            .option("--work-path", work)
            .option("--parent-path", parent_path(options))
            .option("--manage-cgroups-mode", &options.cgroups_mode)
            .flag("--leave-running", !options.exit)
            .flag("--tcp-established", options.open_tcp)
            .flag("--ext-unix-sk", options.external_unix_sockets)
            .flag("--shell-job", options.terminal)
            .flag("--file-locks", options.file_locks);
        for namespace in &options.empty_namespaces {
            invocation.option("--empty-ns", namespace);
        }
        self.run_with_id(invocation, deadline).await.map(drop)
    }

    async fn run_with_id(&self, mut invocation: Invocation, deadline: Deadline) -> Result<Vec<u8>> {
        invocation.arg(&self.id);
        invocation.run(None, deadline).await
    }
}

/// The JSON that the runtime prints about what it supports.
pub(crate) async fn features(options: &Options, deadline: Deadline) -> Result<Vec<u8>> {
    let mut invocation = Invocation::new(binary::path_from(options), "features");
    invocation.arg("features");
    let json = invocation.run(None, deadline).await?;
    serde_json::from_slice::<serde::de::IgnoredAny>(&json)
        .context("read the runtime's features")?;
    Ok(json)
}

/// The earlier checkpoint that this one adds to. containerd 2.4 sends it in a field that
/// containerd-shim-protos does not have.
fn parent_path(options: &CheckpointOptions) -> &OsStr {
    const FIELD_NUMBER: u32 = 10;
    match options.special_fields.unknown_fields().get(FIELD_NUMBER) {
        Some(UnknownValueRef::LengthDelimited(path)) => OsStr::from_bytes(path),
        _ => OsStr::new(""),
    }
}

fn ignore_absence(error: Error) -> Result<()> {
    if failure::means_absent(&error.message) { Ok(()) } else { Err(error) }
}

#[cfg(test)]
mod tests {
    use protobuf::Message;

    use super::*;

    #[test]
    fn a_checkpoints_parent_is_read_from_its_field() {
        let options = CheckpointOptions::parse_from_bytes(b"\x08\x01\x52\x04../1").unwrap();
        assert_eq!(parent_path(&options), "../1");
        assert_eq!(parent_path(&CheckpointOptions::default()), "");
    }
}
