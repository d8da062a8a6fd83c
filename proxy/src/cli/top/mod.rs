//! `tagway top`: shows rate, errors and latency, by service or for one service by instance.
//!
//! The proxy keeps the recent traffic, so each table takes one request. A terminal gets a new table
//! every second until a signal ends the command. Anything else gets one table.

mod tables;

use std::io::IsTerminal;
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use reqwest::{Method, RequestBuilder};
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};

use super::client::ClientArgs;
use super::screen::{Screen, Size};
use super::terminal::{print, printable};
use crate::admin::views::ServiceView;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// A proxy that hangs shows as silent after this long, so that old figures do not pass for new.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct TopArgs {
    /// Show this service's instances
    service: Option<String>,
    /// Print one table and exit, as when the output is not a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    client: ClientArgs,
}

/// One response of the admin API.
enum Sample {
    Services(Vec<ServiceView>),
    Instances(Box<ServiceView>),
}

impl Sample {
    /// `width` is the terminal's, if there is one.
    fn table(&self, width: Option<usize>) -> String {
        match self {
            Self::Services(services) => tables::services(services, width),
            Self::Instances(service) => tables::instances(service, width, SystemTime::now()),
        }
    }

    fn title(&self) -> String {
        match self {
            Self::Services(_) => "All services".to_owned(),
            Self::Instances(service) => printable(&service.name),
        }
    }
}

impl TopArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        if self.client.json {
            let json: Value = self.client.ask(self.request()?).await?;
            return print(format!("{json:#}"));
        }
        let sample = self.read(self.request()?).await?;
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        if self.once || is_dumb || !std::io::stdout().is_terminal() {
            return print(sample.table(Size::of_stdout().map(|size| size.columns)));
        }
        // A signal must end the command by way of this function, which gives the screen back.
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut quit = signal(SignalKind::quit())?;
        tokio::select! {
            failed = self.follow(sample) => failed,
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
            _ = quit.recv() => Ok(()),
        }
    }

    /// Redraws until the terminal fails. While the proxy gives no new sample, as during a restart,
    /// the last one stays under a heading that says so.
    async fn follow(&self, mut sample: Sample) -> anyhow::Result<()> {
        let mut screen = Screen::enter()?;
        let mut sampled_at = Instant::now();
        let mut failure = None::<anyhow::Error>;
        loop {
            let heading = match &failure {
                Some(error) => format!(
                    "These figures are {}s old. Trying again.\n{error:#}",
                    sampled_at.elapsed().as_secs()
                ),
                None => format!(
                    "{}, as this replica saw the last 10 s. Ctrl-C quits.",
                    sample.title()
                ),
            };
            let size = Size::of_screen();
            let table = sample.table(Some(size.columns));
            screen.draw(&format!("{heading}\n\n{table}"), size)?;
            tokio::time::sleep(REFRESH_INTERVAL).await;
            failure = match self.read(self.request()?.timeout(REFRESH_TIMEOUT)).await {
                Ok(new) => {
                    (sample, sampled_at) = (new, Instant::now());
                    None
                }
                Err(error) => Some(error),
            };
        }
    }

    fn request(&self) -> anyhow::Result<RequestBuilder> {
        let mut path = vec!["v1", "services"];
        path.extend(self.service.as_deref());
        self.client.request(Method::GET, &path)
    }

    async fn read(&self, request: RequestBuilder) -> anyhow::Result<Sample> {
        Ok(if self.service.is_some() {
            Sample::Instances(self.client.ask(request).await?)
        } else {
            Sample::Services(self.client.ask(request).await?)
        })
    }
}
