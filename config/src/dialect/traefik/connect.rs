//! Reads Traefik's tag `consulcatalog.connect`, which sends an instance's routes through the mesh.
//!
//! A tag that seems meant as this one shuts the routes, since they would otherwise be served in
//! plain text.

use super::labels::boolean;
use crate::{Action, InstanceTags, closest};

const KEY: &str = "consulcatalog.connect";

/// The tag `consulcatalog.connect`, or a misspelling of it.
pub(crate) struct ConnectTag {
    /// The key as it was written, with its prefix.
    key: String,
    pub value: Result<bool, String>,
}

impl ConnectTag {
    /// Of several such tags, one with an error counts first, and then one that is true.
    pub fn find(tags: &[String], prefix: &str) -> Option<Self> {
        let found = pairs(tags, prefix).filter_map(|(key, value)| {
            let value = if key == KEY {
                boolean(value).ok_or_else(|| "the value must be true or false".to_owned())
            } else if resembles_key(&key) && boolean(value) != Some(false) {
                Err(format!("unknown key: did you mean `{prefix}{KEY}`?"))
            } else {
                return None;
            };
            let key = format!("{prefix}{key}");
            Some(Self { key, value })
        });
        found.max_by_key(|tag| (tag.value.is_err(), tag.value == Ok(true)))
    }

    /// Applies the tag to all the routes of an instance, in whichever dialect they are.
    pub fn apply(self, parsed: &mut InstanceTags) {
        let connect = self.value != Ok(false);
        parsed.connect = Some(connect);
        for route in &mut parsed.routes {
            route.forwarding.connect |= connect;
            if self.value.is_err() || (connect && route.matcher.udp) {
                route.action = Action::Shut;
            }
        }
        if self.value == Ok(true) && parsed.routes.iter().any(|route| route.matcher.udp) {
            let cause = "Consul Connect carries no UDP, so the UDP routes stay shut";
            parsed.report_error_unlimited(&self.key, cause.into());
        }
        if let Err(cause) = self.value {
            let outcome = "the routes stay shut, since they may be meant for Consul Connect";
            parsed.report_error_unlimited(&self.key, format!("{cause} ({outcome})"));
        }
    }
}

/// The value of a boolean tag such as `enable`, if it is there and valid.
pub(crate) fn flag(tags: &[String], prefix: &str, wanted: &str) -> Option<bool> {
    let (_, value) = pairs(tags, prefix).find(|(key, _)| key == wanted)?;
    boolean(value)
}

/// The key, in lower case and without `prefix`, and the value of each of Traefik's tags.
fn pairs<'a>(tags: &'a [String], prefix: &'a str) -> impl Iterator<Item = (String, &'a str)> {
    tags.iter().filter_map(move |tag| {
        let (key, value) = tag.split_once('=').unwrap_or((tag, ""));
        let key = key.trim().to_ascii_lowercase();
        Some((key.strip_prefix(prefix)?.to_owned(), value.trim()))
    })
}

/// Keys of routers, services and middlewares have more parts, and may hold any name.
fn resembles_key(key: &str) -> bool {
    let last = key.split_once('.').map_or(key, |(_, rest)| rest);
    let is_near = !last.contains('.') && closest(last, &["connect"]).is_some();
    is_near || key.replace('.', "") == KEY.replace('.', "")
}
