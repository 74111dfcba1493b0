//! The whole state of the simulated node.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use cgward_host::config::CONFIG_PATH;
use cgward_policy::event::Event;

use crate::faults::Injection;
use crate::kernel::{Kernel, Knob, MAX};
use crate::pod::Pod;
use crate::runtime::{Request, RuntimeState};
use crate::systemd::Systemd;

pub const NAMESPACE: &str = "k8s.io";
pub const SERVICE: &str = "/system.slice/other.service";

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
    /// An update has failed, and may have left its values in the unit.
    pub has_failed_update: bool,
}

/// A change that cgward has made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub path: String,
    /// `None` for a call that sets the properties of the cgroup's unit.
    pub file: Option<String>,
    /// The number of its operation within the step.
    pub operation: usize,
    pub time: Duration,
    pub has_killed: bool,
    /// The cgroup had the memory limit that was asked of it, and has lost it by this.
    pub has_taken_memory: bool,
}

/// What cgward's configuration says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub audits: bool,
    pub ignore: Vec<&'static str>,
}

#[derive(Clone, Debug)]
pub struct World {
    pub kernel: Kernel,
    pub systemd: Systemd,
    pub containers: Vec<Container>,
    /// All files but those of cgroups, units, `/proc` and runc.
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    /// How often each of those has been replaced.
    pub revisions: BTreeMap<PathBuf, u64>,
    pub settings: Settings,
    pub pod: Pod,
    /// The resize for which containerd is waiting for the plugin.
    pub awaited_resize: Option<Request>,
    /// The last resize that went through during a stall.
    pub resized_meanwhile: Option<Request>,
    pub claimed: BTreeSet<PathBuf>,
    pub watched: BTreeSet<(String, Knob)>,
    pub inotify_events: BTreeSet<(String, Knob)>,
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
            revisions: BTreeMap::new(),
            settings: Settings::default(),
            pod: Pod::default(),
            awaited_resize: None,
            resized_meanwhile: None,
            claimed: BTreeSet::new(),
            watched: BTreeSet::new(),
            inotify_events: BTreeSet::new(),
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
        self.inotify_events.extend(modified.into_iter().filter(|file| self.watched.contains(file)));
    }

    pub fn replace_file(&mut self, path: PathBuf, bytes: Vec<u8>) {
        *self.revisions.entry(path.clone()).or_default() += 1;
        self.files.insert(path, bytes);
    }

    pub fn configure(&mut self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.settings);
        let Settings { audits, ignore } = &self.settings;
        let mode = if *audits { "audit" } else { "enforce" };
        self.replace_file(
            CONFIG_PATH.into(),
            format!("mode = {mode:?}\nignore = {ignore:?}").into(),
        );
    }

    pub fn use_memory(&mut self, index: usize) {
        let path = self.cgroup_of(&self.containers[index]);
        let above = self.kernel.cgroups.iter().filter(|(other, _)| path.starts_with(*other));
        let used_beside = |ancestor: &str| {
            let others =
                self.kernel.cgroups.iter().filter(|it| it.0.starts_with(ancestor) && *it.0 != path);
            others.map(|(_, cgroup)| cgroup.memory_used).sum::<u64>()
        };
        let limit =
            above.map(|(at, it)| it.values[&Knob::Memory].saturating_sub(used_beside(at))).min();
        self.kernel.cgroup_mut(&path).memory_used = limit.unwrap_or(MAX).min(200 << 20) / 4 * 3;
    }

    pub fn move_process(&mut self, index: usize) {
        self.containers[index].moved_to = Some(SERVICE.to_owned());
    }

    pub fn kills(&self) -> u32 {
        self.kernel.cgroups.values().map(|cgroup| cgroup.oom_kills).sum()
    }

    /// Makes a change of cgward's to a cgroup's file or, without `file`, to its unit, and notes it.
    pub fn change<T>(
        &mut self,
        path: &str,
        file: Option<&str>,
        make: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let container = self.containers.iter().find(|it| self.cgroup_of(it) == path);
        let of_pod = self.pod.asked().filter(|_| self.pod.path == path);
        let asked = container.and_then(|it| it.asked.get(Knob::Memory)).or(of_pod);
        let has_asked = |world: &Self| {
            asked.is_some()
                && world.kernel.cgroups.get(path).map(|it| it.values[&Knob::Memory]) == asked
        };
        let (kills, had_asked) = (self.kills(), has_asked(self));
        let result = make(self);
        self.changes.push(Change {
            path: path.to_owned(),
            file: file.map(str::to_owned),
            operation: self.injection.operations,
            time: self.clock,
            has_killed: self.kills() > kills,
            has_taken_memory: had_asked && !has_asked(self),
        });
        result
    }

    /// Whether the runtime's update succeeds.
    pub fn run_update(
        &mut self,
        index: usize,
        given: &Request,
        fails_after: Option<usize>,
    ) -> bool {
        let state = &mut self.containers[index].state;
        let updated = state.update(&mut self.kernel, &mut self.systemd, given, fails_after);
        self.containers[index].has_failed_update |= updated.is_err();
        updated.is_ok()
    }
}
