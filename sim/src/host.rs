//! The simulated node as the product sees it: files, `/proc`, a bus and a clock.

use std::any::Any;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::mem::take;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use cgward_host::cgroup::Mounts;
use cgward_host::files::{Entry, Files};
use cgward_host::write_window::{WRITE_WINDOW, missed};
use cgward_host::{BackgroundWork, Claim, Host, LastLook, UnitManager, Watcher};
use cgward_policy::devices::{DeviceNames, Grant, parse_list};
use cgward_policy::event::Event;
use cgward_policy::node::{Node, Systemd};
use cgward_policy::unit::{Defaults, Property, Setting, Unit};

use crate::faults::Operation;
use crate::kernel::{Knob, parent};
use crate::runtime::{Runtime, RuntimeState};
use crate::sequence::FaultKind;
use crate::stall::Others;
use crate::systemd::{GPU, Properties, property_of};
use crate::world::{NAMESPACE, World};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
const UNIT_FILES: &str = "/run/systemd/transient";
const V1_HIERARCHIES: [&str; 5] = ["cpu", "memory", "pids", "devices", "freezer"];
const LONGEST_SHORT_SLEEP: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct SimHost {
    world: Arc<Mutex<World>>,
    tasks: Arc<Mutex<Vec<BackgroundWork>>>,
    /// What happens during the planned stall.
    stall: Arc<Mutex<Option<Others>>>,
    mounts: Mounts,
    started: Instant,
}

/// Nothing on the simulated node really waits, so one poll takes a call to its end.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => panic!("a call waits for something that will never come"),
    }
}

fn membership(path: &str, is_v2: bool) -> String {
    let line = |name: &str| format!("1:{name}:{path}\n");
    if is_v2 { format!("0::{path}\n") } else { V1_HIERARCHIES.map(line).concat() }
}

impl SimHost {
    pub fn new(world: World) -> Self {
        let mount = |name| format!("1 1 0:1 / {CGROUP_ROOT}/{name} rw - cgroup cgroup rw,{name}\n");
        let mounts = match world.kernel.is_v2 {
            true => Mounts::unified(CGROUP_ROOT),
            false => Mounts::legacy(
                &membership("/", false),
                V1_HIERARCHIES.map(mount).concat().as_bytes(),
            ),
        };
        let world = Arc::new(Mutex::new(world));
        Self {
            world,
            tasks: Arc::default(),
            stall: Arc::default(),
            mounts,
            started: Instant::now(),
        }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        // A failed assertion may hold the lock, and the node is still dropped afterwards.
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs the shim's background tasks until they wait for a file to change.
    pub fn run_tasks(&self) {
        self.world().tick();
        let mut tasks = take(&mut *self.tasks.lock().expect("a panic ends the test"));
        let mut context = Context::from_waker(Waker::noop());
        tasks.retain_mut(|task| task.as_mut().poll(&mut context).is_pending());
        self.tasks.lock().expect("a panic ends the test").append(&mut tasks);
    }

    /// The tasks hold the host, so they must be dropped for it to be freed.
    pub fn drop_tasks(&self) {
        self.plan_stall(None);
        drop(take(&mut *self.tasks.lock().expect("a panic ends the test")));
    }

    pub(crate) fn plan_stall(&self, meanwhile: Option<Others>) {
        *self.stall.lock().expect("a panic ends the test") = meanwhile;
    }

    fn begin(&self, operation: Operation) -> io::Result<MutexGuard<'_, World>> {
        self.stall_if_due();
        let mut world = self.world();
        world.begin(operation).map(|()| world)
    }

