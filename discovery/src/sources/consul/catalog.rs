//! Consul's list of services and their tags, from `/v1/catalog/services`.
//!
//! Consul sends the whole list again whenever any instance changes, and mostly nothing in it
//! differs. So it is read into one buffer, with no allocation for each service, and compared by
//! digests.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use serde::de::{DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// The services in one response. Names that differ only in letter case are one service, which goes
/// by its name in lower case.
#[derive(Debug, Default)]
pub(super) struct Catalog {
    text: String,
    /// Ranges in `text`.
    tags: Vec<Range<usize>>,
    /// In order of their names in lower case.
    listings: Vec<Listing>,
}

/// A name in the catalog, with its tags.
#[derive(Debug)]
struct Listing {
    name: Range<usize>,
    lower_case: Range<usize>,
    /// A range in the catalog's `tags`.
    tags: Range<usize>,
    /// A digest of the name and the tags. It ignores the tags' order, which varies between
    /// responses.
    digest: u64,
}

impl Catalog {
    pub fn len(&self) -> usize {
        self.listings.len()
    }

    pub fn is_empty(&self) -> bool {
        self.listings.is_empty()
    }

    pub fn services(&self) -> impl Iterator<Item = &str> {
        self.listings.iter().map(|listing| self.service(listing))
    }

    pub fn lists(&self, service: &str) -> bool {
        self.spellings(service).next().is_some()
    }

    /// A name that the service is registered with.
    pub fn name(&self, service: &str) -> Option<&str> {
        Some(&self.text[self.spellings(service).next()?.name.clone()])
    }

    pub fn tags(&self, service: &str) -> Vec<String> {
        let places = self
            .spellings(service)
            .flat_map(|listing| &self.tags[listing.tags.clone()]);
        places.map(|tag| self.text[tag.clone()].into()).collect()
    }

    /// The services that have come, gone or changed their tags.
    pub fn changes_since<'a>(&'a self, old: &'a Self) -> BTreeSet<&'a str> {
        let (mut before, mut now) = (old.digests().peekable(), self.digests().peekable());
        let mut changed = BTreeSet::new();
        while let (Some(one), Some(other)) = (before.peek(), now.peek()) {
            let unmatched = match one.cmp(other) {
                Ordering::Less => before.next(),
                Ordering::Greater => now.next(),
                Ordering::Equal => {
                    before.next();
                    now.next();
                    None
                }
            };
            changed.extend(unmatched.map(|(service, _)| service));
        }
        changed.extend(before.chain(now).map(|(service, _)| service));
        changed
    }

    fn digests(&self) -> impl Iterator<Item = (&str, u64)> {
        self.listings
            .iter()
            .map(|listing| (self.service(listing), listing.digest))
    }

    fn service(&self, listing: &Listing) -> &str {
        &self.text[listing.lower_case.clone()]
    }

    /// The listings of a service: one for each letter case that it is registered in.
    fn spellings(&self, service: &str) -> impl Iterator<Item = &Listing> {
        let first = self
            .listings
            .partition_point(|listing| self.service(listing) < service);
        self.listings[first..]
            .iter()
            .take_while(move |listing| self.service(listing) == service)
    }

    fn add(&mut self, name: Range<usize>, tags: Range<usize>) {
        let spelled = &self.text[name.clone()];
        let seed = xxh3_64(spelled.as_bytes());
        let digest = self.tags[tags.clone()]
            .iter()
            .map(|tag| xxh3_64_with_seed(self.text[tag.clone()].as_bytes(), seed))
            .fold(seed, u64::wrapping_add);
        let is_lower_case = |byte: u8| byte.is_ascii() && !byte.is_ascii_uppercase();
        let lower_case = if spelled.bytes().all(is_lower_case) {
            name.clone()
        } else {
            let lower_case = spelled.to_lowercase();
            Append(&mut self.text).append(&lower_case)
        };
        self.listings.push(Listing {
            name,
            lower_case,
            tags,
            digest,
        });
    }
}

impl<'de> Deserialize<'de> for Catalog {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Catalog {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key_seed(Append(&mut self.text))? {
            let first = self.tags.len();
            map.next_value_seed(AppendTags(&mut self))?;
            self.add(name, first..self.tags.len());
        }
        let text = &self.text;
        self.listings
            .sort_by_key(|listing| (&text[listing.lower_case.clone()], listing.digest));
        Ok(self)
    }
}

/// Deserializes a string onto the end of another, and gives its range there.
struct Append<'a>(&'a mut String);

impl Append<'_> {
    fn append(self, text: &str) -> Range<usize> {
        self.0.push_str(text);
        self.0.len() - text.len()..self.0.len()
    }
}

impl<'de> DeserializeSeed<'de> for Append<'_> {
    type Value = Range<usize>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for Append<'_> {
    type Value = Range<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(self.append(text))
    }
}

struct AppendTags<'a>(&'a mut Catalog);

impl<'de> DeserializeSeed<'de> for AppendTags<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for AppendTags<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of tags, or null")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut tags: A) -> Result<(), A::Error> {
        while let Some(tag) = tags.next_element_seed(Append(&mut self.0.text))? {
            self.0.tags.push(tag);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn catalog(json: &str) -> Catalog {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn names_that_differ_in_letter_case_are_one_service() {
        let catalog = catalog(r#"{"Shop": ["a\u0026b"], "Zoo": [], "cart": null, "shop": ["c"]}"#);
        let mut tags = catalog.tags("shop");
        tags.sort();
        assert_eq!(tags, ["a&b", "c"]);
        assert_eq!(catalog.name("zoo"), Some("Zoo"));
        assert!(catalog.lists("cart") && !catalog.lists("car"));
    }

    #[test]
    fn only_what_came_went_or_was_retagged_has_changed() {
        let old = catalog(r#"{"gone": [], "retagged": ["a"], "same": ["a", "b"], "z": []}"#);
        let new = catalog(r#"{"New": [], "retagged": ["b"], "same": ["b", "a"]}"#);
        let changed = ["gone", "new", "retagged", "z"].into();
        assert_eq!(new.changes_since(&old), changed);
        assert_eq!(old.changes_since(&new), changed);
    }
}
