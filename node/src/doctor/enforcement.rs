//! Says what applies the rules on this node. The mode alone does not: it needs a shim or a plugin.

use crate::Node;
use cgward_policy::config::{Config, Mode, Rule};

use super::findings::first_few;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Plugin {
    /// Under a sysroot, or if its status cannot be read.
    Unknown,
    Absent,
    Auditing,
    Enforcing,
}

pub fn describe(node: &Node) -> String {
    let handlers = node.running().map(|setup| {
        let ours = setup.handlers.all.iter().filter(|handler| handler.runs_our_shim());
        ours.map(|handler| format!("{:?}", handler.name)).collect::<Vec<_>>()
    });
    let plugin = match node.live.as_ref().map(|live| &live.plugin) {
        None | Some(Err(_)) => Plugin::Unknown,
        Some(Ok(Some(plugin))) if plugin.is_running && plugin.status.problem.is_none() => {
            if plugin.status.enforces { Plugin::Enforcing } else { Plugin::Auditing }
        }
        Some(Ok(_)) => Plugin::Absent,
    };
    in_words(&node.config(), handlers.as_deref(), plugin)
}

fn in_words(config: &Config, handlers: Option<&[String]>, plugin: Plugin) -> String {
    let passive: Vec<Rule> =
        Rule::ALL.into_iter().filter(|&rule| !config.action(rule).enforces()).collect();
    let can_enforce = passive.len() < Rule::ALL.len();
    let verb = if can_enforce { "enforces" } else { "only audits" };
    let has_shim = handlers.is_some_and(|names| !names.is_empty());
    let shim = match handlers {
        None => "containerd's handlers are not known".to_owned(),
        Some([]) => "no handler uses the shim".to_owned(),
        Some(names) => format!("the shim {verb} under handler {}", first_few(names)),
    };
    let through_nri = match plugin {
        Plugin::Unknown => "whether the NRI plugin runs is not known".to_owned(),
        Plugin::Absent => "no NRI plugin is connected".to_owned(),
        Plugin::Auditing => "the NRI plugin only audits".to_owned(),
        Plugin::Enforcing => format!("the NRI plugin {verb}"),
    };
    let is_enforced = has_shim || plugin == Plugin::Enforcing;
    let summary = if config.mode == Mode::Audit {
        "the mode is audit, so no rule is enforced: ".to_owned()
    } else if !can_enforce {
        "every rule is set to audit or off: ".to_owned()
    } else if is_enforced && !passive.is_empty() {
        format!("except for {}, ", first_few(passive))
    } else if !is_enforced && handlers.is_some() && plugin != Plugin::Unknown {
        "no rule is enforced on any pod: ".to_owned()
    } else {
        String::new()
    };
    format!("{summary}{shim}, and {through_nri}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_repairs_or_refuses_is_said_to_enforce() {
        let ours = ["\"cgward\"".to_owned()];
        let (none, ours) = (Some(&[][..]), Some(&ours[..]));
        let all_passive: String =
            Rule::ALL.map(|rule| format!("rules.{rule} = 'audit'\n")).concat();
        for (file, handlers, plugin, expected) in [
            ("", none, Plugin::Absent, "no rule is enforced on any pod: no handler uses the shim"),
            ("", none, Plugin::Auditing, "no rule is enforced on any pod: "),
            ("", none, Plugin::Enforcing, "no handler uses the shim, and the NRI plugin enforces"),
            ("", none, Plugin::Unknown, "no handler uses the shim, and whether"),
            ("", None, Plugin::Absent, "containerd's handlers are not known"),
            ("", ours, Plugin::Auditing, "the shim enforces under handler \"cgward\", and"),
            ("rules.verify = 'off'", ours, Plugin::Absent, "except for verify, the shim enforces"),
            ("mode = 'audit'", ours, Plugin::Enforcing, "the mode is audit, so no rule"),
            (&all_passive, ours, Plugin::Enforcing, "every rule is set to audit or off"),
        ] {
            let said = in_words(&Config::parse(file.as_bytes()).unwrap(), handlers, plugin);
            assert!(said.starts_with(expected), "{said}");
            assert_eq!(said.contains("enforces"), expected.contains("enforces"), "{said}");
        }
    }
}
