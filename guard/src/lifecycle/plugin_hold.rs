//! The plugin's hold. containerd does not wait for a late plugin, so any number of resizes may have
//! passed since a plan was made. Nothing is written until containerd and the runtime's record have
//! said that it is still asked.

use std::io;
use std::time::Duration;

use cgward_policy::config::Rule;
use cgward_policy::limit::{self, Limit};
use cgward_policy::node::Node;
use cgward_policy::plan::ContainerPlan;
use cgward_policy::reconcile::{Action, file_looks_resized, looks_like_resize};
use cgward_policy::rules::durability;
use cgward_policy::snapshot::CgroupSnapshot;
use cgward_policy::spec::Resources;
use cgward_policy::value::Value;
use cgward_policy::verdict::{Judge, RuleRefusal};
use cgward_policy::wanted::Wanted;

use super::hold::Hold;
use super::{ContainerGuard, Current};
use crate::apply::{Purpose, Scope};
use crate::container::{Asked, RunningContainer};
use crate::lock;
use crate::observe::{Observation, Observer};
use crate::repair::{RepairOutcome, SETTLE};

#[derive(Clone, Copy)]
pub(super) enum Moment<'a> {
    /// The unit may have been given properties at its creation.
    Start {
        has_properties: bool,
    },
    /// After an update, from these limits.
    Update(&'a [Limit]),
    Adoption,
}

impl ContainerGuard {
    /// `stored` is what containerd had when the plan was made. Says whether it could see the container well enough.
    pub(super) async fn hold_what_is_still_asked(
        &self,
        moment: Moment<'_>,
        stored: &Resources,
        describe: impl AsyncFn() -> io::Result<RunningContainer>,
        judge: &mut Judge,
    ) -> Result<bool, RuleRefusal> {
        let Some((owned, node)) = self.cgroup.get().zip(self.node) else { return Ok(true) };
        let current = lock(&self.current).clone();
        let (mut plan, gate) = (current.plan.clone(), self.gate(Purpose::Repair, judge));
        let observer = Observer::without_bus(&*self.host, node);
        let mut first = observer.observe_briefly(owned, Wanted::planned(plan.limits.clone()));
        let (earlier, has_runtime_run) = match moment {
            Moment::Start { .. } => (&[][..], true),
            Moment::Update(earlier) => (earlier, true),
            Moment::Adoption => (&current.plan.limits[..], false),
        };
        let names = |limits: &[&Limit]| Vec::from_iter(limits.iter().map(|it| it.name.clone()));
        let ours = plan.limits.iter().filter(|limit| plan.is_written_by_shim(limit));
        let unwritten =
            names(&Vec::from_iter(ours.filter(|_| has_runtime_run && !gate.only_audits())));
        let just_applied =
            [names(&limit::changed_since(&plan.limits, earlier)), unwritten.clone()].concat();
        if has_runtime_run {
            // Somebody has changed it past containerd, and this update does not say otherwise.
            plan.limits.retain(|limit| {
                just_applied.contains(&limit.name) || !file_looks_resized(limit, &first.snapshot)
            });
            first.wanted.limits.clone_from(&plan.limits);
        }
        let look = || async {
            let described = describe().await;
            if owned.pid.is_some_and(|pid| self.host.has_exited(pid)) {
                return Ok(None);
            }
            let mut container = described?;
            if container.spec.resources == *stored {
                container.spec.resources = current.asked.resources.clone();
            }
            let Asked { wanted, gaps, records, .. } = observer.asked(&container)?;
            // Without a record, a resize could be taken for drift.
            gaps.into_iter().next().map_or(Ok(()), |gap| Err(io::Error::other(gap)))?;
            let wanted =
                wanted.with_plan(&plan.limits, &self.sources(&current, &node), &just_applied);
            let mut seen = Observation { records, ..observer.observe_briefly(owned, wanted) };
            seen.wanted.limits.retain(|limit| !is_resized_slightly(limit, &plan, &seen.snapshot));
            Ok(Some(seen))
        };
        // Most containers need nothing written, and so no call to containerd.
        let has_work = |it: &Action| it.changed_file().is_some() || it.postpones_memory();
        if gate.actions(&first, Scope::default()).iter().any(has_work) {
            self.save();
            first = match look().await {
                Ok(Some(seen)) => seen,
                Ok(None) => return Ok(true),
                Err(error) => {
                    judge.forget_repairs();
                    judge.unknown(
                        Rule::Verify,
                        &format!("cannot tell what it asks for now: {error}"),
                    );
                    return Ok(false);
                }
            };
        }
        // A plan has to assume that the unit lacks all that some runtime leaves out. Now it can be seen.
        if matches!(moment, Moment::Adoption | Moment::Start { has_properties: false })
            && let Some(unit) = &first.snapshot.saved
        {
            durability::forget_unsent(judge);
            durability::judge_unsent(
                unit,
                &first.wanted.limits,
                &node,
                first.snapshot.nested,
                judge,
            );
        }
        let to_repair = gate.files_to_repair(&first, Scope::default());
        let mut doubtful = first.wanted.limits.iter().filter(|it| to_repair.contains(&it.name));
        // Just after its runtime has run, no other resize is likely, and containerd is waiting.
        let waits =
            !has_runtime_run && doubtful.any(|asked| looks_like_resize(asked, &first.snapshot));
        let settle = if waits { SETTLE } else { Duration::ZERO };
        let hold = Hold { plan: &plan, earlier, unwritten: &unwritten, settle };
        Ok(!matches!(self.hold(first, look, hold, judge).await?, RepairOutcome::Unknown(_)))
    }

    /// The values that the plan was made from, and the CPU pair that the runtime got in place of one.
    fn sources(&self, Current { asked, plan }: &Current, node: &Node) -> Vec<Limit> {
        let resources = asked.resources.typed().unwrap_or_default();
        let mut sources = limit::limits(&resources, node, &self.ancestry(&resources, node));
        let pair = sources.iter().find(|limit| limit.value.bandwidth().is_some());
        let given =
            pair.zip(plan.edits.bandwidth).map(|(it, given)| it.with(Value::Bandwidth(given)));
        sources.extend(given);
        sources
    }
}

/// A planned CPU pair is held exactly, which must not undo a resize by less than one percent.
fn is_resized_slightly(wanted: &Limit, plan: &ContainerPlan, snapshot: &CgroupSnapshot) -> bool {
    let held = limit::find(&snapshot.kernel, &wanted.name).and_then(|held| held.value.bandwidth());
    let Some((held, pair)) = held.zip(wanted.value.bandwidth()) else { return false };
    let asked = plan.asked_bandwidth.filter(|_| plan.limits.contains(wanted)).unwrap_or(pair);
    held != pair && wanted.is_met_by(&Value::Bandwidth(held)) && !held.is_rounding_of(asked)
}
