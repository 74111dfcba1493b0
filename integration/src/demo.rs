//! `make demo`: the same faulty pods under both shims, side by side, and what cgward says of them.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cri::{Driver, PodBuilder, Shim};
use crate::machine::{Ingredients, Machine};
use crate::nodes::{self, Node};
use crate::product::ProductSource;
use crate::trial::{MIB, Setup, Trial, in_parallel};

/// Runs a faulty pod and says, in a line for each, what it observed.
type Fault = fn(PodBuilder) -> Result<Vec<String>>;

/// Each has a word for its pods' names, and a title.
const FAULTS: &[(&str, &str, Fault)] = &[
    (
        "escape",
        "A pod limited to 64 MiB takes 100 MiB; the handler has the wrong cgroup driver",
        escape,
    ),
    ("quota", "A container asks for a tenth of a CPU as 500 µs in every 5 ms", short_quota),
    (
        "reload",
        "A container runs with no swap and memory.oom.group set; then systemd is reloaded",
        reload,
    ),
    ("shrink", "A container that holds 60 MiB is resized to 20 MiB", shrink),
    (
        "no-cpu",
        "A container asks for half a CPU, in a slice with DisableControllers=cpu",
        disabled_controller,
    ),
];
const QUESTIONS: [&str; 4] = ["tree", "why stock-shrink", "why cgward-shrink", "why cgward-escape"];

/// Debian's own containerd spares a newcomer the minutes that compiling a later one takes.
const NODE: Node = Node { name: "demo", programs: &[], ..nodes::V2 };
const COLUMN: usize = 47;

pub fn run(source: &ProductSource) -> Result<()> {
    let node = step("Gathering Debian and crictl", || Ingredients::gather(&NODE))?;
    let product = source.load()?;
    let machine = Machine::acquire("the demo")?;
    let trial = step(&format!("Starting a virtual node: {}", NODE.about), || {
        let guest = machine.fresh(&node)?;
        product.install(&guest, node.node)?;
        Trial::new(guest, node.node, Setup::Cgward, false)
    })?;
    for &(word, title, fault) in FAULTS {
        step(title, || compare(&trial, word, fault))?;
    }
    step("What cgward says of those pods", || {
        for question in QUESTIONS {
            let answer = trial.try_sh(format!("exec cgward {question} 2>&1"))?;
            // 1 says that it found something.
            ensure!(answer.code <= 1, "cgward {question} has no answer:\n{}", answer.stdout);
            println!("\n$ cgward {question}\n{}", answer.stdout.trim_end());
        }
        Ok(())
    })
}

fn step<T>(title: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    println!("\n==> {title}");
    let started = Instant::now();
    work().inspect(|_| println!("    ({} s)", started.elapsed().as_secs()))
}

fn compare(trial: &Trial, word: &str, fault: Fault) -> Result<()> {
    let columns = in_parallel(2, [Shim::Stock, Shim::Cgward], |shim| {
        let name = json!({"metadata": {"name": format!("{shim}-{word}")}});
        let seen = fault(trial.pod().shim(shim).with(name))?;
        let heading = if shim == Shim::Stock { "containerd-shim-runc-v2" } else { "cgward" };
        let heading = [heading.to_owned(), "-".repeat(COLUMN)];
        Ok(heading.iter().chain(&seen).flat_map(|line| wrap(line)).collect::<Vec<_>>())
    })?;
    for row in 0..columns[0].len().max(columns[1].len()) {
        let cell = |column: usize| columns[column].get(row).map_or("", String::as_str);
        println!("{}", format!("    {:COLUMN$}  {}", cell(0), cell(1)).trim_end());
    }
    Ok(())
}

fn escape(pod: PodBuilder) -> Result<Vec<String>> {
    let pod = pod.drivers(Driver::Systemd, Driver::Cgroupfs).memory(64 * MIB).run()?;
    let cgroup = pod.container().run()?.cgroup()?;
    let place = if cgroup.is_inside(&pod.parent) { "inside" } else { "outside" };
    let top = cgroup.path.split('/').nth(1).unwrap_or_default();
    let exit =
        pod.container().sh("exec dd if=/dev/zero of=/dev/null bs=100M count=1").run()?.wait()?;
    Ok(vec![
        format!("runs {place} its pod, under /{top}"),
        format!("ends as {}, with exit code {}", exit.reason, exit.code),
    ])
}

