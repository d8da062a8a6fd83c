//! Light traffic through the demo's own listener, so that the dashboard has something to draw.

use std::time::Duration;

use reqwest::{Client, header};

use super::apps::SAMPLES;
use super::reachable;
use crate::admin::Admin;

pub const USER_AGENT: &str = "tagway-demo";

pub fn start(admin: &Admin) -> anyhow::Result<()> {
    let url = format!("http://{}/", reachable(admin.engine.listeners[0].address));
    let client = Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .user_agent(USER_AGENT)
        .timeout(Duration::from_secs(5))
        .build()?;
    for sample in &SAMPLES {
        let (client, url, engine) = (client.clone(), url.clone(), admin.engine.clone());
        let pause = Duration::from_secs(1) / sample.visits_per_second;
        tokio::spawn(async move {
            while !engine.is_shutting_down() {
                let request = client.get(&url).header(header::HOST, sample.host);
                // Whatever comes of it shows on the dashboard.
                tokio::spawn(async { request.send().await?.bytes().await });
                tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            }
        });
    }
    Ok(())
}
