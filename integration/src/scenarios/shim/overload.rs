//! Full disks, unread pipes and floods of output.

use containerd_shim_protos::api::CreateTaskRequest;

use super::{status_of, wait_for_file};
use crate::prelude::*;
use crate::task::{Bundle, Tasks};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::fault("overload/full-log-disk", full_log_disk).on(&["v2"]),
    Scenario::fault("overload/full-state-disk", full_state_disk).long_on(&["v2", "containerd-2"]),
    Scenario::regression("overload/flood", flood).long_on(&["v2"]),
    Scenario::fault("overload/late-reader", late_reader).on(&["v2"]),
    Scenario::single("overload/unread-shim-log", unread_shim_log).long_on(&["v2"]),
];

fn writing_to(stdout: String, bundle: &Bundle) -> CreateTaskRequest {
    CreateTaskRequest { stderr: stdout.clone(), stdout, ..bundle.request() }
}

fn full_log_disk(t: &Trial) -> Result<()> {
    t.sh("mount -t tmpfs -o size=64k tmpfs /mnt")?;
    let bundle = Bundle::new(t, "chatty", "head -c 2000000 /dev/zero && touch /finished")?;
    let tasks = Tasks::launch(t, t.shim, &bundle)?;
    tasks.run(&writing_to("file:///mnt/log".into(), &bundle))?;
    let finished = || Ok(t.read_optional(bundle.file("upper/finished"))?.is_some());
    crate::trial::wait_for(
        std::time::Duration::from_secs(t.scale(10, 60)),
        "it has written all",
        finished,
    )
    .is_the_fault_if("until it has written all")?;
    ensure_eq("the exit code", tasks.wait(&bundle.id, "")?, 0)
}

fn full_state_disk(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let (stays, stops) = (pod.container().run()?, pod.container().run()?);
    let blocked = pod.container().create()?;
    t.sh("mount -o remount,size=32m /run; ! cat /dev/zero 2>/dev/null >/run/filler")?;
    for (what, outcome) in [("exec", stays.exec("true").map(drop)), ("start", blocked.start())] {
        let error = format!("{:#}", outcome.err().with_context(|| format!("{what} succeeded"))?);
        let names_the_cause = error.to_lowercase().contains("no space left");
        ensure_that(names_the_cause, format!("{what} does not name the cause: {error}"))
            .is_the_fault_if("runc did not terminate successfully")?;
    }
    stops.stop(0)?;
    ensure_eq("the exit code", stops.wait()?.code, 137)?;
    t.sh("rm /run/filler")?;
    ensure_eq("an exec's output", stays.exec("echo alive")?.as_str(), "alive")?;
    pod.remove()?;
    t.ensure_nothing_left()
}

/// The reader stalls, and then catches up: the writer waits, and no byte is lost.
fn flood(t: &Trial) -> Result<()> {
    let source = "yes 0123456789 | head -c 30000000";
    let bundle = Bundle::new(t, "flood", &format!("touch /begun; {source}"))?;
    let tasks = Tasks::launch(t, t.shim, &bundle)?;
    t.sh(format!(
        "cd {}; mkfifo out go; sh -c 'exec <out; read -r _ <go; md5sum >digest' >/dev/null 2>&1 &",
        bundle.path
    ))?;
    tasks.create(&writing_to(bundle.file("out"), &bundle))?;
    let shim = tasks.connect("")?.shim_pid;
    let before = status_of(t, shim, "RssAnon")?;
    tasks.start(&bundle.id, "")?;
    wait_until("the writer is held up", || {
        Ok(t.try_sh("grep pipe_write /proc/$(pgrep -x head)/wchan")?.code == 0)
    })?;
    tasks.stats(&bundle.id)?;
    t.sh(format!("echo >{}", bundle.file("go")))?;
    ensure_eq("the exit code", tasks.wait(&bundle.id, "")?, 0)?;
    let grown = status_of(t, shim, "RssAnon")?.saturating_sub(before);
    // Both are far less than the 30 MB that passed. Go lets its heap reach 4 MiB before it collects.
    let most = if t.is_stock() { 8192 } else { 2048 };
    ensure!(grown < most, "the shim grew by {grown} KiB");
    wait_for_file(t, &bundle.file("digest"), "-")?;
    ensure_eq("the digest", t.read(bundle.file("digest"))?, t.sh(format!("{source} | md5sum"))?)
}

/// The reader of a container's output is away when the container ends.
fn late_reader(t: &Trial) -> Result<()> {
    let bundle = Bundle::new(t, "unheard", "echo last words")?;
    let tasks = Tasks::launch(t, t.shim, &bundle)?;
    let fifo = bundle.file("out");
    let reader =
        t.sh(format!("mkfifo {fifo}; sh -c 'exec sleep 1000 <{fifo}' >/dev/null 2>&1 & echo $!"))?;
    tasks.create(&writing_to(fifo.clone(), &bundle))?;
    t.sh(format!("kill {reader}"))?;
    tasks.start(&bundle.id, "")?;
    ensure_eq("the exit code", tasks.wait(&bundle.id, "")?, 0)?;
    ensure_eq(
        "the output",
        t.try_sh(format!("timeout 5 cat {fifo}"))?.stdout.as_str(),
        "last words\n",
    )
    .is_the_fault()?;
    Ok(tasks.delete(&bundle.id, "").map(drop)?)
}

fn unread_shim_log(t: &Trial) -> Result<()> {
    let bundle = Bundle::new(t, "unlogged", "exit 2")?;
    let tasks = Tasks::launch(t, Shim::Cgward, &bundle)?;
    t.sh(format!("kill $(cat {})", bundle.file("log-reader.pid")))?;
    // With debug logging, each of these failures is a line of 4 KiB.
    for _ in 0..100 {
        super::ensure_fails(tasks.state(&"x".repeat(4000), ""), "no container")?;
    }
    ensure_eq("the exit code", tasks.complete(&bundle.request())?, 2)?;
    let waiting = t.sh(format!(
        "dd if={} iflag=nonblock bs=1M count=1 status=none | wc -c",
        bundle.file("log")
    ))?;
    ensure!(waiting.parse::<u32>()? > 60_000, "the pipe was not full, with {waiting} bytes");
    Ok(())
}
