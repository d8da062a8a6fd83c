//! Tests that a service in maintenance keeps its routes, however long it has no instance.

use super::*;

fn owner(world: &World, url: &str) -> String {
    world.send(url, 0).unwrap().target.service.to_string()
}

#[test]
fn routes_outlive_their_instances_until_the_maintenance_ends() {
    let mut world = World::new("");
    world.set("blog", &["1 route=/"]);
    world.set("shop", &["2 route=/shop"]);
    world.policy("shop", "maintenance", "on");
    world.remove("shop");
    world.wait(86_400);
    assert_eq!(owner(&world, "/shop"), "shop");
    assert_eq!(world.model.next_deadline(), None);

    world.policy("shop", "maintenance", "off");
    world.wait(60);
    assert_eq!(owner(&world, "/shop"), "blog");
}

#[test]
fn a_route_in_the_key_takes_nothing_from_a_service_with_instances() {
    let mut world = World::new("");
    world.set("blog", &["1 route=/"]);
    world.policy("shop", "maintenance", "on route=/ route=/shop");
    assert_eq!(
        [owner(&world, "/"), owner(&world, "/shop")],
        ["blog", "shop"]
    );

    world.set("shop", &["2 route=/store"]);
    assert_eq!(owner(&world, "/shop"), "blog");
}
