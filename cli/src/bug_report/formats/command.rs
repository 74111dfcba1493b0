//! Command lines, and the variables that they are built from.

use std::collections::{BTreeMap, HashMap, VecDeque};

use cgward_node::kubelet::flags::{is_misspelt, is_switch};
use cgward_node::kubelet::key_of_flag;
use cgward_node::launch::{names_program, words};
use cgward_node::spelling::is_lookalike;

use super::lines::Lines;
use crate::bug_report::stand_ins::{HIDDEN, StandIns};

/// The flags with a path for their value, beyond those that set a key of the kubelet's file.
const PATH_FLAGS: [&str; 11] = [
    "a",
    "address",
    "c",
    "config",
    "config-dir",
    "cri-socket",
    "d",
    "data-dir",
    "kubelet-root-dir",
    "root-dir",
    "state",
];
/// The variables that a program reads by itself.
const PATH_VARIABLES: [&str; 4] =
    ["K3S_CONFIG_FILE", "K3S_DATA_DIR", "RKE2_CONFIG_FILE", "RKE2_DATA_DIR"];
const SUBCOMMANDS: [&str; 4] = ["agent", "controller", "server", "worker"];
/// How deep a command line may be within the values of others.
const MOST_NESTED: usize = 4;

/// How much of a value is shown. A variable with several uses gets the last of them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Hidden,
    Flags,
    /// One flag for the kubelet, with or without its dashes.
    Flag,
    Setting,
    Name,
}

impl Kind {
    pub fn of_kubelet_key(key: &str) -> Self {
        let endings = ["Cgroup", "Cgroups", "Driver", "Endpoint", "Policy", "Root"];
        if endings.iter().any(|it| key.ends_with(it)) { Self::Name } else { Self::Setting }
    }

    pub fn of_flag(name: &str) -> Self {
        let name = name.replace('_', "-");
        match (name.as_str(), key_of_flag(&name)) {
            (_, Some((key, flag))) if flag == name && !flag.is_empty() => Self::of_kubelet_key(key),
            ("feature-gates" | "docker", _) => Self::Setting,
            ("kubelet-arg", _) => Self::Flag,
            ("kubelet-extra-args", _) => Self::Flags,
            (name, _) if PATH_FLAGS.contains(&name) => Self::Name,
            _ => Self::Hidden,
        }
    }
}

pub struct Commands<'a> {
    pub stand_ins: &'a mut StandIns,
    /// How each variable is used, in what has been written so far.
    pub variables: BTreeMap<String, Kind>,
    depth: usize,
}

impl<'a> Commands<'a> {
    pub fn new(stand_ins: &'a mut StandIns) -> Self {
        let variables = PATH_VARIABLES.map(|name| (name.to_owned(), Kind::Name)).into();
        Self { stand_ins, variables, depth: 0 }
    }

    /// A program and its arguments.
    pub fn command(&mut self, command: &[String]) -> String {
        let start = command.iter().position(|word| !word.contains('=')).unwrap_or(command.len());
        let (variables, command) = command.split_at(start);
        let mut written = vec![self.arguments(variables, &mut None)];
        let Some((program, mut rest)) = command.split_first() else { return written.concat() };
        let kind = if is_variable(program) { Kind::Flags } else { Kind::Name };
        written.push(self.with_variables(program, kind));
        match rest {
            // A shell's `-c` is followed by a script, and not by the path that containerd's takes.
            _ if ["sh", "bash", "dash", "ash"].iter().any(|it| names_program(program, it)) => {
                rest = &[]
            }
            [first, others @ ..] if SUBCOMMANDS.contains(&first.as_str()) => {
                written.push(first.clone());
                rest = others;
            }
            _ => {}
        }
        written.push(self.arguments(rest, &mut None));
        written.retain(|part| !part.is_empty());
        written.join(" ")
    }

    /// A file that holds nothing but flags.
    pub fn flags(&mut self, text: &str) -> String {
        let (mut lines, mut expected) = (Lines::default(), None);
        for (index, line) in text.lines().enumerate().filter(|(_, it)| !it.trim().starts_with('#'))
        {
            lines.put(index + 1, &self.arguments(&words(line), &mut expected));
        }
        lines.text()
    }

