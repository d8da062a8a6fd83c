//! Why a write is refused, and whether `force` overrides that.
//!
//! `force` accepts a risk, such as traffic for a pool with no healthy instance. It never turns a
//! write that would have no effect into a success.

use serde::Serialize;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub struct Refusal {
    /// The cause, and what to do about it.
    pub message: String,
    /// Whether the write is made if it is sent with `force=true`.
    pub forcible: bool,
}

impl Refusal {
    /// A refusal that `force` does not override.
    pub fn firm(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            forcible: false,
        }
    }

    pub fn forcible(risk: String) -> Self {
        Self {
            message: format!("{risk}; force the change to make it anyway"),
            forcible: true,
        }
    }

    /// Turns a refusal that stands into the error that ends a check-and-set.
    pub fn enforce(refusal: Option<Self>, force: bool) -> Result<(), String> {
        match refusal {
            Some(refusal) if !(refusal.forcible && force) => Err(refusal.message),
            _ => Ok(()),
        }
    }
}
