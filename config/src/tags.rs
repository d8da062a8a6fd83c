//! Parses tagway's own tags on one instance.
//!
//! A bad tag gives an error, and the other tags still apply. A bad route tag that has a guard
//! becomes a shut route, since dropping it would hand its requests to a broader route. The
//! `dialect` module adds other proxies' tags to the same [`InstanceTags`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;

use crate::mask::{mask, mask_message};
use crate::registration::check_period;
use crate::route::{is_option, looks_like_guard, port_of};
use crate::text::{
    canonical_name, parse_duration, parse_option, split_list, split_words, unknown_name_error,
};
use crate::{
    Action, Check, Matcher, Note, Percent, PoolName, Probe, Protocol, RolloutPlan, RouteSpec,
    Vocabulary,
};

/// The prefix of tagway's own tags.
pub const TAG_PREFIX: &str = "tagway.";
const NAMES: [&str; 8] = [
    "route", "weight", "canary", "sticky", "check", "rollout", "assets", "proto",
];
const MAX_ASSET_PREFIXES: usize = 32;
pub(crate) const MAX_TAG_LEN: usize = 2048;
pub(crate) const MAX_ROUTES: usize = 256;
/// The limit on an instance's errors, and separately on its notes. Each can become a problem and a
/// log line.
pub(crate) const MAX_MESSAGES: usize = 100;
pub(crate) const MAX_WEIGHT: u32 = 1_000_000;

/// Everything that one instance's tags declare, with the errors found in them.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct InstanceTags {
    /// The pool that the color and `canary` tags put the instance in.
    pub pool: PoolName,
    pub routes: Vec<RouteSpec>,
    /// The value of `tagway.weight`.
    pub weight: Option<u32>,
    /// The lowest value of `tagway.canary`.
    pub canary_percent: Option<Percent>,
    pub sticky: Option<Sticky>,
    /// The health check that tagway runs on the instance.
    pub check: Option<Check>,
    /// The value of `tagway.proto`, for the routes that would otherwise be plain HTTP.
    pub protocol: Option<Protocol>,
    /// How a server in Traefik's files is reached and checked, even if no router leads to it.
    pub service_route: Option<Arc<RouteSpec>>,
    pub rollout: Option<RolloutPlan>,
    /// The value of Traefik's tag `consulcatalog.connect`.
    pub connect: Option<bool>,
    /// Whether a tag asks for the mesh in a way that tagway does not read, such as `tagway.connect`.
    has_stray_connect: bool,
    /// The path prefixes of `tagway.assets`, with no trailing slash.
    pub assets: BTreeSet<String>,
    /// Whether the instance is tagged `http`, which asks for color routes.
    http: bool,
    pub errors: Vec<TagError>,
    pub notes: BTreeSet<Note>,
    /// The definitions that the instance offers to other services.
    pub exports: BTreeMap<String, Vec<String>>,
    /// The keys of the definitions that the tags refer to, whether or not they were found.
    pub imports: BTreeSet<String>,
    /// The paths of the files that the tags name, whether or not they have been read.
    pub files: BTreeSet<String>,
}

/// A tag that was refused, and why. Credentials in both are masked.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("tag {tag:?}: {cause}")]
pub struct TagError {
    pub(crate) tag: String,
    pub(crate) cause: String,
    /// Whether the tag refers to something that no tag defines, and that another service may.
    pub(crate) lacks_definition: bool,
}

/// The part of a request that identifies a user, so that the user stays in one pool.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Sticky {
    Cookie(String),
    Header(HeaderName),
    Ip,
}

impl InstanceTags {
    /// Parses tagway's own tags, and no dialect's. Errors are collected in `errors`.
    pub fn parse(tags: &[String], known: &Vocabulary) -> Self {
        let mut parsed = Self::default();
        for tag in tags.iter().map(|tag| tag.trim()) {
            if let Err(cause) = parsed.read(tag, known) {
                parsed.report_error(tag, cause);
            }
        }
        parsed
    }

    /// Adds the routes of `--color-routes`, if the instance asks for them.
    pub fn add_color_routes(&mut self, service: &str) {
        if !self.http {
            return;
        }
        match RouteSpec::color_routes(service) {
            Ok(routes) => self.routes.extend(routes),
            Err(cause) => self.report_error("http", cause),
        }
    }

    /// Shuts the routes if a stray tag asks for the mesh. They would be served in plain text.
    pub(crate) fn shut_for_stray_connect(&mut self) {
        if self.has_stray_connect {
            let direct = self.routes.iter_mut().filter(|it| !it.forwarding.connect);
            direct.for_each(|route| route.action = Action::Shut);
        }
    }

