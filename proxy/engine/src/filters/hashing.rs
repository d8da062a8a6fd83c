//! Shares the slow work of hashing passwords fairly between services.
//!
//! Each service has a queue, and only the login at its head competes for a core. So the services
//! take turns, and a flood of wrong passwords for one delays another's login by only one hash.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::reply::ProxyError;

/// The length of a service's queue. This is more requests than a browser sends at once before its
/// password is cached.
pub(super) const MAX_WAITING: usize = 128;
/// The longest wait in a queue. This bounds the work that is left after clients have gone, or at
/// shutdown.
const MAX_WAIT: Duration = Duration::from_secs(5);

/// The cores that hashing may use, and the queues for them.
pub struct HashScheduler {
    cores: Arc<Semaphore>,
    /// The queue of each service. A queue exists only while a login is in it.
    queues: Mutex<HashMap<String, Weak<Queue>>>,
}

struct Queue {
    waiting_slots: Semaphore,
    head: Arc<Semaphore>,
}

/// The right to compute one hash.
pub struct HashPermit {
    _core: OwnedSemaphorePermit,
    _head: OwnedSemaphorePermit,
    _queue: Arc<Queue>,
}

/// The scheduler, with the service whose queue a request joins.
#[derive(Clone, Copy)]
pub struct ServiceHashScheduler<'a> {
    pub hashing: &'a HashScheduler,
    /// Empty for a request that has no route.
    pub service: &'a str,
}

impl Default for HashScheduler {
    /// Takes half the cores, but at least two, so that one service cannot hold them all.
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self {
            cores: Arc::new(Semaphore::new((cores / 2).max(2))),
            queues: Mutex::default(),
        }
    }
}

impl ServiceHashScheduler<'_> {
    /// Waits for this service's turn. Fails if its queue is full or the wait is too long.
    pub async fn permit(self) -> Result<HashPermit, ProxyError> {
        let queue = self.queue();
        let slot = queue.waiting_slots.try_acquire();
        let _slot = slot.map_err(|_| ProxyError::TOO_MANY_LOGINS)?;
        let wait = async {
            Some(HashPermit {
                _head: queue.head.clone().acquire_owned().await.ok()?,
                _core: self.hashing.cores.clone().acquire_owned().await.ok()?,
                _queue: queue.clone(),
            })
        };
        let permit = timeout(MAX_WAIT, wait).await.ok().flatten();
        permit.ok_or(ProxyError::TOO_MANY_LOGINS)
    }

    fn queue(self) -> Arc<Queue> {
        let mut queues = self.hashing.queues.lock();
        if let Some(queue) = queues.get(self.service).and_then(Weak::upgrade) {
            return queue;
        }
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = Arc::new(Queue {
            waiting_slots: Semaphore::new(MAX_WAITING),
            head: Arc::new(Semaphore::new(1)),
        });
        queues.insert(self.service.to_owned(), Arc::downgrade(&queue));
        queue
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_holds_up_no_other_service_and_empties_in_time() {
        let hashing = &HashScheduler::default();
        let permit = |service| Box::pin(ServiceHashScheduler { hashing, service }.permit());
        let _busy = permit("flooded").await.unwrap();
        let mut queue: Vec<_> = (0..MAX_WAITING).map(|_| permit("flooded")).collect();
        assert!(queue.iter_mut().all(|login| login.now_or_never().is_none()));
        assert!(permit("flooded").now_or_never().unwrap().is_err());

        assert!(permit("other").await.is_ok());

        let began = tokio::time::Instant::now();
        for login in queue {
            assert_eq!(login.await.err(), Some(ProxyError::TOO_MANY_LOGINS));
        }
        assert!(began.elapsed() < 2 * MAX_WAIT);
    }
}
