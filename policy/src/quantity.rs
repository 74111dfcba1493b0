//! Amounts as Kubernetes spells them, such as `250m` and `64Mi`.

use crate::bandwidth::Bandwidth;

const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL_SUFFIXES: [&str; 6] = ["k", "M", "G", "T", "P", "E"];

/// A quantity in thousandths, rounded up as Kubernetes does.
pub fn parse_milli(text: &str) -> Option<u64> {
    parse_scaled(text, 1000)
}

/// A quantity in whole units, rounded up as Kubernetes does.
pub fn parse(text: &str) -> Option<u64> {
    parse_scaled(text, 1)
}

fn parse_scaled(text: &str, scale: u128) -> Option<u64> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let rank = |suffixes: [&'static str; 6]| (1..).zip(suffixes).find(|(_, it)| *it == suffix);
    let (bits, exponent): (i32, i32) = match (suffix, rank(BINARY_SUFFIXES), rank(DECIMAL_SUFFIXES))
    {
        ("", ..) => (0, 0),
        ("m", ..) => (0, -3),
        (_, Some((rank, _)), _) => (10 * rank, 0),
        (_, _, Some((rank, _))) => (0, 3 * rank),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    let exponent = exponent.checked_sub(fraction.len().try_into().ok()?)?;
    let (amount, power) =
        (digits.checked_mul(scale << bits)?, 10u128.checked_pow(exponent.unsigned_abs())?);
    let amount = if exponent < 0 { amount.div_ceil(power) } else { amount.checked_mul(power)? };
    amount.try_into().ok()
}

/// At most four digits and a suffix: `24Mi`, `1.5Gi`.
pub fn bytes(amount: u64) -> String {
    abbreviated(amount, 1024, BINARY_SUFFIXES)
}

/// Exact below ten thousand, then such as `63k`.
pub fn count(amount: u64) -> String {
    if amount < 10_000 { amount.to_string() } else { abbreviated(amount, 1000, DECIMAL_SUFFIXES) }
}

/// `250m` below one CPU, then such as `1.5`.
pub fn cpus(millicores: u64) -> String {
    match millicores {
        1..1000 => format!("{millicores}m"),
        0 | 1000..10_000 => ((millicores / 10) as f64 / 100.0).to_string(),
        10_000..100_000 => ((millicores / 100) as f64 / 10.0).to_string(),
        _ => (millicores / 1000).to_string(),
    }
}

/// A size of huge page as cgroup files spell it, such as `2MB`.
pub fn huge_page_size(bytes: u64) -> String {
    abbreviated(bytes, 1024, ["KB", "MB", "GB", "TB", "PB", "EB"])
}

/// The share of a CPU that a quota gives, in thousandths.
pub fn millicores(pair: Bandwidth) -> u64 {
    pair.over(1000).quota
}

fn abbreviated(amount: u64, base: u128, suffixes: [&str; 6]) -> String {
    let units = (1..).map(|rank| base.pow(rank)).zip(suffixes);
    let Some((unit, suffix)) = units.take_while(|&(unit, _)| unit <= amount.into()).last() else {
        return amount.to_string();
    };
    match u128::from(amount) * 10 / unit {
        tenths @ ..100 if tenths % 10 != 0 => format!("{}.{}{suffix}", tenths / 10, tenths % 10),
        tenths => format!("{}{suffix}", tenths / 10),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_as_kubernetes_reads_them() {
        for (text, whole) in
            [("64Mi", 64 << 20), ("1.5Gi", 3 << 29), ("1G", 1_000_000_000), ("12e3", 12_000)]
        {
            assert_eq!(parse(text), Some(whole), "{text}");
        }
        assert_eq!(["117m", "2", "0.0001"].map(parse_milli), [117, 2000, 1].map(Some));
        assert_eq!(parse("1500m"), Some(2));
        for text in ["", "Mi", "-1", "1mi", "1.2.3", "1 Gi", "99Ei", "1e-2147483648", "1e99"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn amounts_are_short() {
        let sizes = [0, 1023, 24 << 20, 3 << 29, 1023 << 20, u64::MAX].map(bytes);
        assert_eq!(sizes, ["0", "1023", "24Mi", "1.5Gi", "1023Mi", "15Ei"]);
        assert_eq!([4915, 63_000, 4_194_304].map(count), ["4915", "63k", "4.1M"]);
        assert_eq!([0, 117, 1000, 1250].map(cpus), ["0", "117m", "1", "1.25"]);
    }
}
