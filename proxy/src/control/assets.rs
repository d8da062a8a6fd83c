//! Lists the versions that a route may ask for an asset, for a service that has `tagway.assets`.
//!
//! A version is asked only if it has, or lately had, a share of that route's traffic. This is
//! remembered for each instance and not for its pool, because the old color's pool is where the
//! next release is staged.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{PoolName, Role};
use tagway_engine::routing::{AssetMemory, Assets, Target, Version};
use tagway_engine::upstream::WeightedEndpoint;

use super::ServiceInstance;

/// How long an instance is asked after it has lost its share. Pages stay open, and load more.
const FORMER_PERIOD: Duration = Duration::from_secs(60 * 60);
/// How long a version is asked after Nomad has begun to stop the last of it. This lets its last
/// pages finish loading, and is short because the port soon belongs to nobody.
const LEAVING_PERIOD: Duration = Duration::from_secs(5);

/// Holds the inputs that the [`Assets`] of all of a service's routes have in common.
pub struct AssetsBuilder<'a> {
    prefixes: Vec<String>,
    /// The service's instances, by their endpoint's incarnation.
    instances: HashMap<u64, &'a ServiceInstance>,
    memory: Arc<AssetMemory>,
    now: Instant,
}

impl<'a> AssetsBuilder<'a> {
    /// Returns `None` if no instance has the tag. One instance's tag holds for all, so the deploy
    /// that adds it is covered too.
    pub fn new(
        instances: &'a [ServiceInstance],
        memory: &mut Option<Arc<AssetMemory>>,
        now: Instant,
    ) -> Option<Self> {
        let prefixes: BTreeSet<_> = instances.iter().flat_map(|it| &it.tags.assets).collect();
        if prefixes.is_empty() {
            *memory = None;
            return None;
        }
        let keyed = |it: &'a ServiceInstance| Some((it.endpoint.as_ref()?.incarnation, it));
        Some(Self {
            prefixes: prefixes.into_iter().cloned().collect(),
            instances: instances.iter().filter_map(keyed).collect(),
            memory: memory.get_or_insert_default().clone(),
            now,
        })
    }

    /// The assets of `target`. `old` is the same route's target from the last compile.
    pub fn build(&self, target: &Target, old: Option<&Target>) -> Arc<Assets> {
        let old_assets = old.and_then(|old| old.assets.as_deref());
        let had_share = had_share(target, old);
        let mut former = HashMap::new();
        let mut versions = BTreeMap::new();
        for share in &target.shares {
            for member in share.pool.endpoints().iter().filter(|it| it.distance == 0) {
                let Some(instance) = self.instances.get(&member.endpoint.incarnation) else {
                    continue;
                };
                let mut until = None;
                if share.fraction == 0.0 {
                    let digest = digest(instance);
                    until = if had_share.contains(&member.endpoint.incarnation) {
                        Some(self.now + FORMER_PERIOD)
                    } else {
                        old_assets.and_then(|old| old.former.get(&digest).copied())
                    };
                    match until {
                        Some(until) if self.now < until => former.insert(digest, until),
                        _ => continue,
                    };
                }
                let job = instance.registration.job.as_ref();
                let job = job.map(|job| (job.name.clone(), job.version));
                let version = versions
                    .entry((share.pool.name.clone(), job.clone()))
                    .or_insert_with(|| Version {
                        pool: share.pool.name.clone(),
                        job,
                        counters: share.pool.counters.clone(),
                        instances: Vec::new(),
                        until,
                    });
                version.until = version.until.max(until);
                version.instances.push(member.clone());
            }
        }
        for old in old_assets.iter().flat_map(|old| old.versions_at(self.now)) {
            let key = (old.pool.clone(), old.job.clone());
            if let Some(leaving) = self.leaving(old) {
                versions.entry(key).or_insert(leaving);
            }
        }
        // The versions that have traffic are asked first, and then those that had it last.
        let mut versions: Vec<_> = versions.into_values().collect();
        versions.sort_by_key(|it| it.until.map(std::cmp::Reverse));
        Arc::new(Assets {
            prefixes: self.prefixes.clone(),
            versions,
            former,
            memory: self.memory.clone(),
        })
    }

    /// The instances of `old` that Nomad is stopping, if there are any. They run on for their
    /// `shutdown_delay`. Nothing says that of an instance that leaves in another way.
    fn leaving(&self, old: &Version) -> Option<Version> {
        old.job.as_ref()?;
        let is_leaving = |member: &&WeightedEndpoint| {
            let listed = self.instances.get(&member.endpoint.incarnation);
            listed.is_none_or(|it| it.registration.stopping && !it.drained)
        };
        let instances: Vec<_> = old.instances.iter().filter(is_leaving).cloned().collect();
        let latest = self.now + LEAVING_PERIOD;
        (!instances.is_empty()).then(|| Version {
            instances,
            until: Some(old.until.map_or(latest, |until| until.min(latest))),
            ..old.clone()
        })
    }
}

/// The endpoints that had a share of the route until now, by incarnation.
fn had_share(target: &Target, old: Option<&Target>) -> HashSet<u64> {
    let shares: Vec<_> = match old {
        Some(old) => old.weighted().collect(),
        None => {
            let last = last_live_color(target);
            let shares = target.shares.iter();
            shares.filter(|it| Some(&it.pool.name) == last).collect()
        }
    };
    let members = shares.into_iter().flat_map(|share| share.pool.endpoints());
    members.map(|it| it.endpoint.incarnation).collect()
}

/// The color that was live before tagway knew the route, as after a restart. It counts only if
/// releases are staged on another color, since otherwise it may hold the next one already.
fn last_live_color(target: &Target) -> Option<&PoolName> {
    let colors = &target.policy.colors;
    let (last, stage) = (colors.get(&Role::Last)?, colors.get(&Role::Stage)?);
    (last != stage && target.spec.pool.is_none()).then_some(last)
}

/// Changes when another release takes the instance's place, as far as tagway can tell.
fn digest(instance: &ServiceInstance) -> u64 {
    let incarnation = instance.endpoint.as_ref().map(|it| it.incarnation);
    let registration = &instance.registration;
    let version = registration.job.as_ref().map(|job| job.version);
    let mut hasher = DefaultHasher::new();
    (incarnation, version, &registration.tags).hash(&mut hasher);
    hasher.finish()
}
