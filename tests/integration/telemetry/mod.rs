//! Tests metrics and logs.

mod logs;
mod metrics;
// The Prometheus queries need the process metrics.
#[cfg(target_os = "linux")]
mod prometheus;
mod traces;

use crate::support::{Tagway, Wire};

const ON_TCP: &[&str] = &["--listen-tcp", "127.0.0.1:0"];
const TCP_ROUTE: &str = "tagway.route=listener=tcp proto=tcp";
const SENT_BY_TCP: &str = "GET / HTTP/1.1\r\nhost: db\r\nconnection: close\r\n\r\n";

/// Makes one whole connection through the TCP listener to a `Backend`.
async fn talk_by_tcp(tagway: &Tagway) {
    let mut wire = Wire::open(tagway.listener("tcp")).await;
    wire.send(SENT_BY_TCP).await;
    wire.reply().await.success();
    wire.closed().await;
}
