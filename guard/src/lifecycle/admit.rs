//! Before the runtime creates a container: plan, and prepare its spec and its ancestors.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cgward_host::config;
use cgward_host::unit_files::TRANSIENT;
use cgward_policy::Driver;
use cgward_policy::config::Rule;
use cgward_policy::path::form_of;
use cgward_policy::plan::ContainerPlan;
use cgward_policy::rules::mount_options::{Mount, SharedMounts};
use cgward_policy::rules::placement::{Placement, place};
use cgward_policy::spec::Spec;
use cgward_policy::verdict::{Fault, Judge, RuleRefusal};

use super::journal::Journal;
use super::{ContainerGuard, Current, PodGuard};
use crate::lock;

/// A container that is about to be created.
pub struct Admission<'a> {
    pub namespace: &'a str,
    pub id: &'a str,
    pub bundle: &'a Path,
    /// The bundle's `config.json`.
    pub spec: &'a [u8],
    /// The handler's option.
    pub systemd_cgroup: bool,
    pub runtime_is_crun: bool,
    /// The runtime has a kernel of its own, in which the container's mounts are made.
    pub runtime_is_sandboxed: bool,
}

#[derive(Clone, Copy)]
pub struct Identity<'a> {
    /// containerd's, not the pod's.
    pub namespace: &'a str,
    pub id: &'a str,
    /// Where the container's plan is saved.
    pub directory: &'a Path,
}

impl PodGuard {
    pub async fn admit(&self, admission: Admission<'_>) -> Result<ContainerGuard, RuleRefusal> {
        let began = self.host.now();
        let mut judge = config::judge(&*self.host);
        let handler = Driver::from_systemd_cgroup(admission.systemd_cgroup);
        let asked = Spec::parse(admission.spec).unwrap_or_else(|error| {
            judge
                .unknown(Rule::Verify, &format!("cannot read the spec's cgroup settings: {error}"));
            Spec::default()
        });
        let identity = Identity {
            namespace: admission.namespace,
            id: admission.id,
            directory: admission.bundle,
        };
        let mut guard =
            self.unplanned(identity, &asked, handler, admission.runtime_is_crun, &mut judge).await;
        let planned = self.plan(&mut guard, &asked, &mut judge).map(|mut plan| {
            if !admission.runtime_is_sandboxed {
                let mounts = SharedMounts::in_spec(admission.spec);
                plan.edits.mounts = guard.repaired_mounts(mounts, &mut judge);
            }
            guard.prepare(&plan, admission.spec, &mut judge);
            *lock(&guard.current) = Current { asked, plan };
        });
        if let (Ok(()), Some(scope)) = (&planned, guard.placement.unit()) {
            self.clear_leftover(scope, &mut judge).await;
        }
        // A refused guard is dropped here, which records the notes.
        *lock(&guard.pending) = Some(judge);
        guard.admission_time = self.host.now() - began;
        planned.map(|()| guard)
    }

    pub(super) async fn unplanned(
        &self,
        identity: Identity<'_>,
        asked: &Spec,
        handler: Driver,
        runtime_is_crun: bool,
        judge: &mut Judge,
    ) -> ContainerGuard {
        let has_unit = form_of(&asked.cgroups_path, handler).unwrap_or(handler) == Driver::Systemd;
        let node = self.host.describe(has_unit).await.inspect_err(|error| {
            judge.unknown(Rule::Verify, &format!("cannot see the node's cgroups: {error}"))
        });
        let subject = asked.subject_in(identity.namespace, identity.id);
        ContainerGuard {
            host: self.host.clone(),
            namespace: identity.namespace.to_owned(),
            may_enforce: self.may_enforce,
            handler,
            runtime_is_crun,
            placement: Placement::unchecked(handler),
            node: node.ok(),
            journal: Arc::new(Journal::new(
                self.host.clone(),
                identity.id,
                identity.directory,
                subject,
            )),
            current: Mutex::default(),
            pending: Mutex::default(),
            cgroup: Default::default(),
            write_back: self.write_back.clone(),
            realized: self.realized.clone(),
            kept_memory: Mutex::default(),
            has_ended: false.into(),
            admission_time: Duration::ZERO,
        }
    }

    pub(super) fn plan(
        &self,
        guard: &mut ContainerGuard,
        asked: &Spec,
        judge: &mut Judge,
    ) -> Result<ContainerPlan, RuleRefusal> {
        let Some(node) = &guard.node else { return Ok(ContainerPlan::default()) };
        let precedent = *lock(&self.precedent);
        let (path, handler) = (&asked.cgroups_path, guard.handler);
        guard.placement = match Placement::of_crun_only_path(path, handler, node) {
            Some(placement) if guard.runtime_is_crun => placement,
            _ => place(path, handler, precedent, node, judge)?,
        };
        let resources = asked.resources.typed().unwrap_or_else(|error| {
            judge.unknown(Rule::Verify, &format!("cannot read linux.resources: {error}"));
            Default::default()
        });
        let ancestry = guard.ancestry(&resources, node);
        let context = guard.context(node, &ancestry);
        let plan =
            ContainerPlan::for_create(&resources, &asked.annotated_properties, context, judge)?;
        lock(&self.precedent).get_or_insert(guard.placement.precedent());
        Ok(plan)
    }

    /// If a failed scope has the container's name, older runc takes it for its own, and runs the
    /// container with no unit.
    async fn clear_leftover(&self, scope: &str, judge: &mut Judge) {
        if self.host.inode(&Path::new("/").join(TRANSIENT).join(scope)).is_err() {
            return;
        }
        let reset = async { self.host.connect_to_systemd().await?.reset_failed(scope).await };
        if judge.enforces(Rule::Verify)
            && let Err(error) = reset.await
        {
            return judge.unknown(Rule::Verify, &format!("cannot reset {scope}: {error}"));
        }
        let asked = format!("the container's unit is {scope}");
        let fault = Fault::new(Rule::Verify, asked, "systemd still has one of that name", "");
        judge.repair_always(fault, "reset it if it has failed");
    }
}

impl ContainerGuard {
    pub(super) fn repaired_mounts(&self, mounts: SharedMounts, judge: &mut Judge) -> Vec<Mount> {
        let Some(node) = &self.node else { return Vec::new() };
        mounts.repaired(node, self.runtime_is_crun, || self.host.mount_options(), judge)
    }

    fn prepare(&self, plan: &ContainerPlan, spec: &[u8], judge: &mut Judge) {
        if !plan.edits.is_empty() {
            let path = self.journal.bundle.join("config.json");
            let edited = plan.edits.apply_to_spec(spec).map_err(io::Error::from);
            if let Err(error) = edited.and_then(|edited| self.host.replace_file(&path, &edited)) {
                judge.forget_repairs();
                let message = format!("the runtime gets {} unrepaired: {error}", path.display());
                judge.unknown(Rule::Verify, &message);
            }
        }
        self.enable_controllers(plan, judge);
    }
}
