//! What the kernel has, and how it is booted. Under a sysroot, each fact is known only if a file
//! that shows it was copied.

use std::path::{Path, PathBuf};

use cgward_host::cgroup::counter;
use cgward_policy::CgroupVersion;
use cgward_policy::cpu_list::CpuList;

use crate::cgroups::MOUNT;
use crate::launch::parse_environment;
use crate::root::Root;
use crate::source::Origin;

/// The kernel's arguments that are read, and the options of its build. `cgward report` keeps these.
pub const ARGUMENTS: [&str; 7] = [
    "cgroup_disable",
    "cgroup_enable",
    "cgroup_no_v1",
    "hugepages",
    "rt_group_sched",
    "swapaccount",
    "systemd.unified_cgroup_hierarchy",
];
pub const BUILD_OPTIONS: [&str; 4] = [
    "CONFIG_CFS_BANDWIDTH",
    "CONFIG_CGROUP_HUGETLB",
    "CONFIG_RT_GROUP_SCHED",
    "CONFIG_RT_GROUP_SCHED_DEFAULT_DISABLED",
];
pub const PI: &str = "Raspberry Pi";
/// The files from which a Raspberry Pi's firmware takes the kernel's arguments.
const PI_ARGUMENTS: [&str; 2] = ["/boot/firmware/cmdline.txt", "/boot/cmdline.txt"];
const GRUB: &str = "/etc/default/grub";
/// Cgroups that most nodes have, in which a controller's files can be looked for.
const USUAL_CGROUPS: [&str; 4] = ["kubepods.slice", "kubepods", "system.slice", "init.scope"];

