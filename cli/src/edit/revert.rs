//! Takes one change out of a file that others may have edited since.

use std::collections::BTreeSet;

use cgward_node::root::Entry;
use cgward_node::text::Text;
use serde_json::Value as Json;

use super::{Change, toml};

/// Says, from its keys, whether a table that the change added goes even if it has been edited.
pub type Owns<'a> = &'a dyn Fn(&[&str]) -> bool;

impl Change {
    /// What `current` would be without this change. `None` if the two cannot be told apart.
    pub fn revert(&self, current: &Entry, owns: Owns<'_>) -> Option<Entry> {
        if *current == self.after {
            return Some(self.before.clone());
        }
        if *current == self.before || *current == Entry::Absent {
            return Some(current.clone());
        }
        let file = self.text(current)?;
        let (before, after) = (self.text(&self.before)?.body, self.text(&self.after)?.body);
        let (before, after, current) = (before.as_str(), after.as_str(), file.body.as_str());
        let is_new = self.before == Entry::Absent;
        let (Some(old), Some(new)) = (toml::meaning(before), toml::meaning(after)) else {
            // To a file that is not TOML we only ever append.
            let added = after.strip_prefix(before).filter(|_| !is_new)?;
            let is_whole_or_gone = current.contains(added) || !current.contains(toml::MARK);
            return is_whole_or_gone
                .then(|| Entry::File(file.encode_edited(&current.replacen(added, "", 1))));
        };
        let mut reverter = Reverter { before, text: current.to_owned(), owns };
        reverter.undo(&[], Some(&old), Some(&new))?;
        Some(Entry::File(file.encode_edited(&reverter.text)))
    }

    fn text(&self, entry: &Entry) -> Option<Text> {
        match entry {
            Entry::Absent => Some(Text::default()),
            Entry::File(bytes) => Text::decode_utf8(&self.path, bytes).ok(),
            Entry::Link(_) => None,
        }
    }
}

struct Reverter<'a> {
    before: &'a str,
    text: String,
    owns: Owns<'a>,
}

impl Reverter<'_> {
    fn undo(&mut self, keys: &[&str], old: Option<&Json>, new: Option<&Json>) -> Option<()> {
        // What others have written since was written for this version of the format.
        if old == new || keys == ["version"] {
            return Some(());
        }
        let current = toml::meaning(&self.text)?;
        let is_untouched = toml::at(&current, keys) == new;
        let tables = [old, new].map(|side| side.and_then(Json::as_object));
        let is_table = tables.iter().any(Option::is_some);
        // A table's header may be older than its contents, so only a table of our own goes whole.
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
        let entry = change.revert(&current, &|keys| keys == ["all", "ours"])?;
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
