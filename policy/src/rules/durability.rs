//! `durability`: what the kernel holds now, it holds after systemd reloads.

use crate::bandwidth::Bandwidth;
use crate::config::Rule;
use crate::limit::Limit;
use crate::node::{Node, Systemd};
use crate::table::{Kind, Reload};
use crate::unit::{Property, Rewrite, Setting, Unit};
use crate::value::Value;
use crate::verdict::{Fault, Judge, RuleRefusal};

/// The pair nearest to `pair` that a reload leaves alone.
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
    let blank = Unit::default();
    let at_risk: Vec<Limit> = limits
        .iter()
        .filter(|limit| is_unsent(limit) && !blank.keeps(limit, node))
        .cloned()
        .collect();
    let review = review(&blank, &at_risk, node, false);
    let number = |(name, setting): Property| {
        if let Setting::Number(number) = setting { Some((name, number)) } else { None }
    };
    let properties: Vec<_> = review.tell.into_iter().filter_map(number).collect();
    if at_risk.is_empty() {
        return properties;
    }
    let told = properties
        .iter()
        .map(|(name, number)| format!("give the unit {name}={}", Value::Number(*number)));
    let kept =
        review.unheld.iter().map(|limit| format!("write {} back after each reload", limit.name));
    let fault = Fault::new(
        Rule::Durability,
        describe(&at_risk),
        "systemd would reset that at its next reload",
        "",
    );
    let go_ahead = judge.repair_always(fault, &told.chain(kept).collect::<Vec<_>>().join(", "));
    // A property that systemd rejects would fail the create, so an old or unknown one is told later.
    let safe = matches!(node.systemd, Systemd::Version(244..)) && !node.rootless;
    properties
        .into_iter()
        .filter(|(name, _)| go_ahead && safe && !annotated.iter().any(|own| own == name))
        .collect()
}

/// Whether runtimes write this to the file without telling the unit.
pub fn is_unsent(limit: &Limit) -> bool {
    match limit.file.reload {
        Reload::Untouched => false,
        Reload::Reset { .. } => true,
        Reload::Property { name: "MemorySwapMax", .. } => limit.value == Value::Number(0),
        Reload::Property { name, .. } => matches!(name, "IOWeight" | "MemoryZSwapMax"),
    }
}

pub fn describe<'a>(limits: impl IntoIterator<Item = &'a Limit>) -> String {
    limits
        .into_iter()
        .map(|limit| format!("{} is {}", limit.name, limit.value))
        .collect::<Vec<_>>()
        .join(", ")
}

/// What a unit must be told to keep some limits, and which it cannot keep even then.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Review {
    pub tell: Vec<Property>,
    pub unheld: Vec<Limit>,
}

/// Holds a unit's files against the limits. With `nested`, as under crun, the limits are in a
/// sub-cgroup that systemd leaves alone, and the unit must only not be tighter.
pub fn review(unit: &Unit, limits: &[Limit], node: &Node, nested: bool) -> Review {
    let suits = |unit: &Unit, limit: &Limit| match unit.rewrite(limit, node) {
        Rewrite::To(outer) if nested => !(is_upper_bound(limit) && outer.is_below(&limit.value)),
        // As with systemd's default for `TasksMax`, which may well be the tighter.
        Rewrite::Unknown if nested => !is_upper_bound(limit),
        _ => nested || unit.keeps(limit, node),
    };
    let mut review = Review::default();
    let mut told = unit.clone();
    for (index, limit) in limits.iter().enumerate() {
        if suits(&told, limit) {
            continue;
        }
        // Two files can share a property; the earlier has it.
        let harmless = |properties: &Vec<Property>| {
            let next = told.with(properties);
            limits.iter().take(index).all(|earlier| suits(&next, earlier) || !suits(&told, earlier))
        };
        if let Some(properties) = told.properties_for(limit, node).filter(harmless)
            && unit.overriding_drop_in(limit).is_none()
        {
            told = told.with(&properties);
            review.tell.extend(properties);
        }
    }
    review.unheld = limits.iter().filter(|limit| !suits(&told, limit)).cloned().collect();
    review
}

pub fn is_upper_bound(limit: &Limit) -> bool {
    limit.kind == Kind::HardLimit || limit.name.ends_with("swap.max")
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
