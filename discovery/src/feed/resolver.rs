//! Turns instances' host names into addresses, off the request path.
//!
//! The feed owns a [`Resolver`] and passes every published service through it. Each name in use has
//! a task that looks it up at intervals, and reports each result to a callback from the feed.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{Address, Problem};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::model::{Instance, ServiceKey};

const REFRESH_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// A lookup that takes longer counts as failed until it ends, so it cannot hold up readiness.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// Each lookup occupies a blocking thread, and a dead name server must not take them all.
const MAX_LOOKUPS: usize = 64;
/// The most URLs in one instance's tags whose hosts are looked up.
const MAX_TAGGED_HOSTS: usize = 16;

pub(super) type LookupResult = io::Result<Vec<IpAddr>>;

/// The host names in use, and their last known addresses.
#[derive(Debug)]
pub(super) struct Resolver {
    /// Only the services that have a host name among their instances.
    services: HashMap<ServiceKey, Vec<Instance>>,
    names: HashMap<String, HostEntry>,
    /// The names in a source's first state whose first lookup has not ended.
    awaited: BTreeSet<String>,
    lookups: Arc<Semaphore>,
}

/// The state of one host name. Dropping it stops its lookups.
#[derive(Debug)]
struct HostEntry {
    /// The address that identifies the name's instances. It is among `all`.
    ip: Option<IpAddr>,
    /// The addresses from the last good lookup. As a set, they do not change when a name server
    /// rotates its records.
    all: BTreeSet<IpAddr>,
    failure: Option<String>,
    users: BTreeSet<ServiceKey>,
    _task: AbortOnDropHandle<()>,
}

impl Default for Resolver {
    fn default() -> Self {
        Self {
            services: HashMap::new(),
            names: HashMap::new(),
            awaited: BTreeSet::new(),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
        }
    }
}

impl Resolver {
    /// Fills in the sockets already known, starts to resolve the service's new names, and forgets
    /// its old ones. A new name's task calls `on_lookup` with each result.
    pub(super) fn track(
        &mut self,
        on_lookup: impl Fn(&str, LookupResult) + Clone + Send + 'static,
        key: &ServiceKey,
        instances: &mut [Instance],
        source_loaded: bool,
    ) {
        let hosts = host_names(instances);
        let old_hosts = host_names(&self.services.remove(key).unwrap_or_default());
        for host in old_hosts.difference(&hosts) {
            self.release(host, key);
        }
        for host in &hosts {
            let name = self.names.entry(host.clone()).or_insert_with(|| {
                if !source_loaded {
                    self.awaited.insert(host.clone());
                }
                let task = resolve_forever(host.clone(), on_lookup.clone(), self.lookups.clone());
                HostEntry {
                    ip: None,
                    all: BTreeSet::new(),
                    failure: None,
                    users: BTreeSet::new(),
                    _task: AbortOnDropHandle::new(tokio::spawn(task)),
                }
            });
            name.users.insert(key.clone());
        }
        if !hosts.is_empty() {
            self.fill(instances);
            self.services.insert(key.clone(), instances.to_vec());
        }
    }

    /// Takes in a lookup's result, and returns the services that it changes.
    pub(super) fn record_lookup(
        &mut self,
        host: &str,
        result: LookupResult,
    ) -> Vec<(ServiceKey, Vec<Instance>)> {
        self.awaited.remove(host);
        let Some(name) = self.names.get_mut(host) else {
            return Vec::new();
        };
        let failure = result.as_ref().err().map(ToString::to_string);
        if name.failure.is_none()
            && let Some(cause) = &failure
        {
            tracing::warn!(host, cause, "a host name does not resolve");
        }
        name.failure = failure;
        let ips = result.unwrap_or_default();
        let all = BTreeSet::from_iter(ips.iter().copied());
        if all.is_empty() || all == name.all {
            return Vec::new();
        }
        name.ip = choose_ip(name.ip, &ips);
        name.all = all;
        let refill = |key: &ServiceKey| {
            let mut instances = self.services[key].clone();
            self.fill(&mut instances);
            (key.clone(), instances)
        };
        self.names[host].users.iter().map(refill).collect()
    }

    /// Whether every name in the sources' first lists has been looked up. Readiness waits for that.
    pub(super) fn has_first_results(&self) -> bool {
        self.awaited.is_empty()
    }

    pub(super) fn problems(&self) -> BTreeSet<Problem> {
        let mut problems = BTreeSet::new();
        for (host, name) in &self.names {
            let Some(cause) = &name.failure else { continue };
            let meanwhile = match name.ip {
                Some(ip) => format!("its last address, {ip}, is still used"),
                None => "its instances get no traffic".to_owned(),
            };
            let message = format!("{host:?} does not resolve ({cause}); {meanwhile}");
            let problem = Problem::new("unresolved-host", message);
            let users = name.users.iter();
            problems.extend(users.map(|(service, _)| problem.clone().in_service(service)));
        }
        problems
    }

    pub(super) fn socket_of(&self, instance: &Instance) -> Option<SocketAddr> {
        match self.entry_of(instance) {
            Some(name) => name
                .ip
                .map(|ip| SocketAddr::new(ip, instance.address.port())),
            None => instance.socket,
        }
    }

    fn entry_of(&self, instance: &Instance) -> Option<&HostEntry> {
        self.names.get(own_address(instance)?.host())
    }

    fn fill(&self, instances: &mut [Instance]) {
        for instance in instances {
            instance.socket = self.socket_of(instance);
            if let Some(name) = self.entry_of(instance) {
                let others = name.all.iter().filter(|ip| Some(**ip) != name.ip);
                instance.other_ips = others.copied().collect();
            }
            let mut tagged_ips = Vec::new();
            for address in tagged_addresses(instance) {
                if let Some(name) = self.names.get(address.host()) {
                    let others = name.all.iter().filter(|ip| Some(**ip) != name.ip);
                    let ips = name.ip.iter().chain(others);
                    tagged_ips.extend(ips.map(|ip| (address.host().to_owned(), *ip)));
                }
            }
            instance.tagged_ips = tagged_ips;
        }
    }

