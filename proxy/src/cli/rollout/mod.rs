//! `tagway rollout`: starts, shows and steers rollouts through the admin API.
//!
//! Every subcommand gets a [`RolloutView`] back. `text.rs` prints that, and `watch.rs` polls it for
//! `--watch`. `wait.rs` first makes sure that the rollout is not an earlier deploy's.

pub mod text;
mod wait;
mod watch;

use std::time::Duration;

use clap::{Args, Subcommand};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tagway_config::parse_duration;

use super::client::ClientArgs;
use super::progress::Progress;
use crate::admin::views::ServiceView;
use crate::rollout::RolloutView;

#[derive(Subcommand)]
pub enum RolloutCommand {
    /// Try the canaries, or else the stage color, at a rising share
    #[command(after_help = "Example:\n  tagway rollout start shop 5,25,50 interval=1m --watch")]
    Start(StartArgs),
    /// Show a service's latest rollout, or list all
    #[command(after_help = "Example:\n  tagway rollout status shop --watch")]
    Status {
        /// The service, as `tagway pools` lists it
        service: Option<String>,
        /// Follow the newest deploy's rollout to its end; exit 1 if it fails or ends with no verdict
        #[arg(long, requires = "service")]
        watch: bool,
        #[command(flatten)]
        client: ClientArgs,
    },
    /// Follow a service's newest Nomad deployment; exit 0 only if it succeeds
    #[command(
        after_help = "Example:\n  nomad job run -detach shop.nomad.hcl && tagway rollout wait shop"
    )]
    Wait(wait::WaitArgs),
    /// Hold the present share; a regression still fails the rollout
    #[command(after_help = "Example:\n  tagway rollout pause shop")]
    Pause(ServiceArgs),
    /// Go on after a pause
    #[command(after_help = "Example:\n  tagway rollout resume shop")]
    Resume(ServiceArgs),
    /// Approve the rollout, and skip the steps that are left
    #[command(after_help = "Example:\n  tagway rollout promote shop")]
    Promote(ServiceArgs),
    /// Fail the rollout: the candidate's share goes to 0
    #[command(after_help = "Example:\n  tagway rollout abort shop")]
    Abort(ServiceArgs),
}

#[derive(Args)]
pub struct ServiceArgs {
    /// The service, as `tagway pools` lists it
    service: String,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Args)]
pub struct StartArgs {
    #[command(flatten)]
    target: ServiceArgs,
    /// Steps and options as in the tag; what is left out is the tag's, or the default
    plan: Vec<String>,
    /// The candidate's shares in percent, as in 5,25,50
    #[arg(long, value_name = "LIST")]
    steps: Option<String>,
    /// The shortest time that a step lasts
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    interval: Option<Duration>,
    /// The fewest requests that the candidate must serve in a step
    #[arg(long, value_name = "N")]
    min_requests: Option<u64>,
    /// After the last step, wait for `tagway rollout promote`
    #[arg(long)]
    confirm: bool,
    /// Try the stage color against the live one, even if there are canaries
    #[arg(long)]
    stage: bool,
    /// Follow the rollout to its end; exit 1 if it fails or ends with no verdict
    #[arg(long)]
    watch: bool,
}

impl RolloutCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let (target, action) = match self {
            Self::Start(args) => return args.run().await,
            Self::Wait(args) => return args.run().await,
            Self::Status {
                service: None,
                client,
                ..
            } => return list(&client).await,
            Self::Status {
                service: Some(service),
                watch,
                client,
            } => {
                let target = ServiceArgs { service, client };
                if watch {
                    return target.watch_newest().await;
                }
                return target.print(&target.read().await?);
            }
            Self::Pause(target) => (target, "pause"),
            Self::Resume(target) => (target, "resume"),
            Self::Promote(target) => (target, "promote"),
            Self::Abort(target) => (target, "abort"),
        };
        let rollout = target.post(json!({"action": action})).await?;
        target.print(&rollout)
    }
}

impl StartArgs {
    async fn run(self) -> anyhow::Result<()> {
        let mut words = self.plan;
        words.extend(self.steps);
        if let Some(interval) = self.interval {
            words.push(format!("interval={}ms", interval.as_millis()));
        }
        if let Some(count) = self.min_requests {
            words.push(format!("min-requests={count}"));
        }
        if self.confirm {
            words.push("confirm=true".into());
        }
        let body = json!({"action": "start", "plan": words.join(" "), "stage": self.stage});
        let rollout = self.target.post(body).await?;
        self.target.show(rollout, self.watch).await
    }
}

impl ServiceArgs {
    async fn read(&self) -> anyhow::Result<RolloutView> {
        self.client.ask(self.request(Method::GET)?).await
    }

    async fn post(&self, body: Value) -> anyhow::Result<RolloutView> {
        let _progress = Progress::start(format!("Waiting for {} to change", self.service));
        self.client
            .ask(self.request(Method::POST)?.json(&body))
            .await
    }

    fn request(&self, method: Method) -> anyhow::Result<RequestBuilder> {
        self.client
            .request(method, &["v1", "services", &self.service, "rollout"])
    }

    async fn show(&self, rollout: RolloutView, watch: bool) -> anyhow::Result<()> {
        if watch {
            self.watch(rollout).await
        } else {
            self.print(&rollout)
        }
    }

    fn print(&self, rollout: &RolloutView) -> anyhow::Result<()> {
        self.client
            .print_body(&serde_json::to_string(rollout)?, |it| text::report(&it))
    }
}

async fn list(client: &ClientArgs) -> anyhow::Result<()> {
    let request = client.request(Method::GET, &["v1", "services"])?;
    let services: Vec<ServiceView> = client.ask(request).await?;
    let rollouts: Vec<_> = services.into_iter().filter_map(|it| it.rollout).collect();
    client.print_body(&serde_json::to_string(&rollouts)?, text::list)
}
