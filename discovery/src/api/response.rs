//! Parses what Consul's and Nomad's responses have in common: the index for blocking queries, and
//! JSON as Go writes it, with `null` for an empty list or map.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use super::error::ApiError;
use super::product::Product;

/// The index to send with the next blocking query, given the response's index header.
pub(crate) fn blocking_index(product: Product, header: Option<u64>) -> Result<u64, ApiError> {
    match header {
        // A query with index 0 would not block.
        Some(index) => Ok(index.max(1)),
        None => Err(ApiError::malformed(
            product,
            format!("it has no X-{product}-Index"),
        )),
    }
}

/// Parses a response body. `null` becomes the default value.
pub(crate) fn parse_json<T: DeserializeOwned + Default>(
    product: Product,
    body: &[u8],
) -> Result<T, ApiError> {
    match serde_json::from_slice::<Option<T>>(body) {
        Ok(value) => Ok(value.unwrap_or_default()),
        Err(error) => Err(ApiError::malformed(product, error.to_string())),
    }
}

/// For `deserialize_with`: reads a field's `null` as its default value.
pub(crate) fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Deserialize::deserialize(deserializer).map(Option::unwrap_or_default)
}
