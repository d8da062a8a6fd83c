//! `tagway run`: the proxy's flags, and the call that starts it.
//!
//! `check`, `demo` and `migrate` take the same flags. A flag overrides its environment variable, which
//! overrides the config file.

use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::BoolishValueParser;
use tagway_config::{
    AccessLogFormat, Listener, LogFormat, Overrides, Secret, Switch, parse_duration,
};

use crate::server::{self, ConfigSource, Server};

/// A flag overrides its environment variable, which overrides the config file.
#[derive(Args)]
pub struct RunArgs {
    /// A TOML config file, reloaded on SIGHUP and when it changes
    #[arg(long, env = "TAGWAY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to accept HTTP; may repeat [default: web=0.0.0.0:8080]
    #[arg(
        long,
        env = "TAGWAY_LISTEN",
        value_name = "[NAME=]ADDR",
        value_delimiter = ','
    )]
    listen: Vec<Listener>,
    /// Where to accept HTTPS; may repeat. The first is named websecure
    #[arg(
        long,
        env = "TAGWAY_LISTEN_TLS",
        value_name = "[NAME=]ADDR",
        value_delimiter = ','
    )]
    listen_tls: Option<Vec<Listener>>,
    /// Where to accept connections for routes with proto=tcp; may repeat. The first is named tcp
    #[arg(
        long,
        env = "TAGWAY_LISTEN_TCP",
        value_name = "[NAME=]ADDR",
        value_delimiter = ','
    )]
    listen_tcp: Option<Vec<Listener>>,
    /// Where to take datagrams for routes with proto=udp; may repeat. The first is named udp
    #[arg(
        long,
        env = "TAGWAY_LISTEN_UDP",
        value_name = "[NAME=]ADDR",
        value_delimiter = ','
    )]
    listen_udp: Option<Vec<Listener>>,
    /// The folder of TLS certificates: NAME.crt with NAME.key, combined .pem files, or certbot's folders
    #[arg(long, env = "TAGWAY_CERT_DIR", value_name = "DIR")]
    cert_dir: Option<PathBuf>,
    /// Also serve HTTP/3 on each TLS listener, on the same port of UDP
    #[arg(long, env = "TAGWAY_HTTP3", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, value_parser = BoolishValueParser::new())]
    http3: Option<bool>,
    /// The UDP port at which clients reach HTTP/3, for Alt-Svc [default: the listener's port]
    #[arg(long, env = "TAGWAY_HTTP3_PORT", value_name = "PORT")]
    http3_port: Option<NonZeroU16>,
    /// A folder of HTML pages for tagway's own error replies: 503.html, 5xx.html, maintenance.html
    #[arg(long, env = "TAGWAY_ERROR_PAGES", value_name = "DIR")]
    error_pages: Option<PathBuf>,
    /// Where to serve the admin API and metrics [default: 127.0.0.1:9900]
    #[arg(long, env = "TAGWAY_ADMIN", value_name = "ADDR", value_parser = admin_address)]
    admin: Option<SocketAddr>,
    /// Discover services in Consul, at URL or where the CONSUL_* variables say
    #[arg(long, env = "TAGWAY_CONSUL", hide_env_values = true, value_name = "URL", num_args = 0..=1, default_missing_value = "true")]
    consul: Option<Switch>,
    /// Join Consul Connect's mesh as the service NAME, for routes with connect=true [default name: tagway]
    #[arg(long, env = "TAGWAY_CONNECT", value_name = "NAME", num_args = 0..=1, default_missing_value = "true")]
    connect: Option<Switch>,
    /// Connect to instances at this tagged address in Consul, such as wan, where they have one
    #[arg(long, env = "TAGWAY_CONSUL_TAGGED_ADDRESS", value_name = "TAG")]
    consul_tagged_address: Option<String>,
    /// Discover services and allocations in Nomad, at URL or where the NOMAD_* variables say
    #[arg(long, env = "TAGWAY_NOMAD", hide_env_values = true, value_name = "URL", num_args = 0..=1, default_missing_value = "true")]
    nomad: Option<Switch>,
    /// The Nomad namespaces to read, or * for all [default: NOMAD_NAMESPACE, else default]
    #[arg(long, env = "TAGWAY_NOMAD_NAMESPACES", value_name = "LIST")]
    nomad_namespaces: Vec<String>,
    /// The local datacenter [default: the Consul agent's; for Nomad, NOMAD_DC]
    #[arg(long, env = "TAGWAY_DATACENTER", value_name = "NAME")]
    datacenter: Option<String>,
    /// Other datacenters, in the order in which a pool falls back on them
    #[arg(long, env = "TAGWAY_FAILOVER", value_name = "LIST")]
    failover: Vec<String>,
    /// Also read tags written for other proxies: fabio, traefik or fabio,traefik
    #[arg(long, env = "TAGWAY_TAGS", value_name = "LIST")]
    tags: Vec<String>,
    /// Serve what Traefik serves from this static file, in YAML or TOML, and its file provider
    #[arg(long, env = "TAGWAY_TRAEFIK_CONFIG", value_name = "FILE")]
    traefik_config: Option<PathBuf>,
    /// Serve what Fabio serves from this properties file
    #[arg(long, env = "TAGWAY_FABIO_CONFIG", value_name = "FILE")]
    fabio_config: Option<PathBuf>,
    /// The key prefix for traffic policy in Consul KV or Nomad Variables; may be empty [default: tagway/]
    #[arg(long, env = "TAGWAY_KV_PREFIX", value_name = "PREFIX")]
    kv_prefix: Option<String>,
    /// The key prefix for ACME's private keys, kept apart from the policy [default: tagway-secrets/]
    #[arg(long, env = "TAGWAY_SECRET_PREFIX", value_name = "PREFIX")]
    secret_prefix: Option<String>,
    /// Route /NAME/, /last-NAME/ and /stage-NAME/ to the colors of each service tagged `http`
    #[arg(long, env = "TAGWAY_COLOR_ROUTES", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, value_parser = BoolishValueParser::new())]
    color_routes: Option<bool>,
    /// Where to keep state across restarts [default: the platform's state folder]
    #[arg(long, env = "TAGWAY_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Threads that serve requests [default: the cores available]
    #[arg(long, env = "TAGWAY_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Has no effect
    #[arg(long, hide = true, env = "TAGWAY_FAST_PATH", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, value_parser = BoolishValueParser::new())]
    fast_path: Option<bool>,
    /// Let another process listen on the same ports
    #[arg(long, env = "TAGWAY_REUSE_PORT", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, value_parser = BoolishValueParser::new())]
    reuse_port: Option<bool>,
    /// Register in Consul as this service once ready, and deregister before stopping
    #[arg(long, env = "TAGWAY_REGISTER_AS", value_name = "NAME")]
    register_as: Option<String>,
    /// Replace the running tagway that uses the same state folder: take over its ports, and let it drain
    #[arg(long, env = "TAGWAY_UPGRADE", value_parser = BoolishValueParser::new())]
    upgrade: bool,
    /// How long to keep accepting connections after a stop signal [default: 0s]
    #[arg(long, env = "TAGWAY_SHUTDOWN_DELAY", value_name = "DURATION", value_parser = parse_duration)]
    shutdown_delay: Option<Duration>,
    /// How long requests in flight get to finish at shutdown [default: 30s]
    #[arg(long, env = "TAGWAY_DRAIN_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    drain_timeout: Option<Duration>,
    /// The format of the log on standard error [default: text]
    #[arg(long, env = "TAGWAY_LOG_FORMAT", value_name = "text|json")]
    log_format: Option<LogFormat>,
    /// Write a line for each request to this file, or with - to standard output
    #[arg(long, env = "TAGWAY_ACCESS_LOG", value_name = "PATH")]
    access_log: Option<PathBuf>,
    /// The format of the access log [default: json]
    #[arg(long, env = "TAGWAY_ACCESS_LOG_FORMAT", value_name = "json|combined")]
    access_log_format: Option<AccessLogFormat>,
    /// Export spans by OTLP over HTTP to the collector at this URL [default: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(
        long,
        env = "TAGWAY_OTLP_ENDPOINT",
        hide_env_values = true,
        value_name = "URL"
    )]
    otlp_endpoint: Option<String>,
}

