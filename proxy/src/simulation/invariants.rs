//! The invariants that must hold in every seed, with their time bounds.
//!
//! A change is *overdue* at a replica once [`CALM_BOUND`] has passed, or [`FAULT_BOUND`] if the
//! replica met a fault meanwhile. It is not overdue while the replica *says that it is behind*, nor
//! for [`CALM_BOUND`] after that. A replica says so by a failure in its source's status, or by a
//! problem. A problem that blames the server counts only if the server has given it cause.

use std::collections::BTreeSet;
use std::time::Duration;

use tagway_config::{Phase, Policy, Problem, Role};
use tagway_discovery::Source;

use super::fleet::{Instance, Stage};
use super::history::{Version, describe};
use super::operator::{Action, Command, short_name};
use super::replica::Replica;
use super::setup::{BUSY_SERVICES, HOLD_GRACE};
use super::world::{Server, World};
use crate::control::{fingerprint, has_colors_of};

/// tagway's half second, and as much again for the steps of the clocks and the network.
pub const CALM_BOUND: Duration = Duration::from_secs(1);
/// tagway notices a watch that hangs or lags within 5 s.
pub const FAULT_BOUND: Duration = Duration::from_secs(6);
/// After a fault has ended, a replica may still be pausing between its tries.
const AFTERMATH: Duration = Duration::from_secs(2);
/// A watch that began without a right lasts for up to this long after the right is back.
const DENIAL_AFTERMATH: Duration = Duration::from_secs(32);
/// From the end of all faults and deploys. A hold may take all of its grace.
pub const AGREEMENT_BOUND: Duration = HOLD_GRACE.saturating_add(FAULT_BOUND);
/// From the same moment. `source-lagging` stays for up to 30 s after its last sign, so as not to flap.
pub const ALL_CLEAR_BOUND: Duration = Duration::from_secs(45);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Invariant {
    /// A request goes to a color, a canary or a drained instance only if the stored policy allows
    /// that, or an earlier one did whose replacement is not overdue.
    TrafficFollowsPolicy,
    /// A replica has the stored policy, or an earlier one whose replacement is not overdue. While it
    /// runs, it never goes back to an earlier one. While it says that it is behind, it may hold some
    /// keys of one version beside those of a later one.
    PolicyIsCurrent,
    /// The same, where the replica has a split or a drain that was deleted. Nor does a replica store
    /// a split or a drain that no command asked for.
    DeletedPolicyStaysDeleted,
    /// An instance gets no request before it is healthy, nor once its leaving is overdue.
    LeftInstanceGetsNothing,
    /// A request finds an instance if the policy allows one whose arrival is overdue, unless the
    /// replica lists some problem.
    HealthyInstanceGetsTraffic,
    /// A write that was answered with 200 is in the store, and no replica undoes it unasked.
    AcknowledgedWriteIsKept,
    /// Within [`AGREEMENT_BOUND`], every replica has the stored policy and serves exactly the healthy
    /// instances. Within [`ALL_CLEAR_BOUND`], none says any more that it is behind.
    ReplicasAgree,
    /// No task panics, or loops without waiting.
    NothingPanicsOrSpins,
}

#[derive(Debug, Clone)]
pub struct Violation {
    pub invariant: Invariant,
    pub detail: String,
}

/// Judges one replica, from its start to its end.
pub struct Observer {
    host: usize,
    started_at: Duration,
    /// For each service with policy, the oldest version that the replica may still have.
    oldest_version: [usize; BUSY_SERVICES],
    /// When it last said that it is behind with each of these.
    behind_on_policy: Option<Duration>,
    behind_on_instances: Option<Duration>,
    behind_on_allocations: Option<Duration>,
    /// The replica's problems and failing sources, for the trace.
    says: BTreeSet<String>,
}

impl Observer {
    pub fn new(host: usize, started_at: Duration) -> Self {
        Self {
            host,
            started_at,
            oldest_version: [0; BUSY_SERVICES],
            behind_on_policy: None,
            behind_on_instances: None,
            behind_on_allocations: None,
            says: BTreeSet::new(),
        }
    }

