//! `cgward why` and `cgward tree`.

use super::answer::note_text;
use super::workload::{Site, Wish, Workload, brief, set_property};
use super::{HOG, SPIN, names};
use crate::prelude::*;
use crate::scenarios::cluster::provide_huge_pages;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::regression("why/oom", oom)
        .on(&["containerd-2"])
        .long_on(&["v2", "v1", "cluster", "v2-247", "forky"]),
    Scenario::regression("why/throttling", throttling).long_on(&["v1", "v2", "cluster"]),
    Scenario::regression("why/pids-and-stalls", pids_and_stalls).long_on(&["v2", "v1", "cluster"]),
    Scenario::regression("why/huge-pages", huge_pages).long_on(&["v2", "v1", "cluster"]),
    Scenario::single("why/refused", refused).long_on(&["v2"]),
    Scenario::single("why/removed", removed).long_on(&["v2"]),
    Scenario::single("why/without-containerd", without_containerd).long_on(&["v2", "v1"]),
];

/// Each cause's id, level, binding cgroup and value.
fn causes(app: &Workload) -> Result<Vec<String>> {
    Ok(brief(&app.why()?, &["warn", "fail", "unknown"], &["id", "level", "bound_by", "value"]))
}

fn oom(t: &Trial) -> Result<()> {
    let site = Site::of(t)?;
    let wish = |name| Wish { name, mebibytes: Some(24), ..Wish::default() };
    let [own, tightened, healthy] = site.start(["own", "tightened", "healthy"].map(wish))?;
    // A kubelet would restart the killed containers and remove them, at a moment of its choosing.
    site.hold_still()?;
    set_property(t, &tightened.pod, &format!("{}=20M", names(t).memory_property))?;
    // The first victim is a container's first process, and the second a child.
    own.run(&format!("exec {HOG}"))?;
    tightened.run(HOG)?;
    wait_until("both are killed", || {
        let log = t.sh("dmesg")?;
        Ok([&own, &tightened]
            .iter()
            .all(|app| log.contains(&format!("task_memcg={}", app.own.path))))
    })?;
    own.wait_for_exit()?;

    let expected = [
        (&own, format!("oom-killed container {} {}", own.own.path, 24 * MIB)),
        (&tightened, format!("oom-killed pod {} {}", tightened.pod.path, 20 * MIB)),
    ];
    for (app, cause) in &expected {
        ensure_eq(&app.name, causes(app)?, vec![cause.clone()])?;
        let text = note_text(t, &format!("why {}", app.name))?;
        ensure!(text.contains("the kernel killed dd (pid "), "no process is named:\n{text}");
    }
    ensure_eq("a healthy pod", (causes(&healthy)?, healthy.why()?.code), (vec![], 0))?;
    let by_id = t.cgward(&format!("why {:.12}", own.id))?;
    ensure_eq(
        "by an exited container's id",
        brief(&by_id, &["fail"], &["id"]),
        vec!["oom-killed".into()],
    )?;

    let metrics = t.try_sh("cgward agent --once --pod-metrics")?.stdout;
    for series in [
        r#"cgward_oom_kills_total{level="container"} 1"#,
        r#"cgward_oom_kills_total{level="pod"} 1"#,
        r#"cgward_oom_kills_total{level="node"} 0"#,
        r#"cgward_pod_oom_kills_total{namespace="default",pod="tightened",level="pod"} 1"#,
    ] {
        ensure!(metrics.lines().any(|line| line == series), "no {series} in:\n{metrics}");
    }

    t.sh("dmesg --clear")?;
    if !t.is_stock() {
        for (app, cause) in &expected {
            let recorded = brief(&app.why()?, &["fail"], &["id", "level", "bound_by"]);
            ensure!(
                matches!(&recorded[..], [it] if cause.starts_with(it)),
                "from the record: {recorded:?}"
            );
        }
    }
    let mut found = brief(&tightened.why()?, &["fail"], &["id", "message"]);
    // The stock shim can miss a kill, as `oom/cgroup-gone` shows. Then only the pod's count is left.
    let status = &t.cri.crictl_json(&["inspect", &tightened.id])?["status"];
    if t.is_stock() && status["reason"] == "Error" {
        let is_linked = |it: &String| it.starts_with("exited") && it.contains("may be this one");
        ensure!(found.first().is_some_and(is_linked), "after a missed kill: {found:#?}");
        t.note(found.remove(0));
    }
    ensure!(
        matches!(&found[..], [it] if it.starts_with("oom-killed")),
        "without the kernel's log: {found:#?}"
    );
    Ok(())
}

