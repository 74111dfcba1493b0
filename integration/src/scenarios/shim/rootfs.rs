//! The root filesystems that snapshotters ask a shim to mount.

use containerd_shim_protos::api::{CreateTaskRequest, Mount};

use super::{SLEEP, ensure_fails};
use crate::prelude::*;
use crate::task::{Bundle, Tasks, mount};

pub const SCENARIOS: &[Scenario] =
    &[Scenario::single("rootfs/kinds", kinds).on(&["v2"]).long_on(&["v1"])];

const ID_MAPS: [&str; 2] = ["uidmap=0:70000:1000", "gidmap=0:80000:1000"];

/// Stands in for a FUSE program, of which the guest has none.
const FUSE_HELPER: &str = "#!/bin/sh\necho \"$@\" >/tmp/fuse-call; exec mount --bind \"$1\" \"$2\"";

fn kinds(t: &Trial) -> Result<()> {
    let first = Bundle::new(t, "first", "true")?;
    let tasks = Tasks::launch(t, Shim::Cgward, &first)?;
    let check = |id: &str, script, expected: &str, rootfs: &dyn Fn(&Bundle) -> Vec<Mount>| {
        let bundle = Bundle::new(t, id, script)?;
        tasks
            .complete(&CreateTaskRequest { rootfs: rootfs(&bundle), ..bundle.request() })
            .context(id.to_owned())?;
        ensure_eq(id, bundle.output(t)?.as_str(), expected)?;
        ensure_eq("its mounts", t.try_sh("grep /var/lib/direct /proc/mounts")?.stdout.as_str(), "")
    };

    let parent = format!("/var/lib/{}", "snapshots-".repeat(6));
    t.sh(format!(
        "mkdir -p {parent} /var/lib/tree; cd {parent}; mkdir $(seq 100); for n in *; do : >$n/layer-$n; done
        cp -a /lab/busybox/. 100; cp -a /lab/busybox/. /var/lib/tree; cd /var/lib/tree; mkdir proc dev"
    ))?;
    let layers: Vec<_> = (1..=100).map(|number| format!("{parent}/{number}")).collect();
    check("deep", "ls /layer-* | wc -l", "100", &|bundle| vec![bundle.overlay(&layers.join(":"))])?;

    let owner = "stat -c %u:%g /bin/busybox";
    check("mapped-overlay", owner, "70000:80000", &|bundle| {
        let mut overlay = bundle.overlay(&layers.join(":"));
        overlay.options.extend(ID_MAPS.map(String::from));
        vec![overlay]
    })?;
    let tree = |options: &[&str]| mount("bind", "/var/lib/tree", &[&["rbind"], options].concat());
    check("mapped-bind", owner, "70000:80000", &|_| vec![tree(&ID_MAPS)])?;

    let writes = "touch /tmp/a && echo writable; touch /b 2>/dev/null || echo read-only";
    check("nested", writes, "writable\nread-only", &|_| {
        vec![
            tree(&["ro", "rprivate"]),
            Mount { target: "/tmp".into(), ..mount("tmpfs", "tmpfs", &[]) },
        ]
    })?;

    t.sh("modprobe loop; truncate -s 8M /var/lib/image; busybox mke2fs -F /var/lib/image 8192 >/dev/null
        mount -t ext4 -o loop /var/lib/image /mnt; cp -a /var/lib/tree/. /mnt; umount /mnt")?;
    check("loop", "grep -c '^/dev/loop' /proc/mounts", "1", &|_| {
        vec![mount("ext4", "/var/lib/image", &["loop"])]
    })?;
    wait_until("the first loop device is free", || Ok(t.sh("losetup --list")?.is_empty()))?;
    let direct = Bundle::new(t, "direct-io", SLEEP)?;
    let rootfs = vec![mount("ext4", "/var/lib/image", &["loop", "direct-io"])];
    tasks.run(&CreateTaskRequest { rootfs, ..direct.request() })?;
    ensure_eq("direct I/O", t.sh("losetup --list --noheadings --raw --output DIO")?.as_str(), "1")?;
    tasks.destroy(&direct.id)?;
    wait_until("the loop device is free", || Ok(t.sh("losetup --list")?.is_empty()))?;

    t.write_program("/usr/local/bin/mount.fuse3", FUSE_HELPER)?;
    check("fuse", "echo ran", "ran", &|_| vec![mount("fuse3.layers", "/var/lib/tree", &["a=1"])])?;
    let call = "/var/lib/tree /var/lib/direct/fuse/rootfs -o a=1 -t layers";
    ensure_eq("the helper's arguments", t.read("/tmp/fuse-call")?.as_str(), call)?;

    let second_fails = vec![tree(&[]), Mount { target: "tmp".into(), ..mount("nofs", "x", &[]) }];
    let failed = tasks.create(&CreateTaskRequest { rootfs: second_fails, ..first.request() });
    ensure_fails(failed, "mount the nofs rootfs on /var/lib/direct/first/rootfs/tmp")?;
    t.ensure_nothing_left_of("direct/first")
}
