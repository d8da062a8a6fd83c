//! Tests TLS options, listed certificates and client certificates, beside the real Traefik.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use rcgen::{CertificateParams, DnType, KeyPair, SanType};
use serde_json::Value;
use tagway_config::{Config, Overrides};

use super::Site;
use crate::support::{Consul, Outcome, Port, Process, Service, Tagway};
use crate::support::{eventually, eventually_eq, tool};

const OPTIONS: &str = "
  options:
    default: {minVersion: VersionTLS12}
    modern: {minVersion: VersionTLS13}
    old:
      maxVersion: VersionTLS12
      cipherSuites: [TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384, TLS_RSA_WITH_AES_128_CBC_SHA]
      curvePreferences: [CurveP256, CurveP521]
      alpnProtocols: [http/1.1, acme-tls/1]
    strict: {sniStrict: true}
    mtls: {clientAuth: {caFiles: [$CA]}}
    given: {clientAuth: {caFiles: [$CA], clientAuthType: VerifyClientCertIfGiven}}
    any: {clientAuth: {clientAuthType: RequireAnyClientCert}}
    asked: {clientAuth: {clientAuthType: RequestClientCert}}
    broken: {clientAuth: {caFiles: [$CA], clientAuthType: Always}}
";
const ROUTERS: [&str; 10] = [
    "default", "modern", "old", "strict", "mtls", "given", "any", "asked", "broken", "missing",
];
const NAME_FIELDS: [&str; 7] = [
    "country",
    "province",
    "locality",
    "organization",
    "commonName",
    "serialNumber",
    "domainComponent",
];

impl Site {
    /// Requests `host` at `address`, whatever certificate the server shows.
    async fn ask(&self, address: SocketAddr, host: &str, args: &[&str]) -> Outcome {
        let mut curl = Command::new(tool("curl"));
        curl.env_clear().current_dir(self.folder.path());
        curl.args(["-q", "-sikv", "--connect-to", &format!("::{address}")]);
        curl.args(args).arg(format!("https://{host}/"));
        Outcome::of(curl).await
    }

    /// The protocol and the status, or `refused`, and the headers about the client's certificate.
    async fn result(&self, address: SocketAddr, host: &str, args: &[&str]) -> (String, String) {
        let reply = self.ask(address, host, args).await.stdout;
        let status = reply.split(' ').take(2).collect::<Vec<_>>().join(" ");
        let header = |name: &str| {
            let (_, rest) = reply.split_once(&format!("\"{name}\":\""))?;
            rest.split('"').next()
        };
        let headers = ["cert", "cert-info"]
            .map(|end| header(&format!("x-forwarded-tls-client-{end}")).unwrap_or_default());
        let status = if reply.is_empty() { "refused" } else { &status };
        (status.to_owned(), headers.concat())
    }

    /// Writes `client.pem`, with every kind of name, and `stranger.pem` from another authority.
    fn write_clients(&self) {
        let names = ["192.0.2.1", "ann.test", "::1"].map(str::to_owned);
        let mut params = CertificateParams::new(names).unwrap();
        params.subject_alt_names.extend([
            SanType::URI("spiffe://test/ann".try_into().unwrap()),
            SanType::Rfc822Name("ann@a.test".try_into().unwrap()),
        ]);
        let domain_component = vec![0, 9, 2342, 19_200_300, 100, 1, 25];
        for (part, value) in [
            (DnType::CommonName, "Ann ~*+ Zoë"),
            (DnType::OrganizationName, "Shop, Inc."),
            (DnType::OrganizationalUnitName, "Ops"),
            (DnType::CountryName, "FR"),
            (DnType::LocalityName, "Lyon"),
            (DnType::StateOrProvinceName, "Rhône"),
            (DnType::CustomDnType(vec![2, 5, 4, 5]), "42"),
            (DnType::CustomDnType(domain_component), "test"),
        ] {
            params.distinguished_name.push(part, value);
        }
        let key = KeyPair::generate().unwrap();
        let own = params.signed_by(&key, &self.authority).unwrap();
        let chain = [own.pem(), self.authority.pem(), key.serialize_pem()];
        self.write("client.pem", &chain.concat());
        self.write("stranger.pem", &Self::new().issue("x", "x").concat());
    }

