//! `tagway drain` and `tagway undrain`: take an instance out of service, and put it back.
//!
//! A drain applies on every replica. `--wait` polls only the replica that `--admin` names, until
//! that replica has no request in flight to the instance.

use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Args;
use reqwest::{Method, RequestBuilder};
use tagway_config::parse_duration;

use super::client::{ClientArgs, NotFound};
use super::progress::Progress;
use crate::admin::DrainedView;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct InstanceArgs {
    /// The instance: its id, ID@NODE, HOST:PORT, or the id of a Nomad allocation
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
    /// Wait until this proxy has no request in flight to the instance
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
        let path = ["v1", "instances", &self.instance, "drain"];
        let service = self.service.iter().map(|name| ("service", name));
        Ok(self
            .client
            .request(method, &path)?
            .query(&Vec::from_iter(service)))
    }
}

impl DrainArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut target = self.target;
        let drain = target.request(Method::PUT)?.query(&[("force", self.force)]);
        if !self.wait {
            return target.client.print(drain, render).await;
        }
        let began = Instant::now();
        let progress = Progress::start("draining");
        let mut state: DrainedView = target.client.ask(drain).await?;
        // Poll by id, node and service, which still find the instance if it leaves the catalog.
        target.instance = tagway_config::Drained::entry(&state.id, &state.node);
        target.service = Some(state.service.clone());
        while state.in_flight > 0 {
            ensure!(
                state.drained,
                "the instance is no longer drained: someone has put it back"
            );
            ensure!(
                self.timeout.is_none_or(|limit| began.elapsed() < limit),
                "the wait timed out; the instance stays drained, with {} still in flight",
                state.in_flight
            );
            progress.set_message(format!("draining: {} in flight", state.in_flight));
            tokio::time::sleep(POLL_INTERVAL).await;
            state = match target.client.ask(target.request(Method::GET)?).await {
                // The proxy forgets a deregistered instance when its last request ends.
                Err(error) if error.is::<NotFound>() => DrainedView {
                    in_flight: 0,
                    ..state
                },
                result => result?,
            };
        }
        drop(progress);
        target
            .client
            .print_body(&serde_json::to_string(&state)?, render)
    }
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
