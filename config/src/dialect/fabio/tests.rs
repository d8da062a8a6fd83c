//! Tests of Fabio's tags and route commands.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{
    Action, Address, Config, Definitions, Overrides, Protocol, ProxyProtocol, RouteSpec,
    RoutingSettings, Rule, Weight,
};

fn settings(more: &str) -> RoutingSettings {
    let text = format!(
        "tags = ['fabio']\nlisten_tcp = [':3306']\nlisten_tls = [':443']\n{more}\n\
         [filter.staff]\ntype = 'allow'\nnetworks = ['::1']\n[filter.zip]\ntype = 'compress'"
    );
    let config = Config::parse("t.toml", &text, &Overrides::default());
    config.unwrap().routing
}

fn read_with(settings: &RoutingSettings, tag: &str) -> InstanceTags {
    let context = Context {
        service: "shop",
        datacenter: "dc1",
        settings,
        definitions: &Definitions::default(),
    };
    InstanceTags::read_all(&[tag.to_owned()], &context)
}

fn read(text: &str) -> InstanceTags {
    read_with(&settings(""), &format!("urlprefix-{text}"))
}

fn route(text: &str) -> RouteSpec {
    let mut read = read(text);
    assert_eq!(read.errors, [], "{text}");
    read.routes.remove(0)
}

fn holds(rule: &Rule, url: &str) -> bool {
    let uri: http::Uri = url.parse().unwrap();
    match rule {
        Rule::All(parts) => parts.iter().all(|part| holds(part, url)),
        Rule::Any(parts) => parts.iter().any(|part| holds(part, url)),
        Rule::Not(rule) => !holds(rule, url),
        Rule::Host(text) => text.accepts(uri.host().unwrap()),
        Rule::Authority(text) => text.accepts(uri.authority().unwrap().as_str()),
        Rule::Path(text) => text.accepts(uri.path()),
        Rule::Https => uri.scheme_str() == Some("https"),
        _ => false,
    }
}

fn takes(route: &RouteSpec, url: &str) -> bool {
    let uri: http::Uri = url.parse().unwrap();
    route.matcher.host.matches(uri.host().unwrap())
        && holds(&route.matcher.ranked.as_ref().unwrap().rule, url)
}

#[test]
fn sources_match_as_in_fabio() {
    let to_https = "/ redirect=301,https://a.com$path";
    for (source, url, expected) in [
        ("/foo", "http://a.com/foobar", true),
        ("/foo", "http://a.com/Foo", false),
        ("/.", "http://a.com/x", false),
        ("/é", "http://a.com/%C3%A9", true),
        ("A.com", "https://a.com/x", true),
        ("a.com/", "http://a.com:9999/", false),
        ("a.com:9999/", "http://a.com:9999/", true),
        ("a.com:80/", "http://a.com/", true),
        ("a.com:80/", "https://a.com/", false),
        ("a.com:443/", "https://a.com/", true),
        ("*:80/", "http://b.com/", true),
        ("*.a.com/", "http://x.y.a.com/", true),
        ("*.a.com/", "http://a.com/", false),
        ("*a.com/", "http://a.com/", true),
        ("{x,y}?[!0-9].a.com/", "http://y1z.a.com/", true),
        ("{x,y}?[!0-9].a.com/", "http://y11.a.com/", false),
        ("[::1]:81/", "http://[::1]:81/", true),
        ("$DC.a.com/${DC}x/$NONE", "http://dc1.a.com/dc1x/y", true),
        (to_https, "http://a.com/x", true),
        (to_https, "https://b.com/x", true),
        (to_https, "https://a.com/x", false),
        ("/ redirect=302,http://$host/in", "http://a.com/in", false),
        ("/ redirect=302,http://$host/in", "http://a.com/out", true),
        (
            "/a strip=/a redirect=302,http://$host/$path",
            "http://a.com/a",
            true,
        ),
    ] {
        assert_eq!(takes(&route(source), url), expected, "{source} for {url}");
    }
    for (matcher, tag, yes, no) in [
        ("iprefix", "x-/Foo", "/fOObar", "/fo"),
        ("glob", "x-/a/*/c", "/a/b/b/c", "/a/b/cd"),
    ] {
        let settings = settings(&format!("[fabio]\nprefix = 'x-'\nmatcher = '{matcher}'"));
        let route = &read_with(&settings, tag).routes[0];
        assert!(takes(route, &format!("http://a.com{yes}")));
        assert!(!takes(route, &format!("http://a.com{no}")));
    }
}

