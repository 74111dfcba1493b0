//! Removes one change from a file that others have edited since.

use std::collections::BTreeSet;

use crate::{Entry, Text};
use serde_json::Value as Json;

use super::change::Change;
use super::toml;

/// Says, from its keys, whether a table that the change added is removed even if it was edited.
pub type Owns<'a> = &'a dyn Fn(&[&str]) -> bool;

/// The `edited` file without `change`. Returns `None` if the change and the edit cannot be separated.
pub fn revert(change: &Change, edited: &Entry, owns: Owns<'_>) -> Option<Entry> {
    let decode = |entry: &Entry| match entry {
        Entry::Absent => Some(Text::default()),
        Entry::File(bytes) => Text::decode_utf8(&change.path, bytes).ok(),
        Entry::Link(_) => None,
    };
    if *edited == Entry::Absent {
        return Some(Entry::Absent);
    }
    let (before, after) = (decode(&change.before)?.body, decode(&change.after)?.body);
    let current = decode(edited)?;
    let reverted = if let (Some(old), Some(new)) = (toml::meaning(&before), toml::meaning(&after)) {
        let mut reverter = Reverter { before: &before, text: current.body.clone(), owns };
        reverter.undo(&[], Some(&old), Some(&new))?;
        reverter.text
    } else {
        // The only change ever made to an existing file that is not TOML is to append lines.
        let added = after.strip_prefix(&before).filter(|_| change.before != Entry::Absent)?;
        let is_intact_or_gone = current.body.contains(added) || !current.body.contains(toml::MARK);
        is_intact_or_gone.then(|| current.body.replacen(added, "", 1))?
    };
    Some(Entry::File(current.encode_edited(&reverted)))
}

struct Reverter<'a> {
    before: &'a str,
    text: String,
    owns: Owns<'a>,
}

impl Reverter<'_> {
    fn undo(&mut self, keys: &[&str], old: Option<&Json>, new: Option<&Json>) -> Option<()> {
        // `version` is kept, because whatever was added since is written in that format.
        if old == new || keys == ["version"] {
            return Some(());
        }
        let current = toml::meaning(&self.text)?;
        let is_untouched = toml::at(&current, keys) == new;
        let tables = [old, new].map(|side| side.and_then(Json::as_object));
        let is_table = tables.iter().any(Option::is_some);
        // A table's header may predate the change, so only a table that we own is removed whole.
        if old.is_none() && ((self.owns)(keys) || (is_untouched && !is_table)) {
            self.text = toml::remove(&self.text, keys)?;
        } else if is_table {
            let names: BTreeSet<&String> = tables.iter().flatten().flat_map(|t| t.keys()).collect();
            for name in names {
                let [old, new] = tables.map(|table| table?.get(name));
                self.undo(&[keys, &[name]].concat(), old, new)?;
            }
        } else if is_untouched {
            self.text = toml::set(&self.text, keys, toml::spelling(self.before, keys)?)?;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reverted(before: &str, after: &str, current: &str) -> Option<String> {
        let [before, after, current] = [before, after, current].map(|t| Entry::File(t.into()));
        let change = Change { path: "/f".into(), before, after };
        let entry = revert(&change, &current, &|keys| keys == ["all", "ours"])?;
        let Entry::File(bytes) = entry else { return None };
        String::from_utf8(bytes).ok()
    }

    #[test]
    fn later_edits_stay_in_every_layout() {
        for original in [
            "",
            "[all]\nfirst = 'a' # why\n",
            "# note\r\n[all]\r\n  other = 1\r\n",
            "[all.theirs]\nx = [\n  1,\n]\n",
            "[ 'all' ]\n[all.theirs]\n",
            "all.theirs.x = 1\n",
        ] {
            let table = format!("{}.\n[all.ours]\nx = 1\n", toml::MARK);
            let added = toml::add_table(original, &["all", "ours"], &table).unwrap();
            let after = toml::set(&added, &["all", "first"], "\"b\"").unwrap();
            let later = "# theirs\n[later]\ny = 2\n";
            let (above, ours) = after.split_once("[all.ours]").unwrap();
            let edited = ours.replacen("x = 1", "x = 2", 1);
            assert_ne!(edited, ours);
            let current = format!("{above}[all.ours]{edited}{later}");
            let expected = format!("{original}{later}");
            assert_eq!(reverted(original, &after, &current).unwrap(), expected, "{after}");
            let [original, after, current, expected] =
                [original, &after, &current, &expected].map(|text| format!("\u{feff}{text}"));
            assert_eq!(reverted(&original, &after, &current), Some(expected));
        }
    }

    #[test]
    fn an_inline_table_is_edited_within() {
        let original = "all = { theirs = 1 } # why\n";
        let after = toml::add_table(original, &["all", "ours"], "[all.ours]\nx = 1\n").unwrap();
        assert_eq!(toml::meaning(&after).unwrap()["all"]["ours"]["x"], 1);
        let left = reverted(original, &after, &format!("{after}y = 2\n")).unwrap();
        assert_eq!(toml::meaning(&left), toml::meaning("all.theirs = 1\ny = 2"));
        assert!(left.contains("# why"));
    }

    #[test]
    fn a_value_that_was_changed_again_stays() {
        assert_eq!(reverted("a = 1", "a = 2", "a = 3").unwrap(), "a = 3");
    }

    #[test]
    fn lines_appended_to_a_template_go_whole_or_not_at_all() {
        let after = format!("{{{{ a }}}}\n{}\nx = 1\n", toml::MARK);
        assert_eq!(reverted("{{ a }}\n", &after, &format!("{after}z")).unwrap(), "{{ a }}\nz");
        assert_eq!(reverted("{{ a }}\n", &after, &after.replace('1', "2")), None);
    }
}
