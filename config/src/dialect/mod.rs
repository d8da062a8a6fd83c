//! Reads the tags of other proxies. Each such set of tags is a dialect.
//!
//! Every dialect compiles to the same [`RouteSpec`] as tagway's own tags. The control plane enters
//! at [`InstanceTags::read_within`], which runs the dialects that are on and charges the result to
//! the service's [`TagBudget`].

mod budget;
mod definitions;
mod fabio;
mod listeners;
mod native;
mod offline;
mod traefik;

use std::fmt;
use std::str::FromStr;

pub use budget::{Receipt, TagBudget};
pub use definitions::Definitions;
pub(crate) use fabio::GROUP_PREFIX as FABIO_GROUP_PREFIX;
pub use fabio::{AddedInstance, CheckStatus, FabioCommands, FabioKeys, FabioSettings};
pub use listeners::assume_listeners;
pub use native::NativeTags;
pub(crate) use offline::shown_if_read;
pub use offline::{CheckedTags, check_tags};
pub(crate) use traefik::connect::{ConnectTag as TraefikConnectTag, flag as traefik_flag};
pub(crate) use traefik::{Constraints, INTERNAL_ENTRY_POINT};
pub use traefik::{EntryPoint, FileRoutes, TraefikSettings};

use self::budget::Resource;
use crate::tags::MAX_MESSAGES;
use crate::text::unknown_name_error;
use crate::{Action, InstanceTags, RouteSpec, RoutingSettings, UsersFile, UsersFiles};

/// Another proxy whose tags tagway can read. Where routes of two dialects are equally specific, the
/// dialect listed first wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Dialect {
    Fabio,
    Traefik,
}

impl Dialect {
    pub const ALL: [Self; 2] = [Self::Fabio, Self::Traefik];

    /// Reads the items of `--tags`. tagway's own tags are always read, so naming them adds nothing.
    pub(crate) fn list(names: &[String]) -> Result<Vec<Self>, String> {
        let foreign = names
            .iter()
            .filter(|name| !name.eq_ignore_ascii_case("tagway"));
        let mut dialects: Vec<Self> = foreign.map(|name| name.parse()).collect::<Result<_, _>>()?;
        dialects.sort();
        dialects.dedup();
        Ok(dialects)
    }

    /// Whether any of `tags` belongs to this dialect, not counting `enable=false`.
    pub fn is_used_by(self, tags: &[String], settings: &RoutingSettings) -> bool {
        let prefix = self.prefix(settings);
        tags.iter().any(|tag| {
            let tag = tag.trim().to_ascii_lowercase();
            tag.strip_prefix(&prefix)
                .is_some_and(|rest| rest.replace(' ', "") != "enable=false")
        })
    }

    /// Returns advice such as `add --tags fabio`, which turns this dialect on beside those that are
    /// on already.
    pub fn advice_when_off(self, settings: &RoutingSettings) -> String {
        let wanted = |dialect: &&Self| **dialect == self || settings.dialects.contains(dialect);
        let names: Vec<_> = Self::ALL
            .iter()
            .filter(wanted)
            .map(Self::to_string)
            .collect();
        format!("add --tags {}", names.join(","))
    }

    /// The prefix of this dialect's tags, in lower case.
    pub fn prefix(self, settings: &RoutingSettings) -> String {
        match self {
            Self::Fabio => settings.fabio.prefix.to_ascii_lowercase(),
            Self::Traefik => format!("{}.", settings.traefik.prefix.to_ascii_lowercase()),
        }
    }
}

impl FromStr for Dialect {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let named = |dialect: &Self| dialect.to_string().eq_ignore_ascii_case(name.trim());
        Self::ALL.into_iter().find(named).ok_or_else(|| {
            unknown_name_error("kind of tags", name, &["tagway", "fabio", "traefik"])
        })
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fabio => "fabio",
            Self::Traefik => "traefik",
        })
    }
}

/// The service, settings and shared definitions that an instance's tags are read against.
#[derive(Debug, Clone, Copy)]
pub struct Context<'a> {
    /// The service's name, in the letter case that it was registered with.
    pub service: &'a str,
    /// The value of `$DC` in Fabio's tags.
    pub datacenter: &'a str,
    pub settings: &'a RoutingSettings,
    /// The definitions that all services export.
    pub definitions: &'a Definitions,
}

