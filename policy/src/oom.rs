//! An OOM kill, and whose limit caused it.

use std::time::Duration;

use crate::finding::{Finding, Status};
use crate::level::Level;
use crate::quantity;

/// The id of its finding and of its event.
pub const OOM_KILLED: &str = "oom-killed";

/// One killed process, as far as it is known. The kernel always logs its pid and name before it can
/// exit. The rest comes from a report, which the kernel leaves out when it is rate limiting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Kill {
    pub pid: i32,
    pub process: Option<String>,
    pub since_boot: Option<Duration>,
    pub victim_cgroup: Option<String>,
    pub scope: Option<OomScope>,
    /// The memory limit of the scope's cgroup at that moment.
    pub limit: Option<u64>,
    /// Only the NUMA nodes were full to which a cpuset or a memory policy bound the one who asked.
    pub is_of_numa_nodes: bool,
}

/// Whose memory ran out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OomScope {
    Node,
    Cgroup(String),
}

/// The container of a killed process.
#[derive(Clone, Copy, Debug)]
pub struct Victim<'a> {
    pub cgroup: &'a str,
    pub memory_limit: Option<u64>,
    /// No other container runs in its pod, but for the sandbox.
    pub is_alone: bool,
}

impl Kill {
    /// Whose limit fired, if the kernel has shown that.
    ///
    /// A pod of one container has that container's limit too, and reaches it first because it also
    /// pays for the sandbox. The limit to change is then still the container's.
    pub fn level(&self, victim: Victim<'_>) -> Option<Level> {
        let OomScope::Cgroup(path) = self.scope.as_ref()? else { return Some(Level::Node) };
        // The kernel rounds a limit down to whole pages, which have at most this size.
        const PAGE: u64 = 64 << 10;
        let limits = self.limit.zip(victim.memory_limit);
        let is_same = limits.is_some_and(|(fired, own)| fired <= own && own - fired < PAGE);
        Some(match Level::of(path, victim.cgroup) {
            Level::Pod if is_same && victim.is_alone => Level::Container,
            level => level,
        })
    }

    /// Says which process was killed and why, and what to change.
    pub fn finding(&self, victim: Victim<'_>, status: Status) -> Finding {
        let level = self.level(victim);
        let fired = match &self.scope {
            Some(OomScope::Cgroup(path)) => Some(path.as_str()),
            _ => None,
        };
        let limit = self.limit.or(victim.memory_limit.filter(|_| level == Some(Level::Container)));
        let amount = limit.map(|limit| format!(" of {}", quantity::bytes(limit)));
        let cause = match (level, fired) {
            (Some(level), Some(_)) => {
                format!("{} memory limit{} fired", level.owner(), amount.unwrap_or_default())
            }
            (Some(_), None) if self.is_of_numa_nodes => {
                "some of the node's NUMA nodes ran out of memory".to_owned()
            }
            (Some(_), None) => "the node ran out of memory".to_owned(),
            (None, _) => "the kernel does not show whose limit fired".to_owned(),
        };
        let remedy = match level {
            Some(Level::Container) | None => {
                "raise the container's memory limit, resources.limits.memory, or use less"
            }
            Some(Level::Pod) => {
                "raise the pod's memory limit; if the pod did not ask for this one, `cgward drift` shows that"
            }
            Some(_) if self.is_of_numa_nodes => {
                "the others may have had room; widen the cpuset.mems or the memory policy that binds \
                 processes to these, or run fewer on them"
            }
            Some(_) => {
                "raise the memory requests of the pods that use more than they request, or run fewer here; \
                 `cgward drift` shows a limit that the kubelet did not set"
            }
        };
        let process = match &self.process {
            Some(name) => format!("{name} (pid {})", self.pid),
            None => "a process".to_owned(),
        };
        let bound_by = match level {
            Some(Level::Container) if fired.map(Level::above) == Some(Level::Pod) => {
                Some(victim.cgroup)
            }
            _ => fired,
        };
        let message = format!("the kernel killed {process}: {cause}");
        Finding {
            level,
            cgroup: Some(victim.cgroup.to_owned()),
            bound_by: bound_by.map(str::to_owned),
            ..Finding::new(OOM_KILLED, status, message).with_remedy(remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "/kubepods/burstable/pod1";
    const OWN: &str = "/kubepods/burstable/pod1/a";

    fn said(scope: Option<OomScope>, mebibytes: u64, is_alone: bool) -> (String, Option<String>) {
        let process = Some("dd".into());
        let kill = Kill { pid: 7, process, scope, limit: Some(mebibytes << 20), ..Kill::default() };
        let victim = Victim { cgroup: OWN, memory_limit: Some((24 << 20) + 1), is_alone };
        let Finding { message, bound_by, .. } = kill.finding(victim, Status::Warn);
        (message.strip_prefix("the kernel killed dd (pid 7): ").unwrap().to_owned(), bound_by)
    }

    #[test]
    fn the_limit_that_fired_is_named() {
        for (path, mebibytes, is_alone, whose, bound_by) in [
            (OWN, 24, false, "container's", OWN),
            (POD, 24, true, "container's", OWN),
            (POD, 24, false, "pod's", POD),
            (POD, 20, true, "pod's", POD),
            ("/kubepods/burstable", 24, true, "QoS class's", "/kubepods/burstable"),
            ("/kubepods", 300, true, "node's", "/kubepods"),
        ] {
            assert_eq!(
                said(Some(OomScope::Cgroup(path.into())), mebibytes, is_alone),
                (format!("the {whose} memory limit of {mebibytes}Mi fired"), Some(bound_by.into()))
            );
        }
        assert_eq!(
            said(Some(OomScope::Node), 0, true),
            ("the node ran out of memory".into(), None)
        );
        assert_eq!(said(None, 0, true).0, "the kernel does not show whose limit fired");
    }
}
