//! Tests wildcards and the DNS-01 challenge, against a real CA and a real DNS server.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::import::{entry, from_traefik, write_static};
use super::pebble::Pebble;
use super::{DAY, route};
use crate::support::{
    Backend, Consul, Knot, Launch, Nomad, Port, Signal, Tagway, TsigKey, eventually, eventually_eq,
    eventually_some, run_tagway,
};

const KEY: TsigKey = TsigKey {
    name: "acme-key",
    secret: "b25seS1mb3ItdGhlLXRlc3RzLW9mLXRhZ3dheS0xMjM=",
};
/// The records that lead the CA's HTTP challenges to loopback.
const HOSTS: &str = "@ A 127.0.0.1\n* A 127.0.0.1\n";
const WILDCARD: &str = "wildcards = [' *.Shop.Test. ']\n";

async fn servers(lifetime: u32, zones: &[(&str, &str)]) -> (Knot, Pebble) {
    let knot = Knot::start(Port::reserve(), zones, Some(KEY)).await;
    let pebble = Pebble::start_with_dns(lifetime, Some(knot.address())).await;
    (knot, pebble)
}

fn rfc2136(knot: &Knot) -> String {
    let (server, TsigKey { name, secret }) = (knot.address(), KEY);
    format!(
        "[acme.dns]\nresolvers = ['{server}']\n[acme.dns.rfc2136]\nnameserver = '{server}'\n\
         tsig_key = '{name}'\ntsig_secret = '{secret}'\ntsig_algorithm = 'HMAC-SHA256.'\n"
    )
}

fn launch(config: &str) -> Launch {
    let launch = Tagway::run().config(config);
    launch.args(&["--listen-tls", "127.0.0.1:0"])
}

fn routes(hosts: &[&str]) -> String {
    hosts.iter().map(|it| route(&format!("{it}/"))).collect()
}

/// A program for `exec` that writes down its arguments, and then runs `body`.
struct Hook(TempDir);

impl Hook {
    fn new(body: &str) -> Self {
        let hook = Self(tempfile::tempdir().unwrap());
        let script = format!("#!/bin/sh\necho \"$@\" >>\"$0.calls\"\n{body}\n");
        fs::write(hook.path(), script).unwrap();
        fs::set_permissions(hook.path(), fs::Permissions::from_mode(0o755)).unwrap();
        hook
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("dns hook")
    }

    fn table(&self, resolvers: &[&Knot]) -> String {
        let resolvers = Vec::from_iter(resolvers.iter().map(|it| it.address().to_string()));
        let path = self.path();
        format!("[acme.dns]\nexec = {path:?}\nresolvers = {resolvers:?}\n")
    }

    fn read(&self, extension: &str) -> String {
        fs::read_to_string(self.path().with_extension(extension)).unwrap_or_default()
    }

    /// Waits for the call with this index, and returns its arguments.
    async fn call(&self, index: usize) -> String {
        let call = async || self.read("calls").lines().nth(index).map(str::to_owned);
        eventually_some("a call of the hook", call).await
    }
}

/// The zone file's line for a call of `present`.
fn record_of(call: &str) -> String {
    let [_, name, value] = call.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{call}");
    };
    format!("{name} TXT \"{value}\"\n")
}

