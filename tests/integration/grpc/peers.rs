//! A gRPC server and client at the level of frames, so that tests can refuse streams and count connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, Request, Response};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use crate::support::{Tagway, in_time};

#[derive(Default)]
pub struct Counts {
    pub accepted: AtomicUsize,
    pub open: AtomicUsize,
    /// How many of the next streams get REFUSED_STREAM.
    pub to_refuse: AtomicUsize,
    /// How many of the next connections get a GOAWAY once their first request has come.
    pub to_turn_away: AtomicUsize,
}

fn take_one(count: &AtomicUsize) -> bool {
    count
        .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
        .is_ok()
}

pub async fn serve(name: &'static str, tls: Option<TlsAcceptor>) -> (SocketAddr, Arc<Counts>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, counts) = (listener.local_addr().unwrap(), Arc::<Counts>::default());
    let shared = counts.clone();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let (counts, tls) = (shared.clone(), tls.clone());
            counts.accepted.fetch_add(1, SeqCst);
            counts.open.fetch_add(1, SeqCst);
            tokio::spawn(async move {
                match tls {
                    Some(tls) => converse(name, tls.accept(socket).await.unwrap(), &counts).await,
                    None if take_one(&counts.to_turn_away) => turn_away(socket).await,
                    None => converse(name, socket, &counts).await,
                }
                counts.open.fetch_sub(1, SeqCst);
            });
        }
    });
    (address, counts)
}

/// The h2 crate cannot send a GOAWAY that leaves out a stream which it has read.
async fn turn_away(mut socket: TcpStream) {
    const HEADERS: u8 = 1;
    const SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";
    const GOAWAY: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\0";
    socket.read_exact(&mut [0; 24]).await.unwrap();
    socket.write_all(SETTINGS).await.unwrap();
    let mut head = [0; 9];
    while head[3] != HEADERS {
        socket.read_exact(&mut head).await.unwrap();
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        socket
            .read_exact(&mut vec![0; length as usize])
            .await
            .unwrap();
    }
    socket.write_all(GOAWAY).await.unwrap();
    let _ = socket.read_to_end(&mut Vec::new()).await;
}

async fn converse(name: &'static str, io: impl AsyncRead + AsyncWrite + Unpin, counts: &Counts) {
    let mut connection = h2::server::handshake(io).await.unwrap();
    while let Some(Ok((request, mut respond))) = connection.accept().await {
        if take_one(&counts.to_refuse) {
            respond.send_reset(Reason::REFUSED_STREAM);
        } else {
            tokio::spawn(answer(name, request, respond));
        }
    }
}

