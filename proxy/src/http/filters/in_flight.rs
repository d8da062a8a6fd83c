//! A limit on the requests that one client has open at a time.

use std::collections::hash_map::{Entry, HashMap};
use std::hash::RandomState;
use std::sync::Arc;

use parking_lot::Mutex;
use tagway_config::ClientKey;

use super::{Filter, Next, Ruling, Turn, client_key};
use crate::http::reply::Refusal;

/// A client with no open request has no entry.
type Counts = Arc<Mutex<HashMap<u64, u64>>>;

pub struct InFlight {
    key: ClientKey,
    limit: u64,
    seed: RandomState,
    open: Counts,
}

/// Held for as long as the request lasts.
pub struct Place {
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

    fn enter(&self, client: u64) -> Option<Place> {
        let mut open = self.open.lock();
        let count = open.get(&client).copied().unwrap_or(0);
        (count < self.limit).then(|| {
            open.insert(client, count + 1);
            Place {
                client,
                open: self.open.clone(),
            }
        })
    }
}

impl Drop for Place {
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
    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        let client = client_key::hash(&self.key, &self.seed, &turn);
        let place = self.enter(client).ok_or(Refusal::TOO_MANY_REQUESTS)?;
        turn.exchange.filters.places.push(place);
        Ok(Next::Pass)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_free_again_when_its_request_ends() {
        let limit = InFlight::new(ClientKey::Host, 2);
        let places = [limit.enter(1), limit.enter(1), limit.enter(2)];
        assert!(places.iter().all(Option::is_some));
        assert!(limit.enter(1).is_none());
        drop(places);
        assert!(limit.enter(1).is_some());
        assert!(limit.open.lock().is_empty());
    }
}
