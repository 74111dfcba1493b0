//! Says when something on the node has changed: through inotify, and through containerd's events.

mod marks;
mod tasks;
mod watches;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cgward_guard::ownership::main_path;
use cgward_host::cgroup::Cgroup;
use cgward_host::plugin_status::CONTAINERS;
use cgward_host::record::RECORD_DIRECTORY;
use cgward_host::unit_files::administrators_directories;
use cgward_host::{Host, kernel_log};
use cgward_node::containerd::BUNDLES;
use cgward_node::root::{Accesses, Format, file_name};
use cgward_policy::CgroupVersion::{V1, V2};
use cgward_policy::causes::runs::Ending;
use cgward_policy::finding::Finding;
use cgward_policy::limit::controller_of;
use cgward_policy::table::{self, Kind, Role, V1_PERIOD};
use cgward_proto::containerd::TaskEvent;

pub(crate) use self::marks::Marks;
use self::tasks::Subscription;
use self::watches::Watches;

const SYSTEMD: &str = "/run/systemd";
/// systemd keeps a link in here for each unit that runs.
const RUNNING_UNITS: &str = "/run/systemd/units";
/// A cgroup whose page cache fills its limit announces new counts in `memory.events` a hundred times
/// a second, and so does each above it. Reading those in batches spares a wake-up for each.
const AFTER_NOISE: Duration = Duration::from_millis(500);
const SUBTREE_CONTROL: &str = "cgroup.subtree_control";
/// `doctor` reads these too, but they change with each container and hold no configuration.
const NOT_CONFIGURATION: [&str; 5] = ["/proc", "/sys", "/dev", RECORD_DIRECTORY, SYSTEMD];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    /// A limit of the cgroup at this path was written, perhaps with the value that it had.
    Cgroup(String),
    /// The cgroup at this path has another upper limit, or passes other controllers down.
    Ancestor(String),
    /// A unit's file, or a directory of drop-ins, with this name.
    UnitFiles(String),
    /// The container with this id has started or ended, or has been removed.
    Task(String),
    /// The NRI plugin has begun or ceased to follow the container with this id.
    Plan(String),
    /// The kernel has killed a process for want of memory.
    OomKill,
    /// It has refused a process or a huge page in or below the cgroup at this path.
    Refusal(String),
    /// A service has started or stopped, or the kubelet has saved its state.
    Service,
    /// A file that `doctor` reads.
    Configuration,
    Reload,
    /// containerd has come or gone, so anything may have changed unseen.
    Gap,
    /// The same, because the kernel has dropped some of inotify's events.
    Overflow,
}

pub struct Changes {
    host: &'static dyn Host,
    watches: Watches,
    subscription: Option<Subscription>,
    /// The path of the cgroup of each watched directory.
    cgroups: BTreeMap<PathBuf, String>,
    /// What each file that bears on the cgroups below held after its last write.
    passed_down: BTreeMap<PathBuf, String>,
    unit_directories: BTreeSet<PathBuf>,
    configuration: Accesses,
    configuration_directories: BTreeSet<PathBuf>,
    /// No event is read before then.
    quiet_until: Instant,
    /// The node's count of OOM kills, when a cgroup last announced new counts.
    kills: Option<u64>,
    /// How tasks have ended, by their ids, until the caller takes them.
    pub exits: Vec<(String, Ending)>,
}

impl Changes {
    pub fn new(host: &'static dyn Host) -> Self {
        let (subscription, cgroups, passed_down, unit_directories, configuration) =
            Default::default();
        let watches = Watches::new(host);
        Self {
            host,
            watches,
            subscription,
            cgroups,
            passed_down,
            unit_directories,
            configuration,
            configuration_directories: BTreeSet::new(),
            quiet_until: host.now(),
            kills: kernel_log::kills_since_boot(),
            exits: Vec::new(),
        }
    }

    /// Why changes of files go unseen, so that the caller must look at everything again and again.
    pub fn failure(&self) -> Option<Finding> {
        self.watches.failure()
    }

