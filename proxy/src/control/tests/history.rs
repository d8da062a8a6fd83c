//! Tests that the route table depends on the catalog's state, and not on the order of the changes
//! that led to it.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::admin::views::RouteView;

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
            .flat_map(|share| share.pool.endpoints())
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
