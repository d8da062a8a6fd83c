//! Rows that test connections: reuse, pipelining, half-closes, early responses and upgrades.

use super::super::aspects::REQUESTS;
use super::super::row::{Row, row};
use super::{HELLO_IN_CHUNKS, in_chunks, noise};

#[rustfmt::skip]
pub fn reuse() -> Vec<Row> {
    vec![
        row("three requests in turn").then().post("hello").then(),
        row("a request after an upload in chunks").post_chunks(HELLO_IN_CHUNKS).then(),
        row("a request after a HEAD").method("HEAD").ok("Content-Length: 5", "").then(),
        row("a request after a 404").status_line("HTTP/1.1 404 Not Found").then(),
        row("a request for another host").then().host("other.test"),
        row("a POST after the instance has closed").reply_header("Connection: close").closes().then().post("hello"),
        row("the client says close").header("Connection: close"),
        row("the client says Close, in a list").header("Connection: X-Hop, Close"),
        row("the client says close, and gets chunks").header("Connection: close").reply_chunks(HELLO_IN_CHUNKS),
        row("the instance says close, and does not").reply_header("Connection: close"),
        row("pipelined GETs").then().then().pipelined(),
        row("pipelined uploads").post("hello").then().post_chunks(HELLO_IN_CHUNKS).then().pipelined(),
        row("pipelined, with a HEAD").method("HEAD").ok("Content-Length: 5", "").then().pipelined(),
        row("pipelined, behind a large reply").ok("Content-Length: 500000", noise(500_000)).then().pipelined(),
        row("pipelined, ending with close").then().header("Connection: close").pipelined(),
        (1..20).fold(row("pipelined, twenty deep"), |row, _| row.then()).pipelined(),
        row("a CRLF after a POST").post("hello").bytes("\r\n").http1_only(),
        row("a CRLF after a POST, then a POST").post("hello").bytes("\r\n").then().post("again").http1_only(),
        row("a CRLF after a POST, pipelined").post("hello").bytes("\r\n").then().pipelined(),
        row("a CRLF after chunks").post_chunks(HELLO_IN_CHUNKS).bytes("\r\n").http1_only(),
        row("a CRLF after a GET").bytes("\r\n").http1_only(),
        row("a half-close after a GET").half_closes().neither_peer()
            .on_purpose("the peers answer only if the reply comes before they see the half-close"),
        row("a half-close within an upload").post_framed("Content-Length: 9", "hello").half_closes()
            .expect(REQUESTS, "0").neither_peer(),
        row("a half-close between chunks").post_chunks("5\r\nhello\r\n").half_closes()
            .expect(REQUESTS, "0").neither_peer(),
    ]
}

#[rustfmt::skip]
pub fn early_replies() -> Vec<Row> {
    let too_large = "HTTP/1.1 413 Content Too Large\r\nConnection: close";
    vec![
        row("an early 413 to a large upload").post(noise(4_000_000)).early().status_line(too_large),
        row("an early 413 to a large upload in chunks").post_chunks(in_chunks(&noise(4_000_000), 50_000)).early().status_line(too_large),
        row("an early 401 that keeps the connection").post(noise(4_000_000)).early().status_line("HTTP/1.1 401 Unauthorized"),
        row("an early 200 to a large upload").post(noise(4_000_000)).early(),
    ]
}

#[rustfmt::skip]
pub fn upgrades() -> Vec<Row> {
    let asks = |name, protocol| row(name).header(format!("Connection: Upgrade\r\nUpgrade: {protocol}"));
    let switch = |protocol, behind| {
        format!("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {protocol}\r\n\r\n{behind}")
    };
    let key = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13";
    let websocket = |name| asks(name, "websocket").header(key).reply(switch("websocket", ""));
    vec![
        websocket("a WebSocket"),
        asks("a WebSocket with capitals", "WebSocket").header(key).reply(switch("WebSocket", "")),
        row("a WebSocket as Firefox asks").header("Connection: keep-alive, Upgrade\r\nUpgrade: websocket")
            .header(key).reply(switch("websocket", "")),
        websocket("bytes behind a 101").reply(switch("websocket", "welcome ")),
        websocket("bytes behind an upgrade request").bytes("first "),
        websocket("bytes behind both heads of an upgrade").bytes("first ").reply(switch("websocket", "welcome ")),
        websocket("an upgrade that is declined").status_line("HTTP/1.1 403 Forbidden"),
        websocket("an upgrade that is ignored, then a GET").status_line("HTTP/1.1 200 OK").then(),
        asks("an upgrade to SPDY, as kubectl asks", "SPDY/3.1").post("").reply(switch("SPDY/3.1", "")),
        asks("an upgrade by POST, as Tailscale asks", "tailscale-control-protocol").method("POST")
            .reply(switch("tailscale-control-protocol", "welcome ")),
        asks("an upgrade to tcp, as Docker asks", "tcp").post("").reply(switch("tcp", "")),
        row("an upgrade to h2c").header("Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk")
            .removes("request header upgrade").removes("request header connection").removes("request header http2-settings")
            .on_purpose("requests in an h2c tunnel would pass by routes and guards"),
        row("Upgrade that Connection does not name").header("Upgrade: websocket").removes("request header upgrade"),
        row("a 101 that nobody asked for").reply(switch("websocket", "")).closes().http1_only().bad_gateway().neither_peer(),
    ]
}