    /// A shim that resizes a container meanwhile is another process, with operations of its own.
    fn stall_if_due(&self) {
        let mut world = self.world();
        let stall = match &world.injection.planned {
            Some((FaultKind::Stall(stall), at)) if *at == world.injection.operations => {
                stall.clone()
            }
            _ => return,
        };
        let Some(meanwhile) = self.stall.lock().expect("a panic ends the test").take() else {
            return;
        };
        let (mut injection, changes) = (take(&mut world.injection), take(&mut world.changes));
        drop(world);
        meanwhile();
        injection.stalled = Some((stall, changes.len()));
        let mut world = self.world();
        injection.stall_ended = world.clock;
        (world.injection, world.changes) = (injection, changes);
    }

    /// Takes the last look, and then begins an operation that must follow it in time.
    fn begin_after(
        &self,
        last_look: LastLook<'_>,
        operation: Operation,
    ) -> io::Result<MutexGuard<'_, World>> {
        let looked = self.world().clock;
        last_look()?;
        let world = self.begin(operation)?;
        if world.clock - looked > WRITE_WINDOW { Err(missed()) } else { Ok(world) }
    }

    /// The part of a path that is below its hierarchy's mount.
    fn below_mount<'a>(&self, path: &'a Path) -> Option<&'a str> {
        let rest = path.to_str()?.strip_prefix(CGROUP_ROOT)?.trim_end_matches('/');
        match self.mounts.version() {
            cgward_policy::CgroupVersion::V2 => Some(rest),
            cgward_policy::CgroupVersion::V1 => {
                Some(rest[1..].find('/').map_or("", |at| &rest[at + 1..]))
            }
        }
    }

    /// The cgroup and the name of one of its files.
    fn cgroup_file<'a>(&self, path: &'a Path) -> io::Result<(&'a str, &'a str)> {
        Ok(self
            .below_mount(path)
            .and_then(|path| path.rsplit_once('/'))
            .ok_or(ErrorKind::NotFound)?)
    }

    fn watched_file(&self, path: &Path) -> io::Result<(String, Knob)> {
        let (cgroup, file) = self.cgroup_file(path)?;
        let knob = Knob::of_file(file, self.world().kernel.is_v2).ok_or(ErrorKind::NotFound)?;
        Ok((cgroup.to_owned(), knob))
    }
}

impl World {
    fn ordinary_file(&self, path: &Path) -> Option<Vec<u8>> {
        let text = path.to_str()?;
        if let Some(name) = text.strip_prefix(UNIT_FILES).and_then(|name| name.strip_prefix('/')) {
            return Some(
                self.systemd.units[&self.systemd.path_of(name)?].render(name).into_bytes(),
            );
        }
        match self.of_runc_state(text) {
            Some(state) => Some(state.remembered.to_runc_state().to_string().into_bytes()),
            None => self.files.get(path).cloned(),
        }
    }

    fn of_runc_state(&self, path: &str) -> Option<&RuntimeState> {
        let rest = path.strip_prefix("/run/containerd/runc/")?;
        let mut of_runc = self.containers.iter().filter(|c| c.state.runtime != Runtime::Crun);
        Some(&of_runc.find(|c| rest == format!("{NAMESPACE}/{}/state.json", c.id))?.state)
    }

    fn proc_file(&self, path: &str) -> Option<String> {
        let cgroup = match path.strip_suffix("/cgroup") {
            None => return (path == "meminfo").then(|| "SwapFree: 0 kB\n".to_owned()),
            Some("self") => "/init.scope".to_owned(),
            Some(pid) => {
                let container = self.containers.iter().find(|c| c.pid.to_string() == pid)?;
                container.moved_to.clone().unwrap_or_else(|| self.cgroup_of(container))
            }
        };
        Some(membership(&cgroup, self.kernel.is_v2))
    }
}

