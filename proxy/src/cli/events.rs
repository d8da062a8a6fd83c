//! `tagway events`: follows the proxy's stream of server-sent events.
//!
//! Each event is printed as a line of text, or as a JSON object with `--json`. An event of an
//! unknown type is printed with all its fields, so an older client still works with a newer proxy.

use std::io::{ErrorKind, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use clap::Args;
use futures::TryStreamExt;
use reqwest::{Method, header};
use serde::Deserialize;
use serde_json::{Map, Value};
use tagway_config::Problem;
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
        let media_type = response.headers().get(header::CONTENT_TYPE);
        ensure!(
            media_type.is_some_and(|media_type| media_type == "text/event-stream"),
            NOT_TAGWAY
        );
        let bytes = response.bytes_stream().map_err(std::io::Error::other);
        let mut lines = StreamReader::new(bytes).lines();
        let mut name = String::new();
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
        let event_time = data["time"].as_str().map(humantime::parse_rfc3339);
        let time = event_time
            .and_then(Result::ok)
            .unwrap_or_else(SystemTime::now);
        let time = humantime::format_rfc3339_seconds(time);
        let line = |text: String| printable(&format!("{time}  {name:7}  {text}")) + "\n";
        describe(name, &data).into_iter().map(line).collect()
    }
}

/// Returns an event's text: a line for each pool of a `traffic` event, and else a single line.
fn describe(name: &str, data: &Value) -> Vec<String> {
    if name == "traffic" {
        let pools = data["pools"].as_array().into_iter().flatten();
        return pools.map(describe_traffic).collect();
    }
    let fields = |keys: &[&str], between: &str| {
        let texts = keys.iter().map(|key| plain_text(&data[key]));
        let texts: Vec<_> = texts.filter(|text| !text.is_empty()).collect();
        texts.join(between)
    };
    vec![match name {
        "hello" => format!("tagway {}", plain_text(&data["version"])),
        "change" if data["services"].is_null() => "any service".into(),
        "change" => plain_text(&data["services"]),
        "write" => format!(
            "{} (from {})",
            fields(&["action", "service", "detail"], " "),
            plain_text(&data["client"])
        ),
        "policy" => fields(&["service", "policy"], ": "),
        "rollout" => match RolloutView::deserialize(data) {
            Ok(view) => format!("{}: {}", view.service, rollout::text::line(&view)),
            Err(_) => plain_text(data),
        },
        "problem" => match Problem::deserialize(data) {
            Ok(problem) => format!("{}: {problem}", fields(&["state", "kind"], ": ")),
            Err(_) => plain_text(data),
        },
        _ => plain_text(data),
    }]
}

fn describe_traffic(pool: &Value) -> String {
    let [service, name, requests, errors] =
        ["service", "pool", "requests", "errors"].map(|key| plain_text(&pool[key]));
    let [p50, p99] = ["p50_ms", "p99_ms"].map(|key| pool[key].as_f64().unwrap_or_default());
    format!(
        "{service}/{name}: {requests} requests, {errors} errors, p50 {p50:.1} ms, p99 {p99:.1} ms"
    )
}

/// Formats JSON without its quotes and nulls.
fn plain_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain_text).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            let field = |(key, value): (&String, &Value)| match value {
                Value::Null => None,
                Value::Object(_) => Some(format!("{key}=({})", plain_text(value))),
                _ => Some(format!("{key}={}", plain_text(value))),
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
