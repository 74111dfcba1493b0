//! What the tasks of the plugin's containers share.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use cgward_guard::lifecycle::PluginGuard;
use cgward_host::LiveHost;
use cgward_inventory::Sources;
use cgward_node::daemons::Daemons;
use tokio::sync::Semaphore;

pub(super) struct Shared {
    pub guard: PluginGuard,
    /// Containers are adopted one at a time, so that a call never queues behind many of them.
    pub adoptions: Semaphore,
    address: Option<PathBuf>,
    sources: RefCell<Option<Rc<Sources>>>,
}

impl Shared {
    pub fn new(enforces: bool, address: Option<PathBuf>) -> Self {
        let guard = PluginGuard::new(Arc::new(LiveHost::SHIM), enforces);
        Self { guard, adoptions: Semaphore::new(1), address, sources: RefCell::default() }
    }

    pub async fn sources(&self) -> Rc<Sources> {
        if let Some(known) = self.sources.borrow().clone() {
            return known;
        }
        let found = Sources::new(&LiveHost::SHIM, Daemons::find(self.address.as_deref())).await;
        self.sources.borrow_mut().insert(Rc::new(found)).clone()
    }

    /// After a call has failed, the next one finds containerd and connects anew.
    pub fn disconnect(&self) {
        self.sources.take();
    }
}
