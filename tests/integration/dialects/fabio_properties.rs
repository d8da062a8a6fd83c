//! Tests `--fabio-config`.

use std::fs;
use std::path::PathBuf;

use tagway_config::{Config, Overrides, Switch};
use tempfile::TempDir;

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

    /// Loads the config, which opens no socket.
    fn load(&self) -> Result<Config, String> {
        let mut flags = Overrides::default();
        flags.fabio_config = Some(self.path());
        Config::load(None, &flags).map_err(|error| error.to_string())
    }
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
