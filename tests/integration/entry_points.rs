//! Tests Traefik's static file against the real Traefik, and the routes that lead to tagway itself.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use reqwest::{Client, Method, redirect};
use tagway_config::{Config, Overrides};
use tempfile::TempDir;

use crate::support::*;

/// Each `@NAME@` becomes a free port.
const STATIC_FILE: &str = r#"
global: { checkNewVersion: false, sendAnonymousUsage: false }
entryPoints:
  web:
    address: "127.0.0.1:@web@"
    http: { redirections: { entryPoint: { to: front } } }
  front:
    address: "127.0.0.1:@front@/tcp"
    asDefault: true
    http: { tls: {} }
  soft:
    address: "127.0.0.1:@soft@"
    allowACMEByPass: true
    http:
      redirections:
        entryPoint: { to: ":443", permanent: false, priority: 10 }
  inner:
    address: "127.0.0.1:@inner@"
    asDefault: true
    forwardedHeaders: { trustedIPs: [127.0.0.1/32] }
    http:
      middlewares: [first@consulcatalog]
      encodedCharacters: { allowEncodedSlash: false }
  balanced:
    address: "127.0.0.1:@balanced@"
    proxyProtocol: { trustedIPs: [127.0.0.1] }
  traefik:
    address: "127.0.0.1:@traefik@"
ping: {}
metrics: { prometheus: {} }
providers:
  providersThrottleDuration: 10ms
  consulCatalog:
    refreshInterval: 100ms
    endpoint: { address: "CONSUL", token: TOKEN }
    defaultRule: "Host(`{{ .Name }}.test`)"
    constraints: "TagRegex(`^edge=pub`) && !Tag(`hidden`)"
    strictChecks: [passing]
"#;
const ENTRY_POINTS: [&str; 6] = ["web", "front", "soft", "inner", "balanced", "traefik"];

/// One proxy's copy of the static file, with its own ports.
struct Setup {
    folder: TempDir,
    ports: [Port; 6],
}

impl Setup {
    fn new(text: &str) -> Self {
        let setup = Self {
            folder: tempfile::tempdir().unwrap(),
            ports: ENTRY_POINTS.map(|_| Port::reserve()),
        };
        let mut text = text.to_owned();
        for (name, port) in ENTRY_POINTS.iter().zip(&setup.ports) {
            text = text.replace(&format!("@{name}@"), &port.number().to_string());
        }
        fs::write(setup.file(), text).unwrap();
        setup
    }

    fn file(&self) -> String {
        self.folder.path().join("traefik.yml").display().to_string()
    }

    fn flags(&self) -> Overrides {
        let mut flags = Overrides::default();
        flags.traefik_config = Some(self.file().into());
        flags
    }

    fn address(&self, entry_point: &str) -> SocketAddr {
        let index = ENTRY_POINTS.iter().position(|it| *it == entry_point);
        self.ports[index.unwrap()].address()
    }

    fn traefik(&self) -> Process {
        let mut command = Command::new(tool("traefik"));
        command.arg(format!("--configfile={}", self.file()));
        Process::spawn(command)
    }

    async fn tagway(&self) -> Tagway {
        let launch = launch_with_certificate(&self.folder);
        launch
            .args(&["--traefik-config", &self.file()])
            .start()
            .await
    }

    /// The status, with a redirect's target or with the path and scheme that the instance saw.
    async fn outcome(&self, request: &str) -> String {
        let words: Vec<_> = request.split(' ').collect();
        let url = reqwest::Url::parse(words[2]).unwrap();
        let address = self.address(words[1]);
        client();
        let client = Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none());
        let client = client.tls_danger_accept_invalid_certs(true).http1_only();
        let client = client.resolve(url.host_str().unwrap(), address).build();
        let mut request = client.unwrap().request(words[0].parse().unwrap(), url);
        if let Some(scheme) = words.get(3) {
            request = request.header("x-forwarded-proto", *scheme);
        }
        let Ok(reply) = Reply::to(request).await else {
            return "no reply".into();
        };
        if let Some(location) = reply.headers.get("location") {
            let front = self.address("front").port().to_string();
            let location = location.to_str().unwrap().replace(&front, "FRONT");
            return format!("{} {location}", reply.status);
        }
        if !reply.headers.contains_key("x-backend") {
            return reply.status.to_string();
        }
        let seen = reply.json();
        let (target, scheme) = (&seen["target"], &seen["headers"]["x-forwarded-proto"]);
        format!("{} {}", target.as_str().unwrap(), scheme.as_str().unwrap())
    }
}