impl Files for SimHost {
    fn read(&self, path: &Path, _: usize) -> io::Result<Vec<u8>> {
        Ok(self.begin(Operation::Other)?.ordinary_file(path).ok_or(ErrorKind::NotFound)?)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<Entry>> {
        // The model keeps all of a unit's settings in one file, and has no drop-ins.
        if directory.starts_with(UNIT_FILES) {
            return Err(ErrorKind::NotFound.into());
        }
        let world = self.begin(Operation::Other)?;
        let entry = |path: &str, is_directory| Entry {
            name: path.rsplit('/').next().unwrap_or_default().to_owned(),
            is_directory,
        };
        Ok(match self.below_mount(directory) {
            Some(cgroup) => {
                let children = world.kernel.cgroups.keys().filter(|path| parent(path) == cgroup);
                children.map(|path| entry(path, true)).collect()
            }
            None => {
                let files = world.files.keys().filter(|path| path.parent() == Some(directory));
                files.map(|path| entry(&path.to_string_lossy(), false)).collect()
            }
        })
    }

    fn inode(&self, path: &Path) -> io::Result<(u64, u64)> {
        let world = self.world();
        let inode = match self.below_mount(path) {
            Some(below) => {
                world.kernel.cgroups.get(below).map(|cgroup| cgroup.inode).or_else(|| {
                    let (cgroup, file) = below.rsplit_once('/')?;
                    world.kernel.read_text(cgroup, file).map(|_| 1)
                })
            }
            None if path == Path::new(UNIT_FILES) => Some(2),
            None => world.ordinary_file(path).map(|_| 3),
        };
        Ok((0, inode.ok_or(ErrorKind::NotFound)?))
    }
}

impl DeviceNames for SimHost {
    fn node(&self, _: &str) -> Option<(bool, u32, u32)> {
        None
    }

    fn majors(&self, _: bool, _: &str) -> Vec<u32> {
        Vec::new()
    }
}

#[async_trait]
impl Host for SimHost {
    fn mounts(&self) -> io::Result<&Mounts> {
        Ok(&self.mounts)
    }

    fn mount_options(&self) -> io::Result<cgward_policy::mount_options::MountOptions> {
        Ok(Default::default())
    }

    async fn describe(&self, _: bool) -> io::Result<Node> {
        let version = self.begin(Operation::Other)?.systemd.version;
        Ok(Node::new(self.mounts.version(), Systemd::Version(version)))
    }

    fn read_kernel_file(&self, path: &Path) -> io::Result<String> {
        let text = match path.to_string_lossy().strip_prefix("/proc/") {
            Some(rest) => self.begin(Operation::Other)?.proc_file(rest),
            None => {
                let (cgroup, file) = self.cgroup_file(path)?;
                self.stall_if_due();
                let mut world = self.world();
                let begun = world.begin(Operation::ReadCgroup);
                if begun.is_err() && Knob::of_file(file, world.kernel.is_v2).is_some() {
                    world.injection.unread_cgroups.push(cgroup.to_owned());
                }
                begun.map(|()| world.kernel.read_text(cgroup, file))?
            }
        };
        Ok(text.ok_or(ErrorKind::NotFound)?)
    }

    fn write_cgroup_file(&self, path: &Path, text: &str) -> io::Result<()> {
        let (cgroup, file) = self.cgroup_file(path)?;
        if file == "cgroup.subtree_control" {
            return self.world().change(cgroup, Some(file), |_| Ok(()));
        }
        let mut world = self.begin(Operation::Other)?;
        world.change(cgroup, Some(file), |world| world.kernel.write_text(cgroup, file, text))
    }

    fn write_cgroup_file_after(
        &self,
        path: &Path,
        text: &str,
        last_look: LastLook<'_>,
    ) -> io::Result<()> {
        let (cgroup, file) = self.cgroup_file(path)?;
        let mut world = self.begin_after(last_look, Operation::WriteLimit)?;
        world.change(cgroup, Some(file), |world| world.kernel.write_text(cgroup, file, text))
    }

    fn create_cgroup(&self, _: &Path) -> io::Result<()> {
        self.begin(Operation::Other).map(drop)
    }

