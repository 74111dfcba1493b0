//! The QEMU process, and its monitor.
//!
//! A guest's memory is a file. The first boot writes to it; every later start maps it privately and
//! discards its disk writes, so that restoring a node reads only the pages that get used.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::Ingredients;
use crate::cache::{self, output_of};
use crate::guest::Guest;
use crate::nodes::Node;
use crate::trial::wait_until;

const MEMORY: &str = "3G";
pub const CONSOLE: &str = "console";

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Boot,
    Restore,
}

/// Some sandboxes offer a `/dev/kvm` that hangs a Linux guest. Their CPUs lack these flags.
fn kvm_is_usable() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    env::var_os("CGWARD_LAB_EMULATE").is_none()
        && cpuinfo.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && fs::File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

pub fn program() -> Result<PathBuf> {
    Ok(cache::QEMU.build()?.join("qemu"))
}

/// Saved state is only good for the QEMU that wrote it.
pub fn identity() -> Result<String> {
    output_of(Command::new(program()?).arg("--version"))
}

pub fn hardware(node: &Node) -> Vec<String> {
    let emulator = if node.one_host_thread { "tcg,thread=single" } else { "tcg,thread=multi" };
    let accelerator = if kvm_is_usable() { "kvm" } else { emulator };
    // The plainest CPU emulates fastest, and fixed addresses let translated code be reused.
    let machine = format!(
        "-nodefaults -display none -machine pc,memory-backend=ram -accel {accelerator} \
         -cpu qemu64 -smp 2 -m {MEMORY} -device virtio-rng-pci \
         -device virtio-blk-pci,drive=root -device virtio-blk-pci,drive=null \
         -blockdev null-co,node-name=null,size=1073741824,read-zeroes=on \
         -device virtio-net-pci,netdev=net,romfile= \
         -netdev user,id=net,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:0-:7000 -append"
    );
    let kernel = format!(
        "root=/dev/vda rw init=/lab/init console=ttyS0 quiet net.ifnames=0 mitigations=off \
         norandmaps init_on_alloc=0 audit=0 apparmor=0 nowatchdog no_timer_check tsc=reliable \
         cryptomgr.notests {}",
        node.kernel_arguments
    );
    machine.split_whitespace().map(str::to_owned).chain([kernel]).collect()
}

pub struct Qemu {
    monitor: BufReader<UnixStream>,
}

impl Qemu {
    pub fn start(run_dir: &Path, node: &Ingredients, state: &Path, start: Start) -> Result<Self> {
        let escaped = |path: &Path| path.display().to_string().replace(',', ",,");
        let (shared, discard) = if start == Start::Boot { ("on", "off") } else { ("off", "on") };
        let (state_dir, run) = (escaped(state), escaped(run_dir));
        let log = run_dir.join("qemu.log");
        let mut command = Command::new(program()?);
        command.current_dir(state).env("TMPDIR", run_dir).args(hardware(node.node));
        command.arg("-kernel").arg(node.base.join("vmlinuz"));
        command.arg("-initrd").arg(node.base.join("initrd.img"));
        command.arg("-object").arg(format!(
            "memory-backend-file,id=ram,size={MEMORY},mem-path={state_dir}/memory,share={shared}"
        ));
        command.arg("-drive").arg(format!(
            "if=none,id=root,format=raw,cache=unsafe,snapshot={discard},file={state_dir}/disk.img"
        ));
        command.arg("-serial").arg(format!("file:{}", run_dir.join(CONSOLE).display()));
        command.arg("-qmp").arg(format!("unix:{run}/monitor,server=on,wait=off"));
        if start == Start::Restore {
            command.args(["-incoming", "defer"]);
        }
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(fs::File::create(&log)?);
        let mut child = command.spawn().context("starting QEMU")?;

        let mut attached = None;
        wait_until("QEMU opens its monitor", || {
            ensure!(child.try_wait()?.is_none(), "QEMU failed: {}", fs::read_to_string(&log)?);
            attached = Self::attach(run_dir);
            Ok(attached.is_some())
        })?;
        thread::spawn(move || child.wait());
        let mut qemu = attached.context("no monitor")?;
        let capabilities = json!([{"capability": "x-ignore-shared", "state": true}]);
        qemu.execute("migrate-set-capabilities", json!({"capabilities": capabilities}))?;
        if start == Start::Restore {
            qemu.execute("migrate-incoming", json!({"uri": "exec:cat devices"}))?;
            let loaded = qemu.wait_for_migration();
            loaded.with_context(|| fs::read_to_string(&log).unwrap_or_default())?;
        }
        Ok(qemu)
    }

    /// The running QEMU, if there is one. Its monitor serves one client at a time.
    pub fn attach(run_dir: &Path) -> Option<Self> {
        let socket = UnixStream::connect(run_dir.join("monitor")).ok()?;
        socket.set_read_timeout(Some(Duration::from_secs(120))).ok()?;
        let mut qemu = Self { monitor: BufReader::new(socket) };
        qemu.execute("qmp_capabilities", json!({})).ok()?;
        Some(qemu)
    }

    pub fn guest(&mut self, state: &Path) -> Result<Guest> {
        let table =
            self.execute("human-monitor-command", json!({"command-line": "info usernet"}))?;
        let row = table.as_str().and_then(|rows| rows.lines().find(|r| r.contains("HOST_FORWARD")));
        let port = row.and_then(|row| row.split_whitespace().nth(3)?.parse().ok());
        let port = port.with_context(|| format!("no forwarded port in {table}"))?;
        Ok(Guest::new(port, fs::read_to_string(state.join("token"))?))
    }

    pub fn resume(&mut self, state: &Path) -> Result<Guest> {
        self.execute("cont", json!({}))?;
        let guest = self.guest(state)?;
        guest.set_clock()?;
        Ok(guest)
    }

    pub fn pause(&mut self) -> Result<()> {
        self.execute("stop", json!({})).map(drop)
    }

    pub fn save(&mut self) -> Result<()> {
        self.pause()?;
        self.execute("migrate", json!({"uri": "exec:cat >devices"}))?;
        self.wait_for_migration()
    }

    pub fn quit(mut self) -> Result<()> {
        // QEMU may exit before it answers; the end of the stream is what counts.
        let _ = self.execute("quit", json!({}));
        match io::copy(&mut self.monitor, &mut io::sink()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!("QEMU does not quit"),
            _ => Ok(()),
        }
    }

    fn wait_for_migration(&mut self) -> Result<()> {
        wait_until("QEMU has transferred the guest's state", || {
            let migration = self.execute("query-migrate", json!({}))?;
            ensure!(migration["status"] != "failed", "QEMU: {migration}");
            Ok(migration["status"] == "completed")
        })
    }

    fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments}).to_string();
        self.monitor.get_mut().write_all(request.as_bytes())?;
        for line in (&mut self.monitor).lines() {
            let mut message: Value = serde_json::from_str(&line?)?;
            ensure!(message["error"].is_null(), "QEMU {command}: {}", message["error"]["desc"]);
            if let Some(answer) = message.get_mut("return") {
                return Ok(answer.take());
            }
        }
        bail!("QEMU exited during {command}")
    }
}