/// Waits until both proxies give each request its expected outcome.
async fn assert_alike(theirs: &Setup, ours: &Setup, cases: &[(&str, &str)]) {
    for &(request, expected) in cases {
        for (proxy, setup) in [("Traefik", theirs), ("tagway", ours)] {
            let what = format!("{request} in {proxy}");
            eventually_eq(&what, async || setup.outcome(request).await, expected).await;
        }
    }
}

/// `tagway run` with no listener of its own, and a certificate that is kept in `folder`.
fn launch_with_certificate(folder: &TempDir) -> Launch {
    let pair = rcgen::generate_simple_self_signed(["shop.test".to_owned()]).unwrap();
    let certs = folder.path().join("certs");
    fs::create_dir(&certs).unwrap();
    fs::write(certs.join("a.crt"), pair.cert.pem()).unwrap();
    fs::write(certs.join("a.key"), pair.signing_key.serialize_pem()).unwrap();
    let launch = Tagway::run().listen(None);
    launch.args(&["--cert-dir", certs.to_str().unwrap()])
}

async fn register_services(consul: &Consul, app: &Backend) {
    let shop = [
        "edge=public",
        "traefik.http.routers.shop.middlewares=second",
        "traefik.http.middlewares.first.addprefix.prefix=/first",
        "traefik.http.middlewares.second.addprefix.prefix=/second",
    ];
    let plain = [
        "edge=public",
        "traefik.http.routers.plain.entrypoints=web,soft,balanced",
    ];
    let lost = ["edge=public", "traefik.http.routers.lost.entrypoints=web"];
    for (name, tags, status) in [
        ("shop", &shop[..], "passing"),
        ("plain", &plain[..], "passing"),
        ("lost", &lost[..], "passing"),
        ("untagged", &[][..], "passing"),
        ("hidden", &["edge=public", "hidden"][..], "passing"),
        ("ailing", &["edge=public"][..], "warning"),
    ] {
        let service = Service::at(name, name, app.address());
        consul.register(&service.tags(tags).check(status)).await;
    }
}

