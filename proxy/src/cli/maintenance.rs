//! `tagway maintenance`: puts a service into maintenance on every replica, or takes it out.

use std::time::Duration;

use clap::{Args, ValueEnum};
use reqwest::Method;
use serde_json::json;

use super::client::ClientArgs;
use super::progress::Progress;
use super::terminal::printable;
use crate::admin::views::ServiceView;

#[derive(Args)]
pub struct MaintenanceArgs {
    /// The service, as `tagway pools` lists it
    service: String,
    /// Whether the service's routes answer 503
    #[arg(ignore_case = true)]
    mode: Mode,
    /// A network or address whose clients are served as usual; may repeat
    #[arg(long, value_name = "CIDR")]
    allow: Vec<String>,
    /// When clients are told to come back, in Retry-After [default: 5m]
    #[arg(long, value_name = "DURATION")]
    retry_after: Option<String>,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    On,
    Off,
}

impl MaintenanceArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let path = ["v1", "services", &self.service, "maintenance"];
        let request = match self.mode {
            Mode::On => {
                let options = json!({"allow": self.allow, "retry_after": self.retry_after});
                self.client.request(Method::PUT, &path)?.json(&options)
            }
            Mode::Off => {
                anyhow::ensure!(
                    self.allow.is_empty() && self.retry_after.is_none(),
                    "--allow and --retry-after go with `on`"
                );
                self.client.request(Method::DELETE, &path)?
            }
        };
        let progress = Progress::start(format!("Waiting for {} to change", self.service));
        let response = self.client.send(request).await?;
        drop(progress);
        self.client.print_body(&response, render)
    }
}

fn render(service: ServiceView) -> String {
    notice(&service).unwrap_or_else(|| {
        let mut text = format!("{} is not in maintenance.", printable(&service.name));
        if service.pools.iter().all(|pool| pool.serving == 0) {
            text += " It has no instance that serves, so its requests fail.";
        }
        text
    })
}

/// Says that the service is in maintenance, if it is.
pub fn notice(service: &ServiceView) -> Option<String> {
    let maintenance = service.policy.maintenance.as_ref()?;
    let wait = humantime::format_duration(Duration::from_secs(maintenance.retry_after_seconds));
    let mut text = format!(
        "{} is in maintenance: the routes that only it serves answer 503, and tell clients to retry after {wait}.",
        service.name
    );
    if !maintenance.allow.is_empty() {
        text += &format!(" Clients in {} pass.", maintenance.allow.join(", "));
    }
    Some(printable(&text))
}
