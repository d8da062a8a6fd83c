//! The settings of forward authentication that [`AuthService`], which cannot grow, does not have.

use super::{AuthService, FilterDefinition, FilterSpec};

/// Asks another service whether to let the request in.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ForwardAuthFilter {
    pub service: AuthService,
    /// The client gets a 401 if the body of the service's response has more bytes.
    pub max_response_size: Option<u64>,
}

impl ForwardAuthFilter {
    /// The filter with these settings. It is a [`FilterSpec`] if that can hold them.
    pub(crate) fn define(service: AuthService, max_response_size: Option<u64>) -> FilterDefinition {
        if max_response_size.is_none() {
            return FilterSpec::AuthService(Box::new(service)).into();
        }
        FilterDefinition::ForwardAuth(Box::new(Self {
            service,
            max_response_size,
        }))
    }
}
