//! Prints findings, as text for people or as one JSON object.
//!
//! All output passes through here, so this is where unprintable characters are escaped.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::LazyLock;

use anstyle::{AnsiColor, Style};
use anyhow::Context;
use cgward_policy::causes::Cause;
use cgward_policy::config::Config;
use cgward_policy::drift::Drift;
use cgward_policy::finding::{Finding, Status, one_line};
use cgward_policy::text::{is_unprintable, printable};
use cgward_policy::verdict::{Note, Outcome};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::exit::Exit;

const SCHEMA: u32 = 1;
const STATUS_WIDTH: usize = "unknown".len();
/// What begins a command to the terminal.
const INTRODUCER: &str = "\x1b[";
/// What begins one of our own until it is printed. No input can hold this, since it is random.
static OWN_INTRODUCER: LazyLock<String> =
    LazyLock::new(|| format!("{INTRODUCER}{};", RandomState::new().hash_one(())));

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// A finding, or a command's own type that flattens one and adds fields.
pub trait Reported: Serialize {
    fn finding(&self) -> &Finding;
    fn finding_mut(&mut self) -> &mut Finding;
}

impl Reported for Finding {
    fn finding(&self) -> &Finding {
        self
    }

    fn finding_mut(&mut self) -> &mut Finding {
        self
    }
}

impl Reported for Drift {
    fn finding(&self) -> &Finding {
        &self.finding
    }

    fn finding_mut(&mut self) -> &mut Finding {
        &mut self.finding
    }
}

impl Reported for Cause {
    fn finding(&self) -> &Finding {
        &self.finding
    }

    fn finding_mut(&mut self) -> &mut Finding {
        &mut self.finding
    }
}

/// What a command has to say. In JSON, the fields of `extra` stand beside `findings`.
#[derive(Debug, Serialize)]
pub struct Report<F = Finding, Extra = ()> {
    schema: u32,
    pub findings: Vec<F>,
    #[serde(flatten)]
    pub extra: Extra,
}

impl<F: Reported, Extra: Serialize> Report<F, Extra> {
    pub fn new(findings: Vec<F>, extra: Extra) -> Self {
        Self { schema: SCHEMA, findings, extra }
    }

    /// Turns the findings that the operator has accepted into `skip`.
    #[must_use]
    pub fn ignoring(mut self, config: &Config) -> Self {
        for finding in self.findings.iter_mut().map(Reported::finding_mut) {
            if finding.status > Status::Pass && config.ignores(finding) {
                finding.message = format!("ignored ({}): {}", finding.status, finding.message);
                finding.status = Status::Skip;
            }
        }
        self
    }

    /// Prints the report, using `text` for people, and says how to exit.
    pub fn print(
        &self,
        format: Format,
        text: impl FnOnce(&Self) -> String,
    ) -> anyhow::Result<Exit> {
        print(&match format {
            Format::Text => text(self),
            Format::Json => json(self)?,
        })?;
        Ok(Exit::of(self.findings.iter().map(|each| each.finding().status)))
    }

    /// A line for each finding, with its files and remedy beneath it unless it passed.
    pub fn findings_text(&self) -> String {
        let findings = || self.findings.iter().map(Reported::finding);
        let id_width = findings().map(|finding| finding.id.len()).max().unwrap_or_default();
        findings().map(|finding| finding_text(finding, id_width)).collect()
    }
}

/// JSON in which each unprintable character is an escape, so that a program still gets it back.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    let mut text = String::new();
    for character in serde_json::to_string_pretty(value)?.chars() {
        if character != '\n' && is_unprintable(character) {
            let mut units = [0; 2];
            let units = character.encode_utf16(&mut units).iter();
            text.extend(units.map(|unit| format!("\\u{unit:04x}")));
        } else {
            text.push(character);
        }
    }
    Ok(text + "\n")
}

