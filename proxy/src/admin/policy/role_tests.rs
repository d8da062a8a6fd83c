//! Runs seeded sequences of `colors`, `promote` and `rollback`, and checks the roles after each.

use fastrand::Rng;
use tagway_config::{Colors, Policy, PoolName, Role};
use tagway_discovery::PolicyKeys;

use super::PolicyEdit;

/// The live, last and stage colors.
type Roles = [Option<PoolName>; 3];

fn roles(keys: &PolicyKeys) -> Roles {
    let policy = Policy::read(keys, &Policy::default(), &Colors::default()).0;
    Role::ALL.map(|role| policy.colors.get(&role).cloned())
}

fn apply(edit: &PolicyEdit, keys: &mut PolicyKeys) -> Result<Roles, String> {
    let stored = Policy::read(keys, &Policy::default(), &Colors::default()).0;
    edit.apply(&stored, keys)?;
    Ok(roles(keys))
}

fn palette() -> [PoolName; 3] {
    ["blue", "green", "yellow"].map(|name| Colors::default().base_pool(name).unwrap())
}

#[test]
fn no_command_leaves_the_live_color_in_a_role_that_it_did_not_name() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let palette = &palette()[..rng.usize(2..=3)];
        let mut keys = PolicyKeys::new();
        for _ in 0..40 {
            let mut named = Role::ALL
                .map(|role| (role, rng.choice(palette).unwrap().clone()))
                .to_vec();
            named.retain(|_| rng.bool());
            let edit = match rng.u8(..3) {
                0 => PolicyEdit::Promote,
                1 => PolicyEdit::Rollback,
                _ => PolicyEdit::Colors(named.into_iter().collect()),
            };
            let before = roles(&keys);
            let Ok(after) = apply(&edit, &mut keys) else {
                assert_eq!(roles(&keys), before, "seed {seed}");
                continue;
            };
            let story = format!("seed {seed}: {} took {before:?} to {after:?}", edit.name());
            for (at, role) in [(1, Role::Last), (2, Role::Stage)] {
                let is_excused = matches!(&edit, PolicyEdit::Colors(named)
                    if named.contains_key(&role) || !named.contains_key(&Role::Live));
                assert!(is_excused || after[at] != after[0], "{story}");
            }
            let [live, last, stage] = before;
            let has_three = [&live, &last, &stage].iter().all(|it| it.is_some())
                && live != last
                && last != stage
                && stage != live;
            match edit {
                PolicyEdit::Promote if has_three => {
                    assert_eq!(after, [stage, live, last], "{story}")
                }
                PolicyEdit::Rollback if has_three => {
                    assert_eq!(after, [last, live, stage], "{story}")
                }
                _ => {}
            }
        }
    }
}

#[test]
fn two_colors_alternate_for_ever() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let [mut live, mut idle, _] = palette();
        let mut keys = PolicyKeys::new();
        let first = [(Role::Live, live.clone()), (Role::Stage, idle.clone())];
        apply(&PolicyEdit::Colors(first.into()), &mut keys).unwrap();
        for step in 0..40 {
            if rng.bool() {
                let restage = PolicyEdit::Colors([(Role::Stage, idle.clone())].into());
                apply(&restage, &mut keys).unwrap();
            }
            let switch = match rng.u8(..4) {
                0 if step > 0 => PolicyEdit::Rollback,
                1 if step > 0 => PolicyEdit::Colors([(Role::Live, idle.clone())].into()),
                _ => PolicyEdit::Promote,
            };
            (live, idle) = (idle, live);
            let expected = [&live, &idle, &idle].map(|color| Some(color.clone()));
            assert_eq!(apply(&switch, &mut keys), Ok(expected), "seed {seed}");
        }
    }
}
