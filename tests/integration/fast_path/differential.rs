//! The two paths give the same bytes to the instance and to the client, whatever is exchanged.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use h2::client::SendRequest;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::cases::{Case, Script};
use super::message::{Message, Reader, masked};
use super::{general_attempts, start};
use crate::support::{Tagway, in_time};

const SEED: u64 = 1;
const CONNECTIONS: usize = 300;
const REQUESTS_ON_EACH: usize = 4;

fn config(instance: SocketAddr) -> String {
    format!(
        r#"
        h2c = true
        trusted_proxies = ["127.0.0.2"]
        [filter.zip]
        type = "compress"
        [filter.cors]
        type = "cors"
        origins = ["https://a.example"]
        [filter.edit]
        type = "headers"
        request = {{ X-Real-Ip = "hidden", X-New = "1", Cookie = "" }}
        response = {{ X-Edited = "1" }}
        [[service]]
        name = "app"
        address = "{instance}"
        tags = [
            "tagway.route=plain",
            "tagway.route=moved/api strip=/api prepend=/v2 host=inner",
            "tagway.route=filtered use=cors,edit",
            "tagway.route=zipped use=zip",
        ]
        "#
    )
}

/// A proxy on one path, and an instance that says what it is told and notes what it hears.
struct Side {
    tagway: Tagway,
    notes: Arc<Mutex<Notes>>,
    _instance: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Notes {
    script: Script,
    heard: Vec<Message>,
    total: usize,
}

#[derive(Debug, PartialEq)]
struct Seen {
    by_instance: Vec<Message>,
    by_client: Vec<Message>,
}

impl Side {
    async fn start(fast: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let tagway = start(fast, &config(listener.local_addr().unwrap())).await;
        let notes = Arc::<Mutex<Notes>>::default();
        let shared = notes.clone();
        let instance = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(play(BufReader::new(stream), shared.clone()));
            }
        });
        Self {
            tagway,
            notes,
            _instance: AbortOnDropHandle::new(instance),
        }
    }

    async fn connect(&self, is_trusted: bool) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket
            .bind(([127, 0, 0, 1 + u8::from(is_trusted)], 0).into())
            .unwrap();
        let stream = socket.connect(self.tagway.address()).await.unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    async fn observe(&self, case: &Case, client: impl Future<Output = Vec<Message>>) -> Seen {
        self.notes.lock().script = case.reply.clone();
        let by_client = in_time(&format!("the reply to {case:?}"), client).await;
        let by_instance = std::mem::take(&mut self.notes.lock().heard);
        Seen {
            by_instance,
            by_client,
        }
    }

    /// Of the requests that reached the instance.
    async fn fast_share(&self) -> f64 {
        let general = general_attempts(&self.tagway).await;
        1.0 - general / self.notes.lock().total as f64
    }
}

async fn play(mut proxy: Reader, notes: Arc<Mutex<Notes>>) {
    proxy.get_ref().set_nodelay(true).unwrap();
    while let Some(mut request) = Message::read_head(&mut proxy).await {
        request.read_body(&mut proxy, false).await;
        let script = {
            let mut notes = notes.lock();
            notes.heard.push(request);
            notes.total += 1;
            notes.script.clone()
        };
        if proxy.write_all(&script.bytes()).await.is_err() || script.then_closes {
            return;
        }
    }
}

/// Leaves `None` in place of a connection that has been closed.
async fn ask_by_http1(connection: &mut Option<Reader>, case: &Case) -> Vec<Message> {
    let (mut proxy, mut replies) = (connection.take().unwrap(), Vec::new());
    proxy.write_all(&case.to_http1()).await.unwrap();
    let mut reply = loop {
        let reply = Message::read_head(&mut proxy).await;
        match reply.unwrap_or_else(|| panic!("no reply to {case:?} after {replies:?}")) {
            interim if interim.head[9..].starts_with('1') => replies.push(interim),
            reply => break reply,
        }
    };
    if case.method != "HEAD" && !matches!(&reply.head[9..12], "204" | "304") {
        reply.read_body(&mut proxy, true).await;
    }
    if reply.is_whole && reply.header("connection") == Some("keep-alive") {
        *connection = Some(proxy);
    } else {
        assert!(proxy.read_u8().await.is_err(), "more came after {reply:?}");
    }
    replies.push(reply);
    replies
}

