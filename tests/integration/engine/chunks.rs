//! Tests chunk framing that two parsers could read differently, which is how requests are smuggled.

use super::rig::{Pair, Rig, Socket};

const HEAD: &str = "POST /upload HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";
const SMUGGLED: &str = "GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n";

for_both_instances!(
    malformed_framing_that_comes_with_the_head_is_400,
    malformed_framing_within_an_upload_is_400,
    unusual_framing_is_decoded_and_not_passed_on,
);

/// Each case's name, and the rest of a body that a lenient parser would take as whole.
fn malformed() -> Vec<(&'static str, String)> {
    let huge = "x".repeat(200_000);
    let cases = [
        ("a bare LF after the size", "2\nhi\r\n0\r\n\r\n"),
        ("a bare LF after the data", "2\r\nhi\n0\r\n\r\n"),
        ("a bare LF in an extension", "2;a\nb\r\nhi\r\n0\r\n\r\n"),
        ("a bare LF after the last size", "0\n\r\n"),
        ("a bare LF at the end", "0\r\n\n"),
        ("a bare CR after the size", "2\rhi\r\n0\r\n\r\n"),
        ("an empty size", "\r\n\r\n"),
        ("an extension with no size", ";a\r\n\r\n"),
        (
            "a size that wraps to 2",
            "10000000000000002\r\nhi\r\n0\r\n\r\n",
        ),
        ("a size that wraps to 0", "10000000000000000\r\n\r\n"),
        ("a signed size", "+2\r\nhi\r\n0\r\n\r\n"),
        ("a size with a prefix", "0x2\r\nhi\r\n0\r\n\r\n"),
        ("a space before the size", " 2\r\nhi\r\n0\r\n\r\n"),
        ("no CRLF after the data", "2\r\nhi0\r\n\r\n"),
        ("other bytes for that CRLF", "2\r\nhiXX0\r\n\r\n"),
        ("no CRLF at the end", "0\r\n"),
        ("a huge extension", &format!("2;{huge}\r\nhi\r\n0\r\n\r\n")),
    ];
    cases
        .map(|(what, rest)| (what, format!("{rest}{SMUGGLED}")))
        .into()
}

async fn expect_refusal(client: &mut Socket) {
    client.reply().await.0.assert_own(400);
    client.expect_close().await;
}

async fn malformed_framing_that_comes_with_the_head_is_400(pair: Pair) {
    let rig = Rig::start(pair).await;
    // The instance may get the start of an upload, or nothing.
    let watch = async {
        loop {
            let mut call = rig.instance.next().await;
            if call.head.start == "GET /last" {
                break call.answer("200", "").await;
            }
            assert_eq!(call.head.start, "POST /upload");
            assert!(!call.body().await.is_whole, "the instance got it whole");
        }
    };
    let send = async {
        for (what, rest) in malformed() {
            println!("sending {what}");
            let mut client = rig.socket().await;
            client.write([HEAD, &rest].concat());
            expect_refusal(&mut client).await;
        }
        rig.assert_records(&vec![400; malformed().len()]).await;
        let mut client = rig.client().await;
        client.send("GET /last", b"");
        client.success().await;
    };
    tokio::join!(watch, send);
}

async fn malformed_framing_within_an_upload_is_400(pair: Pair) {
    let rig = Rig::with_peer(pair, "", "").await;
    for (what, rest) in malformed() {
        println!("sending {what}");
        let mut client = rig.socket().await;
        client.write([HEAD, "4\r\ngood\r\n"].concat());
        let mut call = rig.instance.next().await;
        assert_eq!(call.head.start, "POST /upload");
        call.expect_part(b"good").await;
        client.write(rest);
        assert!(!call.body().await.is_whole, "the instance got it whole");
        expect_refusal(&mut client).await;
    }
    rig.assert_records(&vec![400; malformed().len()]).await;
    assert_eq!(rig.ejections().await, 0);
}

/// The instance here takes nothing but a plain size on a chunk's line.
async fn unusual_framing_is_decoded_and_not_passed_on(pair: Pair) {
    let rig = Rig::start(pair).await;
    let mut client = rig.socket().await;
    for body in [
        "A\r\n0123456789\r\n0\r\n\r\n",
        "00a\r\n0123456789\r\n000\r\n\r\n",
        "5;a=b;c\r\n01234\r\n5;d=\"e;f\"\r\n56789\r\n0;g\r\n\r\n",
    ] {
        client.write([HEAD, body].concat());
        let call = rig.instance.next().await;
        assert_eq!(call.answer("200", "stored").await, "0123456789");
        assert_eq!(client.reply().await.1, "stored");
    }
}
