//! Tests the keys of `[tls]`, what they mean for filters, and certificates that expire.

use std::fs;

use super::Site;
use crate::support::{Request, Tagway, eventually, eventually_eq};

#[tokio::test]
async fn a_key_or_a_variable_opens_a_tls_listener() {
    let site = Site::new();
    site.write("certs/shop.pem", &site.issue("shop", "shop.test").concat());
    let by_key = Tagway::run().config(&site.config("listen_tls = '127.0.0.1:0'"));
    let by_variable = Tagway::run().config(&site.config(""));
    for launch in [by_key, by_variable.env("TAGWAY_LISTEN_TLS", "127.0.0.1:0")] {
        assert_eq!(site.shown(&launch.start().await, "shop.test").await, "shop");
    }
}

#[tokio::test]
async fn the_redirect_follows_a_listeners_guards_but_asks_for_no_password() {
    let site = Site::new();
    let tagway = site.start("").await;
    site.write("staff", "");
    tagway.replace_config(&site.config(&format!(
        "trusted_proxies = ['127.0.0.1']
        listener_filters.web = ['staff', 'office']
        filter.staff = {{ type = 'basic_auth', file = {:?} }}
        filter.office = {{ type = 'allow', networks = ['127.0.0.1'] }}
        tls = {{ redirect = true, redirect_port = 443 }}",
        site.path("staff")
    )));
    tagway.wait_for_answerer("shop.test", "308").await;
    let moved = tagway.get("shop.test:8080/a").reply().await;
    assert_eq!(moved.header("location"), Some("https://shop.test/a"));
    for (name, value, status) in [
        ("x-forwarded-for", "192.0.2.1", 403),
        ("x-forwarded-proto", "https", 401),
    ] {
        let reply = tagway.get("shop.test").header(name, value).reply().await;
        assert_eq!(reply.status, status);
    }
}

#[tokio::test]
async fn explain_follows_the_redirect() {
    let site = Site::new();
    let config = "tls.redirect = true\n[[route]]\nmatch = 'old.test/'\nrespond = 410";
    let tagway = site.start("").await;
    tagway.replace_config(&site.config(config));
    tagway.wait_for_answerer("old.test", "308").await;
    for (url, outcome) in [("old.test", "answers 410"), ("shop.test", "goes to app/")] {
        let answer = tagway.read(&format!("/v1/explain?url=http://{url}")).await;
        assert_eq!(answer["url"], format!("https://{url}/"));
        assert_eq!(answer["redirected_from"], "web");
        let text = answer["outcome"].as_str().unwrap();
        assert!(text.contains("HTTPS") && text.contains(outcome), "{text}");
    }
}

#[tokio::test]
async fn hsts_is_on_our_own_replies_too() {
    let site = Site::new();
    let config = "tls = { hsts = '1h', hsts_subdomains = true }
        [[route]]\nmatch = 'gone.test/'\nrespond = 410";
    let tagway = site.start(config).await;
    for (host, status) in [("shop.test", "HTTP/2 200"), ("gone.test", "HTTP/2 410")] {
        let reply = site.curl(&tagway, host, &["--insecure"]).await.success();
        let policy = "strict-transport-security: max-age=3600; includeSubDomains\r\n";
        assert!(
            reply.starts_with(status) && reply.contains(policy),
            "{reply}"
        );
    }
    let plain = tagway.get("gone.test").reply().await;
    assert_eq!(plain.header("strict-transport-security"), None);
}

#[tokio::test]
async fn the_sticky_cookie_is_secure_only_for_https() {
    let site = Site::new();
    let config = "trusted_proxies = ['127.0.0.1']
        filter.pin = { type = 'sticky', cookie = 'pin' }
        listener_filters = { web = ['pin'], websecure = ['pin'] }";
    let tagway = site.start(config).await;
    let secure = site.curl(&tagway, "shop.test", &[]).await.success();
    assert!(secure.contains("SameSite=Lax; Secure\r\n"), "{secure}");
    for (scheme, ending) in [("http", "Lax"), ("https", "; Secure")] {
        let reply = tagway
            .get("/")
            .header("x-forwarded-proto", scheme)
            .reply()
            .await;
        assert!(reply.header("set-cookie").unwrap().ends_with(ending));
    }
}

#[tokio::test]
async fn an_expired_certificate_is_served_and_listed_until_it_is_deleted() {
    let site = Site::new();
    site.write(
        "certs/worn.pem",
        &site.issue_until(2001, "worn", "worn.test").concat(),
    );
    let tagway = site.start("").await;
    tagway.wait_for_problem(&["worn", "has expired"]).await;
    let shown = async || site.shown(&tagway, "worn.test").await;
    assert_eq!(shown().await, "worn");

    fs::remove_file(site.path("certs/worn.pem")).unwrap();
    eventually("no problem", async || tagway.problems().await.is_empty()).await;
    eventually_eq("the certificate", shown, "shop").await;
    let expiry = r#"tagway_certificate_expiry_timestamp_seconds{name="worn"}"#;
    assert_eq!(tagway.series(expiry).await, None);
}

#[tokio::test]
async fn a_valid_wildcard_beats_an_expired_certificate_for_the_name() {
    let site = Site::new();
    let worn = site.issue_until(2001, "worn", "a.worn.test");
    site.write("certs/worn.pem", &worn.concat());
    site.write(
        "certs/wild.pem",
        &site.issue("wild", "*.worn.test").concat(),
    );
    let tagway = site.start("").await;
    assert_eq!(site.shown(&tagway, "a.worn.test").await, "wild");
}
