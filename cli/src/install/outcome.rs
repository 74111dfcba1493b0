//! The report of one run of `install` or `uninstall`.

use cgward_node::FileProblem;
use cgward_policy::finding::{Finding, Status};
use serde::Serialize;

use crate::exit::Exit;
use crate::report::{Format, Report};
use cgward_node::doctor::findings::of_problem;
use cgward_node::edit::{Change, Diffs, EditedSince};

/// The id of the finding that says whether containerd has loaded the change.
pub const SERVED: &str = "handler-served";

/// Something about the node that keeps the command from going on. Bad arguments are a `Misuse`.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct InstallRefusal {
    message: String,
    remedy: String,
}

pub fn refusal(message: impl Into<String>, remedy: impl Into<String>) -> anyhow::Error {
    InstallRefusal { message: message.into(), remedy: remedy.into() }.into()
}

#[derive(Default)]
pub struct Outcome {
    pub findings: Vec<Finding>,
    /// The changes that were written and not rolled back. In a dry run, those that would be
    /// written.
    pub changes: Vec<Change>,
    /// The handler as TOML.
    pub toml: Option<String>,
}

#[derive(Serialize)]
struct Extra {
    #[serde(flatten)]
    diffs: Diffs,
    #[serde(skip_serializing_if = "Option::is_none")]
    toml: Option<String>,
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
        let files = self.changes.iter().map(Change::name).collect();
        self.findings.push(Finding { files, ..Finding::new(id, Status::Pass, message) });
    }

    /// Prints the report. If a refusal or a bad file ended the run, it becomes the last finding.
    pub fn print(
        mut self,
        id: &str,
        ending: anyhow::Result<()>,
        dry_run: bool,
        format: Format,
    ) -> anyhow::Result<Exit> {
        if let Err(error) = ending {
            let finding = |status| Finding::new(id, status, format!("{error:#}"));
            self.findings.push(if let Some(refusal) = error.downcast_ref::<InstallRefusal>() {
                finding(Status::Fail).with_remedy(&refusal.remedy)
            } else if let Some(problem) = error.downcast_ref::<FileProblem>() {
                Finding { id: id.to_owned(), ..*of_problem(problem) }
            } else if error.is::<EditedSince>() {
                finding(Status::Fail)
                    .with_remedy("remove cgward's lines by hand, then run this again")
            } else {
                return Err(error);
            });
        }
        let extra = Extra { diffs: Diffs::new(&self.changes, dry_run), toml: self.toml };
        Report::new(self.findings, extra).print(format, |report| {
            let said = || report.extra.diffs.text() + &report.findings_text();
            report.extra.toml.clone().unwrap_or_else(said)
        })
    }
}
