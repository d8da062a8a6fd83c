//! A service's maintenance mode, which is stored as the policy key `maintenance`.
//!
//! The value is `on` or `off`, and then options: `on retry-after=10m allow=10.0.0.0/8`. It also
//! names the service's routes, since a replica that starts while the service has no instance could
//! learn them nowhere else.

use std::fmt;
use std::time::Duration;

use serde::{Serialize, Serializer};

use crate::text::{format_duration, parse_option, split_list, split_words, unknown_name_error};
use crate::{Matcher, Networks, RouteSpec, Rule, Text, parse_duration};

const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(300);
const OPTIONS: [&str; 3] = ["allow", "retry-after", "route"];

/// How a service answers while it is in maintenance.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Maintenance {
    /// The networks whose clients are served as usual.
    pub allow: Networks,
    /// The value of `Retry-After`, in whole seconds.
    pub retry_after: Duration,
    /// Stand-ins for the service's routes, each with only a host, a path and at most one listener.
    pub routes: Vec<RouteSpec>,
}

impl Maintenance {
    /// The policy key that stores the mode.
    pub const KEY: &str = "maintenance";
    /// The most bytes in the stored value.
    pub(crate) const MAX_LEN: usize = 16 << 10;

    /// Validates the options. Each item of `allow` may be a list, and `retry_after` is a duration
    /// or a number of seconds.
    pub fn new(allow: &[String], retry_after: Option<&str>) -> Result<Self, String> {
        let retry_after = retry_after.map(parse_retry_after).transpose()?;
        let maintenance = Self {
            allow: Networks::parse(allow.iter().flat_map(|list| split_list(list)))?,
            retry_after: retry_after.unwrap_or(DEFAULT_RETRY_AFTER),
            routes: Vec::new(),
        };
        if maintenance.to_string().len() > Self::MAX_LEN {
            return Err("the list of allowed networks is longer than the limit of 16 KiB".into());
        }
        Ok(maintenance)
    }

    /// Reads a stored value. `None` means `off`.
    pub(crate) fn parse(text: &str) -> Result<Option<Self>, String> {
        let (mut allow, mut retry_after, mut routes) = (Vec::new(), None, Vec::new());
        let words = split_words(text)?;
        let mut is_on = true;
        for word in &words {
            let Some((name, value)) = parse_option(word) else {
                is_on &= parse_switch(word)?;
                continue;
            };
            match name.as_str() {
                "allow" => allow.push(value.to_owned()),
                "retry-after" => retry_after = Some(value),
                "route" => routes.push(parse_route(value)?),
                _ => return Err(unknown_name_error("option", &name, &OPTIONS)),
            }
        }
        let options = Self::new(&allow, retry_after)?;
        Ok(is_on.then_some(Self { routes, ..options }))
    }

    /// Adds stand-ins for `routes`. Returns how many have none, because they match by more than a
    /// host and a path, or because the value is full.
    pub fn name_routes<'r>(&mut self, routes: impl IntoIterator<Item = &'r RouteSpec>) -> usize {
        let mut len = self.to_string().len();
        let mut left_out = 0;
        for route in routes {
            let Some(stand_ins) = stand_ins(route) else {
                left_out += 1;
                continue;
            };
            for stand_in in stand_ins {
                if self.routes.contains(&stand_in) {
                    continue;
                }
                len += 1 + stand_in.origin.len();
                if len > Self::MAX_LEN {
                    left_out += 1;
                } else {
                    self.routes.push(stand_in);
                }
            }
        }
        left_out
    }

    /// The stored value without its routes, as in `on retry-after=5m allow=10.0.0.0/8`.
    pub fn summary(&self) -> String {
        let mut text = format!("on retry-after={}", format_duration(self.retry_after));
        if self.allow != Networks::default() {
            text += &format!(" allow={}", self.allow);
        }
        text
    }
}

fn parse_switch(word: &str) -> Result<bool, String> {
    match word.to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err(format!(
            "{word:?} is not on, off or an option, as in: on retry-after=10m allow=10.0.0.0/8,::1"
        )),
    }
}

/// Rounds up to whole seconds, which is all that `Retry-After` can say.
fn parse_retry_after(text: &str) -> Result<Duration, String> {
    let duration = match text.trim().parse::<u64>() {
        Ok(seconds) => parse_duration(&format!("{seconds}s"))?,
        Err(_) => parse_duration(text)?,
    };
    let seconds = duration.as_secs() + u64::from(duration.subsec_nanos() > 0);
    Ok(Duration::from_secs(seconds))
}

/// Reads `[LISTENER@][HOST][/PATH]`.
fn parse_route(text: &str) -> Result<RouteSpec, String> {
    let (listener, route) = match text.split_once('@') {
        Some((listener, route)) if !listener.contains('/') => (Some(listener), route),
        _ => (None, text),
    };
    let matcher = Matcher::parse(route)?;
    if route.is_empty() || matcher.tcp {
        return Err(format!("route={text:?} is not HOST/PATH"));
    }
    Ok(RouteSpec {
        origin: format!("route={text}"),
        matcher,
        listeners: listener.map(str::to_ascii_lowercase).into_iter().collect(),
        ..RouteSpec::default()
    })
}

