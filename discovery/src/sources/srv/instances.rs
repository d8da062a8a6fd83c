//! Turns a table and the listing of its name into instances and problems, and saved instances back
//! into targets.

use std::collections::BTreeMap;

use tagway_config::{Problem, SrvService};

use super::follower::{Listing, Member, Status};
use super::targets::Target;
use crate::model::{Health, Instance, Source, SrvRecord};
use crate::sources::check::RunningCheck;

/// RFC 2782 gives the weight 0 "a very small chance" beside other weights. So in a priority that
/// has both, 0 counts as 1 and the others are multiplied by this.
const ZERO_WEIGHT_RATIO: u32 = 100;

/// The kinds of weight that the records of one priority have.
#[derive(Default)]
struct Weights {
    has_zero: bool,
    has_positive: bool,
}

/// `order` is the table's place in the config.
pub(super) fn instances(table: &SrvService, order: u64, listing: &Listing) -> Vec<Instance> {
    let mut priorities = BTreeMap::<u16, Weights>::new();
    for Member { target, .. } in &listing.members {
        let weights = priorities.entry(target.priority).or_default();
        weights.has_zero |= target.weight == 0;
        weights.has_positive |= target.weight > 0;
    }
    let instance = |Member { target, checks }: &Member| {
        let weights = &priorities[&target.priority];
        let mut weight = u32::from(target.weight);
        if weights.has_zero && weights.has_positive {
            weight *= ZERO_WEIGHT_RATIO;
        }
        let failing_check = checks.iter().find_map(RunningCheck::failure);
        let id = format!("{}-{}", table.id_prefix, target.address);
        Instance {
            socket: target.sockets().first().copied(),
            other_ips: target.ips.iter().skip(1).copied().collect(),
            tags: table.tags.clone(),
            weight: weight.max(1).saturating_mul(table.weight),
            health: if failing_check.is_none() {
                Health::Passing
            } else {
                Health::Critical
            },
            failing_check,
            registered: order,
            srv: Some(Box::new(SrvRecord {
                name: table.name.clone(),
                priority: target.priority,
                tier: priorities.range(..target.priority).count(),
                weight: target.weight,
                ips: target.ips.clone(),
            })),
            ..Instance::new(Source::Srv, &table.service, &id, target.address.clone())
        }
    };
    listing.members.iter().map(instance).collect()
}

/// The targets behind those of a service's saved instances that came from the records of `name`.
pub(super) fn saved_targets(saved: &[Instance], name: &str) -> Vec<Target> {
    let target = |instance: &Instance| {
        let record = instance.srv.as_ref().filter(|it| it.name == name)?;
        Some(Target {
            address: instance.address.clone(),
            priority: record.priority,
            weight: record.weight,
            ips: record.ips.clone(),
            failure: None,
        })
    };
    let mut targets: Vec<_> = saved.iter().filter_map(target).collect();
    targets.sort_by(|a, b| a.address.cmp(&b.address));
    targets.dedup_by(|a, b| a.address == b.address);
    targets
}

pub(super) fn problems(name: &str, listing: &Listing) -> Vec<Problem> {
    let mut problems = Vec::new();
    match &listing.status {
        Status::Pending | Status::Current => {}
        Status::NotOffered => {
            let message = format!("{name} has only the target \".\", so it gives no instances");
            problems.push(Problem::new("srv-empty", message));
        }
        Status::Vanished(how) => problems.push(Problem::new("srv-empty", format!("{name} {how}"))),
        Status::Failed(cause) => {
            let meanwhile = if listing.members.is_empty() {
                "it has no instances"
            } else {
                "its last instances are still used"
            };
            let message = format!("cannot look up {name} ({cause}); {meanwhile}");
            problems.push(Problem::new("srv-unreadable", message));
        }
    }
    for record in &listing.unusable {
        let message = format!(
            "a record of {name} leads to {record:?}, which is not a host name with a port above 0"
        );
        problems.push(Problem::new("bad-instance", message));
    }
    for Member { target, .. } in &listing.members {
        let Some(cause) = &target.failure else {
            continue;
        };
        let meanwhile = match target.ips.first() {
            Some(ip) => format!("its last address, {ip}, is still used"),
            None => "its instances get no traffic".to_owned(),
        };
        let host = target.address.host();
        let message =
            format!("{host:?}, a target of {name}, does not resolve ({cause}); {meanwhile}");
        problems.push(Problem::new("unresolved-host", message));
    }
    problems
}