#[tokio::test]
async fn the_static_file_serves_as_it_does_in_traefik() {
    let options = ConsulOptions {
        acl: true,
        ..ConsulOptions::default()
    };
    let (consul, app) = (Consul::start_with(options).await, Backend::start("app"));
    register_services(&consul, &app).await;
    let rules = r#"service_prefix "" { policy = "read" } node_prefix "" { policy = "read" }
        key_prefix "" { policy = "read" } agent_prefix "" { policy = "read" }"#;
    let token = consul.token(&rules.replace("} ", "}\n")).await;
    let text = STATIC_FILE.replace("CONSUL", &format!("127.0.0.1:{}", consul.port()));
    let text = text.replace("TOKEN", &token);
    let (theirs, ours) = (Setup::new(&text), Setup::new(&text));
    let (_traefik, tagway) = (theirs.traefik(), ours.tagway().await);

    let cases = [
        ("GET inner http://shop.test/a", "/second/first/a http"),
        (
            "GET inner http://shop.test/a https",
            "/second/first/a https",
        ),
        ("GET inner http://shop.test/a%2Fb", "400"),
        ("GET inner http://untagged.test/", "404"),
        ("GET inner http://hidden.test/", "404"),
        ("GET front https://shop.test/a", "/second/a https"),
        ("GET front https://shop.test/a http", "/second/a https"),
        (
            "GET web http://shop.test/a?b=1",
            "301 https://shop.test:FRONT/a?b=1",
        ),
        ("POST web http://any.test/", "308 https://any.test:FRONT/"),
        (
            "GET web http://plain.test/ https",
            "301 https://plain.test:FRONT/",
        ),
        ("GET soft http://shop.test/a", "302 https://shop.test/a"),
        ("PUT soft http://shop.test/a", "307 https://shop.test/a"),
        ("GET soft http://plain.test/a", "/a http"),
        (
            "GET soft http://shop.test/.well-known/acme-challenge/x",
            "404",
        ),
        ("GET balanced http://plain.test/a https", "/a http"),
        ("GET balanced http://shop.test/", "404"),
        ("GET traefik http://any.test/ping", "200"),
        ("GET traefik http://any.test/metrics", "200"),
        ("GET traefik http://any.test/v1/status", "404"),
        ("GET traefik http://shop.test/", "404"),
    ];
    assert_alike(&theirs, &ours, &cases).await;
    assert_eq!(ours.outcome("GET inner http://ailing.test/").await, "503");

    let request = "PROXY TCP4 192.0.2.7 192.0.2.1 1 2\r\nGET / HTTP/1.1\r\nHost: plain.test\r\nConnection: close\r\n\r\n";
    for setup in [&theirs, &ours] {
        let reply = Reply::to_raw(setup.address("balanced"), request).await;
        assert!(
            reply.body.contains(r#""x-real-ip":"192.0.2.7""#),
            "{reply:?}"
        );
    }
    let metrics = format!("http://{}/metrics/x", ours.address("traefik"));
    let metrics = client().get(metrics).reply().await.body;
    assert!(metrics.contains("tagway_ready 1"), "{metrics}");

    tagway
        .wait_for_problem(&["only-redirected", "lost.test"])
        .await;
    let problems = format!("{:?}", tagway.problems().await);
    assert_eq!(problems.matches("only-redirected").count(), 1, "{problems}");
    assert!(!problems.contains("unsupported"), "{problems}");
    assert!(!tagway.process.log().contains(&token));
}

/// The password is "password".
const USER: &str = "ann:{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g=";

#[tokio::test]
async fn the_dynamic_files_decide_a_listeners_kind_and_may_guard_the_dashboard() {
    let (app, folder) = (Backend::start("app"), tempfile::tempdir().unwrap());
    let dynamic = folder.path().join("dynamic.yml");
    let routers = r#"
http:
  routers:
    shop: { rule: "Host(`shop.test`)", service: app, entryPoints: [front], tls: {} }
    plain: { rule: "Host(`plain.test`)", service: app }
    ops: { rule: "Host(`ops.test`)", service: api@internal, entryPoints: [soft], middlewares: [staff] }
    open: { rule: "Host(`open.test`)", service: api@internal, entryPoints: [soft] }
  middlewares:
    mark: { addPrefix: { prefix: /mark } }
    staff: { basicAuth: { users: ["USER"] } }
  services:
    app: { loadBalancer: { servers: [{ url: "http://APP" }] } }
"#;
    let routers = routers.replace("APP", &app.address().to_string());
    fs::write(&dynamic, routers.replace("USER", USER)).unwrap();
    let text = r#"
global: { checkNewVersion: false, sendAnonymousUsage: false }
entryPoints:
  front: { address: "127.0.0.1:@front@" }
  inner: { address: "127.0.0.1:@inner@", http: { middlewares: [mark@file] } }
  soft: { address: "127.0.0.1:@soft@" }
api: {}
ping: { entryPoint: inner }
providers: { file: { filename: DYNAMIC } }
"#;
    let text = text.replace("DYNAMIC", dynamic.to_str().unwrap());
    let (theirs, ours) = (Setup::new(&text), Setup::new(&text));
    let (_traefik, tagway) = (theirs.traefik(), ours.tagway().await);
    let cases = [
        ("GET front https://shop.test/a", "/a https"),
        ("GET inner http://plain.test/a", "/mark/a http"),
        ("GET soft http://plain.test/a", "/a http"),
        ("GET inner http://plain.test/ping", "200"),
        ("GET soft http://ops.test/", "401"),
        ("GET soft http://ann:password@ops.test/", "302 /dashboard/"),
        ("GET soft http://ann:password@ops.test/dashboard/", "200"),
    ];
    assert_alike(&theirs, &ours, &cases).await;
    let api = "GET soft http://ann:password@ops.test/dashboard/v1/status";
    assert_eq!(ours.outcome(api).await, "403");
    assert_eq!(
        ours.outcome("GET soft http://open.test/dashboard/").await,
        "503"
    );
    tagway.wait_for_problem(&["open", "needs a guard"]).await;

    let tags = [
        "traefik.enable=true",
        "traefik.http.routers.a.rule=Host(`tag.test`)",
        "traefik.http.routers.a.service=api@internal",
        "traefik.http.routers.a.middlewares=staff@file",
    ];
    tagway.publish("tagged", &app, &tags).await;
    assert_eq!(ours.outcome("GET soft http://tag.test/").await, "404");
}

#[tokio::test]
async fn what_cannot_be_translated_is_listed_and_opens_nothing() {
    let setup = Setup::new(
        r#"
entryPoints:
  front: { address: "127.0.0.1:@front@", http: { tls: true, middleware: [auth@file] } }
  dns: { address: "127.0.0.1:0/udp", http: { tls: true } }
api: { insecure: true }
providers: { docker: {} }
experimental: { plugins: { bouncer: { moduleName: example.com/bouncer } } }
"#,
    );
    let (tagway, app) = (setup.tagway().await, Backend::start("app"));
    let listeners = tagway.read("/v1/status").await["listeners"].clone();
    assert_eq!(listeners.as_array().unwrap().len(), 2, "{listeners}");
    let findings = Config::load(None, &setup.flags()).unwrap().findings;
    let unsupported = findings.iter().filter(|it| !it.harmless);
    let listed: Vec<_> = unsupported.map(|it| (it.line, it.key.as_str())).collect();
    let expected = [
        (3, "entryPoints.front.http.middleware"),
        (4, "entryPoints.dns.http.tls"),
        (5, "api.insecure"),
        (6, "providers.docker"),
        (7, "experimental.plugins.bouncer"),
    ];
    assert_eq!(listed, expected);
    let tags = [
        "traefik.enable=true",
        "traefik.http.routers.a.rule=Host(`shop.test`)",
    ];
    tagway.publish("shop", &app, &tags).await;
    assert_eq!(setup.outcome("GET front https://shop.test/").await, "503");
}

#[tokio::test]
async fn the_printed_config_has_each_listeners_kind_and_no_limit_on_long_polls() {
    let setup = Setup::new(
        r#"
entrypoints:
  a: { address: "127.0.0.1:443", reusePort: true }
  b: { address: "127.0.0.1:5432" }
  c: { address: "127.0.0.1:81", transport: { lifeCycle: { graceTimeOut: 45 } } }
accessLog: {}
core: { defaultRuleSyntax: v2 }
providers:
  nomad: { endpoint: { address: "http://127.0.0.1:@web@", region: eu, token: hush }, namespaces: [a, b] }
"#,
    );
    let printed = Config::print(None, &setup.flags()).unwrap();
    assert!(!printed.contains("hush"), "{printed}");
    let config = Config::parse("", &printed, &Default::default()).unwrap();
    let listeners = config.startup.listeners.iter();
    let kinds: Vec<_> = listeners.map(|it| (&*it.name, it.flag())).collect();
    assert_eq!(
        kinds,
        [
            ("c", "--listen"),
            ("a", "--listen-tls"),
            ("b", "--listen-tcp")
        ]
    );
    assert_eq!(config.traffic.timeout.as_secs(), 365 * 24 * 3600);
    assert_eq!(config.traffic.drain_timeout.as_secs(), 45);
    assert!(config.startup.reuse_port && config.routing.traefik.exposed_by_default);
    assert_eq!(config.startup.nomad_namespaces, ["a", "b"]);
    let region = config.startup.nomad_api.in_place_of("NOMAD_REGION");
    assert_eq!(region.as_deref(), Some("eu"));
}

#[tokio::test]
async fn unreadable_constraints_publish_nothing() {
    let config = "tags = 'traefik'\n[traefik]\nconstraints = 'Tags(`a`)'";
    let (tagway, app) = (
        Tagway::run().config(config).start().await,
        Backend::start("app"),
    );
    tagway
        .publish("shop", &app, &["a", "traefik.enable=true"])
        .await;
    assert_eq!(tagway.answerer("shop").await, "404");
    tagway
        .wait_for_problem(&["constraints cannot be read"])
        .await;
}

#[tokio::test]
async fn migrate_warns_of_the_timeout_that_traefik_lacks() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("tagway.toml");
    let service =
        "[[service]]\nname = 'a'\naddress = '127.0.0.1:1'\ntags = ['traefik.enable=true']";
    for (timeout, warns) in [("", true), ("timeout = '1h'", false)] {
        fs::write(&file, format!("{timeout}\n{service}")).unwrap();
        let outcome = run_tagway(&["migrate", "--config", file.to_str().unwrap()]).await;
        assert_eq!(outcome.success().contains("long polls"), warns);
    }
}

