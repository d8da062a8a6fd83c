//! The `chain` filter, which is one name for several filters.
//!
//! A chain never runs itself. Whoever names one gets its members instead, so each of them is a
//! guard or not, and keeps its own state, as if it had been named directly.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::FilterDefinition;
use super::tables::{FilterTable, texts};
use crate::file::values::List;
use crate::text::unknown_name_error;

/// The most names in one chain, with those of the chains in it.
const MAX_NAMES: usize = 64;

/// Runs other filters, in order.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ChainFilter {
    /// The names of the filters, which may be chains too.
    #[serde(deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    pub filters: Vec<String>,
}

impl FilterTable for ChainFilter {
    fn compile(mut self) -> Result<FilterDefinition, String> {
        if self.filters.is_empty() {
            return Err("`filters` must name at least one filter".into());
        }
        for name in &mut self.filters {
            name.make_ascii_lowercase();
        }
        Ok(FilterDefinition::Chain(self))
    }
}

/// The filters that `name` stands for, in order. None of them is a chain.
pub(crate) fn members(
    name: &str,
    defined: &BTreeMap<String, FilterDefinition>,
) -> Result<Vec<String>, String> {
    let mut expansion = Expansion {
        defined,
        path: Vec::new(),
        members: Vec::new(),
        names: 0,
    };
    expansion.add(name)?;
    Ok(expansion.members)
}

struct Expansion<'a> {
    defined: &'a BTreeMap<String, FilterDefinition>,
    /// The chains that are being expanded, from the outermost.
    path: Vec<&'a str>,
    members: Vec<String>,
    names: usize,
}

impl<'a> Expansion<'a> {
    fn add(&mut self, name: &'a str) -> Result<(), String> {
        if self.path.contains(&name) {
            let path = self.path.join(" -> ");
            return Err(format!("a chain cannot contain itself: {path} -> {name}"));
        }
        match self.defined.get(name) {
            Some(FilterDefinition::Chain(chain)) => {
                self.names += chain.filters.len();
                if self.names > MAX_NAMES {
                    return Err(format!(
                        "a chain may name {MAX_NAMES} filters, with those of the chains in it"
                    ));
                }
                self.path.push(name);
                for member in &chain.filters {
                    self.add(member)?;
                }
                self.path.pop();
            }
            Some(_) => self.members.push(name.to_owned()),
            None => {
                let known = Vec::from_iter(self.defined.keys().map(String::as_str));
                return Err(unknown_name_error("filter", name, &known));
            }
        }
        Ok(())
    }
}
