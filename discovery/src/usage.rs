//! Tells a source that cannot watch everything which services carry traffic.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Debug, Clone)]
pub struct Usage {
    shared: Arc<Mutex<Shared>>,
    reader: Arc<Reader>,
}

#[derive(Debug, Default)]
struct Shared {
    marked: Vec<Arc<Mark>>,
    readers: Vec<Arc<Reader>>,
}

#[derive(Debug, Default)]
struct Reader {
    unread: Mutex<HashSet<String>>,
    woken: Notify,
}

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
    /// Unlike a clone, it learns of every use whatever other readers take.
    pub(crate) fn another_reader(&self) -> Self {
        Self::reading(self.shared.clone())
    }

    fn reading(shared: Arc<Mutex<Shared>>) -> Self {
        let reader = Arc::<Reader>::default();
        shared.lock().readers.push(reader.clone());
        Self { shared, reader }
    }

    pub fn marker(&self, service: &str) -> UseMarker {
        UseMarker {
            usage: self.clone(),
            mark: Arc::new(Mark {
                service: service.to_owned(),
                set: AtomicBool::new(false),
            }),
        }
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

/// Held by whoever sends traffic to one service.
#[derive(Debug, Clone)]
pub struct UseMarker {
    usage: Usage,
    mark: Arc<Mark>,
}

impl UseMarker {
    /// Meant for every request: nearly always a single atomic load.
    pub fn mark(&self) {
        let set = &self.mark.set;
        if !set.load(Ordering::Relaxed) && !set.swap(true, Ordering::Relaxed) {
            let Shared { marked, readers } = &mut *self.usage.shared.lock();
            // With no source reading the marks, those of forgotten services would pile up.
            if marked.len() == marked.capacity() {
                marked.retain(|mark| Arc::strong_count(mark) > 1);
            }
            marked.push(self.mark.clone());
            readers.iter().for_each(|reader| reader.woken.notify_one());
        }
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
