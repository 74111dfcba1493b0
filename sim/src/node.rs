//! Takes the steps of a sequence on a simulated node, and checks the laws after each.

use std::collections::BTreeSet;
use std::time::Duration;

use cgward_guard::intent;
use cgward_guard::repair_backoff::RepairBackoff;
use cgward_host::config::CONFIG_PATH;
use cgward_policy::verdict::Outcome;

use crate::actors::{Shim, repair_container};
use crate::faults::Injection;
use crate::host::{SimHost, block_on};
use crate::kernel::{Kernel, Knob, MAX, exceeds};
use crate::laws::{self, Violation};
use crate::runtime::{Request, Runtime, RuntimeState, UNIFIED};
use crate::sequence::{Fault, FaultKind, NodeKind, Place, Sequence, Setup, Step};
use crate::systemd::{PERIOD, Properties, QUOTA, Systemd, property_of};
use crate::world::{Container, World};

const BURSTABLE: &str = "/kubepods.slice/kubepods-burstable.slice";
const SERVICE: &str = "/system.slice/other.service";
/// Like the pod's, the neighbour's quota is exact in its file and rounded up in its unit.
pub const NEIGHBOUR_MILLICORES: u64 = 117;
/// About as many operations as the shim makes for one create or update.
const SHIM_OPERATIONS: usize = 70;

pub struct SimNode {
    host: SimHost,
    setup: Setup,
    shim: Shim,
    pod: String,
    neighbour: String,
    created: usize,
    /// The numbers that cgward has promised to keep through reloads, by container.
    promised: BTreeSet<(usize, Knob)>,
    pub statistics: Statistics,
}

/// How often the rarer things really happened, so that tests can show that they cover them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    pub repairs: usize,
    pub rollbacks: usize,
    pub bus_outages: usize,
    pub recoveries: usize,
}

/// Runs a whole sequence.
pub fn check(sequence: &Sequence) -> Result<Statistics, Violation> {
    let mut node = SimNode::new(sequence.setup.clone(), 4000);
    for (step, fault) in &sequence.steps {
        if let Some(step) = node.resolve(step) {
            node.take(&step, fault.as_ref()).map_err(|violation| violation.at(&step))?;
        }
    }
    Ok(node.statistics)
}

impl SimNode {
    /// A node with the pod and its sandbox, the slice of another pod, and a service.
    pub fn new(setup: Setup, default_tasks_max: u64) -> Self {
        let version = if setup.node == NodeKind::V2Systemd257 { 257 } else { 252 };
        let is_v2 = setup.node != NodeKind::V1;
        let mut world = World::new(Kernel::new(is_v2), Systemd::new(version, default_tasks_max));
        let World { kernel, systemd, files, .. } = &mut world;
        files.insert(CONFIG_PATH.into(), format!("ignore = {:?}", setup.ignore).into());
        for path in ["/system.slice", SERVICE, "/kubepods.slice", BURSTABLE] {
            systemd.start(kernel, path, &Properties::new());
        }
        let mut start_slice = |path: &str, millicores: Option<u64>| {
            let weight = if is_v2 { ("CPUWeight", 40) } else { ("CPUShares", 1024) };
            let quota =
                millicores.map(|m| [(QUOTA, m.next_multiple_of(10) * 1000), (PERIOD, 100_000)]);
            systemd.start(kernel, path, &quota.into_iter().flatten().chain([weight]).collect());
        };
        let neighbour = format!("{BURSTABLE}/kubepods-burstable-pod2.slice");
        start_slice(&neighbour, Some(NEIGHBOUR_MILLICORES));
        let mut pod = format!("{BURSTABLE}/kubepods-burstable-pod1.slice");
        if setup.has_systemd_driver {
            start_slice(&pod, setup.pod_millicores);
        } else {
            pod = "/kubepods/pod1".to_owned();
            kernel.create("/kubepods");
            kernel.create(&pod);
        }
        let host = SimHost::new(world);
        let shim = Shim::new(&host, setup.has_cgward_shim);
        let (promised, statistics) = Default::default();
        let mut node = Self { host, setup, shim, pod, neighbour, created: 0, promised, statistics };
        assert!(node.create(&Request([(Knob::Weight, 2)].into()), false), "the sandbox must run");
        let quotas =
            [(&node.pod, node.setup.pod_millicores), (&node.neighbour, Some(NEIGHBOUR_MILLICORES))];
        for (path, millicores) in quotas {
            let quota = millicores.map_or(MAX, |millicores| millicores * 100);
            node.host.world().kernel.write(path, &[(Knob::Quota, quota)]).expect("a legal quota");
        }
        node
    }

