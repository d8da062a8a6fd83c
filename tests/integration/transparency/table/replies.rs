//! Rows that test the responses of instances, both well-formed and sloppy.

use super::super::Protocol::{Http1, Http3};
use super::super::aspects::{CLOSED, CONNECTION, INTERIM, REPLY_BODY};
use super::super::row::{Row, row};
use super::{HELLO_IN_CHUNKS, in_chunks, many_headers, noise};

const HINTS: &str = "HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\n\r\n";
const CONTINUE: &str = "HTTP/1.1 100 Continue\r\n\r\n";
const LENGTH: &str = "reply header content-length";
const CODING: &str = "reply header transfer-encoding";

#[rustfmt::skip]
pub fn status_lines() -> Vec<Row> {
    vec![
        row("no reason phrase").status_line("HTTP/1.1 200 "),
        row("no reason phrase and no space").status_line("HTTP/1.1 200"),
        row("a reason phrase of its own").status_line("HTTP/1.1 200 All is\twell (really)"),
        row("a reason phrase in Latin-1").status_line(b"HTTP/1.1 404 Non trouv\xe9"),
        row("two spaces before the status").status_line("HTTP/1.1  200 OK"),
        row("status 299").status_line("HTTP/1.1 299 Odd"),
        row("status 418").status_line("HTTP/1.1 418 I'm a teapot"),
        row("status 500").status_line("HTTP/1.1 500 Oops"),
        row("status 503").status_line("HTTP/1.1 503 Busy\r\nRetry-After: 1"),
        row("status 600").status_line("HTTP/1.1 600 Odd"),
        row("status 999").status_line("HTTP/1.1 999 Request denied"),
        row("status 206").status_line("HTTP/1.1 206 Partial Content\r\nContent-Range: bytes 0-1/9"),
        row("a redirect").status_line("HTTP/1.1 302 Found\r\nLocation: http://app.test:81/a b?é"),
        row("a status of two digits").status_line("HTTP/1.1 20 OK").bad_gateway().stalls_nginx(Http1).neither_peer(),
        row("an HTTP/1.0 reply").status_line("HTTP/1.0 200 OK").closes(),
        row("an HTTP/1.0 reply with keep-alive").status_line("HTTP/1.0 200 OK\r\nConnection: keep-alive"),
        row("an HTTP/1.2 reply").status_line("HTTP/1.2 200 OK"),
        row("an HTTP/2.0 status line").status_line("HTTP/2.0 200 OK"),
        row("a blank line before the status line").status_line("\r\nHTTP/1.1 200 OK\r\nConnection: close").closes()
            .or_refused(502).neither_peer().stalls_nginx(Http1),
        row("a reply that is not HTTP").reply("SSH-2.0-OpenSSH_9.2\r\n").closes().bad_gateway().stalls_nginx(Http1).neither_peer(),
        row("a close in place of a reply").post("hello").reply("").closes().bad_gateway().neither_peer(),
        row("a close within the reply's head").reply("HTTP/1.1 200 OK\r\nX-A: 1").closes().bad_gateway().neither_peer(),
    ]
}

#[rustfmt::skip]
pub fn interim() -> Vec<Row> {
    // nginx takes an interim reply for the final one, except a 103 since 1.29, which it drops.
    let after = |name, heads| row(name).interim(heads).not_nginx().stalls_nginx(Http1);
    vec![
        after("a 103", HINTS),
        after("two 103s", HINTS).interim(HINTS),
        after("a 102", "HTTP/1.1 102 Processing\r\n\r\n"),
        after("a 100 that nobody asked for", CONTINUE).post("hello").any(INTERIM),
        after("a 103 for an HTTP/1.0 client", HINTS).line("GET / HTTP/1.0").removes(INTERIM),
    ]
}

