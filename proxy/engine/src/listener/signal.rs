//! An event that happens once, and that every connection waits for.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Context;

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// Tokio's own signals take a shared lock each time that they are polled. This one takes it once for
/// each connection, and then only reads a flag.
#[derive(Debug, Default)]
pub struct Signal {
    has_fired: AtomicBool,
    notify: Notify,
}

impl Signal {
    pub fn fire(&self) {
        self.has_fired.store(true, SeqCst);
        self.notify.notify_waiters();
    }

    pub async fn fired(&self) {
        let notified = self.notify.notified();
        if !self.has_fired.load(SeqCst) {
            notified.await;
        }
    }

    pub(super) fn watch(&self) -> SignalWatch<'_> {
        SignalWatch {
            signal: self,
            registration: None,
        }
    }
}

/// A watch must stay in the task that first polls it.
pub(super) struct SignalWatch<'a> {
    signal: &'a Signal,
    registration: Option<Pin<Box<Notified<'a>>>>,
}

impl SignalWatch<'_> {
    /// If it has not, the task is woken when it does.
    pub fn has_fired(&mut self, cx: &mut Context<'_>) -> bool {
        if self.registration.is_none() {
            let notified = self
                .registration
                .insert(Box::pin(self.signal.notify.notified()));
            // The flag says the same.
            let _ = notified.as_mut().poll(cx);
        }
        self.signal.has_fired.load(SeqCst)
    }
}
