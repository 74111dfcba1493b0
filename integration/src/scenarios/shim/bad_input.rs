//! Malformed and oversized input: each gets a clear error, and the shim goes on.

use containerd_shim_protos::api::CreateTaskRequest;

use super::{SLEEP, ensure_fails};
use crate::prelude::*;
use crate::task::{Bundle, Tasks, any, exec_request};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("bad-input/requests", requests).on(&["v2"]),
    Scenario::fault("bad-input/under-a-page", under_a_page).long_on(&["v2", "v1"]),
];

fn under_a_page(t: &Trial) -> Result<()> {
    let pod = t.pod().run()?;
    let app = pod.container().memory(1).create()?;
    ensure_refused(app.start(), "verify", &["less than one page", "128Mi"])
        .is_the_fault_if("no refusal")?;
    t.ensure_nothing_left_of(&app.id)
}

fn requests(t: &Trial) -> Result<()> {
    let (good, bad) = (Bundle::new(t, "good", SLEEP)?, Bundle::new(t, "malformed", "exit 3")?);
    let tasks = Tasks::launch(t, Shim::Cgward, &good)?;
    let pid = tasks.run(&good.request())?;

    let with_options = |kind, value: Vec<u8>| CreateTaskRequest {
        options: Some(any(kind, value)).into(),
        ..bad.request()
    };
    let runc = "containerd.runc.v1.Options";
    for (request, words) in [
        (with_options(runc, vec![0xff; 9]), "runtime options: not a valid"),
        (with_options(runc, vec![0; 100_000]), "limit of 65536"),
        (with_options("other.Options", vec![8, 1]), "other.Options"),
        (bad.request_with_runtime("/none")?, r#"run "/none": No such file"#),
        (CreateTaskRequest { id: "../up".into(), ..bad.request() }, "the container id \"../up\""),
        (CreateTaskRequest { bundle: "here".into(), ..bad.request() }, "not an absolute path"),
        (CreateTaskRequest { stdout: "/none".into(), ..bad.request() }, "open /none"),
        (CreateTaskRequest { stdin: "/none".into(), ..bad.request() }, "open /none"),
    ] {
        ensure_fails(tasks.create(&request), words)?;
    }

    t.sh(format!("cd {}; mv config.json good.json", bad.path))?;
    for (script, words) in [
        ("true", "config.json: No such file"),
        ("head -c 99 good.json >config.json", "config.json is not valid JSON at line 1"),
        ("echo '{\"linux\":7}' >config.json", "wrong type at line 1"),
        ("head -c 99999 /dev/zero | tr '\\0' '[' >config.json", "config.json"),
        ("truncate -s 5G config.json", "limit of 16777216 bytes"),
        ("rm config.json; mkfifo config.json", "config.json is not valid JSON"),
    ] {
        t.sh(format!("cd {}; {script}", bad.path))?;
        ensure_fails(tasks.create(&bad.request()), words)?;
    }
    t.ensure_nothing_left_of(&bad.id)?;

    let mut exec = exec_request(&good.id, "garbled", "");
    exec.spec.mut_or_insert_default().value = b"{".into();
    ensure_fails(tasks.add_exec(&exec), "process spec is not valid JSON")?;
    ensure_fails(tasks.update(&good.id, "{"), "")?;

    // A broken configuration must not stop containers.
    t.sh(format!("cd {}; mv good.json config.json", bad.path))?;
    t.sh("mkdir -p /etc/cgward; truncate -s 5G /etc/cgward/config.toml")?;
    ensure_eq("the exit code", tasks.complete(&bad.request())?, 3)?;
    ensure_eq("the first container", tasks.state(&good.id, "")?.pid, pid)
}
