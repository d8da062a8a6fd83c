//! Tests that a catalog that never stops changing leaks no memory.

use std::ops::Range;
use std::process::Command;

use futures::future::join_all;
use reqwest::Method;

use crate::support::{Backend, Request, Service, Tagway, eventually_eq};

const SERVICES: usize = 20;
const CHANGES_A_ROUND: usize = 2 * SERVICES;
const WARM_UP: usize = 2_000 / CHANGES_A_ROUND;
const ROUNDS: usize = 10_000 / CHANGES_A_ROUND;
/// A leak of 1 KiB for each of the 5,000 instances would exceed this limit.
const ALLOWED_GROWTH_KIB: u64 = 4096;

/// In each round, every service replaces its instance with one never seen before, and serves a request.
async fn churn(tagway: &Tagway, backend: &Backend, rounds: Range<usize>) {
    join_all((0..SERVICES).map(async |service| {
        let (name, host) = (format!("svc-{service}"), format!("svc-{service}.test"));
        let route = format!("tagway.route={host}");
        for round in rounds.clone() {
            let instance = Service::at(&name, &format!("alloc-{round}"), backend.address());
            let tags = [route.as_str(), &format!("version={round}")];
            tagway.register(&instance.tags(&tags)).await;
            match round.checked_sub(1) {
                Some(last) => tagway.deregister(&name, &format!("alloc-{last}")).await,
                None => tagway.wait_for_instances(&name, 1).await,
            }
            tagway.get(&host).reply().await.success();
        }
    }))
    .await;
}

async fn series(tagway: &Tagway) -> usize {
    let scrape = tagway.admin(Method::GET, "/metrics").reply().await.body;
    scrape.lines().filter(|line| !line.starts_with('#')).count()
}

fn resident_kib(tagway: &Tagway) -> u64 {
    let id = tagway.process.id().to_string();
    let ps = Command::new("ps").args(["-o", "rss=", "-p", &id]).output();
    let text = String::from_utf8(ps.unwrap().stdout).unwrap();
    text.trim().parse().unwrap()
}

#[tokio::test]
async fn memory_and_metric_series_stay_flat_over_ten_thousand_changes() {
    // By default the allocator takes 2 MiB at a time and gives it back late, which swings by more than a leak would.
    let launch = Tagway::run()
        .env("MIMALLOC_ALLOW_THP", "0")
        .env("MIMALLOC_PURGE_DELAY", "0");
    let (tagway, backend) = (launch.start().await, Backend::start("a"));
    churn(&tagway, &backend, 0..WARM_UP).await;
    let (series_before, before) = (series(&tagway).await, resident_kib(&tagway));

    churn(&tagway, &backend, WARM_UP..WARM_UP + ROUNDS).await;
    let added = async || series(&tagway).await.saturating_sub(series_before);
    eventually_eq("the series added", added, 0).await;
    let after = resident_kib(&tagway);
    println!("{series_before} series; {before} KiB before, {after} KiB after");
    assert!(after <= before + ALLOWED_GROWTH_KIB);
}
