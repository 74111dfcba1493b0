//! The results, printed row by row as they come.

pub fn begin([ours, new, old]: [&str; 3]) {
    println!(
        "| Measure: median (least to p95) | {ours} | {new} | {old} | To {new} | To {old} | Target |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
}

/// One list of samples for each shim; a single list is a figure that involves none. The `target` is
/// for the ratio to the newer stock shim.
pub fn row(measure: &str, target: Option<f64>, samples: &[Vec<f64>]) {
    println!("{}", line(measure, target, samples));
}

pub(super) fn line(measure: &str, target: Option<f64>, samples: &[Vec<f64>]) -> String {
    let medians: Vec<_> = samples.iter().map(|samples| percentile(samples, 50)).collect();
    let ratios = medians.iter().skip(1).map(|stock| format!("{:.2}", medians[0] / stock));
    let mut cells: Vec<_> = samples.iter().map(|samples| summary(samples)).chain(ratios).collect();
    cells.resize(5, String::new());
    cells.push(target.map(|target| format!("{target:.2}")).unwrap_or_default());
    format!("| {measure} | {} |", cells.join(" | ").replace("NaN", ""))
}

fn summary(samples: &[f64]) -> String {
    let [least, median, high] = [0, 50, 95].map(|rank| percentile(samples, rank));
    let digits = usize::from(median < 100.0 && median.fract() != 0.0);
    match least == high {
        true => format!("{median:.digits$}"),
        false => format!("{median:.digits$} ({least:.digits$} to {high:.digits$})"),
    }
}

/// By nearest rank.
fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_summary_has_the_median_and_the_spread() {
        let samples: Vec<_> = (1..=20).rev().map(f64::from).collect();
        assert_eq!(super::summary(&samples), "10 (1 to 19)");
        assert_eq!(super::summary(&[2.5]), "2.5");
    }
}
