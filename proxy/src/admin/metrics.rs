//! The handler of `/metrics`, and the definition of each of tagway's own metrics.
//!
//! Each `add_*` function writes one group of metrics. The values are read at the time of the
//! scrape, from the engine's counters and the current snapshot.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use tagway_engine::telemetry::{AssetOutcome, Counters};

use super::exposition::Exposition;
use super::views::{ServiceView, SourceView};
use super::{Admin, ApiError, Shared};
use crate::control::Snapshot;
use crate::rollout::{RolloutView, SideView};

/// Metrics for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "probes", responses(
    (status = 200, description = "In the text format", body = String),
))]
pub async fn scrape(State(admin): Shared) -> Result<impl IntoResponse, ApiError> {
    let snapshot = admin.snapshots.load();
    let mut out = Exposition::default();
    add_downstream_connections(&mut out, &admin);
    let pools = pool_counters(&admin, &snapshot);
    add_requests(&mut out, &pools);
    add_engine_totals(&mut out, &admin);
    add_tcp_connections(&mut out, &pools);
    add_udp_flows(&mut out, &admin, &pools);
    add_upstream_failures(&mut out, &pools);
    add_replaced_responses(&mut out, &pools);
    let services = admin.service_views(&snapshot);
    add_pools(&mut out, &services);
    add_rollouts(&mut out, &admin, &services);
    add_upstream_connections(&mut out, &snapshot);
    add_control_plane(&mut out, &admin, &snapshot);
    out.process();
    let text = out
        .render()
        .map_err(|e| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, e.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

fn add_downstream_connections(out: &mut Exposition, admin: &Admin) {
    out.gauge("connections", "Client connections open.")
        .add(&[], admin.limiter.open() as f64);
    let mut refused = out.counter(
        "connections_refused_total",
        "Connections closed before a request could be read.",
    );
    for (reason, count) in admin.limiter.refused() {
        refused.add(&[("reason", reason)], count as f64);
    }
    if admin.snapshots.load().config.startup.http3 {
        let help = "QUIC clients that were told to prove their address first.";
        out.counter("quic_retries_total", help)
            .add(&[], admin.limiter.quic_retries.get() as f64);
        let help = "HTTP/3 requests that were rejected because they came after the final GOAWAY.";
        out.counter("http3_requests_rejected_total", help)
            .add(&[], admin.limiter.http3_rejections.get() as f64);
    }
    let mut expiry = out.gauge(
        "certificate_expiry_timestamp_seconds",
        "When a certificate in use expires.",
    );
    let leaf = admin.snapshots.load().settings.upstream_tls.mesh.expiry();
    for (name, time) in admin.engine.tls.expiries().into_iter().chain(leaf) {
        expiry.add(&[("name", &name)], time as f64);
    }
}

/// The traffic counters of one pool, with its labels. A label is empty for traffic that reached
/// no service or no pool.
struct PoolCounters<'a> {
    service: &'a str,
    pool: String,
    counters: &'a Counters,
}

impl PoolCounters<'_> {
    fn labels(&self) -> [(&str, &str); 2] {
        [("service", self.service), ("pool", &self.pool)]
    }
}

fn pool_counters<'a>(admin: &'a Admin, snapshot: &'a Snapshot) -> Vec<PoolCounters<'a>> {
    let mut pools = vec![PoolCounters {
        service: "",
        pool: String::new(),
        counters: &admin.engine.unrouted,
    }];
    for service in snapshot.services.values() {
        // Routes that need no service count under a name of their own.
        let name = if service.name.is_empty() {
            "(config)"
        } else {
            &service.name
        };
        for (pool, counters) in &service.counters {
            pools.push(PoolCounters {
                service: name,
                pool: pool.as_ref().map(ToString::to_string).unwrap_or_default(),
                counters,
            });
        }
    }
    pools
}

