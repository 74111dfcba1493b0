//! The options of the cgroup2 mount. The kernel keeps one set for the whole machine, and each mount
//! that is made in the machine's own cgroup namespace replaces it.

use std::collections::BTreeSet;

pub const NSDELEGATE: &str = "nsdelegate";
pub const RECURSIVE_PROTECTION: &str = "memory_recursiveprot";
pub const HUGE_PAGE_ACCOUNTING: &str = "memory_hugetlb_accounting";
pub const LOCAL_MEMORY_EVENTS: &str = "memory_localevents";

/// Each with the first systemd that mounts cgroup2 with it.
const OF_SYSTEMD: [(&str, u32); 3] =
    [(NSDELEGATE, 236), (RECURSIVE_PROTECTION, 247), (HUGE_PAGE_ACCOUNTING, 259)];

/// Only those of cgroup2 itself, and none such as `nosuid`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MountOptions {
    pub in_effect: BTreeSet<String>,
    /// All that this kernel has.
    pub offered: BTreeSet<String>,
}

impl MountOptions {
    /// From a mount's options, and the text of `/sys/kernel/cgroup/features`.
    pub fn new(options: &str, features: &str) -> Self {
        let offered: BTreeSet<String> = features.lines().map(str::to_owned).collect();
        let in_effect = options.split(',').filter(|it| offered.contains(*it)).map(str::to_owned);
        Self { in_effect: in_effect.collect(), offered }
    }

    pub fn has(&self, option: &str) -> bool {
        self.in_effect.contains(option)
    }

    /// Those of `wanted` that the kernel has, and that are not in effect.
    pub fn lacking<'a>(&self, wanted: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
        wanted.into_iter().filter(|it| self.offered.contains(*it) && !self.has(it)).collect()
    }

    pub fn of_systemd(version: u32) -> impl Iterator<Item = &'static str> {
        OF_SYSTEMD.into_iter().filter(move |(_, since)| version >= *since).map(|(name, _)| name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_is_lacking_only_if_systemd_sets_it_and_the_kernel_has_it() {
        let features = "nsdelegate\nfavordynmods\nmemory_recursiveprot\n";
        let options = MountOptions::new("rw,seclabel,nosuid,favordynmods", features);
        assert_eq!(options.in_effect, ["favordynmods".to_owned()].into());
        let lacking = |version| options.lacking(MountOptions::of_systemd(version));
        assert_eq!(lacking(246), [NSDELEGATE]);
        assert_eq!(lacking(259), [NSDELEGATE, RECURSIVE_PROTECTION]);
    }
}
