//! `tagway certs`: lists the certificates, or has one renewed on every replica.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::json;
use tagway_config::parse_duration;
use tokio::time::sleep;

use super::client::ClientArgs;
use super::progress::Progress;
use super::screen::Size;
use super::terminal::{NotedRow, print, printable, table_with_notes};
use crate::admin::{CertificateState, CertificateView};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(
    mut_arg("admin", |arg| arg.global(true)),
    mut_arg("json", |arg| arg.global(true))
)]
pub struct CertsArgs {
    #[command(subcommand)]
    command: Option<CertsCommand>,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
enum CertsCommand {
    /// Replace a certificate from ACME or Vault's PKI now, on every replica
    #[command(after_help = "Example:\n  tagway certs renew shop.example.com")]
    Renew(RenewArgs),
}

#[derive(Args)]
struct RenewArgs {
    /// A host or wildcard that the certificate covers, or its name in `tagway certs`
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    host: String,
    /// Stop waiting after this long, and exit 1; the renewal goes on
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    timeout: Duration,
    /// Return once the request is stored, without waiting for the new certificate
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
}

impl CertsArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        match self.command {
            None => self.client.show(&["certificates"], render).await,
            Some(CertsCommand::Renew(args)) => args.run(&self.client).await,
        }
    }
}

impl RenewArgs {
    async fn run(self, client: &ClientArgs) -> anyhow::Result<()> {
        let request = client.request(Method::POST, &["v1", "certificates", &self.host, "renew"])?;
        let mut certificate: CertificateView = client.ask(request).await?;
        if !self.no_wait {
            certificate = self.wait_for_successor(client, &certificate).await?;
        }
        if client.json {
            return print(format!("{:#}", json!(certificate)));
        }
        let name = &certificate.name;
        let text = if self.no_wait {
            format!("{name} is to be renewed on every replica. `tagway certs` shows the outcome.")
        } else {
            format!(
                "{name} is renewed: it has the serial {}, and expires at {}. Other replicas follow within seconds.",
                certificate.serial.unwrap_or_default(),
                certificate.expires.unwrap_or_default()
            )
        };
        print(printable(&text))
    }

    /// Returns the certificate that has replaced `old` on the replica that was asked.
    async fn wait_for_successor(
        &self,
        client: &ClientArgs,
        old: &CertificateView,
    ) -> anyhow::Result<CertificateView> {
        let name = printable(&old.name);
        let _progress = Progress::start(format!("Renewing {name}"));
        let deadline = Instant::now() + self.timeout;
        loop {
            sleep(POLL_INTERVAL).await;
            let request = client.request(Method::GET, &["v1", "certificates"])?;
            let listed = client.ask::<Vec<CertificateView>>(request).await;
            let listed = listed.context("the renewal goes on, but its outcome is not known")?;
            let is_same = |it: &CertificateView| {
                it.renewable && it.source == old.source && it.name == old.name
            };
            let Some(current) = listed.into_iter().find(is_same) else {
                bail!("{name} was not renewed, because no route needs it any more");
            };
            if current.serial.is_some() && current.serial != old.serial {
                return Ok(current);
            }
            let error = current.last_error.as_deref().map(printable);
            if current.state != CertificateState::Renewing
                && let Some(error) = &error
            {
                let next = printable(&current.renews.unwrap_or_default());
                let meanwhile = match current.serial {
                    Some(_) => "The old certificate stays in use, and tagway",
                    None => "tagway",
                };
                bail!("{name} was not renewed: {error}\n{meanwhile} tries again at {next}.");
            }
            if Instant::now() >= deadline {
                let waited = humantime::format_duration(self.timeout);
                let cause = error.map(|error| format!("; the last error was: {error}"));
                bail!(
                    "{name} is not renewed after {waited}, but the request stands{}",
                    cause.unwrap_or_default()
                );
            }
        }
    }
}

fn render(certificates: Vec<CertificateView>) -> String {
    if certificates.is_empty() {
        return "No certificates. They come from --cert-dir, [[tls.certificate]], [acme] or [vault]."
            .into();
    }
    let row = |certificate: CertificateView| NotedRow {
        cells: [
            certificate.name,
            certificate.source.name().into(),
            certificate.state.name().into(),
            certificate.expires.unwrap_or_default(),
            certificate.renews.unwrap_or_default(),
            certificate.hosts.join(", "),
        ],
        notes: certificate.last_error.into_iter().collect(),
    };
    let header = ["NAME", "SOURCE", "STATE", "EXPIRES", "RENEWS", "HOSTS"];
    let width = Size::of_stdout().map(|size| size.columns);
    table_with_notes(header, certificates.into_iter().map(row), width)
}
