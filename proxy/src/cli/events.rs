//! `tagway events`: the proxy's event stream, a line at a time.

use std::io::{ErrorKind, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use clap::Args;
use futures::TryStreamExt;
use reqwest::{Method, header};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use super::client::{ClientArgs, NOT_TAGWAY};
use super::rollout;
use super::terminal::printable;
use crate::rollout::RolloutView;

#[derive(Args)]
pub struct EventsArgs {
    /// Also show each pool's requests, errors and latency, every second
    #[arg(long)]
    traffic: bool,
    #[command(flatten)]
    client: ClientArgs,
}

impl EventsArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let request = self.client.request(Method::GET, &["v1", "events"])?;
        let response = self.client.open(request.timeout(Duration::MAX)).await?;
        let kind = response.headers().get(header::CONTENT_TYPE);
        ensure!(
            kind.is_some_and(|kind| kind == "text/event-stream"),
            NOT_TAGWAY
        );
        let bytes = response.bytes_stream().map_err(std::io::Error::other);
        let (mut lines, mut name) = (StreamReader::new(bytes).lines(), String::new());
        while let Ok(Some(line)) = lines.next_line().await {
            match line.split_once(':') {
                Some(("event", text)) => name = text.trim().to_owned(),
                Some(("data", json)) if self.traffic || name != "traffic" => {
                    let data = serde_json::from_str(json).context(NOT_TAGWAY)?;
                    match std::io::stdout().write_all(self.render(&name, data).as_bytes()) {
                        Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
                        written => written?,
                    }
                }
                _ => {}
            }
        }
        bail!("the stream ended, as it does when the proxy stops; see `tagway status`")
    }

    fn render(&self, name: &str, mut data: Map<String, Value>) -> String {
        if self.client.json {
            data.insert("event".into(), name.into());
            return format!("{}\n", Value::from(data));
        }
        let data = Value::from(data);
        let stated = data["time"].as_str().map(humantime::parse_rfc3339);
        let time = stated.and_then(Result::ok).unwrap_or_else(SystemTime::now);
        let time = humantime::format_rfc3339_seconds(time);
        let line = |text: String| printable(&format!("{time}  {name:7}  {text}")) + "\n";
        describe(name, &data).into_iter().map(line).collect()
    }
}

fn describe(name: &str, data: &Value) -> Vec<String> {
    let fields = |keys: &[&str], between: &str| {
        let texts = keys.iter().map(|key| plain(&data[key]));
        let texts: Vec<_> = texts.filter(|text| !text.is_empty()).collect();
        texts.join(between)
    };
    vec![match name {
        "hello" => format!("tagway {}", plain(&data["version"])),
        "change" if data["services"].is_null() => "any service".into(),
        "change" => plain(&data["services"]),
        "write" => format!(
            "{} (from {})",
            fields(&["action", "service", "detail"], " "),
            plain(&data["client"])
        ),
        "policy" => fields(&["service", "policy"], ": "),
        "rollout" => match RolloutView::deserialize(data) {
            Ok(it) => format!("{}: {}", it.service, rollout::text::line(&it)),
            Err(_) => plain(data),
        },
        "problem" => fields(&["state", "kind", "service", "instance", "message"], ": "),
        "traffic" => {
            return data["pools"]
                .as_array()
                .into_iter()
                .flatten()
                .map(traffic)
                .collect();
        }
        _ => plain(data),
    }]
}

fn traffic(pool: &Value) -> String {
    let [service, name, requests, errors] =
        ["service", "pool", "requests", "errors"].map(|key| plain(&pool[key]));
    let [p50, p99] = ["p50_ms", "p99_ms"].map(|key| pool[key].as_f64().unwrap_or_default());
    format!(
        "{service}/{name}: {requests} requests, {errors} errors, p50 {p50:.1} ms, p99 {p99:.1} ms"
    )
}

/// JSON without its quotes and nulls.
fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            let field = |(key, value): (&String, &Value)| match value {
                Value::Null => None,
                Value::Object(_) => Some(format!("{key}=({})", plain(value))),
                _ => Some(format!("{key}={}", plain(value))),
            };
            fields
                .iter()
                .filter_map(field)
                .collect::<Vec<_>>()
                .join(" ")
        }
        _ => value.to_string(),
    }
}
