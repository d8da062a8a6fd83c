//! Requests and replies drawn at random: mostly ordinary, with what paths could differ on.

use fastrand::Rng;

/// Each has a route. See `config`.
const HOSTS: [&str; 8] = [
    "plain", "plain", "plain", "PLAIN:80", "moved", "filtered", "zipped", "unknown",
];
const METHODS: [&str; 10] = [
    "GET", "GET", "GET", "GET", "POST", "POST", "PUT", "HEAD", "OPTIONS", "PURGE",
];
const TARGETS: [&str; 8] = [
    "/",
    "/api",
    "/api/a?b=c&d",
    "/api/a?",
    "/api//a/../%62%2f",
    "/api/%",
    "/api/a#b",
    "/api/é",
];
const HEADERS: [&str; 22] = [
    "Accept: */*",
    "accept: text/event-stream",
    "ACCEPT-encoding: gzip",
    "Accept-Encoding: gzip",
    "Cookie: a=1",
    "cookie: b=2",
    "X-Empty: ",
    "x-CASE: a: b,  c",
    "Origin: https://a.example",
    "Via: 1.0 earlier",
    "X-Forwarded-For: 192.0.2.1",
    "x-forwarded-for: 192.0.2.2, 127.0.0.2",
    "X_Forwarded_Host: forged",
    "X-Forwarded-Proto: https",
    "X-Forwarded-Port: 443",
    "X-Real-IP: 192.0.2.3",
    "X-Request-Id: 7",
    "Forwarded: for=192.0.2.4",
    "Tagway-Pool: blue",
    "TE: trailers",
    "Expect: 100-continue",
    "Proxy-Authorization: Basic eDp5",
];
/// HTTP/2 has no way to send most of these.
const OF_THE_CONNECTION: [&str; 14] = [
    "Connection: keep-alive",
    "Connection: keep-alive",
    "connection: Keep-Alive",
    "Connection: close",
    "Connection: keep-alive, x-case",
    "Connection: host",
    "Keep-Alive: timeout=5",
    "Close: now",
    "Proxy-Connection: keep-alive",
    "Proxy-Authenticate: Basic",
    "Trailer: x-sum",
    "Upgrade: h2c",
    "HTTP2-Settings: AA",
    "Host: second",
];
const STATUSES: [&str; 9] = [
    "200 OK",
    "200 OK",
    "200 OK",
    "200 Fine",
    "201 ",
    "204 No Content",
    "304 Not Modified",
    "404 Not Found",
    "503 Busy",
];
const REPLY_HEADERS: [&str; 13] = [
    "Content-Type: text/plain",
    "set-cookie: a=1",
    "Set-Cookie: b=2",
    "Date: Thu, 01 Jan 1970 00:00:00 GMT",
    "X-Request-Id: 8",
    "x-hop: 1",
    "Connection: keep-alive",
    "Connection: X-Hop, content-length",
    "Keep-Alive: timeout=60",
    "Trailer: x-sum",
    "Upgrade: h2",
    "X-Folded: a\r\n b",
    "X-Spaced : a",
];
const INTERIM: [&str; 3] = [
    "HTTP/1.1 100 Continue\r\n\r\n",
    "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\nConnection: keep-alive\r\n\r\n",
    "HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n",
];
const NONSENSE: [&str; 7] = [
    "SSH-2.0-OpenSSH\r\n\r\n",
    "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n",
    "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
    "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
    "HTTP/1.1 200 OK\r\nContent-Length: 9\r\nConnection: close\r\n\r\nshort",
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n2\r\nab\r\n",
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\nzz\r\n",
];
/// Most are small, and the rest lie about the size of some buffer.
const SIZES: [usize; 12] = [
    0, 1, 20, 20, 300, 1024, 1024, 4000, 16_300, 32_769, 65_536, 150_000,
];

#[derive(Debug)]
pub struct Case {
    pub method: &'static str,
    pub host: &'static str,
    pub target: &'static str,
    pub headers: Vec<&'static str>,
    pub body: Option<Body>,
    http1: Http1,
    pub reply: Script,
}

#[derive(Debug)]
struct Http1 {
    version: &'static str,
    is_absolute: bool,
    headers: Vec<&'static str>,
}

#[derive(Debug, Clone, Copy)]
pub struct Body {
    size: usize,
    pub has_length: bool,
}

/// What the instance says.
#[derive(Debug, Clone, Default)]
pub struct Script {
    head: String,
    body: Option<Body>,
    tail: &'static str,
    pub then_closes: bool,
}

fn one<T: Copy>(rng: &mut Rng, of: &[T]) -> T {
    of[rng.usize(..of.len())]
}

