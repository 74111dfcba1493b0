//! Whether the kubelet will accept its files and flags, and whether all of them take effect.

use crate::kubelet::flags::{LISTED, OddWord, Oddity};
use crate::kubelet::{DRIVER_KEY, Kubelet, Overridden, Settings};
use crate::{Node, Version};
use cgward_policy::finding::{Finding, Status};

use super::findings::*;
use super::{kubelet_gates, manual_steps};

pub fn check(node: &Node) -> CheckResult {
    let kubelet = require_installed_kubelet(node)?;
    let mut findings = Vec::new();
    if let Some(next) = &node.kubelet_next_start {
        findings.extend(next.odd_words.iter().filter_map(|word| refused_word(kubelet, word)));
        findings.extend(of_problems(&next.unread));
    }
    let settings = match &kubelet.settings {
        Ok(settings) => settings,
        Err(problem) => return Ok(of_problems([problem]).chain(findings).collect()),
    };
    findings.extend(of_problems(&settings.fields.ignored_lines));
    findings.extend(kubelet_gates::refused(kubelet, settings));
    // A flag is how an operator is meant to override what a distribution generates.
    let overridden = settings
        .fields
        .overridden
        .iter()
        .filter(|it| node.layout.generator_of(&it.origin.path).is_none());
    findings.extend(overridden.map(|each| overridden_by_flag(node, settings, each)));
    let read = match settings.files.len() {
        0 => "no file; flags alone".to_owned(),
        files => format!("{}, with the right types", count(files, "file")),
    };
    or_pass(
        findings,
        format!("{read}; of values and gates, only those about resources are checked"),
    )
}

fn refused_word(kubelet: &Kubelet, OddWord { word, oddity, origin }: &OddWord) -> Option<Finding> {
    let is_running_with_it =
        kubelet.is_running() && kubelet.launch.arguments.iter().any(|it| it.starts_with(word));
    let is_listed = kubelet.version.is_some_and(|it| (it.0, it.1) == (LISTED.0, LISTED.1));
    let (status, trouble, remedy) = match (oddity, kubelet.version) {
        _ if is_running_with_it => return None,
        (Oddity::Removed(minor), Some(version)) if version < Version(1, *minor, 0) => return None,
        (Oddity::Removed(minor), version) => {
            let status = if version.is_some() { Status::Fail } else { Status::Warn };
            (status, format!("a kubelet from 1.{minor} exits on"), "remove the flag")
        }
        (Oddity::Mistake(remedy), _) => {
            (Status::Fail, "the kubelet exits on".to_owned(), remedy.as_str())
        }
        (Oddity::Unlisted, _) => {
            let status = if is_listed { Status::Fail } else { Status::Warn };
            (
                status,
                format!("kubelet {LISTED} exits on"),
                "remove it, unless `kubelet --help` lists it",
            )
        }
    };
    let place = origin.as_ref().map(|origin| format!("{origin}: ")).unwrap_or_default();
    let message = format!("{place}{trouble} {word}, which is not one of its flags");
    Some(finding(status, message).at(origin).with_remedy(remedy))
}

fn overridden_by_flag(
    node: &Node,
    settings: &Settings,
    Overridden { key, written, origin }: &Overridden,
) -> Finding {
    let flag = settings.fields.source(key);
    let message = format!("{origin}: {key} is {written}, but the flag {flag} overrides that");
    let remedy = match *key {
        DRIVER_KEY => manual_steps::flag_to_remove(node)
            .unwrap_or_else(|| format!("remove {key} from {origin}")),
        _ => format!("remove the flag {flag}; or remove the key, if the flag is what you want"),
    };
    finding(Status::Warn, message).at([origin]).at(flag.origin()).with_remedy(remedy)
}

/// Collects what a check finds in the kubelet's settings. Each finding begins with a key, its value
/// and its source.
pub struct SettingFindings<'a> {
    settings: &'a Settings,
    pub all: Vec<Finding>,
}

impl<'a> SettingFindings<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self { settings, all: Vec::new() }
    }

    pub fn add(&mut self, status: Status, key: &str, trouble: &str, remedy: &str) {
        let source = self.settings.fields.source(key);
        let value = self
            .settings
            .fields
            .value(key)
            .map_or("not set".into(), |it| format!("{} ({source})", it.value));
        self.all.push(
            finding(status, format!("{key} is {value}: {trouble}"))
                .at(source.origin())
                .with_remedy(remedy),
        );
    }

    /// A setting with which the kubelet does not start.
    pub fn refuse(&mut self, key: &str, because: &str, remedy: &str) {
        self.add(Status::Fail, key, &format!("the kubelet exits, because {because}"), remedy);
    }
}
