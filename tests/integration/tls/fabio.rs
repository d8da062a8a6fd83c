//! Tests the TLS listeners and certificate sources of a `fabio.properties`.

use std::process::Command;

use super::Site;
use crate::support::{Outcome, Port, Tagway, eventually_eq, tool};

/// Starts from these properties, in which `$DIR` is the site's folder and `$APP` its backend.
async fn start(site: &Site, properties: &str) -> Tagway {
    let text = format!("registry.backend = static\n{properties}")
        .replace("$DIR", site.folder.path().to_str().unwrap())
        .replace("$APP", &site.backend.address().to_string());
    site.write("fabio.properties", &text);
    let path = site.path("fabio.properties");
    let no_vault = format!("unix://{}", site.path("no-vault.sock").display());
    let launch = Tagway::run().listen(None).env("VAULT_ADDR", &no_vault);
    let launch = launch.args(&["--fabio-config", path.to_str().unwrap()]);
    launch.start().await
}

fn write_pair(site: &Site, stem: &str, host: &str) {
    let [chain, key] = site.issue(host, host);
    site.write(&format!("{stem}-cert.pem"), &chain);
    site.write(&format!("{stem}-key.pem"), &key);
}

#[tokio::test]
async fn files_and_folders_give_certificates_and_a_client_ca() {
    let (site, port) = (Site::new(), Port::reserve());
    write_pair(&site, "certs/shop", "shop.test");
    write_pair(&site, "db", "db.test");
    write_pair(&site, "ann", "ann.test");
    let (address, number) = (port.address(), port.number());
    let tagway = start(
        &site,
        &format!(
            "proxy.cs = cs=all;type=path;cert=$DIR/certs;clientca=$DIR/ca.pem, \\
           cs=db;type=file;cert=$DIR/db-cert.pem;key=$DIR/db-key.pem;clientca=$DIR/ca.pem
         proxy.addr = 127.0.0.1:0;cs=all;tlsmin=tls13;strictmatch=true, \\
           {address};proto=tcp;cs=db;tlsmin=0x0304;strictmatch=true
         registry.static.routes = route add app / http://$APP/\\nroute add db :{number} tcp://$APP
         proxy.header.tls = X-Secure
         proxy.header.tls.value = on
         proxy.header.sts.maxage = 63072000
         proxy.header.sts.subdomains = true
         proxy.header.sts.preload = true"
        ),
    )
    .await;
    let problems = tagway.problems().await;
    assert!(problems.is_empty(), "{problems:?}");

    let ann = ["--cert", "ann-cert.pem", "--key", "ann-key.pem"];
    let reply = site.curl(&tagway, "shop.test", &ann).await.success();
    for part in [
        "max-age=63072000; includeSubDomains; preload",
        r#""x-secure":"on""#,
        "for=127.0.0.1; proto=https; httpproto=http/2.0",
    ] {
        assert!(reply.contains(part), "{part}: {reply}");
    }
    let with = |extra: &[&'static str]| [&ann[..], extra].concat();
    for (host, args) in [
        ("shop.test", Vec::new()),
        ("shop.test", with(&["--tls-max", "1.2"])),
        ("other.test", with(&["--insecure"])),
    ] {
        let outcome = site.curl(&tagway, host, &args).await;
        assert!(outcome.stdout.is_empty(), "{host} {args:?}: {outcome:?}");
    }

    let by_port = async |args: &[&str]| {
        let mut curl = Command::new(tool("curl"));
        curl.env_clear().current_dir(site.folder.path());
        curl.args(["-q", "-si", "--cacert", "ca.pem", "--connect-to"]);
        curl.arg(format!("::{address}")).args(args);
        curl.arg("https://db.test/");
        Outcome::of(curl).await.stdout
    };
    assert!(by_port(&ann).await.starts_with("HTTP/1.1 200"));
    assert_eq!(by_port(&[]).await, "");

    write_pair(&site, "certs/new", "new.test");
    let code = async || site.curl(&tagway, "new.test", &ann).await.code;
    eventually_eq("the new certificate to serve", code, Some(0)).await;
}

#[tokio::test]
async fn a_client_ca_that_cannot_be_honoured_shuts_its_listener_alone() {
    for sources in [
        "cs=a;type=vault;cert=secret/certs;clientca=secret/cas, cs=b;type=vault;cert=secret/certs",
        "cs=a;type=path;cert=$DIR/certs;clientca=$DIR/ca.pem, cs=b;type=path;cert=$DIR/certs",
        "cs=a;type=path;cert=$DIR/certs;clientca=${UNSET}, cs=b;type=path;cert=$DIR/certs",
    ] {
        let site = Site::new();
        write_pair(&site, "certs/shop", "shop.test");
        let properties = format!(
            "proxy.cs = {sources}
             proxy.addr = 127.0.0.1:0, 127.0.0.1:0;cs=a, 127.0.0.1:0;cs=b
             registry.static.routes = route add app / http://$APP/"
        );
        let tagway = start(&site, &properties).await;
        let words = ["fabio.properties:2", "listener websecure are shut"];
        tagway.wait_for_problem(&words).await;
        let reply = site.curl(&tagway, "shop.test", &["--insecure"]).await;
        assert!(reply.stdout.starts_with("HTTP/2 403"), "{reply:?}");
        assert_eq!(tagway.answerer("/").await, "app");
    }
}
