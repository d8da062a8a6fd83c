//! The settings of the `grpc_web` filter.

use schemars::JsonSchema;
use serde::Deserialize;

use super::FilterDefinition;
use super::tables::{FilterTable, texts};
use crate::file::values::List;

/// Turns the gRPC-Web calls of browsers into gRPC calls.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct GrpcWebFilter {
    /// The other origins whose pages may call, with credentials, or `*` for all.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    pub origins: Vec<String>,
}

impl FilterTable for GrpcWebFilter {
    fn compile(self) -> Result<FilterDefinition, String> {
        Ok(FilterDefinition::GrpcWeb(self))
    }
}
