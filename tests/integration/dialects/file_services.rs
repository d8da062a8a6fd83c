//! Tests the routers, middlewares and services of Traefik's dynamic files.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Redirect;
use axum::routing::{get, post};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    Backend, Load, Port, Reply, Request, Service, Tagway, Traefik, eventually, eventually_eq,
};
use crate::upstream_tls::{Authority, serve};

/// A static file, and the folder of dynamic files that it names.
struct Files(TempDir);

impl Files {
    fn new(dynamic: &str) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        let folder = files.0.path().join("dynamic");
        fs::create_dir(&folder).unwrap();
        let text = format!("providers:\n  file:\n    directory: {folder:?}\n");
        fs::write(files.0.path().join("traefik.yml"), text).unwrap();
        files.write("a.yml", dynamic);
        files
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("dynamic").join(name)
    }

    fn write(&self, name: &str, text: &str) {
        let draft = self.0.path().join("draft");
        fs::write(&draft, text).unwrap();
        fs::rename(draft, self.path(name)).unwrap();
    }

    async fn run(&self, config: &str, args: &[&str]) -> Tagway {
        let file = self.0.path().join("traefik.yml");
        let flag = ["--traefik-config", file.to_str().unwrap()];
        Tagway::run()
            .config(config)
            .args(&flag)
            .args(args)
            .start()
            .await
    }
}

/// What a client and the server see of one request.
async fn outcome(proxy: SocketAddr, host: &str, path: &str) -> Value {
    let request = format!("GET {path} HTTP/1.0\r\nHost: {host}\r\nX-Drop: 1\r\n\r\n");
    let reply = Reply::to_raw(proxy, &request).await;
    let seen: Value = serde_json::from_str(&reply.body).unwrap_or_default();
    let headers = ["host", "x-list", "x.dot", "x-drop"].map(|name| &seen["headers"][name]);
    json!([
        reply.answerer(),
        seen["target"],
        headers,
        reply.header("location")
    ])
}

#[tokio::test]
async fn the_same_file_serves_as_in_traefik() {
    let (app, other) = (Backend::start("app"), Backend::start("other"));
    let (at, port, other_at) = (app.address(), app.address().port(), other.address());
    let ca = Authority::new();
    let secure = serve(ca.acceptor("app.internal", true)).await;
    let [root, cert, key] = ["ca.pem", "client.pem", "client.key"].map(|file| ca.path(file));
    let files = Files::new(&format!(
        r#"http:
  routers:
    plain: {{ rule: "Host(`plain`)", service: app, middlewares: [all] }}
    base: {{ rule: "Host(`base`)", service: base, middlewares: [strip@file] }}
    moved: {{ rule: "Host(`moved`)", service: noop@internal, middlewares: [move] }}
    empty: {{ rule: "Host(`empty`)", service: empty }}
    lost: {{ rule: "Host(`lost`)", service: nothing }}
    elsewhere: {{ rule: "Host(`elsewhere`)", service: app, entryPoints: [nowhere] }}
    nested: {{ rule: "Host(`nested`)", service: outer }}
    paged: {{ rule: "Host(`paged`)", service: app, middlewares: [pages, office] }}
    secure: {{ rule: "Host(`secure`)", service: secure }}
    untrusted: {{ rule: "Host(`untrusted`)", service: untrusted }}
  middlewares:
    all: {{ chain: {{ middlewares: [strip, edit, zip] }} }}
    strip: {{ stripPrefixRegex: {{ regex: ["/[a-z]{{1,3}}"] }} }}
    edit: {{ headers: {{ customRequestHeaders: {{ X-List: "a, b", X.Dot: c, X-Drop: "" }} }} }}
    zip: {{ compress: {{}} }}
    move: {{ redirectRegex: {{ regex: "^http://moved/(.*)", replacement: "http://plain/${{1}}" }} }}
    office: {{ ipAllowList: {{ sourceRange: [127.0.0.1/32], ipStrategy: {{}} }} }}
    pages: {{ errors: {{ status: ["404"], service: other }} }}
  services:
    app: {{ loadBalancer: {{ servers: [{{ url: "http://{at}/ignored" }}] }} }}
    other: {{ loadBalancer: {{ servers: [{{ url: "http://{other_at}" }}] }} }}
    base:
      loadBalancer:
        passHostHeader: false
        servers: [{{ url: "http://localhost:{port}/v1/", preservePath: true }}]
    empty: {{ loadBalancer: {{ servers: [] }} }}
    outer: {{ weighted: {{ services: [{{ name: app, weight: 0 }}, {{ name: inner, weight: 1 }}] }} }}
    inner: {{ weighted: {{ services: [{{ name: other, weight: 5 }}] }} }}
    secure: {{ loadBalancer: {{ serversTransport: own, servers: [{{ url: "https://{secure}" }}] }} }}
    untrusted: {{ loadBalancer: {{ servers: [{{ url: "https://{secure}" }}] }} }}
  serversTransports:
    own:
      serverName: app.internal
      disableHTTP2: true
      rootCAs: [{root:?}]
      certificates: [{{ certFile: {cert:?}, keyFile: {key:?} }}]
"#
    ));
    let traefik = Traefik::with_routes_in(&files.path("a.yml")).await;
    let tagway = files.run("", &[]).await;
    for (host, answerer) in [
        ("plain", "app"),
        ("base", "app"),
        ("moved", "302"),
        ("empty", "503"),
        ("lost", "404"),
        ("elsewhere", "404"),
        ("nested", "other"),
        ("paged", "app"),
        ("secure", "200"),
    ] {
        let theirs = async || outcome(traefik.address(), host, "/api/x?q=1").await;
        eventually(host, async || theirs().await[0] == answerer).await;
        let ours = outcome(tagway.address(), host, "/api/x?q=1").await;
        assert_eq!(ours, theirs().await, "{host}");
    }
    assert_eq!(tagway.get("secure/x").reply().await.body, "app.internal /x");
    assert_eq!(tagway.answerer("untrusted").await, "502");
    tagway
        .wait_for_problem(&["a.yml:7", "no file defines"])
        .await;
}

