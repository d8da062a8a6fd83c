//! Serves `/v1/explain`: where a request would go, and why.
//!
//! The handler looks the request up in the same route table that real traffic uses, and sends
//! nothing upstream. It then says of each instance whether it could get the request.

mod assets;
mod causes;
mod mesh;
mod request;
mod rollout;
mod views;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use tagway_config::{Action, FilterRef, PoolRef, Role};
use tagway_engine::routing::{HashKey, Request, Route, Target, is_ambiguous_path};

pub use views::ExplainView;

use super::views::{RouteView, ShareView};
use super::{ApiError, Shared};
use crate::control::{Service, ServiceInstance, Snapshot};
use request::{ExplainRequest, Parameters};
use views::{EligibilityView, FilterView, NearMissView, PoolShareView};

const MAX_NEAR_MISSES: usize = 10;
const EJECTED: &str =
    "ejected after failed requests: it gets only trials, unless there is nothing better";

/// The route that a request would take, those that it nearly would, and which instances could get it.
#[utoipa::path(get, path = "/v1/explain", tag = "reads", params(Parameters), responses(
    (status = 200, description = "The explanation", body = ExplainView),
))]
pub async fn explain(
    State(admin): Shared,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Json<ExplainView>, ApiError> {
    let snapshot = admin.snapshots.load();
    let asked = ExplainRequest::new(
        pairs.into_iter().collect(),
        &admin.engine.listeners,
        &snapshot,
    )
    .map_err(ApiError::invalid)?;
    let request = asked.request();
    let found = snapshot.table.lookup(&request);
    let route = found.as_ref().map(|found| found.route);
    let near = snapshot
        .table
        .near_misses(&request, route.map(|route| &route.key));
    let near = near.into_iter().take(MAX_NEAR_MISSES);
    let of_listener = snapshot.config.listener_filters.get(request.listener);
    let departures = &admin.snapshots.departures;
    let mut view = ExplainView {
        url: asked.url(),
        listener: request.listener.into(),
        outcome: "No route matches, so the answer is 404.".into(),
        causes: causes::likely_causes(&request, &snapshot, departures, &admin.feed),
        redirected_from: asked.redirected_from.clone(),
        near_misses: near.map(NearMissView::from).collect(),
        ..ExplainView::default()
    };
    view.add_filters(of_listener.into_iter().flatten(), "listener", &snapshot);
    if let Some(route) = route {
        view.add_route(route, &request, asked.wanted_pool.as_ref(), &snapshot);
        view.causes.extend(mesh::obstacles(route, &admin.feed));
    }
    for other in found.iter().flat_map(|found| &found.also_guarded_by) {
        let targets = other.targets.iter().map(|it| it.for_request(&request));
        let guards = targets.flat_map(|target| &target.guards);
        view.add_filters(guards, "route", &snapshot);
        view.outcome += &format!(" The guards of {} hold too.", other.key.matcher);
    }
    if asked.is_redirected_elsewhere {
        view.outcome = "This listener redirects to HTTPS before any route is tried.".into();
    } else if is_ambiguous_path(&snapshot.table, &request) {
        view.outcome =
            "Some servers would read this path as a guarded one, so the answer is 400.".into();
    } else if asked.is_udp() && route.is_none() {
        view.outcome = "No route matches, so the datagrams are dropped.".into();
    } else if request.tcp && route.is_none() {
        view.outcome = "No route matches, so the connection is closed.".into();
    } else if asked.is_pool_ignored && !view.pools.is_empty() {
        let client = request.client;
        view.outcome +=
            &format!(" Tagway-Pool is ignored, since {client} is not in pool_header_from.");
    }
    if let Some(plain) = &view.redirected_from {
        let redirect =
            format!("The listener {plain} redirects to HTTPS, and this is what follows. ");
        view.outcome.insert_str(0, &redirect);
    }
    Ok(Json(view))
}

impl ExplainView {
    /// Fills in the matched route, with its filters, pools and instances.
    fn add_route(
        &mut self,
        route: &Route,
        request: &Request<'_>,
        wanted: Option<&PoolRef>,
        snapshot: &Snapshot,
    ) {
        let targets = route.targets.iter().map(|t| t.for_request(request).clone());
        let (closed, open): (Vec<_>, Vec<_>) = targets.partition(|it| it.turns_away(request));
        let chosen = route.target(request, HashKey(0));
        if chosen.turns_away(request) {
            return self.add_maintenance(route, chosen, request, snapshot);
        }
        let route = Route {
            key: route.key.clone(),
            targets: open,
        };
        let mut shown = RouteView::from(&route);
        if let Some(wanted) = wanted {
            pin_pool(&mut shown.pools, &route.targets, wanted);
        }
        for target in &route.targets {
            self.add_filters(
                target.spec.filters.iter().chain(&target.guards),
                "route",
                snapshot,
            );
            let service = snapshot.services.get(&target.service);
            if let Some(service) = service.filter(|_| target.spec.action == Action::Forward) {
                // `Tagway-Pool` overrules a rollout.
                let rollout_service = wanted.is_none().then_some(&**service);
                let eligibility =
                    |instance| eligibility(instance, rollout_service, target, &shown.pools);
                self.instances
                    .extend(service.instances.iter().map(eligibility));
            }
        }
        let with_share = shown.pools.iter().filter(|pool| pool.percent > 0.0);
        self.pools = with_share.clone().map(PoolShareView::from).collect();
        self.sticky_pool = sticky_pool(&route, request).filter(|_| wanted.is_none());
        self.outcome = outcome(&route.targets[0], with_share.collect());
        for service in closed.iter().map(|target| &target.service) {
            self.outcome += &format!(" {service} is in maintenance, and gets none.");
        }
        if chosen.policy.maintenance.is_some() {
            let service = &chosen.service;
            self.outcome += &format!(" {service} is in maintenance, but lets this request pass.");
        }
        let fallbacks = route.targets.iter().filter(|_| wanted.is_none());
        self.outcome
            .extend(fallbacks.filter_map(|target| assets::fallback(target, request)));
        self.route = Some(shown);
    }

    /// Fills in a route on which the service of `target` turns the request away.
    fn add_maintenance(
        &mut self,
        route: &Route,
        target: &Target,
        request: &Request<'_>,
        snapshot: &Snapshot,
    ) {
        let filters = target.spec.filters.iter().chain(&target.guards);
        self.add_filters(filters, "route", snapshot);
        let answer = if route.key.matcher.udp {
            "the datagrams are dropped"
        } else if request.tcp {
            "the connection is closed"
        } else {
            "the answer is 503"
        };
        self.outcome = format!(
            "The service {} is in maintenance, and does not let {} pass, so {answer}.",
            target.service, request.client
        );
        self.route = Some(RouteView::from(route));
    }

    /// Adds the filters that are not listed yet. `from` says where they are set.
    fn add_filters<'f>(
        &mut self,
        filters: impl Iterator<Item = &'f FilterRef>,
        from: &str,
        snapshot: &Snapshot,
    ) {
        for filter in filters {
            let view = FilterView::new(filter, from, &snapshot.config);
            if !self
                .filters
                .iter()
                .any(|known| (&known.name, &known.kind) == (&view.name, &view.kind))
            {
                self.filters.push(view);
            }
        }
    }
}

