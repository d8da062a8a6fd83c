//! A one-time event that every connection waits for, such as a shutdown.
//!
//! Tokio's own primitives take a shared lock each time they are polled. A [`Signal`] takes the lock
//! once per connection, and after that only reads a flag.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Context;

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// An event that fires once and then stays fired.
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

    pub(crate) fn watch(&self) -> SignalWatch<'_> {
        SignalWatch {
            signal: self,
            registration: None,
        }
    }
}

/// One task's subscription to a [`Signal`]. A watch must stay in the task that first polls it.
pub(crate) struct SignalWatch<'a> {
    signal: &'a Signal,
    registration: Option<Pin<Box<Notified<'a>>>>,
}

impl SignalWatch<'_> {
    /// Whether the signal has fired. If not, the task is woken when it does.
    pub fn has_fired(&mut self, cx: &mut Context<'_>) -> bool {
        if self.registration.is_none() {
            let notified = self
                .registration
                .insert(Box::pin(self.signal.notify.notified()));
            // Polling only registers the waker. The result is read from the flag below.
            let _ = notified.as_mut().poll(cx);
        }
        self.signal.has_fired.load(SeqCst)
    }
}
