//! Runs whole set-ups from the same files under real Traefik and tagway, and compares the two.
//!
//! The files are in `tests/fixtures/setups/`. A word such as `__WEB__` in them stands for an
//! address or a path that the test picks.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use axum::Router;
use axum::response::IntoResponse;
use axum::routing::any;
use http::{HeaderMap, StatusCode};
use reqwest::Url;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

/// A URL, and the words that its reply must have. See `reply_text`.
type Expected<'a> = (&'a str, &'a [&'a str]);

/// A set-up's files, and a Traefik that runs from them.
struct Setup {
    _traefik: Process,
    _folder: TempDir,
    static_file: String,
    ports: Ports,
    has_tls: bool,
}

struct Ports {
    web: Port,
    websecure: Port,
}

impl Ports {
    fn reserve() -> Self {
        let (web, websecure) = (Port::reserve(), Port::reserve());
        Self { web, websecure }
    }

    fn for_scheme(&self, scheme: &str) -> SocketAddr {
        match scheme {
            "https" => self.websecure.address(),
            _ => self.web.address(),
        }
    }
}

impl Setup {
    fn start(name: &str, static_file: &str, values: &[(&str, String)]) -> Self {
        let (folder, ports) = (tempfile::tempdir().unwrap(), Ports::reserve());
        let own = [
            ("FOLDER", folder.path().display().to_string()),
            ("WEB", ports.web.address().to_string()),
            ("WEBSECURE", ports.websecure.address().to_string()),
        ];
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/setups");
        fill_in(
            &fixtures.join(name),
            folder.path(),
            &[&own[..], values].concat(),
        );
        let site = rcgen::generate_simple_self_signed(["*.office.test".to_owned()]).unwrap();
        fs::write(folder.path().join("site.crt"), site.cert.pem()).unwrap();
        fs::write(
            folder.path().join("site.key"),
            site.signing_key.serialize_pem(),
        )
        .unwrap();

        let static_file = folder.path().join(static_file).display().to_string();
        let mut traefik = Command::new(tool("traefik"));
        traefik.arg(format!("--configfile={static_file}"));
        Self {
            _traefik: Process::spawn(traefik),
            _folder: folder,
            has_tls: fs::read_to_string(&static_file)
                .unwrap()
                .contains("websecure"),
            static_file,
            ports,
        }
    }

    /// Checks Traefik, then tagway on the same files, and then tagway on the printed config alone.
    /// Returns the two runs' reports.
    async fn check(&self, expected: &[Expected<'_>]) -> [Value; 2] {
        wait_for_replies(&self.ports, expected).await;
        let ports = Ports::reserve();
        let web = format!("web={}", ports.web.address());
        let websecure = format!("websecure={}", ports.websecure.address());
        let mut flags = vec!["--traefik-config", &self.static_file, "--listen", &web];
        if self.has_tls {
            flags.extend(["--listen-tls", &websecure]);
        }
        let from_files = self.compare(&flags, &ports, expected).await;

        let print = [&["migrate", "--print-config"], &flags[..]].concat();
        let printed = tempfile::NamedTempFile::new().unwrap();
        fs::write(&printed, run_tagway(&print).await.success()).unwrap();
        let flags = ["--config", printed.path().to_str().unwrap()];
        [from_files, self.compare(&flags, &ports, expected).await]
    }

    async fn compare(&self, flags: &[&str], ports: &Ports, expected: &[Expected<'_>]) -> Value {
        let _tagway = Tagway::run().listen(None).args(flags).start().await;
        wait_for_replies(ports, expected).await;
        let mut pairs = Vec::new();
        for scheme in ["http"].into_iter().chain(self.has_tls.then_some("https")) {
            let url = |ports: &Ports| format!("{scheme}://{}", ports.for_scheme(scheme));
            pairs.extend(["--compare".to_owned(), url(&self.ports), url(ports)]);
        }
        let mut args = [&["migrate", "--json", "--rate", "1000"], flags].concat();
        args.extend(pairs.iter().map(String::as_str));
        let outcome = run_tagway(&args).await;
        assert_eq!(
            outcome.code,
            Some(0),
            "{}{}",
            outcome.stdout,
            outcome.stderr
        );
        serde_json::from_str(&outcome.stdout).unwrap()
    }
}

fn fill_in(from: &Path, to: &Path, values: &[(&str, String)]) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            fill_in(&from, &to, values);
            continue;
        }
        let mut text = fs::read_to_string(from).unwrap();
        for (name, value) in values {
            text = text.replace(&format!("__{name}__"), value);
        }
        fs::write(to, text).unwrap();
    }
}

