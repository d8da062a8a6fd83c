//! Rows that test how request bodies are framed and asked for.

use super::super::Protocol::{Http2, Http3};
use super::super::aspects::{CONNECTION, INTERIM};
use super::super::row::{Row, row};
use super::{HELLO_IN_CHUNKS, in_chunks, noise};

const AMBIGUOUS: &str = "another reader could find the request's end elsewhere";
const TRAILERS: &str = "both peers drop a request's trailers, which may hold its checksum";

#[rustfmt::skip]
pub fn lengths() -> Vec<Row> {
    let hello = |name, framing| row(name).post_framed(framing, "hello").http1_only();
    vec![
        row("a small upload").post("hello"),
        row("an empty upload").post(""),
        row("an upload of 1 MB").post(noise(1_000_000)),
        row("an upload that looks like a request").post("GET /x HTTP/1.1\r\nHost: a\r\n\r\n"),
        row("a compressed upload").header("Content-Encoding: gzip").post(noise(100)),
        hello("a length with leading zeros", "Content-Length: 0005"),
        hello("a length with padding", "Content-Length:   5  "),
        hello("equal lengths on two lines", "Content-Length: 5\r\nContent-Length: 5").or_refused(400).not_nginx(),
        hello("equal lengths in a list", "Content-Length: 5, 5").or_refused(400).neither_peer(),
        hello("lengths that differ", "Content-Length: 5\r\nContent-Length: 4").refused_and_closed().neither_peer(),
        hello("a length with a plus", "Content-Length: +5").refused_and_closed().neither_peer(),
        hello("a negative length", "Content-Length: -5").refused_and_closed().neither_peer(),
        hello("a length in hex", "Content-Length: 0x5").refused_and_closed().neither_peer(),
        hello("an empty length", "Content-Length:").refused_and_closed().neither_peer(),
        hello("a length past 64 bits", "Content-Length: 18446744073709551621").refused_and_closed().neither_peer(),
        row("a length and chunks").header("Content-Length: 5").post_chunks(HELLO_IN_CHUNKS)
            .refused_and_closed().on_purpose(AMBIGUOUS).not_nginx(),
    ]
}

#[rustfmt::skip]
pub fn chunks() -> Vec<Row> {
    let spelled = |name, chunks| row(name).post_chunks(chunks).http1_only();
    let coded = |name, coding| row(name).post_framed(coding, HELLO_IN_CHUNKS).http1_only();
    vec![
        row("an upload in chunks").post_chunks("2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"),
        row("an empty upload in chunks").post_chunks("0\r\n\r\n"),
        row("an upload of 1 MB in chunks").post_chunks(in_chunks(&noise(1_000_000), 70_000)),
        row("an upload in 2000 tiny chunks").post_chunks(in_chunks(&noise(2_000), 1)).http1_only(),
        spelled("chunk sizes in either case", "A\r\n0123456789\r\nb\r\n0123456789a\r\n0\r\n\r\n"),
        spelled("chunk sizes with leading zeros", "00000005\r\nhello\r\n000\r\n\r\n"),
        spelled("chunk extensions", "5;a=b;c\r\nhello\r\n0;d=e\r\n\r\n"),
        spelled("a quoted chunk extension", "5;a=\"b; c\"\r\nhello\r\n0\r\n\r\n"),
        spelled("a space after a chunk size", "5 \r\nhello\r\n0 \r\n\r\n"),
        spelled("a tab after a chunk size", "5\t\r\nhello\r\n0\r\n\r\n"),
        spelled("a space before a chunk extension", "5 ;a=b\r\nhello\r\n0\r\n\r\n").not_traefik(),
        row("request trailers").header("Trailer: X-Sum").post_chunks("5\r\nhello\r\n0\r\nX-Sum: 1\r\n\r\n")
            .expect("request trailer x-sum", "1").on_purpose(TRAILERS).not_nginx(),
        row("request trailers, unannounced").post_chunks("5\r\nhello\r\n0\r\nX-Sum: 1\r\n\r\n")
            .expect("request trailer x-sum", "1").on_purpose(TRAILERS).not_nginx(),
        coded("Chunked with a capital", "Transfer-Encoding: Chunked"),
        coded("chunked twice", "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked")
            .refused_and_closed().or_refused(501).neither_peer(),
        coded("an upload with the gzip coding", "Transfer-Encoding: gzip, chunked")
            .refused_and_closed().or_refused(501).neither_peer(),
        row("chunks in HTTP/1.0").post_chunks(HELLO_IN_CHUNKS).line("POST / HTTP/1.0")
            .refused_and_closed().on_purpose(AMBIGUOUS).not_nginx(),
        spelled("a bare LF after a chunk size", "5\nhello\r\n0\r\n\r\n")
            .refused_and_closed().on_purpose(AMBIGUOUS).neither_peer(),
        spelled("a bare LF after a chunk", "5\r\nhello\n0\r\n\r\n")
            .refused_and_closed().on_purpose(AMBIGUOUS).neither_peer(),
        spelled("a bare LF in a chunk extension", "5;a\nhello\r\n0\r\n\r\n")
            .refused_and_closed().on_purpose(AMBIGUOUS).neither_peer(),
        spelled("an empty chunk size", "\r\n\r\n").refused_and_closed().neither_peer(),
        spelled("a chunk size with 0x", "0x5\r\nhello\r\n0\r\n\r\n").refused_and_closed().neither_peer(),
        spelled("a chunk size past 64 bits", "10000000000000005\r\nhello\r\n0\r\n\r\n").refused_and_closed().neither_peer(),
        spelled("a chunk longer than its size", "4\r\nhello\r\n0\r\n\r\n").refused_and_closed().neither_peer(),
    ]
}

#[rustfmt::skip]
pub fn expectations() -> Vec<Row> {
    vec![
        row("Expect, and waiting").post("hello").awaits_continue().stalls_nginx(Http2),
        row("Expect, with 1 MB").post(noise(1_000_000)).awaits_continue().stalls_nginx(Http2),
        row("Expect, with chunks").post_chunks(HELLO_IN_CHUNKS).awaits_continue().stalls_nginx(Http2),
        row("Expect, which the instance ignores").post("hello").awaits_continue().sends_no_continue()
            .stalls_nginx(Http2).not_traefik_over(Http3),
        row("Expect, which both ends ignore").post("hello").header("Expect: 100-Continue").any(INTERIM)
            .on_purpose("RFC 9110 section 10.1.1 asks for no 100 once the body has come"),
        row("Expect, with an empty body").post("").header("Expect: 100-continue").any(INTERIM),
        row("Expect, in HTTP/1.0").line("POST / HTTP/1.0").body("hello").header("Expect: 100-continue"),
        row("Expect, answered by a 401").post("hello").awaits_continue().early()
            .status_line("HTTP/1.1 401 Unauthorized").any(INTERIM),
        row("Expect, of something unknown").post("hello").header("Expect: magic").http1_only()
            .any(CONNECTION).or_refused(417).not_traefik(),
    ]
}
