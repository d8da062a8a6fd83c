//! The demo's sample services.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use tagway_config::{Registration, Role, Split};
use tokio::net::TcpListener;

use super::{BAD_ROLLOUT, GOOD_ROLLOUT, SERVICE, visitors};
use crate::admin::Admin;

pub struct Sample {
    name: &'static str,
    /// Where its visitors go.
    pub host: &'static str,
    pub visits_per_second: u32,
    tags: &'static [&'static str],
    /// Live, last and stage. An empty one is not set.
    colors: &'static [&'static str],
    split: Option<&'static str>,
    /// Its canary fails one in so many of the demo's own requests.
    canary_fails_one_in: Option<u8>,
    /// Each one's id, pool and usual latency in milliseconds.
    apps: &'static [(&'static str, &'static str, u64)],
}

pub const SAMPLES: [Sample; 5] = [
    Sample {
        name: SERVICE,
        host: "localhost",
        visits_per_second: 8,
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
            ("blue-1", "blue", 30),
            ("blue-2", "blue", 30),
            ("green-1", "green", 12),
            ("green-2", "green", 12),
            ("yellow-1", "yellow", 45),
            ("canary-1", "canary", 70),
        ],
    },
    Sample {
        name: "checkout",
        host: "checkout.localhost",
        visits_per_second: 5,
        tags: &["tagway.route=checkout.localhost", "tagway.canary=25"],
        colors: &[],
        split: None,
        canary_fails_one_in: Some(15),
        apps: &[
            ("checkout-1", "stable", 40),
            ("checkout-2", "stable", 40),
            ("checkout-3", "canary", 110),
        ],
    },
    Sample {
        name: "search",
        host: "search.localhost",
        visits_per_second: 4,
        tags: &["tagway.route=search.localhost"],
        colors: &["blue"],
        split: Some("blue=70 green=30"),
        canary_fails_one_in: None,
        apps: &[("search-1", "blue", 20), ("search-2", "green", 8)],
    },
    Sample {
        name: GOOD_ROLLOUT,
        host: "billing.localhost",
        visits_per_second: 30,
        tags: &["tagway.route=billing.localhost"],
        colors: &["blue", "", "green"],
        split: None,
        canary_fails_one_in: None,
        apps: &[("billing-1", "blue", 30), ("billing-2", "green", 20)],
    },
    Sample {
        name: BAD_ROLLOUT,
        host: "reviews.localhost",
        visits_per_second: 30,
        tags: &["tagway.route=reviews.localhost", "tagway.canary=0"],
        colors: &[],
        split: None,
        canary_fails_one_in: Some(3),
        apps: &[("reviews-1", "stable", 25), ("reviews-2", "canary", 25)],
    },
];

pub async fn start(admin: &Admin) -> anyhow::Result<()> {
    for sample in &SAMPLES {
        let roles = Role::ALL
            .map(Role::key)
            .into_iter()
            .zip(sample.colors.iter().copied())
            .filter(|(_, color)| !color.is_empty());
        let keys = roles.chain(sample.split.map(|split| (Split::KEY, split)));
        let policy = admin.policy.update(sample.name, |stored| {
            *stored = keys
                .clone()
                .map(|(key, value)| (key.into(), value.into()))
                .collect();
            Ok(())
        });
        policy.await?;
        for &(id, pool, millis) in sample.apps {
            let fails_one_in = sample.canary_fails_one_in.filter(|_| pool == "canary");
            let address = serve(id, fails_one_in, Duration::from_millis(millis)).await?;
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
            admin.registry.put(sample.name, id, registration).await?;
        }
    }
    Ok(())
}

/// Only the demo's own visitors meet delays and failures.
async fn serve(
    id: &'static str,
    fails_one_in: Option<u8>,
    latency: Duration,
) -> anyhow::Result<SocketAddr> {
    let greet = async move |headers: HeaderMap| {
        if headers
            .get(header::USER_AGENT)
            .is_some_and(|agent| agent == visitors::USER_AGENT)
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