    /// The step as it applies to this node now: with a container's number for each pick, counting
    /// the sandbox as 0, and a request that fits the pod. `None` if it does not apply.
    pub fn resolve(&self, step: &Step) -> Option<Step> {
        let is_v2 = self.setup.node != NodeKind::V1;
        let apps = self.host.world().containers.len() - 1;
        let mut step = step.clone();
        match &mut step {
            Step::Resize(pick, _)
            | Step::UpdateTask(pick, _)
            | Step::UpdateRuntime(pick, _)
            | Step::WriteFile(Place::Container(pick), ..)
            | Step::SetProperty(Place::Container(pick), ..)
            | Step::Fix(pick)
            | Step::UseMemory(pick)
            | Step::Pause(pick)
            | Step::MoveProcess(pick)
            | Step::Sandbox(pick)
            | Step::Rival(pick, ..) => *pick = 1 + pick.checked_rem(apps)?,
            _ => {}
        }
        match &mut step {
            Step::Create { request, .. }
            | Step::Resize(_, request)
            | Step::UpdateTask(_, request)
            | Step::UpdateRuntime(_, request) => *request = self.fitted(request),
            Step::WriteFile(_, knob, _) | Step::Rival(_, knob, _) => drop(knob.file(is_v2)?),
            Step::SetProperty(place, knob, _) => {
                let has_unit = self.setup.has_systemd_driver || *place == Place::Neighbour;
                property_of(*knob, is_v2).filter(|_| has_unit)?;
            }
            _ => {}
        }
        Some(step)
    }

    /// As the kubelet would ask it: no more CPU than the pod has, and no `unified` keys on v1.
    fn fitted(&self, request: &Request) -> Request {
        let mut request = request.clone();
        request.0.retain(|knob, _| self.setup.node != NodeKind::V1 || !UNIFIED.contains(knob));
        if let Some(pod) = self.setup.pod_millicores.map(|millicores| (millicores * 100, 100_000))
            && request
                .get(Knob::Quota)
                .zip(request.get(Knob::Period))
                .is_some_and(|own| exceeds(own, pod))
        {
            request.0.extend([(Knob::Quota, pod.0), (Knob::Period, pod.1)]);
        }
        request
    }

    /// Takes a resolved step, and says whether it succeeded.
    pub fn take(&mut self, step: &Step, fault: Option<&Fault>) -> Result<bool, Violation> {
        let succeeded = match step {
            Step::Fix(index) => self.repair(*index, fault, None).map(|_| true)?,
            Step::Agent(scans) => self.run_agent(*scans, fault).map(|()| true)?,
            _ => self.take_beside_shim(step, fault)?,
        };
        let world = self.host.world();
        self.promised
            .iter()
            .try_for_each(|&(index, knob)| laws::keeps_promise(&world, index, knob))?;
        Ok(succeeded)
    }

    /// Every cgroup of a place, as what follows the path of the outermost, and its files' text.
    pub fn files(&self, place: Place) -> Vec<(String, &'static str, String)> {
        let world = self.host.world();
        let outer = self.path_of(place, false, &world);
        let paths = BTreeSet::from([outer.clone(), self.path_of(place, true, &world)]);
        let names: BTreeSet<_> =
            Knob::ALL.iter().filter_map(|k| k.file(world.kernel.is_v2)).collect();
        let files = paths.iter().flat_map(|path| names.iter().map(move |&name| (path, name)));
        let text = |path, name| world.kernel.read_text(path, name).expect("the file exists");
        files.map(|(path, name)| (path[outer.len()..].to_owned(), name, text(path, name))).collect()
    }

