//! Routes that tagway serves itself: the dashboard, the metrics and the ping.
//!
//! Only the config file can declare one. The dashboard also needs a filter that keeps strangers
//! out.

use http::StatusCode;

use super::{Action, RouteSpec};
use crate::filter::SizedPattern;
use crate::{FilterDefinition, FilterRef, FilterSpec, Vocabulary};

/// A part of tagway that serves a route in place of an instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum BuiltIn {
    /// The whole admin listener. A request that comes this way never counts as a local one.
    Dashboard,
    /// The admin listener's `/metrics`, whatever the request's path.
    Metrics,
    /// 200, or 503 once tagway is shutting down.
    Ping,
}

impl BuiltIn {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dashboard => "dashboard",
            Self::Metrics => "metrics",
            Self::Ping => "ping",
        }
    }
}

impl FilterDefinition {
    /// Whether the filter admits only known clients. A limit or a deny list lets strangers in.
    pub(crate) fn keeps_strangers_out(&self) -> bool {
        matches!(self.kind(), "allow" | "basic_auth" | "forward_auth")
    }
}

impl RouteSpec {
    /// The part of tagway that serves the route. A shut route has none.
    pub fn built_in(&self) -> Option<BuiltIn> {
        self.built_in.filter(|_| self.action != Action::Shut)
    }

    /// Has `built_in` serve the route. Like any route that responds, it then needs no instance.
    pub(crate) fn serve_with(&mut self, built_in: BuiltIn) {
        self.built_in = Some(built_in);
        self.action = Action::Respond(StatusCode::OK);
    }

    /// Serves the dashboard at `prefix`, which has no trailing slash.
    pub(crate) fn serve_dashboard(&mut self, prefix: &str) -> Result<(), String> {
        self.serve_with(BuiltIn::Dashboard);
        if prefix.is_empty() {
            return Ok(());
        }
        // The page's links are relative, so its own address must end in a slash.
        let from = SizedPattern::compile(&format!("^(/|{})$", regex::escape(prefix))).pattern;
        let redirect = FilterSpec::Redirect {
            from: from.map_err(|_| "the dashboard's path is too long")?,
            to: format!("{}/", prefix.replace('$', "$$")),
            code: StatusCode::FOUND,
        };
        self.filters.push(FilterRef::inline("dashboard", redirect));
        self.forwarding.strip = prefix.to_owned();
        Ok(())
    }

    /// Whether one of the route's filters admits only known clients.
    pub(crate) fn keeps_strangers_out(&self, known: &Vocabulary) -> bool {
        self.filters.iter().any(|filter| match filter {
            FilterRef::Allow(_) => true,
            FilterRef::Deny(_) => false,
            FilterRef::Named { name, .. } => known.access_filters.contains(&**name),
            FilterRef::Inline(inline) => inline.definition().keeps_strangers_out(),
        })
    }
}
