//! Tests grpcurl, h2load, curl and a WebSocket library through a TLS listener.

use std::process::Command;

use axum::Router;
use axum::routing::get;
use futures::{SinkExt, StreamExt};
use serde_json::{Deserializer, Value, json};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;
use tokio_tungstenite::tungstenite::Message;

use super::Site;
use crate::grpc::{peers, publish};
use crate::support::{App, Backend, Outcome, Port, Tagway, eventually, in_time, tool};

const PROTO: &str = "syntax = 'proto3';
message Words { repeated string words = 1; }
service Unary { rpc Echo(Words) returns (Words); rpc Missing(Words) returns (Words); }
service Streams {
  rpc Echo(stream Words) returns (stream Words);
  rpc Join(stream Words) returns (Words);
  rpc Twice(Words) returns (stream Words);
}
service Dead { rpc Echo(Words) returns (Words); }
service Guarded { rpc Echo(Words) returns (Words); }";

/// Sends one message for each word.
async fn grpcurl(site: &Site, tagway: &Tagway, tls: bool, method: &str, words: &[&str]) -> Outcome {
    let (listener, security) = if tls {
        ("websecure", "-cacert=ca.pem")
    } else {
        ("web", "-plaintext")
    };
    let messages: String = words
        .iter()
        .map(|word| json!({"words": [word]}).to_string())
        .collect();
    let mut grpcurl = Command::new(tool("grpcurl"));
    grpcurl.env_clear().current_dir(site.folder.path());
    grpcurl.args([
        security,
        "-authority=shop.test",
        "-proto=words.proto",
        "-d",
        &messages,
    ]);
    grpcurl
        .arg(tagway.listener(listener).to_string())
        .arg(method);
    Outcome::of(grpcurl).await
}

#[tokio::test]
async fn grpcurl_makes_every_kind_of_call_and_understands_our_errors() {
    let (site, closed) = (Site::new(), Port::reserve());
    site.write("words.proto", PROTO);
    let tagway = site.start("h2c = true").await;
    let (live, _) = peers::serve("rpc", None).await;
    for (name, address, route) in [
        ("rpc", live, "shop.test/ proto=grpc"),
        ("dead", closed.address(), "shop.test/Dead proto=grpc"),
        (
            "guarded",
            live,
            "shop.test/Guarded proto=grpc deny=127.0.0.1",
        ),
    ] {
        publish(&tagway, name, name, address, route).await;
    }
    for tls in [true, false] {
        for (method, words, replies) in [
            ("Unary/Echo", &["a"][..], json!([["a"]])),
            ("Streams/Twice", &["a"], json!([["a"], ["a"]])),
            ("Streams/Join", &["a", "b"], json!([["a", "b"]])),
            ("Streams/Echo", &["a", "b"], json!([["a"], ["b"]])),
        ] {
            let printed = grpcurl(&site, &tagway, tls, method, words).await.success();
            let messages = Deserializer::from_str(&printed).into_iter::<Value>();
            let got: Value = messages
                .map(|message| message.unwrap()["words"].take())
                .collect();
            assert_eq!(got, replies, "{method}");
        }
        for (method, error) in [
            ("Unary/Missing", "NotFound"),
            (
                "Dead/Echo",
                "Unavailable\n  Message: tagway: the backend refused",
            ),
            (
                "Guarded/Echo",
                "PermissionDenied\n  Message: tagway: not from",
            ),
        ] {
            let outcome = grpcurl(&site, &tagway, tls, method, &["a"]).await;
            assert!(outcome.stderr.contains(error), "{outcome:?}");
        }
    }
}

