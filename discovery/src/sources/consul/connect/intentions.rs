//! Asks Consul whether intentions let one service connect to another, and which one does not.
//!
//! The destination enforces intentions. tagway asks only in order to tell the operator.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::api::{ApiError, or_default};
use crate::sources::consul::client::Client;

/// The reason why the mesh refuses a connection.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Denial {
    /// The source and destination of the intention that denies, either of which may be `*`. `None`
    /// if no intention is known to match, and so the default is to deny.
    pub intention: Option<(String, String)>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CheckResult {
    allowed: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Intention {
    source_name: String,
    /// Set if the source is in a peered cluster, and so is not tagway.
    source_peer: String,
    destination_name: String,
    /// The rules for HTTP requests, which an intention may have in place of an action.
    #[serde(deserialize_with = "or_default")]
    permissions: Vec<IgnoredAny>,
}

pub(super) async fn denial(
    client: &Client,
    source: &str,
    destination: &str,
) -> Result<Option<Denial>, ApiError> {
    let mut url = client.url(["connect", "intentions", "check"]);
    url.query_pairs_mut()
        .append_pair("source", source)
        .append_pair("destination", destination);
    if client.fetch(url).await?.json::<CheckResult>()?.allowed {
        return Ok(None);
    }
    // A token may be allowed to check intentions, but not to read them.
    let matching = matching(client, destination).await.unwrap_or_default();
    Ok(denial_among(matching, source))
}

/// The intentions that apply to `destination`, in order of precedence.
async fn matching(client: &Client, destination: &str) -> Result<Vec<Intention>, ApiError> {
    let mut url = client.url(["connect", "intentions", "match"]);
    url.query_pairs_mut()
        .append_pair("by", "destination")
        .append_pair("name", destination);
    let by_name: BTreeMap<String, Vec<Intention>> = client.fetch(url).await?.json()?;
    Ok(by_name.into_values().flatten().collect())
}

/// Explains a check that has failed. Consul fails the check for every intention with HTTP
/// permissions, although such an intention lets the connection in.
fn denial_among(intentions: Vec<Intention>, source: &str) -> Option<Denial> {
    let applies = |it: &Intention| {
        it.source_peer.is_empty() && (it.source_name == source || it.source_name == "*")
    };
    let deciding = intentions.into_iter().find(applies);
    if deciding
        .as_ref()
        .is_some_and(|it| !it.permissions.is_empty())
    {
        return None;
    }
    let intention = deciding.map(|it| (it.source_name, it.destination_name));
    Some(Denial { intention })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_intention_with_http_permissions_denies_no_connection() {
        let denial = |source| {
            let intentions = json!([
                {"SourceName": "edge", "DestinationName": "shop", "Permissions": [{"Action": "allow"}]},
                {"SourceName": "*", "DestinationName": "shop", "Action": "deny", "Permissions": null},
            ]);
            denial_among(serde_json::from_value(intentions).unwrap(), source)
        };
        assert_eq!(denial("edge"), None);
        let wildcard = Some(("*".to_owned(), "shop".to_owned()));
        assert_eq!(denial("other").unwrap().intention, wildcard);
    }
}
