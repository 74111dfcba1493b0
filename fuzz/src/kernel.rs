//! What the kernel shows: cgroup files, its log, and device filters. Also the other logs that `why` reads.

use cgward_host::kernel_log::{Parser, parse_past};
use cgward_policy::causes::logs::DaemonLog;
use cgward_policy::{CgroupVersion, device_filter, devices, table};
use cgward_shim::metrics::{Files, v1, v2};

pub fn fuzz(input: &[u8]) {
    let _ = device_filter::usable(&[input.to_vec()]);

    let text = String::from_utf8_lossy(input);
    let _ = devices::list(&devices::parse_list(&text));
    let _ = cgward_host::cgroup::counter(&text, "oom_kill");
    let mut log = Parser::default();
    text.lines().for_each(|record| drop(log.feed_record(record)));
    let _ =
        (parse_past(&text, Some(std::time::UNIX_EPOCH)), cgward_history::PodHistory::parse(input));
    text.lines().for_each(|line| DaemonLog::default().add_line(line, None));

    let files = Files { read: &|_| Some(text.to_string()), huge_page_sizes: &["2MB".into()] };
    let _ = (v1::read(&files, &|| text.to_string()), v2::read(&files));
    for (file, _) in table::files(CgroupVersion::V1).chain(table::files(CgroupVersion::V2)) {
        let _ = file.format.parse(&text).map(|value| value.to_string());
    }
}