/// The reply as `status: 200`, a line for each header, and the body.
async fn reply_text(ports: &Ports, url: &str) -> reqwest::Result<String> {
    let mut url = Url::parse(url).unwrap();
    let (host, proxy) = (
        url.domain().unwrap().to_owned(),
        ports.for_scheme(url.scheme()),
    );
    url.set_port(Some(proxy.port())).unwrap();
    let client = client_builder()
        .tls_danger_accept_invalid_certs(true)
        .http1_only()
        .resolve(&host, proxy);
    let reply = Reply::to(client.build()?.get(url).header("host", host)).await?;
    let mut text = format!("status: {}\n", reply.status);
    for (name, value) in &reply.headers {
        text += &format!("{name}: {}\n", value.to_str().unwrap());
    }
    Ok(text + &reply.body)
}

async fn wait_for_replies(ports: &Ports, expected: &[Expected<'_>]) {
    for (url, words) in expected {
        let surprise = async || match reply_text(ports, url).await {
            Ok(text) if words.iter().all(|word| text.contains(word)) => None,
            other => Some(format!("{other:?}")),
        };
        eventually_eq(&format!("what lacks {words:?} at {url}"), surprise, None).await;
    }
}

/// Asserts that both runs compared every route in full, apart from those that mention `words`.
#[track_caller]
fn assert_gaps(reports: &[Value; 2], words: &[&str]) {
    for report in reports {
        let gaps = &report["not_compared"];
        let is_named = |word: &&str| gaps.to_string().contains(word);
        let count = gaps.as_array().unwrap().len();
        assert!(
            count == words.len() && words.iter().all(is_named),
            "{gaps:#}"
        );
    }
}

#[tokio::test]
async fn an_office_with_consul_a_folder_of_files_and_https() {
    let consul = Consul::start().await;
    let [wiki, grafana, hidden, nas] = ["wiki", "grafana", "hidden", "nas"].map(Backend::start);
    for (backend, audience, middleware) in [
        (&wiki, "public", "public@file"),
        (&grafana, "public", "staff@file"),
        (&hidden, "private", "public@file"),
    ] {
        let name = backend.name();
        let rule = format!("traefik.http.routers.{name}.rule=Host(`{name}.office.test`)");
        let uses = format!("traefik.http.routers.{name}.middlewares={middleware}");
        let tags = ["traefik.enable=true", audience, &rule, &uses];
        consul
            .register(&Service::on(name, backend).tags(&tags))
            .await;
    }
    let values = [
        ("CONSUL", format!("127.0.0.1:{}", consul.port())),
        ("NAS", nas.address().to_string()),
    ];
    let hsts = "strict-transport-security: max-age=63072000; includeSubDomains; preload";
    let own_host = format!(r#""host":"{}""#, nas.address());
    let expected: &[Expected<'_>] = &[
        (
            "https://wiki.office.test/",
            &["x-backend: wiki", hsts, "x-frame-options: DENY"],
        ),
        (
            "http://wiki.office.test/a?b=c",
            &[
                "status: 301",
                "location: https://wiki.office.test:",
                "/a?b=c",
            ],
        ),
        ("https://docs.office.test/guide", &["x-backend: wiki"]),
        ("https://docs.office.test/drafts/1", &["status: 404"]),
        ("https://grafana.office.test/", &["status: 401"]),
        ("https://hidden.office.test/", &["status: 404"]),
        ("https://nas.office.test/", &["x-backend: nas", &own_host]),
        ("https://printer.office.test/", &["status: 403"]),
        (
            "https://www.office.test/a",
            &["status: 301", "location: https://office.test/a"],
        ),
    ];
    let reports = Setup::start("office", "traefik.yml", &values)
        .check(expected)
        .await;
    assert_gaps(&reports, &["grafana.office.test", "printer.office.test"]);
}

#[tokio::test]
async fn a_nomad_cluster_with_the_toml_and_rules_of_version_2() {
    let (nomad, legacy) = (Nomad::start().await, Backend::start("legacy"));
    let api = Job::new("api").tags(&[
        "traefik.http.routers.api.rule=Host(`api.test`) && PathPrefix(`/v1`, `/v2`)",
        "traefik.http.routers.api.middlewares=internal@file,cors@file,version",
        "traefik.http.middlewares.version.stripprefix.prefixes=/v1,/v2",
    ]);
    let (blog, worker) = (
        Job::new("blog"),
        Job::new("worker").tags(&["traefik.enable=false"]),
    );
    tokio::join!(
        nomad.deploy(&api),
        nomad.deploy(&blog),
        nomad.deploy(&worker)
    );
    let values = [
        ("NOMAD", nomad.url()),
        ("LEGACY", legacy.address().to_string()),
    ];
    let expected: &[Expected<'_>] = &[
        ("http://blog.apps.test/", &["x-backend: v1-"]),
        ("http://worker.apps.test/", &["status: 404"]),
        ("http://api.test/v2/users", &["x-backend: v1-"]),
        ("http://api.test/v3/users", &["status: 404"]),
        (
            "http://ann.shops.test/items/7",
            &[r#""target":"/shop/items/7""#, "set-cookie: legacy="],
        ),
        ("http://ann.shops.test/items/new", &["status: 404"]),
        (
            "http://reports.test/atom",
            &[r#""target":"/feeds/atom.xml""#],
        ),
    ];
    let reports = Setup::start("cluster", "traefik.toml", &values)
        .check(expected)
        .await;
    assert_gaps(&reports, &["methods other than GET"]);
}

#[tokio::test]
async fn an_edge_with_only_a_file_and_nested_services() {
    let verify = async |headers: HeaderMap| {
        if headers["x-forwarded-uri"] == "/open" {
            return [("x-user", "ann")].into_response();
        }
        let login = format!("https://sso.test/login?state={}", fastrand::u64(..));
        (StatusCode::FOUND, [("location", login)]).into_response()
    };
    let auth = Backend::with_routes("auth", Router::new().route("/verify", any(verify)));
    let failing = |path| Router::new().route(path, any(async || StatusCode::INTERNAL_SERVER_ERROR));
    let stable = Backend::with_routes("stable", failing("/broken"));
    let down = Backend::with_routes("down", failing("/health"));
    let [next, shadow, pages] = ["next", "shadow", "pages"].map(Backend::start);
    let values = [
        ("AUTH", &auth),
        ("STABLE", &stable),
        ("DOWN", &down),
        ("NEXT", &next),
        ("SHADOW", &shadow),
        ("PAGES", &pages),
    ];
    let values = values.map(|(name, backend)| (name, backend.address().to_string()));
    let expected: &[Expected<'_>] = &[
        ("http://shop.test/", &["x-backend: stable"]),
        ("http://shop.test/", &["x-backend: next"]),
        (
            "http://shop.test/search/hats",
            &["x-backend: stable", r#""target":"/hats""#],
        ),
        (
            "http://shop.test/search/a.css",
            &["cache-control: public, max-age=31536000"],
        ),
        (
            "http://shop.test/broken",
            &["status: 500", r#""target":"/500.html""#],
        ),
        ("http://billing.test/", &["x-backend: next"]),
        ("http://admin.test/open", &[r#""x-user":"ann""#]),
        (
            "http://admin.test/panel",
            &["status: 302", "location: https://sso.test/login?state="],
        ),
        ("http://any.test/ping", &["status: 200"]),
    ];
    let reports = Setup::start("edge", "traefik.yml", &values)
        .check(expected)
        .await;
    assert_gaps(&reports, &[]);
    assert!(shadow.replies() > 0);
}
