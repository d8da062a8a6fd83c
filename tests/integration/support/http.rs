//! Sending requests, and reading replies whole.

use std::net::SocketAddr;
use std::time::Duration;

use reqwest::header::HeaderMap;
use reqwest::{Client, ClientBuilder, RequestBuilder, redirect};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::backend::NAME_HEADER;
use super::in_time;

/// A client that shows what the server did: no proxy, redirects, retries or decompression.
pub fn client() -> Client {
    client_builder().build().unwrap()
}

pub fn client_builder() -> ClientBuilder {
    #[allow(deprecated, reason = "ring is the provider that Pingora uses")]
    rustls::crypto::ring::default_provider()
        .install_default()
        .ok();
    Client::builder()
        .no_proxy()
        .no_gzip()
        .redirect(redirect::Policy::none())
        .retry(reqwest::retry::never())
        .tls_certs_only([])
        .timeout(Duration::from_secs(30))
}

/// Adds `reply` to reqwest's request builder.
pub trait Request {
    /// Sends the request. Panics if no reply comes, but not on an error status.
    async fn reply(self) -> Reply;
}

impl Request for RequestBuilder {
    async fn reply(self) -> Reply {
        Reply::to(self).await.unwrap()
    }
}

/// An HTTP response whose body has been read to the end.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send().await?;
        Ok(Self {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: response.text().await?,
        })
    }

    /// Sends `request` byte for byte, where a client library would tidy it up. It must ask for
    /// `Connection: close`, and the reply's body is not decoded.
    pub async fn to_raw(address: SocketAddr, request: &str) -> Self {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut text = String::new();
        in_time("a reply", stream.read_to_string(&mut text))
            .await
            .unwrap();
        let (head, body) = text.split_once("\r\n\r\n").expect("a whole reply");
        let headers = head
            .lines()
            .skip(1)
            .filter_map(|line| line.split_once(':'))
            .map(|(name, value)| (name.parse().unwrap(), value.trim().parse().unwrap()));
        Self {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            headers: headers.collect(),
            body: body.to_owned(),
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// The name of the `Backend` that answered, or else the status, as in `"503"`.
    pub fn answerer(&self) -> String {
        self.header(NAME_HEADER)
            .map_or_else(|| self.status.to_string(), str::to_owned)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    #[track_caller]
    pub fn success(self) -> Self {
        assert!((200..300).contains(&self.status), "{self:?}");
        self
    }
}
