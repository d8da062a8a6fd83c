//! Writes to a service's traffic policy. They go through the store, so every replica follows.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::Deserialize;
use tagway_config::{Colors, Policy, PoolName, Role, Split};
use tagway_discovery::{PolicyKeys, WriteError};

use super::error::parse_body;
use super::views::ServiceView;
use super::{Admin, ApiError, Shared};

const WAIT_FOR_EFFECT: Duration = Duration::from_secs(3);

type Written = Result<Json<ServiceView>, ApiError>;

#[derive(Deserialize)]
pub struct Options {
    #[serde(default)]
    force: bool,
}

enum Edit {
    Split(Option<Split>),
    Colors(BTreeMap<Role, PoolName>),
    Promote,
    Rollback,
}

pub async fn split(
    State(admin): Shared,
    Path(name): Path<String>,
    Query(options): Query<Options>,
    body: Bytes,
) -> Written {
    let weights: BTreeMap<String, f64> = parse_body(&body)?;
    let split = Split::new(weights, &admin.colors()).map_err(ApiError::invalid)?;
    admin.write(&name, Edit::Split(Some(split)), options).await
}

pub async fn clear_split(
    State(admin): Shared,
    Path(name): Path<String>,
    Query(options): Query<Options>,
) -> Written {
    admin.write(&name, Edit::Split(None), options).await
}

pub async fn colors(
    State(admin): Shared,
    Path(name): Path<String>,
    Query(options): Query<Options>,
    body: Bytes,
) -> Written {
    let given: BTreeMap<Role, Option<String>> = parse_body(&body)?;
    let known = admin.colors();
    let colors = (given.into_iter())
        .filter_map(|(role, color)| Some(known.base_pool(&color?).map(|pool| (role, pool))))
        .collect::<Result<_, _>>();
    admin
        .write(
            &name,
            Edit::Colors(colors.map_err(ApiError::invalid)?),
            options,
        )
        .await
}

pub async fn promote(
    State(admin): Shared,
    Path(name): Path<String>,
    Query(options): Query<Options>,
) -> Written {
    admin.write(&name, Edit::Promote, options).await
}

pub async fn rollback(
    State(admin): Shared,
    Path(name): Path<String>,
    Query(options): Query<Options>,
) -> Written {
    admin.write(&name, Edit::Rollback, options).await
}

impl Admin {
    fn colors(&self) -> Colors {
        self.published.load().config.routing.known.colors.clone()
    }

    /// Answers once this replica routes by the new policy.
    async fn write(&self, name: &str, edit: Edit, options: Options) -> Written {
        let (service, colors) = (self.service(name)?, self.colors());
        let serves = |pool: &PoolName| {
            service
                .members
                .iter()
                .any(|m| m.pool == *pool && m.serves())
        };
        let checked_edit = |keys: &mut PolicyKeys| {
            let stored = Policy::read(keys, &service.policy, &colors).0;
            let gaining = edit.apply(&stored, keys)?;
            match gaining.iter().find(|pool| !options.force && !serves(pool)) {
                Some(pool) => Err(format!(
                    "the pool {pool} has no healthy instance; force the change to make it anyway"
                )),
                None => Ok(()),
            }
        };
        let keys = self.policy.update(&service.name, checked_edit).await?;
        tracing::info!(service = ?service.name, policy = ?keys, "policy written");
        let written = Policy::read(&keys, &service.policy, &colors).0;
        let deadline = Instant::now() + WAIT_FOR_EFFECT;
        loop {
            let generation = self.published.load().generation;
            let service = self.service(name)?;
            if *service.policy == written || !self.published.newer_than(generation, deadline).await
            {
                return Ok(Json(self.service_view(&service)));
            }
        }
    }
}

impl Edit {
    /// Changes `keys`, which hold `stored`. Returns the pools that are to get traffic.
    fn apply(&self, stored: &Policy, keys: &mut PolicyKeys) -> Result<Vec<PoolName>, String> {
        let mut set = |role: Role, pool: Option<&PoolName>| match pool {
            Some(pool) => keys.insert(role.key().into(), pool.to_string()),
            None => keys.remove(role.key()),
        };
        let [live, last, stage] = Role::ALL.map(|role| stored.colors.get(&role));
        let (split, gaining) = match self {
            Self::Colors(colors) => {
                colors
                    .iter()
                    .for_each(|(role, pool)| drop(set(*role, Some(pool))));
                return Ok(colors.get(&Role::Live).cloned().into_iter().collect());
            }
            Self::Split(None) => (
                None,
                stored
                    .split
                    .as_ref()
                    .and(live)
                    .cloned()
                    .into_iter()
                    .collect(),
            ),
            Self::Split(Some(split)) => {
                let weights = split.weights().iter();
                (
                    Some(split),
                    weights
                        .filter(|(_, w)| **w > 0.0)
                        .map(|(p, _)| p.clone())
                        .collect(),
                )
            }
            Self::Promote => {
                let stage =
                    stage.ok_or("no stage color is set; set one with `tagway colors --stage`")?;
                set(Role::Live, Some(stage));
                set(Role::Last, live);
                set(Role::Stage, last);
                (None, vec![stage.clone()])
            }
            Self::Rollback => {
                let last = last.ok_or("no last color is set, so there is nothing to go back to")?;
                set(Role::Live, Some(last));
                set(Role::Last, live);
                (None, vec![last.clone()])
            }
        };
        keys.remove(Split::KEY);
        keys.extend(split.map(|split| (Split::KEY.into(), split.to_string())));
        Ok(gaining)
    }
}

impl From<WriteError> for ApiError {
    fn from(error: WriteError) -> Self {
        let status = match error {
            WriteError::Refused(_) => StatusCode::CONFLICT,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error.to_string())
    }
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
        let gaining = Edit::Split(None).apply(&stored, &mut keys).unwrap();
        assert_eq!(gaining, [stored.colors[&Role::Live].clone()]);
        assert!(!keys.contains_key(Split::KEY));
    }
}
