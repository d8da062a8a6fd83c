//! A proxy between a client and an instance that are both driven by hand, in any HTTP version.

mod convert;
mod http1;
mod http2;
mod http3;
mod instance;
mod message;
mod peer;

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::time::timeout;

pub use http1::Socket;
pub use instance::{Call, Instance, Manner};
pub use message::Head;
pub use peer::Peer;

use crate::support::{Launch, Tagway, eventually};

/// A size that is more than the buffers between a client and an instance can hold.
pub const LARGE: usize = 16 << 20;
/// The host of a request that names none.
const HOST: &str = "a";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Version {
    Http1,
    Http2,
    /// Only clients speak HTTP/3.
    Http3,
}

#[derive(Debug, Clone, Copy)]
pub struct Pair {
    pub client: Version,
    pub instance: Version,
}

impl Pair {
    pub const HTTP1: Self = Self {
        client: Version::Http1,
        instance: Version::Http1,
    };
    pub const HTTP2: Self = Self {
        client: Version::Http2,
        instance: Version::Http2,
    };
    pub const HTTP3_TO_HTTP1: Self = Self {
        client: Version::Http3,
        instance: Version::Http1,
    };
}

/// As `in_time`, with a shorter deadline: many of these tests fail by waiting.
pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = timeout(Duration::from_secs(15), future).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// The config for one instance of the service `app`, on the route `/` with `options`.
pub fn service(id: &str, address: SocketAddr, version: Version, options: &str) -> String {
    let proto = match version {
        Version::Http1 => "http",
        Version::Http2 => "h2c",
        Version::Http3 => panic!("no instance speaks HTTP/3"),
    };
    format!(
        "[[service]]\nname = 'app'\nid = '{id}'\naddress = '{address}'
        tags = ['tagway.route=/ proto={proto} {options}']\n"
    )
}

/// A proxy with this config that serves clients of the given version.
pub fn proxy_for(client: Version, config: &str) -> Launch {
    let launch = Tagway::run().config(&format!("h2c = true\n{config}"));
    if client == Version::Http3 {
        return launch.http3_for(HOST);
    }
    launch
}

pub struct Rig {
    pub tagway: Tagway,
    pub instance: Instance,
    client: Version,
    access_log: NamedTempFile,
}

impl Rig {
    pub async fn start(pair: Pair) -> Self {
        Self::with(pair, "", "").await
    }

    /// `config` is for the config file, and `options` for the route.
    pub async fn with(pair: Pair, config: &str, options: &str) -> Self {
        let instance = Instance::start(pair.instance, Manner::Plain).await;
        Self::around(instance, pair.client, config, options).await
    }

    /// Starts a rig with a second instance, for tests of ejection, which spares a lone instance.
    /// The second instance is at the same address, and has a millionth of the weight.
    pub async fn with_peer(pair: Pair, config: &str, options: &str) -> Self {
        let instance = Instance::start(pair.instance, Manner::Plain).await;
        let peer = service("peer", instance.address, instance.version, options);
        let main = service("app", instance.address, instance.version, options);
        let config = format!("{config}\n{peer}{main}weight = 1000000");
        Self::launch(instance, pair.client, &config).await
    }

    pub async fn around(instance: Instance, client: Version, config: &str, options: &str) -> Self {
        let service = service("app", instance.address, instance.version, options);
        Self::launch(instance, client, &format!("{config}\n{service}")).await
    }

    async fn launch(instance: Instance, client: Version, config: &str) -> Self {
        let access_log = NamedTempFile::new().unwrap();
        let launch =
            proxy_for(client, config).args(&["--access-log", access_log.path().to_str().unwrap()]);
        Self {
            tagway: launch.start().await,
            instance,
            client,
            access_log,
        }
    }

    /// A new client connection.
    pub async fn client(&self) -> Peer {
        Peer::connect(&self.tagway, self.client).await
    }

    /// A new client connection, for bytes that a `Peer` would not send.
    pub async fn socket(&self) -> Socket {
        Socket::connect(self.tagway.address()).await
    }

    /// A new client's request with no body, and that request at the instance.
    pub async fn ask(&self, head: &str) -> (Peer, Call) {
        let mut client = self.client().await;
        client.send(head, b"");
        (client, self.instance.next().await)
    }

    /// Serves one more request, and asserts that no whole request reached the instance before it.
    pub async fn assert_no_whole_request(&self, client: &mut Peer) {
        client.send("GET /last", b"");
        let mut call = self.instance.next().await;
        while call.head.start != "GET /last" {
            assert!(!call.body().await.is_whole, "{:?} came whole", call.head);
            call = self.instance.next().await;
        }
        call.answer("200", "last").await;
        assert_eq!(client.success().await, "last");
    }

    /// Waits until the access log has `count` lines, and asserts that it has no more.
    pub async fn log_lines(&self, count: usize) -> Vec<Value> {
        let read = || fs::read_to_string(self.access_log.path()).unwrap();
        let what = format!("line {count} of the access log");
        let is_written = async || read().matches('\n').count() >= count;
        soon(&what, eventually(&what, is_written)).await;
        let log = read();
        assert_eq!(log.lines().count(), count, "{log}");
        log.lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Asserts that the access log and the metrics hold requests with these statuses, and no other.
    pub async fn assert_records(&self, statuses: &[u16]) -> Vec<Value> {
        let lines = self.log_lines(statuses.len()).await;
        let logged = Vec::from_iter(lines.iter().map(|line| line["status"].clone()));
        assert_eq!(logged, statuses, "the access log");
        let counted = async || self.requests(&[]).await >= statuses.len();
        soon("the count", eventually("the count", counted)).await;
        assert_eq!(self.requests(&[]).await, statuses.len());
        for status in BTreeSet::from_iter(statuses) {
            let expected = statuses.iter().filter(|other| *other == status).count();
            let label = format!("code=\"{status}\"");
            assert_eq!(self.requests(&[&label]).await, expected, "{label}");
        }
        lines
    }

    pub async fn requests(&self, labels: &[&str]) -> usize {
        self.tagway.metric_sum("requests_total", labels).await as usize
    }

    pub async fn ejections(&self) -> usize {
        self.tagway.metric_sum("ejections_total", &[]).await as usize
    }

    pub async fn wait_for_ejection(&self) {
        let is_ejected = async || self.ejections().await > 0;
        soon("an ejection", eventually("an ejection", is_ejected)).await;
    }
}
