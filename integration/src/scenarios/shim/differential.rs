//! Both shims are put through the same calls, and must give the same answers.

use std::collections::BTreeMap;
use std::fmt::Debug;

use containerd_shim_protos::api::{CreateTaskRequest, ExecProcessRequest};
use containerd_shim_protos::protobuf::reflect::{ReflectFieldRef, ReflectValueRef};
use containerd_shim_protos::protobuf::{Message, MessageDyn};
use containerd_shim_protos::{cgroups, cgroups_v2};

use super::{SLEEP, wait_for_file};
use crate::prelude::*;
use crate::task::{Answer, Bundle, EventLog, Tasks, exec_request};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("differential/calls", calls).on(&["containerd-2"]).long_on(&[
        "v2",
        "v1",
        "containerd-2.4",
    ]),
    Scenario::single("differential/metrics", metrics).on(&["v1", "containerd-2"]).long_on(&["v2"]),
];

const SHIMS: [Shim; 2] = [Shim::Stock, Shim::Cgward];

/// Where cgward means to differ, with its answer. docs/shim.md gives the reasons.
const DIFFERENCES: [(&str, &str); 4] = [
    ("pids when stopped", "1"),
    ("create again", "ALREADY_EXISTS"),
    ("start of a running exec", "UNKNOWN"),
    ("start of an exec after the exit", "FAILED_PRECONDITION"),
];

