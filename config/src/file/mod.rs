//! Parses the TOML config file, and merges it with the flags into a [`Config`].
//!
//! [`ConfigFile`] mirrors the file as it is written, and its doc comments are the descriptions in
//! the JSON Schema. A flag takes precedence over the file. The same code runs at startup and at
//! each reload.

mod error;
mod inputs;
mod layers;
mod load;
mod placeholders;
mod print;
pub(crate) mod schema;
mod services;
mod startup;
mod tables;
#[cfg(test)]
mod tests;
mod tokens;
pub(crate) mod values;

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

pub use error::ConfigError;
use error::FileError;
pub use inputs::InputFiles;
use services::ServiceTable;
use tables::{ClashTable, FilterTables, ListenerFilters, ProxyProtocolTable, RouteTable};
use values::{DurationValue, List};

use crate::srv::DnsServers;
use crate::text::split_list;
use crate::{
    AccessLogFormat, AcmeSettings, Colors, Config, Dialect, ErrorPages, FabioSettings,
    FilterDefinition, Limits, Listener, LogFormat, NamedToken, Networks, Overrides, Percent,
    RoutingSettings, Secret, Switch, TlsSettings, TraefikSettings, TrafficSettings,
    UpstreamSettings, Vocabulary,
};

/// The keys of the config file. A key that is also a flag may be spelled with dashes too.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "tagway's config file")]
struct ConfigFile {
    /// Where to accept HTTP, as `[NAME=]ADDR`.
    listen: List<Listener>,
    /// Where to accept HTTPS, as `[NAME=]ADDR`.
    #[serde(alias = "listen-tls")]
    listen_tls: List<Listener>,
    /// Where to accept connections for TCP routes, as `[NAME=]ADDR`.
    #[serde(alias = "listen-tcp")]
    listen_tcp: List<Listener>,
    /// Where to take datagrams for UDP routes, as `[NAME=]ADDR`.
    #[serde(alias = "listen-udp")]
    listen_udp: List<Listener>,
    /// For each listener, the networks that send a PROXY header.
    #[schemars(with = "BTreeMap<String, Networks>")]
    proxy_protocol: ProxyProtocolTable,
    /// The folder of certificates and their keys.
    #[serde(alias = "cert-dir")]
    cert_dir: Option<PathBuf>,
    /// A folder of HTML pages for tagway's own error replies, such as `503.html` or `5xx.html`.
    #[serde(alias = "error-pages")]
    error_pages: Option<PathBuf>,
    /// Certificates, TLS options, the redirect to HTTPS and HSTS.
    tls: TlsSettings,
    /// Certificates from Let's Encrypt or another ACME CA.
    acme: Option<AcmeSettings>,
    /// Certificates from Vault's KV store or PKI engine.
    vault: Option<crate::VaultSettings>,
    /// Listeners that serve only the routes that name them.
    #[schemars(with = "Vec<String>")]
    private_listeners: Vec<Spanned<String>>,
    /// Where to serve the admin API, the dashboard and metrics.
    #[schemars(with = "Option<String>")]
    admin: Option<Spanned<String>>,
    /// The token that allows reads and writes through the admin API.
    admin_token: Option<Secret>,
    /// The token that allows only reads of the admin API's `/v1` routes.
    admin_read_token: Option<Secret>,
    /// Named tokens for the admin API. The audit trail shows a token's name beside its writes.
    #[serde(deserialize_with = "tokens::tables")]
    #[schemars(schema_with = "schema::tokens")]
    token: Vec<Spanned<tokens::TokenTable>>,
    /// Discover services in Consul: its URL, or `true` to use the `CONSUL_*` variables.
    consul: Option<Switch>,
    /// Join Consul Connect's mesh: as the service of this name, or with `true` as `tagway`.
    connect: Option<Switch>,
    /// Discover services in Nomad: its URL, or `true` to use the `NOMAD_*` variables.
    nomad: Option<Switch>,
    /// The token and TLS settings for Consul, in place of the `CONSUL_*` variables.
    consul_api: crate::ApiSettings,
    /// The token and TLS settings for Nomad, in place of the `NOMAD_*` variables.
    nomad_api: crate::ApiSettings,
    /// The Nomad namespaces to read, or `*` for all.
    #[serde(alias = "nomad-namespaces")]
    nomad_namespaces: List<String>,
    /// The local datacenter.
    datacenter: Option<String>,
    /// Other datacenters, in the order in which a pool falls back on them.
    failover: List<String>,
    /// The maximum number of connections to Consul.
    #[schemars(with = "Option<usize>", range(min = 16))]
    consul_connections: Option<Spanned<usize>>,
    /// Which of an instance's tagged addresses in Consul to connect to, such as `wan` or `lan_ipv6`.
    #[serde(alias = "consul-tagged-address")]
    consul_tagged_address: Option<String>,
    /// The prefix under which traffic policy is stored in Consul KV or Nomad Variables.
    #[serde(alias = "kv-prefix")]
    kv_prefix: Option<String>,
    /// The prefix under which ACME's private keys are stored. It must not overlap `kv_prefix`.
    #[serde(alias = "secret-prefix")]
    secret_prefix: Option<String>,
    /// Add live, last and stage routes for each service that is tagged `http`.
    #[serde(alias = "color-routes")]
    color_routes: bool,
    /// Other proxies' tags to read too: `fabio`, `traefik` or both.
    tags: List<String>,
    /// Traefik's static file, in YAML or TOML. tagway's own keys beat what it says.
    #[serde(alias = "traefik-config")]
    #[allow(dead_code, reason = "it is read before the layers are merged")]
    traefik_config: Option<PathBuf>,
    /// Fabio's properties file. tagway's own keys beat what it says.
    #[serde(alias = "fabio-config")]
    #[allow(dead_code, reason = "it is read before the layers are merged")]
    fabio_config: Option<PathBuf>,
    /// How Fabio's tags are read.
    fabio: FabioSettings,
    /// How Traefik's tags are read.
    traefik: TraefikSettings,
    /// The only folders in which tags may name files, such as a `usersfile`.
    #[schemars(with = "Option<Vec<PathBuf>>")]
    tag_file_dirs: Option<Vec<Spanned<PathBuf>>>,
    /// Where to keep state across restarts.
    #[serde(alias = "state-dir")]
    state_dir: Option<PathBuf>,
    /// The number of threads that serve requests.
    threads: Option<NonZeroUsize>,
    /// How long to keep accepting connections after a stop signal.
    #[serde(alias = "shutdown-delay")]
    shutdown_delay: Option<DurationValue>,
    /// How long requests in flight get to finish at shutdown.
    #[serde(alias = "drain-timeout")]
    drain_timeout: Option<DurationValue>,
    /// The tags that put an instance in a color's pool.
    colors: Colors,
    /// The percentage of traffic that canaries get, unless a tag sets it.
    canary_percent: Option<Percent>,
    /// The networks whose forwarding headers, such as `X-Forwarded-For`, are trusted.
    trusted_proxies: Networks,
    /// Networks whose clients may send `Tagway-Pool`.
    pool_header_from: Networks,
    /// Whether `//` in a path becomes `/`.
    merge_slashes: Option<bool>,
    /// Whether listeners without TLS also take HTTP/2.
    h2c: bool,
    /// Whether each TLS listener also serves HTTP/3, on the same port of UDP.
    http3: bool,
    /// The UDP port at which clients reach HTTP/3, if it is not the listener's own.
    #[serde(alias = "http3-port")]
    http3_port: Option<NonZeroU16>,
    /// This key is accepted, but has no effect.
    #[serde(alias = "fast-path")]
    fast_path: Option<bool>,
    /// How long to wait for data from an instance, unless the route sets its own timeout.
    #[schemars(with = "Option<DurationValue>")]
    timeout: Option<Spanned<DurationValue>>,
    /// Let another process listen on the same ports.
    #[serde(alias = "reuse-port")]
    reuse_port: bool,
    /// Register in Consul as this service.
    #[serde(alias = "register-as")]
    register_as: Option<String>,
    /// How long to keep instances that vanish from a catalog that may have lost its data.
    hold_grace: Option<DurationValue>,
    /// A URL that gets a POST at each step of a rollout, and with its result.
    rollout_webhook: Option<Secret>,
    /// The format of tagway's own log: text or json.
    #[serde(alias = "log-format")]
    log_format: LogFormat,
    /// A file that gets a line for each request, or - for standard output.
    #[serde(alias = "access-log")]
    access_log: Option<PathBuf>,
    /// The format of the access log: json or combined.
    #[serde(alias = "access-log-format")]
    access_log_format: AccessLogFormat,
    /// Whether the access log shows query strings, which often hold secrets.
    access_log_query: bool,
    /// The URL of an OpenTelemetry collector that takes spans by OTLP over HTTP.
    #[serde(alias = "otlp-endpoint")]
    otlp_endpoint: Option<Secret>,
    /// Limits and timeouts for clients.
    limits: Limits,
    /// Limits, timeouts and TLS for connections to instances.
    upstream: UpstreamSettings,
    /// Filters by name, for `use` and `listener_filters`.
    #[schemars(with = "BTreeMap<String, FilterDefinition>")]
    filter: FilterTables,
    /// For each listener, the filters that run on all its requests.
    #[schemars(with = "BTreeMap<String, Vec<String>>")]
    listener_filters: ListenerFilters,
    /// Routes that need no tag.
    #[schemars(schema_with = "schema::routes")]
    route: Vec<Spanned<RouteTable>>,
    /// Rules for which service gets a route that several declare.
    clash: Vec<ClashTable>,
    /// The DNS servers to ask for SRV records, as `IP` or `IP:PORT`. The default is the system's.
    #[serde(alias = "dns-servers")]
    #[schemars(with = "List<String>")]
    dns_servers: List<DnsServers>,
    /// Instances with a fixed address, or from DNS SRV records.
    service: Vec<ServiceTable>,
}

