//! Builds the request that an operator asks about from the query of `/v1/explain`.
//!
//! The host and path are normalized as the engine would do it, so that the route table gives the
//! same result as for real traffic.

use std::net::{IpAddr, Ipv4Addr};

use http::header::HOST;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use tagway_config::{Listener, PoolRef, normalize_path};
use tagway_engine::routing::{Request, normalize_host};
use tagway_wire::{Headers, h2::from_header_map, name};
use utoipa::IntoParams;

use crate::control::Snapshot;

#[derive(Default, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Parameters {
    /// The scheme may be left out, and the host too.
    url: String,
    /// GET by default.
    method: Option<String>,
    /// NAME:VALUE
    #[param(required = false)]
    header: Vec<String>,
    /// By default the one on the URL's port, else the first public one for its scheme.
    listener: Option<String>,
    /// The client's IP address; 127.0.0.1 by default.
    client: Option<String>,
}

impl FromIterator<(String, String)> for Parameters {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(pairs: I) -> Self {
        let mut parameters = Self::default();
        for (name, value) in pairs {
            let value = value.trim().to_owned();
            match name.as_str() {
                _ if value.is_empty() => {}
                "url" => parameters.url = value,
                "method" => parameters.method = Some(value.to_ascii_uppercase()),
                "header" => parameters.header.push(value),
                "listener" => parameters.listener = Some(value.to_ascii_lowercase()),
                "client" => parameters.client = Some(value),
                _ => {}
            }
        }
        parameters
    }
}

/// The request to explain. It owns the data that the route table's `Request` borrows.
pub struct ExplainRequest {
    /// The pool that a trusted `Tagway-Pool` header asks for.
    pub wanted_pool: Option<PoolRef>,
    /// The plain HTTP listener that redirects the request to `listener`.
    pub redirected_from: Option<String>,
    /// The listener redirects the request to HTTPS at a port that this replica does not serve.
    pub is_redirected_elsewhere: bool,
    /// The request has `Tagway-Pool`, from a client that may not send it.
    pub is_pool_ignored: bool,
    listener: Listener,
    tcp: bool,
    tls: bool,
    host: String,
    path: String,
    query: String,
    method: Method,
    headers: Headers,
    client: IpAddr,
}

impl ExplainRequest {
    pub fn new(
        asked: Parameters,
        listeners: &[Listener],
        snapshot: &Snapshot,
    ) -> Result<Self, String> {
        let config = &snapshot.config;
        let url = parse_url(&asked.url)?;
        let public = &config.routing.default_listeners;
        let mut listener = choose_listener(asked.listener.as_deref(), &url, listeners, public)?;
        let is_public = |listener: &Listener| public.contains(&listener.name);
        let is_redirected =
            config.tls.redirect && !listener.tls && listener.serves_http() && is_public(&listener);
        let mut redirected_from = None;
        if is_redirected && let Some(secure) = listeners.iter().find(|it| it.tls && is_public(it)) {
            redirected_from = Some(std::mem::replace(&mut listener, secure.clone()).name);
        }
        let mut headers = asked
            .header
            .iter()
            .map(|line| header(line))
            .collect::<Result<HeaderMap, _>>()?;
        let authority = url.authority().map_or("", |it| it.as_str());
        let authority = authority.rsplit('@').next().unwrap_or_default();
        // The redirect drops the plain port, which routes that name a port would otherwise see.
        let authority = match redirected_from {
            Some(_) => url.host().unwrap_or_default(),
            None => authority,
        };
        let host = headers
            .entry(HOST)
            .or_insert(authority.parse().map_err(|_| "the URL's host is not one")?);
        let host = normalize_host(host.to_str().unwrap_or_default()).into_owned();
        let headers = from_header_map(&headers).map_err(|cause| cause.to_string())?;
        let client = match &asked.client {
            Some(text) => text
                .parse()
                .map_err(|_| format!("{text:?} is not an IP address"))?,
            None => IpAddr::from(Ipv4Addr::LOCALHOST),
        };
        let method = asked.method.as_deref().unwrap_or("GET");
        let pool_header = headers.get(name::TAGWAY_POOL);
        let is_trusted = config.traffic.pool_header_from.contains(client);
        let colors = &config.routing.known.colors;
        let wanted_pool = match pool_header {
            Some(name) if is_trusted => Some(colors.pool_or_role(&String::from_utf8_lossy(name))?),
            _ => None,
        };
        let path = normalize_path(url.path(), config.traffic.merge_slashes);
        let mut explained = Self {
            wanted_pool,
            is_pool_ignored: pool_header.is_some() && !is_trusted,
            is_redirected_elsewhere: is_redirected
                && redirected_from.is_none()
                && config.tls.redirect_port.is_some(),
            redirected_from,
            tcp: true,
            tls: listener.tls || listener.tcp,
            path: path
                .map_err(|cause| format!("{cause}, so the answer would be 400"))?
                .into_owned(),
            query: url.query().unwrap_or_default().to_owned(),
            method: method
                .parse()
                .map_err(|_| format!("{method:?} is not a method"))?,
            listener,
            host,
            headers,
            client,
        };
        explained.choose_protocol(snapshot);
        Ok(explained)
    }

