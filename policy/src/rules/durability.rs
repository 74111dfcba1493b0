//! `durability`: what the kernel holds now, it holds after systemd reloads.

use crate::bandwidth::Bandwidth;
use crate::config::Rule;
use crate::limit::Limit;
use crate::node::{Node, Systemd};
use crate::table::Role;
use crate::unit::{Property, Rewrite, Setting, Unit};
use crate::value::{MAX, Value};
use crate::verdict::{Fault, Judge, RuleRefusal};

const RESET: &str = "systemd would reset that at its next reload";

/// The nearest pair at or above `pair` that a reload leaves alone. If a v1 ancestor allows none,
/// `pair` stays exact, and is written back after each reload.
pub fn stable_bandwidth(
    pair: Bandwidth,
    systemd: Systemd,
    ceiling: Option<Bandwidth>,
    judge: &mut Judge,
) -> Result<Bandwidth, RuleRefusal> {
    let Some(stable) =
        pair.stable(systemd, ceiling).filter(|&stable| stable != pair && pair.is_legal())
    else {
        return Ok(pair);
    };
    // Without a quota the period does nothing, so nothing asked is altered.
    if !pair.is_limited() {
        return Ok(if judge.enforces(Rule::Durability) { stable } else { pair });
    }
    let asked = format!("CPU quota/period is {pair}");
    let fault = Fault::new(
        Rule::Durability,
        asked,
        "this systemd keeps it only rounded",
        format!("ask for {stable}"),
    );
    Ok(if judge.repairable(fault, &format!("use {stable} from the start"))? {
        stable
    } else {
        pair
    })
}

/// The properties that runtimes leave out, to give the unit as it is created. That costs no call
/// to systemd and comes before any hook. Whatever else it lacks is found and set afterwards.
pub fn initial_properties(
    limits: &[Limit],
    annotated: &[String],
    node: &Node,
    judge: &mut Judge,
) -> Vec<(&'static str, u64)> {
    let properties = judge_unsent(&Unit::default(), limits, node, false, judge);
    // A property that systemd rejects would fail the create, so under an old or unknown systemd
    // they are set afterwards.
    let safe = matches!(node.systemd, Systemd::Version(244..)) && !node.rootless;
    properties
        .into_iter()
        .filter(|(name, _)| safe && !annotated.iter().any(|own| own == name))
        .collect()
}

/// Notes the limits that runtimes may leave out and that this unit lacks. Returns the properties
/// that it needs, unless the rule only audits.
pub fn judge_unsent(
    unit: &Unit,
    limits: &[Limit],
    node: &Node,
    nested: bool,
    judge: &mut Judge,
) -> Vec<(&'static str, u64)> {
    let mut at_risk = limits.to_vec();
    at_risk.retain(|limit| limit.is_unsent() && !unit.keeps(limit, node));
    let UnitChanges { to_set, cannot_keep } = unit_changes(unit, &at_risk, node, nested);
    at_risk
        .retain(|it| cannot_keep.contains(it) || to_set.iter().any(|(file, _)| *file == it.name));
    let number = |(_, (name, setting)): (String, Property)| {
        if let Setting::Number(number) = setting { Some((name, number)) } else { None }
    };
    let properties: Vec<_> = to_set.into_iter().filter_map(number).collect();
    let given = properties
        .iter()
        .map(|(name, number)| format!("give the unit {name}={}", Value::Number(*number)));
    let written_back =
        cannot_keep.iter().map(|limit| format!("write {} back after each reload", limit.name));
    let repair = given.chain(written_back).collect::<Vec<_>>().join(", ");
    let fault = Fault::new(Rule::Durability, describe(&at_risk), RESET, "");
    if at_risk.is_empty() || judge.repair_always(fault, &repair) { properties } else { Vec::new() }
}

/// Takes back what [`initial_properties`] has noted before there was a unit to look at.
pub fn forget_unsent(judge: &mut Judge) {
    judge.notes.retain(|note| !note.finding.message.contains(RESET));
}

