//! Fabio's `urlprefix-` tags, and its route commands in Consul KV.
//!
//! Both name a [`source`] and give it [`options`]; a [`target`] is the route that results.

mod commands;
mod glob;
mod line;
mod options;
mod redirect;
mod source;
mod target;
#[cfg(test)]
mod tests;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

pub use commands::{AddedInstance, FabioCommands, FabioKeys};
pub(crate) use source::GROUP_PREFIX;

use self::options::Options;
use self::source::Source;
use super::{Context, TagBudget};
use crate::InstanceTags;
use crate::tags::{MAX_ROUTES, MAX_TAG_LEN, too_many_routes};

/// The `[fabio]` table.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FabioSettings {
    /// What route tags begin with.
    #[serde(deserialize_with = "prefix")]
    pub prefix: String,
    /// Where route commands live in Consul KV. Empty reads none.
    kv_path: String,
    /// How paths are matched.
    matcher: PathMatcher,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum PathMatcher {
    Prefix,
    IPrefix,
    Glob,
}

impl Default for FabioSettings {
    fn default() -> Self {
        Self {
            prefix: "urlprefix-".into(),
            kv_path: "fabio/config".into(),
            matcher: PathMatcher::Prefix,
        }
    }
}

impl FabioSettings {
    /// What the keys that hold route commands begin with. `None` if none are to be read.
    pub fn kv_path(&self) -> Option<&str> {
        Some(self.kv_path.trim().trim_start_matches('/')).filter(|path| !path.is_empty())
    }
}

fn prefix<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    match String::deserialize(from)?.trim() {
        "" => Err(D::Error::custom("an empty prefix makes every tag a route")),
        prefix => Ok(prefix.to_owned()),
    }
}

pub(super) fn read(
    tags: &[String],
    context: &Context<'_>,
    budget: &TagBudget,
    read: &mut InstanceTags,
) {
    let prefix = &context.settings.fabio.prefix;
    for tag in tags.iter().map(|tag| tag.trim()) {
        let Some((head, rest)) = tag.split_at_checked(prefix.len()) else {
            continue;
        };
        if !head.eq_ignore_ascii_case(prefix) {
            continue;
        }
        let rest = rest.trim_start();
        let (source, options) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        // Options are left out of messages, since a faulty one may hold a password.
        let shown = format!("{head}{source}");
        let mut options = Options::parse(options);
        if read.routes.len() >= MAX_ROUTES {
            options.fault = Some(too_many_routes());
        }
        if tag.len() > MAX_TAG_LEN {
            options.fault = Some(format!("a tag may be at most {MAX_TAG_LEN} bytes long"));
        }
        let source = Source::parse(&source::expand(source, context.datacenter));
        let target = target::compile(&source, &options, context.settings, budget);
        let understood = target.fault.is_none() && target.unsupported.is_empty();
        if let Some(mut route) = target.route {
            route.origin = match understood && !tag.contains('@') {
                true => crate::mask(tag),
                false => crate::tags::shortened(&shown),
            };
            read.routes.push(route);
        }
        if let Some(cause) = target.fault {
            read.refuse(&shown, cause);
        }
        for text in target.unsupported {
            read.note_unsupported(&shown, text);
        }
        for text in target.differences {
            read.note_difference(&shown, text);
        }
    }
}
