//! `verify`: the kernel has the files that were asked for, and they hold what was planned.

use oci_spec::runtime::LinuxResources;

use crate::CgroupVersion;
use crate::asked::Asked;
use crate::config::Rule;
use crate::cpu_list::CpuList;
use crate::limit::{self, Limit};
use crate::node::{Ancestry, Node};
use crate::path::Location;
use crate::table::RESOURCES;
use crate::table::{self, Kind};
use crate::value::{Format, Value};
use crate::verdict::{Fault, Judge, RuleRefusal, quoted};

/// Whether a `unified` key could be the name of a control file.
pub fn is_file_name(key: &str) -> bool {
    key.find('.').is_some_and(|dot| dot > 0) && !key.contains(['/', '\0'])
}

/// Refuses by name the `unified` keys on which the runtime would fail.
pub fn keys(
    resources: &LinuxResources,
    node: &Node,
    ancestry: &Ancestry,
    judge: &mut Judge,
) -> Result<(), RuleRefusal> {
    let wrong = |key: &str| match node.cgroup {
        CgroupVersion::V1 => Some("this node runs cgroup v1, which has no such keys"),
        CgroupVersion::V2 if !is_file_name(key) => Some("that is not the name of a cgroup file"),
        CgroupVersion::V2 => {
            ancestry.lacking.contains(key).then_some("this kernel has no such file")
        }
    };
    let keys = resources.unified().iter().flatten().map(|(key, _)| key);
    let Some((key, wrong)) = keys.filter_map(|key| Some((key, wrong(key)?))).min() else {
        return Ok(());
    };
    let asked = format!("the unified key {} is set", quoted(key));
    judge.fatal(Fault::new(Rule::Verify, asked, wrong, "remove the key, or use a node that has it"))
}

/// Refuses a CPU list that no kernel takes, and notes any other value that cannot be read: the
/// runtime gets it unchecked, which must not look like a passed check.
pub fn values(
    resources: &LinuxResources,
    node: &Node,
    judge: &mut Judge,
) -> Result<(), RuleRefusal> {
    let cpu = resources.cpu().iter();
    let lists = cpu.flat_map(|cpu| [("cpu.cpus", cpu.cpus()), ("cpu.mems", cpu.mems())]);
    let lists = lists.filter_map(|(name, text)| Some((name, text.as_deref()?, Format::CpuList)));
    let keys = resources.unified().iter().flatten().filter_map(|(key, text)| {
        let (file, _) = table::files(node.cgroup).find(|(file, _)| file.is_named(key))?;
        Some((key.as_str(), text.as_str(), file.format))
    });
    let mut unreadable: Vec<_> = lists
        .chain(keys)
        .filter(|(_, text, format)| format.parse(text).is_none())
        .map(|(name, text, format)| {
            let is_invalid = format == Format::CpuList && CpuList::is_invalid(text);
            (!is_invalid, format!("{} is {}", quoted(name), quoted(text)))
        })
        .collect();
    let sizes = resources.hugepage_limits().iter().flatten().map(|limit| limit.page_size());
    let sizes = sizes.filter(|size| limit::huge_page_bytes(size).is_none());
    unreadable.extend(sizes.map(|size| (true, format!("a huge page size is {}", quoted(size)))));
    match unreadable.into_iter().min() {
        Some((false, asked)) if !node.rootless => {
            let wrong = "that is not a list of numbers below 8192, so the kernel refuses it";
            judge.fatal(Fault::new(Rule::Verify, asked, wrong, "give a list such as 0-3,8"))
        }
        Some((_, asked)) => {
            let message = format!("{asked}, which cannot be read; the runtime gets it unchecked");
            judge.unknown(Rule::Verify, &message);
            Ok(())
        }
        None => Ok(()),
    }
}

const SUSPECT_RUNTIME: &str = "check the handler's BinaryName and the container's hooks";
const SUSPECT_CRIU: &str = "add the line `manage-cgroups=ignore` to /etc/criu/runc.conf, or CRIU \
    puts a process back into the cgroup that it was saved from";

/// The fault of a process that is not in or below its cgroup.
pub fn misplaced(expected: &Location, found: &str, is_restored: bool) -> Fault {
    let asked = format!("expected the container in the cgroup {}", expected.path);
    let remedy = if is_restored { SUSPECT_CRIU } else { SUSPECT_RUNTIME };
    Fault::new(Rule::Verify, asked, format!("found it in {found}"), remedy)
}

/// The fault of a file that holds another value, or is not there.
pub fn mismatch(limit: &Limit, found: Option<&Value>) -> Fault {
    let wrong = found.map_or("found no such file".to_owned(), |found| format!("found {found}"));
    Fault::new(
        Rule::Verify,
        format!("expected {} to be {}", limit.name, limit.value),
        wrong,
        SUSPECT_RUNTIME,
    )
}

/// Decides on a limit that is wrong and cannot be put right.
pub fn unmet(
    limit: &Limit,
    fault: Fault,
    node: &Node,
    judge: &mut Judge,
) -> Result<(), RuleRefusal> {
    if limit.kind == Kind::HardLimit && !node.rootless {
        return judge.fatal(fault);
    }
    judge.report(fault);
    Ok(())
}

/// Reports the fields that this cgroup version has no file for. Runtimes skip them without a word,
/// so that is no reason to refuse.
pub fn fields_without_a_file(resources: &LinuxResources, node: &Node, judge: &mut Judge) {
    let asked = Asked { resources, version: node.cgroup, bfq: false };
    let lacking = RESOURCES.iter().filter(|resource| resource.file(node.cgroup).is_none());
    let set = lacking.filter_map(|resource| resource.oci).filter(|it| (it.read)(&asked).is_some());
    let names: Vec<&str> = set.flat_map(|fields| fields.names).copied().collect();
    if !names.is_empty() {
        let wrong = format!("cgroup {} cannot apply that", node.cgroup);
        let asked = format!("the spec sets {}", names.join(" and "));
        judge.report(Fault::new(Rule::Verify, asked, wrong, "leave it out"));
    }
}