fn short_quota(pod: PodBuilder) -> Result<Vec<String>> {
    Ok(vec![match pod.run()?.container().cpu(500, 5000).run() {
        Ok(app) => format!("runs with cpu.max {}", app.cgroup()?.read("cpu.max")?),
        Err(error) => format!("does not start: {}", gist(&error)),
    }])
}

fn reload(pod: PodBuilder) -> Result<Vec<String>> {
    const FILES: &[&str] = &["cpu.max", "memory.oom.group", "memory.swap.max"];
    let pod = pod.run()?;
    let group_kill = json!({"unified": {"memory.oom.group": "1"}});
    let app = pod.container().memory(64 * MIB).cpu(41_700, 100_000).resources(group_kill).run()?;
    let cgroup = app.cgroup()?;
    let before = cgroup.read_all(FILES)?;
    pod.shake()?;
    let compare = |((file, before), after): ((String, String), String)| {
        if before == after {
            format!("{file} stays {after}")
        } else {
            format!("{file} goes from {before} to {after}")
        }
    };
    Ok(before.into_iter().zip(cgroup.read_all(FILES)?.into_values()).map(compare).collect())
}

fn shrink(pod: PodBuilder) -> Result<Vec<String>> {
    let pod = pod.run()?;
    // dd keeps its buffer while it waits for room in the pipe.
    let script =
        "dd if=/dev/zero bs=60M count=1 | { head -c 1 >/dev/null; echo full; sleep 1000; }";
    let group_kill = json!({"unified": {"memory.oom.group": "1"}});
    let app = pod.container().memory(128 * MIB).resources(group_kill).sh(script).run()?;
    app.wait_for_log("full")?;
    let smaller =
        json!({"memory_limit_in_bytes": 20 * MIB, "memory_swap_limit_in_bytes": 20 * MIB});
    let answer = match app.update(smaller) {
        Ok(()) => "the resize is accepted".to_owned(),
        Err(error) => format!("the resize fails: {}", gist(&error)),
    };
    let fate = match app.exec("true") {
        Ok(_) => format!("the container runs on, limited to {} MiB", app.cgroup()?.memory()? / MIB),
        Err(_) => format!("the container dies, with exit code {}", app.wait()?.code),
    };
    Ok(vec![answer, fate])
}

fn disabled_controller(pod: PodBuilder) -> Result<Vec<String>> {
    let mut pod = pod.prepare()?;
    let slice = pod.slice().unwrap_or_default();
    pod.trial.sh(format!("systemctl set-property --runtime {slice} DisableControllers=cpu"))?;
    let app = match pod.start().and_then(|()| pod.container().cpu(50_000, 100_000).run()) {
        Ok(app) => app,
        Err(error) => return Ok(vec![format!("does not start: {}", gist(&error))]),
    };
    pod.shake()?;
    let limit = app.cgroup()?.read_all(&["cpu.max"])?.remove("cpu.max");
    let limit = limit.map_or("no CPU limit".to_owned(), |limit| format!("cpu.max {limit}"));
    Ok(vec![format!("runs, and after a reload has {limit}")])
}

/// cgward's own message, or the last two causes in runc's.
fn gist(error: &anyhow::Error) -> String {
    let text = error.to_string();
    let text =
        text.trim_end().trim_end_matches(" (Unknown)").trim_end_matches(": unknown").trim_end();
    match text.find("cgward: ") {
        Some(start) => text[start..].to_owned(),
        None => {
            let cause = text.rmatch_indices(": ").nth(1).map_or(0, |(at, _)| at + 2);
            let name = text[cause..].rfind('/').map_or(0, |at| at + 1);
            format!("… {}", &text[cause + name..])
        }
    }
}

/// Breaks `text` into lines of a column, within a word only if it is longer than a line.
fn wrap(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        for piece in word.chars().collect::<Vec<_>>().chunks(COLUMN) {
            match lines.last_mut() {
                Some(line) if line.chars().count() + piece.len() < COLUMN => {
                    line.push(' ');
                    line.extend(piece);
                }
                _ => lines.push(piece.iter().collect()),
            }
        }
    }
    lines
}
