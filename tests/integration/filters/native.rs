//! Tests chains, and the tables that do what Traefik's middlewares do.

use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::response::Response;
use axum::routing::get;
use reqwest::Method;
use tagway_config::{Config, FilterRef, Overrides};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::proxy;
use crate::support::{Backend, Port, Request, Tagway, eventually};

const USER: &str = "example:$apr1$example1$P2.UkcwpVdfjYed1CyEK5/";

#[tokio::test]
async fn a_nested_chain_guards_edits_and_follows_a_reload() {
    let config = |prefix: &str| {
        format!(
            "tags = 'traefik'
            [filter]
            all = {{ type = 'chain', filters = ['Staff', '{prefix}'] }}
            staff = {{ type = 'chain', filters = ['login', 'strip', 'small'] }}
            login = {{ type = 'basic_auth', users = ['{USER}'], user_header = 'X-User' }}
            strip = {{ type = 'strip_prefix', prefixes = ['/a', '/b'] }}
            small = {{ type = 'body_limit', size = 4 }}
            v1 = {{ type = 'add_prefix', prefix = '/v1' }}
            v2 = {{ type = 'add_prefix', prefix = '/v2' }}"
        )
    };
    let (tagway, backend) = proxy(&config("v1"), "use=all").await;
    let tags = [
        "traefik.enable=true",
        "traefik.http.routers.r.rule=Host(`old.test`)",
        "traefik.http.routers.r.middlewares=all@file",
    ];
    tagway.publish("old", &backend, &tags).await;
    let send = async |url: &str, body: &'static str| {
        let request = tagway.request(Method::POST, url).body(body);
        let request = request.basic_auth("example", Some("example-pass"));
        request.reply().await
    };
    for url in ["/b/x", "old.test/b/x"] {
        let refused = tagway.get(url).reply().await;
        let challenge = refused.header("www-authenticate").unwrap();
        assert!(
            challenge.starts_with("Basic realm=\"login\""),
            "{challenge}"
        );
        let seen = send(url, "1234").await.json();
        assert_eq!(seen["target"], "/v1/x");
        assert_eq!(seen["headers"]["x-user"], "example");
        assert_eq!(seen["headers"]["x-forwarded-prefix"], "/b");
        assert_eq!(send(url, "12345").await.status, 413);
    }
    tagway.replace_config(&config("v2"));
    let has_changed = async || send("/a/x", "").await.json()["target"] == "/v2/x";
    eventually("the chain to change", has_changed).await;
}

#[test]
fn a_listener_gets_a_chains_members_and_a_bad_table_names_its_cause() {
    let parse = |tables: &str| {
        let text = format!("listener_filters = {{ web = ['a'] }}\n[filter]\n{tables}");
        Config::parse("", &text, &Overrides::default())
    };
    let config = parse(
        "a = { type = 'chain', filters = ['b', 'c'] }
        b = { type = 'content_type' }
        c = { type = 'in_flight_limit', limit = 1 }",
    )
    .unwrap();
    let guards = config.listener_filters["web"]
        .iter()
        .map(FilterRef::is_guard);
    assert_eq!(Vec::from_iter(guards), [false, true]);
    assert!(config.routing.known.filters.unwrap()["a"]);

    for (keys, cause) in [
        ("type = 'chain', filters = 'b'", "a -> b -> a"),
        ("type = 'chain', filters = 'nope'", "nope"),
        ("type = 'basic_auth'", "`file` or `users`"),
        ("type = 'basic_auth', users = 'ann:SECRET'", "item 1"),
        (
            "type = 'rate_limit', requests = 1, by = 'ip'",
            "header:NAME",
        ),
        ("type = 'allow', networks = [], by = 'host'", "an address"),
        ("type = 'strip_prefix', prefixes = 'api'", "start with /"),
        ("type = 'compress', encodings = 'lzma'", "gzip, br or zstd"),
        ("type = 'compress', types = 'html'", "media type"),
        ("type = 'body_limit', sise = 1", "did you mean `size`"),
    ] {
        let tables = format!("a = {{ {keys} }}\nb = {{ type = 'chain', filters = 'a' }}");
        let error = parse(&tables).unwrap_err().to_string();
        assert!(error.contains(cause), "{keys}: {error}");
        assert!(!error.contains("SECRET"), "{error}");
    }
}