    /// What follows the path of a container's scope in that of the cgroup with its limits.
    pub fn limits_subgroup(&self) -> String {
        let world = self.host.world();
        let sandbox = &world.containers[0];
        world.cgroup_of(sandbox)[sandbox.state.path.len()..].to_owned()
    }

    /// With `innermost`, the cgroup that has the limits; else that of the unit.
    fn path_of(&self, place: Place, innermost: bool, world: &World) -> String {
        let container = match place {
            Place::Pod => return self.pod.clone(),
            Place::Neighbour => return self.neighbour.clone(),
            Place::Sandbox => &world.containers[0],
            Place::Container(index) => &world.containers[index],
        };
        if innermost { world.cgroup_of(container) } else { container.state.path.clone() }
    }

    fn create(&mut self, request: &Request, has_gpu: bool) -> bool {
        self.created += 1;
        let (id, has_unit) = (format!("c{}", self.created), self.setup.has_systemd_driver);
        let name = if has_unit { format!("cri-containerd-{id}.scope") } else { id.clone() };
        let (runtime, path) = (self.setup.runtime, format!("{}/{name}", self.pod));
        let container = Container {
            id,
            pid: 1000 + self.created as i32,
            state: RuntimeState { runtime, path, has_unit, remembered: Request::default() },
            stored: request.clone(),
            asked: request.clone(),
            moved_to: None,
            is_sandboxed: false,
        };
        self.shim.create(container, has_gpu)
    }

    /// Any step but a repair by `fix` or the agent. A fault strikes the shim, if there is one.
    fn take_beside_shim(&mut self, step: &Step, fault: Option<&Fault>) -> Result<bool, Violation> {
        // The shim survives signals, and its container does not outlive a SIGKILL to it.
        let fault = fault.filter(|fault| {
            !matches!(fault.kind, FaultKind::Signal | FaultKind::Kill | FaultKind::Resize(_))
        });
        let before = self.begin(fault.map(|f| (f.kind.clone(), f.at * SHIM_OPERATIONS / 1000, 0)));
        let fails_after = fault.filter(|f| f.kind == FaultKind::RuntimeFails).map(|f| f.at);
        let mut asked = None;
        let succeeded = match step {
            Step::Create { request, has_gpu } => {
                asked = Some((before.containers.len(), request.clone()));
                self.create(request, *has_gpu)
            }
            Step::Resize(index, request) | Step::UpdateTask(index, request) => {
                let is_through_cri = matches!(step, Step::Resize(..));
                let stored = &before.containers[*index].stored;
                let request = if is_through_cri { request.over(stored) } else { request.clone() };
                let succeeded = self.shim.update(*index, &request, fails_after);
                let container = &mut self.host.world().containers[*index];
                if succeeded {
                    container.asked = request.over(&container.asked);
                }
                if succeeded && is_through_cri {
                    container.stored = request.clone();
                }
                asked = Some((*index, request));
                succeeded
            }
            _ => self.disturb(step),
        };
        self.host.run_tasks();
        let after = self.host.world().clone();
        self.statistics.bus_outages += usize::from(laws::has_lost_bus(&after));
        laws::gives_up(&after)?;
        // A promise ends where cgward has said, now or earlier, that it could not keep it.
        let has_admitted = |index: usize| {
            let own = after.events.iter().filter(|event| {
                after
                    .containers
                    .get(index)
                    .is_some_and(|container| container.id == event.container_id)
            });
            own.map(|event| event.note.action)
                .any(|a| matches!(a, Outcome::Unknown | Outcome::Reported))
        };
        match asked {
            Some((index, _)) if !self.setup.has_cgward_shim => {
                self.promised.retain(|p| p.0 != index)
            }
            Some((index, request)) if succeeded => {
                self.promised.extend(request.0.keys().map(|&knob| (index, knob)));
            }
            Some((index, _)) => {
                laws::records_no_repair(&before, &after)?;
                if index < before.containers.len()
                    && !(after.injection.has_struck && has_admitted(index) && fails_after.is_none())
                {
                    self.statistics.rollbacks += usize::from(fails_after.is_some());
                    laws::rolled_back(&before, &after, index, &self.promised)?;
                }
            }
            None => {}
        }
        let is_contested = |index, knob| {
            after.rivals.contains_key(&(after.cgroup_of(&after.containers[index]), knob))
        };
        let has_failed = !after.injection.failed.is_empty();
        self.promised.retain(|&(index, knob)| {
            !(is_contested(index, knob) || (has_failed && has_admitted(index)))
        });
        self.begin(None);
        Ok(succeeded)
    }

