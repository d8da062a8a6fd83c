//! Tells a source that cannot watch everything which services carry traffic.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Debug, Clone, Default)]
pub struct Usage(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    marked: Mutex<Vec<Arc<Mark>>>,
    woken: Notify,
}

#[derive(Debug)]
struct Mark {
    service: String,
    set: AtomicBool,
}

impl Usage {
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
        self.0.woken.notified().await;
    }

    /// The services used since the last call. Each call costs a busy service one short lock.
    pub fn take(&self) -> HashSet<String> {
        let marks = std::mem::take(&mut *self.0.marked.lock());
        let clear = |mark: &Arc<Mark>| {
            mark.set.store(false, Ordering::Relaxed);
            mark.service.clone()
        };
        marks.iter().map(clear).collect()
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
            let mut marked = self.usage.0.marked.lock();
            // With no source reading the marks, those of forgotten services would pile up.
            if marked.len() == marked.capacity() {
                marked.retain(|mark| Arc::strong_count(mark) > 1);
            }
            marked.push(self.mark.clone());
            self.usage.0.woken.notify_one();
        }
    }
}
