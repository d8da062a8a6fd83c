//! The control plane from changes to routing decisions, with no network and a clock of our own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tagway_config::{Action, Config, Overrides};
use tagway_discovery::{Changes, Health, Instance, Placement, Source, Usage};

use super::Snapshot;
use super::model::Model;
use crate::admin::views::RouteView;
use crate::routing::{Dispatch, Request, Ticket, dispatch};
use crate::upstream::{Attempts, Picker};

struct World {
    model: Model,
    snapshot: Snapshot,
    now: Instant,
}

/// `"7 blue;route=a.com"` is the instance registered seventh; a tag `down` makes it critical.
/// Other tags stand for what Nomad says (`marked`, `unknown`, `stopping`) and for datacenters.
fn instance(service: &str, text: &str) -> Instance {
    let (id, tags) = text.split_once(' ').unwrap();
    let mut instance = Instance::new(Source::Consul, service, id, "127.0.0.1:1".parse().unwrap());
    let tag = |tag: &str| {
        if tag.contains('=') {
            format!("tagway.{tag}")
        } else {
            tag.into()
        }
    };
    instance.tags = tags.split(';').map(tag).collect();
    instance.registered = id.parse().unwrap();
    if tags.contains("down") {
        instance.health = Health::Critical;
    }
    instance.stopping = tags.contains("stopping");
    instance.datacenter = ["east", "west"]
        .into_iter()
        .find(|dc| tags.ends_with(dc))
        .unwrap_or("home")
        .into();
    instance.placement = match tags {
        _ if tags.contains("marked") => Placement::Canary,
        _ if tags.contains("unknown") => Placement::Unclassified,
        _ => Placement::Regular,
    };
    instance
}

impl World {
    fn new(config: &str) -> Self {
        let config = Config::parse("", config, &Overrides::default()).unwrap();
        let mut model = Model::new(Arc::new(config), Usage::default());
        let now = Instant::now();
        let snapshot = model.rebuild(now).snapshot;
        Self {
            model,
            snapshot,
            now,
        }
    }

    fn set(&mut self, service: &str, instances: &[impl AsRef<str>]) {
        let mut changes = Changes::default();
        let instances = instances
            .iter()
            .map(|text| instance(service, text.as_ref()));
        changes
            .instances
            .insert((service.into(), Source::Consul), instances.collect());
        self.model.apply(changes);
        self.wait(0);
    }

    fn remove(&mut self, service: &str) {
        self.set(service, &[""; 0]);
    }

    fn policy(&mut self, service: &str, key: &str, value: &str) {
        let mut changes = Changes::default();
        changes
            .policies
            .insert(service.into(), [(key.into(), value.into())].into());
        self.model.apply(changes);
        self.wait(0);
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.snapshot = self.model.rebuild(self.now).snapshot;
    }

    fn send(&self, url: &str, ticket: u64) -> Option<Dispatch> {
        let (host, path) = url.split_at(url.find('/').unwrap());
        let request = Request {
            listener: "web",
            host,
            path,
            method: &http::Method::GET,
            headers: &http::HeaderMap::new(),
            client: [127, 0, 0, 1].into(),
        };
        let picker = &mut Picker {
            attempts: &Attempts::default(),
            settings: &self.snapshot.config.upstream,
            now: self.now,
            rng: fastrand::Rng::with_seed(ticket),
        };
        dispatch(&self.snapshot.table, &request, None, Ticket(ticket), picker)
    }

