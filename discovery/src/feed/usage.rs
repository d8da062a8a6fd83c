//! Tells sources which services carry traffic, and tells requests whether a list is fresh.
//!
//! Each request sets its service's [`UseMarker`]. A source that cannot watch every service reads
//! the marks through [`Usage`], and gives its watches to the busiest.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::freshness::{Freshness, ListScope};

/// A reader of the set of services that requests have used.
#[derive(Debug, Clone)]
pub struct Usage {
    shared: Arc<Mutex<Shared>>,
    reader: Arc<Reader>,
}

#[derive(Debug, Default)]
struct Shared {
    marked: Vec<Arc<Mark>>,
    readers: Vec<Arc<Reader>>,
    freshness: HashMap<String, Weak<Freshness>>,
}

/// The services that one reader has yet to take.
#[derive(Debug, Default)]
struct Reader {
    unread: Mutex<HashSet<String>>,
    woken: Notify,
}

/// A flag that the first request to a service sets, and that a reader clears.
#[derive(Debug)]
struct Mark {
    service: String,
    set: AtomicBool,
}

impl Default for Usage {
    fn default() -> Self {
        Self::reading(Arc::default())
    }
}

impl Usage {
    /// A second reader. Unlike a clone, it learns of every use, whatever other readers take.
    pub(crate) fn another_reader(&self) -> Self {
        Self::reading(self.shared.clone())
    }

    fn reading(shared: Arc<Mutex<Shared>>) -> Self {
        let reader = Arc::<Reader>::default();
        shared.lock().readers.push(reader.clone());
        Self { shared, reader }
    }

    /// A marker for the requests to `service`.
    pub fn marker(&self, service: &str) -> UseMarker {
        UseMarker {
            usage: self.clone(),
            mark: Arc::new(Mark {
                service: service.to_owned(),
                set: AtomicBool::new(false),
            }),
            freshness: self.freshness(service),
        }
    }

    /// The one [`Freshness`] that a service's sources and its requests share.
    pub(crate) fn freshness(&self, service: &str) -> Arc<Freshness> {
        let all = &mut self.shared.lock().freshness;
        if let Some(freshness) = all.get(service).and_then(Weak::upgrade) {
            return freshness;
        }
        // Forgotten services are cleared away before the map grows.
        if all.len() == all.capacity() {
            all.retain(|_, freshness| freshness.strong_count() > 0);
        }
        let freshness = Arc::new(Freshness::new(service));
        all.insert(service.to_owned(), Arc::downgrade(&freshness));
        freshness
    }

    /// Waits until some service is used. Returns at once if one was since the last `take`.
    pub async fn marked(&self) {
        self.reader.woken.notified().await;
    }

    /// The services used since the last call. Each call costs a busy service one short lock.
    pub fn take(&self) -> HashSet<String> {
        let mut shared = self.shared.lock();
        for mark in std::mem::take(&mut shared.marked) {
            mark.set.store(false, Ordering::Relaxed);
            for reader in &shared.readers {
                reader.unread.lock().insert(mark.service.clone());
            }
        }
        std::mem::take(&mut self.reader.unread.lock())
    }
}

/// The handle through which requests mark one service as used, and wait for its list to be fresh.
#[derive(Debug, Clone)]
pub struct UseMarker {
    usage: Usage,
    mark: Arc<Mark>,
    freshness: Arc<Freshness>,
}

impl UseMarker {
    /// Marks the service as used. This is nearly always a single atomic load, so every request can
    /// call it.
    pub fn mark(&self) {
        let set = &self.mark.set;
        if !set.load(Ordering::Relaxed) && !set.swap(true, Ordering::Relaxed) {
            let Shared {
                marked, readers, ..
            } = &mut *self.usage.shared.lock();
            // With no source reading the marks, those of forgotten services would pile up.
            if marked.len() == marked.capacity() {
                marked.retain(|mark| Arc::strong_count(mark) > 1);
            }
            marked.push(self.mark.clone());
            readers.iter().for_each(|reader| reader.woken.notify_one());
        }
    }

    /// Whether a request that came at `arrival` may go out on the instances that are known.
    /// Meant for every request: it takes no lock.
    pub fn is_fresh(&self, arrival: Instant, scope: ListScope) -> bool {
        self.freshness.is_fresh(arrival.into(), scope)
    }

    /// Has the service read again, and returns when the feed's consumer has applied the result. The
    /// wait lasts half a second at most; the source then lists a problem.
    pub async fn wait_until_fresh(&self, arrival: Instant, scope: ListScope) {
        self.freshness.wait(arrival.into(), scope).await;
    }

    /// Reports a sign that the known instances are out of date, such as a refused connection.
    pub fn expire(&self) {
        self.freshness.expire();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_reader_learns_of_a_use_once() {
        let first = Usage::default();
        let second = first.another_reader();
        first.marker("shop").mark();
        for reader in [first, second] {
            reader.marked().await;
            assert_eq!(reader.take(), ["shop".to_owned()].into());
            assert!(reader.take().is_empty());
        }
    }
}
