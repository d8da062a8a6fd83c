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
Method(`PUT`, `post`)
Headers(`X-Env`, `prod`)
Headers(`x-env`, `dev`, `X-Id`, `12`)
HeadersRegexp(`X-Env`, `ro|^d`)
Query(`k=1`)
Query(`k=`)
Query(`k=1`, `q=a b`)
Query(`k={n:[0-9]+}`)
ClientIP(`10.0.0.0/8`, `127.0.0.1`)"#;

/// These matchers leave out one known difference: in tagway a class such as `\d` can match inside a
/// path's `%20`, which Traefik decodes.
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

const HOSTS: &str = "a.test A.TEST a.test:8080 b.test x.a.test y.x.a.test xa.test c.other [::1]:80";
const PATHS: &str = "/ /a /a/ /api /api/ /API /apis /api/v1 /api/v12 /api/v1/x /%61pi /b/../api \
    //api /b /a%20b /a%2Fb /a/b /caf%C3%A9/x /caf%c3%a9 /a%7Cb /a|b";
const QUERIES: &str = "?k ?k= ?k=1 ?k=x ?K=1 ?%6b=%31 ?q=a+b ?q=a%20b&k=1 ?q=%C3%A9 ?q=ab";
const HEADERS: &str = "X-Env: prod\nx-env: dev\nX-Env: PROD\nX-Env: dev, prod\nX-Id: 12\n\
    X-Id: {x}\nX-Id: a&b\nX-Id: <\nX-Other: 1";

fn pick<'a>(rng: &mut Rng, items: impl Iterator<Item = &'a str>) -> &'a str {
    rng.choice(items.collect::<Vec<_>>()).unwrap()
}

pub fn rule(rng: &mut Rng, syntax: Syntax, depth: u8) -> String {
    let inner = |rng: &mut Rng| rule(rng, syntax, depth - 1);
    match (depth, rng.u8(..12)) {
        (1.., 0..=5) => format!("{} && {}", inner(rng), inner(rng)),
        (1.., 6) => format!("{}||{}", inner(rng), inner(rng)),
        (1.., 7) => format!("( {} || {} )&&{}", inner(rng), inner(rng), inner(rng)),
        (1.., 8) => format!("!{} && {}", inner(rng), inner(rng)),
        (1.., 9) => format!("{} && !({})", inner(rng), inner(rng)),
        _ => {
            let own = match syntax {
                Syntax::V2 => V2,
                Syntax::V3 => V3,
            };
            pick(rng, BOTH.lines().chain(own.lines())).into()
        }
    }
}

/// A request's head, less its blank line. It steers clear of the known differences for `tags`.
pub fn request(rng: &mut Rng, tags: &str) -> String {
    // tagway drops a host's trailing dot for patterns too.
    let dotted = !tags.contains("HostRegexp") && !tags.contains("`*.");
    let host = pick(rng, HOSTS.split(' ').chain(dotted.then_some("a.test.")));
    // If a parameter is repeated, v2 tests only its first value.
    let repeated = (!tags.contains("`k=")).then_some("?k=x&k=1");
    let query = pick(rng, QUERIES.split(' ').chain(["", ""]).chain(repeated));
    let method = pick(rng, ["GET", "POST", "PUT"].into_iter());
    let path = pick(rng, PATHS.split(' '));
    let mut head = format!("{method} {path}{query} HTTP/1.1\r\nHost: {host}\r\n");
    for _ in 0..rng.u8(..4) {
        head += &format!("{}\r\n", pick(rng, HEADERS.lines()));
    }
    head
}
