//! What a run of `install` or `uninstall` has to say.

use std::path::Path;

use cgward_node::source::Problem;
use cgward_policy::finding::{Finding, Status};
use serde::Serialize;

use crate::edit::Change;
use crate::exit::Exit;
use crate::report::{Format, Report};

/// A reason not to go on, which is the node's and not the command line's.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    message: String,
    remedy: String,
}

pub fn refusal(message: impl Into<String>, remedy: impl Into<String>) -> anyhow::Error {
    Refusal { message: message.into(), remedy: remedy.into() }.into()
}

#[derive(Default)]
pub struct Outcome {
    pub findings: Vec<Finding>,
    /// What was written and stays, or in a dry run would be.
    pub changes: Vec<Change>,
    /// The handler as TOML.
    pub toml: Option<String>,
}

#[derive(Serialize)]
struct Extra {
    dry_run: bool,
    changes: Vec<Shown>,
    #[serde(skip_serializing_if = "Option::is_none")]
    toml: Option<String>,
}

#[derive(Serialize)]
struct Shown {
    path: String,
    diff: String,
}

impl Outcome {
    pub fn say(&mut self, id: &str, status: Status, message: impl Into<String>) {
        self.findings.push(Finding::new(id, status, message));
    }

    pub fn warn(&mut self, id: &str, message: impl Into<String>, remedy: impl Into<String>) {
        self.findings.push(Finding::new(id, Status::Warn, message).with_remedy(remedy));
    }

    /// States the command's main result, with the files that it concerns.
    pub fn conclude(&mut self, id: &str, message: String) {
        let files = self.changes.iter().map(|change| name(&change.path)).collect();
        self.findings.push(Finding { files, ..Finding::new(id, Status::Pass, message) });
    }

    /// Prints it all. A refusal or a bad file that ended the run becomes the last finding.
    pub fn print(
        mut self,
        id: &str,
        ending: anyhow::Result<()>,
        dry_run: bool,
        format: Format,
    ) -> anyhow::Result<Exit> {
        if let Err(error) = ending {
            let finding = |status| Finding::new(id, status, format!("{error:#}"));
            self.findings.push(if let Some(refusal) = error.downcast_ref::<Refusal>() {
                finding(Status::Fail).with_remedy(&refusal.remedy)
            } else if let Some(problem) = error.downcast_ref::<Problem>() {
                let status = if problem.is_fault { Status::Fail } else { Status::Unknown };
                finding(status).with_remedy(&problem.remedy).with_file(name(&problem.origin.path))
            } else {
                return Err(error);
            });
        }
        let shown = self.changes.iter().map(|c| Shown { path: name(&c.path), diff: c.diff() });
        let extra = Extra { dry_run, changes: shown.collect(), toml: self.toml };
        Report::new(self.findings, extra).print(format, |report| {
            let diffs = report.extra.changes.iter().map(|change| format!("{}\n", change.diff));
            let said = || diffs.collect::<String>() + &report.findings_text();
            report.extra.toml.clone().unwrap_or_else(said)
        })
    }
}

fn name(path: &Path) -> String {
    path.display().to_string()
}
