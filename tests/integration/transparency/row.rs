//! The builder with which the table's rows are written.
//!
//! A new row is a plain GET and a plain 200, which its methods change. Unless it says otherwise, a
//! row expects tagway to pass both on as they were sent, in tidy syntax, and to keep the
//! connection.

use super::Protocol;
use super::aspects::{ABSENT, CLOSED, CONNECTION, REPLIES, REQUESTS, STATUS};
use super::message::Message;
use super::proxies::Proxy;

/// A request, and the instance's response to it.
pub struct Step {
    line: Vec<u8>,
    host: Option<Vec<u8>>,
    headers: Vec<Vec<u8>>,
    line_end: &'static str,
    /// The body as it is sent, with its framing and any bytes behind it.
    pub body: Vec<u8>,
    pub reply: Vec<u8>,
    /// Bytes that the instance holds back until the client has the response's head.
    pub rest_of_reply: Option<Vec<u8>>,
    pub instance_closes: bool,
}

#[derive(Default)]
pub struct Row {
    pub name: &'static str,
    pub steps: Vec<Step>,
    pub is_pipelined: bool,
    pub client_half_closes: bool,
    pub client_awaits_continue: bool,
    pub instance_ignores_expect: bool,
    pub instance_replies_early: bool,
    pub is_http1_only: bool,

    /// The peers that are known not to pass the row. Any other must, or nothing is being compared.
    pub not_passed_by: Vec<Proxy>,
    /// The peers that would hang or fail over one protocol, and so are not asked over it.
    pub not_asked: Vec<(Proxy, Protocol)>,
    /// The aspects that should not be as sent. `None` leaves one to the peers' agreement.
    pub expected: Vec<(&'static str, Option<String>)>,
    /// Whether nothing is expected but what `expected` lists.
    pub is_stopped: bool,
    /// The status that tagway may give in place of passing the row, unless both peers pass it.
    pub may_be_stopped_with: Option<u16>,
    /// Why what `expected` lists may go against both peers.
    pub reason_to_differ: Option<&'static str>,
}

pub fn row(name: &'static str) -> Row {
    let row = Row {
        name,
        ..Row::default()
    };
    row.then()
}

impl Step {
    pub fn head(&self, labels: &[(&str, String)]) -> Vec<u8> {
        let mut lines = vec![self.line.clone()];
        lines.extend(self.host.iter().map(|host| [b"Host: ", &host[..]].concat()));
        for (name, value) in labels {
            lines.push(format!("{name}: {value}").into());
        }
        lines.extend(self.headers.iter().cloned());
        lines.extend([Vec::new(), Vec::new()]);
        lines.join(self.line_end.as_bytes())
    }

    pub fn request(&self) -> Message {
        Message::request(&[&self.head(&[])[..], &self.body].concat())
    }
}

/// Methods that set what the client sends.
impl Row {
    /// Begins another exchange on the same connection. Later calls change that one.
    pub fn then(mut self) -> Self {
        let number = self.steps.len() + 1;
        self.steps.push(Step {
            line: format!("GET /{number} HTTP/1.1").into(),
            host: Some("app.test".into()),
            headers: Vec::new(),
            line_end: "\r\n",
            body: Vec::new(),
            reply: format!("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nok{number:02}").into(),
            rest_of_reply: None,
            instance_closes: false,
        });
        self
    }

    pub fn line(mut self, line: impl AsRef<[u8]>) -> Self {
        self.step().line = line.as_ref().into();
        self
    }

    pub fn method(self, method: &str) -> Self {
        let number = self.steps.len();
        self.line(format!("{method} /{number} HTTP/1.1"))
    }

    pub fn get(self, target: impl AsRef<[u8]>) -> Self {
        self.line([b"GET ", target.as_ref(), b" HTTP/1.1"].concat())
    }

    pub fn host(mut self, host: &str) -> Self {
        self.step().host = Some(host.into());
        self
    }

    pub fn no_host(mut self) -> Self {
        self.step().host = None;
        self
    }

    pub fn header(mut self, lines: impl AsRef<[u8]>) -> Self {
        self.step().headers.push(lines.as_ref().into());
        self
    }

    pub fn bare_lf(mut self) -> Self {
        self.step().line_end = "\n";
        self
    }

    /// Adds bytes behind the head, with no header to announce them.
    pub fn bytes(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.step().body.extend(bytes.as_ref());
        self
    }

    pub fn body(self, body: impl AsRef<[u8]>) -> Self {
        let length = format!("Content-Length: {}", body.as_ref().len());
        self.header(length).bytes(body)
    }

    pub fn post(self, body: impl AsRef<[u8]>) -> Self {
        self.method("POST").body(body)
    }

    /// A POST whose `framing` header and `bytes` are both spelled out.
    pub fn post_framed(self, framing: &str, bytes: impl AsRef<[u8]>) -> Self {
        self.method("POST").header(framing).bytes(bytes)
    }

