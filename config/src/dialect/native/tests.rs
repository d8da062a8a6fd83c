//! Tests of the translation from other proxies' tags to native ones.

use super::*;
use crate::{Config, check_tags};

const CONFIG: &str = "tags = 'fabio,traefik'\nlisten_tls = ':443'\nlisten_tcp = 'db=:5432'\n";

fn config(more: &str) -> Config {
    Config::parse("", &format!("{CONFIG}{more}"), &Default::default()).unwrap()
}

/// Also checks that the tags and tables are accepted as they are printed.
fn native(tags: &[String]) -> NativeTags {
    let settings = config("").routing;
    let read = check_tags(&[("shop", tags)], &settings).remove(0).read;
    let native = NativeTags::of("shop", read.routes.iter(), &read, &settings);
    let tables = native.config.replace("FILL-IN.htpasswd", "/dev/null");
    let again = InstanceTags::parse(&native.tags, &config(&tables).routing.known);
    assert_eq!(again.errors, [], "{native:?}");
    native
}

/// One router, which uses the middlewares in the order given.
fn traefik(rule: &str, middlewares: &[&str]) -> NativeTags {
    let mut tags = vec![
        "traefik.enable=true".into(),
        format!("traefik.http.routers.r.rule={rule}"),
        "traefik.http.routers.r.entrypoints=web".into(),
    ];
    let mut names = Vec::new();
    for (number, middleware) in middlewares.iter().enumerate() {
        tags.push(format!("traefik.http.middlewares.m{number}.{middleware}"));
        names.push(format!("m{number}"));
    }
    if !names.is_empty() {
        tags.push(format!(
            "traefik.http.routers.r.middlewares={}",
            names.join(",")
        ));
    }
    native(&tags)
}

#[track_caller]
fn assert_caveat(native: &NativeTags, words: &str) {
    assert!(
        native.caveats.iter().any(|c| c.contains(words)),
        "{native:?}"
    );
}

#[test]
fn fabio_options_become_native_ones() {
    for (tag, route) in [
        (
            "a.com/api strip=/api prepend=/v1",
            "a.com/api strip=/api prepend=/v1",
        ),
        ("*.a.com/", "*.a.com"),
        (
            "a.com/ redirect=301,https://a.com$path",
            "a.com listener=web redirect=301,https://a.com$path",
        ),
        (
            "a.com/ redirect=302,https://b.com/",
            "a.com redirect=302,https://b.com/",
        ),
        ("/ allow=ip:10.0.0.0/8", "/ allow=10.0.0.0/8"),
        (
            "/ proto=https tlsskipverify=true host=b.com",
            "/ proto=https tls-verify=false host=b.com",
        ),
        (
            "a.com:80/ redirect=301,https://a.com$path",
            "a.com listener=web redirect=301,https://a.com$path",
        ),
        (
            ":5432 proto=tcp pxyproto=true",
            "listener=db proto=tcp proxy-protocol=v1",
        ),
    ] {
        let native = native(&[format!("urlprefix-{tag}")]);
        assert_eq!(native.tags, [format!("tagway.route={route}")], "{native:?}");
    }
}

#[test]
fn each_alternative_of_a_rule_gets_a_tag() {
    let native = traefik(
        "(Host(`a.com`) || Host(`b.com`)) && Header(`X-A`, `b c`)",
        &[],
    );
    let tag = |host| format!("tagway.route={host} if-header=\"x-a:b c\" listener=web");
    assert_eq!(native.tags, [tag("a.com"), tag("b.com")]);
    assert_eq!(native.caveats, BTreeSet::new());
}

#[test]
fn a_redirect_to_https_becomes_an_option() {
    let native = traefik("Host(`a.com`)", &["redirectscheme.scheme=https"]);
    let tag = "tagway.route=a.com listener=web redirect=307,https://$host$path";
    assert_eq!(native.tags, [tag]);
}

