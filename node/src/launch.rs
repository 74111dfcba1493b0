//! A daemon's command line: that of its process, or else the one that its service would run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cgward_policy::systemd_syntax::lines;

use crate::drop_ins::Section;
use crate::process::Process;
use crate::root::{Root, file_name};
use crate::source::{FileProblem, Origin};

pub type Environment = BTreeMap<String, String>;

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
            root.exists(format!("/etc/systemd/system/multi-user.target.wants/{unit}"))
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
                files: service.unwrap_or_default().files,
            },
            None => service?,
        })
    }

    pub fn of_service(root: &Root, unit: &str) -> Result<Self, FileProblem> {
        let service = Section::of_unit(root, unit, "Service")?;
        if let Some(problem) = service.broken {
            return Err(problem);
        }
        let mut files = service.files.clone();
        let mut environment = Environment::new();
        for pair in service.list("Environment").iter().flat_map(|setting| words(&setting.value)) {
            environment.extend(pair.split_once('=').map(|(k, v)| (k.to_owned(), v.to_owned())));
        }
        for setting in service.list("EnvironmentFile") {
            let path = Path::new(setting.value.trim_start_matches('-'));
            if let Some(bytes) = root.read(path)? {
                environment.extend(parse_environment(&bytes));
                files.push(path.to_owned());
            }
        }
        let command = service.list("ExecStart").last().map(|start| words(&start.value));
        let mut arguments: Vec<String> =
            command.into_iter().flatten().flat_map(|word| expand(&word, &environment)).collect();
        if let Some(program) = arguments.first_mut() {
            *program = program.trim_start_matches(['-', '@', ':', '+', '!']).to_owned();
        }
        Ok(Self { arguments, files, unit: unit.to_owned(), process: None })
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
    /// directory, or else against `/`, where services start.
    pub fn path(&self, names: &[&str]) -> Option<PathBuf> {
        let path = self.flag(names).filter(|path| !path.is_empty())?;
        let directory = self.process.as_ref().map(|process| format!("/proc/{}/cwd", process.pid));
        let directory = directory.and_then(|link| std::fs::read_link(link).ok());
        Some(directory.unwrap_or_else(|| "/".into()).join(path))
    }

    /// The last line of the launch files that spells out a flag.
    pub fn origin_of(&self, root: &Root, flag: &str) -> Option<Origin> {
        let spells = |line: &str| {
            let mut words = line.split(|c: char| !c.is_alphanumeric() && c != '-');
            !line.trim_start().starts_with(['#', ';'])
                && words.any(|word| word.trim_start_matches('-') == flag)
        };
        self.files.iter().rev().find_map(|path| {
            let text = root.read_lossy(path).ok()??;
            let (index, _) = lines(&text).enumerate().filter(|(_, line)| spells(line)).last()?;
            Some(Origin::line(path, index + 1))
        })
    }
}

/// Splits at white space, honouring quotes and backslashes.
pub fn words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            ('\\', _) => word.get_or_insert_default().extend(characters.next()),
            ('"' | '\'', None) => {
                word.get_or_insert_default();
                quote = Some(character);
            }
            _ if quote == Some(character) => quote = None,
            (_, None) if character.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    words
}

/// Parses an environment file as systemd does. A quoted value may span lines. systemd ignores a
/// line whose name has a byte order mark or `export` before it.
pub fn parse_environment(bytes: &[u8]) -> Vec<(String, String)> {
    let text = String::from_utf8_lossy(bytes);
    let mut found = Vec::new();
    let mut lines = lines(&text).map(|line| line.trim_end_matches(['\r', '\n']));
    while let Some(line) = lines.next() {
        let is_comment = line.trim_start().starts_with(['#', ';']);
        let Some((name, value)) = line.split_once('=').filter(|_| !is_comment) else { continue };
        let mut value = value.trim().to_owned();
        let quote = value.chars().next().filter(|first| matches!(first, '"' | '\''));
        let quotes = |text: &str| quote.map_or(0, |q| text.replace("\\\"", "").matches(q).count());
        let mut seen = quotes(&value);
        while (seen == 1 || value.ends_with('\\'))
            && let Some(next) = lines.next()
        {
            if value.ends_with('\\') {
                value.pop();
            } else {
                value.push('\n');
            }
            value.push_str(next);
            seen += quotes(next);
        }
        let value = if quote.is_some() { words(&value).join(" ") } else { value };
        if name.trim().chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            found.push((name.trim().to_owned(), value));
        }
    }
    found
}

/// `$NAME` alone becomes the value's words; `${NAME}` is replaced within a word.
pub fn expand(word: &str, environment: &Environment) -> Vec<String> {
    let value = |name: &str| environment.get(name).map_or("", String::as_str);
    if let Some(name) = word.strip_prefix('$').filter(|name| !name.starts_with(['{', '$'])) {
        return words(value(name));
    }
    let mut expanded = String::new();
    let mut rest = word;
    while let Some((before, tail)) = rest.split_once("${")
        && let Some((name, after)) = tail.split_once('}')
    {
        expanded.extend([before, value(name)]);
        rest = after;
    }
    vec![expanded + rest]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_line_is_built_from_drop_ins_and_environment_files() {
        let root = Root::holding(&[
            ("/lib/systemd/system/kubelet.service", "[Service]\nExecStart=/usr/bin/kubelet --old"),
            (
                "/etc/systemd/system/kubelet.service.d/10.conf",
                "[Service]\r\nEnvironment=\"A=--config /a\" B=--lost\r\nEnvironmentFile=-/env\r\n\
                 EnvironmentFile=-/absent\r\nExecStart=\r\nExecStart=-/bin/kubelet $A \\\r\n $B --c=${C}",
            ),
            ("/env", "# --v=9\nB=\"--v=1\n --cgroup-driver=systemd\"\nC=x\\\ny\nexport A=no\n"),
        ]);
        let launch = Launch::of_service(&root, "kubelet.service").unwrap();
        let expected = "/bin/kubelet --config /a --v=1 --cgroup-driver=systemd --c=xy";
        assert_eq!(launch.arguments.join(" "), expected);
        assert_eq!(launch.flag(&["config"]), Some("/a"));
        assert_eq!(launch.origin_of(&root, "cgroup-driver"), Some(Origin::line("/env", 3)));
    }
}
