//! Serves `/v1/history`, and gives the history the problems to follow.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::extract::{self, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures::stream;
use serde::{Deserialize, Serialize};
use tagway_config::parse_duration;
use utoipa::{IntoParams, ToSchema};

use super::{Admin, ApiError, Caller, Shared};
use crate::history::{Answer, Event, OpenProblems, Query, TrafficView, Trail};

/// What has happened, oldest first.
#[derive(Deserialize, ToSchema)]
pub struct HistoryView {
    pub events: Vec<Event>,
    /// The periods that had requests. The last may still be under way.
    pub traffic: Vec<TrafficView>,
    /// Sentences that say what the answer lacks, and why.
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct HistoryParams {
    /// Only this service, in any letter case. The service may have left.
    #[param(example = "shop")]
    service: Option<String>,
    /// How far to go back: a duration, or a time in RFC 3339 format.
    #[param(example = "15m")]
    since: Option<String>,
    /// The length of each period of traffic, which is rounded up to a multiple of 10 s.
    #[param(example = "1m")]
    step: Option<String>,
    /// The most events to return. The newest are kept.
    limit: Option<usize>,
}

/// Past events and traffic
#[utoipa::path(get, path = "/v1/history", tag = "reads", params(HistoryParams), responses(
    (status = 200, description = "What this replica has seen, and the audit trail of all replicas", body = HistoryView),
))]
pub async fn history(
    State(admin): Shared,
    caller: Caller,
    extract::Query(params): extract::Query<HistoryParams>,
) -> Result<impl IntoResponse, ApiError> {
    let query = params.into_query(caller, SystemTime::now())?;
    let (entries, warning) = admin.audit.entries().await;
    let trail = Trail { entries, warning };
    // Reading the problems records their latest changes.
    admin.open_problems();
    let answer = admin.history.clone().answer(query, trail).await;
    let json = [(header::CONTENT_TYPE, "application/json")];
    Ok((json, stream_as_json(answer)))
}

impl Admin {
    /// Returns the current problems, each with the time at which it began.
    pub(super) fn open_problems(&self) -> OpenProblems {
        let list = || self.problems(&self.snapshots.load());
        self.history.track_problems(list)
    }

    /// Records the history until the task is dropped.
    pub async fn record_history(self: Arc<Self>) {
        let list = || self.problems(&self.snapshots.load());
        self.history.keep_recording(list).await;
    }
}

impl HistoryParams {
    fn into_query(self, caller: Caller, now: SystemTime) -> Result<Query, ApiError> {
        let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
        let since = match given(self.since) {
            Some(text) => parse_since(&text, now).map_err(ApiError::invalid)?,
            None => UNIX_EPOCH,
        };
        let since = since.duration_since(UNIX_EPOCH).unwrap_or_default();
        let step = given(self.step).map(|text| parse_duration(&text));
        let bad_step = |cause| ApiError::invalid(format!("step: {cause}"));
        let service = given(self.service).map(|name| name.trim().to_lowercase());
        if let Some(service) = service.as_ref().filter(|it| !caller.may_see(it)) {
            let cause = format!(
                "the token {:?} is not for the service {service:?}",
                caller.name
            );
            return Err(ApiError::new(StatusCode::FORBIDDEN, cause));
        }
        let is_wanted = move |name: &str| match &service {
            Some(service) => service == name,
            None => caller.may_see(name),
        };
        Ok(Query {
            is_wanted: Box::new(is_wanted),
            since: since.as_millis() as u64,
            step: step.transpose().map_err(bad_step)?,
            limit: self.limit,
        })
    }
}

fn parse_since(text: &str, now: SystemTime) -> Result<SystemTime, String> {
    if let Ok(duration) = parse_duration(text) {
        return Ok(now - duration);
    }
    parse_time(&text.trim().to_uppercase()).ok_or_else(|| {
        format!(
            "since: {text:?} is neither a duration of at most a year, such as 15m, nor a time such as 2026-01-31T09:30:00Z"
        )
    })
}

/// Parses an RFC 3339 time. `humantime` reads only UTC, so an offset is applied here.
fn parse_time(text: &str) -> Option<SystemTime> {
    if !text.is_ascii() {
        return None;
    }
    if text.ends_with('Z') {
        return humantime::parse_rfc3339(text).ok();
    }
    let (local, offset) = text.split_at(text.len().checked_sub("+00:00".len())?);
    let local = humantime::parse_rfc3339(&format!("{local}Z")).ok()?;
    let (sign, offset) = offset.split_at(1);
    let (hours, minutes) = offset.split_once(':')?;
    let minutes = hours.parse::<u64>().ok()? * 60 + minutes.parse::<u64>().ok()?;
    let offset = Duration::from_secs(minutes * 60);
    match sign {
        // A plus sign that was not escaped in the URL arrives as a space.
        "+" | " " => local.checked_sub(offset),
        "-" => local.checked_add(offset),
        _ => None,
    }
}

/// Sends a [`HistoryView`] item by item, since the whole of it may take megabytes.
fn stream_as_json(answer: Answer) -> Body {
    let parts = json_array("{\"events\":[", answer.events.into_iter())
        .chain(json_array("],\"traffic\":[", answer.traffic))
        .chain(json_array("],\"warnings\":[", answer.warnings.into_iter()))
        .chain([Ok("]}".into())]);
    Body::from_stream(stream::iter(parts))
}

/// Returns `opening`, and then the items with commas between them.
fn json_array(
    opening: &'static str,
    items: impl Iterator<Item = impl Serialize>,
) -> impl Iterator<Item = serde_json::Result<Vec<u8>>> {
    let items = items.enumerate().map(|(index, item)| {
        let mut part = Vec::from(if index == 0 { "" } else { "," });
        serde_json::to_writer(&mut part, &item).map(|()| part)
    });
    std::iter::once(Ok(opening.into())).chain(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn since_is_a_duration_or_a_time_in_any_zone() {
        let now = UNIX_EPOCH + Duration::from_secs(7200);
        for text in [
            " 1H\n",
            "1970-01-01t01:00:00.000z",
            "1970-01-01T03:30:00+02:30",
            "1970-01-01T03:30:00 02:30",
            "1970-01-01T00:00:00-01:00",
        ] {
            let expected = UNIX_EPOCH + Duration::from_secs(3600);
            assert_eq!(parse_since(text, now), Ok(expected), "{text}");
        }
        for text in [
            "15",
            "-5m",
            "yesterday",
            "2y",
            "ééééé",
            "1970-01-01T01:00:00",
        ] {
            assert!(parse_since(text, now).is_err(), "{text}");
        }
    }
}