    /// Reads the replica's status, and checks its policy.
    pub fn look(&mut self, world: &World, replica: &Replica) {
        self.read_status(world, replica);
        let snapshot = replica.admin.snapshots.load();
        for service in 0..BUSY_SERVICES {
            if let Some(known) = snapshot.services.get(&*world.setup.services[service].key) {
                self.check_policy(world, service, &known.policy);
            }
        }
    }

    pub fn check_request(&mut self, world: &World, replica: &Replica, instance: &Instance) {
        if self.judge_request(world, replica, instance).is_none() {
            return;
        }
        // The request may have waited, and the status may have changed meanwhile.
        self.read_status(world, replica);
        if let Some((invariant, cause)) = self.judge_request(world, replica, instance) {
            let (host, name) = (&world.hosts[self.host].name, &instance.name);
            world.violate(
                invariant,
                format!("{host} sent a request to {name}, {cause}"),
            );
        }
    }

    /// Checks a request to `service` that found no route, or no instance.
    pub fn check_lost_request(&mut self, world: &World, replica: &Replica, service: usize) {
        self.read_status(world, replica);
        let is_loading = !replica.admin.snapshots.load().loaded;
        let has_problem = self.says.iter().any(|said| said != "consul-slower");
        // A snapshot may show a healthy instance as a canary or as failing, until its agent syncs.
        let lost_at = world.hosts[self.host].exposure.lock().state_lost_at;
        let is_misinformed = lost_at.is_some_and(|at| world.now() <= at + AGREEMENT_BOUND);
        if is_loading || has_problem || is_misinformed || service >= BUSY_SERVICES {
            return;
        }
        let registered = world.registered(service);
        let history = world.history.lock();
        let version = history.of(service).last().unwrap();
        if !self.is_overdue(world, version.since, self.behind_on_policy) {
            return;
        }
        let should_serve = |instance: &&Instance| {
            instance.stage == Stage::Healthy
                && !instance.version.is_canary
                && allows(&version.policy, instance, None)
                // Nomad's checks are polled, and `FAULT_BOUND` covers that too.
                && self.is_overdue(world, instance.stage_since + FAULT_BOUND, self.behind_on_instances)
        };
        if let Some(instance) = registered.iter().find(should_serve) {
            let (host, name) = (&world.hosts[self.host].name, &instance.name);
            let detail = format!("{host} lost a request, with no problem, while {name} is healthy");
            world.violate(Invariant::HealthyInstanceGetsTraffic, detail);
        }
    }

    fn judge_request(
        &self,
        world: &World,
        replica: &Replica,
        instance: &Instance,
    ) -> Option<(Invariant, String)> {
        if instance.stage < Stage::Healthy {
            let cause = "which has never been healthy".into();
            return Some((Invariant::LeftInstanceGetsNothing, cause));
        }
        if let Some(left_at) = instance.left_at
            && self.is_overdue(world, left_at, self.behind_on_instances)
        {
            let cause = format!("which left {:?} ago", world.now() - left_at);
            return Some((Invariant::LeftInstanceGetsNothing, cause));
        }
        if instance.service >= BUSY_SERVICES {
            return None;
        }
        // A replica that cannot hear Nomad cannot tell a canary from the others.
        let is_canary = world.is_canary(instance) && !is_recent(world, self.behind_on_allocations);
        let canary_mark = is_canary.then(|| mark_of(world, replica, instance));
        let history = world.history.lock();
        let versions = history.of(instance.service);
        let mut tolerated = (self.oldest_version[instance.service]..versions.len())
            .rev()
            .take_while(|number| !self.is_outdated(world, versions, *number));
        if tolerated.any(|it| allows(&versions[it].policy, instance, canary_mark.as_deref())) {
            return None;
        }
        let policy = describe(history.latest(instance.service));
        let cause = format!("which the policy {policy} does not allow");
        Some((Invariant::TrafficFollowsPolicy, cause))
    }