#[test]
fn the_host_outranks_the_path() {
    let ranks = [
        "x.a.com:80/",
        "x.a.com/long",
        "x.a.com/ redirect=301,https://x.a.com$path",
        "x.a.com/",
        "*.a.com/longer",
        "*.com:80/",
        "*.com/longer/still",
        "*/",
        "/the/longest/of/all",
        "/",
    ];
    let ranks = ranks.map(|source| route(source).matcher.ranked);
    assert!(ranks.is_sorted_by(|a, b| a > b));
    assert_eq!(route("A.com").matcher, route("a.com/ strip=/x").matcher);
}

#[test]
fn options_shape_the_route() {
    let https = route("/a proto=https TLSSkipVerify=true host=x host=dst weight=0.25\r\n");
    assert_eq!(https.forwarding.protocol, Protocol::Https);
    assert!(https.forwarding.trust_any_certificate && https.forwarding.own_host);
    assert_eq!(https.sharing.unwrap().weight, Weight::Fraction(0.25));
    assert_eq!(route("/ weight=0").sharing, route("/").sharing);
    assert!(route("/ auth=staff").filters[0].is_guard());

    let port = route(":3306 proto=tcp pxyproto=true allow=ip:::1");
    assert_eq!(port.forwarding.proxy_protocol, Some(ProxyProtocol::V1));
    assert_eq!(port.matcher, route("10.0.0.1:3306 proto=tcp").matcher);
    let sni = route("db.a.com/ proto=tcp");
    assert!(sni.matcher.tcp && sni.matcher.host.suffix() == "db.a.com");
    assert_ne!(sni.listeners, port.listeners);

    let grpc = route("a.com/p.S proto=grpcs grpcservername=inner");
    assert_eq!(grpc.forwarding.host.unwrap(), "inner");
    assert!(format!("{:?}", grpc.matcher).contains("dsthost"));

    for option in ["register=x", "colour=red", "redirect=301", "proto=udp"] {
        let read = read(&format!("/ {option}"));
        let name = option.split('=').next().unwrap();
        assert!(
            read.notes
                .iter()
                .any(|n| n.unsupported && n.text.contains(name))
        );
        assert_eq!(read.routes[0].action, Action::Forward);
    }
}

#[test]
fn an_error_shuts_a_guarded_route_and_drops_any_other() {
    for tag in [
        "/a allow=ip:::1 deny=ip:::2",
        "/a allow=10.0.0.0/8",
        "/a allow=ip:10.0.0.0/33",
        "/a allow=",
        "/a alow=ip:::1",
        "/a strip=/a,allow=ip:::1",
        "/a redirect=301,https://b.com,allow=ip:::1",
        "/a auth=nobody",
        "/a auth=zip",
        "/a auth=ann:hunter2",
        "/a auth=staff weight=abc",
        "/a auth=\"staff",
        "https://a.com/a auth=staff",
        ":3306 proto=tcp deny=x",
    ] {
        let read = read(tag);
        assert_eq!(read.routes[0].action, Action::Shut, "{tag}");
        assert_eq!(read.errors.len(), 1, "{tag}");
        assert!(!format!("{read:?}").contains("hunter2"));
    }
    for tag in [
        "",
        "/ weight=NaN",
        "/ redirect=200,/x",
        "{a.com/",
        ":1 proto=tcp",
    ] {
        let read = read(tag);
        assert_eq!((read.routes.len(), read.errors.len()), (0, 1), "{tag}");
    }
}

fn keys(text: &str) -> FabioKeys {
    [("fabio/config".to_owned(), text.to_owned())].into()
}

/// The routes that `text` leaves to an instance of `shop` with `/a` and `b.com/`, and to those it adds.
fn after(text: &str) -> Vec<String> {
    let commands = FabioCommands::parse(&keys(text), &settings(""));
    assert_eq!(commands.problems(), [], "{text}");
    let mut all = vec![Arc::new(route("/a")), Arc::new(route("b.com/"))];
    let address = Address::new("10.0.0.1", 80);
    commands.apply("Shop", &address, &["x".into(), "y".into()], &mut all);
    for added in AddedInstance::all_in(&keys(text)) {
        let mut routes = Vec::new();
        commands.apply(&added.service, &added.address, &added.tags, &mut routes);
        all.extend(routes);
    }
    let show = |route: &Arc<RouteSpec>| match route.sharing.as_ref().unwrap().weight {
        Weight::Relative(_) => route.matcher.to_string(),
        Weight::Fraction(fraction) => format!("{} {fraction}", route.matcher),
        Weight::Divided { fraction, id } => format!("{} {fraction}#{id}", route.matcher),
    };
    all.iter().map(show).collect()
}

