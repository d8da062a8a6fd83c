//! Tests the bounds on HTTP/3 clients, and what becomes of cancelled and broken exchanges.

use bytes::Bytes;
use h3::error::Code;
use quinn::{ConnectionError, RecvStream, SendStream, VarInt};

use super::{Site, outcome, refused};
use crate::support::http3::{Client, Failure, next_part};
use crate::support::{Tagway, eventually_eq, in_time};

/// A HEADERS frame for `https://a/`, from QPACK's static table. The byte after the two zeros is the
/// method.
const GET: &[u8] = b"\x01\x08\x00\x00\xd1\xd7\xc1\x50\x01a";
const POST: &[u8] = b"\x01\x08\x00\x00\xd4\xd7\xc1\x50\x01a";

pub(super) async fn connect(tagway: &Tagway) -> Client {
    let connecting = Client::connect(tagway.listener("websecure"), "shop.test");
    in_time("a handshake", connecting).await.unwrap()
}

async fn send_raw(client: &Client, frames: &[&[u8]]) -> (SendStream, RecvStream) {
    let (mut send, receive) = client.quic().open_bi().await.unwrap();
    send.write_all(&frames.concat()).await.unwrap();
    (send, receive)
}

/// The whole response as text, in which the status and the body can be read.
async fn read_raw(receive: &mut RecvStream) -> String {
    let response = in_time("a response", receive.read_to_end(1 << 20)).await;
    String::from_utf8_lossy(&response.unwrap()).into_owned()
}

fn has_status(response: &str, status: u16) -> bool {
    response.contains(&format!("\x5f\x0a\x03{status}"))
}

