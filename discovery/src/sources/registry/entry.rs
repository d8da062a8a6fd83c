//! One instance in the registry, with the tasks that check it and expire it.

use serde::{Deserialize, Serialize};
use tagway_config::Registration;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::probe::RunningCheck;
use super::{Key, Registry};
use crate::model::{Health, Instance, Source};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Definition {
    pub service: String,
    pub id: String,
    /// The config file's instances come first, as the file lists them, so that replicas agree.
    pub order: u64,
    pub registration: Registration,
}

impl Definition {
    pub const FIRST_UNFIXED: u64 = 1 << 32;

    pub fn is_fixed(&self) -> bool {
        self.order < Self::FIRST_UNFIXED
    }

    pub fn key(&self) -> Key {
        super::key(&self.service, &self.id)
    }
}

#[derive(Debug)]
pub(super) struct Entry {
    pub definition: Definition,
    checks: Vec<RunningCheck>,
    expiry: Option<Expiry>,
}

#[derive(Debug)]
struct Expiry {
    at: Instant,
    _timer: AbortOnDropHandle<()>,
}

impl Entry {
    /// Takes over the results of the checks that `replaced` ran on the same address.
    pub fn new(registry: &Registry, definition: Definition, replaced: Option<Self>) -> Self {
        let Registration {
            address,
            checks,
            ttl,
            ..
        } = &definition.registration;
        let handle = registry.handle(definition.key());
        let mut old_checks = replaced
            .filter(|old| old.definition.registration.address == *address)
            .map_or_else(Vec::new, |old| old.checks);
        let checks = checks.iter().map(|check| {
            if let Some(same) = old_checks.iter().position(|old| old.check == *check) {
                return old_checks.remove(same);
            }
            // A new interval or timeout is no reason to take a healthy instance out.
            let retimed = old_checks.iter().find(|old| old.check.probe == check.probe);
            let passing = retimed.and_then(RunningCheck::passing);
            RunningCheck::start(&registry.0.prober, address, check, passing, handle.clone())
        });
        let checks = checks.collect();
        let expiry = ttl.filter(|_| !definition.is_fixed()).map(|ttl| {
            let at = Instant::now() + ttl;
            let _timer = AbortOnDropHandle::new(tokio::spawn(async move {
                sleep_until(at).await;
                handle.ttl_elapsed();
            }));
            Expiry { at, _timer }
        });
        Self {
            definition,
            checks,
            expiry,
        }
    }

    pub fn has_expired(&self) -> bool {
        self.expiry
            .as_ref()
            .is_some_and(|expiry| expiry.at <= Instant::now())
    }

    pub fn first_results(&self) -> impl Iterator<Item = impl Future<Output = ()> + use<>> {
        self.checks.iter().map(RunningCheck::first_result)
    }

    pub fn instance(&self) -> Instance {
        let Definition {
            service,
            id,
            order,
            registration,
        } = &self.definition;
        let passing = self
            .checks
            .iter()
            .all(|check| check.passing() == Some(true));
        Instance {
            tags: registration.tags.clone(),
            weight: registration.weight,
            health: if passing {
                Health::Passing
            } else {
                Health::Critical
            },
            registered: *order,
            ..Instance::new(Source::Registry, service, id, registration.address.clone())
        }
    }
}
