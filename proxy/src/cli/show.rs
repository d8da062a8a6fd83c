//! Formats the admin API's documents as tables, for `status`, `routes` and `pools`.
//!
//! The policy commands and `migrate` print the same tables. With `--json`, none of this is used.

use std::time::{Duration, SystemTime};

use tagway_discovery::short_id;

use super::screen::Size;
use super::terminal::{NotedRow, printable, table, table_with_notes};
use super::{instances, maintenance, rollout};
use crate::admin::views::{PolicyView, RouteView, ServiceView, StatusView};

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
            let ejected = p.ejected.unwrap_or(0);
            let (serving, note) = (p.serving.saturating_sub(ejected), ejected_note(ejected));
            let (service, pool, percent) = (&p.service, &p.name, p.percent);
            let mode = p.maintenance.map_or("", |_| ", in maintenance");
            format!("{service}/{pool} {percent}% ({serving} serving{note}{mode})")
        })
        .collect();
    if pools.is_empty() {
        return "nothing".into();
    }
    pools.join(", ")
}

fn ejected_note(count: usize) -> String {
    if count == 0 {
        return String::new();
    }
    format!(", {count} ejected")
}

pub fn pools(services: Vec<ServiceView>) -> String {
    let rows = services.iter().flat_map(|service| {
        service.pools.iter().map(|pool| {
            let ejected = pool.instances.iter().filter(|it| it.serving && it.ejected);
            let (ejected, total) = (ejected.count(), pool.instances.len());
            let serving = pool.serving.saturating_sub(ejected);
            [
                service.name.clone(),
                pool.name.clone(),
                roles(&service.policy, &pool.name),
                format!("{}%", pool.percent),
                format!("{serving} of {total}{}", ejected_note(ejected)),
            ]
        })
    });
    let mut parts = vec![table(["SERVICE", "POOL", "ROLE", "SHARE", "SERVING"], rows)];
    parts.extend(services.iter().filter_map(maintenance::notice));
    parts.join("\n\n")
}

/// Formats one service: its pools, its latest rollout and its instances.
pub fn service(service: ServiceView) -> String {
    let instances = instance_table(&service);
    let line = |view| format!("\n\nRollout: {}", printable(&rollout::text::line(view)));
    let rollout = service.rollout.as_ref().map(line).unwrap_or_default();
    format!("{}{rollout}\n\n{instances}", pools(vec![service]))
}

fn instance_table(service: &ServiceView) -> String {
    let now = SystemTime::now();
    let listed = service.pools.iter().flat_map(|pool| {
        pool.instances.iter().map(move |instance| {
            let ejection = instances::last_ejection(instance, now);
            let check = instances::failing_check(instance);
            NotedRow {
                cells: [
                    instances::name(instance),
                    pool.name.clone(),
                    instances::node(instance),
                    instances::version(instance, &service.name),
                    instance.address.clone(),
                    instances::health(instance),
                    instance.weight.to_string(),
                    instance.in_flight.to_string(),
                ],
                notes: ejection.into_iter().chain(check).collect(),
            }
        })
    });
    let draining = service.draining.iter().map(|drain| NotedRow {
        cells: [
            short_id(&drain.id).to_owned(),
            drain.pool.clone(),
            String::new(),
            String::new(),
            drain.address.to_string(),
            format!("draining for {:.0}s", drain.seconds),
            String::new(),
            drain.in_flight.to_string(),
        ],
        notes: Vec::new(),
    });
    let header = [
        "INSTANCE",
        "POOL",
        "NODE",
        "VERSION",
        "ADDRESS",
        "HEALTH",
        "WEIGHT",
        "IN FLIGHT",
    ];
    let width = Size::of_stdout().map(|size| size.columns);
    table_with_notes(header, listed.chain(draining), width)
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
