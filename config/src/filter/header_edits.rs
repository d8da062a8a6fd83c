//! Parses the header names and header edits in a filter's settings.
//!
//! Filters may not touch the headers that frame a message or manage its connection. Values are
//! marked sensitive, since they may be credentials.

use std::collections::BTreeMap;

use http::{HeaderName, HeaderValue};
use serde::{Deserialize, Deserializer, de::Error};

/// Parses the name of a header that a filter is allowed to change.
pub(crate) fn header_name(name: &str) -> Result<HeaderName, String> {
    match name.trim().parse::<HeaderName>() {
        Ok(name)
            if ["content-length", "transfer-encoding", "connection"].contains(&name.as_str()) =>
        {
            Err(format!(
                "{name} belongs to the connection, and cannot be changed"
            ))
        }
        parsed => parsed.map_err(|_| format!("{name:?} is not a header name")),
    }
}

pub(super) fn header_names<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Vec<HeaderName>, D::Error> {
    let names = Vec::<String>::deserialize(from)?;
    names
        .iter()
        .map(|name| header_name(name).map_err(D::Error::custom))
        .collect()
}

/// A list of header changes. A value sets the header, and `None` removes it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HeaderEdits(pub Vec<(HeaderName, Option<HeaderValue>)>);

impl<'de> Deserialize<'de> for HeaderEdits {
    /// Replaces serde's error message, which would quote a value that may be a credential.
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let table = BTreeMap::<String, String>::deserialize(from)
            .map_err(|_| D::Error::custom("write headers as { Name = \"value\" }"))?;
        Self::try_from(table).map_err(D::Error::custom)
    }
}

impl TryFrom<BTreeMap<String, String>> for HeaderEdits {
    type Error = String;

    fn try_from(table: BTreeMap<String, String>) -> Result<Self, String> {
        let edit = |(name, value): (&String, &String)| {
            let mut value = HeaderValue::from_str(value.trim())
                .map_err(|_| format!("the value of {name:?} cannot go in a header"))?;
            value.set_sensitive(true);
            Ok((
                header_name(name)?,
                Some(value).filter(|value| !value.is_empty()),
            ))
        };
        table.iter().map(edit).collect::<Result<_, _>>().map(Self)
    }
}
