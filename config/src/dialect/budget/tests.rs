//! Tests of each budget at its limit and past it, through the check that `tagway check` uses.

use crate::{Action, CheckedTags, Config, Overrides, check_tags};

const SHA: &str = "{SHA}0nofEXcSAJSXFLGvmfBIpBb11vQ=";

fn check(instances: &[Vec<String>]) -> Vec<CheckedTags> {
    let config = Config::parse("", "tags = 'fabio,traefik'", &Overrides::default()).unwrap();
    let instances: Vec<_> = instances.iter().map(|tags| ("web", &tags[..])).collect();
    check_tags(&instances, &config.routing)
}

/// The keys follow `traefik.http.`.
fn traefik(tags: impl IntoIterator<Item = String>) -> Vec<String> {
    let tags = tags.into_iter().map(|tag| format!("traefik.http.{tag}"));
    tags.chain(["traefik.enable=true".into()]).collect()
}

fn router(name: impl std::fmt::Display, rule: &str, middlewares: &str) -> [String; 2] {
    [
        format!("routers.{name}.rule={rule}"),
        format!("routers.{name}.middlewares={middlewares}"),
    ]
}

fn login(name: &str, hash: &str) -> String {
    format!("middlewares.{name}.basicauth.users=ann:{hash}")
}

/// How many routes are served, and how many are shut.
fn counts(checked: &CheckedTags) -> (usize, usize) {
    let routes = &checked.read.routes;
    let shut = routes.iter().filter(|it| it.action == Action::Shut).count();
    (routes.len() - shut, shut)
}

#[track_caller]
fn assert_refused(checked: &CheckedTags, limit: &str) {
    let errors = &checked.errors;
    assert!(errors.iter().any(|it| it.contains(limit)), "{errors:?}");
}

#[test]
fn large_expressions_use_up_the_budget_and_a_guarded_route_stays_shut() {
    let rule = |n| format!("Host(`a.com`) && PathRegexp(`^/{n}/[a-z]{{1000}}.{{500}}`)");
    let open = (0..200).flat_map(|n| router(format!("r{n}"), &rule(n), ""));
    let guarded = router("z", &rule(999), "staff");
    let checked = check(&[traefik(open.chain(guarded).chain([login("staff", SHA)]))]).remove(0);
    assert_refused(&checked, "2 MiB in all once compiled");
    let (served, shut) = counts(&checked);
    assert!((1..=8).contains(&served) && shut == 1, "{served} {shut}");
}

#[test]
fn expressions_that_fail_or_fold_wide_classes_are_charged_too() {
    for pattern in ["(a{1000}){1000}", r"(?i)\p{Greek}"] {
        let rule = |n| format!("PathRegexp(`{n}{pattern}`)");
        let tags = traefik((0..20).flat_map(|n| router(n, &rule(n), "")));
        assert_refused(&check(&[tags])[0], "over its budget");
    }
}

#[test]
fn instances_share_one_budget_and_pay_once_for_what_they_have_in_common() {
    let globs = |version: u32, instance: u32| {
        let routes = (0..200).map(|n| format!("urlprefix-*.a.com/{version}/{n} allow=ip:::1"));
        routes.chain([format!("id-{instance}")]).collect()
    };
    let checked = check(&[
        globs(1, 1),
        globs(1, 2),
        globs(2, 3),
        globs(3, 4),
        globs(1, 5),
    ]);
    let counts: Vec<_> = checked.iter().map(counts).collect();
    assert_eq!(counts, [(200, 0), (200, 0), (200, 0), (112, 88), (200, 0)]);
    assert_refused(&checked[3], "512 regular expressions and globs");
}

#[test]
fn a_guarded_route_past_an_instances_limit_is_shut_in_every_dialect() {
    let native = (0..258).map(|n| format!("tagway.route=/{n}"));
    let fabio = (0..258).map(|n| format!("urlprefix-/{n}"));
    let routers = (0..258).flat_map(|n| router(n, &format!("Path(`/{n}`)"), ""));
    let guarded = router("z", "Path(`/z`)", "staff");
    for tags in [
        native.chain(["tagway.route=/z allow=::1".into()]).collect(),
        fabio.chain(["urlprefix-/z allow=ip:::1".into()]).collect(),
        traefik(routers.chain(guarded).chain([login("staff", SHA)])),
    ] {
        let checked = check(&[tags]).remove(0);
        assert_refused(&checked, "at most 256 route");
        let routes = checked.read.routes.iter();
        let mut shut = routes.filter(|route| route.action == Action::Shut);
        assert!(shut.next().unwrap().matcher.to_string().contains("/z"));
        assert!(checked.read.routes.len() <= 257);
    }
}

