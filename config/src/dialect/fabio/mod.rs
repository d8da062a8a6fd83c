//! The Fabio dialect: `urlprefix-` tags, and route commands in Consul KV.
//!
//! A tag and a `route add` command both give a [`source`], which is Fabio's word for the host and
//! path to match, and [`options`]. The [`target`] module compiles the two to a route.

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
    /// The prefix of route tags.
    #[serde(deserialize_with = "prefix")]
    pub prefix: String,
    /// Where route commands live in Consul KV. Empty reads none.
    kv_path: String,
    /// How paths are matched.
    matcher: PathMatcher,
}

/// Fabio's ways to match a path.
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
    /// The prefix of the Consul KV keys that hold route commands. `None` if commands are off.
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

/// Adds the routes of an instance's Fabio tags, and their errors and notes, to `parsed`.
pub(super) fn read(
    tags: &[String],
    context: &Context<'_>,
    budget: &TagBudget,
    parsed: &mut InstanceTags,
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
        // Messages leave the options out, since an invalid option may hold a password.
        let shown = format!("{head}{source}");
        let mut options = Options::parse(options);
        if parsed.routes.len() >= MAX_ROUTES {
            options.error = Some(too_many_routes());
        }
        if tag.len() > MAX_TAG_LEN {
            options.error = Some(format!("a tag may be at most {MAX_TAG_LEN} bytes long"));
        }
        let source = Source::parse(&source::expand(source, context.datacenter));
        let target = target::compile(&source, &options, context.settings, budget);
        let understood = target.error.is_none() && target.unsupported.is_empty();
        if let Some(mut route) = target.route {
            route.origin = if understood && !tag.contains('@') {
                crate::mask(tag)
            } else {
                crate::tags::for_display(&shown)
            };
            parsed.routes.push(route);
        }
        if let Some(cause) = target.error {
            parsed.report_error(&shown, cause);
        }
        for text in target.unsupported {
            parsed.note_unsupported(&shown, text);
        }
        for text in target.differences {
            parsed.note_difference(&shown, text);
        }
    }
}
