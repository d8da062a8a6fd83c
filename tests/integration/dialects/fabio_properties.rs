//! Tests `--fabio-config`. Its TLS listeners are tested in `tls/fabio.rs`.

use std::fs;
use std::path::PathBuf;

use tagway_config::{Config, Overrides, Switch};
use tempfile::TempDir;

use crate::support::*;

/// A folder with `fabio.properties`, in whose text `$DIR` stands for the folder.
struct Setup(TempDir);

impl Setup {
    fn new(properties: &str) -> Self {
        let setup = Self(tempfile::tempdir().unwrap());
        setup.write("fabio.properties", properties);
        setup
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("fabio.properties")
    }

    fn write(&self, name: &str, text: &str) {
        let text = text.replace("$DIR", self.0.path().to_str().unwrap());
        let draft = self.0.path().join("draft");
        fs::write(&draft, text).unwrap();
        fs::rename(draft, self.0.path().join(name)).unwrap();
    }

    fn launch(&self) -> Launch {
        let launch = Tagway::run().listen(None);
        launch.args(&["--fabio-config", self.path().to_str().unwrap()])
    }

    /// Loads the config, which opens no socket.
    fn load(&self) -> Result<Config, String> {
        let mut flags = Overrides::default();
        flags.fabio_config = Some(self.path());
        Config::load(None, &flags).map_err(|error| error.to_string())
    }
}

#[tokio::test]
async fn consuls_services_are_served_with_fabios_headers_logins_and_replies() {
    let consul = Consul::start().await;
    let (shop, port) = (Backend::start("shop"), Port::reserve());
    let tcp = format!("route-:{} proto=tcp", port.number());
    let tags = [
        "route-/Shop",
        "route-/staff auth=Staff",
        "route-/ldap auth=ldap",
        "route-/gone",
        &tcp,
    ];
    let service = Service::on("shop", &shop).tags(&tags).check("warning");
    consul.register(&service).await;
    consul.kv_put("edge/routes", "route del shop /gone").await;
    let properties = format!(
        "\u{feff}# The edge\n\
         proxy.addr = 127.0.0.1:0;rt=5s, \\\n  {};proto=tcp\n\
         registry.consul.addr = ${{AGENT}}\n\
         registry.consul.tagprefix = route-\n\
         registry.consul.kvpath = /edge/routes\n\
         registry.consul.service.status = passing, warning\n\
         Proxy.Matcher = iprefix\n\
         proxy.noroutestatus = 999\n\
         proxy.localip = 192.0.2.9\n\
         proxy.header.clientip = X-Client-Ip\n\
         proxy.header.requestid = X-Trace\n\
         proxy.header.tls = X-Secure\n\
         proxy.auth = name=staff;type=basic;file=$DIR/users;refresh=5s, name=ldap;type=ldap\n\
         metrics.target = statsd\n",
        port.address()
    );
    let setup = Setup::new(&properties.replace('\n', "\r\n"));
    setup.write("users", "ann:{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g=");
    let agent = format!("127.0.0.1:{}", consul.port());
    let tagway = setup.launch().env("AGENT", &agent).start().await;

    for (url, expected) in [
        ("/shop", "shop"),
        ("/staff", "401"),
        ("/ldap", "503"),
        ("/gone", "999"),
    ] {
        assert_eq!(tagway.answerer(url).await, expected, "{url}");
    }
    let login = async || {
        let request = tagway.get("/staff").basic_auth("ann", Some("password"));
        request.reply().await.answerer()
    };
    assert_eq!(login().await, "shop");
    let request = "GET / HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n";
    let by_port = Reply::to_raw(port.address(), request).await;
    assert_eq!(by_port.answerer(), "shop");

    let forged = tagway.get("/shop").header("x-secure", "yes");
    let echo = forged.header("x-client-ip", "192.0.2.1").reply().await;
    let headers = &echo.json()["headers"];
    assert_eq!(headers["x-client-ip"], "127.0.0.1");
    assert_eq!(headers["x-trace"], echo.header("x-request-id").unwrap());
    assert!(headers["x-secure"].is_null());
    assert_eq!(
        headers["forwarded"],
        "for=127.0.0.1; proto=http; by=192.0.2.9; httpproto=http/1.1"
    );

    for words in [
        ["fabio.properties:14", "auth=ldap are shut"],
        ["fabio.properties:15", "metrics.target"],
    ] {
        tagway.wait_for_problem(&words).await;
    }
    let is_registered = async || consul.get("/v1/catalog/services").await["fabio"].is_array();
    eventually("tagway to register as Fabio did", is_registered).await;
    setup.write("users", "bob:{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g=");
    eventually_eq("ann to be refused", login, "401".to_owned()).await;
}

