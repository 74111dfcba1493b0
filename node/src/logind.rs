//! How long logind's files allow an inhibitor lock to delay a shutdown.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cgward_policy::systemd_syntax::time_span;

use crate::drop_ins::{self, Section, Setting};
use crate::root::Root;
use crate::source::{FileProblem, Source, Sourced};

pub const DELAY_KEY: &str = "InhibitDelayMaxSec";
pub const LOCAL_DROP_INS: &str = "/etc/systemd/logind.conf.d";
/// The file that the kubelet writes when logind's delay is shorter than its grace period.
pub const KUBELET_DROP_IN: &str = "/etc/systemd/logind.conf.d/99-kubelet.conf";

const DEFAULT_DELAY: Duration = Duration::from_secs(5);
/// Strongest first. Where `/lib` is not `/usr/lib`, systemd reads both.
const PREFIXES: [&str; 5] = ["/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"];
/// Earlier versions look for the main file in `/etc` alone.
const SEARCHES_FOR_MAIN_FILE: u32 = 256;

#[derive(Clone, Debug)]
pub struct Logind {
    pub delay: Sourced<Duration>,
    /// Every valid assignment of the delay, in the order read.
    pub assignments: Vec<Setting>,
    /// Lines that logind ignores, or at which it stops reading.
    pub ignored_lines: Vec<FileProblem>,
}

impl Logind {
    pub fn read(root: &Root, systemd: Option<u32>) -> Result<Self, FileProblem> {
        let searches = systemd.is_none_or(|version| version >= SEARCHES_FOR_MAIN_FILE);
        let main_files = PREFIXES.iter().take(if searches { PREFIXES.len() } else { 1 });
        let main_file = main_files
            .map(|prefix| PathBuf::from(format!("{prefix}/systemd/logind.conf")))
            .find(|path| root.read(path) != Ok(None));
        let directories = PREFIXES.map(|prefix| format!("{prefix}/systemd/logind.conf.d").into());
        let files = main_file.into_iter().chain(drop_ins::in_order(root, directories.into())?);
        let section = Section::of_daemon(root, files.collect(), "Login")?;

        let mut logind = Self {
            delay: Sourced::by_default(DEFAULT_DELAY),
            assignments: vec![],
            ignored_lines: vec![],
        };
        let miscased = section.settings.iter().filter(|setting| setting.key != DELAY_KEY);
        for setting in miscased.chain(&section.misplaced) {
            if setting.key.eq_ignore_ascii_case(DELAY_KEY) {
                let message = format!("logind ignores this {}", setting.key);
                let remedy = format!("write {DELAY_KEY} under [Login], both in just that case");
                logind.ignored_lines.push(FileProblem::warning(
                    setting.origin.clone(),
                    message,
                    remedy,
                ));
            }
        }
        for setting in section.settings.into_iter().filter(|setting| setting.key == DELAY_KEY) {
            if let Some(micros) = time_span(&setting.value) {
                let source = Source::File(setting.origin.clone());
                logind.delay = Sourced { value: Duration::from_micros(micros), source };
                logind.assignments.push(setting);
            } else {
                let message = format!("logind ignores {DELAY_KEY}={:?}", setting.value);
                let remedy = "write a time span such as 60 or 1min, with no quotes or comment";
                logind.ignored_lines.push(FileProblem::warning(setting.origin, message, remedy));
            }
        }
        logind.ignored_lines.extend(section.broken);
        Ok(logind)
    }

    /// The files as they will be once a kubelet that needs `grace` has started.
    pub fn after_kubelet(
        root: &Root,
        systemd: Option<u32>,
        grace: Duration,
    ) -> Result<Self, FileProblem> {
        let now = Self::read(root, systemd)?;
        if now.delay.value >= grace {
            return Ok(now);
        }
        let mut root = root.clone();
        root.stage_text(Path::new(KUBELET_DROP_IN), kubelet_drop_in(grace))?;
        Self::read(&root, systemd)
    }
}

pub fn kubelet_drop_in(grace: Duration) -> String {
    let seconds = grace.as_micros().div_ceil(1_000_000);
    format!(
        "# The kubelet rewrites this file when it needs more.\n[Login]\n{DELAY_KEY}={seconds}\n"
    )
}
