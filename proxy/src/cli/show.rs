//! Formats the admin API's documents as tables, for `status`, `routes` and `pools`.
//!
//! The policy commands and `migrate` print the same tables. With `--json`, none of this is used.

use std::time::Duration;

use super::rollout;
use super::terminal::{printable, table};
use crate::admin::views::{InstanceView, PolicyView, RouteView, ServiceView, StatusView};

pub fn status(status: StatusView) -> String {
    let seconds = |seconds| humantime::format_duration(Duration::from_secs(seconds));
    let listeners = status
        .listeners
        .iter()
        .map(|l| ["listener".into(), l.name.clone(), l.address.to_string()]);
    let sources = status.sources.iter().map(|source| {
        let state = match &source.error {
            Some(error) => format!(
                "out of reach for {}: {error}",
                seconds(source.stale_seconds as u64)
            ),
            None if source.loaded => "ok".into(),
            None => "loading".into(),
        };
        ["source".into(), source.name.clone(), state]
    });
    format!(
        "tagway {}: {}, up {}\nservices: {}, routes: {}, problems: {}\n\n{}",
        status.version,
        if status.ready { "ready" } else { "not ready" },
        seconds(status.uptime_seconds),
        status.services,
        status.routes,
        status.problems,
        table(["TYPE", "NAME", "STATE"], listeners.chain(sources))
    )
}

pub fn routes(routes: Vec<RouteView>) -> String {
    route_table(&routes)
}

pub fn route_table(routes: &[RouteView]) -> String {
    let row = |route: &RouteView| {
        [
            route.route.clone(),
            route.listeners.join(","),
            destination(route),
        ]
    };
    let mut rows: Vec<_> = routes.iter().map(row).collect();
    // A rule that names several hosts is a route for each.
    rows.dedup();
    table(["ROUTE", "LISTENERS", "GOES TO"], rows.into_iter())
}

/// Returns the pools that get a share of a route's traffic, or the route's action if it does not
/// forward.
fn destination(route: &RouteView) -> String {
    if route.action != "forward" {
        return route.action.clone();
    }
    let pools = route.pools.iter().filter(|pool| pool.percent > 0.0);
    let pools: Vec<_> = pools
        .map(|p| {
            format!(
                "{}/{} {}% ({} serving)",
                p.service, p.name, p.percent, p.serving
            )
        })
        .collect();
    if pools.is_empty() {
        return "nothing".into();
    }
    pools.join(", ")
}

pub fn pools(services: Vec<ServiceView>) -> String {
    let rows = services.iter().flat_map(|service| {
        service.pools.iter().map(|pool| {
            [
                service.name.clone(),
                pool.name.clone(),
                roles(&service.policy, &pool.name),
                format!("{}%", pool.percent),
                format!("{} of {}", pool.serving, pool.instances.len()),
            ]
        })
    });
    table(["SERVICE", "POOL", "ROLE", "SHARE", "SERVING"], rows)
}

/// Formats one service: its pools, its latest rollout and its instances.
pub fn service(service: ServiceView) -> String {
    let rows = service.pools.iter().flat_map(|pool| {
        pool.instances.iter().map(|instance| {
            [
                instance.id.clone(),
                pool.name.clone(),
                instance.address.clone(),
                describe_health(instance),
                instance.weight.to_string(),
                instance.in_flight.to_string(),
            ]
        })
    });
    let draining = service.draining.iter().map(|drain| {
        [
            drain.id.clone(),
            drain.pool.clone(),
            drain.address.to_string(),
            format!("draining for {:.0}s", drain.seconds),
            String::new(),
            drain.in_flight.to_string(),
        ]
    });
    let rows = rows.chain(draining);
    let instances = table(
        [
            "INSTANCE",
            "POOL",
            "ADDRESS",
            "HEALTH",
            "WEIGHT",
            "IN FLIGHT",
        ],
        rows,
    );
    let line = |view| format!("\n\nRollout: {}", printable(&rollout::text::line(view)));
    let rollout = service.rollout.as_ref().map(line).unwrap_or_default();
    format!("{}{rollout}\n\n{instances}", pools(vec![service]))
}

fn describe_health(instance: &InstanceView) -> String {
    let mut health = format!("{:?}", instance.health).to_lowercase();
    let not_serving = instance.health.serves() && !instance.serving && !instance.drained;
    let notes = [
        (not_serving, ", not serving"),
        (instance.drained, ", drained"),
        (instance.stopping, ", stopping"),
        (instance.ejected, ", ejected"),
        (instance.held, ", held"),
    ];
    for (applies, note) in notes {
        if applies {
            health.push_str(note);
        }
    }
    health
}

/// Returns the roles (live, last, stage) that the policy gives `pool`.
fn roles(policy: &PolicyView, pool: &str) -> String {
    let colors = &policy.colors;
    let roles = [
        ("live", &colors.live),
        ("last", &colors.last),
        ("stage", &colors.stage),
    ];
    let matching = roles
        .into_iter()
        .filter(|(_, color)| color.as_deref() == Some(pool));
    matching.map(|(role, _)| role).collect::<Vec<_>>().join(",")
}
