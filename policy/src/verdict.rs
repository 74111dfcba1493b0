//! Turns a fault into a repair, a refusal or a note, as the configuration says.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::{Config, Mode, Rule, RuleAction};
use crate::finding::{Finding, Status, one_line};

/// Something that a rule found wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub rule: Rule,
    pub asked: String,
    pub wrong: String,
    pub remedy: String,
    pub file: Option<String>,
}

impl Fault {
    pub fn new(
        rule: Rule,
        asked: impl Into<String>,
        wrong: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { rule, asked: asked.into(), wrong: wrong.into(), remedy: remedy.into(), file: None }
    }

    #[must_use]
    pub fn in_file(self, file: impl Into<String>) -> Self {
        Self { file: Some(file.into()), ..self }
    }
}

/// A fault that stops a create or an update. It displays as the line that the user gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleRefusal(pub Box<Fault>);

impl fmt::Display for RuleRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Fault { rule, asked, wrong, remedy, .. } = &*self.0;
        f.write_str(&one_line(&format!("cgward: {rule}: {asked}; {wrong}; {remedy}")))
    }
}

impl std::error::Error for RuleRefusal {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Repaired,
    Refused,
    WouldRepair,
    WouldRefuse,
    /// Wrong, left as it is, and no reason to stop the container.
    Reported,
    /// The check itself failed.
    Unknown,
}

impl Outcome {
    pub const ALL: [Self; 6] = [
        Self::Repaired,
        Self::Refused,
        Self::WouldRepair,
        Self::WouldRefuse,
        Self::Reported,
        Self::Unknown,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Repaired => "repaired",
            Self::Refused => "refused",
            Self::WouldRepair => "would-repair",
            Self::WouldRefuse => "would-refuse",
            Self::Reported => "reported",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The id of the note that the shim has restored a file which something had reset.
pub const WRITTEN_BACK: &str = "written-back";

/// What a rule did, under the rule's id, or what else the shim saw happen to a container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    #[serde(flatten)]
    pub finding: Finding,
    pub action: Outcome,
}

impl Note {
    fn new(id: &str, action: Outcome, message: &str) -> Self {
        let status = match action {
            Outcome::Refused => Status::Fail,
            Outcome::Unknown => Status::Unknown,
            _ => Status::Warn,
        };
        Self { finding: Finding::new(id, status, one_line(message)), action }
    }

    pub fn unknown(id: &str, message: &str) -> Self {
        Self::new(id, Outcome::Unknown, message)
    }

    /// Whether it only says that limits were prepared for a reload, as nearly every container's are.
    pub fn is_routine(&self) -> bool {
        self.finding.id == Rule::Durability.id()
            && matches!(self.action, Outcome::Repaired | Outcome::WouldRepair)
    }
}

/// Decides on each fault of one create or update, and keeps the notes.
#[derive(Debug)]
pub struct Judge {
    config: Config,
    pub notes: Vec<Note>,
}

impl Judge {
    pub fn new(config: Config) -> Self {
        Self { config, notes: Vec::new() }
    }

    /// A judge with notes of its own, which repairs where this one is set to refuse.
    #[must_use]
    pub fn lenient(&self) -> Self {
        let mut config = self.config.clone();
        config.rules.retain(|_, action| *action != RuleAction::Refuse);
        Self::new(config)
    }

    /// The judge of an NRI plugin, which cannot change a handler's driver, and audits unless told.
    #[must_use]
    pub fn for_plugin(mut self, enforces: bool) -> Self {
        if self.config.configured(Rule::Driver) == RuleAction::Repair {
            self.config.rules.insert(Rule::Driver, RuleAction::Refuse);
        }
        if !enforces {
            self.config.mode = Mode::Audit;
        }
        self
    }

    /// Corrects the notes where a refusal could not stop anything.
    pub fn refusal_had_no_effect(&mut self) {
        for note in self.notes.iter_mut().filter(|note| note.action == Outcome::Refused) {
            note.action = Outcome::Reported;
        }
    }