/// Two replicas order one wildcard through a delegation, whose other value must stay.
async fn replicas_share_a_wildcard(join: impl Fn(Launch) -> Launch) {
    let shop = format!("{HOSTS}_acme-challenge CNAME hop\nhop CNAME proof\nproof TXT other");
    let (knot, pebble) = servers(DAY, &[("shop.test", &shop)]).await;
    let hosts = routes(&["a.shop.test", "b.shop.test", "shop.test", "a.b.shop.test"]);
    let config = format!("{hosts}{}{WILDCARD}{}", pebble.table(), rfc2136(&knot));
    let reachable = launch(&config).listen(Some(&pebble.challenge_address()));
    let front = join(reachable).start().await;
    let mut other = join(launch(&config)).start().await;

    let wildcard = pebble.certificate(&front, "a.shop.test").await;
    for host in ["a.shop.test", "b.shop.test", "unrouted.shop.test"] {
        assert_eq!(pebble.certificate(&other, host).await, wildcard);
    }
    for host in ["shop.test", "a.b.shop.test"] {
        assert_ne!(pebble.certificate(&other, host).await, wildcard);
    }
    let zone = knot.zone("shop.test");
    assert!(
        zone.matches("TXT").count() == 1 && zone.contains("other"),
        "{zone}"
    );

    other.restart().await;
    assert_eq!(pebble.certificate(&other, "b.shop.test").await, wildcard);
    assert_eq!(pebble.orders(), 3);
    let series = "tagway_certificate_expiry_timestamp_seconds{name=\"acme/*.shop.test\"}";
    assert!(front.series(series).await.is_some());
    for tagway in [&front, &other] {
        assert_eq!(tagway.problems().await, [] as [Value; 0]);
        assert!(!tagway.process.log().contains(KEY.secret));
    }
}

#[tokio::test]
async fn replicas_share_a_wildcard_through_consul() {
    let consul = Consul::start().await;
    replicas_share_a_wildcard(|launch| launch.consul(&consul)).await;
}

#[tokio::test]
async fn replicas_share_a_wildcard_through_nomad() {
    let nomad = Nomad::start().await;
    replicas_share_a_wildcard(|launch| launch.nomad(&nomad)).await;
}

#[tokio::test]
async fn a_failing_wildcard_names_the_cause_and_orders_no_host() {
    let shop = format!(
        "{HOSTS}_acme-challenge.loop CNAME a\na CNAME _acme-challenge.loop\n\
        _acme-challenge.far CNAME proof.other.test."
    );
    let (knot, pebble) = servers(DAY, &[("shop.test", &shop), ("other.test", "")]).await;
    let hosts = routes(&["a.shop.test", "b.shop.test"]);
    let good = format!("{hosts}{}{WILDCARD}{}", pebble.table(), rfc2136(&knot));
    let unsigned = &good[..good.find("tsig_key").unwrap()];
    let looped = good
        .replace("*.Shop", "*.loop.shop")
        .replace(&hosts, "")
        .replace("domains = ['shop.test']", "");
    let cases = [
        (good.replace("b25seS1m", "AAAAAAAA"), "BADSIG"),
        (good.replace(KEY.name, "unknown"), "BADKEY"),
        (unsigned.to_owned(), "without a TSIG key"),
        (format!("{good}zone = 'other.test'"), "NOTZONE"),
        (format!("{good}zone = 'test'"), "NOTAUTH"),
        // Knot follows no CNAME into another zone, so the CA does not find this record.
        (looped.replace("*.loop", "*.far"), "could not validate"),
        (looped, "form a loop"),
    ];
    for (index, (config, cause)) in cases.iter().enumerate() {
        let tagway = launch(config).start().await;
        let words = ["the order for *.", "failed", *cause];
        let shown = tagway.wait_for_problem(&words).await.to_string() + &tagway.process.log();
        assert!(!shown.contains(&KEY.secret[8..]), "{shown}");
        assert_eq!(pebble.orders(), index + 1, "{cause}");
    }
    let log = knot.process.log();
    assert_eq!(
        log.matches("[other.test.] DDNS, finished, serial").count(),
        2,
        "{log}"
    );
}