    /// Records an error, unless the instance has too many. `tag` is shown to operators.
    pub(crate) fn report_error(&mut self, tag: &str, mut cause: String) {
        if self.errors.len() == MAX_MESSAGES {
            cause += &format!("; after {MAX_MESSAGES} errors, no more are listed");
        }
        if self.errors.len() <= MAX_MESSAGES {
            self.report_error_unlimited(tag, cause);
        }
    }

    /// Records an error, however many there are already.
    pub(crate) fn report_error_unlimited(&mut self, tag: &str, cause: String) {
        let (tag, cause) = (for_display(tag), mask_message(&cause, tag));
        self.errors.push(TagError {
            tag,
            cause,
            lacks_definition: false,
        });
    }

    fn read(&mut self, tag: &str, known: &Vocabulary) -> Result<(), String> {
        let (key, value) = tag.split_once('=').unzip();
        let key = canonical_name(key.unwrap_or(tag));
        let Some(name) = key.strip_prefix(TAG_PREFIX) else {
            return self.read_plain(tag, known);
        };
        if name == "connect" && value.is_none_or(|it| !it.trim().eq_ignore_ascii_case("false")) {
            self.has_stray_connect = true;
            return Err("write connect=true in each route's own tag (the routes stay shut)".into());
        }
        if !NAMES.contains(&name) {
            return Err(unknown_name_error("tag", name, &NAMES));
        }
        let value = value.ok_or_else(|| format!("write {key}=VALUE"))?.trim();
        match name {
            "route" => return self.read_route(tag, value, known),
            "weight" => self.weight = Some(weight(value)?),
            "sticky" => self.sticky = Some(sticky(value)?),
            "check" => self.check = Some(check(value)?),
            "proto" => match value.parse::<Protocol>()? {
                Protocol::Tcp => return Err("write proto=tcp in the route's own tag".into()),
                protocol => self.protocol = Some(protocol),
            },
            "assets" => self.read_assets(value)?,
            "canary" => {
                let percents = self.canary_percent.into_iter().chain([value.parse()?]);
                self.canary_percent = percents.min();
            }
            _ => self.rollout = Some(value.parse()?),
        }
        Ok(())
    }

    /// Reads a `tagway.assets` tag. Several such tags add up.
    fn read_assets(&mut self, value: &str) -> Result<(), String> {
        let words = split_list(value).flat_map(str::split_whitespace);
        let mut prefixes = words
            .map(asset_prefix)
            .collect::<Result<BTreeSet<_>, _>>()?;
        if prefixes.is_empty() {
            return Err("write tagway.assets=/PREFIX, with commas between several".into());
        }
        prefixes.extend(self.assets.iter().cloned());
        if prefixes.len() > MAX_ASSET_PREFIXES {
            return Err(format!(
                "an instance may list at most {MAX_ASSET_PREFIXES} prefixes"
            ));
        }
        self.assets = prefixes;
        Ok(())
    }

    /// Reads a tag without the `tagway.` prefix: `canary`, `http` or a color. Others are ignored.
    fn read_plain(&mut self, tag: &str, known: &Vocabulary) -> Result<(), String> {
        if tag.eq_ignore_ascii_case("canary") {
            self.pool = self.pool.with_canary(true);
        } else if tag.eq_ignore_ascii_case("http") {
            self.http = true;
        } else if let Some(color) = known.colors.color(tag) {
            let first = self.pool.with_canary(false);
            if first.has_color() && first != color {
                return Err(format!(
                    "an instance can have only one color, so this one stays {first}"
                ));
            }
            self.pool = color.with_canary(self.pool.is_canary());
        }
        Ok(())
    }