/// A message about a tag that is valid, but does not act as it does in its own proxy.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Note {
    /// The part of the tag that is safe to show.
    pub tag: String,
    pub text: String,
    /// True if the tag has no effect, which is reported as a problem. False if its effect only
    /// differs.
    pub unsupported: bool,
}

impl InstanceTags {
    /// Reads tagway's own tags and those of every dialect that is on, as if the instance were its
    /// service's only one. This also reads the files that the tags name, so it may block.
    pub fn read_all(tags: &[String], context: &Context<'_>) -> Self {
        let read =
            |files: &UsersFiles| Self::read_within(tags, context, &TagBudget::default(), files).0;
        let without_files = read(&UsersFiles::new());
        if without_files.files.is_empty() {
            return without_files;
        }
        let folders = context.settings.tag_file_dirs.as_deref();
        read(&UsersFile::read_all(&without_files.files, folders))
    }

    /// Reads the tags and charges them to their service's budget, without any I/O. A route that
    /// needs a file that is not among `files` is shut.
    pub fn read_within(
        tags: &[String],
        context: &Context<'_>,
        budget: &TagBudget,
        files: &UsersFiles,
    ) -> (Self, Receipt) {
        budget.record(|| {
            let settings = context.settings;
            let mut read = Self::parse(tags, &settings.known);
            if settings.color_routes {
                read.add_color_routes(context.service);
            }
            for dialect in &settings.dialects {
                match dialect {
                    Dialect::Fabio => fabio::read(tags, context, budget, &mut read),
                    Dialect::Traefik => traefik::read(tags, context, budget, files, &mut read),
                }
            }
            if settings.dialects.contains(&Dialect::Traefik)
                && let Some(tag) = TraefikConnectTag::find(tags, &Dialect::Traefik.prefix(settings))
            {
                tag.apply(&mut read);
            }
            read.shut_for_stray_connect();
            read.charge_routes(budget);
            read
        })
    }

    /// Charges each route to the budget. A route that does not fit is dropped, or is shut if it has
    /// a guard.
    fn charge_routes(&mut self, budget: &TagBudget) {
        let mut first_refused = None;
        let mut lost_guard = None;
        for mut route in std::mem::take(&mut self.routes) {
            if route.action != Action::Shut {
                let Err(cause) = budget.charge(Resource::Routes, &route.matcher, 1) else {
                    self.routes.push(route);
                    continue;
                };
                first_refused.get_or_insert((route.origin.clone(), cause));
                if !route.is_guarded() {
                    continue;
                }
                shut(&mut route);
            }
            match budget.charge(Resource::ShutRoutes, &route.matcher, 1) {
                Ok(()) => self.routes.push(route),
                Err(cause) => lost_guard = lost_guard.or(Some((route.origin, cause))),
            }
        }
        if let Some((tag, cause)) = first_refused {
            let outcome =
                "this route and later ones are refused, and stay shut if they have a guard";
            self.report_error_unlimited(&tag, format!("{cause} ({outcome})"));
        }
        // The instance's broader routes would otherwise serve the requests that the dropped route
        // guarded.
        if let Some((tag, cause)) = lost_guard {
            self.routes.iter_mut().for_each(shut);
            let outcome = "this guarded route is dropped, so all the instance's routes are shut";
            self.report_error_unlimited(&tag, format!("{cause} ({outcome})"));
        }
    }

    fn note_unsupported(&mut self, tag: &str, text: impl Into<String>) {
        self.note(tag, text.into(), true);
    }

    fn note_difference(&mut self, tag: &str, text: impl Into<String>) {
        self.note(tag, text.into(), false);
    }

    fn note(&mut self, tag: &str, text: String, unsupported: bool) {
        // Differences have the lower limit, so that they cannot crowd out problems.
        let limit = if unsupported {
            2 * MAX_MESSAGES
        } else {
            MAX_MESSAGES
        };
        if self.notes.len() >= limit {
            return;
        }
        self.notes.insert(Note {
            tag: crate::tags::for_display(tag),
            text: crate::mask::mask_message(&text, tag),
            unsupported,
        });
    }
}

/// Shuts a route that is over a limit. Its filters are removed, since running them would take
/// memory.
fn shut(route: &mut RouteSpec) {
    route.action = Action::Shut;
    route.filters.clear();
}
