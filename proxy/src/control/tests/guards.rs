//! Tests that a route's guards hold when routes of other dialects cover the same URLs.

use tagway_engine::routing::is_ambiguous_path;

use super::*;

const CONFIG: &str = "tags = 'fabio,traefik'\nlisten_tls = ':443'\ncert_dir = '/'\n";
const OFFICE: &str = "traefik.http.middlewares.m.ipallowlist.sourcerange=::1";

/// The tags for a route: one with backticks is Traefik's rule, and one that begins with `urlprefix-` is Fabio's.
fn open(route: &str) -> String {
    if route.contains('`') {
        format!("traefik.enable=true;traefik.http.routers.r.rule={route}")
    } else if route.starts_with("urlprefix-") {
        route.to_owned()
    } else {
        format!("route={route}")
    }
}

fn guarded(route: &str) -> String {
    let guard = if route.contains('`') {
        format!(";traefik.http.routers.r.middlewares=m;{OFFICE}")
    } else if route.starts_with("urlprefix-") {
        " allow=ip:::1".into()
    } else {
        " allow=::1".into()
    };
    open(route) + &guard
}

fn world(config: &str, first: &str, second: &str) -> World {
    let mut world = World::new(&format!("{CONFIG}{config}"));
    world.set("first", &[format!("1 {first}")]);
    world.set("second", &[format!("2 {second}")]);
    world
}

/// Each line has a guarded route, an open one and a URL, between ` ~ `.
fn assert_answers(config: &str, cases: &str, expected: &str) {
    for case in cases.trim().lines() {
        let [first, second, url] = case.trim().split(" ~ ").collect::<Vec<_>>()[..] else {
            panic!("{case}");
        };
        let world = world(config, &guarded(first), &open(second));
        let sent = world.send(url, 0).unwrap();
        let is_shut = sent.target.spec.action == Action::Shut;
        let answer = if is_shut {
            "shut"
        } else {
            &sent.target.service
        };
        assert_eq!(answer, expected, "{case}");
    }
}

#[test]
fn a_guarded_route_keeps_its_requests_from_one_that_is_not_narrower() {
    let cases = r"
        Host(`a.com`) && PathRegexp(`^/api/v[0-9]+/admin`) ~ a.com/api ~ a.com/api/v1/admin
        Host(`a.com`) && PathRegexp(`^/api/v[0-9]+/admin`) ~ urlprefix-a.com/api/v1 ~ a.com/api/v1/admin
        Host(`a.com`) && PathPrefix(`/api/{v:v[0-9]+}/admin`) ~ a.com/api ~ a.com/api/v1/admin
        Host(`a.com`) && PathRegexp(`\.env$`) ~ a.com/api/deep ~ a.com/api/deep/.env
        Host(`a.com`) && PathRegexp(`^/admin`) ~ a.com/admin ~ a.com/admin/x
        Host(`a.com`) && PathRegexp(`(?i)^/admin(/.*)?$`) ~ a.com/admin ~ a.com/admin/x
        Host(`a.com`) && (PathPrefix(`/api/admin`) || Path(`/x`)) ~ a.com/api ~ a.com/api/admin
        Host(`a.com`) && (Path(`/api`) || Path(`/b`)) ~ a.com/api ~ a.com/api
        Host(`a.com`) && Method(`GET`) ~ a.com/api ~ a.com/api
        Host(`a.com`) && !PathPrefix(`/api/public`) ~ a.com/api ~ a.com/api/secret
        Host(`a.com`) && ClientIP(`127.0.0.1`) ~ a.com/api ~ a.com/api
        HostRegexp(`^admin[0-9]*\.a\.com$`) ~ *.a.com ~ admin1.a.com/
        HostRegexp(`^admin[0-9]*\.a\.com$`) ~ *.a.com/api ~ admin1.a.com/api
        HostRegexp(`^admin\.a\.com$`) ~ admin.a.com ~ admin.a.com/
        Host(`*.a.com`) ~ *.a.com ~ x.a.com/
        Host(`*.a.com`) ~ urlprefix-*.com/ ~ x.a.com/
        PathPrefix(`/private`) ~ a.com ~ a.com/private
        PathPrefix(`/private`) ~ urlprefix-*.a.com/ ~ x.a.com/private
        /private ~ Host(`a.com`) ~ a.com/private
        /private ~ urlprefix-a.com/ ~ a.com/private
        *.a.com/admin ~ Host(`x.a.com`) && PathRegexp(`^/a`) ~ x.a.com/admin
        a.com if-method=GET ~ urlprefix-a.com/api ~ a.com/api
        urlprefix-/private ~ a.com ~ a.com/private
        urlprefix-/private ~ Host(`a.com`) ~ a.com/private
        urlprefix-admin*.a.com/ ~ *.a.com/api ~ admin1.a.com/api";
    assert_answers("", cases, "first");
    let glob = "urlprefix-a.com/api/*/admin* ~ a.com/api ~ a.com/api/v1/admin";
    assert_answers("[fabio]\nmatcher = 'glob'", glob, "first");
    let any_case = "urlprefix-a.com/api/admin ~ a.com/api ~ a.com/api/Admin";
    assert_answers("[fabio]\nmatcher = 'iprefix'", any_case, "first");
}

