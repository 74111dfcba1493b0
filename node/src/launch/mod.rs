//! A daemon's command line: that of its process, or else the one that its service would run.

mod service;
mod words;
mod wrapper;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use cgward_policy::systemd_syntax::lines;

use crate::process::Process;
use crate::root::{Entry, Root, file_name};
use crate::source::{FileProblem, Origin};
pub use words::{
    Environment, Variable, expand, is_variable_name, parse_environment, variables, words,
};
pub use wrapper::names_program;

#[derive(Clone, Debug, Default)]
pub struct Launch {
    /// The command line, starting with the program. Empty if neither a process nor a service has
    /// one.
    pub arguments: Vec<String>,
    /// The files that the command line is built from.
    pub files: Vec<PathBuf>,
    /// The service to restart.
    pub unit: String,
    pub process: Option<Process>,
    /// The variables that its service sets.
    pub environment: Environment,
    /// The service's `WorkingDirectory`.
    pub directory: Option<PathBuf>,
    /// The lines of its service at which systemd stops reading a drop-in.
    pub broken_lines: Vec<FileProblem>,
}

impl Launch {
    /// Takes the arguments from the process if there is one, or else from the first of `units` that
    /// is in use.
    pub fn find(
        root: &Root,
        process: Option<&Process>,
        units: &[&str],
    ) -> Result<Self, FileProblem> {
        let is_enabled = |unit: &&str| {
            let link = format!("/etc/systemd/system/multi-user.target.wants/{unit}");
            let entry = root.resolve_parent(Path::new(&link)).and_then(|link| root.entry(&link));
            entry.is_ok_and(|entry| entry != Entry::Absent)
        };
        let is_local = |unit: &&str| root.exists(format!("/etc/systemd/system/{unit}"));
        let usual = || units.iter().copied();
        // A daemon that was started by hand runs in some other service, which we must not restart.
        let running = process.and_then(|process| {
            process.unit().filter(|unit| units.contains(unit) || unit.contains(&process.name()))
        });
        let unit = running.or_else(|| usual().find(is_enabled)).or_else(|| usual().find(is_local));
        let unit = unit.or_else(|| usual().next()).unwrap_or_default();
        let service = Self::of_service(root, unit);
        Ok(match process {
            Some(process) => Self {
                arguments: process.arguments.clone(),
                process: Some(process.clone()),
                unit: unit.to_owned(),
                ..service.unwrap_or_default()
            },
            None => service?,
        })
    }

    /// The command that restarts it, quoted for a remedy.
    pub fn restart_command(&self) -> String {
        format!("`systemctl restart {}`", self.unit)
    }

    /// Whether the command runs `program` itself, not a script around it.
    pub fn runs(&self, program: &str) -> bool {
        self.arguments.first().is_some_and(|first| file_name(Path::new(first)) == program)
    }

    /// The last value of a flag that takes one.
    pub fn flag(&self, names: &[&str]) -> Option<&str> {
        self.values(names).last()
    }

    /// Every value of a flag, as `--name=value` or `--name value`.
    pub fn values<'a>(&'a self, names: &[&str]) -> impl Iterator<Item = &'a str> {
        let following = self.arguments.iter().skip(1).map(|next| Some(next.as_str())).chain([None]);
        self.arguments.iter().zip(following).filter_map(move |(argument, next)| {
            let flag = argument.strip_prefix('-')?.trim_start_matches('-');
            let (name, value) = flag.split_once('=').map_or((flag, next), |(n, v)| (n, Some(v)));
            value.filter(|_| names.contains(&name.replace('_', "-").as_str()))
        })
    }

    /// The value of a flag that is true when it stands alone.
    pub fn switch(&self, name: &str) -> Option<&str> {
        self.arguments.iter().rev().find_map(|argument| {
            let rest = argument.strip_prefix("--")?.strip_prefix(name)?;
            if rest.is_empty() { Some("true") } else { rest.strip_prefix('=') }
        })
    }

    /// The path that a flag names. A relative one is resolved against the process's working
    /// directory, or else against its service's.
    pub fn path(&self, names: &[&str]) -> Option<PathBuf> {
        let path = self.flag(names).filter(|path| !path.is_empty())?;
        let directory = self.process.as_ref().map(|process| format!("/proc/{}/cwd", process.pid));
        let directory = directory.and_then(|link| std::fs::read_link(link).ok());
        let directory = directory.or_else(|| self.directory.clone());
        Some(directory.unwrap_or_else(|| "/".into()).join(path))
    }

    /// For each word of the launch files, without its dashes, the last line that spells it out.
    pub fn origins(&self, root: &Root) -> HashMap<String, Origin> {
        let mut origins = HashMap::new();
        for path in &self.files {
            let text = root.hint(path).unwrap_or_default();
            let is_code = |(_, line): &(usize, &str)| !line.trim_start().starts_with(['#', ';']);
            for (index, line) in lines(&text).enumerate().filter(is_code) {
                let words = line.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c));
                let names = words.map(|word| word.trim_start_matches('-').replace('_', "-"));
                origins.extend(names.map(|name| (name, Origin::line(path, index + 1))));
            }
        }
        origins
    }
}