#[test]
fn routes_are_counted_over_the_service_and_no_guard_is_lost_past_the_limit() {
    let routes = |instance: u32, options: &str| -> Vec<String> {
        let tag = |n| format!("tagway.route=/{instance}/{n} {options}");
        (0..256).map(tag).collect()
    };
    let mut instances: Vec<_> = (0..9).map(|n| routes(n, "")).collect();
    instances.extend((9..17).map(|n| routes(n, "allow=::1")));
    instances.push(vec![
        "tagway.route=/9/0".into(),
        "tagway.route=/0/0".into(),
        "tagway.route=/0/0/admin allow=::1".into(),
    ]);
    let checked = check(&instances);
    assert_eq!(counts(&checked[7]), (256, 0));
    assert_eq!(counts(&checked[8]), (0, 0));
    assert_refused(&checked[8], "2048 routes");
    assert_eq!(counts(&checked[16]), (0, 256));
    assert_eq!(counts(&checked[17]), (0, 1));
    assert_refused(&checked[17], "all the instance's routes are shut");
}

#[test]
fn a_costly_bcrypt_hash_shuts_its_route() {
    for (cost, expected) in [(14, (1, 0)), (15, (0, 1)), (31, (0, 1))] {
        let staff = login("staff", &format!("$2y${cost}${}", ".".repeat(53)));
        let tags = router("r", "Path(`/`)", "staff").into_iter().chain([staff]);
        let checked = check(&[traefik(tags)]).remove(0);
        assert_eq!(counts(&checked), expected);
        assert_eq!(checked.errors.concat().contains("limit is 14"), cost > 14);
    }
}

#[test]
fn middlewares_rate_limits_and_their_uses_are_bounded() {
    let prefixes = (0..1025).map(|n| format!("middlewares.m{n}.addprefix.prefix=/a"));
    assert_refused(&check(&[traefik(prefixes)])[0], "1024 middlewares");

    let limits = (0..3).map(|n| format!("middlewares.m{n}.ratelimit.average=1"));
    let routers = (0..200).flat_map(|n| router(n, &format!("Path(`/{n}`)"), "m0,m1,m2"));
    let checked = check(&[traefik(limits.chain(routers))]).remove(0);
    assert_refused(&checked, "512 rate limits");
    assert_eq!(counts(&checked), (170, 30));

    let long = "a".repeat(1900);
    let middlewares = [
        format!("middlewares.m.addprefix.prefix=/{long}"),
        format!("middlewares.c.chain.middlewares={}", ["m"; 60].join(",")),
    ];
    let routers = (0..200).flat_map(|n| router(n, &format!("Path(`/{n}`)"), "c"));
    let checked = check(&[traefik(routers.chain(middlewares))]).remove(0);
    assert_refused(&checked, "16 MiB of middlewares");
}

#[test]
fn files_and_their_users_are_bounded() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let users: Vec<_> = (0..1000).map(|n| format!("u{n}:{SHA}")).collect();
    std::fs::write(&file, users.join("\n")).unwrap();
    let path = file.path().display();
    let logins =
        |count| traefik((0..count).map(|n| format!("middlewares.m{n}.basicauth.usersfile={path}")));
    assert_eq!(check(&[logins(50)])[0].errors, [""; 0]);
    assert_refused(&check(&[logins(51)])[0], "50000 users");

    let files = (0..17).map(|n| format!("middlewares.m{n}.basicauth.usersfile={path}.{n}"));
    let checked = check(&[traefik(files)]).remove(0);
    assert_refused(&checked, "16 files");
    assert_eq!(checked.read.files.len(), 16);
}

#[test]
fn route_commands_have_a_budget_for_each_service() {
    let config = Config::parse("", "tags = 'fabio'", &Overrides::default()).unwrap();
    let add = |service: &str, n| {
        format!("route add {service} *.a.com/{n} http://127.0.0.1:1 opts \"allow=ip:::1\"\n")
    };
    let text: String = (0..513).map(|n| add("big", n)).collect();
    let keys = [("config".to_owned(), text + &add("small", 0))].into();
    let commands = crate::FabioCommands::parse(&keys, &config.routing);
    let [problem] = commands.problems() else {
        panic!("{:?}", commands.problems());
    };
    let text = problem.to_string();
    assert!(
        text.contains("line 513") && text.contains("stays shut"),
        "{text}"
    );
}