    /// After a failure, tries to watch again if `is_due`, or if the kernel's limits were raised.
    pub fn recover(&mut self, is_due: bool) {
        self.watches.recover(is_due);
    }

    pub fn follow_containerd(&mut self, socket: &Path) {
        if self.subscription.as_ref().is_none_or(|it| it.socket != socket) {
            self.subscription = Some(Subscription::start(socket));
        }
    }

    /// Watches what `doctor` has looked at. Says whether any of it was not watched meanwhile.
    pub fn watch_configuration(&mut self, mut accesses: Accesses) -> bool {
        accesses.retain(|path, _| {
            let is_units = administrators_directories().any(|it| path.starts_with(it));
            (is_units || !NOT_CONFIGURATION.iter().any(|top| path.starts_with(top)))
                && !path.iter().any(|name| name == BUNDLES)
        });
        let directories = accesses.iter().flat_map(|(path, access)| {
            path.parent().into_iter().chain(access.is_listed.then_some(path.as_path()))
        });
        self.configuration_directories = directories.map(Path::to_owned).collect();
        self.configuration = accesses;
        let has_new_ones = self.synchronize();
        // Most do not exist, and trying those again would slow the look at each new container.
        self.configuration_directories.retain(|it| !self.watches.has_passed_over(it));
        has_new_ones
    }

    /// Watches these cgroups, those above them, and the unit files that may apply to them. Call it
    /// before reading them, so that no write is missed.
    pub fn watch_cgroups(&mut self, cgroups: impl Iterator<Item = Cgroup>) {
        self.cgroups.clear();
        for cgroup in cgroups {
            for cgroup in std::iter::successors(Some(cgroup), Cgroup::parent) {
                let before = self.cgroups.len();
                let path = main_path(&cgroup);
                self.cgroups.extend(directories(&cgroup).map(|it| (it, path.to_owned())));
                if self.cgroups.len() == before {
                    break;
                }
            }
        }
        self.passed_down
            .retain(|file, _| file.parent().is_some_and(|it| self.cgroups.contains_key(it)));
        self.unit_directories.clear();
        for top in administrators_directories() {
            let names = self.host.unit_names(&top).unwrap_or_default();
            let drop_ins = names.iter().filter(|name| name.ends_with(".d"));
            self.unit_directories.extend(drop_ins.map(|name| top.join(name)));
            self.unit_directories.insert(top);
        }
        self.synchronize();
    }

    /// Whether a watched directory has been removed or replaced, so that it must be watched anew.
    pub fn has_lost_a_watch(&self) -> bool {
        self.watches.has_lost_one()
    }

    fn synchronize(&mut self) -> bool {
        let of_configuration = self.configuration_directories.iter().map(PathBuf::as_path);
        let others = self.cgroups.keys().chain(&self.unit_directories).map(PathBuf::as_path);
        let fixed = [SYSTEMD, RUNNING_UNITS, CONTAINERS].map(Path::new);
        self.watches.keep_only(of_configuration.chain(others).chain(fixed).collect())
    }

    /// Waits for at least one change. Dropping the future loses none.
    pub async fn next(&mut self) -> Vec<Change> {
        loop {
            let of_containerd = async {
                match &mut self.subscription {
                    Some(subscription) => subscription.next().await,
                    None => std::future::pending().await,
                }
            };
            let paths = tokio::select! {
                heard = of_containerd => {
                    let Some(TaskEvent { container_id, exit }) = heard else { return vec![Change::Gap] };
                    self.exits.extend(exit.map(|(code, time)| {
                        (container_id.clone(), Ending { code, time, reason: String::new(), started: None })
                    }));
                    return vec![Change::Task(container_id)];
                }
                paths = async {
                    self.host.sleep_until(self.quiet_until).await;
                    self.watches.changed().await
                } => paths,
            };
            let Some(paths) = paths else {
                self.passed_down.clear();
                return vec![Change::Overflow];
            };
            let mut changes: Vec<Change> =
                paths.iter().flat_map(|path| self.meaning_of(path)).collect();
            if changes.iter().all(|change| matches!(change, Change::Refusal(_))) {
                self.quiet_until = self.host.now() + AFTER_NOISE;
            }
            if paths.iter().any(|path| path.ends_with("memory.events")) {
                let kills = kernel_log::kills_since_boot();
                changes.extend(
                    (mem::replace(&mut self.kills, kills) != kills).then_some(Change::OomKill),
                );
            }
            if !changes.is_empty() {
                return changes;
            }
        }
    }

