//! Input, terminals and the kinds of log.

use containerd_shim_protos::api::{CreateTaskRequest, ExecProcessRequest};

use super::{SLEEP, ensure_fails, runtime_type, wait_for_file};
use crate::prelude::*;
use crate::task::{Bundle, Tasks, exec_request};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::regression("stdio/log-uris", log_uris).on(&["containerd-2"]).long_on(&["v2", "v1"]),
    Scenario::single("stdio/failing-loggers", failing_loggers).long_on(&["v2"]),
    Scenario::regression("stdio/stdin", stdin).on(&["containerd-2"]).long_on(&["v2", "v1"]),
    Scenario::regression("stdio/terminal", terminal).on(&["containerd-2"]).long_on(&["v2"]),
];

const LOGGER: &str = r#"#!/bin/sh
trap '' TERM
printf '%s|' "$CONTAINER_NAMESPACE" "$CONTAINER_ID" "$@" >/tmp/logged-call
echo >&5; exec 5>&-
/bin/cat <&4 >/tmp/logged-stderr &
/bin/cat <&3 >/tmp/logged-stdout
wait
"#;

fn log_uris(t: &Trial) -> Result<()> {
    t.write_program("/usr/local/bin/logger", LOGGER)?;
    let run = format!("ctr -n k8s.io run --rm --runtime {}", runtime_type(t.shim));
    let uris = [
        ("to-file", "file:///tmp/new/a%20b.log"),
        ("to-logger", "binary:///usr/local/bin/logger?key=a+b"),
    ];
    in_parallel(2, uris, |(id, uri)| {
        t.sh(format!("{run} --log-uri '{uri}' {IMAGE} {id} sh -c 'echo out; echo err >&2'"))
    })?;
    let logged = t.sh(
        "sort '/tmp/new/a b.log'; cat /tmp/logged-stdout /tmp/logged-stderr /tmp/logged-call",
    )?;
    ensure_eq("the logs", logged.as_str(), "err\nout\nout\nerr\nk8s.io|to-logger|key|a b|")?;
    t.ensure_nothing_left()
}

fn failing_loggers(t: &Trial) -> Result<()> {
    let bundle = Bundle::new(t, "logged", "echo out")?;
    let tasks = Tasks::launch(t, Shim::Cgward, &bundle)?;
    let to = |uri: &str| CreateTaskRequest {
        stdout: uri.into(),
        stderr: uri.into(),
        ..bundle.request()
    };
    ensure_fails(tasks.create(&to("binary:///none")), "start the logger /none: No such file")?;
    ensure_fails(tasks.create(&to("binary-v2:///bin/true")), "without saying that it is ready")?;
    ensure_fails(tasks.create(&to("syslog:///dev/log")), "unknown scheme")?;
    t.ensure_nothing_left_of(&bundle.id)?;

    t.write_program(
        "/usr/local/bin/logger",
        format!("{LOGGER}echo $$ >/tmp/logger; /bin/sleep 1000"),
    )?;
    ensure_eq("the exit code", tasks.complete(&to("binary-v2:///usr/local/bin/logger"))?, 0)?;
    ensure_eq("the log", t.read("/tmp/logged-stdout")?.as_str(), "out")?;
    let logger = format!("/proc/{}/status", t.read("/tmp/logger")?);
    wait_until("a logger that ignores SIGTERM is gone", || Ok(t.read_optional(&logger)?.is_none()))
}

fn stdin(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let once = json!({"stdin": true, "stdin_once": true});
    let app = pod.container().with(once).sh("wc -l; exit 6").run()?;
    let piped = t.sh(format!("seq 40000 | crictl exec -i {} md5sum", app.id))?;
    ensure_eq("the digest of an exec's input", piped, t.sh("seq 40000 | md5sum")?)?;
    t.sh(format!("seq 3 | crictl attach -i {}", app.id))?;
    ensure_eq("the exit code at the end of the input", app.wait()?.code, 6)?;
    app.wait_for_log("3\n")
}

fn terminal(t: &Trial) -> Result<()> {
    let script = "while read -r line; do echo \"got $line\" $(stty size); done; exit 5";
    let bundle = Bundle::with(t, "terminal", script, json!({"process": {"terminal": true}}))?;
    let (id, path) = (&bundle.id, &bundle.path);
    t.sh(format!(
        "cd {path}; mkfifo in out exec-in exec-out
        for name in out exec-out; do (cat $name; echo closed) >$name.txt 2>&1 & done"
    ))?;
    let tasks = Tasks::launch(t, t.shim, &bundle)?;
    let (stdin, stdout) = (bundle.file("in"), bundle.file("out"));
    tasks.run(&CreateTaskRequest {
        terminal: true,
        stdin,
        stdout,
        stderr: String::new(),
        ..bundle.request()
    })?;
    tasks.resize(id, "", 100, 40)?;
    t.sh(format!("echo hello >{path}/in"))?;
    wait_for_file(t, &bundle.file("out.txt"), "got hello 40 100")?;

    // A client that goes away must not leave its shell behind.
    let (stdin, stdout) = (bundle.file("exec-in"), bundle.file("exec-out"));
    let shell = exec_request(id, "shell", &format!("echo open; {SLEEP}"));
    tasks.add_exec(&ExecProcessRequest { terminal: true, stdin, stdout, ..shell })?;
    tasks.start(id, "shell")?;
    wait_for_file(t, &bundle.file("exec-out.txt"), "open")?;
    tasks.close_stdin(id, "shell")?;
    ensure_eq("the exit code after a hang-up", tasks.wait(id, "shell")?, 129)?;
    wait_for_file(t, &bundle.file("exec-out.txt"), "closed")?;

    t.sh(format!("printf '\\004' >{path}/in"))?;
    ensure_eq("the exit code after Ctrl-D", tasks.wait(id, "")?, 5)?;
    wait_for_file(t, &bundle.file("out.txt"), "closed")?;
    tasks.delete(id, "")?;
    tasks.shut_down();
    t.ensure_nothing_left()
}
