//! The demo's sample services, and the small HTTP servers that are their instances.
//!
//! Each app listens on a free loopback port, and is put in the built-in registry. Delays and
//! failures apply only to the demo's own traffic, so a user's `curl` always succeeds.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use tagway_config::{Registration, Role, Split};
use tagway_discovery::Registry;
use tokio::net::TcpListener;

use super::{BAD_ROLLOUT, GOOD_ROLLOUT, SERVICE, traffic};
use crate::control::PolicyStore;

/// A sample service, with its tags, its initial policy and its instances.
pub struct SampleService {
    name: &'static str,
    /// The `Host` header of the demo's requests to this service.
    pub host: &'static str,
    pub requests_per_second: u32,
    tags: &'static [&'static str],
    /// The live, last and stage colors, in that order. An empty color is not set.
    colors: &'static [&'static str],
    split: Option<&'static str>,
    /// The canary fails one in this many of the demo's own requests.
    canary_fails_one_in: Option<u8>,
    apps: &'static [App],
}

/// An instance of a sample service.
struct App {
    id: &'static str,
    pool: &'static str,
    mean_latency: Duration,
}

const fn app(id: &'static str, pool: &'static str, latency_ms: u64) -> App {
    App {
        id,
        pool,
        mean_latency: Duration::from_millis(latency_ms),
    }
}

pub const SAMPLES: [SampleService; 5] = [
    SampleService {
        name: SERVICE,
        host: "localhost",
        requests_per_second: 8,
        tags: &[
            "tagway.route=/",
            "tagway.route=/stage pool=stage",
            "tagway.route=/last pool=last",
            "tagway.route=/canary pool=canary",
        ],
        colors: &["blue", "yellow", "green"],
        split: None,
        canary_fails_one_in: Some(15),
        apps: &[
            app("blue-1", "blue", 30),
            app("blue-2", "blue", 30),
            app("green-1", "green", 12),
            app("green-2", "green", 12),
            app("yellow-1", "yellow", 45),
            app("canary-1", "canary", 70),
        ],
    },
    SampleService {
        name: "checkout",
        host: "checkout.localhost",
        requests_per_second: 5,
        tags: &["tagway.route=checkout.localhost", "tagway.canary=25"],
        colors: &[],
        split: None,
        canary_fails_one_in: Some(15),
        apps: &[
            app("checkout-1", "stable", 40),
            app("checkout-2", "stable", 40),
            app("checkout-3", "canary", 110),
        ],
    },
    SampleService {
        name: "search",
        host: "search.localhost",
        requests_per_second: 4,
        tags: &["tagway.route=search.localhost"],
        colors: &["blue"],
        split: Some("blue=70 green=30"),
        canary_fails_one_in: None,
        apps: &[app("search-1", "blue", 20), app("search-2", "green", 8)],
    },
    SampleService {
        name: GOOD_ROLLOUT,
        host: "billing.localhost",
        requests_per_second: 30,
        tags: &["tagway.route=billing.localhost"],
        colors: &["blue", "", "green"],
        split: None,
        canary_fails_one_in: None,
        apps: &[app("billing-1", "blue", 30), app("billing-2", "green", 20)],
    },
    SampleService {
        name: BAD_ROLLOUT,
        host: "reviews.localhost",
        requests_per_second: 30,
        tags: &["tagway.route=reviews.localhost", "tagway.canary=0"],
        colors: &[],
        split: None,
        canary_fails_one_in: Some(3),
        apps: &[
            app("reviews-1", "stable", 25),
            app("reviews-2", "canary", 25),
        ],
    },
];

/// Stores each sample's policy, and starts and registers its apps.
pub async fn start(registry: &Registry, policy: &PolicyStore) -> anyhow::Result<()> {
    for sample in &SAMPLES {
        let roles = Role::ALL
            .map(Role::key)
            .into_iter()
            .zip(sample.colors.iter().copied())
            .filter(|(_, color)| !color.is_empty());
        let keys = roles.chain(sample.split.map(|split| (Split::KEY, split)));
        let update = policy.update(sample.name, |stored| {
            *stored = keys
                .clone()
                .map(|(key, value)| (key.into(), value.into()))
                .collect();
            Ok(())
        });
        update.await?;
        for &App {
            id,
            pool,
            mean_latency,
        } in sample.apps
        {
            let fails_one_in = sample.canary_fails_one_in.filter(|_| pool == "canary");
            let address = serve(id, fails_one_in, mean_latency).await?;
            let registration = Registration {
                address: address.to_string().parse().map_err(anyhow::Error::msg)?,
                tags: sample
                    .tags
                    .iter()
                    .chain([&pool])
                    .map(|&tag| tag.into())
                    .collect(),
                weight: 1,
                checks: Vec::new(),
                ttl: None,
            };
            registry.put(sample.name, id, registration).await?;
        }
    }
    Ok(())
}

/// Starts one app, and returns its address.
async fn serve(
    id: &'static str,
    fails_one_in: Option<u8>,
    latency: Duration,
) -> anyhow::Result<SocketAddr> {
    let greet = async move |headers: HeaderMap| {
        if headers
            .get(header::USER_AGENT)
            .is_some_and(|agent| agent == traffic::USER_AGENT)
        {
            tokio::time::sleep(latency.mul_f64(0.5 + fastrand::f64())).await;
            if fails_one_in.is_some_and(|count| fastrand::u8(..count) == 0) {
                return Err(StatusCode::INTERNAL_SERVER_ERROR);
            }
        }
        Ok(format!("Hello from {id}\n"))
    };
    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = socket.local_addr()?;
    tokio::spawn(axum::serve(socket, Router::new().fallback(greet)).into_future());
    Ok(address)
}