#[rustfmt::skip]
pub fn headers() -> Vec<Row> {
    vec![
        row("Set-Cookie three times").reply_header("Set-Cookie: b=1; Expires=Wed, 21 Oct 2099 07:28:00 GMT\r\nSet-Cookie: a=2\r\nset-cookie: b=3"),
        row("Vary and a challenge twice").reply_header("Vary: A\r\nVary: B\r\nWWW-Authenticate: Basic\r\nWWW-Authenticate: Bearer"),
        row("the instance's Server").reply_header("Server: app/1.0"),
        row("the instance's Date").reply_header("Date: Tue, 15 Nov 1994 08:12:31 GMT"),
        row("caching headers").reply_header("ETag: W/\"a\"\r\nCache-Control: no-transform\r\nExpires: 0\r\nAge: 1\r\nLast-Modified: never"),
        row("a compressed reply that was not asked for").ok("Content-Encoding: br\r\nContent-Length: 50", noise(50)),
        row("a reply header with no value").reply_header("X-A:"),
        row("a reply header with padding and tabs").reply_header("X-A:\t 1\t2 "),
        row("a reply header with Latin-1").reply_header(b"Content-Disposition: attachment; filename=\"gar\xe7on\""),
        row("a reply header with UTF-8").reply_header("X-A: garçon"),
        row("a reply header with a control byte").reply_header("X-A: 1\x012").http1_only().or_refused(502).not_traefik(),
        row("a reply header with NUL").reply_header("X-A: 1\x002").bad_gateway().neither_peer(),
        row("reply names with underscores and dots").reply_header("X_A: 1\r\nX.B: 2"),
        row("a reply name with a space").reply_header("X A: 1").removes("reply header x a").or_refused(502)
            .not_nginx().not_traefik_over(Http3),
        row("a reply name with a bracket").reply_header("X[A]: 1").removes("reply header x[a]").or_refused(502).neither_peer(),
        row("a space before a reply's colon").reply_header("X-A : 1").or_refused(502).not_nginx().not_traefik_over(Http3),
        row("a reply line with no colon").reply_header("X-A").or_refused(502).not_traefik(),
        row("a folded reply header").reply_header("X-A: 1\r\n\t2").or_refused(502).not_nginx(),
        row("a reply with bare LFs").reply("HTTP/1.1 200 OK\nX-A: 1\nContent-Length: 2\n\nok"),
        row("a reply with mixed line ends").reply("HTTP/1.1 200 OK\r\nX-A: 1\nContent-Length: 2\r\n\nok"),
        row("100 reply headers").reply_header(many_headers(100)),
        row("300 reply headers").reply_header(many_headers(300)),
        row("a reply header of 30 KB").reply_header(format!("Content-Security-Policy: {}", "a".repeat(30_000))),
        row("a reply's Connection naming a header").reply_header("Connection: X-Hop\r\nX-Hop: 1").removes("reply header x-hop"),
        row("a reply's Keep-Alive").reply_header("Connection: Keep-Alive\r\nKeep-Alive: timeout=5").removes("reply header keep-alive"),
        row("an offer to upgrade, as Apache makes").reply_header("Upgrade: h2,h2c\r\nConnection: Upgrade").http1_only()
            .removes("reply header upgrade").removes("reply header connection"),
    ]
}

#[rustfmt::skip]
pub fn without_bodies() -> Vec<Row> {
    let head = |name| row(name).method("HEAD");
    vec![
        head("HEAD with a length").ok("Content-Length: 5000000000", ""),
        head("HEAD with chunks announced").reply_chunks(""),
        head("HEAD with no framing").ok("X-A: 1", ""),
        head("HEAD with a stray body").ok("Content-Length: 5", "hello"),
        head("HEAD with stray chunks").reply_chunks("0\r\n\r\n"),
        row("204").reply("HTTP/1.1 204 No Content\r\n\r\n"),
        row("204 with a length of 0").reply("HTTP/1.1 204 No Content\r\nContent-Length: 0\r\n\r\n").any(LENGTH),
        row("204 with a length").reply("HTTP/1.1 204 No Content\r\nContent-Length: 5\r\n\r\n").any(LENGTH),
        row("204 with a stray body").status_line("HTTP/1.1 204 No Content").any(LENGTH),
        row("204 with stray chunks").reply("HTTP/1.1 204 No Content\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"),
        row("205").reply("HTTP/1.1 205 Reset Content\r\nContent-Length: 0\r\n\r\n"),
        row("304").reply("HTTP/1.1 304 Not Modified\r\nETag: \"a\"\r\n\r\n"),
        row("304 with a length").reply("HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n").http1_only().any(LENGTH),
        row("304 with chunks announced").reply("HTTP/1.1 304 Not Modified\r\nTransfer-Encoding: chunked\r\n\r\n"),
        row("304 with a stray body").status_line("HTTP/1.1 304 Not Modified").http1_only().any(LENGTH),
    ]
}

