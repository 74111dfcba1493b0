//! Keeps what has been read, so that one pass over a node reads it once.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

use crate::lock;

pub struct Memo<K, V>(Option<Mutex<BTreeMap<K, V>>>);

impl<K: Ord, V: Clone> Memo<K, V> {
    pub fn on() -> Self {
        Self(Some(Mutex::default()))
    }

    /// Keeps nothing.
    pub fn off() -> Self {
        Self(None)
    }

    /// A failure is not kept.
    pub fn or_read(&self, key: K, read: impl FnOnce() -> io::Result<V>) -> io::Result<V> {
        let Some(kept) = &self.0 else { return read() };
        if let Some(value) = lock(kept).get(&key) {
            return Ok(value.clone());
        }
        read().inspect(|value| drop(lock(kept).insert(key, value.clone())))
    }
}