#[tokio::test]
async fn h2load_loses_no_request_across_a_deploy() {
    let site = Site::new();
    let tagway = site.start("").await;
    // The old instance holds its requests, so the deploy falls within the run at any speed.
    let (release, released) = watch::channel(false);
    let held = get(async move || drop(released.clone().wait_for(|go| *go).await));
    let old = Backend::with_routes("old", Router::new().route("/load", held));
    let new = Backend::start("new");
    tagway.publish("load", &old, &["tagway.route=/load"]).await;

    let mut h2load = Command::new(tool("h2load"));
    h2load.args([
        "--requests=2000",
        "--clients=4",
        "--max-concurrent-streams=8",
    ]);
    h2load.arg(format!("https://{}/load", tagway.listener("websecure")));
    let deploy = async {
        let all_held = async || tagway.instances("load").await[0]["in_flight"] == 32;
        eventually("every stream to be in flight", all_held).await;
        tagway.publish("load", &new, &["tagway.route=/load"]).await;
        tagway.deregister("load", "old").await;
        tagway.wait_for_instances("load", 1).await;
        release.send_replace(true);
    };
    let report = tokio::join!(Outcome::of(h2load), deploy).0.success();
    for line in ["protocol: h2", "2000 succeeded, 0 failed", "2000 2xx"] {
        assert!(report.contains(line), "{report}");
    }
    assert_eq!((old.replies(), new.replies()), (32, 1968));
}

#[tokio::test]
async fn a_websocket_passes_through_tls_and_outlives_its_instances_registration() {
    let (site, app) = (Site::new(), App::start("chat", &[]).await);
    let tagway = site.start("").await;
    publish(&tagway, "chat", "chat", app.address(), "/chat").await;
    let socket = TcpStream::connect(tagway.listener("websecure"))
        .await
        .unwrap();
    let secured =
        TlsConnector::from(site.client_config()).connect("shop.test".try_into().unwrap(), socket);
    let opened = tokio_tungstenite::client_async("wss://shop.test/chat", secured.await.unwrap());
    let (mut chat, _) = in_time("a WebSocket", opened).await.unwrap();
    let mut assert_echo = async |message: Message| {
        chat.send(message.clone()).await.unwrap();
        assert_eq!(
            in_time("an echo", chat.next()).await.unwrap().unwrap(),
            message
        );
    };
    assert_echo(Message::text("hello")).await;
    tagway.deregister("chat", "chat").await;
    tagway.wait_for_instances("chat", 0).await;
    assert_echo(Message::binary(vec![7; 200_000])).await;
}

#[tokio::test]
async fn guards_and_header_filters_hold_over_http2() {
    let site = Site::new();
    site.write("staff", "ann:$apr1$abcdefgh$tPMe7lknrFZeX55XJF00t0:a comment\nbob:{SHA}0nofEXcSAJSXFLGvmfBIpBb11vQ=\n");
    let config = format!(
        "filter.staff = {{ type = 'basic_auth', file = {:?} }}
        filter.edit = {{ type = 'headers', request = {{ X-Key = 'ours' }}, response = {{ X-Frame = 'no' }} }}
        [[route]]\nmatch = 'shop.test/'\nservice = 'app'\nuse = 'staff,edit'
        [[route]]\nmatch = 'shop.test/admin'\nservice = 'app'\ndeny = '127.0.0.1'",
        site.path("staff")
    );
    let tagway = site.start(&config).await;
    for (args, status) in [
        (&["--user", "ann:wrong"], "HTTP/2 401"),
        (&["--request-target", "/x/%2e%2e/admin"], "HTTP/2 403"),
        (&["--request-target", "/admin%2fx"], "HTTP/2 400"),
    ] {
        let reply = site.curl(&tagway, "shop.test", args).await.stdout;
        assert!(reply.starts_with(status), "{args:?}: {reply}");
    }
    for user in ["ann", "bob"] {
        let login = format!("{user}:right");
        let args = [
            "--user",
            &login,
            "-H",
            "X-Key: theirs",
            "-H",
            "X-Forwarded-User: root",
        ];
        let reply = site.curl(&tagway, "shop.test", &args).await.success();
        let seen_user = format!(r#""x-forwarded-user":"{user}""#);
        for part in [
            "HTTP/2 200",
            "x-frame: no\r\n",
            r#""x-key":"ours""#,
            &seen_user,
        ] {
            assert!(reply.contains(part), "{reply}");
        }
    }
}
