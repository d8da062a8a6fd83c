//! Finds the instances from which an `errors` filter gets its pages, or that get a mirror's copies.
//!
//! Such a service needs no route, so its pool comes from the snapshot and not from the table.

use std::sync::Arc;

use tagway_config::{Action, ErrorsFilter, RouteSpec};
use tagway_engine::upstream::Pool;

use super::{ServiceInstance, Snapshot};

impl Snapshot {
    /// The pool with the largest share of the filter's service. `None` if no instance can serve.
    pub fn page_pool(&self, filter: &ErrorsFilter) -> Option<Pool> {
        self.service_pool(&filter.service, filter.traefik_service.as_deref())
    }

    /// The pool with the largest share of a service. `traefik_service` chooses among its ports.
    pub fn service_pool(&self, name: &str, traefik_service: Option<&str>) -> Option<Pool> {
        let service = self.services.get(name)?;
        service.observer.mark_used();
        let usable = || service.instances.iter().filter(|it| it.is_usable());
        let shares = service.shares.iter();
        let shares =
            shares.filter(|(pool, share)| **share > 0.0 && usable().any(|it| it.pool == **pool));
        let (pool, _) = shares.max_by(|a, b| a.1.total_cmp(b.1))?;

        // Only the best instances serve, and on the port that is meant.
        let rank = |it: &ServiceInstance| {
            let lacks_named_route = named_route(it, traefik_service).is_none();
            (
                lacks_named_route,
                !it.is_mesh,
                it.is_extra_port,
                it.availability,
            )
        };
        let of_pool = || usable().filter(|it| it.pool == *pool);
        let best = of_pool().map(rank).min()?;
        let members = of_pool().filter(|it| rank(it) == best).filter_map(|it| {
            // A route of the instance says which protocol it speaks.
            let route = named_route(it, traefik_service).or_else(|| http_routes(it).next());
            let mut route = route.cloned().unwrap_or_default();
            if it.is_mesh {
                Arc::make_mut(&mut route).forwarding.connect = true;
            }
            it.weighted_endpoint(&route)
        });
        let counters = service.counters.get(&Some(pool.clone()));
        let counters = counters.cloned().unwrap_or_default();
        Some(Pool::new(pool.clone(), members.collect(), counters))
    }
}

fn http_routes(instance: &ServiceInstance) -> impl Iterator<Item = &Arc<RouteSpec>> {
    let routes = instance.routes.iter();
    routes.filter(|route| route.action == Action::Forward && route.matcher.is_http())
}

/// The instance's route to the Traefik service `name`.
fn named_route<'a>(
    instance: &'a ServiceInstance,
    name: Option<&str>,
) -> Option<&'a Arc<RouteSpec>> {
    if let Some(route) = &instance.tags.service_route {
        return Some(route);
    }
    let name = name?;
    http_routes(instance).find(|route| route.sharing.as_ref().is_some_and(|it| it.group == name))
}
