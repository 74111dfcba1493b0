//! After the runtime has run: read the kernel back, and put right what it left wrong.

use std::io::ErrorKind;
use std::time::Instant;

use cgward_host::cgroup::Cgroup;
use cgward_host::group::{self, Group};
use cgward_policy::config::Rule;
use cgward_policy::limit::Limit;
use cgward_policy::node::Node;
use cgward_policy::plan::ContainerPlan;
use cgward_policy::rules::verify;
use cgward_policy::verdict::{Judge, RuleRefusal};

use super::Guard;
use super::journal::open_judge;
use crate::sync::lock;

impl Guard {
    /// Checks a container whose first process exists, and, unless restored, has yet to run the workload.
    pub async fn confirm(&self, pid: i32, is_restored: bool) -> Result<(), RuleRefusal> {
        let began = Instant::now();
        let mut judge = lock(&self.pending).take().unwrap_or_else(open_judge);
        let confirmed = self.check_created(pid, is_restored, &mut judge).await;
        self.journal.write(judge, &[]);
        confirmed?;
        self.save();
        let time = (self.admission_time + began.elapsed()).as_micros();
        log::debug!("the checks of {} took {time} µs", self.journal.id);
        Ok(())
    }

    async fn check_created(
        &self,
        pid: i32,
        is_restored: bool,
        judge: &mut Judge,
    ) -> Result<(), RuleRefusal> {
        let Some(node) = &self.node else { return Ok(()) };
        let plan = lock(&self.current).plan.clone();
        let found = match Cgroup::of_pid(pid) {
            Ok(found) => found,
            Err(error) => {
                judge.unknown(
                    Rule::Verify,
                    &format!("cannot read the cgroup of process {pid}: {error}"),
                );
                return Ok(());
            }
        };
        let location = self.placement.location.as_ref();
        let controllers =
            ["memory", "cpu", "pids"].into_iter().chain(plan.limits.iter().map(Limit::controller));
        let mut paths = controllers.filter_map(|controller| found.path(controller));
        // A process that has died meanwhile shows as in the root, and its exit says the rest.
        if let Some(fault) = location.and_then(|expected| {
            paths.find_map(|path| verify::misplaced(expected, path, is_restored))
        }) {
            // Where the container is not in a cgroup of its own, no file may be written.
            return match has_died(pid) {
                true => Ok(()),
                false if node.rootless => {
                    judge.report(fault);
                    Ok(())
                }
                false => judge.fatal(fault),
            };
        }
        // A rootless runtime may leave the container in the caller's cgroup, which is not ours to write.
        let is_in_ours = || {
            Cgroup::of_pid(std::process::id().cast_signed())
                .is_ok_and(|ours| ours.path("memory") == found.path("memory"))
        };
        if location.is_none() && (has_died(pid) || is_in_ours()) {
            return Ok(());
        }
        let group = self.group.get_or_init(|| Group::find(&found, location));
        let held = self.verify(group, &plan, &ContainerPlan::default(), node, judge);
        let held =
            held.or_else(|refusal| if has_died(pid) { Ok(Vec::new()) } else { Err(refusal) })?;
        self.make_durable(group, held, node, judge).await
    }

    /// Holds the files against the plan, and returns what each is to hold from now on. Only a limit
    /// that `earlier` does not have can be a fault.
    pub(super) fn verify(
        &self,
        group: &Group,
        plan: &ContainerPlan,
        earlier: &ContainerPlan,
        node: &Node,
        judge: &mut Judge,
    ) -> Result<Vec<Limit>, RuleRefusal> {
        // The runtime was given a pair that it could round safely, or none, so write the planned one.
        if plan.edits.bandwidth.is_some() {
            group.write(
                plan.limits
                    .iter()
                    .filter(|limit| limit.value.bandwidth().is_some() || limit.is_burst()),
            );
        }
        let mut held = Vec::new();
        let mut repairs = Vec::new();
        for limit in &plan.limits {
            let is_new = !earlier.limits.contains(limit);
            match group::read(&group.cgroup, limit) {
                // Of the two weights that shares can become, the runtime's choice stands.
                Ok(found) if limit.is_met_by(&found, self.systemd_cgroup()) => {
                    held.push(if found.number().is_some() {
                        limit.with(found)
                    } else {
                        limit.clone()
                    });
                }
                Ok(_) if !is_new => held.push(limit.clone()),
                Ok(found) => {
                    let fault = verify::mismatch(limit, Some(&found));
                    if !judge.repairs(Rule::Verify) {
                        judge.repairable(fault, "write the value")?;
                    } else {
                        repairs.push((limit, fault));
                    }
                }
                Err(_) if !is_new || limit.is_vacuous() => {}
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    verify::unmet(limit, verify::mismatch(limit, None), node, judge)?;
                }
                Err(error) => {
                    judge.unknown(Rule::Verify, &format!("cannot read {}: {error}", limit.name))
                }
            }
        }
        let failed = group.write(repairs.iter().map(|(limit, _)| *limit));
        for (limit, mut fault) in repairs {
            if let Some((_, error)) = failed.iter().find(|(failed, _)| *failed == limit) {
                fault.wrong = format!("{}, and {error}", fault.wrong);
                verify::unmet(limit, fault, node, judge)?;
            } else if self.ignores_writes(group, limit) {
                // Some kernels keep a retired file, such as v1's soft limit, only to accept writes.
                fault.wrong = format!("{}, and the kernel ignores a write to it", fault.wrong);
                verify::unmet(limit, fault, node, judge)?;
            } else {
                judge.repair_always(fault, "write the value");
                held.push(limit.clone());
            }
        }
        Ok(held)
    }

    /// Of a limit that was just written. systemd may have undone that write, so a second decides.
    fn ignores_writes(&self, group: &Group, limit: &Limit) -> bool {
        let is_wrong = || {
            group::read(&group.cgroup, limit)
                .is_ok_and(|found| !limit.is_met_by(&found, self.systemd_cgroup()))
        };
        is_wrong() && group.write([limit]).is_empty() && is_wrong()
    }
}

fn has_died(pid: i32) -> bool {
    std::fs::read_link(format!("/proc/{pid}/cwd"))
        .is_err_and(|error| error.kind() == ErrorKind::NotFound)
}