    fn meaning_of(&mut self, path: &Path) -> Vec<Change> {
        let (name, directory) = (file_name(path), path.parent().unwrap_or(path));
        if let Some(cgroup) = self.cgroups.get(path) {
            return vec![Change::Cgroup(cgroup.clone())];
        } else if let Some(cgroup) = self.cgroups.get(directory).cloned() {
            return self.meaning_in_cgroup(cgroup, path, &name);
        }
        let mut changes = Vec::new();
        if directory == Path::new(SYSTEMD) && name.starts_with("generator") {
            // Each reload makes the generators' output directories anew.
            changes.push(Change::Reload);
        } else if directory == Path::new(RUNNING_UNITS) && name.ends_with(".service") {
            changes.push(Change::Service);
        } else if directory == Path::new(CONTAINERS) {
            changes.push(Change::Plan(name.into_owned()));
        } else if self.unit_directories.contains(directory) {
            let names = [file_name(directory), name].into_iter();
            let names = names.filter(|name| is_of_a_scope_or_slice(name));
            changes.extend(names.map(|name| Change::UnitFiles(name.into_owned())));
        }
        let listed = self.configuration.get(directory).filter(|access| access.is_listed);
        changes.extend(self.configuration.get(path).or(listed).map(|access| match access.format {
            Some(Format::SavedState) => Change::Service,
            _ => Change::Configuration,
        }));
        changes
    }

    /// The kubelet writes its QoS classes every minute, and runtimes write each ancestor's
    /// controllers. So those below are concerned only if the content has changed.
    fn meaning_in_cgroup(&mut self, cgroup: String, path: &Path, name: &str) -> Vec<Change> {
        if name == "pids.events" || (name.starts_with("hugetlb.") && name.ends_with(".events")) {
            return vec![Change::Refusal(cgroup)];
        }
        let mut files = table::files(V1).chain(table::files(V2));
        let resource = files.find(|(file, _)| file.is_named(name)).map(|(_, resource)| resource);
        let passes_down = [SUBTREE_CONTROL, V1_PERIOD].contains(&name)
            || resource.is_some_and(|it| it.kind == Kind::HardLimit || it.role == Role::SwapLimit);
        let mut changes = Vec::new();
        if passes_down {
            let content = self.host.read_kernel_file(path).unwrap_or_default();
            let is_parent = |directory: &Path| {
                let mut after = self.cgroups.range(directory.to_owned()..).skip(1);
                after.next().is_some_and(|(next, _)| next.starts_with(directory))
            };
            if path.parent().is_some_and(is_parent)
                && self.passed_down.insert(path.to_owned(), content.clone()) != Some(content)
            {
                changes.push(Change::Ancestor(cgroup.clone()));
            }
        }
        if resource.is_some() || name == V1_PERIOD || name.starts_with("devices.") {
            changes.push(Change::Cgroup(cgroup));
        }
        changes
    }
}

/// One directory on v2, and on v1 one in each hierarchy that has limits.
fn directories(cgroup: &Cgroup) -> impl Iterator<Item = PathBuf> {
    let mut controllers = BTreeSet::from(["devices"]);
    if cgroup.version() == V1 {
        controllers.extend(table::files(V1).map(|(file, _)| controller_of(file.name)));
    }
    controllers.into_iter().filter_map(|controller| cgroup.dir(controller))
}

