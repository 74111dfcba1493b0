//! One process of a container, its init or an exec: its status, its exit and its stdio.

use std::sync::Mutex;

use containerd_shim_protos::api::{DeleteResponse, Status};
use protobuf::MessageField;
use protobuf::well_known_types::timestamp::Timestamp;
use tokio::sync::{MutexGuard, watch};

use crate::deadline::Deadline;
use crate::error::Result;
use crate::reaper::Exit;
use crate::stdio::{Request, Streams};
use crate::sync::lock;

pub struct Process {
    pub stdio: Request,
    state: watch::Sender<State>,
    streams: Mutex<Attachment>,
    /// Held while the process is started, so that its exit event never precedes its start event.
    starting: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, Debug)]
pub struct State {
    pub status: Status,
    /// Zero until the runtime has made the process.
    pub pid: i32,
    /// The process is gone, though its exit may not have been published yet.
    pub is_reaped: bool,
    pub exit: Option<Exit>,
    /// The last attempt to start it failed, so no exit is to be waited for.
    pub has_failed_to_start: bool,
}

#[derive(Default)]
struct Attachment {
    streams: Option<Streams>,
    /// Remembered because a client may close an exec's stdin before it starts the exec.
    is_stdin_closed: bool,
}

impl State {
    pub fn exit_status(&self) -> u32 {
        self.exit.map_or(0, |exit| exit.status)
    }

    pub fn exited_at(&self) -> MessageField<Timestamp> {
        self.exit.map(|exit| exit.at.into()).into()
    }

    pub fn name(&self) -> &'static str {
        match self.status {
            Status::CREATED => "created",
            Status::RUNNING => "running",
            Status::PAUSING => "pausing",
            Status::PAUSED => "paused",
            Status::STOPPED => "stopped",
            Status::UNKNOWN => "unknown",
        }
    }
}

impl Process {
    pub fn new(stdio: Request) -> Self {
        let state = State {
            status: Status::CREATED,
            pid: 0,
            is_reaped: false,
            exit: None,
            has_failed_to_start: false,
        };
        Self {
            stdio,
            state: watch::Sender::new(state),
            streams: Mutex::default(),
            starting: tokio::sync::Mutex::default(),
        }
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub async fn lock_start(&self) -> MutexGuard<'_, ()> {
        self.starting.lock().await
    }

    pub fn attach(&self, pid: i32, mut streams: Streams) {
        let mut attachment = lock(&self.streams);
        if attachment.is_stdin_closed {
            streams.close_stdin();
        }
        attachment.streams = Some(streams);
        self.state.send_modify(|state| state.pid = pid);
    }

    /// Has no effect once the process has stopped.
    pub fn set_status(&self, status: Status) {
        self.state.send_modify(|state| {
            if state.exit.is_none() {
                state.status = status;
            }
        });
    }

    pub fn set_failed_to_start(&self, has_failed: bool) {
        self.state.send_modify(|state| state.has_failed_to_start = has_failed);
    }

    pub fn mark_reaped(&self) {
        self.state.send_modify(|state| state.is_reaped = true);
        if let Some(streams) = &lock(&self.streams).streams {
            streams.process_exited();
        }
    }

    /// Records the exit and wakes the `Wait` calls. An exit that is already recorded is kept.
    pub fn stop(&self, exit: Exit) {
        self.state.send_modify(|state| {
            state.status = Status::STOPPED;
            state.is_reaped = true;
            state.exit.get_or_insert(exit);
        });
    }

    pub async fn stopped(&self) -> State {
        let has_ended = |state: &State| state.exit.is_some() || state.has_failed_to_start;
        let _ = self.state.subscribe().wait_for(has_ended).await;
        self.state()
    }

    pub fn close_stdin(&self) {
        let mut attachment = lock(&self.streams);
        attachment.is_stdin_closed = true;
        if let Some(streams) = &mut attachment.streams {
            streams.close_stdin();
        }
    }

    pub fn resize(&self, columns: u32, rows: u32) -> Result<()> {
        lock(&self.streams).streams.as_ref().map_or(Ok(()), |streams| streams.resize(columns, rows))
    }

    /// Delivers the remaining output, closes the streams and builds the answer to `Delete`.
    pub async fn finish_deletion(&self, deadline: Deadline) -> DeleteResponse {
        // A process that was never started has no exit yet, but `Wait` calls may be waiting for
        // one.
        self.stop(Exit::now(0));
        let streams = lock(&self.streams).streams.take();
        if let Some(streams) = streams {
            streams.close(deadline).await;
        }
        let state = self.state();
        DeleteResponse {
            pid: state.pid.cast_unsigned(),
            exit_status: state.exit_status(),
            exited_at: state.exited_at(),
            ..DeleteResponse::default()
        }
    }
}