    /// A step in which cgward has no part.
    fn disturb(&mut self, step: &Step) -> bool {
        let world = &mut *self.host.world();
        let mut withdraw = |index: usize| self.promised.retain(|promise| promise.0 != index);
        match *step {
            Step::UpdateRuntime(index, _)
            | Step::WriteFile(Place::Container(index), ..)
            | Step::SetProperty(Place::Container(index), ..) => withdraw(index),
            _ => {}
        }
        match step {
            Step::UpdateRuntime(index, request) => {
                let succeeded = world.run_update(*index, request, None);
                let container = &mut world.containers[*index];
                if succeeded {
                    container.asked = request.over(&container.asked);
                }
                return succeeded;
            }
            Step::Reload => world.systemd.reload(&mut world.kernel),
            Step::StartUnit => {
                let slice = if self.setup.has_systemd_driver { &self.pod } else { &self.neighbour };
                let path = format!("{slice}/run.scope");
                world.systemd.start(&mut world.kernel, &path, &Properties::new());
                world.systemd.stop(&mut world.kernel, &path);
            }
            Step::WriteFile(place, knob, value) => {
                let path = self.path_of(*place, true, world);
                return world.kernel.write(&path, &[(*knob, *value)]).is_ok();
            }
            Step::SetProperty(place, knob, value) => {
                let name = property_of(*knob, world.kernel.is_v2).expect("the step is resolved");
                let value = if *knob == Knob::Quota { value.saturating_mul(10) } else { *value };
                let path = self.path_of(*place, false, world);
                world.systemd.set_properties(&mut world.kernel, &path, &[(name, value)].into());
            }
            Step::UseMemory(index) => {
                let path = world.cgroup_of(&world.containers[*index]);
                let above =
                    world.kernel.cgroups.iter().filter(|(other, _)| path.starts_with(*other));
                let limit = above.map(|(_, cgroup)| cgroup.values[&Knob::Memory]).min();
                world.kernel.cgroup_mut(&path).memory_used =
                    limit.unwrap_or(MAX).min(200 << 20) / 4 * 3;
            }
            Step::Pause(index) => {
                let path = world.cgroup_of(&world.containers[*index]);
                world.kernel.cgroup_mut(&path).is_frozen = true;
            }
            Step::MoveProcess(index) => {
                world.containers[*index].moved_to = Some(SERVICE.to_owned())
            }
            Step::Sandbox(index) => world.containers[*index].is_sandboxed = true,
            Step::Rival(index, knob, value) => {
                world.rivals.insert((world.cgroup_of(&world.containers[*index]), *knob), *value);
            }
            _ => unreachable!("cgward has a part in {step:?}"),
        }
        true
    }

    /// Starts counting operations and changes anew, and returns the state at that point.
    fn begin(&self, planned: Option<(FaultKind, usize, usize)>) -> World {
        let mut world = self.host.world();
        world.injection = Injection { planned, ..Injection::default() };
        world.changes.clear();
        world.clone()
    }

    fn run_agent(&mut self, scans: usize, fault: Option<&Fault>) -> Result<(), Violation> {
        let interval = Duration::from_secs(60);
        let mut backoff = RepairBackoff::new(30, interval);
        // A lasting fault strikes at the same point of each scan; any other would end the agent.
        let fault = fault
            .filter(|fault| matches!(fault.kind, FaultKind::WritesFail | FaultKind::BusOutage));
        let containers = self.host.world().containers.len();
        let mut attempts = vec![0; containers];
        for _ in 0..scans {
            for (index, attempts) in attempts.iter_mut().enumerate() {
                *attempts += usize::from(self.repair(index, fault, Some(&mut backoff))?);
            }
            self.host.world().clock += interval;
        }
        laws::agent_gives_up(&attempts)
    }

