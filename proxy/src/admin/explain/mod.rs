//! Where a request would go, and why. It asks the table that requests use, and sends nothing.

mod question;
mod rollout;
mod views;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use tagway_config::{Action, FilterRef, PoolRef};
use tagway_engine::routing::{HashKey, Request, Route, Target, is_ambiguous_path};

pub use views::ExplainView;

use super::views::{RouteView, ShareView};
use super::{ApiError, Shared};
use crate::control::{Member, Service, Snapshot};
use question::{Parameters, Question};
use views::{FilterView, NearMissView, PoolShareView, VerdictView};

const MAX_NEAR_MISSES: usize = 10;

/// The route that a request would take, those that it nearly would, and who would answer.
#[utoipa::path(get, path = "/v1/explain", tag = "reads", params(Parameters), responses(
    (status = 200, description = "The explanation", body = ExplainView),
))]
pub async fn explain(
    State(admin): Shared,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Json<ExplainView>, ApiError> {
    let snapshot = admin.snapshots.load();
    let question = Question::new(
        pairs.into_iter().collect(),
        &admin.engine.listeners,
        &snapshot,
    )
    .map_err(ApiError::invalid)?;
    let request = question.request();
    let found = snapshot.table.lookup(&request);
    let route = found.as_ref().map(|found| found.route);
    let near = snapshot
        .table
        .near_misses(&request, route.map(|route| &route.key));
    let near = near.into_iter().take(MAX_NEAR_MISSES);
    let of_listener = snapshot.config.listener_filters.get(request.listener);
    let mut view = ExplainView {
        url: question.url(),
        listener: request.listener.into(),
        outcome: "No route matches, so the answer is 404.".into(),
        near_misses: near.map(NearMissView::from).collect(),
        ..ExplainView::default()
    };
    view.add_filters(of_listener.into_iter().flatten(), "listener", &snapshot);
    if let Some(route) = route {
        view.follow(route, &request, question.wanted_pool.as_ref(), &snapshot);
    }
    for other in found.iter().flat_map(|found| &found.also_guarded_by) {
        let targets = other.targets.iter().map(|it| it.for_request(&request));
        let guards = targets.flat_map(|target| &target.guards);
        view.add_filters(guards, "route", &snapshot);
        view.outcome += &format!(" The guards of {} hold too.", other.key.matcher);
    }
    if question.is_sent_to_https {
        view.outcome = "This listener redirects to HTTPS before any route is tried.".into();
    } else if is_ambiguous_path(&snapshot.table, &request) {
        view.outcome =
            "Some servers would read this path as a guarded one, so the answer is 400.".into();
    } else if request.tcp && route.is_none() {
        view.outcome = "No route matches, so the connection is closed.".into();
    } else if question.is_pool_ignored && !view.pools.is_empty() {
        let client = request.client;
        view.outcome +=
            &format!(" Tagway-Pool is ignored, since {client} is not in pool_header_from.");
    }
    Ok(Json(view))
}

impl ExplainView {
    fn follow(
        &mut self,
        route: &Route,
        request: &Request<'_>,
        wanted: Option<&PoolRef>,
        snapshot: &Snapshot,
    ) {
        let targets = route.targets.iter().map(|t| t.for_request(request).clone());
        let route = Route {
            key: route.key.clone(),
            targets: targets.collect(),
        };
        let mut shown = RouteView::from(&route);
        if let Some(wanted) = wanted {
            pin(&mut shown.pools, &route.targets, wanted);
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
                let steered = wanted.is_none().then_some(&**service);
                let verdict = |member| verdict(member, steered, target, &shown.pools);
                self.instances.extend(service.members.iter().map(verdict));
            }
        }
        let with_share = shown.pools.iter().filter(|pool| pool.percent > 0.0);
        self.pools = with_share.clone().map(PoolShareView::from).collect();
        self.sticky_pool = sticky_pool(&route, request).filter(|_| wanted.is_none());
        self.outcome = outcome(&route.targets[0], with_share.collect());
        self.route = Some(shown);
    }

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

/// The shares when `Tagway-Pool` has picked the pool.
fn pin(pools: &mut [ShareView], targets: &[Arc<Target>], wanted: &PoolRef) {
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

/// A request with no sticky key keeps the ticket that it drew.
fn sticky_pool(route: &Route, request: &Request<'_>) -> Option<String> {
    let target = route.target(request, HashKey(0));
    let [a, b] = [0, 1].map(|drawn| HashKey(drawn).for_user(target.sticky.as_ref(), request));
    let pool = target.pool(request, a).filter(|_| a.0 == b.0)?;
    Some(pool.name.to_string())
}

fn outcome(target: &Target, pools: Vec<&ShareView>) -> String {
    let empty = if target.spec.bad_gateway_when_empty {
        502
    } else {
        503
    };
    let describe = |pool: &&ShareView| {
        let ShareView {
            service,
            name,
            percent,
            serving,
        } = pool;
        match serving {
            0 => format!(
                "{percent}% of requests get a {empty}, because the pool {service}/{name} has no instance that can serve them"
            ),
            _ => format!("{percent}% goes to {service}/{name}"),
        }
    };
    match &target.spec.action {
        Action::Shut => "The route has a guard that cannot be understood, so the answer is 503. `tagway problems` says why.".into(),
        Action::Respond(status) => format!("The route answers {} by itself.", status.as_u16()),
        Action::Redirect(status, _) => format!("The route redirects with {}.", status.as_u16()),
        Action::Forward if pools.is_empty() => format!("The route has nothing to send to, so the answer is {empty}."),
        Action::Forward => format!("{}.", pools.iter().map(describe).collect::<Vec<_>>().join(", and ")),
    }
}

fn verdict(
    member: &Member,
    steered: Option<&Service>,
    target: &Target,
    shares: &[ShareView],
) -> VerdictView {
    let pool = member.pool.to_string();
    let has_share = shares
        .iter()
        .any(|s| s.service == *target.service && s.name == pool && s.percent > 0.0);
    let mut backends = target.shares.iter().flat_map(|share| share.pool.backends());
    let is_own = |endpoint| {
        member
            .endpoint
            .as_ref()
            .is_some_and(|own| Arc::ptr_eq(own, endpoint))
    };
    let is_ejected = |backend| {
        let mut pools = target.shares.iter().map(|share| &share.pool);
        pools.any(|pool| pool.name == member.pool && pool.ejects(backend))
    };
    let declares = member
        .routes
        .iter()
        .any(|own| own.matcher == target.spec.matcher);
    let (takes_requests, reason) = match backends.find(|backend| is_own(&backend.endpoint)) {
        None if !member.serves() => (false, member.reason.into()),
        None if declares => (
            false,
            "its weight or datacenter keeps it off this route".into(),
        ),
        None => (false, "it does not declare this route".into()),
        Some(_) if !has_share => (false, why_no_share(member, steered, target)),
        Some(backend) if backend.distance > 0 => {
            (false, "a nearer datacenter has instances".into())
        }
        Some(backend) if is_ejected(backend) => (
            false,
            "ejected after failed requests: it gets only trials, unless there is nothing better"
                .into(),
        ),
        Some(_) if !member.serves() => (
            true,
            format!("{}, but there is nothing better", member.reason),
        ),
        Some(_) => match steered.and_then(|it| rollout::why_share(member, it, target)) {
            Some(share) => (true, format!("{}, and {share}", member.reason)),
            None => (true, member.reason.into()),
        },
    };
    VerdictView {
        service: target.service.to_string(),
        id: member.instance.id.clone(),
        node: member.instance.node.clone(),
        address: member.instance.address.to_string(),
        pool,
        takes_requests,
        reason,
    }
}

fn why_no_share(member: &Member, steered: Option<&Service>, target: &Target) -> String {
    let live = target.policy.colors.get(&tagway_config::Role::Live);
    let by_rollout = steered.and_then(|it| rollout::why_no_share(member, it));
    let cause = match (by_rollout, live) {
        _ if target.spec.pool.is_some() => "the route's pool= names another".into(),
        (Some(cause), _) => cause,
        _ if member.is_canary() => "nothing asks for canary traffic".into(),
        _ if target.policy.split.is_some() => "the split gives it none".into(),
        (_, Some(live)) if *live != member.pool => format!("{live} is live"),
        _ => "another has the traffic".into(),
    };
    format!("its pool has no share: {cause}")
}
