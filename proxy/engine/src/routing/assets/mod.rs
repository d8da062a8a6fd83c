//! The versions of a service that may be asked for an asset that one of them lacks.
//!
//! The control plane gives a target its [`Assets`] if the service has the tag `tagway.assets`.
//! This file chooses whom to ask, `memory.rs` bounds the cost, and `http/assets.rs` asks.

mod memory;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use tagway_config::{PoolName, strip_path_prefix};

pub use memory::AssetMemory;

use crate::telemetry::Counters;
use crate::upstream::{Endpoint, WeightedEndpoint};

/// A service's asset paths, and its versions on one route.
#[derive(Debug)]
pub struct Assets {
    pub prefixes: Vec<String>,
    /// The versions that have, or lately had, a share of the route's traffic.
    pub versions: Vec<Version>,
    /// For the control plane's next compile: until when each instance that has lost its share may
    /// be asked, by a digest of the instance.
    pub former: HashMap<u64, Instant>,
    pub memory: Arc<AssetMemory>,
}

/// The instances of one pool that run the same version of a Nomad job, or whose version is unknown.
#[derive(Debug, Clone)]
pub struct Version {
    pub pool: PoolName,
    /// The job's name and version. Without one, each instance may have other assets.
    pub job: Option<(String, u64)>,
    /// The pool's counters.
    pub counters: Arc<Counters>,
    /// In order of registration.
    pub instances: Vec<WeightedEndpoint>,
    /// Set once the version gets no traffic: the time from which it is no longer asked.
    pub until: Option<Instant>,
}

impl Assets {
    pub fn covers(&self, path: &str) -> bool {
        let mut prefixes = self.prefixes.iter();
        prefixes.any(|prefix| strip_path_prefix(path, prefix).is_some())
    }

    /// The versions that may still be asked at `now`.
    pub fn versions_at(&self, now: Instant) -> impl Iterator<Item = &Version> {
        let versions = self.versions.iter();
        versions.filter(move |version| version.until.is_none_or(|until| now < until))
    }
}

impl Version {
    /// The instances to ask after `first` has answered 404, best first.
    pub(crate) fn others_than(&self, first: &Arc<Endpoint>) -> Vec<&WeightedEndpoint> {
        let is_first = |it: &WeightedEndpoint| Arc::ptr_eq(&it.endpoint, first);
        if self.job.is_some() && self.instances.iter().any(is_first) {
            return Vec::new();
        }
        let mut others: Vec<_> = self.instances.iter().filter(|it| !is_first(it)).collect();
        if self.job.is_none() && others.len() > 2 {
            // In a rolling deploy, the oldest and the newest instance have the two versions.
            let newest = others.len() - 1;
            others.swap(1, newest);
            fastrand::shuffle(&mut others[2..]);
        } else {
            fastrand::shuffle(&mut others);
        }
        others.sort_by_cached_key(|it| it.endpoint.ejection.is_failing());
        others
    }
}