#[tokio::test]
async fn tags_and_files_use_each_others_definitions() {
    let missing = Router::new().route("/gone", get(StatusCode::NOT_FOUND));
    let (old, new) = (Backend::with_routes("old", missing), Backend::start("new"));
    let (shadow, unused) = (Backend::start("shadow"), Port::reserve());
    let (old_at, shadow_at) = (old.address(), shadow.address());
    let files = Files::new(&format!(
        r#"http:
  routers:
    split: {{ rule: "Host(`split`)", service: split, middlewares: [mark@consulcatalog] }}
    sticky: {{ rule: "Host(`sticky`)", service: sticky }}
    copied: {{ rule: "Host(`copied`)", service: copied, middlewares: [pages] }}
    plugin: {{ rule: "Host(`plugin`)", service: old, middlewares: [geo] }}
    nobody: {{ rule: "Host(`nobody`)", service: old, middlewares: [nobody] }}
    loop: {{ rule: "Host(`loop`)", service: loop }}
  middlewares:
    geo: {{ plugin: {{ geoblock: {{ countries: [CH] }} }} }}
    nobody: {{ basicAuth: {{ users: [] }} }}
    prefix: {{ addPrefix: {{ prefix: /file }} }}
    beaten: {{ ipAllowList: {{ sourceRange: [192.0.2.0/24] }} }}
    pages: {{ errors: {{ status: ["404"], service: shadow, query: "/page{{status}}" }} }}
  services:
    old: {{ loadBalancer: {{ servers: [{{ url: "http://{old_at}" }}, {{ url: nonsense }}] }} }}
    shadow: {{ loadBalancer: {{ servers: [{{ url: "http://{shadow_at}" }}] }} }}
    split: {{ weighted: {{ services: [{{ name: old, weight: 3 }}, {{ name: web@nomad }}] }} }}
    sticky:
      weighted:
        sticky: {{ cookie: {{}} }}
        services: [{{ name: old }}, {{ name: web@consulcatalog }}]
    copied: {{ mirroring: {{ service: old, mirrors: [{{ name: shadow, percent: 100 }}] }} }}
    loop: {{ weighted: {{ services: [{{ name: loop }}] }} }}
"#
    ));
    files.write(
        "b.yml",
        "http:\n  middlewares:\n    prefix: { compress: {} }\n",
    );
    let config = "[filter.beaten]\ntype = 'compress'";
    let tagway = files.run(config, &["--tags", "traefik"]).await;
    let url = format!(
        "traefik.http.services.web.loadbalancer.server.url=http://localhost:{}",
        new.address().port()
    );
    let tags = [
        "traefik.enable=true",
        &url,
        "traefik.http.middlewares.mark.headers.customresponseheaders.X-Mark=1",
        "traefik.http.routers.own.rule=Host(`own`)",
        "traefik.http.routers.own.middlewares=prefix@file,beaten@file",
        "traefik.http.routers.away.rule=Host(`away`)",
        "traefik.http.routers.away.service=split@file",
    ];
    tagway
        .register(&Service::at("web", "web", unused.address()).tags(&tags))
        .await;
    tagway.wait_for_answerer("own", "new").await;
    assert_eq!(
        tagway.get("own/x").reply().await.json()["target"],
        "/file/x"
    );
    for host in ["split", "away"] {
        Load::sample(tagway.get(host), 400)
            .await
            .assert_share("old", 75.0);
    }
    assert_eq!(
        tagway.get("split").reply().await.header("x-mark"),
        Some("1")
    );

    let first = tagway.get("sticky").reply().await;
    let cookie = first
        .header("set-cookie")
        .unwrap()
        .split(';')
        .next()
        .unwrap();
    let stuck = Load::sample(tagway.get("sticky").header("cookie", cookie), 30).await;
    assert_eq!(stuck.backends(), [first.answerer()]);

    assert_eq!(tagway.answerer("copied").await, "old");
    eventually_eq("the copy", async || shadow.replies(), 1).await;
    assert_eq!(
        tagway.get("copied/gone").reply().await.json()["target"],
        "/page404"
    );

    for (host, status) in [("plugin", "503"), ("nobody", "503"), ("loop", "404")] {
        assert_eq!(tagway.answerer(host).await, status, "{host}");
    }
    tagway
        .wait_for_problem(&["a.yml:10", "plugin", "geoblock"])
        .await;
    tagway
        .wait_for_problem(&["a.yml:16", "servers[1].url"])
        .await;
    tagway.wait_for_problem(&["b.yml:3", "a.yml:12"]).await;
}

