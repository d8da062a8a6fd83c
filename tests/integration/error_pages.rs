//! Tests the pages that browsers get for tagway's own errors.

use std::fs;

use reqwest::Method;

use crate::support::*;

pub const BROWSER: &str = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8";

pub async fn browse(tagway: &Tagway, url: &str) -> Reply {
    tagway.get(url).header("accept", BROWSER).reply().await
}

#[tokio::test]
async fn browsers_get_a_page_and_everything_else_stays_as_it_is() {
    let users = tempfile::NamedTempFile::new().unwrap();
    fs::write(&users, "ann:{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g=").unwrap();
    let config = format!(
        "trusted_proxies = ['127.0.0.1']\n[filter.staff]\ntype = 'basic_auth'\nfile = {:?}",
        users.path()
    );
    let tagway = Tagway::run().config(&config).start().await;
    let failing = async || (reqwest::StatusCode::BAD_GATEWAY, "the app's own");
    let app = Backend::with_routes(
        "app",
        axum::Router::new().route("/own", axum::routing::get(failing)),
    );
    let tags = ["tagway.route=app.test", "tagway.route=staff.test use=staff"];
    tagway.publish("app", &app, &tags).await;

    let page = browse(&tagway, "nowhere.test").await;
    assert_eq!(page.status, 404);
    assert_eq!(
        page.header("content-type"),
        Some("text/html; charset=utf-8")
    );
    assert_eq!(page.header("vary"), Some("Accept"));
    assert_eq!(
        page.header("proxy-status"),
        Some("tagway; error=destination_not_found")
    );
    assert!(page.body.contains(page.header("x-request-id").unwrap()));
    assert!(page.body.contains("404 Not Found") && !page.body.contains("{{"));

    let head = tagway.request(Method::HEAD, "nowhere.test");
    let head = head.header("accept", BROWSER).reply().await;
    assert_eq!(head.header("content-length"), page.header("content-length"));
    assert_eq!(head.body, "");

    for accept in ["*/*", "application/json", "text/html;q=0"] {
        let reply = tagway.get("nowhere.test").header("accept", accept);
        assert_eq!(reply.reply().await.body, "tagway: no route matches\n");
    }

    let chosen = tagway.get("nowhere.test").header("x-request-id", "<b>1");
    let chosen = chosen.header("accept", BROWSER).reply().await;
    assert!(chosen.body.contains("&lt;b&gt;1"), "{chosen:?}");

    let login = browse(&tagway, "staff.test").await;
    assert!(login.status == 401 && login.body.contains("Please log in"));
    assert!(
        login
            .header("www-authenticate")
            .unwrap()
            .starts_with("Basic")
    );

    assert_eq!(browse(&tagway, "app.test/own").await.body, "the app's own");
}

#[tokio::test]
async fn a_folder_replaces_the_pages_and_a_bad_one_keeps_the_last_good_ones() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("4xx.html", "any {{status}} {{request_id}}");
    write("404.htm", "misnamed");
    let config = format!("error_pages = {:?}", folder.path());
    let mut tagway = Tagway::run().config(&config).start().await;
    let file = tagway.config_file();
    let check = async || run_tagway(&["check", file.to_str().unwrap()]).await;

    let page = browse(&tagway, "/").await;
    let id = page.header("x-request-id").unwrap();
    assert_eq!(page.body, format!("any 404 {id}"));
    tagway.wait_for_problem(&["error-pages", "404.htm"]).await;
    assert!(check().await.success().contains("404.htm\" is not used"));

    write("404.html", "exact");
    tagway.process.signal(Signal::SIGHUP);
    eventually_eq(
        "the page",
        async || browse(&tagway, "/").await.body,
        "exact",
    )
    .await;

    write("404.html", &"a".repeat(2 << 20));
    check().await.assert_failure(&["404.html", "1 MiB"]);
    tagway.process.signal(Signal::SIGHUP);
    tagway.wait_for_problem(&["bad-config", "1 MiB"]).await;
    assert_eq!(browse(&tagway, "/").await.body, "exact");

    for name in ["404.html", "4xx.html"] {
        fs::remove_file(folder.path().join(name)).unwrap();
    }
    tagway.process.signal(Signal::SIGHUP);
    tagway.wait_for_problem(&["bad-config", "no page"]).await;
    assert_eq!(browse(&tagway, "/").await.body, "exact");
}
