//! `cgward events`: the node's record of what the rules did.

mod filter;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, anyhow};
use cgward_host::record::{NewEvents, RECORD_DIRECTORY, Record};
use cgward_policy::event::Event;
use cgward_policy::finding::Finding;
use cgward_policy::text::timestamp;
use cgward_policy::verdict::{Note, Outcome};
use serde::Serialize;

use self::filter::Filter;
use crate::exit::{Exit, Misuse};
use crate::options::Global;
use crate::report::{Report, Reported, note, note_text, output_is_closed};

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,
    /// List the routine events too, which nearly every container has; JSON always does
    #[arg(long)]
    all: bool,
    /// Go on showing new events, until interrupted
    #[arg(long, short)]
    follow: bool,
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

pub fn run(args: &Args, global: &Global) -> Result<Exit> {
    check_directory(&args.record)?;
    let (events, unreadable) = read(&args.record)?;
    if unreadable > 0 {
        note(&format!(
            "{unreadable} lines of the record are cut short, too long or from a later cgward, and are left out"
        ));
    }
    let folds = !args.all && !args.filter.names_a_rule();
    let mut reader = NewEvents::default();
    let mut report_of = |events: &[Event]| {
        let new = reader.among(events).into_iter().filter(|event| args.filter.admits(event));
        let shown = |event: &Event| ShownEvent {
            note: event.note.clone(),
            container_id: event.container_id.clone(),
            time: event.at().map(timestamp).unwrap_or_default(),
        };
        Report::new(new.map(shown).collect(), ())
    };
    let exit = report_of(&events).print(global.output, |report| match &report.findings[..] {
        [] => "No events.\n".to_owned(),
        events if folds => lines(events, true) + &routine_count(events),
        events => lines(events, false),
    })?;
    while args.follow && !output_is_closed() {
        sleep(FOLLOW_INTERVAL);
        let report = report_of(&read(&args.record)?.0);
        if !report.findings.is_empty() {
            report.print(global.output, |report| lines(&report.findings, folds))?;
        }
    }
    Ok(exit)
}

fn read(directory: &Path) -> Result<(Vec<Event>, usize)> {
    Record::at(directory).read().map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("{error}; run as root"),
        _ => error.into(),
    })
}

fn lines(events: &[ShownEvent], folds: bool) -> String {
    let listed = events.iter().filter(|event| !(folds && event.note.is_routine()));
    listed.map(|event| format!("{} {}", event.time, note_text(&event.note))).collect()
}

fn routine_count(events: &[ShownEvent]) -> String {
    let line = |(action, what): (Outcome, &str)| {
        let routine = events.iter().filter(|it| it.note.is_routine() && it.note.action == action);
        let count = routine.map(|event| &event.container_id).collect::<BTreeSet<_>>().len();
        let plural = if count == 1 { "" } else { "s" };
        (count > 0)
            .then(|| format!("The limits of {count} container{plural} {what}; --all lists that.\n"))
    };
    let kinds = [
        (
            Outcome::WouldRepair,
            "were only audited; enforcing would make them outlast a systemd reload",
        ),
        (Outcome::Repaired, "were made to outlast a systemd reload"),
    ];
    kinds.into_iter().filter_map(line).collect()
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
