//! Generates random Traefik rules and requests, from so few words that they often match.

use fastrand::Rng;

#[derive(Clone, Copy)]
pub enum Syntax {
    V2,
    V3,
}

/// Each text is a list of matchers, one a line. The last of these is invalid.
const BOTH: &str = r#"Host(`a.test`)
HOST(`B.Test`)
host("x.a.test.")
Host(`a.test:8080`)
Host(`::1`)
Path(`/api`)
Path(`/api/`)
Path("/\x61pi/v1")
Path(`/a b`)
Path(`/a%2Fb`)
PathPrefix(`/a`)
Pathprefix(`/api/`)
PathPrefix(`/café`)
PathPrefix(`/a|`)
Method(`GET`)
Method(`post`,)
ClientIP(`127.0.0.0/8`)
ClientIP(`10.0.0.1`)
ClientIP(`::ffff:127.0.0.1`)
Path(`api`)"#;

const V2: &str = r#"Host(`a.test`, `b.test`)
HostHeader(`b.test`)
HostRegexp(`{sub}.a.test`)
HostRegexp(`{sub:[a-z.]+}.A.test`, `b.test`)
HostRegexp(`{any:.{1,2}}.test`)
Path(`/api/{version}`)
Path(`/api/v{n:\d+}`, `/`)
PathPrefix(`/{first:a|api}/`)
PathPrefix(`/b`, `/api/v`)
Path(`/{word:.{3,4}}`)
Method(`PUT`, `post`)
Headers(`X-Env`, `prod`)
Headers(`x-env`, `dev`, `X-Id`, `12`)
HeadersRegexp(`X-Env`, `ro|^d`)
Query(`k=1`)
Query(`k=`)
Query(`k=1`, `q=a b`)
Query(`k={n:[0-9]+}`)
ClientIP(`10.0.0.0/8`, `127.0.0.1`)"#;

const V3: &str = r#"Host(`*.a.test`)
Host(`*.Test`)
Host(`*`)
Host(`*.x.a.test`)
HostRegexp(`a\.test`)
HostRegexp(`^[a-z]{1,2}\.test$`)
HostRegexp(`(?i)^X\Q.a.\E`)
HostRegexp("^\\w+\\.\\pL\\.")
PathRegexp(`^/api/v\d+$`)
PathRegexp(`(?i)^/API\b`)
PathRegexp(`é|a b`)
PathRegexp(`v[[:digit:]]{2}|^/[^a]`)
PathRegexp(`\d`)
PathRegexp(`^/a.b$`)
PathRegexp(`^/\pL{4}(/|$)`)
PathRegexp(`%2[0F]|\s`)
Header(`x-env`, `prod`)
Header(`X-Env`, `dev, prod`)
HeaderRegexp(`X-Id`, `^\d+$`)
HeaderRegexp(`X-Id`, `^{x}|1{,2}`)
HeaderRegexp(`X-Id`, `[[&&]|\<`)
Query(`k`)
Query(`k`, `1`)
Query(`q`, `a b`)
QueryRegexp(`k`, `^\d*$`)
QueryRegexp(`q`, `^\w+$`)
QueryRegexp(`k`)
PathRegexp(`/a**`)"#;

const TCP: &str = r#"HostSNI(`*`)
ClientIP(`127.0.0.2`)
clientip(`127.0.0.0/31`)
ClientIP(`127.0.0.0/8`)"#;

const TLS_V2: &str = r#"HostSNI(`a.test`)
HostSNI(`B.test`, `x.a.test.`)
HostSNI(`c.other`, `*`)
HostSNIRegexp(`{sub}.a.test`)
HostSNIRegexp(`{sub:[a-z.]+}.A.test`, `b.test`)
HostSNIRegexp(`{any:.*}`)
ALPN(`x`)
ALPN(`y`, `x`)
ClientIP(`10.0.0.0/8`, `127.0.0.2`)"#;

const TLS_V3: &str = r#"HostSNI(`a.test`)
HOSTSNI("B.test")
HostSNI(`x.a.test.`)
HostSNI(`*.a.test`)
HostSNI(`*.test`)
HostSNIRegexp(`a\.test`)
HostSNIRegexp(`^[a-z]\.test$`)
HostSNIRegexp(`^$|(?i)^X\.`)
ALPN(`x`)
ALPN(`y`)
ALPN(`never-sent`)"#;