/// Gives each service's whole share to the pool that `Tagway-Pool` has picked.
fn pin_pool(pools: &mut [ShareView], targets: &[Arc<Target>], wanted: &PoolRef) {
    for target in targets {
        let name = target.named_pool(wanted).map(|pool| pool.name.to_string());
        let own = |share: &ShareView| share.service == *target.service;
        let total: f64 = pools
            .iter()
            .filter(|share| own(share))
            .map(|s| s.percent)
            .sum();
        for share in pools.iter_mut().filter(|share| own(share)) {
            share.percent = if name.as_ref() == Some(&share.name) {
                total
            } else {
                0.0
            };
        }
    }
}

/// The pool that the request's sticky key leads to. If two different random keys end up equal, the
/// request has a sticky key that replaced them.
fn sticky_pool(route: &Route, request: &Request<'_>) -> Option<String> {
    let target = route.target(request, HashKey(0));
    let [a, b] = [0, 1].map(|drawn| HashKey(drawn).or_sticky(target.sticky.as_ref(), request));
    let pool = target.pool(request, a).filter(|_| a.0 == b.0)?;
    Some(pool.name.to_string())
}

/// Says in a sentence what the route does with a request.
fn outcome(target: &Target, pools: Vec<&ShareView>) -> String {
    let empty = if target.spec.bad_gateway_when_empty {
        502
    } else {
        503
    };
    let is_udp = target.spec.matcher.udp;
    let describe = |pool: &&ShareView| {
        let ShareView {
            service,
            name,
            percent,
            serving,
            ..
        } = pool;
        match serving {
            0 if is_udp => format!(
                "{percent}% of flows are dropped, because the pool {service}/{name} has no instance that can serve them"
            ),
            0 => format!(
                "{percent}% of requests get a {empty}, because the pool {service}/{name} has no instance that can serve them"
            ),
            _ => format!("{percent}% goes to {service}/{name}"),
        }
    };
    if let Some(built_in) = target.spec.built_in() {
        return format!("The route serves tagway's own {}.", built_in.name());
    }
    let redirects = |filter: &tagway_config::FilterRef| matches!(filter, tagway_config::FilterRef::Inline(it) if it.definition().kind() == "redirect");
    match &target.spec.action {
        Action::Respond(_) if target.spec.filters.iter().any(redirects) => "A middleware of the route redirects.".into(),
        Action::Shut if is_udp => "The route is shut, so the datagrams are dropped. `tagway problems` says why.".into(),
        Action::Forward if is_udp && pools.is_empty() => "The route has nothing to send to, so the datagrams are dropped.".into(),
        Action::Shut if target.spec.forwarding.connect => "The route asks for Consul Connect but is shut, so the answer is 503. `tagway problems` says why.".into(),
        Action::Shut => "The route has a guard that cannot be understood, so the answer is 503. `tagway problems` says why.".into(),
        Action::Respond(status) => format!("The route answers {} by itself.", status.as_u16()),
        Action::Redirect(status, _) => format!("The route redirects with {}.", status.as_u16()),
        Action::Forward if pools.is_empty() => format!("The route has nothing to send to, so the answer is {empty}."),
        Action::Forward => format!("{}.", pools.iter().map(describe).collect::<Vec<_>>().join(", and ")),
    }
}