#[tokio::test]
async fn tables_redirect_limit_by_header_sniff_and_compress() {
    let config = "[filter]
        https = { type = 'redirect_scheme', port = 8443, permanent = true }
        keys = { type = 'rate_limit', requests = 1, per = '1h', by = 'Header: X-Key' }
        sniff = { type = 'content_type' }
        zip = { type = 'compress', encodings = ['br', 'gzip'], default_encoding = 'gzip', min_size = 100, exclude_types = 'text/html' }";
    let body = async |Path((text, count)): Path<(String, usize)>| {
        Response::new(Body::from(text.repeat(count)))
    };
    let backend = Backend::with_routes("app", Router::new().route("/{text}/{count}", get(body)));
    let tagway = Tagway::run().config(config).start().await;
    let routes = [
        "tagway.route=a.test use=https",
        "tagway.route=b.test use=keys",
        "tagway.route=c.test use=zip,sniff",
    ];
    tagway.publish("shop", &backend, &routes).await;

    let moved = tagway.get("a.test/x?y").reply().await;
    assert_eq!(moved.status, 301);
    assert_eq!(moved.header("location"), Some("https://a.test:8443/x?y"));

    for (key, status) in [("a", 200), ("b", 200), ("a", 429)] {
        let request = tagway.get("b.test/").header("x-key", key);
        assert_eq!(request.reply().await.status, status);
    }

    for (path, offer, media_type, encoding) in [
        ("a/100", Some("zstd, gzip, br"), "text/plain", Some("br")),
        ("a/100", Some("zstd"), "text/plain", None),
        ("a/100", None, "text/plain", Some("gzip")),
        ("a/99", Some("gzip"), "text/plain", None),
        ("%3Cp%3E/100", Some("gzip"), "text/html", None),
        ("GIF89a/100", Some("gzip"), "image/gif", None),
    ] {
        let mut request = tagway.get(&format!("c.test/{path}"));
        if let Some(offer) = offer {
            request = request.header("accept-encoding", offer);
        }
        let reply = request.reply().await;
        let found = reply.header("content-type").unwrap();
        assert!(found.starts_with(media_type), "{path}: {found}");
        assert_eq!(
            reply.header("content-encoding"),
            encoding,
            "{path} {offer:?}"
        );
    }
}

#[tokio::test]
async fn an_auth_services_cookie_replaces_the_instances() {
    let cookies = |lines: [&'static str; 2]| {
        let reply = move || async move {
            let head = Response::builder().header("set-cookie", lines[0]);
            let head = head.header("set-cookie", lines[1]);
            head.body(Body::from("12345")).unwrap()
        };
        Router::new().route("/c", get(reply))
    };
    let auth = Backend::with_routes("auth", cookies(["id=auth", "private=1"]));
    let app = Backend::with_routes("app", cookies(["id=app", "cart=1"]));
    let url = format!("http://{}/c", auth.address());
    let config = format!(
        "[filter]
        a = {{ type = 'forward_auth', url = '{url}', copy_cookies = 'id', max_response_size = 5 }}
        b = {{ type = 'forward_auth', url = '{url}', max_response_size = 4 }}"
    );
    let tagway = Tagway::run().config(&config).start().await;
    let routes = ["tagway.route=a.test use=a", "tagway.route=b.test use=b"];
    tagway.publish("shop", &app, &routes).await;
    let reply = tagway.get("a.test/c").reply().await;
    let lines = Vec::from_iter(reply.headers.get_all("set-cookie"));
    assert_eq!(lines, ["cart=1", "id=auth"]);
    assert_eq!(tagway.get("b.test/c").reply().await.status, 401);
}

#[tokio::test]
async fn a_tcp_route_limits_each_clients_connections() {
    let ports = [Port::reserve(), Port::reserve()];
    let config = format!(
        "tags = 'traefik'\nlisten_tcp = ['new={}', 'old={}']
        filter.one = {{ type = 'in_flight_limit', limit = 1 }}",
        ports[0].address(),
        ports[1].address()
    );
    let tagway = Tagway::run().config(&config).start().await;
    let backend = Backend::start("app");
    let native = ["tagway.route=listener=new proto=tcp use=one"];
    tagway.publish("new", &backend, &native).await;
    let tags = [
        "traefik.enable=true",
        "traefik.tcp.routers.r.rule=HostSNI(`*`)",
        "traefik.tcp.routers.r.entrypoints=old",
        "traefik.tcp.routers.r.middlewares=one",
        "traefik.tcp.middlewares.one.inflightconn.amount=1",
    ];
    tagway.publish("old", &backend, &tags).await;
    for port in &ports {
        let served = async || {
            let mut stream = TcpStream::connect(port.address()).await.ok()?;
            let request = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n";
            stream.write_all(request).await.ok()?;
            stream.read_u8().await.ok().map(|_| stream)
        };
        let first = served().await.expect("the first connection to be served");
        assert!(served().await.is_none());
        drop(first);
        eventually("a free place", async || served().await.is_some()).await;
    }
}
