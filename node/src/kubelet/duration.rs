//! Durations as Go spells them.

use std::time::Duration;

use cgward_policy::systemd_syntax::time_span;

/// Parses a Go duration. It is a strict form of a systemd time span: it has no spaces, few units,
/// and a unit after each number.
pub fn go_duration(text: &str) -> Option<Duration> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let mut rest = text;
    let mut total = Duration::ZERO;
    while !rest.is_empty() && text != "0" {
        let (number, tail) = rest.split_at(rest.find(char::is_alphabetic)?);
        let (unit, tail) =
            tail.split_at(tail.find(|c: char| !c.is_alphabetic()).unwrap_or(tail.len()));
        let number = number.strip_suffix('.').unwrap_or(number);
        if !number.chars().all(|c| c.is_ascii_digit() || c == '.') {
            return None;
        }
        total = total.checked_add(match unit {
            "ns" => Duration::from_nanos(time_span(&format!("{number}us"))?),
            "us" | "\u{b5}s" | "\u{3bc}s" | "ms" | "s" | "m" | "h" => {
                Duration::from_micros(time_span(&format!("{number}{unit}"))?)
            }
            _ => return None,
        })?;
        rest = tail;
    }
    Some(total).filter(|_| !text.is_empty())
}

/// Go also takes a negative one.
pub fn is_go_duration(text: &str) -> bool {
    go_duration(text.strip_prefix('-').filter(|rest| !rest.starts_with('+')).unwrap_or(text))
        .is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn durations_are_spelled_as_in_go() {
        for (text, millis) in [("0", 0), ("1m30s", 90_000), ("1.5h", 5_400_000), ("5000000ns", 5)] {
            assert_eq!(go_duration(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "60", "1m30", "60 s", "1min", "-5s", "s", "1d"] {
            assert_eq!(go_duration(text), None, "{text}");
        }
        assert_eq!(["-5s", "+5s", "--5s", "-+5s"].map(is_go_duration), [true, true, false, false]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_duration_is_the_sum_of_its_parts(h in 0..99u64, m in 0..99u64, ms in 0..9999u64) {
            let expected = Duration::from_millis((h * 60 + m) * 60_000 + ms);
            prop_assert_eq!(go_duration(&format!("{h}h{m}m{ms}ms")), Some(expected));
        }
    }
}
