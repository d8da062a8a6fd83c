//! Tests of whole sets of Traefik tags, by the routes and messages that they give.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Action, Config, Context, Definitions, FilterRef, InstanceTags, Protocol, Weight};

const FILE: &str = "tags = 'traefik'\nlisten_tls = ':443'\nlisten_tcp = 'db=:5432'\ncert_dir = '/'
[filter.zip]\ntype = 'compress'\n[traefik]\n";
const RULE: &str = "http.routers.r.rule=Host(`a.test`)";

/// The tags lack their prefix. `table` goes under `[traefik]`.
fn read_with(table: &str, definitions: &Definitions, tags: &[&str]) -> InstanceTags {
    let config = Config::parse("", &format!("{FILE}{table}"), &Default::default()).unwrap();
    let tags: Vec<_> = tags.iter().map(|tag| format!("traefik.{tag}")).collect();
    let context = Context {
        service: "My_app",
        datacenter: "dc1",
        settings: &config.routing,
        definitions,
    };
    InstanceTags::read_all(&tags, &context)
}

fn read(tags: &[&str]) -> InstanceTags {
    read_with("exposed_by_default = true", &Definitions::default(), tags)
}

fn messages(read: &InstanceTags) -> String {
    format!("{:?} {:?}", read.errors, read.notes)
}

fn hosts(read: &InstanceTags) -> Vec<&str> {
    let hosts = read.routes.iter().map(|route| route.matcher.host.suffix());
    hosts.collect()
}

#[test]
fn tags_as_people_type_them_read_like_clean_ones() {
    let typed = read(&[
        "enable = True",
        "http.routers.r.rule=Host(`old.test`)",
        "http.routers.r.rule = Host(`a.test`) \r\n",
        "HTTP.Routers.R.entryPoints[0]=websecure",
        "http.routers.r.entryPoints[1]=Web",
    ]);
    let clean = read(&[RULE, "http.routers.r.entrypoints=web, websecure"]);
    assert_eq!((&typed.routes, &typed.errors), (&clean.routes, &vec![]));
    assert_eq!(clean.routes[0].listeners, ["web", "websecure"]);
    let ranked = clean.routes[0].matcher.ranked.as_ref().unwrap();
    assert_eq!(ranked.priority, 14);
}

#[test]
fn an_instance_must_be_enabled() {
    let silent = read_with("", &Definitions::default(), &[RULE]);
    assert!(silent.routes.is_empty() && messages(&silent).contains("exposed_by_default"));
    assert_eq!(read(&[RULE, "enable=0"]), InstanceTags::default());
    assert!(messages(&read(&["enable=yes"])).contains("true or false"));
}

#[test]
fn defaults_follow_the_name_and_the_canary_flag() {
    let group = |tags| read(tags).routes.remove(0).sharing.unwrap().group;
    assert_eq!(hosts(&read(&[])), ["my-app"]);
    assert_eq!(group(&[]), "my-app");
    let canary = group(&["enable=true", "consulcatalog.canary=true"]);
    assert_eq!(canary, "my-app-9558336265365081477");
    let table =
        r#"default_rule = 'Host(`{{normalize .Name}}.{{ index .Labels "traefik.zone" }}`)'"#;
    let zoned = read_with(table, &Definitions::default(), &["enable=t", "zone=test"]);
    assert_eq!(hosts(&zoned), ["my-app.test"]);
    let file = format!("{FILE}default_rule = '{{{{ .Name | upper }}}}'");
    assert!(Config::parse("", &file, &Default::default()).is_err());
}

#[test]
fn an_error_spoils_only_its_router_and_names_its_cause() {
    for (tag, cause, shut) in [
        ("entrypoint=web", "did you mean `entrypoints`", false),
        ("priority=high", "whole number", false),
        ("entrypoints=http", "unknown listener", false),
        ("service=api@internal", "never published", false),
        ("service=other", "no tag defines the service", false),
        ("middleware=auth", "did you mean `middlewares`", true),
        ("middlewares=auth", "no tag defines the middleware", true),
        ("middlewares=auth@file", "unknown filter", true),
        ("middlewares=loop", "8 deep", true),
        ("tls.options=mtls@file", "client certificates", true),
    ] {
        let read = read(&[
            RULE,
            &format!("http.routers.r.{tag}"),
            "http.routers.good.rule=Host(`good.test`)",
            "http.middlewares.loop.chain.middlewares=loop,loop,zip@file",
        ]);
        assert!(messages(&read).contains(cause), "{}", messages(&read));
        let (shut_ones, open): (Vec<_>, Vec<_>) = read
            .routes
            .iter()
            .partition(|route| route.action == Action::Shut);
        assert_eq!((shut_ones.len(), open.len()), (shut.into(), 1), "{tag}");
        assert_eq!(open[0].matcher.host.suffix(), "good.test");
    }
    let slip = read(&[RULE, "http.router.r.middlewares=auth"]);
    assert_eq!(slip.routes[0].action, Action::Shut);
}

#[test]
fn what_is_not_supported_is_named() {
    for (tag, name) in [
        ("udp.routers.dns.entrypoints=dns", "--listen-udp"),
        ("http.middlewares.m.plugin.geo.block=x", "plugin"),
        ("http.routers.r.tls.certresolver=le", "no [acme]"),
        ("http.routers.r.tls.domains[0].main=*.test", "wildcard"),
        ("frontend.rule=Host:b.test", "version 1"),
        ("http.routers.r.tls: true", "KEY=VALUE"),
    ] {
        let read = read(&[RULE, tag]);
        assert!(messages(&read).contains(name), "{}", messages(&read));
        assert_eq!(hosts(&read), ["a.test"]);
    }
}

