//! The checks that `fix` has a remedy for.

mod controllers;
mod driver;
pub mod driver_text;
mod mount_options;
pub mod plan;
mod shutdown;

use crate::{Node, Root};

use self::plan::{FollowUp, Planned};

#[derive(Clone, Copy)]
pub struct Remedy {
    /// Stages the changes on the root.
    pub plan: fn(&Node, &mut Root) -> Planned,
    pub after_undo: fn(&Node) -> FollowUp,
}

pub fn for_check(id: &str) -> Option<Remedy> {
    let remedy = |plan, after_undo| Some(Remedy { plan, after_undo });
    match id {
        "driver-init-system" => remedy(driver::match_init_system, FollowUp::restart_both),
        "driver-agreement" => remedy(driver::match_kubelet, FollowUp::restart_containerd),
        "controllers-available" => remedy(controllers::enable, FollowUp::reload_systemd),
        "controllers-pinned" => remedy(controllers::pin, FollowUp::nothing),
        "cgroup-mount-options" => remedy(mount_options::restore, FollowUp::nothing),
        "shutdown-delay" => remedy(shutdown::raise_delay, FollowUp::reload_logind),
        "shutdown-inhibitor" => remedy(shutdown::retake_lock, FollowUp::restart_kubelet),
        _ => None,
    }
}
