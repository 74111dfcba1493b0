//! Hears from containerd of each task that starts or ends.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cgward_proto::containerd::{Containerd, TaskEvent, TaskEvents};
use cgward_proto::grpc::{Channel, Error};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

/// `None` stands for a gap, in which events were lost.
type Heard = Option<TaskEvent>;

const RECONNECT_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub struct Subscription {
    pub socket: PathBuf,
    changes: mpsc::UnboundedReceiver<Heard>,
    listener: JoinHandle<()>,
}

impl Subscription {
    pub fn start(socket: &Path) -> Self {
        let (sender, changes) = mpsc::unbounded_channel();
        let listener = tokio::spawn(listen(socket.to_owned(), sender));
        Self { socket: socket.to_owned(), changes, listener }
    }

    pub async fn next(&mut self) -> Heard {
        match self.changes.recv().await {
            Some(change) => change,
            None => std::future::pending().await,
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn listen(socket: PathBuf, changes: mpsc::UnboundedSender<Heard>) {
    let (mut has_gap, mut pause) = (false, RECONNECT_PAUSE);
    loop {
        let Ok(mut events) = subscribe(&socket).await else {
            has_gap = true;
            sleep(RECONNECT_PAUSE).await;
            continue;
        };
        if has_gap {
            let _ = changes.send(None);
        }
        let began = Instant::now();
        while let Ok(event) = events.next().await {
            let _ = changes.send(Some(event));
        }
        has_gap = true;
        let _ = changes.send(None);
        // A containerd that ends each stream at once must not cause one full pass after another.
        let is_brief = began.elapsed() < RECONNECT_PAUSE;
        pause = if is_brief { (2 * pause).min(LONGEST_PAUSE) } else { RECONNECT_PAUSE };
        sleep(pause).await;
    }
}

async fn subscribe(socket: &Path) -> Result<TaskEvents, Error> {
    let containerd = Containerd(Channel::connect(socket).await?);
    let events = containerd.task_events().await?;
    // containerd does not confirm a subscription, so this shows that it serves the connection.
    containerd.version().await.map(|_| events)
}