/// Parses `--admin`. A URL is accepted, since the client commands read the same variable.
fn admin_address(text: &str) -> Result<SocketAddr, String> {
    Listener::parse_address(
        text.trim()
            .trim_start_matches("http://")
            .trim_end_matches('/'),
    )
}

impl RunArgs {
    /// Combines the flags with the settings that come only from the environment.
    pub fn into_source(self, default_state_dir: Option<PathBuf>) -> ConfigSource {
        let mut flags = Overrides::default();
        flags.listen = self.listen;
        flags.listen_tls = self.listen_tls;
        flags.listen_tcp = self.listen_tcp;
        flags.listen_udp = self.listen_udp;
        flags.cert_dir = self.cert_dir;
        flags.error_pages = self.error_pages;
        flags.admin = self.admin;
        flags.consul = self.consul;
        flags.connect = self.connect;
        flags.consul_tagged_address = self.consul_tagged_address;
        flags.nomad = self.nomad;
        flags.nomad_namespaces = self.nomad_namespaces;
        flags.datacenter = self.datacenter;
        flags.nomad_datacenter = std::env::var("NOMAD_DC").ok();
        flags.failover = self.failover;
        flags.kv_prefix = self.kv_prefix;
        flags.secret_prefix = self.secret_prefix;
        flags.color_routes = self.color_routes;
        flags.tags = self.tags;
        flags.traefik_config = self.traefik_config;
        flags.fabio_config = self.fabio_config;
        flags.state_dir = self.state_dir;
        flags.threads = self.threads;
        flags.fast_path = self.fast_path;
        flags.reuse_port = self.reuse_port;
        flags.http3 = self.http3;
        flags.http3_port = self.http3_port;
        flags.register_as = self.register_as;
        flags.shutdown_delay = self.shutdown_delay;
        flags.drain_timeout = self.drain_timeout;
        flags.log_format = self.log_format;
        flags.access_log = self.access_log;
        flags.access_log_format = self.access_log_format;
        flags.otlp_endpoint = self.otlp_endpoint.as_deref().and_then(Secret::new);
        // Secrets have no flags, since any user of the host can read a command line.
        let token = |name| Secret::new(&std::env::var(name).ok()?);
        flags.admin_token = token("TAGWAY_ADMIN_TOKEN").or(token("TAGWAY_TOKEN"));
        flags.admin_read_token = token("TAGWAY_ADMIN_READ_TOKEN");
        flags.rollout_webhook = token("TAGWAY_ROLLOUT_WEBHOOK");
        ConfigSource {
            file: self.config,
            flags,
            default_state_dir,
        }
    }
}

pub fn default_state_dir() -> Option<PathBuf> {
    let folders = directories::ProjectDirs::from("", "", "tagway");
    folders.map(|f| f.state_dir().unwrap_or(f.data_local_dir()).to_owned())
}

pub fn run(args: RunArgs) -> anyhow::Result<()> {
    let upgrade = args.upgrade;
    let source = args.into_source(default_state_dir());
    let config = source.load()?;
    server::with_runtimes(&config.clone(), async |data_plane| {
        let server = Server::start(config, source, upgrade, &data_plane).await?;
        server.run_until_stopped().await
    })
}
