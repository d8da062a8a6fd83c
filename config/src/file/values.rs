//! Deserializers for the kinds of value that several keys of the config file share.
//!
//! These are durations, sizes and lists. Their error messages show the form that is expected.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::de::value::{SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, Deserialize, Deserializer};

use crate::parse_duration;

/// A duration, written as text such as `"30s"`.
#[derive(Debug, Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct DurationValue(pub Duration);

impl TryFrom<toml::Value> for DurationValue {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = value
            .as_str()
            .ok_or("write a duration in quotes, like \"30s\"")?;
        parse_duration(text).map(Self)
    }
}

pub(crate) fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    DurationValue::deserialize(from).map(|span| span.0)
}

/// Reads a duration that must be above zero.
pub(crate) fn timeout<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let timeout = Some(duration(from)?).filter(|timeout| !timeout.is_zero());
    timeout.ok_or_else(|| de::Error::custom("the timeout must be above 0"))
}

/// Reads a size: a number of bytes, or text such as `"64 KiB"`.
pub(crate) fn size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    let size = match toml::Value::deserialize(from)? {
        toml::Value::Integer(bytes) => u64::try_from(bytes).ok(),
        toml::Value::String(text) => parse_size::parse_size(text.trim()).ok(),
        _ => None,
    };
    size.filter(|size| *size > 0)
        .ok_or_else(|| de::Error::custom("write a size above 0, like \"64 KiB\""))
}

/// A list, which may be written as its only item.
pub(crate) struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ListVisitor(PhantomData))
    }
}

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for ListVisitor<T> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text in quotes, or a list of texts in quotes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<List<T>, E> {
        T::deserialize(StrDeserializer::new(text)).map(|item| List(vec![item]))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<List<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items)).map(List)
    }
}
