//! `tagway demo`: the proxy, with sample apps in its built-in registry.

use std::net::{Ipv4Addr, SocketAddr};

use axum::Router;
use tagway_config::{Registration, Role, Switch};
use tokio::net::TcpListener;

use super::run::RunArgs;
use crate::admin::Admin;
use crate::server::{self, Server};

const SERVICE: &str = "shop";
const APPS: [(&str, &str); 6] = [
    ("blue-1", "blue"),
    ("blue-2", "blue"),
    ("green-1", "green"),
    ("green-2", "green"),
    ("yellow-1", "yellow"),
    ("canary-1", "canary"),
];
const ROUTES: [&str; 4] = [
    "tagway.route=/",
    "tagway.route=/stage pool=stage",
    "tagway.route=/last pool=last",
    "tagway.route=/canary pool=canary",
];

pub fn run(args: RunArgs) -> anyhow::Result<()> {
    // The demo leaves nothing behind, and never writes its policy to somebody's Consul.
    let mut source = args.into_source(None);
    source.flags.consul = Some(Switch::Off);
    source.flags.nomad = Some(Switch::Off);
    source.flags.state_dir = None;
    let config = source.load()?;
    server::with_runtimes(&config.clone(), async |data_plane| {
        let server = Server::start(config, source, false, &data_plane).await?;
        start_apps(&server.admin).await?;
        print_tour(&server.admin)?;
        server.run_until_stopped().await
    })
}

async fn start_apps(admin: &Admin) -> anyhow::Result<()> {
    let roles = Role::ALL.into_iter().zip(["blue", "yellow", "green"]);
    let keys = roles.map(|(role, color)| (role.key().to_owned(), color.to_owned()));
    let policy = admin.policy.update(SERVICE, |stored| {
        *stored = keys.clone().collect();
        Ok(())
    });
    policy.await?;
    for (id, pool) in APPS {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let registration = Registration {
            address: socket
                .local_addr()?
                .to_string()
                .parse()
                .map_err(anyhow::Error::msg)?,
            tags: ROUTES.into_iter().chain([pool]).map(String::from).collect(),
            weight: 1,
            checks: Vec::new(),
            ttl: None,
        };
        let app = Router::new().fallback(async move || format!("Hello from {id}\n"));
        tokio::spawn(axum::serve(socket, app).into_future());
        admin.registry.put(SERVICE, id, registration).await?;
    }
    Ok(())
}

fn print_tour(admin: &Admin) -> anyhow::Result<()> {
    let web = reachable(admin.listeners[0].address);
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
    ];
    let steps = steps
        .map(|(purpose, command)| format!("  # {purpose}\n  {command}\n"))
        .concat();
    super::show::print(format!(
        "\nThe sample service `{SERVICE}` is running. In another terminal, try:\n\n{steps}\nCtrl-C stops the demo."
    ))
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}
