//! Tests of which instances are held, and for how long. Each test passes the time in, so none
//! sleeps.

use super::evidence::ESTABLISHED_AFTER;
use super::*;
use crate::model::{Health, OwnChecks};

fn key(service: &str) -> ServiceKey {
    (service.to_owned(), Source::Consul)
}

fn at(id: &str, port: u16) -> Instance {
    Instance::new(Source::Consul, "", id, Address::new("10.0.0.1", port))
}

fn unchecked(id: &str, port: u16) -> Instance {
    Instance {
        health: Health::Critical,
        unchecked: true,
        ..at(id, port)
    }
}

/// Passing, since it has only its node's checks.
fn checkless(id: &str, port: u16) -> Instance {
    Instance {
        own_checks: Some(OwnChecks::Absent),
        ..at(id, port)
    }
}

fn registered_again(instance: Instance) -> Instance {
    Instance {
        registered: instance.registered + 1,
        ..instance
    }
}

/// As a restart of tagway would leave them, with a saved catalog of this age.
fn restored(holds: &Holds, age: Duration, now: Instant) -> Holds {
    let saved = serde_json::to_string(&holds.served(&key("shop"))).unwrap();
    let mut list: Vec<Instance> = serde_json::from_str(&saved).unwrap();
    list.iter_mut().for_each(|instance| instance.held = false);
    let mut restored = Holds::default();
    restored.update(key("shop"), list, now);
    restored.discard_old_evidence(Source::Consul, Some(age), now);
    restored
}

/// The ids that get traffic from `shop`, with a star on those that are held.
fn serving(holds: &Holds) -> Vec<String> {
    holds
        .served(&key("shop"))
        .iter()
        .filter(|instance| instance.health.serves())
        .map(|instance| format!("{}{}", instance.id, if instance.held { "*" } else { "" }))
        .collect()
}

fn shop_with(list: Vec<Instance>) -> (Holds, Instant) {
    let (mut holds, now) = (Holds::default(), Instant::now());
    holds.set_loaded(Source::Consul);
    holds.update(key("shop"), list, now);
    (holds, now)
}

#[test]
fn a_doubt_covers_only_the_next_list() {
    let (mut holds, now) = shop_with(vec![at("a", 1), at("b", 2)]);
    holds.mark_suspect(key("shop"));
    holds.update(key("shop"), vec![at("a", 1)], now);
    assert_eq!(serving(&holds), ["a", "b*"]);
    holds.update(key("shop"), vec![], now + DEFAULT_GRACE / 2);
    assert_eq!(serving(&holds), ["b*"]);
    assert_eq!(holds.expire(now + DEFAULT_GRACE), [key("shop")]);
    assert!(holds.services_of(Source::Consul).is_empty());
}

#[test]
fn an_unchanged_list_settles_a_doubt() {
    let (mut holds, now) = shop_with(vec![at("a", 1)]);
    holds.mark_suspect(key("shop"));
    assert_eq!(holds.update(key("shop"), vec![at("a", 1)], now), []);
    holds.update(key("shop"), vec![], now);
    assert!(serving(&holds).is_empty());
}

#[test]
fn a_new_instance_takes_the_address_whichever_list_comes_first() {
    for order in [["shop", "other"], ["other", "shop"]] {
        let (mut holds, now) = shop_with(vec![at("a", 1), at("b", 2)]);
        holds.mark_suspect(key("shop"));
        for service in order {
            let list = Vec::from_iter((service == "other").then(|| at("new", 1)));
            holds.update(key(service), list, now);
        }
        assert_eq!(serving(&holds), ["b*"]);
    }
}

#[test]
fn a_returning_instance_leaves_its_other_name_held() {
    let (mut holds, now) = shop_with(vec![at("a", 1)]);
    holds.update(key("alias"), vec![at("twin", 1)], now);
    for service in ["shop", "alias"] {
        holds.mark_suspect(key(service));
        holds.update(key(service), vec![], now);
    }
    holds.update(key("alias"), vec![at("twin", 1)], now);
    assert_eq!(serving(&holds), ["a*"]);
}

#[test]
fn a_new_check_gets_one_grace_and_only_on_a_serving_instance() {
    let (mut holds, now) = shop_with(vec![at("a", 1), at("moved", 2)]);
    let mut list = vec![unchecked("a", 1), unchecked("moved", 3)];
    holds.update(key("shop"), list.clone(), now);
    list.push(unchecked("new", 4));
    holds.update(key("shop"), list.clone(), now + CHECK_GRACE / 2);
    assert_eq!(serving(&holds), ["a*"]);

    holds.expire(now + CHECK_GRACE);
    list.pop();
    holds.update(key("shop"), list, now + CHECK_GRACE);
    assert!(serving(&holds).is_empty());
}

#[test]
fn a_held_instance_that_returns_unchecked_keeps_its_grace() {
    let (mut holds, now) = shop_with(vec![at("a", 1)]);
    holds.mark_suspect(key("shop"));
    holds.update(key("shop"), vec![], now);
    holds.update(key("shop"), vec![unchecked("a", 1)], now);
    assert_eq!(serving(&holds), ["a*"]);
    assert_eq!(holds.next_expiry(), Some(now + DEFAULT_GRACE));
}