#[tokio::test]
async fn edits_of_servers_and_services_lose_no_request() {
    let backends = ["a", "b", "c"].map(Backend::start);
    let file = |service: &str, host: &str, backend: &Backend| {
        let port = backend.address().port();
        format!(
            "http:\n  routers:\n    r: {{ rule: 'Host(`app`)', service: {service} }}\n  services:\n    {service}: {{ loadBalancer: {{ servers: [{{ url: 'http://{host}:{port}' }}] }} }}\n"
        )
    };
    let files = Files::new(&file("one", "127.0.0.1", &backends[0]));
    let tagway = files.run("", &[]).await;
    let load = Load::start(tagway.get("app"));
    load.reaches("a").await;
    files.write("a.yml", &file("one", "127.0.0.1", &backends[1]));
    load.reaches("b").await;
    files.write("a.yml", &file("two", "localhost", &backends[2]));
    load.reaches("c").await;
    load.finish().await.assert_no_failures();

    let mut many = String::from("http:\n  routers:\n");
    for n in 0..3000 {
        many += &format!("    r{n}: {{ rule: 'Host(`h{n}`)', service: s }}\n");
    }
    let at = backends[0].address();
    many += &format!(
        "  services:\n    s: {{ loadBalancer: {{ servers: [{{ url: 'http://{at}' }}] }} }}\n"
    );
    files.write("a.yml", &many);
    tagway.wait_for_answerer("h999", "a").await;
    assert_eq!(tagway.answerer("h2999").await, "a");
    assert_eq!(tagway.answerer("app").await, "404");
}

#[tokio::test]
async fn health_checks_take_every_option_and_drive_a_failover() {
    let judge = async |headers: HeaderMap| {
        if headers["host"] == "probe.test" && headers["x-key"] == "a,b" {
            StatusCode::IM_A_TEAPOT
        } else {
            StatusCode::OK
        }
    };
    let routes = Router::new()
        .route("/old", post(Redirect::temporary("/health")))
        .route("/health", post(judge));
    let port = Port::reserve();
    let (main, spare) = (Backend::start("main"), Backend::start("spare"));
    let (main_at, spare_at, number) = (main.address(), spare.address(), port.number());
    let files = Files::new(&format!(
        r#"http:
  routers:
    r: {{ rule: "Host(`app`)", service: both }}
  services:
    both: {{ failover: {{ service: main, fallback: spare }} }}
    spare: {{ loadBalancer: {{ servers: [{{ url: "http://{spare_at}" }}] }} }}
    main:
      loadBalancer:
        servers: [{{ url: "http://{main_at}" }}]
        healthCheck:
          {{ path: /old, port: {number}, method: POST, hostname: probe.test, status: 418,
            headers: {{ X-Key: "a,b" }}, interval: 100ms }}
"#
    ));
    let tagway = files.run("", &[]).await;
    tagway.wait_for_answerer("app", "spare").await;
    let checked = Backend::on(port.address(), "checked", routes);
    tagway.wait_for_answerer("app", "main").await;
    assert_eq!(
        Load::sample(tagway.get("app"), 50).await.backends(),
        ["main"]
    );
    drop(checked);
    tagway.wait_for_answerer("app", "spare").await;
}

#[tokio::test]
async fn tls_reaches_a_tcp_server_and_a_fixed_instance_with_a_url() {
    let ca = Authority::new();
    let secure = serve(ca.acceptor("localhost", false)).await.port();
    let config = format!(
        r#"{}
[[service]]
name = "fixed"
url = "https://localhost:{secure}"
checks = [{{ http = "/health" }}]
[[route]]
match = "fixed"
service = "fixed"
[traefik.tcp.routers.db]
rule = "HostSNI(`*`)"
service = "db"
[[traefik.tcp.services.db.loadBalancer.servers]]
address = "localhost:{secure}"
tls = true
"#,
        ca.trusted()
    );
    let launch = Tagway::run().config(&config);
    let tagway = launch
        .args(&["--listen-tcp", "db=127.0.0.1:0"])
        .start()
        .await;
    assert_eq!(tagway.get("fixed/x").reply().await.body, "localhost /x");
    let request = "GET /y HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
    let reply = Reply::to_raw(tagway.listener("db"), request).await;
    assert_eq!(reply.body, "localhost /y");
}
