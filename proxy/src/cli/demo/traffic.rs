//! Sends light traffic through the demo's own listener.
//!
//! The requests give the dashboard something to draw, and give rollouts something to judge.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{Client, header};
use tagway_engine::state::Engine;

use super::apps::SAMPLES;

/// The sample apps recognize the demo's own requests by this value.
pub const USER_AGENT: &str = "tagway-demo";

/// Sends requests for each sample service to `listener`, until `engine` shuts down.
pub fn start(listener: SocketAddr, engine: &Arc<Engine>) -> anyhow::Result<()> {
    let url = format!("http://{listener}/");
    let client = Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .user_agent(USER_AGENT)
        .timeout(Duration::from_secs(5))
        .build()?;
    for sample in &SAMPLES {
        let (client, url, engine) = (client.clone(), url.clone(), engine.clone());
        let interval = Duration::from_secs(1) / sample.requests_per_second;
        tokio::spawn(async move {
            while !engine.is_shutting_down() {
                let request = client.get(&url).header(header::HOST, sample.host);
                // The result is not needed here, since the dashboard shows it.
                tokio::spawn(async { request.send().await?.bytes().await });
                tokio::time::sleep(interval.mul_f64(0.5 + fastrand::f64())).await;
            }
        });
    }
    Ok(())
}