#[tokio::test]
async fn a_redirect_filter_fills_in_the_host_and_a_route_that_only_redirects_is_listed() {
    let config = r#"
        listen_tls = "127.0.0.1:0"
        listen = ["web=127.0.0.1:0", "side=127.0.0.1:0"]
        private_listeners = ["side"]
        trusted_proxies = ["127.0.0.1"]
        tls.redirect = true
        filter.secure = { type = "redirect", from = "^(.*)$", to = "https://$host$1" }
    "#;
    let folder = tempfile::tempdir().unwrap();
    let launch = launch_with_certificate(&folder).config(config);
    let (tagway, app) = (launch.start().await, Backend::start("app"));
    let tags = [
        "tagway.route=a.test listener=web",
        "tagway.route=b.test listener=side use=secure",
    ];
    tagway.publish("shop", &app, &tags).await;
    tagway
        .wait_for_problem(&["only-redirected", "a.test"])
        .await;
    let url = format!("http://{}/a?b=1", tagway.listener("side"));
    let request = || client().get(&url).header("host", "b.test:81");
    assert_eq!(
        request().reply().await.headers["location"],
        "https://b.test/a?b=1"
    );
    let secure = request().header("x-forwarded-proto", "https");
    assert_eq!(secure.reply().await.answerer(), "app");
}

