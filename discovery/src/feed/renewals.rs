//! Delays a lease renewal until the consumer routes by everything that was published before it.
//!
//! A renewal releases the requests that wait for a fresh list. If it took effect sooner, they would
//! go out on the old routing table.

use super::Feed;
use super::freshness::Renewal;

#[derive(Debug, Default)]
pub(super) struct Renewals {
    /// The renewals that wait for changes which the consumer has yet to take.
    pending: Vec<Renewal>,
    /// The renewals that wait for the batch which the consumer is applying. `None` while it has
    /// none.
    taken: Option<Vec<Renewal>>,
}

impl Renewals {
    pub fn batch_taken(&mut self) {
        self.taken.get_or_insert_default().append(&mut self.pending);
    }

    pub fn batch_applied(&mut self) {
        for renewal in self.taken.take().unwrap_or_default() {
            renewal.apply();
        }
    }
}

impl Feed {
    /// Applies `renewals` once the consumer has caught up. Publish the lists first. A renewal of an
    /// unchanged list does not wake the consumer.
    pub(crate) fn renew(&self, renewals: Vec<Renewal>) {
        let mut state = self.0.state.lock();
        if !state.pending.instances.is_empty() {
            state.renewals.pending.extend(renewals);
        } else if let Some(taken) = &mut state.renewals.taken {
            taken.extend(renewals);
        } else {
            renewals.into_iter().for_each(Renewal::apply);
        }
    }
}