    fn filtered_devices(&self, directory: &Path) -> io::Result<Vec<Grant>> {
        let world = self.begin(Operation::ReadCgroup)?;
        let path = self.below_mount(directory).ok_or(ErrorKind::NotFound)?;
        // The filter is on the scope, and holds for crun's sub-cgroup too.
        let cgroup = world.kernel.cgroups.get(path.trim_end_matches("/container"));
        Ok(parse_list(&cgroup.ok_or(ErrorKind::NotFound)?.device_list()))
    }

    fn has_exited(&self, pid: i32) -> bool {
        self.world().containers.iter().all(|container| container.pid != pid)
    }

    async fn connect_to_systemd(&self) -> io::Result<Box<dyn UnitManager>> {
        drop(self.begin(Operation::Connect)?);
        Ok(Box::new(self.clone()))
    }

    fn last_change(&self, path: &Path) -> Option<u64> {
        let text = path.to_str()?;
        // The model saves properties only beside a unit's own file.
        if text.contains("/system.control/") {
            return None;
        }
        self.stall_if_due();
        let mut world = self.world();
        world.injection.operations += 1;
        match text.strip_prefix(UNIT_FILES).and_then(|name| name[1..].strip_suffix(".d")) {
            Some(name) => Some(world.systemd.units[&world.systemd.path_of(name)?].revision),
            None => world
                .of_runc_state(text)
                .map(|it| it.revision)
                .or(world.revisions.get(path).copied()),
        }
    }

    fn last_reload(&self) -> u64 {
        self.world().systemd.reloads
    }

    fn create_directory(&self, _: &Path) -> io::Result<()> {
        self.begin(Operation::Other).map(drop)
    }

    fn replace_file(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.begin(Operation::Other)?.replace_file(path.to_owned(), bytes.to_vec());
        Ok(())
    }

    fn claim(&self, path: &Path) -> io::Result<Box<dyn Claim>> {
        let mut world = self.begin(Operation::Other)?;
        if !world.claimed.insert(path.to_owned()) {
            return Err(ErrorKind::WouldBlock.into());
        }
        world.files.entry(path.to_owned()).or_default();
        Ok(Box::new(ClaimedFile(self.clone(), path.to_owned())))
    }

    fn record(&self, events: &[Event]) -> io::Result<()> {
        self.world().events.extend_from_slice(events);
        Ok(())
    }

    fn watcher(&self) -> io::Result<Arc<dyn Watcher>> {
        drop(self.begin(Operation::Other)?);
        Ok(Arc::new(self.clone()))
    }

    fn defer_signals(&self) -> Box<dyn Any + Send + Sync> {
        self.world().injection.signal_deferrals += 1;
        Box::new(DeferredSignals(self.clone()))
    }

    fn spawn(&self, task: BackgroundWork) {
        self.tasks.lock().expect("a panic ends the test").push(task);
    }

    fn now(&self) -> Instant {
        self.started + self.world().clock
    }

    async fn sleep_until(&self, deadline: Instant) {
        // A short sleep passes at once. A long one is a background task's, which later steps end.
        let is_near = || deadline <= self.now() + LONGEST_SHORT_SLEEP;
        poll_fn(|_| if is_near() { Poll::Ready(()) } else { Poll::Pending }).await;
        let mut world = self.world();
        world.clock = world.clock.max(deadline - self.started);
        world.tick();
    }
}

impl SimHost {
    /// systemd finishes its queued work before it takes a call.
    fn call<T>(&self, work: impl FnOnce(&mut World) -> Option<T>) -> io::Result<T> {
        Self::answer(&mut *self.begin(Operation::Call)?, work)
    }

