//! Sends a sample to the two proxies, and to nothing else.
//!
//! Certificates are not verified: a proxy often has a self-signed one for an unknown host, and no
//! request carries a secret.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use http::header::{HOST, HeaderMap};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, StatusCode, Url, redirect, retry};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::samples::Sample;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
/// A body is not compared. A short one is read anyway, so that no proxy logs an aborted request.
const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_BODY_WAIT: Duration = Duration::from_millis(100);

/// The old proxy's and tagway's listeners for one scheme.
pub struct Pair {
    pub old: Proxy,
    pub new: Proxy,
}

/// One listener of one proxy.
pub struct Proxy {
    pub url: Url,
    address: SocketAddr,
    client: Client,
}

/// What a proxy did with a sample.
pub enum Answer {
    Response(StatusCode, HeaderMap),
    HandshakeFailed,
    Closed,
    TimedOut,
}

/// Reads `http://HOST[:PORT]` or `https://HOST[:PORT]`. The scheme defaults to `http`.
pub fn parse_url(text: &str) -> Result<Url, String> {
    let text = text.trim();
    let scheme = if text.contains("://") { "" } else { "http://" };
    let url = Url::parse(&format!("{scheme}{text}")).map_err(|cause| cause.to_string())?;
    let is_bare = url.path() == "/" && url.query().is_none();
    if matches!(url.scheme(), "http" | "https") && is_bare {
        return Ok(url);
    }
    Err("write a proxy's listener as http://HOST:PORT or https://HOST:PORT, with no path".into())
}

impl Pair {
    pub async fn connect(old: &Url, new: &Url) -> anyhow::Result<Self> {
        let has_login = |url: &Url| !url.username().is_empty() || url.password().is_some();
        ensure!(
            !has_login(old) && !has_login(new),
            "--compare sends no credentials: leave the user and password out of its URLs"
        );
        ensure!(
            old.scheme() == new.scheme(),
            "{old} and {new} must have the same scheme: repeat --compare for HTTP and HTTPS"
        );
        Ok(Self {
            old: Proxy::connect(old).await?,
            new: Proxy::connect(new).await?,
        })
    }

    pub fn is_tls(&self) -> bool {
        self.new.url.scheme() == "https"
    }

    /// Returns the old proxy's answer and the new one's. Fails if either has stopped listening.
    pub async fn ask(&self, sample: &Sample) -> anyhow::Result<(Answer, Answer)> {
        tokio::try_join!(self.old.ask(sample), self.new.ask(sample))
    }
}

impl Proxy {
    async fn connect(url: &Url) -> anyhow::Result<Self> {
        let address = reach(url).await?;
        let client = Client::builder()
            .user_agent("tagway-compare")
            .dns_resolver(Arc::new(Always(address)))
            .no_proxy()
            .no_gzip()
            .http1_only()
            .redirect(redirect::Policy::none())
            .retry(retry::never())
            // A pool would keep a socket open for each of the routes' hosts.
            .pool_max_idle_per_host(0)
            .tls_danger_accept_invalid_certs(true)
            .timeout(RESPONSE_TIMEOUT)
            .build()?;
        Ok(Self {
            url: url.clone(),
            address,
            client,
        })
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    async fn ask(&self, sample: &Sample) -> anyhow::Result<Answer> {
        // The URL's host is the TLS server name. An IP address would bypass the resolver, and lead
        // to another machine, so it goes only into the `Host` header.
        let mut url = sample.url_at(&self.url);
        if url.set_host(Some(&sample.host_name())).is_err() || url.domain().is_none() {
            url = sample.url_at(&self.url);
        }
        let mut request = self.client.request(sample.method(), url);
        request = request.header(HOST, &sample.host);
        for (name, value) in &sample.headers {
            request = request.header(name, value);
        }
        let mut response = match request.send().await {
            Ok(response) => response,
            Err(error) => {
                reach(&self.url).await?;
                return Ok(self.failure(&error));
            }
        };
        let answer = Answer::Response(response.status(), response.headers().clone());
        let read_body = async {
            let mut length = 0;
            while length < MAX_BODY_BYTES
                && let Ok(Some(chunk)) = response.chunk().await
            {
                length += chunk.len();
            }
        };
        timeout(MAX_BODY_WAIT, read_body).await.ok();
        Ok(answer)
    }

    fn failure(&self, error: &reqwest::Error) -> Answer {
        if error.is_timeout() {
            Answer::TimedOut
        } else if error.is_connect() && self.url.scheme() == "https" {
            Answer::HandshakeFailed
        } else {
            Answer::Closed
        }
    }

    /// The URL that a client would type for `sample`.
    pub fn public_url(&self, sample: &Sample) -> String {
        let url = sample.url_at(&self.url);
        let query = url.query().map(|it| format!("?{it}")).unwrap_or_default();
        format!("{}://{}{}{query}", url.scheme(), sample.host, url.path())
    }

    /// A shell command that sends `sample` to this proxy.
    pub fn curl(&self, sample: &Sample) -> String {
        let quoted = |text: String| format!("'{}'", text.replace('\'', r"'\''"));
        let show = if sample.is_head { 'I' } else { 'i' };
        let target = quoted(format!("::{}", self.address));
        let mut words = vec![format!("curl -gks{show} --http1.1 --connect-to {target}")];
        for (name, value) in &sample.headers {
            words.push(format!("-H {}", quoted(format!("{name}: {value}"))));
        }
        words.push(quoted(self.public_url(sample)));
        words.join(" ")
    }
}

/// Opens one connection to `url`, and returns the address that accepted it.
async fn reach(url: &Url) -> anyhow::Result<SocketAddr> {
    let host = url.host_str().unwrap_or_default();
    let port = url.port_or_known_default().unwrap_or_default();
    let connect = timeout(
        CONNECT_TIMEOUT,
        TcpStream::connect(format!("{host}:{port}")),
    );
    let address = async { anyhow::Ok(connect.await??.peer_addr()?) };
    address.await.with_context(|| format!("cannot reach {url}"))
}

/// Resolves every name to one proxy.
struct Always(SocketAddr);

impl Resolve for Always {
    fn resolve(&self, _: Name) -> Resolving {
        let addresses: Addrs = Box::new(std::iter::once(self.0));
        Box::pin(async move { Ok(addresses) })
    }
}
