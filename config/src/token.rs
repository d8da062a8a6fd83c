//! Named tokens for the admin API, as the `[[token]]` tables define them.
//!
//! A token's name is what the audit trail shows as the author of a write.

use std::collections::BTreeSet;

use crate::Secret;

/// One `[[token]]` table.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct NamedToken {
    pub name: String,
    pub secret: Secret,
    pub can_write: bool,
    /// The services that the token is confined to, in lower case. `None` allows all.
    pub services: Option<BTreeSet<String>>,
}

impl NamedToken {
    /// The author of a write made with `admin_token`.
    pub const ADMIN: &str = "admin_token";
    /// The name under which `admin_read_token` is shown.
    pub const ADMIN_READ: &str = "admin_read_token";
    /// The author of a write that needed no token.
    pub const LOCAL: &str = "local";
    /// The author of a verdict that tagway reached by itself.
    pub const TAGWAY: &str = "tagway";
}
