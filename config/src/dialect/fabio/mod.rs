//! Fabio's `urlprefix-` tags, and its route commands in Consul KV.

use std::sync::Arc;

use serde::Deserialize;

use super::Context;
use crate::{Address, InstanceTags, RouteSpec};

/// The `[fabio]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FabioSettings {
    pub prefix: String,
}

impl Default for FabioSettings {
    fn default() -> Self {
        Self {
            prefix: "urlprefix-".into(),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct FabioCommands {}

impl FabioCommands {
    /// Deletes and reweighs the routes of one instance.
    pub fn apply(
        &self,
        _service: &str,
        _address: &Address,
        _tags: &[String],
        _routes: &mut Vec<Arc<RouteSpec>>,
    ) {
    }
}

pub(super) fn read(_tags: &[String], _context: &Context<'_>, _read: &mut InstanceTags) {}