#[test]
fn a_tcp_router_that_ends_tls_still_does() {
    let tags = [
        "traefik.enable=true",
        "traefik.tcp.routers.r.rule=HostSNI(`db.a.com`)",
        "traefik.tcp.routers.r.tls=true",
    ];
    let tag = "tagway.route=db.a.com listener=websecure proto=tcp end-tls=true";
    assert_eq!(native(&tags.map(String::from)).tags, [tag]);
}

#[test]
fn what_is_only_close_says_so() {
    assert_caveat(&traefik("PathPrefix(`/api`)", &[]), "not /apix");
    assert_caveat(&traefik("Path(`/api`)", &[]), "never exact");
    assert_caveat(&traefik("Host(`*.a.com`)", &[]), "every name below");
    assert_caveat(&native(&["urlprefix-/ weight=0.1".into()]), "fraction");
    let tags = ["traefik.enable=true", "traefik.http.routers.r.priority=7"];
    assert_caveat(&native(&tags.map(String::from)), "priority");
}

#[test]
fn a_route_with_no_equivalent_gets_no_broader_tag() {
    for native in [
        traefik("Host(`a.com`) && !PathPrefix(`/admin`)", &[]),
        traefik("Host(`a.com`) && Query(`a`, `b`)", &[]),
        traefik("PathRegexp(`^/a[0-9]`)", &["compress=true"]),
        traefik("Header(`X-A`, `b\"c`)", &[]),
        traefik("Host(`a.com`)", &["ipallowlist.sourcerange=office"]),
        traefik(&["(Method(`GET`) || Method(`PUT`))"; 8].join(" && "), &[]),
    ] {
        assert_caveat(&native, "no native equivalent");
        assert!(
            native.tags.is_empty() && native.config.is_empty(),
            "{native:?}"
        );
    }
}

#[test]
fn middlewares_become_tables_without_their_secrets() {
    let middlewares = [
        "basicauth.users=ann:{SHA}SECRETSECRETSECRETSECRETSEC=",
        "forwardauth.address=http://auth.test/verify?key=SECRET",
        "headers.customrequestheaders.X-Key=SECRET",
        "ratelimit.average=5",
        "stripprefix.prefixes=/other,/api",
    ];
    let native = traefik("PathPrefix(`/api`)", &middlewares);
    let [tag] = native.tags.as_slice() else {
        panic!("{native:?}");
    };
    assert!(
        tag.contains("use=shop-m0") && tag.ends_with(" strip=/api"),
        "{tag}"
    );
    for kind in ["basic_auth", "forward_auth", "headers", "rate_limit"] {
        assert!(native.config.contains(kind), "{native:?}");
    }
    assert!(!format!("{native:?}").contains("SECRET"), "{native:?}");
}

#[test]
fn each_middleware_has_a_table() {
    for (middleware, keys) in [
        ("buffering.maxrequestbodybytes=9", "size = 9"),
        ("inflightreq.amount=3", "by = \"host\""),
        ("stripprefix.prefixes=/a,/b", "prefixes = [\"/a\", \"/b\"]"),
        ("stripprefixregex.regex=/v[0-9]", "patterns = "),
        ("replacepath.path=/x", "replace_path"),
        ("redirectscheme.scheme=wss", "scheme = \"wss\""),
        ("redirectregex.regex=^http://a", "redirect_url"),
        ("headers.allowedhosts=a.com", "status = 500"),
        ("headers.stsseconds=9", "https_only = true"),
        (
            "headers.accesscontrolallowmethods=PUT",
            "methods = [\"PUT\"]",
        ),
        ("compress.minresponsebodybytes=9", "min_size = 9"),
        ("grpcweb.alloworigins=*", "origins = [\"*\"]"),
        ("contenttype=true", "content_type"),
        (
            "encodedcharacters.allowencodedslash=true",
            "allow = [\"/\"]",
        ),
    ] {
        let native = traefik("Host(`a.com`)", &[middleware]);
        assert!(native.config.contains(keys), "{middleware}: {native:?}");
    }
}
