//! The command line.

mod check;
mod client;
mod demo;
mod migrate;
mod policy;
mod progress;
mod run;
mod show;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use client::ClientArgs;

/// An edge load balancer with service discovery built in.
#[derive(Parser)]
#[command(name = "tagway", version, after_help = "New here? Try `tagway demo`.")]
enum Command {
    /// Run the proxy
    #[command(after_help = "Example:\n  tagway run --consul --listen 0.0.0.0:80")]
    Run(run::RunArgs),
    /// Run the proxy with sample blue, green, yellow and canary apps
    Demo(run::RunArgs),
    /// Validate a config file, tags or a Nomad job, offline
    #[command(
        after_help = "Example:\n  tagway check --tag 'tagway.route=shop.example.com/api strip=/api'"
    )]
    Check(check::CheckArgs),
    /// Report what tagway would make of a live catalog's tags, and change nothing
    #[command(
        after_help = "Without --tags, it reads both Fabio's and Traefik's.\n\nExample:\n  tagway migrate --consul"
    )]
    Migrate(migrate::MigrateArgs),
    #[command(flatten)]
    Client(ClientCommand),
}

#[derive(Subcommand)]
enum ClientCommand {
    /// Show a running proxy's state
    Status {
        /// Print nothing but the readiness, and exit 1 unless ready; needs no token
        #[arg(long)]
        ready: bool,
        #[command(flatten)]
        client: ClientArgs,
    },
    /// List the routes, in order of precedence
    Routes(ClientArgs),
    /// List pools with their shares, or one service's instances
    Pools {
        service: Option<String>,
        #[command(flatten)]
        client: ClientArgs,
    },
    /// List what needs fixing
    Problems(ClientArgs),
    /// Share a service's traffic between pools
    #[command(after_help = "Example:\n  tagway split shop blue=90 green=10")]
    Split(policy::SplitArgs),
    /// Set which colors are live, last and stage
    #[command(after_help = "Example:\n  tagway colors shop --live blue --stage green")]
    Colors(policy::ColorsArgs),
    /// Stage becomes live, live becomes last, last becomes stage
    Promote(policy::PolicyArgs),
    /// Live and last swap
    Rollback(policy::PolicyArgs),
}

pub fn main() -> ExitCode {
    crate::server::install_default_crypto_provider();
    let result = match Command::parse() {
        Command::Run(args) => run::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Check(args) => check::run(args),
        Command::Migrate(args) => migrate::run(args),
        Command::Client(command) => run_client(command),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    match error.downcast_ref::<tagway_config::ConfigError>() {
        Some(with_excerpt) => eprintln!("error: {with_excerpt:#}"),
        None => eprintln!("error: {error:#}"),
    }
    ExitCode::FAILURE
}

#[tokio::main(flavor = "current_thread")]
async fn run_client(command: ClientCommand) -> anyhow::Result<()> {
    match command {
        ClientCommand::Status {
            ready: true,
            client,
        } => show::ready(&client).await,
        ClientCommand::Status { client, .. } => client.show(&["status"], show::status).await,
        ClientCommand::Routes(client) => client.show(&["routes"], show::routes).await,
        ClientCommand::Pools {
            service: None,
            client,
        } => client.show(&["services"], show::pools).await,
        ClientCommand::Pools {
            service: Some(name),
            client,
        } => client.show(&["services", &name], show::service).await,
        ClientCommand::Problems(client) => client.show(&["problems"], show::problems).await,
        ClientCommand::Split(args) => args.run().await,
        ClientCommand::Colors(args) => args.run().await,
        ClientCommand::Promote(args) => args.rotate("promote").await,
        ClientCommand::Rollback(args) => args.rotate("rollback").await,
    }
}
