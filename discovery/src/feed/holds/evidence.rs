//! Tracks whether the process behind an instance has been seen to serve.
//!
//! A new check makes an instance critical until it first runs. The holds bridge that gap only for a
//! process that was serving, so that one which is still starting gets no traffic.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::identity;
use crate::model::Instance;

/// An instance that has served this long counts as working, even with no check. Registrars that add
/// the check in a separate call do so well within this time.
pub(super) const ESTABLISHED_AFTER: Duration = Duration::from_secs(5);

/// The key of an instance's evidence, which belongs to one id at one address.
pub(super) fn key_of(instance: &Instance) -> u64 {
    let mut hasher = DefaultHasher::new();
    (identity(instance), &instance.address).hash(&mut hasher);
    hasher.finish()
}

/// The signs that one instance's process was serving.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Evidence {
    /// The [`Instance::registered`] value that this evidence is about.
    registered: u64,
    /// The instance has passed a check of its own, or has been in service for
    /// [`ESTABLISHED_AFTER`].
    has_served: bool,
    /// The instance was registered before tagway started, so it may have served for long.
    predates_start: bool,
    /// `None` unless the source lists the instance as serving.
    serving_since: Option<Instant>,
    passes_own_check: bool,
    /// The digest of the instance's checks when it last served. Zero if they are not known.
    check_ids: u64,
    /// The end of the one grace that this evidence earns, once that has begun.
    pub grace_ends: Option<Instant>,
}

impl Evidence {
    pub fn new(instance: &Instance, predates_start: bool) -> Self {
        Self {
            registered: instance.registered,
            predates_start,
            ..Self::default()
        }
    }

    /// The evidence that carries over to a newly listed instance. A new registration is a new
    /// process, unless the source has lost its state and everything had to register again.
    pub fn carried_to(mut self, instance: &Instance, source_was_reset: bool) -> Option<Self> {
        if source_was_reset {
            self.registered = instance.registered;
            self.check_ids = 0;
        }
        (self.registered == instance.registered).then_some(self)
    }

    /// Takes in the instance's new state. A failed check or maintenance ends all evidence.
    pub fn updated(mut self, instance: &Instance, now: Instant) -> Option<Self> {
        // A saved catalog shows an instance in its grace as serving.
        if let Some(ends) = instance.check_grace_ends {
            let left = ends.duration_since(SystemTime::now()).unwrap_or_default();
            self.has_served = true;
            self.grace_ends = Some(now + left.min(super::MAX_GRACE));
            return Some(self);
        }
        let is_established = self
            .serving_since
            .is_some_and(|since| since + ESTABLISHED_AFTER <= now);
        // A pass from before a refused connection must not count again.
        let has_just_passed = instance.passes_own_check() && !self.passes_own_check;
        if is_established || has_just_passed {
            self.has_served = true;
            self.grace_ends = None;
        }
        self.passes_own_check = instance.passes_own_check();
        if instance.health.serves() {
            self.serving_since.get_or_insert(now);
            self.check_ids = instance.check_ids;
            return Some(self);
        }
        self.serving_since = None;
        instance.unchecked.then_some(self)
    }

    /// Forgets what was seen until now, because the process may have been replaced.
    pub fn discard(&mut self, now: Instant) {
        self.has_served = false;
        self.predates_start = false;
        self.serving_since = self.serving_since.map(|_| now);
    }

    /// Whether the instance is held until its new check has run. An instance of unknown age is held
    /// only if its service would otherwise have none that serves.
    pub fn earns_grace(&self, instance: &Instance, service_is_empty: bool) -> bool {
        // A check that fails with no output looks just like one that has yet to run.
        let has_new_check = self.check_ids == 0 || self.check_ids != instance.check_ids;
        let was_serving = self.has_served || (self.predates_start && service_is_empty);
        instance.unchecked && has_new_check && was_serving
    }
}
