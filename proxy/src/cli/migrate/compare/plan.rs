//! Decides which samples go to a pair of proxies, and finds the routes that no sample reaches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tagway_config::Matcher;
use tagway_engine::routing::{Request, Route};
use tagway_wire::Headers;

use super::client::Pair;
use super::samples::{self, Obstacles, Sample};
use crate::control::Snapshot;

/// How many of one route's samples get near misses.
const MAX_VARIED_SAMPLES: usize = 8;
/// The kinds of problem for which tagway may leave a route out.
const REFUSALS: [&str; 2] = ["bad-tag", "bad-setting"];

/// A sample, with the route that it is listed under.
pub struct Question {
    pub sample: Sample,
    /// The route that tagway would take, or else the route that the sample is a near miss of.
    pub route: String,
    /// Whether some route takes the sample.
    pub is_routed: bool,
}

/// The samples of every route.
pub struct Plan<'s> {
    snapshot: &'s Snapshot,
    routes: BTreeMap<&'s Matcher, SampledRoute<'s>>,
    /// The routes that take one of the samples handed out so far.
    reached: BTreeSet<&'s Matcher>,
    /// The listeners of the pairs so far.
    listeners: BTreeSet<String>,
}

struct SampledRoute<'s> {
    listeners: BTreeSet<&'s str>,
    samples: Vec<Sample>,
    obstacles: Obstacles,
}

impl<'s> Plan<'s> {
    pub fn new(snapshot: &'s Snapshot) -> Self {
        let mut routes = BTreeMap::new();
        for route in snapshot.table.routes() {
            let matcher = &route.key.matcher;
            let entry = routes.entry(matcher);
            let sampled = entry.or_insert_with(|| SampledRoute::new(matcher));
            sampled.listeners.insert(&*route.key.listener);
        }
        Self {
            snapshot,
            routes,
            reached: BTreeSet::new(),
            listeners: BTreeSet::new(),
        }
    }

    /// The listeners that a pair's URLs lead to: the one with a URL's port, or else all that have
    /// the URLs' scheme.
    pub fn listeners_of(&self, pair: &Pair) -> Vec<String> {
        let all = self.snapshot.config.startup.listeners.iter();
        let of_scheme: Vec<_> = all
            .filter(|it| it.serves_http() && it.tls == pair.is_tls())
            .collect();
        let with_port = |port| of_scheme.iter().find(|it| it.address.port() == port);
        match with_port(pair.new.port()).or(with_port(pair.old.port())) {
            Some(listener) => vec![listener.name.clone()],
            None => of_scheme.iter().map(|it| it.name.clone()).collect(),
        }
    }

    /// Returns the questions for a pair. Near misses come last, so that a run that is cut short has
    /// tried as many routes as it could.
    ///
    /// A route on other listeners is asked for too, without near misses. Both proxies should then
    /// redirect it or refuse it.
    pub fn questions(&mut self, pair: &Pair) -> Vec<Question> {
        let listeners = self.listeners_of(pair);
        let (mut samples, mut misses) = (Vec::new(), Vec::new());
        for (&matcher, route) in &self.routes {
            let own = listeners.iter().find(|it| route.listeners.contains(&***it));
            let listener = own.or(listeners.first()).map_or("", String::as_str);
            let from_route = |sample| (sample, Some(matcher), listener);
            samples.extend(route.samples.iter().cloned().map(from_route));
            if own.is_some() {
                let varied = route.samples.iter().take(MAX_VARIED_SAMPLES);
                misses.extend(varied.flat_map(Sample::near_misses).map(from_route));
            }
        }
        let first = listeners.first().map_or("", String::as_str);
        samples.push((Sample::for_no_route(), None, first));

        let (mut questions, mut seen) = (Vec::new(), BTreeSet::new());
        for (sample, origin, listener) in samples.into_iter().chain(misses) {
            let taken = self.route_for(&sample, pair, listener);
            let taken = taken.map(|route| &route.key.matcher);
            self.reached.extend(taken);
            if seen.insert(sample.clone()) {
                let route = taken.or(origin).map(ToString::to_string);
                questions.push(Question {
                    sample,
                    route: route.unwrap_or_else(|| "(no route)".into()),
                    is_routed: taken.is_some(),
                });
            }
        }
        self.listeners.extend(listeners);
        questions
    }

    fn route_for(&self, sample: &Sample, pair: &Pair, listener: &str) -> Option<&'s Arc<Route>> {
        let mut headers = Headers::default();
        headers.append("Host", &sample.host);
        for (name, value) in &sample.headers {
            headers.append(&name.parse::<http::HeaderName>().ok()?, value);
        }
        let (url, host) = (sample.url_at(&pair.new.url), sample.host_name());
        let method = sample.method();
        self.snapshot.table.find(&Request {
            listener,
            query: url.query().unwrap_or_default().as_bytes(),
            https: pair.is_tls(),
            method: &method,
            ..Request::sample(&host, url.path(), &headers)
        })
    }

    /// The routes that the questions so far cover in part or not at all, each with the reason.
    pub fn gaps(&self) -> BTreeSet<(String, String)> {
        let mut gaps = BTreeSet::new();
        for (matcher, route) in &self.routes {
            let mut reasons: Vec<_> = route.obstacles.iter().map(|&it| it.to_owned()).collect();
            let is_listening = |name: &&str| self.listeners.contains(*name);
            if matcher.is_http() && !route.listeners.iter().any(is_listening) {
                let names = Vec::from_iter(route.listeners.iter().copied()).join(" or ");
                reasons = vec![format!("no --compare leads to its listener, {names}")];
            } else if reasons.is_empty() && !self.reached.contains(matcher) {
                reasons.push("no sample was found that takes it".into());
            }
            gaps.extend(reasons.into_iter().map(|it| (matcher.to_string(), it)));
        }
        // A refused route is not in the table, so only its problem tells of it.
        let problems = self.snapshot.problems();
        for problem in problems.filter(|it| REFUSALS.contains(&it.kind.as_str())) {
            let service = problem.service.as_deref().unwrap_or("the config");
            gaps.insert((format!("refused in {service}"), problem.message.clone()));
        }
        gaps
    }
}

impl SampledRoute<'_> {
    fn new(matcher: &Matcher) -> Self {
        let (mut samples, mut obstacles) = (Vec::new(), Obstacles::new());
        if matcher.tcp {
            obstacles.insert("it is a TCP route");
        } else if matcher.udp {
            obstacles.insert("it is a UDP route");
        } else {
            samples = samples::of_matcher(matcher, &mut obstacles);
        }
        Self {
            listeners: BTreeSet::new(),
            samples,
            obstacles,
        }
    }
}