    /// The notes. If the request was refused, its repairs were never made, and are left out.
    pub fn into_notes(mut self) -> Vec<Note> {
        if self.notes.iter().any(|note| note.action == Outcome::Refused) {
            self.forget_repairs();
        }
        self.notes
    }

    /// Takes back the repairs noted so far, because the request that carried them failed.
    pub fn forget_repairs(&mut self) {
        self.notes.retain(|note| note.action != Outcome::Repaired);
    }

    /// Takes back one rule's repairs, which could not be completed or checked, and notes why.
    pub fn repairs_failed(&mut self, rule: Rule, message: &str) {
        self.forget_repairs_of(rule);
        self.unknown(rule, message);
    }

    pub fn forget_repairs_of(&mut self, rule: Rule) {
        self.notes.retain(|note| note.action != Outcome::Repaired || note.finding.id != rule.id());
    }

    /// Takes back a refusal that turned out to have no object.
    pub fn forget_refusal(&mut self) {
        self.notes.retain(|note| note.action != Outcome::Refused);
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn checks(&self, rule: Rule) -> bool {
        self.config.action(rule) != RuleAction::Off
    }

    pub fn enforces(&self, rule: Rule) -> bool {
        self.config.action(rule).enforces()
    }

    /// Whether the rule is set to repair what it can.
    pub fn repairs(&self, rule: Rule) -> bool {
        self.config.action(rule) == RuleAction::Repair
    }

    /// Whether the rule is set to refuse rather than repair, or would be outside audit mode.
    pub fn is_strict(&self, rule: Rule) -> bool {
        self.config.configured(rule) == RuleAction::Refuse
    }

    /// A fault whose intent is plain. Says whether to make the repair.
    pub fn repairable(&mut self, fault: Fault, repair: &str) -> Result<bool, RuleRefusal> {
        if self.is_strict(fault.rule) {
            self.fatal(fault).map(|()| false)
        } else {
            Ok(self.repair_always(fault, repair))
        }
    }

    /// A repair that alters nothing that was asked, and so is made under `refuse` too.
    pub fn repair_always(&mut self, fault: Fault, repair: &str) -> bool {
        let enforces = self.enforces(fault.rule);
        self.note(
            &fault,
            if enforces { Outcome::Repaired } else { Outcome::WouldRepair },
            Some(repair),
        );
        enforces
    }

    /// Notes a repair that the pod's first container got. This one gets it too, whatever the
    /// configuration says by now.
    pub fn inherited(&mut self, fault: Fault, repair: &str) {
        self.note(&fault, Outcome::Repaired, Some(repair));
    }

    /// A fault with no repair. Refuses, unless the rule only audits.
    pub fn fatal(&mut self, fault: Fault) -> Result<(), RuleRefusal> {
        let enforces = self.enforces(fault.rule);
        self.note(&fault, if enforces { Outcome::Refused } else { Outcome::WouldRefuse }, None);
        if enforces { Err(RuleRefusal(Box::new(fault))) } else { Ok(()) }
    }

    pub fn report(&mut self, fault: Fault) {
        self.note(&fault, Outcome::Reported, None);
    }

    /// A check that could not be made. It never stops anything.
    pub fn unknown(&mut self, rule: Rule, message: &str) {
        if self.checks(rule) {
            self.notes.push(Note::unknown(rule.id(), message));
        }
    }

    fn note(&mut self, fault: &Fault, outcome: Outcome, repair: Option<&str>) {
        if !self.checks(fault.rule) {
            return;
        }
        let Fault { rule, asked, wrong, remedy, file } = fault;
        let repair = repair.map(|repair| format!("; repair: {repair}")).unwrap_or_default();
        let mut note = Note::new(rule.id(), outcome, &format!("{asked}; {wrong}{repair}"));
        note.finding.remedy = (!remedy.is_empty()).then(|| one_line(remedy));
        note.finding.files.extend(file.clone());
        self.notes.push(note);
    }
}

/// A user's text in quotes, cut short enough that the line around it reaches them whole.
pub fn quoted(text: &str) -> String {
    const MOST: usize = 200;
    let shown: String = text.chars().take(MOST).collect();
    format!("\"{shown}{}\"", if shown.len() < text.len() { "..." } else { "" })
}