fn some(rng: &mut Rng, at_most: usize, of: &[&'static str]) -> Vec<&'static str> {
    (0..rng.usize(..=at_most)).map(|_| one(rng, of)).collect()
}

fn lines<'l>(lines: impl IntoIterator<Item = &'l &'static str>) -> String {
    lines.into_iter().flat_map(|line| [line, "\r\n"]).collect()
}

impl Case {
    pub fn draw(rng: &mut Rng) -> Self {
        let (method, host) = (one(rng, &METHODS), one(rng, &HOSTS));
        let has_body = matches!(method, "POST" | "PUT") || rng.u8(..20) == 0;
        Self {
            method,
            host,
            target: one(rng, &TARGETS),
            headers: some(rng, 6, &HEADERS),
            body: has_body.then(|| Body::draw(rng)),
            http1: Http1 {
                version: one(rng, &["1.1", "1.1", "1.1", "1.1", "1.1", "1.0"]),
                is_absolute: rng.u8(..10) == 0,
                // All but the first few send a request down the general path.
                headers: match rng.u8(..3) {
                    0 => some(rng, 3, &OF_THE_CONNECTION),
                    _ => some(rng, 1, &OF_THE_CONNECTION[..4]),
                },
            },
            // A compressor's output depends on how the body happens to arrive.
            reply: match host {
                "zipped" => Script::small_text(method),
                _ => Script::draw(rng, method),
            },
        }
    }

    pub fn to_http1(&self) -> Vec<u8> {
        let Self {
            method,
            host,
            target,
            http1,
            ..
        } = self;
        let origin = match http1.is_absolute {
            true => format!("http://{host}"),
            false => String::new(),
        };
        let headers = lines(http1.headers.iter().chain(&self.headers));
        let head = format!(
            "{method} {origin}{target} HTTP/{}\r\nHost: {host}\r\n{headers}",
            http1.version
        );
        // Pingora closes on what it cannot parse, and a body left unread would reset the connection.
        let parses = !http1.headers.contains(&"Host: second");
        let body = self
            .body
            .filter(|body| parses && (body.has_length || http1.version == "1.1"));
        framed(&head, body, "")
    }
}

impl Body {
    fn draw(rng: &mut Rng) -> Self {
        let size = one(rng, &SIZES);
        // Over HTTP/2, an empty body of no stated length may or may not have ended yet.
        let has_length = size == 0 || rng.u8(..4) > 0;
        Self { size, has_length }
    }

    pub fn bytes(self) -> Vec<u8> {
        (b'a'..=b'w').cycle().take(self.size).collect()
    }
}

impl Script {
    fn small_text(method: &str) -> Self {
        Self {
            head: "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\n".into(),
            body: (method != "HEAD").then_some(Body {
                size: 300,
                has_length: true,
            }),
            ..Self::default()
        }
    }

    fn draw(rng: &mut Rng, method: &str) -> Self {
        if method != "HEAD" && rng.u8(..10) == 0 {
            return Self {
                tail: one(rng, &NONSENSE),
                then_closes: true,
                ..Self::default()
            };
        }
        let interim = some(rng, 1, &INTERIM).concat();
        let (status, headers) = (one(rng, &STATUSES), lines(&some(rng, 4, &REPLY_HEADERS)));
        let mut script = Self {
            head: format!("{interim}HTTP/1.1 {status}\r\n{headers}"),
            body: Some(Body::draw(rng)),
            ..Self::default()
        };
        match rng.u8(..12) {
            _ if method == "HEAD" || matches!(&status[..3], "204" | "304") => {
                script.body = None;
                script.head += one(
                    rng,
                    &[
                        "",
                        "Content-Length: 5\r\n",
                        "Transfer-Encoding: chunked\r\n",
                    ],
                );
            }
            0 => (script.body, script.tail, script.then_closes) = (None, "until the close", true),
            1 => {
                (script.body, script.tail) = (
                    Some(Body {
                        size: 2,
                        has_length: true,
                    }),
                    "stray",
                )
            }
            2 => {
                script.head = format!("HTTP/1.0 {status}\r\n");
                script.then_closes = true;
            }
            3 => {
                script.head += "Content-Length: 3\r\n";
                script.body = Some(Body {
                    size: 20,
                    has_length: false,
                });
            }
            _ => {}
        }
        script
    }

    pub fn bytes(&self) -> Vec<u8> {
        match self.head.as_str() {
            "" => self.tail.into(),
            head => framed(head, self.body, self.tail),
        }
    }
}

/// `head` lacks its framing and its empty line.
fn framed(head: &str, body: Option<Body>, tail: &str) -> Vec<u8> {
    let mut message = Vec::from(head);
    match body {
        None => message.extend(b"\r\n"),
        Some(body) if body.has_length => {
            message.extend(format!("Content-Length: {}\r\n\r\n", body.size).bytes());
            message.extend(body.bytes());
        }
        Some(body) => {
            message.extend(b"Transfer-Encoding: chunked\r\n\r\n");
            for chunk in body.bytes().chunks(5000) {
                message.extend(
                    [
                        format!("{:x};a=b\r\n", chunk.len()).as_bytes(),
                        chunk,
                        b"\r\n",
                    ]
                    .concat(),
                );
            }
            message.extend(b"0\r\nx-sum: 1\r\n\r\n");
        }
    }
    message.extend(tail.bytes());
    message
}
