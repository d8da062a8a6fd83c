//! Finds the likely reasons why a request has no route, or only a broader one than was meant.
//!
//! The route table holds only what works, so this looks at what is not in it: tags that were
//! refused, tags of a dialect that is off, and services that have left.

use std::time::Duration;

use tagway_config::{Dialect, InstanceTags, Matcher, RoutingSettings, strip_path_prefix};
use tagway_discovery::Feed;
use tagway_engine::routing::Request;

use crate::clock;
use crate::control::{Departure, Departures, ServiceInstance, Snapshot};

const MAX_CAUSES: usize = 5;

/// One sentence for each likely cause.
pub fn likely_causes(
    request: &Request<'_>,
    snapshot: &Snapshot,
    departures: &Departures,
    feed: &Feed,
) -> Vec<String> {
    let settings = &snapshot.config.routing;
    let departure = departures.find(request, &snapshot.table);
    let mut causes = Vec::from_iter(departure.map(|it| describe_departure(&it)));

    // Where some route matches, only a tag that covers the path too could have been meant.
    let wanted = Wanted {
        request,
        settings,
        needs_path: snapshot.table.find(request).is_some(),
    };
    for service in snapshot.services.values() {
        let mut instances = service.instances.iter();
        if let Some(refusal) = instances.find_map(|it| wanted.refusal_on(it)) {
            let name = &service.name;
            causes.push(format!(
                "The service {name} asks for this route, but does not get it: {refusal}."
            ));
        }
    }
    for (service, dialect, tags) in feed.unread_tags() {
        let is_of_dialect = |tag: &&String| dialect.is_used_by(std::slice::from_ref(tag), settings);
        // Traefik gives a service that has no rule the host of its own name.
        let is_default_host =
            dialect == Dialect::Traefik && request.host.split('.').next() == Some(&service);
        let mut of_dialect = tags.iter().filter(is_of_dialect);
        if of_dialect.any(|tag| wanted.is_named_by(tag)) || (is_default_host && !wanted.needs_path)
        {
            let advice = dialect.advice_when_off(settings);
            causes.push(format!(
                "The service {service} asks for this route in {dialect} tags, which tagway is not reading: {advice}."
            ));
        }
    }
    causes.dedup();
    causes.truncate(MAX_CAUSES);
    causes
}

fn describe_departure(departure: &Departure) -> String {
    let age = Duration::from_secs((clock::now() - departure.at).as_secs());
    format!(
        "The service {} had this route, until its last instance left the catalog at {} ({} ago).",
        departure.service,
        departure.time_text(),
        humantime::format_duration(age)
    )
}

/// The request that is explained, as a test of tags.
struct Wanted<'a> {
    request: &'a Request<'a>,
    settings: &'a RoutingSettings,
    /// A tag must cover the request's path, and not only its host.
    needs_path: bool,
}

impl Wanted<'_> {
    /// Why `instance` has no route for the request, if one of its tags asks for one.
    fn refusal_on(&self, instance: &ServiceInstance) -> Option<String> {
        let refusal = instance.first_refusal()?;
        let tags = instance.registration.tags.iter();
        let naming: Vec<_> = tags.filter(|tag| self.is_named_by(tag)).cloned().collect();
        // Each of tagway's own tags stands alone, so the one at fault is known exactly.
        let own = InstanceTags::parse(&naming, &self.settings.known);
        if let Some(error) = own.errors.first() {
            return Some(error.to_string());
        }
        // A route of another dialect spans several tags, and any of them may be at fault.
        let is_read = |dialect: &Dialect| dialect.is_used_by(&naming, self.settings);
        let is_ranked_for_host =
            |matcher: &Matcher| matcher.ranked.is_some() && matcher.host.matches(self.request.host);
        let mut matchers = instance.routes.iter().map(|route| &route.matcher);
        let lacks_route = !matchers.any(is_ranked_for_host);
        (self.settings.dialects.iter().any(is_read) && lacks_route).then_some(refusal)
    }

    /// Whether `tag`, which need not be valid, seems to ask for the request's host or path.
    fn is_named_by(&self, tag: &str) -> bool {
        let tag = tag.trim().to_ascii_lowercase();
        let fabio_prefix = Dialect::Fabio.prefix(self.settings);
        let after_key = tag.split_once('=').map(|(_, value)| value);
        let Some(value) = tag.strip_prefix(&fabio_prefix).or(after_key) else {
            return false;
        };
        // Options follow the route, and their values may look like hosts and paths too.
        let route = value.split('=').next().unwrap_or_default();
        let route = route.replace("https://", "").replace("http://", "");
        let is_in_word = |c: char| c.is_ascii_alphanumeric() || "./-_*".contains(c);
        let (mut hosts, mut paths) = (Vec::new(), Vec::new());
        for word in route.split(|c| !is_in_word(c)) {
            let (host, path) = word.split_at(word.find('/').unwrap_or(word.len()));
            if host.contains('.') || (!host.is_empty() && host == self.request.host) {
                hosts.extend(Matcher::parse(host).map(|matcher| matcher.host));
            }
            if !path.is_empty() {
                paths.push(path.trim_end_matches(['*', '/']));
            }
        }
        let path = self.request.path.to_ascii_lowercase();
        let covers_path = paths
            .iter()
            .any(|it| strip_path_prefix(&path, it).is_some());
        if hosts.is_empty() {
            return covers_path;
        }
        let covers_host = hosts.iter().any(|host| host.matches(self.request.host));
        covers_host && (covers_path || paths.is_empty() || !self.needs_path)
    }
}
