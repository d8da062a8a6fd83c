//! Tests routes from Fabio's and Traefik's tags, beside each other and beside tagway's own.

use super::*;

const BOTH: &str = "tags = 'fabio,traefik'";

fn traefik(rule: &str) -> String {
    format!("traefik.enable=true;traefik.http.routers.r.rule={rule}")
}

#[test]
fn between_dialects_the_closest_route_wins_and_then_tagways_own() {
    let mut world = World::new(BOTH);
    world.set("own", &["1 route=/;route=a.com/own;route=a.com/tie"]);
    world.set("fabio", &["2 urlprefix-a.com/;urlprefix-a.com/tie"]);
    let rule = traefik("Host(`b.com`) || (Host(`a.com`) && PathPrefix(`/t`))");
    world.set("traefik", &[format!("3 {rule}")]);
    let rule = traefik("Host(`a.com`) && PathPrefix(`/own/deeper`)");
    world.set("deeper", &[format!("4 {rule}")]);
    let urls = [
        "c.com/",
        "a.com/",
        "b.com/",
        "a.com/tie",
        "a.com/own/deeper",
    ];
    assert_eq!(
        urls.map(|url| world.answers(url)),
        ["#1", "#2", "#3", "#1", "#4"]
    );
}

#[test]
fn an_open_twin_in_another_dialect_does_not_get_round_a_guard() {
    let mut world = World::new(BOTH);
    world.set("a", &["1 route=a.com;urlprefix-a.com/ allow=ip:::1"]);
    assert_ne!(world.send("a.com/", 0).unwrap().filters().count(), 0);
}

#[test]
fn pools_apply_only_once_the_service_has_a_policy() {
    let mut world = World::new(BOTH);
    let route = traefik("Host(`a.com`)");
    let all = [
        ("1", "blue"),
        ("2", "blue"),
        ("3", "green"),
        ("4", "canary"),
        ("5", "marked"),
    ];
    world.set("a", &all.map(|(id, tag)| format!("{id} {tag};{route}")));
    assert_eq!(world.answers("a.com/"), "#1:20 #2:20 #3:20 #4:20 #5:20");
    assert_eq!(world.problems(), [""; 0]);
    world.policy("a", "color-live-pool", "green");
    assert_eq!(world.answers("a.com/"), "#3");
}

#[test]
fn fractions_are_served_first_over_all_the_services_of_a_route() {
    let mut world = World::new(BOTH);
    world.set("a", &["1 urlprefix-/ weight=0.2"]);
    world.set("b", &["2 blue;urlprefix-/", "3 green;urlprefix-/"]);
    assert_eq!(world.answers("/"), "#1:20 #2:40 #3:40");
    world.policy("b", "color-live-pool", "blue");
    assert_eq!(world.answers("/"), "#1:20 #2:80");
    world.set("a", &["1 urlprefix-/ weight=5"]);
    assert_eq!(world.answers("/"), "#1");
    world.remove("a");
    assert_eq!(world.answers("/"), "#2");
}

#[test]
fn a_route_follows_the_middleware_that_another_service_defines() {
    let mut world = World::new(BOTH);
    let route = traefik("Host(`a.com`)");
    world.set(
        "a",
        &[format!(
            "1 {route};traefik.http.routers.r.middlewares=office"
        )],
    );
    assert_eq!(world.answers("a.com/"), "shut");
    let office = "traefik.http.middlewares.office.ipallowlist.sourcerange=::1";
    world.set("b", &[format!("2 traefik.enable=true;{office}")]);
    assert_eq!(world.answers("a.com/"), "#1");
    assert!(
        world
            .send("a.com/", 0)
            .unwrap()
            .filters()
            .all(|f| f.is_guard())
    );
    world.remove("b");
    assert_eq!(world.answers("a.com/"), "shut");
}

#[test]
fn each_port_of_an_instance_has_its_own_routes() {
    let mut world = World::new(BOTH);
    let router = |name: &str, port: u16| {
        let (router, service) = (
            format!("traefik.http.routers.{name}"),
            format!("traefik.http.services.{name}"),
        );
        format!(
            "{router}.rule=Host(`{name}`);{router}.service={name};{service}.loadbalancer.server.port={port}"
        )
    };
    let (ui, api) = (router("ui", 81), router("api", 82));
    world.set(
        "a",
        &[format!("1 route=own;traefik.enable=true;{ui};{api}")],
    );
    let port = |url| {
        let picked = world.send(url, 0).unwrap().instance.unwrap();
        picked.endpoint.key.address.port()
    };
    assert_eq!(["own/", "ui/", "api/"].map(port), [1, 81, 82]);
}
