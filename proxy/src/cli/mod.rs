//! The command line: parses the arguments, runs the command, and chooses the exit code.
//!
//! `run` and `demo` start a proxy, and `check` and `migrate` need none. Each `ClientCommand` calls
//! the admin API of a running proxy. Doc comments on clap's items are the `--help` text.

mod certs;
mod check;
mod client;
mod color;
mod demo;
mod deploy;
mod drain;
mod events;
mod explain;
mod history;
mod instances;
mod maintenance;
mod migrate;
mod policy;
mod problems;
mod progress;
mod reload;
mod replicas;
mod rollout;
mod run;
mod screen;
mod show;
mod terminal;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use client::ClientArgs;

const AFTER_HELP: &str = "\
Exit codes: 0 success, 1 failure, 2 invalid command line, 3 `problems --check` found problems.

Example:
  tagway demo";

/// An edge load balancer with service discovery built in.
#[derive(Parser)]
#[command(name = "tagway", version, after_help = AFTER_HELP)]
enum Command {
    /// Run the proxy
    #[command(after_help = "Example:\n  tagway run --consul --listen 0.0.0.0:80")]
    Run(run::RunArgs),
    /// Run the proxy with sample blue, green, yellow and canary apps
    #[command(after_help = "Example:\n  tagway demo --listen 127.0.0.1:8080")]
    Demo(run::RunArgs),
    /// Have a running proxy reload its config, or hand over to this binary if it runs another
    #[command(
        after_help = "This is what `systemctl reload tagway` runs.\n\nExample:\n  tagway reload 4711"
    )]
    Reload(reload::ReloadArgs),
    /// Validate a config file, tags or a Nomad job, offline
    #[command(
        after_help = "Example:\n  tagway check --tag 'tagway.route=shop.example.com/api strip=/api'"
    )]
    Check(check::CheckArgs),
    /// Preview the routes that a live catalog's tags would give, without changing anything
    #[command(
        after_help = "Without --tags, both Fabio's and Traefik's tags are read.\n\nExample:\n  tagway migrate --consul"
    )]
    Migrate(migrate::MigrateArgs),
    #[command(flatten)]
    Client(ClientCommand),
    /// Print the config file's JSON Schema
    #[command(after_help = "Example:\n  tagway schema > tagway.schema.json")]
    Schema,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(tagway completions bash)")]
    Completions {
        /// The shell to print the script for
        shell: Shell,
    },
}