/// The rules of HTTPS routers that share a port with TCP routers.
pub const HTTPS_RULES: [&str; 7] = [
    "Host(`a.test`)",
    "Host(`b.test`) && Path(`/x`)",
    "Host(`x.a.test`) || Path(`/x`)",
    "Host(`*.a.test`)",
    "!Host(`a.test`)",
    "HostRegexp(`^b`)",
    "PathPrefix(`/`)",
];
pub const SERVER_NAMES: [&str; 5] = ["a.test", "b.test", "x.a.test", "y.x.a.test", "c.other"];

const HOSTS: &str = "a.test A.TEST a.test:8080 b.test x.a.test y.x.a.test xa.test c.other [::1]:80";
const PATHS: &str = "/ /a /a/ /api /api/ /API /apis /api/v1 /api/v12 /api/v1/x /%61pi /b/../api \
    //api /b /a%20b /a%2Fb /a/b /caf%C3%A9/x /caf%c3%a9 /a%7Cb /a|b";
const QUERIES: &str = "?k ?k= ?k=1 ?k=x ?K=1 ?%6b=%31 ?q=a+b ?q=a%20b&k=1 ?q=%C3%A9 ?q=ab \
    ?k=x&k=1 ?k=1&k=x ?q=ab;k=1";
const HEADERS: &str = "X-Env: prod\nx-env: dev\nX-Env: PROD\nX-Env: dev, prod\nX-Id: 12\n\
    X-Id: {x}\nX-Id: a&b\nX-Id: <\nX-Other: 1";

fn pick<'a>(rng: &mut Rng, items: impl Iterator<Item = &'a str>) -> &'a str {
    rng.choice(items.collect::<Vec<_>>()).unwrap()
}

pub fn rule(rng: &mut Rng, syntax: Syntax, depth: u8) -> String {
    let own = match syntax {
        Syntax::V2 => V2,
        Syntax::V3 => V3,
    };
    expression(rng, [BOTH, own], depth)
}

/// A TCP router with no TLS gets no matcher that needs a ClientHello.
pub fn tcp_rule(rng: &mut Rng, syntax: Syntax, tls: bool, depth: u8) -> String {
    let own = match syntax {
        _ if !tls => "",
        Syntax::V2 => TLS_V2,
        Syntax::V3 => TLS_V3,
    };
    expression(rng, [TCP, own], depth)
}

fn expression(rng: &mut Rng, matchers: [&str; 2], depth: u8) -> String {
    let inner = |rng: &mut Rng| expression(rng, matchers, depth - 1);
    match (depth, rng.u8(..12)) {
        (1.., 0..=5) => format!("{} && {}", inner(rng), inner(rng)),
        (1.., 6) => format!("{}||{}", inner(rng), inner(rng)),
        (1.., 7) => format!("( {} || {} )&&{}", inner(rng), inner(rng), inner(rng)),
        (1.., 8) => format!("!{} && {}", inner(rng), inner(rng)),
        (1.., 9) => format!("{} && !({})", inner(rng), inner(rng)),
        _ => pick(rng, matchers.into_iter().flat_map(str::lines)).into(),
    }
}

/// A request's head, less its blank line. It steers clear of the known difference for `tags`.
pub fn request(rng: &mut Rng, tags: &str) -> String {
    // tagway drops a host's trailing dot for patterns too.
    let dotted = !tags.contains("HostRegexp") && !tags.contains("`*.");
    let host = pick(rng, HOSTS.split(' ').chain(dotted.then_some("a.test.")));
    let query = pick(rng, QUERIES.split(' ').chain(["", ""]));
    let method = pick(rng, ["GET", "POST", "PUT"].into_iter());
    let path = pick(rng, PATHS.split(' '));
    let mut head = format!("{method} {path}{query} HTTP/1.1\r\nHost: {host}\r\n");
    for _ in 0..rng.u8(..4) {
        head += &format!("{}\r\n", pick(rng, HEADERS.lines()));
    }
    head
}
