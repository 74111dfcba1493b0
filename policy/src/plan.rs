//! Puts the rules together into a plan: plain data, which the shim applies and `explain` prints.

use std::collections::BTreeMap;

use oci_spec::runtime::LinuxResources;

use crate::Driver;
use crate::bandwidth::Bandwidth;
use crate::config::Rule;
use crate::limit::{self, Limit};
use crate::node::{Ancestry, Node};
use crate::rules::delegation::{self, Enable};
use crate::rules::placement::Placement;
use crate::rules::{cpu, durability, startable, verify};
use crate::spec::Edits;
use crate::table::Role;
use crate::value::Value;
use crate::verdict::{Judge, RuleRefusal};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerPlan {
    /// To make in what the runtime is given.
    pub edits: Edits,
    /// To do before the runtime runs, in order.
    pub enable: Vec<Enable>,
    /// What each file must hold afterwards.
    pub limits: Vec<Limit>,
    /// The CPU pair as it was asked, before any repair.
    pub asked_bandwidth: Option<Bandwidth>,
}

/// What a plan depends on, besides the spec and the configuration.
#[derive(Clone, Copy, Debug)]
pub struct PlanContext<'a> {
    pub node: &'a Node,
    pub ancestry: &'a Ancestry,
    pub placement: &'a Placement,
    /// Changes only what the runtime is given, never what the files are to hold.
    pub runtime_is_crun: bool,
}

impl ContainerPlan {
    /// `annotated` names the unit properties that the spec sets by itself.
    pub fn for_create(
        resources: &LinuxResources,
        annotated: &[String],
        context: PlanContext<'_>,
        judge: &mut Judge,
    ) -> Result<Self, RuleRefusal> {
        let mut plan = Self::of(resources, None, context, judge)?;
        startable::memory(resources, &plan.limits, context.node, judge)?;
        plan.edits.shares = startable::shares(resources, judge)?;
        startable::ambiguous(resources, context.node, judge);
        plan.enable = delegation::delegate(
            &plan.limits,
            context.placement.driver,
            context.node,
            context.ancestry,
            judge,
        )?;
        plan.edits.cgroups_path.clone_from(&context.placement.new_path);
        if context.placement.unit().is_some() {
            plan.edits.properties =
                durability::initial_properties(&plan.limits, annotated, context.node, judge);
            plan.edits.withheld = durability::withheld_keys(&plan.limits, context.node, judge);
        }
        Ok(plan)
    }

    /// The plan after an update, which keeps every limit that the update does not name.
    pub fn for_update(
        &self,
        resources: &LinuxResources,
        context: PlanContext<'_>,
        judge: &mut Judge,
    ) -> Result<Self, RuleRefusal> {
        let update = Self::of(resources, Some(self), context, judge)?;
        let mut limits = self.limits.clone();
        limit::overlay(&mut limits, update.limits);
        limit::drop_idle_weight(&mut limits);
        let changed: Vec<Limit> =
            limit::changed_since(&limits, &self.limits).into_iter().cloned().collect();
        let enable = delegation::delegate(
            &changed,
            context.placement.driver,
            context.node,
            context.ancestry,
            judge,
        )?;
        Ok(Self {
            limits,
            enable,
            asked_bandwidth: update.asked_bandwidth.or(self.asked_bandwidth),
            ..update
        })
    }

    /// Whether a v1 ancestor keeps the CPU share below what was asked.
    pub fn is_capped(&self) -> bool {
        let pairs = self.asked_bandwidth.zip(limit::bandwidth(&self.limits));
        pairs.is_some_and(|(asked, planned)| asked.exceeds(planned))
    }

    /// Whether the runtime is given another value than the planned one, or none, so that the shim
    /// must write this limit itself.
    pub fn is_written_by_shim(&self, limit: &Limit) -> bool {
        (self.edits.bandwidth.is_some() && limit.is_cpu_bandwidth())
            || self.edits.withheld.contains(&limit.name)
    }

    /// Each file's name and planned content.
    pub fn files(&self) -> BTreeMap<String, String> {
        self.limits.iter().flat_map(|limit| limit.contents(&limit.value)).collect()
    }

    fn of(
        resources: &LinuxResources,
        earlier: Option<&Self>,
        context: PlanContext<'_>,
        judge: &mut Judge,
    ) -> Result<Self, RuleRefusal> {
        verify::keys(resources, context.node, context.ancestry, judge)?;
        verify::values(resources, context.node, judge)?;
        verify::fields_without_a_file(resources, context.node, judge);
        let mut plan = Self {
            limits: limit::limits(resources, context.node, context.ancestry),
            ..Self::default()
        };
        let Some(asked) = limit::bandwidth(&plan.limits) else { return Ok(plan) };
        plan.asked_bandwidth = Some(asked);

        // CRI sends the original pair again with each update. The first decision stands, unless an
        // ancestor lowered the share then: it may allow more by now.
        let decided = earlier
            .filter(|earlier| earlier.asked_bandwidth == Some(asked) && !earlier.is_capped());
        let target = match decided.and_then(|earlier| limit::bandwidth(&earlier.limits)) {
            Some(target) => target,
            None => context.target(asked, judge)?,
        };
        let rounds =
            context.placement.driver == Driver::Systemd && judge.enforces(Rule::CpuBandwidth);
        let handed = if rounds && target.is_legal() {
            target.safe_to_round(context.ceiling())
        } else {
            target
        };
        let quota = resources.cpu().as_ref().and_then(|cpu| cpu.quota());
        let trips_crun = context.runtime_is_crun
            && quota.is_some_and(i64::is_negative)
            && judge.enforces(Rule::CpuBandwidth);
        if handed != asked || trips_crun {
            // Older crun fails on a quota of -1, or takes it for 1%. Only runc needs one, to lift
            // a quota that it remembers and would write again.
            let old = earlier.and_then(|earlier| limit::bandwidth(&earlier.limits));
            let must_lift = !context.runtime_is_crun && old.is_some_and(Bandwidth::is_limited);
            plan.edits.bandwidth = Some(handed);
            plan.edits.omits_bandwidth = !handed.is_limited() && !must_lift;
        }

        for limit in &mut plan.limits {
            match limit.value {
                Value::Bandwidth(_) => limit.value = Value::Bandwidth(target),
                Value::Number(burst) if limit.role == Role::CpuBurst => {
                    let fitting = cpu::burst(burst, asked, target, judge)?;
                    let handed_burst =
                        if handed == target { fitting } else { fitting.min(handed.quota) };
                    plan.edits.burst = (handed_burst != burst).then_some(handed_burst);
                    limit.value = Value::Number(fitting);
                }
                _ => {}
            }
        }
        Ok(plan)
    }
}

impl PlanContext<'_> {
    fn ceiling(&self) -> Option<Bandwidth> {
        self.ancestry.cpu_ceiling.as_ref().map(|ceiling| ceiling.bandwidth)
    }

    fn target(&self, asked: Bandwidth, judge: &mut Judge) -> Result<Bandwidth, RuleRefusal> {
        let manager = (self.placement.driver == Driver::Systemd).then_some(self.node.systemd);
        let pair = cpu::bandwidth(asked, manager, self.ancestry.cpu_ceiling.as_ref(), judge)?;
        match manager {
            Some(systemd) if !pair.is_above(self.ceiling()) => {
                durability::stable_bandwidth(pair, systemd, self.ceiling(), judge)
            }
            _ => Ok(pair),
        }
    }
}
