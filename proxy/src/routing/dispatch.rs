//! The whole decision for one request: route, service, pool, instance.

use std::sync::Arc;

use fastrand::Rng;
use tagway_config::{Action, PoolRef, RouteSpec};

use super::{Request, Table, Target, Ticket};
use crate::telemetry::Counters;
use crate::upstream::Lease;

/// It holds no part of the table but its own target, so a long request pins no old snapshot.
pub struct Dispatch {
    pub target: Arc<Target>,
    /// Of the pool that was picked, else of the service.
    pub counters: Arc<Counters>,
    /// `None` if the route does not forward, or has nothing to send to.
    pub instance: Option<Picked>,
}

pub struct Picked {
    pub lease: Lease,
    /// The route as the picked instance declares it.
    pub spec: Arc<RouteSpec>,
}

/// `wanted` is a pool that a trusted client asked for. `None` if no route matches.
pub fn dispatch(
    table: &Table,
    request: &Request<'_>,
    wanted: Option<&PoolRef>,
    ticket: Ticket,
    rng: &mut Rng,
) -> Option<Dispatch> {
    let target = table.find(request)?.target(request, ticket);
    target.in_use.mark();
    let pool = match wanted {
        _ if target.spec.action != Action::Forward => None,
        Some(wanted) => target.named_pool(wanted),
        None => target.pool(request, ticket),
    };
    let instance = pool.and_then(|pool| pool.pick(rng)).map(|backend| Picked {
        lease: backend.endpoint.lease(),
        spec: backend.spec.clone(),
    });
    Some(Dispatch {
        target: target.clone(),
        counters: pool.map_or(&target.counters, |pool| &pool.counters).clone(),
        instance,
    })
}
