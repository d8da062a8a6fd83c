//! `tagway demo`: runs the proxy with sample apps in its built-in registry.
//!
//! `apps` starts the apps inside this process, `traffic` sends them requests, and this module
//! prints commands to try. The demo needs neither Consul nor Nomad.

mod apps;
mod traffic;

use std::net::{Ipv4Addr, SocketAddr};

use tagway_config::Switch;

use super::run::RunArgs;
use crate::server::{self, Server};

/// The service that the printed tour is about.
const SERVICE: &str = "shop";
/// A service whose stage color is faster than its live one, so its rollout passes.
const GOOD_ROLLOUT: &str = "billing";
/// A service whose canary fails a third of its requests, so its rollout fails.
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
        let admin = &server.admin;
        // The samples are reached through the first listener.
        let web = reachable(admin.engine.listeners[0].address);
        apps::start(&admin.registry, &admin.policy).await?;
        traffic::start(web, &admin.engine)?;
        print_tour(web, reachable(admin.address))?;
        server.run_until_stopped().await
    })
}

fn print_tour(web: SocketAddr, admin: SocketAddr) -> anyhow::Result<()> {
    let program = std::env::args().next().unwrap_or("tagway".into());
    let tagway = match admin.to_string().as_str() {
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
    super::terminal::print(format!(
        "\nThe sample service `{SERVICE}` is running, with a little traffic.\nWatch it on the dashboard: http://{admin}/#/services/{SERVICE}\n\nIn another terminal, try:\n\n{steps}\nCtrl-C stops the demo."
    ))
}

/// Replaces a wildcard address with loopback, so that a client can connect to it.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}