#[test]
fn a_tls_router_takes_its_listener_from_a_plain_one() {
    let tags = [RULE, &RULE.replace(".r.", ".s."), "http.routers.s.tls=true"];
    let table = "exposed_by_default = true\ntls_by_default = true";
    let read = read_with(table, &Definitions::default(), &tags);
    let listeners: Vec<_> = read.routes.iter().map(|r| r.listeners.concat()).collect();
    assert_eq!(listeners, ["websecure", "web"]);
}

#[test]
fn a_service_says_how_its_instances_are_reached() {
    let service = read(&[
        "http.services.s.loadbalancer.server.port=81",
        "http.services.s.loadbalancer.server.scheme=h2c",
        "http.services.s.loadbalancer.server.weight=-2",
        "http.services.s.loadbalancer.passHostHeader=false",
    ]);
    let (route, to) = (&service.routes[0], &service.routes[0].forwarding);
    assert_eq!((to.port, to.own_host), (Some(81), true));
    assert_eq!(to.protocol, Protocol::H2c);
    assert_eq!(route.sharing.as_ref().unwrap().weight, Weight::Relative(0));
    let checked = read(&["http.services.s.loadbalancer.healthcheck.path=/up"]);
    assert_eq!(checked.check.unwrap().interval.as_secs(), 30);
    assert!(checked.routes[0].health_check.is_some());
}

#[test]
fn services_that_disagree_on_a_middleware_keep_each_others_guards() {
    let mut definitions = Definitions::default();
    for (service, tag) in [
        ("a", "http.middlewares.m.addprefix.prefix=/a"),
        ("b", "http.middlewares.m.ipallowlist.sourcerange=::1"),
    ] {
        definitions.set(service, read(&[tag]).exports);
    }
    let guards = |own: &str| {
        let tags = ["enable=true", RULE, "http.routers.r.middlewares=m", own];
        let filters = read_with("", &definitions, &tags).routes.remove(0).filters;
        filters.iter().map(FilterRef::is_guard).collect::<Vec<_>>()
    };
    assert_eq!(guards("enable=true"), [false, true]);
    assert_eq!(guards("http.middlewares.m.addprefix.prefix=/c"), [false]);
}

#[test]
fn version_1_is_read_with_its_guards() {
    let v1 = read(&[
        "frontend.rule=Host:a.test;PathPrefixStrip:/a",
        "frontend.whiteList.sourceRange=10.0.0.0/8",
        "frontend.headers.customResponseHeaders=X-A:1||X-B:2",
        "frontend.redirect.entryPoint=websecure",
        "frontends.b.rule=Host:b.test",
        "frontends.b.auth.digest.users=a:b:c",
        "weight=3",
    ]);
    assert_eq!(hosts(&v1), ["a.test", "b.test"]);
    let (a, b) = (&v1.routes[0], &v1.routes[1]);
    assert_eq!((&a.action, &b.action), (&Action::Forward, &Action::Shut));
    assert!(a.filters.len() >= 4 && a.filters[0].is_guard(), "{a:?}");
    assert_eq!(a.sharing.as_ref().unwrap().weight, Weight::Relative(3));
    let default = read_with("domain = 'test'", &Definitions::default(), &["enable=true"]);
    assert_eq!(hosts(&default), ["my_app.test"]);
}

#[test]
fn a_guard_beside_a_slip_shuts_what_was_meant() {
    let allow = "http.middlewares.m.ipallowlist.sourcerange=::1";
    let rule = "http.routers.r.rule=Host(`a.test`) && PathPrefix('/admin')";
    let guarded = read(&[rule, "http.routers.r.middlewares=m", allow]);
    let ranked = guarded.routes[0].matcher.ranked.as_ref().unwrap();
    assert_eq!(
        (hosts(&guarded), ranked.rule.path_len()),
        (vec!["a.test"], 6)
    );
    assert_eq!(guarded.routes[0].action, Action::Shut);
    assert_eq!(read(&[rule]).routes, []);
    let v1 = read(&["frontend.rule=Host:a.test", "fronted.auth.basic=a:b"]);
    assert_eq!(v1.routes[0].action, Action::Shut);
}

#[test]
fn each_router_has_its_own_rate_limit() {
    let read = read(&[
        RULE,
        "http.routers.r.middlewares=m",
        "http.routers.s.rule=Host(`b.test`)",
        "http.routers.s.middlewares=m",
        "http.middlewares.m.ratelimit.average=1",
    ]);
    assert_ne!(read.routes[0].filters, read.routes[1].filters);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_router_is_never_silently_dropped(
        tag in "(http|tcp)\\.(routers|services|middlewares)\\.r(\\.(rule|tls|service|middlewares|loadbalancer|server|port|chain|é|entrypoints)(\\[0\\])?){0,3}[=:](true|r|@|,|é|1){0,3}",
    ) {
        let read = read(&[RULE, &tag]);
        prop_assert!(read.routes.len() + read.errors.len() + read.notes.len() > 0);
    }
}