    /// `expected` is the kind of the next word, if that is the value of a flag on the allow-list.
    pub fn arguments(&mut self, arguments: &[String], expected: &mut Option<Kind>) -> String {
        let argument = |word: &String| {
            let written = match expected.take().filter(|_| !word.starts_with("--")) {
                Some(kind) => self.value(word, kind),
                None if is_variable(word) => self.with_variables(word, Kind::Flags),
                None if word.starts_with(is_dash) => self.flag(word, expected),
                None if is_daemon(word) => self.with_variables(word, Kind::Name),
                None => self.other_word(word),
            };
            quoted_if_needed(written)
        };
        arguments.iter().map(argument).collect::<Vec<_>>().join(" ")
    }

    fn flag(&mut self, word: &str, expected: &mut Option<Kind>) -> String {
        let (flag, value) = word.split_once('=').map_or((word, None), |(f, v)| (f, Some(v)));
        let (dashes, name) = flag.split_at(flag.len() - flag.trim_start_matches(is_dash).len());
        // The kubelet takes `-v2` for `-v=2`.
        let is_joined = |level: &str| level.starts_with(|c: char| !c.is_alphabetic());
        if flag.strip_prefix("-v").is_some_and(is_joined) {
            return format!("-v_{HIDDEN}");
        }
        let written = self.stand_ins.spelling(dashes) + &self.flag_name(name);
        match (value, Kind::of_flag(name)) {
            (Some(value), kind) => format!("{written}={}", self.value(value, kind)),
            (None, kind) => {
                let takes_value = kind != Kind::Hidden && !is_switch(name) && name != "docker";
                *expected = takes_value.then_some(kind);
                written
            }
        }
    }

    fn flag_name(&mut self, name: &str) -> String {
        if is_misspelt(name) { self.stand_ins.spelling(name) } else { self.stand_ins.name(name) }
    }

    /// A word that is neither a flag, nor the value of one on the allow-list.
    fn other_word(&mut self, word: &str) -> String {
        match word.split_once('=') {
            Some((name, value)) => {
                format!("{}={}", self.stand_ins.hide(name), self.value(value, Kind::Hidden))
            }
            None if word.contains(['$', '`']) => self.with_variables(word, Kind::Hidden),
            None if word.is_empty() => String::new(),
            None => self.stand_ins.hide(word),
        }
    }

    pub fn value(&mut self, value: &str, kind: Kind) -> String {
        match kind {
            _ if is_variable(value) => self.with_variables(value, kind),
            Kind::Flags => self.nested(|commands| commands.arguments(&words(value), &mut None)),
            Kind::Flag => self.nested(|commands| commands.flag(value, &mut None)),
            _ => self.with_variables(value, kind),
        }
    }

    fn nested(&mut self, write: impl FnOnce(&mut Self) -> String) -> String {
        self.depth += 1;
        let written = if self.depth > MOST_NESTED { HIDDEN.to_owned() } else { write(self) };
        self.depth -= 1;
        written
    }

    /// A variable's name and value. `None` if it has no flags, and nothing that is written uses it.
    pub fn variable(&mut self, name: &str, value: &str) -> Option<(String, String)> {
        let parts = words(value);
        let has_flags = value.contains("--") || value.trim_start().starts_with('-');
        let kind = self.variables.get(name).copied().max(has_flags.then_some(Kind::Flags))?;
        let value = match kind {
            Kind::Hidden => self.value(value, kind),
            _ => self.arguments(&parts, &mut Some(kind).filter(|_| kind != Kind::Flags)),
        };
        Some((self.variable_name(name), value))
    }

    fn variable_name(&mut self, name: &str) -> String {
        let is_usual =
            name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
        let parts: Vec<_> = name.split('_').map(|part| self.stand_ins.word(part)).collect();
        if is_usual { parts.join("_").to_uppercase() } else { parts.join("_") }
    }