impl Default for Config {
    fn default() -> Self {
        Self::parse("", "", &Overrides::default()).expect("the defaults are valid")
    }
}

impl ConfigFile {
    fn merge(mut self, flags: Overrides) -> Result<Config, FileError> {
        let cert_dir = flags.cert_dir.clone().or(self.cert_dir.take());
        self.tls = self.tls.validated(cert_dir)?;
        let startup = self.startup(&flags)?;
        let filters = tables::filters(&self.filter, &self.colors)?;
        let mut routing = self.routing(&flags, &startup.listeners, &filters)?;
        routing.add_entry_point_routes();
        if let Some(zero) = self.timeout.as_ref().filter(|t| t.get_ref().0.is_zero()) {
            return Err(FileError::at(zero, "the timeout must be above 0"));
        }
        let seconds = |value: Option<DurationValue>, default| {
            value.map_or(Duration::from_secs(default), |s| s.0)
        };
        let admin_token = flags.admin_token.or(self.admin_token);
        let admin_read_token = flags.admin_read_token.or(self.admin_read_token);
        let built_in = [
            (NamedToken::ADMIN, &admin_token),
            (NamedToken::ADMIN_READ, &admin_read_token),
        ];
        let tokens = tokens::validate(&self.token, built_in)?;
        let dns_servers = DnsServers::join(&self.dns_servers.0);
        let (fixed, srv_services) = services::validate(self.service, &dns_servers, &routing.known)?;
        Ok(Config {
            traffic: TrafficSettings {
                trusted_proxies: self.trusted_proxies,
                pool_header_from: self.pool_header_from,
                merge_slashes: self.merge_slashes.unwrap_or(true),
                h2c: self.h2c,
                http3_port: flags.http3_port.or(self.http3_port),
                fast_path: flags.fast_path.or(self.fast_path).unwrap_or(true),
                timeout: seconds(self.timeout.map(Spanned::into_inner), 60),
                shutdown_delay: flags
                    .shutdown_delay
                    .unwrap_or(seconds(self.shutdown_delay, 0)),
                drain_timeout: flags
                    .drain_timeout
                    .unwrap_or(seconds(self.drain_timeout, 30)),
            },
            limits: self.limits,
            tls: self.tls,
            acme: self.acme,
            vault: self.vault,
            error_pages: ErrorPages::load(flags.error_pages.or(self.error_pages))?,
            upstream: self.upstream.validated()?,
            filters: tables::filter_specs(&filters),
            filter_definitions: filters,
            listener_filters: tables::listener_filters(&self.listener_filters, &routing.known)?,
            proxy_protocol: tables::proxy_protocol(self.proxy_protocol, &routing.known)?,
            rollout_webhook: flags
                .rollout_webhook
                .or(self.rollout_webhook)
                .map(webhook)
                .transpose()?,
            admin_token,
            admin_read_token,
            tokens,
            instances: [fixed, routing.traefik.file_servers()].concat(),
            srv_services,
            startup,
            routing,
            warnings: Vec::new(),
            findings: Vec::new(),
            foreign_files: Vec::new(),
        })
    }

