//! `tagway drain` and `undrain`.

use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Args;
use reqwest::{Method, RequestBuilder};
use tagway_config::parse_duration;

use super::client::{ClientArgs, Unknown};
use super::progress::Progress;
use crate::admin::DrainedView;

const POLL_PAUSE: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct InstanceArgs {
    /// An id, ID@NODE, HOST:PORT, or the id of a Nomad allocation
    instance: String,
    /// Its service, where several have such an instance
    #[arg(long)]
    service: Option<String>,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Args)]
pub struct DrainArgs {
    #[command(flatten)]
    target: InstanceArgs,
    /// Return only when this proxy has nothing in flight to it
    #[arg(long)]
    wait: bool,
    /// Give up the wait after this long, and exit 1; the instance stays drained
    #[arg(long, value_name = "D", requires = "wait", value_parser = parse_duration)]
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
        let (began, progress) = (Instant::now(), Progress::start("draining"));
        let mut state: DrainedView = target.client.ask(drain).await?;
        // By these it is still found if it leaves the catalog meanwhile.
        target.instance = tagway_config::Drained::entry(&state.id, &state.node);
        target.service = Some(state.service.clone());
        while state.in_flight > 0 {
            ensure!(
                state.drained,
                "it is no longer drained: someone has put it back"
            );
            ensure!(
                self.timeout.is_none_or(|limit| began.elapsed() < limit),
                "it stays drained, with {} still in flight",
                state.in_flight
            );
            progress.say(format!("draining: {} in flight", state.in_flight));
            tokio::time::sleep(POLL_PAUSE).await;
            state = match target.client.ask(target.request(Method::GET)?).await {
                // An instance that has left is forgotten with its last request.
                Err(error) if error.is::<Unknown>() => DrainedView {
                    in_flight: 0,
                    ..state
                },
                answer => answer?,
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
