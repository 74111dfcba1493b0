//! Before the runtime creates a container: plan, and prepare its spec and its ancestors.

use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cgward_host::systemd;
use cgward_policy::Driver;
use cgward_policy::config::Rule;
use cgward_policy::path::form_of;
use cgward_policy::plan::ContainerPlan;
use cgward_policy::rules::placement::{Placement, place};
use cgward_policy::spec::Spec;
use cgward_policy::verdict::{Fault, Judge, RuleRefusal};

use super::journal::{Journal, open_judge};
use super::keeper::Kept;
use super::{Current, Guard, Pod};
use crate::bundle::Bundle;
use crate::error::Context;
use crate::sync::lock;

pub struct Admission<'a> {
    pub namespace: &'a str,
    pub id: &'a str,
    pub bundle: &'a Path,
    /// The bundle's `config.json`.
    pub spec: &'a [u8],
    /// The handler's option.
    pub systemd_cgroup: bool,
    pub runtime_is_crun: bool,
}

impl Pod {
    pub async fn admit(&self, admission: Admission<'_>) -> Result<Guard, RuleRefusal> {
        let began = Instant::now();
        let mut judge = open_judge();
        let handler = Driver::from_systemd_cgroup(admission.systemd_cgroup);
        let asked = Spec::parse(admission.spec).unwrap_or_else(|error| {
            judge
                .unknown(Rule::Verify, &format!("cannot read the spec's cgroup settings: {error}"));
            Spec::default()
        });
        let has_unit = form_of(&asked.cgroups_path, handler).unwrap_or(handler) == Driver::Systemd;
        let node = cgward_host::node::observe(has_unit).await;
        let node = node.inspect_err(|error| {
            judge.unknown(Rule::Verify, &format!("cannot see the node's cgroups: {error}"))
        });
        let mut guard = Guard {
            bundle: Bundle::at(admission.bundle),
            handler,
            runtime_is_crun: admission.runtime_is_crun,
            placement: Placement::unchecked(handler),
            node: node.ok(),
            journal: Journal::new(
                admission.id,
                asked.subject_in(admission.namespace, admission.id),
            ),
            current: Mutex::default(),
            pending: Mutex::default(),
            group: Default::default(),
            kept: Kept::new(self.keeper.clone()),
            admission_time: Duration::ZERO,
        };
        let plan = self.plan(&mut guard, &asked, &mut judge);
        let prepared = plan.map(|plan| {
            guard.prepare(&plan, admission.spec, &mut judge);
            *lock(&guard.current) = Current { asked, plan };
        });
        if let (Ok(()), Some(scope)) = (&prepared, guard.placement.unit()) {
            clear_leftover(scope, &mut judge).await;
        }
        // Dropping a refused guard writes the notes too.
        *lock(&guard.pending) = Some(judge);
        guard.admission_time = began.elapsed();
        prepared.map(|()| guard)
    }

    fn plan(
        &self,
        guard: &mut Guard,
        asked: &Spec,
        judge: &mut Judge,
    ) -> Result<ContainerPlan, RuleRefusal> {
        let Some(node) = &guard.node else { return Ok(ContainerPlan::default()) };
        let precedent = *lock(&self.precedent);
        guard.placement = place(&asked.cgroups_path, guard.handler, precedent, node, judge)?;
        let resources = asked.resources.typed().unwrap_or_else(|error| {
            judge.unknown(Rule::Verify, &format!("cannot read linux.resources: {error}"));
            Default::default()
        });
        let ancestry = guard.observe(&resources, node);
        let context = guard.context(node, &ancestry);
        let plan =
            ContainerPlan::for_create(&resources, &asked.annotated_properties, context, judge)?;
        lock(&self.precedent).get_or_insert(guard.placement.precedent());
        Ok(plan)
    }
}

/// Older runc takes a failed scope of the container's name for its own, and runs it with no unit.
async fn clear_leftover(scope: &str, judge: &mut Judge) {
    if !systemd::has_scope(scope) {
        return;
    }
    let asked = format!("the container's unit is {scope}");
    let fault = Fault::new(Rule::Verify, asked, "systemd still has one of that name", "");
    if judge.repair_always(fault, "reset it if it has failed")
        && let Err(error) = systemd::reset_failed(scope).await
    {
        judge.unknown(Rule::Verify, &format!("cannot reset {scope}: {error}"));
    }
}

impl Guard {
    fn prepare(&self, plan: &ContainerPlan, spec: &[u8], judge: &mut Judge) {
        if !plan.edits.is_empty() {
            let edited = plan.edits.apply_to_spec(spec).context("edit config.json");
            if let Err(error) = edited.and_then(|edited| self.bundle.write("config.json", &edited))
            {
                judge.unknown(
                    Rule::Verify,
                    &format!("the runtime gets the spec unrepaired: {error}"),
                );
            }
        }
        Self::enable_controllers(plan, judge);
    }
}