    fn check_policy(&mut self, world: &World, service: usize, policy: &Policy) {
        let history = world.history.lock();
        let versions = history.of(service);
        let mut matching = (self.oldest_version[service]..versions.len())
            .filter(|number| versions[*number].policy == *policy);
        if let Some(oldest) = matching.next() {
            self.oldest_version[service] = oldest;
            if !self.is_outdated(world, versions, matching.next_back().unwrap_or(oldest)) {
                return;
            }
        }
        let candidates = &versions[self.oldest_version[service]..];
        if is_recent(world, self.behind_on_policy) && is_mix_of(candidates, policy) {
            return;
        }
        let latest = history.latest(service);
        let has_deleted_key = policy.split.is_some() && latest.split.is_none()
            || !drains(policy).is_subset(&drains(latest));
        let invariant = if has_deleted_key {
            Invariant::DeletedPolicyStaysDeleted
        } else {
            Invariant::PolicyIsCurrent
        };
        let detail = format!(
            "{} has {} for {}, whose policy has been {} for {:?}",
            world.hosts[self.host].name,
            describe(policy),
            world.setup.services[service].key,
            describe(latest),
            world.now() - versions[versions.len() - 1].since,
        );
        world.violate(invariant, detail);
    }

    fn is_outdated(&self, world: &World, versions: &[Version], number: usize) -> bool {
        let replacement = versions.get(number + 1);
        replacement.is_some_and(|it| self.is_overdue(world, it.since, self.behind_on_policy))
    }

    fn is_overdue(&self, world: &World, changed_at: Duration, behind: Option<Duration>) -> bool {
        let disturbed_at = world.hosts[self.host].exposure.lock().disturbed_at;
        let met_a_fault = disturbed_at + AFTERMATH >= changed_at;
        let bound = if met_a_fault { FAULT_BOUND } else { CALM_BOUND };
        world.now() > changed_at + bound && !is_recent(world, behind)
    }

    fn read_status(&mut self, world: &World, replica: &Replica) {
        let (admin, now) = (&replica.admin, Some(world.now()));
        let mut says = BTreeSet::new();
        for status in admin.feed.sources() {
            if status.failure.is_none() {
                continue;
            }
            says.insert(format!("{} fails", status.source.name()));
            if status.source == Source::Nomad {
                self.behind_on_allocations = now;
            }
            if (status.source == Source::Consul) == (world.primary() == Server::Consul) {
                (self.behind_on_policy, self.behind_on_instances) = (now, now);
            }
        }
        let exposure = world.hosts[self.host].exposure.lock();
        let within = |at: Option<Duration>, span| at.is_some_and(|at| world.now() <= at + span);
        // A replica saves that it was denied, and acts on that when it next starts.
        let denial_met_at = exposure.denied_at.map(|at| at.max(self.started_at));
        let was_denied = within(denial_met_at, DENIAL_AFTERMATH);
        let lost_state = exposure.state_lost_at.is_some();
        for Problem { kind, message, .. } in admin.problems(&admin.snapshots.load()) {
            match kind.as_str() {
                "source-lagging" => {
                    // One server's lag is no excuse for what the other one knows.
                    let is_of_nomad = message.contains("Nomad");
                    if is_of_nomad {
                        self.behind_on_allocations = now;
                    }
                    if is_of_nomad == (world.primary() == Server::Nomad) {
                        (self.behind_on_policy, self.behind_on_instances) = (now, now);
                    }
                }
                "policy-denied" | "policy-held" if was_denied => self.behind_on_policy = now,
                "consul-unreadable" => self.behind_on_instances = now,
                "instance-held"
                | "consul-no-services"
                | "consul-no-instances"
                | "consul-filtered"
                    if was_denied || lost_state =>
                {
                    self.behind_on_instances = now;
                }
                _ => {}
            }
            says.insert(kind);
        }
        if says != self.says {
            let host = &world.hosts[self.host].name;
            world.log(format_args!("{host} says {:?}", Vec::from_iter(&says)));
            self.says = says;
        }
    }
}

fn is_recent(world: &World, at: Option<Duration>) -> bool {
    at.is_some_and(|at| world.now() <= at + CALM_BOUND)
}

/// How a rollout's list of members names the instance.
fn mark_of(world: &World, replica: &Replica, instance: &Instance) -> String {
    let snapshot = replica.admin.snapshots.load();
    let service = &snapshot.services[&*world.setup.services[instance.service].key];
    let mut instances = service.instances.iter();
    let listed = instances.find(|it| it.registration.id == instance.id);
    listed.map(fingerprint).unwrap_or_default()
}

