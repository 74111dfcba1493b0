//! The same rules, for a plugin that containerd consults around another shim's creates and updates.
//!
//! A plugin sees less than the shim before the runtime runs, and may have missed any earlier step.
//! So each step plans anew from the fullest spec that there is, and a repair is recorded only by the
//! step that has seen it hold.

use std::io;
use std::sync::{Arc, Mutex};

use cgward_host::bundle_state::BundleState;
use cgward_host::{Host, config};
use cgward_policy::config::Rule;
use cgward_policy::path::{form_of, locate};
use cgward_policy::plan::ContainerPlan;
use cgward_policy::rules::mount_options::SharedMounts;
use cgward_policy::rules::placement::{Placement, place};
use cgward_policy::spec::{Edits, Resources, Spec};
use cgward_policy::verdict::{Fault, Judge, Outcome, RuleRefusal};
use cgward_policy::{CgroupVersion, Driver};

use super::plugin_hold::Moment;
use super::{ContainerGuard, Current, Identity, PodGuard};
use crate::apply::{Purpose, Realized};
use crate::container::{RunningContainer, RuntimeOptions};
use crate::lock;
use crate::observe::Observer;
use crate::ownership::{OwnedCgroup, cgroup_of};
use crate::write_back::WriteBack;

/// The edits to make in what the runtime is given, or the refusal.
pub type Verdict = Result<Edits, RuleRefusal>;

/// What the containers of a whole node share.
pub struct PluginGuard {
    host: Arc<dyn Host>,
    write_back: Arc<WriteBack>,
    realized: Arc<Realized>,
    enforces: bool,
}

/// The running sandbox of a container's pod.
#[derive(Clone, Copy)]
pub struct Sandbox<'a> {
    pub cgroups_path: &'a str,
    pub pid: i32,
}

/// One container. Each step that can refuse hands its verdict to `answer` before it records anything.
/// `answer` returns false if containerd has already gone on without it. `describe` asks containerd
/// about the container anew.
pub struct FollowedContainer {
    pod: PodGuard,
    guard: ContainerGuard,
    /// Its last step could not make sure of its limits, so it should be adopted later.
    pub is_unsure: bool,
    /// Whether we gave its unit properties when it was created.
    has_properties: bool,
    /// What was asked, while containerd's copy of the spec has our repair of its CPU pair instead.
    unrepaired: Option<Resources>,
    /// The same, for an update that the runtime has yet to carry out.
    unrepaired_after_update: Option<Option<Resources>>,
}

impl PluginGuard {
    pub fn new(host: Arc<dyn Host>, enforces: bool) -> Self {
        Self { write_back: WriteBack::new(host.clone()), realized: Arc::default(), host, enforces }
    }

    pub async fn follow(
        &self,
        identity: Identity<'_>,
        spec: &Spec,
        runtime: &RuntimeOptions,
    ) -> FollowedContainer {
        let handler = Driver::from_systemd_cgroup(runtime.systemd_cgroup);
        // The pod's sandbox has started under the handler's driver, whether or not that was right.
        let sandbox = Placement {
            form: form_of(&spec.cgroups_path, handler),
            ..Placement::unchecked(handler)
        };
        let precedent = Mutex::new(Some(sandbox.precedent()));
        let (host, write_back, realized) =
            (self.host.clone(), self.write_back.clone(), self.realized.clone());
        let pod = PodGuard { host, precedent, write_back, realized, may_enforce: self.enforces };
        let mut judge = config::judge(&*self.host);
        let guard = pod.unplanned(identity, spec, handler, runtime.is_crun(), &mut judge).await;
        guard.journal.write(judge, &[]);
        lock(&guard.current).asked = spec.clone();
        FollowedContainer {
            pod,
            guard,
            is_unsure: false,
            has_properties: false,
            unrepaired: None,
            unrepaired_after_update: None,
        }
    }
}