#[tokio::test]
async fn a_file_of_routes_is_followed_and_its_printed_config_serves_alike() {
    let (one, two) = (Backend::start("one"), Backend::start("two"));
    let properties = "proxy.addr = 127.0.0.1:0\nregistry.backend = file\n\
                      registry.file.path = $DIR/routes\nregistry.file.noroutehtmlpath = $DIR/lost";
    let setup = Setup::new(properties);
    let broad = format!("route add one a.test/ http://{}/\n", one.address());
    let narrow = format!("route add two a.test/two http://{}/\n", two.address());
    setup.write("routes", &format!("{broad}{narrow}"));
    setup.write("lost", "<p>Lost?</p>");
    let path = setup.path();
    let args = ["migrate", "--fabio-config", path.to_str().unwrap()];
    let report = run_tagway(&args).await.success();
    assert!(report.contains("a.test/two"), "{report}");
    let printed = run_tagway(&[&args[..], &["--print-config"]].concat()).await;
    let native = Tagway::run().listen(None).config(&printed.success());
    let (tagway, native) = (setup.launch().start().await, native.start().await);
    for proxy in [&tagway, &native] {
        assert_eq!(proxy.answerer("a.test/").await, "one");
        assert_eq!(proxy.answerer("a.test/two").await, "two");
        for accept in ["*/*", "text/html"] {
            let request = proxy.get("b.test/").header("accept", accept);
            let reply = request.reply().await;
            assert_eq!(reply.answerer(), "404");
            assert_eq!(reply.body, "<p>Lost?</p>");
        }
    }

    setup.write("routes", &broad);
    tagway.wait_for_answerer("a.test/two", "one").await;
    setup.write(
        "fabio.properties",
        &format!("{properties}\nproxy.matcher = regex"),
    );
    let words = ["fabio.properties:5", "proxy.matcher"];
    tagway.wait_for_problem(&words).await;
    assert_eq!(tagway.answerer("a.test/").await, "one");
    setup.write(
        "fabio.properties",
        &format!("{properties}\nproxy.allow = ip:10.0.0.0/8"),
    );
    tagway.wait_for_answerer("a.test/", "403").await;
    tagway.wait_for_problem(&["proxy.allow", "are shut"]).await;
}

#[test]
fn absent_keys_have_fabios_defaults() {
    let config = Setup::new("# nothing\n").load().unwrap();
    let listeners = config.startup.listeners.iter();
    let addresses = Vec::from_iter(listeners.map(|it| it.address.to_string()));
    assert_eq!(addresses, ["0.0.0.0:9999"]);
    let consul = Switch::On(Some("http://localhost:8500".into()));
    assert_eq!(config.startup.consul, consul);
    assert_eq!(config.startup.register_as.as_deref(), Some("fabio"));
    assert_eq!(config.traffic.timeout.as_secs(), 24 * 3600);
    assert!(config.findings.iter().all(|finding| finding.harmless));
}

#[test]
fn timeouts_and_operations_carry_over_and_no_plain_listener_is_added() {
    let setup = Setup::new(
        "proxy.addr = addr=:81;proto=tcp;it=2m;wt=1.5s, :82;proto=tcp+sni;wt=0\n\
         proxy.readtimeout = 1m30s\nproxy.responseheadertimeout = 5s\nproxy.dialtimeout = 500ms\n\
         proxy.shutdownwait = 12s\nproxy.deregistergraceperiod = 3s\n\
         registry.consul.register.enabled = false\nregistry.consul.register.tags = a\n\
         ui.addr = 127.0.0.1:9998\nlog.access.target = stdout\nruntime.gomaxprocs = 3",
    );
    let config = setup.load().unwrap();
    let (limits, traffic, startup) = (&config.limits, &config.traffic, &config.startup);
    let timeouts = [
        limits.idle_timeout,
        limits.write_timeout,
        limits.read_timeout,
        traffic.timeout,
        config.upstream.connect_timeout,
        traffic.drain_timeout,
        traffic.shutdown_delay,
    ];
    assert_eq!(
        timeouts.map(|it| it.as_millis()),
        [120_000, 1500, 90_000, 5000, 500, 12_000, 3000]
    );
    let names = Vec::from_iter(startup.listeners.iter().map(|it| &it.name));
    assert_eq!(names, ["tcp", "tcp2"]);
    assert_eq!(startup.register_as, None);
    assert_eq!(startup.admin.port(), 9998);
    assert_eq!(startup.log.access, Some("-".into()));
    assert_eq!(startup.threads.unwrap().get(), 3);
    assert!(config.findings.iter().all(|finding| finding.harmless));
}

#[test]
fn a_bad_value_is_refused_with_its_line_and_cause() {
    for (line, cause) in [
        ("proxy.addr = :80;proto=udp", "is none of http"),
        ("proxy.addr = :443;proto=https", "needs cs="),
        ("proxy.addr = :443;cs=nope", "no source named"),
        ("proxy.addr = {{ GetPrivateIP }}:80", "Go templates"),
        ("proxy.addr = :80;rt=\"1s", "quote"),
        ("proxy.addr = ,;", "proxy.addr"),
        ("proxy.cs = type=file", "lacks cs="),
        ("proxy.dialtimeout = soon", "not a duration"),
        ("proxy.noroutestatus = 42", "200 to 999"),
        ("proxy.header.tls = a b", "not a header name"),
        ("proxy.auth = name=a;type=basic", "lacks file="),
        ("registry.backend = file", "registry.file.path"),
    ] {
        let error = Setup::new(&format!("# Fabio\n{line}")).load().unwrap_err();
        let is_clear = error.contains("fabio.properties:2") && error.contains(cause);
        assert!(is_clear, "{line}: {error}");
    }
}
