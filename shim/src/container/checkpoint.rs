//! `Checkpoint`: saving a container with CRIU. `Start` restores one.

use std::fs;
use std::path::PathBuf;

use containerd_shim_protos::api::{CheckpointTaskRequest, Status};
use containerd_shim_protos::shim::oci::CheckpointOptions;
use protobuf::Message;

use super::Container;
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::options::type_name;

const OPTIONS_TYPE: &str = "containerd.runc.v1.CheckpointOptions";

impl Container {
    pub async fn checkpoint(
        &self,
        request: &CheckpointTaskRequest,
        deadline: Deadline,
    ) -> Result<()> {
        let given = &request.options;
        let options = CheckpointOptions::parse_from_bytes(&given.value)
            .ok()
            .filter(|_| given.value.is_empty() || type_name(given) == OPTIONS_TYPE)
            .ok_or_else(|| Error::invalid(format_args!("the options are not {OPTIONS_TYPE}")))?;
        let _change_lock = self.lock_for_change(deadline).await?;
        self.require_status(&[Status::RUNNING, Status::PAUSED], "checkpoint")?;

        let is_temporary = options.work_path.is_empty();
        let work = match is_temporary {
            true => self.bundle.file("work/criu-work"),
            false => PathBuf::from(&options.work_path),
        };
        let mut saved = self.runtime.checkpoint(&request.path, &work, &options, deadline).await;
        if let Err(error) = &mut saved {
            let kept = self.bundle.file("criu-dump.log");
            if fs::copy(work.join("dump.log"), &kept).is_ok() {
                error.message += &format!("; CRIU's log is {}", kept.display());
            }
        }
        if is_temporary {
            let _ = fs::remove_dir_all(work);
        }
        saved
    }
}
