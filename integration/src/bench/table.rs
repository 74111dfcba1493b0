//! The results, printed row by row as they come.

/// Resamplings for an interval.
const DRAWS: usize = 2000;

pub fn begin([ours, stock, rust]: [&str; 3]) {
    println!(
        "| Measure: median (least to p95) | {ours} | {stock} | {rust} | To {stock} | To {rust} | Target |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
}

/// One list of samples for each shim; a single list is a figure that involves none. The `target` is
/// for the ratio to the stock shim.
pub fn row(measure: &str, target: Option<f64>, samples: &[Vec<f64>]) {
    println!("{}", line(measure, target, samples));
}

/// A single figure, with the interval of its median in place of its spread.
pub fn estimate(measure: &str, samples: Vec<f64>, target: Option<f64>) {
    let figure = with_interval(samples.len(), 1, |chosen| median_of(&samples, chosen));
    let target = target.map(|target| target.to_string()).unwrap_or_default();
    println!("| {measure} | {figure} |  |  |  |  | {target} |");
}

pub(super) fn line(measure: &str, target: Option<f64>, samples: &[Vec<f64>]) -> String {
    let mut cells: Vec<_> = samples.iter().map(|samples| summary(samples)).collect();
    cells.resize(3, String::new());
    cells.extend(samples.iter().skip(1).map(|other| ratio(&samples[0], other)));
    cells.resize(5, String::new());
    cells.push(target.map(|target| format!("{target:.2}")).unwrap_or_default());
    format!("| {measure} | {} |", cells.join(" | "))
}

/// The samples of one round were taken side by side, so they are drawn together.
fn ratio(ours: &[f64], other: &[f64]) -> String {
    if percentile(other, 50) == 0.0 {
        return String::new();
    }
    with_interval(ours.len(), 2, |chosen| median_of(ours, chosen) / median_of(other, chosen))
}

fn median_of(samples: &[f64], chosen: &[usize]) -> f64 {
    percentile(&chosen.iter().map(|&index| samples[index]).collect::<Vec<_>>(), 50)
}

/// A statistic of `count` rounds, and its 95% interval by the bootstrap.
fn with_interval(count: usize, digits: usize, statistic: impl Fn(&[usize]) -> f64) -> String {
    let mut random = fastrand::Rng::with_seed(0);
    let mut draw = || (0..count).map(|_| random.usize(..count)).collect::<Vec<_>>();
    let mut drawn: Vec<_> = (0..DRAWS).map(|_| statistic(&draw())).collect();
    drawn.sort_by(f64::total_cmp);
    let whole = statistic(&Vec::from_iter(0..count));
    let [whole, low, high] = [whole, drawn[DRAWS / 40], drawn[DRAWS - 1 - DRAWS / 40]]
        .map(|figure| format!("{figure:.digits$}"));
    if low == high { whole } else { format!("{whole} [{low}, {high}]") }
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

    #[test]
    fn a_ratios_interval_ignores_what_slows_both_sides_alike() {
        let slower: Vec<_> = (1..=21).map(|round| f64::from(round * 2)).collect();
        let half: Vec<_> = slower.iter().map(|time| time / 2.0).collect();
        assert_eq!(super::ratio(&half, &slower), "0.50");
        assert_eq!(super::ratio(&half, &[22.0; 21]), "0.50 [0.32, 0.68]");
        assert_eq!(super::ratio(&[0.0], &[0.0]), "");
    }
}
