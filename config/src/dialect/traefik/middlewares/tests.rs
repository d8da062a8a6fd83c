//! Tests of the filters that each middleware compiles to, and of its errors.

use super::*;

fn fields(tags: &str) -> BTreeMap<String, String> {
    let pairs = tags.split(" | ").map(|tag| tag.split_once('=').unwrap());
    pairs
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

fn compile(tags: &BTreeMap<String, String>) -> Result<Middleware, MiddlewareError> {
    super::compile(
        tags,
        &MiddlewareContext::new(&TagBudget::default(), 0, None),
    )
}

fn compiled(tags: &str) -> Middleware {
    compile(&fields(tags)).unwrap()
}

#[test]
fn a_list_may_have_commas_or_indices() {
    assert_eq!(
        compiled("stripprefix.prefixes= /a , /b,"),
        compiled("stripprefix.prefixes[10]=/b | stripprefix.prefixes[2]=/a")
    );
}

#[test]
fn an_error_names_its_key_but_no_value_and_says_whether_it_may_guard() {
    for (tags, named, may_guard) in [
        ("plugin.bouncer.key=SECRET", "plugin", true),
        ("digestauth.users=SECRET", "basicauth", true),
        ("stripprefx.prefixes=SECRET", "stripprefix", true),
        ("basicauth.user=SECRET", "basicauth.users", true),
        ("forwardauth.address=SECRET", "address", true),
        (
            "forwardauth.address=http://a | forwardauth.tls.key=SECRET",
            "tls.key",
            true,
        ),
        (
            "forwardauth.address=http://a | forwardauth.forwardbody=true",
            "forwardbody",
            true,
        ),
        ("ipallowlist.sourcerange=SECRET", "sourcerange", true),
        (
            "ipallowlist.sourcerange=::1 | ipallowlist.rejectstatuscode=101",
            "rejectstatuscode",
            true,
        ),
        ("ratelimit.average=-1", "average", true),
        (
            "headers.allowedhosts=a | headers.framedeny=SECRET",
            "framedeny",
            true,
        ),
        (
            "compress=true | ipallowlist.sourcerange=::1",
            "one type",
            true,
        ),
        (
            "headers.customrequestheaders.x-key=SECRET\0x",
            "x-key",
            false,
        ),
        ("redirectregex.regex=(SECRET", "regex", false),
        ("redirectscheme.port=443", "scheme", false),
    ] {
        let error = compile(&fields(tags)).unwrap_err();
        let is_clear = error.cause.contains(named) && !error.cause.contains("SECRET");
        assert!(
            is_clear && error.may_guard == may_guard,
            "{tags}: {error:?}"
        );
    }
}

#[test]
fn what_is_harmless_to_leave_out_is_named() {
    for (tags, named, filters) in [
        (
            "errors.status=500 | errors.service=noop@internal",
            "`errors`",
            0,
        ),
        (
            "buffering.maxresponsebodybytes=9",
            "maxresponsebodybytes",
            0,
        ),
        ("headers.sslproxyheaders.x-ssl=on", "x-ssl", 0),
        ("headers.framedeny=true | headers.novel=1", "novel", 1),
        (
            "headers.customrequestheaders.connection=Upgrade",
            "connection",
            0,
        ),
        ("basicauth.users=ann:plain", "cannot log in", 1),
    ] {
        let read = compiled(tags);
        assert_eq!(
            (read.filters.len(), read.unsupported.len()),
            (filters, 1),
            "{tags}"
        );
        assert!(read.unsupported[0].contains(named), "{tags}: {read:?}");
    }
}

#[test]
fn what_tagway_does_anyway_is_only_a_difference() {
    for tags in [
        "retry.attempts=3",
        "circuitbreaker.expression=x",
        "buffering.memrequestbodybytes=9",
    ] {
        let read = compiled(tags);
        assert_eq!(
            (
                read.filters.len(),
                read.unsupported.len(),
                read.differences.len()
            ),
            (0, 0, 1)
        );
    }
}

#[test]
fn version_2s_redirect_comes_before_the_security_headers() {
    let read = compiled("headers.sslredirect=true | headers.sslhost=a.test | headers.stsseconds=9");
    let specs = Vec::from_iter(read.filters.iter().filter_map(FilterDefinition::spec));
    let [
        FilterSpec::RedirectUrl(redirect),
        FilterSpec::HttpsHeaders(_),
    ] = &specs[..]
    else {
        panic!("{read:?}");
    };
    let location = |url| redirect.from.0.replace_all(url, &redirect.to);
    assert_eq!(location("http://b.test:81/x?y"), "https://a.test/x?y");
    assert_eq!(location("https://b.test/x"), "https://b.test/x");
    assert_eq!(redirect.code_for_others, 301);
}

#[test]
fn a_cookies_attribute_cannot_add_another() {
    let refused = sticky("web", &fields("cookie.path=/; Secure")).unwrap_err();
    assert!(refused.contains("`cookie.path`"));
}