/// The last segment of the path is the method. Any that is not known echoes each message.
async fn answer(
    name: &str,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> Option<()> {
    let (head, body) = request.into_parts();
    let mut inbox = Inbox(body, Vec::new());
    let reply = Response::builder()
        .header("content-type", "application/grpc")
        .header("instance", name)
        .header("seen-uri", head.uri.to_string())
        .header(
            "seen-te",
            head.headers.get("te").map_or(&b""[..], |te| te.as_bytes()),
        );
    let method = head.uri.path().rsplit('/').next()?;
    if method == "Missing" {
        let reply = reply.header("grpc-status", 5).body(()).unwrap();
        return respond.send_response(reply, true).ok().map(drop);
    }
    let mut out = respond.send_response(reply.body(()).unwrap(), false).ok()?;
    let mut joined = String::new();
    if method == "Watch" {
        for _ in 0..30 {
            sleep(Duration::from_millis(100)).await;
            out.send_data(frame("news"), false).ok()?;
        }
    }
    while method != "Watch"
        && let Some(message) = inbox.next().await
    {
        match method {
            "Join" => joined += &message,
            "Split" => message
                .split(' ')
                .try_for_each(|word| out.send_data(frame(word), false))
                .ok()?,
            "Twice" => (0..2)
                .try_for_each(|_| out.send_data(frame(&message), false))
                .ok()?,
            // NOT_SERVING and SERVING, in gRPC's health protocol.
            "Check" if name == "sick" => out.send_data(frame("\x08\x02"), false).ok()?,
            "Check" => out.send_data(frame("\x08\x01"), false).ok()?,
            "Crash" => return None,
            _ => out.send_data(frame(&message), false).ok()?,
        }
    }
    if method == "Join" {
        out.send_data(frame(&joined), false).ok()?;
    }
    let mut trailers = HeaderMap::new();
    let status = if name == "failing" { 13 } else { 0 };
    trailers.insert("grpc-status", status.into());
    trailers.insert("grpc-message", "done".try_into().unwrap());
    out.send_trailers(trailers).ok()
}

fn frame(message: &str) -> Bytes {
    let length = (message.len() as u32).to_be_bytes();
    [&[0], &length[..], message.as_bytes()].concat().into()
}

struct Inbox(RecvStream, Vec<u8>);

impl Inbox {
    async fn next(&mut self) -> Option<String> {
        loop {
            if let Some(&[_, a, b, c, d]) = self.1.first_chunk()
                && let end = 5 + u32::from_be_bytes([a, b, c, d]) as usize
                && self.1.len() >= end
            {
                return String::from_utf8(self.1.drain(..end).skip(5).collect()).ok();
            }
            let data = self.0.data().await?.ok()?;
            self.0.flow_control().release_capacity(data.len()).ok()?;
            self.1.extend(data);
        }
    }
}

/// A client's HTTP/2 connection to the proxy.
pub struct Channel(SendRequest<Bytes>);

impl Channel {
    pub async fn to(tagway: &Tagway) -> Self {
        let socket = TcpStream::connect(tagway.address()).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (sender, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    async fn start(&self, path: &str) -> (ResponseFuture, SendStream<Bytes>) {
        let request = Request::post(format!("http://rpc.test{path}"))
            .header("content-type", "application/grpc+proto")
            .header("te", "trailers");
        let mut sender = self.0.clone().ready().await.unwrap();
        sender
            .send_request(request.body(()).unwrap(), false)
            .unwrap()
    }

    pub async fn is_going_away(&self) -> bool {
        self.0
            .clone()
            .ready()
            .await
            .is_err_and(|error| error.is_go_away())
    }

    /// A call whose request stays open.
    pub async fn open(&self, path: &str) -> Call {
        let (reply, out) = self.start(path).await;
        Call::of(reply, out).await
    }

    /// A call whose request is `messages`.
    pub async fn call(&self, path: &str, messages: &[&str]) -> Call {
        let (reply, mut out) = self.start(path).await;
        // A reply that is complete may already have ended the stream.
        for (index, message) in messages.iter().enumerate() {
            let _ = out.send_data(frame(message), index + 1 == messages.len());
        }
        Call::of(reply, out).await
    }
}

pub struct Call {
    pub headers: HeaderMap,
    out: SendStream<Bytes>,
    inbox: Inbox,
}

impl Call {
    async fn of(reply: ResponseFuture, out: SendStream<Bytes>) -> Self {
        let (head, body) = in_time("a reply", reply).await.unwrap().into_parts();
        assert_eq!(head.status, 200);
        assert_eq!(head.headers["content-type"], "application/grpc");
        Self {
            headers: head.headers,
            out,
            inbox: Inbox(body, Vec::new()),
        }
    }

    pub async fn assert_echo(&mut self) {
        let message = fastrand::u64(..).to_string();
        self.out.send_data(frame(&message), false).unwrap();
        assert_eq!(in_time("an echo", self.inbox.next()).await, Some(message));
    }

    pub fn close(mut self) -> Self {
        self.out.send_data(Bytes::new(), true).unwrap();
        self
    }

    /// The messages that are left, then the status and its message.
    pub async fn rest(mut self) -> Vec<String> {
        let mut rest = Vec::new();
        while let Some(message) = in_time("a message", self.inbox.next()).await {
            rest.push(message);
        }
        let trailers = self
            .inbox
            .0
            .trailers()
            .await
            .unwrap()
            .unwrap_or(self.headers);
        let status = ["grpc-status", "grpc-message"]
            .into_iter()
            .filter_map(|name| trailers.get(name));
        rest.extend(status.map(|value| value.to_str().unwrap().to_owned()));
        rest
    }
}
