//! Containers that ask for every resource that a node can have.

use crate::prelude::*;

pub const RUNTIMES: [Runtime; 3] = [Runtime::Runc, Runtime::Runc14, Runtime::Crun];

pub struct EveryResource<'t> {
    t: &'t Trial,
    /// The numbers of a disk, as `MAJOR:MINOR`.
    disk: String,
    /// The files that this kernel has, of those that some lack.
    optional: Vec<String>,
    has_reservation: bool,
}

/// Some v1 kernels take a write to the file and drop it.
pub fn keeps_a_soft_limit(t: &Trial) -> Result<bool> {
    let script =
        "cd /sys/fs/cgroup/memory; mkdir probe; echo 4096 >probe/memory.soft_limit_in_bytes
        cat probe/memory.soft_limit_in_bytes; rmdir probe";
    Ok(t.sh(script)? == "4096")
}

/// They came with Linux 5.14 and 5.15.
fn has_burst_and_idle(t: &Trial) -> bool {
    t.node.name != "v2-247"
}

impl<'t> EveryResource<'t> {
    /// CRI has no field for some resources, so this adds handlers whose base spec sets them.
    /// containerd 2.4 takes huge page limits out of that spec unless its hugetlb option is on.
    pub fn prepare(t: &'t Trial) -> Result<Self> {
        let disk = t.read("/sys/block/vdb/dev")?;
        let optional = t.sh(r#"modprobe bfq || true
            cd /sys/fs/cgroup
            if [ -e cgroup.controllers ]; then ls system.slice; else ls blkio/system.slice || true; fi"#)?;
        let optional = optional.lines().map(str::to_owned).collect();
        let has_reservation = t.node.cgroup_v2 || keeps_a_soft_limit(t)?;
        let this = Self { t, disk, optional, has_reservation };
        let (major, minor) = this.disk.split_once(':').context("a disk's numbers")?;
        let (major, minor): (u32, u32) = (major.parse()?, minor.parse()?);
        let throttle = |rate: i64| json!([{"major": major, "minor": minor, "rate": rate}]);
        let mut resources = json!({
            "pids": {"limit": 100},
            "hugepageLimits": [{"pageSize": "2MB", "limit": 4 * MIB}],
            "blockIO": {
                "throttleReadBpsDevice": throttle(10 * MIB), "throttleWriteBpsDevice": throttle(5 * MIB),
                "throttleReadIOPSDevice": throttle(300), "throttleWriteIOPSDevice": throttle(200),
            },
        });
        if has_burst_and_idle(t) {
            resources["cpu"]["burst"] = json!(2000);
        }
        if has_reservation {
            resources["memory"]["reservation"] = json!(16 * MIB);
        } else {
            t.note("left out: memory.reservation, whose file this kernel ignores");
        }
        if !t.node.cgroup_v2 {
            resources["memory"]["swappiness"] = json!(10);
            resources["network"] = json!({"classID": 7});
            if this.has("blkio.bfq.weight") {
                resources["blockIO"]["weight"] = json!(300);
            }
        }
        let script = r#"ctr oci spec | jq --argjson more "$1" '.linux.resources += $more | del(.linux.cgroupsPath)' >/etc/every.json
            sed -i '/^\[.*runtimes\..*-systemd-.*\]$/a base_runtime_spec = "/etc/every.json"' /etc/containerd/config.toml
            sed -i '/sandbox_image/a disable_hugetlb_controller = false' /etc/containerd/config.toml
            systemctl restart containerd"#;
        t.sh_with(script, &[&resources.to_string()])?;
        t.wait_for_containerd()?;
        Ok(this)
    }

    fn has(&self, file: &str) -> bool {
        self.optional.iter().any(|name| name == file)
    }

    fn unified(&self) -> Vec<(&'static str, &'static str)> {
        let keys = [
            ("memory.min", "4194304"),
            ("memory.high", "60817408"),
            ("memory.oom.group", "1"),
            ("memory.zswap.max", "8388608"),
            ("memory.zswap.writeback", "0"),
            ("io.weight", "default 300"),
            ("io.bfq.weight", "default 250"),
        ];
        keys.into_iter().filter(|(file, _)| self.t.node.cgroup_v2 && self.has(file)).collect()
    }

    /// Everything but `cpu.idle`, which excludes a weight.
    pub fn container<'p>(&self, pod: &'p Pod) -> ContainerBuilder<'p> {
        let unified: serde_json::Map<_, _> = self
            .unified()
            .into_iter()
            .map(|(file, value)| (file.to_owned(), json!(value.trim_start_matches("default "))))
            .collect();
        let resources =
            json!({"cpu_shares": 512, "cpuset_cpus": "0", "cpuset_mems": "0", "unified": unified});
        let disk = json!({"devices": [{"container_path": "/dev/vdb", "host_path": "/dev/vdb", "permissions": "r"}]});
        pod.container().cpu(61_728, 50_000).memory(64 * MIB).resources(resources).with(disk)
    }

    /// Only cgroup v2 has a key for it.
    pub fn idle_container<'p>(&self, pod: &'p Pod) -> Option<ContainerBuilder<'p>> {
        let resources = json!({"cpuset_cpus": "0", "unified": {"cpu.idle": "1"}});
        let has_key = self.t.node.cgroup_v2 && has_burst_and_idle(self.t);
        has_key.then(|| pod.container().resources(resources))
    }

    /// What the first container's files must hold, but for its CPU pair and weight.
    pub fn expected(&self) -> Vec<(&'static str, String)> {
        let on_disk = |text: &str| format!("{} {text}", self.disk);
        let mut plain = vec![("cpuset.cpus", "0"), ("cpuset.mems", "0"), ("pids.max", "100")];
        let per_disk = if self.t.node.cgroup_v2 {
            plain.extend([
                ("memory.max", "67108864"),
                ("memory.swap.max", "0"),
                ("memory.low", "16777216"),
            ]);
            plain.extend(has_burst_and_idle(self.t).then_some(("cpu.max.burst", "2000")));
            plain.push(("hugetlb.2MB.max", "4194304"));
            plain.extend(self.unified());
            vec![("io.max", "rbps=10485760 wbps=5242880 riops=300 wiops=200")]
        } else {
            plain.extend([
                ("memory.limit_in_bytes", "67108864"),
                ("memory.memsw.limit_in_bytes", "67108864"),
            ]);
            plain
                .extend(self.has_reservation.then_some(("memory.soft_limit_in_bytes", "16777216")));
            plain.push(("memory.swappiness", "10"));
            plain.extend([
                ("cpu.cfs_burst_us", "2000"),
                ("cpu.shares", "512"),
                ("net_cls.classid", "7"),
            ]);
            plain.push(("hugetlb.2MB.limit_in_bytes", "4194304"));
            plain.extend(self.has("blkio.bfq.weight").then_some(("blkio.bfq.weight", "300")));
            vec![
                ("blkio.throttle.read_bps_device", "10485760"),
                ("blkio.throttle.write_bps_device", "5242880"),
                ("blkio.throttle.read_iops_device", "300"),
                ("blkio.throttle.write_iops_device", "200"),
            ]
        };
        let per_disk = per_disk.into_iter().map(|(file, text)| (file, on_disk(text)));
        plain.into_iter().map(|(file, text)| (file, text.to_owned())).chain(per_disk).collect()
    }
}