impl FollowedContainer {
    /// Refuses a container of a pod that the wrong driver has put outside its cgroup. The sandbox
    /// itself cannot be refused: containerd 2.0 would leave it running, and forget it.
    fn check_sandbox(&self, sandbox: Sandbox<'_>, judge: &mut Judge) -> Result<(), RuleRefusal> {
        let (guard, Sandbox { cgroups_path: path, pid }) = (&self.guard, sandbox);
        let outside = guard.node.as_ref().filter(|node| {
            let location = form_of(path, guard.handler)
                .and_then(|form| locate(path, form, node.rootless).ok());
            let found = cgroup_of(&*guard.host, pid).ok().filter(|_| !guard.host.has_exited(pid));
            location.zip(found).is_some_and(|(location, found)| {
                OwnedCgroup::of_process(pid, &found, &location, &[]).is_err()
            })
        });
        outside.map_or(Ok(()), |node| place(path, guard.handler, None, node, judge).map(drop))
    }

    /// Before the runtime creates the container. Unless containerd shows us the spec's `unified`
    /// keys, a unit property could contradict one, so none is given yet.
    pub fn create(
        &mut self,
        sandbox: Sandbox<'_>,
        mounts: SharedMounts,
        sees_unified: bool,
        answer: impl FnOnce(Verdict) -> bool,
    ) {
        let (asked, mut judge) = (lock(&self.guard.current).asked.clone(), self.judge());
        let placed = self.check_sandbox(sandbox, &mut judge);
        let edits = placed.and_then(|()| self.plan(asked.clone(), &mut judge)).map(|plan| {
            self.guard.enable_controllers(&plan, &mut judge);
            let properties = if sees_unified { plan.edits.properties } else { Vec::new() };
            // containerd fails the create if an earlier plugin has set a field that we set too. So
            // a pair that the runtime can take is left to it, and `start` repairs it.
            let is_v2 = self.guard.node.is_some_and(|node| node.cgroup != CgroupVersion::V1);
            let is_taken = is_v2
                && plan.edits.burst.is_none()
                && plan.asked_bandwidth.is_some_and(|pair| {
                    pair.is_legal() && pair.is_limited() && pair.safe_to_round(None) == pair
                });
            let bandwidth = plan.edits.bandwidth.filter(|_| !is_taken);
            let mounts = self.guard.repaired_mounts(mounts, &mut judge);
            Edits { properties, bandwidth, mounts, withheld: Vec::new(), ..plan.edits }
        });
        let repairs_pair = edits.as_ref().is_ok_and(|edits| edits.bandwidth.is_some());
        let gives_properties = edits.as_ref().is_ok_and(|edits| !edits.properties.is_empty());
        let is_heeded = self.conclude(before_the_runtime(judge), edits, &[], answer);
        self.has_properties = is_heeded && gives_properties;
        if is_heeded && repairs_pair {
            self.unrepaired = Some(asked.resources);
        }
    }

    /// The runtime has created the container from this spec, and the workload has not begun.
    pub async fn start(
        &mut self,
        spec: Spec,
        pid: i32,
        describe: impl AsyncFn() -> io::Result<RunningContainer>,
        answer: impl FnOnce(Verdict) -> bool,
    ) {
        let mut judge = self.judge();
        self.stop_write_back();
        let mut checked = match self.plan(self.as_asked(spec.clone()), &mut judge) {
            Ok(plan) => {
                self.guard.enable_controllers(&plan, &mut judge);
                match self.guard.find_cgroup(pid, false, &mut judge).map(drop) {
                    Ok(()) => {
                        let moment = Moment::Start { has_properties: self.has_properties };
                        self.hold(moment, &spec.resources, describe, &mut judge).await
                    }
                    refused => refused,
                }
            }
            Err(refusal) => Err(refusal),
        };
        if checked.is_err() && self.guard.host.has_exited(pid) {
            judge.forget_refusal();
            checked = Ok(());
        }
        self.conclude(judge, checked.map(|()| Edits::default()), &[], answer);
        self.guard.save();
    }

    /// Before the runtime applies an update. Unless [`Self::updated`] follows, it has failed, and
    /// [`Self::adopt`] must put the cgroup right.
    pub fn update(&mut self, request: &Resources, answer: impl FnOnce(Verdict) -> bool) {
        let (earlier, mut judge) = (lock(&self.guard.current).clone(), self.judge());
        let bytes = serde_json::to_vec(&request.clone().allowing_swap_as(&earlier.asked.resources))
            .unwrap_or_default();
        let planned = self.plan_update(request, &bytes, &earlier, &mut judge);
        let unrepaired = match &planned {
            Ok((edits, asked)) if edits.bandwidth.is_some() => Some(asked.clone()),
            _ => None,
        };
        let edits = planned.map(|(edits, _)| edits);
        let is_heeded = self.conclude(before_the_runtime(judge), edits, &bytes, answer);
        self.unrepaired_after_update =
            request.names_bandwidth().then(|| unrepaired.filter(|_| is_heeded));
    }