    /// Reads a `tagway.route` tag, and returns its first error.
    fn read_route(&mut self, tag: &str, value: &str, known: &Vocabulary) -> Result<(), String> {
        let mut errors = Vec::new();
        if self.routes.len() >= MAX_ROUTES {
            errors.push(too_many_routes());
        }
        if tag.len() > MAX_TAG_LEN {
            errors.push(format!("a tag may be at most {MAX_TAG_LEN} bytes long"));
        }
        // Even a tag that will be refused is read through, to learn whether it has a guard.
        let words = split_words(value).unwrap_or_else(|cause| {
            errors.push(cause);
            value.split_whitespace().map(String::from).collect()
        });
        let (target, options) = match words.split_first() {
            Some((target, options)) if parse_option(target).is_none() => (target.as_str(), options),
            _ => ("", words.as_slice()),
        };
        let mut guarded = false;
        for name in words.iter().flat_map(|word| joined_options(word)) {
            guarded |= looks_like_guard(&name);
            errors.push(format!("put a space before {name}=, and no , or ;"));
        }
        let has_trailing_separator = target.ends_with([',', ';']);
        if has_trailing_separator {
            errors.push(format!("remove the , or ; at the end of {target:?}"));
        }
        let matcher = match Matcher::parse(target) {
            Ok(matcher) if !guarded && !has_trailing_separator => matcher,
            parsed => {
                errors.extend(parsed.err());
                Matcher::best_guess(target).ok_or_else(|| errors.join("; "))?
            }
        };
        let mut route = RouteSpec {
            origin: mask(tag).chars().take(MAX_TAG_LEN).collect(),
            matcher,
            ..RouteSpec::default()
        };
        for word in options {
            let Some((name, value)) = parse_option(word) else {
                guarded |= looks_like_guard(&canonical_name(word));
                errors.push(format!("{word:?} is not OPTION=VALUE"));
                continue;
            };
            guarded |= looks_like_guard(&name);
            errors.extend(route.set(&name, value, known).err());
        }
        errors.extend(route.complete(port_of(target), known).err());
        let Some(cause) = errors.into_iter().next() else {
            self.routes.push(route);
            return Ok(());
        };
        if !guarded || (!route.matcher.is_http() && route.listeners.is_empty()) {
            return Err(format!("{cause} (the route is refused)"));
        }
        // Dropping the route would hand its requests to a broader one, past the guard.
        route.action = Action::Shut;
        self.routes.push(route);
        Err(format!(
            "{cause} (the route is refused, and stays shut since it has a guard)"
        ))
    }
}

pub(crate) fn too_many_routes() -> String {
    format!("an instance may declare at most {MAX_ROUTES} routes")
}

/// Masks a tag and truncates it for display. Masking comes first, since truncation could remove the
/// context that identifies a secret.
pub(crate) fn for_display(tag: &str) -> String {
    mask(tag).chars().take(200).collect()
}

/// Returns the names of options that are joined to a word by `,` or `;`, as in
/// `strip=/a,allow=::1`. They would otherwise be read as part of its value.
fn joined_options(word: &str) -> impl Iterator<Item = String> {
    word.split([',', ';'])
        .skip(1)
        .filter_map(|piece| Some(parse_option(piece)?.0))
        .filter(|name| is_option(name))
}

/// Parses one prefix of `tagway.assets`, as the path of a route is parsed.
fn asset_prefix(word: &str) -> Result<String, String> {
    if !word.starts_with('/') {
        return Err(format!("{word:?} does not start with /"));
    }
    Ok(Matcher::parse(word)?.path)
}

fn weight(value: &str) -> Result<u32, String> {
    value
        .parse()
        .ok()
        .filter(|weight| *weight <= MAX_WEIGHT)
        .ok_or_else(|| format!("the weight must be a whole number from 0 to {MAX_WEIGHT}"))
}

fn check(value: &str) -> Result<Check, String> {
    let words = split_words(value)?;
    let (path, options) = words.split_first().ok_or("write tagway.check=/PATH")?;
    let mut check = Check {
        probe: Probe::http(path)?,
        interval: Duration::from_secs(2),
        timeout: Duration::from_secs(2),
    };
    for word in options {
        let (name, value) =
            parse_option(word).ok_or_else(|| format!("{word:?} is not OPTION=VALUE"))?;
        let setting = match name.as_str() {
            "interval" => &mut check.interval,
            "timeout" => &mut check.timeout,
            _ => {
                return Err(unknown_name_error(
                    "option",
                    &name,
                    &["interval", "timeout"],
                ));
            }
        };
        *setting = parse_duration(value)?;
        check_period(&name, *setting)?;
    }
    Ok(check)
}

