//! The questions that an operator asks after an incident. Each answer must name the cgroup and the
//! value that are responsible, under the stock shim as under ours.

pub mod answer;
pub mod deaths;
pub mod deployments;
pub mod history;
pub mod levels;
pub mod slowness;
pub mod why;
pub mod workload;

pub const HOG: &str = "dd if=/dev/zero of=/dev/null bs=40M count=1";
const SPIN: &str = "while :; do :; done";

/// The files and unit properties whose names differ between the cgroup versions.
struct Names {
    memory: &'static str,
    memory_property: &'static str,
    cpu: &'static str,
    huge_pages: &'static str,
    unlimited: &'static str,
}

fn names(t: &crate::trial::Trial) -> Names {
    match t.node.cgroup_v2 {
        true => Names {
            memory: "memory.max",
            memory_property: "MemoryMax",
            cpu: "cpu.max",
            huge_pages: "hugetlb.2MB.max",
            unlimited: "max",
        },
        false => Names {
            memory: "memory.limit_in_bytes",
            memory_property: "MemoryLimit",
            cpu: "cpu.cfs_quota_us",
            huge_pages: "hugetlb.2MB.limit_in_bytes",
            unlimited: "-1",
        },
    }
}
