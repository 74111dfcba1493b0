//! The grammar of `linux.cgroupsPath`, and where each form puts a container.

use crate::Driver;
use crate::verdict::quoted;

const MAX_UNIT_NAME: usize = 255;

/// systemd renames a directory that could be taken for a control file; runc does not follow.
const RESERVED_STEMS: [&str; 13] = [
    "cgroup",
    "cpu",
    "cpuacct",
    "cpuset",
    "io",
    "blkio",
    "memory",
    "devices",
    "pids",
    "bpf-firewall",
    "bpf-devices",
    "bpf-foreign",
    "bpf-socket-bind",
];

/// Where a container's cgroup is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// With a leading slash, unless the runtime resolves it below its own cgroup.
    pub path: String,
    /// The unit that owns the cgroup, under the systemd driver.
    pub unit: Option<String>,
}

/// The driver that a path was written for. The handler's breaks a tie; an empty path says nothing.
pub fn form_of(path: &str, handler: Driver) -> Option<Driver> {
    if path.is_empty() {
        return None;
    }
    let names_slice = path.split_once(':').is_some_and(|(slice, _)| {
        let three_fields = path.matches(':').count() == 2;
        slice.ends_with(".slice")
            || (three_fields && (slice.is_empty() || handler == Driver::Systemd))
    });
    Some(if names_slice && !path.starts_with('/') { Driver::Systemd } else { Driver::Cgroupfs })
}

/// Where a path of this form leads, or what is wrong with it.
pub fn locate(path: &str, form: Driver, rootless: bool) -> Result<Location, String> {
    match form {
        Driver::Systemd => locate_unit(path, rootless),
        Driver::Cgroupfs => locate_directory(path),
    }
}

/// Every place where a runtime may have put a container with this path and id, the intended one
/// first. A handler with the wrong driver takes a slice for a directory's name, and without a path
/// runtimes name the cgroup after the id.
pub fn possible_locations(path: &str, id: &str, rootless: bool) -> Vec<Location> {
    let paths = match path {
        "" => vec![id.to_owned(), format!(":runc:{id}"), format!(":crun:{id}")],
        _ => vec![path.to_owned()],
    };
    let readings = |path: &String| {
        [
            locate_unit(path, rootless).ok(),
            crun_only_location(path, rootless),
            locate_directory(path).ok(),
        ]
    };
    // The root cgroup is nobody's own.
    let locations = paths.iter().flat_map(readings).flatten();
    locations.filter(|location| !location.path.trim_matches('/').is_empty()).collect()
}

fn locate_directory(path: &str) -> Result<Location, String> {
    if path.contains(['\n', '\0']) {
        return Err("a cgroup's name cannot hold a line break or a NUL".to_owned());
    }
    let names: Vec<&str> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    if names.contains(&"..") {
        return Err("\"..\" leads out of the parent cgroup".to_owned());
    }
    let root = if path.starts_with('/') { "/" } else { "" };
    Ok(Location { path: format!("{root}{}", names.join("/")), unit: None })
}

fn locate_unit(path: &str, rootless: bool) -> Result<Location, String> {
    let [slice, prefix, name] = path.split(':').collect::<Vec<_>>()[..] else {
        return Err("the systemd driver needs exactly three fields, slice:prefix:name".to_owned());
    };
    let unit =
        if name.ends_with(".slice") { name.to_owned() } else { format!("{prefix}-{name}.scope") };
    unit_in(slice, unit, rootless)
}

/// Where crun puts a container, if runc would read its path in another way. crun also takes
/// `slice:name`, and makes a scope even of a name that ends in `.slice`.
pub fn crun_only_location(path: &str, rootless: bool) -> Option<Location> {
    let (slice, stem) = match path.split(':').collect::<Vec<_>>()[..] {
        [slice, name] => (slice, name.to_owned()),
        [slice, prefix, name] if name.ends_with(".slice") => (slice, format!("{prefix}-{name}")),
        _ => return None,
    };
    unit_in(slice, format!("{stem}.scope"), rootless).ok()
}

fn unit_in(slice: &str, unit: String, rootless: bool) -> Result<Location, String> {
    let slice = match slice {
        "" if rootless => "user.slice",
        "" => "system.slice",
        named => named,
    };
    let parent = slice_directory(slice)?;
    check_unit_name(&unit)?;
    Ok(Location { path: format!("{parent}/{unit}"), unit: Some(unit) })
}

/// `a-b.slice` lives at `/a.slice/a-b.slice`; the root slice gives the empty string.
pub fn slice_directory(slice: &str) -> Result<String, String> {
    if slice == "-.slice" {
        return Ok(String::new());
    }
    let stem = slice
        .strip_suffix(".slice")
        .ok_or_else(|| format!("the parent {} is not a slice", quoted(slice)))?;
    if stem.split('-').any(str::is_empty) {
        return Err(format!("the slice {} has an empty part between its dashes", quoted(slice)));
    }
    check_unit_name(slice)?;
    let ends = stem.match_indices('-').map(|(end, _)| end).chain([stem.len()]);
    ends.filter_map(|end| stem.get(..end))
        .map(|level| format!("{level}.slice"))
        .map(|level| check_unit_name(&level).map(|()| format!("/{level}")))
        .collect()
}

fn check_unit_name(name: &str) -> Result<(), String> {
    let allowed =
        |character: char| character.is_ascii_alphanumeric() || ":-_.\\@".contains(character);
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    if name.len() > MAX_UNIT_NAME {
        Err(format!(
            "the unit name would have {} bytes, and systemd allows {MAX_UNIT_NAME}",
            name.len()
        ))
    } else if let Some(character) = name.chars().find(|&character| !allowed(character)) {
        Err(format!("systemd does not allow {character:?} in the unit name {}", quoted(name)))
    } else if name.starts_with(['_', '.'])
        || name.starts_with("cgroup.")
        || RESERVED_STEMS.contains(&stem)
    {
        Err(format!(
            "systemd would rename the directory of {}, where the runtime would not find it",
            quoted(name)
        ))
    } else {
        Ok(())
    }
}

/// The slice whose cgroup is at this path.
pub fn slice_of(path: &str) -> &str {
    path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("-.slice")
}

impl Location {
    /// Whether the path is known from the root of the hierarchy.
    pub fn is_absolute(&self) -> bool {
        self.path.starts_with('/')
    }

    /// The paths of the cgroups above, from the root down.
    pub fn ancestors(&self) -> impl Iterator<Item = &str> {
        let path = if self.is_absolute() && self.path != "/" { self.path.as_str() } else { "" };
        path.match_indices('/').filter_map(move |(end, _)| path.get(..end.max(1)))
    }

    /// The start of `found` that is this cgroup, if `found` is in or below it. A unit may sit
    /// under a user's manager, and a relative path under anything.
    pub fn within<'a>(&self, found: &'a str) -> Option<&'a str> {
        let wanted = self.path.trim_start_matches('/');
        if wanted.is_empty() {
            return Some(found);
        }
        let may_have_prefix = self.unit.is_some() || !self.is_absolute();
        found.match_indices('/').filter(|&(start, _)| may_have_prefix || start == 0).find_map(
            |(start, _)| {
                let rest = found.get(start + 1..)?.strip_prefix(wanted)?;
                found
                    .get(..found.len() - rest.len())
                    .filter(|_| rest.is_empty() || rest.starts_with('/'))
            },
        )
    }
}