fn is_of_a_scope_or_slice(name: &str) -> bool {
    let unit = name.strip_suffix(".d").unwrap_or(name);
    matches!(unit.rsplit('.').next(), Some("scope" | "slice"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use cgward_host::LiveHost;
    use cgward_host::cgroup::Mounts;
    use cgward_node::Root;

    use super::*;

    /// The changes of a pod's cgroup and its container's, in a directory that stands in for them.
    fn watching(top: &Path) -> Changes {
        fs::create_dir_all(top.join("pod/app")).unwrap();
        let mut changes = Changes::new(&LiveHost::SHIM);
        changes.watch_cgroups([Mounts::unified(top).cgroup("/pod/app")].into_iter());
        changes
    }

    #[tokio::test]
    async fn only_a_limits_file_counts_and_only_a_new_value_concerns_those_below() {
        let top = tempfile::tempdir().unwrap();
        let mut changes = watching(top.path());
        let (app, pod) = (Change::Cgroup("/pod/app".into()), Change::Cgroup("/pod".into()));
        let below = Change::Ancestor("/pod".into());
        for (file, text, expected) in [
            ("pod/app/memory.max", "1", vec![app.clone()]),
            ("pod/app/hugetlb.2MB.max", "1", vec![app]),
            ("pod/memory.max", "1", vec![below.clone(), pod.clone()]),
            ("pod/memory.max", "1", vec![pod.clone()]),
            ("pod/cpu.weight", "1", vec![pod.clone()]),
            ("pod/memory.max", "2", vec![below.clone(), pod]),
            ("pod/cgroup.subtree_control", "cpu", vec![below]),
        ] {
            for noise in ["pod/app/memory.events", "pod/app/cgroup.procs"] {
                fs::write(top.path().join(noise), "1").unwrap();
            }
            fs::write(top.path().join(file), text).unwrap();
            assert_eq!(changes.next().await, expected, "{file}");
        }
    }

    #[tokio::test]
    async fn a_cgroup_that_is_made_anew_is_watched_anew() {
        let top = tempfile::tempdir().unwrap();
        let (mut changes, app) = (watching(top.path()), top.path().join("pod/app"));
        assert!(!changes.has_lost_a_watch());
        fs::remove_dir(&app).unwrap();
        fs::create_dir(&app).unwrap();
        assert_eq!(changes.next().await, [Change::Cgroup("/pod/app".into())]);
        assert!(changes.has_lost_a_watch());
        changes.watch_cgroups([Mounts::unified(top.path()).cgroup("/pod/app")].into_iter());
        fs::write(app.join("cpu.max"), "max").unwrap();
        assert_eq!(changes.next().await, [Change::Cgroup("/pod/app".into())]);
    }

    #[tokio::test]
    async fn configuration_is_what_was_read_or_listed_even_if_it_was_absent() {
        let top = tempfile::tempdir().unwrap();
        let path = |name: &str| top.path().canonicalize().unwrap().join(name);
        fs::create_dir(path("conf.d")).unwrap();
        let (root, mut changes) = (Root::live().recording(), Changes::new(&LiveHost::SHIM));
        root.read(path("config.toml")).unwrap();
        root.list(path("conf.d")).unwrap();
        assert!(changes.watch_configuration(root.accesses()));
        assert!(!changes.watch_configuration(root.accesses()));
        for (name, counts) in
            [("config.toml", true), ("conf.d/a.toml", true), ("cgward.prom", false)]
        {
            let expected = Vec::from_iter(counts.then_some(Change::Configuration));
            assert_eq!(changes.meaning_of(&path(name)), expected, "{name}");
        }
        fs::write(path("conf.d/a.toml"), "").unwrap();
        assert_eq!(changes.next().await, [Change::Configuration]);
    }

    #[tokio::test]
    async fn a_new_directory_of_configuration_is_news_even_after_a_look_at_the_cgroups() {
        let top = tempfile::tempdir().unwrap();
        let directory = top.path().canonicalize().unwrap().join("etc");
        let (root, mut changes) = (Root::live().recording(), watching(top.path()));
        root.read(directory.join("config.toml")).unwrap();
        changes.watch_configuration(root.accesses());
        fs::create_dir(&directory).unwrap();
        changes.watch_cgroups([Mounts::unified(top.path()).cgroup("/pod/app")].into_iter());
        assert!(changes.watch_configuration(root.accesses()));
    }
}