    /// Says whether a repair was attempted.
    fn repair(
        &mut self,
        index: usize,
        fault: Option<&Fault>,
        backoff: Option<&mut RepairBackoff>,
    ) -> Result<bool, Violation> {
        let ignore: Vec<String> = self.setup.ignore.iter().map(|id| id.to_string()).collect();
        self.recover();
        let planned = fault.and_then(|fault| self.aim(fault, index, &ignore));
        let kind = planned.as_ref().map(|planned| planned.0.clone());
        let before = self.begin(planned);
        let repair = repair_container(&self.host, index, &ignore, backoff);
        let ended = self.host.world().clone();
        laws::gives_up(&ended)?;
        laws::writes_only_to_its_own(&ended, index)?;
        if let Some(repair) = repair.as_ref().filter(|_| !ended.injection.is_dead) {
            laws::reports_the_truth(&ended, index, repair)?;
        }
        self.statistics.repairs += usize::from(!ended.changes.is_empty());
        self.statistics.bus_outages += usize::from(laws::has_lost_bus(&ended));

        self.begin(None);
        self.host.world().tick();
        // Only SIGKILL and failures may leave anything to the next run.
        if !ended.injection.failed.is_empty() && kind != Some(FaultKind::Signal) {
            self.recover();
        }
        let after = self.host.world().clone();
        match kind {
            Some(FaultKind::Resize(request))
                if after.containers[index].stored != before.containers[index].stored =>
            {
                laws::keeps_resize(&after, index, &request)?;
                self.promised.retain(|promise| promise.0 != index);
            }
            Some(FaultKind::Resize(_)) => self.promised.retain(|promise| promise.0 != index),
            _ => {
                laws::does_no_harm(&before, &after, index, &self.setup.ignore)?;
                if let Some(repair) =
                    repair.as_ref().filter(|_| kind.is_none() && ignore.is_empty())
                {
                    self.promised
                        .extend(laws::promised_by(&after, index, repair).map(|knob| (index, knob)));
                }
            }
        }
        self.host.run_tasks();
        Ok(repair.is_some())
    }

    /// What every run of `fix` and every scan of the agent begins with.
    fn recover(&mut self) {
        let recovered = block_on(intent::recover(&self.host, false)).expect("no fault strikes");
        self.statistics.recoveries += recovered.len();
    }

    /// Rehearses the repair on a copy of the node, to find the operation that a fault strikes at.
    /// Every second fault comes among the few operations that change something.
    fn aim(
        &self,
        fault: &Fault,
        index: usize,
        ignore: &[String],
    ) -> Option<(FaultKind, usize, usize)> {
        let kind = match &fault.kind {
            // The shim takes a resize in turn, and crun's leaves no record by which to notice it.
            FaultKind::Resize(_)
                if self.setup.has_cgward_shim || self.setup.runtime == Runtime::Crun =>
            {
                None
            }
            FaultKind::Resize(request) => Some(FaultKind::Resize(self.fitted(request))),
            FaultKind::RuntimeFails => None,
            kind => Some(kind.clone()),
        }?;
        let copy = SimHost::new(self.begin(None));
        repair_container(&copy, index, ignore, None);
        let world = copy.world();
        let range = match (world.changes.first(), world.changes.last()) {
            (Some(first), Some(last)) if fault.at % 2 == 1 => {
                first.operation.saturating_sub(5)..last.operation + 20
            }
            _ => 0..world.injection.operations,
        };
        Some((kind, range.start + fault.at * range.len() / 1000, index))
    }

    pub fn host(&self) -> &SimHost {
        &self.host
    }

    /// The outcome of each event that the shim has recorded.
    pub fn outcomes(&self) -> Vec<Outcome> {
        self.host.world().events.iter().map(|event| event.note.action).collect()
    }
}

impl Drop for SimNode {
    fn drop(&mut self) {
        self.host.drop_tasks();
    }
}
