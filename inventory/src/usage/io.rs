//! A cgroup's limits on devices, each with the counter that it limits.

use cgward_policy::CgroupVersion;
use cgward_policy::usage::IoLimit;

use super::Counters;

/// The key in `io.max` and the one in `io.stat`; then v1's file, its counters and their row.
const KINDS: [[&str; 5]; 4] = [
    ["rbps", "rbytes", "blkio.throttle.read_bps_device", BYTES_ON_V1, "Read"],
    ["wbps", "wbytes", "blkio.throttle.write_bps_device", BYTES_ON_V1, "Write"],
    ["riops", "rios", "blkio.throttle.read_iops_device", REQUESTS_ON_V1, "Read"],
    ["wiops", "wios", "blkio.throttle.write_iops_device", REQUESTS_ON_V1, "Write"],
];
const BYTES_ON_V1: &str = "blkio.throttle.io_service_bytes";
const REQUESTS_ON_V1: &str = "blkio.throttle.io_serviced";

pub fn limits(counters: &Counters<'_>) -> Vec<IoLimit> {
    let is_v1 = counters.cgroup.version() == CgroupVersion::V1;
    let of_v2 = counters.text("io.max");
    let mut found = Vec::new();
    for [key, counted, v1_file, v1_counters, v1_row] in KINDS {
        let (file, text) =
            if is_v1 { (v1_file, &counters.text(v1_file)) } else { ("io.max", &of_v2) };
        for (device, rest) in text.lines().filter_map(|line| line.split_once(' ')) {
            let Some(per_second) = (if is_v1 { rest.parse().ok() } else { number_of(key, rest) })
            else {
                continue;
            };
            let stat = counters.text(if is_v1 { v1_counters } else { "io.stat" });
            let mut rows =
                stat.lines().filter_map(|line| line.strip_prefix(device)?.strip_prefix(' '));
            let done = match is_v1 {
                true => rows.find_map(|row| row.strip_prefix(v1_row)?.trim().parse().ok()),
                false => rows.find_map(|row| number_of(counted, row)),
            };
            found.push(IoLimit {
                file,
                device: device.to_owned(),
                key,
                per_second,
                done: done.unwrap_or(0),
            });
        }
    }
    found
}

fn number_of(key: &str, pairs: &str) -> Option<u64> {
    pairs.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
}
