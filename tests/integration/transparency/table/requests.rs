//! Rows that test request lines and request headers.

use super::super::aspects::{CLOSED, CONNECTION, HOST, TARGET};
use super::super::row::{Row, row};
use super::{HELLO_IN_CHUNKS, many_headers};

const NORMALISED: &str = "a path is normalised once, so that routes and instances read it alike";

#[rustfmt::skip]
pub fn versions() -> Vec<Row> {
    let old = |name| row(name).line("GET / HTTP/1.0");
    vec![
        row("a plain GET"),
        old("HTTP/1.0"),
        old("HTTP/1.0 without Host").no_host().any(HOST),
        row("HTTP/1.0 OPTIONS, as HAProxy checks").line("OPTIONS / HTTP/1.0").no_host().any(HOST),
        row("HTTP/1.0 HEAD").line("HEAD / HTTP/1.0").ok("Content-Length: 5", ""),
        row("HTTP/1.0 POST").line("POST / HTTP/1.0").body("hello"),
        row("HTTP/1.0 POST with no length").line("POST / HTTP/1.0"),
        old("HTTP/1.0 with keep-alive").header("Connection: Keep-Alive"),
        old("HTTP/1.0 with keep-alive, twice").header("Connection: keep-alive")
            .then().line("GET /2 HTTP/1.0").header("Connection: keep-alive"),
        old("HTTP/1.0 and a reply in chunks").reply_chunks(HELLO_IN_CHUNKS),
        old("HTTP/1.0 with keep-alive and a reply in chunks").header("Connection: keep-alive")
            .reply_chunks(HELLO_IN_CHUNKS).expect(CONNECTION, CLOSED),
        old("HTTP/1.0 with keep-alive and a 204").header("Connection: keep-alive")
            .reply("HTTP/1.1 204 No Content\r\n\r\n"),
        row("HTTP/1.2").line("GET / HTTP/1.2"),
        row("a version in lower case").line("GET / http/1.1").refused(400).neither_peer(),
        row("a blank line before the request").line("\r\nGET / HTTP/1.1").not_traefik(),
        row("two spaces after the method").line("GET  / HTTP/1.1").http1_only().or_refused(400).not_traefik(),
        row("two spaces before the version").line("GET /  HTTP/1.1").http1_only().or_refused(400).not_traefik(),
        row("a space after the version").line("GET / HTTP/1.1 ").http1_only().or_refused(400).not_traefik(),
    ]
}

