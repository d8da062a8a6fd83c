//! `tagway history`: prints a running proxy's past events, and a summary of its traffic.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use clap::Args;
use reqwest::Method;

use super::client::ClientArgs;
use super::terminal::{printable, table, whole_seconds};
use crate::admin::HistoryView;
use crate::history::{Event, TrafficView};

const MAX_SUMMARY_ROWS: usize = 10;

#[derive(Args)]
pub struct HistoryArgs {
    /// Show only this service, which may have left
    service: Option<String>,
    /// How far to go back: a duration such as 15m, or an RFC 3339 time
    #[arg(long, value_name = "D")]
    since: Option<String>,
    /// Show only the newest N events
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    client: ClientArgs,
}

impl HistoryArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let parameters = [
            ("service", self.service),
            ("since", self.since),
            ("limit", self.limit.map(|limit| limit.to_string())),
            // The summary adds up all periods, so it needs no fine steps.
            ("step", (!self.client.json).then(|| "1h".into())),
        ];
        let given = parameters.map(|(name, value)| Some((name, value?)));
        let given: Vec<_> = given.into_iter().flatten().collect();
        let request = self.client.request(Method::GET, &["v1", "history"])?;
        self.client.print(request.query(&given), render).await
    }
}

fn render(history: HistoryView) -> String {
    let mut parts = vec![events(history.events), traffic(history.traffic)];
    let warning = |text: &String| format!("warning: {}", printable(text));
    parts.extend(history.warnings.iter().map(warning));
    parts.join("\n\n")
}

fn events(events: Vec<Event>) -> String {
    if events.is_empty() {
        return "No events.".into();
    }
    // The message comes last, since a long one would push a later column off the screen.
    let row = |it: Event| {
        let by = it.by.unwrap_or_default();
        [whole_seconds(&it.time), it.service, by, it.message]
    };
    let rows = events.into_iter().map(row);
    table(["TIME", "SERVICE", "BY", "WHAT"], rows)
}

#[derive(Default)]
struct PoolTotal {
    requests: u64,
    errors: u64,
    worst_p99_ms: f64,
}

/// Sums up each pool's traffic, and lists the pools with the most errors first.
fn traffic(periods: Vec<TrafficView>) -> String {
    let Some(last) = periods.last() else {
        return "No requests.".into();
    };
    let mut text = format!("Traffic up to {}:\n", whole_seconds(&last.time));
    let mut totals: BTreeMap<_, PoolTotal> = BTreeMap::new();
    for pool in periods.into_iter().flat_map(|period| period.pools) {
        let total = totals.entry((pool.service, pool.pool)).or_default();
        total.requests += pool.requests;
        total.errors += pool.errors;
        total.worst_p99_ms = total.worst_p99_ms.max(pool.p99_ms);
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|(_, total)| Reverse((total.errors, total.requests)));
    let left_out = totals.len().saturating_sub(MAX_SUMMARY_ROWS);
    totals.truncate(MAX_SUMMARY_ROWS);
    let rows = totals.into_iter().map(|((service, pool), total)| {
        let percent = 100.0 * total.errors as f64 / total.requests.max(1) as f64;
        [
            service,
            if pool.is_empty() { "-".into() } else { pool },
            total.requests.to_string(),
            format!("{} ({percent:.1}%)", total.errors),
            format!("{:.1} ms", total.worst_p99_ms),
        ]
    });
    text += &table(["SERVICE", "POOL", "REQUESTS", "ERRORS", "WORST P99"], rows);
    if left_out > 0 {
        text += &format!("\nand {left_out} more; name a service to see its pools");
    }
    text
}
