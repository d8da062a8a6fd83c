//! Tests a service's tag budget as its instances come and go, and the files that its tags name.

use super::*;

const BOTH: &str = "tags = 'fabio,traefik'";

/// An instance whose globs take two fifths of the budget.
fn globs(id: u32) -> String {
    let routes = (0..200).map(|n| format!("urlprefix-*.a.com/{id}/{n}/"));
    format!("{id} {}", routes.collect::<Vec<_>>().join(";"))
}

#[test]
fn the_newest_instance_is_refused_whatever_the_order_of_events() {
    let last_routes =
        |world: &World| [1, 2, 3].map(|id| world.send(&format!("x.a.com/{id}/199/"), 0).is_some());
    let mut world = World::new(BOTH);
    world.set("big", &[globs(3), globs(2)]);
    assert_eq!(last_routes(&world), [false, true, true]);
    world.set("big", &[globs(3), globs(2), globs(1)]);
    assert_eq!(last_routes(&world), [true, true, false]);

    world.set("other", &[globs(4)]);
    assert_eq!(world.answers("x.a.com/4/199/"), "#4");
    assert_eq!(world.service("other").problems, []);

    world.set("big", &[globs(3), globs(2)]);
    assert_eq!(last_routes(&world), [false, true, true]);
    assert_eq!(world.problems(), [""; 0]);
}

#[test]
fn canaries_routes_cannot_multiply_with_the_others_without_bound() {
    let routes = |option: &str| {
        let routes = (0..70).map(|n| format!("route=a.com {option}=x{n}"));
        routes.collect::<Vec<_>>().join(";")
    };
    let mut world = World::new("");
    let (stable, canary) = (routes("if-header"), routes("if-cookie"));
    world.set("a", &[format!("1 {stable}"), format!("2 canary;{canary}")]);
    assert_eq!(world.problems(), ["bad-tag"]);
    let targets = world.snapshot.table.routes().flat_map(|it| &it.targets);
    assert_eq!(targets.map(|it| it.overlaps.len()).sum::<usize>(), 4096);
}

#[test]
fn a_file_that_is_never_read_shuts_its_route_and_delays_a_start_only_briefly() {
    let mut world = World::new(BOTH);
    let tags = [
        "1 traefik.enable=true",
        "traefik.http.routers.r.rule=Host(`a.com`)",
        "traefik.http.routers.r.middlewares=m",
        "traefik.http.middlewares.m.basicauth.usersfile=/hung/users",
    ];
    let mut changes = Changes::default();
    changes.loaded = true;
    world.model.apply(changes);
    world.set("a", &[tags.join(";")]);
    assert_eq!(world.answers("a.com/"), "shut");
    assert_eq!(world.model.files(), ["/hung/users"]);
    assert!(!world.snapshot.loaded);
    world.wait(2);
    assert!(world.snapshot.loaded);
    world.remove("a");
    assert_eq!(world.model.files(), [""; 0]);
}

/// An instance with a guarded router for each of `rules`.
fn guarded_routers(id: u32, rules: &[String], guard: &str) -> String {
    let mut tags = vec![format!("{id} traefik.enable=true")];
    tags.push(format!("traefik.http.middlewares.m.{guard}"));
    for (number, rule) in rules.iter().enumerate() {
        tags.push(format!("traefik.http.routers.r{number}.rule={rule}"));
        tags.push(format!("traefik.http.routers.r{number}.middlewares=m"));
    }
    tags.join(";")
}

#[test]
fn a_new_version_that_waits_for_its_file_shuts_nothing_of_the_old() {
    let rules = ["Host(`a.com`)".to_owned()];
    let old = guarded_routers(1, &rules, "ipallowlist.sourcerange=::1");
    let new = guarded_routers(2, &rules, "basicauth.usersfile=/slow/users");
    let mut world = World::new(BOTH);
    world.set("a", &[old, new]);
    assert_eq!(world.answers("a.com/"), "#1");
}

#[test]
fn a_new_version_that_overflows_the_budget_waits_for_the_old_to_leave() {
    let version = |id, length| {
        let rule = |n| format!("Host(`a.com`) && PathRegexp(`^/r{n}/[^/]{{1,{length}}}$`)");
        let rules = Vec::from_iter((0..20).map(rule));
        guarded_routers(id, &rules, "ipallowlist.sourcerange=::1")
    };
    let mut world = World::new(BOTH);
    world.set("a", &[version(1, 32), version(2, 40)]);
    assert!(world.problems().contains(&"bad-tag"));
    for n in 0..20 {
        assert_eq!(world.answers(&format!("a.com/r{n}/x")), "#1");
    }
    world.set("a", &[version(2, 40)]);
    assert_eq!(world.answers("a.com/r19/x"), "#2");
}