    fn routing(
        &self,
        flags: &Overrides,
        listeners: &[Listener],
        filters: &BTreeMap<String, FilterDefinition>,
    ) -> Result<RoutingSettings, FileError> {
        let chains = tables::chains(filters);
        let is_guard = |name: &String| match chains.get(name) {
            Some(members) => members.iter().any(|member| filters[member].is_guard()),
            None => filters[name].is_guard(),
        };
        let guards = filters.keys().map(|name| (name.clone(), is_guard(name)));
        let request_filters = filters.iter().filter(|(_, spec)| spec.needs_request());
        let access_filters = filters.iter().filter(|(_, it)| it.keeps_strangers_out());
        let mut known = Vocabulary {
            access_filters: access_filters.map(|(name, _)| name.clone()).collect(),
            acme: self.acme.clone(),
            tls_options: self.tls.options.clone(),
            filters: Some(guards.collect()),
            chains: chains.clone(),
            request_filters: request_filters.map(|(name, _)| name.clone()).collect(),
            colors: self.colors.clone(),
            listeners: Some(listeners.iter().map(|l| l.name.clone()).collect()),
            sockets: listeners.to_vec(),
            private: Default::default(),
        };
        for name in &self.private_listeners {
            let private = known.listener(name.get_ref());
            known
                .private
                .insert(private.map_err(|e| FileError::at(name, e))?);
        }
        let public = listeners
            .iter()
            .filter(|l| l.serves_http() && !known.private.contains(&l.name));
        let mut default_listeners: Vec<_> = public.map(|l| l.name.clone()).collect();
        self.traefik
            .narrow_default_listeners(&mut default_listeners);
        Ok(RoutingSettings {
            color_routes: flags.color_routes.unwrap_or(self.color_routes),
            dialects: Dialect::list(&merged_list(&flags.tags, &self.tags.0))?,
            fabio: self.fabio.clone(),
            traefik: self.traefik.clone(),
            tag_file_dirs: self.tag_file_dirs.as_deref().map(folders).transpose()?,
            canary_percent: self.canary_percent.unwrap_or_default(),
            has_canary_percent: self.canary_percent.is_some(),
            routes: tables::routes(&self.route, &known, &default_listeners)?,
            default_listeners,
            clashes: self
                .clash
                .iter()
                .map(ClashTable::validate)
                .collect::<Result<_, _>>()?,
            known,
        })
    }
}

fn folders(written: &[Spanned<PathBuf>]) -> Result<Vec<PathBuf>, FileError> {
    if let Some(relative) = written.iter().find(|path| path.get_ref().is_relative()) {
        return Err(FileError::at(relative, "write the folder's absolute path"));
    }
    Ok(written.iter().map(|path| path.get_ref().clone()).collect())
}

fn is_http_url(url: &Secret) -> bool {
    let parsed = url.reveal().parse::<http::Uri>();
    parsed.is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")))
}

fn webhook(url: Secret) -> Result<Secret, String> {
    if is_http_url(&url) {
        Ok(url)
    } else {
        Err("rollout_webhook must be an http:// or https:// URL".into())
    }
}

/// Returns the flag's list if it is not empty, or else the file's, without blanks or repeats.
fn merged_list(flag: &[String], file: &[String]) -> Vec<String> {
    let given = if flag.is_empty() { file } else { flag };
    let mut names = Vec::<String>::new();
    for name in given.iter().flat_map(|item| split_list(item)) {
        if !names.iter().any(|known| known == name) {
            names.push(name.to_owned());
        }
    }
    names
}
