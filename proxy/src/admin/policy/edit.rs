//! The edits that the admin API can make to a service's policy keys.
//!
//! An edit only changes a map of keys. The policy store runs it inside a check-and-set, perhaps
//! more than once.

use std::collections::BTreeMap;

use axum::body::Bytes;
use tagway_config::{Colors, Policy, PoolName, Role, Split};
use tagway_discovery::PolicyKeys;

use crate::admin::ApiError;
use crate::admin::error::parse_body;

/// A write to a policy. `Split(None)` removes the split.
pub enum PolicyEdit {
    Split(Option<Split>),
    Colors(BTreeMap<Role, PoolName>),
    Promote,
    Rollback,
}

impl PolicyEdit {
    /// Reads a split from a body such as `{"blue": 9, "green": 1}`.
    pub fn split(body: &Bytes, known: &Colors) -> Result<Self, ApiError> {
        let weights: BTreeMap<String, f64> = parse_body(body)?;
        let split = Split::new(weights, known).map_err(ApiError::invalid)?;
        Ok(Self::Split(Some(split)))
    }

    /// Reads colors from a body such as `{"live": "blue"}`.
    pub fn colors(body: &Bytes, known: &Colors) -> Result<Self, ApiError> {
        let given: BTreeMap<Role, Option<String>> = parse_body(body)?;
        let colors = given
            .into_iter()
            .filter_map(|(role, color)| Some(known.base_pool(&color?).map(|pool| (role, pool))))
            .collect::<Result<_, _>>();
        Ok(Self::Colors(colors.map_err(ApiError::invalid)?))
    }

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

    /// Whether the edit is a promotion or a rollback.
    pub fn is_switch(&self) -> bool {
        matches!(self, Self::Promote | Self::Rollback)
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
                if let Some(pool) = colors.get(&Role::Live) {
                    make_live(stored, keys, pool);
                }
                for (role, pool) in colors {
                    set_color(keys, *role, Some(pool));
                }
                Vec::from_iter(colors.get(&Role::Live).cloned())
            }
            Self::Promote => vec![stored.promote(keys)?],
            Self::Rollback => {
                let last = last.ok_or("no last color is set, so there is nothing to go back to")?;
                if Some(last) == live {
                    return Err(format!(
                        "the last color {last} is live already; set another with `tagway colors --last`"
                    ));
                }
                make_live(stored, keys, last);
                set_color(keys, Role::Last, live);
                keys.remove(Split::KEY);
                vec![last.clone()]
            }
        })
    }
}

/// Makes `pool` live. The old live color takes over the other roles that `pool` held, so that
/// neither a deploy to the stage nor a rollback aims at the live color.
fn make_live(stored: &Policy, keys: &mut PolicyKeys, pool: &PoolName) {
    let replaced = stored.colors.get(&Role::Live).filter(|live| *live != pool);
    for (role, _) in stored.colors.iter().filter(|(_, held)| *held == pool) {
        set_color(keys, *role, replaced);
    }
    set_color(keys, Role::Live, Some(pool));
}

fn set_color(keys: &mut PolicyKeys, role: Role, pool: Option<&PoolName>) {
    match pool {
        Some(pool) => keys.insert(role.key().into(), pool.to_string()),
        None => keys.remove(role.key()),
    };
}

#[cfg(test)]
mod tests {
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
