//! The sizes of huge page that this machine has.

use std::sync::OnceLock;

/// As the names of the hugetlb files spell them, such as `2MB`.
pub fn huge_page_sizes() -> &'static [String] {
    static SIZES: OnceLock<Vec<String>> = OnceLock::new();
    SIZES.get_or_init(|| {
        let entries = std::fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
        let mut sizes: Vec<_> =
            entries.filter_map(|entry| huge_page_size(entry.file_name().to_str()?)).collect();
        sizes.sort();
        sizes
    })
}

/// Turns `hugepages-2048kB` into `2MB`.
fn huge_page_size(directory: &str) -> Option<String> {
    let kib: u64 = directory.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
    Some(cgward_policy::quantity::huge_page_size(kib.checked_mul(1024)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_page_sizes_are_spelled_as_in_cgroup_files() {
        for (kib, size) in [(64, "64KB"), (2048, "2MB"), (1 << 20, "1GB")] {
            assert_eq!(huge_page_size(&format!("hugepages-{kib}kB")).as_deref(), Some(size));
        }
    }
}
