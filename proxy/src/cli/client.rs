//! The HTTP client with which commands call a running proxy's admin API.
//!
//! Every such command includes [`ClientArgs`] among its flags. A failed request becomes an error
//! with the API's own explanation and, where possible, a hint.

use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::Args;
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tagway_config::{Secret, check_expanded, closest};

use super::terminal::{print, printable};
use crate::admin::views::ServiceView;

pub const NOT_TAGWAY: &str = "the answer is not tagway's; is --admin the admin listener?";

/// The admin API responded with 404.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotFound(String);

#[derive(Args)]
pub struct ClientArgs {
    /// The proxy's admin listener, as HOST:PORT or a URL; its token is read from TAGWAY_TOKEN
    #[arg(
        long,
        env = "TAGWAY_ADMIN",
        value_name = "ADDR",
        default_value = "127.0.0.1:9900"
    )]
    admin: String,
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

impl ClientArgs {
    /// Builds a request for the path with these segments, with the token if one is set.
    pub fn request(&self, method: Method, path: &[&str]) -> anyhow::Result<RequestBuilder> {
        let base = match self.admin.trim() {
            url if url.contains("://") => url.to_owned(),
            port if port.starts_with(':') => format!("http://127.0.0.1{port}"),
            address => format!("http://{address}"),
        };
        let not_an_address = "--admin must be HOST:PORT or a URL";
        let mut url = Url::parse(&base).context(not_an_address)?;
        url.path_segments_mut()
            .map_err(|()| anyhow!(not_an_address))?
            .pop_if_empty()
            .extend(path);
        let mut client = reqwest::Client::builder()
            .no_proxy()
            .timeout(Duration::from_secs(30));
        if url.scheme() == "http" {
            // A small image has no system certificates, and plain HTTP needs none.
            client = client.tls_certs_only([]);
        }
        let request = client.build()?.request(method, url);
        Ok(match token() {
            Some(token) => {
                check_expanded("TAGWAY_TOKEN", token.reveal()).map_err(anyhow::Error::msg)?;
                request.bearer_auth(token.reveal())
            }
            None => request,
        })
    }

    /// Sends `request`, and returns the body of a successful response.
    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<String> {
        Ok(self.open(request).await?.text().await?)
    }

    /// Sends `request`, and parses the response as JSON.
    pub async fn ask<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<T> {
        serde_json::from_str(&self.send(request).await?).context(NOT_TAGWAY)
    }

    /// Like [`Self::ask`], but a 404 gives `None`.
    pub async fn find<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> anyhow::Result<Option<T>> {
        let response = Self::connect(request).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let body = self.accept(response).await?.text().await?;
        serde_json::from_str(&body).context(NOT_TAGWAY)
    }

    /// Returns a successful response with its body unread, or an error that says what to do next.
    pub async fn open(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        self.accept(Self::connect(request).await?).await
    }

    async fn connect(request: RequestBuilder) -> anyhow::Result<Response> {
        request.send().await.map_err(|error| {
            let origin = error.url().map(|url| url.origin().ascii_serialization());
            let cause = anyhow!(error.without_url());
            anyhow!(
                "no answer from {} ({}); is tagway running? Name its admin listener with --admin or TAGWAY_ADMIN",
                origin.unwrap_or_default(),
                cause.root_cause()
            )
        })
    }

    async fn accept(&self, response: Response) -> anyhow::Result<Response> {
        let status = response.status();
        let url = response.url().clone();
        if status.is_success() {
            return Ok(response);
        }
        let problem: Value = response.json().await.unwrap_or_default();
        let cause = match problem["detail"].as_str() {
            Some(detail) => printable(detail),
            None => format!("the admin listener answered {status}"),
        };
        let hint = match status {
            StatusCode::UNAUTHORIZED if token().is_some() => {
                Some("the token in TAGWAY_TOKEN is not one of this proxy's".into())
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Some("set TAGWAY_TOKEN to the proxy's admin_token (its TAGWAY_ADMIN_TOKEN)".into())
            }
            StatusCode::NOT_FOUND => self.suggest_service(&url).await,
            _ => None,
        };
        let message = match hint {
            Some(hint) => format!("{cause}\nhint: {hint}"),
            None => cause,
        };
        Err(match status {
            StatusCode::NOT_FOUND => NotFound(message).into(),
            _ => anyhow!(message),
        })
    }

    /// Suggests a known service, if the name in `url` looks like a misspelling of it.
    async fn suggest_service(&self, url: &Url) -> Option<String> {
        let typed = url
            .path()
            .split_once("/v1/services/")?
            .1
            .split('/')
            .next()?;
        let request = self.request(Method::GET, &["v1", "services"]).ok()?;
        let services: Vec<ServiceView> = request.send().await.ok()?.json().await.ok()?;
        let names: Vec<_> = services.iter().map(|s| s.name.as_str()).collect();
        let meant = closest(typed, &names).filter(|name| !name.eq_ignore_ascii_case(typed))?;
        Some(format!("did you mean `{}`?", printable(meant)))
    }

    /// Sends `request`, and prints the response as JSON or through `render`.
    pub async fn print<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        render: fn(T) -> String,
    ) -> anyhow::Result<()> {
        self.print_body(&self.send(request).await?, render)
    }

    pub fn print_body<T: DeserializeOwned>(
        &self,
        body: &str,
        render: fn(T) -> String,
    ) -> anyhow::Result<()> {
        if self.json {
            let json: Value = serde_json::from_str(body).context(NOT_TAGWAY)?;
            print(format!("{json:#}"))
        } else {
            print(render(serde_json::from_str(body).context(NOT_TAGWAY)?))
        }
    }

    /// Gets `path` under `/v1`, and prints the response.
    pub async fn show<T: DeserializeOwned>(
        &self,
        path: &[&str],
        render: fn(T) -> String,
    ) -> anyhow::Result<()> {
        let request = self.request(Method::GET, &[&["v1"], path].concat())?;
        self.print(request, render).await
    }

    pub async fn show_readiness(&self) -> anyhow::Result<()> {
        self.send(self.request(Method::GET, &["readyz"])?).await?;
        let text = if self.json {
            r#"{"ready": true}"#
        } else {
            "ready"
        };
        print(text.into())
    }
}

fn token() -> Option<Secret> {
    Secret::new(&std::env::var("TAGWAY_TOKEN").ok()?)
}
