//! The manual says what the code does.

use cgward_policy::config::Rule;
use cgward_policy::table::{File, Kind, RESOURCES, Reload};

const MANUAL: &str = include_str!("../../../docs/rules.md");

fn cells(file: Option<File>) -> String {
    let Some(file) = file else { return "– | –".to_owned() };
    let reload = match file.reload {
        Reload::Untouched => "untouched".to_owned(),
        Reload::Property { name, since, .. } => format!("`{name}` ({since})"),
        Reload::Reset { to, since, unless } => {
            format!("reset to {to} ({since}), unless `{unless}` says otherwise")
        }
    };
    format!("`{}` | {reload}", file.name)
}

#[test]
fn the_resource_table_is_the_codes() {
    let rows = RESOURCES.iter().map(|resource| {
        let field = resource.oci.map_or("`unified` only".to_owned(), |fields| {
            format!("`{}`", fields.names.join("`, `"))
        });
        let kind = match resource.kind {
            Kind::HardLimit => "hard limit",
            Kind::Weight => "weight",
            Kind::Optional => "optional",
        };
        format!("| {field} | {} | {} | {kind} |\n", cells(resource.v1), cells(resource.v2))
    });
    let table = format!("|---|---|---|---|---|---|\n{}\n", rows.collect::<String>());
    assert!(MANUAL.contains(&table), "docs/rules.md must have these rows:\n{table}");
}

#[test]
fn every_rule_has_a_section() {
    for rule in Rule::ALL {
        assert!(MANUAL.contains(&format!("\n## `{rule}`\n")), "{rule}");
    }
}
