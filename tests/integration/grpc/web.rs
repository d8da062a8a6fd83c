//! Tests gRPC-Web calls to a gRPC instance.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;

use super::peers::serve;
use super::publish;
use crate::support::{Request, Tagway};

const BINARY: &str = "application/grpc-web";
const TEXT: &str = "application/grpc-web-text";

fn frame(flag: u8, payload: &str) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&[flag], &length[..], payload.as_bytes()].concat()
}

#[tokio::test]
async fn grpc_web_calls_get_their_trailers_in_the_body() {
    let config = "[filter.web]\ntype = 'grpc_web'\norigins = 'https://app.test'";
    let tagway = Tagway::run().config(config).start().await;
    let address = serve("rpc", None).await.0;
    publish(&tagway, "rpc", "rpc", address, "/ proto=grpc use=web").await;
    let call = |path: &str, kind: &str, body: Vec<u8>| {
        let request = tagway.request(Method::POST, path).body(body);
        request.header("content-type", kind)
    };
    let trailers = frame(0x80, "grpc-status: 0\r\ngrpc-message: done\r\n");

    let request = call("/Split", BINARY, frame(0, "a b")).header("origin", "https://app.test");
    let reply = request.send().await.unwrap();
    let headers = reply.headers().clone();
    assert_eq!(headers["content-type"], BINARY);
    assert_eq!(headers["seen-te"], "trailers");
    assert_eq!(headers["access-control-allow-origin"], "https://app.test");
    let exposed = headers["access-control-expose-headers"].to_str().unwrap();
    assert!(exposed.contains("grpc-status") && exposed.contains("instance"));
    let expected = [frame(0, "a"), frame(0, "b"), trailers.clone()].concat();
    assert_eq!(reply.bytes().await.unwrap(), expected);

    // Each message is padded on its own.
    let text = ["ab", "cde"].map(|message| BASE64_STANDARD.encode(frame(0, message)));
    let reply = call("/Join", TEXT, text.concat().into()).reply().await;
    assert_eq!(reply.header("content-type"), Some(TEXT));
    let groups = reply.body.as_bytes().chunks(4);
    let decoded = groups.flat_map(|group| BASE64_STANDARD.decode(group).unwrap());
    assert_eq!(
        Vec::from_iter(decoded),
        [frame(0, "abcde"), trailers].concat()
    );

    let missing = call("/Missing", BINARY, frame(0, "a")).reply().await;
    assert_eq!(missing.header("grpc-status"), Some("5"));
    let garbled = call("/Join", TEXT, b"!!!!".into()).reply().await;
    assert_eq!(garbled.status, 400);

    for (origin, is_allowed) in [("https://app.test", true), ("https://other.test", false)] {
        let request = tagway.request(Method::OPTIONS, "/Echo");
        let reply = request
            .header("origin", origin)
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "content-type,x-grpc-web")
            .reply()
            .await;
        assert_eq!(reply.status, 200);
        assert_eq!(
            reply.header("access-control-allow-origin"),
            is_allowed.then_some(origin)
        );
    }
}