#[rustfmt::skip]
pub fn targets() -> Vec<Row> {
    vec![
        row("absolute form").get("http://app.test/a?b").expect(TARGET, "/a?b"),
        row("absolute form with a port").get("http://app.test:81/a").host("app.test:81").expect(TARGET, "/a"),
        row("absolute form with a port that Host lacks").get("http://app.test:80/a").expect(TARGET, "/a").any(HOST),
        // RFC 9112 section 3.2.2: the target's host wins.
        row("absolute form with a Host that differs").get("http://other.test/a").expect(TARGET, "/a").expect(HOST, "other.test"),
        row("absolute form with an empty path").get("http://app.test").expect(TARGET, "/"),
        row("absolute form with only a query").get("http://app.test?a=1").expect(TARGET, "/?a=1"),
        row("absolute form with an upper-case scheme").get("HTTP://app.test/a").expect(TARGET, "/a"),
        row("absolute form with https").get("https://app.test/a").expect(TARGET, "/a"),
        row("absolute form with userinfo").get("http://me:pw@app.test/a").refused(400).not_nginx(),
        row("absolute form in HTTP/1.0 without Host").line("GET http://app.test/a HTTP/1.0").no_host()
            .expect(TARGET, "/a").expect(HOST, "app.test"),
        // Whoever answers, a health check must get its 200.
        row("OPTIONS *").line("OPTIONS * HTTP/1.1").refused(200).neither_peer(),
        row("GET *").get("*").refused(400).not_nginx(),
        row("no leading slash").get("info/x").refused(400).neither_peer(),
        row("only a query").get("?a=1").refused(400).neither_peer(),
        row("a space in the target").get("/a b").refused(400).neither_peer(),
        row("a control byte in the target").get("/a\x01b").refused(400).neither_peer(),
        row("a fragment").get("/a#b").any(TARGET).or_refused(400).not_traefik(),
        row("a fragment after a query").get("/a?b=1#c"),
        row("an empty query").get("/a?"),
        row("sub-delimiters in the path").get("/a;b=1,c/!$&'()*+:@"),
        row("a URL in the query").get("/a?next=http://b.test//c/../d?e"),
        row("semicolons in the query").get("/a?b=1;c=2").any(TARGET),
        row("JSON in the query").get(r#"/a?filter={"size":3}"#),
        row("angle brackets in the query").get("/a?q=a>3&r=<b"),
        row("brackets and bars in the query").get("/a?b[]=1|2&c=^`\\"),
        row("escapes in the query").get("/a?b=%2f%61+%20%00"),
        row("broken escapes in the query").get("/a?b=100%&c=%zz"),
        row("UTF-8 in the query").get("/a?q=garçon"),
        row("Latin-1 in the query").get(b"/a?q=gar\xe7on"),
        row("quotes in the path").get("/a\"b\""),
        row("braces in the path").get("/a/{b}"),
        row("angle brackets in the path").get("/a<b>"),
        row("brackets in the path").get("/a[1]"),
        row("bars, carets and backticks in the path").get("/a|b^c`d"),
        row("a backslash in the path").get("/a\\b"),
        row("UTF-8 in the path").get("/garçon"),
        row("Latin-1 in the path").get(b"/gar\xe7on").expect("target", "/gar%E7on"),
        row("escaped UTF-8 and Latin-1 in the path").get("/%C3%A7/%c3%a7/%E7"),
        row("an escaped slash in the path").get("/a%2Fb%2fc"),
        row("escaped delimiters in the path").get("/a%20b%3F%23%25%3B%5C"),
        row("a broken escape in the path").get("/100%zz").refused(400).neither_peer(),
        row("escaped letters in the path").get("/%61%7E").expect(TARGET, "/a~").on_purpose(NORMALISED),
        row("dot segments").get("/a/./b/../c").expect(TARGET, "/a/c").on_purpose(NORMALISED),
        row("escaped dot segments").get("/a/%2e%2e/c").expect(TARGET, "/c").on_purpose(NORMALISED),
        row("doubled slashes").get("//a//b").expect(TARGET, "/a/b").on_purpose(NORMALISED),
        row("dots that are no segment").get("/.well-known/a..b/..."),
        row("a path of 8 KB").get(format!("/{}", "a".repeat(8_000))),
        row("a query of 40 KB").get(format!("/?{}", "a".repeat(40_000))),
    ]
}

#[rustfmt::skip]
pub fn hosts() -> Vec<Row> {
    vec![
        row("Host with a port").host("app.test:8080"),
        row("Host with the default port").host("app.test:80"),
        row("Host with an empty port").host("app.test:"),
        row("Host with underscores").host("my_app_1:3000"),
        row("Host in upper case").host("APP.Test"),
        row("Host with a trailing dot").host("app.test."),
        row("Host with a trailing dot and a port").host("app.test.:8080"),
        row("Host in punycode").host("xn--garon-0ra.test"),
        row("Host as IPv4").host("127.0.0.1:8080"),
        row("Host as IPv6").host("[::1]"),
        row("Host as IPv6 with a port").host("[::1]:8080"),
        row("Host with spaces around it").host("  app.test  "),
        row("Host named in lower case").no_host().header("host:app.test"),
        row("Host that is empty").host("").http1_only().any(HOST).or_refused(400).not_nginx(),
        row("Host that is a socket's path").host("/run/app.sock").refused(400).neither_peer(),
        row("Host with a space").host("app test").refused(400).neither_peer(),
        row("Host with userinfo").host("me@app.test").refused(400).neither_peer(),
        row("Host twice").header("Host: other.test").refused(400).neither_peer(),
        row("Host missing from HTTP/1.1").no_host().refused(400).neither_peer(),
    ]
}

#[rustfmt::skip]
pub fn methods() -> Vec<Row> {
    vec![
        row("PUT").method("PUT").body("hello"),
        row("PATCH").method("PATCH").body("hello"),
        row("DELETE").method("DELETE"),
        row("OPTIONS with Max-Forwards").method("OPTIONS").header("Max-Forwards: 5"),
        row("PROPFIND").method("PROPFIND").header("Depth: 1").body("<propfind/>"),
        row("QUERY").method("QUERY").body("select"),
        row("a method with a hyphen").method("VERSION-CONTROL"),
        row("a method with an underscore").method("RPC_IN_DATA"),
        row("a method in lower case").method("get").not_nginx(),
        row("TRACE").method("TRACE").not_nginx(),
        row("CONNECT").line("CONNECT app.test:443 HTTP/1.1").host("app.test:443").refused(405).not_nginx(),
        row("GET with a body").body("hello"),
        row("GET with a body in chunks").post_chunks(HELLO_IN_CHUNKS).method("GET"),
        row("GET with a length of 0").body("").any("request header content-length"),
        row("DELETE with a body").method("DELETE").body("hello"),
        row("HEAD with a body").method("HEAD").body("hello").ok("Content-Length: 2", ""),
        row("POST with no length").method("POST"),
        row("PUT with no length").method("PUT"),
    ]
}

#[rustfmt::skip]
pub fn headers() -> Vec<Row> {
    vec![
        row("a browser's headers").header("User-Agent: Mozilla/5.0 (X11; Linux)\r\nAccept: text/html,*/*;q=0.8")
            .header("Accept-Encoding: gzip, br\r\nSec-CH-UA: \"A\";v=\"1\"\r\nUpgrade-Insecure-Requests: 1"),
        row("credentials and conditions").header("Authorization: Basic YTpi\r\nRange: bytes=0-1\r\nIf-None-Match: W/\"a\""),
        row("a header with no value").header("X-A:"),
        row("a header with no space").header("X-A:1"),
        row("a header with padding").header("X-A: \t 1 \t"),
        row("a header with tabs and spaces inside").header("X-A: 1\t2  3"),
        row("a header with Latin-1").header(b"X-A: gar\xe7on\xff"),
        row("a header with UTF-8").header("X-A: garçon"),
        row("a header with a control byte").header("X-A: 1\x012").or_refused(400).not_traefik(),
        row("a header with NUL").header("X-A: 1\x002").refused(400).neither_peer(),
        row("a header with a bare CR").header("X-A: 1\r2").refused(400).neither_peer(),
        row("a name with underscores").header("X_A_B: 1"),
        row("a name with a dot").header("X.A: 1"),
        row("a name with every odd token byte").header("X!#$%&'*+^`|~: 1"),
        row("a name with a space").header("X A: 1").refused(400).neither_peer(),
        row("a space before the colon").header("X-A : 1").refused(400).neither_peer(),
        row("a line with no colon").header("X-A").or_refused(400).not_traefik(),
        row("a header three times").header("X-A: 2\r\nX-B: 0\r\nx-a: 1\r\nX-A: 2"),
        row("Cookie twice").header("Cookie: a=1\r\nCookie: b=2"),
        row("a sloppy cookie").header("Cookie: a={\"b\": 1}; c; d=é"),
        row("a cookie of 30 KB").header(format!("Cookie: a={}", "b".repeat(30_000))),
        row("a folded header").header("X-A: 1\r\n 2").or_refused(400).not_nginx(),
        row("100 headers").header(many_headers(100)),
        row("300 headers").header(many_headers(300)),
        row("bare LF line ends").bare_lf(),
        row("bare LF line ends and a body").post("hello").bare_lf(),
        row("one bare LF among CRLFs").header("X-A: 1\nX-B: 2"),
        row("Connection naming a header").header("Connection: X-Hop\r\nX-Hop: 1").removes("request header x-hop"),
        row("Connection naming nothing that is there").header("Connection: keep-alive, X-Hop,,"),
        row("Connection that is empty").header("Connection:"),
        row("Keep-Alive").header("Connection: keep-alive\r\nKeep-Alive: 300").removes("request header keep-alive"),
        row("Proxy-Connection").header("Proxy-Connection: keep-alive").removes("request header proxy-connection"),
        row("TE: trailers").header("TE: trailers").any("request header te"),
        row("TE as Perl sends it").header("TE: deflate,gzip;q=0.3\r\nConnection: TE, close").removes("request header te"),
        row("Forwarded from a stranger").header("Forwarded: for=192.0.2.1").removes("request header forwarded")
            .on_purpose("only a trusted proxy may say who the client is"),
    ]
}
