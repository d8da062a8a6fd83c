//! What a service remembers of its assets, so that a flood of 404s costs its instances little.
//!
//! A search for an asset that some instance has served is always made. Any other search needs
//! budget, and only one that finds nothing spends it. The tables have a fixed size, and a new entry
//! replaces whatever has its slot.

use std::fmt;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::upstream::Endpoint;

const HIT_SLOTS: usize = 8192;
const MISS_SLOTS: usize = 512;
const CLIENT_SLOTS: usize = 256;
/// A miss is soon forgotten, since an app may answer another user otherwise.
const MISS_LIFETIME: Duration = Duration::from_secs(2);

/// The budgets count time: each fruitless attempt costs this much, and a second is earned each
/// second. A client gets a fifth of the service's budget, so one flood leaves room for others.
const COST_TO_SERVICE: Duration = Duration::from_millis(20);
const COST_TO_CLIENT: Duration = Duration::from_millis(100);
/// How far ahead a budget may be spent.
const BURST: Duration = Duration::from_secs(5);
/// Searches pay when they end, so many at once can overdraw a budget. The debt stops here.
const MAX_DEBT: Duration = Duration::from_secs(30);
/// The limit on searches under way that need budget.
const MAX_SEARCHES: usize = 256;

/// One service's hits, misses and budgets.
pub struct AssetMemory {
    /// Keyed at random, so that no client can aim at another's slot.
    hasher: RandomState,
    /// Each slot has the upper half of an asset's key, and the lower half of the incarnation of the
    /// endpoint that last served it.
    hits: Box<[AtomicU64]>,
    misses_and_budgets: Mutex<MissesAndBudgets>,
    searches: Semaphore,
}

/// The misses, and the times up to which the budgets are spent.
struct MissesAndBudgets {
    misses: Vec<Option<(u64, Instant)>>,
    service: Option<Instant>,
    clients: Vec<Option<Instant>>,
}

/// The endpoint that last served an asset.
#[derive(Clone, Copy)]
pub(crate) struct LastEndpoint(u32);

impl LastEndpoint {
    pub fn is(self, endpoint: &Endpoint) -> bool {
        self.0 == endpoint.incarnation as u32
    }
}

impl Default for AssetMemory {
    fn default() -> Self {
        Self {
            hasher: RandomState::new(),
            hits: (0..HIT_SLOTS).map(|_| AtomicU64::new(0)).collect(),
            misses_and_budgets: Mutex::new(MissesAndBudgets {
                misses: vec![None; MISS_SLOTS],
                service: None,
                clients: vec![None; CLIENT_SLOTS],
            }),
            searches: Semaphore::new(MAX_SEARCHES),
        }
    }
}

impl AssetMemory {
    pub(crate) fn key(&self, of: impl Hash) -> u64 {
        self.hasher.hash_one(of)
    }

    pub(crate) fn record_hit(&self, key: u64, endpoint: &Endpoint) {
        let entry = (key >> 32 << 32) | u64::from(endpoint.incarnation as u32);
        self.hits[key as usize % HIT_SLOTS].store(entry, Relaxed);
    }

    pub(crate) fn last_endpoint(&self, key: u64) -> Option<LastEndpoint> {
        let entry = self.hits[key as usize % HIT_SLOTS].load(Relaxed);
        (entry >> 32 == key >> 32).then_some(LastEndpoint(entry as u32))
    }

    pub(crate) fn forget_hit(&self, key: u64) {
        if self.last_endpoint(key).is_some() {
            self.hits[key as usize % HIT_SLOTS].store(0, Relaxed);
        }
    }

    pub(crate) fn record_miss(&self, key: u64, now: Instant) {
        self.misses_and_budgets.lock().misses[key as usize % MISS_SLOTS] =
            Some((key, now + MISS_LIFETIME));
    }

    pub(crate) fn is_recent_miss(&self, key: u64, now: Instant) -> bool {
        let slot = self.misses_and_budgets.lock().misses[key as usize % MISS_SLOTS];
        slot.is_some_and(|(missed, until)| missed == key && now < until)
    }

    /// Admits a search for an asset that no instance is known to have, if the budgets allow it.
    pub(crate) fn admit(&self, client: IpAddr, now: Instant) -> Option<SemaphorePermit<'_>> {
        let budgets = self.misses_and_budgets.lock();
        let by_client = budgets.clients[self.slot_of(client)];
        // A client with no recent miss may draw on a reserve, which a flood cannot empty.
        let is_blameless = by_client.is_none_or(|spent| spent + BURST < now);
        let service_burst = if is_blameless { 2 * BURST } else { BURST };
        let is_spent = |spent: Option<Instant>, burst| spent.is_some_and(|it| it >= now + burst);
        if is_spent(by_client, BURST) || is_spent(budgets.service, service_burst) {
            return None;
        }
        self.searches.try_acquire().ok()
    }

    /// Pays for the attempts of a search that found nothing.
    pub(crate) fn charge(&self, client: IpAddr, attempts: u32, now: Instant) {
        let spend = |spent: &mut Option<Instant>, cost: Duration| {
            let from = spent.map_or(now, |spent| spent.max(now));
            *spent = Some((from + cost * attempts).min(now + MAX_DEBT));
        };
        let mut budgets = self.misses_and_budgets.lock();
        spend(&mut budgets.service, COST_TO_SERVICE);
        spend(&mut budgets.clients[self.slot_of(client)], COST_TO_CLIENT);
    }

    /// A client is one IPv4 address or one IPv6 /64.
    fn slot_of(&self, client: IpAddr) -> usize {
        let key = match client.to_canonical() {
            IpAddr::V4(address) => self.key(address),
            IpAddr::V6(address) => self.key(address.to_bits() >> 64),
        };
        key as usize % CLIENT_SLOTS
    }
}

impl fmt::Debug for AssetMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AssetMemory").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floods_are_bounded_and_leave_a_reserve_for_other_clients() {
        let (memory, now) = (AssetMemory::default(), Instant::now());
        let client = |number: u32| IpAddr::from(number.to_be_bytes());
        let flood = |client: IpAddr, now| {
            let admitted = (0..1000).take_while(|_| memory.admit(client, now).is_some());
            admitted.map(|_| memory.charge(client, 1, now)).count()
        };
        assert_eq!(flood(client(0), now), 50);
        // Clients may share a slot, so the totals are not exact.
        let by_many: usize = (1..30).map(|it| flood(client(it), now)).sum();
        assert!((200..230).contains(&by_many), "{by_many}");
        assert!((30..50).any(|it| memory.admit(client(it), now).is_some()));
        assert_eq!(flood(client(0), now + Duration::from_secs(1)), 10);
    }
}
