//! Gives tagway's own error replies an HTML page, for clients that ask for HTML.
//!
//! The page is the operator's from `error_pages`, or else the built-in one. Only the body and its
//! type change, so headers such as `WWW-Authenticate` and `Proxy-Status` stay.

use std::borrow::Cow;

use tagway_config::ErrorPages;
use tagway_wire::{Headers, RequestHead};

use super::grpc;
use crate::exchange::Exchange;
use crate::reply::LocalReply;
use crate::telemetry::Cause;

const BUILT_IN: &str = include_str!("error_page.html");

/// Returns `reply` with a page as its body, if it reports an error of tagway's to a browser.
pub fn for_browsers(
    exchange: &Exchange<'_>,
    request: &RequestHead,
    reply: LocalReply,
) -> LocalReply {
    if reply.error.is_none() || !accepts_html(&request.headers) || grpc::is_call(request) {
        return reply;
    }
    // An `errors` filter has put its own page in the reply.
    if exchange.summary.error_page == Some(Ok(())) {
        return reply;
    }
    let has_no_route_page = exchange.config().routing.fabio.no_route_html.is_some();
    if has_no_route_page && reply.cause == Some(Cause::NoRoute) {
        return reply;
    }
    let status = reply.head.status.as_u16();
    let is_maintenance = reply.cause == Some(Cause::Maintenance);
    let page = match exchange.config().error_pages.find(status, is_maintenance) {
        Some(page) => Cow::Borrowed(page),
        None => Cow::Owned(built_in(status, is_maintenance)),
    };
    let reason = reply.head.status.canonical_reason().unwrap_or("Error");
    let request_id = String::from_utf8_lossy(exchange.client.request_id.as_ref());
    let body = ErrorPages::fill(&page, status, reason, &request_id);
    reply
        .with_header("Vary", "Accept")
        .with_body("text/html; charset=utf-8", body)
}

/// The built-in page speaks to a visitor. The cause is for operators, and is in `Proxy-Status`.
fn built_in(status: u16, is_maintenance: bool) -> String {
    let (heading, advice) = match status {
        _ if is_maintenance => ("Down for maintenance", "Please come back a little later."),
        401 => ("Please log in", "This page needs a user name and password."),
        403 => ("Access denied", "You do not have access to this page."),
        404 => ("Page not found", "Please check the address."),
        413 => ("Too much data", "Please try again with a smaller upload."),
        429 => ("Too many requests", "Please wait a moment, and try again."),
        400..500 => ("The request failed", "Please check it, and try again."),
        _ => ("This page is unavailable", "Please try again in a moment."),
    };
    BUILT_IN
        .replace("{{heading}}", heading)
        .replace("{{advice}}", advice)
}

/// Whether `Accept` names HTML, and likes it no less than the plain text that it would replace.
/// A wildcard does not name it, since nearly every program sends one.
fn accepts_html(headers: &Headers) -> bool {
    let weight = |media_range| weight_of(media_range, headers);
    let Some(html) = weight("text/html") else {
        return false;
    };
    // The most specific range decides (RFC 9110, section 12.5.1).
    let plain = ["text/plain", "text/*", "*/*"].into_iter().find_map(weight);
    html > 0.0 && html >= plain.unwrap_or(0.0)
}

/// The weight that `Accept` gives exactly this range. A weight that cannot be parsed counts as 0.
fn weight_of(media_range: &str, headers: &Headers) -> Option<f32> {
    headers.list("Accept").find_map(|item| {
        let mut parts = std::str::from_utf8(item).ok()?.split(';');
        if !parts.next()?.trim().eq_ignore_ascii_case(media_range) {
            return None;
        }
        let mut parameters = parts.filter_map(|part| part.split_once('='));
        let weight = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("q"));
        Some(weight.map_or(1.0, |(_, value)| value.trim().parse().unwrap_or(0.0)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn html_must_be_named_and_not_be_the_lesser_choice() {
        for (accept, expected) in [
            ("text/html,application/xml;q=0.9,*/*;q=0.8", true),
            ("application/json, TEXT/HTML; charset=utf-8; Q=0.5", true),
            ("text/plain, text/html", true),
            ("*/*", false),
            ("text/*", false),
            ("text/html;level=1;q=0", false),
            ("text/html;q=high", false),
            ("text/html;q=0.5, text/plain", false),
            ("text/html;q=0.5, */*", false),
            ("text/html-sandboxed", false),
        ] {
            let mut headers = Headers::default();
            headers.set("Accept", accept);
            assert_eq!(accepts_html(&headers), expected, "{accept}");
        }
    }
}