    /// The edits, and all that is asked once the update is through.
    fn plan_update(
        &self,
        request: &Resources,
        bytes: &[u8],
        earlier: &Current,
        judge: &mut Judge,
    ) -> Result<(Edits, Resources), RuleRefusal> {
        let guard = &self.guard;
        let Some(node) = &guard.node else { return Ok(Default::default()) };
        let Some(planned) = guard.plan_update(bytes, earlier, node, judge)? else {
            return Ok(Default::default());
        };
        let Current { asked, mut plan } = planned.next;
        // containerd drops what it does not show us from an update that we edit. So the pair is
        // edited only where the runtime could fail on it, and is otherwise written afterwards.
        let could_fail = node.cgroup == CgroupVersion::V1
            || plan.asked_bandwidth.is_some_and(|pair| !pair.is_legal());
        let bandwidth = plan
            .edits
            .bandwidth
            .filter(|pair| could_fail && (pair.is_limited() || plan.edits.omits_bandwidth));
        plan.edits = Edits {
            bandwidth,
            omits_bandwidth: plan.edits.omits_bandwidth && bandwidth.is_some(),
            ..Edits::default()
        };
        if bandwidth.is_some() && would_lose_swap(request, &earlier.asked.resources) {
            judge.fatal(Fault::new(
                Rule::CpuBandwidth,
                "the update changes the memory limit, and has a CPU quota that needs a repair",
                "containerd would drop the swap limit from a repaired update",
                "change CPU and memory in separate updates",
            ))?;
        }
        if let Some(owned) = guard.cgroup.get() {
            // containerd repeats the memory limit in every update. A plugin cannot put a raised one
            // in its place, since containerd would store that as what was asked.
            let fault =
                guard.gate(Purpose::Request, judge).memory_fault(owned, &plan.limits, judge);
            fault.map_or(Ok(()), |fault| judge.fatal(fault))?;
            self.stop_write_back();
            guard.enable_controllers(&plan, judge);
            guard.write_ahead_of_runtime(owned, node, &plan, Some(&earlier.plan.limits), judge);
        }
        Ok((plan.edits, asked.resources))
    }

    /// What is asked now, before any repair.
    pub fn asked(&self) -> Resources {
        lock(&self.guard.current).asked.resources.clone()
    }

    /// The runtime has applied an update, and this is containerd's spec now. Nothing can be refused.
    pub async fn updated(
        &mut self,
        spec: Spec,
        describe: impl AsyncFn() -> io::Result<RunningContainer>,
        answer: impl FnOnce(Verdict) -> bool,
    ) {
        if let Some(unrepaired) = self.unrepaired_after_update.take() {
            self.unrepaired = unrepaired;
        }
        let (earlier, asked, mut judge) = (
            lock(&self.guard.current).clone(),
            self.as_asked(spec.clone()),
            self.judge().lenient(),
        );
        let bytes = serde_json::to_vec(&asked.resources).unwrap_or_default();
        let guard = &self.guard;
        self.stop_write_back();
        if let Some(node) = &guard.node
            && let Ok(Some(planned)) = guard.plan_update(&bytes, &earlier, node, &mut judge)
        {
            *lock(&guard.current) = Current { asked, plan: planned.next.plan };
            let _ = self
                .hold(Moment::Update(&earlier.plan.limits), &spec.resources, describe, &mut judge)
                .await;
        }
        judge.refusal_had_no_effect();
        self.conclude(judge, Ok(Edits::default()), &bytes, answer);
        self.guard.save();
    }

