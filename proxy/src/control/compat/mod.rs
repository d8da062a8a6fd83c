//! The rules that routes from Fabio's and Traefik's tags follow, where they differ from tagway's.
//!
//! The config crate parses those tags, and sets `RouteSpec::sharing` on each route that it makes
//! from them. Only this folder reads that field. The rest of the control plane calls in here, so
//! that a migrated service gets the traffic that its old proxy gave it.

mod commands;
mod health;
mod imports;
mod sharing;
mod weights;

pub use commands::{RouteCommands, apply_route_commands};
pub use health::{effective_health, remove_routes_that_need_a_check};
pub use imports::{exported_definitions, imported_definitions};
pub use sharing::{
    is_shared_by_instance, keeps_guard_against, service_shares, sharing_group,
    takes_default_canary_percent,
};
pub use weights::{balance, ignores_source_weight, weight_on_route};
