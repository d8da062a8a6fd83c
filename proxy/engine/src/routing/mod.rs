//! From a request to a route, and from a route to a pool. No I/O happens here.

mod dialects;
mod dispatch;
mod evasion;
mod misses;
mod rendezvous;
mod request;
mod route;
mod rule;
mod scope;
mod shares;
mod table;

pub use dialects::Match;
pub use dispatch::{Dispatch, NoInstance, Picked, dispatch};
pub use evasion::is_ambiguous_path;
pub use rendezvous::{HashKey, HashSeed};
pub use request::Request;
pub use route::{Route, RouteKey, ServiceObserver, Share, SharedObserver, Target};
pub use shares::{ShareRules, shares};
pub use table::Table;

pub use crate::url::normalize_host;
