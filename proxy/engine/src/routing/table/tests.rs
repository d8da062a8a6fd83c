//! Checks the indexed table against a linear search of all its routes.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tagway_config::{Config, Context, InstanceTags, Matcher, Overrides};

use super::*;

const HOSTS: &[&str] = &["", "a.com", "*.a.com", "b.a.com"];
const PATHS: &[&str] = &["/", "/a", "/ab", "/a/b", "/a/b/", "/b", "/a%2Fb", "/a/bc"];
const LISTENERS: &[&str] = &["web", "other"];

/// The routes that one dialect makes of a host and two paths.
fn matchers(kind: usize, host: &str, [one, other]: [&str; 2]) -> Vec<Matcher> {
    let router = |rule: String| {
        let host = (!host.is_empty() && !host.contains('*')).then(|| format!("Host(`{host}`) && "));
        format!(
            "traefik.http.routers.r.rule={}({rule})",
            host.unwrap_or_default()
        )
    };
    let tag = match kind {
        0 => format!("tagway.route={host}{}", one.trim_end_matches("%2Fb")),
        1 => format!("urlprefix-{host}{one}"),
        2 => router(format!("PathPrefix(`{one}`) || Path(`{other}`)")),
        3 => router(format!("PathPrefix(`{one}`) && !Path(`{other}`)")),
        _ => router(format!("PathRegexp(`^{one}`) && PathPrefix(`{other}`)")),
    };
    let config = Config::parse("", "tags = 'fabio,traefik'", &Overrides::default()).unwrap();
    let context = Context {
        service: "s",
        datacenter: "",
        settings: &config.routing,
        definitions: &Default::default(),
    };
    let tags = InstanceTags::read_all(&[tag, "traefik.enable=true".into()], &context);
    tags.routes.into_iter().map(|route| route.matcher).collect()
}

fn search<'k>(keys: &'k BTreeSet<RouteKey>, request: &Request<'_>) -> Option<&'k RouteKey> {
    let winner = |dialect: Option<Dialect>| {
        keys.iter()
            .filter(|key| key.dialect() == dialect && *key.listener == *request.listener)
            .filter(|key| request.matches(&key.matcher))
            .min_by_key(|key| key.precedence())
    };
    let dialects = [None].into_iter().chain(Dialect::ALL.map(Some));
    dialects
        .filter_map(winner)
        .min_by_key(|key| Reverse(key.closeness()))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_index_finds_and_counts_what_a_search_would(
        declared in prop::collection::vec((0..5usize, select(HOSTS), [select(PATHS), select(PATHS)]), 1..12),
        edits in prop::collection::vec(any::<(prop::sample::Index, bool, u8)>(), 40),
    ) {
        let declared: Vec<_> = declared.into_iter()
            .flat_map(|(kind, host, paths)| matchers(kind, host, paths))
            .collect();
        let (mut table, mut keys) = (Table::default(), BTreeSet::new());
        for (which, listener, action) in edits {
            let listener = LISTENERS[usize::from(listener)].into();
            let key = RouteKey { matcher: which.get(&declared).clone(), listener };
            let stays = action % 3 != 0;
            table.set(&key, stays.then(|| Route { key: key.clone(), targets: Vec::new() }));
            _ = if stays { keys.insert(key) } else { keys.remove(&key) };
            let matchers: BTreeSet<_> = keys.iter().map(|key| &key.matcher).collect();
            prop_assert_eq!(table.route_count(), matchers.len());
        }
        prop_assert_eq!(table.routes().count(), keys.len());
        for host in ["a.com", "b.a.com", "c.b.a.com", "c.org"] {
            for path in PATHS.iter().chain(&["/abc", "/a%2fb/c", "/a/b/c", "/é"]) {
                let headers = tagway_wire::Headers::default();
                let request = Request { listener: LISTENERS[0], ..Request::sample(host, path, &headers) };
                let found = table.find(&request).map(|route| &route.key);
                prop_assert_eq!(found, search(&keys, &request), "{}{}", host, path);
            }
        }
    }
}
