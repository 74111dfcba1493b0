//! The command line that containerd uses: `start`, `delete` and `-info`.

mod daemon;
mod delete;
pub mod handshake;
mod info;
mod placement;
mod signals;
pub(crate) mod socket;
mod start;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;
use std::time::Duration;

use containerd_shim::Flags;

use crate::error::{Code, Context, Error, Result};
use crate::reaper;

/// The default is large enough for the kernel to back it with a huge page.
pub(crate) const THREAD_STACK_SIZE: usize = 512 << 10;
const NAME: &str = env!("CARGO_PKG_NAME");
const VERSION: &str = env!("CARGO_PKG_VERSION");
const INPUT_SIZE_LIMIT: usize = 1 << 20;
const MISUSE: u8 = 64;

const USAGE: &str = "\
A containerd runtime shim that keeps cgroups consistent. containerd runs it; to set
that up, run `cgward install`.

Usage:
  containerd-shim-cgward-v2 -namespace NS -id ID -address SOCKET [-debug] start
  containerd-shim-cgward-v2 -namespace NS -id ID [-bundle DIR] delete
  containerd-shim-cgward-v2 -info | -version | -help
";

enum Action {
    Start,
    Delete,
    Info,
    Print(String),
}

pub fn main() -> ExitCode {
    signals::survive_stray_signals();
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let (action, flags) = match parse(&arguments) {
        Ok(parsed) => parsed,
        Err(error) => {
            let _ = write!(io::stderr(), "{NAME}: {error}\n\n{USAGE}");
            return ExitCode::from(MISUSE);
        }
    };
    let outcome = match action {
        Action::Start => start::run(flags),
        Action::Delete => delete::run(&flags),
        Action::Info => info::run(),
        Action::Print(text) => reply(text.as_bytes()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "{NAME}: {error}");
            ExitCode::FAILURE
        }
    }
}

fn parse(arguments: &[OsString]) -> Result<(Action, Flags)> {
    if arguments.first().is_some_and(|first| ["-h", "-help", "--help"].iter().any(|h| first == h)) {
        return Ok((Action::Print(USAGE.into()), Flags::default()));
    }
    let flags = containerd_shim::parse(arguments).map_err(Error::invalid)?;
    let action = match flags.action.as_str() {
        _ if flags.version => Action::Print(format!("{NAME} {VERSION}\n")),
        _ if flags.info => Action::Info,
        "start" => Action::Start,
        "delete" => Action::Delete,
        "" => return Err(Error::invalid("no action given")),
        other => return Err(Error::invalid(format_args!("unknown action {other:?}"))),
    };
    if matches!(action, Action::Start | Action::Delete) {
        check_identifier("-namespace", &flags.namespace)?;
        check_identifier("-id", &flags.id)?;
    }
    Ok((action, flags))
}

/// An id or a namespace becomes a directory name and an argument of runc, so it must not look like
/// a path or a flag.
pub(crate) fn check_identifier(what: &str, value: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte);
    if (1..=255).contains(&value.len())
        && !value.starts_with(['-', '.'])
        && value.bytes().all(allowed)
    {
        return Ok(());
    }
    let shown: String = value.chars().take(80).collect();
    let rule = "1 to 255 letters, digits or `_+-.`, and not start with `-` or `.`";
    Err(Error::new(Code::INVALID_ARGUMENT, format_args!("{what} {shown:?} must be {rule}")))
}

fn read_input() -> Result<Vec<u8>> {
    let mut input = Vec::new();
    if !io::stdin().is_terminal() {
        let mut bounded = io::stdin().take(INPUT_SIZE_LIMIT as u64 + 1);
        bounded.read_to_end(&mut input).context("read standard input")?;
    }
    if input.len() > INPUT_SIZE_LIMIT {
        let limit = INPUT_SIZE_LIMIT;
        return Err(Error::invalid(format_args!("the input is over the limit of {limit} bytes")));
    }
    Ok(input)
}

fn reply(bytes: &[u8]) -> Result<()> {
    let mut output = io::stdout();
    output.write_all(bytes).and_then(|()| output.flush()).context("write the reply")
}

/// The event loop has one thread. Calls that can block, such as mounts and writes to a log file,
/// get threads that exit when idle. Each stream has at most one write in progress, so their number
/// needs no limit of ours, and with one a stalled log disk would hold up the pod's mounts.
pub(crate) fn event_loop() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_stack_size(THREAD_STACK_SIZE)
        .thread_keep_alive(Duration::from_millis(200))
        .max_io_events_per_tick(32)
        .build()
}

/// Runs `work` on this thread, and reaps child processes meanwhile.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = event_loop().context("start the event loop")?;
    let outcome = runtime.block_on(async {
        reaper::start().context("become a subreaper")?;
        work.await
    });
    runtime.shutdown_background();
    outcome
}
