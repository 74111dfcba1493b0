//! A limit on a device that holds a container back. The kernel counts no such throttling, so it is
//! told from a rate that is at the limit.

use super::{Cause, NOTABLE_WAIT};
use crate::finding::Status;
use crate::quantity;
use crate::usage::{Chain, IoLimit, Sample};

pub const ID: &str = "io-throttled";
/// A rate counts as at its limit from this percentage, since a sample cuts requests off.
const AT_THE_LIMIT: u64 = 70;
/// A container that waits this percentage of the time, while no request is counted, may be waiting
/// with one that is larger than a second's allowance.
const STANDING_STILL: u64 = 80;

pub fn causes(chain: &Chain<'_>) -> Vec<Cause> {
    let limits =
        chain.samples().flat_map(|by| by.latest.details().io_limits.iter().map(move |it| (by, it)));
    let mut found: Vec<_> = limits.filter_map(|(by, limit)| cause(chain, by, limit)).collect();
    let is_any_certain = found.iter().any(|(_, is_certain)| *is_certain);
    found.retain(|(_, is_certain)| *is_certain || !is_any_certain);
    found.into_iter().map(|(cause, _)| cause).collect()
}

/// With whether the rate proves it.
fn cause(chain: &Chain<'_>, by: &Sample, limit: &IoLimit) -> Option<(Cause, bool)> {
    let IoLimit { file, device, key, per_second, done } = limit;
    let before =
        by.earlier.details().io_limits.iter().find(|it| (&it.device, it.key) == (device, key))?;
    let milliseconds = u64::try_from(by.elapsed()?.as_millis()).ok()?;
    let rate = done.checked_sub(before.done)?.saturating_mul(1000).checked_div(milliseconds)?;
    let lost = chain.own.percent(|it| it.details().io_wait);
    // Without that figure, an ancestor's rate could be a neighbour's.
    let waits = lost.map_or(std::ptr::eq(by, chain.own), |lost| lost >= NOTABLE_WAIT);
    let is_certain = rate.saturating_mul(100) >= per_second.saturating_mul(AT_THE_LIMIT);
    let is_probable = rate == 0 && done >= per_second && lost >= Some(STANDING_STILL);
    (waits && (is_certain || is_probable)).then_some(())?;
    let direction = if key.starts_with('r') { "reads from" } else { "writes to" };
    let amount = match key.ends_with("bps") {
        true => format!("{}B", quantity::bytes(*per_second)),
        false => format!("{per_second} requests"),
    };
    let mut message = format!(
        "{} limit of {amount} a second on {direction} the device {device} {} it back",
        by.level.owner(),
        if is_certain { "holds" } else { "probably holds" },
    );
    message.extend(lost.map(|lost| format!(", and it waited for I/O {lost}% of the time")));
    let cause = Cause::in_cgroup(ID, Status::Warn, message, chain)
        .bound_by_file(by, file, format!("{device} {key}={per_second}"))
        .with_remedy(
            "raise it where it was set, since no field of a Pod does that: in containerd's blockio classes, \
             an NRI plugin or a systemd unit",
        );
    Some((cause.losing(lost), is_certain))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::examples::{OWN, POD, chain, grow, idle};

    fn said(written: u64, waited_percent: u64) -> Vec<String> {
        let (mut own, mut pod) = (idle(OWN, &[]), idle(POD, &[]));
        let limit = |done| IoLimit {
            file: "io.max",
            device: "8:16".into(),
            key: "wbps",
            per_second: 1 << 18,
            done,
        };
        pod.earlier.details_mut().io_limits = vec![limit(1 << 20)];
        pod.latest.details_mut().io_limits = vec![limit((1 << 20) + written)];
        grow(&mut own, |it| &mut it.io_wait, waited_percent * 10_000);
        causes(&chain(&[own, pod])).into_iter().map(|it| it.finding.message).collect()
    }

    #[test]
    fn it_takes_a_rate_at_the_limit_and_a_wait() {
        assert_eq!(
            said(1 << 18, 95),
            [
                "the pod's limit of 256KiB a second on writes to the device 8:16 holds it back, and it waited for I/O 95% of the time"
            ]
        );
        assert!(said(0, 99)[0].contains("probably"));
        // A slow disk, and a neighbour that uses the limit up.
        assert_eq!([said(1 << 15, 95), said(1 << 18, 0)].concat(), [""; 0]);
    }
}
