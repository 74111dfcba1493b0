//! Carries out the actions that `reconcile` has decided on, and leaves everything else as it was.

use std::io::{self, ErrorKind};
use std::time::Duration;

use cgward_host::cgroup::Cgroup;
use cgward_host::{Host, UnitManager};
use cgward_policy::CgroupVersion::V1;
use cgward_policy::devices;
use cgward_policy::limit::{self, Limit};
use cgward_policy::reconcile::Action;
use cgward_policy::side_effects::Preserved;
use cgward_policy::unit::{Property, Unit};

use crate::cgroup_files::{read_text, write_all, write_text};
use crate::intent::{FREEZER_STATE, Intent, IntentFile};
use crate::neighbours::{self, PreservedCgroup};
use crate::observe::{Observation, unlisted_devices};
use crate::ownership::cgroup_of;

const FREEZE_POLL: Duration = Duration::from_millis(5);
const FREEZE_POLLS: usize = 200;

/// Why the unit's properties were not set.
#[derive(Debug, thiserror::Error)]
pub enum UnitError {
    #[error("calling systemd would revoke the devices {0}, which a unit's list cannot name")]
    WouldRevoke(String),
    #[error("calling systemd would lower the memory limit of {0} below what it uses")]
    WouldKill(String),
    #[error("calling systemd would remove the controller that {0} disables")]
    WouldDisable(String),
    #[error("cannot tell what else calling systemd would change: {0}")]
    NeighboursUnknown(#[from] io::Error),
    #[error("cannot freeze the container while systemd rewrites its devices: {0}")]
    NotFrozen(io::Error),
    #[error(transparent)]
    Failed(io::Error),
}

/// What failed. Each write has been read back.
#[derive(Debug, Default)]
pub struct Failures {
    pub unit: Option<UnitError>,
    /// By file name.
    pub writes: Vec<(String, io::Error)>,
    /// What the repair disturbed and could not put back.
    pub clean_up: Vec<String>,
}

impl Failures {
    pub fn messages(&self) -> Vec<String> {
        let unit = self.unit.iter().map(ToString::to_string);
        let writes = self.writes.iter().map(|(_, error)| error.to_string());
        unit.chain(writes).chain(self.clean_up.iter().cloned()).collect()
    }
}

/// The actions, sorted by how they are carried out.
#[derive(Default)]
struct Steps<'a> {
    properties: Vec<Property>,
    allows_devices: bool,
    writes: Vec<&'a Limit>,
}

pub async fn apply(host: &dyn Host, target: &Observation, actions: &[Action]) -> Failures {
    let mut steps = Steps::default();
    for action in actions {
        match action {
            Action::SetProperty { property, .. } => steps.properties.push(property.clone()),
            Action::AllowDevices(_) => steps.allows_devices = true,
            Action::Write(limit) => steps.writes.push(limit),
            Action::Keep(_) | Action::WriteBack(_) | Action::PostponeMemory(_) => {}
        }
    }
    let kept = actions.iter().filter_map(|action| match action {
        Action::Keep(limit) => Some(limit),
        _ => None,
    });
    let _deferred = host.defer_signals();
    let mut failures = Failures::default();
    let (cgroup, node) = (&target.cgroup.cgroup, &target.snapshot.node);
    // A v1 quota is lifted while its period changes, which a kill must not leave so.
    let lifted = steps.writes.iter().find(|limit| {
        let held = limit::find(&target.snapshot.kernel, &limit.name).map(|held| &held.value);
        limit.value.bandwidth().is_some() && limit.writes(held).len() > 1
    });
    let calls = !steps.properties.is_empty() || steps.allows_devices;
    let mut in_progress = None;
    if calls || lifted.is_some() {
        match Transaction::begin(host, target, lifted.copied()).await {
            Ok(transaction) => in_progress = Some(transaction),
            Err(error) => {
                let lifted = lifted.map(|limit| limit.name.clone());
                steps.writes.retain(|limit| Some(&limit.name) != lifted.as_ref());
                failures
                    .writes
                    .extend(lifted.map(|name| (name, io::Error::other(error.to_string()))));
                failures.unit = calls.then_some(UnitError::Failed(error));
            }
        }
    }
    if let Some(transaction) = in_progress.as_mut().filter(|_| calls) {
        let limits: Vec<&Limit> = kept.chain(steps.writes.iter().copied()).collect();
        failures.unit = transaction.set_unit_properties(&steps.properties, &limits).await.err();
    }
    let mut unwritten = write_all(host, steps.writes.iter().map(|&limit| (cgroup, limit)));
    if let Some(Transaction { file, intent, is_finished, .. }) = in_progress {
        failures.clean_up = file.conclude(host, node, intent, is_finished).await;
        // On v1, a restored neighbour may have made room for a write that the kernel refused.
        unwritten = write_all(host, unwritten.into_iter().map(|(limit, _)| (cgroup, limit)));
    }
    failures.writes.extend(unwritten.into_iter().map(|(limit, error)| (limit.name.clone(), error)));
    failures
}

/// The part of a repair that leaves things wrong for a moment, and so declares its intent first.
struct Transaction<'a> {
    host: &'a dyn Host,
    target: &'a Observation,
    file: IntentFile,
    intent: Intent,
    /// False while systemd may still act on a call.
    is_finished: bool,
}

