//! A service's budget as its instances come and go, and the files that its tags name.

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
