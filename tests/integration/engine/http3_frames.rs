//! Tests HTTP/3 requests that a client library would not send. The tests write the frames by hand.

use h3::error::Code;
use quinn::{ReadError, ReadToEndError, RecvStream, SendStream};

use super::rig::{Pair, Peer, Rig, soon};
use crate::support::eventually;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
/// A frame type that RFC 9114 section 7.2.8 reserves, and that a receiver must skip.
const RESERVED: u8 = 0x21;

/// Field lines are separated by `|`, and a name from its value by the first `=`.
const GET: &str = ":method=GET|:scheme=https|:authority=a|:path=/";
const POST: &str = ":method=POST|:scheme=https|:authority=a|:path=/";

fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    const FOUR_BYTE_VARINT: u32 = 0x8000_0000;
    let length = u32::try_from(payload.len()).unwrap() | FOUR_BYTE_VARINT;
    [&[kind][..], &length.to_be_bytes(), payload].concat()
}

/// A HEADERS frame whose names and values are all literals (RFC 9204, section 4.5.6).
fn headers(lines: &str) -> Vec<u8> {
    const LITERAL_NAME: u8 = 0x20;
    const LONG_NAME: u8 = 7;
    let mut block = vec![0, 0];
    for line in lines.split('|') {
        let (name, value) = line.split_once('=').unwrap();
        assert!(line.len() < 127, "the lengths must fit one byte");
        let length = name.len() as u8;
        block.push(LITERAL_NAME | length.min(LONG_NAME));
        block.extend(length.checked_sub(LONG_NAME));
        block.extend(name.bytes());
        block.push(value.len() as u8);
        block.extend(value.bytes());
    }
    frame(HEADERS, &block)
}

/// Opens a stream, and sends `frames` in one write. Dropping the sender ends the stream.
async fn begin(client: &Peer, frames: &[u8]) -> (SendStream, RecvStream) {
    let (mut sender, receiver) = soon("a stream", client.quic().open_bi()).await.unwrap();
    sender.write_all(frames).await.unwrap();
    (sender, receiver)
}

async fn send(client: &Peer, frames: &[u8]) -> RecvStream {
    begin(client, frames).await.1
}

async fn read_reply(mut receiver: RecvStream) -> Result<Vec<u8>, ReadToEndError> {
    soon("the end of a reply", receiver.read_to_end(1 << 20)).await
}

async fn replies_with(rig: &Rig, status: u16) -> usize {
    rig.requests(&[&format!("code=\"{status}\"")]).await
}

/// Asserts that the request gets `status`, or a reset with `H3_MESSAGE_ERROR`. RFC 9114 section
/// 4.1.2 allows either. The connection must go on working.
async fn assert_refused(rig: &Rig, client: &mut Peer, frames: &[u8], status: u16) {
    let before = replies_with(rig, status).await;
    match read_reply(send(client, frames).await).await {
        Ok(reply) => {
            assert_eq!(reply.first(), Some(&HEADERS));
            let what = format!("a {status} to be counted");
            let is_counted = async || replies_with(rig, status).await > before;
            soon(&what, eventually(&what, is_counted)).await;
        }
        Err(ReadToEndError::Read(ReadError::Reset(code))) => {
            assert_eq!(code.into_inner(), Code::H3_MESSAGE_ERROR.value());
        }
        Err(error) => panic!("{error}"),
    }
    rig.assert_no_whole_request(client).await;
}

async fn assert_heads_refused(heads: &[String], status: u16) {
    let rig = Rig::start(Pair::HTTP3_TO_HTTP1).await;
    let mut client = rig.client().await;
    for head in heads {
        println!("sending {head:?}");
        assert_refused(&rig, &mut client, &headers(head), status).await;
    }
}

#[tokio::test]
async fn a_header_that_http3_forbids_is_refused() {
    let heads = [
        "connection=keep-alive",
        "keep-alive=5",
        "proxy-connection=keep-alive",
        "transfer-encoding=chunked",
        "upgrade=websocket",
        "te=gzip",
        "X-Upper=1",
        "x a=1",
        "x\"a=1",
        "x-a=1\r\nx-b: 2",
        "x-a=1\x002",
        "content-length=+0",
        "content-length=0|content-length=1",
        "host=other",
        "host=a|host=other",
        ":unknown=1",
    ];
    assert_heads_refused(&heads.map(|lines| format!("{GET}|{lines}")), 400).await;
}