    /// Writes Traefik's two files. `tls` is the content of the dynamic file's `tls` key.
    fn write_traefik_files(&self, port: &Port, providers: &str, tls: &str) -> String {
        let tls = tls.replace("$CA", &format!("{:?}", self.path("ca.pem")));
        self.write("dynamic.yml", &format!("tls:{tls}"));
        let (address, dynamic) = (port.address(), self.path("dynamic.yml"));
        let text = format!(
            "global: {{checkNewVersion: false}}\nentryPoints:\n  websecure:\n    address: '{address}'\n    http: {{tls: {{}}}}\n\
             providers:\n  file: {{filename: {dynamic:?}}}\n{providers}"
        );
        self.write("traefik.yml", &text);
        self.path("traefik.yml").display().to_string()
    }
}

/// One router for each set of options, each of which passes the client's certificate on.
fn tags() -> Vec<String> {
    let mut tags = vec!["traefik.enable=true".to_owned()];
    let mut fields = Vec::from(
        ["serialNumber", "notBefore", "notAfter", "sans"].map(|field| format!("info.{field}")),
    );
    fields.extend(["pem", "info.subject.organizationalUnit"].map(str::to_owned));
    for role in ["subject", "issuer"] {
        fields.extend(NAME_FIELDS.map(|field| format!("info.{role}.{field}")));
    }
    for field in fields {
        tags.push(format!(
            "traefik.http.middlewares.pass.passtlsclientcert.{field}=true"
        ));
    }
    for name in ROUTERS {
        let router = format!("traefik.http.routers.{name}");
        let provider = if name == "default" { "" } else { "@file" };
        tags.push(format!("{router}.rule=Host(`{name}.test`)"));
        tags.push(format!("{router}.tls.options={name}{provider}"));
        tags.push(format!("{router}.middlewares=pass"));
    }
    tags
}

