//! How the thread that talks to containerd reaches the worker and the agent.

use std::cell::RefCell;

use cgward_nri::Changes;
use cgward_nri::api::{Event, Notice};
use tokio::sync::{mpsc, oneshot, watch};

use super::waiting::Waiting;
use super::{Args, Health};

pub(super) enum Job {
    Call(Box<Call>),
    /// The container with this id has ended.
    Forget(String),
    AdoptAll,
    /// Why the plugin is not connected, or `None` once it is.
    Publish(Option<Waiting>),
    Finish(oneshot::Sender<()>),
}

pub(super) struct Call {
    pub event: Event,
    pub notice: Notice,
    pub sees_unified: bool,
    pub reply: Reply,
}

/// The changes to make, or why the container is refused.
pub(super) type Reply = oneshot::Sender<Result<Changes, String>>;

pub(super) struct Link {
    pub args: Args,
    pub jobs: mpsc::UnboundedSender<Job>,
    pub health: watch::Sender<Health>,
    reported: RefCell<Option<Waiting>>,
}

impl Link {
    pub fn new(
        args: Args,
        jobs: mpsc::UnboundedSender<Job>,
        health: watch::Sender<Health>,
    ) -> Self {
        Self { args, jobs, health, reported: RefCell::default() }
    }

    /// `None` once it is connected.
    pub fn report(&self, waiting: Option<Waiting>) {
        if self.reported.replace(waiting.clone()) != waiting {
            let _ = self.jobs.send(Job::Publish(waiting));
        }
    }
}
