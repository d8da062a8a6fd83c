//! Other proxies' tags. Each dialect is a front end that compiles to the one route model.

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
pub use fabio::{AddedInstance, FabioCommands, FabioKeys, FabioSettings};
pub use listeners::assume_listeners;
pub use native::NativeTags;
pub(crate) use offline::shown_if_read;
pub use offline::{CheckedTags, check_tags};
pub use traefik::TraefikSettings;

use self::budget::Resource;
use crate::tags::MAX_REMARKS;
use crate::words::unknown;
use crate::{Action, InstanceTags, RouteSpec, RoutingSettings, UsersFile, UsersFiles};

/// Where routes of two dialects are equally specific, the first here wins.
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

    /// Whether any of `tags` is this dialect's, other than one that opts out of it.
    pub fn is_used_by(self, tags: &[String], settings: &RoutingSettings) -> bool {
        let prefix = self.prefix(settings);
        tags.iter().any(|tag| {
            let tag = tag.trim().to_ascii_lowercase();
            tag.strip_prefix(&prefix)
                .is_some_and(|rest| rest.replace(' ', "") != "enable=false")
        })
    }

    pub fn advice_when_off(self, settings: &RoutingSettings) -> String {
        let wanted = |dialect: &&Self| **dialect == self || settings.dialects.contains(dialect);
        let names: Vec<_> = Self::ALL
            .iter()
            .filter(wanted)
            .map(Self::to_string)
            .collect();
        format!("add --tags {}", names.join(","))
    }

    /// What its tags begin with, in lower case.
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
        Self::ALL
            .into_iter()
            .find(named)
            .ok_or_else(|| unknown("kind of tags", name, &["tagway", "fabio", "traefik"]))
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

/// What an instance's tags are read against.
#[derive(Debug, Clone, Copy)]
pub struct Context<'a> {
    /// In the letter case that it was registered with.
    pub service: &'a str,
    pub datacenter: &'a str,
    pub settings: &'a RoutingSettings,
    pub definitions: &'a Definitions,
}

/// A remark on a tag that was understood.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Note {
    /// No more of the tag than is safe to show.
    pub tag: String,
    pub text: String,
    /// It has no effect, which is a problem. Otherwise its effect only differs from its own proxy's.
    pub unsupported: bool,
}

impl InstanceTags {
    /// Reads tagway's own tags, and those of every dialect that is on, as those of a service's only
    /// instance. This also reads the files that they name, so it may block.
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

    /// Reads the tags at the expense of their service's budget, and does no I/O. A route that needs
    /// a file that is not among `files` is shut.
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
            read.charge_routes(budget);
            read
        })
    }

    /// Drops the open routes that the budget has no room for, and shuts the guarded ones.
    fn charge_routes(&mut self, budget: &TagBudget) {
        let (mut first_refused, mut lost_guard) = (None, None);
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
            self.list_error(&tag, format!("{cause} ({outcome})"));
        }
        // The instance's broader routes would serve what the dropped guard was for.
        if let Some((tag, cause)) = lost_guard {
            self.routes.iter_mut().for_each(shut);
            let outcome = "this guarded route is dropped, so all the instance's routes are shut";
            self.list_error(&tag, format!("{cause} ({outcome})"));
        }
    }

    fn note_unsupported(&mut self, tag: &str, text: impl Into<String>) {
        self.note(tag, text.into(), true);
    }

    fn note_difference(&mut self, tag: &str, text: impl Into<String>) {
        self.note(tag, text.into(), false);
    }

    fn note(&mut self, tag: &str, text: String, unsupported: bool) {
        // Differences are not problems, and must leave room for those.
        let limit = if unsupported {
            2 * MAX_REMARKS
        } else {
            MAX_REMARKS
        };
        if self.notes.len() >= limit {
            return;
        }
        self.notes.insert(Note {
            tag: crate::tags::shortened(tag),
            text: crate::mask::mask_remark(&text, tag),
            unsupported,
        });
    }
}

/// A route that is shut for its cost keeps none of its filters, which would take memory to run.
fn shut(route: &mut RouteSpec) {
    route.action = Action::Shut;
    route.filters.clear();
}
