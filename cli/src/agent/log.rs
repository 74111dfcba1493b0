//! Decides what the agent logs: a fault that appeared, became more frequent or went away. A node
//! that does not change logs nothing.

use std::collections::BTreeMap;

use cgward_policy::finding::{Finding, Status};

#[derive(Default)]
pub struct FaultLog(BTreeMap<(String, Status), usize>);

impl FaultLog {
    pub fn since_last<'a>(&mut self, findings: impl Iterator<Item = &'a Finding>) -> Vec<String> {
        let mut open: BTreeMap<_, Vec<&Finding>> = BTreeMap::new();
        for finding in findings.filter(|finding| finding.status > Status::Pass) {
            open.entry((finding.id.clone(), finding.status)).or_default().push(finding);
        }
        let gone = self.0.keys().filter(|key| !open.contains_key(key));
        let gone = gone.map(|(id, status)| format!("{id}: no longer {status}"));
        let grown =
            open.iter().filter(|(key, all)| self.0.get(key).is_none_or(|&was| was < all.len()));
        let grown = grown.filter_map(|(_, all)| {
            let (first, rest) = all.split_first()?;
            let more =
                if rest.is_empty() { String::new() } else { format!(" (and {} more)", rest.len()) };
            Some(line(first) + &more)
        });
        let lines = gone.chain(grown).collect();
        self.0 = open.into_iter().map(|(key, all)| (key, all.len())).collect();
        lines
    }
}

pub fn line(finding: &Finding) -> String {
    let subject = finding.name().map(|name| name + ": ").unwrap_or_default();
    format!("{}: {}: {subject}{}", finding.id, finding.status, finding.message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_logged_when_it_comes_spreads_and_goes() {
        let (fault, pass) =
            (Finding::new("a", Status::Fail, "m"), Finding::new("b", Status::Pass, ""));
        let mut log = FaultLog::default();
        let mut next = |findings: &[&Finding]| log.since_last(findings.iter().copied()).join("\n");
        assert_eq!(next(&[&pass, &fault]), "a: fail: m");
        assert_eq!(next(&[&fault]), "");
        assert_eq!(next(&[&fault, &fault]), "a: fail: m (and 1 more)");
        assert_eq!(next(&[&fault]), "");
        assert_eq!(next(&[&pass]), "a: no longer fail");
    }
}
