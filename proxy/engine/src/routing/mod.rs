//! From a request to a route, and from a route to a pool. No I/O happens here.

mod dialects;
mod dispatch;
mod evasion;
mod misses;
mod request;
mod route;
mod rule;
mod scope;
mod shares;
mod table;
mod ticket;

pub use dialects::Match;
pub use dispatch::{Dispatch, NoInstance, Picked, dispatch};
pub use evasion::evades_a_guard;
pub use request::Request;
pub use route::{Route, RouteKey, ServiceObserver, Share, Target, UseObserver};
pub use shares::{Rules, shares};
pub use table::Table;
pub use ticket::{Salt, Ticket};

pub use crate::url::normalize_host;
