//! Gathers what the causes are decided from. `why` and the agent both come through here.

pub mod logs;
pub mod running;
pub mod runs;

use crate::Sources;

impl Sources {
    pub(crate) fn boot_id(&self) -> String {
        self.kernel_file("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
    }
}