    fn release(&mut self, host: &str, key: &ServiceKey) {
        if let Some(name) = self.names.get_mut(host) {
            name.users.remove(key);
            if name.users.is_empty() {
                self.names.remove(host);
                self.awaited.remove(host);
            }
        }
    }
}

fn host_names(instances: &[Instance]) -> BTreeSet<String> {
    instances
        .iter()
        .flat_map(|instance| tagged_addresses(instance).chain(own_address(instance).cloned()))
        .filter(|address| address.literal().is_none())
        .map(|address| address.host().to_owned())
        .collect()
}

/// The instance's address, unless its source resolves that itself.
fn own_address(instance: &Instance) -> Option<&Address> {
    instance.srv.is_none().then_some(&instance.address)
}

/// The addresses in the instance's `server.url` tags, and that of its sidecar.
fn tagged_addresses(instance: &Instance) -> impl Iterator<Item = Address> {
    let tags = instance.tags.iter();
    tags.filter_map(|tag| Address::in_server_url_tag(tag))
        .take(MAX_TAGGED_HOSTS)
        .chain(instance.mesh.iter().map(|port| port.address.clone()))
}

/// Picks the address that identifies a name's instances. The current one is kept if possible, so
/// that pooled connections survive when a name server rotates its records. Otherwise IPv4 comes
/// first, because `localhost` and many hosts have an IPv6 address that their services do not listen
/// on.
fn choose_ip(current: Option<IpAddr>, ips: &[IpAddr]) -> Option<IpAddr> {
    current
        .filter(|ip| ips.contains(ip))
        .or_else(|| ips.iter().copied().min_by_key(IpAddr::is_ipv6))
        .or(current)
}

async fn resolve_forever(
    host: String,
    on_lookup: impl Fn(&str, LookupResult),
    lookups: Arc<Semaphore>,
) {
    loop {
        let mut lookup = pin!(look_up(&host, &lookups));
        let result = match timeout(LOOKUP_TIMEOUT, &mut lookup).await {
            Ok(result) => result,
            Err(_) => {
                on_lookup(&host, Err(io::ErrorKind::TimedOut.into()));
                lookup.await
            }
        };
        let pause = if result.is_ok() {
            REFRESH_INTERVAL
        } else {
            RETRY_INTERVAL
        };
        on_lookup(&host, result);
        sleep(pause.mul_f64(0.75 + fastrand::f64() / 4.0)).await;
    }
}

async fn look_up(host: &str, lookups: &Semaphore) -> LookupResult {
    let _permit = lookups.acquire().await;
    let sockets = tokio::net::lookup_host((host, 0)).await?;
    Ok(sockets.map(|socket| socket.ip()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::Feed;
    use crate::feed::testing::once_loaded;
    use crate::model::Source;

    fn publish(feed: &Feed, address: &str) {
        let instance = Instance::new(Source::Registry, "shop", "a", address.parse().unwrap());
        feed.publish(Source::Registry, [("shop".to_owned(), vec![instance])]);
    }

    #[test]
    fn the_address_in_use_is_kept_and_otherwise_ipv4_wins() {
        let [a, b, v6] = ["10.0.0.1", "10.0.0.2", "fd00::1"].map(|ip| ip.parse().unwrap());
        assert_eq!(choose_ip(None, &[v6, b, a]), Some(b));
        assert_eq!(choose_ip(Some(a), &[b, a]), Some(a));
        assert_eq!(choose_ip(Some(a), &[v6]), Some(v6));
        assert_eq!(choose_ip(Some(a), &[]), Some(a));
    }

    #[tokio::test]
    async fn every_address_is_passed_on_and_a_new_order_is_no_change() {
        let mut resolver = Resolver::default();
        let key = ("shop".to_owned(), Source::Registry);
        let instance = Instance::new(key.1, "shop", "a", "localhost:80".parse().unwrap());
        resolver.track(|_, _| {}, &key, &mut [instance], true);
        let mut result = |ips: &[IpAddr]| {
            let (_, instances) = resolver
                .record_lookup("localhost", Ok(ips.to_vec()))
                .pop()?;
            Some(Vec::from_iter(instances[0].sockets().map(|it| it.ip())))
        };
        let [a, b, v6] = ["10.0.0.1", "10.0.0.2", "fd00::1"].map(|ip| ip.parse().unwrap());
        assert_eq!(result(&[v6, b, b]), Some(vec![b, v6]));
        assert_eq!(result(&[b, v6]), None);
        assert_eq!(result(&[a, v6, b]), Some(vec![b, a, v6]));
        assert_eq!(result(&[]), None);
    }

    #[tokio::test]
    async fn a_name_is_resolved_before_loading_outlives_a_failure_and_is_forgotten() {
        let feed = Feed::default();
        publish(&feed, "localhost:80");
        feed.set_loaded(Source::Registry);
        let socket = once_loaded(&feed, "shop").await[0].socket;
        assert_eq!(socket, "127.0.0.1:80".parse().ok());

        let failure = Err(io::Error::other("no such name"));
        feed.downgrade().resolved("localhost", failure);
        assert!(feed.problems()[0].message.contains("no such name"));
        publish(&feed, "localhost:81");
        let socket = once_loaded(&feed, "shop").await[0].socket;
        assert_eq!(socket, "127.0.0.1:81".parse().ok());

        publish(&feed, "127.0.0.1:81");
        assert_eq!(feed.problems(), []);
    }
}