fn throttling(t: &Trial) -> Result<()> {
    let site = Site::of(t)?;
    let wish = |name, millicores| Wish { name, millicores, mebibytes: Some(64), ..Wish::default() };
    let [limited, free, idle] =
        site.start([wish("limited", Some(200)), wish("free", None), wish("idle", None)])?;
    site.hold_still()?;
    limited.run(SPIN)?;
    let own = format!("cpu-throttled container {} 20000 100000", limited.own.path);
    ensure_eq("by its own quota", causes(&limited)?, vec![own])?;

    free.run(SPIN)?;
    // cgroup v1 refuses a quota below one further down.
    free.class.set_quota(20_000)?;
    let of_class = format!("cpu-throttled qos {} 20000 100000", free.class.path);
    ensure_eq("by the QoS class's quota", causes(&free)?, vec![of_class])?;
    ensure_eq("an idle pod below that quota", causes(&idle)?, vec![])?;
    let text = note_text(t, "why free")?;
    ensure!(text.contains("default/limited"), "it does not say who shares the quota:\n{text}");

    let tree = t.cgward("tree --namespace default --pod free")?.json;
    let entries = tree["cgroups"].as_array().context("cgroups")?;
    let entry = entries.iter().find(|it| it["container_id"] == free.id).context("its entry")?;
    let cpu =
        json!({"own": "max 100000", "effective": "20000 100000", "bound_by": free.class.path});
    ensure_eq("the CPU limit in effect", &entry["limits"][names(t).cpu], &cpu)?;
    let memory = json!({"own": "67108864", "effective": "67108864", "bound_by": free.own.path});
    ensure_eq("the memory limit in effect", &entry["limits"][names(t).memory], &memory)?;
    ensure!(entries.iter().all(|it| it["cgroup"] != idle.pod.path), "--pod shows another: {tree}");

    let text = note_text(t, "tree")?;
    let lines_of_containers = text.lines().filter(|line| line.starts_with("  default/")).count();
    ensure_eq("the containers' lines", lines_of_containers, 3)?;
    ensure!(text.contains("/200m^Q") && !text.contains('\x1b'), "the tree is:\n{text}");
    let worst = t.sh("cgward tree --sort thr --troubled | grep -o 'default/[a-z]*' | sort")?;
    ensure_eq("the troubled rows", worst.as_str(), "default/free\ndefault/limited")?;
    let frames = t.sh("cgward tree --watch | grep -m2 -c ^NAME")?;
    ensure_eq("the frames that --watch shows until its reader leaves", frames.as_str(), "2")
}

