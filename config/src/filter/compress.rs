//! The settings of the `compress` filter.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use super::tables::{FilterTable, texts};
use super::{FilterDefinition, FilterSpec};
use crate::file::schema::Size;
use crate::file::values::{List, size};

/// The content codings that tagway can produce.
const ENCODINGS: [&str; 3] = ["gzip", "br", "zstd"];

/// Compresses responses.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CompressFilter {
    /// The encodings to use, of `gzip`, `br` and `zstd`, with the preferred one first. By default all are used, in the client's order.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    pub encodings: Vec<String>,
    /// The encoding for a client that sends no `Accept-Encoding`, or only `*`.
    pub default_encoding: Option<String>,
    /// A response that states a smaller length is not compressed.
    #[serde(default = "default_min_size", deserialize_with = "size")]
    #[schemars(with = "Size")]
    pub min_size: u64,
    /// The media types to compress, such as `text/html`, `text/*` or `*/*`. The default is the text-like types.
    #[serde(default, deserialize_with = "media_types")]
    #[schemars(with = "List<String>")]
    pub types: Vec<String>,
    /// The media types to leave alone.
    #[serde(default, deserialize_with = "media_types")]
    #[schemars(with = "List<String>")]
    pub exclude_types: Vec<String>,
    /// Whether the request alone decides `Vary`, and its own media type can exclude it, as in Traefik.
    #[serde(skip)]
    pub decides_by_request: bool,
}

impl Default for CompressFilter {
    fn default() -> Self {
        Self {
            encodings: Vec::new(),
            default_encoding: None,
            min_size: default_min_size(),
            types: Vec::new(),
            exclude_types: Vec::new(),
            decides_by_request: false,
        }
    }
}

impl CompressFilter {
    /// Checks the names of the encodings, and puts them in lower case.
    pub(crate) fn with_checked_encodings(mut self) -> Result<Self, String> {
        for name in self.encodings.iter_mut().chain(&mut self.default_encoding) {
            *name = name.trim().to_ascii_lowercase();
            if !ENCODINGS.contains(&name.as_str()) {
                return Err("an encoding must be gzip, br or zstd".into());
            }
        }
        let is_listed = |name: &String| self.encodings.is_empty() || self.encodings.contains(name);
        if !self.default_encoding.iter().all(is_listed) {
            return Err("the default encoding must be one of the encodings".into());
        }
        Ok(self)
    }
}

impl FilterTable for CompressFilter {
    fn compile(self) -> Result<FilterDefinition, String> {
        if self == Self::default() {
            return Ok(FilterSpec::Compress {}.into());
        }
        self.with_checked_encodings()
            .map(FilterDefinition::Compress)
    }
}

/// A smaller body would grow.
fn default_min_size() -> u64 {
    20
}

/// Parses a media type, and returns it in lower case without its parameters.
pub(crate) fn media_type(text: &str) -> Option<String> {
    let essence = text.split(';').next()?.trim().to_ascii_lowercase();
    let is_token = |part: &str| part.parse::<http::HeaderName>().is_ok();
    let (kind, subtype) = essence.split_once('/')?;
    let is_valid = is_token(kind) && is_token(subtype);
    is_valid.then_some(essence)
}

fn media_types<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let parse = |text: &String| {
        let cause = || format!("{text:?} is not a media type, such as text/html");
        media_type(text).ok_or_else(|| D::Error::custom(cause()))
    };
    texts(from)?.iter().map(parse).collect()
}
