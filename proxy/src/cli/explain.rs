//! `tagway explain`: shows where a request would go, and why.
//!
//! The running proxy works out the explanation. This module sends the request's description, and
//! lays out the result.

use clap::Args;
use reqwest::Method;

use super::client::ClientArgs;
use super::terminal::{printable, table};
use crate::admin::ExplainView;

#[derive(Args)]
pub struct ExplainArgs {
    /// The request's URL; the scheme may be left out, and the host too
    url: String,
    /// The request's method
    #[arg(short = 'X', long, default_value = "GET")]
    method: String,
    /// A header of the request; may repeat
    #[arg(short = 'H', long = "header", value_name = "NAME:VALUE")]
    headers: Vec<String>,
    /// The listener that receives the request [default: the listener on the URL's port, else the first for its scheme]
    #[arg(long, value_name = "NAME")]
    listener: Option<String>,
    /// The client's address [default: 127.0.0.1]
    #[arg(long = "client", value_name = "IP")]
    address: Option<String>,
    #[command(flatten)]
    client: ClientArgs,
}

impl ExplainArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut query = vec![("url", &self.url), ("method", &self.method)];
        query.extend(self.headers.iter().map(|header| ("header", header)));
        query.extend(self.listener.iter().map(|name| ("listener", name)));
        query.extend(self.address.iter().map(|address| ("client", address)));
        let request = self.client.request(Method::GET, &["v1", "explain"])?;
        self.client.print(request.query(&query), render).await
    }
}

fn render(view: ExplainView) -> String {
    let fact = |name: &str, text: String| format!("{name:<13}{text}");
    let request = format!("{} on the listener {}", view.url, view.listener);
    let mut lines = vec![view.outcome];
    lines.extend(view.causes);
    lines.extend([String::new(), fact("request", request)]);
    if let Some(route) = view.route {
        lines.push(fact("route", route.route));
        lines.push(fact("declared by", route.origin));
    }
    lines.extend(view.sticky_pool.map(|pool| fact("sticks to", pool)));
    let lines = lines.iter().map(|line| printable(line));
    let mut parts = vec![lines.collect::<Vec<_>>().join("\n")];
    if !view.filters.is_empty() {
        let rows = view.filters.into_iter().map(|f| [f.name, f.kind, f.from]);
        parts.push(table(["FILTER", "TYPE", "SET ON"], rows));
    }
    if !view.instances.is_empty() {
        let rows = view.instances.into_iter().map(|instance| {
            let state = if instance.takes_requests { "in" } else { "out" };
            [
                instance.id,
                format!("{}/{}", instance.service, instance.pool),
                instance.address,
                state.into(),
                instance.reason,
            ]
        });
        parts.push(table(["INSTANCE", "POOL", "ADDRESS", "STATE", "WHY"], rows));
    }
    if !view.near_misses.is_empty() {
        let rows = view.near_misses.into_iter().map(|m| [m.route, m.reason]);
        parts.push(table(["NEAR MISS", "WHY NOT"], rows));
    }
    parts.join("\n\n")
}
