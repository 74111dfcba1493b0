//! Around the runtime's update: plan again, and leave either every new limit or every old one.

use std::future::Future;

use cgward_host::group::{self, Group};
use cgward_policy::CgroupVersion;
use cgward_policy::config::Rule;
use cgward_policy::limit::{self, Limit};
use cgward_policy::node::Node;
use cgward_policy::plan::ContainerPlan;
use cgward_policy::rules::memory_shrink;
use cgward_policy::spec::Resources;
use cgward_policy::value::Value;
use cgward_policy::verdict::{Judge, RuleRefusal};

use super::journal::open_judge;
use super::{Current, Guard};
use crate::sync::lock;

pub enum UpdateError<E> {
    Refused(RuleRefusal),
    Runtime(E),
}

impl<E> From<RuleRefusal> for UpdateError<E> {
    fn from(refusal: RuleRefusal) -> Self {
        Self::Refused(refusal)
    }
}

/// An update that the rules let through.
struct Planned {
    next: Current,
    /// What to give the runtime, if not the request as it came.
    edited: Option<Vec<u8>>,
}

impl Guard {
    /// `run` has the runtime apply resources. Updates of one container must not overlap.
    pub async fn update<E, F>(
        &self,
        request: &[u8],
        run: impl FnOnce(Vec<u8>) -> F,
    ) -> Result<(), UpdateError<E>>
    where
        F: Future<Output = Result<(), E>>,
    {
        let mut judge = open_judge();
        let updated = Box::pin(self.try_update(request, run, &mut judge)).await;
        self.journal.write(judge, request);
        updated
    }

    async fn try_update<E, F>(
        &self,
        request: &[u8],
        run: impl FnOnce(Vec<u8>) -> F,
        judge: &mut Judge,
    ) -> Result<(), UpdateError<E>>
    where
        F: Future<Output = Result<(), E>>,
    {
        let earlier = lock(&self.current).clone();
        let planned = self
            .node
            .as_ref()
            .map(|node| self.plan_update(request, &earlier, node, judge))
            .transpose()?;
        let (Some(node), Some(Planned { next, edited })) = (&self.node, planned.flatten()) else {
            // What the files should hold is no longer known.
            self.kept.clear();
            return run(request.to_vec()).await.map_err(UpdateError::Runtime);
        };
        let resources = edited.unwrap_or_else(|| request.to_vec());
        let Some(group) = self.group.get() else {
            run(resources).await.map_err(UpdateError::Runtime)?;
            *lock(&self.current) = next;
            return Ok(());
        };
        check_memory(group, &next.plan, &earlier.plan, judge)?;

        let snapshot = |limit: &Limit| Some(limit.undone(group::read(&group.cgroup, limit).ok()?));
        let before: Vec<Limit> = next.plan.limits.iter().filter_map(snapshot).collect();
        let kept = self.kept.clear();
        Self::enable_controllers(&next.plan, judge);
        if judge.enforces(Rule::CpuBandwidth) {
            clear_the_way(group, &next.plan, &before);
        }
        let applied = async {
            run(resources).await.map_err(UpdateError::Runtime)?;
            let held = self.verify(group, &next.plan, &earlier.plan, node, judge)?;
            Ok(self.make_durable(group, held, node, judge).await?)
        };
        let outcome = applied.await;
        match outcome {
            Ok(()) => *lock(&self.current) = next,
            Err(_) if judge.enforces(Rule::Verify) => {
                self.roll_back(group, before, node, judge).await
            }
            Err(_) => drop(self.kept.set(group, kept)),
        }
        self.save();
        outcome
    }

    /// `None` if the request cannot be read, which leaves it to the runtime.
    fn plan_update(
        &self,
        request: &[u8],
        earlier: &Current,
        node: &Node,
        judge: &mut Judge,
    ) -> Result<Option<Planned>, RuleRefusal> {
        let read = Resources::parse(request).and_then(|sent| {
            let completed = sent.clone().completed_from(&earlier.asked.resources);
            Ok((sent, completed.typed()?, completed))
        });
        let unreadable =
            |error: &_| judge.unknown(Rule::Verify, &format!("cannot read the update: {error}"));
        let Ok((sent, typed, completed)) = read.inspect_err(unreadable) else { return Ok(None) };

        let ancestry = self.observe(&typed, node);
        let plan = earlier.plan.for_update(&typed, self.context(node, &ancestry), judge)?;
        let edited = (!plan.edits.is_empty())
            .then(|| serde_json::to_vec(&plan.edits.apply_to_resources(sent)).ok());
        let mut asked = earlier.asked.clone();
        asked.resources = completed.over(&asked.resources);
        Ok(Some(Planned { next: Current { asked, plan }, edited: edited.flatten() }))
    }

    /// A runtime that fails halfway leaves some new values in the files, and more in the unit.
    async fn roll_back(&self, group: &Group, before: Vec<Limit>, node: &Node, judge: &mut Judge) {
        for (limit, error) in group.write(&before) {
            judge.unknown(
                Rule::Verify,
                &format!("cannot take {} back after a failed update: {error}", limit.name),
            );
        }
        // Going back is no news, and nothing is left to refuse.
        let _ = self.make_durable(group, before, node, &mut judge.lenient()).await;
    }
}

fn check_memory(
    group: &Group,
    plan: &ContainerPlan,
    earlier: &ContainerPlan,
    judge: &mut Judge,
) -> Result<(), RuleRefusal> {
    let version = group.cgroup.version();
    let (file, _) = memory_shrink::files(version);
    if !judge.checks(Rule::MemoryShrink)
        || limit::find(&plan.limits, file) == limit::find(&earlier.limits, file)
    {
        return Ok(());
    }
    match group.memory_usage() {
        Ok(usage) => memory_shrink::check(&plan.limits, &usage, version)
            .map_or(Ok(()), |fault| judge.fatal(fault)),
        Err(error) => {
            judge.unknown(
                Rule::MemoryShrink,
                &format!("cannot read the container's memory: {error}"),
            );
            Ok(())
        }
    }
}

/// Makes the CPU writes that the kernel would refuse in the order that runtimes and systemd use:
/// a burst falls before its quota, and on v1 the period moves while the quota is lifted.
fn clear_the_way(group: &Group, plan: &ContainerPlan, before: &[Limit]) {
    let old = |limit: &Limit| limit::find(before, &limit.name).map(|old| &old.value);
    let steps = plan.limits.iter().rev().filter_map(|limit| match (&limit.value, old(limit)?) {
        (Value::Number(burst), Value::Number(old)) if limit.is_burst() => {
            Some(plan.edits.burst.unwrap_or(*burst))
                .filter(|burst| burst < old)
                .map(|burst| limit.with(Value::Number(burst)))
        }
        (Value::Bandwidth(pair), Value::Bandwidth(old))
            if group.cgroup.version() == CgroupVersion::V1 =>
        {
            let handed = plan.edits.bandwidth.unwrap_or(*pair);
            (handed.period != old.period).then(|| limit.with(Value::Bandwidth(handed)))
        }
        _ => None,
    });
    // If one fails, so does the runtime's, which then says why.
    group.write(&steps.collect::<Vec<_>>());
}