#[test]
fn commands_run_from_top_to_bottom() {
    let add = "route add shop /c http://10.0.0.1 weight 0.5 tags \"z\"";
    for (text, expected) in [
        ("# a\r\n// b\r\n\r\n ROUTE  del shop\r\n", ""),
        ("route del other", "/a,b.com/"),
        ("route del shop B.com", "/a"),
        ("route del shop /a http://10.0.0.1:80/", "b.com/"),
        ("route del shop /a http://10.0.0.2:80/", "/a,b.com/"),
        ("route del tags \"x, y\"", ""),
        ("route del shop tags \"x,z\"", "/a,b.com/"),
        ("route weight shop /a weight 0.1", "/a 0.1#0,b.com/"),
        (
            "route del x\nroute weight /a weight 1 tags \"y\"",
            "/a 1#1,b.com/",
        ),
        (
            "route weight shop /a weight 1\nroute weight shop /a weight 0",
            "/a,b.com/",
        ),
        (&format!("route del shop\n{add}"), "/c 0.5"),
        (&format!("{add}\nroute del shop"), ""),
        (&format!("{add}\nroute del tags \"z\""), "/a,b.com/"),
        (
            "route add r /r https://$host/x opts \"redirect=301\"",
            "/a,b.com/,/r",
        ),
        (
            "route add db :3306 tcp://db.internal:5",
            "/a,b.com/,* proto=tcp",
        ),
    ] {
        assert_eq!(after(text).join(","), expected, "{text}");
    }
}

#[test]
fn a_bad_line_is_listed_by_place_and_shuts_only_its_own_guarded_route() {
    for (line, shuts) in [
        ("rout del shop", false),
        ("route del", false),
        ("route del tags \"\"", false),
        ("route weight /a weight 0.1", false),
        ("route weight shop /a weight abc", false),
        ("route add s /a ftp://ann:hunter2@a.com", false),
        ("route add s /a http://a.com:99999", false),
        (
            "route add s /a http://a.com opts \"auth=ann:hunter2\"",
            true,
        ),
        ("route add s /a http://a.com opts \"allow=ip:::1", true),
        ("route add s /a http://a.com opt \"auth=staff\"", true),
        ("route add /a http://a.com opts \"auth=staff\"", true),
    ] {
        let keys = keys(&format!("# first\n{line}\nroute del other"));
        let commands = FabioCommands::parse(&keys, &settings(""));
        let [problem] = commands.problems() else {
            panic!("{line}: {commands:?}");
        };
        assert!(problem.message.starts_with("fabio/config line 2: "));
        assert!(!problem.message.contains("hunter2"));
        let mut routes = Vec::new();
        for added in AddedInstance::all_in(&keys) {
            commands.apply(&added.service, &added.address, &added.tags, &mut routes);
        }
        let shut = |r: &Arc<RouteSpec>| r.action == Action::Shut && takes(r, "http://b.com/a");
        assert_eq!(
            Vec::from_iter(routes.iter().map(shut)),
            vec![true; shuts.into()],
            "{line}"
        );
    }
}

fn scraps() -> impl Strategy<Value = String> {
    let words = r#"/ /a a.com * : :3306 $ ${ $DC { } [ ] \ % é , " = - ip: ::1 0.5 tags weight opts
        http://a.com proto=tcp weight= strip= host= redirect=301, $path $host deny= auth="#;
    let words: Vec<_> = words.split_whitespace().chain([" "; 12]).collect();
    prop::collection::vec(prop::sample::select(words), 0..12).prop_map(|words| words.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        cases: 1000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_tag_is_served_or_listed_and_never_loses_its_guard(source in scraps(), options in scraps()) {
        let read = read(&format!("{source} {options}"));
        prop_assert!(read.routes.len() == 1 || read.errors.len() == 1);
        let read = self::read(&format!("/a allow=ip:::1 {options}"));
        for route in &read.routes {
            prop_assert!(route.action == Action::Shut || route.filters[0].is_guard());
        }
        prop_assert!(!read.routes.is_empty() || options.contains("proto=tcp"));
    }

    #[test]
    fn no_line_spoils_the_next(verb in "add s|add|del|weight", rest in scraps()) {
        let keys = keys(&format!("route {verb} {rest}\nroute del shop"));
        let commands = FabioCommands::parse(&keys, &settings(""));
        let mut routes = vec![Arc::new(route("/a"))];
        commands.apply("shop", &Address::new("10.0.0.1", 80), &[], &mut routes);
        prop_assert!(routes.is_empty());
        prop_assert!(commands.problems().iter().all(|p| p.message.contains("line 1:")));
    }
}
