//! Finds the route for a request, and then its service, pool and instance. No I/O happens here.
//!
//! A [`Table`] holds [`Route`]s. A route has one [`Target`] for each service behind it, and a
//! target gives each of the service's pools a [`Share`] of its traffic. [`dispatch()`] walks down
//! those levels.

mod ambiguous_path;
mod assets;
mod dialects;
mod dispatch;
mod maintenance;
mod near_misses;
mod rendezvous;
mod request;
mod route;
mod rule;
mod scope;
mod shares;
mod table;

pub use ambiguous_path::is_ambiguous_path;
pub use assets::{AssetMemory, Assets, Version};
pub use dialects::Match;
pub use dispatch::{Dispatch, NoInstance, Picked, dispatch};
pub use rendezvous::{HashKey, HashSeed};
pub use request::Request;
pub use route::{Route, RouteKey, ServiceObserver, Share, SharedObserver, Target};
pub use shares::{ShareRules, shares};
pub use table::Table;

pub use crate::url::normalize_host;
