//! The two tables of `tagway top`. In both, whatever fails comes first.

use std::cmp::Reverse;
use std::time::SystemTime;

use crate::admin::views::{InstanceView, RecentTrafficView, ServiceView};
use crate::cli::instances;
use crate::cli::terminal::{NotedRow, table_with_notes};

/// Stands for a figure that there are no requests to measure.
const NO_FIGURE: &str = "-";
const WHOLE_PER_MILLE: u64 = 1000;

/// A row for each service, with its requests as clients saw them.
pub fn services(services: &[ServiceView], width: Option<usize>) -> String {
    if services.is_empty() {
        return "No services.".into();
    }
    let mut sorted = Vec::from_iter(services);
    sorted.sort_by_cached_key(|service| {
        let traffic = service.traffic.as_ref();
        let failed = if instances_of(service).any(works) {
            failed_per_mille(traffic)
        } else {
            WHOLE_PER_MILLE
        };
        let has_fault = instances_of(service).any(has_fault);
        Reverse((failed, has_fault, traffic.is_some()))
    });
    let header = [
        "SERVICE",
        "SERVING",
        "REQ/S",
        "ERRORS",
        "P50",
        "P99",
        "IN FLIGHT",
    ];
    table_with_notes(header, sorted.into_iter().map(service_row), width)
}

fn service_row(service: &ServiceView) -> NotedRow<7> {
    let instances = || instances_of(service);
    let working = instances().filter(|instance| works(instance)).count();
    let draining = service.draining.iter().map(|drain| drain.in_flight);
    let in_flight = instances().map(|it| it.in_flight).chain(draining);
    let [rate, errors, p50, p99] = figures(service.traffic.as_ref());
    let mut notes = Vec::from_iter(commonest_cause(service.traffic.as_ref()));
    if working == 0 {
        notes.extend(instances().find_map(instances::failing_check));
    }
    let cells = [
        service.name.clone(),
        format!("{working} of {}", instances().count()),
        rate,
        errors,
        p50,
        p99,
        in_flight.sum::<usize>().to_string(),
    ];
    NotedRow { cells, notes }
}

/// A row for each instance, with its attempts, so that a failure which a retry hid shows.
pub fn instances(service: &ServiceView, width: Option<usize>, now: SystemTime) -> String {
    let mut sorted = Vec::new();
    for pool in &service.pools {
        sorted.extend(pool.instances.iter().map(|instance| (pool, instance)));
    }
    sorted.sort_by_key(|(_, instance)| {
        let failed = failed_per_mille(instance.traffic.as_ref());
        Reverse((failed, has_fault(instance)))
    });
    let listed = sorted.into_iter().map(|(pool, instance)| {
        let [rate, errors, p50, p99] = figures(instance.traffic.as_ref());
        let notes = [
            commonest_cause(instance.traffic.as_ref()),
            instances::last_ejection(instance, now),
            instances::failing_check(instance),
        ];
        NotedRow {
            cells: [
                instances::name(instance),
                pool.name.clone(),
                instances::node(instance),
                instances::version(instance, &service.name),
                instances::health(instance),
                rate,
                errors,
                p50,
                p99,
                instance.in_flight.to_string(),
            ],
            notes: notes.into_iter().flatten().collect(),
        }
    });
    let draining = service.draining.iter().map(|drain| {
        let [rate, errors, p50, p99] = figures(None);
        NotedRow {
            cells: [
                tagway_discovery::short_id(&drain.id).to_owned(),
                drain.pool.clone(),
                String::new(),
                String::new(),
                "draining".to_owned(),
                rate,
                errors,
                p50,
                p99,
                drain.in_flight.to_string(),
            ],
            notes: Vec::new(),
        }
    });
    let header = [
        "INSTANCE",
        "POOL",
        "NODE",
        "VERSION",
        "STATE",
        "REQ/S",
        "ERRORS",
        "P50",
        "P99",
        "IN FLIGHT",
    ];
    table_with_notes(header, listed.chain(draining), width)
}

fn instances_of(service: &ServiceView) -> impl Iterator<Item = &InstanceView> {
    service.pools.iter().flat_map(|pool| &pool.instances)
}

fn works(instance: &InstanceView) -> bool {
    instance.serving && !instance.ejected
}

fn has_fault(instance: &InstanceView) -> bool {
    instance.ejected || instance.failing_check.is_some()
}

/// The share that failed, rounded up so that a single error shows.
fn failed_per_mille(traffic: Option<&RecentTrafficView>) -> u64 {
    traffic.map_or(0, |traffic| {
        (traffic.errors * WHOLE_PER_MILLE).div_ceil(traffic.requests.max(1))
    })
}

/// The rate, the share of errors, and the median and 99th percentile of latency.
fn figures(traffic: Option<&RecentTrafficView>) -> [String; 4] {
    let Some(recent) = traffic else {
        return [NO_FIGURE; 4].map(String::from);
    };
    [
        format!("{:.1}", recent.rate),
        format!("{}%", failed_per_mille(traffic) as f64 / 10.0),
        latency(recent.p50_ms),
        latency(recent.p99_ms),
    ]
}

fn latency(milliseconds: Option<f64>) -> String {
    match milliseconds {
        None => NO_FIGURE.to_owned(),
        Some(short) if short < 10.0 => format!("{short:.1}ms"),
        Some(medium) if medium < 1000.0 => format!("{medium:.0}ms"),
        Some(long) => format!("{:.1}s", long / 1000.0),
    }
}

fn commonest_cause(traffic: Option<&RecentTrafficView>) -> Option<String> {
    let causes = &traffic?.errors_by_cause;
    let (cause, _) = causes.iter().max_by_key(|(_, count)| **count)?;
    if causes.len() == 1 {
        return Some(cause.clone());
    }
    Some(format!("most often {cause}"))
}
