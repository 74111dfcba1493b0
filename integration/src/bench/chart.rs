//! The manual's table of results, as an SVG bar chart of the ratios to the stock shim.

use std::fmt::Write;
use std::fs;

use anyhow::{Result, ensure};

use crate::cache::source_dir;

const PAGE: &str = "../docs/performance.md";
const CHART: &str = "../docs/performance.svg";

const LABELS: f64 = 370.0;
/// The width of a ratio of one.
const UNIT: f64 = 300.0;
const LONGEST: f64 = 1.3;
const TOP: usize = 56;
const ROW: usize = 26;

#[derive(Debug, PartialEq)]
struct Bar<'a> {
    measure: &'a str,
    ratio: f64,
    target: f64,
}

impl<'a> Bar<'a> {
    /// `None` for any line but a result with a target.
    fn of(line: &'a str) -> Option<Self> {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let ["", measure, _, _, _, ratio, _, target, ""] = cells[..] else { return None };
        Some(Self {
            // The unit and the other details would not fit beside the bar.
            measure: measure.split(", ").next()?,
            ratio: ratio.split(' ').next()?.parse().ok()?,
            target: target.parse().ok()?,
        })
    }
}

pub fn draw() -> Result<()> {
    Ok(fs::write(source_dir().join(CHART), of_the_page()?)?)
}

fn of_the_page() -> Result<String> {
    let page = fs::read_to_string(source_dir().join(PAGE))?;
    let bars: Vec<_> = page.lines().filter_map(Bar::of).collect();
    ensure!(!bars.is_empty(), "{PAGE} has no results; put in the table that `make bench` prints");
    Ok(svg(&bars))
}

fn svg(bars: &[Bar]) -> String {
    let (height, stock) = (TOP + ROW * bars.len() + 10, LABELS + UNIT);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="10" y="20" font-weight="bold">cgward as a ratio to containerd's own programs</text>
<text x="10" y="40" fill="#555">Shorter is better. A tick marks the target; an orange bar misses it.</text>
<path d="M{stock} 46V{height}" stroke="#999" stroke-dasharray="3"/>
<text x="{stock}" y="40" text-anchor="middle" fill="#555">equal</text>
"##
    );
    for (index, Bar { measure, ratio, target }) in bars.iter().enumerate() {
        let (y, width) = (TOP + ROW * index, ratio.min(LONGEST) * UNIT);
        let colour = if ratio <= target { "#2b7bba" } else { "#e08a1e" };
        let measure = measure.replace('`', "");
        let (line, tick) = (y + 13, LABELS + target * UNIT);
        let (label, figure) = (LABELS - 48.0, LABELS - 8.0);
        let _ = writeln!(
            svg,
            r##"<text x="{label}" y="{line}" text-anchor="end">{measure}</text>
<rect x="{LABELS}" y="{y}" width="{width:.0}" height="18" fill="{colour}"/>
<path d="M{tick:.0} {y}v18" stroke="#000" stroke-width="2"/>
<text x="{figure}" y="{line}" text-anchor="end" font-weight="bold">{ratio:.2}</text>"##
        );
    }
    svg + "</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::super::table::line;
    use super::*;

    #[test]
    fn a_printed_row_is_a_bar_if_it_has_a_target() {
        let samples = [vec![1.0], vec![4.0], vec![2.0]];
        let bar = Bar { measure: "Exec", ratio: 0.25, target: 0.9 };
        assert_eq!(Bar::of(&line("Exec, ms", Some(0.9), &samples)), Some(bar));
        assert_eq!(Bar::of(&line("Threads", None, &samples)), None);
    }

    #[test]
    fn the_chart_shows_the_manuals_table() {
        let drawn = fs::read_to_string(source_dir().join(CHART)).unwrap();
        assert!(drawn == of_the_page().unwrap(), "the table has changed; run `./lab chart`");
    }
}
