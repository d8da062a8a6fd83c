//! `tagway drain` and `tagway undrain`: take an instance or a whole node out of service, and put
//! it back.
//!
//! A drain applies on every replica. With `--wait`, the command goes on to [`wait`] until the whole
//! [`fleet`] has no request in flight to the instance.

mod fleet;
mod wait;

use std::time::Duration;

use anyhow::bail;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tagway_config::parse_duration;

use super::client::ClientArgs;
use super::terminal::{print, printable};
use crate::admin::{DrainedView, NodeDrainView};
use fleet::{FleetWait, State};

#[derive(Args)]
pub struct InstanceArgs {
    /// The instance: its id or short id, ID@NODE, HOST:PORT, or the id of a Nomad allocation
    #[arg(required_unless_present = "node")]
    instance: Option<String>,
    /// Every instance on this node: Consul's name for it, or Nomad's name or id
    #[arg(long, value_name = "NAME", conflicts_with = "instance", value_parser = NonEmptyStringValueParser::new())]
    node: Option<String>,
    /// Look only at this service's instances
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
        self.print(self.request(Method::DELETE)?).await
    }

    async fn print(&self, request: RequestBuilder) -> anyhow::Result<()> {
        if self.node.is_some() {
            return self.client.print(request, render_node).await;
        }
        self.client.print(request, render).await
    }

    fn request(&self, method: Method) -> anyhow::Result<RequestBuilder> {
        let target = match &self.node {
            Some(node) => ["nodes", node.as_str()],
            None => ["instances", self.instance.as_deref().unwrap_or_default()],
        };
        drain_request(&self.client, method, target, self.service.as_deref())
    }
}

impl DrainArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = &self.target.client;
        let drain = self.target.request(Method::PUT)?;
        let drain = drain.query(&[("force", self.force)]);
        if !self.wait {
            return self.target.print(drain).await;
        }
        if self.target.node.is_some() {
            let mut node: NodeDrainView = client.ask(drain).await?;
            let fleet = wait::wait(client, &mut node.instances, self.timeout).await?;
            let outcome = stays_drained(node.instances.len());
            return self.report(&fleet, json!(node), render_node(node), outcome);
        }
        let mut instances: [DrainedView; 1] = [client.ask(drain).await?];
        let fleet = wait::wait(client, &mut instances, self.timeout).await?;
        let [instance] = instances;
        self.report(&fleet, json!(instance), render(instance), stays_drained(1))
    }

    /// Prints the end of a wait as `result` or as `text`, and fails if a replica did not confirm.
    fn report(
        &self,
        fleet: &FleetWait,
        mut result: Value,
        text: String,
        outcome: &str,
    ) -> anyhow::Result<()> {
        if self.target.client.json {
            result["replicas"] = json!(fleet.standings());
            result["warnings"] = json!(fleet.warnings);
            print(format!("{result:#}"))?;
        } else if fleet.failure().is_none() {
            print(text + &confirmations(fleet))?;
        }
        if let Some(failure) = fleet.failure() {
            bail!(
                "{}; {outcome}, but may still get requests from there",
                printable(&failure)
            );
        }
        Ok(())
    }
}

fn drain_request(
    client: &ClientArgs,
    method: Method,
    [kind, name]: [&str; 2],
    service: Option<&str>,
) -> anyhow::Result<RequestBuilder> {
    let request = client.request(method, &["v1", kind, name, "drain"])?;
    Ok(request.query(service.map(|name| ("service", name)).as_slice()))
}

fn stays_drained(instances: usize) -> &'static str {
    if instances == 1 {
        "the instance stays drained"
    } else {
        "the instances stay drained"
    }
}

/// Says how many replicas have confirmed, if there are several.
fn confirmations(fleet: &FleetWait) -> String {
    let (confirmed, all) = (fleet.names(State::Confirmed).len(), fleet.standings().len());
    if all < 2 {
        return String::new();
    }
    format!(" {confirmed} of {all} replicas confirmed it.")
}

fn render_node(view: NodeDrainView) -> String {
    let drained = view.instances.iter().filter(|it| it.drained).count();
    let (node, all) = (view.node.escape_debug(), view.instances.len());
    let summary = format!("The node {node} now has {drained} of {all} instances drained.");
    let lines = view.instances.into_iter().map(render).chain([summary]);
    Vec::from_iter(lines).join("\n")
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
