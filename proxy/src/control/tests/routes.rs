//! Tests matching, pools, canaries, guards and clashes for routes from tagway's own tags.

use super::*;

#[test]
fn the_most_specific_route_wins() {
    let mut world = World::new("");
    let routes = [
        "/",
        "/api",
        "*.com",
        "*.a.com",
        "x.a.com/api",
        "x.a.com/api if-method=GET",
        "x.a.com/api/v1",
        "/caf%C3%a9",
    ];
    for (id, route) in routes.iter().enumerate() {
        world.set(&format!("s{id}"), &[format!("{id} route={route}")]);
    }
    for (url, answer) in [
        ("org/apix", "#0"),
        ("org/api/x", "#1"),
        ("a.com/api", "#2"),
        ("x.a.com/", "#3"),
        ("y.x.a.com/api", "#3"),
        ("x.a.com/api/", "#5"),
        ("x.a.com/api/v1/x", "#6"),
        ("org/caf%c3%A9", "#7"),
    ] {
        assert_eq!(world.answers(url), answer, "{url}");
    }
}

#[test]
fn an_empty_route_waits_then_refuses_then_goes() {
    let mut world = World::new("");
    world.set("site", &["1 route=/"]);
    world.set("api", &["2 route=/api"]);
    world.remove("api");
    for (seconds, answer) in [(0, "wait"), (2, "503"), (57, "503"), (1, "#1")] {
        world.wait(seconds);
        assert_eq!(world.answers("/api"), answer);
    }
    assert_eq!(world.model.services.len(), 1);
}

#[test]
fn a_route_that_instances_stop_declaring_goes_at_once() {
    let mut world = World::new("");
    world.set("shop", &["1 route=/;route=/old", "2 route=/"]);
    assert_eq!(world.answers("/old"), "#1");
    world.set("shop", &["2 route=/"]);
    assert_eq!(world.answers("/old"), "#2");
}

#[test]
fn a_canary_gets_only_its_share_even_when_the_others_have_just_left() {
    for canary in ["2 canary;canary=10", "2 canary;canary=10;route=a.com"] {
        let mut world = World::new("");
        world.set("shop", &["1 route=a.com", canary]);
        assert_eq!(world.answers("a.com/"), "#1:90 #2:10");
        world.set("shop", &[canary]);
        assert_eq!(world.answers("a.com/"), "#2:10 wait:90");
        world.wait(60);
        assert_eq!(
            world.answers("a.com/"),
            if canary.contains("route") {
                "#2"
            } else {
                "404"
            }
        );
    }
}

#[test]
fn a_canary_only_route_takes_no_url_that_the_others_serve() {
    let mut world = World::new("");
    let canary = "2 canary;route=new.a.com;route=a.com/v2;route=a.com/mine pool=canary";
    world.set("shop", &["1 route=a.com;route=*.a.com/api", canary]);
    for (url, answer) in [
        ("new.a.com/", "#2"),
        ("new.a.com/api", "#1"),
        ("a.com/v2", "#1"),
        ("a.com/mine", "#2"),
    ] {
        assert_eq!(world.answers(url), answer, "{url}");
    }
}

#[test]
fn a_live_color_with_no_instance_is_listed_if_another_pool_could_serve() {
    let mut world = World::new("");
    world.set("shop", &["1 green;route=/"]);
    world.policy("shop", "color-live-pool", "blue");
    assert_eq!(world.problems(), ["empty-live-pool"]);
    world.set("shop", &["1 green;route=/", "2 blue;route=/;down"]);
    assert!(world.problems().is_empty());
}

#[test]
fn with_no_policy_the_pool_that_serves_keeps_the_traffic() {
    let mut world = World::new("");
    world.set("shop", &["1 green;route=/", "2 blue;route=/"]);
    assert_eq!(
        (world.answers("/").as_str(), world.problems()),
        ("#1", vec!["no-live-color"])
    );
    world.set("shop", &["3 green;route=/", "2 blue;route=/"]);
    assert_eq!(world.answers("/"), "#3");
    world.set("shop", &["3 green;route=/;down", "2 blue;route=/"]);
    assert_eq!(world.answers("/"), "wait");
    world.set("shop", &["2 blue;route=/"]);
    assert_eq!(
        (world.answers("/").as_str(), world.problems()),
        ("#2", vec![])
    );
}

#[test]
fn fail_open_uses_critical_instances_only_when_a_route_has_no_others() {
    let mut world = World::new("upstream.fail_open = true");
    world.policy("shop", "split", "blue=1 green=1");
    world.set("shop", &["1 blue;route=/;down", "2 green;route=/"]);
    assert_eq!(world.answers("/"), "#2");
    world.set(
        "shop",
        &[
            "1 blue;route=/;down",
            "2 yellow;route=/",
            "3 canary;canary=50;down",
        ],
    );
    assert_eq!(world.answers("/"), "#1");
}

#[test]
fn a_guard_of_any_instance_but_a_canary_holds_for_all() {
    let mut world = World::new("");
    world.set(
        "shop",
        &["1 route=/a", "2 canary;canary=50;route=/a alow=x"],
    );
    assert_eq!(world.answers("/a"), "#1");
    world.set(
        "shop",
        &[
            "1 route=/a",
            "2 route=/a alow=x",
            "3 canary;route=/a/b pool=canary",
        ],
    );
    assert_eq!(
        [world.answers("/a"), world.answers("/a/b")],
        ["shut", "shut"]
    );
}

#[test]
fn the_first_registered_wins_a_clash_unless_the_config_says_otherwise() {
    for (config, answer, listed) in [
        ("", "#1", 1),
        ("[[clash]]\nmatch = '/'\nowner = 'a'", "#2", 0),
        ("[[clash]]\nmatch = '/'\nshare = true", "#1:50 #2:50", 0),
        (
            "[[route]]\nmatch = '/'\nservices = { a = 9, b = 1 }",
            "#1:10 #2:90",
            0,
        ),
    ] {
        let mut world = World::new(config);
        world.set("a", &["2 route=/"]);
        world.set("b", &["1 route=/"]);
        assert_eq!(
            (world.answers("/").as_str(), world.problems().len()),
            (answer, listed)
        );
        world.remove("b");
        assert_eq!(
            (world.answers("/").as_str(), world.problems().len()),
            ("#2", 0)
        );
    }
}

#[test]
fn a_change_leaves_other_services_and_live_state_alone() {
    let mut world = World::new("");
    world.set("a", &["1 route=/a"]);
    world.set("b", &["2 route=/b"]);
    let (a, b) = (world.send("/a", 0).unwrap(), world.send("/b", 0).unwrap());
    let lease = b.instance.unwrap().endpoint.lease_without_ejection();
    world.set("b", &["2 route=/b;weight=5"]);
    assert!(Arc::ptr_eq(&a.target, &world.send("/a", 0).unwrap().target));
    let again = world.send("/b", 0).unwrap().instance.unwrap();
    assert_eq!(again.endpoint.in_flight(), 1);
    drop(lease);
    assert_eq!(again.endpoint.in_flight(), 0);
}

#[test]
fn a_guard_that_covers_a_canarys_route_binds_those_who_share_it() {
    let mut world = World::new("[[clash]]\nmatch = '/a'\nshare = true");
    world.set("a", &["1 route=/ allow=::1", "2 canary;route=/a"]);
    world.set("b", &["3 route=/a"]);
    for hash_key in 0..20 {
        assert_ne!(world.send("/a", hash_key).unwrap().filters().count(), 0);
    }
}
