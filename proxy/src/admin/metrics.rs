//! What `/metrics` reports.

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;

use super::views::{ServiceView, SourceView};
use super::{Admin, ApiError, Shared};
use crate::control::Snapshot;
use crate::telemetry::{Counters, Exposition};

pub async fn scrape(State(admin): Shared) -> Result<impl IntoResponse, ApiError> {
    let snapshot = admin.published.load();
    let mut out = Exposition::default();
    of_traffic(&mut out, &admin, &snapshot);
    of_pools(&mut out, &snapshot);
    of_control_plane(&mut out, &admin, &snapshot);
    let text = out
        .render()
        .map_err(|e| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, e.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

fn of_traffic(out: &mut Exposition, admin: &Admin, snapshot: &Snapshot) {
    let mut pools: Vec<(&str, String, &Counters)> = vec![("", String::new(), &admin.unrouted)];
    for service in snapshot.services.values() {
        // Routes that need no service count under a name of their own.
        let name = if service.name.is_empty() {
            "(config)"
        } else {
            &service.name
        };
        for (pool, counters) in &service.counters {
            pools.push((
                name,
                pool.as_ref().map(ToString::to_string).unwrap_or_default(),
                counters,
            ));
        }
    }
    let mut requests = out.counter("requests_total", "Requests answered.");
    for (service, pool, counters) in &pools {
        for (code, count) in counters.requests() {
            requests.add(
                &[
                    ("service", service),
                    ("pool", pool),
                    ("code", &code.to_string()),
                ],
                count as f64,
            );
        }
    }
}

fn of_pools(out: &mut Exposition, snapshot: &Snapshot) {
    let services = snapshot
        .services
        .values()
        .filter(|service| !service.name.is_empty());
    let services: Vec<_> = services
        .map(|service| ServiceView::from(&**service))
        .collect();
    let pools = || {
        services
            .iter()
            .flat_map(|s| s.pools.iter().map(|pool| (s.name.as_str(), pool)))
    };
    let mut instances = out.gauge(
        "instances",
        "Registered instances, by whether they take traffic.",
    );
    for (service, pool) in pools() {
        for (state, count) in [
            ("serving", pool.serving),
            ("out", pool.instances.len() - pool.serving),
        ] {
            instances.add(
                &[("service", service), ("pool", &pool.name), ("state", state)],
                count as f64,
            );
        }
    }
    let mut shares = out.gauge(
        "pool_share_ratio",
        "A pool's part of its service's shared traffic.",
    );
    for (service, pool) in pools() {
        shares.add(
            &[("service", service), ("pool", &pool.name)],
            pool.percent / 100.0,
        );
    }
}

fn of_control_plane(out: &mut Exposition, admin: &Admin, snapshot: &Snapshot) {
    let sources: Vec<SourceView> = admin.feed.sources().into_iter().map(Into::into).collect();
    let mut up = out.gauge("source_up", "Whether a source can be read.");
    for source in &sources {
        up.add(
            &[("source", &source.name)],
            f64::from(source.loaded && source.healthy),
        );
    }
    let mut stale = out.gauge(
        "source_stale_seconds",
        "For how long a source has been out of reach.",
    );
    for source in &sources {
        stale.add(&[("source", &source.name)], source.stale_seconds);
    }
    let problems = admin.problems(snapshot).len();
    out.gauge("problems", "Problems listed.")
        .add(&[], problems as f64);
    out.gauge("routes", "Routes in the table.")
        .add(&[], snapshot.table.route_count() as f64);
    out.gauge("ready", "Whether /readyz answers 200.")
        .add(&[], f64::from(admin.is_ready()));
    out.counter("table_swaps_total", "Routing tables published.")
        .add(&[], snapshot.generation as f64);
    out.gauge("build_info", "The version running.")
        .add(&[("version", env!("CARGO_PKG_VERSION"))], 1.0);
}
