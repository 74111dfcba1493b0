//! Which of the record's events `cgward events` shows.

use std::time::SystemTime;

use cgward_policy::config::Rule;
use cgward_policy::event::Event;
use cgward_policy::oom::OOM_KILLED;
use cgward_policy::verdict::{Outcome, WRITTEN_BACK};
use clap::builder::PossibleValuesParser;

use cgward_policy::pods::{abbreviates, names};

use crate::options::moment;

#[derive(Debug, clap::Args)]
pub struct Filter {
    /// Only the events of this pod or container: POD, NAMESPACE/POD[/CONTAINER], or the start of an id
    #[arg(long, value_name = "NAME|ID")]
    container: Option<String>,
    /// Only the events of this pod, as NAME or NAMESPACE/NAME
    #[arg(long, value_name = "NAME")]
    pod: Option<String>,
    /// Only those of the last 10m, 2h or 1d, or since a time such as 2026-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<SystemTime>,
    /// Only those with one of these ids
    #[arg(long, value_name = "RULE", value_delimiter = ',',
          value_parser = PossibleValuesParser::new(Rule::ALL.map(Rule::id).into_iter().chain([OOM_KILLED, WRITTEN_BACK])))]
    rule: Vec<String>,
    /// Only those with one of these actions
    #[arg(long, value_name = "ACTION", value_delimiter = ',',
          value_parser = PossibleValuesParser::new(Outcome::ALL.map(Outcome::name)))]
    action: Vec<String>,
}

impl Filter {
    pub fn admits(&self, event: &Event) -> bool {
        let finding = &event.note.finding;
        let is_named =
            |name: &String| finding.subject.as_ref().is_some_and(|subject| names(name, subject));
        let is_among =
            |list: &[String], item: &str| list.is_empty() || list.iter().any(|it| it == item);
        self.container
            .as_ref()
            .is_none_or(|it| abbreviates(it, &event.container_id) || is_named(it))
            && self.pod.as_ref().is_none_or(is_named)
            && (self.since.is_none() || event.at() >= self.since)
            && is_among(&self.rule, &finding.id)
            && is_among(&self.action, event.note.action.name())
    }

    pub fn names_a_rule(&self) -> bool {
        !self.rule.is_empty()
    }
}
