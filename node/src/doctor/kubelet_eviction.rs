//! The eviction thresholds on which the kubelet exits.

use cgward_policy::quantity;

use super::kubelet_files::SettingFindings;
use crate::kubelet::{Fields, go_duration};
use crate::spelling::meant;

const SOFT: &str = "evictionSoft";
const GRACE: &str = "evictionSoftGracePeriod";
const RECLAIM: &str = "evictionMinimumReclaim";
const SIGNALS: [&str; 9] = [
    "memory.available",
    "allocatableMemory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "containerfs.available",
    "containerfs.inodesFree",
    "pid.available",
];

pub fn check(fields: &Fields, found: &mut SettingFindings<'_>) {
    let graces = fields.map(GRACE);
    for key in ["evictionHard", SOFT, GRACE, RECLAIM] {
        for (signal, text) in fields.map(key) {
            let percent =
                text.strip_suffix('%').map(|number| number.parse::<f32>().unwrap_or(-1.0));
            let (is_valid, expected) = match (key, percent) {
                (GRACE, _) => {
                    (go_duration(text).is_some(), "a duration with its unit, such as 90s")
                }
                (RECLAIM, Some(percent)) => (percent > 0.0, "a percentage above 0"),
                (RECLAIM, None) => (quantity::parse(text).is_some(), "an amount such as 500Mi"),
                (_, Some(percent)) => ((0.0..=100.0).contains(&percent), "a percentage up to 100"),
                (_, None) => (
                    quantity::parse(text) > Some(0),
                    "an amount above 0 such as 500Mi, or 0% for none",
                ),
            };
            if !SIGNALS.contains(&signal) {
                let remedy = meant(signal, SIGNALS)
                    .map_or(format!("choose among {}", SIGNALS.join(", ")), |it| {
                        format!("spell it {it}")
                    });
                found.refuse(key, &format!("it has no signal {signal:?}"), &remedy);
            } else if !is_valid {
                found.refuse(
                    key,
                    &format!("{signal} cannot be {text:?}"),
                    &format!("make it {expected}"),
                );
            } else if key == SOFT && !["0%", "100%"].contains(&text) && !graces.contains_key(signal)
            {
                let remedy = format!("give {signal} a duration under {GRACE}, such as 90s");
                found.refuse(key, &format!("{signal} has no grace period"), &remedy);
            }
        }
    }
}