/// The documented rules, stated apart from the code that routes by them.
fn allows(policy: &Policy, instance: &Instance, canary_mark: Option<&str>) -> bool {
    if policy.drained.contains(&instance.id, &instance.node) {
        return false;
    }
    let in_split = |pool: &str| {
        let mut weights = policy.split.iter().flat_map(|split| split.weights());
        weights.any(|(name, weight)| name.to_string() == pool && *weight > 0.0)
    };
    if let Some(mark) = canary_mark {
        return match policy
            .rollout
            .as_ref()
            .filter(|it| it.members.contains(mark))
        {
            Some(rollout) if rollout.is_live() => true,
            Some(rollout) if rollout.phase == Phase::Failed => false,
            _ => in_split("canary"),
        };
    }
    let Some(color) = instance.version.color else {
        return true;
    };
    let trial = policy.rollout.as_ref();
    let trial = trial.filter(|rollout| rollout.is_live() && has_colors_of(policy, rollout));
    if let Some((live, stage)) = trial.and_then(|rollout| rollout.colors.as_ref()) {
        return color == live || color == stage;
    }
    match (&policy.split, policy.colors.get(&Role::Live)) {
        (Some(_), _) => in_split(color),
        (None, live) => live.is_none_or(|live| live.to_string() == color),
    }
}

/// Whether each key of `policy` is as one of `versions` has it.
fn is_mix_of(versions: &[Version], policy: &Policy) -> bool {
    let policies = || versions.iter().map(|version| &version.policy);
    let has_color = |role| policies().any(|it| it.colors.get(role) == policy.colors.get(role));
    Role::ALL.iter().all(has_color)
        && policies().any(|it| it.split == policy.split)
        && policies().any(|it| it.drained == policy.drained)
        && policies().any(|it| it.rollout == policy.rollout)
}

fn drains(policy: &Policy) -> BTreeSet<&str> {
    policy.drained.entries().collect()
}

/// Checks that each change that the host's replica has stored was asked of it, or is a rollout's.
pub fn check_write(world: &World, host: usize, service: usize, before: &Policy, after: &Policy) {
    let commands = world.hosts[host].commands.lock().clone();
    let of_service = commands.iter().filter(|command| command.service == service);
    let asked: Vec<_> = of_service.map(|command| &command.action).collect();
    let rollout_became =
        |phase| after.rollout != before.rollout && after.rollout.iter().any(|it| it.phase == phase);
    let switches = asked.contains(&&Action::Promote)
        || asked.contains(&&Action::Rollback)
        || rollout_became(Phase::Promoted);
    let is_registered = |entry: &str| {
        let registered = world.registered(service);
        registered
            .iter()
            .any(|it| entry.starts_with(&format!("{}@", it.id)))
    };
    let (drained_before, drained_after) = (drains(before), drains(after));

    let adds_split = after.split.is_some()
        && after.split != before.split
        && !asked.iter().any(|it| matches!(it, Action::Split(_)));
    let adds_drain = drained_after
        .difference(&drained_before)
        .any(|entry| !asked.contains(&&Action::Drain(entry.to_string())));
    let may_clear_split =
        asked.contains(&&Action::ClearSplit) || switches || rollout_became(Phase::Failed);
    let drops_split = before.split.is_some() && after.split.is_none() && !may_clear_split;
    let drops_drain = drained_before
        .difference(&drained_after)
        .any(|entry| is_registered(entry) && !asked.contains(&&Action::Undrain(entry.to_string())));
    let changes_colors = after.colors != before.colors
        && !switches
        && !asked.iter().any(|it| matches!(it, Action::Colors { .. }));
    let since = |policy: &Policy| policy.rollout.as_ref().map(|rollout| rollout.since);
    let rewinds_rollout = since(after) < since(before);

    let invariant = if adds_split || adds_drain {
        Invariant::DeletedPolicyStaysDeleted
    } else if drops_split || drops_drain || changes_colors || rewinds_rollout {
        Invariant::AcknowledgedWriteIsKept
    } else {
        return;
    };
    let (host, before, after) = (&world.hosts[host].name, describe(before), describe(after));
    world.violate(
        invariant,
        format!("{host} stored {after} over {before} unasked"),
    );
}