    /// A text in which each variable and specifier keeps its place. The variables are used as `kind`.
    fn with_variables(&mut self, text: &str, kind: Kind) -> String {
        let mut parts = text.split(['$', '`']);
        let mut written = self.literal(parts.next().unwrap_or_default(), kind);
        for part in parts {
            let braced = part.strip_prefix('{').and_then(|it| it.split_once('}'));
            let end = part.find(|c| !is_in_variable_name(c)).unwrap_or(part.len());
            let (inner, rest) = braced.unwrap_or(part.split_at(end));
            let (name, default) = inner.split_once(":-").unwrap_or((inner, ""));
            let name = match name {
                "@" | "*" => name.to_owned(),
                _ if name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
                    && name.chars().all(is_in_variable_name) =>
                {
                    let used = self.variables.entry(name.to_owned()).or_insert(kind);
                    *used = kind.max(*used);
                    self.variable_name(name)
                }
                // Such as a command's output, which is known only at run time, as this is.
                _ => "?".to_owned(),
            };
            let rest = self.literal(rest, kind);
            written += &match braced {
                Some(_) if default.is_empty() => format!("${{{name}}}{rest}"),
                Some(_) => {
                    format!("${{{name}:-{}}}{rest}", self.nested(|it| it.value(default, kind)))
                }
                None if rest.starts_with(is_in_variable_name) => format!("${name}-{rest}"),
                None => format!("${name}{rest}"),
            };
        }
        written
    }

    fn literal(&mut self, text: &str, kind: Kind) -> String {
        match kind {
            _ if text.is_empty() => String::new(),
            Kind::Setting => self.stand_ins.setting(text),
            Kind::Name => {
                let mut parts = text.split('%');
                let first = self.stand_ins.name(parts.next().unwrap_or_default());
                parts.fold(first, |written, part| {
                    let is_specifier = part.starts_with(|c: char| c.is_ascii_alphabetic());
                    let (letter, rest) = part.split_at(usize::from(is_specifier));
                    format!("{written}%{letter}{}", self.stand_ins.name(rest))
                })
            }
            _ => HIDDEN.to_owned(),
        }
    }

    /// Continues a statement over lines, so that each flag is on the line that `source` has it on.
    pub fn spread(&mut self, statement: &str, source: &[&str]) -> String {
        let mut lines_of: HashMap<String, VecDeque<usize>> = HashMap::new();
        for (index, line) in source.iter().enumerate().filter(|_| source.len() > 1) {
            for (_, name) in long_flags(line).filter(|_| !line.trim_start().starts_with(['#', ';']))
            {
                lines_of.entry(self.flag_name(name)).or_default().push_back(index);
            }
        }
        let (mut written, mut done, mut line) = (String::new(), 0, 0);
        for (start, name) in long_flags(statement) {
            let wanted = lines_of.get_mut(name).and_then(VecDeque::pop_front).unwrap_or(line);
            written += &statement[done..start];
            written += &"\\\n".repeat(wanted.saturating_sub(line));
            (done, line) = (start, line.max(wanted));
        }
        written + &statement[done..]
    }
}

/// Where each word that begins with two dashes begins, and the name that follows them.
fn long_flags(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.match_indices("--").filter_map(|(start, _)| {
        let begins_word = start == 0 || text[..start].ends_with([' ', '\t', '"', '\'']);
        let mut names =
            text[start + 2..].split(|c: char| !c.is_alphanumeric() && !"-_".contains(c));
        begins_word.then(|| (start, names.next().unwrap_or_default()))
    })
}

pub fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""))
}

pub fn quoted_if_needed(word: String) -> String {
    if word.is_empty() || word.contains([' ', ';', '"', '\\']) { quoted(&word) } else { word }
}

pub fn is_daemon(word: &str) -> bool {
    ["containerd", "kubelet"].iter().any(|program| names_program(word, program))
}

/// Whether the word is one variable and nothing else, so that it may stand for several words.
fn is_variable(word: &str) -> bool {
    let Some(name) = word.strip_prefix('$') else { return false };
    name.chars().all(is_in_variable_name)
        || (name.starts_with('{') && name.find('}') == Some(name.len() - 1))
}

fn is_in_variable_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_@*".contains(character)
}

/// A dash, or what a word processor makes of one or puts before one.
fn is_dash(character: char) -> bool {
    character == '-' || is_lookalike(character)
}