#[tokio::test]
async fn tls_options_and_client_certificates_work_as_in_traefik() {
    let (site, consul, port) = (Site::new(), Consul::start().await, Port::reserve());
    site.write_clients();
    let tags = tags();
    let tags: Vec<_> = tags.iter().map(String::as_str).collect();
    let service = Service::on("app", &site.backend).tags(&tags);
    consul.register(&service).await;
    let catalog = format!(
        "  consulCatalog:\n    exposedByDefault: false\n    refreshInterval: 100ms\n    endpoint: {{address: '127.0.0.1:{}'}}",
        consul.port()
    );
    let file = site.write_traefik_files(&port, &catalog, OPTIONS);
    let mut command = Command::new(tool("traefik"));
    command.arg(format!("--configFile={file}"));
    let _traefik = Process::spawn(command);
    let launch = Tagway::run().consul(&consul).args(&["--tags", "traefik"]);
    let launch = launch.args(&["--traefik-config", &file, "--listen-tls", "127.0.0.1:0"]);
    let tagway = launch.start().await;
    let (ours, theirs) = (tagway.listener("websecure"), port.address());

    let (known, stranger) = (["--cert", "client.pem"], ["--cert", "stranger.pem"]);
    for address in [ours, theirs] {
        let served = async || site.result(address, "mtls.test", &known).await.0;
        eventually_eq("the routers", served, "HTTP/2 200").await;
    }
    let forged = ["-H", "X-Forwarded-Tls-Client-Cert: forged"];
    let suite = |name| ["--tls-max", "1.2", "--ciphers", name];
    let cases: [(&str, &[&str], &str); 22] = [
        ("default.test", &["--tls-max", "1.2"], "HTTP/2 200"),
        ("default.test", &forged, "HTTP/2 200"),
        ("unknown.test", &[], "HTTP/2 404"),
        ("modern.test", &[], "HTTP/2 200"),
        ("modern.test", &["--tls-max", "1.2"], "refused"),
        ("old.test", &["--tlsv1.3"], "refused"),
        ("strict.test", &[], "refused"),
        ("mtls.test", &[], "refused"),
        ("mtls.test", &stranger, "refused"),
        ("mtls.test", &known, "HTTP/2 200"),
        ("given.test", &forged, "HTTP/2 200"),
        ("given.test", &known, "HTTP/2 200"),
        ("given.test", &stranger, "refused"),
        ("any.test", &[], "refused"),
        ("any.test", &stranger, "HTTP/2 200"),
        ("asked.test", &[], "HTTP/2 200"),
        ("asked.test", &stranger, "HTTP/2 200"),
        ("default.test", &["-H", "Host: mtls.test"], "HTTP/2 421"),
        ("asked.test", &["-H", "Host: mtls.test"], "HTTP/2 421"),
        ("127.0.0.1", &["-H", "Host: mtls.test"], "HTTP/2 421"),
        ("modern.test", &["-H", "Host: default.test"], "HTTP/2 421"),
        (
            "old.test",
            &suite("ECDHE-ECDSA-AES128-GCM-SHA256"),
            "refused",
        ),
    ];
    for (host, args, expected) in cases {
        let (status, headers) = site.result(ours, host, args).await;
        assert_eq!(status, expected, "{host} {args:?}");
        let shows_certificate = args.contains(&"--cert") && status != "refused";
        assert_eq!(!headers.is_empty(), shows_certificate, "{host} {args:?}");
        let in_traefik = site.result(theirs, host, args).await;
        assert_eq!((status, headers), in_traefik, "{host} {args:?}");
    }
    for host in ["broken.test", "missing.test"] {
        assert_eq!(site.result(ours, host, &known).await.0, "HTTP/2 503");
    }
    tagway
        .wait_for_problem(&["dynamic.yml", "clientAuthType", "shut"])
        .await;

    // With a certificate for their hosts, the strict options and the ECDSA suite let clients in.
    let listed = ["strict.test", "old.test"].map(|host| {
        let [chain, key] = site.issue(host, host).map(Value::from);
        format!("\n    - {{certFile: {chain}, keyFile: {key}}}")
    });
    let tls = format!("\n  certificates:{}{OPTIONS}", listed.concat());
    site.write_traefik_files(&port, &catalog, &tls);
    for address in [ours, theirs] {
        let served = async || site.result(address, "strict.test", &[]).await.0;
        eventually_eq("the certificate", served, "HTTP/2 200").await;
        for (name, expected) in [
            ("ECDHE-ECDSA-AES256-GCM-SHA384", "HTTP/1.1 200"),
            ("ECDHE-ECDSA-AES128-GCM-SHA256", "refused"),
        ] {
            let args = ["--ciphers", name];
            assert_eq!(site.result(address, "old.test", &args).await.0, expected);
        }
    }
}

#[tokio::test]
async fn listed_certificates_are_followed_and_a_bad_one_costs_no_other() {
    let (site, port) = (Site::new(), Port::reserve());
    site.write("a.pem", &site.issue("a", "a.test").concat());
    site.write("default.pem", &site.issue("fallback", "c.test").concat());
    let [chain, key] = site.issue("inline", "b.test");
    let secret = key.lines().nth(1).unwrap();
    let pair = |name: &str| format!("{{certFile: {0:?}, keyFile: {0:?}}}", site.path(name));
    let tls = format!(
        "\n  certificates:\n    - {}\n    - {}\n    - {{certFile: {}, keyFile: {}}}\n",
        pair("missing.pem"),
        pair("a.pem"),
        Value::from(chain),
        Value::from(key.as_str()),
    );
    let file = site.write_traefik_files(&port, "", &tls);
    let args = ["--traefik-config", &file, "--listen-tls", "127.0.0.1:0"];
    let tagway = Tagway::run().args(&args).start().await;
    for (host, label) in [
        ("a.test", "a"),
        ("b.test", "inline"),
        ("c.test", "tagway default certificate"),
    ] {
        assert_eq!(site.shown(&tagway, host).await, label);
    }
    tagway.wait_for_problem(&["missing.pem"]).await;

    site.write("a.pem", &site.issue("renewed", "a.test").concat());
    let shown = async |host: &str| site.shown(&tagway, host).await;
    eventually_eq("the renewal", async || shown("a.test").await, "renewed").await;
    let default = pair("default.pem");
    let tls = format!("{tls}  stores: {{default: {{defaultCertificate: {default}}}}}");
    site.write_traefik_files(&port, "", &tls);
    eventually_eq("the default", async || shown("d.test").await, "fallback").await;

    let mut flags = Overrides::default();
    flags.traefik_config = Some(file.into());
    let printed = Config::print(None, &flags).unwrap();
    assert!(printed.contains("a.pem"), "{printed}");
    let problems = Value::from(tagway.problems().await).to_string();
    for text in [printed, problems, tagway.process.log()] {
        assert!(!text.contains(secret), "{text}");
    }
}

