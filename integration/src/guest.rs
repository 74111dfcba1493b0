//! Commands, files and sockets in the running guest, through its agent (`guest/agent.rs`).

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};

use crate::trial::wait_for;

const BOOT_LIMIT: Duration = Duration::from_secs(600);
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

#[derive(Clone)]
pub struct Guest {
    port: u16,
    token: String,
    timeout: Duration,
}

#[derive(Debug, Default)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The output without its last newline, or an error that says what `command` printed.
    pub fn success(self, command: &str) -> Result<String> {
        let Self { code, stdout, stderr } = self;
        ensure!(code == 0, "`{command}` exited with {code}: {}", (stderr + &stdout).trim_end());
        Ok(stdout.trim_end_matches('\n').to_owned())
    }
}

/// `text` as one word of a shell command.
pub fn quote(text: impl AsRef<str>) -> String {
    format!("'{}'", text.as_ref().replace('\'', r"'\''"))
}

impl Guest {
    pub fn new(port: u16, token: String) -> Self {
        Self { port, token, timeout: Duration::from_secs(240) }
    }

    /// The same guest, with another timeout: a command fails if it prints nothing for that long.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Runs a script under `sh -e` and returns its output. It returns once the script's output is
    /// closed, so what stays in the background must redirect both streams.
    pub fn sh(&self, script: impl AsRef<str>) -> Result<String> {
        self.sh_with(script.as_ref(), &[])
    }

    /// As [`Self::sh`], with `$1` and so on set.
    pub fn sh_with(&self, script: &str, args: &[&str]) -> Result<String> {
        let title =
            script.lines().map(str::trim).find(|line| !line.is_empty() && *line != "#!/bin/sh");
        self.capture(&format!("set -e; {script}"), args, &[])?.success(title.unwrap_or_default())
    }

    /// Runs a script whose failure is an answer, not an error.
    pub fn try_sh(&self, script: impl AsRef<str>) -> Result<Output> {
        self.capture(script.as_ref(), &[], &[])
    }

