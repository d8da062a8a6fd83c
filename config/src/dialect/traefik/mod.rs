//! Traefik's tags, of versions 1, 2 and 3.

mod middlewares;

mod rule;

use serde::Deserialize;

use super::Context;
use crate::InstanceTags;

/// The `[traefik]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TraefikSettings {
    pub prefix: String,
    pub exposed_by_default: bool,
}

impl Default for TraefikSettings {
    fn default() -> Self {
        Self {
            prefix: "traefik".into(),
            exposed_by_default: false,
        }
    }
}

pub(super) fn read(_tags: &[String], _context: &Context<'_>, _read: &mut InstanceTags) {}
