use super::*;
use crate::Health;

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

/// The ids that get traffic from `shop`, with a star on those that are held.
fn serving(holds: &Holds) -> Vec<String> {
    (holds.served(&key("shop")).iter())
        .filter(|instance| instance.health.serves())
        .map(|instance| format!("{}{}", instance.id, if instance.held { "*" } else { "" }))
        .collect()
}

fn shop_with(list: Vec<Instance>) -> (Holds, Instant) {
    let (mut holds, now) = (Holds::default(), Instant::now());
    holds.update(key("shop"), list, now);
    (holds, now)
}

#[test]
fn a_doubt_covers_only_the_next_list() {
    let (mut holds, now) = shop_with(vec![at("a", 1), at("b", 2)]);
    holds.doubt(key("shop"));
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
    holds.doubt(key("shop"));
    assert_eq!(holds.update(key("shop"), vec![at("a", 1)], now), []);
    holds.update(key("shop"), vec![], now);
    assert!(serving(&holds).is_empty());
}

#[test]
fn a_new_instance_takes_the_address_whichever_list_comes_first() {
    for order in [["shop", "other"], ["other", "shop"]] {
        let (mut holds, now) = shop_with(vec![at("a", 1), at("b", 2)]);
        holds.doubt(key("shop"));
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
        holds.doubt(key(service));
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
    holds.doubt(key("shop"));
    holds.update(key("shop"), vec![], now);
    holds.update(key("shop"), vec![unchecked("a", 1)], now);
    assert_eq!(serving(&holds), ["a*"]);
    assert_eq!(holds.next_expiry(), Some(now + DEFAULT_GRACE));
}
