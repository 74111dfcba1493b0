//! The whole state of the simulated node.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use cgward_host::record::Event;

use crate::faults::Injection;
use crate::kernel::{Kernel, Knob};
use crate::runtime::{Request, RuntimeState};
use crate::systemd::Systemd;

pub const NAMESPACE: &str = "k8s.io";

#[derive(Clone, Debug)]
pub struct Container {
    pub id: String,
    pub pid: i32,
    pub state: RuntimeState,
    /// containerd's copy of the resources.
    pub stored: Request,
    /// What was last asked for, by whatever way. Only the checks know this.
    pub asked: Request,
    /// Where its process is, if not in its cgroup.
    pub moved_to: Option<String>,
    pub is_sandboxed: bool,
}

/// A change that cgward has made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub path: String,
    /// `None` for a call that sets the properties of the cgroup's unit.
    pub file: Option<String>,
    /// The number of its operation within the step.
    pub operation: usize,
}

#[derive(Clone, Debug)]
pub struct World {
    pub kernel: Kernel,
    pub systemd: Systemd,
    pub containers: Vec<Container>,
    /// All files but those of cgroups, units, `/proc` and runc.
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    pub claimed: BTreeSet<PathBuf>,
    pub watched: BTreeSet<(String, Knob)>,
    pub has_inotify_event: bool,
    pub rivals: BTreeMap<(String, Knob), u64>,
    pub events: Vec<Event>,
    pub changes: Vec<Change>,
    pub clock: Duration,
    pub injection: Injection,
}

impl World {
    pub fn new(kernel: Kernel, systemd: Systemd) -> Self {
        Self {
            kernel,
            systemd,
            containers: Vec::new(),
            files: BTreeMap::new(),
            claimed: BTreeSet::new(),
            watched: BTreeSet::new(),
            has_inotify_event: false,
            rivals: BTreeMap::new(),
            events: Vec::new(),
            changes: Vec::new(),
            clock: Duration::ZERO,
            injection: Injection::default(),
        }
    }

    /// The cgroup with a container's limits.
    pub fn cgroup_of(&self, container: &Container) -> String {
        container.state.cgroup()
    }

    /// Lets the other processes run, as they do whenever cgward waits.
    pub fn tick(&mut self) {
        self.systemd.run_queue(&mut self.kernel);
        for ((path, knob), &value) in &self.rivals {
            if self.kernel.cgroups.get(path).is_some_and(|cgroup| cgroup.values[knob] != value) {
                let _ = self.kernel.write(path, &[(*knob, value)]);
            }
        }
        self.deliver_inotify_events();
    }

    pub fn deliver_inotify_events(&mut self) {
        let modified = std::mem::take(&mut self.kernel.modified);
        self.has_inotify_event |= modified.iter().any(|file| self.watched.contains(file));
    }

    pub fn note_change(&mut self, path: &str, file: Option<&str>) {
        let (path, file) = (path.to_owned(), file.map(str::to_owned));
        self.changes.push(Change { path, file, operation: self.injection.operations });
    }

    /// Whether the runtime's update succeeds.
    pub fn run_update(
        &mut self,
        index: usize,
        given: &Request,
        fails_after: Option<usize>,
    ) -> bool {
        let state = &mut self.containers[index].state;
        state.update(&mut self.kernel, &mut self.systemd, given, fails_after).is_ok()
    }
}