#[derive(Subcommand)]
enum ClientCommand {
    /// Show a running proxy's state
    #[command(after_help = "Example:\n  tagway status --admin 10.0.0.5:9900")]
    Status {
        /// Only check that the proxy is ready, and exit 1 if it is not; needs no token
        #[arg(long)]
        ready: bool,
        #[command(flatten)]
        client: ClientArgs,
    },
    /// List the routes, in order of precedence
    #[command(after_help = "Example:\n  tagway routes --json")]
    Routes(ClientArgs),
    /// List pools with their shares of traffic, or one service's instances
    #[command(after_help = "Example:\n  tagway pools shop")]
    Pools {
        /// Show this service's instances too
        service: Option<String>,
        #[command(flatten)]
        client: ClientArgs,
    },
    /// List current problems, such as bad tags or unreachable sources
    #[command(after_help = "Example:\n  tagway problems --check && ./deploy")]
    Problems(problems::ProblemsArgs),
    /// List every replica, and whether it routes by the latest policy
    #[command(after_help = "Example:\n  tagway replicas --json")]
    Replicas(ClientArgs),
    /// List the certificates with their expiry and last error, or renew one on every replica
    #[command(after_help = "Example:\n  tagway certs\n  tagway certs renew shop.example.com")]
    Certs(certs::CertsArgs),
    /// Show rate, errors and latency live: by service, or for one service by instance
    #[command(after_help = "Example:\n  tagway top shop")]
    Top(top::TopArgs),
    /// Say where a request would go, and why
    #[command(
        after_help = "Example:\n  tagway explain shop.example.com/api -X POST -H 'X-Beta: 1'"
    )]
    Explain(explain::ExplainArgs),
    /// Follow writes, policy changes, rollouts and problems as they happen
    #[command(after_help = "Example:\n  tagway events --traffic")]
    Events(events::EventsArgs),
    /// Show what has happened: events, who changed what, and the last hour's traffic
    #[command(after_help = "Example:\n  tagway history shop --since 15m")]
    History(history::HistoryArgs),
    /// Split a service's traffic between its pools, by weight
    #[command(after_help = "Example:\n  tagway split shop blue=90 green=10")]
    Split(policy::SplitArgs),
    /// Set a service's live, last (previous) and stage (next) colors
    #[command(after_help = "Example:\n  tagway colors shop --live blue --stage green")]
    Colors(policy::ColorsArgs),
    /// Make the stage color live; live becomes last, and last becomes stage (two colors swap)
    #[command(after_help = "Example:\n  tagway promote shop")]
    Promote(policy::RotateArgs),
    /// Make the last color live again, by swapping live and last
    #[command(after_help = "Example:\n  tagway rollback shop")]
    Rollback(policy::RotateArgs),
    /// Check a Nomad job, run it, and follow its deployment; exit 0 only if that succeeds
    #[command(
        after_help = "Nomad is reached as the NOMAD_* variables say.\n\nExample:\n  tagway deploy shop.nomad.hcl --var release=v2"
    )]
    Deploy(deploy::DeployArgs),
    /// Start, follow and steer rollouts, which judge a new version by its traffic
    #[command(
        subcommand,
        after_help = "Example:\n  tagway rollout start shop 5,25,50 interval=1m --watch"
    )]
    Rollout(rollout::RolloutCommand),
    /// Answer a service's requests with 503 and the maintenance page, on every replica
    #[command(after_help = "Example:\n  tagway maintenance shop on --allow 10.0.0.0/8")]
    Maintenance(maintenance::MaintenanceArgs),
    /// Stop sending new requests to an instance, on every replica
    #[command(
        after_help = "Example:\n  tagway drain 10.0.0.7:3000 --wait\n  tagway drain --node worker-3 --wait"
    )]
    Drain(drain::DrainArgs),
    /// Send requests to a drained instance again
    #[command(
        after_help = "Example:\n  tagway undrain 10.0.0.7:3000\n  tagway undrain --node worker-3"
    )]
    Undrain(drain::InstanceArgs),
}

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn main() -> ExitCode {
    crate::server::install_default_crypto_provider();
    let result = match Command::parse() {
        Command::Run(args) => run::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Reload(args) => reload::run(args),
        Command::Check(args) => check::run(args),
        Command::Migrate(args) => migrate::run(args),
        Command::Client(command) => run_client(command),
        Command::Schema => terminal::print(format!("{:#}", tagway_config::json_schema())),
        Command::Completions { shell } => completions(shell),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    match error.downcast_ref::<tagway_config::ConfigError>() {
        Some(with_excerpt) => eprintln!("error: {with_excerpt:#}"),
        None => eprintln!("error: {error:#}"),
    }
    if error.is::<problems::ProblemsFound>() {
        return ExitCode::from(3);
    }
    ExitCode::FAILURE
}

/// Prints a completion script through a buffer, since the generator panics on a closed pipe.
fn completions(shell: Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "tagway", &mut script);
    terminal::print(String::from_utf8(script)?)
}

#[tokio::main(flavor = "current_thread")]
async fn run_client(command: ClientCommand) -> anyhow::Result<()> {
    match command {
        ClientCommand::Status {
            ready: true,
            client,
        } => client.show_readiness().await,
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
        ClientCommand::Problems(args) => args.run().await,
        ClientCommand::Certs(args) => args.run().await,
        ClientCommand::Top(args) => args.run().await,
        ClientCommand::Events(args) => args.run().await,
        ClientCommand::Replicas(client) => client.show(&["replicas"], replicas::render).await,
        ClientCommand::History(args) => args.run().await,
        ClientCommand::Explain(args) => args.run().await,
        ClientCommand::Deploy(args) => args.run().await,
        ClientCommand::Rollout(command) => command.run().await,
        ClientCommand::Drain(args) => args.run().await,
        ClientCommand::Undrain(args) => args.undrain().await,
        ClientCommand::Maintenance(args) => args.run().await,
        ClientCommand::Split(args) => args.run().await,
        ClientCommand::Colors(args) => args.run().await,
        ClientCommand::Promote(args) => args.run("promote").await,
        ClientCommand::Rollback(args) => args.run("rollback").await,
    }
}