/// From 1.4.4 and 1.5.2, runc turns `memory.oom.group` into `OOMPolicy=kill` on a new scope, which
/// cannot be changed later. systemd 257 then stops the container for an OOM kill in a child cgroup.
pub fn withheld_keys(limits: &[Limit], node: &Node, judge: &Judge) -> Vec<String> {
    const SCOPE_OOM_POLICY_SINCE: u32 = 253;
    let applies = node.systemd.at_least(SCOPE_OOM_POLICY_SINCE) && !node.rootless;
    let keys = limits.iter().filter(|limit| {
        limit.role == Role::OomGroup
            && !limit.asks_nothing()
            && applies
            && judge.enforces(Rule::Durability)
    });
    keys.map(|limit| limit.name.clone()).collect()
}

pub fn describe<'a>(limits: impl IntoIterator<Item = &'a Limit>) -> String {
    limits
        .into_iter()
        .map(|limit| format!("{} is {}", limit.name, limit.value))
        .collect::<Vec<_>>()
        .join(", ")
}

/// The properties that a unit needs in order to keep some limits, and those that it cannot keep.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnitChanges {
    /// With the name of the file that needs each.
    pub to_set: Vec<(String, Property)>,
    pub cannot_keep: Vec<Limit>,
}

/// Compares a unit with the limits. With `nested`, as under crun, the limits are in a sub-cgroup
/// that systemd leaves alone, and the unit must only not be tighter.
pub fn unit_changes(unit: &Unit, limits: &[Limit], node: &Node, nested: bool) -> UnitChanges {
    let suits = |unit: &Unit, limit: &Limit| match unit.rewrite(limit, node) {
        Rewrite::To(outer) if nested => !(limit.is_upper_limit() && outer.is_below(&limit.value)),
        // An unknown value, such as systemd's default for `TasksMax`, may well be the tighter.
        Rewrite::Unknown if nested => !limit.is_upper_limit(),
        _ => nested || unit.keeps(limit, node),
    };
    let mut changes = UnitChanges::default();
    let mut updated = unit.clone();
    for (index, limit) in limits.iter().enumerate() {
        if suits(&updated, limit) {
            continue;
        }
        // Two files can share a property. The earlier one then keeps its value.
        let spares_earlier = |properties: &Vec<Property>| {
            let next = updated.with(properties);
            let mut earlier = limits.iter().take(index);
            earlier.all(|earlier| suits(&next, earlier) || !suits(&updated, earlier))
        };
        // Older crun leaves the unit out of a resize. A limit on it would then hold the container
        // back, and would make the resize look like a lost limit.
        let for_unit = match limit.value {
            Value::Number(_) if nested => &limit.with(Value::Number(MAX)),
            Value::Bandwidth(_) if nested => &limit.with(Value::Bandwidth(Bandwidth::NONE)),
            _ => limit,
        };
        if let Some(properties) = updated.properties_for(for_unit, node).filter(spares_earlier)
            && unit.overriding_drop_in(limit).is_none()
        {
            updated = updated.with(&properties);
            changes.to_set.extend(properties.into_iter().map(|each| (limit.name.clone(), each)));
        }
    }
    changes.cannot_keep = limits.iter().filter(|limit| !suits(&updated, limit)).cloned().collect();
    changes
}

/// Names the drop-in, if any, that will override a limit.
pub fn overridden(unit: &Unit, limit: &Limit, node: &Node) -> Option<Fault> {
    let path = unit.overriding_drop_in(limit)?;
    let value = if let Rewrite::To(value) = unit.rewrite(limit, node) {
        format!(" to {value}")
    } else {
        String::new()
    };
    let wrong = format!("the drop-in {path} changes it{value} at each systemd reload");
    Some(
        Fault::new(
            Rule::Durability,
            describe([limit]),
            wrong,
            "remove that setting from the drop-in",
        )
        .in_file(path),
    )
}
