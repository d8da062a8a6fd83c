//! The Fabio dialect: `urlprefix-` tags, and route commands in Consul KV.
//!
//! A tag and a `route add` command both give a [`source`], which is Fabio's word for the host and
//! path to match, and [`options`]. The [`target`] module compiles the two to a route.

mod commands;
mod glob;
mod line;
mod options;
mod redirect;
mod settings;
mod source;
mod target;
#[cfg(test)]
mod tests;

pub use commands::{AddedInstance, FabioCommands, FabioKeys};
pub use settings::{CheckStatus, FabioSettings};
pub(crate) use source::GROUP_PREFIX;

use self::options::Options;
use self::settings::PathMatcher;
use self::source::Source;
use super::{Context, TagBudget};
use crate::InstanceTags;
use crate::tags::{MAX_ROUTES, MAX_TAG_LEN, too_many_routes};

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