impl<'a> Transaction<'a> {
    async fn begin(
        host: &'a dyn Host,
        target: &'a Observation,
        lifted: Option<&Limit>,
    ) -> io::Result<Self> {
        let Observation { cgroup: owned, snapshot, .. } = target;
        let mut intent = Intent::new(owned.path());
        if let Some(limit) = lifted {
            let units = Vec::from_iter(snapshot.managing_unit().cloned());
            let files = vec![Preserved::new(limit, &units, &snapshot.node)];
            let unit = owned.unit.as_deref().filter(|_| !units.is_empty());
            intent.preserved.push(PreservedCgroup::new(host, &owned.cgroup, unit, files)?);
        }
        let file = IntentFile::claim(host, owned.path()).await?;
        file.declare(&intent)?;
        Ok(Self { host, target, file, intent, is_finished: true })
    }

    /// `limits` are the values that the target's asked files are to have afterwards.
    async fn set_unit_properties(
        &mut self,
        properties: &[Property],
        limits: &[&Limit],
    ) -> Result<(), UnitError> {
        let (host, Observation { cgroup: owned, snapshot, .. }) = (self.host, self.target);
        let (Some(name), Some(saved)) = (&owned.unit, &snapshot.saved) else { return Ok(()) };
        if let Some(path) = snapshot.kernel.iter().find_map(|file| snapshot.disabled_by(file)) {
            return Err(UnitError::WouldDisable(path.clone()));
        }
        // The call also rewrites the device list, so whatever that lacks goes into the same call.
        let unlisted = unlisted_devices(host, &owned.cgroup, saved)?;
        let entries = devices::unit_entries(&unlisted.all, &snapshot.node)
            .ok_or_else(|| UnitError::WouldRevoke(devices::list(&unlisted.all)))?;
        let manager = host.connect_to_systemd().await.map_err(UnitError::Failed)?;
        let preserved = self.at_risk(&*manager, name, saved, properties, limits).await?;
        // On v1, systemd denies every device and then allows each again. A frozen container cannot
        // notice that.
        let freezes = unlisted.is_restricted
            && needs_freezing(host, &owned.cgroup).map_err(UnitError::NotFrozen)?;

        let mut intent = self.intent.clone();
        intent.calls_systemd = true;
        intent.preserved.extend(preserved);
        if freezes {
            intent.frozen = Some(PreservedCgroup::new(host, &owned.cgroup, None, Vec::new())?);
        }
        self.file.declare(&intent).map_err(UnitError::Failed)?;
        self.intent = intent;
        if freezes {
            freeze(host, &owned.cgroup).await.map_err(UnitError::NotFrozen)?;
        }
        let called = manager.set_unit_properties(name, properties, &entries).await;
        let finished = match &called {
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(ErrorKind::TimedOut.into()),
            _ => manager.finish_queued_work().await,
        };
        self.is_finished = finished.is_ok();
        called.and(finished).map_err(UnitError::Failed)
    }

    /// What the call would change besides its purpose: in the unit's own cgroup, and in others.
    async fn at_risk(
        &self,
        manager: &dyn UnitManager,
        name: &str,
        saved: &Unit,
        properties: &[Property],
        limits: &[&Limit],
    ) -> Result<Vec<PreservedCgroup>, UnitError> {
        let (host, Observation { cgroup: owned, snapshot, .. }) = (self.host, self.target);
        let defaults = manager.defaults().await.map_err(UnitError::Failed)?;
        let saved = saved.clone().with_defaults(name, defaults);
        let in_memory = snapshot.loaded.as_ref().unwrap_or(&saved).with(properties);
        let units = [saved.clone(), saved.with(properties), in_memory];

        let (cgroup, node) = (owned.unit_cgroup(), &snapshot.node);
        let mut files = neighbours::held_files(host, node, &cgroup)?;
        // A file that is written from a property that is being set is meant to change.
        let is_set = |property| properties.iter().any(|(name, _)| *name == property);
        files.retain(|file| !file.file.property_name().is_some_and(is_set));
        limit::overlay(&mut files, limits.iter().filter(|_| !owned.nested).copied().cloned());
        let files = neighbours::files_at_risk(host, node, &cgroup, &files, &units)?;
        let own = PreservedCgroup::new(host, &cgroup, Some(name), files)?;
        let others = neighbours::at_risk(host, manager, node, &cgroup, defaults).await?;
        Ok([own].into_iter().chain(others).collect())
    }
}

/// False on v2, and for a container that is paused already and must stay so.
fn needs_freezing(host: &dyn Host, cgroup: &Cgroup) -> io::Result<bool> {
    if cgroup.version() != V1 {
        return Ok(false);
    }
    let path =
        cgroup.path("freezer").ok_or(io::Error::other("it has no freezer cgroup of its own"))?;
    let ours = cgroup_of(host, "self")?;
    if ours.path("freezer").is_some_and(|ours| std::path::Path::new(ours).starts_with(path)) {
        return Err(io::Error::other("cgward itself runs in it; run cgward outside it"));
    }
    Ok(read_text(host, cgroup, FREEZER_STATE)?.trim() == "THAWED")
}

async fn freeze(host: &dyn Host, cgroup: &Cgroup) -> io::Result<()> {
    for _ in 0..FREEZE_POLLS {
        write_text(host, cgroup, FREEZER_STATE, "FROZEN")?;
        if read_text(host, cgroup, FREEZER_STATE)?.trim() == "FROZEN" {
            return Ok(());
        }
        host.sleep_until(host.now() + FREEZE_POLL).await;
    }
    Err(ErrorKind::TimedOut.into())
}