    /// Takes up a container whose start or last update we have not seen through. Only what has
    /// provably been lost is restored, and nothing is refused.
    pub async fn adopt(
        &mut self,
        container: &RunningContainer,
        describe: impl AsyncFn() -> io::Result<RunningContainer>,
    ) {
        self.unrepaired_after_update = None;
        self.stop_write_back();
        let mut judge = self.judge().lenient();
        let Some((node, plan)) = self.guard.node.zip(self.plan_as_before(&container.spec)) else {
            return;
        };
        let host = self.guard.host.clone();
        match Observer::without_bus(&*host, node).place(container, &plan.limits) {
            Ok((Some(owned), _)) => {
                self.guard.cgroup.get_or_init(|| owned);
                let _ = self
                    .hold(Moment::Adoption, &container.spec.resources, describe, &mut judge)
                    .await;
            }
            Err(error) if !host.has_exited(container.pid) => {
                judge.unknown(
                    Rule::Verify,
                    &format!("cannot take up the running container: {error}"),
                );
            }
            _ => {}
        }
        judge.refusal_had_no_effect();
        self.guard.journal.write(judge, &[]);
        self.guard.save();
    }

    async fn hold(
        &mut self,
        moment: Moment<'_>,
        stored: &Resources,
        describe: impl AsyncFn() -> io::Result<RunningContainer>,
        judge: &mut Judge,
    ) -> Result<(), RuleRefusal> {
        self.is_unsure =
            !self.guard.hold_what_is_still_asked(moment, stored, describe, judge).await?;
        Ok(())
    }

    /// Plans for containerd's spec. If its CPU pair is just what our repair of the saved one gives,
    /// the saved one is what was asked. What the rules say of either was recorded long ago.
    fn plan_as_before(&mut self, spec: &Spec) -> Option<ContainerPlan> {
        let saved = BundleState::load(&*self.guard.host, &self.guard.journal.bundle).ok().flatten();
        let mut unrecorded = self.judge().lenient();
        let stored = self.plan(spec.clone(), &mut unrecorded).ok()?;
        self.unrepaired =
            saved.map(|saved| saved.spec.resources).filter(|asked| *asked != spec.resources);
        if self.unrepaired.is_some()
            && let Ok(plan) = self.plan(self.as_asked(spec.clone()), &mut unrecorded)
            && plan.edits.bandwidth.is_some_and(|given| Some(given) == stored.asked_bandwidth)
        {
            return Some(plan);
        }
        self.unrepaired = None;
        *lock(&self.guard.current) = Current { asked: spec.clone(), plan: stored.clone() };
        Some(stored)
    }

    fn judge(&self) -> Judge {
        config::judge(&*self.guard.host).for_plugin(self.guard.may_enforce)
    }

    fn as_asked(&self, spec: Spec) -> Spec {
        match &self.unrepaired {
            Some(asked) => Spec { resources: spec.resources.with_bandwidth_of(asked), ..spec },
            None => spec,
        }
    }

    fn plan(&mut self, asked: Spec, judge: &mut Judge) -> Result<ContainerPlan, RuleRefusal> {
        let plan = self.pod.plan(&mut self.guard, &asked, judge)?;
        *lock(&self.guard.current) = Current { asked, plan: plan.clone() };
        Ok(plan)
    }

    fn stop_write_back(&self) {
        self.guard.cgroup.get().map(|cgroup| self.guard.write_back.stop(cgroup));
    }

    /// Answers, and then records. Returns whether the answer was in time.
    fn conclude(
        &self,
        mut judge: Judge,
        verdict: Verdict,
        request: &[u8],
        answer: impl FnOnce(Verdict) -> bool,
    ) -> bool {
        let is_heeded = answer(verdict);
        if !is_heeded {
            judge.forget_repairs_of(Rule::MountOptions);
            judge.refusal_had_no_effect();
            judge.unknown(
                Rule::Verify,
                "the checks took too long, so containerd went on before they ended",
            );
        }
        self.guard.journal.write(judge, request);
        is_heeded
    }
}

/// Leaves out the repairs that the step after the runtime's will see hold, and record then.
fn before_the_runtime(mut judge: Judge) -> Judge {
    let is_made = |id: &str| [Rule::Delegation.id(), Rule::MountOptions.id()].contains(&id);
    judge.notes.retain(|note| {
        !note.is_routine() && (note.action != Outcome::Repaired || is_made(&note.finding.id))
    });
    judge
}

/// An edited update with a memory limit gets a swap limit of the same size, unless a key overrides it.
/// One that keeps the memory limit can simply leave that out.
fn would_lose_swap(request: &Resources, earlier: &Resources) -> bool {
    request.memory_limit().is_some_and(|limit| Some(limit) != earlier.memory_limit())
        && earlier.swap_allowance().is_some_and(|allowance| allowance != 0)
        && !earlier.has_unified("memory.swap.max")
}
