//! Has the runtime create a process, connects its stdio and watches for its exit.

use std::path::Path;

use super::Container;
use super::process::Process;
use crate::bundle::read_pid;
use crate::deadline::Deadline;
use crate::error::Result;
use crate::launch::socket;
use crate::reaper::{self, Adoption, Child};
use crate::runtime::Launch;
use crate::stdio::{self, Owner, Streams};

impl Container {
    /// `id` is the exec's, or for init the container's. On failure, no process, pipe or logger is left.
    pub(super) async fn spawn(
        &self,
        id: &str,
        process: &Process,
        launch: Launch<'_>,
        pid_file: &Path,
        deadline: Deadline,
    ) -> Result<(Child, Streams)> {
        let options = self.runtime.options();
        let owner = Owner {
            namespace: &self.shared.namespace,
            id,
            uid: options.io_uid,
            gid: options.io_gid,
            socket_directory: socket::directory_of(&self.shared.socket),
        };
        let (ends, prepared) = stdio::prepare(&process.stdio, &owner, deadline).await?;

        let _ = std::fs::remove_file(pid_file);
        let adoption = Adoption::begin();
        let launched = self.runtime.launch(launch, pid_file, ends, deadline).await;
        // A runtime that failed may still have created the process, which must then be killed.
        let child = read_pid(pid_file).map(|pid| adoption.adopt(pid));
        let pid = child.as_ref().map(|child| child.pid).ok();
        let connected = async {
            launched?;
            Ok((child?, prepared.connect(deadline).await?))
        };
        connected.await.inspect_err(|_| {
            if let Some(pid) = pid {
                let _ = reaper::send_signal(pid, libc::SIGKILL);
            }
        })
    }
}
