//! `cgward events`: the node's record of what the rules did.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use cgward_host::record::{Event, RECORD_DIRECTORY, Record};
use cgward_policy::finding::{Finding, one_line};
use cgward_policy::verdict::{Note, Outcome};
use serde::Serialize;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::Global;
use crate::exit::{Exit, Misuse};
use crate::report::{Report, Reported, note, paint, status_style};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only the events of the container whose id starts with this
    #[arg(long, value_name = "ID")]
    container: Option<String>,
    /// Only the events of this pod
    #[arg(long, value_name = "NAME")]
    pod: Option<String>,
    /// Read a copy of a node's record
    #[arg(long, value_name = "DIR", default_value = RECORD_DIRECTORY)]
    record: PathBuf,
}

#[derive(Serialize)]
struct ShownEvent {
    #[serde(flatten)]
    note: Note,
    container_id: String,
    time: String,
}

impl Reported for ShownEvent {
    fn finding(&self) -> &Finding {
        &self.note.finding
    }

    fn finding_mut(&mut self) -> &mut Finding {
        &mut self.note.finding
    }
}

pub fn run(args: &Args, global: &Global) -> anyhow::Result<Exit> {
    check_directory(&args.record)?;
    let (events, unreadable) =
        Record::at(&args.record).read().map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => anyhow!("{error}; run as root"),
            _ => error.into(),
        })?;
    if unreadable > 0 {
        note(&format!(
            "{unreadable} lines of the record are cut short, too long or from a later cgward, and are left out"
        ));
    }
    let is_wanted = |event: &Event| {
        let pod = event.note.finding.subject.as_ref().and_then(|subject| subject.pod.as_ref());
        args.container.as_ref().is_none_or(|id| event.container_id.starts_with(id))
            && (args.pod.is_none() || args.pod.as_ref() == pod)
    };
    let shown = |Event { note, container_id, time, .. }| ShownEvent {
        note,
        container_id,
        time: timestamp(time),
    };
    Report::new(events.into_iter().filter(is_wanted).map(shown).collect(), ()).print(
        global.output,
        |report| {
            let line = |event: &ShownEvent| format!("{} {}", event.time, note_text(&event.note));
            if report.findings.is_empty() {
                "No events.\n".to_owned()
            } else {
                report.findings.iter().map(line).collect()
            }
        },
    )
}

/// The default directory may be absent, because a shim creates it only for the first event.
fn check_directory(directory: &Path) -> Result<(), Misuse> {
    let wrong = match directory.metadata() {
        _ if directory == Path::new(RECORD_DIRECTORY) => return Ok(()),
        Ok(found) if !found.is_dir() => "not a directory",
        Err(error) if error.kind() == ErrorKind::NotFound => "no such directory",
        _ => return Ok(()),
    };
    let remedy = format!("name a copy of a node's {RECORD_DIRECTORY}");
    Err(Misuse(format!("--record {}: {wrong}; {remedy}", directory.display())))
}

fn timestamp(milliseconds: u64) -> String {
    let time = OffsetDateTime::from_unix_timestamp((milliseconds / 1000).cast_signed()).ok();
    time.and_then(|time| time.format(&Rfc3339).ok()).unwrap_or_default()
}

/// One line for what a rule did, and a second for the remedy unless the fault was repaired.
pub fn note_text(Note { finding, action }: &Note) -> String {
    let subject =
        finding.subject.as_ref().map(|subject| format!("{subject}: ")).unwrap_or_default();
    let summary = one_line(&format!("{}: {subject}{}", finding.id, finding.message));
    let remedy = finding.remedy.as_ref().filter(|_| *action != Outcome::Repaired);
    let remedy =
        remedy.map(|remedy| format!("    remedy: {}\n", one_line(remedy))).unwrap_or_default();
    format!("{} {summary}\n{remedy}", paint(status_style(finding.status), &format!("{action:12}")))
}
