//! Tests how routing follows what Nomad says of allocations, and the failover between datacenters.

use super::*;

#[test]
fn an_unclassified_instance_serves_only_alone_and_is_listed_if_that_lasts() {
    let mut world = World::new("");
    world.set("shop", &["1 route=/", "2 route=/;route=/new;unknown"]);
    assert_eq!([world.answers("/"), world.answers("/new")], ["#1", "#1"]);
    assert!(world.problems().is_empty());
    world.wait(10);
    assert_eq!(world.problems(), ["unclassified"]);
    world.set("shop", &["1 route=/;down", "2 route=/;unknown"]);
    assert_eq!(world.answers("/"), "#2");
}

#[test]
fn a_canary_that_was_unclassified_at_first_gets_its_own_host_at_once() {
    let mut world = World::new("");
    world.set(
        "shop",
        &["1 route=a.com;unknown", "2 route=new.a.com;unknown"],
    );
    world.set("shop", &["1 route=a.com", "2 route=new.a.com;marked"]);
    assert_eq!(
        [world.answers("a.com/"), world.answers("new.a.com/")],
        ["#1", "#2"]
    );
}

#[test]
fn a_route_waits_briefly_for_the_tags_of_a_promoted_canary() {
    for retagged in [true, false] {
        let mut world = World::new("");
        let mut set = |others: &[&str], placement| {
            let mut canary = instance("shop", "2 route=new.a.com");
            canary.placement = placement;
            let others = others.iter().map(|text| instance("shop", text));
            let (key, mut changes) = (("shop".into(), Source::Consul), Changes::default());
            changes
                .instances
                .insert(key, others.chain([canary]).collect());
            world.model.apply(changes);
            world.wait(0);
            world.answers("a.com/")
        };
        assert_eq!(set(&["1 route=a.com"], Placement::Canary), "#1");
        assert_eq!(set(&["1 route=a.com;stopping"], Placement::Regular), "#1");
        assert_eq!(set(&[], Placement::Regular), "wait");
        if retagged {
            world.set("shop", &["2 route=a.com"]);
            assert_eq!(world.answers("a.com/"), "#2");
        } else {
            world.wait(2);
            assert_eq!(world.answers("a.com/"), "404");
        }
    }
}

#[test]
fn a_stopping_instance_serves_only_until_a_replacement_is_ready() {
    let mut world = World::new("");
    for (next, answer) in [
        ("down", "#1"),
        ("marked", "#1"),
        ("unknown", "#1"),
        ("green;down", "#1"),
        ("z", "#2"),
        ("green", "#2"),
    ] {
        world.remove("shop");
        world.set(
            "shop",
            &["1 route=/;stopping".to_owned(), format!("2 route=/;{next}")],
        );
        assert_eq!(world.answers("/"), answer, "{next}");
    }
}

#[test]
fn the_pool_is_chosen_first_and_then_the_nearest_datacenter() {
    let mut world = World::new("datacenter = 'home'\nfailover = 'west, east'");
    let others = [
        "2 route=/;east",
        "3 route=/;route=/pinned dc=West;west",
        "4 marked;canary=10;east",
    ];
    for (local, answer) in [
        ("1 route=/", "#1:90 #4:10"),
        ("1 route=/;down", "#3:90 #4:10"),
    ] {
        world.set("shop", &[&[local], &others[..]].concat());
        assert_eq!(
            [world.answers("/"), world.answers("/pinned")],
            [answer, "#3"]
        );
    }
}