fn sticky(value: &str) -> Result<Sticky, String> {
    let (kind, name) = value.split_once(':').unwrap_or((value, ""));
    let name = name.trim();
    match (canonical_name(kind).as_str(), name.parse::<HeaderName>()) {
        ("ip", _) if name.is_empty() => Ok(Sticky::Ip),
        ("cookie", Ok(_)) => Ok(Sticky::Cookie(name.to_owned())),
        ("header", Ok(name)) => Ok(Sticky::Header(name)),
        _ => Err("write cookie:NAME, header:NAME or ip".into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(tags: &[&str]) -> InstanceTags {
        let tags: Vec<String> = tags.iter().map(|tag| tag.to_string()).collect();
        let mut parsed = InstanceTags::parse(&tags, &crate::Config::default().routing.known);
        parsed
            .routes
            .iter_mut()
            .for_each(|route| route.origin.clear());
        parsed
    }

    #[test]
    fn tags_as_people_type_them_read_like_clean_ones() {
        let clean = parse(&[
            "blue",
            "canary",
            "tagway.canary=10",
            "tagway.assets=/assets,/_next/static",
            "tagway.route=shop.example.com/api strip=/api if-method=GET,HEAD listener=web",
        ]);
        let typed = parse(&[
            "Canary ",
            " BLUE\r\n",
            "tagway.canary = 10 %",
            "Tagway.Assets = /_next/static/ , /assets/,",
            "Tagway.Route = Shop.Example.com.:8080/api/  Strip = /api/ if_method=head, get listener=Web\n",
        ]);
        assert_eq!(clean.errors, []);
        assert_eq!(clean.pool.to_string(), "blue-canary");
        assert_eq!(typed, clean);
    }

    #[test]
    fn a_bad_tag_names_its_cause_and_spares_the_others() {
        for (tag, cause) in [
            ("tagway.rout=a.com", "did you mean `route`"),
            ("tagway.route", "tagway.route=VALUE"),
            ("tagway.route=https://a.com", "without its scheme"),
            ("tagway.route=a.*.com", "not a host"),
            ("tagway.route=a.com/api/*", "plain prefix"),
            ("tagway.route=a.com stirp=/a", "did you mean `strip`"),
            ("tagway.route=a.com strip=a", "does not start with /"),
            ("tagway.route=a.com pool=stag", "did you mean `stage`"),
            ("tagway.route=a.com listener=intern", "unknown listener"),
            ("tagway.route=a.com timeout=5", "not a duration"),
            ("tagway.route=a.com redirect=200,/x", "300 to 399"),
            ("tagway.route=a.com/a,strip=/a", "space before strip="),
            ("tagway.route=a.com/a, strip=/a", "remove the , or ;"),
            ("tagway.check=health", "not a path"),
            ("tagway.check=/ intervall=1s", "did you mean `interval`"),
            ("tagway.assets=static", "does not start with /"),
            ("tagway.assets=/static/*", "plain prefix"),
            ("tagway.assets= ,", "/PREFIX"),
            ("tagway.weight=-1", "whole number"),
            ("tagway.canary=101", "0 to 100"),
            ("tagway.sticky=cookie", "cookie:NAME"),
        ] {
            let parsed = parse(&[tag, "tagway.route=/good"]);
            assert!(
                parsed.errors[0].to_string().contains(cause),
                "{:?}",
                parsed.errors
            );
            assert_eq!(
                parsed.routes,
                parse(&["tagway.route=/good"]).routes,
                "{tag}"
            );
        }
    }

    #[test]
    fn a_guard_that_cannot_be_understood_shuts_its_route() {
        for options in [
            "alow=10.0.0.0/8",
            "allow=office",
            "use=nothing",
            "auth=x",
            "deny",
            "allow=\"::1",
        ] {
            let parsed = parse(&[&format!("tagway.route=/admin {options}")]);
            assert_eq!(parsed.routes[0].action, Action::Shut, "{options}");
            assert_eq!(parsed.errors.len(), 1);
        }
    }

    #[test]
    fn a_typo_beside_a_guard_shuts_the_route_that_was_meant() {
        for route in [
            "a.com/admin/* allow=::1",
            "a.com/admin/{id}/edit allow=::1",
            "https://a.com/admin allow=::1",
            "a.com/admin, allow=::1",
            "a.com/admin;allow=::1",
            "a.com/admin strip=/admin,allow=::1",
        ] {
            let parsed = parse(&[&format!("tagway.route={route}")]);
            assert_eq!(parsed.routes[0].action, Action::Shut, "{route}");
            assert_eq!(parsed.routes[0].matcher.to_string(), "a.com/admin");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_route_tag_is_never_silently_dropped(
            value in "(strip|pool|redirect|if-header|allow|[ =,:/\"*.%é]|a|301){0,12}",
        ) {
            let parsed = parse(&[&format!("tagway.route={value}")]);
            prop_assert!(parsed.routes.len() + parsed.errors.len() > 0);
        }
    }
}