fn add_requests(out: &mut Exposition, pools: &[PoolCounters]) {
    let mut requests = out.counter("requests_total", "Requests answered.");
    for pool in pools {
        let [service_label, pool_label] = pool.labels();
        for (code, count) in pool.counters.requests() {
            let code = code.to_string();
            requests.add(&[service_label, pool_label, ("code", &code)], count as f64);
        }
    }
    let mut errors = out.counter(
        "errors_total",
        "Requests, TCP connections and UDP flows that failed, by cause.",
    );
    for pool in pools {
        let [service_label, pool_label] = pool.labels();
        for (cause, count) in pool.counters.errors.read() {
            let cause = cause.to_string();
            errors.add(
                &[service_label, pool_label, ("cause", &cause)],
                count as f64,
            );
        }
    }
    let mut latency = out.histogram(
        "request_duration_seconds",
        "Time from a request's head to its response's head.",
    );
    for pool in pools {
        if let Some(durations) = pool.counters.latency.read() {
            latency.add_durations(&pool.labels(), &durations);
        }
    }
    let mut per_used_pool = |name, help, count: fn(&Counters) -> u64| {
        let mut family = out.counter(name, help);
        for pool in pools.iter().filter(|pool| pool.counters.is_used()) {
            family.add(&pool.labels(), count(pool.counters) as f64);
        }
    };
    per_used_pool(
        "request_bytes_total",
        "Bytes from clients, in bodies and on TCP and UDP routes.",
        |c| c.bytes_in.get(),
    );
    per_used_pool(
        "response_bytes_total",
        "Bytes to clients, in bodies and on TCP and UDP routes.",
        |c| c.bytes_out.get(),
    );
}

fn add_engine_totals(out: &mut Exposition, admin: &Admin) {
    out.counter(
        "general_path_attempts_total",
        "Always 0, since there is one path. It stays for the queries that name it.",
    )
    .add(&[], 0.0);
    out.counter(
        "mirror_dropped_requests_total",
        "Copies that a mirror filter did not deliver.",
    )
    .add(&[], admin.engine.mirrors_dropped.get() as f64);
    let dropped = admin
        .engine
        .access_log
        .as_ref()
        .map_or(0, |log| log.dropped());
    out.counter(
        "access_log_dropped_lines_total",
        "Lines that the access log could not write.",
    )
    .add(&[], dropped as f64);
    if let Some(tracer) = &admin.engine.tracer {
        let mut spans = out.counter("trace_spans_total", "Spans, by what became of them.");
        spans.add(&[("outcome", "exported")], tracer.export.exported() as f64);
        spans.add(&[("outcome", "failed")], tracer.export.failed() as f64);
        spans.add(&[("outcome", "dropped")], tracer.export.dropped() as f64);
    }
}

fn add_tcp_connections(out: &mut Exposition, pools: &[PoolCounters]) {
    let mut tcp = out.counter("tcp_connections_total", "Connections to TCP routes.");
    for pool in pools {
        let [service_label, pool_label] = pool.labels();
        for (outcome, count) in [
            ("relayed", pool.counters.tcp_relayed.get()),
            ("refused", pool.counters.tcp_refused.get()),
        ] {
            if count > 0 {
                tcp.add(
                    &[service_label, pool_label, ("outcome", outcome)],
                    count as f64,
                );
            }
        }
    }
}