/// What was asked, and the answer or the error code.
#[derive(Default)]
struct Transcript(Vec<(&'static str, String)>);

impl Transcript {
    fn add(&mut self, what: &'static str, answer: Answer<impl Debug>) {
        let text =
            answer.map_or_else(|failure| format!("{:?}", failure.code), |ok| format!("{ok:?}"));
        self.0.push((what, text));
    }
}

fn calls(t: &Trial) -> Result<()> {
    let events = EventLog::start(t)?;
    let transcripts = in_parallel(2, SHIMS, |shim| converse(t, shim, &events).context(shim))?;
    let mut unexpected = Vec::new();
    for ((what, stock), (_, ours)) in transcripts[0].0.iter().zip(&transcripts[1].0) {
        let meant = DIFFERENCES.iter().find(|difference| difference.0 == *what);
        if ours != meant.map_or(stock.as_str(), |difference| difference.1) {
            unexpected.push(format!("{what}: stock {stock}, cgward {ours}"));
        }
    }
    t.note(format!("{} answers compared", transcripts[0].0.len()));
    ensure!(unexpected.is_empty(), "{}", unexpected.join("\n"));
    t.ensure_nothing_left()
}

/// `Wait`. The stock shim answers it before it queues the exit's event, which the event of the next
/// call may overtake: that shim is given the time. cgward has to keep the order without it.
fn exit_of(shim: Shim, tasks: &Tasks, events: &EventLog, id: &str, exec: &str) -> Result<u32> {
    let code = tasks.wait(id, exec)?;
    if shim == Shim::Stock {
        let exit =
            if exec.is_empty() { format!("exit {code}") } else { format!("exit {exec} {code}") };
        events.until(id, |event| event == exit)?;
    }
    Ok(code)
}

fn converse(t: &Trial, shim: Shim, events: &EventLog) -> Result<Transcript> {
    let script = "trap 'exit 7' TERM; sleep 100000 & echo ready; wait";
    let bundle = Bundle::new(t, &format!("{shim}-main"), script)?;
    let tasks = Tasks::launch(t, shim, &bundle)?;
    let mut log = Transcript::default();
    before_it_runs(&tasks, &bundle, &mut log);
    wait_for_file(t, &bundle.file("output"), "ready")?;
    with_execs(shim, &tasks, events, &bundle.id, &mut log)?;
    log.add("the id that an exec's logger is given", Ok(id_for_logger(t, &tasks, &bundle)?));
    exit_of(shim, &tasks, events, &bundle.id, "logged")?;
    tasks.delete(&bundle.id, "logged")?;
    while_it_runs(&tasks, &bundle.id, &mut log);
    log.add("kill", tasks.kill(&bundle.id, "", 15, false));
    log.add("exit", Ok(exit_of(shim, &tasks, events, &bundle.id, "")?));
    after_it_exits(&tasks, &bundle.id, &mut log);
    log.add("events", Ok(events.of(&bundle.id)?));
    other_endings(t, shim, &tasks, events, &mut log)?;
    last_container(t, shim, &tasks, &mut log)?;
    Ok(log)
}

fn before_it_runs(tasks: &Tasks, bundle: &Bundle, log: &mut Transcript) {
    let id = &bundle.id;
    log.add("state of nothing", tasks.status(id, ""));
    log.add("start of nothing", tasks.start(id, ""));
    log.add("wait for nothing", tasks.wait(id, ""));
    log.add("kill of nothing", tasks.kill(id, "", 9, false));
    log.add("delete of nothing", tasks.delete(id, ""));
    log.add("connect to nothing", tasks.connect(id).map(|found| found.task_pid));
    log.add("create", tasks.create(&bundle.request()).map(|pid| pid > 0));
    log.add("connect", tasks.connect(id).map(|found| found.task_pid > 0));
    log.add("state when created", tasks.status(id, ""));
    log.add("pids when created", tasks.pids(id).map(|pids| pids.len()));
    log.add("pause when created", tasks.pause(id));
    log.add("resume when created", tasks.resume(id));
    log.add("start", tasks.start(id, "").map(|pid| pid > 0));
}

fn with_execs(
    shim: Shim,
    tasks: &Tasks,
    events: &EventLog,
    id: &str,
    log: &mut Transcript,
) -> Result<()> {
    log.add("state of no exec", tasks.status(id, "none"));
    log.add("kill of no exec", tasks.kill(id, "none", 9, false));
    log.add("exec", tasks.add_exec(&exec_request(id, "long", SLEEP)));
    log.add("exec again", tasks.add_exec(&exec_request(id, "long", SLEEP)));
    log.add("state of an added exec", tasks.state(id, "long").map(|s| (s.id, s.status, s.pid)));
    log.add("kill of an added exec", tasks.kill(id, "long", 9, false));
    log.add("start of an exec", tasks.start(id, "long").map(|pid| pid > 0));
    // After this call the stock shim reports the exec's exit twice, and the container's never.
    let again = if shim == Shim::Stock { Ok(0) } else { tasks.start(id, "long") };
    log.add("start of a running exec", again);
    log.add("delete of a running exec", tasks.delete(id, "long"));
    let details = |pids: Vec<containerd_shim_protos::api::ProcessInfo>| {
        let count = pids.len();
        let infos = pids.into_iter().filter_map(|process| process.info.into_option());
        (count, infos.map(|info| (info.type_url, info.value)).collect::<Vec<_>>())
    };
    log.add("pids with an exec", tasks.pids(id).map(details));
    log.add("pause", tasks.pause(id));
    log.add("state of a paused exec", tasks.status(id, "long"));
    log.add("resume", tasks.resume(id));
    log.add("resize without a terminal", tasks.resize(id, "long", 80, 24));
    log.add("kill of an exec", tasks.kill(id, "long", 40, false));
    log.add("exit of a killed exec", Ok(exit_of(shim, tasks, events, id, "long")?));
    log.add("kill of a finished exec", tasks.kill(id, "long", 9, false));
    log.add("delete of an exec", tasks.delete(id, "long"));
    log.add("delete of a deleted exec", tasks.delete(id, "long"));

    log.add("short exec", tasks.add_exec(&exec_request(id, "short", "exit 3")));
    log.add("start of a short exec", tasks.start(id, "short").map(drop));
    log.add("exit of a short exec", Ok(exit_of(shim, tasks, events, id, "short")?));
    log.add("delete of a short exec", tasks.delete(id, "short"));

    let mut missing = exec_request(id, "missing", "");
    missing.spec.mut_or_insert_default().value = br#"{"args":["/none"],"cwd":"/"}"#.into();
    log.add("exec of no program", tasks.add_exec(&missing));
    log.add("start of no program", tasks.start(id, "missing"));
    log.add("wait for an exec that never ran", tasks.wait(id, "missing"));
    log.add("delete of an exec that never ran", tasks.delete(id, "missing"));
    Ok(())
}

fn id_for_logger(t: &Trial, tasks: &Tasks, bundle: &Bundle) -> Result<String> {
    let logger = bundle.file("logger");
    let script = "#!/bin/sh\necho $CONTAINER_ID >$0.id; echo >&5; exec 5>&- /bin/cat <&3";
    t.write_program(&logger, script)?;
    let (stdout, stderr) = (format!("binary://{logger}"), format!("binary://{logger}"));
    tasks.add_exec(&ExecProcessRequest {
        stdout,
        stderr,
        ..exec_request(&bundle.id, "logged", "exit 2")
    })?;
    tasks.start(&bundle.id, "logged")?;
    t.read(logger + ".id")
}

fn while_it_runs(tasks: &Tasks, id: &str, log: &mut Transcript) {
    log.add("state when running", tasks.state(id, "").map(|s| (s.status, s.exit_status)));
    log.add("start again", tasks.start(id, ""));
    log.add("delete when running", tasks.delete(id, ""));
    log.add("resume when running", tasks.resume(id));
    log.add("update", tasks.update(id, r#"{"pids":{"limit":50}}"#));
    log.add("update that runc rejects", tasks.update(id, r#"{"cpu":{"cpus":"4000"}}"#));
    log.add("unknown signal", tasks.kill(id, "", 99, false));
    log.add("close an absent stdin", tasks.close_stdin(id, ""));
    log.add("second pause", tasks.pause(id));
    log.add("state when paused", tasks.status(id, ""));
    log.add("pause when paused", tasks.pause(id));
    log.add("exec when paused", tasks.add_exec(&exec_request(id, "frozen", "true")));
    log.add("delete when paused", tasks.delete(id, ""));
    log.add("second resume", tasks.resume(id));
}

fn after_it_exits(tasks: &Tasks, id: &str, log: &mut Transcript) {
    log.add("exit, asked again", tasks.wait(id, ""));
    let stopped = tasks.state(id, "").map(|s| (s.status, s.exit_status, s.exited_at.seconds > 0));
    log.add("state when stopped", stopped);
    log.add("pids when stopped", tasks.pids(id).map(|pids| pids.len()));
    log.add("kill when stopped", tasks.kill(id, "", 9, false));
    log.add("kill all when stopped", tasks.kill(id, "", 9, true));
    log.add("exec when stopped", tasks.add_exec(&exec_request(id, "late", "true")));
    log.add("update when stopped", tasks.update(id, "{}"));
    log.add("pause when stopped", tasks.pause(id));
    log.add("start when stopped", tasks.start(id, ""));
    log.add("delete", tasks.delete(id, ""));
    log.add("delete again", tasks.delete(id, ""));
    log.add("stats when deleted", tasks.stats(id));
}

fn other_endings(
    t: &Trial,
    shim: Shim,
    tasks: &Tasks,
    events: &EventLog,
    log: &mut Transcript,
) -> Result<()> {
    let brief = Bundle::new(t, &format!("{shim}-brief"), "exit 4")?;
    tasks.run(&brief.request())?;
    exit_of(shim, tasks, events, &brief.id, "")?;
    log.add("a container that exits at once", tasks.delete(&brief.id, ""));
    log.add("its events", Ok(events.of(&brief.id)?));

    let no_program = json!({"process": {"args": ["/none"]}});
    let broken = Bundle::with(t, &format!("{shim}-broken"), "", no_program)?;
    log.add("create with no program", tasks.create(&broken.request()));
    log.add("state after that", tasks.status(&broken.id, ""));
    t.ensure_nothing_left_of(&broken.id)?;

    let unstarted = Bundle::new(t, &format!("{shim}-unstarted"), SLEEP)?;
    let id = &unstarted.id;
    tasks.create(&unstarted.request())?;
    log.add(
        "create again",
        tasks.create(&CreateTaskRequest { rootfs: vec![], ..unstarted.request() }),
    );
    log.add("exec before the start", tasks.add_exec(&exec_request(id, "early", "true")));
    log.add("kill before the start", tasks.kill(id, "", 9, true));
    log.add("exit before the start", tasks.wait(id, ""));
    log.add("start of an exec after the exit", tasks.start(id, "early"));
    log.add("delete after that", tasks.delete(id, ""));
    Ok(())
}

/// This must come last: after a `Shutdown` that came too early, cgward ends as soon as it is empty.
fn last_container(t: &Trial, shim: Shim, tasks: &Tasks, log: &mut Transcript) -> Result<()> {
    let unused = Bundle::new(t, &format!("{shim}-unused"), SLEEP)?;
    tasks.create(&unused.request())?;
    tasks.shut_down();
    log.add("state after a shutdown", tasks.status(&unused.id, ""));
    log.add("delete when created", tasks.delete(&unused.id, "").map(drop));
    if shim == Shim::Stock {
        tasks.shut_down();
    }
    t.ensure_nothing_left_of(&unused.id)
}

/// Both shims get a container in one cgroup, so even the values must agree.
fn metrics(t: &Trial) -> Result<()> {
    let script =
        "head -c 300000 /dev/urandom >/tmp/data; sync /tmp/data; echo ready; exec sleep 100000";
    let resources = json!({
        "memory": {"limit": 64 * MIB},
        "cpu": {"quota": 50_000, "period": 100_000},
        "pids": {"limit": 77},
    });
    let shims = in_parallel(1, SHIMS, |shim| {
        let linux = json!({"linux": {"cgroupsPath": "/direct/both", "resources": resources}});
        let bundle = Bundle::with(t, &format!("{shim}-metrics"), script, linux)?;
        let tasks = Tasks::launch(t, shim, &bundle)?;
        tasks.run(&bundle.request())?;
        wait_for_file(t, &bundle.file("output"), "ready")?;
        Ok((tasks, bundle.id))
    })?;
    let read = |(tasks, id): &(Tasks, String)| -> Result<_> {
        let stats = tasks.stats(id)?;
        let mut fields = BTreeMap::from([("type".to_owned(), stats.type_url)]);
        match t.node.cgroup_v2 {
            true => flatten(
                "",
                &cgroups_v2::metrics::Metrics::parse_from_bytes(&stats.value)?,
                &mut fields,
            ),
            false => flatten(
                "",
                &cgroups::metrics::Metrics::parse_from_bytes(&stats.value)?,
                &mut fields,
            ),
        }
        Ok(fields)
    };
    let (mut stock, mut ours) = Default::default();
    wait_until("the cgroup is at rest", || {
        stock = read(&shims[0])?;
        ours = read(&shims[1])?;
        Ok(stock == read(&shims[0])?)
    })?;
    let differing: Vec<_> = stock
        .iter()
        .filter(|(field, value)| ours.get(*field) != Some(value))
        .map(|(field, value)| format!("{field}: stock {value}, cgward {:?}", ours.get(field)))
        .collect();
    ensure!(differing.is_empty(), "{}", differing.join("\n"));
    ensure!(stock.len() > 20, "the stock shim fills only {stock:?}");
    let extra: Vec<_> = ours.keys().filter(|field| !stock.contains_key(*field)).collect();
    t.note(format!("{} fields are equal; cgward also fills {extra:?}", stock.len()));
    Ok(())
}

/// Adds each filled field of `message` under its dotted path.
fn flatten(path: &str, message: &dyn MessageDyn, fields: &mut BTreeMap<String, String>) {
    // Pressure averages decay for minutes; their totals are compared.
    for field in message.descriptor_dyn().fields().filter(|field| !field.name().starts_with("avg"))
    {
        let values: Vec<_> = match field.get_reflect(message) {
            ReflectFieldRef::Optional(value) => value.value().into_iter().collect(),
            ReflectFieldRef::Repeated(values) => values.into_iter().collect(),
            ReflectFieldRef::Map(_) => Vec::new(),
        };
        for (index, value) in values.into_iter().enumerate() {
            let mut path = format!("{path}.{}", field.name());
            match value {
                ReflectValueRef::Message(inner) => {
                    // Page sizes come in no set order.
                    if let Some(size) = inner.descriptor_dyn().field_by_name("pagesize") {
                        path += &format!("[{}]", size.get_singular_field_or_default(&*inner));
                    } else if field.is_repeated() {
                        path += &format!("[{index}]");
                    }
                    fields.insert(path.clone(), "present".into());
                    flatten(&path, &*inner, fields);
                }
                scalar => *fields.entry(path).or_default() += &format!("{scalar} "),
            }
        }
    }
}
