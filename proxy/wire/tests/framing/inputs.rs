//! Generates random connections: mostly valid messages, with the flaws that parsers disagree on.

use fastrand::Rng;

const REQUEST_LINES: [&str; 7] = [
    "POST / HTTP/1.1",
    "POST /a?b=c HTTP/1.1",
    "GET /a HTTP/1.1",
    "PUT http://b/c HTTP/1.1",
    "POST  /a  HTTP/1.1",
    "POST / HTTP/1.0\r\nConnection: keep-alive",
    "\r\nDELETE /a HTTP/1.1",
];
const STATUS_LINES: [&str; 5] = [
    "HTTP/1.1 200 OK",
    "HTTP/1.1 200",
    "HTTP/1.0 404 Gone  away",
    "HTTP/1.1 304 Not Modified",
    "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK",
];
const HEADERS: [&str; 5] = [
    "",
    "Accept: */*\r\n",
    "x-a:b\r\n",
    "X-Empty:\r\n",
    "X-B: \tc \n",
];
/// Each entry is the framing headers and the body. `BODY` is replaced with a smuggled request.
const SOUND_BODIES: [(&str, &str); 6] = [
    ("Content-Length: 0", ""),
    ("content-length: 019", "BODY"),
    ("Content-Length: 19\r\nContent-Length: 19", "BODY"),
    ("Transfer-Encoding: chunked", "13\r\nBODY\r\n0\r\n\r\n"),
    (
        "Transfer-Encoding: Chunked",
        "1;a=\"b\"\r\nx\r\n013 \r\nBODY\r\n00\r\n\r\n",
    ),
    (
        "Transfer-Encoding: chunked",
        "1\r\nx\r\n0\r\nX-Sum: 1\r\nContent-Length: 5\r\n\r\n",
    ),
];
/// No request with one of these may be accepted.
pub const AMBIGUOUS_BODIES: [(&str, &str); 28] = [
    (
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "0\r\n\r\n",
    ),
    (
        "Transfer-Encoding: chunked\r\nContent-Length: 0",
        "0\r\n\r\n",
    ),
    ("Content-Length: 0\r\nContent-Length: 19", "BODY"),
    ("Content-Length: 0, 19", "BODY"),
    ("Content-Length: +19", "BODY"),
    ("Content-Length: 18446744073709551635", "BODY"),
    ("Content-Length : 19", "BODY"),
    ("X: y\rContent-Length: 19", "BODY"),
    ("X: y\r\n Content-Length: 19", "BODY"),
    ("Content-Length:\x0b19", "BODY"),
    ("Transfer-Encoding:\r\n chunked", "0\r\n\r\n"),
    ("Transfer-Encoding: chunked, identity", "0\r\n\r\n"),
    ("Transfer-Encoding: ,chunked", "0\r\n\r\n"),
    ("Transfer-Encoding: \"chunked\"", "0\r\n\r\n"),
    (
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "0\r\n\r\n",
    ),
    ("Transfer-Encoding:", "0\r\n\r\n"),
    ("Transfer-Encoding: chunked", "\r\n\r\n"),
    ("Transfer-Encoding: chunked", "1\nx\r\n0\r\n\r\n"),
    ("Transfer-Encoding: chunked", "1\r\nx\n0\r\n\r\n"),
    ("Transfer-Encoding: chunked", "1\r\nxyz0\r\n\r\n"),
    ("Transfer-Encoding: chunked", "1;a\nb\r\nx\r\n0\r\n\r\n"),
    ("Transfer-Encoding: chunked", "1;a\rb\r\nx\r\n0\r\n\r\n"),
    ("Transfer-Encoding: chunked", "0x1\r\nx\r\n0\r\n\r\n"),
    ("Transfer-Encoding: chunked", " 1\r\nx\r\n0\r\n\r\n"),
    (
        "Transfer-Encoding: chunked",
        "10000000000000001\r\nx\r\n0\r\n\r\n",
    ),
    ("Transfer-Encoding: chunked", "0\r\n\nBODY"),
    ("Transfer-Encoding: chunked", "0\r\nA: b\n\r\n"),
    ("Transfer-Encoding: chunked", "0\r\nBODY"),
];
const NOISE: &[u8] = b"\r\n\r\n \t:;,01af\0\x0b\x7f\xff";

pub fn message(first_line: &str, headers: &str, (framing, body): (&str, &str)) -> Vec<u8> {
    let body = body.replace("BODY", "GET /x HTTP/1.1\r\n\r\n");
    format!("{first_line}\r\nHost: a\r\n{headers}{framing}\r\n\r\n{body}").into_bytes()
}

pub fn requests(rng: &mut Rng) -> Vec<u8> {
    connection(rng, &REQUEST_LINES)
}

pub fn responses(rng: &mut Rng) -> Vec<u8> {
    connection(rng, &STATUS_LINES)
}

fn connection(rng: &mut Rng, first_lines: &[&str]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..rng.usize(1..4) {
        let bodies: &[_] = if rng.u8(..6) == 0 {
            &AMBIGUOUS_BODIES
        } else {
            &SOUND_BODIES
        };
        let (line, headers) = (
            rng.choice(first_lines).unwrap(),
            rng.choice(HEADERS).unwrap(),
        );
        bytes.extend(message(line, headers, *rng.choice(bodies).unwrap()));
    }
    for _ in 0..rng.usize(..3) {
        let (at, noise) = (rng.usize(..bytes.len()), *rng.choice(NOISE).unwrap());
        match rng.u8(..3) {
            0 => bytes.insert(at, noise),
            1 => bytes[at] = noise,
            _ => drop(bytes.remove(at)),
        }
    }
    bytes
}
