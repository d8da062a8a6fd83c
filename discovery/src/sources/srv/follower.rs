//! Follows one SRV name: looks it up again when its TTL ends, and checks its targets.
//!
//! Each [`Follower`] is a task of its own, so a name that fails delays no other. The task keeps a
//! [`Listing`] up to date, and wakes the publisher when that or a check's result changes.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::join_all;
use futures::{StreamExt, stream};
use hickory_proto::rr::{Name, RecordType};
use tagway_config::{Check, SrvService};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::resolvers::Resolvers;
use super::targets::{Additionals, HostAddresses, NO_TTL, Target, Targets};
use crate::dns::Server;
use crate::sources::check::{CheckedInstance, RunningCheck};
use crate::sources::prober::Prober;

/// Consul's DNS gives the TTL 0 by default.
const MIN_TTL: Duration = Duration::from_secs(1);
const MAX_TTL: Duration = Duration::from_secs(300);
/// The pause after a lookup that failed, or found no target.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The longest time between lookups while a target's host does not resolve.
const HOST_RETRY_INTERVAL: Duration = Duration::from_secs(5);
const MAX_HOST_LOOKUPS: usize = 32;
/// How long the targets that have resolved wait for the others.
const SLOW_HOST_WAIT: Duration = Duration::from_millis(500);
/// The time allowed for the lookups of all the hosts in one answer.
const HOSTS_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a list with new targets waits for the first results of their checks.
const FIRST_CHECK_WAIT: Duration = Duration::from_secs(1);
/// How often `/etc/resolv.conf` is read.
const SYSTEM_SERVERS_INTERVAL: Duration = Duration::from_secs(30);

/// The part of a table that decides what is looked up and checked. A reload that changes any other
/// part keeps the follower.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Subscription {
    /// In lower case.
    pub service: String,
    pub name: String,
    servers: Vec<SocketAddr>,
    checks: Vec<Check>,
}

impl Subscription {
    pub fn of(table: &SrvService) -> Self {
        Self {
            service: table.service.to_ascii_lowercase(),
            name: table.name.clone(),
            servers: table.dns_servers.clone(),
            checks: table.checks.clone(),
        }
    }
}

/// The last good targets of a name, and how its last lookup ended.
#[derive(Debug, Default)]
pub(super) struct Listing {
    pub members: Vec<Member>,
    /// The `HOST:PORT` of the records that cannot be used.
    pub unusable: BTreeSet<String>,
    pub status: Status,
    /// Whether the last answer had no records. A failed lookup leaves this as it was.
    pub has_vanished: bool,
}

