//! `tagway demo`: the proxy, with sample apps in its built-in registry.

mod apps;
mod visitors;

use std::net::{Ipv4Addr, SocketAddr};

use tagway_config::Switch;

use super::run::RunArgs;
use crate::admin::Admin;
use crate::server::{self, Server};

/// The one that the tour is about.
const SERVICE: &str = "shop";
/// Its stage color is better than its live one.
const GOOD_ROLLOUT: &str = "billing";
/// Its canary fails a third of its requests.
const BAD_ROLLOUT: &str = "reviews";
const ROLLOUT_PLAN: &str = "20,40,60 interval=4s min-requests=30";

pub fn run(args: RunArgs) -> anyhow::Result<()> {
    // The demo leaves nothing behind, and never writes its policy to somebody's Consul.
    let mut source = args.into_source(None);
    source.flags.consul = Some(Switch::Off);
    source.flags.nomad = Some(Switch::Off);
    source.flags.state_dir = None;
    let config = source.load()?;
    server::with_runtimes(&config.clone(), async |data_plane| {
        let server = Server::start(config, source, false, &data_plane).await?;
        apps::start(&server.admin).await?;
        visitors::start(&server.admin)?;
        print_tour(&server.admin)?;
        server.run_until_stopped().await
    })
}

fn print_tour(admin: &Admin) -> anyhow::Result<()> {
    let web = reachable(admin.engine.listeners[0].address);
    let program = std::env::args().next().unwrap_or("tagway".into());
    let tagway = match reachable(admin.address).to_string().as_str() {
        "127.0.0.1:9900" => program,
        other => format!("TAGWAY_ADMIN={other} {program}"),
    };
    let steps = [
        (
            "See who answers: blue is live",
            format!("curl 'http://{web}/?[1-10]'"),
        ),
        (
            "Try the stage color and the canary",
            format!("curl http://{web}/stage http://{web}/canary"),
        ),
        (
            "See the pools and their shares",
            format!("{tagway} pools {SERVICE}"),
        ),
        (
            "Give the canary a fifth, then curl again",
            format!("{tagway} split {SERVICE} blue=80 canary=20"),
        ),
        ("Make green live", format!("{tagway} promote {SERVICE}")),
        ("Change your mind", format!("{tagway} rollback {SERVICE}")),
        (
            "Watch a good version earn its promotion",
            format!("{tagway} rollout start {GOOD_ROLLOUT} {ROLLOUT_PLAN} --watch"),
        ),
        (
            "Watch a bad canary get stopped",
            format!("{tagway} rollout start {BAD_ROLLOUT} {ROLLOUT_PLAN} --watch"),
        ),
    ];
    let steps = steps
        .map(|(purpose, command)| format!("  # {purpose}\n  {command}\n"))
        .concat();
    let dashboard = reachable(admin.address);
    super::terminal::print(format!(
        "\nThe sample service `{SERVICE}` is running, with a little traffic.\nWatch it on the dashboard: http://{dashboard}/#/services/{SERVICE}\n\nIn another terminal, try:\n\n{steps}\nCtrl-C stops the demo."
    ))
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}