fn without_containerd(t: &Trial) -> Result<()> {
    let site = Site::of(t)?;
    let [app] = site.start([Wish { name: "web", millicores: Some(200), ..Wish::default() }])?;
    app.run(SPIN)?;
    let id = format!("{:.12}", app.id);
    let ensure_shown = |cgward: &str, missing: &str, name: &str| {
        let tree = t.try_sh(format!("{cgward} tree"))?;
        let has_row = |name: &str, limit: &str| {
            tree.stdout.lines().any(|line| line.contains(name) && line.contains(limit))
        };
        let complaints = tree.stdout.lines().filter(|line| line.contains(missing)).count();
        ensure!(
            tree.code == 2
                && complaints == 1
                && has_row(name, "/200m")
                && has_row("dbus.service", ""),
            "tree exits with {}:\n{}",
            tree.code,
            tree.stdout
        );
        let why = t.try_sh(format!("{cgward} why {id}"))?.stdout;
        ensure!(why.contains("cpu-throttled") && why.contains(missing), "why says:\n{why}");
        Ok(())
    };
    ensure_shown("setpriv --reuid 65534 --regid 65534 --clear-groups cgward", "run as root", &id)?;
    t.sh("systemctl stop containerd")?;
    // Root can read its name in its bundle.
    ensure_shown("cgward", "start containerd", "app")?;

    t.sh("pkill -KILL containerd-shim; rm -rf /etc/containerd /usr/bin/containerd* /lib/systemd/system/containerd.service
        mv /run/containerd/io.containerd.runtime.v2.task/k8s.io /run/containerd/moved")?;
    let doctor = t.cgward("doctor")?;
    ensure_eq(
        "doctor's alarms",
        brief(&doctor, &["fail", "unknown"], &["id"]),
        vec!["containerd-api".into()],
    )
}

fn pids_and_stalls(t: &Trial) -> Result<()> {
    let site = Site::of(t)?;
    let wish = |name| Wish { name, mebibytes: Some(64), ..Wish::default() };
    let [forking, stalled, quiet] = site.start(["forking", "stalled", "quiet"].map(wish))?;
    set_property(t, &forking.pod, "TasksMax=3")?;
    // A shell that cannot fork ends, so the container's own one does not try.
    ensure!(forking.complete("sh -c 'true | true | true'")? != "0", "every fork succeeded");
    ensure_eq(
        "a refused fork",
        causes(&forking)?,
        vec![format!("pids-exhausted pod {} 3", forking.pod.path)],
    )?;
    note_text(t, "why forking")?;
    if t.node.cgroup_v2 {
        set_property(t, &stalled.pod, "MemoryHigh=8M")?;
        stalled.run(HOG)?;
        wait_until("it is stalled", || {
            Ok(!stalled.pod.read("memory.events.local")?.contains("high 0"))
        })?;
        let expected = format!("memory-stalled pod {} {}", stalled.pod.path, 8 * MIB);
        ensure_eq("a stall", causes(&stalled)?, vec![expected])?;
        // A stalled process ends at some time, which must not be after the count below.
        set_property(t, &stalled.pod, "MemoryHigh=infinity")?;
        stalled.complete("true")?;
    }
    ensure_eq("a quiet pod", causes(&quiet)?, vec![])?;
    let text = note_text(t, "why quiet")?;
    ensure!(
        text.contains("Nothing is seen") && text.contains(") of 64Mi"),
        "with nothing wrong:\n{text}"
    );

    site.hold_still()?;
    let limit = quiet.kubepods.read("pids.current")?.parse::<u64>()?;
    quiet.kubepods.write("pids.max", &limit.to_string())?;
    let expected = format!("pids-exhausted node {} {limit}", quiet.kubepods.path);
    ensure_eq("the node's limit, reached", causes(&quiet)?, vec![expected])
}

/// On `cluster`, the kubelet itself zeroes the pod's limit at a resize.
fn huge_pages(t: &Trial) -> Result<()> {
    const TAKE_A_PAGE: &str = "fallocate -l 2097152 /huge/page && rm /huge/page";
    let (site, file) = (Site::of(t)?, names(t).huge_pages);
    provide_huge_pages(t, site.cluster.as_ref())?;
    let [app] = site.start([Wish {
        name: "huge",
        mebibytes: Some(64),
        huge_pages: Some(4),
        ..Wish::default()
    }])?;
    ensure_eq("taking a page", app.complete(TAKE_A_PAGE)?.as_str(), "0")?;
    match &site.cluster {
        Some(cluster) => {
            cluster.resize(
                "huge",
                json!([{"name": "app", "resources": {"limits": {"memory": "96Mi"}}}]),
            )?;
            wait_until("it is resized", || Ok(app.own.memory()? == 96 * MIB))?;
        }
        None => app.pod.write(file, "0")?,
    }
    ensure_eq("the pod's limit", app.pod.read(file)?.as_str(), "0")?;
    ensure!(app.complete(TAKE_A_PAGE)? != "0", "it still gets a page");
    ensure_eq(
        "the cause",
        causes(&app)?,
        vec![format!("hugepages-exhausted pod {} 0", app.pod.path)],
    )?;
    if site.cluster.is_none() {
        return Ok(());
    }
    let found = brief(
        &t.cgward("drift")?,
        &["fail", "unknown"],
        &["id", "cgroup", "resource", "asked", "kernel"],
    );
    ensure_eq("drift", found, vec![format!("limit-lost {} {file} {} 0", app.pod.path, 8 * MIB)])?;
    ensure_eq("fix's exit code", t.cgward("fix --container huge")?.code, 0)?;
    ensure_eq(
        "after fix",
        (app.pod.read(file)?, app.pod.memory()?),
        ((8 * MIB).to_string(), 96 * MIB),
    )?;
    ensure_eq("taking a page after fix", app.complete(TAKE_A_PAGE)?.as_str(), "0")
}

/// CRI keeps nothing of a pod whose sandbox was refused.
fn refused(t: &Trial) -> Result<()> {
    t.configure("[rules]\ndriver = \"refuse\"\n")?;
    let mut pod = t.pod().drivers(Driver::Systemd, Driver::Cgroupfs).prepare()?;
    ensure_refused(pod.start(), "driver", &[])?;
    let report = t.cgward(&format!("why lab/{}", pod.name))?;
    ensure_eq(
        "the answer",
        (brief(&report, &["fail"], &["id"]), report.code),
        (vec!["refused".into()], 1),
    )?;
    ensure!(report.findings()[0]["remedy"].is_string(), "no remedy: {}", report.json);
    ensure_eq("the exit code for no such pod", t.cgward("why nothing")?.code, 64)
}

/// The record has only routine events of these pods, as it has under the NRI plugin.
fn removed(t: &Trial) -> Result<()> {
    let (killed, quiet) = (t.pod().run()?, t.pod().run()?);
    let victim = killed.container().memory(24 * MIB).sh(&format!("exec {HOG}")).run()?;
    quiet.container().memory(24 * MIB).run()?;
    victim.wait()?;
    killed.remove()?;
    quiet.remove()?;
    t.sh("cd /run/cgward; rm -rf kept; sed -i /oom-killed/d events.jsonl")?;
    for (pod, expected) in [(&killed, "fail oom-killed"), (&quiet, "unknown usage-unknown")] {
        let report = t.cgward(&format!("why {}", pod.name))?;
        ensure_eq(
            &pod.name,
            brief(&report, &["fail", "unknown"], &["status", "id"]),
            vec![expected.into()],
        )?;
    }
    Ok(())
}