    /// Who answers, each with a percentage to the nearest ten unless it is everything.
    fn answers(&self, url: &str) -> String {
        let mut counts = BTreeMap::<String, u32>::new();
        for ticket in 0..1000 {
            let answer = match self.send(url, ticket) {
                None => "404".into(),
                Some(Dispatch {
                    instance: Ok(picked),
                    ..
                }) => format!("#{}", picked.lease.endpoint().key.id),
                Some(sent) if sent.target.spec.action == Action::Shut => "shut".into(),
                Some(sent) if sent.target.wait_until > Some(self.now) => "wait".into(),
                Some(_) => "503".into(),
            };
            *counts.entry(answer).or_default() += 1;
        }
        let show = |(answer, count): (String, u32)| match count {
            1000 => answer,
            _ => format!("{answer}:{}", (count + 50) / 100 * 10),
        };
        counts.into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    fn problems(&self) -> Vec<&str> {
        self.snapshot
            .problems()
            .map(|problem| problem.kind.as_str())
            .collect()
    }
}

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
            (changes.instances).insert(key, others.chain([canary]).collect());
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
    world.set("b", &["2 route=/b;weight=5"]);
    assert!(Arc::ptr_eq(&a.target, &world.send("/a", 0).unwrap().target));
    let again = world.send("/b", 0).unwrap().instance.unwrap();
    assert_eq!(again.lease.endpoint().in_flight(), 2);
    drop(b);
    assert_eq!(again.lease.endpoint().in_flight(), 1);
}

#[derive(Debug, Clone)]
enum Step {
    Instances(&'static str, Vec<String>),
    Split(&'static str, &'static str),
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let service = || prop::sample::select(&["a", "b", "c"][..]);
    let tags = "(blue;|green;)?(canary;)?(down;)?(canary=[12]0;)?(route=(\\*\\.x|y\\.x)?/(p|p/q)?( pool=live| alow=1)?;){0,2}z";
    let instances = prop::collection::btree_map(0..9, tags, 0..4).prop_map(|all| {
        all.iter()
            .map(|(id, tags)| format!("{id} {tags}"))
            .collect()
    });
    let split = prop::sample::select(&["", "blue=1 green=3", "stable=9 canary=1"][..]);
    prop_oneof![
        4 => (service(), instances).prop_map(|(service, list)| Step::Instances(service, list)),
        1 => (service(), split).prop_map(|(service, split)| Step::Split(service, split)),
        1 => (0..70u64).prop_map(Step::Wait),
    ]
}

fn describe(snapshot: &Snapshot) -> Vec<String> {
    let routes = snapshot.table.routes().map(|route| {
        let pools = route.targets.iter().flat_map(|target| &target.shares);
        let ids = pools
            .flat_map(|share| share.pool.backends())
            .map(|b| &b.endpoint.key.id);
        let view = serde_json::to_string(&RouteView::from(&**route)).unwrap();
        format!("{view} {:?}", ids.collect::<Vec<_>>())
    });
    let services = snapshot.services.keys().map(ToString::to_string);
    let mut lines: Vec<_> = routes
        .chain(services)
        .chain(snapshot.problems().map(ToString::to_string))
        .collect();
    lines.sort();
    lines
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Two things depend on history by design: lingering routes, and which pool already serves.
    #[test]
    fn any_sequence_of_updates_equals_a_build_from_scratch(steps in prop::collection::vec(step(), 1..20)) {
        let config = "[[route]]\nmatch = 'y.x/p'\nservices = { a = 1, b = 2 }";
        let mut world = World::new(config);
        let (mut instances, mut splits) = (BTreeMap::new(), BTreeMap::new());
        for step in steps {
            match step {
                Step::Instances(service, list) => {
                    world.set(service, &list);
                    instances.insert(service, list);
                }
                Step::Split(service, split) => {
                    world.policy(service, "split", split);
                    splits.insert(service, split);
                }
                Step::Wait(seconds) => world.wait(seconds),
            }
        }
        world.wait(60);

        let mut scratch = World::new(config);
        splits.iter().for_each(|(service, split)| scratch.policy(service, "split", split));
        instances.iter().rev().for_each(|(service, list)| scratch.set(service, list));
        for (name, state) in &mut scratch.model.services {
            state.incumbent = world.model.services.get(name).and_then(|s| s.incumbent.clone());
        }
        scratch.model.configure(scratch.snapshot.config.clone());
        scratch.wait(0);
        prop_assert_eq!(describe(&world.snapshot), describe(&scratch.snapshot));
    }
}
