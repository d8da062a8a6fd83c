//! The address of the HTTP API of Consul, Nomad or Vault. All take their settings in the same form.
//!
//! Each source's client builds its URLs and its HTTP clients here, and sends every request through
//! [`ApiAddress::send`], so that the simulation can stand in for the network.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{ClientBuilder, RequestBuilder, Response, Url, redirect};

use super::environment::{Environment, SettingError, invalid_setting, reject_placeholder};
use super::error::root_cause;
use super::product::Product;
use super::simulation::{self, ServerModel};
use super::tls::TlsSettings;

/// The TLS switches, whose variables differ between Consul and Nomad.
#[derive(Clone, Copy)]
pub(crate) struct TlsOptions {
    /// Turns a plain address into an `https` one.
    pub force: bool,
    pub skip_verify: bool,
}

/// Where an API is, and how to connect to it: over TCP, TLS or a Unix socket.
#[derive(Clone)]
pub(crate) struct ApiAddress {
    product: Product,
    url: Url,
    /// `url`, with the host that the server's certificate must name.
    base: Url,
    unix_socket: Option<PathBuf>,
    tls: TlsSettings,
    /// The model that responds in place of the server, in the simulation.
    pub model: Option<Arc<dyn ServerModel>>,
}

impl ApiAddress {
    /// Checks `address`, and reads the product's TLS variables if it is an `https` one.
    pub fn new(
        product: Product,
        address: &str,
        options: TlsOptions,
        variables: &Environment,
    ) -> Result<Self, SettingError> {
        let prefix = product.variable_prefix();
        reject_placeholder(&format!("the address of {product}"), Some(address))?;
        for scope in ["NAMESPACE", "PARTITION", "REGION"] {
            let name = format!("{prefix}_{scope}");
            reject_placeholder(&name, variables.text(&name).as_deref())?;
        }
        let unix_socket = address.strip_prefix("unix://").map(PathBuf::from);
        let url = match unix_socket {
            Some(_) => parse_url(product, "localhost", false)?,
            None => parse_url(product, address, options.force)?,
        };
        let tls = match url.scheme() {
            "https" => TlsSettings::from_variables(prefix, options.skip_verify, variables)?,
            _ => TlsSettings::default(),
        };
        let mut base = url.clone();
        if let Some(name) = &tls.server_name {
            // An IP address in the URL would be dialled as it stands.
            let valid =
                base.set_host(Some(name)).is_ok() && (base.domain().is_some() || base == url);
            if !valid {
                return invalid_setting(format!("{prefix}_TLS_SERVER_NAME must be a host name"));
            }
        }
        Ok(Self {
            product,
            url,
            base,
            unix_socket,
            tls,
            model: None,
        })
    }

    /// Sends a request to the server, or to its model. The error is the cause, as text.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, String> {
        match &self.model {
            Some(model) => simulation::send(model.as_ref(), request).await,
            None => request.send().await.map_err(|error| root_cause(&error)),
        }
    }

    /// The address as messages show it.
    pub fn address(&self) -> String {
        match &self.unix_socket {
            Some(path) => format!("unix://{}", path.display()),
            None => self.url.as_str().trim_end_matches('/').to_owned(),
        }
    }

    /// The URL of `/v1/<segments>`, each of them escaped.
    pub fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("v1").extend(segments);
        }
        url
    }

    /// A client that keeps up to `idle` sockets between requests.
    pub fn client(&self, idle: usize) -> Result<reqwest::Client, SettingError> {
        self.builder()
            .pool_max_idle_per_host(idle)
            .build()
            .or_else(|error| {
                let (product, cause) = (self.product, root_cause(&error));
                invalid_setting(format!("cannot set up TLS for {product}: {cause}"))
            })
    }

    pub fn builder(&self) -> ClientBuilder {
        let tls = &self.tls;
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("tagway/", env!("CARGO_PKG_VERSION")))
            .no_proxy()
            .redirect(redirect::Policy::none())
            .connect_timeout(Duration::from_secs(3))
            .http2_keep_alive_interval(Duration::from_secs(5))
            .http2_keep_alive_timeout(Duration::from_secs(10))
            .tls_danger_accept_invalid_certs(tls.skip_verify);
        // Plain HTTP must work on a host that has no system roots.
        if !tls.roots.is_empty() || self.url.scheme() == "http" {
            builder = builder.tls_certs_only(tls.roots.clone());
        }
        if let Some(identity) = &tls.identity {
            builder = builder.identity(identity.clone());
        }
        if tls.server_name.is_some()
            && let Some(host) = self.url.host_str()
        {
            builder = builder.dns_resolver(FixedHostResolver(host.to_owned()));
        }
        if let Some(path) = &self.unix_socket {
            builder = builder.unix_socket(path.clone());
        }
        builder
    }
}

fn parse_url(product: Product, address: &str, tls: bool) -> Result<Url, SettingError> {
    if address.contains('@') {
        let prefix = product.variable_prefix();
        return invalid_setting(format!(
            "the {product} address holds a password: put it in {prefix}_HTTP_AUTH"
        ));
    }
    let (scheme, rest) = address.split_once("://").unwrap_or(("http", address));
    let scheme = match scheme.to_ascii_lowercase().as_str() {
        "http" if !tls => Some("http"),
        "http" | "https" => Some("https"),
        _ => None,
    };
    let url = scheme.and_then(|scheme| Url::parse(&format!("{scheme}://{rest}")).ok());
    match url {
        Some(url) if url.query().is_none() && url.fragment().is_none() => Ok(url),
        _ => invalid_setting(format!(
            "the {product} address must be HOST:PORT, http://HOST:PORT, https://HOST:PORT or unix://PATH"
        )),
    }
}

/// Dials the real host while the URL carries the name that its certificate must have.
struct FixedHostResolver(String);

impl Resolve for FixedHostResolver {
    fn resolve(&self, _: Name) -> Resolving {
        let host = format!("{}:0", self.0);
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host(host).await?) as Addrs) })
    }
}
