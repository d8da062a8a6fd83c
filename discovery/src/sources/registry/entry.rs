//! One instance in the registry, with the tasks that check it and expire it.
//!
//! Dropping an [`Entry`] stops its tasks. A replacement takes over the checks that have not
//! changed, so that registering again does not interrupt traffic.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tagway_config::Registration;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::{EntryHandle, InstanceKey, Registry};
use crate::model::{Health, Instance, Source};
use crate::sources::check::{CheckedInstance, RunningCheck};

/// An instance as it was registered. The field names are the format of `registry.json`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Definition {
    pub service: String,
    pub id: String,
    /// The instance's place in the order of registration. The config file's instances come first,
    /// as the file lists them, so that replicas agree.
    pub order: u64,
    pub registration: Registration,
}

impl Definition {
    pub const FIRST_DYNAMIC_ORDER: u64 = 1 << 32;

    /// Whether the config file defines the instance.
    pub fn is_fixed(&self) -> bool {
        self.order < Self::FIRST_DYNAMIC_ORDER
    }

    pub fn key(&self) -> InstanceKey {
        super::key(&self.service, &self.id)
    }
}

/// An instance's definition, with its running checks and its TTL timer.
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

impl Expiry {
    fn start(ttl: Duration, entry: EntryHandle) -> Self {
        let at = Instant::now() + ttl;
        let timer = tokio::spawn(async move {
            sleep_until(at).await;
            entry.ttl_elapsed();
        });
        Self {
            at,
            _timer: AbortOnDropHandle::new(timer),
        }
    }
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
        let mut old_checks = match replaced {
            Some(old) if old.definition.registration.address == *address => old.checks,
            _ => Vec::new(),
        };
        let checks = checks.iter().map(|check| {
            if let Some(same) = old_checks.iter().position(|old| old.check == *check) {
                return old_checks.remove(same);
            }
            // A new interval or timeout is no reason to take a healthy instance out.
            let retimed = old_checks.iter().find(|old| old.check.probe == check.probe);
            let outcome = retimed.and_then(RunningCheck::outcome);
            let (service, id) = definition.key();
            let instance = CheckedInstance {
                service,
                id,
                address: address.clone(),
                sockets: None,
            };
            let handle = handle.clone();
            let on_change = move || handle.health_changed();
            RunningCheck::start(&registry.0.prober, instance, check, outcome, on_change)
        });
        let checks = checks.collect();
        let expiry = match *ttl {
            Some(ttl) if !definition.is_fixed() => Some(Expiry::start(ttl, handle)),
            _ => None,
        };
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
        let failing_check = self.checks.iter().find_map(RunningCheck::failure);
        Instance {
            tags: registration.tags.clone(),
            weight: registration.weight,
            health: if failing_check.is_none() {
                Health::Passing
            } else {
                Health::Critical
            },
            failing_check,
            registered: *order,
            fixed: self.definition.is_fixed(),
            ..Instance::new(Source::Registry, service, id, registration.address.clone())
        }
    }
}
