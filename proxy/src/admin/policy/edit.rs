//! The edits that the admin API can make to a service's policy keys.
//!
//! An edit only changes a map of keys. The policy store runs it inside a check-and-set, perhaps
//! more than once.

use std::collections::BTreeMap;

use tagway_config::{Policy, PoolName, Role, Split};
use tagway_discovery::PolicyKeys;

/// A write to a policy. `Split(None)` removes the split.
pub enum PolicyEdit {
    Split(Option<Split>),
    Colors(BTreeMap<Role, PoolName>),
    Promote,
    Rollback,
}

impl PolicyEdit {
    /// The action's name in the log and in `write` events.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Split(Some(_)) => "split",
            Self::Split(None) => "clear-split",
            Self::Colors(_) => "colors",
            Self::Promote => "promote",
            Self::Rollback => "rollback",
        }
    }

    /// Applies the edit to `keys`, whose parsed form is `stored`. Returns the pools that are to get
    /// traffic.
    pub fn apply(&self, stored: &Policy, keys: &mut PolicyKeys) -> Result<Vec<PoolName>, String> {
        let [live, last] = [Role::Live, Role::Last].map(|role| stored.colors.get(&role));
        Ok(match self {
            Self::Split(Some(split)) => {
                keys.insert(Split::KEY.into(), split.to_string());
                let weighted = split.weights().iter().filter(|(_, weight)| **weight > 0.0);
                weighted.map(|(pool, _)| pool.clone()).collect()
            }
            Self::Split(None) => {
                keys.remove(Split::KEY);
                Vec::from_iter(stored.split.as_ref().and(live).cloned())
            }
            Self::Colors(colors) => {
                for (role, pool) in colors {
                    set_color(keys, *role, Some(pool));
                }
                Vec::from_iter(colors.get(&Role::Live).cloned())
            }
            Self::Promote => vec![stored.promote(keys)?],
            Self::Rollback => {
                let last = last.ok_or("no last color is set, so there is nothing to go back to")?;
                set_color(keys, Role::Live, Some(last));
                set_color(keys, Role::Last, live);
                keys.remove(Split::KEY);
                vec![last.clone()]
            }
        })
    }
}

fn set_color(keys: &mut PolicyKeys, role: Role, pool: Option<&PoolName>) {
    match pool {
        Some(pool) => keys.insert(role.key().into(), pool.to_string()),
        None => keys.remove(role.key()),
    };
}

#[cfg(test)]
mod tests {
    use tagway_config::Colors;

    use super::*;

    #[test]
    fn clearing_a_split_sends_the_traffic_to_the_live_color() {
        let mut keys = PolicyKeys::from([
            (Role::Live.key().into(), "blue".into()),
            (Split::KEY.into(), "green=1".into()),
        ]);
        let stored = Policy::read(&keys, &Policy::default(), &Colors::default()).0;
        let gaining = PolicyEdit::Split(None).apply(&stored, &mut keys).unwrap();
        assert_eq!(gaining, [stored.colors[&Role::Live].clone()]);
        assert!(!keys.contains_key(Split::KEY));
    }
}