#[derive(Clone, Debug, Default)]
pub struct Kernel {
    pub arguments: Arguments,
    pub cgroup_version: Option<CgroupVersion>,
    /// On a Raspberry Pi, the file that holds its arguments.
    pub pi_arguments: Option<PathBuf>,
    /// Whether swap is on now, and the line that turns it on at boot.
    pub has_swap: Option<bool>,
    pub swap_at_boot: Option<Origin>,
    /// The options with which `/etc/fstab` mounts cgroup2, or mounts it again.
    pub cgroup2_in_fstab: Option<String>,
    /// What shows that huge pages are set aside.
    pub huge_pages: Option<Origin>,
    pub memory: Option<u64>,
    pub online_cpus: Option<CpuList>,
    pub cfs_bandwidth: Feature,
    pub swap_accounting: Feature,
    pub hugetlb: Feature,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Feature {
    Present,
    /// This holds the file that shows it.
    Absent(Origin),
    #[default]
    Unknown,
}

/// The kernel's command line: the running one, or else the one in the boot loader's files.
#[derive(Clone, Debug, Default)]
pub struct Arguments {
    words: Vec<String>,
    pub origin: Option<Origin>,
}

impl Arguments {
    pub fn read(root: &Root) -> Self {
        let first_line =
            |path: &'static str| Some((path, root.hint(path)?.lines().next()?.to_owned()));
        let grub = || Some((GRUB, grub_arguments(&root.hint(GRUB)?)));
        let mut files = ["/proc/cmdline"].into_iter().chain(PI_ARGUMENTS);
        let Some((path, line)) = files.find_map(first_line).or_else(grub) else {
            return Self::default();
        };
        Self {
            words: line.split_whitespace().map(str::to_owned).collect(),
            origin: Some(Origin::file(path)),
        }
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.words.iter().rev().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    fn naming(&self, controller: &str, name: &str) -> Option<usize> {
        self.words.iter().rposition(|word| {
            let list =
                word.split_once('=').filter(|(key, _)| *key == name).map_or("", |(_, list)| list);
            list.split(',').any(|item| item == controller || item == "all")
        })
    }

    pub fn enables(&self, controller: &str) -> bool {
        self.naming(controller, "cgroup_enable") > self.naming(controller, "cgroup_disable")
    }

    /// The argument of this name that turns a controller off, unless a later one turns it on again.
    pub fn disabling(&self, controller: &str, name: &str) -> Option<&String> {
        self.words.get(self.naming(controller, name).filter(|_| !self.enables(controller))?)
    }
}

pub fn grub_arguments(text: &str) -> String {
    let variables = parse_environment(text.as_bytes()).into_iter();
    let lists = variables.filter(|(name, _)| name.starts_with("GRUB_CMDLINE_LINUX"));
    lists.map(|(_, value)| value + " ").collect()
}

impl Kernel {
    pub fn read(root: &Root) -> Self {
        let arguments = Arguments::read(root);
        let cgroup_version = cgroup_version(root, &arguments);
        let meminfo = root.hint("/proc/meminfo").unwrap_or_default();
        let by_argument =
            |is_off: bool| arguments.origin.clone().filter(|_| is_off).map(Feature::Absent);
        let by_build = |option| {
            let (is_set, origin) = build_option(root, option)?;
            Some(if is_set { Feature::Present } else { Feature::Absent(origin) })
        };
        let is_pi = root.hint("/proc/device-tree/model").is_some_and(|it| it.contains(PI));
        let pi_arguments = PI_ARGUMENTS.into_iter().find(|path| root.exists(path));
        Self {
            pi_arguments: pi_arguments.or(is_pi.then_some(PI_ARGUMENTS[0])).map(Into::into),
            has_swap: root.hint("/proc/swaps").map(|table| table.trim().lines().count() > 1),
            swap_at_boot: swap_at_boot(root),
            cgroup2_in_fstab: cgroup2_in_fstab(root),
            huge_pages: huge_pages(root, &meminfo, &arguments),
            memory: counter(&meminfo, "MemTotal:").and_then(|kib| kib.checked_mul(1024)),
            online_cpus: root
                .hint("/sys/devices/system/cpu/online")
                .and_then(|it| CpuList::parse(it.trim())),
            cfs_bandwidth: by_file(
                root,
                ["cpu.weight", "cpu.max"],
                ["cpu.shares", "cpu.cfs_quota_us"],
            )
            .or_else(|| by_build("CONFIG_CFS_BANDWIDTH"))
            .unwrap_or_default(),
            swap_accounting: by_file(
                root,
                ["memory.max", "memory.swap.max"],
                ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"],
            )
            .or_else(|| by_argument(arguments.value("swapaccount") == Some("0")))
            .unwrap_or_default(),
            hugetlb: by_argument(arguments.disabling("hugetlb", "cgroup_disable").is_some())
                .or_else(|| Some(offers(root, "hugetlb")).filter(|it| *it != Feature::Unknown))
                .or_else(|| by_build("CONFIG_CGROUP_HUGETLB"))
                .unwrap_or_default(),
            cgroup_version,
            arguments,
        }
    }
}

fn cgroup_version(root: &Root, arguments: &Arguments) -> Option<CgroupVersion> {
    let has = |name| root.exists(Path::new(MOUNT).join(name));
    match arguments.value("systemd.unified_cgroup_hierarchy") {
        _ if has("cgroup.controllers") => Some(CgroupVersion::V2),
        _ if ["memory", "cpu", "systemd"].into_iter().any(has) => Some(CgroupVersion::V1),
        Some("0" | "false" | "no" | "off") => Some(CgroupVersion::V1),
        Some(_) => Some(CgroupVersion::V2),
        None => None,
    }
}

/// Whether the kernel has a controller, and has it turned on.
pub fn offers(root: &Root, controller: &str) -> Feature {
    let listed = format!("{MOUNT}/cgroup.controllers");
    let (path, is_offered) = match (root.hint(&listed), root.hint("/proc/cgroups")) {
        (Some(list), _) => {
            (listed.as_str(), list.split_whitespace().any(|name| name == controller))
        }
        (None, Some(table)) => {
            let row = table.lines().find(|row| row.split_whitespace().next() == Some(controller));
            // Newer kernels leave out of this table a controller that they have only for cgroup v2.
            let Some(row) = row else { return Feature::Unknown };
            ("/proc/cgroups", row.trim_end().ends_with('1'))
        }
        (None, None) => return Feature::Unknown,
    };
    if is_offered { Feature::Present } else { Feature::Absent(Origin::file(path)) }
}

/// Looks for a feature's file in a cgroup that has its controller's most basic one.
fn by_file(root: &Root, v2: [&str; 2], v1: [&str; 2]) -> Option<Feature> {
    let hierarchy = v1[0].split('.').next().unwrap_or_default();
    let places = USUAL_CGROUPS.map(|cgroup| (cgroup, v2)).into_iter().chain([(hierarchy, v1)]);
    let mut places =
        places.map(|(cgroup, files)| files.map(|file| format!("{MOUNT}/{cgroup}/{file}")));
    let [_, wanted] = places.find(|[basic, _]| root.exists(basic))?;
    Some(if root.exists(&wanted) {
        Feature::Present
    } else {
        Feature::Absent(Origin::file(wanted))
    })
}

/// Whether the kernel was built with an option, and the file that says so.
pub fn build_option(root: &Root, name: &str) -> Option<(bool, Origin)> {
    let path = match root.hint("/proc/sys/kernel/osrelease") {
        Some(release) => PathBuf::from(format!("/boot/config-{}", release.trim())),
        None => <[PathBuf; 1]>::try_from(root.glob(Path::new("/boot/config-*")).ok()?)
            .ok()?
            .into_iter()
            .next()?,
    };
    let wanted = format!("{name}=y");
    Some((root.hint(&path)?.lines().any(|line| line == wanted), Origin::file(path)))
}

/// Whether a line of `/etc/fstab` turns swap on at boot.
pub fn turns_swap_on(line: &str) -> bool {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [device, _, "swap", options, ..] => !device.starts_with('#') && !options.contains("noauto"),
        _ => false,
    }
}

fn cgroup2_in_fstab(root: &Root) -> Option<String> {
    root.hint("/etc/fstab")?.lines().find_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [source, _, "cgroup2", options, ..] if !source.starts_with('#') => {
                Some(options.to_owned())
            }
            _ => None,
        }
    })
}