#[tokio::test]
async fn frames_are_bounded_and_bad_requests_are_recorded() {
    let site = Site::new();
    let limits = "[limits]\nheader_size = '4KiB'\nheader_timeout = '2s'";
    let (tagway, _puppet) = site.start_http3(limits).await;
    let client = connect(&tagway).await;

    let large = http::Request::get("https://shop.test/").header("x-large", "x".repeat(5000));
    let reply = client.send(large.body(Bytes::new()).unwrap()).await;
    assert_eq!(reply.unwrap().status, 431);
    site.logged(431).await;
    // A head that states 1 GiB is refused before any of it is sent, and one that stalls in time.
    for (frame, status) in [(&b"\x01\xbf\xff\xff\xff"[..], 431), (&GET[..4], 408)] {
        let (_send, mut receive) = send_raw(&client, &[frame]).await;
        assert!(has_status(&read_raw(&mut receive).await, status));
    }

    let unknown = [&b"\x21\x80\x10\x00\x00"[..], &vec![0; 1 << 20]].concat();
    let with_length = b"\x01\x0b\x00\x00\xd4\xd7\xc1\x50\x01a\x54\x013";
    let with_upgrade = b"\x01\x13\x00\x00\xd1\xd7\xc1\x50\x01a\x27\x00upgrade\x01a";
    let cases: [(&[&[u8]], u16, &str); 6] = [
        (&[&unknown, GET], 200, r#""method":"GET""#),
        (
            &[POST, b"\x00\x01a\x00\x00\x00\x01b"],
            200,
            r#""body":"ab""#,
        ),
        (&[POST, b"\x00\x05ab"], 400, "stated length"),
        (&[with_length, b"\x00\x02ab"], 400, "stated length"),
        (&[with_length, b"\x00\x04abcd"], 400, "stated length"),
        (&[with_upgrade], 400, "header is malformed"),
    ];
    for (frames, status, text) in cases {
        let (mut send, mut receive) = send_raw(&client, frames).await;
        send.finish().unwrap();
        let response = read_raw(&mut receive).await;
        let is_expected = has_status(&response, status) && response.contains(text);
        assert!(is_expected, "{status} {text}: {response:?}");
    }
    site.logged(400).await;

    // The end of a GET comes in a later packet than its head, which another request has overtaken.
    let (mut send, mut receive) = send_raw(&client, &[GET]).await;
    assert_eq!(client.get("https://a/").await.unwrap().status, 200);
    send.finish().unwrap();
    let response = read_raw(&mut receive).await;
    assert!(has_status(&response, 200) && !response.contains("chunked"));
}

#[tokio::test]
async fn a_cancel_reaches_the_instance_and_a_broken_response_is_reset() {
    let site = Site::new();
    let (tagway, puppet) = site.start_http3("[limits]\nhttp2_streams = 1").await;
    let client = connect(&tagway).await;
    let open = async || {
        let head = http::Request::get("https://shop.test/held").body(());
        let (mut upload, download) = client.open(head.unwrap()).await.unwrap();
        upload.finish().await.unwrap();
        (download, puppet.accept().await)
    };

    let (mut download, mut instance) = open().await;
    let second_stream = futures::FutureExt::now_or_never(client.quic().open_bi());
    assert!(second_stream.is_none());
    download.stop_sending(Code::H3_REQUEST_CANCELLED);
    drop(download);
    assert_eq!(instance.next_request().await, None);
    assert_eq!(site.logged(499).await["path"], "/held");

    let (mut download, mut instance) = open().await;
    instance
        .send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n")
        .await;
    assert_eq!(download.recv_response().await.unwrap().status(), 200);
    assert_eq!(next_part(&mut download).await.unwrap().unwrap(), "ab");
    drop(instance);
    let error = next_part(&mut download).await.unwrap_err().to_string();
    assert!(error.contains("H3_INTERNAL_ERROR"), "{error}");
}

#[tokio::test]
async fn a_client_that_keeps_resetting_its_requests_is_sent_away() {
    let site = Site::new();
    let (tagway, _puppet) = site.start_http3("").await;
    let client = connect(&tagway).await;
    for _ in 0..1500 {
        let (mut send, _receive) = send_raw(&client, &[&GET[..4]]).await;
        send.reset(VarInt::from_u32(0x10c)).unwrap();
    }
    eventually_eq("a GOAWAY", async || client.has_goaway(), true).await;
    let other = connect(&tagway).await;
    assert_eq!(other.get("https://a/").await.unwrap().status, 200);
}

#[tokio::test]
async fn only_a_connection_without_requests_is_idle() {
    let site = Site::new();
    let (tagway, puppet) = site.start_http3("[limits]\nidle_timeout = '3s'").await;
    let waiting = site.aioquic(&tagway, &["shop.test", "/held", "--idle-timeout", "2"]);
    let answer_after_another_has_timed_out = async {
        let mut instance = puppet.accept().await;
        let idle = connect(&tagway).await;
        let closed = in_time("the idle timeout", idle.quic().closed()).await;
        let ConnectionError::ApplicationClosed(close) = closed else {
            panic!("{closed}");
        };
        assert_eq!(Code::H3_NO_ERROR, close.error_code.into_inner());
        assert!(idle.has_goaway());
        instance.answer().await;
    };
    let (report, ()) = tokio::join!(waiting, answer_after_another_has_timed_out);
    assert_eq!(outcome(&report), "200", "{report}");
}

#[tokio::test]
async fn unfinished_handshakes_bring_retries_and_leave_the_limit_to_real_clients() {
    let site = Site::new();
    let limits = "[limits]\nconnections = 4\nheader_timeout = '60s'";
    let (tagway, _puppet) = site.start_http3(limits).await;
    let args = ["shop.test", "/", "--abandon", "70"];
    let report = site.aioquic(&tagway, &args).await;
    assert_eq!(outcome(&report), "200", "{report}");
    assert_eq!(report["retried"], true);
    assert!(tagway.metric_sum("quic_retries_total", &[]).await >= 7.0);
    site.curl(&tagway, "shop.test", &[]).await.success();
    assert_eq!(refused(&tagway, "connections").await, 0.0);

    let mut clients = Vec::new();
    let failure = loop {
        match Client::connect(tagway.listener("websecure"), "shop.test").await {
            Ok(client) => clients.push(client),
            Err(failure) => break failure,
        }
        assert!(clients.len() <= 4);
    };
    assert!(matches!(failure, Failure::Lost(cause) if cause.contains("refused")));
    assert_eq!(tagway.series("tagway_connections").await, Some(4.0));
    assert!(refused(&tagway, "connections").await >= 1.0);
}
