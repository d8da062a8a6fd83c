//! The test's end of an HTTP/2 stream.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{Request, Response};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::convert::{to_head, to_map, to_request};
use super::message::{Cut, Head};

/// A failed send is ignored: it is the other side's reset, which the test sees when it reads.
pub struct Stream {
    role: Role,
    sending: Option<SendStream<Bytes>>,
    receiving: Option<RecvStream>,
    pub(super) trailers: Head,
}

enum Role {
    /// Each request opens a new stream. The connection closes with its last client.
    Client {
        connection: Arc<(SendRequest<Bytes>, AbortOnDropHandle<()>)>,
        reply: Option<ResponseFuture>,
    },
    Instance(SendResponse<Bytes>),
}

impl Stream {
    fn new(role: Role, receiving: Option<RecvStream>) -> Self {
        Self {
            role,
            sending: None,
            receiving,
            trailers: Head::default(),
        }
    }

    pub(super) async fn connect(address: SocketAddr) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (opener, driver) = h2::client::handshake(socket).await.unwrap();
        let driver = tokio::spawn(async { drop(driver.await) });
        let connection = Arc::new((opener, AbortOnDropHandle::new(driver)));
        let reply = None;
        Self::new(Role::Client { connection, reply }, None)
    }

    pub(super) fn accepted(
        request: Request<RecvStream>,
        responder: SendResponse<Bytes>,
    ) -> (Head, Self) {
        let (parts, body) = request.into_parts();
        let start = format!("{} {}", parts.method, parts.uri.path_and_query().unwrap());
        let stream = Self::new(Role::Instance(responder), Some(body));
        (to_head(&start, &parts.headers), stream)
    }

    pub(super) fn sibling(&self) -> Self {
        let Role::Client { connection, .. } = &self.role else {
            panic!("only a client opens streams");
        };
        let (connection, reply) = (connection.clone(), None);
        Self::new(Role::Client { connection, reply }, None)
    }

    /// The number of streams that tagway's SETTINGS allow. The SETTINGS have arrived once a
    /// response has.
    pub fn stream_limit(&self) -> usize {
        let Role::Client { connection, .. } = &self.role else {
            panic!("only a client opens streams");
        };
        connection.0.current_max_send_streams()
    }

    pub(super) fn send_head(&mut self, head: &Head, has_body: bool) {
        match &mut self.role {
            Role::Client { connection, reply } => {
                let mut opener = connection.0.clone();
                let (future, sending) = opener
                    .send_request(to_request("http", head), !has_body)
                    .unwrap();
                (*reply, self.sending) = (Some(future), Some(sending));
            }
            Role::Instance(responder) => {
                let mut response = Response::builder().status(head.status()).body(()).unwrap();
                *response.headers_mut() = to_map(head);
                if head.is_interim() {
                    responder.send_informational(response).ok();
                } else {
                    self.sending = responder.send_response(response, !has_body).ok();
                }
            }
        }
    }

    pub(super) fn send_part(&mut self, part: &[u8]) {
        if let Some(sending) = &mut self.sending {
            sending.send_data(Bytes::copy_from_slice(part), false).ok();
        }
    }

    pub(super) fn end(&mut self, trailers: &Head) {
        if let Some(sending) = &mut self.sending {
            if trailers.fields.is_empty() {
                sending.send_data(Bytes::new(), true).ok();
            } else {
                sending.send_trailers(to_map(trailers)).ok();
            }
        }
    }

    pub(super) fn reset(&mut self) {
        let sending = self.sending.as_mut().expect("a head that was sent");
        sending.send_reset(Reason::CANCEL);
    }

    pub(super) async fn head(&mut self) -> Option<Head> {
        let Role::Client { reply, .. } = &mut self.role else {
            panic!("a stream has only one request");
        };
        let reply = reply.as_mut().expect("a request that was sent");
        if let Some(interim) = poll_fn(|cx| reply.poll_informational(cx)).await {
            let interim = interim.ok()?;
            return Some(to_head(interim.status().as_str(), interim.headers()));
        }
        let (parts, body) = reply.await.ok()?.into_parts();
        self.receiving = Some(body);
        Some(to_head(parts.status.as_str(), &parts.headers))
    }

    pub(super) async fn part(&mut self) -> Result<Option<Vec<u8>>, Cut> {
        let Some(receiving) = &mut self.receiving else {
            return Ok(None);
        };
        if let Some(part) = receiving.data().await {
            let part = part.or(Err(Cut))?;
            receiving.flow_control().release_capacity(part.len()).ok();
            return Ok(Some(part.to_vec()));
        }
        let trailers = receiving.trailers().await.or(Err(Cut))?;
        self.trailers = to_head("", &trailers.unwrap_or_default());
        self.receiving = None;
        Ok(None)
    }
}