/// Checks that some version since `first_version` shows what `command` asked for.
pub fn check_acknowledgement(world: &World, command: &Command, first_version: usize) {
    let shows = |policy: &Policy| {
        let color = |role| policy.colors.get(&role).map(ToString::to_string);
        let phase = policy.rollout.as_ref().map(|rollout| rollout.phase);
        match &command.action {
            Action::Split(asked) => policy.split.iter().any(|split| {
                let stored = split.to_string();
                asked.split(' ').all(|pair| stored.contains(pair))
            }),
            Action::ClearSplit | Action::Promote | Action::Rollback => policy.split.is_none(),
            Action::Colors { live, stage } => {
                color(Role::Live).as_deref() == Some(live)
                    && color(Role::Stage).as_deref() == Some(stage)
            }
            Action::Drain(entry) => drains(policy).contains(entry.as_str()),
            Action::Undrain(entry) => !drains(policy).contains(entry.as_str()),
            Action::Rollout("abort") => phase == Some(Phase::Failed),
            Action::Rollout("pause") => phase == Some(Phase::Paused),
            Action::Rollout(_) => policy.rollout.iter().any(|rollout| rollout.is_live()),
        }
    };
    // There is nothing to store for an instance that has left.
    if let Action::Drain(entry) = &command.action {
        let registered = world.registered(command.service);
        if !registered
            .iter()
            .any(|it| entry.starts_with(&format!("{}@", it.id)))
        {
            return;
        }
    }
    let history = world.history.lock();
    let versions = &history.of(command.service)[first_version..];
    // A switch of colors asks for no particular policy, but must change the one before it.
    let colors = &versions[0].policy.colors;
    let is_switch = match command.action {
        Action::Promote => colors.get(&Role::Stage) != colors.get(&Role::Live),
        Action::Rollback => colors.get(&Role::Last) != colors.get(&Role::Live),
        _ => false,
    };
    let mut candidates = versions.iter().skip(usize::from(is_switch));
    if !candidates.any(|version| shows(&version.policy)) {
        let detail = format!("`{}` was answered with 200, and not stored", command.action);
        world.violate(Invariant::AcknowledgedWriteIsKept, detail);
    }
}

/// The first way in which a replica differs from the store or the fleet, if there is one.
pub fn disagreement(world: &World) -> Option<String> {
    for host in &world.hosts {
        let name = &host.name;
        let Some(replica) = host.replica() else {
            return Some(format!("{name} does not run"));
        };
        let snapshot = replica.admin.snapshots.load();
        for (number, service) in world.setup.services.iter().enumerate() {
            let key = &service.key;
            let Some(known) = snapshot.services.get(&**key) else {
                return Some(format!("{name} does not know {key}"));
            };
            if number < BUSY_SERVICES && *known.policy != *world.history.lock().latest(number) {
                return Some(format!("{name} has {} for {key}", describe(&known.policy)));
            }
            let instances = known
                .instances
                .iter()
                .filter(|it| it.serves() || it.drained);
            let served: BTreeSet<_> = instances
                .map(|it| short_name(&it.registration.id))
                .collect();
            let registered = world.registered(number);
            let healthy = registered.iter().filter(|it| it.stage == Stage::Healthy);
            let healthy: BTreeSet<_> = healthy.map(|it| it.name.as_str()).collect();
            if served != healthy {
                return Some(format!("{name} serves {served:?} in place of {healthy:?}"));
            }
        }
    }
    None
}

/// The first replica that says that it is behind, with what it says.
pub fn complaint(world: &World) -> Option<String> {
    let is_behind = |said: &&String| {
        // `policy-held` rightly stays until a lost key is written again.
        let kinds = ["source-lagging", "policy-denied", "instance-held"];
        let is_of_consul = said.starts_with("consul-") && *said != "consul-slower";
        said.ends_with("fails") || is_of_consul || kinds.contains(&said.as_str())
    };
    world.hosts.iter().find_map(|host| {
        let replica = host.replica()?;
        let observer = replica.observer.lock();
        let said = observer.says.iter().find(is_behind)?;
        Some(format!("{} still says {said:?}", host.name))
    })
}