    pub fn post_chunks(self, chunks: impl AsRef<[u8]>) -> Self {
        self.post_framed("Transfer-Encoding: chunked", chunks)
    }

    /// The client sends no body until it gets a 100.
    pub fn awaits_continue(mut self) -> Self {
        self.client_awaits_continue = true;
        self.header("Expect: 100-continue")
    }

    /// All requests leave in one write.
    pub fn pipelined(mut self) -> Self {
        self.is_pipelined = true;
        self.http1_only()
    }

    /// The client half-closes after its request. That looks like a client that has left, so it is
    /// owed no response, only a close.
    pub fn half_closes(mut self) -> Self {
        self.client_half_closes = true;
        self.is_stopped = true;
        self.http1_only().expect(CONNECTION, CLOSED)
    }

    pub fn http1_only(mut self) -> Self {
        self.is_http1_only = true;
        self
    }

    fn step(&mut self) -> &mut Step {
        self.steps.last_mut().unwrap()
    }
}

/// Methods that set what the instance does.
impl Row {
    pub fn reply(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.step().reply = bytes.as_ref().into();
        self
    }

    /// A 200 with these header lines, and then these bytes.
    pub fn ok(self, lines: impl AsRef<[u8]>, bytes: impl AsRef<[u8]>) -> Self {
        let (lines, bytes) = (lines.as_ref(), bytes.as_ref());
        self.reply([b"HTTP/1.1 200 OK\r\n", lines, b"\r\n\r\n", bytes].concat())
    }

    pub fn status_line(self, line: impl AsRef<[u8]>) -> Self {
        self.reply([line.as_ref(), b"\r\nContent-Length: 2\r\n\r\nok"].concat())
    }

    pub fn reply_header(self, lines: impl AsRef<[u8]>) -> Self {
        self.ok([lines.as_ref(), b"\r\nContent-Length: 2"].concat(), "ok")
    }

    pub fn reply_chunks(self, chunks: impl AsRef<[u8]>) -> Self {
        self.ok("Transfer-Encoding: chunked", chunks)
    }

    /// Puts interim replies before the reply.
    pub fn interim(mut self, heads: &str) -> Self {
        self.step().reply.splice(..0, heads.bytes());
        self
    }

    /// Sends these bytes only once the client has the head, so a proxy that holds it back hangs.
    pub fn later(mut self, bytes: &str) -> Self {
        self.step().rest_of_reply = Some(bytes.into());
        self
    }

    pub fn closes(mut self) -> Self {
        self.step().instance_closes = true;
        self
    }

    pub fn sends_no_continue(mut self) -> Self {
        self.instance_ignores_expect = true;
        self
    }

    /// The instance replies as soon as it has the request's head, and discards the body.
    pub fn early(mut self) -> Self {
        self.instance_replies_early = true;
        self
    }
}

/// Methods that set the expected outcome.
impl Row {
    pub fn expect(mut self, aspect: &'static str, value: &str) -> Self {
        self.expected.push((aspect, Some(value.into())));
        self
    }

    pub fn removes(self, aspect: &'static str) -> Self {
        self.expect(aspect, ABSENT)
    }

    /// Any value is right, unless the peers agree on one.
    pub fn any(mut self, aspect: &'static str) -> Self {
        self.expected.push((aspect, None));
        self
    }

    /// tagway answers by itself, and no whole request reaches the instance.
    pub fn refused(mut self, status: u16) -> Self {
        self.is_stopped = true;
        let row = self.http1_only().expect(STATUS, &status.to_string());
        row.expect(REQUESTS, "0").expect(REPLIES, "1")
    }

    /// The end of the request is ambiguous, so nothing after it may be read as another request.
    pub fn refused_and_closed(self) -> Self {
        self.refused(400).expect(CONNECTION, CLOSED)
    }

    /// The reply is of no use, so tagway gives a 502.
    pub fn bad_gateway(mut self) -> Self {
        self.is_stopped = true;
        self.expect(STATUS, "502").expect(REPLIES, "1")
    }

    /// Also accepts a refusal with `status`, for sloppy syntax that the RFCs let a proxy either fix
    /// or refuse.
    pub fn or_refused(mut self, status: u16) -> Self {
        self.may_be_stopped_with = Some(status);
        self
    }

    pub fn on_purpose(mut self, reason: &'static str) -> Self {
        self.reason_to_differ = Some(reason);
        self
    }

    pub fn not_nginx(mut self) -> Self {
        self.not_passed_by.push(Proxy::Nginx);
        self
    }

    pub fn not_traefik(mut self) -> Self {
        self.not_passed_by.push(Proxy::Traefik);
        self
    }

    pub fn stalls_nginx(mut self, protocol: Protocol) -> Self {
        self.not_asked.push((Proxy::Nginx, protocol));
        self
    }

    pub fn not_traefik_over(mut self, protocol: Protocol) -> Self {
        self.not_asked.push((Proxy::Traefik, protocol));
        self
    }

    pub fn neither_peer(self) -> Self {
        self.not_nginx().not_traefik()
    }
}
