//! The names of pools, colors and roles, and percentages of traffic.
//!
//! An instance's tags put it in one pool, by its color and by whether it is a canary. A role (live,
//! last or stage) is a name that the service's policy points at a pool.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

use crate::text::{closest, unknown_name_error};

const MAX_COLORS: usize = 16;

/// The name of a pool: `stable`, `canary`, a color, or `<color>-canary`.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolName {
    color: Option<Arc<str>>,
    canary: bool,
}

impl PoolName {
    pub fn is_canary(&self) -> bool {
        self.canary
    }

    pub fn has_color(&self) -> bool {
        self.color.is_some()
    }

    /// Returns the canary pool of the same color, or its base pool if `canary` is false.
    pub fn with_canary(&self, canary: bool) -> Self {
        Self {
            color: self.color.clone(),
            canary,
        }
    }
}

impl fmt::Display for PoolName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.color, self.canary) {
            (None, false) => f.write_str("stable"),
            (None, true) => f.write_str("canary"),
            (Some(color), false) => f.write_str(color),
            (Some(color), true) => write!(f, "{color}-canary"),
        }
    }
}

impl Serialize for PoolName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The part that a color plays in a blue-green deploy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The color that serves the traffic.
    Live,
    /// The color that was live before.
    Last,
    /// The color that the next promotion makes live.
    Stage,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Live, Self::Last, Self::Stage];

    pub fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::Last => "last",
            Self::Stage => "stage",
        }
    }

    /// The policy key that names this role's color.
    pub fn key(self) -> &'static str {
        match self {
            Self::Live => "color-live-pool",
            Self::Last => "color-last-pool",
            Self::Stage => "color-stage-pool",
        }
    }
}

/// A pool by its name, or by the role that the policy gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PoolRef {
    Pool(PoolName),
    Role(Role),
}

impl fmt::Display for PoolRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool(pool) => pool.fmt(f),
            Self::Role(role) => f.write_str(role.name()),
        }
    }
}

/// The tags that count as colors.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Colors(Vec<Arc<str>>);

impl Default for Colors {
    fn default() -> Self {
        Self(["blue", "green", "yellow"].map(Arc::from).into())
    }
}

impl Colors {
    /// The base pool of this color, if `word` is one.
    pub(crate) fn color(&self, word: &str) -> Option<PoolName> {
        let color = self.0.iter().find(|c| c.eq_ignore_ascii_case(word))?;
        Some(PoolName {
            color: Some(color.clone()),
            canary: false,
        })
    }

    /// Parses the name of a pool that can hold a role: a color, or `stable`.
    pub fn base_pool(&self, word: &str) -> Result<PoolName, String> {
        let pool = self.pool(word).ok().filter(|pool| !pool.is_canary());
        pool.ok_or_else(|| unknown_name_error("color", word.trim(), &self.names()))
    }

    /// Parses the name of a pool, in any letter case.
    pub fn pool(&self, word: &str) -> Result<PoolName, String> {
        let word = word.trim().to_ascii_lowercase();
        let pool = match (word.as_str(), word.strip_suffix("-canary")) {
            ("stable", _) => Some(PoolName::default()),
            ("canary", _) => Some(PoolName::default().with_canary(true)),
            (_, Some(color)) => self.color(color).map(|pool| pool.with_canary(true)),
            (color, None) => self.color(color),
        };
        pool.ok_or_else(|| {
            let known = [self.names(), vec!["stable", "canary", "COLOR-canary"]].concat();
            unknown_name_error("pool", &word, &known)
        })
    }

    /// Parses the name of a role or a pool, in any letter case.
    pub fn pool_or_role(&self, word: &str) -> Result<PoolRef, String> {
        let named = |role: &Role| role.name().eq_ignore_ascii_case(word.trim());
        if let Some(role) = Role::ALL.into_iter().find(named) {
            return Ok(PoolRef::Role(role));
        }
        let roles = Role::ALL.map(Role::name);
        self.pool(word)
            .map(PoolRef::Pool)
            .map_err(|error| match closest(word, &roles) {
                Some(_) => unknown_name_error("pool", word, &roles),
                None => error,
            })
    }

    fn names(&self) -> Vec<&str> {
        self.0.iter().map(AsRef::as_ref).collect()
    }
}

impl TryFrom<Vec<String>> for Colors {
    type Error = String;

    fn try_from(words: Vec<String>) -> Result<Self, String> {
        if words.len() > MAX_COLORS {
            return Err(format!("at most {MAX_COLORS} colors are allowed"));
        }
        let color = |word: &String| {
            let word = word.trim().to_ascii_lowercase();
            crate::check_name(&word)?;
            let reserved = ["stable", "canary", "live", "last", "stage"];
            if reserved.contains(&word.as_str()) || word.ends_with("-canary") {
                return Err(format!("{word:?} already names a pool or a role"));
            }
            Ok(Arc::from(word))
        };
        words.iter().map(color).collect::<Result<_, _>>().map(Self)
    }
}

/// A percentage from 0 to 100, in steps of 0.01.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Percent(u16);

/// Reads a number, or text such as `"10%"`.
impl<'de> Deserialize<'de> for Percent {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let percent = match toml::Value::deserialize(from)? {
            toml::Value::Integer(number) => Self::try_from(number as f64),
            toml::Value::Float(number) => Self::try_from(number),
            toml::Value::String(text) => text.parse(),
            _ => Err("write a percentage from 0 to 100".into()),
        };
        percent.map_err(serde::de::Error::custom)
    }
}

impl Percent {
    /// One hundred percent.
    pub const ALL: Self = Self(10_000);

    pub(crate) const fn hundredths(count: u16) -> Self {
        Self(count)
    }

    /// The percentage as a number from 0 to 100.
    pub fn number(self) -> f64 {
        f64::from(self.0) / 100.0
    }

    /// The percentage as a number from 0 to 1.
    pub fn fraction(self) -> f64 {
        f64::from(self.0) / 10_000.0
    }
}

impl TryFrom<f64> for Percent {
    type Error = String;

    fn try_from(percent: f64) -> Result<Self, String> {
        if !(0.0..=100.0).contains(&percent) {
            return Err(format!("{percent} is not a percentage from 0 to 100"));
        }
        Ok(Self((percent * 100.0).round() as u16))
    }
}

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().trim_end_matches('%').trim_end().parse::<f64>();
        number
            .map_err(|_| format!("{text:?} is not a percentage from 0 to 100"))?
            .try_into()
    }
}