#[tokio::test]
async fn a_native_route_never_takes_a_laxer_connection() {
    let site = Site::new();
    site.write_clients();
    let config = "[tls]
        min_version = '1.3'
        hsts = '2y'
        hsts_subdomains = true
        hsts_preload = true
        options.default.client_ca = $CA
        options.open = {}
        options.staff.client_ca = $CA
        [filter.who]\ntype = 'client_cert'\ninfo = ['subject.country']
        [[route]]\nmatch = 'open.test/open'\nrespond = 204\ntls_options = 'open'
        [[route]]\nmatch = 'staff.test/'\nservice = 'app'\ntls_options = 'Staff'\nuse = 'who'
        [[route]]\nmatch = 'mixed.test/'\nrespond = 204\ntls_options = 'open'
        [[route]]\nmatch = 'mixed.test/staff'\nrespond = 204\ntls_options = 'staff'
        [[route]]\nmatch = 'db.test'\nservice = 'app'\nproto = 'tcp'\nend_tls = true\ntls_options = 'open'";
    let tagway = site.start(config).await;
    let (address, known) = (tagway.listener("websecure"), ["--cert", "client.pem"]);
    let open = ["--request-target", "/open"];
    let cases: [(&str, &[&str], &str); 7] = [
        ("open.test", &open, "HTTP/2 204"),
        ("open.test", &["--tls-max", "1.2"], "refused"),
        // The route for every host has the default options, which ask for a certificate.
        ("open.test", &[], "HTTP/2 421"),
        ("shop.test", &[], "refused"),
        ("shop.test", &known, "HTTP/2 200"),
        ("staff.test", &[], "refused"),
        ("db.test", &[], "HTTP/1.1 200"),
    ];
    for (host, args, expected) in cases {
        let status = site.result(address, host, args).await.0;
        assert_eq!(status, expected, "{host} {args:?}");
    }
    tagway
        .wait_for_problem(&["mixed.test", "different TLS options"])
        .await;
    assert_eq!(tagway.answerer("staff.test").await, "421");
    let reply = site.ask(address, "staff.test", &known).await.stdout;
    for part in [
        "max-age=63115200; includeSubDomains; preload\r\n",
        "\"Subject%3D%22C%3DFR%22%2C\"",
    ] {
        assert!(reply.contains(part), "{reply}");
    }

    fs::write(site.path("ca.pem"), Site::new().authority.pem()).unwrap();
    let is_refused = async || site.result(address, "staff.test", &known).await.0 == "refused";
    eventually("the new authority", is_refused).await;

    for (keys, cause) in [
        ("hsts = '2y', hsts_preload = true", "hsts_subdomains"),
        (
            "hsts = '1d', hsts_subdomains = true, hsts_preload = true",
            "365d",
        ),
        ("min_version = '1.1'", "1.2"),
        ("options.a.client_auth = 'required'", "needs client_ca"),
        ("options.a.curves = ['P-1']", "unknown curve"),
    ] {
        let launch = Tagway::run().config(&format!("tls = {{ {keys} }}"));
        launch.outcome().await.assert_failure(&[cause]);
    }
}
