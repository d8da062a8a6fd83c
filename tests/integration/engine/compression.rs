//! Tests the `compress` filter: when it compresses a response, with which coding, and how promptly.

use std::io::Read;

use super::rig::{Head, Pair, Rig};

const CODINGS: [&str; 3] = ["gzip", "br", "zstd"];
const GZIP: &str = "accept-encoding: gzip";
const HTML: &str = "200\ncontent-type: text/html";

for_every_pair!(each_part_of_a_stream_is_flushed);

async fn start(pair: Pair) -> Rig {
    Rig::with(pair, "[filter.zip]\ntype = 'compress'", "use=zip").await
}

/// Returns as much as can be decoded, and whether `coded` is complete.
fn decode(coding: &str, coded: &[u8]) -> (String, bool) {
    let mut decoder: Box<dyn Read> = match coding {
        "gzip" => Box::new(flate2::read::GzDecoder::new(coded)),
        "br" => Box::new(brotli::Decompressor::new(coded, 4096)),
        "zstd" => Box::new(zstd::Decoder::new(coded).unwrap()),
        other => panic!("an unknown coding: {other}"),
    };
    let mut plain = Vec::new();
    let is_complete = decoder.read_to_end(&mut plain).is_ok();
    (String::from_utf8(plain).unwrap(), is_complete)
}

/// The reply's head at the client. Asserts that the body is the instance's, under any coding added.
async fn fetch(rig: &Rig, request_fields: &str, reply: &str) -> Head {
    let page = "word ".repeat(1000);
    let (mut client, call) = rig.ask(&format!("GET /\n{request_fields}")).await;
    call.answer(reply, &page).await;
    let (head, body) = (client.reply().await, client.body().await);
    match head.get("content-encoding") {
        Some(coding) if !reply.contains("content-encoding") => {
            let (plain, is_complete) = decode(coding, &body.bytes);
            assert!(plain == page, "{coding} changed the page");
            assert!(is_complete, "the {coding} stream has no end");
        }
        _ => assert!(body.is_whole && body.bytes == page.as_bytes(), "{head:?}"),
    }
    head
}

async fn each_part_of_a_stream_is_flushed(pair: Pair) {
    let rig = start(pair).await;
    let parts = ["1\n".into(), "long ".repeat(20_000), "3\n".into()];
    for (coding, kind) in CODINGS
        .into_iter()
        .zip(["text/html", "application/json", "text/plain"])
    {
        let request = format!("GET /\naccept-encoding: {coding}");
        let (mut client, mut call) = rig.ask(&request).await;
        call.begin(&format!("200\ncontent-type: {kind}"));
        let (mut sent, mut coded) = (String::new(), Vec::new());
        for part in &parts {
            call.send_part(part.as_bytes());
            if sent.is_empty() {
                assert_eq!(client.reply().await.get("content-encoding"), Some(coding));
            }
            sent += part;
            while decode(coding, &coded).0 != sent {
                coded.extend(client.part().await.unwrap().unwrap());
            }
        }
        call.end("");
        call.keep();
        coded.extend(client.body().await.bytes);
        assert!(decode(coding, &coded) == (sent, true), "{coding}");
    }
}

#[tokio::test]
async fn the_coding_follows_the_weights_in_accept_encoding() {
    let rig = start(Pair::HTTP1).await;
    let offers: [(&str, &[&str]); 16] = [
        ("gzip", &["gzip"]),
        ("GZip", &["gzip"]),
        ("deflate, br", &["br"]),
        ("gzip;q=0.001", &["gzip"]),
        ("gzip;q=0.5, zstd;q=0.9, br;q=0.7", &["zstd"]),
        ("br;q=0.9, gzip", &["gzip"]),
        ("br;q=0, gzip", &["gzip"]),
        ("br;q=0\naccept-encoding: gzip", &["gzip"]),
        ("gzip;q=0, identity", &["none"]),
        ("gzip ; Q=0.000", &["none"]),
        ("identity", &["none"]),
        ("", &["none"]),
        ("*", &CODINGS),
        ("*, gzip;q=0, zstd;q=0", &["br"]),
        ("*;q=0, gzip", &["gzip"]),
        ("*;q=0, identity", &["none"]),
    ];
    for (offer, allowed) in offers {
        let head = fetch(&rig, &format!("accept-encoding: {offer}"), HTML).await;
        let used = head.get("content-encoding").unwrap_or("none");
        assert!(allowed.contains(&used), "{offer:?} gave {used}");
    }
}

#[tokio::test]
async fn no_transform_on_the_request_or_the_reply_is_honoured() {
    let rig = start(Pair::HTTP1).await;
    for (directives, coding) in [
        ("no-cache", Some("gzip")),
        ("no-transform", None),
        ("max-age=5, No-Transform", None),
        ("no-cache\ncache-control: no-transform", None),
    ] {
        let field = format!("cache-control: {directives}");
        let head = fetch(&rig, GZIP, &format!("{HTML}\n{field}")).await;
        assert_eq!(head.get("content-encoding"), coding, "reply {field}");
        let head = fetch(&rig, &format!("{GZIP}\n{field}"), HTML).await;
        assert_eq!(head.get("content-encoding"), coding, "request {field}");
    }
}

#[tokio::test]
async fn event_streams_ranges_and_coded_replies_are_left_alone() {
    let rig = start(Pair::HTTP1).await;
    let range = "206\ncontent-type: text/html\ncontent-range: bytes 0-4999/9000";
    for (request, reply) in [
        ("accept: */*", "200\ncontent-type: text/event-stream"),
        ("", "200\ncontent-type: Text/Event-Stream; charset=utf-8"),
        ("range: bytes=0-4999", range),
        ("", range),
        ("", "200\ncontent-type: text/html\ncontent-encoding: br"),
        ("", "200\ncontent-type: text/html\ncontent-encoding: gzip"),
    ] {
        let reply = format!("{reply}\netag: \"1\"");
        let head = fetch(&rig, &format!("{GZIP}\n{request}"), &reply).await;
        let sent = Head::parse(&reply);
        for name in ["content-encoding", "etag"] {
            assert_eq!(head.get(name), sent.get(name), "{reply:?}");
        }
    }
}

/// The uncompressed variant needs `Vary` too, or a cache would give it to every client.
#[tokio::test]
async fn a_reply_that_may_be_coded_varies_by_accept_encoding() {
    let rig = start(Pair::HTTP1).await;
    for offer in [GZIP, "accept-encoding: identity", ""] {
        let head = fetch(&rig, offer, HTML).await;
        assert!(head.lists("vary", "accept-encoding"), "{offer:?}: {head:?}");
        let head = fetch(&rig, offer, &format!("{HTML}\nvary: Cookie")).await;
        assert!(head.lists("vary", "accept-encoding"), "{offer:?}: {head:?}");
        assert!(head.lists("vary", "cookie"), "{offer:?}: {head:?}");
    }
}

#[tokio::test]
async fn a_strong_etag_becomes_weak_when_the_reply_is_coded() {
    let rig = start(Pair::HTTP1).await;
    for (offer, sent, expected) in [
        (GZIP, r#""1""#, r#"W/"1""#),
        (GZIP, r#"W/"1""#, r#"W/"1""#),
        ("", r#""1""#, r#""1""#),
    ] {
        let head = fetch(&rig, offer, &format!("{HTML}\netag: {sent}")).await;
        assert_eq!(head.get("etag"), Some(expected), "{offer:?}");
    }
}