#[tokio::test]
async fn missing_or_broken_pseudo_headers_are_refused() {
    let heads = [
        ":scheme=https|:authority=a|:path=/",
        ":method=GET|:scheme=https|:path=/",
        ":method=GET|:scheme=https|:authority=a",
        ":method=GET|:authority=a|:path=/",
        ":method=GET|:authority=a",
        ":method=GET|:scheme=https|:authority=|:path=/",
        ":method=GET|:scheme=https|:authority=me@a|:path=/",
        ":method=GET|:scheme=https|:authority=a|:path=/a b",
        ":method=GET|:scheme=https|:authority=a|:path=info/x",
        ":method=GET /x|:scheme=https|:authority=a|:path=/",
    ];
    assert_heads_refused(&heads.map(String::from), 400).await;
}

#[tokio::test]
async fn connect_opens_no_tunnel() {
    let heads = [
        ":method=CONNECT|:authority=a:443",
        ":method=CONNECT|:protocol=connect-udp|:scheme=https|:authority=a|:path=/",
    ];
    assert_heads_refused(&heads.map(String::from), 405).await;
    // tagway's settings do not offer WebSockets, so this request is malformed (RFC 9220).
    let websocket = ":method=CONNECT|:protocol=websocket|:scheme=https|:authority=a|:path=/";
    assert_heads_refused(&[websocket.to_owned()], 400).await;
}

#[tokio::test]
async fn the_instance_gets_one_host_one_cookie_line_and_no_body() {
    let rig = Rig::start(Pair::HTTP3_TO_HTTP1).await;
    let client = rig.client().await;
    for host in [":authority=b:81", "host=b:81", ":authority=b:81|host=b:81"] {
        let cookies = "cookie=a=1|x-between=1|cookie=b=2; c=3";
        let head = format!(":method=GET|:scheme=https|:path=/|{host}|{cookies}");
        let receiver = send(&client, &[headers(&head), frame(RESERVED, b"x")].concat()).await;
        let call = rig.instance.next().await;
        let values = |wanted: &str| {
            let named = call.head.fields.iter().filter(|(name, _)| name == wanted);
            Vec::from_iter(named.map(|(_, value)| value.clone()))
        };
        assert_eq!(values("host"), ["b:81"], "{host}");
        assert_eq!(values("cookie"), ["a=1; b=2; c=3"]);
        assert_eq!(call.head.get("transfer-encoding"), None);
        call.answer("200", "served").await;
        assert!(read_reply(receiver).await.unwrap().ends_with(b"served"));
    }
}

mod a_body_that_differs_from_its_length_is_refused {
    pair!(
        a_body_that_differs_from_its_length_is_refused,
        to_http1,
        Http3,
        Http1
    );
    pair!(
        a_body_that_differs_from_its_length_is_refused,
        to_http2,
        Http3,
        Http2
    );
}

async fn a_body_that_differs_from_its_length_is_refused(pair: Pair) {
    let rig = Rig::start(pair).await;
    let mut client = rig.client().await;
    for announced in ["", "|trailer=x-sum"] {
        for (length, body) in [(9, "body"), (9, ""), (2, "body"), (0, "body")] {
            println!("sending {body:?} with a length of {length}{announced}");
            let mut frames = headers(&format!("{POST}|content-length={length}{announced}"));
            if !body.is_empty() {
                frames.extend(frame(DATA, body.as_bytes()));
            }
            assert_refused(&rig, &mut client, &frames, 400).await;
        }
    }
    assert_eq!(rig.ejections().await, 0);
}

#[tokio::test]
async fn empty_reserved_and_thousands_of_small_frames_leave_an_upload_whole() {
    let rig = Rig::start(Pair::HTTP3_TO_HTTP1).await;
    let client = rig.client().await;
    for length in ["", "|content-length=50004"] {
        let frames = [
            frame(RESERVED, b"x"),
            headers(&format!("{POST}{length}")),
            frame(DATA, b""),
            frame(DATA, b"0123456789").repeat(5000),
            frame(DATA, b""),
            frame(RESERVED, b""),
            frame(DATA, b"last"),
            frame(DATA, b""),
        ];
        let receiver = send(&client, &frames.concat()).await;
        let received = rig.instance.next().await.answer("200", "kept").await;
        assert_eq!(received.len(), 50_004);
        assert!(read_reply(receiver).await.unwrap().ends_with(b"kept"));
    }
}

#[tokio::test]
async fn an_upload_that_ends_within_a_frame_never_looks_whole() {
    let rig = Rig::start(Pair::HTTP3_TO_HTTP1).await;
    let client = rig.client().await;
    let mut frames = [headers(POST), frame(DATA, b"partial")].concat();
    frames.truncate(frames.len() - b"ial".len());
    let (sender, _receiver) = begin(&client, &frames).await;
    let mut call = rig.instance.next().await;
    call.expect_part(b"part").await;
    drop(sender);
    assert!(!call.body().await.is_whole);
    rig.log_lines(1).await;
    assert!(!rig.tagway.process.log().contains("panicked"));
    rig.assert_no_whole_request(&mut rig.client().await).await;
}