#[test]
fn a_first_check_gets_grace_only_on_an_established_instance() {
    for (age, expected) in [
        (ESTABLISHED_AFTER / 2, vec![]),
        (ESTABLISHED_AFTER, vec!["a*"]),
    ] {
        let (mut holds, now) = shop_with(vec![checkless("a", 1)]);
        holds.update(key("shop"), vec![unchecked("a", 1)], now + age);
        assert_eq!(serving(&holds), expected);
    }
}

#[test]
fn an_instance_of_unknown_age_gets_grace_only_while_nothing_else_serves() {
    let (mut holds, now) = (Holds::default(), Instant::now());
    holds.update(key("shop"), vec![checkless("a", 1)], now);
    holds.set_loaded(Source::Consul);
    holds.update(key("shop"), vec![unchecked("a", 1)], now);
    assert_eq!(serving(&holds), ["a*"]);
    holds.update(key("shop"), vec![unchecked("a", 1), at("b", 2)], now);
    assert_eq!(serving(&holds), ["b"]);
}

#[test]
fn a_check_that_is_replaced_in_two_steps_gets_grace_once() {
    let (mut holds, start) = shop_with(vec![at("a", 1)]);
    for second in 0..60 {
        let now = start + Duration::from_secs(second);
        holds.update(key("shop"), vec![checkless("a", 1)], now);
        holds.update(key("shop"), vec![unchecked("a", 1)], now);
        assert_eq!(serving(&holds) == ["a*"], now < start + CHECK_GRACE);
    }
    let now = start + 2 * CHECK_GRACE;
    holds.update(key("shop"), vec![at("a", 1)], now);
    holds.update(key("shop"), vec![unchecked("a", 1)], now);
    assert_eq!(serving(&holds), ["a*"]);
}

#[test]
fn a_new_registration_inherits_no_evidence() {
    for steps in [
        vec![unchecked("a", 1)],
        vec![checkless("a", 1), unchecked("a", 1)],
    ] {
        let (mut holds, now) = shop_with(vec![at("a", 1)]);
        for step in steps {
            holds.update(
                key("shop"),
                vec![registered_again(step)],
                now + ESTABLISHED_AFTER,
            );
        }
        assert!(serving(&holds).is_empty());
    }
}

#[test]
fn evidence_survives_an_emptied_source_but_is_not_made_by_it() {
    for (first, expected) in [(at("a", 1), vec!["a*"]), (checkless("a", 1), vec![])] {
        let (mut holds, now) = shop_with(vec![first]);
        holds.mark_suspect(key("shop"));
        holds.update(key("shop"), vec![], now);
        for step in [checkless("a", 1), unchecked("a", 1)] {
            holds.update(key("shop"), vec![registered_again(step)], now);
        }
        assert_eq!(serving(&holds), expected);
    }
}

#[test]
fn a_failed_check_ends_the_evidence() {
    let (mut holds, now) = shop_with(vec![at("a", 1)]);
    let failed = Instance {
        health: Health::Critical,
        ..at("a", 1)
    };
    for step in [failed, checkless("a", 1), unchecked("a", 1)] {
        holds.update(key("shop"), vec![step], now);
    }
    assert!(serving(&holds).is_empty());
}

#[test]
fn a_refused_connection_ends_the_evidence_until_the_instance_has_served_again() {
    for (wait, expected) in [(Duration::ZERO, vec![]), (ESTABLISHED_AFTER, vec!["a*"])] {
        let (mut holds, now) = shop_with(vec![at("a", 1)]);
        holds.refused("shop", |_| true, now);
        holds.update(key("shop"), vec![at("a", 1), at("b", 2)], now);
        holds.update(key("shop"), vec![unchecked("a", 1)], now + wait);
        assert_eq!(serving(&holds), expected);
    }
}

#[test]
fn a_recent_saved_catalog_is_evidence_for_a_check_that_is_new() {
    let with_checks = |check_ids, instance| Instance {
        check_ids,
        ..instance
    };
    let (before, now) = shop_with(vec![with_checks(1, at("a", 1))]);
    for (age, check_ids, expected) in [
        (Duration::ZERO, 2, vec!["a*"]),
        (Duration::ZERO, 1, vec![]),
        (2 * MAX_EVIDENCE_AGE, 2, vec![]),
    ] {
        let mut holds = restored(&before, age, now);
        let list = vec![with_checks(check_ids, unchecked("a", 1))];
        holds.update(key("shop"), list, now);
        assert_eq!(serving(&holds), expected);
    }
}

#[test]
fn a_restart_neither_ends_nor_renews_a_grace() {
    let (mut before, start) = shop_with(vec![at("a", 1)]);
    before.update(key("shop"), vec![unchecked("a", 1)], start);
    let mut holds = restored(&before, Duration::ZERO, start);
    let list = vec![unchecked("a", 1)];
    holds.update(key("shop"), list, start + CHECK_GRACE / 2);
    assert_eq!(serving(&holds), ["a*"]);
    assert!(holds.next_expiry().unwrap() <= start + CHECK_GRACE);
}