#[tokio::test]
async fn a_program_sets_the_record_and_every_resolver_must_show_it() {
    let (mut knot, pebble) = servers(DAY, &[("shop.test", HOSTS)]).await;
    let mut lagging = Knot::start(Port::reserve(), &[("shop.test", "")], None).await;
    let hook = Hook::new("");
    let dns = hook.table(&[&lagging, &knot]);
    let acme = format!("{}{WILDCARD}{dns}", pebble.table());
    let config = launch(&acme).listen(Some(&pebble.challenge_address()));
    let mut tagway = config.start().await;

    // A shutdown removes the record, and costs the next start no backoff.
    let stopped = hook.call(0).await;
    assert!(stopped.starts_with("present _acme-challenge.shop.test. "));
    tagway.process.signal(Signal::SIGTERM);
    assert!(tagway.process.exited().await.success());
    assert_eq!(
        hook.call(1).await,
        stopped.replacen("present", "cleanup", 1)
    );

    // After a crash the next order by DNS removes the record.
    tagway.restart().await;
    let crashed = hook.call(2).await;
    tagway.process.kill();
    let acme = acme.replace("*.Shop", "*.eu.shop");
    tagway.replace_config(&acme);
    tagway.restart().await;
    assert_eq!(
        hook.call(3).await,
        crashed.replacen("present", "cleanup", 1)
    );

    // The CA's own server lacks the record, so a validation now would fail for good. Other hosts
    // get their certificates meanwhile.
    let present = hook.call(4).await;
    // These values make the answer too large for UDP.
    let others: String = (0..30)
        .map(|index| format!("_acme-challenge.eu TXT other-{index:060}\n"))
        .collect();
    lagging
        .replace_zone("shop.test", &(others + &record_of(&present)))
        .await;
    tagway.replace_config(&(route("www.shop.test/") + &acme));
    pebble.certificate(&tagway, "www.shop.test").await;
    knot.replace_zone("shop.test", &record_of(&present)).await;
    pebble.certificate(&tagway, "a.eu.shop.test").await;
    assert_eq!(
        hook.call(5).await,
        present.replacen("present", "cleanup", 1)
    );
    assert_eq!(tagway.problems().await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_program_that_fails_or_hangs_or_does_nothing_is_cleaned_up_after() {
    let (knot, pebble) = servers(DAY, &[("shop.test", HOSTS)]).await;
    let noisy = "head -c 1000000 /dev/zero; echo no such zone >&2; exit 3";
    let hanging = "[ $1 = cleanup ] && exit; sleep 100 & echo $! >\"$0.child\"; wait";
    for (body, key, words) in [
        (noisy, "", ["exit status: 3", "no such zone"]),
        (hanging, "timeout = '2s'", ["present", "timed out after 2s"]),
        (
            "cat",
            "propagation_timeout = '2s'",
            ["is not visible", "does not have it"],
        ),
    ] {
        let hook = Hook::new(body);
        let config = format!("{}{WILDCARD}{}{key}", pebble.table(), hook.table(&[&knot]));
        let tagway = launch(&config).start().await;
        tagway.wait_for_problem(&words).await;
        assert!(hook.call(1).await.starts_with("cleanup"));
        if let Ok(child) = hook.read("child").trim().parse::<u32>() {
            // A zombie has no command line.
            let command = || fs::read(format!("/proc/{child}/cmdline")).unwrap_or_default();
            eventually("the hook's child to end", async || command().is_empty()).await;
        }
    }
    assert_eq!(pebble.orders(), 3);

    let hook = Hook::new("");
    fs::set_permissions(hook.path(), fs::Permissions::from_mode(0o644)).unwrap();
    let dns = hook.table(&[&knot]);
    let config = format!(
        "listen_tls = '127.0.0.1:0'\n{}{WILDCARD}{dns}",
        pebble.table()
    );
    let tagway = launch(&config).start().await;
    tagway
        .wait_for_problem(&["dns hook", "not executable"])
        .await;
    fs::remove_file(hook.path()).unwrap();
    let checked = run_tagway(&["check", tagway.config_file().to_str().unwrap()]).await;
    checked.assert_failure(&["dns hook", "does not exist"]);
    assert_eq!(pebble.orders(), 3);
}

#[tokio::test]
async fn a_host_keeps_a_valid_certificate_until_its_wildcard_takes_over() {
    let (knot, pebble) = servers(30, &[("shop.test", HOSTS)]).await;
    let before = route("a.shop.test/") + &pebble.table();
    let config = launch(&before).listen(Some(&pebble.challenge_address()));
    let mut tagway = config.start().await;
    let own = pebble.certificate(&tagway, "a.shop.test").await;

    let good = route("b.shop.test/") + &before + WILDCARD + &rfc2136(&knot);
    tagway.replace_config(&good.replace(KEY.name, "unknown"));
    tagway.wait_for_problem(&["*.shop.test", "BADKEY"]).await;
    let is_renewed = async || pebble.certificate(&tagway, "a.shop.test").await != own;
    eventually("a renewal as the last resort", is_renewed).await;
    assert_eq!(pebble.orders(), 3);

    // Deleting the wildcard's record ends its backoff.
    tagway.process.kill();
    let files = super::files_in(&tagway.state_dir().join("shared"));
    let is_wildcard = |file: &&PathBuf| file.parent().is_some_and(|it| it.ends_with("certs"));
    for file in files.iter().filter(is_wildcard) {
        fs::remove_file(file).unwrap();
    }
    tagway.replace_config(&good);
    tagway.restart().await;
    let wildcard = pebble.certificate(&tagway, "b.shop.test").await;
    assert_eq!(pebble.certificate(&tagway, "a.shop.test").await, wildcard);
}

#[tokio::test]
async fn a_covered_host_can_be_renewed_while_the_program_is_missing() {
    let (knot, pebble) = servers(3600, &[("shop.test", HOSTS)]).await;
    let (host, before) = ("a.shop.test", route("a.shop.test/") + &pebble.table());
    let config = launch(&before).listen(Some(&pebble.challenge_address()));
    let tagway = config.start().await;
    let own = pebble.certificate(&tagway, host).await;

    let hook = Hook::new("");
    fs::remove_file(hook.path()).unwrap();
    tagway.replace_config(&(before + WILDCARD + &hook.table(&[&knot])));
    tagway.wait_for_problem(&["acme", "dns hook"]).await;
    tagway.command(&["certs", "renew", host]).await.success();
    assert_ne!(pebble.certificate(&tagway, host).await, own);
}

/// Traefik's static file, with a resolver `le` that uses RFC 2136.
fn static_file(folder: &Path, knot: &Knot, pebble: &Pebble, rest: &str) -> String {
    let challenge = format!(
        "dnsChallenge: {{provider: rfc2136, resolvers: ['{}'], propagation: {{delayBeforeChecks: 1}}}}",
        knot.address()
    );
    let resolver = pebble.resolver(&folder.join("acme.json"));
    let resolver = resolver.replace("httpChallenge: {entryPoint: web}", &challenge);
    let text = format!("certificatesResolvers:\n  le: {resolver}\n{rest}");
    write_static(folder, &text)
}

fn with_variables(launch: Launch, knot: &Knot) -> Launch {
    launch
        .env("RFC2136_NAMESERVER", &knot.address().to_string())
        .env("RFC2136_TSIG_KEY", KEY.name)
        .env("RFC2136_TSIG_SECRET", KEY.secret)
        .env("RFC2136_TSIG_ALGORITHM", "hmac-sha256.")
}

#[tokio::test]
async fn traefiks_domains_and_imported_wildcards_are_ordered_by_dns() {
    // No host has an address, so no other challenge can work.
    let (knot, pebble) = servers(DAY, &[("shop.test", "")]).await;
    let (app, folder) = (Backend::start("app"), tempfile::tempdir().unwrap());
    let imported = json!({"le": {"Certificates": [entry("*.worn.shop.test", 2021)]}});
    fs::write(folder.path().join("acme.json"), imported.to_string()).unwrap();
    let dynamic = folder.path().join("dynamic.yml");
    let router = "{rule: 'Host(`a.file.shop.test`)', service: noop@internal, tls: {certResolver: le, \
                  domains: [{main: a.file.shop.test, sans: [b.file.shop.test, c.file.shop.test]}]}}";
    fs::write(&dynamic, format!("http: {{routers: {{file: {router}}}}}")).unwrap();
    let rest = format!(
        "providers: {{file: {{filename: {dynamic:?}}}}}\nentryPoints:\n  websecure:\n    \
         address: '127.0.0.1:0'\n    http: {{tls: {{certResolver: le, domains: \
         [{{main: shop.test, sans: ['*.shop.test', www.shop.test]}}]}}}}"
    );
    let file = static_file(folder.path(), &knot, &pebble, &rest);
    let launch = with_variables(from_traefik(&file, &pebble), &knot);
    let tagway = launch.start().await;
    let tags = [
        "traefik.enable=true",
        "traefik.http.routers.web.rule=Host(`a.shop.test`) || Host(`a.worn.shop.test`)",
        "traefik.tcp.routers.db.rule=HostSNI(`a.db.shop.test`)",
        "traefik.tcp.routers.db.tls.certresolver=le",
        "traefik.tcp.routers.db.tls.domains[0].main=*.db.shop.test",
    ];
    tagway.publish("app", &app, &tags).await;

    for (one, other) in [
        ("a.shop.test", "shop.test"),
        ("a.file.shop.test", "c.file.shop.test"),
        ("a.worn.shop.test", "b.worn.shop.test"),
        ("b.db.shop.test", "c.db.shop.test"),
    ] {
        let certificate = pebble.certificate(&tagway, one).await;
        assert_eq!(pebble.certificate(&tagway, other).await, certificate);
    }
    assert_eq!(pebble.orders(), 4);
    eventually_eq(
        "problems",
        async || tagway.problems().await,
        [] as [Value; 0],
    )
    .await;
    let is_clean = async || !knot.zone("shop.test").contains("TXT");
    eventually("the records to be removed", is_clean).await;
}

#[tokio::test]
async fn several_names_share_an_order_by_http_within_the_domains() {
    let (pebble, app) = (Pebble::start(DAY).await, Backend::start("app"));
    let config = super::reachable(&pebble, "tags = 'traefik'");
    let tagway = config.start().await;
    let tags = [
        "traefik.enable=true",
        "traefik.http.routers.web.rule=Host(`a.shop.test`)",
        "traefik.http.routers.web.tls.domains[0].main=A.shop.test",
        "traefik.http.routers.web.tls.domains[0].sans=b.shop.test, other.test, *.shop.test",
    ];
    tagway.publish("app", &app, &tags).await;
    let certificate = pebble.certificate(&tagway, "a.shop.test").await;
    assert_eq!(
        pebble.certificate(&tagway, "b.shop.test").await,
        certificate
    );
    assert_eq!(pebble.orders(), 1);
    tagway.wait_for_problem(&["other.test", "not within"]).await;
    tagway
        .wait_for_problem(&["*.shop.test", "[acme.dns]"])
        .await;
}

#[tokio::test]
async fn the_printed_config_has_no_tsig_secret() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let server = format!(
        "dns.rfc2136 = {{nameserver = '127.0.0.1', tsig_key = 'k', tsig_secret = '{}'}}",
        KEY.secret
    );
    let config = format!(
        "listen_tls = '127.0.0.1:0'\n[acme]\naccept_terms = true\n{WILDCARD}{server}\n\
         [acme.resolver.le]\n{server}"
    );
    fs::write(&file, config).unwrap();
    let path = file.path().to_str().unwrap();
    let printed = run_tagway(&["migrate", "--print-config", "--config", path]).await;
    let printed = printed.success();
    assert!(printed.contains("tsig_key") && !printed.contains(KEY.secret));
}