fn add_udp_flows(out: &mut Exposition, admin: &Admin, pools: &[PoolCounters]) {
    if !admin.engine.listeners.iter().any(|listener| listener.udp) {
        return;
    }
    out.gauge("udp_flows", "UDP flows open.")
        .add(&[], admin.flows.open() as f64);
    let mut dropped = out.counter("udp_dropped_datagrams_total", "Datagrams not passed on.");
    for (reason, count) in admin.flows.dropped() {
        dropped.add(&[("reason", reason)], count as f64);
    }
    let mut per_pool = |name, help, label, counts: fn(&Counters) -> [(&'static str, u64); 2]| {
        let mut family = out.counter(name, help);
        for pool in pools {
            let [service_label, pool_label] = pool.labels();
            for (value, count) in counts(pool.counters) {
                if count > 0 {
                    family.add(&[service_label, pool_label, (label, value)], count as f64);
                }
            }
        }
    };
    per_pool("udp_flows_total", "Flows on UDP routes.", "outcome", |c| {
        [
            ("relayed", c.udp_relayed.get()),
            ("refused", c.udp_refused.get()),
        ]
    });
    per_pool(
        "udp_datagrams_total",
        "Datagrams passed on, in from clients and out to them.",
        "direction",
        |c| [("in", c.datagrams_in.get()), ("out", c.datagrams_out.get())],
    );
}

/// Adds the counts of responses that were held back for another version's asset, or for a page.
fn add_replaced_responses(out: &mut Exposition, pools: &[PoolCounters]) {
    let mut by_outcome = |name, help, counts: fn(&Counters) -> Vec<(&'static str, u64)>| {
        let mut family = out.counter(name, help);
        for pool in pools {
            let [service_label, pool_label] = pool.labels();
            for (outcome, count) in counts(pool.counters) {
                if count > 0 {
                    family.add(
                        &[service_label, pool_label, ("outcome", outcome)],
                        count as f64,
                    );
                }
            }
        }
    };
    by_outcome(
        "asset_fallbacks_total",
        "Requests for assets that got a 404 here, by how the search of other versions ended.",
        |c| {
            AssetOutcome::ALL
                .map(|it| (it.name(), c.asset_fallbacks[it as usize].get()))
                .into()
        },
    );
    by_outcome(
        "error_page_fetches_total",
        "Pages that an errors filter asked its service for.",
        |c| {
            vec![
                ("served", c.error_pages_served.get()),
                ("failed", c.error_pages_failed.get()),
            ]
        },
    );
}

fn add_upstream_failures(out: &mut Exposition, pools: &[PoolCounters]) {
    let mut per_pool = |name, help, count: fn(&Counters) -> u64| {
        let mut family = out.counter(name, help);
        for pool in pools.iter().filter(|pool| !pool.pool.is_empty()) {
            family.add(&pool.labels(), count(pool.counters) as f64);
        }
    };
    per_pool(
        "retries_total",
        "Attempts that failed here and were made again.",
        |c| c.retries.get(),
    );
    per_pool(
        "ejections_total",
        "Times that an instance was ejected.",
        |c| c.ejections.get(),
    );
}

/// The gauges of one pool. A pool whose last instances are draining has these too.
#[derive(Default)]
struct PoolState {
    share: f64,
    serving: usize,
    out: usize,
    draining: usize,
    draining_requests: usize,
}

fn add_pools(out: &mut Exposition, services: &[ServiceView]) {
    let mut pools = BTreeMap::<(&str, &str), PoolState>::new();
    for service in services {
        for pool in &service.pools {
            let state = pools.entry((&service.name, &pool.name)).or_default();
            state.share = pool.percent / 100.0;
            state.serving = pool.serving;
            state.out = pool.instances.len() - pool.serving;
        }
        for drain in &service.draining {
            let state = pools.entry((&service.name, &drain.pool)).or_default();
            state.draining += 1;
            state.draining_requests += drain.in_flight;
        }
    }
    let mut instances = out.gauge("instances", "Instances, by whether they take traffic.");
    for ((service, pool), totals) in &pools {
        for (state, count) in [
            ("serving", totals.serving),
            ("out", totals.out),
            ("draining", totals.draining),
        ] {
            instances.add(
                &[("service", service), ("pool", pool), ("state", state)],
                count as f64,
            );
        }
    }
    let mut per_pool = |name, help, value: fn(&PoolState) -> f64| {
        let mut family = out.gauge(name, help);
        for ((service, pool), state) in &pools {
            family.add(&[("service", service), ("pool", pool)], value(state));
        }
    };
    per_pool(
        "pool_share_ratio",
        "A pool's part of its service's shared traffic.",
        |p| p.share,
    );
    per_pool(
        "draining_requests",
        "Requests in flight to instances that have left.",
        |p| p.draining_requests as f64,
    );
}

fn add_rollouts(out: &mut Exposition, admin: &Admin, services: &[ServiceView]) {
    out.gauge("rollout_leader", "Whether this replica leads the rollouts.")
        .add(&[], f64::from(admin.rollouts.leads()));
    let rollouts = || {
        services
            .iter()
            .filter_map(|service| service.rollout.as_ref())
    };
    let mut phase = out.gauge("rollout_phase", "The phase of a service's latest rollout.");
    for rollout in rollouts() {
        phase.add(
            &[("service", &rollout.service), ("phase", &rollout.phase)],
            1.0,
        );
    }
    let mut per_service = |name, help, value: fn(&RolloutView) -> f64| {
        let mut family = out.gauge(name, help);
        for rollout in rollouts() {
            family.add(&[("service", &rollout.service)], value(rollout));
        }
    };
    per_service("rollout_step", "A rollout's step, from 1.", |rollout| {
        rollout.step as f64
    });
    per_service(
        "rollout_share_ratio",
        "The share that a rollout gives its candidate.",
        |rollout| rollout.percent / 100.0,
    );
    per_service(
        "rollout_elapsed_seconds",
        "Time since a rollout's step or phase began.",
        |rollout| rollout.seconds,
    );
    let mut per_side = |name, help, count: fn(&SideView) -> u64| {
        let mut family = out.gauge(name, help);
        for rollout in rollouts() {
            for (side, view) in [
                ("candidate", &rollout.candidate),
                ("baseline", &rollout.baseline),
            ] {
                family.add(
                    &[("service", &rollout.service), ("side", side)],
                    count(view) as f64,
                );
            }
        }
    };
    per_side(
        "rollout_attempts",
        "A side's attempts in a rollout, on all replicas.",
        |side| side.requests,
    );
    per_side(
        "rollout_errors",
        "A side's failed attempts in a rollout, on all replicas.",
        |side| side.errors,
    );
}

fn add_upstream_connections(out: &mut Exposition, snapshot: &Snapshot) {
    let mut open = out.gauge("upstream_connections", "Connections open to instances.");
    for service in snapshot.services.values() {
        let mut pools = BTreeMap::<_, usize>::new();
        for (instance, endpoint) in service.endpoints() {
            *pools.entry(&instance.pool).or_default() += endpoint.sockets.count();
        }
        for (pool, count) in pools {
            open.add(
                &[("service", &service.name), ("pool", &pool.to_string())],
                count as f64,
            );
        }
    }
}

fn add_control_plane(out: &mut Exposition, admin: &Admin, snapshot: &Snapshot) {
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
    let problems = admin.problems(snapshot);
    out.gauge("problems", "Problems listed.")
        .add(&[], problems.len() as f64);
    let mut kinds = BTreeMap::<&str, f64>::new();
    for problem in &problems {
        *kinds.entry(&problem.kind).or_default() += 1.0;
    }
    let mut by_kind = out.gauge("problems_by_kind", "Problems listed, by their kind.");
    for (kind, count) in kinds {
        by_kind.add(&[("kind", kind)], count);
    }
    let mut of_services = BTreeMap::<(&str, &str), f64>::new();
    for problem in &problems {
        if let Some(service) = &problem.service {
            *of_services.entry((&problem.kind, service)).or_default() += 1.0;
        }
    }
    let mut by_service = out.gauge(
        "problems_by_service",
        "Problems listed, by their kind and service.",
    );
    for ((kind, service), count) in of_services {
        by_service.add(&[("kind", kind), ("service", service)], count);
    }
    out.histogram(
        "table_rebuild_duration_seconds",
        "Time taken to build a routing table.",
    )
    .add_durations(&[], &admin.snapshots.rebuilds.read().unwrap_or_default());
    out.gauge("routes", "Routes in the table.")
        .add(&[], snapshot.table.route_count() as f64);
    out.gauge("ready", "Whether /readyz answers 200.")
        .add(&[], f64::from(admin.is_ready()));
    out.counter("table_swaps_total", "Routing tables published.")
        .add(&[], snapshot.generation as f64);
    out.gauge("build_info", "The version running.")
        .add(&[("version", env!("CARGO_PKG_VERSION"))], 1.0);
}
