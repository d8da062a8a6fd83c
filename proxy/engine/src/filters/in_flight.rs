//! A concurrency limit: caps the requests that one client has in flight, or its TCP connections.
//!
//! Each admitted request holds a [`Permit`] in its chain until it ends.

use std::collections::hash_map::{Entry, HashMap};
use std::hash::RandomState;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tagway_config::ClientKey;

use super::{Filter, FilterContext, FilterResult, Next, client_key};
use crate::reply::ProxyError;

/// Requests in flight, by the hash of the client's key. A client with none has no entry.
type Counts = Arc<Mutex<HashMap<u64, u64>>>;

pub struct InFlight {
    key: ClientKey,
    limit: u64,
    seed: RandomState,
    open: Counts,
}

/// Counts one request as in flight until it is dropped.
pub struct Permit {
    client: u64,
    open: Counts,
}

impl InFlight {
    pub fn new(key: ClientKey, limit: u64) -> Self {
        Self {
            key,
            limit,
            seed: RandomState::new(),
            open: Counts::default(),
        }
    }

    fn enter(&self, client: u64) -> Option<Permit> {
        let mut open = self.open.lock();
        let count = open.get(&client).copied().unwrap_or(0);
        if count >= self.limit {
            return None;
        }
        open.insert(client, count + 1);
        Some(Permit {
            client,
            open: self.open.clone(),
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = self.open.lock().entry(self.client) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

impl Filter for InFlight {
    fn on_connection(&self, client: IpAddr, permits: &mut Vec<Permit>) -> bool {
        let Some(permit) = self.enter(client_key::hash_address(&self.seed, client)) else {
            return false;
        };
        permits.push(permit);
        true
    }

    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        let client = client_key::hash(&self.key, &self.seed, &context);
        let permit = self.enter(client).ok_or(ProxyError::TOO_MANY_REQUESTS)?;
        context.chain.permits.push(permit);
        Ok(Next::Pass)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permit_is_free_again_when_its_request_ends() {
        let limit = InFlight::new(ClientKey::Host, 2);
        let permits = [limit.enter(1), limit.enter(1), limit.enter(2)];
        assert!(permits.iter().all(Option::is_some));
        assert!(limit.enter(1).is_none());
        drop(permits);
        assert!(limit.enter(1).is_some());
        assert!(limit.open.lock().is_empty());
    }
}