/// Nothing for a stream that is reset, since the reset may overtake any part of the reply.
async fn ask_by_http2(proxy: &SendRequest<Bytes>, case: &Case) -> Vec<Message> {
    let url = format!("http://{}{}", case.host, case.target);
    let mut request = http::Request::builder().method(case.method).uri(url);
    for (name, value) in case.headers.iter().filter_map(|line| line.split_once(": ")) {
        request = request.header(name, value);
    }
    if let Some(body) = case.body.filter(|body| body.has_length) {
        request = request.header("content-length", body.bytes().len());
    }
    let exchange = async {
        let mut proxy = proxy.clone().ready().await?;
        let (reply, mut sender) =
            proxy.send_request(request.body(()).unwrap(), case.body.is_none())?;
        if let Some(body) = case.body {
            sender.send_data(body.bytes().into(), true)?;
        }
        let (parts, mut receiver) = reply.await?.into_parts();
        let headers = (parts.headers.iter())
            .map(|(name, value)| masked(&format!("{name}: {}\r\n", value.to_str().unwrap())));
        let (head, mut body) = (
            format!("{}\r\n{}", parts.status, String::from_iter(headers)),
            Vec::new(),
        );
        while let Some(piece) = receiver.data().await.transpose()? {
            receiver.flow_control().release_capacity(piece.len())?;
            body.extend(piece);
        }
        Ok::<_, h2::Error>(Message {
            head,
            body,
            is_whole: true,
        })
    };
    Vec::from_iter(exchange.await)
}

async fn assert_paths_were_taken(fast: &Side, general: &Side) {
    let shares = (fast.fast_share().await, general.fast_share().await);
    assert!(shares.0 > 0.25 && shares.1 <= 0.0, "{shares:?}");
}

#[tokio::test]
async fn both_paths_give_the_same_bytes_over_http1() {
    let (fast, general) = tokio::join!(Side::start(true), Side::start(false));
    let mut rng = Rng::with_seed(SEED);
    for _ in 0..CONNECTIONS {
        let is_trusted = rng.u8(..3) == 0;
        let mut to_fast = Some(BufReader::new(fast.connect(is_trusted).await));
        let mut to_general = Some(BufReader::new(general.connect(is_trusted).await));
        for _ in 0..REQUESTS_ON_EACH {
            let case = Case::draw(&mut rng);
            let (by_fast, by_general) = tokio::join!(
                fast.observe(&case, ask_by_http1(&mut to_fast, &case)),
                general.observe(&case, ask_by_http1(&mut to_general, &case)),
            );
            assert_eq!(by_fast, by_general, "{case:?}, trusted: {is_trusted}");
            if to_fast.is_none() {
                break;
            }
        }
    }
    assert_paths_were_taken(&fast, &general).await;
}

#[tokio::test]
async fn both_paths_give_the_same_over_http2() {
    let (fast, general) = tokio::join!(Side::start(true), Side::start(false));
    let (mut rng, mut drivers) = (Rng::with_seed(SEED), JoinSet::new());
    for _ in 0..CONNECTIONS / 3 {
        let is_trusted = rng.u8(..3) == 0;
        let mut connect = async |side: &Side| {
            let (sender, driver) = h2::client::handshake(side.connect(is_trusted).await)
                .await
                .unwrap();
            drivers.spawn(driver);
            sender
        };
        let (to_fast, to_general) = (connect(&fast).await, connect(&general).await);
        for _ in 0..REQUESTS_ON_EACH {
            let case = Case::draw(&mut rng);
            let (by_fast, by_general) = tokio::join!(
                fast.observe(&case, ask_by_http2(&to_fast, &case)),
                general.observe(&case, ask_by_http2(&to_general, &case)),
            );
            assert_eq!(by_fast, by_general, "{case:?}, trusted: {is_trusted}");
        }
    }
    assert_paths_were_taken(&fast, &general).await;
}
