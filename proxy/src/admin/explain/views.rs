//! The JSON documents of `/v1/explain`. `tagway explain` reads them back and prints them.

use serde::{Deserialize, Serialize};
use tagway_config::{Config, FilterRef};
use tagway_engine::routing::Route;
use utoipa::ToSchema;

use crate::admin::views::{RouteView, ShareView};

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct ExplainView {
    /// The URL as it is matched, without its query.
    pub url: String,
    pub listener: String,
    /// A sentence that says what happens to the request, unless a filter responds first.
    pub outcome: String,
    /// The likely reasons why the request has no route, or not the one that was meant.
    #[serde(default)]
    pub causes: Vec<String>,
    /// The plain HTTP listener that the request reached first, if that redirects it to HTTPS. The
    /// other fields then describe the request that follows the redirect.
    #[serde(default)]
    pub redirected_from: Option<String>,
    pub route: Option<RouteView>,
    /// The pool that the request's sticky key leads to.
    pub sticky_pool: Option<String>,
    pub near_misses: Vec<NearMissView>,
    /// The filters, in the order in which they run.
    pub filters: Vec<FilterView>,
    /// The pools that have a share.
    pub pools: Vec<PoolShareView>,
    pub instances: Vec<EligibilityView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NearMissView {
    pub route: String,
    pub origin: String,
    pub listener: String,
    pub reason: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FilterView {
    pub name: String,
    pub kind: String,
    pub guard: bool,
    /// `listener` or `route`.
    pub from: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PoolShareView {
    pub service: String,
    pub name: String,
    pub percent: f64,
}

/// Whether an instance may get the request.
#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = VerdictView)]
pub struct EligibilityView {
    pub service: String,
    pub pool: String,
    pub id: String,
    pub node: String,
    pub address: String,
    #[serde(rename = "in")]
    pub takes_requests: bool,
    pub reason: String,
}

impl From<(&Route, String)> for NearMissView {
    fn from((route, reason): (&Route, String)) -> Self {
        Self {
            route: route.key.matcher.to_string(),
            origin: route.targets[0].spec.origin.clone(),
            listener: route.key.listener.to_string(),
            reason,
        }
    }
}

impl From<&ShareView> for PoolShareView {
    fn from(share: &ShareView) -> Self {
        Self {
            service: share.service.clone(),
            name: share.name.clone(),
            percent: share.percent,
        }
    }
}

impl FilterView {
    pub fn new(filter: &FilterRef, from: &str, config: &Config) -> Self {
        let (name, kind) = match filter {
            FilterRef::Allow(networks) => (networks.to_string(), "allow"),
            FilterRef::Deny(networks) => (networks.to_string(), "deny"),
            FilterRef::Inline(inline) => (inline.name.clone(), inline.definition().kind()),
            FilterRef::Named { name, .. } => {
                let spec = config.filter_definitions.get(&**name);
                (name.to_string(), spec.map_or("unknown", |spec| spec.kind()))
            }
        };
        Self {
            name,
            kind: kind.into(),
            guard: filter.is_guard(),
            from: from.into(),
        }
    }
}