    fn answer<T>(world: &mut World, work: impl FnOnce(&mut World) -> Option<T>) -> io::Result<T> {
        world.systemd.run_queue(&mut world.kernel);
        let answer = work(world).ok_or(io::Error::other("no such unit"));
        if world.injection.loses_answers() {
            world.injection.failed.push(Operation::Call);
            return Err(ErrorKind::TimedOut.into());
        }
        answer
    }
}

#[async_trait]
impl UnitManager for SimHost {
    async fn loaded_unit(&self, name: &str) -> io::Result<Unit> {
        self.call(|world| {
            let path = world.systemd.path_of(name)?;
            let mut loaded = world.systemd.units[&path].loaded.clone();
            let tasks = world.systemd.setting(&path, Knob::Pids, world.kernel.is_v2);
            loaded.extend(property_of(Knob::Pids, true).map(|name| (name, tasks)));
            let settings = loaded.into_iter().map(|(name, value)| (name, Setting::Number(value)));
            Some(Unit { settings: settings.collect(), ..Unit::default() })
        })
    }

    async fn defaults(&self) -> io::Result<Defaults> {
        let tasks_max = Some(self.call(|world| Some(world.systemd.default_tasks_max))?);
        Ok(Defaults { tasks_max, ..Defaults::default() })
    }

    async fn set_unit_properties(
        &self,
        name: &str,
        properties: &[Property],
        devices: &[(String, String)],
        last_look: LastLook<'_>,
    ) -> io::Result<()> {
        let number = |(name, setting): &Property| match setting {
            Setting::Number(number) => (*name, *number),
            other => panic!("the model has no property like {name}={other:?}"),
        };
        let properties: Properties = properties.iter().map(number).collect();
        Self::answer(&mut *self.begin_after(last_look, Operation::Call)?, |world| {
            let path = world.systemd.path_of(name)?;
            world.systemd.units.get_mut(&path)?.allows_gpu |= devices.iter().any(|d| d.0 == GPU);
            world.change(&path, None, |it| {
                it.systemd.set_properties(&mut it.kernel, &path, &properties)
            });
            Some(())
        })
    }

    async fn finish_queued_work(&self) -> io::Result<()> {
        self.call(|_| Some(()))
    }

    async fn reset_failed(&self, _: &str) -> io::Result<()> {
        self.call(|_| Some(()))
    }
}

#[async_trait]
impl Watcher for SimHost {
    fn watch(&self, path: &Path) -> io::Result<()> {
        let file = self.watched_file(path)?;
        let mut world = self.begin(Operation::Other)?;
        world.deliver_inotify_events();
        world.watched.insert(file);
        Ok(())
    }

    fn unwatch(&self, path: &Path) {
        if let Ok(file) = self.watched_file(path) {
            self.world().watched.remove(&file);
        }
    }

    async fn changed(&self) -> io::Result<Vec<PathBuf>> {
        let poll = |_: &mut Context<'_>| {
            let mut world = self.world();
            world.tick();
            let is_v2 = world.kernel.is_v2;
            let path = |(cgroup, knob): (String, Knob)| {
                self.mounts.cgroup(&cgroup).file(knob.file(is_v2)?).ok()
            };
            match take(&mut world.inotify_events) {
                _ if world.injection.is_runaway() => {
                    Poll::Ready(Err(io::Error::other("a runaway")))
                }
                events if events.is_empty() => Poll::Pending,
                events => Poll::Ready(Ok(events.into_iter().filter_map(path).collect())),
            }
        };
        poll_fn(poll).await
    }
}

struct ClaimedFile(SimHost, PathBuf);

impl Claim for ClaimedFile {
    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        self.0.begin(Operation::Other)?.files.entry(self.1.clone()).or_default().extend(bytes);
        Ok(())
    }

    fn remove(&self) -> io::Result<()> {
        self.0.begin(Operation::Other)?.files.remove(&self.1);
        Ok(())
    }
}

impl Drop for ClaimedFile {
    fn drop(&mut self) {
        self.0.world().claimed.remove(&self.1);
    }
}

struct DeferredSignals(SimHost);

impl Drop for DeferredSignals {
    fn drop(&mut self) {
        let injection = &mut self.0.world().injection;
        injection.signal_deferrals -= 1;
        injection.deliver_signal();
    }
}
