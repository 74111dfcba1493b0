//! Makes what the kernel holds outlast systemd's reloads: tell the unit, and write back the rest.

use cgward_host::devices;
use cgward_host::group::Group;
use cgward_host::unit::{TellError, tell};
use cgward_host::unit_files::UnitFiles;
use cgward_policy::config::Rule;
use cgward_policy::devices::{Grant, list};
use cgward_policy::limit::Limit;
use cgward_policy::node::Node;
use cgward_policy::rules::durability::{describe, is_unsent, overridden, review};
use cgward_policy::verdict::{Fault, Judge, RuleRefusal};

use super::Guard;

impl Guard {
    pub(super) async fn make_durable(
        &self,
        group: &Group,
        limits: Vec<Limit>,
        node: &Node,
        judge: &mut Judge,
    ) -> Result<(), RuleRefusal> {
        let Some(name) = group.unit.as_deref().filter(|_| judge.checks(Rule::Durability)) else {
            return Ok(());
        };
        let files = UnitFiles::live();
        let unit = match files.load(name) {
            Ok(unit) => unit,
            Err(error) => {
                if !limits.is_empty() {
                    judge.unknown(
                        Rule::Durability,
                        &format!("cannot tell what a reload will do: {error}"),
                    );
                }
                return Ok(());
            }
        };
        let first = review(&unit, &limits, node, group.nested);
        for fault in first.unheld.iter().filter_map(|limit| overridden(&unit, limit, node)) {
            if judge.is_strict(Rule::Durability) {
                judge.fatal(fault)?;
            } else {
                judge.report(fault);
            }
        }
        let usable = devices::usable(&group.cgroup).unwrap_or_default();
        let extra_devices = devices::given_and_at_risk(&usable, &unit);
        let mut told = Ok(Vec::new());
        if judge.enforces(Rule::Durability) {
            if !first.tell.is_empty() || !extra_devices.is_empty() {
                told = tell(group, &unit, &first.tell, node).await;
            }
            let reread = (!first.tell.is_empty()).then(|| files.load(name).ok()).flatten();
            let unit = reread.as_ref().unwrap_or(&unit);
            // Watch first, so that no reset falls between the write and the watch.
            let unheld =
                limits.iter().filter(|limit| !group.nested && !unit.keeps(limit, node)).cloned();
            if let Err(error) = self.kept.set(group, unheld.collect()) {
                judge.unknown(
                    Rule::Durability,
                    &format!("cannot watch for systemd's resets: {error}"),
                );
            }
            for (limit, error) in group.write(&limits) {
                judge.unknown(Rule::Durability, &format!("cannot restore {}: {error}", limit.name));
            }
        }
        // The plan has already named what runtimes never send.
        let changing = limits
            .iter()
            .filter(|limit| !group.nested && !is_unsent(limit) && !unit.keeps(limit, node));
        let changing: Vec<&Limit> =
            changing.filter(|limit| unit.overriding_drop_in(limit).is_none()).collect();
        note(&changing, &extra_devices, told.err(), judge);
        Ok(())
    }
}

fn note(limits: &[&Limit], devices: &[Grant], failure: Option<TellError>, judge: &mut Judge) {
    let fault = |asked| {
        Fault::new(Rule::Durability, asked, "systemd would change that at its next reload", "")
    };
    if !limits.is_empty() {
        judge.repair_always(
            fault(describe(limits.iter().copied())),
            "tell the unit, or else write it back after each reload",
        );
    }
    let devices = (!devices.is_empty())
        .then(|| format!("the container can use the devices {}", list(devices)));
    match failure {
        Some(error @ TellError::WouldRevoke(_)) => {
            let asked = devices.unwrap_or_else(|| "the unit is to be told the limits".to_owned());
            let remedy = "name each device in the spec, as CDI does";
            judge.report(Fault::new(
                Rule::Durability,
                asked,
                format!("{error}, so it was not told"),
                remedy,
            ));
        }
        Some(error) => {
            judge.unknown(Rule::Durability, &format!("the unit was not told its limits: {error}"))
        }
        None => {
            if let Some(asked) = devices {
                judge.repair_always(fault(asked), "add them to the unit's DeviceAllow");
            }
        }
    }
}