    /// Decides whether the request is a TCP connection. On a TCP listener, it is taken to begin
    /// with TLS if a route would then match.
    fn choose_protocol(&mut self, snapshot: &Snapshot) {
        let table = &snapshot.table;
        let has_route = table.find(&self.request()).is_some();
        if self.listener.udp {
            self.host.clear();
        } else if self.listener.tcp {
            self.tls = has_route;
        } else if self.listener.tls {
            self.tcp = table.prefers_tcp(&self.request()) == Some(true);
        } else {
            self.tcp = has_route;
        }
    }

    pub fn is_udp(&self) -> bool {
        self.listener.udp
    }

    pub fn request(&self) -> Request<'_> {
        Request {
            listener: &self.listener.name,
            tcp: self.tcp,
            host: &self.host,
            path: &self.path,
            query: self.query.as_bytes(),
            https: self.tls,
            method: &self.method,
            headers: &self.headers,
            client: self.client,
        }
    }

    /// The URL as it is matched. The query is left out, since it may hold a secret.
    pub fn url(&self) -> String {
        if self.is_udp() {
            return format!("udp://:{}", self.listener.address.port());
        }
        if self.tcp {
            return format!("tcp://{}", self.host);
        }
        let scheme = if self.listener.tls { "https" } else { "http" };
        format!("{scheme}://{}{}", self.host, self.path)
    }
}

/// Parses a URL whose scheme, or scheme and host, may be left out.
fn parse_url(text: &str) -> Result<Uri, String> {
    let has_scheme = text
        .split_once("://")
        .is_some_and(|(scheme, _)| !scheme.contains(['/', '?']));
    let url = match text {
        "" => return Err("give a URL, as in url=shop.example.com/api".into()),
        _ if has_scheme => text.replacen("://:", "://localhost:", 1),
        _ if text.starts_with(['/', ':']) => format!("any://localhost{text}"),
        _ => format!("any://{text}"),
    };
    url.parse()
        .map_err(|cause| format!("that is not a URL such as shop.example.com/api: {cause}"))
}

/// The listener called `name`, or with no name the one that would get `url`.
fn choose_listener(
    name: Option<&str>,
    url: &Uri,
    listeners: &[Listener],
    public: &[String],
) -> Result<Listener, String> {
    let listener = match name {
        Some(name) => listeners.iter().find(|it| it.name == name),
        None => listener_for(url, listeners, public),
    };
    listener.cloned().ok_or_else(|| {
        let names: Vec<_> = listeners.iter().map(|it| it.name.as_str()).collect();
        format!(
            "no listener has that name or takes that scheme; there are: {}",
            names.join(", ")
        )
    })
}

/// The listener on the URL's port, or else the first that takes its scheme, public ones first.
fn listener_for<'l>(
    url: &Uri,
    listeners: &'l [Listener],
    public: &[String],
) -> Option<&'l Listener> {
    let scheme = url.scheme_str().unwrap_or_default().to_ascii_lowercase();
    let fits = |listener: &Listener| match scheme.as_str() {
        "https" | "wss" | "grpcs" => listener.tls,
        "tcp" => listener.tcp,
        "udp" => listener.udp,
        _ => !listener.tls && listener.serves_http(),
    };
    // A TCP and a UDP listener may have the same port. With no scheme, the TCP one comes first.
    let on_port = listeners
        .iter()
        .filter(|l| Some(l.address.port()) == url.port_u16())
        .find(|l| scheme == "any" || l.udp == (scheme == "udp"));
    let fitting = listeners.iter().filter(|listener| fits(listener));
    on_port.or_else(|| fitting.min_by_key(|l| !public.contains(&l.name)))
}

fn header(line: &str) -> Result<(HeaderName, HeaderValue), String> {
    line.split_once(':')
        .and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)))
        .ok_or("write a header as NAME:VALUE".into())
}
