//! `tagway split`, `colors`, `promote` and `rollback`: change a service's traffic policy.
//!
//! Each command makes one write through the admin API, and prints the service as it is afterwards.

use std::collections::BTreeMap;

use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::ClientArgs;
use super::progress::Progress;
use super::show;

#[derive(Args)]
pub struct PolicyArgs {
    /// The service, as `tagway pools` lists it
    service: String,
    /// Go ahead even if that sends traffic to a pool with no healthy instance
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Args)]
pub struct RotateArgs {
    #[command(flatten)]
    policy: PolicyArgs,
    /// Refuse unless this makes COLOR live, and succeed if it is live already, so that a retry is safe
    #[arg(long, value_name = "COLOR")]
    to: Option<String>,
}

#[derive(Args)]
pub struct SplitArgs {
    #[command(flatten)]
    policy: PolicyArgs,
    /// Each pool's weight; a pool left out gets no traffic
    #[arg(value_name = "POOL=WEIGHT", required_unless_present = "clear", value_parser = parse_pool_weight)]
    weights: Vec<(String, f64)>,
    /// Remove the split, so that the live color receives the traffic
    #[arg(long, conflicts_with = "weights")]
    clear: bool,
}

#[derive(Args)]
pub struct ColorsArgs {
    #[command(flatten)]
    policy: PolicyArgs,
    /// The color that receives the traffic
    #[arg(long, value_name = "COLOR")]
    live: Option<String>,
    /// The color that a rollback returns to
    #[arg(long, value_name = "COLOR")]
    last: Option<String>,
    /// The color that a promotion makes live
    #[arg(long, value_name = "COLOR")]
    stage: Option<String>,
}

fn parse_pool_weight(text: &str) -> Result<(String, f64), &'static str> {
    let advice = "write POOL=WEIGHT, as in blue=90";
    let (pool, weight) = text.split_once('=').ok_or(advice)?;
    match weight.trim_end_matches(['%', ',']).parse::<f64>() {
        Ok(weight) if weight.is_finite() => Ok((pool.to_owned(), weight)),
        _ => Err(advice),
    }
}

impl RotateArgs {
    /// `action` is the last segment of the API's path: `promote` or `rollback`.
    pub async fn run(&self, action: &str) -> anyhow::Result<()> {
        let to = self.to.as_deref();
        self.policy
            .write(Method::POST, action, to, Value::Null)
            .await
    }
}

impl PolicyArgs {
    async fn write(
        &self,
        method: Method,
        action: &str,
        to: Option<&str>,
        body: Value,
    ) -> anyhow::Result<()> {
        let request = self
            .client
            .request(method, &["v1", "services", &self.service, action])?;
        let request = request.query(&[("force", self.force)]);
        let request = request.query(&[("to", to)]).json(&body);
        let progress = Progress::start(format!("Waiting for {} to change", self.service));
        let response = self.client.send(request).await?;
        drop(progress);
        self.client.print_body(&response, show::service)
    }
}

impl SplitArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let method = if self.clear {
            Method::DELETE
        } else {
            Method::PUT
        };
        let weights = BTreeMap::from_iter(self.weights.iter().cloned());
        anyhow::ensure!(weights.len() == self.weights.len(), "a pool is named twice");
        self.policy
            .write(method, "split", None, json!(weights))
            .await
    }
}

impl ColorsArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let colors = json!({ "live": self.live, "last": self.last, "stage": self.stage });
        self.policy.write(Method::PUT, "colors", None, colors).await
    }
}