#[test]
fn a_narrower_open_route_is_an_exception_to_a_guard() {
    let cases = r"
        Host(`a.com`) && PathPrefix(`/admin`) ~ a.com/admin/health ~ a.com/admin/health
        Host(`a.com`) && PathRegexp(`^/admin(/.*)?$`) ~ a.com/admin/health ~ a.com/admin/health/x
        Host(`a.com`) && PathPrefix(`/api/{v}/admin`) ~ urlprefix-a.com/api/v1/admin/up ~ a.com/api/v1/admin/up
        Host(`a.com`) && !PathPrefix(`/public`) ~ a.com/up ~ a.com/up
        Host(`a.com`) && Method(`GET`) ~ a.com/api if-method=GET ~ a.com/api
        Host(`a.com`) ~ a.com/up ~ a.com/up
        HostRegexp(`^.+\.a\.com$`) ~ www.a.com ~ www.a.com/
        Host(`*.a.com`) ~ *.a.com/up ~ x.a.com/up
        PathPrefix(`/admin`) ~ a.com/admin ~ a.com/admin
        PathPrefix(`/`) ~ *.a.com ~ x.a.com/
        a.com/admin ~ Host(`a.com`) && Path(`/admin/health`) ~ a.com/admin/health
        a.com/admin ~ urlprefix-a.com/admin/health ~ a.com/admin/health
        /admin ~ Host(`a.com`) && PathRegexp(`^/admin/health$`) ~ a.com/admin/health
        *.a.com ~ Host(`www.a.com`) ~ www.a.com/
        urlprefix-*.a.com/ ~ www.a.com ~ www.a.com/
        urlprefix-a.com/admin ~ a.com/admin/health ~ a.com/admin/health";
    assert_answers("", cases, "second");
}

#[test]
fn a_guarded_rule_that_is_refused_shuts_what_it_may_have_meant() {
    let shut = r"
        Host(`a.com`) && PathRegexp(`^/api/v[0-9+/admin`) ~ a.com/api/v1 ~ a.com/api/v1/admin
        PathRegexp(`^/admin/(?!x)`) ~ a.com ~ a.com/admin/y
        PathPrefix(`/api/{v}/admin`) && Oops(`x`) ~ a.com/api/v1 ~ a.com/api/v1/admin
        HostRegexp(`^admin(?!x).*\.a\.com$`) ~ *.a.com ~ admin1.a.com/
        HostRegexp(`admin{n:(?!x)}.a.com`) ~ *.a.com ~ admin1.a.com/
        urlprefix-admin[9-0].a.com/ ~ *.a.com ~ admin1.a.com/";
    assert_answers("", shut, "shut");
    let glob = "urlprefix-a.com/api/[9-0]/admin ~ a.com/api/v1 ~ a.com/api/v1/admin";
    assert_answers("[fabio]\nmatcher = 'glob'", glob, "shut");
    let spared = r"
        Host(`a.com`) && PathRegexp(`^/api/v[0-9+/admin`) ~ a.com ~ a.com/shop
        HostRegexp(`^admin(?!x).*\.a\.com$`) ~ *.a.com ~ www.a.com/
        urlprefix-[9-0].a.com/ proto=grpc ~ urlprefix-/ ~ b.com/
        HostRegexp(`^(pr|qa)[0-9]+\.a\.com$`) && PathRegexp(`/x(?!y)`) ~ www.a.com ~ www.a.com/
        PathRegexp(`(?!x)`) ~ a.com ~ a.com/";
    assert_answers("", spared, "second");
}

#[test]
fn the_config_files_routes_keep_their_guards_and_take_none_away() {
    let config = "[[route]]\nmatch = '/private'\nservice = 'first'\nallow = ['::1']\n\
                  [[route]]\nmatch = 'b.com'\nservice = 'first'";
    let mut world = world(config, "plain", &open("Host(`a.com`)"));
    world.set("third", &[format!("3 {}", guarded("urlprefix-/staff"))]);
    let urls = ["a.com/private", "a.com/", "b.com/staff", "b.com/"];
    assert_eq!(urls.map(|url| world.answers(url)), ["#1", "#2", "#3", "#1"]);
}

#[test]
fn of_two_guarded_routes_the_narrower_wins_or_else_both_guards_hold() {
    let admin = guarded("Host(`a.com`) && PathRegexp(`^/api/v[0-9]+/admin`)");
    let nested = world("", &admin, "route=a.com/api deny=10.0.0.1");
    assert_eq!(nested.answers("a.com/api/v1/admin"), "#1");

    let private = guarded("PathPrefix(`/private`)");
    let crossing = world("", &private, "route=a.com deny=10.0.0.1");
    let has_office = |url| {
        let sent = crossing.send(url, 0).unwrap();
        let mut filters = sent.filters();
        filters.any(|filter| matches!(filter, tagway_config::FilterRef::Inline(_)))
    };
    assert_eq!(crossing.answers("a.com/private"), "#2");
    assert_eq!(["a.com/private", "a.com/"].map(has_office), [true, false]);
    let headers = tagway_wire::Headers::default();
    let disguised = Request::sample("a.com", "/x/..%2fprivate", &headers);
    assert!(is_ambiguous_path(&crossing.snapshot.table, &disguised));

    let plugin = open("PathPrefix(`/private`)") + ";traefik.http.routers.r.middlewares=none";
    let shut = world("", &plugin, "route=a.com deny=10.0.0.1");
    assert_eq!(shut.answers("a.com/private"), "shut");
}