/// The stand-ins for `route`, one for each listener that it names. `None` if a host and a path
/// would cover requests that are not the route's.
fn stand_ins(route: &RouteSpec) -> Option<Vec<RouteSpec>> {
    let matcher = &route.matcher;
    if !matcher.is_http() || !matcher.conditions.is_empty() {
        return None;
    }
    let path = match &matcher.ranked {
        Some(ranked) => path_of(&ranked.rule, matcher.host.is_exact())?,
        None => matcher.path.as_str(),
    };
    let text = format!("{}/{}", matcher.host, path.trim_matches('/'));
    if route.listeners.is_empty() {
        return Some(vec![parse_route(&text).ok()?]);
    }
    let on_listener = |listener: &String| parse_route(&format!("{listener}@{text}")).ok();
    route.listeners.iter().map(on_listener).collect()
}

/// The path prefix of a rule that tests nothing else, except for the route's one host.
fn path_of(rule: &Rule, has_exact_host: bool) -> Option<&str> {
    match rule {
        Rule::Host(Text::Is(host)) | Rule::Authority(Text::Is(host)) => {
            (has_exact_host && !host.contains(':')).then_some("")
        }
        Rule::Path(Text::StartsWith(path) | Text::StartsWithAnyCase(path)) => Some(path),
        Rule::All(rules) => rules.iter().try_fold("", |longest, rule| {
            let path = path_of(rule, has_exact_host)?;
            Some(std::cmp::max_by_key(longest, path, |it| it.len()))
        }),
        Rule::Any(rules) => {
            let is_host = |rule| path_of(rule, has_exact_host) == Some("");
            rules.iter().all(is_host).then_some("")
        }
        _ => None,
    }
}

/// Formats the stored value.
impl fmt::Display for Maintenance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary())?;
        for route in &self.routes {
            write!(f, " {}", route.origin)?;
        }
        Ok(())
    }
}

impl Serialize for Maintenance {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, Overrides, check_tags};

    fn stored(text: &str) -> Result<String, String> {
        let parsed = Maintenance::parse(text)?;
        Ok(parsed.map_or("off".into(), |it| it.to_string()))
    }

    #[test]
    fn values_as_people_type_them_read_like_clean_ones() {
        let clean = "on retry-after=1m30s allow=10.0.0.0/8,::1/128";
        for (typed, expected) in [
            (clean, clean),
            ("ON\r\nRetry_After = 90\r\nallow=10.0.0.0/8, ::1", clean),
            ("allow=10.0.0.0/8 allow=::1 retry-after=89500ms", clean),
            ("True", "on retry-after=5m"),
            ("Off allow=::1", "off"),
        ] {
            assert_eq!(stored(typed).as_deref(), Ok(expected), "{typed}");
        }
        for (typed, cause) in [
            ("onn", "not on, off or an option"),
            ("on alow=::1", "did you mean `allow`"),
            ("on allow=office", "not a network"),
            ("on retry-after=soon", "not a duration"),
            ("on retry-after=99999999999", "limit of a year"),
            ("on route=", "not HOST/PATH"),
        ] {
            let error = stored(typed).unwrap_err();
            assert!(error.contains(cause), "{typed}: {error}");
        }
    }

    #[test]
    fn only_routes_of_a_host_and_a_path_get_stand_ins() {
        let config = Config::parse("", "tags = 'fabio,traefik'", &Overrides::default()).unwrap();
        let traefik = |rule| format!("traefik.http.routers.a.rule={rule}");
        for (tag, expected) in [
            ("tagway.route=*.a.test/x@y".into(), "route=*.a.test/x@y"),
            ("tagway.route=/ listener=web".into(), "route=web@/"),
            ("tagway.route=a.test if-method=GET".into(), ""),
            ("urlprefix-a.test/x".into(), "a.test/x"),
            (traefik("Host(`a.test`) && PathPrefix(`/x`)"), "a.test/x"),
            (traefik("Host(`a.test`) && Method(`GET`)"), ""),
            (traefik("HostRegexp(`^a`)"), ""),
        ] {
            let mut tags: Vec<String> = vec![tag];
            if tags[0].starts_with("traefik") {
                tags.push("traefik.enable=true".into());
            }
            let checked = check_tags(&[("shop", tags.as_slice())], &config.routing).remove(0);
            let mut maintenance = Maintenance::new(&[], None).unwrap();
            let left_out = maintenance.name_routes(&checked.read.routes);
            let value = maintenance.to_string();
            assert_eq!(left_out > 0, expected.is_empty(), "{tags:?}: {value}");
            assert!(value.ends_with(expected), "{tags:?}: {value}");
            assert_eq!(Maintenance::parse(&value), Ok(Some(maintenance)));
        }
    }

    #[test]
    fn routes_never_make_the_value_too_long_to_read() {
        let route = |number| parse_route(&format!("host-{number}.test/")).unwrap();
        let routes: Vec<_> = (0..1000).map(route).collect();
        let mut maintenance = Maintenance::new(&[], None).unwrap();
        let left_out = maintenance.name_routes(&routes);
        assert!(left_out > 0 && left_out + maintenance.routes.len() == routes.len());
        assert!(maintenance.to_string().len() <= Maintenance::MAX_LEN);
    }
}
