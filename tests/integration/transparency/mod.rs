//! An exchange that works through both nginx and Traefik works through tagway.
//!
//! Each row of the `table` is played through all three, to an instance that follows the row's
//! script. What the instance and the client saw is split into `aspects`, which `verdict` judges.
//!
//! `TRANSPARENCY_ROWS=text` plays only the rows with that text in their names. With `--nocapture`,
//! it also prints all that was seen through each proxy.

mod aspects;
mod convert;
mod http1;
mod http2;
mod http3;
mod instance;
mod message;
mod proxies;
mod row;
mod table;
mod verdict;

use std::env;
use std::net::SocketAddr;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::sync::Notify;
use tokio::time::timeout;

use aspects::{Aspects, Seen};
use instance::Instance;
use proxies::{Proxies, Proxy};
use row::Row;

/// Ends only an exchange that has hung, which is always a fault.
const PATIENCE: Duration = Duration::from_secs(15);

/// The protocol that the client speaks. Instances always speak HTTP/1.
#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Http1,
    Http2,
    Http3,
}

impl Protocol {
    /// QUIC costs far more CPU than TCP in a debug build.
    fn rows_at_once(self) -> usize {
        if self == Self::Http3 { 6 } else { 24 }
    }

    /// The protocol that the client speaks to `proxy`. Many builds of nginx have no HTTP/3, so
    /// nginx's answers over HTTP/2 stand in for it.
    fn towards(self, proxy: Proxy) -> Self {
        if self == Self::Http3 && proxy == Proxy::Nginx {
            return Self::Http2;
        }
        self
    }
}

/// The state that the client and the instance share while one row goes through one proxy.
struct Run<'a> {
    row: &'a Row,
    address: SocketAddr,
    /// Headers for each request, which route it to the row's instance and name the proxy.
    labels: [(&'static str, String); 2],
    /// Tells the instance that the client has the head of a final reply.
    head_arrived: Notify,
}

#[tokio::test]
async fn http1_clients_get_what_nginx_and_traefik_give() {
    check(Protocol::Http1, table::rows()).await;
}

#[tokio::test]
async fn http2_clients_get_what_nginx_and_traefik_give() {
    check(Protocol::Http2, rows_beyond_http1()).await;
}

/// QUIC runs on threads of its own, where its large uploads cannot starve the other rows.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn http3_clients_get_what_nginx_and_traefik_give() {
    check(Protocol::Http3, rows_beyond_http1()).await;
}

/// The rows that HTTP/2 and HTTP/3 can express.
fn rows_beyond_http1() -> Vec<Row> {
    let mut rows = table::rows();
    rows.retain(convert::can_express);
    assert!(rows.len() > 100, "only {} rows are left", rows.len());
    rows
}

async fn check(protocol: Protocol, mut rows: Vec<Row>) {
    let chosen = env::var("TRANSPARENCY_ROWS").ok();
    if let Some(text) = &chosen {
        rows.retain(|row| row.name.contains(text));
        assert!(!rows.is_empty(), "no row for this protocol has {text:?}");
    }
    // With an instance for each row, no row can spoil another's connections or get it ejected.
    let instances = Vec::from_iter(rows.iter().map(|_| Instance::bind()));
    let addresses = Vec::from_iter(instances.iter().map(Instance::address));
    let proxies = Proxies::start(protocol, &addresses).await;

    let judge = async |(number, (row, instance)): (usize, (&Row, Instance))| {
        let through = async |proxy: Proxy| {
            let protocol = protocol.towards(proxy);
            if row.not_asked.contains(&(proxy, protocol)) {
                return Aspects::new();
            }
            let run = Run {
                row,
                address: proxies.address(proxy),
                labels: proxy.labels(number),
                head_arrived: Notify::new(),
            };
            let aspects = play(protocol, &run, &instance).await.aspects();
            if chosen.is_some() {
                println!("{}, through {proxy:?}: {aspects:?}", row.name);
            }
            aspects
        };
        let nginx = through(Proxy::Nginx).await;
        let traefik = through(Proxy::Traefik).await;
        let tagway = through(Proxy::Tagway).await;
        verdict::report(row, protocol, [&nginx, &traefik], &tagway)
    };
    let judged = stream::iter(rows.iter().zip(instances).enumerate()).map(judge);
    let reports: Vec<_> = judged
        .buffer_unordered(protocol.rows_at_once())
        .collect()
        .await;
    // The proxies are stopped first, since a panic would make them print their logs over the
    // reports.
    drop(proxies);

    let mut reports = Vec::from_iter(reports.into_iter().flatten());
    reports.sort();
    let (failed, total, reports) = (reports.len(), rows.len(), reports.join("\n"));
    assert!(failed == 0, "{failed} of {total} rows fail:\n\n{reports}");
}

async fn play(protocol: Protocol, run: &Run<'_>, instance: &Instance) -> Seen {
    let (mut seen, mut requests) = (Seen::default(), Vec::new());
    let client = async {
        match protocol {
            Protocol::Http1 => http1::play(run, &mut seen).await,
            Protocol::Http2 => http2::play(run, &mut seen).await,
            Protocol::Http3 => http3::play(run, &mut seen).await,
        }
    };
    let hung = tokio::select! {
        ended = timeout(PATIENCE, client) => ended.is_err(),
        () = instance.serve(run, &mut requests) => unreachable!("an instance serves for ever"),
    };
    Seen {
        requests,
        hung,
        ..seen
    }
}
