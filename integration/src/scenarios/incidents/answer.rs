//! Checks of what `cgward why` answers, and of what the agent keeps.

use crate::plugin::{Plugin, launch_agent, wait_for_first_scan};
use crate::prelude::*;

/// A finding's id, its cgroup, and words that its message or its remedy must have. The cgroup is the
/// one whose limit applied, if there is one; an empty one is not checked.
pub type Expected<'a> = (&'a str, &'a str, &'a [&'a str]);

pub fn note_text(t: &Trial, command: &str) -> Result<String> {
    let text = t.try_sh(format!("cgward {command}"))?.stdout;
    t.note(format!("cgward {command}:\n{text}"));
    Ok(text)
}

/// The findings of `cgward why ARGUMENTS` that are neither `pass` nor `skip`.
pub fn alarms(t: &Trial, arguments: &str) -> Result<Vec<Value>> {
    let report = t.cgward(&format!("why {arguments}"))?;
    let is_alarm = |finding: &&Value| finding["status"] != "pass" && finding["status"] != "skip";
    Ok(report.findings().iter().filter(is_alarm).cloned().collect())
}

fn matches(finding: &Value, (id, cgroup, words): &Expected) -> bool {
    let text = format!("{} {}", finding["message"], finding["remedy"]);
    let named = finding["bound_by"].as_str().or(finding["cgroup"].as_str());
    finding["id"] == *id
        && (cgroup.is_empty() || named == Some(cgroup))
        && words.iter().all(|it| text.contains(it))
}

/// `why` gives these causes and no other. Returns them in that order.
pub fn ensure_causes<const N: usize>(
    t: &Trial,
    arguments: &str,
    expected: [Expected; N],
) -> Result<[Value; N]> {
    let found = alarms(t, arguments)?;
    let matched =
        expected.each_ref().map(|it| found.iter().find(|finding| matches(finding, it)).cloned());
    ensure!(
        found.len() == N && matched.iter().all(Option::is_some),
        "why {arguments} should give {expected:?}, but gives {:#}",
        json!(found)
    );
    found.iter().for_each(|it| t.note(format!("{arguments}: {}: {}", it["id"], it["message"])));
    Ok(matched.map(Option::unwrap_or_default))
}

/// The plain agent, under its unit.
pub struct Agent<'t>(&'t Trial);

impl<'t> Agent<'t> {
    /// Returns after its first scan.
    pub fn start(t: &'t Trial, options: &str) -> Result<Self> {
        launch_agent(t, options)?;
        wait_for_first_scan(t).map(|()| Self(t))
    }

    pub fn metric(&self, series: &str) -> Result<Option<u64>> {
        Ok(Plugin(self.0).metric(series)?.map(|figure| figure as u64))
    }

    pub fn wait_for(&self, series: &str, least: u64) -> Result<()> {
        let waited =
            wait_until(&format!("{series} is {least}"), || Ok(self.metric(series)? >= Some(least)));
        waited.with_context(|| self.log().unwrap_or_default())
    }

    pub fn log(&self) -> Result<String> {
        Plugin(self.0).log()
    }

    /// Each incident in the history as `POD ID`, each once.
    pub fn kept(&self) -> Result<Vec<String>> {
        let lines = self.0.try_sh("cat /var/lib/cgward/history/*.jsonl")?.stdout;
        let causes = lines.lines().filter_map(|line| {
            Some(serde_json::from_str::<Value>(line).ok()?["incident"]["cause"].take())
        });
        let kept = causes.filter_map(|it| {
            Some(format!("{} {}", it["subject"]["pod"].as_str()?, it["id"].as_str()?))
        });
        Ok(Vec::from_iter(kept.collect::<std::collections::BTreeSet<_>>()))
    }

    pub fn wait_until_kept(&self, incident: &str) -> Result<()> {
        let waited = wait_until(&format!("the history has {incident}"), || {
            Ok(self.kept()?.iter().any(|it| it.ends_with(incident)))
        });
        waited.with_context(|| self.log().unwrap_or_default())
    }
}
