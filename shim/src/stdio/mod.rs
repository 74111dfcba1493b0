//! A process's standard streams: prepared before the runtime runs, connected once it has
//! succeeded, and closed when the process is deleted.

mod console;
mod log_file;
mod logger;
pub(crate) mod pipe;
mod sink;
pub mod target;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;

use self::console::{Console, ConsoleSocket};
use self::logger::Logger;
use self::pipe::End;
use self::sink::Sink;
use self::target::{Target, fifo_path};
use crate::deadline::Deadline;
use crate::error::{Context, Result};

/// How long a delete waits for a slow reader to take the remaining output.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The streams that containerd asked for.
pub(crate) struct Request {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
    target: Target,
}

impl Request {
    pub fn new(stdin: &str, stdout: &str, stderr: &str, terminal: bool) -> Result<Self> {
        let target = Target::parse(stdout)?;
        Ok(Self {
            stdin: stdin.into(),
            stdout: stdout.into(),
            stderr: stderr.into(),
            terminal,
            target,
        })
    }
}

/// The container that the streams belong to, and the user who owns their pipes.
pub(crate) struct Owner<'a> {
    pub namespace: &'a str,
    pub id: &'a str,
    pub uid: u32,
    pub gid: u32,
    /// A directory with a path short enough for a socket.
    pub socket_directory: &'a Path,
}

/// What the runtime passes on to the process.
#[derive(Default)]
pub(crate) struct ProcessEnds {
    pub stdin: Option<OwnedFd>,
    pub stdout: Option<OwnedFd>,
    pub stderr: Option<OwnedFd>,
    pub console_socket: Option<PathBuf>,
}

/// The shim's ends of the streams. Copying starts only after the runtime has succeeded, so that a
/// failed launch does not write to the container's log.
pub(crate) struct PreparedStreams {
    route: Route,
    stdin_writer: Option<File>,
    logger: Option<Logger>,
}

enum Route {
    Pipes { input: Option<(End, End)>, outputs: Vec<(End, Sink)> },
    Terminal { socket: ConsoleSocket, input: Option<End>, output: Sink },
}

pub(crate) async fn prepare(
    request: &Request,
    owner: &Owner<'_>,
    deadline: Deadline,
) -> Result<(ProcessEnds, PreparedStreams)> {
    let (input, stdin_writer) = match request.stdin.as_str() {
        "" => (None, None),
        name => Some(pipe::open_input(&fifo_path(name)).with_context(|| format!("open {name}"))?)
            .unzip(),
    };
    let mut ends = ProcessEnds::default();
    let mut logger = None;
    let [stdout, stderr] = match &request.target {
        Target::Fifos if request.terminal => [Sink::named(&request.stdout, deadline).await?, None],
        Target::Fifos => [
            Sink::named(&request.stdout, deadline).await?,
            Sink::named(&request.stderr, deadline).await?,
        ],
        Target::File(path) => [
            Some(Sink::log_file(path, deadline).await?),
            Some(Sink::log_file(path, deadline).await?),
        ],
        Target::Logger(command) => {
            let (started, [stdout, stderr]) = Logger::start(command, owner, deadline).await?;
            logger = Some(started);
            if request.terminal {
                [Some(Sink::pipe(stdout).context("connect the logger")?), None]
            } else {
                (ends.stdout, ends.stderr) = (Some(stdout), Some(stderr));
                [None, None]
            }
        }
    };
    let route = if request.terminal {
        let socket =
            ConsoleSocket::bind(owner.socket_directory).context("listen for the terminal")?;
        ends.console_socket = Some(socket.path());
        Route::Terminal { socket, input, output: stdout.unwrap_or(Sink::Discard) }
    } else {
        create_pipes(input, [stdout, stderr], owner, &mut ends)
            .context("make the process's pipes")?
    };
    Ok((ends, PreparedStreams { route, stdin_writer, logger }))
}

fn create_pipes(
    fifo: Option<End>,
    sinks: [Option<Sink>; 2],
    owner: &Owner,
    ends: &mut ProcessEnds,
) -> std::io::Result<Route> {
    let mut input = None;
    if let Some(fifo) = fifo {
        let (reader, writer) = pipe::owned_by(owner)?;
        ends.stdin = Some(reader);
        input = Some((fifo, pipe::writing(writer)?));
    }
    let mut outputs = Vec::new();
    for (sink, end) in sinks.into_iter().zip([&mut ends.stdout, &mut ends.stderr]) {
        if let Some(sink) = sink {
            let (reader, writer) = pipe::owned_by(owner)?;
            *end = Some(writer);
            outputs.push((pipe::reading(reader)?, sink));
        }
    }
    Ok(Route::Pipes { input, outputs })
}

impl PreparedStreams {
    pub async fn connect(self, deadline: Deadline) -> Result<Streams> {
        let mut streams = Streams {
            copies: JoinSet::new(),
            draining: watch::Sender::new(()),
            console: Weak::new(),
            stdin_writer: self.stdin_writer,
            logger: self.logger,
        };
        match self.route {
            Route::Pipes { input, outputs } => {
                if let Some((fifo, pipe)) = input {
                    // This fails only if the process closes its stdin, which is not an error.
                    streams.copies.spawn(async move { drop(pipe::splice_all(&fifo, &pipe).await) });
                }
                for (pipe, mut sink) in outputs {
                    let draining = streams.draining.subscribe();
                    streams.copies.spawn(async move {
                        sink.copy_from(&pipe).await;
                        drop((pipe, draining));
                        sink.close().await;
                    });
                }
            }
            Route::Terminal { socket, input, mut output } => {
                let received =
                    deadline.timeout("the terminal's handover", socket.receive()).await?;
                let console = Arc::new(received.context("receive the terminal")?);
                streams.console = Arc::downgrade(&console);
                let draining = streams.draining.subscribe();
                streams.copies.spawn(async move {
                    console.relay(input, &mut output).await;
                    drop((console, draining));
                    output.close().await;
                });
            }
        }
        Ok(streams)
    }
}

/// The streams of a live process. Dropping them stops the copying.
pub(crate) struct Streams {
    copies: JoinSet<()>,
    /// Each copy holds a receiver for as long as it has output to deliver.
    draining: watch::Sender<()>,
    console: Weak<Console>,
    /// Keeps the stdin fifo from reaching end of file when an attached client disconnects.
    stdin_writer: Option<File>,
    logger: Option<Logger>,
}

impl Streams {
    /// Lets the process see the end of its input, once the client has closed its own end.
    pub fn close_stdin(&mut self) {
        self.stdin_writer = None;
    }

    pub fn resize(&self, columns: u32, rows: u32) -> Result<()> {
        let console = self.console.upgrade();
        console
            .map_or(Ok(()), |console| console.resize(columns, rows))
            .context("resize the terminal")
    }

    pub fn process_exited(&self) {
        if let Some(console) = self.console.upgrade() {
            console.hang_up();
        }
    }

    pub async fn close(mut self, deadline: Deadline) {
        let drained = tokio::time::timeout(DRAIN_TIMEOUT, self.draining.closed());
        if !matches!(deadline.timeout("", drained).await, Ok(Ok(()))) {
            log::warn!("closing a process's output before its end: unread, or held by a child");
        }
        self.copies.shutdown().await;
        if let Some(logger) = self.logger {
            logger.stop().await;
        }
    }
}
