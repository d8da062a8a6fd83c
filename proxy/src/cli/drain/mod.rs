//! `tagway drain` and `tagway undrain`: take an instance out of service, and put it back.
//!
//! A drain applies on every replica. With `--wait`, the command goes on to [`wait`] until the whole
//! [`fleet`] has no request in flight to the instance.

mod fleet;
mod wait;

use std::time::Duration;

use anyhow::bail;
use clap::Args;
use reqwest::{Method, RequestBuilder};
use serde_json::json;
use tagway_config::parse_duration;

use super::client::ClientArgs;
use super::terminal::{print, printable};
use crate::admin::DrainedView;
use fleet::{FleetWait, State};

#[derive(Args)]
pub struct InstanceArgs {
    /// The instance: its id or short id, ID@NODE, HOST:PORT, or the id of a Nomad allocation
    instance: String,
    /// The instance's service, if several services have such an instance
    #[arg(long)]
    service: Option<String>,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Args)]
pub struct DrainArgs {
    #[command(flatten)]
    target: InstanceArgs,
    /// Wait until no replica has a request in flight to the instance
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long, such as 30s, and exit 1; the instance stays drained
    #[arg(long, value_name = "DURATION", requires = "wait", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Go ahead even if a route has no other instance that works
    #[arg(long)]
    force: bool,
}

impl InstanceArgs {
    pub async fn undrain(self) -> anyhow::Result<()> {
        self.client
            .print(self.request(Method::DELETE)?, render)
            .await
    }

    fn request(&self, method: Method) -> anyhow::Result<RequestBuilder> {
        drain_request(
            &self.client,
            method,
            &self.instance,
            self.service.as_deref(),
        )
    }
}

impl DrainArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = &self.target.client;
        let drain = self.target.request(Method::PUT)?;
        let drain = drain.query(&[("force", self.force)]);
        if !self.wait {
            return client.print(drain, render).await;
        }
        let mut instances: [DrainedView; 1] = [client.ask(drain).await?];
        let fleet = wait::wait(client, &mut instances, self.timeout).await?;
        let [instance] = instances;
        if client.json {
            let mut result = json!(instance);
            result["replicas"] = json!(fleet.standings());
            result["warnings"] = json!(fleet.warnings);
            print(format!("{result:#}"))?;
        } else if fleet.failure().is_none() {
            print(render(instance) + &confirmations(&fleet))?;
        }
        if let Some(failure) = fleet.failure() {
            bail!(
                "{}; the instance stays drained, but may still get requests from there",
                printable(&failure)
            );
        }
        Ok(())
    }
}

fn drain_request(
    client: &ClientArgs,
    method: Method,
    instance: &str,
    service: Option<&str>,
) -> anyhow::Result<RequestBuilder> {
    let request = client.request(method, &["v1", "instances", instance, "drain"])?;
    Ok(request.query(service.map(|name| ("service", name)).as_slice()))
}

/// Says how many replicas have confirmed, if there are several.
fn confirmations(fleet: &FleetWait) -> String {
    let (confirmed, all) = (fleet.names(State::Confirmed).len(), fleet.standings().len());
    if all < 2 {
        return String::new();
    }
    format!(" {confirmed} of {all} replicas confirmed it.")
}

fn render(view: DrainedView) -> String {
    let state = if view.drained {
        "drained"
    } else {
        "not drained"
    };
    let (id, service) = (view.id.escape_debug(), view.service.escape_debug());
    format!(
        "{id} of {service} is {state}, with {} in flight.",
        view.in_flight
    )
}
