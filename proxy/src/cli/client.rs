//! Talking to a running proxy's admin API.

use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::Args;
use reqwest::{Method, RequestBuilder, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tagway_config::Secret;

use super::show::print;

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
    json: bool,
}

impl ClientArgs {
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
        Ok(
            match std::env::var("TAGWAY_TOKEN")
                .ok()
                .and_then(|token| Secret::new(&token))
            {
                Some(token) => request.bearer_auth(token.reveal()),
                None => request,
            },
        )
    }

    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<String> {
        let response = request.send().await.map_err(|error| {
            let origin = error.url().map(|url| url.origin().ascii_serialization());
            let cause = anyhow!(error.without_url());
            anyhow!(
                "no answer from {} ({}); is tagway running? Name its admin listener with --admin or TAGWAY_ADMIN",
                origin.unwrap_or_default(),
                cause.root_cause()
            )
        })?;
        let (status, body) = (response.status(), response.text().await?);
        if status.is_success() {
            return Ok(body);
        }
        let problem: Value = serde_json::from_str(&body).unwrap_or_default();
        Err(match problem["detail"].as_str() {
            Some(detail) => anyhow!("{detail}"),
            None => anyhow!("the admin listener answered {status}"),
        })
    }

    /// Sends `request`, and prints the answer as JSON or through `render`.
    pub async fn print<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        render: fn(T) -> String,
    ) -> anyhow::Result<()> {
        let body = self.send(request).await?;
        let strange = "the answer is not tagway's; is --admin the admin listener?";
        if self.json {
            print(format!(
                "{:#}",
                serde_json::from_str::<Value>(&body).context(strange)?
            ))
        } else {
            print(render(serde_json::from_str(&body).context(strange)?))
        }
    }

    pub async fn show<T: DeserializeOwned>(
        &self,
        path: &[&str],
        render: fn(T) -> String,
    ) -> anyhow::Result<()> {
        self.print(
            self.request(Method::GET, &[&["v1"], path].concat())?,
            render,
        )
        .await
    }
}
