//! When the kubelet evicts for want of memory, and how far the node is from that.

use cgward_host::cgroup::counter;

use crate::Sources;

#[derive(Clone, Debug, Default)]
pub struct Eviction {
    /// As it is configured, such as `100Mi` or `5%`. `None` if there is none, or it is not known.
    pub threshold: Option<String>,
    pub available: Option<u64>,
}

impl Eviction {
    pub fn observe(sources: &Sources) -> Self {
        let settings = sources.daemons.kubelet.as_ref().and_then(|it| it.settings.as_ref());
        let threshold = settings.and_then(|it| it.eviction_threshold()).map(str::to_owned);
        Self { available: threshold.as_ref().and_then(|_| available(sources)), threshold }
    }
}

/// As the kubelet counts it: active page cache is not available.
fn available(sources: &Sources) -> Option<u64> {
    let total = counter(&sources.kernel_file("/proc/meminfo")?, "MemTotal:")?.checked_mul(1024)?;
    let stat = sources.cgroup_file("/", "memory.stat")?;
    let [heap, files, inactive] =
        [["total_rss", "anon"], ["total_cache", "file"], ["total_inactive_file", "inactive_file"]]
            .map(|keys| keys.into_iter().find_map(|key| counter(&stat, key)));
    Some(total.saturating_sub((heap? + files?).saturating_sub(inactive?)))
}