/// Says whether `instance` may get the request, and why. `rollout_service` is its service, or
/// `None` if `Tagway-Pool` overrules any rollout.
fn eligibility(
    instance: &ServiceInstance,
    rollout_service: Option<&Service>,
    target: &Target,
    shares: &[ShareView],
) -> EligibilityView {
    let pool = instance.pool.to_string();
    let has_share = shares
        .iter()
        .any(|s| s.service == *target.service && s.name == pool && s.percent > 0.0);
    let mut backends = target
        .shares
        .iter()
        .flat_map(|share| share.pool.endpoints());
    let is_own = |endpoint| {
        instance
            .endpoint
            .as_ref()
            .is_some_and(|own| Arc::ptr_eq(own, endpoint))
    };
    let is_ejected = |weighted| {
        let mut pools = target.shares.iter().map(|share| &share.pool);
        pools.any(|pool| pool.name == instance.pool && pool.ejects(weighted))
    };
    let declares = instance
        .routes
        .iter()
        .any(|own| own.matcher == target.spec.matcher);
    let weighted = backends.find(|weighted| is_own(&weighted.endpoint));
    // Why the instance does not get the request. `None` if it may.
    let exclusion: Option<String> = match weighted {
        None if !instance.serves() => Some(instance.reason.into()),
        None if declares => Some("its weight or datacenter keeps it off this route".into()),
        None => Some("it does not declare this route".into()),
        Some(_) if !has_share => Some(why_no_share(instance, rollout_service, target)),
        Some(weighted) if weighted.distance > 0 && instance.registration.srv.is_some() => {
            Some("a lower SRV priority has instances".into())
        }
        Some(weighted) if weighted.distance > 0 => Some("a nearer datacenter has instances".into()),
        Some(weighted) if is_ejected(weighted) => Some(EJECTED.into()),
        Some(_) => None,
    };
    let takes_requests = exclusion.is_none();
    let reason = exclusion.unwrap_or_else(|| why_eligible(instance, rollout_service, target));
    EligibilityView {
        service: target.service.to_string(),
        id: instance.registration.id.clone(),
        node: instance.registration.node.clone(),
        address: instance.registration.address.to_string(),
        pool,
        takes_requests,
        reason,
    }
}

fn why_eligible(
    instance: &ServiceInstance,
    rollout_service: Option<&Service>,
    target: &Target,
) -> String {
    if !instance.serves() {
        return format!("{}, but there is nothing better", instance.reason);
    }
    match rollout_service.and_then(|service| rollout::why_share(instance, service, target)) {
        Some(share) => format!("{}, and {share}", instance.reason),
        None => instance.reason.into(),
    }
}

fn why_no_share(
    instance: &ServiceInstance,
    rollout_service: Option<&Service>,
    target: &Target,
) -> String {
    let by_rollout = rollout_service.and_then(|service| rollout::why_no_share(instance, service));
    let cause = if target.spec.pool.is_some() {
        "the route's pool= names another".into()
    } else if let Some(cause) = by_rollout {
        cause
    } else if instance.is_canary() {
        "nothing asks for canary traffic".into()
    } else if target.policy.split.is_some() {
        "the split gives it none".into()
    } else if let Some(live) = target.policy.colors.get(&Role::Live)
        && *live != instance.pool
    {
        format!("{live} is live")
    } else {
        "another has the traffic".into()
    };
    format!("its pool has no share: {cause}")
}
