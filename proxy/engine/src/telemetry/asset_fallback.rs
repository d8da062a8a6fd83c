//! How the search for an asset on a service's other versions ended, for metrics and the access log.

use serde::{Serialize, Serializer};

/// The end of one search.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AssetOutcome {
    Found,
    /// No version that may be asked has the asset.
    Missing,
    /// The asset was not found, and some instance gave no answer or a server error.
    Failed,
    /// No instance was asked, because too many searches have found nothing.
    OverBudget,
}

impl AssetOutcome {
    pub const ALL: [Self; 4] = [Self::Found, Self::Missing, Self::Failed, Self::OverBudget];

    pub fn name(self) -> &'static str {
        match self {
            Self::Found => "found",
            Self::Missing => "missing",
            Self::Failed => "failed",
            Self::OverBudget => "over_budget",
        }
    }
}

impl Serialize for AssetOutcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// One search, as the access log shows it.
#[derive(Debug, Serialize)]
pub struct AssetFallback {
    pub outcome: AssetOutcome,
    /// The instance that answered 404.
    pub first_instance: String,
    /// How many other instances were asked.
    pub attempts: u32,
}