fn finding_text(finding: &Finding, id_width: usize) -> String {
    let status = paint(status_style(finding.status), &format!("{:STATUS_WIDTH$}", finding.status));
    let subject = finding.name().map(|name| name + ": ").unwrap_or_default();
    let message = one_line(&(subject + &finding.message));
    let mut text = format!("{status} {:id_width$}  {message}\n", one_line(&finding.id));
    if finding.status > Status::Pass {
        let files = finding.files.iter().map(|file| ("file:", file));
        for (label, detail) in files.chain(finding.remedy.iter().map(|remedy| ("remedy:", remedy)))
        {
            text += &format!("{:STATUS_WIDTH$}   {label:7} {}\n", "", one_line(detail));
        }
    }
    text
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

pub fn status_style(status: Status) -> Style {
    match status {
        Status::Skip => Style::new().dimmed(),
        Status::Pass => AnsiColor::Green.on_default(),
        Status::Warn => AnsiColor::Yellow.on_default().bold(),
        Status::Unknown => AnsiColor::Magenta.on_default().bold(),
        Status::Fail => AnsiColor::Red.on_default().bold(),
    }
}

/// Colours text. [`print`] removes the colour again unless it writes to a terminal.
pub fn paint(style: Style, text: &str) -> String {
    let own = |commands: String| commands.replace(INTRODUCER, &OWN_INTRODUCER);
    own(format!("{style}")) + text + &own(format!("{style:#}"))
}

/// Aligns the cells of rows. A tab within a cell begins another.
pub fn columns(rows: &[Vec<String>]) -> String {
    let lines: String = rows.iter().map(|cells| cells.join("\t") + "\n").collect();
    let mut table = TabWriter::new(Vec::new()).ansi(true);
    let _ = table.write_all(lines.as_bytes());
    let table = table.into_inner().unwrap_or_default();
    String::from_utf8_lossy(&table).lines().flat_map(|line| [line.trim_end(), "\n"]).collect()
}

/// The text without its colours, for a file.
pub fn plain(text: &str) -> String {
    anstream::adapter::strip_str(&for_terminal(text)).to_string()
}

pub fn clear_screen() -> anyhow::Result<()> {
    print(&format!("{0}H{0}2J", *OWN_INTRODUCER))
}

/// The text with no command to the terminal but our own.
fn for_terminal(text: &str) -> String {
    text.split(OWN_INTRODUCER.as_str()).map(printable).collect::<Vec<_>>().join(INTRODUCER)
}

/// Writes to standard output. A reader that has left, as `head` does, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut output = anstream::stdout().lock();
    match output.write_all(for_terminal(text).as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}

/// Whether the reader of standard output has left, so that a command which repeats should end.
pub fn output_is_closed() -> bool {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    poll(&mut watched, PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
}

/// Writes a line to standard error.
pub fn note(message: &str) {
    let _ = writeln!(io::stderr(), "cgward: {}", one_line(message));
}

/// Prints the help that was asked for, or what is wrong with the command line, which that quotes.
pub fn print_usage(error: &clap::Error) {
    let _ = match error.use_stderr() {
        true => io::stderr().write_all(printable(&error.to_string()).as_bytes()),
        false => error.print(),
    };
}

/// Reports a command that could not run. A program that asked for JSON still gets its object.
pub fn print_error(format: Format, error: &anyhow::Error) {
    let message = format!("{error:#}");
    note(&message);
    if format == Format::Json {
        let report = Report::new(vec![Finding::new("error", Status::Unknown, message)], ());
        let _ = report.print(format, Report::findings_text);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_ignored_finding_is_skipped_and_says_what_it_was() {
        let config = Config { ignore: vec!["a".into()], ..Config::default() };
        let findings = ["a", "b"].map(|id| Finding::new(id, Status::Fail, "bad"));
        let report = Report::new(findings.into(), json!({"more": 1})).ignoring(&config);
        let expected = json!({"schema": 1, "more": 1, "findings": [
            {"id": "a", "status": "skip", "message": "ignored (fail): bad"},
            {"id": "b", "status": "fail", "message": "bad"},
        ]});
        assert_eq!(serde_json::to_value(&report).unwrap(), expected);
    }

    #[test]
    fn only_our_own_colours_reach_the_terminal() {
        let text = paint(AnsiColor::Red.on_default(), "a\x1b[31m\u{202e}") + "\x1b[2J\n";
        assert_eq!(for_terminal(&text), "\x1b[31ma\\u{1b}[31m\\u{202e}\x1b[0m\\u{1b}[2J\n");
    }

    #[test]
    fn json_escapes_what_is_unprintable_and_loses_nothing() {
        let value = json!({"\u{2028}": "\\\u{202e}\n\x7f\u{9b}\u{e0041}"});
        let text = super::json(&value).unwrap();
        assert!(text.is_ascii() && for_terminal(&text) == text, "{text:?}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&text).unwrap(), value);
    }

    #[test]
    fn a_message_cannot_forge_a_line() {
        let finding = Finding::new("a", Status::Fail, "x\npass b\x1b[2J").with_file("/y\n");
        let text = Report::new(vec![finding], ()).findings_text();
        let plain = anstream::adapter::strip_str(&text).to_string();
        assert_eq!(plain, "fail    a  x\\npass b\\u{1b}[2J\n          file:   /y\\n\n");
    }
}