#[test]
fn a_rate_limit_applies_to_a_closer_route_and_does_not_take_its_requests() {
    let limit =
        "traefik.http.routers.r.middlewares=m;traefik.http.middlewares.m.ratelimit.average=9";
    let limited = format!("{};{limit}", open("PathPrefix(`/api`)"));
    let world = world("", &limited, "route=a.com");
    assert_eq!(world.answers("a.com/api"), "#2");
    assert_eq!(world.send("a.com/api", 0).unwrap().filters().count(), 1);
}

#[test]
fn a_guard_that_only_a_canary_has_keeps_the_routes_requests() {
    let rule = "PathPrefix(`/private`)";
    let mut world = world("", &open(rule), "route=a.com");
    assert_eq!(world.answers("a.com/private"), "#2");
    let canary = format!("3 canary;{}", guarded(rule));
    world.set("first", &[format!("1 {}", open(rule)), canary]);
    let sent = world.send("a.com/private", 0).unwrap();
    assert_eq!(&*sent.target.service, "first");
}

#[test]
fn a_route_that_takes_over_passes_the_guards_of_a_third_dialect() {
    let fabio = "urlprefix-a.com/admin allow=ip:10.0.0.1";
    let mut world = world("", fabio, &guarded("Host(`a.com`) && Method(`GET`)"));
    world.set("third", &["3 route=a.com/admin/health".to_owned()]);
    let sent = world.send("a.com/admin/health", 0).unwrap();
    let is_fabios = |filter| format!("{filter:?}").contains("10.0.0.1");
    assert!(sent.filters().any(is_fabios));
}

#[test]
fn conditions_of_a_guarded_route_count_only_if_the_open_one_has_them_too() {
    let mut headers = tagway_wire::Headers::default();
    headers.append("X-Admin", "1");
    let request = Request {
        query: b"debug=1",
        ..Request::sample("a.com", "/api", &headers)
    };
    for (condition, other, expected) in [
        ("Header(`X-Admin`, `1`)", "a.com/api", "first"),
        ("Query(`debug`, `1`)", "a.com/api", "first"),
        (
            "Header(`X-Admin`, `1`)",
            "a.com/api if-header=X-Admin:1",
            "second",
        ),
    ] {
        let rule = format!("Host(`a.com`) && {condition}");
        let world = world("", &guarded(&rule), &open(other));
        let route = world.snapshot.table.find(&request).unwrap();
        assert_eq!(&*route.targets[0].service, expected, "{condition} {other}");
    }
}

#[test]
fn a_guard_holds_for_server_names_too() {
    let tcp = |rule: &str| {
        let router = "traefik.tcp.routers.r";
        format!("traefik.enable=true;{router}.rule={rule};{router}.tls.passthrough=true")
    };
    let takes = |world: &World, host| {
        let headers = tagway_wire::Headers::default();
        let request = Request {
            tcp: true,
            https: true,
            listener: "websecure",
            ..Request::sample(host, "", &headers)
        };
        let target = &world.snapshot.table.find(&request).unwrap().targets[0];
        (target.service.to_string(), target.spec.action.clone())
    };
    let office = tcp("HostSNI(`db.a.com`)")
        + ";traefik.tcp.routers.r.middlewares=m;traefik.tcp.middlewares.m.ipallowlist.sourcerange=::1";
    let twins = world("", "route=db.a.com proto=tcp", &office);
    assert_eq!(
        takes(&twins, "db.a.com"),
        ("second".into(), Action::Forward)
    );

    let wildcard = "route=*.a.com proto=tcp";
    let refused = tcp("HostSNI(`db.a.com`) && ALNP(`x`) && ClientIP(`::1`)");
    let refused = world("", wildcard, &refused);
    assert_eq!(takes(&refused, "db.a.com").1, Action::Shut);
    assert_eq!(takes(&refused, "www.a.com").1, Action::Forward);

    let https =
        guarded(r"HostRegexp(`^admin[0-9]*\.a\.com$`)") + ";traefik.http.routers.r.tls=true";
    let table = world("", wildcard, &https).snapshot.table;
    let headers = tagway_wire::Headers::default();
    let passes = ["admin1.a.com", "www.a.com"].map(|host| {
        table.prefers_tcp(&Request {
            host,
            https: true,
            ..Request::connection("websecure", [127, 0, 0, 1].into(), &headers)
        })
    });
    assert_eq!(passes, [Some(false), Some(true)]);
}
