//! Parses users and their password hashes, as `htpasswd` writes them.
//!
//! The `basic_auth` filter and Traefik's `basicauth` both use this. It checks only the form of a
//! hash; the proxy verifies passwords.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use crate::Secret;

/// Matches the hashes that `htpasswd` writes with `-B`, `-m` and `-s`.
static PASSWORD_HASH: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(\$2[abxy]\$(0[4-9]|[12][0-9]|3[01])\$[./0-9A-Za-z]{53}|\$apr1\$[!-#%-~]{0,8}\$[./0-9A-Za-z]{22}|\{SHA\}[+/0-9A-Za-z]{27}=)$")
        .expect("a valid pattern")
});

/// The highest cost that `htpasswd -C` accepts. Each step doubles the time that a login takes.
const MAX_BCRYPT_COST: u32 = 17;

/// The hash of each user's password.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct Htpasswd(pub BTreeMap<String, Secret>);

impl Htpasswd {
    /// The lines that are neither empty nor comments, with their numbers.
    pub(crate) fn entries(text: &str) -> impl Iterator<Item = (usize, &str)> {
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
        lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
    }

    /// Parses `USER:HASH`. Returns `None` if the hash is of no supported kind.
    pub(crate) fn user(entry: &str) -> Option<(String, Secret)> {
        // A third field is a comment.
        let mut fields = entry.split(':').map(str::trim);
        fields
            .next()
            .zip(fields.next())
            .filter(|(_, hash)| PASSWORD_HASH.is_match(hash))
            .and_then(|(user, hash)| Some((user.to_owned(), Secret::new(hash)?)))
    }

    /// Parses the `users` of a `basic_auth` table. No error quotes an entry, which may be a password.
    pub(crate) fn listed(entries: &[String]) -> Result<Self, String> {
        let user = |(number, entry): (usize, &String)| {
            Self::user(entry).ok_or_else(|| {
                format!("item {number} of `users` is not USER:HASH with bcrypt, $apr1$ or {{SHA}}; write it with `htpasswd -nB`")
            })
        };
        let users = (1..).zip(entries).map(user);
        Self(users.collect::<Result<_, _>>()?).within_cost("`users`")
    }

    fn within_cost(self, origin: impl std::fmt::Display) -> Result<Self, String> {
        match self.bcrypt_cost() {
            0..=MAX_BCRYPT_COST => Ok(self),
            cost => Err(format!(
                "{origin} has a bcrypt hash of cost {cost}, and the limit is {MAX_BCRYPT_COST}"
            )),
        }
    }

    /// The highest cost among the bcrypt hashes, or 0 if there is none.
    pub(crate) fn bcrypt_cost(&self) -> u32 {
        let cost = |hash: &Secret| {
            let after_version = hash.reveal().strip_prefix("$2")?;
            after_version.split('$').nth(1)?.parse().ok()
        };
        self.0.values().filter_map(cost).max().unwrap_or(0)
    }
}

impl TryFrom<PathBuf> for Htpasswd {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        let name = path.display();
        let text = std::fs::read_to_string(&path)
            .map_err(|cause| format!("cannot read {name}: {cause}"))?;
        let user = |(number, line)| {
            Self::user(line).ok_or_else(|| {
                format!("{name}:{number} is not USER:HASH with bcrypt, $apr1$ or {{SHA}}; write it with `htpasswd -B`")
            })
        };
        let users = Self::entries(&text).map(user);
        Self(users.collect::<Result<_, _>>()?).within_cost(&name)
    }
}
