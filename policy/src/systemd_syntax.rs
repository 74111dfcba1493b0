//! The syntax that unit files and systemd's own configuration files share.

/// One `Key=value` setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub section: String,
    pub key: String,
    pub value: String,
    /// Where the setting ends, counting from 1.
    pub line: usize,
}

/// The lines, each with its ending. To systemd, a carriage return alone ends a line too.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        let end = rest.find(['\r', '\n']).map_or(rest.len(), |at| {
            at + if matches!(rest.get(at..at + 2), Some("\r\n" | "\n\r")) { 2 } else { 1 }
        });
        let line;
        (line, rest) = rest.split_at(end);
        Some(line).filter(|line| !line.is_empty())
    })
}

/// The settings in file order. Like systemd, this passes over lines that mean nothing.
pub fn assignments(text: &str) -> Vec<Assignment> {
    let mut found = Vec::new();
    let mut section = String::new();
    let mut pending = String::new();
    // The extra line ends a continuation that the file leaves open.
    for (index, line) in lines(text).chain([""]).enumerate() {
        let line = line.trim_end_matches(['\r', '\n']);
        if line.trim_start().starts_with(['#', ';']) {
            continue;
        }
        pending.push_str(line);
        if line.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1 {
            pending.pop();
            pending.push(' ');
            continue;
        }
        let statement = pending.trim();
        if let Some(name) = statement.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            section = name.to_owned();
        } else if let Some((key, value)) = statement.split_once('=') {
            let (key, value) = (key.trim().to_owned(), value.trim().to_owned());
            found.push(Assignment { section: section.clone(), key, value, line: index + 1 });
        }
        pending.clear();
    }
    found
}

pub fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "yes" | "y" | "true" | "t" | "on" => Some(true),
        "0" | "no" | "n" | "false" | "f" | "off" => Some(false),
        _ => None,
    }
}

/// A time span in microseconds, such as `1min 30s`. A bare number is seconds; `infinity` is `u64::MAX`.
pub fn time_span(text: &str) -> Option<u64> {
    const SECOND: u64 = 1_000_000;
    sum_of_terms(text, |unit| {
        Some(match unit {
            "us" | "usec" | "\u{b5}s" | "\u{3bc}s" => 1,
            "ms" | "msec" => 1000,
            "" | "s" | "sec" | "second" | "seconds" => SECOND,
            "m" | "min" | "minute" | "minutes" => 60 * SECOND,
            "h" | "hr" | "hour" | "hours" => 3600 * SECOND,
            "d" | "day" | "days" => 86_400 * SECOND,
            "w" | "week" | "weeks" => 604_800 * SECOND,
            "M" | "month" | "months" => 2_629_800 * SECOND,
            "y" | "year" | "years" => 31_557_600 * SECOND,
            _ => return None,
        })
    })
}

/// A size in bytes, such as `1.5G`; `infinity` is `u64::MAX`.
pub fn size(text: &str) -> Option<u64> {
    sum_of_terms(text, |unit| match unit {
        "" => Some(1),
        _ => ["B", "K", "M", "G", "T", "P", "E"]
            .iter()
            .position(|name| *name == unit)
            .map(|power| 1 << (10 * power)),
    })
}

/// A percentage such as `41.7%`, in millionths of the whole.
pub fn percentage(text: &str) -> Option<u64> {
    scaled(text.strip_suffix('%')?, 10_000)
}

fn sum_of_terms(text: &str, scale_of: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let mut rest = text.trim();
    if rest == "infinity" {
        return Some(u64::MAX);
    }
    let mut sum = None;
    while !rest.is_empty() {
        let (number, tail) =
            split_while(rest.strip_prefix('+').unwrap_or(rest), |c| c.is_ascii_digit() || c == '.');
        if rest.starts_with("+.") || tail.starts_with('+') {
            return None;
        }
        let (unit, tail) = split_while(tail.trim_start(), char::is_alphabetic);
        sum = Some(sum.unwrap_or(0u64).checked_add(scaled(number, scale_of(unit)?)?)?);
        rest = tail.trim_start();
    }
    sum
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|character| !keep(character)).unwrap_or(text.len()))
}

/// A decimal number times `scale`, rounded down.
fn scaled(number: &str, scale: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    if fraction.is_empty() || !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let whole: u64 = if whole.is_empty() && !number.is_empty() { 0 } else { whole.parse().ok()? };
    let fraction = fraction.get(..18).unwrap_or(fraction);
    let part =
        fraction.parse::<u128>().ok()? * u128::from(scale) / 10u128.pow(fraction.len() as u32);
    whole.checked_mul(scale)?.checked_add(u64::try_from(part).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let settings = |text| {
            assignments(text).into_iter().map(|a| (a.section, a.key, a.value)).collect::<Vec<_>>()
        };
        let clean = settings("[Scope]\nAllowedCPUs=0  1\n");
        assert_eq!(clean, [("Scope".into(), "AllowedCPUs".into(), "0  1".into())]);
        assert_eq!(
            settings("[Scope]\r\n; note\r\n  AllowedCPUs = 0 \\\r\n# why\r\n1\r\nnonsense\r\n"),
            clean
        );
    }

    #[test]
    fn quantities_are_read_in_every_spelling() {
        for (text, micros) in [
            ("5ms", 5000),
            ("3.031ms", 3031),
            ("1min 30s", 90_000_000),
            ("2", 2_000_000),
            (".5 s", 500_000),
        ] {
            assert_eq!(time_span(text), Some(micros), "{text}");
        }
        for text in ["", "ms", "-1", "5 parsecs", "1.", "35+3", "+.5", "99999999999999999999"] {
            assert_eq!(time_span(text), None, "{text}");
        }
        assert_eq!(size("1.5G"), Some(3 << 29));
        assert_eq!(size("infinity"), Some(u64::MAX));
        assert_eq!(percentage("41.70%"), Some(417_000));
    }
}