const DASHBOARD_ROUTE: &str = r#"
    [filter.unproxied]
    type = "headers"
    request = { Via = "", X-Forwarded-For = "", X-Forwarded-Host = "", X-Forwarded-Proto = "", X-Forwarded-Port = "", X-Real-Ip = "" }
    [[route]]
    match = "/ops"
    dashboard = true
"#;

#[tokio::test]
async fn the_dashboard_needs_a_guard_and_its_clients_are_never_local() {
    for guard in ["", "deny = '192.0.2.1'", "use = 'unproxied'"] {
        let launch = Tagway::run().config(&format!("{DASHBOARD_ROUTE}\n{guard}"));
        launch.outcome().await.assert_failure(&["needs a guard"]);
    }
    let config = format!("{DASHBOARD_ROUTE}\nallow = '127.0.0.1'\nuse = 'unproxied'");
    let tagway = Tagway::run().config(&config).start().await;
    assert_eq!(
        tagway.get("/ops").reply().await.headers["location"],
        "/ops/"
    );
    assert!(tagway.get("/ops/").reply().await.body.contains("main.js"));
    let refusal = tagway.get("localhost/ops/v1/status").reply().await;
    assert_eq!(refusal.status, 403);
    assert!(refusal.body.contains("through a proxy"), "{refusal:?}");

    tagway.replace_config(&config.replace("127.0.0.1", "192.0.2.1"));
    tagway.wait_for_answerer("/ops/", "403").await;
}

#[tokio::test]
async fn behind_basic_auth_a_token_keeps_its_rights() {
    let users = tempfile::NamedTempFile::new().unwrap();
    fs::write(&users, USER).unwrap();
    let config = format!(
        "admin_read_token = 'reader'\n{DASHBOARD_ROUTE}\nuse = 'staff'\n[filter.staff]\ntype = 'basic_auth'\nfile = {:?}",
        users.path()
    );
    let launch = Tagway::run().config(&config);
    let tagway = launch.env("TAGWAY_ADMIN_TOKEN", "writer").start().await;
    let as_ann = |method, path: &str, token: &str| {
        let request = tagway
            .request(method, path)
            .basic_auth("ann", Some("password"));
        request.header("tagway-token", token)
    };
    assert_eq!(tagway.answerer("/ops/").await, "401");
    for (method, path, token, status) in [
        (Method::GET, "/ops/v1/status", "", 401),
        (Method::GET, "/ops/v1/status", "reader", 200),
        (Method::DELETE, "/ops/v1/registry/a/b", "reader", 403),
    ] {
        assert_eq!(as_ann(method, path, token).reply().await.status, status);
    }
    let events = as_ann(Method::GET, "/ops/v1/events", "reader").send();
    let first = events.await.unwrap().chunk().await.unwrap();
    assert!(first.is_some_and(|chunk| !chunk.is_empty()));
}
