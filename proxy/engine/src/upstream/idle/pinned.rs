//! Pins upstream connections to one client connection.
//!
//! NTLM and Negotiate authenticate a connection and not a request, so such a connection must serve
//! no other client.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::upstream::{Endpoint, Upstream};

/// One client connection's claim on the upstream connections that it has authenticated. Dropping
/// the claim closes them.
#[derive(Default)]
pub struct PinnedConnections(OnceLock<Box<Pins>>);

struct Pins {
    owner: u64,
    endpoints: Mutex<Vec<Arc<Endpoint>>>,
}

impl PinnedConnections {
    /// The ID that marks this client's connections. `None` until one is pinned.
    pub fn owner(&self) -> Option<u64> {
        self.0.get().map(|pins| pins.owner)
    }

    /// The affinity tokens of the endpoints with pinned connections, the latest first.
    pub fn instances(&self) -> Vec<u64> {
        let Some(pins) = self.0.get() else {
            return Vec::new();
        };
        let endpoints = pins.endpoints.lock();
        endpoints.iter().rev().map(|it| it.affinity_token).collect()
    }

    /// Keeps `upstream`, which leads to `endpoint`, for this client alone.
    pub fn pin(&self, upstream: &mut Upstream, endpoint: &Arc<Endpoint>) {
        let pins = self.0.get_or_init(|| {
            Box::new(Pins {
                owner: fastrand::u64(..),
                endpoints: Mutex::default(),
            })
        });
        upstream.set_owner(pins.owner);
        let mut endpoints = pins.endpoints.lock();
        endpoints
            .retain(|known| !Arc::ptr_eq(known, endpoint) && !known.idle.state.lock().is_retired);
        endpoints.push(endpoint.clone());
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        for endpoint in self.endpoints.get_mut() {
            let pinned = &mut endpoint.idle.state.lock().pinned;
            pinned.retain(|idle| idle.connection.owner != Some(self.owner));
        }
    }
}