fn swap_at_boot(root: &Root) -> Option<Origin> {
    let is_masked = root
        .resolve(Path::new("/etc/systemd/system/swap.target"))
        .is_ok_and(|it| it.starts_with("/dev"));
    let index = root.hint("/etc/fstab").filter(|_| !is_masked)?.lines().position(turns_swap_on)?;
    Some(Origin::line("/etc/fstab", index + 1))
}

fn huge_pages(root: &Root, meminfo: &str, arguments: &Arguments) -> Option<Origin> {
    if let Some(amount) = counter(meminfo, "Hugetlb:").or(counter(meminfo, "HugePages_Total:")) {
        return (amount > 0).then(|| Origin::file("/proc/meminfo"));
    }
    let files = root.glob(Path::new("/etc/sysctl.d/*.conf")).unwrap_or_default();
    let mut files = files.into_iter().chain(["/etc/sysctl.conf".into()]);
    let by_sysctl = files.find_map(|path| {
        Some(Origin::line(&path, 1 + root.hint(&path)?.lines().position(sets_aside_huge_pages)?))
    });
    by_sysctl.or_else(|| {
        arguments.origin.clone().filter(|_| arguments.value("hugepages").is_some_and(is_positive))
    })
}

/// Whether a line of sysctl's files sets huge pages aside.
pub fn sets_aside_huge_pages(line: &str) -> bool {
    line.split_once('=').is_some_and(|(key, value)| {
        key.trim().replace('/', ".") == "vm.nr_hugepages" && is_positive(value)
    })
}

fn is_positive(number: &str) -> bool {
    number.trim().parse::<u64>().is_ok_and(|number| number > 0)
}
