//! The CPU that a shim spends on passing a container's output along.

use anyhow::Result;
use containerd_shim_protos::api::CreateTaskRequest;

use super::{SHIMS, cpu_milliseconds, interleave, table};
use crate::task::{Bundle, Tasks};
use crate::trial::Trial;

const OUTPUT_MIB: u32 = 256;

/// Read by `cat`: containerd would spend far longer on the log than either shim does.
pub fn measure(t: &Trial) -> Result<()> {
    let mut runs = 0;
    let samples = interleave(5, &SHIMS, |shim| {
        runs += 1;
        let script = format!("dd if=/dev/zero bs=32k count={} 2>/dev/null", OUTPUT_MIB * 32);
        let bundle = Bundle::new(t, &format!("output-{runs}"), &script)?;
        let [stdout, stderr] = ["out", "err"].map(|name| bundle.file(name));
        for fifo in [&stdout, &stderr] {
            t.sh(format!("mkfifo {fifo}; cat {fifo} >/dev/null 2>&1 &"))?;
        }
        let tasks = Tasks::launch_program(t, shim.program, &bundle)?;
        let request = bundle.request_with_runtime("crun")?;
        tasks.create(&CreateTaskRequest { stdout, stderr, ..request })?;
        let pid = tasks.connect("")?.shim_pid;
        let before = cpu_milliseconds(t, pid)?;
        tasks.start(&bundle.id, "")?;
        tasks.wait(&bundle.id, "")?;
        let spent = cpu_milliseconds(t, pid)? - before;
        tasks.delete(&bundle.id, "")?;
        tasks.shut_down();
        Ok(spent * 1024.0 / f64::from(OUTPUT_MIB))
    })?;
    table::row("Shim CPU per GiB of output, ms", Some(0.5), &samples);
    Ok(())
}
