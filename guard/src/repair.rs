//! One repair of a running target, for `fix` and the agent: look again, apply, and verify.

use std::io;
use std::time::Duration;

use cgward_host::Host;
use cgward_policy::reconcile::{Action, Restrictions, reconcile};

use crate::apply::apply;
use crate::observe::Observation;

/// A resize changes the cgroup a moment before it is recorded anywhere, and looks like drift
/// meanwhile. So a target must look the same twice, this far apart, before it is repaired.
pub const SETTLE: Duration = Duration::from_secs(1);
/// How often to start again with a target that keeps changing.
const ROUNDS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RepairOutcome {
    NothingToDo,
    /// Every change was made, and a second look found that it holds.
    Done,
    Failed(Vec<String>),
    /// The target could not be seen well enough to repair it, or to verify the repair.
    Unknown(String),
    /// The target ended, or its cgroup stopped being its own.
    Gone,
}

#[derive(Debug)]
pub struct Repair {
    /// The decisions of the last round that made any.
    pub actions: Vec<Action>,
    pub outcome: RepairOutcome,
}

impl Observation {
    pub fn actions(&self, restrictions: Restrictions<'_>) -> Vec<Action> {
        reconcile(&self.wanted, &self.snapshot, restrictions)
    }

    /// The files that a repair would change, in the cgroup or in the unit.
    pub fn files_to_repair(&self, restrictions: Restrictions<'_>) -> Vec<String> {
        let actions = self.actions(restrictions);
        let files = actions.iter().filter_map(Action::changed_file);
        let files: std::collections::BTreeSet<&str> = files.collect();
        files.into_iter().map(str::to_owned).collect()
    }

    /// Everything that could not be read.
    pub fn unknowns(&self) -> impl Iterator<Item = String> {
        let unreadable = self.snapshot.unreadable.iter();
        let files = unreadable.map(|(file, error)| format!("cannot read {file}: {error}"));
        files.chain(self.gaps.iter().cloned())
    }
}

/// Repairs what `first` shows. `look` observes the same target anew, from its source of wanted
/// values, and gives `None` once it is gone.
pub async fn repair(
    host: &dyn Host,
    first: Observation,
    look: impl AsyncFn() -> io::Result<Option<Observation>>,
    restrictions: Restrictions<'_>,
) -> Repair {
    let mut repair = Repair { actions: Vec::new(), outcome: RepairOutcome::NothingToDo };
    repair.outcome = match repair.run(host, first, look, restrictions).await {
        Ok(Some(outcome)) => outcome,
        Ok(None) => RepairOutcome::Gone,
        Err(error) => RepairOutcome::Unknown(error.to_string()),
    };
    repair
}

impl Repair {
    async fn run(
        &mut self,
        host: &dyn Host,
        mut earlier: Observation,
        look: impl AsyncFn() -> io::Result<Option<Observation>>,
        restrictions: Restrictions<'_>,
    ) -> io::Result<Option<RepairOutcome>> {
        let mut has_applied = false;
        for _ in 0..ROUNDS {
            if earlier.files_to_repair(restrictions).is_empty() {
                return Ok(Some(match earlier.unknowns().next() {
                    Some(gap) if has_applied => RepairOutcome::Unknown(gap),
                    _ if has_applied => RepairOutcome::Done,
                    _ => {
                        self.actions = earlier.actions(restrictions);
                        RepairOutcome::NothingToDo
                    }
                }));
            }
            host.sleep_until(earlier.taken + SETTLE).await;
            let Some(current) = look().await? else { return Ok(None) };
            let actions = current.actions(restrictions);
            if current.wanted != earlier.wanted
                || changes(&actions) != changes(&earlier.actions(restrictions))
            {
                earlier = current;
                continue;
            }
            // A signal must not come between a write and the look that can still take it back.
            let _deferred = host.defer_signals();
            let failures = apply(host, &current, &actions).await.messages();
            (self.actions, has_applied) = (actions, true);
            let after = look().await;
            if !failures.is_empty() {
                return Ok(Some(RepairOutcome::Failed(failures)));
            }
            let Some(after) = after? else { return Ok(None) };
            let remaining = after.files_to_repair(restrictions);
            // If a resize landed meanwhile, it may have been overwritten. The next round restores it.
            if after.wanted == current.wanted && !remaining.is_empty() {
                let message = format!("{} did not hold", remaining.join(", "));
                return Ok(Some(RepairOutcome::Failed(vec![message])));
            }
            earlier = after;
        }
        Err(io::Error::other("its limits kept changing; run this again when they have settled"))
    }
}

fn changes(actions: &[Action]) -> Vec<&Action> {
    actions.iter().filter(|action| action.changed_file().is_some()).collect()
}