#[rustfmt::skip]
pub fn framing() -> Vec<Row> {
    vec![
        row("an empty reply").ok("Content-Length: 0", ""),
        row("a reply of 1 MB").ok("Content-Length: 1000000", noise(1_000_000)),
        row("a reply's length with leading zeros").ok("Content-Length: 005", "hello"),
        row("a reply with equal lengths").ok("Content-Length: 5\r\nContent-Length: 5", "hello").or_refused(502).not_nginx(),
        row("a reply with lengths that differ").ok("Content-Length: 5\r\nContent-Length: 4", "hello").bad_gateway().neither_peer(),
        row("a reply with a negative length").ok("Content-Length: -1", "hello").closes().bad_gateway().neither_peer(),
        row("a reply longer than its length").ok("Content-Length: 4", "hello"),
        row("a CRLF after a reply").ok("Content-Length: 5", "hello\r\n"),
        row("a reply that ends by close").ok("Connection: close", "hello").closes(),
        row("a reply that ends by close, unannounced").ok("X-A: 1", "hello").closes(),
        row("an empty reply that ends by close").reply("HTTP/1.1 200 OK\r\n\r\n").closes(),
        row("an HTTP/1.0 reply of 1 MB that ends by close").reply([b"HTTP/1.0 200 OK\r\n\r\n", &noise(1_000_000)[..]].concat()).closes(),
        row("a reply in chunks").reply_chunks("2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"),
        row("an empty reply in chunks").reply_chunks("0\r\n\r\n"),
        row("a reply of 1 MB in chunks").reply_chunks(in_chunks(&noise(1_000_000), 70_000)),
        row("a reply in 2000 tiny chunks").reply_chunks(in_chunks(&noise(2_000), 1)).http1_only(),
        row("a reply's chunk extensions").reply_chunks("00A;a=\"b\"\r\n0123456789\r\n0;c\r\n\r\n"),
        row("spaces after a reply's chunk size").reply_chunks("5   \r\nhello\r\n0\r\n\r\n"),
        row("a reply that is Chunked").ok("Transfer-Encoding: Chunked", HELLO_IN_CHUNKS),
        row("a reply with a length and chunks").ok("Content-Length: 3\r\nTransfer-Encoding: chunked", HELLO_IN_CHUNKS)
            .or_refused(502).not_nginx(),
        row("a reply that is chunked twice").ok("Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked", HELLO_IN_CHUNKS)
            .or_refused(502).neither_peer(),
        row("a reply with the identity coding").ok("Transfer-Encoding: identity", "hello").closes()
            .removes(CODING).or_refused(502).neither_peer(),
        // Passing the bytes without their coding would corrupt the body.
        row("a reply with the gzip coding").ok("Transfer-Encoding: gzip, chunked", HELLO_IN_CHUNKS).or_refused(502).neither_peer(),
        row("reply trailers").header("TE: trailers").any("request header te")
            .ok("Trailer: X-Sum\r\nTransfer-Encoding: chunked", "5\r\nhello\r\n0\r\nX-Sum: 1\r\n\r\n"),
        row("reply trailers, unannounced").reply_chunks("5\r\nhello\r\n").later("0\r\nX-Sum: 1\r\nX-B: 2\r\n\r\n"),
        row("reply trailers for an HTTP/1.0 client").line("GET / HTTP/1.0")
            .reply_chunks("5\r\nhello\r\n0\r\nX-Sum: 1\r\n\r\n").removes("reply trailer x-sum"),
        row("a head that comes long before its body").reply_chunks("").later(HELLO_IN_CHUNKS),
        row("an event stream").ok("Content-Type: text/event-stream", "data: 1\n\n").later("data: 2\n\n").closes(),
        row("a reply cut short of its length").ok("Content-Length: 9", "he").later("llo").closes(),
        row("a reply cut within a chunk").reply_chunks("2\r\nhe\r\n").later("9\r\nllo").closes(),
        row("a reply cut before its last chunk").reply_chunks("2\r\nhe\r\n").later("3\r\nllo\r\n").closes(),
        row("a reply with a broken chunk size").reply_chunks("2\r\nhe\r\n").later("zz\r\nllo\r\n0\r\n\r\n"),
        row("a bare LF in a reply's chunks").reply_chunks("2\r\nhe\r\n").later("3\nllo\n0\n\n")
            .expect(REPLY_BODY, "(cut short)").expect(CONNECTION, CLOSED),
    ]
}
