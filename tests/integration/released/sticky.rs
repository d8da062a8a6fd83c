//! Tests that each sticky user goes where the release sent them. Another hash would move users
//! during an upgrade.

use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::wait_for_service;
use crate::support::{Backend, Request, Tagway};

const CONFIG: &str = "
trusted_proxies = ['127.0.0.1/32']

[filter.pin]
type = 'sticky'
cookie = 'node'

[[route]]
match = 'both.test/'
services = { by-header = 60, other = 40 }
";

/// The host, the header, its value before the user's number, and who answered users 0 to 39:
/// the pool `b`lue, `g`reen or blue-`c`anary, or the `o`ther service.
#[rustfmt::skip]
const ANSWERS: [(&str, &str, &str, &str); 5] = [
    ("by-cookie.test", "cookie",          "user=user-", "gbbcbgbccbbcgbcgcgbbbcgggbgbbbbbccgcbbbg"),
    ("by-header.test", "x-user",          "user-",      "bgbbgggbbbgbbbbggcbcbbcgbbbbgggbbbbcbbbb"),
    ("by-ip.test",     "x-forwarded-for", "192.0.2.",   "ccgbgggcbbbbbggcbbgcbbcbbbgbbbbbgbcgbcbg"),
    ("by-ip.test",     "x-forwarded-for", "2001:db8::", "bbbgcbbgggbbggcbbbgcbgbggbgbcbbbggbbgbcg"),
    ("both.test",      "x-user",          "user-",      "bgbbgogoobgbobbgococbocgbbbooogbbboobbob"),
];

#[tokio::test]
async fn each_user_reaches_the_same_service_and_pool() {
    let tagway = Tagway::run().config(CONFIG).start().await;
    let [blue, green, canary, other] = ["b", "g", "c", "o"].map(Backend::start);
    tagway.publish("other", &other, &[]).await;
    for (service, key) in [
        ("by-cookie", "cookie:user"),
        ("by-header", "header:x-user"),
        ("by-ip", "ip"),
    ] {
        let route = format!("tagway.route={service}.test/");
        let sticky = format!("tagway.sticky={key}");
        tagway
            .publish(service, &blue, &[&route, &sticky, "blue"])
            .await;
        tagway
            .publish(service, &green, &[&route, &sticky, "green"])
            .await;
        tagway
            .publish(service, &canary, &[&route, &sticky, "blue", "canary"])
            .await;
        let split = ["split", service, "blue=50", "green=30", "blue-canary=20"];
        tagway.command(&split).await.success();
        let pools = [50.0, 20.0, 30.0].map(|percent| json!({"percent": percent}));
        wait_for_service(&tagway, service, json!({"pools": pools})).await;
    }

    for (host, header, prefix, released) in ANSWERS {
        let mut answers = String::new();
        for user in 0..40 {
            let request = tagway.get(host).header(header, format!("{prefix}{user}"));
            answers += &request.reply().await.answerer();
        }
        assert_eq!(answers, released, "{host} with {header}: {prefix}N");
    }
}

/// The cookie covers the instance's port, and a test's ports are not fixed. So the known answer
/// pins this copy of the formula, and the copy pins the proxy.
fn cookie(id: &str, address: &str) -> String {
    format!(
        "node={:016x}",
        xxh3_64(format!("{id} {address}").as_bytes())
    )
}

#[tokio::test]
async fn an_instances_cookie_is_the_same_and_leads_back_to_it() {
    assert_eq!(
        cookie("shop-blue", "127.0.0.1:19001"),
        "node=06f91f273a291d38"
    );

    let tagway = Tagway::run().config(CONFIG).start().await;
    let backends = ["one", "two", "three"].map(Backend::start);
    let cookie_of = |backend: &Backend| cookie(backend.name(), &backend.address().to_string());
    for backend in &backends {
        tagway
            .publish("pin", backend, &["tagway.route=pin.test/ use=pin"])
            .await;
    }

    let first = tagway.get("pin.test/").reply().await.success();
    let chosen = backends.iter().find(|it| it.name() == first.answerer());
    let set = format!(
        "{}; Path=/; HttpOnly; SameSite=Lax",
        cookie_of(chosen.unwrap())
    );
    assert_eq!(first.header("set-cookie"), Some(&*set));
    for backend in backends.iter().cycle().take(30) {
        let request = tagway.get("pin.test/").header("cookie", cookie_of(backend));
        let reply = request.reply().await;
        assert_eq!(reply.answerer(), backend.name());
        assert_eq!(reply.header("set-cookie"), None);
    }
}
