//! Shares the slow work of checking passwords fairly between services.
//!
//! Each service has a queue, and only the login at its head competes for a core. So the services
//! take turns, and wrong passwords for one delay another's login by one hash at a time.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::reply::ProxyError;

/// More than a browser asks for at once, before its password is remembered.
pub(super) const MAX_WAITING: usize = 128;
/// Bounds the work that is left once clients have gone, or tagway is told to stop.
const MAX_WAIT: Duration = Duration::from_secs(5);

pub struct Hashing {
    cores: Arc<Semaphore>,
    /// By service. A queue lives as long as a login is in it.
    queues: Mutex<HashMap<String, Weak<Queue>>>,
}

struct Queue {
    places: Semaphore,
    head: Arc<Semaphore>,
}

/// The right to compute one hash.
pub struct HashPermit {
    _core: OwnedSemaphorePermit,
    _head: OwnedSemaphorePermit,
    _queue: Arc<Queue>,
}

/// One service's way to the cores.
#[derive(Clone, Copy)]
pub struct ServiceHashing<'a> {
    pub hashing: &'a Hashing,
    /// Empty for a request that has no route.
    pub service: &'a str,
}

impl Default for Hashing {
    /// Takes half the cores, but at least two, so that one service cannot hold them all.
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self {
            cores: Arc::new(Semaphore::new((cores / 2).max(2))),
            queues: Mutex::default(),
        }
    }
}

impl ServiceHashing<'_> {
    pub async fn permit(self) -> Result<HashPermit, ProxyError> {
        let queue = self.queue();
        let place = queue.places.try_acquire();
        let _place = place.map_err(|_| ProxyError::TOO_MANY_LOGINS)?;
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
            places: Semaphore::new(MAX_WAITING),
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
        let hashing = &Hashing::default();
        let permit = |service| Box::pin(ServiceHashing { hashing, service }.permit());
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