    pub fn capture(&self, script: &str, args: &[&str], input: &[u8]) -> Result<Output> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let input = (!input.is_empty()).then(|| Box::new(io::Cursor::new(input.to_vec())) as _);
        let code = self.stream(script, args, input, &mut stdout, &mut stderr);
        let code = code.with_context(|| format!("running `{script:.200}` in the guest"))?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ok(Output { code, stdout: text(&stdout), stderr: text(&stderr) })
    }

    /// The output of a script that prints something other than text.
    pub fn bytes_from(&self, script: &str, args: &[&str]) -> Result<Vec<u8>> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let code = self.stream(script, args, None, &mut stdout, &mut stderr)?;
        ensure!(code == 0, "`{script}` exited with {code}: {}", String::from_utf8_lossy(&stderr));
        Ok(stdout)
    }

    /// Runs a script, passing its streams on as they flow, and returns its exit code.
    pub fn stream(
        &self,
        script: &str,
        args: &[&str],
        input: Option<Box<dyn Read + Send>>,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<i32> {
        // Half-closing the connection ends a script's input, but QEMU drops such a connection after
        // ten minutes of silence. A script without input reads /dev/null instead.
        let script = if input.is_some() { script } else { &format!("exec </dev/null; {script}") };
        let mut connection = self.request(&[&["run", script], args].concat())?;
        if let Some(mut input) = input {
            let mut writer = connection.try_clone()?;
            thread::spawn(move || {
                let _ = io::copy(&mut input, &mut writer);
                writer.shutdown(Shutdown::Write)
            });
        }
        loop {
            match self.read_frame(&mut connection)? {
                (b'o', data) => stdout.write_all(&data).and_then(|()| stdout.flush())?,
                (b'e', data) => stderr.write_all(&data)?,
                (_, code) => return Ok(i32::from(*code.first().context("no exit code")?)),
            }
        }
    }

    /// Each file's content without its last newline, or `None` where there is no such file.
    pub fn read_all(&self, paths: &[impl AsRef<str>]) -> Result<Vec<Option<String>>> {
        let paths: Vec<_> = paths.iter().map(AsRef::as_ref).collect();
        let mut connection = self.request(&[&["read"], &paths[..]].concat())?;
        let read = |path| {
            let (tag, data) = self.read_frame(&mut connection)?;
            let text = String::from_utf8_lossy(&data);
            // A cgroup that is removed between the open and the read gives ENODEV.
            let has_vanished = text.ends_with("(os error 19)");
            ensure!(tag != b'e' || has_vanished, "reading {path} in the guest: {text}");
            Ok((tag == b'o').then(|| text.trim_end_matches('\n').to_owned()))
        };
        paths.iter().map(read).collect()
    }

    pub fn read_optional(&self, path: impl AsRef<str>) -> Result<Option<String>> {
        Ok(self.read_all(&[path])?.pop().flatten())
    }

    pub fn read(&self, path: impl AsRef<str>) -> Result<String> {
        let path = path.as_ref();
        self.read_optional(path)?.with_context(|| format!("the guest has no {path}"))
    }

    /// Replaces a regular file, creating its directory.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        self.replace(path, content.as_ref(), "644")
    }

    pub fn write_program(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        self.replace(path, content.as_ref(), "755")
    }

    fn replace(&self, path: &str, content: &[u8], mode: &str) -> Result<()> {
        let script = r#"install -D -m "$2" /dev/stdin "$1.new" && exec mv "$1.new" "$1""#;
        self.capture(script, &[path, mode], content)?.success(&format!("write {path}")).map(drop)
    }

    /// Serves the guest's socket `remote` at `local` until the returned value is dropped.
    pub fn forward(&self, remote: &str, local: &Path) -> Result<Forward> {
        let listener = UnixListener::bind(local)?;
        let forward = Forward(std::os::fd::OwnedFd::from(listener.try_clone()?).into());
        let (guest, remote) = (self.clone(), remote.to_owned());
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let Ok(server) = guest.request(&["connect", &remote]) else { continue };
                thread::spawn(move || {
                    let _ = server.set_read_timeout(None);
                    thread::scope(|scope| {
                        scope.spawn(|| {
                            let _ = io::copy(&mut &client, &mut &server);
                            server.shutdown(Shutdown::Write)
                        });
                        let _ = io::copy(&mut &server, &mut &client);
                        client.shutdown(Shutdown::Both)
                    })
                });
            }
        });
        Ok(forward)
    }

    /// Reboots in an orderly way, and returns when the node is up again.
    pub fn reboot(&self) -> Result<()> {
        let before = self.read(BOOT_ID)?;
        self.sh("systemctl --no-block reboot")?;
        self.wait_for_boot(Some(&before))
    }

    pub(crate) fn wait_for_boot(&self, earlier_boot: Option<&str>) -> Result<()> {
        let impatient = self.with_timeout(Duration::from_secs(2));
        wait_for(BOOT_LIMIT, "the guest boots", || {
            Ok(impatient.read(BOOT_ID).is_ok_and(|boot| Some(boot.as_str()) != earlier_boot))
        })?;
        self.sh(include_str!("../guest/tools/wait-for-boot.sh")).map(drop)
    }

    /// A guest's clock stands still while it is saved or paused.
    pub(crate) fn set_clock(&self) -> Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
        self.sh(format!("exec date -s @{now:.3}")).map(drop)
    }

    fn request(&self, fields: &[&str]) -> Result<TcpStream> {
        // QEMU listens with a backlog of one, and a dropped SYN costs a second.
        static CONNECTING: Mutex<()> = Mutex::new(());
        let turn = CONNECTING.lock();
        let mut connection = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        connection.set_nodelay(true)?;
        connection.set_read_timeout(Some(self.timeout))?;
        connection.read_exact(&mut [0]).context("the guest's agent does not answer")?;
        drop(turn);
        let mut message = (fields.len() as u32 + 1).to_be_bytes().to_vec();
        for field in [self.token.as_str()].iter().chain(fields) {
            message.extend((field.len() as u32).to_be_bytes());
            message.extend(field.as_bytes());
        }
        connection.write_all(&message)?;
        Ok(connection)
    }

    fn read_frame(&self, connection: &mut TcpStream) -> Result<(u8, Vec<u8>)> {
        let mut header = [0; 5];
        match connection.read_exact(&mut header) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                bail!("no answer in {} s", self.timeout.as_secs())
            }
            result => result.context("the guest closed the connection")?,
        }
        let [tag, length @ ..] = header;
        let mut data = vec![0; u32::from_be_bytes(length) as usize];
        connection.read_exact(&mut data)?;
        Ok((tag, data))
    }
}

/// The listening socket of [`Guest::forward`]. Shutting it down ends the thread that accepts.
pub struct Forward(std::os::unix::net::UnixStream);

impl Drop for Forward {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