/// A target with its running checks.
#[derive(Debug)]
pub(super) struct Member {
    pub target: Target,
    pub checks: Arc<[RunningCheck]>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) enum Status {
    /// The first lookup has yet to end.
    #[default]
    Pending,
    Current,
    /// The only target is ".".
    NotOffered,
    /// The name has no SRV records. The text says how the server put that.
    Vanished(&'static str),
    Failed(String),
}

impl Listing {
    pub fn targets(&self) -> Vec<Target> {
        self.members.iter().map(|it| it.target.clone()).collect()
    }
}

/// Follows a name until it is dropped.
#[derive(Debug)]
pub(super) struct Follower {
    pub listing: watch::Receiver<Listing>,
    _task: AbortOnDropHandle<()>,
}

impl Follower {
    /// The `known` targets stand until a lookup succeeds.
    pub fn start(
        subscription: Subscription,
        known: Vec<Target>,
        prober: Prober,
        changed: Arc<Notify>,
    ) -> Self {
        let (sender, listing) = watch::channel(Listing::default());
        let task = Task {
            subscription,
            listing: sender,
            prober,
            changed,
            system: None,
        };
        let members = task.members(known);
        task.listing.send_modify(|it| it.members = members);
        Self {
            listing,
            _task: AbortOnDropHandle::new(tokio::spawn(task.run())),
        }
    }

    /// Waits until the first lookup has ended, or the follower is dropped.
    pub fn first_result(&self) -> impl Future<Output = ()> + use<> {
        let mut listing = self.listing.clone();
        async move { drop(listing.wait_for(|it| it.status != Status::Pending).await) }
    }
}

struct Task {
    subscription: Subscription,
    listing: watch::Sender<Listing>,
    prober: Prober,
    changed: Arc<Notify>,
    /// The system's resolvers, and when they were read.
    system: Option<(Resolvers, Instant)>,
}

impl Task {
    async fn run(mut self) {
        loop {
            let began = Instant::now();
            match self.refresh().await {
                Ok(lifetime) => sleep_until(began + lifetime).await,
                Err(cause) => {
                    let targets = self.listing.borrow().targets();
                    let unusable = self.listing.borrow().unusable.clone();
                    let status = Status::Failed(format!("{cause:#}"));
                    self.commit(targets, unusable, status).await;
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    /// Looks the name up, lists the result, and returns for how long that holds.
    async fn refresh(&mut self) -> anyhow::Result<Duration> {
        let resolvers = self.resolvers()?;
        let name = Name::from_ascii(format!("{}.", self.subscription.name))?;
        let answer = resolvers.lookup(&name, RecordType::SRV).await?;
        if answer.records.data.is_empty() {
            let status = Status::Vanished(if answer.name_exists {
                "has no SRV records"
            } else {
                "does not exist (NXDOMAIN)"
            });
            self.commit(Vec::new(), BTreeSet::new(), status).await;
            return Ok(RETRY_INTERVAL);
        }
        let mut targets = Targets::read(&answer.records.data)?;
        let resolvers = resolvers.starting_at(answer.server);
        let additionals = Additionals::new(answer.additionals);
        let address_ttl = self.resolve(&mut targets, &additionals, &resolvers).await;
        let ttl = Duration::from_secs(answer.records.ttl.min(address_ttl).into());
        let mut lifetime = ttl.clamp(MIN_TTL, MAX_TTL);
        let Targets { usable, unusable } = targets;
        if let Some(record) = unusable.first().filter(|_| usable.is_empty()) {
            bail!("none of its records can be used, such as {record}");
        }
        if let Some(unresolved) = usable.iter().find(|it| it.failure.is_some()) {
            if usable.iter().all(|it| it.ips.is_empty()) {
                let cause = unresolved.failure.as_deref().unwrap_or_default();
                let host = unresolved.address.host();
                bail!("none of its targets resolves, such as {host}: {cause}");
            }
            lifetime = lifetime.min(HOST_RETRY_INTERVAL);
        }
        let status = if usable.is_empty() {
            Status::NotOffered
        } else {
            Status::Current
        };
        self.commit(usable, unusable, status).await;
        Ok(lifetime)
    }

    fn resolvers(&mut self) -> anyhow::Result<Resolvers> {
        let servers = &self.subscription.servers;
        if !servers.is_empty() {
            let server = |at: &SocketAddr| Server::new(at.to_string(), vec![*at]);
            return Ok(Resolvers::new(servers.iter().map(server).collect()));
        }
        if let Some((resolvers, read_at)) = &self.system
            && read_at.elapsed() < SYSTEM_SERVERS_INTERVAL
        {
            return Ok(resolvers.clone());
        }
        let advice = "cannot read /etc/resolv.conf, so set dns_servers";
        let resolvers = Resolvers::new(Server::of_system().context(advice)?);
        self.system = Some((resolvers.clone(), Instant::now()));
        Ok(resolvers)
    }

    /// Gives the targets their addresses, and returns the least TTL of those. If some hosts are
    /// slow to resolve, the targets are listed meanwhile with the addresses that are known.
    async fn resolve(
        &self,
        targets: &mut Targets,
        additionals: &Additionals,
        resolvers: &Resolvers,
    ) -> u32 {
        self.copy_last_addresses(&mut targets.usable);
        let hosts = targets.usable.iter().map(|it| it.address.host().to_owned());
        let mut pending: BTreeSet<String> = hosts.collect();
        let mut lookups = Vec::new();
        for host in pending.clone() {
            lookups.push(async move {
                let found = HostAddresses::of(&host, additionals, resolvers).await;
                (host, found)
            });
        }
        // In a fixed order, hosts that hang could keep the same others from ever having a turn.
        fastrand::shuffle(&mut lookups);
        let mut lookups = stream::iter(lookups).buffer_unordered(MAX_HOST_LOOKUPS);
        let (began, mut ttl) = (Instant::now(), NO_TTL);
        for wait in [SLOW_HOST_WAIT, HOSTS_TIMEOUT] {
            while let Ok(Some((host, found))) = timeout_at(began + wait, lookups.next()).await {
                ttl = ttl.min(found.ttl);
                update_host(&mut targets.usable, &host, &found);
                pending.remove(&host);
            }
            if pending.is_empty() {
                return ttl;
            }
            if targets.usable.iter().any(|it| !it.ips.is_empty()) {
                let (usable, unusable) = (self.interim(&targets.usable), targets.unusable.clone());
                self.commit(usable, unusable, Status::Current).await;
            }
        }
        let late = HostAddresses::failed(format!("no answer in {HOSTS_TIMEOUT:?}"));
        for host in &pending {
            update_host(&mut targets.usable, host, &late);
        }
        ttl
    }

    /// The targets to list while some hosts are being looked up. Those that have left the records
    /// stay for as long as a new one, which may be their replacement, has no address.
    fn interim(&self, targets: &[Target]) -> Vec<Target> {
        let mut all = targets.to_vec();
        if targets
            .iter()
            .any(|it| it.ips.is_empty() && it.failure.is_none())
        {
            let listed: BTreeSet<_> = targets.iter().map(|it| &it.address).collect();
            let last = self.listing.borrow().targets();
            all.extend(last.into_iter().filter(|it| !listed.contains(&it.address)));
        }
        all
    }

    fn copy_last_addresses(&self, targets: &mut [Target]) {
        let listing = self.listing.borrow();
        let last = listing.members.iter().map(|it| &it.target);
        let by_host: HashMap<_, _> = last.map(|it| (it.address.host(), it)).collect();
        for target in targets {
            if let Some(last) = by_host.get(target.address.host()) {
                target.ips.clone_from(&last.ips);
                target.failure.clone_from(&last.failure);
            }
        }
    }

    /// Replaces the listing. New targets are checked first, since they count as failing until
    /// then, and may replace all the others.
    async fn commit(&self, targets: Vec<Target>, unusable: BTreeSet<String>, status: Status) {
        let is_same = {
            let old = self.listing.borrow();
            old.status == status && old.unusable == unusable && old.targets() == targets
        };
        if is_same {
            return;
        }
        let members = self.members(targets);
        let mut first_results = Vec::new();
        for member in &members {
            first_results.extend(member.checks.iter().map(RunningCheck::first_result));
        }
        timeout(FIRST_CHECK_WAIT, join_all(first_results))
            .await
            .ok();
        let has_vanished = match status {
            Status::Failed(_) => self.listing.borrow().has_vanished,
            _ => matches!(status, Status::Vanished(_)),
        };
        self.listing.send_replace(Listing {
            members,
            unusable,
            status,
            has_vanished,
        });
        self.changed.notify_one();
    }

    /// Pairs each target with its checks. A target that is listed already keeps its own.
    fn members(&self, targets: Vec<Target>) -> Vec<Member> {
        let listing = self.listing.borrow();
        let listed = listing.members.iter();
        let listed: HashMap<_, _> = listed.map(|it| (&it.target.address, it)).collect();
        let member = |target: Target| {
            let checks = match listed.get(&target.address) {
                Some(old) if old.target.ips == target.ips => old.checks.clone(),
                // A target that keeps its first address keeps its results until the next probe.
                Some(old) if old.target.ips.first() == target.ips.first() => {
                    self.start_checks(&target, &old.checks)
                }
                _ => self.start_checks(&target, &[]),
            };
            Member { target, checks }
        };
        targets.into_iter().map(member).collect()
    }

    fn start_checks(&self, target: &Target, earlier: &[RunningCheck]) -> Arc<[RunningCheck]> {
        if target.ips.is_empty() {
            return Arc::default();
        }
        let start = |check: &Check| {
            let instance = CheckedInstance {
                service: self.subscription.service.clone(),
                id: target.address.to_string(),
                address: target.address.clone(),
                sockets: Some(target.sockets()),
            };
            let changed = self.changed.clone();
            let on_change = move || changed.notify_one();
            let earlier = earlier.iter().find(|it| it.check == *check);
            let outcome = earlier.and_then(RunningCheck::outcome);
            RunningCheck::start(&self.prober, instance, check, outcome, on_change)
        };
        self.subscription.checks.iter().map(start).collect()
    }
}

fn update_host(targets: &mut [Target], host: &str, found: &HostAddresses) {
    for target in targets.iter_mut().filter(|it| it.address.host() == host) {
        target.update(found);
    }
}
