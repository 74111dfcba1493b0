//! `cpu-bandwidth`: a quota, period and burst that both the kernel and systemd accept.

use crate::bandwidth::{
    Bandwidth, DEFAULT_PERIOD, MAX_PERIOD, MAX_QUOTA, MIN_PERIOD, MIN_QUOTA, PERIOD_SINCE, scale,
};
use crate::config::Rule;
use crate::node::{Ceiling, Systemd};
use crate::verdict::{Fault, Judge, RuleRefusal};

fn fault(asked: Bandwidth, wrong: impl Into<String>, remedy: impl Into<String>) -> Fault {
    Fault::new(Rule::CpuBandwidth, format!("CPU quota/period is {asked}"), wrong, remedy)
}

/// The pair to aim for. `manager` is the systemd that will own the cgroup, if one will.
pub fn bandwidth(
    asked: Bandwidth,
    manager: Option<Systemd>,
    ceiling: Option<&Ceiling>,
    judge: &mut Judge,
) -> Result<Bandwidth, RuleRefusal> {
    let mut pair = asked;
    if !pair.is_legal() {
        let bounds = format!(
            "the kernel takes a quota of {MIN_QUOTA} to {MAX_QUOTA} us and a period of {MIN_PERIOD} to {MAX_PERIOD} us"
        );
        let Some(legal) = pair.legalized() else {
            let wrong = format!("{bounds}, and no such pair gives this share");
            let remedy = "ask for at least 0.1% of a CPU (1m), within those bounds";
            return judge.fatal(fault(asked, wrong, remedy)).map(|()| asked);
        };
        if !judge.repairable(
            fault(asked, bounds, format!("ask for {legal}")),
            &format!("rescale to {legal}"),
        )? {
            return Ok(asked);
        }
        pair = legal;
    }
    if !pair.is_limited() {
        return Ok(pair);
    }
    // If a v1 ancestor leaves no room for the rounding, the pair stays exact and is written back.
    if manager.is_some_and(|systemd| !systemd.at_least(PERIOD_SINCE))
        && pair.period != DEFAULT_PERIOD
        && !pair.over_default_period().is_above(ceiling.map(|ceiling| ceiling.bandwidth))
    {
        let rescaled = pair.over_default_period();
        let wrong =
            format!("systemd before {PERIOD_SINCE} knows no period but {DEFAULT_PERIOD} us");
        let remedy = "leave the kubelet's cpuCFSQuotaPeriod at 100ms, or upgrade systemd";
        if judge.repairable(fault(asked, wrong, remedy), &format!("rescale to {rescaled}"))? {
            pair = rescaled;
        }
    }
    match ceiling {
        Some(ceiling) if pair.exceeds(ceiling.bandwidth) => cap(asked, pair, ceiling, judge),
        _ => Ok(pair),
    }
}

/// A pod and its container may round one limit differently. More than that is a real conflict.
fn cap(
    asked: Bandwidth,
    pair: Bandwidth,
    ceiling: &Ceiling,
    judge: &mut Judge,
) -> Result<Bandwidth, RuleRefusal> {
    let Ceiling { path, bandwidth } = ceiling;
    let wrong =
        format!("cgroup v1 allows no more than the ancestor {path} has, which is {bandwidth}");
    let fault = fault(asked, wrong, "lower the container's CPU limit, or raise the pod's");
    if !pair.is_near(*bandwidth) {
        return judge.fatal(fault).map(|()| pair);
    }
    let capped = pair.capped(*bandwidth);
    Ok(if judge.repairable(fault, &format!("lower to {capped}"))? { capped } else { pair })
}

/// The burst to go with `target`: as large a part of the period as asked, and within the quota.
pub fn burst(
    burst: u64,
    asked: Bandwidth,
    target: Bandwidth,
    judge: &mut Judge,
) -> Result<u64, RuleRefusal> {
    if !target.is_limited() || !target.is_legal() {
        return Ok(burst);
    }
    let fitting =
        scale(burst, target.period, asked.period).min(target.quota).min(MAX_QUOTA - target.quota);
    if burst <= asked.quota && burst.saturating_add(asked.quota) <= MAX_QUOTA {
        return Ok(if target == asked { burst } else { fitting });
    }
    let wrong = format!(
        "the kernel takes a burst of at most the quota, and at most {MAX_QUOTA} us with it"
    );
    let asked = format!("CPU burst is {burst} with quota/period {asked}");
    let fault = Fault::new(
        Rule::CpuBandwidth,
        asked,
        wrong,
        format!("ask for a burst of at most {fitting}"),
    );
    Ok(if judge.repairable(fault, &format!("lower the burst to {fitting}"))? {
        fitting
    } else {
        burst
    })
}
